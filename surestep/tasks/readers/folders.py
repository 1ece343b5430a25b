"""Finds the data files in a folder or a glob, and infers each file's split (train, validation, test) from its name."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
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
_DOCUMENTATION_FILE = re.compile(r"(?i)(readme|licen[cs]e|citation|notice)\b.*")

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

    @staticmethod
    def collect(name: str, paths: list[Path]) -> "FileListing":
        """List the files in `paths`. If some have a suffix in `FORMAT_BY_SUFFIX`, the others are left out."""
        listing = FileListing(name, sorted({file for path in paths for file in _walk(path)}))
        listing._narrow_to([file for file in listing.files if not _METADATA_FILE.fullmatch(file.name)])
        listing._narrow_to([file for file in listing.files if data_suffix(file) in FORMAT_BY_SUFFIX])
        return listing

    def drop_workbooks(self) -> None:
        """Leave out Excel workbooks if there are other data files, since those were most likely exported from them."""
        self._narrow_to([file for file in self.files if not is_workbook(file)])

    def _narrow_to(self, kept: list[Path]) -> None:
        """Leave out all files but `kept`, unless that would leave none."""
        if kept:
            self.left_out += sorted(set(self.files) - set(kept))
            self.files = kept

    def select_split(self, split: str, is_explicit: bool) -> FilesBySplit:
        """Keep only the files of `split`, if the file names indicate splits. Return the files of the other splits.

        `is_explicit` means that the user asked for the split, as in "data:test", so it is an error if no file has it.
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
                self._report_unclear_splits(by_split, split)
                return {}
        if split not in by_split:
            example = next(filter(None, by_split), ALL)
            raise SurestepError(
                f'"{self.name}" has no file that is named for {split}, but {_describe_splits(by_split)}. Name a file, '
                f'or a split, as in "{self.name}:{example}".'
            )
        self.files = by_split.pop(split)
        return by_split

    def _group_by_split(self) -> FilesBySplit:
        """Group the files by the split that their paths suggest.

        Each path is taken relative to the files' common parent folder. The first of its components that suggests a
        split decides, so train/test_cases.csv is a training file.
        """
        root = os.path.commonpath([file.absolute().parent for file in self.files]) if self.files else ""
        by_split: FilesBySplit = {}
        for file in self.files:
            suggested = map(infer_split, file.absolute().relative_to(root).parts)
            split = next(filter(None, suggested), None)
            by_split.setdefault(split, []).append(file)
        return by_split

    def _report_unclear_splits(self, by_split: FilesBySplit, split: str) -> None:
        """Raise an error for a folder in which some file names indicate a split and others do not.

        In a folder of many plain text documents, a few may match by accident, as blood_test.txt does. That case only
        gets a warning, and all files are read.
        """
        named_files = []
        for name, files in by_split.items():
            if name is not None:
                named_files += files
        summary = f'"{self.name}" has, by their names, {_describe_splits(by_split)}.'
        are_documents = data_suffix(named_files[0]) not in FORMAT_BY_SUFFIX
        if are_documents and 2 * len(named_files) < len(by_split[None]):
            log.warning(f'{summary} All are read. "{self.name}:{ALL}" says that this is meant.')
            return
        one_split = f'"{self.name}:{split}" for those that are named so, ' if split in by_split else ""
        raise SurestepError(
            f'{summary} Say which are meant: {one_split}"{self.name}:{ALL}" for all, or a file or a glob.'
        )

    def warn_of_doubtful_files(self) -> None:
        """Warn about selected files that look like a README, or like a copy of another file in a different format."""
        stems = Counter(file.with_name(file.name.removesuffix(".gz")).with_suffix("") for file in self.files)
        repeated = [stem.name for stem, count in stems.items() if count > 1]
        if repeated and data_suffix(self.files[0]) in FORMAT_BY_SUFFIX:
            log.warning(
                f"{self.name} has {list_names(repeated)} in several formats, and all are read. If they hold the same "
                "rows, name one, or give a glob."
            )
        documentation = [file.name for file in self.files if _DOCUMENTATION_FILE.fullmatch(file.name)]
        if 0 < len(documentation) < len(self.files):
            log.warning(
                f"{self.name} has {list_names(documentation)}, which is read as data too. A glob can leave it out."
            )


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
        parts.append(f"{list_names([file.name for file in files])} for {split or 'nothing in particular'}")
    return "; ".join(parts)
