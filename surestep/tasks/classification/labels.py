"""`class_weights`: how much each label counts in the loss.

One pass over the training labels, and which problem they pose.

Which classes there are, and which number each has.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import combinations
from statistics import median
from typing import Any

import numpy as np
import torch

from ...data.datasets import named_sets
from ...data.mix import Mix
from ...errors import SurestepError, did_you_mean
from ...messages import WrappedLogger, some
from ..models.pretrained import ModelLoader
from ..readers.records import as_list
from ..readers.source import Source
from ..text.datasets import TokenStream
from .problems import (
    MULTI,
    NUMBER,
    PROBLEM_TYPES,
    REGRESSION,
    SEPARATORS,
    SINGLE,
    MultiLabel,
    Problem,
    labels_in,
    number_in,
    switches_in,
)
from .records import NO_LABEL, LabelledTextReader, label_text

log = WrappedLogger(__name__)


def _warn_of_sets_apart(of_each: Mapping[Source, Counter[str]]) -> None:
    for one, other in combinations([source for source in of_each if len(of_each[source]) > 1], 2):
        if of_each[one].keys().isdisjoint(of_each[other]):
            log.warning(
                f"{one.name} has the labels {some(sorted(of_each[one]))}, and {other.name} none of those but "
                f"{some(sorted(of_each[other]))}. All are trained as classes of their own. If they mean the same, "
                "write them the same."
            )
            return


def _as_it_looks(name: str) -> str:
    if re.fullmatch(r"-?[1-9]\d*(\.0+)?|0(\.0+)?", name):
        return name.partition(".")[0]
    shown = (each for each in unicodedata.normalize("NFKC", name) if unicodedata.category(each) != "Cf")
    return " ".join("".join(shown).casefold().split())


def _warn_of_odd_ones(counts: Counter[str], places: Mapping[str, str]) -> None:
    named: set[str] = set()
    for name in filter(NO_LABEL.fullmatch, counts):
        # It may also be one of a scale, such as -1, 0 and 1.
        if "0" in counts and "-2" not in counts and ("2" in counts or 10 * counts[name] < counts.total()):
            named.add(name)
            log.warning(
                f'{places[name]}: the label "{name}" is trained as a class. If it means no label, remove those rows.'
            )
    alike: dict[str, str] = {}
    for name, place in places.items():
        if (first := alike.setdefault(_as_it_looks(name), name)) != name:
            named |= {name, first}
            log.warning(f'{place}: the label "{name}" is trained as another class than "{first}" ({places[first]}).')
    if (lone := [name for name in counts if counts[name] == 1 and name not in named]) and median(counts.values()) >= 10:
        log.warning(
            f"These labels come only once, and are trained as classes: {some([repr(name[:40]) for name in lone])} "
            f"(first at {places[lone[0]]}). Look for a slip, a cut row or a row of totals."
        )


def label_names(of_each: Mapping[Source, Counter[str]], places: Mapping[str, str], at_least: int = 2) -> list[str]:
    """Of all training sets. In numerical order if all are integers, so that labels 0 to n keep their numbers."""
    if of_each and len(places) < at_least:
        sets, least = some([source.name for source in of_each]), "two" if at_least == 2 else "one"
        raise SurestepError(f"{sets} has the labels {list(places)}, but needs at least {least}. Check --label_column.")
    _warn_of_sets_apart(of_each)
    _warn_of_odd_ones(sum(of_each.values(), Counter()), places)
    integers = all(re.fullmatch(r"-?\d{1,99}", name) for name in places)
    return sorted(places, key=lambda name: (int(name) if integers else 0, name))


_OF_CLASSES = ("category", "class", "intent", "topic")  # In these, 1.1 and 1.2 are sections of a scheme.
_MOST_COUNTED = 100_000  # Of different labels, while they may be scores.


class Survey:
    """Owns the counts of the labels. It reads the sets again only if they are not single labels."""

    def __init__(self, readers: Mapping[Source, LabelledTextReader]) -> None:
        self.readers = readers
        self.counts: dict[Source, Counter[str]] = {source: Counter() for source in readers}
        self.places: dict[str, str] = {}
        self.sizes: Counter[Source] = Counter()
        self.column = ""
        self.first_list = ""  # Its place.
        self.is_counted = True
        for source, read in readers.items():
            counts = self.counts[source]
            for record in source:
                place, self.column, value = read.label_cell(record)
                self.sizes[source] += 1
                if as_list(value) is not None:
                    self.first_list = self.first_list or place
                if isinstance(value, list) or value is None or value != value or not str(value).strip():
                    self.is_counted = False
                elif len(self.places) < _MOST_COUNTED:
                    self.places.setdefault(name := label_text(place, self.column, value), place)
                    counts[name] += 1
                else:
                    self.is_counted = False

    def _first_fraction(self) -> str | None:
        """If most labels are numbers. One that is none is then refused with its place."""
        counts = sum(self.counts.values(), Counter())
        numbers = [name for name in counts if NUMBER.fullmatch(name)]
        fractions = (name for name in numbers if float(name) % 1)
        return next(fractions, None) if 2 * sum(counts[name] for name in numbers) > counts.total() else None

    def suggestion(self) -> tuple[str, str]:
        """The problem, and the reason for it."""
        if self.first_list:
            return MULTI, f"{self.first_list} has a list"
        if fraction := self._first_fraction():
            if self.column not in _OF_CLASSES:
                return REGRESSION, f"{self.places[fraction]} has {fraction}"
            return SINGLE, f'the column is called "{self.column}"'
        return SINGLE, ""

    def warn_if_no_classes(self) -> None:
        names, rows = list(self.places), self.sizes.total()
        with_comma = [name for name in names if re.fullmatch(r"-?\d+,\d+", name)]
        joined = [name for name in names if len(parts := SEPARATORS.split(name)) > 1 and set(parts) & set(self.places)]
        if with_comma and all(re.fullmatch(r"-?\d+(,\d+)?", name) for name in names):
            odd, ways = with_comma[0], "regression if that is a decimal comma, or multi_label if it parts labels"
        elif joined:
            odd, ways = joined[0], "multi_label if those are several labels"
        elif len(names) > 20 and 3 * len(names) > rows and all(NUMBER.fullmatch(each.strip("$€£% ")) for each in names):
            odd, ways = names[0], "regression if those are amounts, written as bare numbers"
        else:
            return
        log.warning(
            f"{self.places[odd]}: {odd[:60]!r} is trained as one of {len(names):,} classes. Set problem to {ways}, "
            "or to single_label if classes are meant."
        )

    def _count_again(self, labels_of: Any) -> None:
        self.places = {}
        for source, read in self.readers.items():
            (counts := self.counts[source]).clear()
            for record in source:
                for name in labels_of(*read.label_cell(record)):
                    self.places.setdefault(name, record[0])
                    counts[name] += 1

    def names(self, problem: str) -> list[str]:
        if problem == REGRESSION:
            for name, place in self.places.items():
                number_in(place, self.column, name)
            return [self.column] if self.readers else []
        if problem == SINGLE:
            if not self.is_counted:
                self._count_again(lambda *cell: [label_text(*cell)])
            return label_names(self.counts, self.places)
        widths = {switches_in(source, read) for source, read in self.readers.items()}
        if len(widths) > 1:
            raise SurestepError("The training sets list their labels in different ways. Give each label by its name.")
        self._count_again(partial(labels_in, are_switches=any(widths)))
        return [str(number) for number in range(max(widths, default=0))] or label_names(self.counts, self.places, 1)


def _of_the_model(config: Any) -> str:
    by_type = {kind: problem for problem, kind in PROBLEM_TYPES.items()}
    return by_type.get(config.problem_type, REGRESSION if config.num_labels == 1 else SINGLE)


def choose_problem(survey: Survey, pretrained: ModelLoader, asked: str | None) -> tuple[str, str]:
    """The problem, and the reason for it. A run keeps the one that it began with."""
    config = pretrained.config()
    found, reason = survey.suggestion() if survey.readers else (_of_the_model(config), "the model says so")
    is_known = survey.places and survey.is_counted and set(survey.places) <= set(config.id2label.values())
    if is_known and found != _of_the_model(config) == SINGLE:
        found, reason = SINGLE, "the model has these classes"
    wanted = asked or pretrained.context.learned.get("problem", found)
    pretrained.context.note("problem", problem := pretrained.context.settle("problem", wanted, SINGLE))
    if problem == wanted:
        if not asked and problem == SINGLE and not reason:
            survey.warn_if_no_classes()
        return problem, "" if asked else reason
    if asked:
        raise SurestepError(
            f"problem is {asked}, but this run began as {problem}. Leave it out, or give another work_dir."
        )
    return problem, "the run began so"


def _shares_in(dataset: Any, problem: Problem, survey: Survey) -> np.ndarray:
    """The share of its examples that has each label."""
    if isinstance(dataset, TokenStream):
        counts = survey.counts[dataset.source]
        return np.array([counts[name] for name in problem.names]) / survey.sizes[dataset.source]
    if isinstance(problem, MultiLabel):
        labels = np.concatenate([each.ids[each.label :] for each in map(dataset.__getitem__, range(len(dataset)))])
    else:
        labels = dataset.store.rows[dataset.indices, 2]
    return np.bincount(labels, minlength=len(problem.names)) / len(dataset)


def _balanced(train: Any, problem: Problem, survey: Survey) -> np.ndarray:
    """By what is trained on: without the held-out part, and with a mix's shares. A label that never comes gets 1."""
    of_sets = list(train.shares.values()) if isinstance(train, Mix) else [1.0]
    shares = np.average([_shares_in(each, problem, survey) for each in named_sets(train).values()], 0, of_sets)
    weights = np.ones(len(shares))
    if isinstance(problem, MultiLabel):
        return np.divide(1 - shares, shares, weights, where=(shares > 0) & (shares < 1))
    return np.divide(1 / np.count_nonzero(shares), shares, weights, where=shares > 0)


def class_weights_for(given: Any, train: Any, problem: Problem, survey: Survey) -> torch.Tensor:
    if isinstance(given, Mapping):
        numbers = {name: number for number, name in enumerate(problem.exported)} | problem.numbers
        weights = np.ones(len(problem.names))
        for name, weight in given.items():
            if name not in numbers:
                raise SurestepError(
                    f'class_weights names "{name}", but the labels are {some(problem.names, 10)}.'
                    f"{did_you_mean(name, numbers)}"
                )
            weights[numbers[name]] = weight
    elif train is None:
        raise SurestepError("class_weights is balanced, which goes by the training set. Give --train_data, or drop it.")
    else:
        weights = _balanced(train, problem, survey)
    listed = [f"{name} {weight:.4g}" for name, weight in zip(problem.exported, weights, strict=True)]
    log.info(f"Class weights: {some(listed, 12)}.")
    return torch.tensor(weights, dtype=torch.float32)
