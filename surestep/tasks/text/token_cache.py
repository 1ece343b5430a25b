"""Tokenized examples on disk: made once for all ranks, found again by content, and memory-mapped.

Calling a tokenizer's back end: for speed, and for a text that goes on from another.

Where an example comes from, as in "rows.jsonl line 12".

An example's `origin` is a function of the tokenizer. So it costs nothing until it is asked, and no digest sees it.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol
from uuid import uuid4

import numpy as np
from tqdm import tqdm

from ...errors import SurestepError
from ...messages import WrappedLogger
from ...storage import checkpoints, files
from ...version import __version__
from ..readers.records import DataWarnings, Record
from ..readers.source import Source

log = WrappedLogger(__name__)


@dataclass(slots=True, eq=False)
class At:
    place: str

    def __call__(self, tokenizer: Any) -> str:
        return self.place


NOWHERE = At("")


def within(start: Callable[[Any], str], before: Any, tokens: Any, tokenizer: Any) -> str:
    """For `tokens` of running text, in a piece that begins at `start` with those `before` them."""
    file, line = start(tokenizer).rsplit(" line ", 1)
    first = int(line) + tokenizer.decode(before.tolist()).count("\n")
    text = tokenizer.decode(tokens.tolist())
    breaks = text.partition(tokenizer.eos_token)[0].rstrip("\n").count("\n")  # That token stands between two files.
    return f"{file} lines {first} to {first + breaks}" if breaks else f"{file} line {first}"


class Names:
    """A cache is found by its files' content, so it knows them by number, and not by name."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._starts = [tuple(f"{name} {unit} " for unit in ("line", "row", "record")) for name in names]
        self._last = 0

    def lines(self, places: Sequence[str]) -> str:
        """Places come in the order of their files, and mostly all from one."""
        if not places[-1].startswith(self._starts[self._last]):
            return "".join(f"{self._numbered(place)}\n" for place in places)
        size = len(self.names[self._last])
        return "".join([f"{self._last}{place[size:]}\n" for place in places])

    def _numbered(self, place: str) -> str:
        while not place.startswith(self._starts[self._last]):
            if self._last + 1 == len(self.names):
                return f"{self._last}"
            self._last += 1
        return f"{self._last}{place[len(self.names[self._last]) :]}"

    def named(self, numbered: str) -> str:
        return re.sub(r"^\d+", lambda number: self.names[int(number[0])], numbered)


def encodings(
    backend: Any, texts: Sequence[Any], special_tokens: bool = False, with_offsets: bool = False, **truncation: Any
) -> list[Any]:
    """Without the offsets and the copies that make transformers' own call take half as long again."""
    backend.no_padding()  # Each of that call's settings stays until the next.
    backend.no_truncation()
    if truncation:
        backend.enable_truncation(**truncation)
    encode = backend.encode_batch if with_offsets else backend.encode_batch_fast
    return encode(texts, add_special_tokens=special_tokens)


def _without_prefix(part: Any) -> Any:
    if isinstance(part, list):
        return [_without_prefix(each) for each in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off[key] if key in off else _without_prefix(value) for key, value in part.items()}


def continuing(tokenizer: Any) -> Any:
    """Llama's kind of tokenizer puts a space before each text. This gives a back end that does not."""
    from tokenizers import Tokenizer

    described = json.loads(tokenizer.backend_tokenizer.to_str())
    changed = {key: _without_prefix(described[key]) for key in ("normalizer", "pre_tokenizer")}
    changed |= {"truncation": None, "padding": None}
    if described | changed == described:
        return tokenizer.backend_tokenizer
    return Tokenizer.from_str(json.dumps(described | changed))


_ARRAYS = ("ids", "marks", "rows")
_PLACES = "places"  # A line for each example.


@dataclass(slots=True)
class Encoded:
    ids: Any
    loss_mask: Any  # For each token: whether it is trained on, or which text of a pair it belongs to.
    label: int = 0
    origin: Callable[[Any], str] = field(default=NOWHERE, kw_only=True, compare=False, repr=False)

    @property
    def marks(self) -> Any:  # TEMPORARY: until its users say loss_mask.
        return self.loss_mask

    @property
    def token_type_ids(self) -> Any:
        return self.loss_mask


