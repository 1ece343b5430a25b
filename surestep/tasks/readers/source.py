"""`DataSource` turns whatever a data option such as `--train_data` names into records.

A `Record` is one row or JSON object, with its location for error messages. `DataSource` finds the files or the dataset,
chooses the split, and passes each file to the reader for its format.
"""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO

from ...errors import SurestepError
from ...messages import WrappedLogger, list_names
from ...text_files import TextFile
from ...user_types import Dataset
from .arrow_rows import is_saved_dataset, load_saved_dataset, read_dataset, read_parquet
from .conll import CONLL, ConllFile, has_one_word_per_line
from .csv_files import CsvFile, is_table_with_named_columns
from .folders import (
    ALL,
    FORMAT_BY_SUFFIX,
    SPLIT_WORDS,
    TEST,
    TRAIN,
    VALIDATION,
    FileListing,
    data_suffix,
    find_paths,
    infer_split,
    is_workbook,
)
from .headers import WantedColumns
from .json_records import read_first_keys, read_json_records, read_json_start
from .records import FOLLOWS_TEXT, RUNNING_TEXT, STARTS_FILE, DataWarnings, Record, normalize_column
from .running_text import read_running_text
from .sheets import choose_sheet, read_sheet

log = WrappedLogger(__name__)

_SPLIT_BY_OPTION = {"train_data": TRAIN, "val_data": VALIDATION, "test_data": TEST, "predict": TEST}
_UNSUPPORTED_SUFFIXES = (
    ".xls", ".xlsb", ".ods", ".numbers", ".docx", ".pdf", ".zip", ".tar", ".bz2", ".xz", ".zst", ".arrow", ".pt",
    ".png", ".jpg",
)  # fmt: skip
_ENCODING_ADVICE = (
    "Name the file's encoding with --encoding, such as cp1251 or iso-8859-2, or save the whole file as UTF-8."
)


def find_named_columns(options: Mapping[str, object]) -> set[str]:
    """Return the names and numbers that a task's options such as `text_column` hold, normalized like column names."""
    names: list[object] = []
    for option, value in options.items():
        if option.endswith("_column") and value is not None:
            names += value if isinstance(value, list | tuple) else [value]
    return {normalize_column(str(name)) for name in names} - {""}


