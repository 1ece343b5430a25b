"""From whatever `--train_data` names to records."""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import SurestepError
from ...messages import WrappedLogger, some
from ...text_files import TextFile
from . import arrow_rows, json_records, sheets
from . import text as running_text
from .folders import ALL, KINDS, SPLITS, TEST, TRAIN, VALIDATION, Listing, places_named, split_named, suffix_of
from .records import FOLLOWS, RUNNING, STARTS, DataWarnings, Record
from .tables import Table
from .text import CONLL, Conll, has_a_word_a_line

log = WrappedLogger(__name__)

SPLIT_OF = {"train_data": TRAIN, "val_data": VALIDATION, "test_data": TEST, "predict": TEST}
_NOT_TEXT = (
    ".xls", ".xlsb", ".ods", ".numbers", ".docx", ".pdf", ".zip", ".tar", ".bz2", ".xz", ".zst", ".arrow", ".pt",
    ".png", ".jpg",
)  # fmt: skip
_NAME_IT = "Name the file's encoding with --encoding, such as cp1251 or iso-8859-2, or save the whole file as UTF-8."


def _refuse_a_stand_in(path: Path) -> None:
    if not path.exists():
        raise SurestepError(f"{path} is a link that leads nowhere. Mend or remove it.")
    with suppress(OSError), path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise SurestepError(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")


class Source:
    """A file, a folder, a glob, a saved `datasets` folder, or a Hub name. `:split` or `:sheet` may follow.

    Every file's start is looked at when it is made, so that most faults are met before a model is loaded.
    """

    def __init__(
        self,
        name: str,
        option: str,
        known: Collection[str],
        streaming: bool = False,
        encoding: str | None = None,
        predicts: bool = False,
    ) -> None:
        self._predicts = predicts or option == "predict"
        self.name, self.option, self.known = name, option, known
        self.dataset: Any = None
        self.files: list[Path] = []
        self.other_splits: dict[str, str] = {}  # Those of its folder, each with the name that stands for it.
        self.findings = DataWarnings()  # Of the latest reading.
        self._said: set[str] = set()
        self._texts: dict[Path, TextFile] = {}
        self._tables: dict[Path, Table] = {}
        self._sheets: dict[Path, str] = {}
        self._conll: dict[Path, Conll] = {}

        start, *choice = [name] if places_named(name) else name.split(":")
        if arrow_rows.is_saved_dataset(Path(start)):
            self.files = sorted(each for each in Path(start).rglob("*") if each.is_file() and "cache-" not in each.name)
            self.dataset = self._split(arrow_rows.saved_dataset(Path(start)), choice)
        elif places := places_named(start):
            self._take_files(start, places, ":".join(choice))
            for path in self.files:
                if self._kind(path) not in ("parquet", "workbook"):
                    self._look_at(path, encoding)
            self._say_encodings(encoding)
        else:
            self.dataset = self._from_the_hub(start, choice, streaming)

    def _missing(self) -> SurestepError:
        hint = " Several are a list, as in [a.jsonl, b.csv]." if re.search(r"\.\w+[ ,]", self.name) else ""
        hint += " Among several sets, give a name to all or to none." if "=" in self.name else ""
        if self._predicts:
            hint += " To predict without the run's data, give its --task, and its best/ as --model, but no work_dir."
        return SurestepError(
            f'{self.option} is "{self.name}", but there is no such file. '
            f"Give a file, a folder, a glob, or a Hub name such as owner/name.{hint}"
        )

    def _from_the_hub(self, start: str, choice: list[str], streaming: bool) -> Any:
        is_name = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", start) and not Path(start).parent.exists()
        if not is_name or suffix_of(Path(start)) in (*KINDS, ".txt", ".md"):
            raise self._missing()
        from datasets import load_dataset

        try:
            return self._split(load_dataset(start, *choice[:-1], streaming=streaming), choice[-1:])
        except SurestepError:
            raise
        except Exception as error:  # The Hub's client has many.
            raise SurestepError(
                f'{self.option} is "{self.name}", which is not a file here, and the Hub says: {error}'
            ) from None

    def _split(self, dataset: Any, choice: list[str]) -> Any:
        if not isinstance(dataset, Mapping):
            return dataset
        if (split := next((name for name in choice or SPLITS[SPLIT_OF[self.option]] if name in dataset), None)) is None:
            raise SurestepError(
                f'{self.option} is "{self.name}", whose splits are {", ".join(dataset)}. Name one, as in "name:split".'
            )
        self.name += "" if choice else f":{split}"
        return dataset[split]

    def _take_files(self, start: str, places: list[Path], choice: str) -> None:
        listing, split = Listing.of(start, places), SPLIT_OF[self.option]
        is_of_sheets = len(listing.files) == 1 and KINDS.get(suffix_of(listing.files[0])) == "workbook"
        if not listing.files or (choice not in ("", ALL) and not (is_of_sheets or split_named(choice))):
            raise self._missing()
        if choice != ALL and not is_of_sheets:
            others = listing.choose(split_named(choice) or split, bool(choice))
            self.other_splits = {} if choice else {key: f"{start}:{key}" for key in others if key}
        listing.without_workbooks()
        if listing.left_out and not choice:
            names = some([each.name for each in listing.left_out], 5)
            log.warning(f"{start} holds files of data, so these others are left out: {names}")
        if not choice:
            listing.warn_of_doubtful_files()
        self.files = listing.files
        for path in self.files:
            _refuse_a_stand_in(path)
            if suffix_of(path) in _NOT_TEXT:
                raise SurestepError(
                    f"{path} is a {suffix_of(path)} file. Save it as CSV, .xlsx, JSON Lines, Parquet or plain text."
                )
            if KINDS.get(suffix_of(path)) == "workbook":
                self._sheets[path] = sheets.choose_sheet(path, choice if is_of_sheets else None, split)

    def _kind(self, path: Path) -> str:
        otherwise = "text" if RUNNING in self.known else "conll" if CONLL in self.known else "table"
        return KINDS.get(suffix_of(path), otherwise)

    def _look_at(self, path: Path, encoding: str | None) -> None:
        text = TextFile.at(path, encoding)
        self._texts[path] = text = replace(text, way_out=_NAME_IT)
        with text.open() as file:
            if self._kind(path) == "json":
                json_records.read_start(file, path)
            elif self._kind(path) == "conll" or (
                CONLL in self.known and suffix_of(path) == ".tsv" and has_a_word_a_line(file, path)
            ):
                self._conll[path] = Conll(file, path)
            elif self._kind(path) == "table":
                self._tables[path] = Table(file, path, self.known)

    def _say_encodings(self, given: str | None) -> None:
        by_encoding: dict[str, list[TextFile]] = {}
        for text in self._texts.values():
            if text.special_letters or (given and text.encoding != given and not given.startswith("utf")):
                by_encoding.setdefault(text.encoding, []).append(text)
        for encoding, texts in by_encoding.items():
            # The one with most special letters in its line is the likeliest to show a wrong encoding.
            first, *others = sorted(texts, key=lambda text: -len(re.findall(r"[^\0-\x7f]", text.special_letters)))
            name = f"{first.path}" + (f", like {len(others):,} more of {self.name}," if others else "")
            if not first.special_letters:
                log.warning(f"{name} is Unicode, and is read as {encoding}. encoding is only for files that are not.")
            elif given:
                log.info(f"{name} is read as {encoding}: {first.special_letters}.")
            else:
                log.warning(
                    f"{name} is not Unicode, and is taken as {encoding}: {first.special_letters}. If those letters "
                    "are wrong, name its encoding with --encoding, such as cp1251 or iso-8859-2."
                )

    @property
    def has_spaced_columns(self) -> bool:
        """Whether it is read as a CoNLL file that might also be plain text."""
        return any(each.width > 1 and not each.has_tabs for each in self._conll.values())

    def is_a_part_of(self, path: Path) -> bool:
        """Whether it is one split or sheet of a file that may have others."""
        return self.dataset is not None or path in self._sheets

    def digest(self) -> str:
        """Of the content, and of what decides how it is read."""
        total = hashlib.sha256(b"" if self.dataset is None else self.name.rpartition(":")[2].encode())
        for path in self.files:
            try:
                with path.open("rb") as file:
                    total.update(hashlib.file_digest(file, "sha256").digest() + suffix_of(path).encode())
            except OSError as error:
                raise SurestepError(f"Cannot read {path}: {error.strerror}.") from None
        total.update(repr([*(each.encoding for each in self._texts.values()), *self._sheets.values()]).encode())
        return total.hexdigest() if self.files else f"{self.name} {getattr(self.dataset, '_fingerprint', '')}"

    @cached_property
    def first(self) -> Record | None:
        return next(iter(self), None)

    def _say(self, text: str) -> None:
        """Once, however often the source is read."""
        if text not in self._said:
            self._said.add(text)
            log.info(text)

    def _records_of(self, path: Path) -> Iterator[Record]:
        if path in self._sheets:
            yield from sheets.sheet_records(path, self._sheets[path], self.known, self._say)
        elif path not in self._texts:
            yield from arrow_rows.parquet_rows(path)
        else:
            with self._texts[path].open() as file:
                if path in self._tables:
                    yield from self._tables[path].records(file, self.findings, self._say)
                elif path in self._conll:
                    yield from self._conll[path].records(file, self._say)
                elif self._kind(path) == "json":
                    yield from json_records.json_records(file, path)
                else:
                    yield from running_text.running_text(file, path, running_text.BETWEEN_WORDS)

    def __iter__(self) -> Iterator[Record]:
        self.findings = DataWarnings()
        if self.dataset is not None:
            yield from arrow_rows.dataset_rows(self.name, self.dataset)
            return
        follows = False
        for path in self.files:
            for place, values in self._records_of(path):
                yield place, {**values, FOLLOWS: follows} if STARTS in values else values
                follows = True
