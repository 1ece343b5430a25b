"""Support for models with 16-bit weights, in which most small updates would be lost to rounding.

By default the optimizer steps fp32 master copies, and the model keeps its 16-bit weights for the forward pass. With
`mixed_precision: fp16` the trained weights themselves become fp32. With the `pure_bf16` option the optimizer steps the
bf16 weights directly. DeepSpeed keeps master weights of its own, and uses none of this.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from ..config import Config
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..optim.updater import Updater
from ..optim.user_optimizers import replace_parameters
from ..storage.tensors import HALF_DTYPES, is_fsdp_shard, local_part

log = WrappedLogger(__name__)

# The 16-bit dtypes, with their names in the options.
HALF_DTYPE_NAMES = {dtype: name for name, dtype in HALF_DTYPES.items()}


class MasterWeights(dict[torch.Tensor, torch.Tensor]):
    """Maps a parameter of the model to its master, the tensor that the optimizer steps in its place.

    A 16-bit parameter's master is an fp32 copy. Under FSDP every trained parameter has a master, which is this rank's
    shard as a plain tensor. It shares the shard's memory unless the dtypes differ. Other parameters have no entry.
    """

    def add(self, parameters: Iterable[torch.Tensor], upcast: bool = True) -> None:
        """Create masters for those `parameters` that need one. Without `upcast`, 16-bit weights get no fp32 copy."""
        for parameter in parameters:
            if parameter in self:
                continue
            if upcast and parameter.dtype in HALF_DTYPE_NAMES:
                self[parameter] = nn.Parameter(local_part(parameter).float())
            elif is_fsdp_shard(parameter):
                self[parameter] = nn.Parameter(local_part(parameter))

    def keep_only(self, parameters: Collection[torch.Tensor]) -> None:
        """Drop the masters of all other parameters. This is for going back to a step before those were unfrozen."""
        for parameter in list(self):
            if parameter not in parameters:
                del self[parameter]

    def copies(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return this rank's part of each 16-bit weight, paired with its fp32 master."""
        return [(local_part(weight), master) for weight, master in self.items() if weight.dtype != master.dtype]

    @torch.no_grad()
    def copy_edits_from_model(self) -> None:
        """Where the user's code has changed a weight, for example by clamping or pruning it, update its master."""
        for weight, master in self.copies():
            copy_edits(master, weight)

    @contextmanager
    def modifying(self) -> Iterator[None]:
        """Write to the masters inside this context. When it ends, they are copied into the model's weights."""
        self.copy_edits_from_model()
        try:
            yield
        finally:
            for weight, master in self.copies():
                weight.copy_(master.detach())

    @contextmanager
    def in_optimizers(self, updaters: Sequence[Updater]) -> Iterator[None]:
        """Swap the masters into each updater's optimizer (its groups and state), and copy them to the model on exit.

        Outside this context an optimizer holds the model's parameters, as the user's code expects.
        """
        if not self:
            yield
            return
        for updater in updaters:
            replace_parameters(updater.optimizer, self)
        try:
            with self.modifying():
                yield
        finally:
            weights_by_master = {master: weight for weight, master in self.items()}
            for updater in updaters:
                replace_parameters(updater.optimizer, weights_by_master)

    def take_gradients(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Move the parameters' gradients to their masters, and return what the optimizer steps for each parameter."""
        for parameter in parameters:
            if parameter in self and parameter.grad is not None:
                master = self[parameter]
                master.grad = local_part(parameter.grad).to(master.dtype)
                parameter.grad = None
        return [self.get(parameter, parameter) for parameter in parameters]


def copy_edits(master: torch.Tensor, weight: torch.Tensor) -> None:
    """Copy the values of `weight` that are not the rounded `master`'s. The others keep their full precision."""
    weight = weight.to(master.device)
    is_unchanged = master.to(weight.dtype) == weight
    master.copy_(torch.where(is_unchanged, master, weight))


def check_pure_bf16(model: nn.Module, config: Config, zero_stage: int) -> None:
    """Raise if `pure_bf16` would have no effect."""
    if zero_stage or config.mixed_precision == "fp16":
        reason = "DeepSpeed" if zero_stage else "mixed_precision fp16"
        raise SurestepError(f"pure_bf16 is true, but {reason} always updates fp32 weights. Turn off one of the two.")
    if not any(parameter.dtype == torch.bfloat16 for parameter in model.parameters() if parameter.requires_grad):
        raise SurestepError(
            "pure_bf16 is true, but no trainable weight is in bf16. Load the model in bf16, for example with "
            "--model_kwargs dtype=bfloat16, or turn off pure_bf16."
        )


def upcast_trainable_modules(model: nn.Module) -> None:
    """Convert each module with a trainable 16-bit parameter to fp32. Frozen modules stay as they are.

    fp16's GradScaler needs this, because it cannot unscale 16-bit gradients.
    """
    modules = [module for module in model.modules() if _has_trainable_half_parameter(module)]
    for module in modules:
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.dtype in HALF_DTYPE_NAMES:
                tensor.data = tensor.data.float()
    if modules:
        log.warning("The model has 16-bit weights. With mixed_precision fp16, the trainable ones are kept in fp32.")


def _has_trainable_half_parameter(module: nn.Module) -> bool:
    own_parameters = module.parameters(recurse=False)
    return any(parameter.requires_grad and parameter.dtype in HALF_DTYPE_NAMES for parameter in own_parameters)
