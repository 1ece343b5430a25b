"""Weights to use: a folder that the plain model, or from_pretrained, opens.

An export's model card, made from the run's facts.
"""

import filecmp
import re
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from safetensors.torch import save_file

from ..backend import Backend
from ..backend.model import loss_names
from ..data.pipeline import DataPipeline
from ..errors import SurestepError
from ..run.results import WeightsTracker
from ..storage import checkpoints, files
from ..storage.checkpoints import RECORD
from ..storage.run_directory import export_record
from ..storage.weights import LOSS_FILE
from ..version import __version__

_OPTIONS = ("optimizer", "lr", "lr_scheduler", "weight_decay", "mixed_precision", "enable_ema", "seed")
_PIPELINES = {
    "causal_lm": "text-generation",
    "preference": "text-generation",
    "classification": "text-classification",
    "token_classification": "token-classification",
}


def _text(value: Any) -> str:
    """Users' text stays text: nothing in it is read as Markdown or HTML."""
    plain = f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&#!~]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"\\{match[0]}", plain)


def _file_names(given: Any) -> str:
    names = given.values() if isinstance(given, dict) else given if isinstance(given, list) else filter(None, [given])
    return ", ".join(Path(str(name)).name for name in names)


def _table(title: str, rows: dict[str, Any]) -> str:
    lines = [f"| {_text(name)} | {_text(value)} |" for name, value in rows.items() if value is not None]
    return "\n".join([f"\n## {title}\n", "| | |", "|---|---|", *lines]) if lines else ""


@dataclass(frozen=True)
class ModelCard:
    """The facts that all exports of a run share."""

    options: dict[str, Any]
    data_pipeline: DataPipeline
    model_class: str

    def write(self, folder: Path, record: dict[str, Any]) -> None:
        config = self.options
        base = config.get("model") if isinstance(config.get("model"), str) else None
        is_local = base is not None and Path(base).expanduser().exists()
        metadata = {
            "base_model": None if is_local else base,
            "pipeline_tag": _PIPELINES.get(config.get("task", "")),
            "tags": ["surestep"],
        }
        # A card is often published, so it gives file names without their folders.
        facts = {
            "base model": Path(base).name if base and is_local else base,
            "training data": _file_names(config.get("train_data")) or None,
            "training examples": self.data_pipeline.size or None,
            "steps": record["step"],
            "epochs": record["epoch"],
            "examples in a step": self.data_pipeline.sizes.global_batch,
            **{name: config.get(name) for name in (*_OPTIONS, "lora_rank")},
        }
        results = {key: value for key, value in record["figures"].items() if key.startswith(("eval/", "test/"))}
        parts = [
            f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value})}---\n",
            f"# {_text(Path(self.data_pipeline.config.work_dir).resolve().name)}\n",
            f"A {_text(self.model_class)}, trained with surestep {__version__}.",
            _table("Results", results),
            _table("Training", facts),
        ]
        (folder / "README.md").write_text("\n".join(filter(None, parts)) + "\n", encoding="utf-8")


def _have_same_weights(one: Path, other: Path) -> bool:
    names = {path.name for folder in (one, other) for path in folder.glob("*.safetensors")}
    return bool(names) and len(filecmp.cmpfiles(one, other, names, shallow=False)[0]) == len(names)


@dataclass(frozen=True)
class Exporter:
    """Writes exports, each in one move. With EMA one holds the average, and raw/ inside it the weights as trained."""

    backend: Backend
    results: WeightsTracker
    card: ModelCard
    tokenizer: Any
    evaluating: Callable[[], AbstractContextManager[None]]  # Puts the weights to use into the model.
    has_raw_weights: Callable[[], bool]  # Whether the model holds other weights outside of that.

    def export(self, folder: Path, **facts: Any) -> None:
        """`facts` go into the export's record."""
        ranks, draft = self.backend.ranks, files.draft_of(folder)
        ranks.on_rank0(lambda: self._make_room(folder))
        with self.evaluating():
            self._write_weights(folder, draft)
        if self.has_raw_weights():
            self._write_weights(folder, draft / "raw")
        ranks.on_rank0(lambda: self._publish(folder, facts))

    def rehearse(self, is_new: bool) -> None:
        """Before the first step, refuse what could not be exported after the last."""
        backend, folder = self.backend, Path(self.backend.config.work_dir) / "final"
        try:
            backend.format.check()
            if is_new and backend.format.is_rehearsed:
                self._write_weights(folder, files.draft_of(folder))
        except SurestepError:
            raise
        except Exception as error:  # transformers and peft have errors of many kinds.
            hint = (
                " Set lora_export to adapter, or change lora_targets or lora_args."
                if backend.format.is_rehearsed
                else ""
            )
            reason = " ".join(str(error).split()).rstrip(".")
            raise SurestepError(f"This model could not be exported, so it is not trained: {reason}.{hint}") from None
        finally:
            if backend.ranks.rank == 0:
                files.delete(files.draft_of(folder))

    def describe(self, folder: Path, record: dict[str, Any]) -> None:
        self.card.write(folder, record)
        files.write_json(folder / RECORD, record)

    def _make_room(self, folder: Path) -> None:
        if folder.exists() and not (folder / RECORD).exists() and any(folder.iterdir()):
            if folder.parent != Path(self.backend.config.work_dir):
                raise SurestepError(f"{folder} holds files that are not an export. Export to a new or empty folder.")
            checkpoints.set_aside(folder)
        files.delete(files.draft_of(folder))

    def _write_weights(self, folder: Path, target: Path) -> None:
        model_format = self.backend.format
        weights = self.backend.whole_weights(model_format.exports_frozen)
        of_loss = {name: weights.pop(name).clone() for name in loss_names(self.backend.whole) if name in weights}

        def write() -> None:
            with files.explaining_failure(folder):
                target.mkdir(parents=True)
                model_format.write(target, weights)
                if of_loss:
                    save_file({name: each.contiguous() for name, each in of_loss.items()}, target / LOSS_FILE)
                if hasattr(self.tokenizer, "save_pretrained"):
                    self.tokenizer.save_pretrained(target)

        self.backend.ranks.on_rank0(write)

    def _publish(self, folder: Path, facts: dict[str, Any]) -> None:
        draft, old = files.draft_of(folder), export_record(folder)
        record = {"format": checkpoints.FORMAT, **self.results.record(), **facts}
        keeps_old = bool(old) and self.results.must_keep(folder, old, record)
        if keeps_old and _have_same_weights(folder, draft):
            keeps_old = False
            if old.get("step") == record["step"]:  # What they scored still holds.
                record = old | record | {"figures": old["figures"] | record["figures"]}
            if (folder / "raw").exists() and not (draft / "raw").exists():
                shutil.copytree(folder / "raw", draft / "raw")
        with files.explaining_failure(folder):
            self.describe(draft, record)
            files.sync_inside(draft)
            if keeps_old:
                checkpoints.set_aside(folder)
            files.publish(draft, folder)
