"""Counts the labels of the training data, to decide the kind of problem and the list of classes.

The problem is single-label, multi-label or a regression. A `place` is the file and line of a record, for messages.

Labels that could be meant for another problem, such as "a|b", are refused until the user sets `problem`. Those that
look like mistakes are found in label_checks.py.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from ...errors import SurestepError
from ...messages import list_names
from ..context import TaskContext
from ..readers.records import parse_list
from ..readers.source import DataSource
from .label_cells import LABEL_SEPARATOR, is_missing, multi_hot_width, parse_class, parse_labels
from .options import PROBLEM_BY_TRANSFORMERS_NAME
from .problems import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from .records import ClassificationReader, parse_label
from .scores import COMMA, infer_decimal_mark, parse_score, read_number

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# In a column with one of these names, labels such as 1.1 and 1.2 are classes of a numbered scheme, and not scores.
_CLASS_COLUMNS = ("category", "class", "intent", "topic")
_SCORE_COLUMNS = ("score", "rating", "similarity", "similarity_score")
_LIST_COLUMNS = ("labels", "tags", "categories", "topics")
_MAX_SCALE = 20  # This many whole numbers are ordinary classes, as on a scale of stars.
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
        self._list_reason = ""  # Says where a record first has a list of labels, if any does.
        for source, reader in readers.items():
            self._count_cells(source, reader)

    def _count_cells(self, source: DataSource, reader: ClassificationReader) -> None:
        counts = self.counts[source]
        for record in source:
            place, self._column, value = reader.label_cell(record)
            self.sizes[source] += 1
            if type(value) is str and value in counts and len(self.first_places) < _MAX_COUNTED_LABELS:
                counts[value] += 1  # Nearly every cell takes this quick path, since it is a label that has come before.
                continue
            if not self._list_reason and parse_list(value) is not None:
                self._list_reason = (
                    f"{place} has {'0/1 label columns' if reader.indicator_columns else 'a list of labels'}"
                )
            is_one_label = not (isinstance(value, list) or is_missing(value)) and str(value).strip()
            if is_one_label and len(self.first_places) < _MAX_COUNTED_LABELS:
                label = parse_label(place, self._column, value)
                self.first_places.setdefault(label, place)
                counts[label] += 1
            else:
                self.is_complete = False
        if not self.sizes[source]:
            raise SurestepError(f"{source.name} has no rows to train on. Check the file.")

    def _total_counts(self) -> Counter[str]:
        return sum(self.counts.values(), Counter())

    # The problem

    def suggest_problem(self) -> tuple[str, str]:
        """Return the problem that the labels suggest, and the reason. The reason is empty for ordinary classes."""
        if self._list_reason:
            return MULTI_LABEL, self._list_reason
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
        numbers = {label: values for label in counts if (values := read_number(label))}
        if 2 * sum(counts[label] for label in numbers) <= counts.total() or self._may_be_lists_of_numbers():
            return None
        return next((label for label, values in numbers.items() if any(value % 1 for value in values.values())), None)

    def _may_be_lists_of_numbers(self) -> bool:
        """Return whether labels such as 2,8 may list the labels 2 and 8, instead of having a decimal comma."""
        labels = self.first_places
        if self._column in _SCORE_COLUMNS or not all(re.fullmatch(r"\d+(,\d+)*", label) for label in labels):
            return False
        if self._column in _LIST_COLUMNS or not all(map(read_number, labels)):
            return True
        # A list names no label twice, and its labels also occur alone. Half stars, as in 3,5 and 4,5, all end alike.
        lists = [label.split(",") for label in labels if "," in label]
        have_known_items = all(len(labels.keys() & items) == len(items) for items in lists)
        return have_known_items and {items[-1] for items in lists} != {"5"}

    def refuse_if_not_classes(self) -> None:
        """Refuse labels that are about to be trained as classes, but look like amounts or like lists of labels."""
        joined = next(filter(self._joins_other_labels, self.first_places), None)
        if joined:
            example = joined
            alternative = "multi_label if those are several labels"
            if COMMA in read_number(joined):
                alternative += ", to regression if that is a decimal comma"
        elif self._are_amounts():
            example = next(iter(self.first_places))
            alternative = "regression if those are amounts, written as bare numbers"
        else:
            return
        raise SurestepError(
            f"{self.first_places[example]}: {example[:60]!r} would be one of {len(self.first_places):,} classes. Set "
            f"problem to {alternative}, or to single_label if they really are classes."
        )

    def _joins_other_labels(self, label: str) -> bool:
        """Return whether `label` is like "a|b", where "a" or "b" is a label too, or like "2,8"."""
        parts = [part for part in LABEL_SEPARATOR.split(label) if part]
        if len(parts) < 2:
            return False
        are_numbers = self._column not in _CLASS_COLUMNS and all(map(str.isdecimal, parts))
        return any(part in self.first_places for part in parts) or (are_numbers and parts[-1] != "0")

    def _are_amounts(self) -> bool:
        """Return whether the labels are many different numbers, which do not simply count the classes."""
        labels = self.first_places
        if len(labels) <= _MAX_SCALE or self._column in _CLASS_COLUMNS:
            return False
        if not all(read_number(label.strip("$€£% ")) for label in labels):
            return False
        are_class_ids = labels.keys() <= set(map(str, range(len(labels) + 1)))
        return self._column in _SCORE_COLUMNS or (3 * len(labels) > self.sizes.total() and not are_class_ids)

    # The scores

    def decimal_mark(self, source: DataSource, reader: ClassificationReader, default: str | None) -> str | None:
        """Return what `infer_decimal_mark` finds for the scores of any source. A training set is not read again."""
        if source in self.counts and self.is_complete:
            return infer_decimal_mark(self.counts[source], default)
        label_cells = map(reader.label_cell, source)
        return infer_decimal_mark((str(value).strip() for _, _, value in label_cells), default)

    # The classes

    def label_names(self, problem: str) -> list[str]:
        """Check the labels for `problem`, and return the default name of each output of the head.

        The one output of a regression is named after its column. Without training data, the list is empty.
        """
        if problem == REGRESSION:
            for label, place in self.first_places.items():
                parse_score(place, self._column, label, COMMA)  # Either mark shows whether it is a number.
            return [self._column] if self.readers else []

        if problem == SINGLE_LABEL:
            if not self.is_complete:
                self._recount(lambda place, column, value: [parse_class(place, column, value)])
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
            for label in reader.indicator_columns.values():  # A column is a label even if it never has a 1.
                self.first_places.setdefault(label, source.name)
            for record in source:
                for label in parse_cell(*reader.label_cell(record)):
                    self.first_places.setdefault(label, record.place)
                    counts[label] += 1

    def _sorted_labels(self, minimum: int) -> list[str]:
        """Return the labels in order. There must be at least `minimum`, 1 or 2."""
        labels = list(self.first_places)
        if self.readers and len(labels) < minimum:
            names = list_names([source.name for source in self.readers])
            if labels:
                problem = f"Every row of {names} has the label {labels[0][:60]!r}, but a classifier needs two or more"
            else:
                problem = f'No row of {names} has a label, since "{self._column}" is always empty'
            raise SurestepError(f"{problem}. Check --label_column.")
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
                f"problem is {requested}, but this run began as {problem}. Remove that option, or give another "
                "work_dir."
            )
        return problem, ""
    if problem != wanted:
        return problem, "the run began that way"
    return problem, reason


def _suggest_problem(label_stats: LabelStats, model_config: "PretrainedConfig") -> tuple[str, str]:
    """Return the problem that the labels and the model's head suggest together, and the reason."""
    by_head_size = REGRESSION if model_config.num_labels == 1 else SINGLE_LABEL
    model_problem = PROBLEM_BY_TRANSFORMERS_NAME.get(model_config.problem_type, by_head_size)
    if not label_stats.readers:
        return model_problem, "the model's config says so"

    problem, reason = label_stats.suggest_problem()
    labels = set(label_stats.first_places)
    model_knows_labels = labels and label_stats.is_complete and labels <= set(model_config.id2label.values())
    if model_knows_labels and model_problem == SINGLE_LABEL and problem != SINGLE_LABEL:
        return SINGLE_LABEL, "the model has these classes"
    return problem, reason
