"""What FSDP cannot train as it was meant.

Makes what users' hooks do to FSDP's DTensors mean what it does for whole tensors, or refuses it.

Left to itself, a DTensor drops `.data = ...` and writes to its rows, draws the same random numbers for each shard, and
gives one rank's share as its norm.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode

from ..config import Config
from ..data.containers import map_tensors
from ..errors import SurestepError
from ..messages import WrappedLogger, some
from ..optim.build import Updater
from ..optim.parameters import sparse_tables
from ..optim.user import optimizers_in
from ..storage.tensors import is_fsdp_shard, local_part
from .optimizer_slicing import change_when_cut
from .optimizer_step import HALVES
from .ordered_sum import rows_of, whole_of
from .ranks import Ranks
from .trainable import TrainableParameters

log = WrappedLogger(__name__)


DRAWS = {"uniform_", "normal_", "bernoulli_", "exponential_", "random_", "cauchy_", "log_normal_", "geometric_"}
DRAWS |= {"rand_like", "randn_like", "randint_like", "bernoulli", "normal", "dropout", "poisson"}
IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow")} | {"__setitem__"}


def _memory(tensor: torch.Tensor) -> int:
    return local_part(tensor).untyped_storage().data_ptr()


def _by_rows(tensor: Any) -> bool:
    return is_fsdp_shard(tensor) and tensor.placements[0].is_shard(0)


class DTensorGuard(TorchFunctionMode):
    def __init__(self, ranks: Ranks, is_bitwise: bool) -> None:
        super().__init__()
        self.ranks = ranks
        self.is_bitwise = is_bitwise
        self.is_on = False
        self._copies: dict[int, torch.Tensor] = {}  # What looks like a view of a sharded tensor, and is none.

    def switch(self, on: bool) -> None:
        """It is off while the model runs: any such mode costs time, and keeps attention from its fast path."""
        if on and not self.is_on:
            self.__enter__()
        elif self.is_on and not on:
            self.__exit__(None, None, None)
        self.is_on, self._copies = on, {}

    @contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        before = self.is_on
        self.switch(on)
        try:
            yield
        finally:
            self.switch(before)

    def _whole(self, tensor: Any, keeps_graph: bool = False) -> torch.Tensor:
        if _by_rows(tensor) and not (keeps_graph and tensor.requires_grad and torch.is_grad_enabled()):
            return whole_of(tensor, local_part(tensor), self.ranks).to(local_part(tensor))
        return tensor.full_tensor() if is_fsdp_shard(tensor) else tensor

    def _write(self, tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        rows = local_part(values) if _by_rows(values) else rows_of(self._whole(values).detach(), self.ranks)
        local_part(tensor).copy_(rows)
        return tensor

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None
    ) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        first: Any = arguments[0] if arguments else next(iter(keywords.values()), None)
        if name == "_foreach_norm" and any(map(is_fsdp_shard, first)):  # clip_grad_norm_ calls it.

            def norm_of(tensor: torch.Tensor) -> torch.Tensor:
                return function([tensor], *arguments[1:], **keywords)[0]

            return [self._reduced(norm_of, [each], {}) for each in first]
        if not is_fsdp_shard(first):
            return function(*arguments, **keywords)
        changes = name in IN_PLACE or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
        if changes and _memory(first) in self._copies:
            raise SurestepError(
                f"{name} was called on a part of a tensor that FSDP has sharded. That part is a copy, so the change "
                "would be lost. Assign to it instead, as in weight.grad[:3] = 0."
            )
        if not _by_rows(first):
            return self._reduced(function, arguments, keywords)
        if name == "__set__" and function.__self__ is torch.Tensor.data:
            self._write(first, arguments[1])
            return None
        if name in DRAWS or name == "__setitem__" or getattr(function, "__module__", "") == "torch.nn.init":
            whole = self._whole(first)
            given = map_tensors(lambda each: whole if each is first else self._whole(each), (arguments, keywords))
            made = function(*given[0], **given[1])
            return (
                self._write(first, whole) if changes else self._write(torch.empty_like(first, dtype=made.dtype), made)
            )
        result = self._reduced(function, arguments, keywords)
        for each in result if isinstance(result, tuple) else [result]:
            if is_fsdp_shard(each) and not _by_rows(each) and each._base is not None and each.numel():
                self._copies[_memory(each)] = each
        return result

    def _reduced(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        """The call's result. That of a sum or norm is the same on every rank, and not a share."""
        result = function(*arguments, **keywords)
        if not (is_fsdp_shard(result) and result.placements[0].is_partial()):
            return result
        if not self.is_bitwise:
            return result.redistribute(placements=[Replicate()])
        # Only whole tensors give the bits of one process.
        given = map_tensors(partial(self._whole, keeps_graph=True), (arguments, keywords))
        return DTensor.from_local(function(*given[0], **given[1]), result.device_mesh, [Replicate()])


OUTSIDE = (
    "Under FSDP, a block's weights are whole only inside its own forward. Use them there, or leave that module out of "
    "fsdp_wrap; with fsdp_wrap none, all weights are whole throughout a step and an eval. Elsewhere, call the model "
    "inside trainer.evaluating(), on every rank."
)


def refuse_hooks(parameters: Iterable[Any], names: Mapping[Any, str]) -> None:
    for each in parameters:
        if each._backward_hooks or getattr(each, "_post_accumulate_grad_hooks", None):
            raise SurestepError(
                f"FSDP cannot shard {names[each]}, which has a hook for its gradient: that would never be called. "
                "Change the gradient in on_before_update, or run without fsdp."
            )


