"""Running the model with other weights for a while: the EMA's, or those of an export."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage.tensors import bare_name, full_shape, is_of_loss, local_part
from ..storage.weights import read_weights
from .base import Backend
from .whole import loss_names

log = WrappedLogger(__name__)


@contextmanager
def swapped_shards(backend: Backend, others: Sequence[torch.Tensor]) -> Iterator[None]:
    """Run with one other tensor for each shard, and then put the real ones back."""
    live = [shard.values for shard in backend.shards()]
    real = [values.to("cpu", copy=True) for values in live]

    def fill(sources: Sequence[torch.Tensor]) -> None:
        with backend.changing_shards():
            for values, source in zip(live, sources, strict=True):
                values.copy_(source)

    try:
        fill(others)
        yield
    finally:
        fill(real)


@contextmanager
def exchanged_shards(backend: Backend, others: Sequence[torch.Tensor]) -> Iterator[None]:
    """The same without a copy of the model: meanwhile, `others` hold the real weights."""
    live = [shard.values for shard in backend.shards()]
    if any(values.dtype != other.dtype for values, other in zip(live, others, strict=True)):
        with swapped_shards(backend, others):  # 16-bit weights would round what they hold.
            yield
        return

    def exchange() -> None:
        with backend.changing_shards():
            for values, other in zip(live, others, strict=True):
                held = values.clone()
                values.copy_(other)
                other.copy_(held)

    exchange()
    try:
        yield
    finally:
        exchange()


def holds_weights_of(backend: Backend, source: Path) -> bool:
    """Whether the model's trained weights are those of `source`, on every rank."""
    try:
        weights = matched_weights(backend, source, warns=False)
    except SurestepError:
        return False
    pairs = ((shard.values, shard.cut_from(weights[shard.name])) for shard in backend.shards())
    return all(backend.ranks.gather(all(torch.equal(mine, theirs.to(mine)) for mine, theirs in pairs)))


def matched_weights(backend: Backend, source: Path, warns: bool = True) -> dict[str, Any]:
    """The weights that `source` holds for this very model, under its live names. All trained ones must be there."""
    found = read_weights(source, adapter=not backend.format.saves_frozen, averaged=True)
    theirs = {bare_name(name): name for name in found}
    live = backend.live_tensors()
    # By the tensor, because tied weights may be stored under one of their names.
    by_tensor = {id(live[name]): found[theirs[bare_name(name)]] for name in live if bare_name(name) in theirs}
    weights = {name: by_tensor[id(tensor)] for name, tensor in live.items() if id(tensor) in by_tensor}
    # The model is of use without the loss's tensors, and the other way round they need no place.
    weights = {name: live[name].detach() for name in loss_names(backend.whole) if name in live} | weights
    wrong = [shard.name for shard in backend.shards() if getattr(weights.get(shard.name), "shape", None) != shard.shape]
    wrong += [
        name
        for name, tensor in live.items()
        if name in weights
        and name not in wrong
        and torch.is_tensor(tensor)
        and weights[name].shape != full_shape(tensor)
    ]
    if wrong:
        raise SurestepError(
            f"{source} does not fit the model: {', '.join(wrong[:3])} ({len(wrong)} in all) is missing or has another "
            "shape. Give the options that built the model then."
        )
    extra = sorted(name for name in theirs.keys() - set(map(bare_name, live)) if not is_of_loss(name))
    if warns:
        backend.format.warn_of_other_settings(source)
    if extra and warns:
        log.warning(
            f"{source} holds tensors that the model has no place for: {', '.join(extra[:3])} ({len(extra)} in all)."
        )
    return weights


@contextmanager
def weights_from(backend: Backend, source: Path) -> Iterator[None]:
    """Run with the weights and buffers of `source`, and then put the model's own back."""
    weights, shards = matched_weights(backend, source), backend.shards()
    trained = set(map(id, backend.trained.ever))
    others = {
        name: local_part(tensor).data
        for name, tensor in backend.live_tensors().items()
        if name in weights and torch.is_tensor(tensor) and id(tensor) not in trained
    }
    own = {name: values.to("cpu", copy=True) for name, values in others.items()}
    try:
        backend.load_weights({name: weights[name] for name in others})
        with swapped_shards(backend, [shard.cut_from(weights[shard.name]) for shard in shards]):
            yield
    finally:
        with backend.changing_shards():
            for name, values in others.items():
                values.copy_(own[name])
