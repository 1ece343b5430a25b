"""Makes Accelerate's `save_state` and `load_state` get and set the model's weights through surestep's `Backend`.

Left alone, Accelerate would save the wrapped model's state dict. The back end instead uses the unwrapped model's names,
saves the fp32 master copies of 16-bit weights, adds the tensors of a `loss_fn` that is a module, and leaves out a PEFT
adapter's base model.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from ..storage.shards import WEIGHTS_FILE, load_mapped
from ..user_types import StateDict


class AcceleratorStateHooks:
    """The Accelerator's save and load pre-hooks. They also apply when a user calls `save_state` or `load_state`."""

    def __init__(
        self, accelerator: Accelerator, get_weights: Callable[[], StateDict], load_weights: Callable[[StateDict], None]
    ) -> None:
        self._accelerator = accelerator
        self._get_weights = get_weights
        self._load_weights = load_weights
        self._weights_to_save: object = None  # It is set only during `save`.
        accelerator.register_save_state_pre_hook(self._before_saving)
        accelerator.register_load_state_pre_hook(self._before_loading)

    def _before_saving(self, models: list[nn.Module], weights: list[object], folder: str) -> None:
        weights[:] = [self._get_weights() if self._weights_to_save is None else self._weights_to_save]

    def _before_loading(self, models: list[nn.Module], folder: str) -> None:
        models.clear()  # Accelerate then loads no model itself.
        self._load_weights(load_mapped(Path(folder) / WEIGHTS_FILE))

    def save(self, folder: Path, weights: object, skipped_optimizers: Sequence[AcceleratedOptimizer]) -> None:
        """Call `save_state` with `weights` as the content of the weights file.

        Accelerate cannot leave an optimizer out, so for each of `skipped_optimizers` it writes an empty state.
        """
        with ExitStack() as stack:
            self._weights_to_save = weights
            stack.callback(setattr, self, "_weights_to_save", None)
            for optimizer in skipped_optimizers:
                optimizer.state_dict = dict  # Calling it returns {}.
                stack.callback(delattr, optimizer, "state_dict")
            # Unlike safetensors, torch's format keeps shared and strided tensors. It is read back with weights_only.
            self._accelerator.save_state(str(folder), safe_serialization=False)
