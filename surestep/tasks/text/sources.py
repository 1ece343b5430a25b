"""Turns a task's data options into its training, validation and test sets.

Each of `train_data`, `val_data` and `test_data` may name several data sets. This module gives them names, finds
validation and test files in the same folder as the training files, and combines several training sets into a weighted
`Mix`. A source (`DataSource`) reads one set's raw rows. The ledger decides how each is used, and the task supplies the
functions that tokenize a source and make datasets of it.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from itertools import product
from pathlib import Path

from ...errors import SurestepError
from ...extension import Mix, weights_by_name
from ...messages import WrappedLogger, list_names
from ...user_types import Dataset
from ..option_types import VAL_SHARE
from ..readers.folders import SPLIT_WORDS, TEST, TRAIN, VALIDATION
from ..readers.records import RUNNING_TEXT, normalize_column
from ..readers.source import DataSource
from .accounts import HELD_OUT, NO_WEIGHT, SCORED, TRAINED, Account
from .ledger import Ledger
from .splits import SplitRule
from .token_cache import TokenCache

log = WrappedLogger(__name__)

DataOption = str | list[str] | Mapping[str, str] | None  # One set, several, or several with their names.


class DataSources:
    """The data sources of a run. `train`, `val` and `test` are dicts of them by name. A single set is named "".

    Args:
        options: The values of `train_data`, `val_data` and `test_data`.
        weights: The value of `train_weights`, which sets how often each training set is sampled.
        known_columns: The column names that the task understands. They are used to find a table's header row.
        streaming: Whether the training sets are streamed.
        encoding: The encoding of all text files, or None to detect it.
        is_predict: Whether the command is `--predict`, which needs no data options.
        named_columns: The names and numbers that the user has given in options such as `text_column`.
        quotes: The value of the option `quotes`.
        older_options: The data options whose files an older surestep has read for this run. Doubts about them pass.
    """

    def __init__(
        self,
        options: tuple[DataOption, DataOption, DataOption],
        weights: list[float] | dict[str, float] | None,
        known_columns: Collection[str],
        streaming: bool,
        encoding: str | None,
        is_predict: bool,
        named_columns: Collection[str],
        quotes: str | None,
        older_options: Collection[str],
    ) -> None:
        if not (any(options) or is_predict):
            raise SurestepError("train_data is required: give --train_data FILE, or set it in the config.")
        train_data, val_data, test_data = map(name_sets, options, ("train_data", "val_data", "test_data"))
        self.streaming = streaming
        self.is_mix = bool(train_data) and "" not in train_data
        self.weights = self._resolve_weights(weights, list(train_data))
        self._has_val_data = bool(val_data)
        self._has_test_data = bool(test_data)
        self._refuses_unused_columns = not (older_options or is_predict)

        def open_sources(locations: dict[str, str], option: str) -> dict[str, DataSource]:
            is_streamed = streaming and option == "train_data"
            is_strict = option not in older_options
            return {
                name: DataSource(
                    location, option, known_columns, is_streamed, encoding, is_predict, named_columns, quotes, is_strict
                )
                for name, location in locations.items()
            }

        self.train = open_sources(train_data, "train_data")
        self.val = open_sources(val_data or self._find_beside_train_data(VALIDATION), "val_data")
        self.test = open_sources(test_data or self._find_beside_train_data(TEST), "test_data")
        self.all = [*self.train.values(), *self.val.values(), *self.test.values()]
        for source in self.train.values():
            self._log_other_splits(source)

    def _resolve_weights(
        self, weights: list[float] | dict[str, float] | None, names: list[str]
    ) -> Mapping[str, float] | None:
        """Check `train_weights`, and return them by the names of the sets."""
        if not weights:
            if self.is_mix and self.streaming:
                raise SurestepError(
                    "With streaming, the sizes of the datasets in train_data are unknown, so they cannot be mixed by "
                    "size. Give --train_weights, such as 1 1."
                )
            return None
        if self.is_mix:
            return weights_by_name(names, weights, "train_weights")
        if isinstance(weights, Mapping) or len(weights) > 1 or not weights[0]:
            raise SurestepError(
                f"train_weights is {weights}, but train_data is not several datasets. List those, as in "
                "--train_data a.jsonl b.csv. A folder or a quoted glob counts as one dataset."
            )
        return None

    def _find_beside_train_data(self, split: str) -> dict[str, str]:
        """Return the location of `split` for each training set whose folder has files for it."""
        return {name: source.other_splits[split] for name, source in self.train.items() if split in source.other_splits}

    def _log_other_splits(self, source: DataSource) -> None:
        if not source.other_splits:
            return
        uses = {
            VALIDATION: "left out, since val_data is given" if self._has_val_data else "val_data",
            TEST: "left out, since test_data is given" if self._has_test_data else "test_data",
        }
        others = "; ".join(f"{location} is {uses[split]}" for split, location in source.other_splits.items())
        train_files = list_names([path.name for path in source.files])
        log.info(f"By the names of its files, {source.name} trains on {train_files}; {others}.")

    def refuse_shared_files(self) -> None:
        """Raise an error if a training file is also a validation or test file."""
        whole_files = {
            source: {path.resolve(): path.name for path in source.files if source.reads_whole_file(path)}
            for source in self.all
        }
        for trained, scored in product(self.train.values(), [*self.val.values(), *self.test.values()]):
            shared = [name for path, name in whole_files[scored].items() if path in whole_files[trained]]
            if shared and (trained.is_strict or scored.is_strict):
                raise SurestepError(
                    f'{list_names(shared)} is in train_data "{trained.name}", and in {scored.option} "{scored.name}" '
                    f"too, so the metrics would be inflated. Give other {scored.option}, or --keep_overlap to evaluate "
                    "on training data."
                )

    def columns_apply_to(self, source: DataSource, names: Collection[str | None]) -> bool:
        """Return whether `source` is read from the columns that the user has named in options such as `text_column`.

        In a mix of several training sets, `names` only apply to the sets that have those columns. The other sets are
        read by the usual column names. If no training set has the columns, `names` apply to every set, so that reading
        fails with an error that names them.
        """
        wanted = {normalize_column(name) for name in names if name}
        if not wanted:
            return True
        # Plain text files (running text) have no columns to choose from. With `--predict`, the names are for its input.
        if self._refuses_unused_columns and all(RUNNING_TEXT in _first_columns(other) for other in self.all):
            raise SurestepError(
                f"{source.name} is read as running text, since it is not a table with the column "
                f"{' and '.join(sorted(wanted))}. To train on all of its text, name no column. If it is a table, "
                "check the column's name, or end the file's name with .csv or .tsv."
            )
        if not self.is_mix or not any(wanted <= _first_columns(other) for other in self.train.values()):
            return True
        columns = _first_columns(source)
        if not wanted <= columns and RUNNING_TEXT not in columns:
            log.warning(f"{source.name} lacks {' or '.join(sorted(wanted))}, so the default column names are used.")
        return wanted <= columns

    def enter_into(self, ledger: Ledger, tokenize: Callable[[DataSource], TokenCache]) -> None:
        """Tokenize every source that is not streamed, and add it to the ledger."""
        for source in [*self.val.values(), *self.test.values()]:
            try:
                ledger.add(source, tokenize(source))
            except SurestepError as error:
                if self._has_val_data if source.option == "val_data" else self._has_test_data:
                    raise
                folder = source.name.rpartition(":")[0]  # The user did not name the file, but only its folder.
                raise SurestepError(
                    f'{error}\nThat file is evaluated because of its name. To leave it out, give "{folder}:{TRAIN}", '
                    f'and any validation files as --val_data "{folder}:{VALIDATION}".'
                ) from None
        if not self.streaming:
            for source in self.train.values():
                ledger.add(source, tokenize(source))

    def datasets(
        self,
        ledger: Ledger,
        val_share: float,
        split_rule: SplitRule,
        build: Callable[[Account, str], Dataset],
        build_stream: Callable[[DataSource], Dataset],
    ) -> tuple[Dataset, Dataset, Dataset]:
        """Settle the ledger, and build the training, validation and test sets.

        Args:
            ledger: The ledger that `enter_into` has filled.
            val_share: The fraction to hold out for validation from each training set that has no validation data.
            split_rule: Chooses what is held out.
            build: Builds a dataset of those records of an account that have the given use.
            build_stream: Builds a training set that is streamed.

        Returns:
            The training, validation and test data. Each is a dataset, a `Mix`, a dict of datasets by name, or None.
        """
        self._warn_if_val_share_is_unused(val_share)
        val_shares = {
            source: 0 if self.streaming or self._has_val_data or name in self.val else val_share
            for name, source in self.train.items()
        }
        unweighted = [source for name, source in self.train.items() if self.weights and not self.weights[name]]
        ledger.settle(val_shares, split_rule, unweighted)

        val = {name: build(ledger.accounts[source], SCORED) for name, source in self.val.items()}
        test = {name: build(ledger.accounts[source], SCORED) for name, source in self.test.items()}
        train = {}
        for name, source in self.train.items():
            if self.streaming:
                train[name] = build_stream(source)
                continue
            account = ledger.accounts[source]
            train[name] = build(account, NO_WEIGHT if source in unweighted else TRAINED)
            if val_shares[source] and account.has_use(HELD_OUT).any() and len(held_out := build(account, HELD_OUT)):
                val[name] = held_out
        if not self.is_mix:
            return train.get(""), _unwrap_single(val), _unwrap_single(test)

        mix = Mix(train, self.weights)
        outside_mix = [name for name in val if name not in train]
        if len(val) > 1 and outside_mix:
            log.info(
                f"No dataset in train_data is called {list_names(outside_mix)}, so the validation metrics are not "
                f"averaged, and best/ is chosen by {next(iter(val))}."
            )
        return mix, _mix_like_training(mix, val), _mix_like_training(mix, test)

    def _warn_if_val_share_is_unused(self, val_share: float) -> None:
        is_set_by_user = val_share not in (0, VAL_SHARE)
        is_unused = self.streaming or self._has_val_data or self.train.keys() <= self.val.keys()
        if not (is_set_by_user and is_unused):
            return
        if self.val:
            reason = "there are validation files"
        elif self.train:
            reason = "nothing is held out of streamed data. Give --val_data"
        else:
            reason = "there is no train_data"
        log.warning(f"val_share is not used, since {reason}.")


def name_sets(value: DataOption, option: str) -> dict[str, str]:
    """Return the location of each set in a data option, by name.

    The sets of a list are named after their files, with the shortest names that are unique. A single set is named "".
    """
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, list):
        return {"": value} if value else {}
    repeated = [path for path, count in Counter(map(Path, value)).items() if count > 1]
    if repeated:
        raise SurestepError(
            f"{option} has {repeated[0]} twice. Give it once. train_weights sets how often a dataset is sampled."
        )

    # Every set starts with its shortest name. Sets whose names clash move on to their next candidate.
    names, *longer_choices = zip(*map(_candidate_names, value), strict=True)
    for longer_names in longer_choices:
        counts = Counter(names)
        names = tuple(longer if counts[name] > 1 else name for name, longer in zip(names, longer_names, strict=True))
    if len(set(names)) < len(names):
        raise SurestepError(f"{option} has datasets with the same name. Name them, as in a=FILE b=FILE.")
    return dict(zip(names, value, strict=True))


def _candidate_names(location: str) -> list[str]:
    """Return four possible names for the set at `location`. The first is the shortest, and the last is its path."""
    parts = [re.sub(r"[*?\[\]]", "", part).strip("._-") for part in Path(location).parts]
    *folders, file_name = [part for part in parts if part.strip("/")] or ["data"]
    stem = re.sub(r"(?i)\.\w+(\.gz)?(?=:|$)", "", file_name).replace(":", "_")
    if folders and not Path(location).stem.strip("*?"):  # news/*.txt is called "news".
        stem = folders.pop()
    is_split_name = any(stem.lower() in words for words in SPLIT_WORDS.values())
    shortest = folders[-1] if folders and is_split_name else stem  # gsm8k/train.jsonl is called "gsm8k".
    return [shortest, "_".join([*folders[-1:], stem]), file_name, "_".join(parts)]


def _first_columns(source: DataSource) -> set[str]:
    """Return the column names of the source's first row."""
    return set(source.first_record.values) if source.first_record else set()


def _unwrap_single(datasets: dict[str, Dataset]) -> Dataset:
    """Return the dataset itself if there is a single one without a name, and None if there is none."""
    return datasets.get("", datasets or None)


def _mix_like_training(mix: Mix, datasets: dict[str, Dataset]) -> Dataset:
    """Return the evaluation `datasets` as a `Mix` with the same proportions as the training `mix`.

    That requires each of them to have the name of a training set, and one to have a weight above 0. Otherwise they are
    returned unmixed.
    """
    shares = {name: share for name, share in mix.shares.items() if name in datasets}
    if len(shares) == len(datasets) and any(shares.values()):
        return Mix({name: datasets[name] for name in shares}, shares)
    return _unwrap_single(datasets)
