"""A tagger's set of tags: how they are checked and ordered, which entities they mark, and how they are scored.

An entity tag is a prefix and a type, such as B-PER, or O for a word outside all entities. The schemes IOB, IOBES, BILOU
and BMES are understood. Other tags, such as parts of speech, are scored word by word.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from ...errors import SurestepError, did_you_mean
from ...messages import WrappedLogger, list_names
from ..classification.problems import class_metrics
from ..models.heads import LabelMap

log = WrappedLogger(__name__)

OUTSIDE = "O"
# A word has no token if the tokenizer drops its characters. This value then stands for the index of its first token,
# and for its predicted tag.
NO_TOKEN = -1
_ENTITY_TAG = re.compile(r"([BIESLUM])(?:-(.+))?")
_RESEMBLES_ENTITY_TAG = re.compile(r"(?i)o|[bi][-_].+")
_IOBES_PREFIXES = {"L": "E", "U": "S", "M": "I"}  # Translates the prefixes of BILOU and BMES into those of IOBES.
_TAG_SEPARATOR = re.compile(r"[,;|+/#\s]+")
_MAX_TAGS = 10_000

SentenceTags = tuple[torch.Tensor, torch.Tensor]  # The predicted and the true tag id of each word.


class TagSet:
    """The tags of a model, with their ids and their metrics."""

    def __init__(self, label_map: LabelMap) -> None:
        # Both lists are in the order of the ids. They differ where, for example, the data writes its tags as numbers.
        self.names = label_map.names  # The tags as the data writes them.
        self.exported_names = label_map.exported_names  # The tags as the model's `id2label` names them.
        self.ids_by_name = label_map.ids_by_name
        self._marks_entities = _are_entity_tags(self.exported_names)
        self._outside_id = self.exported_names.index(OUTSIDE) if OUTSIDE in self.exported_names else NO_TOKEN
        may_mean_entities = any(map(_RESEMBLES_ENTITY_TAG.fullmatch, self.exported_names))
        if not self._marks_entities and (may_mean_entities or all(map(str.isdigit, self.exported_names))):
            log.warning(
                f"The tags {list_names(self.exported_names, 5)} are not like B-PER, I-PER and O, so the metrics count "
                "single words instead of entities. If the tags are numbers, name them with model_kwargs, as in "
                "{id2label: {0: O, 1: B-PER, 2: I-PER}}."
            )

    def describe(self) -> str:
        """Return the task as a phrase for the summary that is logged when a run starts."""
        return f"{len(self.names):,} tags, evaluated per {'entity' if self._marks_entities else 'word'}"

    def find_id(self, place: str, tag: str) -> int:
        """Return the id of `tag`. `place` is the sentence's file and line, for the error about an unknown tag."""
        if tag not in self.ids_by_name:
            raise SurestepError(
                f'{place}: this sentence has the tag "{tag[:60]}", but the model\'s tags are '
                f"{list_names(self.names, 12)}. Correct it, or add examples of it to train_data."
            )
        return self.ids_by_name[tag]

    def fill_missing(self, predicted: torch.Tensor) -> torch.Tensor:
        """Predict O for each word without a token, if there is such a tag."""
        return predicted.where(predicted != NO_TOKEN, self._outside_id)

    def compute_metrics(self, sentences: Sequence[SentenceTags]) -> dict[str, float]:
        """Return the word accuracy. Entity tags add entity-level precision, recall and F1, and other tags macro-F1."""
        predicted = [self.fill_missing(predicted_tags) for predicted_tags, _ in sentences]
        true = [true_tags for _, true_tags in sentences]
        # `class_metrics` takes no negative ids, so all ids move up by one. NO_TOKEN becomes a class that is never true.
        word_metrics = class_metrics(torch.cat(predicted) + 1, torch.cat(true) + 1)
        if not self._marks_entities:
            return word_metrics
        predicted_entities = self._collect_entities(predicted)
        true_entities = self._collect_entities(true)
        correct = len(predicted_entities & true_entities)
        return {
            "precision": correct / max(1, len(predicted_entities)),
            "recall": correct / max(1, len(true_entities)),
            "f1": 2 * correct / max(1, len(predicted_entities) + len(true_entities)),
            "accuracy": word_metrics["accuracy"],
        }

    def _collect_entities(self, sentences: Sequence[torch.Tensor]) -> set[tuple[int, str, int, int]]:
        """Return each entity as the index of its sentence, its type, its start and its end."""
        prefix_and_type = {NO_TOKEN: (OUTSIDE, "")}
        for tag_id, name in enumerate(self.exported_names):
            prefix, entity_type = name[0], name[2:]  # "B-PER" has the prefix "B" and the type "PER".
            prefix_and_type[tag_id] = _IOBES_PREFIXES.get(prefix, prefix), entity_type
        entities = set()
        for index, tag_ids in enumerate(sentences):
            for entity_type, start, end in _find_entities([prefix_and_type[tag_id] for tag_id in tag_ids.tolist()]):
                entities.add((index, entity_type, start, end))
        return entities


