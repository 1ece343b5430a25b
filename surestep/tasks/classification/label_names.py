"""Which classes there are, and which number each has."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from itertools import combinations
from statistics import median

from ...errors import SurestepError
from ...messages import WrappedLogger, some
from ..readers.source import Source
from .labelled_texts import NO_LABEL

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
