"""Writes the output of `--predict`, as JSON Lines or CSV, without ever replacing a file of the user's.

The rows are written to a temporary file, which gets its name only once it is complete. A hidden JSON file beside the
output, its "receipt", holds the input's name and the output's SHA-256. An existing file is replaced only if its receipt
shows that `--predict` wrote it for the same input, and that it has not changed since.
"""

import csv
import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..errors import SurestepError
from ..messages import WarnOnce, WrappedLogger
from ..storage.files import read_json
from ..tasks.readers.json_records import decode_json
from ..tasks.readers.records import InvalidCell, JsonNumber, Record, normalize_column, restore_columns

log = WrappedLogger(__name__)

FORMATS = (".csv", ".jsonl")

# A spreadsheet evaluates a cell that starts like this. The class has = + - @ and their full-width forms.
_FORMULA_START = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001
_PLAIN_NUMBER = re.compile(r"[-+]?\d*[.,]?\d++([eE][-+]?\d+)?")


class PredictionFile:
    """The output file at `path`, for the input that is called `input_name`.

    Call `start`, then `add` for each chunk of rows, then `finish`, and in any case `discard`. The rows are always
    collected as JSON Lines, since the header of a CSV is known only after the last of them.
    """

    def __init__(self, path: Path, input_name: str) -> None:
        self.path = path
        self.input_name = input_name
        self.count = 0  # The number of rows that have been added.
        self._receipt_path = path.with_name(f".{path.name}.surestep")
        self._temp_jsonl = path.with_name(f".{path.name}.{os.getpid()}.rows")
        self._temp_csv = path.with_name(f".{path.name}.{os.getpid()}.table")
        self._temp_receipt = path.with_name(f".{path.name}.{os.getpid()}.record")
        # These two dicts serve as ordered sets.
        self._input_columns: dict[str, None] = {}
        self._new_columns: dict[str, None] = {}
        self._warn_once = WarnOnce(log)

    def check(self) -> str | None:
        """Refuse to replace anything but this input's earlier output. Return that output's SHA-256, if it exists."""
        try:
            if self.path.is_dir():
                raise SurestepError(f"{self.path} is a folder. Give --predict_to a file's name.")
            receipt = read_json(self._receipt_path) if self._receipt_path.is_file() else {}
            if os.path.lexists(self._receipt_path) and not {"input", "sha256"} <= receipt.keys():
                raise _replacement_error(self._receipt_path, "is not a record of earlier predictions")
            if self.path.is_symlink():
                raise _replacement_error(self.path, "is a symbolic link")
            if not self.path.exists():
                return None
            if not (receipt and self.path.is_file()):
                raise _replacement_error(self.path, "is not recorded as an output of --predict")
            if receipt["input"] != self.input_name:
                raise _replacement_error(self.path, f"holds the predictions for another input, {receipt['input']}")
            digest = _hash_file(self.path)
        except OSError as error:
            raise SurestepError(f"Cannot read {self.path}: {error.strerror}. Give another --predict_to.") from None
        if digest not in (receipt["sha256"], receipt.get("replaces")):
            raise _replacement_error(self.path, "has changed since it was written")
        return digest

    def start(self) -> None:
        """Check that the output may be written, and create the temporary file."""
        self.check()
        self.discard()  # A leftover temporary file could be a link to another file.
        with self._open(self._temp_jsonl, "x"):
            pass

    def add(self, records: Sequence[Record], predictions: Sequence[Mapping[str, object]]) -> None:
        """Append one output row for each input row in `records`: its own columns, and then its prediction's."""
        rows = [restore_columns(values) for _, values in records]
        for row in rows:
            self._input_columns |= dict.fromkeys(row)
        taken_names = set(map(normalize_column, self._input_columns))
        with self._open(self._temp_jsonl, "a") as file:
            for row, prediction in zip(rows, predictions, strict=True):
                new_cells = {self._find_free_name(str(name), taken_names): value for name, value in prediction.items()}
                self._new_columns |= dict.fromkeys(new_cells)
                file.write(format_json(row | new_cells) + "\n")
        self.count += len(rows)

    def finish(self) -> None:
        """Give the output its name, after converting it to CSV if that is its format."""
        if self.path.suffix.lower() == ".csv":
            self._convert_to_csv()
            self._move_into_place(self._temp_csv)
        else:
            self._move_into_place(self._temp_jsonl)

    def discard(self) -> None:
        """Delete whichever temporary files are left."""
        for temp_path in (self._temp_jsonl, self._temp_csv, self._temp_receipt):
            if os.path.lexists(temp_path):
                temp_path.unlink()

    def _find_free_name(self, name: str, taken_names: set[str]) -> str:
        """Put "new_" in front of a prediction's column for as long as the input has a column of that name."""
        free_name = name
        while normalize_column(free_name) in taken_names:
            free_name = f"new_{free_name}"
        if free_name != name:
            self._warn_once(f'The file has a column "{name}" already, so the model\'s is called "{free_name}".', name)
        return free_name

    def _convert_to_csv(self) -> None:
        columns = list(self._input_columns | self._new_columns)
        with (
            self._open(self._temp_csv, "x", "utf-8-sig") as file,  # Excel reads UTF-8 only after a byte-order mark.
            self._temp_jsonl.open(encoding="utf-8", newline="\n") as lines,
        ):
            writer = csv.writer(file)
            writer.writerow(map(format_cell, columns))
            for line_number, line in enumerate(lines, 1):
                row = decode_json(line, self._temp_jsonl, line_number)
                assert isinstance(row, dict)
                writer.writerow([format_cell(row.get(name)) for name in columns])

    def _move_into_place(self, temp_path: Path) -> None:
        """Move the finished file to `path`, after checking again that this replaces no file of the user's."""
        digest = _hash_file(temp_path)
        earlier_digest = self.check()
        # The receipt is written first, with the hashes of both the old and the new output. If the process is killed
        # before the output is replaced, the receipt then still matches, and the command can be repeated.
        with self._open(self._temp_receipt, "x") as file:
            json.dump({"input": self.input_name, "sha256": digest, "replaces": earlier_digest}, file)
        with self._report_write_errors():
            self._temp_receipt.replace(self._receipt_path)
            if earlier_digest:
                temp_path.replace(self.path)
                return
            try:
                os.link(temp_path, self.path)  # Unlike a rename, this fails if a file has appeared since the check.
            except OSError:  # Either that has happened, or the file system has no hard links.
                self.check()
                temp_path.replace(self.path)

    @contextmanager
    def _open(self, temp_path: Path, mode: str, encoding: str = "utf-8") -> Iterator[IO[str]]:
        with self._report_write_errors():
            temp_path.parent.mkdir(parents=True, exist_ok=True)
            # JSON can hold a lone surrogate, which UTF-8 cannot encode. It is written as an escape again.
            with temp_path.open(mode, encoding=encoding, errors="backslashreplace", newline="") as file:
                yield file

    @contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SurestepError(f"Cannot write {self.path}: {error.strerror}. Give another --predict_to.") from None


def format_json(value: object) -> str:
    """Return `value` as JSON.

    A number from the input is written with the digits that it had there, so that a long id loses none. A value that
    JSON has no type for, such as a date, becomes text. NaN and infinity become null.
    """
    if isinstance(value, JsonNumber):
        return str(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{format_json(str(key))}: {format_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_json, value)) + "]"
    if hasattr(value, "tolist"):
        return format_json(value.tolist())
    is_missing = isinstance(value, InvalidCell) or (isinstance(value, float) and not math.isfinite(value))
    return json.dumps(None if is_missing else value, ensure_ascii=False, default=str)


def format_cell(value: object) -> str:
    """Return `value` as a CSV cell. A text that a spreadsheet would take for a formula gets an apostrophe in front."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else format_json(value)
    looks_like_formula = _FORMULA_START.match(text) and not _PLAIN_NUMBER.fullmatch(text)
    return f"'{text}" if looks_like_formula else text


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _replacement_error(file: Path, reason: str) -> SurestepError:
    return SurestepError(
        f"The predictions would replace {file}, which {reason}. Move or delete it, or give another --predict_to."
    )
