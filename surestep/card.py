"""An export's model card, made from the run's facts."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from . import __version__

if TYPE_CHECKING:
    from .engine import Trainer

_OPTIONS = ("optimizer", "lr", "lr_scheduler", "weight_decay", "mixed_precision", "enable_ema", "seed")
_PIPELINES = {"causal_lm": "text-generation", "classification": "text-classification"}


def _text(value: Any) -> str:
    """Users' text stays text: nothing in it is read as Markdown or HTML."""
    plain = f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&#!~]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"\\{match[0]}", plain)


def _table(title: str, rows: dict[str, Any]) -> str:
    lines = [f"| {_text(name)} | {_text(value)} |" for name, value in rows.items() if value is not None]
    return "\n".join([f"\n## {title}\n", "| | |", "|---|---|", *lines]) if lines else ""


def write_card(trainer: "Trainer", folder: Path, record: dict[str, Any]) -> None:
    config = trainer.run.config()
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
        "training data": Path(str(config["train_data"])).name if config.get("train_data") else None,
        "training examples": trainer.feed.size or None,
        "steps": record["step"],
        "epochs": record["epoch"],
        "examples in a step": trainer.feed.global_batch,
        **{name: config.get(name) for name in (*_OPTIONS, "lora_rank")},
    }
    results = {key: value for key, value in record["figures"].items() if key.startswith(("eval/", "test/"))}
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value})}---\n",
        f"# {_text(trainer.work_dir.resolve().name)}\n",
        f"A {_text(type(trainer.model).__name__)}, trained with surestep {__version__}.",
        _table("Results", results),
        _table("Training", facts),
    ]
    (folder / "README.md").write_text("\n".join(filter(None, parts)) + "\n", encoding="utf-8")