class Encoder(Protocol):
    tokenizer: Any
    counts: Counter[str]
    findings: DataWarnings
    edition: Any  # All but the settings that decides what `encode` gives, or the findings.

    @property
    def settings(self) -> Any:
        """The options that decide what `encode` gives."""

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        """An example for each record. An encoder that gives more or fewer sets their `origin` itself."""


def _places_of(examples: Sequence[Encoded], records: Sequence[Record]) -> list[str]:
    if examples and examples[0].origin is NOWHERE:
        return [place for place, _ in records]
    return [example.origin(None) for example in examples]


def encoded(encoder: Encoder, records: Sequence[Record]) -> list[Encoded]:
    """With their origins."""
    examples = encoder.encode(records)
    for example, place in zip(examples, _places_of(examples, records), strict=True):
        example.origin = At(place)
    return examples


def chunks(records: Iterable[Record], most: int = 500) -> Iterator[list[Record]]:
    """Enough records to keep the tokenizer's threads busy, and few enough to hold."""
    chunk: list[Record] = []
    size = 0
    for record in records:
        chunk.append(record)
        for value in record[1].values():
            size += len(value) if isinstance(value, str) else 0
        if len(chunk) == most or size > 1000 * most:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class TokenCache:
    def __init__(self, folder: Path, names: Names) -> None:
        self.folder, self.names, facts = folder, names, checkpoints.read_state(folder)
        self.counts: dict[str, int] = facts["counts"]
        self.fingerprint: str = facts["fingerprint"]
        self.warnings: list[str] = facts["warnings"]

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenCache, (self.folder, self.names)  # A spawned worker maps the files itself.

    def _mapped(self, name: str, dtype: type) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / name, dtype, "r"))

    @cached_property
    def ids(self) -> np.ndarray:
        return self._mapped("ids", np.int32)

    @cached_property
    def marks(self) -> np.ndarray:
        return self._mapped("marks", np.uint8)

    @property
    def loss_mask(self) -> np.ndarray:
        return self.marks

    @cached_property
    def rows(self) -> np.ndarray:
        """Each example's start, length and label."""
        return self._mapped("rows", np.int64).reshape(-1, 3)

    def __getitem__(self, index: int) -> Encoded:
        start, length, label = self.rows[index].tolist()
        window = slice(start, start + length)
        return Encoded(self.ids[window], self.marks[window], label, origin=partial(self._place_of, index))

    @cached_property
    def _line_ends(self) -> np.ndarray:
        return np.flatnonzero(self._mapped(_PLACES, np.uint8) == ord("\n"))

    def _place_of(self, index: int, tokenizer: Any = None) -> str:
        start = self._line_ends[index - 1] + 1 if index else 0
        return self.names.named(self._mapped(_PLACES, np.uint8)[start : self._line_ends[index]].tobytes().decode())

    def place_of_tokens(self, window: slice, tokenizer: Any) -> str:
        """For running text."""
        piece = int(np.searchsorted(self.rows[:, 0], window.start, "right")) - 1
        before = self.ids[self.rows[piece, 0] : window.start]
        return within(partial(self._place_of, piece), before, self.ids[window], tokenizer)


def _names_in(source: Source) -> Names:
    return Names([source.name] if source.dataset is not None else list(map(str, source.files)))


def _end_to_end(parts: list[Any], dtype: type) -> np.ndarray:
    if isinstance(parts[0], list):
        return np.fromiter(chain.from_iterable(parts), dtype)
    return np.concatenate(parts).astype(dtype, copy=False)


def _by_example(ids: np.ndarray, marks: np.ndarray, rows: np.ndarray) -> bytes:
    """What the fingerprint is taken of. Checkpoints hold that, so the order never changes."""
    of_ids, of_marks, of_rows, parts, at = ids.tobytes(), marks.tobytes(), rows.tobytes(), [], 0
    for row, end in enumerate(rows[:, 1].cumsum().tolist()):
        parts += [of_ids[4 * at : 4 * end], of_marks[at:end], of_rows[24 * row : 24 * row + 24]]
        at = end
    return b"".join(parts)


