"""The model's contract: from a batch to a call, and from an output to weighted losses."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ..data.plan import Weights
from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger

log = WrappedLogger(__name__)

# The output with which a model skips the step's update.
SKIP = "skip_update"


class Scalars(dict[str, Any]):
    """An output that is already reduced to its single numbers."""


def weight_of(weights: Weights, key: str) -> float:
    return weights.get(key, weights[""])


class Objective:
    """Owns the loss's factors, and knows how to call the model and what in its output is the loss."""

    def __init__(
        self, model: torch.nn.Module, loss_fn: Callable[[Any, Any], Any] | None, loss_weights: Mapping[str, float]
    ) -> None:
        self.model = model
        self.loss_fn = loss_fn
        self.loss_weights = dict(loss_weights)
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self.takes = None if takes_any else set(parameters)
        self.wants_optimizer_name = "optimizer_name" in parameters
        self._dropped: set[str] = set()

    def call(self, module: Callable[..., Any], inputs: Any, optimizer: str | None = None) -> Any:
        """`module` is the model, or a wrapper around it."""
        if self.wants_optimizer_name:
            module = partial(module, optimizer_name=optimizer)
        if isinstance(inputs, tuple | list):
            return module(*(inputs[:-1] if self.loss_fn and len(inputs) > 1 else inputs))
        if isinstance(inputs, Mapping):
            return module(**self._taken(inputs))
        return module(inputs)

    def _taken(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.takes is None or self.takes.issuperset(inputs):
            return inputs
        taken = {key: inputs[key] for key in inputs if key in self.takes}
        if not taken:
            raise SurestepError(
                f"The batch has the keys {list(inputs)}, but the model's forward takes {sorted(self.takes)}. "
                "Rename one side."
            )
        if new := inputs.keys() - self.takes - self._dropped:
            log.info(f"The model's forward does not take {', '.join(sorted(new))}: left out of the call.")
            self._dropped |= new
        return taken

    def scalars(self, output: Any, batch: Any = None) -> dict[str, Any]:
        """The output's single numbers by name. With `batch`, the output goes through `loss_fn` first."""
        if self.loss_fn and batch is not None:
            output = self.loss_fn(output, batch)
        if type(output) is Scalars:
            return output
        if isinstance(output, torch.Tensor) and output.ndim == 0:
            return Scalars(loss=output)
        if not isinstance(output, Mapping):
            found = f"a tensor of shape {tuple(output.shape)}" if torch.is_tensor(output) else type(output).__name__
            raise SurestepError(
                f"{'loss_fn' if self.loss_fn else 'The model'} returned {found}, which is not a loss. Return one "
                'number, or a mapping with "loss" or "*_loss" keys, or give loss_fn(output, batch).'
            )
        scalars = Scalars()
        for key, value in output.items():
            if value.ndim == 0 if isinstance(value, torch.Tensor) else isinstance(value, int | float):
                scalars[key] = value
            elif isinstance(value, torch.Tensor) and (
                key == "loss" or (key.endswith(("_loss", SKIP)) and value.numel() == 1)
            ):
                if value.numel() != 1:
                    raise SurestepError(f'"loss" has shape {tuple(value.shape)}. Return its mean.')
                scalars[key] = value.reshape(())
        return scalars

    def terms(self, scalars: Mapping[str, Any], only: str | None = None) -> list[tuple[str, float]]:
        """The outputs that make up the loss, each with its factor."""
        keys = [only] if only else ["loss"] if "loss" in scalars else [key for key in scalars if key.endswith("_loss")]
        if not keys or keys[0] not in scalars:
            wanted = f'"{only}"' if only else '"loss" or "*_loss"'
            raise SurestepError(
                f"The model returned no {wanted}; its single numbers are {list(scalars)}. "
                "Put the labels in the batch, or give loss_fn(output, batch)."
            )
        for key in self.loss_weights:
            if key not in keys and not only:
                message = f'loss_weights names "{key}", but the loss is made of {keys}.{did_you_mean(key, keys)}'
                if "loss" in keys:
                    message += ' A "loss" output is used as it is: leave it out to have the parts weighted.'
                raise SurestepError(message)
        return [(key, self.loss_weights.get(key, 1.0)) for key in keys]
