"""What is done to the user's model before it is wrapped: unwrapping, gradient checkpointing and compiling."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..config import Config
from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger
from ..optim.freezing import Freezing
from ..storage.model_format import ModelFormat, format_of
from ..storage.tensors import is_fsdp_shard
from .companions import checked_companions, take_from_rank0
from .masters import HALVES
from .ranks import Ranks
from .recompute import checkpoint_gradients
from .whole import module_of, whole_of

log = WrappedLogger(__name__)


@dataclass(frozen=True)
class UserModel:
    given: torch.nn.Module  # It may be torch.compile's wrapper around `module`.
    module: torch.nn.Module
    format: ModelFormat
    whole: torch.nn.Module  # With what the loss has of its own.
    loss: torch.nn.Module | None
    companions: dict[str, torch.nn.Module]

    def freezing(self, config: Config) -> Freezing:
        return Freezing(self.whole, config, [p for each in self.companions.values() for p in each.parameters()])


def take_model(model: Any, config: Config, loss_fn: Any = None, companions: Any = None) -> UserModel:
    """Check the model, and undo what an earlier Trainer's `prepare` left on it."""
    if not isinstance(model, torch.nn.Module):
        raise SurestepError(f"model is a {type(model).__name__}, but should be a torch.nn.Module.")
    given = model.module if isinstance(model, DistributedDataParallel) else model
    module = getattr(given, "_orig_mod", given)
    for each in (given, module):
        vars(each).pop("_is_accelerate_prepared", None)
        if "_original_forward" in vars(each):
            each.forward = vars(each).pop("_original_forward")
    _refuse_several_devices(module)
    if any(map(is_fsdp_shard, module.parameters())):
        raise SurestepError(
            "The model is sharded already, by an earlier Trainer or by fully_shard. Build it anew, and leave the "
            "sharding to the fsdp option. init_from gives it the weights of an earlier run."
        )
    if config.gradient_checkpointing and not checkpoint_gradients(module):
        raise SurestepError(
            "gradient_checkpointing found no blocks in the model. Keep its layers in an nn.ModuleList or "
            "nn.Sequential, or call torch.utils.checkpoint in its forward."
        )
    loss, companions = module_of(loss_fn), checked_companions(companions, module)
    return UserModel(given, module, format_of(module), whole_of(module, loss, companions), loss, companions)


def place_beside(model: UserModel, ranks: Ranks) -> None:
    """Accelerate places the model alone."""
    for companion in model.companions.values():
        take_from_rank0(companion.to(ranks.device).eval(), ranks)
    if model.loss is not None and model.loss is not model.module:
        take_from_rank0(model.loss.to(ranks.device), ranks)


def _refuse_several_devices(model: torch.nn.Module) -> None:
    for module in model.modules():
        if len(places := {str(place) for place in (vars(module).get("hf_device_map") or {}).values()}) > 1:
            raise SurestepError(
                f"The model was loaded with a device_map that spreads it over {', '.join(sorted(places))}, but each "
                "rank trains on one device. Leave device_map out, and start one process for each GPU. For a model "
                "that does not fit on one, add --fsdp or --deepspeed zero3."
            )


def check_pure_bf16(model: torch.nn.Module, config: Config, stage: int) -> None:
    if stage or config.mixed_precision == "fp16":
        reason = "DeepSpeed" if stage else "mixed_precision fp16"
        raise SurestepError(f"pure_bf16 is true, but {reason} always steps fp32 weights. Drop one of the two.")
    if not any(each.dtype == torch.bfloat16 for each in model.parameters() if each.requires_grad):
        raise SurestepError(
            "pure_bf16 is true, but no weight that trains is in bf16. Load the model that way, as with "
            "--model_kwargs dtype=bfloat16, or drop pure_bf16."
        )


def keep_trained_weights_in_fp32(model: torch.nn.Module) -> None:
    """For fp16's loss scaling, which cannot unscale 16-bit gradients. Frozen weights stay as they are."""
    owners = [
        module
        for module in model.modules()
        if any(each.requires_grad and each.dtype in HALVES for each in module.parameters(recurse=False))
    ]
    for module in owners:
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.dtype in HALVES:
                tensor.data = tensor.data.float()
    if owners:
        log.warning("The model has 16-bit weights. With mixed_precision fp16, those that train are kept in fp32.")


def compile_in_place(model: torch.nn.Module, option: bool | str) -> None:
    """In place, so that no tensor's name changes."""
    name = "inductor" if option is True else str(option)
    if name not in (known := torch.compiler.list_backends(())):
        raise SurestepError(f'compile is "{name}", but should be true, false or a back end.{did_you_mean(name, known)}')
    model.compile(backend=name)
