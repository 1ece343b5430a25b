"""Finds the data files in a folder or a glob, and infers each file's split (train, validation, test) from its name."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from ...errors import SurestepError
from ...messages import WrappedLogger, list_names

log = WrappedLogger(__name__)

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
ALL = "all"  # Users write "FOLDER:test" to read one split of a folder, and "FOLDER:all" to read every file in it.
SPLIT_WORDS = {
    TRAIN: ("train", "training"),
    VALIDATION: ("validation", "val", "valid", "dev", "eval"),
    TEST: ("test", "testing", "holdout", "heldout"),
}
FORMAT_BY_SUFFIX = {
    ".csv": "table",
    ".tsv": "table",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".parquet": "parquet",
}
# Files that other tools keep beside their data.
_METADATA_FILE = re.compile(
    r"(?i)(dataset[_-](infos?|dict|metadata)|datapackage|config)\.json|thumbs\.db|sample[_-]?submission\.csv"
)
_DOCUMENTATION_FILE = re.compile(r"(?i)(readme|licen[cs]e|citation|notice)(\.(txt|md|rst|cff|bib|html|pdf))?")
# A word in the name of a text file or a sheet which says that it describes the data beside it.
NOTES_NAME = re.compile(
    r"(?i)(?<![a-z])(read[ _-]?me|licen[cs]e|citation|notice|notes?|about|info(rmation)?|description|instructions"
    r"|guide(lines)?|cover|legend|codebook|dictionary|metadata|change(s|log)|labels|classes|vocab|requirements"
    r"|makefile|dockerfile)(?![a-z])"
)
_MAX_NOTES = 10  # More files than this are documents to train on, even if they are called notes-1.txt and so on.
# A file with one of these suffixes, or with none, may hold data.
_DATA_SUFFIXES = {
    *FORMAT_BY_SUFFIX, ".txt", ".text", ".md", ".raw", ".tab", ".dat", ".data", ".conll", ".conllu", ".bio", ".iob",
    ".xls", ".xlsb", ".ods", ".arrow",
}  # fmt: skip

FilesBySplit = dict[str | None, list[Path]]  # Files whose names suggest no split are under None.


def data_suffix(path: Path) -> str:
    """Return the file's suffix in lower case, without any ".gz" after it."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_workbook(path: Path) -> bool:
    return FORMAT_BY_SUFFIX.get(data_suffix(path)) == "workbook"


def find_paths(name: str) -> list[Path]:
    """Return the file or folder `name` if it exists, and otherwise whatever `name` matches as a glob."""
    if os.path.exists(name):
        return [Path(name)]
    return [Path(match) for match in glob.glob(name, recursive=True)]


def infer_split(name: str) -> str | None:
    """Return the split that `name` mentions, as wiki.valid.raw, test-00001.parquet and TrainSet do.

    The result is None if the name mentions no split, or several.
    """
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    stems = {re.sub(r"(?<=...)(set|data)$", "", word.lower()) for word in words}
    splits = [split for split, split_words in SPLIT_WORDS.items() if stems.intersection(split_words)]
    return splits[0] if len(splits) == 1 else None


