"""LoRA through peft."""

import warnings
from collections.abc import Sequence
from typing import Any

from ...errors import SurestepError, require
from ...storage.model_format import MergedAdapter
from ...storage.tensors import full_shape


def with_lora(
    model: Any,
    kind: str,
    fresh: Sequence[str],
    rank: int,
    alpha: float | None,
    dropout: float,
    targets: Sequence[str] | None,
    export: str,
) -> Any:
    """`fresh` names weights that the base model did not bring, such as a new head. They are trained and saved whole."""
    peft = require("peft", "lora")
    config = peft.LoraConfig(
        task_type=kind,
        r=rank,
        lora_alpha=alpha or 2 * rank,
        lora_dropout=dropout,
        target_modules="all-linear" if not targets or list(targets) == ["all-linear"] else list(targets),
        modules_to_save=sorted({name.rpartition(".")[0] for name in fresh}) or None,
    )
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
        MergedAdapter(model).choose()
    return model
