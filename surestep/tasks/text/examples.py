"""The tokenized example that all text tasks share, and the base class of the encoders that make it from records.

A record is one row of a data file, and an encoder is the preprocessor that tokenizes a task's records.

Each example knows its origin, such as "rows.jsonl line 12", so that `Trainer.explain` can list the data that a training
step used. The origin is stored as a function that returns this text. That way it costs nothing until it is needed, and
is left out of any hash of the example.
"""

import copy
import hashlib
import json
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from ...errors import SurestepError
from ..readers.records import DataWarnings, Record

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer
    from transformers import PreTrainedTokenizerBase

# An origin takes the tokenizer, since an example from a plain text file must be decoded to find its line numbers.
Origin = Callable[["PreTrainedTokenizerBase"], str]


@dataclass(slots=True, eq=False)
class FixedOrigin:
    """The origin of an example that comes from a single record."""

    place: str  # The record's file and line.

    def __call__(self, tokenizer: "PreTrainedTokenizerBase") -> str:
        return self.place


_NO_ORIGIN = FixedOrigin("")


@dataclass(slots=True)
class TokenizedExample:
    """One example, as the on-disk token cache stores it: an id and a mask byte for each token, and one integer.

    Each task gives the three fields its own meaning.

    ====================  ==============================  ==========================  ==============================
    Task                  `ids`                           `loss_mask`                 `task_value`
    ====================  ==============================  ==========================  ==============================
    causal_lm             the text                        the tokens to predict       see causal_lm/encoder.py
    seq2seq               the source, then the target     the target                  a hash of the source
    preference            the chosen, then the rejected   the answers                 the length of the chosen side
    token_classification  the tokens, then the tags       see that task's data.py     the number of tokens
    classification        the text or the pair            see `token_type_ids`        see classification/problems.py
    ====================  ==============================  ==========================  ==============================
    """

    ids: np.ndarray
    loss_mask: np.ndarray
    task_value: int = 0
    origin: Origin = field(default=_NO_ORIGIN, kw_only=True, compare=False, repr=False)

    @property
    def token_type_ids(self) -> np.ndarray:
        """Which text of a pair each token belongs to. Classifiers need no loss mask, so they reuse that field."""
        return self.loss_mask


def locate_tokens(
    piece_origin: Origin, preceding_ids: np.ndarray, ids: np.ndarray, tokenizer: "PreTrainedTokenizerBase"
) -> str:
    """Return the file and the lines that the tokens `ids` of running text come from.

    Running text (a plain text file) is read in pieces. `ids` start in the piece at `piece_origin`, and `preceding_ids`
    are the tokens of that piece before them.
    """
    path, piece_line = piece_origin(tokenizer).rsplit(" line ", 1)
    first_line = int(piece_line) + tokenizer.decode(preceding_ids.tolist()).count("\n")
    text = tokenizer.decode(ids.tolist()).partition(tokenizer.eos_token)[0]  # An eos token ends the file.
    last_line = first_line + text.rstrip("\n").count("\n")
    return f"{path} lines {first_line} to {last_line}" if last_line > first_line else f"{path} line {first_line}"


class Cut(IntEnum):
    """What a record loses to a limit on its length when it is trained on."""

    NOTHING = 0
    INPUT = 1  # A part of its input, or whatever else the user has chosen to give up.
    END_OF_ANSWER = 2
    WHOLE_ANSWER = 3  # In a chat, at least one whole answer.


@dataclass(slots=True)
class EncodedRecord:
    """What an encoder makes of one record. The ledger (ledger.py) decides from this how the record is used."""

    examples: Sequence[TokenizedExample]  # They are trained on. A record whose answer is cut off entirely has none.
    input_text: str  # What the model is given. Records with the same input stay on one side of a split.
    answer_text: str = ""  # What the model is to write, in a task where a prompt may have many right answers.
    eval_examples: Sequence[TokenizedExample] = ()  # If there are any, they are scored in place of `examples`.
    cut: Cut = Cut.NOTHING
    full_length: int = 0  # If an answer is cut, the limit that would have kept it whole.
    cuts_eval_examples: bool = False  # Whether even `eval_examples` lack a part of the input.
    left_out: str = ""  # Why the record is not used at all. It is worded to follow "left out".


# The facts that the ledger needs about a record. "input" and "answer" are hashes of those texts, "examples" and
# "eval_examples" are counts, and "reason" is 0 unless the record is left out.
RECORD_TABLE = np.dtype(
    [
        ("input", "<i8"), ("answer", "<i8"), ("examples", "<i4"), ("eval_examples", "<i4"), ("full_length", "<i4"),
        ("cut", "i1"), ("is_scored_cut", "?"), ("reason", "<i2"),
    ]
)  # fmt: skip


