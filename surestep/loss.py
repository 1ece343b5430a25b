"""The model's contract: from a batch to a call, and from an output to weighted losses."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from .backend import Backend
from .errors import SurestepError, did_you_mean
from .loggers import WrappedLogger
from .plan import Weights

log = WrappedLogger(__name__)

# A number to log: key, value, weight and factor. The mean of a key is sum(value * weight * factor) / sum(weight).
Entry = tuple[str, Any, float, float]
# Keys of the loss's terms. Each term has its own weights, so the loss is the sum of their means.
TERM = "loss:"
# The output with which a model skips the step's update.
SKIP = "skip_update"


class Scalars(dict[str, Any]):
    """An output that is already reduced to its single numbers."""


def weight_of(weights: Weights, key: str) -> float:
    return weights.get(key, weights[""])


class Objective:
    def __init__(self, backend: Backend, loss_fn: Callable[[Any, Any], Any] | None) -> None:
        self.backend, self.loss_fn = backend, loss_fn
        self.loss_weights = dict(backend.config.loss_weights)
        parameters = inspect.signature(backend.model.forward).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self.takes = None if takes_any else set(parameters)
        self.wants_optimizer_name = "optimizer_name" in parameters
        self._dropped: set[str] = set()

    def call(self, module: Callable[..., Any], batch: Any, cast: bool = True, optimizer: str | None = None) -> Any:
        inputs = self.backend.cast_inputs(batch) if cast else batch
        if self.wants_optimizer_name:
            module = partial(module, optimizer_name=optimizer)
        if isinstance(inputs, tuple | list):
            output = module(*(inputs[:-1] if self.loss_fn and len(inputs) > 1 else inputs))
        elif isinstance(inputs, Mapping):
            output = module(**self._taken(inputs))
        else:
            output = module(inputs)
        return self.backend.cast_output(output)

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
        for key in () if only else self.loss_weights:
            if key not in keys:
                raise SurestepError(
                    f'loss_weights names "{key}", but the loss is made of {keys}.{did_you_mean(key, keys)}'
                    + (
                        ' A "loss" output is used as it is: leave it out to have the parts weighted.'
                        if "loss" in keys
                        else ""
                    )
                )
        return [(key, self.loss_weights.get(key, 1.0)) for key in keys]

    def entries(self, scalars: Mapping[str, Any], terms: list[tuple[str, float]], weights: Weights) -> list[Entry]:
        """What one micro-batch adds to the logged figures."""
        if len(weights) > 1 and not any(key in weights for key, _ in terms):
            raise SurestepError(
                f"batch_weight gives weights for {[key for key in weights if key]}, but the loss is made of "
                f"{[key for key, _ in terms]}. Use the same keys, or return one number."
            )
        read = self.backend.read
        entries = [(TERM + key, read(scalars[key]), weight_of(weights, key), factor) for key, factor in terms]
        entries += [(key, read(value), weight_of(weights, key), 1.0) for key, value in scalars.items() if key != "loss"]
        return entries

    def share(
        self, scalars: Mapping[str, Any], terms: list[tuple[str, float]], weights: Weights, totals: Weights
    ) -> Any:
        """This micro-batch's part of the step's loss, times the ranks, since their gradients are averaged."""
        loss = None
        for key, factor in terms:
            value, weight = scalars[key], weight_of(weights, key) if weights else 0.0
            if weight:
                factor *= weight * self.backend.world / weight_of(totals, key)
                value = value if factor == 1 else value * factor
            elif torch.as_tensor(value).isfinite():
                value = value * 0.0
            else:
                value = self.backend.no_loss()  # A mean over nothing is NaN, and NaN times 0 is NaN.
            loss = value if loss is None else loss + value
        return loss
