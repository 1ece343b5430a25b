"""Writes the output of `--predict`, as JSON Lines or CSV, without ever replacing a file of the user's.

The output is written in a scratch folder, and is moved to its place only once it is complete. A hidden JSON file beside
it, its "receipt", holds the input's name and the output's SHA-256. An existing file is replaced only if its receipt
shows that `--predict` wrote it for the same input, and that it has not changed since.
"""

import csv
import hashlib
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage.files import read_json
from ..storage.scratch import remove_abandoned, scratch_folder
from ..tasks.readers.json_records import decode_json
from ..tasks.readers.records import InvalidCell, JsonNumber, Record, normalize_column, restore_columns

log = WrappedLogger(__name__)

FORMATS = (".csv", ".jsonl")

# A spreadsheet evaluates a cell that starts like this. The class has = + - @ and their full-width forms.
_FORMULA_START = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001
_PLAIN_NUMBER = re.compile(r"[-+]?\d*[.,]?\d++([eE][-+]?\d+)?")
# JSON can hold a lone surrogate, which UTF-8 cannot encode. It is written as an escape again.
_ESCAPE_SURROGATES = "backslashreplace"


class PredictionFile:
    """The output file at `path`, for the input that is called `input_name`.

    Call `start`, then `add` for each chunk of rows, then `finish`, and in any case `discard`. The rows are first
    collected in a temporary file, since any of them may bring a new column. Only after the last row is it known what a
    CSV's header is, and which names are free for the predictions. That file has no name, so a kill leaves nothing.
    """

    def __init__(self, path: Path, input_name: str) -> None:
        self.path = path
        self.input_name = input_name
        self.count = 0  # The number of rows that have been added.
        self._receipt_path = path.with_name(f".{path.name}.surestep")
        self._rows: IO[str] | None = None  # The temporary file. `start` opens it.
        # These two dicts serve as ordered sets.
        self._input_columns: dict[str, None] = {}
        self._new_columns: dict[str, None] = {}

    def check(self) -> str | None:
        """Refuse to replace anything but this input's earlier output. Return that output's SHA-256, if it exists."""
        try:
            if self.path.is_dir():
                raise SurestepError(f"{self.path} is a folder. Give --predict_to a file's name.")
            receipt = read_json(self._receipt_path) if self._receipt_path.is_file() else {}
            if os.path.lexists(self._receipt_path) and not {"input", "sha256"} <= receipt.keys():
                raise _replacement_error(self._receipt_path, "--predict has not written")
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
        remove_abandoned(self.path.parent)
        with self._report_write_errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._rows = tempfile.TemporaryFile(  # noqa: SIM115
                "w+", encoding="utf-8", errors=_ESCAPE_SURROGATES, newline="\n", dir=self.path.parent
            )

    def add(self, records: Sequence[Record], predictions: Sequence[Mapping[str, object]]) -> None:
        """Append one output row for each input row in `records`: its own columns, and then its prediction's."""
        assert self._rows is not None
        with self._report_write_errors():
            for (_, values), prediction in zip(records, predictions, strict=True):
                input_cells = restore_columns(values)
                new_cells = {str(name): value for name, value in prediction.items()}
                self._input_columns |= dict.fromkeys(input_cells)
                self._new_columns |= dict.fromkeys(new_cells)
                self._rows.write(f"{format_json(input_cells)}\n{format_json(new_cells)}\n")
        self.count += len(records)

    def finish(self) -> None:
        """Write the collected rows in the output's format, and give the output its name."""
        new_names = self._name_new_columns()
        rows = self._read_rows(new_names)
        is_csv = self.path.suffix.lower() == ".csv"
        encoding = "utf-8-sig" if is_csv else "utf-8"  # Excel reads UTF-8 only after a byte-order mark.
        with self._report_write_errors(), scratch_folder(self.path.parent) as scratch:
            draft = scratch / "output"
            with draft.open("w", encoding=encoding, errors=_ESCAPE_SURROGATES, newline="") as file:
                if is_csv:
                    columns = [*self._input_columns, *new_names.values()]
                    writer = csv.writer(file)
                    writer.writerow(map(format_cell, columns))
                    writer.writerows([format_cell(row.get(name)) for name in columns] for row in rows)
                else:
                    file.writelines(format_json(row) + "\n" for row in rows)
            self._move_into_place(draft)

    def discard(self) -> None:
        """Close the temporary file, which deletes it."""
        if self._rows is not None:
            with suppress(OSError):  # On a full disk, closing tries the failed write again.
                self._rows.close()

    def _name_new_columns(self) -> dict[str, str]:
        """Return the output's name for each column of the predictions.

        If the input has a column of the same name, "new_" is put in front until no other column has that name.
        """
        input_names = set(map(normalize_column, self._input_columns))
        new_names = {name: name for name in self._new_columns}
        for name in self._new_columns:
            if normalize_column(name) in input_names:
                taken_names = input_names.union(map(normalize_column, new_names.values()))
                while normalize_column(new_names[name]) in taken_names:
                    new_names[name] = f"new_{new_names[name]}"
                log.warning(f'The file has a column "{name}" already, so the new one is called "{new_names[name]}".')
        return new_names

    def _read_rows(self, new_names: Mapping[str, str]) -> Iterator[dict[str, object]]:
        """Yield the rows that `add` has collected, with the predictions' columns under their `new_names`."""
        assert self._rows is not None
        self._rows.seek(0)
        decoded = (decode_json(line, self.path, number) for number, line in enumerate(self._rows, 1))
        for input_cells in decoded:
            new_cells = next(decoded)  # Each row takes two lines: the input's cells, and then the prediction's.
            assert isinstance(input_cells, dict) and isinstance(new_cells, dict)
            yield input_cells | {new_names[name]: value for name, value in new_cells.items()}

    def _move_into_place(self, draft: Path) -> None:
        """Move the finished file to `path`, after checking again that this replaces no file of the user's."""
        digest = _hash_file(draft)
        earlier_digest = self.check()
        # The receipt is written first, with the hashes of both the old and the new output. If the process is killed
        # before the output is replaced, the receipt then still matches, and the command can be repeated.
        receipt = draft.with_name("receipt")
        receipt.write_text(json.dumps({"input": self.input_name, "sha256": digest, "replaces": earlier_digest}))
        receipt.replace(self._receipt_path)
        if earlier_digest:
            draft.replace(self.path)
            return
        try:
            os.link(draft, self.path)  # Unlike a rename, this fails if a file has appeared since the check.
        except OSError:  # Either that has happened, or the file system has no hard links.
            self.check()
            draft.replace(self.path)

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