class DataSource:
    """An iterable over the records of one data set. It can be read any number of times.

    The constructor checks the start of every file, so that most errors are found before a model is loaded.

    Args:
        name: A file, a folder, a glob, a folder that `datasets` has saved, or a Hub name. `:split` or `:sheet` may
            follow it.
        option: The option that gave the name, such as "train_data". It decides the default split.
        known_columns: The column names that the task understands. They are used to find a table's header row. A file
            with an unknown suffix is read as plain text if they include the marker `RUNNING_TEXT`, as CoNLL if they
            include the marker `CONLL`, and otherwise as a table.
        streaming: Whether a Hub dataset is streamed, and not downloaded first.
        encoding: The encoding of all text files. By default, it is detected for each file.
        is_predict: Whether the command is `--predict`. The error for a missing file then has a further hint.
        named_columns: The result of `find_named_columns`. A file with an unknown suffix that has such a column is read
            as a table or as JSON Lines, whatever the markers say. Numbers among them stand for the columns of a table
            without a header.
        quotes: Whether the quotes in a CSV or TSV file "enclose" cells or are "literal". By default, the file decides.
        is_strict: Whether a file or folder that may lose rows is refused. See `WantedColumns`.
    """

    def __init__(
        self,
        name: str,
        option: str,
        known_columns: Collection[str],
        streaming: bool = False,
        encoding: str | None = None,
        is_predict: bool = False,
        named_columns: Collection[str] = (),
        quotes: str | None = None,
        is_strict: bool = True,
    ) -> None:
        self.name = name
        self.option = option
        self.files: list[Path] = []
        self.dataset: Dataset | None = None  # It is set if the records come from the `datasets` library.
        self.other_splits: dict[str, str] = {}  # The other splits in the same folder, as in {"test": "data:test"}.
        self.warnings = DataWarnings()  # The warnings of the latest pass over the records.
        self.encodings: set[str] = set()  # The encodings of the files that are not in UTF-8, -16 or -32.
        self._wanted = WantedColumns(known_columns, named_columns, is_strict)
        self.is_strict = is_strict
        self._quotes = quotes
        self._differs_from_format_1 = False
        self._formats: dict[Path, str] = {}  # The format of each text file.
        self._split = _SPLIT_BY_OPTION[option]
        self._is_predict = is_predict or option == "predict"
        self._logged: set[str] = set()
        self._text_files: dict[Path, TextFile] = {}
        self._csv_files: dict[Path, CsvFile] = {}
        self._conll_files: dict[Path, ConllFile] = {}
        self._sheet_names: dict[Path, str] = {}

        # A name has the form "location:selector". The selectors are a split, a sheet, or a Hub dataset's config and
        # split. A path may contain colons too, so a name that matches existing files is taken as a whole.
        location, *selectors = [name] if find_paths(name) else name.split(":")
        if is_saved_dataset(Path(location)):
            saved_files = Path(location).rglob("*")
            self.files = sorted(path for path in saved_files if path.is_file() and "cache-" not in path.name)
            self.dataset = self._select_dataset_split(load_saved_dataset(Path(location)), selectors)
        elif paths := find_paths(location):
            self._select_files(location, paths, ":".join(selectors))
            for path in self.files:
                if FORMAT_BY_SUFFIX.get(data_suffix(path)) not in ("parquet", "workbook"):
                    self._inspect_text_file(path, encoding)
            self._refuse_text_among_records()
            self._report_encodings(encoding)
        else:
            self.dataset = self._load_from_hub(location, selectors, streaming)

    # Reading

    def __iter__(self) -> Iterator[Record]:
        self.warnings = DataWarnings()
        self.warnings.differs_from_format_1 = self._differs_from_format_1
        if self.dataset is not None:
            yield from read_dataset(self.name, self.dataset)
            return
        follows_text = False
        for path in self.files:
            for record in self._read_file(path):
                if STARTS_FILE in record.values:
                    record = Record(record.place, {**record.values, FOLLOWS_TEXT: follows_text})
                yield record
                follows_text = True

    def _read_file(self, path: Path) -> Iterator[Record]:
        if path in self._sheet_names:
            yield from read_sheet(path, self._sheet_names[path], self._wanted, self._log_once)
            return
        if path not in self._text_files:
            yield from read_parquet(path)
            return
        with self._text_files[path].open() as file:
            if path in self._csv_files:
                yield from self._csv_files[path].records(file, self._log_once)
            elif path in self._conll_files:
                yield from self._conll_files[path].records(file, self.warnings, self._log_once)
            elif self._formats[path] == "json":
                yield from read_json_records(file, path)
            else:
                yield from read_running_text(file, path)

    def _log_once(self, message: str) -> None:
        """Log `message`, unless an earlier pass over the records has logged it."""
        if message not in self._logged:
            self._logged.add(message)
            log.info(message)

    @cached_property
    def first_record(self) -> Record | None:
        """The first record, or None if there is none."""
        return next(iter(self), None)

    @property
    def has_spaced_columns(self) -> bool:
        """Whether a file is read as CoNLL with spaces between its columns, so that it might also be plain text."""
        return any(file.width > 1 and not file.has_tabs for file in self._conll_files.values())

    def reads_whole_file(self, path: Path) -> bool:
        """Return whether all of `path` is read, and not just one split or sheet of it."""
        return self.dataset is None and path not in self._sheet_names

    def digest(self) -> str:
        """Return a string that identifies the data, for cache keys and fingerprints.

        For files, it is a hash of their content, suffixes, encodings, chosen sheets and `quotes`, so renaming a file
        does not change it. For a Hub dataset, it is the name and the fingerprint from `datasets`.
        """
        if not self.files:
            return f"{self.name} {getattr(self.dataset, '_fingerprint', '')}"
        total = hashlib.sha256()
        if self.dataset is not None:
            total.update(self.name.rpartition(":")[2].encode())  # The split, or the whole name if there is none.
        for path in self.files:
            try:
                with path.open("rb") as file:
                    total.update(hashlib.file_digest(file, "sha256").digest() + data_suffix(path).encode())
            except OSError as error:
                raise SurestepError(f"Cannot read {path}: {error.strerror}.") from None
        encodings = [file.encoding for file in self._text_files.values()]
        total.update(repr([*encodings, *self._sheet_names.values()]).encode())
        if self._quotes and self._csv_files:
            total.update(self._quotes.encode())
        return total.hexdigest()

    # Finding the data

    def _select_files(self, location: str, paths: list[Path], selector: str) -> None:
        """Choose the files to read among `paths`, and the sheet of each workbook."""
        listing = FileListing.collect(location, paths)
        is_strict = self.is_strict
        is_single_workbook = len(listing.files) == 1 and is_workbook(listing.files[0])  # The selector is then a sheet.
        is_valid_selector = selector in ("", ALL) or is_single_workbook or infer_split(selector)
        if not listing.files or not is_valid_selector:
            raise self._not_found()
        if selector != ALL and not is_single_workbook:
            other_splits = listing.select_split(infer_split(selector) or self._split, bool(selector), is_strict)
            if not selector:
                self.other_splits = {split: f"{location}:{split}" for split in other_splits if split}
        listing.drop_workbooks()
        if is_strict:
            listing.refuse_left_out_data()
        if is_strict and selector != ALL:
            listing.refuse_copies()
        if selector != ALL:
            self._differs_from_format_1 |= listing.drop_documentation()
        if listing.left_out and not selector:
            names = list_names([path.name for path in listing.left_out], 5)
            log.warning(f"{location} contains data files, so these other files are left out: {names}")

        self.files = listing.files
        for path in self.files:
            _check_is_data_file(path)
            if is_workbook(path):
                requested = selector if is_single_workbook else None
                self._sheet_names[path] = choose_sheet(path, requested, self._split, self._wanted)

    def _load_from_hub(self, repository: str, selectors: list[str], streaming: bool) -> Dataset:
        looks_like_hub_name = (
            re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", repository)
            and not Path(repository).parent.exists()
            and data_suffix(Path(repository)) not in (*FORMAT_BY_SUFFIX, ".txt", ".md")
        )
        if not looks_like_hub_name:
            raise self._not_found()
        from datasets import load_dataset

        try:
            # The last selector is the split. One before it is the name of the dataset's config.
            dataset = load_dataset(repository, *selectors[:-1], streaming=streaming)
        except Exception as error:  # The Hub's client raises many kinds.
            raise SurestepError(
                f'{self.option} is "{self.name}", which is not a local file, and loading it from the Hugging Face Hub '
                f"failed: {error}"
            ) from None
        return self._select_dataset_split(dataset, selectors[-1:])

    def _select_dataset_split(self, dataset: Dataset, selectors: list[str]) -> Dataset:
        """Return the split that the user has named, or else the option's default split, which is appended to `name`."""
        if not isinstance(dataset, Mapping):
            return dataset
        for split in selectors or SPLIT_WORDS[self._split]:
            if split in dataset:
                if not selectors:
                    self.name += f":{split}"
                return dataset[split]
        raise SurestepError(
            f'{self.option} is "{self.name}", whose splits are {", ".join(dataset)}. Name one, as in "name:split".'
        )

    def _not_found(self) -> SurestepError:
        message = (
            f'{self.option} is "{self.name}", but there is no such file. '
            "Give a file, a folder, a glob, or a Hub name such as owner/name."
        )
        if re.search(r"\.\w+[ ,]", self.name):
            message += " Give several files as a list, as in [a.jsonl, b.csv]."
        if "=" in self.name:
            message += " With several datasets, give a name to all of them or to none."
        if self._is_predict:
            message += (
                " To predict without the run's data, give the run's --task, give its best/ folder as --model, and "
                "leave out work_dir."
            )
        return SurestepError(message)

    # Inspecting the files

    def _detect_format(self, file: IO[str], path: Path) -> str:
        """Return the format of a text file: "table", "json", "conll" or "text". `file` is left at its start."""
        takes_conll = CONLL in self._wanted.known
        if takes_conll and data_suffix(path) == ".tsv" and has_one_word_per_line(file, path):
            return "conll"
        if known_format := FORMAT_BY_SUFFIX.get(data_suffix(path)):
            return known_format
        if self._wanted.named and not read_first_keys(file).isdisjoint(self._wanted.named):
            self._differs_from_format_1 = True
            return "json"
        if not (takes_conll or RUNNING_TEXT in self._wanted.known):
            return "table"
        may_be_table = self._wanted.named and not (takes_conll and has_one_word_per_line(file, path))
        if may_be_table and is_table_with_named_columns(file, path, self._wanted):
            self._differs_from_format_1 = True
            return "table"
        return "conll" if takes_conll else "text"

    def _refuse_text_among_records(self) -> None:
        """Refuse a set in which only some of the files have the named columns, while the others are running text."""
        texts = [path.name for path, file_format in self._formats.items() if file_format == "text"]
        if 0 < len(texts) < len(self.files):
            raise SurestepError(
                f'Some files of "{self.name}" have the column {" and ".join(sorted(self._wanted.named))}, but not '
                f"{list_names(texts)}. Give each table its header, or give the plain text files as a separate dataset."
            )

    def _inspect_text_file(self, path: Path, encoding: str | None) -> None:
        """Detect the file's encoding, and any delimiter and header. Malformed data near its start raises an error."""
        text_file = replace(TextFile.inspect(path, encoding), advice=_ENCODING_ADVICE)
        self._text_files[path] = text_file
        if not text_file.encoding.startswith("utf"):
            self.encodings.add(text_file.encoding)
        with text_file.open() as file:
            file_format = self._formats[path] = self._detect_format(file, path)
            if file_format == "json":
                read_json_start(file, path)
            elif file_format == "conll":
                self._conll_files[path] = ConllFile(file, path, self._wanted)
            elif file_format == "table":
                self._csv_files[path] = CsvFile(file, path, self._wanted, self._quotes)

    def _report_encodings(self, given: str | None) -> None:
        """For each encoding that is not Unicode, log one decoded line, so that the user can check the encoding.

        `given` is the value of `--encoding`. A Unicode file is read as Unicode in spite of that option, with a warning.
        """
        by_encoding: dict[str, list[TextFile]] = {}
        for file in self._text_files.values():
            overrules_option = given and not given.startswith("utf") and file.encoding != given
            if file.sample_line or overrules_option:
                by_encoding.setdefault(file.encoding, []).append(file)
        for encoding, files in by_encoding.items():
            # The line with the most letters outside ASCII is the likeliest to show a wrong encoding.
            shown = max(files, key=lambda file: sum(not letter.isascii() for letter in file.sample_line))
            subject = str(shown.path)
            if len(files) > 1:
                subject += f", like {len(files) - 1:,} more of the files of {self.name},"
            if not shown.sample_line:
                log.warning(
                    f"{subject} is Unicode, and is read as {encoding}. The option encoding applies only to files that "
                    "are not Unicode."
                )
            elif given:
                log.info(f"{subject} is read as {encoding}: {shown.sample_line}.")
            else:
                log.warning(
                    f"{subject} is not Unicode, so it is read as {encoding}: {shown.sample_line}. If those letters are "
                    "wrong, name its encoding with --encoding, such as cp1251 or iso-8859-2."
                )


def _check_is_data_file(path: Path) -> None:
    """Raise an error for a broken link, an unreadable file, a Git LFS pointer, or an unsupported binary format."""
    if not path.exists():
        raise SurestepError(f"{path} is a broken symbolic link. Fix or remove it.")
    try:
        with path.open("rb") as file:
            start = file.read(23)
    except OSError as error:
        raise SurestepError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if start == b"version https://git-lfs":
        raise SurestepError(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")
    if data_suffix(path) in _UNSUPPORTED_SUFFIXES:
        raise SurestepError(
            f"{path} is a {data_suffix(path)} file, which surestep cannot read. Save it as CSV, .xlsx, JSON Lines, "
            "Parquet or plain text."
        )
