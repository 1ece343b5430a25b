"""Which tags there are, the entities that they spell, and the figures of those."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...errors import SurestepError, did_you_mean
from ...messages import WrappedLogger, some
from ..classification.problems import of_classes
from ..models.heads import Numbering

log = WrappedLogger(__name__)

OUTSIDE = "O"
UNREAD = -1  # The guess for a word that the model has not read.
_OF_ENTITY = re.compile(r"([BIESLUM])(?:-(.+))?")
_NEARLY = re.compile(r"(?i)o|[bi][-_].+")
_AS_IOBES = {"L": "E", "U": "S", "M": "I"}
_MOST_TAGS = 10_000


def _are_of_entities(names: Collection[str]) -> bool:
    return any(name[:1] in "BI" for name in names) and all(n == OUTSIDE or _OF_ENTITY.fullmatch(n) for n in names)


def _refuse_odd_ones(places: Mapping[str, str]) -> None:
    if len(places) > _MOST_TAGS:
        raise SurestepError(
            f"train_data has {len(places):,} tags, and the limit is {_MOST_TAGS:,}. Check --label_column."
        )
    if "-100" in places:
        raise SurestepError(
            f"{places['-100']}: this sentence has the tag -100, as labels for tokens do. Give whole words, each with "
            "its tag. Only the first token of each is trained."
        )
    odd = [name for name in places if name != OUTSIDE and not _OF_ENTITY.fullmatch(name)]
    if odd and 2 * len(odd) <= len(places) and any(name.startswith(("B-", "I-")) for name in places):
        raise SurestepError(
            f'{places[odd[0]]}: this sentence has the tag "{odd[0][:60]}", where most are like B-PER, I-PER and O. '
            f"Correct it.{did_you_mean(odd[0][:60].replace('0', 'O'), set(places) - set(odd))}"
        )
    alike: dict[str, str] = {}
    for name, place in places.items():
        if (first := alike.setdefault(name.casefold(), name)) != name:
            log.warning(f'{place}: the tag "{name}" is trained as another one than "{first}" ({places[first]}).')


def tag_names(places: Mapping[str, str], may_add: bool, known: Collection[str]) -> list[str]:
    """O comes first, and then each type's. A small set may lack I-X where it has B-X, so a new head gets that too."""
    _refuse_odd_ones(places)
    names = set(places)
    if all(re.fullmatch(r"-?\d{1,99}", name) for name in names):
        return sorted(names, key=int)
    if not _are_of_entities(names):
        return sorted(names)
    if may_add and not names <= set(known):
        names |= {f"I{name[1:]}" for name in names if name[0] == "B"}
    return sorted(names, key=lambda name: (name != OUTSIDE, name[2:], name))


def entities(parts: Sequence[tuple[str, str]]) -> Iterator[tuple[str, int, int]]:
    """Each one's type, start and end, from the tags' letters and types. As in conlleval, I after O starts one."""
    start, before, kind = 0, OUTSIDE, ""
    for at, (letter, next_kind) in enumerate([*parts, (OUTSIDE, "")]):
        goes_on = before in "BI" and letter in "IE" and next_kind == kind
        if not goes_on:
            if before != OUTSIDE:
                yield kind, start, at
            start = at
        before, kind = letter, next_kind


class Tags:
    """Owns the tags' numbers."""

    def __init__(self, numbering: Numbering) -> None:
        self.names, self.exported, self.numbers = numbering.names, numbering.exported, numbering.numbers
        exported = numbering.exported
        self.spell_entities = _are_of_entities(exported)
        self.unread = exported.index(OUTSIDE) if OUTSIDE in exported else UNREAD  # Such a word is in no entity.
        if not self.spell_entities and (any(map(_NEARLY.fullmatch, exported)) or all(map(str.isdigit, exported))):
            log.warning(
                f"The tags {some(exported, 5)} are not like B-PER, I-PER and O, so words are scored, and not entities. "
                "Numbers can be named with model_kwargs, as in {id2label: {0: O, 1: B-PER, 2: I-PER}}."
            )

    def number_of(self, place: str, tag: str) -> int:
        if tag not in self.numbers:
            raise SurestepError(
                f'{place}: this sentence has the tag "{tag[:60]}", but the model\'s tags are {some(self.names, 12)}. '
                "Correct it, or add examples of it to train_data."
            )
        return self.numbers[tag]

    def filled(self, guessed: torch.Tensor) -> torch.Tensor:
        return guessed.where(guessed != UNREAD, self.unread)

    def _entities_in(self, sentences: Sequence[torch.Tensor]) -> set[tuple[Any, ...]]:
        parts = {number: (_AS_IOBES.get(name[0], name[0]), name[2:]) for number, name in enumerate(self.exported)}
        parts[UNREAD] = OUTSIDE, ""
        spelled = ([parts[number] for number in sentence.tolist()] for sentence in sentences)
        return {(index, *each) for index, sentence in enumerate(spelled) for each in entities(sentence)}

    def figures(self, sentences: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> dict[str, float]:
        """Of each sentence's guesses and true tags."""
        guessed, true = [self.filled(each[0]) for each in sentences], [each[1] for each in sentences]
        of_words = of_classes(torch.cat(guessed) + 1, torch.cat(true) + 1)
        if not self.spell_entities:
            return of_words
        found, wanted = self._entities_in(guessed), self._entities_in(true)
        hits = len(found & wanted)
        return {
            "precision": hits / max(1, len(found)),
            "recall": hits / max(1, len(wanted)),
            "f1": 2 * hits / max(1, len(found) + len(wanted)),
            "accuracy": of_words["accuracy"],
        }

    def in_words(self) -> str:
        return f"{len(self.names):,} tags, scored by {'entities' if self.spell_entities else 'words'}"