def tabulate_records(encoded: Sequence[EncodedRecord], reasons: list[str]) -> np.ndarray:
    """Return a `RECORD_TABLE`. Its reasons are numbered from 1 as in `reasons`, to which new ones are appended."""
    reasons += sorted({record.left_out for record in encoded} - {"", *reasons})
    table = np.zeros(len(encoded), RECORD_TABLE)
    table["input"] = _hash_texts([_normalize(record.input_text) for record in encoded])
    if any(record.answer_text for record in encoded):
        table["answer"] = _hash_texts([record.answer_text.strip() for record in encoded])
        table["answer"][[not record.answer_text for record in encoded]] = 0
    table["examples"] = [len(record.examples) for record in encoded]
    table["eval_examples"] = [len(record.eval_examples) for record in encoded]
    table["full_length"] = [record.full_length for record in encoded]
    table["cut"] = [record.cut for record in encoded]
    table["is_scored_cut"] = [record.cuts_eval_examples if record.eval_examples else record.cut for record in encoded]
    table["reason"] = [reasons.index(record.left_out) + 1 if record.left_out else 0 for record in encoded]
    return table


def _normalize(text: str) -> str:
    """Return `text` without its differences of case, white space and Unicode form, which many tokenizers ignore."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _hash_texts(texts: list[str]) -> np.ndarray:
    digests = [hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts]
    return np.frombuffer(b"".join(digests), "<i8")


class Encoder(ABC):
    """Turns a task's records into examples. Each task has a subclass."""

    # This is part of the token cache's key. Change it whenever a change to the code makes the same records and
    # `settings` give different examples or warnings.
    cache_version: object = 1
    # Whether a record that cannot be used is left out, and not refused. It is only True for a run that an older
    # surestep began, which may have trained on such records.
    drops_invalid_records = False

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer
        self.counts: Counter[str] = Counter()  # The log shows each as "<count> <key>", as in "12 examples".
        self.warnings = DataWarnings()

    @property
    @abstractmethod
    def settings(self) -> tuple[object, ...]:
        """The values of the options that affect the examples.

        Checkpoints store a hash of this tuple's `repr`, so a change to its format would stop old runs from resuming.
        """

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> list[EncodedRecord]:
        """Return exactly one `EncodedRecord` for each record."""

    def encode_or_leave_out(self, records: Sequence[Record]) -> list[EncodedRecord]:
        """Like `encode`, but with `drops_invalid_records`, a record that it refuses is marked as left out."""
        if not self.drops_invalid_records:
            return self.encode(records)
        counts, warnings = self.counts.copy(), copy.deepcopy(self.warnings)
        try:
            return self.encode(records)
        except SurestepError:
            self.counts, self.warnings = counts, warnings
        if len(records) == 1:
            return [EncodedRecord((), "", left_out="of this older run, since a new run would refuse them")]
        middle = len(records) // 2
        return self.encode_or_leave_out(records[:middle]) + self.encode_or_leave_out(records[middle:])

    def reset_statistics(self) -> None:
        """Start with new counts and warnings, for another pass over some data."""
        self.counts = Counter()
        self.warnings = DataWarnings()


def chunk_records(records: Iterable[Record], max_records: int = 500) -> Iterator[list[Record]]:
    """Group `records` into chunks for batched tokenization. A chunk has fewer records if they are long."""
    max_characters = 1000 * max_records
    chunk: list[Record] = []
    characters = 0
    for record in records:
        chunk.append(record)
        for value in record.values.values():
            if isinstance(value, str):
                characters += len(value)
        if len(chunk) == max_records or characters > max_characters:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


# Calling a tokenizer's Rust back end


def tokenize_batch(
    backend: "Tokenizer",
    texts: Sequence[str | tuple[str, ...]],
    *,
    add_special_tokens: bool = False,
    with_offsets: bool = False,
    max_length: int | None = None,
    truncation_side: str = "right",
) -> list["Encoding"]:
    """Tokenize texts or pairs of texts by calling the Rust back end directly.

    Calling the transformers tokenizer takes 1.5 times as long, since it always computes offsets and copies the results.
    """
    # The back end keeps the padding and truncation of whoever called it last.
    backend.no_padding()
    backend.no_truncation()
    if max_length is not None:
        backend.enable_truncation(max_length, direction=truncation_side)
    encode = backend.encode_batch if with_offsets else backend.encode_batch_fast
    return encode(texts, add_special_tokens=add_special_tokens)


def backend_without_prefix_space(tokenizer: "PreTrainedTokenizerBase") -> "Tokenizer":
    """Return a back end that puts no space before a text, for tokenizing a text that continues another.

    Tokenizers such as Llama's add that space to every text.
    """
    from tokenizers import Tokenizer

    config = json.loads(tokenizer.backend_tokenizer.to_str())
    changed = config | {
        "normalizer": _disable_prefix_space(config["normalizer"]),
        "pre_tokenizer": _disable_prefix_space(config["pre_tokenizer"]),
        "truncation": None,
        "padding": None,
    }
    if changed == config:
        return tokenizer.backend_tokenizer
    return Tokenizer.from_str(json.dumps(changed))


def _disable_prefix_space(config: object) -> object:
    """Return a copy of a part of tokenizer.json, with every way of adding a prefix switched off."""
    if isinstance(config, list):
        return [_disable_prefix_space(item) for item in config]
    if not isinstance(config, dict):
        return config
    if config.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    disabled = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: disabled[key] if key in disabled else _disable_prefix_space(value) for key, value in config.items()}
