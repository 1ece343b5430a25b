"""The token cache: the tokenized examples of one data source, on disk.

A source is tokenized once for all ranks of a machine. Later runs and resumes find the result by a hash of the source's
content and of the tokenization settings. Each cache is a folder of flat files, which are memory-mapped:

    ids         the token ids of all examples, one after the other (int32)
    marks       the loss mask, in the same order (uint8)
    rows        the start, the length and the label of each example (int64)
    records     for each record, its number of examples and what else the ledger needs (`RECORD_TABLE`)
    places      a line of text for each record, with its place: the data file and the line that it comes from
    state.json  the counts, the warnings, a hash of the examples, and the checksums of the other files

A source is a file or a dataset, and an encoder is the task's preprocessor, which tokenizes the source's rows (records).
"""

import fcntl
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from ...errors import SurestepError
from ...messages import WrappedLogger
from ...storage import checkpoints
from ...storage.scratch import remove_abandoned, scratch_folder
from ...version import __version__
from ..readers.records import RUNNING_TEXT, UNUSED_FIELDS
from ..readers.source import DataSource
from .examples import RECORD_TABLE, Encoder, TokenizedExample, chunk_records, locate_tokens, tabulate_records

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = WrappedLogger(__name__)

_IDS = "ids"
_LOSS_MASK = "marks"
_ROWS = "rows"
_RECORDS = "records"
_PLACES = "places"
_LOG_EVERY_TOKENS = 10**7  # How often progress is logged if there is no terminal for a progress bar.


