"""What to write, for a loss that fails or that trains less than it seems to."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ..errors import SurestepError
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
