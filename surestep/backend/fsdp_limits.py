"""What FSDP cannot train as it was meant."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..config import Config
from ..errors import SurestepError
from ..messages import WrappedLogger, some
from ..optim.build import Updater
from ..optim.joint import optimizers_in
from ..optim.parameters import sparse_tables
from ..storage.tensors import local_part
from .masters import HALVES
from .ranks import Ranks
from .slicing import change_when_cut
from .trained import Trained

log = WrappedLogger(__name__)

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
        if ranks.world > 1 and isinstance(rate := getattr(module, "layerdrop", 0), float) and rate:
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


def refuse_gradients_on_shards(sharded: Iterable[torch.Tensor], trained: Trained) -> None:
    if names := [trained.names[each] for each in sharded if each.grad is not None]:
        raise SurestepError(f"The loss has read this rank's shard of {some(names)}, and not the whole. {OUTSIDE}")


def refuse_thawed(with_gradients: Iterable[torch.Tensor], trained: Trained) -> None:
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
