"""LoRA through peft."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import SurestepError, require
from ..optim import full_shape
from ..weights import bare


def with_lora(
    model: Any, kind: str, fresh: Sequence[str], rank: int, alpha: float | None, dropout: float,
    targets: Sequence[str] | None, export: str,
) -> Any:  # fmt: skip
    """`fresh` names weights that the base model did not bring, such as a new head. They are trained and saved whole."""
    peft = require("peft", "lora")
    config = peft.LoraConfig(
        task_type=kind, r=rank, lora_alpha=alpha or 2 * rank, lora_dropout=dropout,
        target_modules="all-linear" if not targets or list(targets) == ["all-linear"] else list(targets),
        modules_to_save=sorted({name.rpartition(".")[0] for name in fresh}) or None,
    )  # fmt: skip
    names = dict.fromkeys(
        name.split(".")[-2] for name, weight in model.named_parameters() if len(full_shape(weight)) == 2
    )
    for target in targets or ():
        if target != "all-linear" and not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            raise SurestepError(
                f'lora_targets names "{target}", but the model has no such module. It has {", ".join(names)}.'
            )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects this itself for GPT-2's layers.
            model = peft.get_peft_model(model, config)
    except ValueError as error:
        raise SurestepError(f"lora_targets is {targets}, but peft says: {error}") from None
    if export == "merged":
        model.write_export = partial(_write_merged, model)
    return model


def _write_merged(model: Any, folder: Path, weights: Mapping[str, Any]) -> None:
    """Merge in a copy of the weights. peft's own merge changes the live model, which is still being trained."""
    model.save_pretrained(folder / "adapter", state_dict=dict(weights), save_embedding_layers=False)
    merged = {
        bare(name): tensor for name, tensor in weights.items() if "lora_" not in name and "original_module" not in name
    }
    for name, module in model.named_modules():
        if hasattr(module, "lora_A"):
            if embeds := f"{name}.lora_embedding_A.default" in weights:
                down, up = (weights[f"{name}.lora_embedding_{side}.default"] for side in "AB")
            else:
                down, up = (weights[f"{name}.lora_{side}.default.weight"] for side in "AB")
            change = up.float().flatten(1) @ down.float().flatten(1) * module.scaling["default"]
            base = merged[key := bare(f"{name}.weight")]
            change = change.T if embeds or getattr(module, "fan_in_fan_out", False) else change
            if sum(other.data_ptr() == base.data_ptr() for other in merged.values()) > 1:
                raise SurestepError(
                    f"{key} is tied to another weight, so its adapter cannot be merged. Set lora_export to adapter."
                )
            merged[key] = (base + change.reshape(base.shape).to(base.device)).to(base.dtype)
    model.get_base_model().save_pretrained(folder, state_dict=merged, save_original_format=False)
