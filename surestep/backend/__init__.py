"""All that differs between one process, DDP, FSDP and DeepSpeed. No file outside this package asks which it is."""

import os
import sys
from types import ModuleType

import torch

from ..data.plan import BatchSizes
from ..errors import SurestepError, require
from .base import Backend
from .bitwise import BitwiseBackend
from .ddp import DDPBackend
from .launcher_config import LaunchConfig
from .model import UserModel, check_pure_bf16, keep_trained_weights_in_fp32
from .optimizer_step import restore_linear
from .ranks import Ranks, uses_cpu
from .trainable import BuildTrainable

__all__ = ["Backend", "Ranks", "adjust_precision", "build_backend", "join_ranks"]


def _zero() -> ModuleType:
    if uses_cpu():
        os.environ["DS_ACCELERATOR"] = "cpu"  # Read when DeepSpeed is imported.
    require("deepspeed", "deepspeed")
    from . import zero

    return zero


def join_ranks(options: LaunchConfig) -> Ranks:
    if options.stage != 3:
        restore_linear()
    # ZeRO stage 0 is plain data parallelism. DeepSpeed's own would apply a NaN update, so DDP runs it.
    if options.stage:
        return _zero().join_ranks(options)
    if integration := sys.modules.get("transformers.integrations.deepspeed"):
        integration.unset_hf_deepspeed_config()  # Or an earlier ZeRO-3 run in this process would shard new models.
    return Ranks(options.config)


def adjust_precision(model: UserModel, options: LaunchConfig) -> None:
    """Once it is known which weights train. DeepSpeed keeps fp32 masters of its own."""
    if options.config.pure_bf16:
        check_pure_bf16(model.whole, options.config, options.stage)
    if options.config.mixed_precision == "fp16" and not options.stage:
        keep_trained_weights_in_fp32(model.whole)


def build_backend(
    ranks: Ranks, options: LaunchConfig, model: UserModel, sizes: BatchSizes, build_trained: BuildTrainable
) -> Backend:
    if options.stage:
        return _zero().ZeroBackend(ranks, options, model, sizes, build_trained)
    if options.config.fsdp:
        if torch.__version__ < "2.7":
            raise SurestepError(
                f"fsdp needs torch 2.7 or newer, and this is {torch.__version__}. Upgrade, or use ZeRO-3."
            )
        from .fsdp import FSDPBackend  # torch's FSDP takes a second to import.

        return FSDPBackend(ranks, options, model, build_trained)
    return (BitwiseBackend if options.config.bitwise else DDPBackend)(ranks, options.config, model, build_trained)
