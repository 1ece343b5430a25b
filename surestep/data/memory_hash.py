"""Hashes all the data that a dataset holds in memory, without calling its code.

A dataset is searched for the attributes that hold its examples: tensors, arrays, tables, long lists and long texts.
Each gets a hash of its own. Settings, such as a number of workers or a folder's path, are left out, since they may
differ between two launches of one run. What a dataset's code makes of its data is checked by loop/loss_probe.py.
"""

import dis
import inspect
import marshal
import mmap
import os
import sys
from collections import UserDict, UserList
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset

from ..snapshot import is_users_code
from ..user_types import Dataset
from .hashing import Digest, get_fingerprint, is_absolute_path

_MAX_DEPTH = 8
_MIN_LIST_LENGTH = 32  # A shorter list is taken for a setting, unless it has an item for each example.
_MIN_LENGTH = 256  # The same, for a text or a dict.
_MAX_MAPPED_BYTES = 1 << 29  # About this much of all memory-mapped files is hashed, in evenly spread blocks.
_BLOCK_BYTES = 1 << 22  # At most this much of a tensor or an array is copied at a time.
_ARRAY_BLOCK_BYTES = 1 << 16  # A large or memory-mapped array is hashed in blocks of this size.
_BLOCK_ROWS = 4096

_NUMBERS = (int, float, bool, type(None))


def hash_data_in_memory(dataset: Dataset) -> Digest:
    """Return a hash for each attribute of `dataset` that holds data, under a key such as "data.labels"."""
    return dict(_Search().find_data(dataset, "data", size=0, depth=_MAX_DEPTH))


def hash_value(value: object) -> str:
    """Return a hash of everything in `value`, which may be or hold tensors of any size."""
    return _Search().hash_whole(value)


