"""Writes a Hugging Face model card (README.md) with the run's results and main options.

Every export gets one. An export is a saved model without training state, such as best/ or final/.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from ..data.pipeline import DataPipeline
from ..storage.records import ExportRecord, Options
from ..storage.relative_paths import list_file_names
from ..version import __version__

_SHOWN_OPTIONS = (
    "optimizer", "lr", "lr_scheduler", "weight_decay", "mixed_precision", "enable_ema", "seed", "lora_rank",
)  # fmt: skip
# The Hub's pipeline tag for each built-in task.
_PIPELINE_TAGS = {
    "causal_lm": "text-generation",
    "preference": "text-generation",
    "classification": "text-classification",
    "token_classification": "token-classification",
}
# Characters that Markdown or HTML would interpret. An underscore inside a word is harmless.
_MARKUP = re.compile(r"[\\`*\[\]<>|&#!~]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class ModelCard:
    """The facts that the cards of all of a run's exports share.

    A card is often published, so it names local files and models without their folders.
    """

    options: Options
    data_pipeline: DataPipeline
    model_class: str

    def write(self, folder: Path, record: ExportRecord) -> None:
        """Write the card into the export's `folder`. `record` has the export's step, epoch and metrics ("figures")."""
        base_model = self.options.get("model")
        hub_id = None
        if not isinstance(base_model, str):
            base_model = None
        elif Path(base_model).expanduser().exists():
            base_model = Path(base_model).name
        else:
            hub_id = base_model

        metadata = {
            "base_model": hub_id,
            "pipeline_tag": _PIPELINE_TAGS.get(str(self.options.get("task"))),
            "tags": ["surestep"],
        }
        front_matter = yaml.safe_dump({key: value for key, value in metadata.items() if value})
        results = {name: value for name, value in record["figures"].items() if name.startswith(("eval/", "test/"))}
        training = {
            "base model": base_model,
            "training data": ", ".join(list_file_names(self.options.get("train_data"))) or None,
            "records": self.data_pipeline.data.records_summary.replace("\n", "; ") or None,
            "training examples": self.data_pipeline.size or None,
            "steps": record["step"],
            "epochs": record["epoch"],
            "examples in a step": self.data_pipeline.sizes.global_batch,
            **{name: self.options.get(name) for name in _SHOWN_OPTIONS},
        }
        run_name = Path(self.data_pipeline.config.work_dir).resolve().name
        sections = [
            f"---\n{front_matter}---\n",
            f"# {_escape(run_name)}\n",
            f"A {_escape(self.model_class)}, trained with surestep {__version__}.",
            _format_table("Results", results),
            _format_table("Training", training),
        ]
        (folder / "README.md").write_text("\n".join(filter(None, sections)) + "\n", encoding="utf-8")


def _format_table(title: str, rows: Mapping[str, object]) -> str:
    """Return a Markdown section with a table of the rows that have a value. Without such rows it is empty."""
    lines = [f"| {_escape(name)} | {_escape(value)} |" for name, value in rows.items() if value is not None]
    if not lines:
        return ""
    return "\n".join([f"\n## {title}\n", "| | |", "|---|---|", *lines])


def _escape(value: object) -> str:
    """Return `value` as one line of text in which nothing is read as Markdown or HTML."""
    text = f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
    return _MARKUP.sub(lambda match: f"\\{match[0]}", text)
