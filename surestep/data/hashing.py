"""Hashes a few examples by their content, by which a dataset is recognized on another rank or after a resume.

A digest is a dict of hashes, here one for each field of the examples. Checkpoints store digests, so neither the hashes
nor the digests' keys may change.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath

import numpy as np
import torch

from ..user_types import Dataset, Example
from .containers import get_fields, is_dataclass_like

DIGEST_EXAMPLES = 16  # A digest covers at most this many examples.
MAX_TUPLE_FIELDS = 8  # A longer tuple or list is one sequence, such as tokens, and not a record with fields.
_ABSOLUTE_PATH = re.compile(r"/(\S{1,500}|.{1,500}\.\w{1,5})")  # One with spaces must end in a file's suffix.

# A hash for each field of the examples, under a key such as "field labels of 16 examples". A dataset's digest also has
# whatever else is known about it, such as its "length".
Digest = dict[str, str]


def content_hash(value: object) -> str:
    """Return a hash of the numbers and texts in `value`. It is the same in every process, unlike Python's hash()."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach().to_dense().cpu().resolve_conj().contiguous()
        content = tensor.reshape(-1).view(torch.uint8).numpy().tobytes() + repr(list(tensor.shape)).encode()
    elif isinstance(value, str | bytes | int | float | PurePath) and not isinstance(value, np.generic):
        content = repr(value).encode()
    elif isinstance(value, Mapping):
        item_hashes = [content_hash([key, item]) for key, item in value.items()]
        content = "".join(sorted(item_hashes)).encode()
    elif isinstance(value, list | tuple | range):
        are_numbers = set(map(type, value)) <= {int, float}
        text = repr(list(value)) if are_numbers else "".join(map(content_hash, value))
        content = text.encode()
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype == object:  # Its bytes would be memory addresses.
            return content_hash(array.tolist())
        content = array.tobytes() + repr(array.shape).encode()
    elif _has_attributes(value) and not callable(value):
        return content_hash(_get_data_attributes(value))
    else:
        content = b""
    return hashlib.sha256(content).hexdigest()[:16]


def _has_attributes(value: object) -> bool:
    return hasattr(value, "__dict__") or hasattr(value, "__slots__")


def _get_data_attributes(value: object) -> dict[str, object]:
    """Return the attributes that hold plain data. Other objects are left out: they may refer to the whole dataset."""
    attributes = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name in vars(base).get("__slots__", ()):
            if not name.startswith("__"):
                attributes[name] = getattr(value, name, None)
    return {name: item for name, item in attributes.items() if torch.is_tensor(item) or not _has_attributes(item)}


def digest_examples(examples: Sequence[Example], exact_only: bool = False) -> Digest:
    """Return a hash for each field of the first few `examples`.

    `exact_only` leaves out the fields that another machine might round differently.
    """
    hashes_by_field: dict[str, list[str]] = {}
    for example in examples[:DIGEST_EXAMPLES]:
        for name, value in _split_into_fields(example).items():
            if is_absolute_path(value):  # The data may be elsewhere at the next launch.
                continue
            if exact_only and not _is_exact(value):
                continue
            hashes_by_field.setdefault(f"field {name}".strip(), []).append(content_hash(value))
    return {f"{field} of {len(hashes)} examples": content_hash(hashes) for field, hashes in hashes_by_field.items()}


def _is_exact(value: object) -> bool:
    """Return whether `value` holds only texts and integers, such as tokens or labels. Bytes may be resized pixels."""
    if isinstance(value, list | tuple):
        return all(map(_is_exact, value))
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return str(value.dtype).endswith(("int32", "int64", "bool"))
    return isinstance(value, int | str)


def is_absolute_path(value: object) -> bool:
    """Return whether `value` is, or looks like, the absolute path of a file."""
    text = str(value) if isinstance(value, str | PurePath) else ""
    return text.startswith("/") and bool(_ABSOLUTE_PATH.fullmatch(text))


def _split_into_fields(example: Example) -> Mapping[str, object]:
    if isinstance(example, Mapping):
        return example
    if is_dataclass_like(example):
        return get_fields(example)
    if isinstance(example, tuple | list) and len(example) <= MAX_TUPLE_FIELDS:
        return {str(index): value for index, value in enumerate(example)}
    return {"": example}


def intersect_digests(first: Digest, second: Digest) -> Digest:
    """Return the entries on which two readings of the same examples agree.

    This drops a field that depends on the dataset's own random generator, since its hash says nothing about the data.
    """
    return {key: value for key, value in first.items() if second.get(key) == value}


def digests_differ(first: Digest, second: Digest) -> bool:
    """Whether two digests disagree on an entry that both of them have."""
    return any(second.get(key, value) != value for key, value in first.items())


def get_fingerprint(dataset: Dataset) -> str:
    """Return the dataset's own `fingerprint` string, or "" if it has none. A dataset that has one is not hashed."""
    fingerprint = getattr(dataset, "fingerprint", None)
    return fingerprint if isinstance(fingerprint, str) else ""