class TokenCache:
    """Reads a finished cache. `load_or_tokenize` returns one, and `cache[i]` is its example number i."""

    def __init__(self, folder: Path, file_names: list[str]) -> None:
        self.folder = folder
        self._file_names = file_names
        state = json.loads((folder / checkpoints.STATE_FILE).read_bytes())
        self.counts: dict[str, int] = state["counts"]  # The encoder's totals, such as "examples" and "tokens".
        self.fingerprint: str = state["fingerprint"]  # A hash of the examples.
        self.warnings: list[str] = state["warnings"]
        self.reasons: list[str] = state["reasons"]  # Why records are left out. `records` numbers them from 1.
        self.is_running_text: bool = state["is_running_text"]
        self.differs_from_format_1: bool = state["differs_from_format_1"]

    def __reduce__(self) -> tuple[type["TokenCache"], tuple[Path, list[str]]]:
        return TokenCache, (self.folder, self._file_names)  # A spawned DataLoader worker maps the files itself.

    def _map(self, name: str, dtype: type | np.dtype) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / name, dtype, "r"))

    @cached_property
    def ids(self) -> np.ndarray:
        """The token ids of all examples, one after the other."""
        return self._map(_IDS, np.int32)

    @cached_property
    def loss_mask(self) -> np.ndarray:
        """The loss masks of all examples, one after the other."""
        return self._map(_LOSS_MASK, np.uint8)

    @cached_property
    def rows(self) -> np.ndarray:
        """A row for each example, with its start in `ids`, its length and its label."""
        return self._map(_ROWS, np.int64).reshape(-1, 3)

    @property
    def lengths(self) -> np.ndarray:
        """The length of each example's `ids`."""
        return self.rows[:, 1]

    @property
    def task_values(self) -> np.ndarray:
        """The `task_value` of each example: one integer, whose meaning depends on the task. See `TokenizedExample`."""
        return self.rows[:, 2]

    @cached_property
    def records(self) -> np.ndarray:
        """A `RECORD_TABLE` with a row for each record of the source."""
        return self._map(_RECORDS, RECORD_TABLE)

    @cached_property
    def first_examples(self) -> np.ndarray:
        """The index of each record's first example. Any examples that are only for scoring follow its others."""
        counts = self.records["examples"] + self.records["eval_examples"]
        return np.cumsum(counts, dtype=np.int64) - counts

    @cached_property
    def record_of_example(self) -> np.ndarray:
        """For each example, the index of the record that it comes from."""
        return np.repeat(np.arange(len(self.records)), self.records["examples"] + self.records["eval_examples"])

    def examples_of(self, is_chosen: np.ndarray, for_training: bool) -> np.ndarray:
        """Return the indices of the examples with which the records in a mask are trained on, or else scored."""
        records = self.record_of_example
        is_for_scoring = np.arange(len(self)) - self.first_examples[records] >= self.records["examples"][records]
        wants_scoring_examples = (self.records["eval_examples"] > 0) & (not for_training)
        return np.flatnonzero(is_chosen[records] & (is_for_scoring == wants_scoring_examples[records]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> TokenizedExample:
        start, length, label = self.rows[index].tolist()
        window = slice(start, start + length)
        return TokenizedExample(self.ids[window], self.loss_mask[window], label, origin=partial(self._origin, index))

    def place_of_tokens(self, window: slice, tokenizer: "PreTrainedTokenizerBase") -> str:
        """Return the file and the lines that `ids[window]` comes from, in the cache of a plain text source."""
        starts = self.rows[:, 0]
        # Each example is a piece of the text. The window begins in the last piece that starts at or before it.
        piece = int(np.searchsorted(starts, window.start, "right")) - 1
        preceding_ids = self.ids[starts[piece] : window.start]
        return locate_tokens(partial(self._origin, piece), preceding_ids, self.ids[window], tokenizer)

    @cached_property
    def _place_ends(self) -> np.ndarray:
        """The byte offset at which each line of the places file ends."""
        return np.flatnonzero(self._map(_PLACES, np.uint8) == ord("\n"))

    def _origin(self, index: int, tokenizer: "PreTrainedTokenizerBase") -> str:
        return self.place_of_record(int(self.record_of_example[index]))

    def place_of_record(self, index: int) -> str:
        """Return the place of a record, with the name that its file has now. See `_PlaceFormatter`."""
        start = self._place_ends[index - 1] + 1 if index else 0
        stored = self._map(_PLACES, np.uint8)[start : self._place_ends[index]].tobytes().decode()
        return re.sub(r"^\d+", lambda number: self._file_names[int(number[0])], stored)


def load_or_tokenize(source: DataSource, encoder: Encoder) -> TokenCache:
    """Return the cache of `source` as `encoder` tokenizes it, and log its counts and warnings.

    The cache is built first if it is missing or damaged.
    """
    folder = _cache_root() / _cache_key(source, encoder)
    remove_abandoned(folder.parent)
    try:
        if checkpoints.find_damage(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            _build_under_lock(source, encoder, folder)
    except OSError as error:
        raise SurestepError(
            f"Cannot write the token cache in {folder.parent}: {error}. Set SURESTEP_CACHE to another folder."
        ) from None
    cache = TokenCache(folder, _list_file_names(source))
    log_statistics(source.name, cache.counts, cache.warnings)
    return cache


def log_statistics(name: str, counts: Mapping[str, int], warnings: Iterable[str]) -> None:
    """Log an encoder's counts and warnings. Each message starts with `name`, the name of the data."""
    summary = ", ".join(f"{count:,} {description}" for description, count in counts.items())
    log.info(f"{name}: {summary}.")
    for warning in warnings:
        show = log.info if warning.startswith(UNUSED_FIELDS) else log.warning
        show(f"{name}: {warning}")


def _cache_root() -> Path:
    if folder := os.environ.get("SURESTEP_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "surestep"


def _cache_key(source: DataSource, encoder: Encoder) -> str:
    """Return a hash of everything that decides the content of a cache."""
    tokenizer = encoder.tokenizer
    # Skip the part of tokenizer.json before "added_tokens". It holds the padding and truncation settings, which change
    # with each call of the tokenizer.
    definition = tokenizer.backend_tokenizer.to_str().partition('"added_tokens"')[2]
    key = [
        __version__,
        RECORD_TABLE.descr,
        source.digest(),
        encoder.settings,
        hashlib.sha256(definition.encode()).hexdigest(),
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        encoder.cache_version,
        encoder.drops_invalid_records,
    ]
    return hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _list_file_names(source: DataSource) -> list[str]:
    """Return the names that the places of the source's records start with."""
    if source.dataset is not None:
        return [source.name]
    return [str(path) for path in source.files]


# Building a cache


def _build_under_lock(source: DataSource, encoder: Encoder, folder: Path) -> None:
    """Build the cache on the first rank that takes the file lock. The other ranks wait, and then find it complete."""
    with folder.with_suffix(".lock").open("a") as lock:
        # Lustre without flock, NFS without its lock daemon and many FUSE mounts cannot lock. Every rank then builds.
        with suppress(OSError):
            fcntl.lockf(lock, fcntl.LOCK_EX)
        if fault := checkpoints.find_damage(folder):
            if (folder / checkpoints.STATE_FILE).exists():
                log.warning(f"The token cache of {source.name} is being rebuilt, since {fault}.", on_rank0=False)
            _build(source, encoder, folder)


def _build(source: DataSource, encoder: Encoder, folder: Path) -> None:
    """Write the files into a temporary folder, and move them into place one by one, with state.json last.

    All ranks write the same bytes, so it is safe for several to build at once on a file system without locks.
    """
    with scratch_folder(folder.parent) as scratch:
        temp_folder = scratch / "tokens"  # All files in it get a checksum, so it must hold no others.
        temp_folder.mkdir()
        _write_files(source, encoder, temp_folder)
        folder.mkdir(exist_ok=True)
        for name in (_IDS, _LOSS_MASK, _ROWS, _RECORDS, _PLACES, checkpoints.STATE_FILE):
            (temp_folder / name).replace(folder / name)


def _write_files(source: DataSource, encoder: Encoder, folder: Path) -> None:
    log.info(f"Tokenizing {source.name}.", on_rank0=False)
    encoder.reset_statistics()
    place_formatter = _PlaceFormatter(_list_file_names(source))
    fingerprint = hashlib.sha256()
    token_count = 0
    reasons: list[str] = []
    is_running_text = False
    with (
        (folder / _IDS).open("wb") as ids_file,
        (folder / _LOSS_MASK).open("wb") as loss_mask_file,
        (folder / _ROWS).open("wb") as rows_file,
        (folder / _RECORDS).open("wb") as records_file,
        (folder / _PLACES).open("w", encoding="utf-8") as places_file,
        tqdm(desc="tokenize", unit="token", unit_scale=True, leave=False, disable=not sys.stderr.isatty()) as bar,
    ):
        for records in chunk_records(source):
            encoded = encoder.encode_or_leave_out(records)
            assert len(encoded) == len(records)
            records_file.write(tabulate_records(encoded, reasons).tobytes())
            places_file.write(place_formatter.format([record.place for record in records]))
            examples = [example for record in encoded for example in (*record.examples, *record.eval_examples)]
            if not examples:
                continue
            is_running_text = RUNNING_TEXT in records[0].values
            ids = _concatenate([example.ids for example in examples], np.int32)
            loss_mask = _concatenate([example.loss_mask for example in examples], np.uint8)
            lengths = np.array([len(example.ids) for example in examples], np.int64)
            starts = token_count + lengths.cumsum() - lengths
            rows = np.stack([starts, lengths, [example.task_value for example in examples]], axis=1)

            ids_file.write(ids.data)
            loss_mask_file.write(loss_mask.data)
            rows_file.write(rows.data)
            fingerprint.update(_interleave_by_example(ids, loss_mask, rows))

            previous_count = token_count
            token_count += len(ids)
            bar.update(len(ids))
            if bar.disable and token_count // _LOG_EVERY_TOKENS > previous_count // _LOG_EVERY_TOKENS:
                log.info(f"Tokenized {token_count:,} tokens.", on_rank0=False)
    if reasons and not token_count:
        encoder.encode(records)  # If an older run has left out records that are refused now, this says why.
        raise SurestepError(f"All records of {source.name} are left out {', or '.join(reasons)}.")
    if not token_count:
        raise SurestepError(f"{source.name} has no examples. Check the file.")
    state = {
        "counts": encoder.counts,
        "fingerprint": fingerprint.hexdigest()[:16],
        "warnings": [*source.warnings.messages(), *encoder.warnings.messages()],
        "reasons": reasons,
        "is_running_text": is_running_text,
        "differs_from_format_1": source.warnings.differs_from_format_1 or encoder.warnings.differs_from_format_1,
    }
    checkpoints.seal(folder, state)  # This writes state.json, with the checksums of the other files.


def _concatenate(parts: list[np.ndarray], dtype: type) -> np.ndarray:
    if isinstance(parts[0], list):
        return np.fromiter(chain.from_iterable(parts), dtype)
    return np.concatenate(parts).astype(dtype, copy=False)


def _interleave_by_example(ids: np.ndarray, loss_mask: np.ndarray, rows: np.ndarray) -> bytes:
    """Return the bytes to hash for the fingerprint: the ids, the mask and the row of one example after another.

    That order does not depend on how the examples are chunked. It must not change, since a resume compares the
    fingerprint with the one in its checkpoint.
    """
    id_bytes, mask_bytes, row_bytes = ids.tobytes(), loss_mask.tobytes(), rows.tobytes()
    id_size = ids.itemsize
    row_size = 3 * rows.itemsize
    parts = []
    start = 0
    for index, end in enumerate(rows[:, 1].cumsum().tolist()):
        row = row_bytes[row_size * index : row_size * (index + 1)]
        parts += [id_bytes[id_size * start : id_size * end], mask_bytes[start:end], row]
        start = end
    return b"".join(parts)


class _PlaceFormatter:
    """Formats places with the data file's index instead of its name, so "train.csv line 12" becomes "0 line 12".

    A cache's key depends on the content of the data files, so they may have been renamed by the time that it is read.
    """

    def __init__(self, file_names: list[str]) -> None:
        self._file_names = file_names
        self._prefixes = [(f"{name} line ", f"{name} row ", f"{name} record ") for name in file_names]
        # The number of the file that the latest place was in. Places come in the order of their files.
        self._number = 0

    def format(self, places: Sequence[str]) -> str:
        """Return a line for each place."""
        if places[-1].startswith(self._prefixes[self._number]):  # Nearly always, all places are in the same file.
            name_length = len(self._file_names[self._number])
            return "".join([f"{self._number}{place[name_length:]}\n" for place in places])
        return "".join(f"{self._format_one(place)}\n" for place in places)

    def _format_one(self, place: str) -> str:
        while not place.startswith(self._prefixes[self._number]):
            if self._number + 1 == len(self._file_names):
                return str(self._number)
            self._number += 1
        name_length = len(self._file_names[self._number])
        return f"{self._number}{place[name_length:]}"
