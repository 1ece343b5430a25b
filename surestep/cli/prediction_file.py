"""Rows with their predictions, as JSON Lines or CSV. The file appears whole, or not at all.

A hidden record beside the file holds the input's name and the file's SHA-256. An existing file is replaced only if
that record shows that these very bytes were written for the same input.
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
from typing import Any

from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage.files import read_json
from ..tasks.readers.json_records import decoded
from ..tasks.readers.records import NoValue, Number, Record, as_written, column_name

log = WrappedLogger(__name__)

FORMATS = (".csv", ".jsonl")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d++([eE][-+]?\d+)?")


def as_json(value: Any) -> str:
    """A number stays as the file had it, so that an id loses no digit. What JSON lacks, such as a date, is text."""
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    is_missing = isinstance(value, NoValue) or (isinstance(value, float) and not math.isfinite(value))
    return json.dumps(None if is_missing else value, ensure_ascii=False, default=str)


def as_cell(value: Any) -> str:
    """A spreadsheet takes a text for a formula by its first character, unless an apostrophe comes before that."""
    text = "" if value is None else value if isinstance(value, str) else as_json(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class PredictionFile:
    """Owns the drafts. Rows go into one as JSON Lines, since a CSV's header is known only after the last of them."""

    def __init__(self, path: Path, input_name: str) -> None:
        self.path, self.input_name, self.count = path, input_name, 0
        self._record = path.with_name(f".{path.name}.surestep")
        self._drafts = [path.with_name(f".{path.name}.{os.getpid()}.{kind}") for kind in ("rows", "table", "record")]
        self._rows, self._table, self._new_record = self._drafts
        self._own: dict[str, None] = {}
        self._new: dict[str, None] = {}
        self._renamed: set[str] = set()

    @contextmanager
    def _writing(self, draft: Path, mode: str, encoding: str = "utf-8") -> Iterator[Any]:
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            # Half a character, which JSON can hold, stays an escape.
            with draft.open(mode, encoding=encoding, errors="backslashreplace", newline="") as file:
                yield file
        except OSError as error:
            raise SurestepError(f"Cannot write {self.path}: {error.strerror}. Give another --predict_to.") from None

    def _refusal(self, file: Path, reason: str) -> SurestepError:
        return SurestepError(
            f"The predictions would replace {file}, which {reason}. Move or delete it, or give another --predict_to."
        )

    def check(self) -> str | None:
        """Refuse to replace anything but this input's earlier output. Return that output's SHA-256, if it exists."""
        try:
            if self.path.is_dir():
                raise SurestepError(f"{self.path} is a folder. Give --predict_to a file's name.")
            record = read_json(self._record) if self._record.is_file() else {}
            if os.path.lexists(self._record) and not {"input", "sha256"} <= record.keys():
                raise self._refusal(self._record, "is not a record of earlier predictions")
            if self.path.is_symlink():
                raise self._refusal(self.path, "is a symbolic link")
            if not self.path.exists():
                return None
            if not (record and self.path.is_file()):
                raise self._refusal(self.path, "is not recorded as an output of --predict")
            if record["input"] != self.input_name:
                raise self._refusal(self.path, f"holds the predictions for another input, {record['input']}")
            digest = _sha256(self.path)
        except OSError as error:
            raise SurestepError(f"Cannot read {self.path}: {error.strerror}. Give another --predict_to.") from None
        if digest not in (record["sha256"], record.get("replaces")):
            raise self._refusal(self.path, "has changed since it was written")
        return digest

    def start(self) -> None:
        self.check()
        self.discard()  # A leftover draft could be a link to another file.
        with self._writing(self._rows, "x"):
            pass

    def _publish(self, draft: Path) -> None:
        """Give the finished draft its name, after checking again what has that name by now."""
        digest, earlier = _sha256(draft), self.check()
        # The record goes first and covers both versions, so that the command can be repeated after a kill in between.
        with self._writing(self._new_record, "x") as file:
            json.dump({"input": self.input_name, "sha256": digest, "replaces": earlier}, file)
            file.close()
            self._new_record.replace(self._record)
            if earlier:
                draft.replace(self.path)
                return
            try:
                os.link(draft, self.path)  # Unlike a rename, this fails if a file has appeared since the check.
            except OSError:  # That has happened, or the file system has no hard links.
                self.check()
                draft.replace(self.path)

    def _free_name(self, name: str, taken: set[str]) -> str:
        free = name
        while column_name(free) in taken:
            free = f"new_{free}"
        if free != name and name not in self._renamed:
            self._renamed.add(name)
            log.warning(f'The file has a column "{name}" already, so the model\'s is called "{free}".')
        return free

    def add(self, records: Sequence[Record], predictions: Sequence[Mapping[str, Any]]) -> None:
        rows = [as_written(values) for _, values in records]
        self._own |= {name: None for row in rows for name in row}
        taken = set(map(column_name, self._own))
        with self._writing(self._rows, "a") as file:
            for row, prediction in zip(rows, predictions, strict=True):
                new = {self._free_name(str(name), taken): value for name, value in prediction.items()}
                self._new |= dict.fromkeys(new)
                file.write(as_json(row | new) + "\n")
        self.count += len(rows)

    def finish(self) -> None:
        if self.path.suffix.lower() != ".csv":
            self._publish(self._rows)
            return
        # Excel reads UTF-8 only after a byte-order mark.
        with (
            self._writing(self._table, "x", "utf-8-sig") as file,
            self._rows.open(encoding="utf-8", newline="\n") as rows,
        ):
            table, columns = csv.writer(file), list(self._own | self._new)
            table.writerow(map(as_cell, columns))
            for number, line in enumerate(rows, 1):
                row = decoded(line, self._rows, number)
                table.writerow([as_cell(row.get(name)) for name in columns])
        self._publish(self._table)

    def discard(self) -> None:
        for draft in self._drafts:
            if os.path.lexists(draft):
                draft.unlink()
