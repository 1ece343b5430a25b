"""Counts the labels of the training data, to decide the kind of problem and the list of classes.

The problem is single-label, multi-label or a regression. A `place` is the file and line of a record, for messages.

Every distinct label becomes a class, so a typo in the data would silently become one too. This module therefore warns
of labels that look like mistakes.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import combinations
from statistics import median
from typing import TYPE_CHECKING

from ...errors import SurestepError
from ...messages import WrappedLogger, list_names
from ..context import TaskContext
from ..readers.records import parse_list
from ..readers.source import DataSource
from .label_cells import LABEL_SEPARATOR, NUMBER, is_missing, multi_hot_width, parse_labels, parse_number
from .options import PROBLEM_BY_TRANSFORMERS_NAME
from .problems import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from .records import NO_LABEL, ClassificationReader, parse_label

if TYPE_CHECKING:
    from transformers import PretrainedConfig

log = WrappedLogger(__name__)

# In a column with one of these names, labels such as 1.1 and 1.2 are classes of a numbered scheme, and not scores.
_CLASS_COLUMNS = ("category", "class", "intent", "topic")
# The first pass stops counting at this many distinct labels. In a regression, every row may have another value.
_MAX_COUNTED_LABELS = 100_000


class LabelStats:
    """Counts the labels of the training sources.

    The first pass takes each cell as one label, which is right for most data. The sources are read a second time only
    if that pass could not count every cell, or if the problem turns out to have several labels in a cell.

    Attributes:
        counts: For each source, how often it has each label.
        sizes: The number of records in each source.
        first_places: For each label, the file and line where it first occurs.
        is_complete: Whether the first pass has counted every cell.
    """

    def __init__(self, readers: Mapping[DataSource, ClassificationReader]) -> None:
        self.readers = readers
        self.counts: dict[DataSource, Counter[str]] = {source: Counter() for source in readers}
        self.sizes: Counter[DataSource] = Counter()
        self.first_places: dict[str, str] = {}
        self.is_complete = True
        self._column = ""  # The name of the label column in the latest record.
        self._first_list_place = ""  # The file and line of the first label cell that holds a list, if any does.
        for source, reader in readers.items():
            self._count_cells(source, reader)

    def _count_cells(self, source: DataSource, reader: ClassificationReader) -> None:
        counts = self.counts[source]
        for record in source:
            place, self._column, value = reader.label_cell(record)
            self.sizes[source] += 1
            if not self._first_list_place and parse_list(value) is not None:
                self._first_list_place = place
            is_one_label = not (isinstance(value, list) or is_missing(value)) and str(value).strip()
            if is_one_label and len(self.first_places) < _MAX_COUNTED_LABELS:
                label = parse_label(place, self._column, value)
                self.first_places.setdefault(label, place)
                counts[label] += 1
            else:
                self.is_complete = False

    def _total_counts(self) -> Counter[str]:
        return sum(self.counts.values(), Counter())

    # The problem

    def suggest_problem(self) -> tuple[str, str]:
        """Return the problem that the labels suggest, and the reason. The reason is empty for ordinary classes."""
        if self._first_list_place:
            return MULTI_LABEL, f"{self._first_list_place} has a list"
        fraction = self._find_fractional_label()
        if not fraction:
            return SINGLE_LABEL, ""
        if self._column in _CLASS_COLUMNS:
            return SINGLE_LABEL, f'the column is called "{self._column}"'
        return REGRESSION, f"{self.first_places[fraction]} has {fraction}"

    def _find_fractional_label(self) -> str | None:
        """Return the first label that is a number with a fraction, provided that most labels are numbers.

        A few labels that are not numbers do not prevent a regression, which then refuses them with their file and line.
        """
        counts = self._total_counts()
        numbers = [label for label in counts if NUMBER.fullmatch(label)]
        if 2 * sum(counts[label] for label in numbers) <= counts.total():
            return None
        return next((label for label in numbers if float(label) % 1), None)

    def warn_if_not_classes(self) -> None:
        """Warn if the labels, which are about to be trained as classes, look like scores or like lists of labels."""
        labels = list(self.first_places)
        with_comma = [label for label in labels if re.fullmatch(r"-?\d+,\d+", label)]
        joined = [label for label in labels if self._joins_other_labels(label)]
        are_mostly_distinct = len(labels) > 20 and 3 * len(labels) > self.sizes.total()

        if with_comma and all(re.fullmatch(r"-?\d+(,\d+)?", label) for label in labels):
            example = with_comma[0]
            alternative = "regression if that is a decimal comma, or multi_label if it parts labels"
        elif joined:
            example = joined[0]
            alternative = "multi_label if those are several labels"
        elif are_mostly_distinct and all(NUMBER.fullmatch(label.strip("$€£% ")) for label in labels):
            example = labels[0]
            alternative = "regression if those are amounts, written as bare numbers"
        else:
            return
        log.warning(
            f"{self.first_places[example]}: {example[:60]!r} is trained as one of {len(labels):,} classes. Set problem "
            f"to {alternative}, or to single_label if classes are meant."
        )

    def _joins_other_labels(self, label: str) -> bool:
        """Return whether `label` is like "a|b", where "a" or "b" is a label too."""
        parts = LABEL_SEPARATOR.split(label)
        return len(parts) > 1 and any(part in self.first_places for part in parts)

    # The classes

    def label_names(self, problem: str) -> list[str]:
        """Check the labels for `problem`, and return the default name of each output of the head.

        The one output of a regression is named after its column. Without training data, the list is empty.
        """
        if problem == REGRESSION:
            for label, place in self.first_places.items():
                parse_number(place, self._column, label)
            return [self._column] if self.readers else []

        if problem == SINGLE_LABEL:
            if not self.is_complete:
                self._recount(lambda place, column, value: [parse_label(place, column, value)])
            return self._sorted_labels(minimum=2)

        widths = {multi_hot_width(source, reader) for source, reader in self.readers.items()}
        if len(widths) > 1:
            raise SurestepError("The training sets list their labels in different ways. Give each label by its name.")
        width = max(widths, default=0)
        self._recount(partial(parse_labels, is_multi_hot=width > 0))
        if width:
            return [str(position) for position in range(width)]
        return self._sorted_labels(minimum=1)

    def _recount(self, parse_cell: Callable[[str, str, object], list[str]]) -> None:
        """Count the labels again. `parse_cell` takes a cell's place, column and value, and returns its labels."""
        self.first_places = {}
        for source, reader in self.readers.items():
            counts = self.counts[source] = Counter()
            for record in source:
                for label in parse_cell(*reader.label_cell(record)):
                    self.first_places.setdefault(label, record.place)
                    counts[label] += 1

    def _sorted_labels(self, minimum: int) -> list[str]:
        """Return the labels in order, and warn of likely mistakes. There must be at least `minimum`, 1 or 2."""
        labels = list(self.first_places)
        if self.readers and len(labels) < minimum:
            raise SurestepError(
                f"{list_names([source.name for source in self.readers])} has the labels {labels}, but needs at least "
                f"{'two' if minimum == 2 else 'one'}. Check --label_column."
            )
        _warn_of_disjoint_sources(self.counts)
        _warn_of_likely_mistakes(self._total_counts(), self.first_places)
        if all(re.fullmatch(r"-?\d{1,99}", label) for label in labels):  # Numeric order gives label n the id n.
            return sorted(labels, key=lambda label: (int(label), label))
        return sorted(labels)


