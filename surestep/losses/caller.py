"""From a batch to a call of the model."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from ..data.containers import attributes, has_attributes
from ..errors import SurestepError
from ..messages import WrappedLogger

log = WrappedLogger(__name__)


class ModelCaller:
    """Knows what the model's forward takes."""

    needs_trial = False
    joins_rows = False  # Whether the model is given no padding.

    def __init__(self, model: torch.nn.Module, has_loss_fn: bool) -> None:
        self.has_loss_fn = has_loss_fn
        self.made_the_batches = False  # Whether surestep's own collator does.
        parameters = dict(inspect.signature(model.forward).parameters)
        self.wants_optimizer_name = parameters.pop("optimizer_name", None) is not None
        kinds = [parameter.kind for parameter in parameters.values()]
        placed = [each for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.named = set(parameters)
        self.takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        self.required = [each.name for each in placed if each.default is each.empty]
        self.most = math.inf if inspect.Parameter.VAR_POSITIONAL in kinds else len(placed)
        self._placed = [each.name for each in placed]
        self._dropped: set[str] = set()
        self._has_warned = False

    def __call__(self, module: Callable[..., Any], inputs: Any, optimizer: str | None = None) -> Any:
        """`module` is the model, or a wrapper around it."""
        if self.wants_optimizer_name:
            module = partial(module, optimizer_name=optimizer)
        if isinstance(inputs, tuple | list):
            count = self.count_for(inputs)
            if self.has_loss_fn and count > max(1, len(self.required)) and not self._has_warned:
                self._warn_of_optional(inputs, count)
            return module(*inputs[:count])
        if isinstance(inputs, Mapping):
            return module(**self._taken(inputs))
        if has_attributes(inputs) and self._goes_by_fields(fields := attributes(inputs)):
            return module(**self._taken(fields))
        return module(inputs)

    # These are for chunked/caller.py, whose calls leave the logits out.

    def try_out(self, forward: Callable[[Any], Any], device: torch.device) -> str | None:
        """Returns what speaks against that on this rank."""
        return None

    def settle(self, objections: list[str | None], eval_reads_logits: bool) -> None:
        """Given every rank's."""

    def keeping_logits(self) -> AbstractContextManager[None]:
        return nullcontext()

    # Batches

    def count_for(self, items: Sequence[Any]) -> int:
        """How many of a tuple's items the model gets. The last is left for `loss_fn`, unless forward needs it."""
        count = len(items) - (self.has_loss_fn and len(items) > max(1, len(self.required)))
        if count > self.most:
            count = int(self.most)
            if not self.has_loss_fn:
                self._say_dropped({f"item {index} of the batch" for index in range(count, len(items))})
        return count

    def _warn_of_optional(self, items: Sequence[Any], count: int) -> None:
        """(x, mask, y) and (x, y, index) look alike."""
        self._has_warned = True
        names, place = self._placed[:count], max(1, len(self.required))
        if names[place:] and list(getattr(items, "_fields", ())[:count]) != names:
            log.warning(
                f'Item {place} of the batch goes to the optional "{names[place]}" of the forward pass, and only the '
                f"last is left for loss_fn. If item {place} is the target, give batch_fn=lambda batch: "
                f"batch[:{place + 1}]. If it is meant, take that argument's default away, or make the batch a mapping."
            )

    def _goes_by_fields(self, fields: Mapping[str, Any]) -> bool:
        """A batch of the user's own making goes in whole wherever forward can take one thing."""
        are_named = fields.keys() >= set(self.required) and not self.named.isdisjoint(fields)
        return are_named and (self.made_the_batches or len(self.required) > 1)

    def _taken(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.takes_any or self.named.issuperset(inputs):
            return inputs
        taken = {key: inputs[key] for key in inputs if key in self.named}
        if not taken:
            raise SurestepError(
                f"The batch has the keys {list(inputs)}, but the model's forward takes {sorted(self.named)}. "
                "Rename one side."
            )
        self._say_dropped(inputs.keys() - self.named)
        return taken

    def _say_dropped(self, names: set[str]) -> None:
        if new := names - self._dropped:
            log.info(f"The model's forward does not take {', '.join(sorted(new))}: left out of the call.")
            self._dropped |= new
