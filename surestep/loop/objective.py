"""The model's contract: from an output to weighted losses.

What to write, for a loss that fails or that trains less than it seems to.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ..config import Config
from ..data.plan import Weights
from ..errors import SurestepError, did_you_mean
from ..losses.hf_caller import caller_for
from ..losses.torch_losses import StockLoss, is_stock
from ..messages import WrappedLogger, some

log = WrappedLogger(__name__)


OF_A_TARGET = ("target", "targets", "label", "labels", "y", "y_true", "truth")


def explain_loss_failure(loss_fn: Any, batch: Any, error: Exception) -> None:
    """Raises if the loss was written for a target, and has failed on the batch."""
    names = []
    with suppress(TypeError, ValueError):
        names = list(inspect.signature(getattr(loss_fn, "forward", loss_fn)).parameters)
    if names[1:] and names[1] in OF_A_TARGET and not torch.is_tensor(batch):
        raise SurestepError(
            f'loss_fn is called with the whole batch, here a {type(batch).__name__}, as its "{names[1]}", and failed: '
            f"{error}. Take the target out first, as in `_, {names[1]} = batch`."
        ) from error


@contextmanager
def explaining_no_grad() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if torch.is_grad_enabled() or "require grad" not in str(error):
            raise
        raise SurestepError(
            f"The model or its loss takes a gradient in eval, where autograd is off ({error}). Set eval_grad to true."
        ) from error


def warn_of_strangers(loss: torch.Tensor, named: Collection[torch.Tensor], leaf_of: Callable[[Any], Any]) -> None:
    """Of parameters that get a gradient, and belong neither to the model nor to a loss module."""
    known = {*named, *map(leaf_of, named)}
    waiting, seen, strangers = [loss.grad_fn], set(), []
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), torch.nn.Parameter) and leaf not in known:
                strangers.append(str(list(leaf.shape)))
    if strangers:
        log.warning(
            f"The loss depends on parameters that are not trained or saved, of shape {some(strangers)}: they are not "
            "part of the model. To train them, make them part of the model, or of a module that you give as loss_fn. "
            "If they are a teacher's, name it in companions."
        )


# The output with which a model skips the step's update.
SKIP = "skip_update"


class Scalars(dict[str, Any]):
    """An output that is already reduced to its single numbers."""


def weight_of(weights: Weights, key: str) -> float:
    return weights.get(key, weights[""])


class Objective:
    """Owns the loss's factors, and knows how to call the model and what in its output is the loss."""

    def __init__(self, model: torch.nn.Module, loss_fn: Any, config: Config, may_soften: bool = False) -> None:
        if loss_fn is not None and (not callable(loss_fn) or isinstance(loss_fn, type)):
            raise SurestepError(f"loss_fn is {loss_fn!r}. Give a function, or a module such as nn.CrossEntropyLoss().")
        self.model = model
        self.call = caller_for(model, loss_fn, config)
        self.stock = StockLoss(loss_fn, self.call, may_soften) if is_stock(loss_fn) else None
        self.loss_fn = self.stock or loss_fn
        self.loss_weights = dict(config.loss_weights)
        self.sums = bool(self.stock and self.stock.sums)  # Whether the loss is a sum, where any other is a mean.

    def described(self) -> dict[str, str]:
        return {"the loss": self.stock.described()} if self.stock else {}

    def weights_for(self, weights: Weights) -> Weights:
        """Those that hold for the loss that has just been computed."""
        return self.stock.chosen(weights) if self.stock else weights

    def scalars(self, output: Any, batch: Any = None) -> dict[str, Any]:
        """The output's single numbers by name. With `batch`, the output goes through `loss_fn` first."""
        if self.loss_fn is not None and batch is not None:
            try:
                output = self.loss_fn(output, batch)
            except (TypeError, AttributeError) as error:
                explain_loss_failure(self.loss_fn, batch, error)
                raise
        if type(output) is Scalars:
            return output
        if isinstance(output, torch.Tensor) and output.ndim == 0:
            return Scalars(loss=output)
        if not isinstance(output, Mapping):
            found = f"a tensor of shape {tuple(output.shape)}" if torch.is_tensor(output) else type(output).__name__
            raise SurestepError(
                f"{'The model' if self.loss_fn is None else 'loss_fn'} returned {found}, which is not a loss. "
                'Return one number, or a mapping with "loss" or "*_loss" keys, or give loss_fn(output, batch), '
                "such as loss_fn=nn.CrossEntropyLoss()."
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