def choose_problem(
    context: TaskContext, label_stats: LabelStats, model_config: "PretrainedConfig", requested: str | None
) -> tuple[str, str]:
    """Return the problem to train, and the reason for that choice. The reason is for the log, and may be empty.

    A resumed run keeps the problem that it began with. Otherwise the first of these decides: the problem that the user
    has `requested`, the problem stored with the model that is evaluated, and the problem that the labels suggest.
    """
    suggested, reason = _suggest_problem(label_stats, model_config)
    wanted = requested or context.inference_config.get("problem", suggested)
    problem = context.persist("problem", wanted)
    context.record_for_inference("problem", problem)

    if requested:
        if problem != requested:
            raise SurestepError(
                f"problem is {requested}, but this run began as {problem}. Leave it out, or give another work_dir."
            )
        return problem, ""
    if problem != wanted:
        return problem, "the run began so"
    if problem == SINGLE_LABEL and not reason:
        label_stats.warn_if_not_classes()
    return problem, reason


def _suggest_problem(label_stats: LabelStats, model_config: "PretrainedConfig") -> tuple[str, str]:
    """Return the problem that the labels and the model's head suggest together, and the reason."""
    by_head_size = REGRESSION if model_config.num_labels == 1 else SINGLE_LABEL
    model_problem = PROBLEM_BY_TRANSFORMERS_NAME.get(model_config.problem_type, by_head_size)
    if not label_stats.readers:
        return model_problem, "the model says so"

    problem, reason = label_stats.suggest_problem()
    labels = set(label_stats.first_places)
    model_knows_labels = labels and label_stats.is_complete and labels <= set(model_config.id2label.values())
    if model_knows_labels and model_problem == SINGLE_LABEL and problem != SINGLE_LABEL:
        return SINGLE_LABEL, "the model has these classes"
    return problem, reason


