"""Type aliases for objects that come from the user's code. They can be of any type, so a name says more than `Any`."""

from typing import Any, TypeAlias

Dataset: TypeAlias = Any  # A map-style or iterable dataset, a list, a tensor, a DataLoader or a `datasets` object.
Example: TypeAlias = Any  # One item of a dataset.
Batch: TypeAlias = Any  # What a collate function returns: a tensor, a mapping, a tuple, a dataclass, ...
ModelOutput: TypeAlias = Any  # What a model's forward pass or a loss function returns.
StateDict: TypeAlias = dict[str, Any]  # The result of `state_dict()` on a module, an optimizer or a callback.
