"""One pass over the training labels, and which problem they pose."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from ...errors import SurestepError
from ...messages import WrappedLogger
from ..models.pretrained import Pretrained
from ..readers.columns import as_list
from ..readers.source import Source
from .label_names import label_names
from .labelled_texts import Reader, label_text
from .problems import MULTI, NUMBER, PROBLEM_TYPES, REGRESSION, SEPARATORS, SINGLE, labels_in, number_in, switches_in

log = WrappedLogger(__name__)

_OF_CLASSES = ("category", "class", "intent", "topic")  # In these, 1.1 and 1.2 are sections of a scheme.
_MOST_COUNTED = 100_000  # Of different labels, while they may be scores.


class Survey:
    """Owns the counts of the labels. It reads the sets again only if they are not single labels."""

    def __init__(self, readers: Mapping[Source, Reader]) -> None:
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


def choose_problem(survey: Survey, pretrained: Pretrained, asked: str | None) -> tuple[str, str]:
    """The problem, and the reason for it. A run keeps the one that it began with."""
    config = pretrained.config()
    found, reason = survey.suggestion() if survey.readers else (_of_the_model(config), "the model says so")
    is_known = survey.places and survey.is_counted and set(survey.places) <= set(config.id2label.values())
    if is_known and found != _of_the_model(config) == SINGLE:
        found, reason = SINGLE, "the model has these classes"
    wanted = asked or pretrained.around.learned.get("problem", found)
    pretrained.around.note("problem", problem := pretrained.around.settle("problem", wanted, SINGLE))
    if problem == wanted:
        if not asked and problem == SINGLE and not reason:
            survey.warn_if_no_classes()
        return problem, "" if asked else reason
    if asked:
        raise SurestepError(
            f"problem is {asked}, but this run began as {problem}. Leave it out, or give another work_dir."
        )
    if survey.readers and "problem" not in (pretrained.around.stored.get("task") or {}):
        log.warning(
            f"The release that began this run took each label for a class. The run goes on that way. A new one would "
            f"be {found}, since {reason}."
        )
    return problem, "the run began so"
