"""Runs the model with other weights for a while, such as the EMA's or those of the run's best export.

The weights are copied into the shards that the optimizers step, so this works under any parallel setup. All functions
are collective.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from ..backend import Backend
from ..backend.model_with_loss import loss_tensor_names
from ..errors import SurestepError
from ..messages import list_names
from ..storage.tensors import full_shape, is_loss_tensor, local_part, strip_wrappers


@contextmanager
def use_weights_from(backend: Backend, source: Path) -> Iterator[None]:
    """Run the block with the weights and buffers of a checkpoint or an export, and then put the model's own back."""
    weights = read_matching_weights(backend, source)
    shards = backend.shards()
    trained_ids = set(map(id, backend.trainable.ever_trained))
    # Buffers and frozen weights have no shards.
    untrained = {
        name: local_part(tensor).data
        for name, tensor in backend.live_state_dict().items()
        if name in weights and torch.is_tensor(tensor) and id(tensor) not in trained_ids
    }
    backups = {name: values.to("cpu", copy=True) for name, values in untrained.items()}
    try:
        backend.load_weights({name: weights[name] for name in untrained})
        with _replace_shards(backend, [shard.cut_from(weights[shard.name]) for shard in shards]):
            yield
    finally:
        with backend.changing_shards():
            for name, values in untrained.items():
                values.copy_(backups[name])


@contextmanager
def swap_shards(backend: Backend, others: Sequence[torch.Tensor]) -> Iterator[None]:
    """Run the block with the values of `others` in the shards. The two trade places, so that no backup is needed."""
    live = [shard.values for shard in backend.shards()]
    if any(values.dtype != other.dtype for values, other in zip(live, others, strict=True)):
        with _replace_shards(backend, others):  # A round trip through 16-bit weights would round `others`.
            yield
        return

    def swap() -> None:
        with backend.changing_shards():
            for values, other in zip(live, others, strict=True):
                previous = values.clone()
                values.copy_(other)
                other.copy_(previous)

    swap()
    try:
        yield
    finally:
        swap()


@contextmanager
def _replace_shards(backend: Backend, others: Sequence[torch.Tensor]) -> Iterator[None]:
    """Run the block with the values of `others` in the shards. Meanwhile the real weights are kept on the host."""
    live = [shard.values for shard in backend.shards()]
    backups = [values.to("cpu", copy=True) for values in live]

    def fill(sources: Sequence[torch.Tensor]) -> None:
        with backend.changing_shards():
            for values, source in zip(live, sources, strict=True):
                values.copy_(source)

    try:
        fill(others)
        yield
    finally:
        fill(backups)


def has_weights_of(backend: Backend, source: Path) -> bool:
    """Return whether the model's trained weights equal those of `source`, on every rank."""
    try:
        weights = read_matching_weights(backend, source)
    except SurestepError:
        return False
    is_equal = all(
        torch.equal(shard.values, shard.cut_from(weights[shard.name]).to(shard.values)) for shard in backend.shards()
    )
    return all(backend.ranks.gather(is_equal))


def read_matching_weights(backend: Backend, source: Path) -> dict[str, torch.Tensor]:
    """Return the weights that `source` holds for this model, under the model's names, and averaged if possible.

    It is an error if a parameter or a buffer is missing, if any tensor has another shape, if the model has no place for
    one of the stored tensors, or if an adapter was trained with another scale.
    """
    saved = backend.model_format.read(source, averaged=True)
    saved_names = {strip_wrappers(name): name for name in saved}
    live = backend.live_state_dict()

    # Tied weights may be stored under only one of their names, so they are looked up by the tensor's identity.
    saved_by_id = {
        id(tensor): saved[saved_names[strip_wrappers(name)]]
        for name, tensor in live.items()
        if strip_wrappers(name) in saved_names
    }
    # The model is usable without the loss's tensors. Those keep their values if `source` lacks them.
    weights = {name: live[name].detach() for name in loss_tensor_names(backend.model_with_loss) if name in live}
    weights |= {name: saved_by_id[id(tensor)] for name, tensor in live.items() if id(tensor) in saved_by_id}

    wrong = [shard.name for shard in backend.shards() if getattr(weights.get(shard.name), "shape", None) != shard.shape]
    for name, tensor in live.items():
        if name in wrong or not torch.is_tensor(tensor):
            continue
        if name in weights:
            if weights[name].shape != full_shape(tensor):
                wrong.append(name)
        elif not backend.model_format.may_be_missing(strip_wrappers(name)):
            wrong.append(name)
    if wrong:
        raise SurestepError(
            f"{source} does not fit the model: {', '.join(wrong[:3])} ({len(wrong)} in all) is missing or has a "
            "different shape. Use the options that the model was built with when these weights were saved, or load "
            "only part of the weights with init_from and init_ignore."
        )

    unused_names = saved_names.keys() - set(map(strip_wrappers, live))
    unused = [name for name in unused_names if not (is_loss_tensor(name) or backend.model_format.may_stay_unused(name))]
    if unused:
        raise SurestepError(
            f"{source} contains tensors that the model does not have: {list_names(sorted(unused), 3)}. Use the options "
            "that the model was built with when these weights were saved, or load only part of the weights with "
            "init_from and init_ignore."
        )
    other_settings = backend.model_format.describe_other_settings(source)
    if other_settings:
        raise SurestepError(other_settings)
    return weights
