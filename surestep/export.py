"""Weights to use: a folder that the plain model, or from_pretrained, opens."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file

from . import checkpoint, files
from .card import write_card
from .checkpoint import RECORD
from .errors import SurestepError
from .files import explained
from .loggers.jsonl import finite

if TYPE_CHECKING:
    from .engine import Trainer


def _write(model: torch.nn.Module, tokenizer: Any, weights: Mapping[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True)
    save_pretrained: Any = getattr(model, "save_pretrained", None)
    if write_export := getattr(model, "write_export", None):  # A merged LoRA model's.
        write_export(folder, weights)
    elif save_pretrained and hasattr(model, "peft_config"):
        save_pretrained(folder, state_dict=dict(weights), save_embedding_layers=False)
    elif save_pretrained and hasattr(model, "config"):
        save_pretrained(folder, state_dict=dict(weights), save_original_format=False)
    else:
        # safetensors cannot share memory, so a tied weight is written under each of its names, and loads strictly.
        seen, tensors = set(), {}
        for name, tensor in weights.items():
            if torch.is_tensor(tensor):
                address = tensor.untyped_storage().data_ptr()
                tensors[name] = (tensor.clone() if address in seen else tensor).contiguous()
                seen.add(address)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)


def describe(trainer: "Trainer", folder: Path, record: dict[str, Any]) -> None:
    write_card(trainer, folder, record)
    files.write_json(folder / RECORD, record)


def export(trainer: "Trainer", folder: Path, **facts: Any) -> None:
    """Replace `folder` in one move. With EMA it holds the average, and raw/ inside it the weights as trained."""
    backend, draft = trainer.backend, files.draft_of(folder)

    def clear() -> None:
        if folder.exists() and not (folder / RECORD).exists() and any(folder.iterdir()):
            if folder.parent != trainer.work_dir:
                raise SurestepError(f"{folder} holds files that are not an export. Export to a new or empty folder.")
            checkpoint.set_aside(folder)
        shutil.rmtree(draft, ignore_errors=True)

    def write(target: Path) -> None:
        weights = backend.weights(backend.saves_frozen or hasattr(trainer.model, "write_export"))

        def on_first() -> None:
            with explained(folder):
                _write(trainer.model, trainer.tokenizer, weights, target)

        backend.first(on_first)

    def finish() -> None:
        # Eval figures of an earlier step are not these weights'.
        stale = ("test/",) if trainer.evaluated_at == trainer.train_state["step"] else ("test/", "eval/")
        current = {key: value for key, value in trainer.figures.items() if not key.startswith(stale)}
        with explained(folder):
            record = {"format": checkpoint.FORMAT, **trainer.train_state, "figures": finite(current), **facts}
            describe(trainer, draft, record)
            for path in draft.rglob("*"):
                files.sync(path)
            files.publish(draft, folder)

    backend.first(clear)
    with trainer.evaluating():
        write(draft)
    if trainer.ema and not trainer.ema.in_use:
        write(draft / "raw")
    backend.first(finish)
