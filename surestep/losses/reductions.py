"""Watches the operations of a forward pass, to learn what its loss divides by and which labels it leaves out.

The losses of a few batches cannot show everything. A loss may be random, and a void label may be too rare to occur in
them. The operations that compute the loss show both. loop/count_search.py uses them as further evidence.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_MEAN = 1  # This is ATen's number for reduction="mean".
_MAX_DIVISORS = 16
_MAX_NOTES = 32
_MAX_CLASSES = 1 << 18


class IgnoredValue(NamedTuple):
    """A value that the code has looked for in a tensor."""

    tensor: torch.Tensor
    value: float
    is_ignore_index: bool  # Whether a cross-entropy has left it out. Otherwise the comparison's purpose is unknown.


class ReductionWatcher(TorchDispatchMode):
    """Takes notes while a loss is computed. It reads single numbers from the device, so it is only for probes.

    Attributes:
        ignored: The values that tensors were compared with, and the `ignore_index` of each cross-entropy.
        class_weights: The vectors that a cross-entropy was weighted by, or that labels have indexed.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.ignored: list[IgnoredValue] = []
        self.class_weights: list[tuple[float, ...]] = []
        self._divisors: dict[float, tuple[float, ...]] = {}  # A single number is recognized by its value.

    def get_divisors(self, loss: float) -> tuple[float, ...]:
        """Return the divisor of each mean that `loss` is made of, or nothing if it was not seen to be computed."""
        return self._divisors.get(loss, ())

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        # They are looked up first, since an in-place operation changes the value by which they are known.
        inherited = [self.get_divisors(argument.item()) for argument in args if _is_number(argument)]
        result = func(*args, **kwargs)
        if not (args and _is_plain(args[0]) and hasattr(func, "_schema")):
            return result
        name = func.overloadpacket.__name__.removesuffix("_")
        self._note_labels(name, args)
        output = result[0] if name.startswith("nll_loss") and isinstance(result, tuple) else result
        if _is_number(output):
            divisors = sum(inherited, ())[:_MAX_DIVISORS]
            if name in ("nll_loss_forward", "nll_loss2d_forward"):
                divisors = (result[1].item(),) if args[3] == _MEAN else ()
            elif args[0].ndim and (name == "mean" or _get_reduction(func, args, kwargs) == _MEAN):
                divisors = (args[0].numel(),)
            elif name == "div" and not any(inherited[:1]):
                divisors = (float(args[1]),)
            if divisors:
                self._divisors[output.item()] = divisors
        return result

    def _note_labels(self, name: str, args: Sequence[Any]) -> None:
        weights = None
        if name in ("nll_loss_forward", "nll_loss2d_forward"):
            self.ignored.append(IgnoredValue(args[1], args[4], is_ignore_index=True))
            weights = args[2]
        elif name == "index" and args[0].ndim == 1 and args[0].is_floating_point():
            weights = args[0] if args[1][0].dtype == torch.int64 else None
        elif args[0].ndim and len(self.ignored) < _MAX_NOTES:
            if name in ("eq", "ne") and isinstance(args[1], int | float):
                self.ignored.append(IgnoredValue(args[0], args[1], is_ignore_index=False))
            elif name in ("ge", "lt", "gt") and isinstance(args[1], int | float) and args[1] == 0:
                self.ignored.append(IgnoredValue(args[0], 0 if name == "gt" else -1, is_ignore_index=False))
            elif name == "isnan" or (name == "eq" and args[1] is args[0]):  # The second is a part of `isfinite`.
                self.ignored.append(IgnoredValue(args[0], torch.nan, is_ignore_index=False))
        if weights is not None and len(weights) <= _MAX_CLASSES:
            self.class_weights = [tuple(weights.tolist()), *self.class_weights[:2]]  # The loss's own come last.


def _get_reduction(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    """Return the `reduction` argument of an operation such as mse_loss, or None if it has none."""
    for index, argument in enumerate(func._schema.arguments):
        if argument.name == "reduction":
            return args[index] if index < len(args) else kwargs.get("reduction", argument.default_value)
    return None


def _is_plain(value: object) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested)


def _is_number(value: Any) -> bool:
    return _is_plain(value) and not value.ndim and value.is_floating_point()