@dataclass
class FileListing:
    """The files of a folder or a glob, which are narrowed down step by step to those that are read."""

    name: str  # The folder or glob, as the user wrote it.
    files: list[Path]
    left_out: list[Path] = field(default_factory=list)  # The files that do not seem to be data.
    _root: Path = Path()  # The common parent folder of all the files.

    @staticmethod
    def collect(name: str, paths: list[Path]) -> "FileListing":
        """List the files in `paths`. If some have a suffix in `FORMAT_BY_SUFFIX`, the others are left out."""
        listing = FileListing(name, sorted({file for path in paths for file in _walk(path)}))
        listing._root = _common_folder(listing.files)
        listing._narrow_to([file for file in listing.files if not _METADATA_FILE.fullmatch(file.name)])
        listing._narrow_to([file for file in listing.files if data_suffix(file) in FORMAT_BY_SUFFIX])
        return listing

    def drop_workbooks(self) -> None:
        """Leave out Excel workbooks if there are other data files, since those were most likely exported from them."""
        self._narrow_to([file for file in self.files if not is_workbook(file)])

    def drop_documentation(self) -> bool:
        """Leave out a README or a licence at the top of a folder of text files. Return whether there was one."""
        file_count = len(self.files)
        top = [file for file in self.files if file.absolute().parent == self._root]
        documentation = {file for file in top if _DOCUMENTATION_FILE.fullmatch(file.name)}
        self._narrow_to([file for file in self.files if file not in documentation])
        return len(self.files) < file_count

    def _narrow_to(self, kept: list[Path]) -> None:
        """Leave out all files but `kept`, unless that would leave none."""
        if kept:
            self.left_out += sorted(set(self.files) - set(kept))
            self.files = kept

    def select_split(self, split: str, is_explicit: bool, is_strict: bool) -> FilesBySplit:
        """Keep only the files of `split`, if the file names indicate splits. Return the files of the other splits.

        `is_explicit` means that the user asked for the split, as in "data:test", so it is an error if no file has it.
        See `WantedColumns` for `is_strict`.
        """
        by_split = self._group_by_split()
        has_named_splits = bool(by_split.keys() - {None})
        if has_named_splits and all(_DOCUMENTATION_FILE.fullmatch(file.name) for file in by_split.get(None, [])):
            self.left_out += by_split.pop(None, [])
            self.files = sorted(file for files in by_split.values() for file in files)

        if not is_explicit:
            are_all_for_training = split == TRAIN and by_split.keys() == {None, TRAIN}
            if len(by_split) < 2 or are_all_for_training:
                return {}
            if None in by_split:
                self._report_unclear_splits(by_split, split, is_strict)
                return {}
        if split not in by_split:
            example = next(filter(None, by_split), ALL)
            raise SurestepError(
                f'"{self.name}" has no file that is named for {split}. It has {_describe_splits(by_split)}. Name a '
                f'file, or a split, as in "{self.name}:{example}".'
            )
        self.files = by_split.pop(split)
        return by_split

    def _group_by_split(self) -> FilesBySplit:
        """Group the files by the split that their paths suggest.

        Each path is taken relative to the files' common parent folder. The first of its components that suggests a
        split decides, so train/test_cases.csv is a training file.
        """
        root = _common_folder(self.files)
        by_split: FilesBySplit = {}
        for file in self.files:
            by_split.setdefault(_split_of(file, root), []).append(file)
        return by_split

    def _report_unclear_splits(self, by_split: FilesBySplit, split: str, is_strict: bool) -> None:
        """Raise an error for a folder in which some file names indicate a split and others do not.

        In a folder of many plain text documents, a few may match by accident, as blood_test.txt does. All files are
        then read. A name that is nothing but the word, such as test.txt or the folder test/, is no accident.
        """
        named_files = []
        for name, files in by_split.items():
            if name is not None:
                named_files += files
        summary = f'Judging by the file names, "{self.name}" has {_describe_splits(by_split)}.'
        are_documents = data_suffix(named_files[0]) not in FORMAT_BY_SUFFIX
        parts = {part for file in named_files for part in file.absolute().relative_to(self._root).parts}
        stems = {part.partition(".")[0].lower() for part in parts}
        is_accident = not is_strict or stems.isdisjoint(chain(*SPLIT_WORDS.values()))
        if are_documents and is_accident and 2 * len(named_files) < len(by_split[None]):
            log.info(
                f"{summary} So few files are named for a split that this is treated as a coincidence, and all files "
                "are read."
            )
            return
        one_split = f'"{self.name}:{split}" for the files of that split, ' if split in by_split else ""
        raise SurestepError(
            f'{summary} Say which files to read: {one_split}"{self.name}:{ALL}" for all, or a file or a glob.'
        )

    def refuse_copies(self) -> None:
        """Refuse files of records whose names differ only in their format, since they likely hold the same rows."""
        by_stem: dict[Path, Path] = {}
        for file in self.files:
            first = by_stem.setdefault(_without_format(file), file)
            if first != file and data_suffix(file) in FORMAT_BY_SUFFIX:
                raise SurestepError(
                    f'"{self.name}" has {first.name} and {file.name}, which may hold the same rows. Name one, or give '
                    f'a glob such as "{self._glob_like(first)}". If their rows differ, give "{self.name}:{ALL}".'
                )

    def refuse_left_out_data(self) -> None:
        """Refuse to go on if a file that is left out because of its format may hold more of the data that is read.

        It does not if its name marks it as notes, as a copy of a file that is read, or as not being for their split.
        """
        stems = set(map(_without_format, self.files))
        splits = {_split_of(file, self._root) for file in self.files}
        doubtful = [
            file.name
            for file in self.left_out
            if (not file.suffix or not _DATA_SUFFIXES.isdisjoint(suffix.lower() for suffix in file.suffixes))
            and not _METADATA_FILE.fullmatch(file.name)
            and _without_format(file) not in stems
            and _split_of(file, self._root) in splits
        ]
        if len(set(doubtful)) <= _MAX_NOTES:
            doubtful = [name for name in doubtful if not (NOTES_NAME.search(name) or name.lower().endswith(".md"))]
        if doubtful:
            raise SurestepError(
                f'"{self.name}" has {list_names([file.name for file in self.files])}, and also {list_names(doubtful)} '
                "in another format, which may be data too. Say which files to read with a glob such as "
                f'"{self._glob_like(self.files[0])}", or give each format as a separate dataset.'
            )

    def _glob_like(self, file: Path) -> Path:
        """Return a glob for the files in the folder of `file` that have its format."""
        return file.with_name("*" + file.name.removeprefix(_without_format(file).name))


def _without_format(file: Path) -> Path:
    """Return the path up to its last data suffix. So a.csv, a.csv.gz and a.xlsx give the same one."""
    stem = file
    while stem.suffix:
        if stem.suffix.lower() in _DATA_SUFFIXES:
            return stem.with_suffix("")
        stem = stem.with_suffix("")
    return file


def _common_folder(files: list[Path]) -> Path:
    return Path(os.path.commonpath([file.absolute().parent for file in files])) if files else Path()


def _split_of(file: Path, root: Path) -> str | None:
    """Return the split that the first component of the file's path below `root` suggests, if any does."""
    return next(filter(None, map(infer_split, file.absolute().relative_to(root).parts)), None)


def _walk(path: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files in `path`, without hidden files and the lock files of office programs.

    Symbolic links are followed, unless they lead back to one of the `ancestors`, the folders that are being walked. A
    broken link is yielded, so that the caller can report it.
    """
    if not path.is_dir():
        if path.is_file() or not path.exists():
            yield path
        return
    resolved = path.resolve()
    if resolved in ancestors:
        return
    try:
        children = [child for child in path.iterdir() if not child.name.startswith((".", "~$"))]
    except OSError as error:
        raise SurestepError(f"Cannot read {path}: {error.strerror}. Check the folder's permissions.") from None
    for child in children:
        yield from _walk(child, (*ancestors, resolved))


def _describe_splits(by_split: FilesBySplit) -> str:
    parts = []
    for split, files in by_split.items():
        parts.append(f"{list_names([file.name for file in files])} for {split or 'no particular split'}")
    return "; ".join(parts)