def _find_entities(tags: Sequence[tuple[str, str]]) -> Iterator[tuple[str, int, int]]:
    """Yield the type, the start and the end of each entity, given the IOBES prefix and the type of each word.

    As in the conlleval script, an I tag that does not continue an entity starts a new one.
    """
    start = 0
    previous_prefix = OUTSIDE
    previous_type = ""
    for index, (prefix, entity_type) in enumerate([*tags, (OUTSIDE, "")]):
        continues = previous_prefix in "BI" and prefix in "IE" and entity_type == previous_type
        if not continues:
            if previous_prefix != OUTSIDE:
                yield previous_type, start, index
            start = index
        previous_prefix = prefix
        previous_type = entity_type


def order_tags(names: Collection[str]) -> list[str]:
    """Return the tags in the order of their ids: O first, and then by type."""
    if all(re.fullmatch(r"-?\d{1,99}", name) for name in names):
        return sorted(names, key=int)
    if not _are_entity_tags(names):
        return sorted(names)
    return sorted(names, key=lambda name: (name != OUTSIDE, name[2:], name))


def find_absent_tags(names: Collection[str]) -> set[str]:
    """Return the tags that the scheme has for the entity types in `names`, but that a small set may happen to lack."""
    if not _are_entity_tags(names):
        return set()
    entity_tags = set(names) - {OUTSIDE}
    prefixes = {name[0] for name in entity_tags} | {"B"}
    if "M" not in prefixes:
        prefixes.add("I")
    return {prefix + name[1:] for name in entity_tags for prefix in prefixes} - entity_tags


def find_inside_tags(names: Collection[str]) -> set[str]:
    """Return I-X for each B-X among entity tags."""
    return {f"I{name[1:]}" for name in names if name[0] == "B"} if _are_entity_tags(names) else set()


def is_iob(names: Collection[str]) -> bool:
    """Return whether the tags are of a scheme that does not mark where an entity ends."""
    return all(name[0] in "BIO" for name in names)


def check_tags(first_places: Mapping[str, str]) -> None:
    """Refuse tags that suggest a wrong column or a typo. Each comes with the place where it first occurs."""
    if len(first_places) > _MAX_TAGS:
        raise SurestepError(
            f"train_data has {len(first_places):,} tags, and the limit is {_MAX_TAGS:,}. Check --label_column."
        )
    if "-100" in first_places:
        raise SurestepError(
            f"{first_places['-100']}: this sentence has the tag -100, which suggests that the data is already "
            "tokenized. Give whole words, with one tag for each. surestep tokenizes them, and trains on the first "
            "token of each word."
        )
    outliers = [name for name in first_places if not _is_entity_tag(name)]
    has_entities = any(name.startswith(("B-", "I-")) for name in first_places)
    if outliers and has_entities and 2 * len(outliers) <= len(first_places):
        shown = outliers[0][:60]
        suggestion = did_you_mean(shown.replace("0", "O"), set(first_places) - set(outliers))
        raise SurestepError(
            f'{first_places[outliers[0]]}: this sentence has the tag "{shown}", but most tags are like B-PER, I-PER '
            f"and O. Correct it.{suggestion}"
        )


def refuse_joined_tags(first_places: Mapping[str, str]) -> None:
    """Refuse a cell with the tags of several entities, such as B-PER,B-LOC or B-PER|LOC."""
    types = {name[2:] for name in first_places if _is_entity_tag(name)}
    for name, place in first_places.items():
        parts = [part for part in _TAG_SEPARATOR.split(name) if part]
        if len(parts) < 2 or not _is_entity_tag(parts[0]) or not any(part[1:2] == "-" for part in parts):
            continue
        if all(part == OUTSIDE or part in types or (_is_entity_tag(part) and part[2:]) for part in parts[1:]):
            raise SurestepError(
                f'{place}: this sentence has several tags for one word, "{name[:60]}", but a tagger predicts one. '
                "Keep one of them, or give each layer of tags a column and choose one with --label_column."
            )


def _is_entity_tag(name: str) -> bool:
    return name == OUTSIDE or bool(_ENTITY_TAG.fullmatch(name))


def _are_entity_tags(names: Collection[str]) -> bool:
    return any(name[:1] in "BI" for name in names) and all(map(_is_entity_tag, names))
