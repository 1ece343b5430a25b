"""The FSDP settings that `accelerate launch` hands its processes, as options."""

import os
from typing import Any

from accelerate.utils import parse_flag_from_env

# FSDP1's strategies, by name and number: whether a block is let go after its forward pass.
RESHARDS = {"full_shard": True, "1": True, "shard_grad_op": False, "2": False, "false": False}
HYBRID = {"hybrid_shard": True, "4": True, "hybrid_shard_zero2": False, "5": False}


def _said(name: str) -> str:
    value = os.environ.get(f"FSDP_{name}", "").strip()
    return "" if value.lower() == "none" else value


def from_launcher() -> tuple[dict[str, Any], bool, list[str]]:
    """The options, whether blocks are resharded after the forward pass, and what runs in place of something."""
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return {}, True, []
    # With this, transformers would leave other ranks' weights empty, also those of a teacher that nothing sends them.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    # The launcher exports its defaults too, so only other values count as the user's.
    strategies = [_said(name).lower() for name in ("RESHARD_AFTER_FORWARD", "SHARDING_STRATEGY")]
    strategy = next((each for each in strategies if each not in ("", "true", "full_shard", "1")), "full_shard")
    options: dict[str, Any] = {}
    if _said("ACTIVATION_CHECKPOINTING").lower() == "true":
        options["gradient_checkpointing"] = True
    if strategy in ("no_shard", "3"):
        return options, True, ["DDP runs in place of FSDP's NO_SHARD"]
    options["fsdp"] = True
    if _said("OFFLOAD_PARAMS").lower() == "true":
        options["fsdp_offload"] = True
    policy = _said("AUTO_WRAP_POLICY").lower()
    if policy == "no_wrap":
        options["fsdp_wrap"] = ["none"]
    elif policy != "size_based_wrap" and (classes := _said("TRANSFORMER_CLS_TO_WRAP")):
        options["fsdp_wrap"] = classes
    substitutes = {
        "FSDP2 runs in place of FSDP1": _said("VERSION") == "1",
        "the model is sharded over all ranks, and not within each machine": strategy in HYBRID,
        "blocks are chosen by fsdp_wrap or the model's lists, and not by size": policy == "size_based_wrap",
        "fsdp_ignored_modules are sharded too": bool(_said("IGNORED_MODULES")),
        "checkpointed activations stay on the device": _said("ACTIVATION_CHECKPOINTING_OFFLOAD").lower() == "true",
    }
    return options, (RESHARDS | HYBRID).get(strategy, True), [text for text, holds in substitutes.items() if holds]
