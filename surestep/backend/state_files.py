"""Accelerate's `save_state` and `load_state`, with the model's weights as the back end gives and takes them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ..storage.shards import WEIGHTS, load_mapped


class StateFiles:
    """Owns the two hooks on the Accelerator."""

    def __init__(self, accelerator: Accelerator, weights: Callable[[], Any], load: Callable[[Any], None]) -> None:
        self.accelerator = accelerator
        self.weights = weights
        self.load = load
        accelerator.register_save_state_pre_hook(self._before_saving)
        accelerator.register_load_state_pre_hook(self._before_loading)

    def _before_saving(self, models: list[Any], weights: list[Any], folder: str) -> None:
        weights[:] = [self.weights()]

    def _before_loading(self, models: list[Any], folder: str) -> None:
        models.clear()
        self.load(load_mapped(Path(folder) / WEIGHTS))

    def save(self, folder: Path, weights: Any, left_out: Sequence[Any]) -> None:
        """Accelerate cannot leave an optimizer out, so for those that are `left_out` it writes an empty file."""
        with ExitStack() as stack:
            stack.callback(setattr, self, "weights", self.weights)
            self.weights = lambda: weights
            for wrapper in left_out:
                wrapper.state_dict = dict
                stack.callback(delattr, wrapper, "state_dict")
            # torch's format keeps shared and strided tensors as they are. It is read back with weights_only.
            self.accelerator.save_state(str(folder), safe_serialization=False)