def _as_arrays(examples: list[Encoded], start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What each of a store's files gains."""
    lengths = np.array([len(example.ids) for example in examples], np.int64)
    rows = np.stack([start + lengths.cumsum() - lengths, lengths, [example.label for example in examples]], 1)
    ids = _end_to_end([example.ids for example in examples], np.int32)
    marks = _end_to_end([example.loss_mask for example in examples], np.uint8)
    return ids, marks, rows


def _write(source: Source, encoder: Encoder, draft: Path) -> None:
    content, start = hashlib.sha256(), 0
    encoder.counts, encoder.findings = Counter(), DataWarnings()
    log.info(f"Tokenizing {source.name}.", on_rank0=False)
    with (
        ExitStack() as stack,
        tqdm(desc="tokenize", unit="token", unit_scale=True, leave=False, disable=not sys.stderr.isatty()) as bar,
    ):
        opened = [stack.enter_context((draft / name).open("wb")) for name in _ARRAYS]
        places, names = stack.enter_context((draft / _PLACES).open("w", encoding="utf-8")), _names_in(source)
        for records in chunks(source):
            if not (examples := encoder.encode(records)):
                continue
            places.write(names.lines(_places_of(examples, records)))
            ids, *_ = arrays = _as_arrays(examples, start)
            for file, array in zip(opened, arrays, strict=True):
                file.write(array.data)
            content.update(_by_example(*arrays))
            if bar.disable and (start + len(ids)) // 10**7 > start // 10**7:
                log.info(f"Tokenized {start + len(ids):,} tokens.", on_rank0=False)
            start += len(ids)
            bar.update(len(ids))
    if not start:
        raise SurestepError(f"{source.name} holds no examples. Check the file.")
    warnings = [*source.findings.warnings(), *encoder.findings.warnings()]
    checkpoints.seal(draft, {"counts": encoder.counts, "fingerprint": content.hexdigest()[:16], "warnings": warnings})


def _build(source: Source, encoder: Encoder, folder: Path) -> None:
    """File by file, with the seal last. All drafts are alike, so ranks without a lock do each other no harm."""
    draft = files.draft_of(folder).with_suffix(f".{uuid4().hex}")
    try:
        draft.mkdir()
        _write(source, encoder, draft)
        folder.mkdir(exist_ok=True)
        for name in (*_ARRAYS, _PLACES, checkpoints.STATE):
            (draft / name).replace(folder / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _build_once(source: Source, encoder: Encoder, folder: Path) -> None:
    """The first rank to come builds the store, while the others wait at its lock."""
    with folder.with_suffix(".lock").open("a") as lock:
        with suppress(OSError):  # Lustre without flock, NFS without its lock daemon, and many FUSE mounts.
            fcntl.lockf(lock, fcntl.LOCK_EX)
            for draft in folder.parent.glob(f"{files.draft_of(folder).name}*"):  # Of a job that was killed.
                files.delete(draft)
        if fault := checkpoints.fault(folder):
            if (folder / checkpoints.STATE).exists():
                log.warning(f"The token cache of {source.name} is built again, since {fault}.", on_rank0=False)
            _build(source, encoder, folder)


def tokenized(source: Source, encoder: Encoder, quietly: bool = False) -> TokenCache:
    tokenizer = encoder.tokenizer
    # What comes before the tokens is its padding and truncation, which each call sets anew.
    described = hashlib.sha256(tokenizer.backend_tokenizer.to_str().partition('"added_tokens"')[2].encode()).hexdigest()
    key = [
        __version__,
        _PLACES,
        source.digest(),
        encoder.settings,
        described,
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        *([encoder.edition] if encoder.edition else []),
    ]
    home = os.environ.get("SURESTEP_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "surestep"
    folder = (
        Path(home).expanduser() / hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:32]
    )
    try:
        if checkpoints.fault(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            _build_once(source, encoder, folder)
    except OSError as error:
        raise SurestepError(
            f"Cannot write the token cache in {folder.parent}: {error}. Set SURESTEP_CACHE to another folder."
        ) from None
    store = TokenCache(folder, _names_in(source))
    if not quietly:
        report(source.name, store.counts, store.warnings)
    return store


def report(name: str, counts: Mapping[str, int], warnings: Iterable[str]) -> None:
    log.info(f"{name}: {', '.join(f'{count:,} {what}' for what, count in counts.items())}.")
    for warning in warnings:
        log.warning(f"{name}: {warning}")
