"""BatchNorm's running statistics under the `bitwise` option, where they must not depend on the number of ranks.

Normally only rank 0's micro-batches reach the running statistics. Here all micro-batches of a step do, in the order in
which one process would run them. That is possible because a layer in training mode normalizes with the batch's own
statistics, and only writes the running ones. So each micro-batch gives the layer zeroed buffers to write to. Their
values are merged into the real buffers at the end of the *pass*, one optimizer's run through a step's micro-batches.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .collectives import all_gather_rows, persistent_buffer_names
from .ranks import Ranks

_BUFFER_NAMES = ("running_mean", "running_var", "num_batches_tracked")


def find_layers_with_running_stats(model: nn.Module) -> list[nn.Module]:
    """Return the normalization layers in `model` that update running statistics in training mode."""
    return [module for module in model.modules() if getattr(module, "track_running_stats", False)]


@dataclass
class _LayerUpdate:
    """What one micro-batch has written to a layer's zeroed buffers, and in how many calls of the layer."""

    mean: torch.Tensor
    variance: torch.Tensor
    batches_tracked: torch.Tensor
    calls: int = 0

    @classmethod
    def zeros_for(cls, layer: nn.Module) -> "_LayerUpdate":
        mean, variance, batches_tracked = [torch.zeros_like(getattr(layer, name)) for name in _BUFFER_NAMES]
        return cls(mean, variance, batches_tracked)


