"""Under `bitwise`, BatchNorm's running statistics take in every micro-batch by place, and not just those of rank 0.

A training pass normalizes with the batch's own statistics, and only writes the running ones. So it is given zeros to
write to, and what it leaves there is folded into the real ones once the step's passes are over.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .buffers import saved_buffers
from .ranks import Ranks
from .together import all_rows

NAMES = ("running_mean", "running_var", "num_batches_tracked")


def _only_writes(layer: nn.Module) -> bool:
    """A subclass with a forward of its own may read them too."""
    return type(layer).forward is _BatchNorm.forward and getattr(layer, "running_mean", None) is not None


def _fold(layer: Any, mean: torch.Tensor, variance: torch.Tensor, calls: int) -> None:
    for running, new in ((layer.running_mean, mean), (layer.running_var, variance)):
        if layer.momentum is None:  # The plain mean over all batches.
            running.add_((new - running) * (calls / (layer.num_batches_tracked + calls)))
        else:
            running.mul_((1 - layer.momentum) ** calls).add_(new)
    layer.num_batches_tracked += calls


class RunningStatistics:
    """Owns what this rank's micro-batches have written in one pass. It also watches all other saved buffers."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self.model = model
        self.ranks = ranks
        layers: dict[str, Any] = {name: each for name, each in model.named_modules() if _only_writes(each)}
        self.layers = list(layers.values())
        folded = {f"{name}.{buffer}".lstrip(".") for name in layers for buffer in NAMES}
        self._others = [name for name in saved_buffers(model) if name not in folded]
        self._before: list[torch.Tensor] = []
        # For each round and each layer: the number of calls, and the buffers that they wrote to.
        self._rounds: list[dict[nn.Module, list[Any]]] = []
        self._real: dict[nn.Module, list[torch.Tensor]] = {}
        self._counts = False  # Whether a call now is a real micro-batch's, and not a filler's or a recomputation.

    @contextmanager
    def kept_apart(self) -> Iterator[None]:
        self._rounds = []
        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(torch.compiler.disable(self._enter)))
                hooks.enter_context(layer.register_forward_hook(torch.compiler.disable(self._leave), always_call=True))
            yield

    def _enter(self, layer: nn.Module, _: Any) -> None:
        if not (self._rounds and layer.training):
            return
        self._real[layer] = [getattr(layer, name) for name in NAMES]
        written = self._rounds[-1] if self._counts else {}
        if layer not in written:
            written[layer] = [0, *map(torch.zeros_like, self._real[layer])]
        written[layer][0] += 1
        for name, buffer in zip(NAMES, written[layer][1:], strict=True):
            setattr(layer, name, buffer)

    def _leave(self, layer: nn.Module, *_: Any) -> None:
        for name, buffer in zip(NAMES, self._real.pop(layer, ()), strict=False):
            setattr(layer, name, buffer)

    def begin_round(self, is_filler: bool) -> None:
        if not self._rounds:
            self._before = [self.model.get_buffer(name).detach().clone() for name in self._others]
        self._rounds.append({})
        self._counts = not is_filler

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Around the backward pass, in which gradient checkpointing calls layers again."""
        counts, self._counts = self._counts, False
        yield
        self._counts = counts

    def end_pass(self) -> list[str]:
        """Returns the other buffers that the pass has changed, each only once."""
        if self.layers:
            self._fold_rounds()
        self._rounds = []
        if not self._others:
            return []
        pairs = zip(self._others, self._before, map(self.model.get_buffer, self._others), strict=True)
        mine = [name for name, old, new in pairs if not torch.equal(old.nan_to_num(), new.nan_to_num())]
        moved = sorted(set().union(*self.ranks.gather(mine)))
        self._others = [name for name in self._others if name not in moved]
        return moved

    @torch.no_grad()
    def _fold_rounds(self) -> None:
        layers, world = self.layers, self.ranks.world
        zeros: dict[nn.Module, list[Any]] = {
            layer: [0, *[torch.zeros_like(layer.running_mean)] * 2] for layer in layers
        }
        mine = [[written.get(layer) or zeros[layer] for layer in layers] for written in self._rounds]
        calls = self.ranks.gather([[entry[0] for entry in entries] for entries in mine])
        if not any(count for theirs in calls for counts in theirs for count in counts):
            return
        rows = torch.stack([torch.cat([part for entry in entries for part in entry[1:3]]) for entries in mine])
        rows = (all_rows(rows, [len(mine)] * world) if world > 1 else rows).view(world, len(mine), -1)
        sizes = [len(layer.running_mean) for layer in layers for _ in range(2)]
        for number in range(len(mine)):
            for rank in range(world):
                parts = rows[rank, number].split(sizes)
                for index, count in enumerate(calls[rank][number]):
                    if count:
                        _fold(layers[index], parts[2 * index], parts[2 * index + 1], count)
