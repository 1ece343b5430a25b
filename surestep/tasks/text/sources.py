"""From a built-in task's data options to its training, validation and test sets."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ...data.mix import Mix, weights_by_name
from ...errors import SurestepError
from ...messages import WrappedLogger, some
from ..context import TaskContext
from ..options import VAL_SHARE
from ..readers.folders import SPLITS, TEST, TRAIN, VALIDATION
from ..readers.records import RUNNING, column_name
from ..readers.source import Source

log = WrappedLogger(__name__)


def _names_for(given: str) -> list[str]:
    """From the shortest that says anything to the whole."""
    parts = [re.sub(r"[*?\[\]]", "", part).strip("._-") for part in Path(given).parts]
    *folders, file = [part for part in parts if part.strip("/")] or ["data"]
    stem = re.sub(r"(?i)\.\w+(\.gz)?(?=:|$)", "", file).replace(":", "_")
    if not Path(given).stem.strip("*?") and folders:  # As in news/*.txt.
        stem = folders.pop()
    says_little = any(stem.lower() in words for words in SPLITS.values())  # As in gsm8k/train.jsonl.
    return [folders[-1] if folders and says_little else stem, "_".join([*folders[-1:], stem]), file, "_".join(parts)]


def by_name(given: Any, option: str) -> dict[str, str]:
    """Sets that the user has not named are called after their files. A single one is called ""."""
    if not isinstance(given, list):
        return dict(given) if isinstance(given, Mapping) else {"": given} if given else {}
    if twice := [name for name, count in Counter(map(Path, given)).items() if count > 1]:
        raise SurestepError(f"{option} has {twice[0]} twice. Give it once. train_weights sets how often it comes.")
    choices = list(map(_names_for, given))
    names = [each[0] for each in choices]
    for level in range(1, len(choices[0])):
        counts = Counter(names)
        names = [each[level] if counts[name] > 1 else name for name, each in zip(names, choices, strict=True)]
    if len(set(names)) < len(names):
        raise SurestepError(f"{option} has sets that would be called the same. Name them, as in a=FILE b=FILE.")
    return dict(zip(names, given, strict=True))


def _columns(source: Source) -> set[str]:
    return set(source.first[1]) if source.first else set()


def _together(sets: dict[str, Any]) -> Any:
    return sets.get("", sets or None)


class DataSources:
    """Owns which source serves for what."""

    def __init__(
        self,
        names: tuple[Any, Any, Any],
        weights: Any,
        known: Collection[str],
        streaming: bool,
        encoding: str | None,
        predicts: bool | None = None,
    ) -> None:
        """`names` are the values of train_data, val_data and test_data."""
        predicts = TaskContext.current().is_predict if predicts is None else predicts
        if not (any(names) or predicts):
            raise SurestepError("train_data is required: give --train_data FILE, or set it in the config.")
        train, val, test = map(by_name, names, ("train_data", "val_data", "test_data"))
        self.streaming, self.is_mix = streaming, bool(train) and "" not in train
        if weights and not self.is_mix and (isinstance(weights, Mapping) or len(weights) > 1 or not weights[0]):
            raise SurestepError(
                f"train_weights is {weights}, but train_data is not several sets. Give those, as in --train_data "
                "a.jsonl b.csv. A folder or a quoted glob is one set."
            )
        self.weights = weights_by_name(list(train), weights, "train_weights") if weights and self.is_mix else None
        if self.is_mix and streaming and not weights:
            raise SurestepError("With streaming, the sets have no sizes to go by. Give --train_weights, such as 1 1.")

        def sources(given: dict[str, str], option: str, streams: bool = False) -> dict[str, Source]:
            return {key: Source(name, option, known, streams, encoding, predicts) for key, name in given.items()}

        self.train = sources(train, "train_data", streaming)
        self._has_val_data, self._has_test_data = bool(val), bool(test)
        self.val = sources(val or self._beside(VALIDATION), "val_data")
        self.test = sources(test or self._beside(TEST), "test_data")
        self.all = [*self.train.values(), *self.val.values(), *self.test.values()]
        for source in self.train.values():
            self._say_other_splits(source)
        self._warn_of_shared_files()

    def _warn_of_shared_files(self) -> None:
        trained: dict[Path, Source] = {}
        for source in self.all:
            files = {path.resolve(): path for path in source.files if not source.is_a_part_of(path)}
            if shared := [path for path in files if path in trained]:
                first = trained[shared[0]]
                log.warning(
                    f'{some([files[path].name for path in shared])} is in train_data "{first.name}", and in '
                    f'{source.option} "{source.name}" too. So what is scored may have been trained on.'
                )
            if source.option == "train_data":
                trained |= dict.fromkeys(files, source)

    def _beside(self, split: str) -> dict[str, str]:
        return {key: each.other_splits[split] for key, each in self.train.items() if split in each.other_splits}

    def _say_other_splits(self, source: Source) -> None:
        uses = {
            VALIDATION: "left out, since val_data is given" if self._has_val_data else "val_data",
            TEST: "left out, since test_data is given" if self._has_test_data else "test_data",
        }
        if others := [f"{name} is {uses[split]}" for split, name in source.other_splits.items()]:
            trained = some([each.name for each in source.files])
            log.info(f"By the names of its files, {source.name} trains on {trained}; {'; '.join(others)}.")

    def columns_for(self, source: Source, names: Collection[str | None]) -> bool:
        """Whether columns that the user has named hold for this source. In a mix, only if it has them."""
        wanted = {column_name(name) for name in names if name}
        if wanted and source is self.all[0] and all(RUNNING in _columns(each) for each in self.all):
            log.warning(
                f"{source.name} is read as running text, so the column {' and '.join(sorted(wanted))} is not used. "
                "If it is a table, end its name with .csv or .tsv."
            )
        if not (self.is_mix and wanted) or not any(wanted <= _columns(each) for each in self.train.values()):
            return True
        if not wanted <= _columns(source) and RUNNING not in _columns(source):
            log.warning(f"{source.name} lacks {' or '.join(sorted(wanted))}, so its columns go by their usual names.")
        return wanted <= _columns(source)

    def _whole(self, sources: dict[str, Source], is_given: bool, build: Callable[[Source], Any]) -> dict[str, Any]:
        try:
            return {key: build(source) for key, source in sources.items()}
        except SurestepError as error:
            if is_given:
                raise
            folder = next(iter(sources.values())).name.rpartition(":")[0]
            raise SurestepError(
                f'{error}\nThat file is scored because of its name. To leave it out, give "{folder}:{TRAIN}", '
                f'and any validation files as --val_data "{folder}:{VALIDATION}".'
            ) from None

    def datasets(
        self,
        val_share: float,
        whole: Callable[[Source], Any],
        split: Callable[[Source, float], tuple[Any, Any]],
        streamed: Callable[[Source], Any],
    ) -> tuple[Any, Any, Any]:
        """`split` gives a set for training, and a share of it that is held out."""
        val, test = self._whole(self.val, self._has_val_data, whole), self._whole(self.test, self._has_test_data, whole)
        train = {}
        if val_share not in (0, VAL_SHARE) and (
            self.streaming or self._has_val_data or self.train.keys() <= val.keys()
        ):
            if val:
                why = "there are validation files"
            elif self.train:
                why = "a stream holds nothing out. Give --val_data"
            else:
                why = "there is no train_data"
            log.warning(f"val_share is not used, since {why}.")
        for key, source in self.train.items():
            if self.streaming:
                train[key] = streamed(source)
            else:
                train[key], apart = split(source, 0 if self._has_val_data or key in val else val_share)
                val |= {key: apart} if len(apart) else {}
        if not self.is_mix:
            return train.get(""), _together(val), _together(test)
        mix = Mix(train, self.weights)
        if unused := [key for key, share in mix.shares.items() if not share and key not in val | test]:
            log.warning(f"{some(unused)} has the weight 0 and no validation part, so it is neither trained nor scored.")
        if len(val) > 1 and (others := [key for key in val if key not in train]):
            log.info(f"The mix has no set {some(others)}, so there is no mean, and {next(iter(val))} picks best/.")

        def by_its_shares(sets: dict[str, Any]) -> Any:
            shares = {key: share for key, share in mix.shares.items() if key in sets}
            is_of_the_mix = len(shares) == len(sets) and any(shares.values())
            return Mix({key: sets[key] for key in shares}, shares) if is_of_the_mix else _together(sets)

        return mix, by_its_shares(val), by_its_shares(test)
