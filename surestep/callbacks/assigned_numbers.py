"""Keeps in checkpoints the numbers that hooks have set on the model, the loss, the training set, or what loads it.

A hook that anneals a temperature with `model.temperature *= 0.9` changes an attribute that is in no state dict. So a
checkpoint notes each number that has changed since training began, with the value that it began with. A resume gives it
back, unless the program now begins with another value, which the user then must have meant.

A number that the objects' own code assigns while it computes or loads is left alone. It may be the size of a cache or a
position in a file, which would be wrong without the rest of that state.
"""

import dis
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.utils.data import Sampler

from ..data.attributes import Attribute, get_instance_dict, is_part_of_data, walk
from ..messages import WrappedLogger, list_names
from ..snapshot import is_users_code, list_names_in_code
from ..user_types import StateDict
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)

_MAX_NUMEL = 4096  # A tensor or an array of up to this size, such as a loss's class weights, counts as a number.
_ENTRY_POINTS = ("forward", "__call__", "__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "set_epoch")

# A number, or None. A tensor or an array is a dict of its "values" as lists, its "dtype" and its "kind".
Value = Any
_ABSENT = "absent"  # The value of an attribute that does not exist.

# A notebook may give a trained model to a new Trainer, and its numbers are then not the program's starting values. For
# each model and run folder, this maps a number's path and the value that training has left to its value at the start.
_left_by_training: WeakKeyDictionary[nn.Module, dict[str, dict[tuple[str, str], Value]]] = WeakKeyDictionary()


class _Found(NamedTuple):
    numbers: dict[str, Attribute]  # By their paths.
    owners: dict[str, object]  # All objects that may gain an attribute, by their paths.


class AssignedNumbers(Callback):
    """Saves and restores those numbers. It must be the last callback, since others may set them in `on_train_start`.

    `has_hooks` says whether any of the user's code runs between the steps. Without any, nothing is saved.
    """

    def __init__(self, trainer: "Trainer", has_hooks: bool) -> None:
        self._trainer = trainer
        self._has_hooks = has_hooks and trainer._launch.is_user_code
        self._left = _left_by_training.setdefault(trainer.model, {}).setdefault(str(trainer.work_dir), {})
        self._at_start: dict[str, Value] | None = None
        self._loaded: StateDict | None = None  # A checkpoint's state, until `on_train_start` has applied it.

    def on_train_start(self, trainer: "Trainer") -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            self._left.clear()
        if not (self._has_hooks or loaded):
            return
        found = self._find()
        present = {path: _read(attribute.value) for path, attribute in found.numbers.items()}
        at_start = {path: self._left.get((path, repr(value)), value) for path, value in present.items()}
        self._at_start = at_start

        wanted = dict(at_start)
        kept = []
        for path, (start, value) in self._select_for_rank(loaded or {}).items():
            if _is_same(start, at_start.get(path, _ABSENT)):
                wanted[path] = value
            elif not _is_same(value, present.get(path, _ABSENT)):
                kept.append(path)
        for path, value in wanted.items():
            if not _is_same(value, present.get(path, _ABSENT)):
                _write(found, path, value, trainer.accelerator.device)
        if kept:
            log.info(
                "These attributes now start with different values than before, so they are not restored from the "
                f"checkpoint: {list_names(kept)}."
            )

    def state_dict(self) -> StateDict:
        """Return each rank's changed numbers, with their values at the start. All ranks call this together."""
        if self._loaded is not None or self._at_start is None:
            return self._loaded or {}
        by_rank = self._trainer.runtime.gather(dict(self._list_changes()))
        if all(_is_same(changes, by_rank[0]) for changes in by_rank):
            by_rank = by_rank[:1]
        return {"ranks": by_rank} if any(by_rank) else {}

    def load_state_dict(self, state: StateDict) -> None:
        self._loaded = state

    @contextmanager
    def as_in_checkpoint(self) -> Iterator[None]:
        """Give the objects all numbers of the checkpoint that was just loaded, until the end of the block."""
        changes = self._select_for_rank(self._loaded or {})
        if not changes:
            yield
            return
        device = self._trainer.accelerator.device
        found = self._find()
        present = {path: _read(found.numbers[path].value) if path in found.numbers else _ABSENT for path in changes}
        try:
            for path, (_, value) in changes.items():
                _write(found, path, value, device)
            yield
        finally:
            for path, value in present.items():
                _write(found, path, value, device)

    def note_changes_by_training(self) -> None:
        """Keep a later launch in this process from taking the present values for the program's starting values."""
        for path, (start, value) in self._list_changes():
            self._left[path, repr(value)] = start

    def _list_changes(self) -> Iterator[tuple[str, tuple[Value, Value]]]:
        if self._at_start is not None:
            for path, attribute in self._find().numbers.items():
                start, value = self._at_start.get(path, _ABSENT), _read(attribute.value)
                if not _is_same(start, value):
                    yield path, (start, value)

    def _select_for_rank(self, state: StateDict) -> Mapping[str, tuple[Value, Value]]:
        """Return this rank's changes. On another number of ranks they are rank 0's, as for a callback's own state."""
        by_rank = state.get("ranks", [{}])
        runtime = self._trainer.runtime
        return by_rank[runtime.rank if len(by_rank) == runtime.dp_size else 0]

    def _find(self) -> _Found:
        trainer = self._trainer
        pipeline = trainer.data_pipeline
        computing = {
            "model": trainer.model,
            "loss_fn": trainer.objective.loss_fn,
            "companions": trainer.companions,
            "batch_fn": pipeline.to_device.batch_fn,
            "train_batch_fn": pipeline.to_device.train_batch_fn,
        }
        attributes = list(walk(computing, _enters_computing))
        loading = {"train_dataset": pipeline.data.dataset, "collate_fn": pipeline.batch_loader.collate_fn}
        loading["sampler"] = pipeline.data.sampler
        # A dataset's arrays, and the items of its lists and of the containers in those, are its examples.
        for attribute in walk(loading, lambda value: is_part_of_data(value) or isinstance(value, Sampler)):
            is_in_container = isinstance(attribute.owner, list | dict)
            is_item = is_in_container and any(name.isdigit() for name in attribute.path.split("."))
            is_item = is_item and "__builtins__" not in _get_keys(attribute.owner)
            is_data = is_item or (isinstance(attribute.value, torch.Tensor | np.ndarray) and not _is_sampler(attribute))
            if not (is_data and _is_number(attribute.value)):
                attributes.append(attribute)

        own_code = _OwnCode(attributes)
        numbers = {
            attribute.path: attribute
            for attribute in attributes
            if _is_number(attribute.value) and _is_assignable(attribute) and not own_code.assigns(attribute)
        }
        owners = {
            path: value
            for path, _, _, value in attributes
            if type(value) is dict or get_instance_dict(value) is not None
        }
        return _Found(numbers, owners)


# Which numbers count


def _enters_computing(value: object) -> bool:
    """Whether this is the user's object, a module, a function or a container. A dashboard's client is none of those."""
    return is_part_of_data(value) or type(value).__name__.endswith(("Config", "Namespace"))


def _is_sampler(attribute: Attribute) -> bool:
    return isinstance(attribute.owner, Sampler) and attribute.key != "data_source"


def _get_keys(container: object) -> Any:
    return dict.keys(container) if isinstance(container, dict) else ()


def _is_number(value: Any) -> bool:
    kind = type(value)
    if kind is torch.Tensor:
        return (
            value.layout == torch.strided
            and value.numel() <= _MAX_NUMEL
            and not (value.is_meta or value.is_complex() or value.requires_grad)
        )
    if kind is tuple:  # A range, such as that of a random crop's scale.
        return 0 < len(value) <= 4 and all(type(item) in (int, float) for item in value)
    if kind is np.ndarray:
        return value.dtype.kind in "biuf" and value.size <= _MAX_NUMEL
    return value is None or kind in (int, float, bool) or issubclass(kind, np.integer | np.floating | np.bool_)


def _is_assignable(attribute: Attribute) -> bool:
    if attribute.owner is None or isinstance(attribute.owner, tuple) or attribute.key == "training":
        return False
    return "cache" not in attribute.path.lower()


class _OwnCode:
    """The code that runs when the objects among `attributes` compute or load, as far as names can show."""

    def __init__(self, attributes: list[Attribute]) -> None:
        methods: dict[str, list[tuple[type | None, CodeType]]] = defaultdict(list)
        for kind in {base for attribute in attributes for base in type(attribute.value).__mro__} - {nn.Module}:
            for name, member in vars(kind).items():
                function = member.fget if type(member) is property else member
                while type(function) is FunctionType and name != "__init__":
                    methods[name].append((kind, function.__code__))
                    function = vars(function).get("__wrapped__")
        # A function that is held as a value, as a loss may be, is taken to run.
        for _, owner, _, value in attributes:
            is_function = type(value) is FunctionType and not isinstance(owner, type)
            if is_function and is_users_code(value.__globals__.get("__name__")):
                methods["__call__"].append((None, value.__code__))

        self._attributes: set[tuple[type | None, str]] = set()
        self._variables: set[str] = set()
        pending = list(_ENTRY_POINTS)
        while pending:
            for owner_class, code in methods.pop(pending.pop(), ()):
                pending += list_names_in_code(code)
                for operation, name in _list_assignments(code):
                    if operation == "STORE_ATTR":
                        self._attributes.add((owner_class, name))
                    else:
                        self._variables.add(name)

    def assigns(self, attribute: Attribute) -> bool:
        """Return whether that code has an assignment to `attribute`."""
        owner = attribute.owner
        if type(owner) is CellType or "__builtins__" in _get_keys(owner):
            return attribute.key in self._variables
        bases = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        return any((kind, attribute.key) in self._attributes for kind in (None, *bases))


@cache
def _list_assignments(code: CodeType) -> list[tuple[str, str]]:
    """Return the operation and the name of each assignment to an attribute, a global or an enclosing variable."""
    assignments = [
        (instruction.opname, instruction.argval)
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("STORE_ATTR", "STORE_GLOBAL")
        or (instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars)
    ]
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return assignments + [assignment for function in inner for assignment in _list_assignments(function)]


# Reading and writing them


def _is_same(first: Value, second: Value) -> bool:
    """Compare two values, for which NaN equals NaN. A tensor may have another precision or device at another launch."""
    if isinstance(first, dict) and isinstance(second, dict) and "values" in first and "values" in second:
        first, second = first["values"], second["values"]
    return first == second or repr(first) == repr(second)


def _read(value: Any) -> Value:
    if isinstance(value, torch.Tensor):
        kind = "cpu" if value.is_cpu else "device"
        return {"values": value.tolist(), "dtype": str(value.dtype).removeprefix("torch."), "kind": kind}
    if isinstance(value, np.ndarray | np.generic):
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {"values": value.tolist(), "dtype": value.dtype.name, "kind": kind}
    return value


def _write(found: _Found, path: str, value: Value, device: torch.device) -> None:
    if path in found.numbers:
        _, owner, key, present = found.numbers[path]
    else:  # A hook has made this attribute.
        owner_path, _, key = path.rpartition(".")
        owner, present = found.owners.get(owner_path), None
        if owner is None:
            return
    if isinstance(owner, nn.Embedding) and key == "sparse":
        return  # No hook has set it. backend/sparse_embedding.py does, for as long as the loop runs.

    if isinstance(value, dict):
        value = _make_array(value, device)
        if (
            type(present) is type(value)
            and present.shape == value.shape
            and isinstance(value, torch.Tensor | np.ndarray)
        ):
            present[...] = value  # Other objects may hold the same one.
            value = present
    if value is _ABSENT:
        if isinstance(owner, dict):
            owner.pop(key, None)
        else:
            vars(owner).pop(key, None)
    elif type(owner) is CellType:
        owner.cell_contents = value
    elif isinstance(owner, dict | list):
        owner[key] = value
    elif isinstance(owner, nn.Module | type):
        setattr(owner, key, value)
    else:
        object.__setattr__(owner, key, value)


def _make_array(stored: Mapping[str, Any], device: torch.device) -> Any:
    if stored["kind"] in ("array", "scalar"):
        array = np.array(stored["values"], stored["dtype"])
        return array if stored["kind"] == "array" else array[()]
    dtype = getattr(torch, stored["dtype"])
    return torch.tensor(stored["values"], dtype=dtype, device=device if stored["kind"] == "device" else "cpu")