def refuse_model(model: torch.nn.Module, config: Config, ranks: Ranks) -> None:
    sparse = sparse_tables(model)
    for name, each in model.named_parameters():
        reasons = {
            "is quantized": not each.is_floating_point() and type(each) is not torch.nn.Parameter,
            "is complex": each.is_complex(),
            "has sparse gradients": each in sparse,
            "is not contiguous, as with channels_last": not each.is_contiguous(),
        }
        if reason := next((text for text, holds in reasons.items() if holds), None):
            raise SurestepError(f"FSDP cannot shard {name}, which {reason}. Change that, or run without fsdp.")
    names = {each: name for name, each in model.named_parameters()}
    refuse_hooks([each for each in names if each.ndim], names)
    loose = [
        f"{name}.{key}".lstrip(".")
        for name, module in model.named_modules()
        for key, each in vars(module).items()
        if torch.is_tensor(each) and each.is_meta
    ]
    if loose := sorted(set().union(*ranks.gather(loose))):
        raise SurestepError(
            f"{some(loose)} is on the meta device, and FSDP sends out only parameters and buffers. Make it a buffer."
        )
    empty = [name for name, each in (*model.named_parameters(), *model.named_buffers()) if each.is_meta]
    if empty := ranks.gather(empty)[0]:
        raise SurestepError(
            f"{some(empty)} is on the meta device on rank 0, which hands out the values. Load it there."
        )
    for name, module in model.named_modules():
        if getattr(module, "max_norm", None) is not None and isinstance(
            module, torch.nn.Embedding | torch.nn.EmbeddingBag
        ):
            raise SurestepError(
                f"{name} has a max_norm, which would change only FSDP's passing copy. Drop one of the two."
            )
        if ranks.dp_size > 1 and isinstance(rate := getattr(module, "layerdrop", 0), float) and rate:
            raise SurestepError(
                f"{name or 'The model'} has a layerdrop of {rate}, but under FSDP all ranks must run the same blocks. "
                "Set it to 0, or run without fsdp."
            )
    if config.fsdp_offload and config.mixed_precision == "fp16":
        raise SurestepError("fp16's loss scaling needs the gradients on the device. With fsdp_offload, use bf16.")


def try_optimizers(updaters: Sequence[Updater], config: Config, device: torch.device) -> None:
    for part in (part for updater in updaters for part in optimizers_in(updater.optimizer)):
        kind, first = type(part).__name__, part.param_groups[0]["params"][0]
        dtype = first.dtype if first.dtype not in HALVES or config.pure_bf16 else torch.float32
        change = math.inf if kind in ("Muon", "SparseAdam") else change_when_cut(part, dtype, device)
        if change > (0.1 if dtype in HALVES else 1e-4):
            raise SurestepError(
                f"optimizer {kind} works on whole tensors, and FSDP hands it some of their rows. Use another "
                "optimizer, or run without fsdp."
            )
        if math.isnan(change):
            log.warning(
                f"FSDP hands {kind} some rows of each tensor, and no second one could be made to try that. If it looks "
                "at whole tensors, as LAMB and Shampoo do, it trains otherwise than without fsdp."
            )
        elif change and config.bitwise:
            log.warning(
                f"bitwise does not hold under FSDP: on this device, {kind} rounds otherwise where a tensor is cut."
            )


def refuse_gradients_on_shards(sharded: Iterable[torch.Tensor], trained: TrainableParameters) -> None:
    if names := [trained.names[each] for each in sharded if each.grad is not None]:
        raise SurestepError(f"The loss has read this rank's shard of {some(names)}, and not the whole. {OUTSIDE}")


def refuse_thawed(with_gradients: Iterable[torch.Tensor], trained: TrainableParameters) -> None:
    if names := sorted(trained.names[each] for each in with_gradients):
        raise SurestepError(
            f"{some(names)} got a gradient that no optimizer takes. Under FSDP, set requires_grad between steps, as in "
            "on_step_start, and not inside the forward pass."
        )


def refuse_edited(by_rank: Sequence[Sequence[str]]) -> None:
    if names := sorted(set().union(*by_rank)):
        raise SurestepError(
            f"The forward pass changes {some(names)}, which under FSDP is a passing copy, so the change would be lost. "
            "Make it a buffer, or change it in on_step_end, or run without fsdp."
        )


def refuse_moved(stand_ins: Mapping[Any, torch.Tensor]) -> None:
    for parameter, stand_in in stand_ins.items():
        if (
            parameter.dtype == stand_in.dtype
            and stand_in.numel()
            and local_part(parameter).data_ptr() != stand_in.data_ptr()
        ):
            raise SurestepError(
                "FSDP has moved its shards, as it may in load_state_dict or to(), and the optimizer no longer reaches "
                "them. Do that before the Trainer is made, or use init_from or trainer.load()."
            )


@contextmanager
def explaining_shards() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "out of bounds for storage of size 0" in str(error) or "data is not allocated yet" in str(error):
            raise SurestepError(
                "A weight was needed after FSDP had let go of its block. A block must return its results as tensors, "
                "or in tuples, lists, dicts or dataclasses. Leave any other out of fsdp_wrap, or set that to none."
            ) from error
        if "mixed torch.Tensor and DTensor" not in str(error):
            raise
        raise SurestepError(f"A sharded weight was used where it is not gathered. {OUTSIDE}") from error