def _warn_of_disjoint_sources(counts: Mapping[DataSource, Counter[str]]) -> None:
    """Warn of the first two sources that have no label in common, as when one has names and the other numbers."""
    with_several_labels = [source for source in counts if len(counts[source]) > 1]
    for first, second in combinations(with_several_labels, 2):
        if counts[first].keys().isdisjoint(counts[second]):
            log.warning(
                f"{first.name} has the labels {list_names(sorted(counts[first]))}, and {second.name} none of those but "
                f"{list_names(sorted(counts[second]))}. All are trained as classes of their own. If they mean the "
                "same, write them the same."
            )
            return


def _warn_of_likely_mistakes(counts: Counter[str], places: Mapping[str, str]) -> None:
    """Warn of a -1 that may mean "no label", of labels that look alike, and of those that occur only once."""
    reported: set[str] = set()
    for label in filter(NO_LABEL.fullmatch, counts):
        # There is no warning where -1 may be a real class. That is so if no label is 0, if a label is -2, or if -1 is
        # common and no label is 2, as on the scale -1, 0, 1.
        is_rare = 10 * counts[label] < counts.total()
        if "0" in counts and "-2" not in counts and ("2" in counts or is_rare):
            reported.add(label)
            log.warning(
                f'{places[label]}: the label "{label}" is trained as a class. If it means no label, remove those rows.'
            )

    first_by_appearance: dict[str, str] = {}
    for label, place in places.items():
        first = first_by_appearance.setdefault(_appearance(label), label)
        if first != label:
            reported |= {label, first}
            log.warning(f'{place}: the label "{label}" is trained as another class than "{first}" ({places[first]}).')

    singletons = [label for label in counts if counts[label] == 1 and label not in reported]
    if singletons and median(counts.values()) >= 10:
        examples = list_names([repr(label[:40]) for label in singletons])
        log.warning(
            f"These labels come only once, and are trained as classes: {examples} (first at {places[singletons[0]]}). "
            "Look for a typo, a cut row or a row of totals."
        )


def _appearance(label: str) -> str:
    """Return the label without what a reader overlooks: case, extra spaces, invisible characters, and a final ".0"."""
    if re.fullmatch(r"-?[1-9]\d*(\.0+)?|0(\.0+)?", label):
        return label.partition(".")[0]
    normalized = unicodedata.normalize("NFKC", label)
    visible = "".join(character for character in normalized if unicodedata.category(character) != "Cf")
    return " ".join(visible.casefold().split())