class _Search:
    """One walk through a dataset's objects."""

    def __init__(self) -> None:
        self._open: set[int] = set()  # The ids of the objects that the walk is inside of.
        self._known: dict[int, tuple[object, str]] = {}  # The objects that were hashed, with their hashes, by id.
        self._mapped_bytes_left = _MAX_MAPPED_BYTES

    def find_data(self, value: Any, path: str, size: float, depth: int) -> Iterator[tuple[str, str]]:
        """Yield the path and the hash of each piece of data in `value`. `size` is the dataset's length, if known."""
        if not depth or id(value) in self._open or isinstance(value, (*_NUMBERS, torch.nn.Module)):
            return
        if isinstance(value, UserDict | UserList):
            value = value.data
        if _is_dataset(value) and get_fingerprint(value):
            yield path, get_fingerprint(value)
        elif _is_data(value, size):
            yield path, self._hash_once(value)
        else:
            if _is_dataset(value):
                size = _get_length(value)
            elif not isinstance(value, dict | list | tuple) and not is_users_code(type(value).__module__):
                size = -1  # Of another library's object, such as a tokenizer or a graph, only arrays count.
                depth = min(depth, 4)
            self._open.add(id(value))
            for name, part in [*_list_parts(value), *(_list_globals(value) if _is_dataset(value) else ())]:
                if "cache" not in str(name).lower():  # It fills as the run goes on, and may start as garbage.
                    yield from self.find_data(part, f"{path}.{name}", size, depth - 1)
            self._open.remove(id(value))

    def _hash_once(self, value: object) -> str:
        """Return the hash of a value that may come again, such as a vocabulary to which every example refers."""
        if id(value) not in self._known:
            self._known[id(value)] = value, ""  # The value may hold a reference to itself.
            hasher = xxhash.xxh3_64()
            self._add_compound(hasher, value)
            self._known[id(value)] = value, hasher.hexdigest()
        return self._known[id(value)][1]

    def hash_whole(self, value: object) -> str:
        hasher = xxhash.xxh3_64()
        self._add(hasher, value)
        return hasher.hexdigest()

    def _add(self, hasher: xxhash.xxh3_64, value: Any) -> None:
        """Feed all of `value` to `hasher`. marshal's version 2 gives equal bytes for equal values, and is fast."""
        kind = type(value)
        if kind in _NUMBERS or kind is bytes:
            hasher.update(marshal.dumps(value, 2))
        elif isinstance(value, str | PurePath):
            hasher.update(marshal.dumps(_without_folder(str(value)), 2))
        elif kind in (list, tuple) and set(map(type, value)).issubset(_NUMBERS):
            hasher.update(marshal.dumps(list(value), 2))
        else:
            hasher.update(self._hash_once(value).encode())

    def _add_compound(self, hasher: xxhash.xxh3_64, value: Any) -> None:
        if isinstance(value, str | bytes):
            hasher.update(marshal.dumps(str(value) if isinstance(value, str) else bytes(value), 2))
        elif isinstance(value, list | tuple):
            if set(map(type, value)).issubset(_NUMBERS):
                hasher.update(marshal.dumps(list(value), 2))
            else:
                for start in range(0, len(value), _BLOCK_ROWS):
                    self._add_examples(hasher, value[start : start + _BLOCK_ROWS])
        elif isinstance(value, dict | UserDict):
            for key in sorted(value, key=str):
                self._add(hasher, key)
                self._add(hasher, value[key])
        elif isinstance(value, torch.Tensor):
            self._add_tensor(hasher, value)
        elif isinstance(value, np.ndarray | np.generic):
            self._add_array(hasher, value)
        elif isinstance(value, set | frozenset):
            self._add(hasher, sorted(map(self.hash_whole, value)))
        elif id(value) not in self._open:
            self._add_object(hasher, value)

    def _add_examples(self, hasher: xxhash.xxh3_64, examples: Sequence[Any]) -> None:
        """Hash a part of a list. Plain examples that look alike go to marshal together, which is ten times as fast."""
        first = examples[0]
        if len(examples) > _MIN_LIST_LENGTH and _is_plain(first) and _is_plain(examples[-1]):
            with suppress(KeyError, TypeError, ValueError):  # Another example has other keys, or is not plain.
                rows = list(examples)
                if type(first) is dict:  # The keys may be in another order at the next launch.
                    keys = sorted(first)
                    rows = [keys, list(map(len, examples)), list(map(itemgetter(*keys), examples))]
                hasher.update(marshal.dumps(rows, 2))
                return
        for example in examples:
            self._add(hasher, example)

    def _add_object(self, hasher: xxhash.xxh3_64, value: Any) -> None:
        library = _get_library(value)
        if _is_instance(value, "datasets", "Dataset"):
            self._add_table(hasher, value.data.table, is_mapped=bool(value.cache_files))
            if value._indices is not None:  # The rows that select(), filter() or shuffle() has chosen.
                self._add_table(hasher, value._indices.table, is_mapped=False)
        elif _is_instance(value, "pyarrow", "Table"):
            self._add_table(hasher, value, is_mapped=False)
        elif _is_frame(value):
            frame = value.obj if type(value).__name__.endswith("GroupBy") else value
            is_table = library == "pandas" and frame.ndim == 2
            columns = [column for _, column in frame.items()] if is_table else [frame]
            index: Any = getattr(frame, "index", None)
            for column in [*columns, *([index] if _is_frame(index) else [])]:
                self._add_array(hasher, column.to_numpy())
        elif _is_instance(value, "PIL.Image", "Image"):
            # Reading the pixels of an image that is still in its file would load it.
            self._add(hasher, getattr(value, "filename", "") or value.tobytes())
        elif library in ("builtins", "datetime", "decimal", "fractions", "uuid", "enum") and not callable(value):
            is_described_by_address = " at 0x" in repr(value)
            self._add(hasher, "" if is_described_by_address else repr(value))
        elif is_users_code(type(value).__module__) and not (_is_dataset(value) or callable(value)):
            self._add(hasher, dict(_list_parts(value)))  # An example that is an object.
        else:
            self._add(hasher, dict(self.find_data(value, "", size=float("inf"), depth=_MAX_DEPTH)))

    def _add_tensor(self, hasher: xxhash.xxh3_64, tensor: torch.Tensor) -> None:
        if tensor.is_nested:
            self._add(hasher, tensor.unbind())
        elif tensor.layout != torch.strided:
            sparse = tensor.to_sparse_coo().coalesce()
            self._add(hasher, [sparse.indices(), sparse.values()])
        elif tensor.is_quantized:
            self._add_tensor(hasher, tensor.int_repr())
        elif not tensor.is_meta:
            if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bf16 or fp8.
                tensor = tensor.detach().view(torch.int16 if tensor.element_size() == 2 else torch.int8)
            # A tensor on a device goes to the host a part at a time. The hash does not depend on where it is.
            is_large = tensor.ndim and tensor.nbytes > _BLOCK_BYTES
            for part in tensor.split(max(1, _BLOCK_BYTES * len(tensor) // tensor.nbytes)) if is_large else [tensor]:
                self._add_array(hasher, part.numpy(force=True))

    def _add_array(self, hasher: xxhash.xxh3_64, array: Any) -> None:
        if array.dtype.kind in "OUT":  # Objects and texts.
            self._add_compound(hasher, array.ravel().tolist())
            return
        hasher.update(marshal.dumps(array.shape, 2))
        is_mapped = _is_mapped(array)
        if array.nbytes <= _BLOCK_BYTES and not is_mapped:
            hasher.update(array.tobytes())
            return
        flat = array.reshape(-1) if array.flags.c_contiguous else array
        block = max(1, _ARRAY_BLOCK_BYTES * len(flat) // max(1, array.nbytes))
        for start in self._choose_blocks(len(flat), block, array.nbytes if is_mapped else 0):
            hasher.update(np.ascontiguousarray(flat[start : start + block]).reshape(-1).view(np.uint8).data)

    def _add_table(self, hasher: xxhash.xxh3_64, table: Any, is_mapped: bool) -> None:
        """Hash the values of an Arrow table, however it is cut into chunks."""
        for start in self._choose_blocks(len(table), _BLOCK_ROWS, table.get_total_buffer_size() if is_mapped else 0):
            rows = table.slice(start, _BLOCK_ROWS)
            for name in sorted(rows.column_names):
                self._add_column(hasher, rows[name].combine_chunks())

    def _add_column(self, hasher: xxhash.xxh3_64, column: Any) -> None:
        import pyarrow as pa

        if isinstance(column, pa.ExtensionArray):
            self._add_column(hasher, column.storage)
        elif isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            self._add_column(hasher, column.value_lengths())
            self._add_column(hasher, column.flatten())
        elif isinstance(column, pa.StructArray):
            for field in column.flatten():
                self._add_column(hasher, field)
        else:
            self._add_array(hasher, column.to_numpy(zero_copy_only=False))

    def _choose_blocks(self, length: int, block: int, mapped_bytes: int) -> range:
        """Return where each block to hash starts. A memory-mapped file gets at most half of the bytes that are left."""
        stride = 1 + 2 * mapped_bytes // max(self._mapped_bytes_left, 1)
        self._mapped_bytes_left -= mapped_bytes // stride
        return range(0, length, block * stride)


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Return whether an example holds only numbers, texts that are no paths, and lists of those."""
    if type(value) in (list, tuple) or (type(value) is dict and not depth):
        items = value.values() if isinstance(value, dict) else value
        return depth < 3 and all(_is_plain(item, depth + 1) for item in items)
    return type(value) in _NUMBERS or (type(value) is str and not is_absolute_path(value))


def _is_mapped(array: Any) -> bool:
    """Return whether a NumPy array is a view of a memory-mapped file."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
    return isinstance(array, mmap.mmap)


def _without_folder(text: str) -> str:
    """Return only the file's name if `text` is an absolute path, since the data may be elsewhere at the next launch."""
    return os.path.basename(text) if is_absolute_path(text) else text


def _is_data(value: Any, size: float) -> bool:
    """Return whether `value` is data, in a dataset of `size` examples. A size of -1 admits only arrays."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0
    if size < 0:
        return False
    if _is_instance(value, "datasets", "Dataset") or _is_instance(value, "pyarrow", "Table") or _is_frame(value):
        return True
    if isinstance(value, list | tuple | range):
        lists_files = bool(value) and isinstance(value[0], str | PurePath) and "/" in str(value[0])
        return lists_files or len(value) >= min(size, _MIN_LIST_LENGTH)
    if isinstance(value, set | frozenset):
        return True
    if isinstance(value, dict):
        return len(value) >= _MIN_LENGTH or len(value) == size or not size
    return isinstance(value, str | bytes) and len(value) >= _MIN_LENGTH


def _is_dataset(value: object) -> bool:
    kind = type(value)
    if isinstance(value, dict | list | tuple | str | bytes) or callable(value):
        return False
    if isinstance(value, torch.utils.data.Dataset):
        return True
    has_examples = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    return has_examples and is_users_code(kind.__module__)


def _get_length(dataset: Dataset) -> float:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or getattr(dataset, "has_stream", False):
        return float("inf")
    return len(dataset) or float("inf")


def _list_parts(value: Any) -> list[tuple[object, object]]:
    """Return the items of a container, or the attributes of an object. Functions and classes have none."""
    if isinstance(value, dict):
        return [(key, item) for key, item in value.items() if isinstance(key, str | int | np.integer | tuple)]
    if isinstance(value, list | tuple):
        return list(enumerate(value[:_MIN_LIST_LENGTH]))
    if _get_library(value) in ("builtins", "logging") or isinstance(value, type):
        return []
    if _get_library(value) == "surestep" and not _is_dataset(value):  # A dataset may refer to the Trainer.
        return []
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if "__" not in name]
    return [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in slots)]


def _list_globals(dataset: object) -> list[tuple[str, object]]:
    """Return the globals and closure variables that the user's code names where it fetches an example."""
    found: dict[str, object] = {}
    for name in ("__getitem__", "__getitems__", "__iter__"):
        method = getattr(type(dataset), name, None)
        if inspect.isfunction(method) and is_users_code(method.__module__):
            names = {step.argval for step in dis.get_instructions(method) if step.opname == "LOAD_GLOBAL"}
            found |= {name: method.__globals__[name] for name in names & method.__globals__.keys()}
            with suppress(ValueError):  # A variable of the closure has no value yet.
                found |= inspect.getclosurevars(method).nonlocals
    return sorted(found.items())


def _get_library(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _is_frame(value: object) -> bool:
    """Return whether `value` is a table, a column or an index of pandas or polars, or a grouped table."""
    kind = type(value)
    if _get_library(value) == "pandas" and kind.__name__.endswith("GroupBy"):
        return True
    return _get_library(value) in ("pandas", "polars") and hasattr(kind, "to_numpy") and hasattr(kind, "__len__")


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Return whether `value` is an instance of a class of a library, without importing that library."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))
