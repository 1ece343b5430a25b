"""The things in a batch that a loss may be the mean of, such as the rows of a tensor or its labels that are not 255.

loop/loss_normalization.py finds out which of these counts a user's loss divides by. A `Count` is plain data, so that a
checkpoint can store it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..user_types import Batch
from .containers import get_fields, is_dataclass_like

# The way from a batch to one of its tensors. A step is (kind, key), and the kind is "item", "attribute" or "each",
# which stands for all entries of a list.
Path = tuple[tuple[str, Any], ...]

_USUAL_IGNORED_VALUES = (-100, -1, 255, 0)
_MAX_DEPTH = 4
_MAX_INDEXED_ITEMS = 16  # A longer list is taken to have one entry for each example.
_CODE = {
    "rows": "len({tensor})",
    "elements": "{tensor}.numel()",
    "sum": "{tensor}.sum()",
    "other than": "({tensor} != {value}).sum()",
    "not negative": "({tensor} >= 0).sum()",
    "finite": "{tensor}.isfinite().sum()",
    "class weights": "class_weights[{tensor}[{tensor} != {value}]].sum()",
}


class Count(NamedTuple):
    """One way to count the items of a batch."""

    kind: str  # It is one of the keys of `_CODE`, or the kind of one of the three constants below.
    path: Path = ()
    value: float | None = None  # The value that does not count.
    skips_first: bool = False  # Whether each row's first element is left out, as for next-token prediction.
    class_weights: tuple[float, ...] = ()
    is_after_batch_fn: bool = False  # Whether it reads the batch that `batch_fn` and `train_batch_fn` have made.
    # Whether the loss divides by max(count, 1), and has a value without any item, as a detector's does without boxes.
    is_clamped: bool = False

    def measure(self, batch: Batch, num_examples: int) -> float:
        """Return the count for `batch`. A LookupError or an AttributeError means that the batch lacks the tensor."""
        if self.kind not in _CODE:
            return float(num_examples)
        return float(sum(map(self._measure_tensor, find_tensors(batch, self.path))))

    def _measure_tensor(self, tensor: torch.Tensor) -> float:
        if self.skips_first:
            tensor = tensor[..., 1:]
        if self.kind == "rows":
            return tensor.shape[0]
        if self.kind == "elements":
            return tensor.numel()
        if self.kind == "sum":
            return (tensor.cpu().double() if tensor.is_floating_point() else tensor).sum().item()
        if self.kind == "not negative":
            return int((tensor >= 0).count_nonzero())
        if self.kind == "finite":
            return int(tensor.isfinite().count_nonzero())
        if not tensor.is_floating_point():
            tensor = tensor.long()  # In a tensor of bytes, -100 would wrap around.
        if self.kind == "other than":
            return int(torch.as_tensor(tensor != self.value).count_nonzero())
        labels = tensor[tensor != self.value].cpu()
        return torch.tensor(self.class_weights, dtype=torch.float64)[labels].sum().item()

    def describe(self) -> str:
        """Return Python code that computes the count from `batch`."""
        tensor = "batch"
        loops = ""
        for kind, key in self.path:
            if kind == "each":
                loops += f" for item in {tensor}"
                tensor = "item"
            else:
                tensor += f".{key}" if kind == "attribute" else f"[{json.dumps(key)}]"
        if self.skips_first:
            tensor += "[..., 1:]"
        code = _CODE[self.kind].format(tensor=tensor, value=self.value)
        code = f"sum({code}{loops})" if loops else code
        return f"max({code}, 1)" if self.is_clamped else code

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Count":
        """Return the count whose `_asdict()` has been stored as JSON."""
        path = tuple((kind, key) for kind, key in fields["path"])
        return Count(**{**fields, "path": path, "class_weights": tuple(fields["class_weights"])})


DEFAULT = Count("default")  # What the loader has counted: the labels, the examples, or a torch loss's divisor.
EXAMPLES = Count("examples")
SUMMED = Count("summed")  # The loss is a sum, and so the losses of the micro-batches simply add up.


def find_tensors(batch: Batch, path: Path) -> list[torch.Tensor]:
    """Return the tensors at `path`. There is exactly one, unless the path goes through all entries of a list."""
    values = [batch]
    for kind, key in path:
        if kind == "each":
            values = [item for value in values for item in value]
        else:
            values = [getattr(value, key) if kind == "attribute" else value[key] for value in values]
    return [torch.as_tensor(value) for value in values]


def list_paths(value: Batch, path: Path = ()) -> Iterator[Path]:
    """Yield the path of every dense tensor and every number in a batch."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_complex()):
            yield path
    elif isinstance(value, int | float):
        yield path
    elif len(path) < _MAX_DEPTH:
        for step, child in _list_children(value):
            yield from list_paths(child, (*path, step))


def _list_children(value: Batch) -> list[tuple[tuple[str, Any], Batch]]:
    if isinstance(value, Mapping):
        return [(("item", key), child) for key, child in value.items() if isinstance(key, str | int)]
    if isinstance(value, list | tuple):
        children: list[tuple[tuple[str, Any], Batch]] = []
        if isinstance(value, list) and value:
            children.append((("each", None), value[0]))
        if len(value) <= _MAX_INDEXED_ITEMS:
            children += [(("item", index), child) for index, child in enumerate(value)]
        return children
    if is_dataclass_like(value):
        fields = get_fields(value)
    elif hasattr(value, "to") and hasattr(value, "to_dict"):  # A graph library's batch keeps its tensors in a store.
        fields = value.to_dict()
    else:
        fields = getattr(value, "__dict__", {})
    return [(("attribute", name), child) for name, child in fields.items() if isinstance(name, str)]


def list_counts(
    batch: Batch, ignored_values: Iterable[float], class_weights: Sequence[tuple[float, ...]]
) -> Iterator[Count]:
    """Yield all that a loss might be the mean of in `batch`, with the likelier counts first.

    `ignored_values` and `class_weights` are those that the loss has been seen to use.
    """
    values = list(dict.fromkeys([*ignored_values, *_USUAL_IGNORED_VALUES]))
    paths = list(list_paths(batch))[::-1]  # Targets tend to come last.
    for path in sorted(paths, key=_rank_path):
        try:
            tensor = find_tensors(batch, path)[0]
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):  # A list's entries are not alike.
            continue
        if not tensor.ndim:
            yield Count("sum", path)
            continue
        yield Count("rows", path)
        yield Count("elements", path)
        for skips_first in (False, True)[: tensor.ndim]:
            if skips_first and tensor.is_floating_point() and tensor.ndim > 2:
                break
            yield Count("sum", path, skips_first=skips_first)
            if tensor.dtype == torch.bool:
                yield Count("other than", path, True, skips_first)
                continue
            yield from (Count("other than", path, value, skips_first) for value in values)
            yield Count("not negative", path, skips_first=skips_first)
            if tensor.is_floating_point():
                yield Count("finite", path, skips_first=skips_first)
            else:
                for weights in class_weights:
                    yield from (Count("class weights", path, value, skips_first, weights) for value in values)


def _rank_path(path: Path) -> tuple[bool, bool]:
    """Return a sort key that puts single tensors before lists, and tensors that are named like targets first."""
    name = str(path[-1][1]) if path else ""
    is_target = name == "y" or "label" in name or "target" in name
    return any(kind == "each" for kind, _ in path), not is_target
