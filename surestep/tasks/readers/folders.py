"""Which files a name stands for, and which of them are for training, validation or testing."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import SurestepError
from ...messages import WrappedLogger, some

log = WrappedLogger(__name__)

TRAIN, VALIDATION, TEST, ALL = "train", "validation", "test", "all"
SPLITS = {
    TRAIN: ("train", "training"),
    VALIDATION: ("validation", "val", "valid", "dev", "eval"),
    TEST: ("test", "testing", "holdout", "heldout"),
}
KINDS = {
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm"), "workbook"),
    ".parquet": "parquet",
}
# What other tools keep beside their data.
_OF_OTHER_TOOLS = re.compile(
    r"(?i)(dataset[_-](infos?|dict|metadata)|datapackage|config)\.json|thumbs\.db|sample[_-]?submission\.csv"
)
_NOTE = re.compile(r"(?i)(readme|licen[cs]e|citation|notice)\b.*")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _words(name: str) -> list[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return [re.sub(r"(?<=...)(set|data)$", "", word.lower()) for word in words]


def split_named(name: str) -> str | None:
    """By a word of the name, as in wiki.valid.raw, test-00001.parquet or TrainSet."""
    found = [split for split, words in SPLITS.items() if set(words).intersection(_words(name))]
    return found[0] if len(found) == 1 else None


def _files_in(top: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Without hidden files, and without the lock files of office programs. A link that leads nowhere is given too."""
    if not top.is_dir():
        yield from [top] if top.is_file() or not top.exists() else []
    elif (real := top.resolve()) not in above:
        try:
            inside = [each for each in top.iterdir() if not each.name.startswith((".", "~$"))]
        except OSError as error:
            raise SurestepError(f"Cannot read {top}: {error.strerror}. Check the folder's permissions.") from None
        for each in inside:
            yield from _files_in(each, (*above, real))


def places_named(name: str) -> list[Path]:
    return [Path(name)] if os.path.exists(name) else [Path(each) for each in glob.glob(name, recursive=True)]


@dataclass
class Listing:
    """The files of a folder or a glob."""

    name: str
    files: list[Path]
    left_out: list[Path] = field(default_factory=list)

    @staticmethod
    def of(name: str, places: list[Path]) -> "Listing":
        listing = Listing(name, sorted({each for top in places for each in _files_in(top)}))
        listing._keep([each for each in listing.files if not _OF_OTHER_TOOLS.fullmatch(each.name)])
        listing._keep([each for each in listing.files if suffix_of(each) in KINDS])
        return listing

    def _keep(self, kept: list[Path]) -> None:
        """Unless that is none."""
        if kept:
            self.left_out += sorted(set(self.files) - set(kept))
            self.files = kept

    def without_workbooks(self) -> None:
        """Beside other files of records, a workbook is most often where those came from."""
        self._keep([each for each in self.files if KINDS.get(suffix_of(each)) != "workbook"])

    def warn_of_doubtful_files(self) -> None:
        stems = Counter(each.with_name(each.name.removesuffix(".gz")).with_suffix("") for each in self.files)
        if twice := [stem.name for stem, count in stems.items() if count > 1 and suffix_of(self.files[0]) in KINDS]:
            log.warning(
                f"{self.name} has {some(twice)} in several formats, and all are read. If they hold the same rows, "
                "name one, or give a glob."
            )
        notes = [each.name for each in self.files if _NOTE.fullmatch(each.name)]
        if 0 < len(notes) < len(self.files):
            log.warning(f"{self.name} has {some(notes)}, which is read as data too. A glob can leave it out.")

    def by_split(self) -> dict[str | None, list[Path]]:
        """The outermost folder or file name that says anything decides, below the folder that they share."""
        top = os.path.commonpath([each.absolute().parent for each in self.files]) if self.files else ""
        found: dict[str | None, list[Path]] = {}
        for each in self.files:
            splits = map(split_named, each.absolute().relative_to(top).parts)
            found.setdefault(next(filter(None, splits), None), []).append(each)
        return found

    def choose(self, split: str, is_named: bool) -> dict[str | None, list[Path]]:
        """Keep the files of one split, if their names tell splits apart. Returns the others."""
        splits = self.by_split()
        if splits.keys() - {None} and all(_NOTE.fullmatch(each.name) for each in splits.get(None, [])):
            self.left_out += splits.pop(None, [])
            self.files = sorted(each for files in splits.values() for each in files)
        if not is_named and (len(splits) < 2 or (split == TRAIN and splits.keys() == {None, TRAIN})):
            return {}
        if not is_named and None in splits:
            self._doubt(splits, split)
            return {}
        if split not in splits:
            raise SurestepError(
                f'"{self.name}" has no file that is named for {split}, but {self._described(splits)}. Name a file, '
                f'or a split, as in "{self.name}:{next(filter(None, splits), ALL)}".'
            )
        self.files = splits.pop(split)
        return splits

    def _described(self, splits: dict[str | None, list[Path]]) -> str:
        return "; ".join(
            f"{some([each.name for each in files])} for {split or 'nothing in particular'}"
            for split, files in splits.items()
        )

    def _doubt(self, splits: dict[str | None, list[Path]], split: str) -> None:
        """Among many documents, one may be called blood_test.txt. So those are only named in a warning."""
        named = [each for key, files in splits.items() if key for each in files]
        said = f'"{self.name}" has, by their names, {self._described(splits)}.'
        if suffix_of(named[0]) in KINDS or 2 * len(named) >= len(splits[None]):
            part = f'"{self.name}:{split}" for those that are named so, ' if split in splits else ""
            raise SurestepError(f'{said} Say which are meant: {part}"{self.name}:{ALL}" for all, or a file or a glob.')
        log.warning(f'{said} All are read. "{self.name}:{ALL}" says that this is meant.')
