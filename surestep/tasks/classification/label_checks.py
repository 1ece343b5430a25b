"""Refuses training labels that look like mistakes, such as "Refund" beside "refund".

Every distinct label becomes a class, so a typo in the data would silently become one too. The `exact_labels` option
turns these checks off. `places` has the file and line where each label first occurs, in the order of the data.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from itertools import combinations
from statistics import median

from ...errors import SurestepError
from ...messages import WrappedLogger, list_names
from ..readers.source import DataSource
from .records import NO_LABEL

log = WrappedLogger(__name__)

_COMMON_COUNT = 10  # A label that occurs only once stands out if most labels occur this often.
# Only labels of these lengths are searched for typos. Shorter words, such as Iran and Iraq, often differ by one letter.
_TYPO_LENGTHS = range(5, 80)


def check_labels(counts_by_source: Mapping[DataSource, Counter[str]], places: Mapping[str, str]) -> None:
    """Run all checks on the labels of a classifier's training sets."""
    counts = sum(counts_by_source.values(), Counter())
    refuse_look_alikes(places, "label")
    _refuse_unlabelled_rows(counts, places)
    _refuse_disjoint_sources(counts_by_source)
    _check_singletons(counts, places)


def refuse_look_alikes(places: Mapping[str, str], kind: str) -> None:
    """Refuse two labels that a reader would take for the same. `kind` is what the message calls them."""
    first_by_appearance: dict[str, str] = {}
    for label, place in places.items():
        first = first_by_appearance.setdefault(_appearance(label), label)
        if first != label:
            raise SurestepError(
                f"{place}: the {kind} {label[:60]!r} looks like {first[:60]!r} ({places[first]}). Spell them the same "
                f"way, or give --exact_labels if they are two different {kind}s."
            )


def _appearance(label: str) -> str:
    """Return the label without what a reader overlooks.

    That is its case, invisible characters, what separates its words, quotes around it, the punctuation that ends a
    sentence, and a number's final ".0". Other signs count, as in C++, A- and .NET.
    """
    if re.fullmatch(r"-?[1-9]\d*(\.0+)?|0(\.0+)?", label):
        return label.partition(".")[0]
    normalized = unicodedata.normalize("NFKC", label).casefold()
    visible = "".join(character for character in normalized if unicodedata.category(character) != "Cf")
    if not any(map(str.isalnum, visible)):  # The label is itself a punctuation mark.
        return visible
    bare = visible.lstrip("\"'“‘ ").rstrip("\"'”’ .,;:!?。")  # noqa: RUF001
    # A separator counts before a digit, as in 1-2, and after a single letter, as in A-1 and B-PER.
    return " ".join(re.sub(r"(?<=[^\W\d_]{2})[_-](?=[^\W\d_])", " ", bare).split())


def _refuse_unlabelled_rows(counts: Counter[str], places: Mapping[str, str]) -> None:
    """Refuse a -1 among classes that are numbered from 0, since it usually marks a row without a label.

    It is a class if no label is 0, if a label is -2, or if it is common and no label is 2, as on the scale -1, 0, 1.
    """
    for label in filter(NO_LABEL.fullmatch, counts):
        is_rare = 10 * counts[label] < counts.total()
        if "0" in counts and "-2" not in counts and ("2" in counts or is_rare):
            raise SurestepError(
                f"{places[label]}: the label is {label}, which usually means that a row has no label. Remove such rows "
                f"({counts[label]:,} in all), or give --exact_labels if it is a class."
            )


def _refuse_disjoint_sources(counts: Mapping[DataSource, Counter[str]]) -> None:
    """Refuse two sources that have no label in common, as when one has names and the other numbers."""
    with_several_labels = [source for source in counts if len(counts[source]) > 1]
    for first, second in combinations(with_several_labels, 2):
        if counts[first].keys().isdisjoint(counts[second]):
            raise SurestepError(
                f"{first.name} has the labels {list_names(sorted(counts[first]))}, but {second.name} has only other "
                f"labels: {list_names(sorted(counts[second]))}. Spell each class the same way in both, or give "
                "--exact_labels if all are different classes."
            )


def _check_singletons(counts: Counter[str], places: Mapping[str, str]) -> None:
    """Refuse a label that occurs once and is one letter away from a common one. Name other such rare labels."""
    singletons = [label for label in counts if counts[label] == 1]
    if not singletons or median(counts.values()) < _COMMON_COUNT:
        return
    common = {variant: label for label in counts if counts[label] >= _COMMON_COUNT for variant in _variants(label)}
    for label in singletons:
        for variant in _variants(label):
            if variant in common:
                raise SurestepError(
                    f"{places[label]}: the label {label!r} occurs only once, and looks like a typo of "
                    f"{common[variant]!r}. Correct it, or give --exact_labels if it is a class."
                )
    examples = list_names([repr(label[:40]) for label in singletons])
    log.warning(f"These classes have only one example: {examples} (first at {places[singletons[0]]}).")


def _variants(label: str) -> list[str]:
    """Return `label`, and what is left of it without each one of its letters.

    Two labels share a variant if a letter was added, dropped, replaced, or swapped with its neighbour. Short words are
    left whole, so that "group a" is no typo of "group b".
    """
    if len(label) not in _TYPO_LENGTHS:
        return []
    positions = [index for word in re.finditer(r"[^\W\d_]{4,}", label) for index in range(*word.span())]
    return [label, *(label[:index] + label[index + 1 :] for index in positions)]
