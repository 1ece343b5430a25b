"""An export's model card, made from the run's facts."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..data.feed import Feed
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
class Card:
    """The facts that all exports of a run share."""

    options: dict[str, Any]
    feed: Feed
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
            "training examples": self.feed.size or None,
            "steps": record["step"],
            "epochs": record["epoch"],
            "examples in a step": self.feed.sizes.global_batch,
            **{name: config.get(name) for name in (*_OPTIONS, "lora_rank")},
        }
        results = {key: value for key, value in record["figures"].items() if key.startswith(("eval/", "test/"))}
        parts = [
            f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value})}---\n",
            f"# {_text(Path(self.feed.config.work_dir).resolve().name)}\n",
            f"A {_text(self.model_class)}, trained with surestep {__version__}.",
            _table("Results", results),
            _table("Training", facts),
        ]
        (folder / "README.md").write_text("\n".join(filter(None, parts)) + "\n", encoding="utf-8")