class OrderedRunningStats:
    """Records each micro-batch's updates of the running statistics, and applies all ranks' updates in order.

    It also detects when a forward pass changes any other persistent buffer, because such changes cannot be reordered.
    """

    def __init__(self, model: nn.Module, companions: Iterable[nn.Module], ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks
        self._layers: list[nn.Module] = []
        ordered_buffers: set[str] = set()
        for layer_name, module in model.named_modules():
            if _only_writes_running_stats(module):
                self._layers.append(module)
                ordered_buffers.update(f"{layer_name}.{name}".lstrip(".") for name in _BUFFER_NAMES)
        for companion in companions:  # A hook may put one in training mode.
            self._layers += filter(_only_writes_running_stats, companion.modules())
        self._watched_buffers = [name for name in persistent_buffer_names(model) if name not in ordered_buffers]
        self._watched_values: list[torch.Tensor] = []  # The watched buffers' values at the start of the pass.
        self._updates: list[dict[nn.Module, _LayerUpdate]] = []  # One entry for each of this rank's micro-batches.
        self._real_buffers: dict[nn.Module, list[torch.Tensor]] = {}  # They are set aside while their layer runs.
        # Updates are dropped for a recomputation, and for a dummy batch, which a rank runs only to join collectives.
        self._is_recording = False

    @contextmanager
    def hooks_installed(self) -> Iterator[None]:
        """Inside this context, the layers write to zeroed buffers during the micro-batches of a step."""
        self._updates = []
        with ExitStack() as hooks:
            for layer in self._layers:
                swap_in = torch.compiler.disable(self._swap_in_buffers)
                restore = torch.compiler.disable(self._restore_buffers)
                hooks.enter_context(layer.register_forward_pre_hook(swap_in))
                hooks.enter_context(layer.register_forward_hook(restore, always_call=True))
            yield

    def _swap_in_buffers(self, layer: nn.Module, _: object) -> None:
        # `_updates` is empty outside a step's micro-batches. Turning `track_running_stats` off freezes the statistics.
        if not (self._updates and layer.training and layer.track_running_stats):
            return
        self._real_buffers[layer] = [getattr(layer, name) for name in _BUFFER_NAMES]
        updates = self._updates[-1] if self._is_recording else {}
        if layer not in updates:
            updates[layer] = _LayerUpdate.zeros_for(layer)
        update = updates[layer]
        update.calls += 1
        for name, buffer in zip(_BUFFER_NAMES, (update.mean, update.variance, update.batches_tracked), strict=True):
            setattr(layer, name, buffer)

    def _restore_buffers(self, layer: nn.Module, *_: object) -> None:
        if layer in self._real_buffers:
            for name, buffer in zip(_BUFFER_NAMES, self._real_buffers.pop(layer), strict=True):
                setattr(layer, name, buffer)

    def begin_micro_batch(self, is_dummy: bool) -> None:
        if not self._updates:
            self._watched_values = [self._model.get_buffer(name).detach().clone() for name in self._watched_buffers]
        self._updates.append({})
        self._is_recording = not is_dummy

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing inside this context. In a backward pass, gradient checkpointing calls the layers again."""
        was_recording = self._is_recording
        self._is_recording = False
        yield
        self._is_recording = was_recording

    def end_pass(self) -> list[str]:
        """Apply all ranks' updates, and return the names of the other buffers that the pass has changed. Collective."""
        if self._layers:
            self._apply_updates()
        self._updates = []
        if not self._watched_buffers:
            return []
        changed_here = [
            name
            for name, before in zip(self._watched_buffers, self._watched_values, strict=True)
            if not torch.equal(before.nan_to_num(), self._model.get_buffer(name).nan_to_num())
        ]
        return self._ranks.gather_union(changed_here)

    @torch.no_grad()
    def _apply_updates(self) -> None:
        """Gather the updates, and apply each rank's first micro-batch, then each rank's second, and so on."""
        dp_size = self._ranks.dp_size
        no_update = {layer: _LayerUpdate.zeros_for(layer) for layer in self._layers}
        local_updates = [[updates.get(layer, no_update[layer]) for layer in self._layers] for updates in self._updates]
        local_calls = [[update.calls for update in updates] for updates in local_updates]
        calls = self._ranks.gather(local_calls)  # It is indexed by rank, micro-batch and layer.
        if not any(any(by_layer) for by_micro_batch in calls for by_layer in by_micro_batch):
            return

        # A micro-batch's row holds the first layer's mean and variance, then the second layer's, and so on.
        local_rows = [
            torch.cat([tensor for update in updates for tensor in (update.mean, update.variance)])
            for updates in local_updates
        ]
        rows = torch.stack(local_rows)
        if dp_size > 1:
            rows = all_gather_rows(rows, [len(local_rows)] * dp_size, self._ranks)
        rows = rows.view(dp_size, len(local_rows), -1)
        layer_sizes = [2 * len(no_update[layer].mean) for layer in self._layers]
        for micro_batch in range(len(local_rows)):
            for dp_rank in range(dp_size):
                parts = rows[dp_rank, micro_batch].split(layer_sizes)
                for layer, part, count in zip(self._layers, parts, calls[dp_rank][micro_batch], strict=True):
                    if count:
                        mean, variance = part.chunk(2)
                        _apply_update(layer, mean, variance, count)


def _only_writes_running_stats(module: nn.Module) -> bool:
    """Return whether `module` is a BatchNorm with torch's own `forward`. Any other might read the statistics too."""
    return type(module).forward is _BatchNorm.forward and getattr(module, "running_mean", None) is not None


def _apply_update(layer: nn.Module, mean: torch.Tensor, variance: torch.Tensor, calls: int) -> None:
    """Update the layer's real buffers. `mean` and `variance` are zeroed buffers after `calls` calls of the layer."""
    assert isinstance(layer.num_batches_tracked, torch.Tensor)
    momentum: float | None = layer.momentum  # type: ignore[assignment]
    for name, update in (("running_mean", mean), ("running_var", variance)):
        running = layer.get_buffer(name)
        if momentum is None:  # The layer keeps the plain mean over all batches.
            running.add_((update - running) * (calls / (layer.num_batches_tracked + calls)))
        else:
            running.mul_((1 - momentum) ** calls).add_(update)
    layer.num_batches_tracked += calls
