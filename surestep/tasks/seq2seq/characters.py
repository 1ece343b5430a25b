"""Finds the characters of the training data that a tokenizer lacks, and adds them to its vocabulary.

T5's tokenizer lacks braces, many accented letters and most scripts. It turns them into its unknown token, which
decoding drops, so a model that is trained on such targets can never write them.
"""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING

from ...errors import SurestepError
from ..causal_lm import vocabulary
from ..readers.records import DataWarnings
from ..readers.source import DataSource
from .data import Seq2SeqReader

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_UNREAD_SHARE = 0.01  # The share of the sources' characters that may be unknown, such as an emoji here and there.
_STREAMED_RECORDS = 10_000  # How many records of a stream are searched.
_MAX_LISTED = 500


class CharacterCheck:
    """Refuses training data with targets that the model cannot write, or with sources that it can hardly read.

    An encoder calls it when it meets the unknown token. Only then is all the data searched, so that one message lists
    every character that must be added.

    Args:
        tokenizer: The model's tokenizer.
        readers: The reader of each training set.
        is_streamed: Whether only the start of each set can be searched.
        given_tokens: The tokens that the user has added already.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        readers: Mapping[DataSource, Seq2SeqReader],
        is_streamed: bool,
        given_tokens: Sequence[str],
    ) -> None:
        self._tokenizer = tokenizer
        self._readers = readers
        self._max_records = _STREAMED_RECORDS if is_streamed else None
        self._given_tokens = given_tokens
        self._has_searched = False
        # A token such as <extra_id_0> is known, even if "<" is not.
        self._added_tokens = re.compile("|".join(map(re.escape, tokenizer.get_added_vocab())))

    def __call__(self, pairs: list[tuple[str, str]]) -> None:
        """Check the training data, in which these sources and targets have the unknown token."""
        if self._has_searched and not self._find_unknown(set(self._normalize(" ".join(target for _, target in pairs)))):
            return
        self._has_searched = True
        in_sources: Counter[str] = Counter()
        target_places: dict[str, str] = {}  # Where a target first has each character.
        later_targets = (("A later record of the stream", "", target) for _, target in pairs)
        for place, source, target in chain(self._read_all(), later_targets):
            in_sources.update(self._normalize(source))
            target_places |= dict.fromkeys(set(self._normalize(target)) - target_places.keys(), place)

        unwritten = self._find_unknown(target_places)
        unread = self._find_unknown(in_sources)
        unread_share = sum(in_sources[character] for character in unread) / max(1, in_sources.total())
        if unread_share <= _MAX_UNREAD_SHARE:
            unread = []
        if unwritten:
            place = target_places[unwritten[0]]
            character = min(character for character in unwritten if target_places[character] == place)
            problem = f"{place}: the target has {character!r}, which the tokenizer lacks, so the model cannot write it."
        elif unread:
            problem = f"The tokenizer lacks {unread_share:.0%} of the characters in the sources of train_data."
        else:
            return
        missing = sorted({*unwritten, *unread})
        way_out = "Choose a model that knows the script, such as google/mt5-small"
        if len(missing) <= _MAX_LISTED:
            flag = shlex.join(["--add_tokens", *self._given_tokens, *missing])
            way_out = f"Choose a model with a larger vocabulary, or add all that is missing: {flag}"
        raise SurestepError(f"{problem} {way_out}")

    def _read_all(self) -> Iterator[tuple[str, str, str]]:
        """Yield the place, the source and the target of each record."""
        for data, reader in self._readers.items():
            for record in islice(data, self._max_records):
                yield record.place, *reader(record, DataWarnings())

    def _normalize(self, text: str) -> str:
        """Return the characters of `text` as the tokenizer looks them up in its vocabulary."""
        normalizer = self._tokenizer.backend_tokenizer.normalizer
        text = self._added_tokens.sub("", text)
        return normalizer.normalize_str(text) if normalizer else text

    def _find_unknown(self, characters: Iterable[str]) -> list[str]:
        return [character for character in characters if _is_unknown(self._tokenizer, character)]


def _is_unknown(tokenizer: "PreTrainedTokenizerBase", character: str) -> bool:
    return tokenizer.unk_token_id in tokenizer(character, add_special_tokens=False).input_ids


def add_tokens(tokenizer: "PreTrainedTokenizerBase", tokens: Sequence[str]) -> list[int]:
    """Make each of `tokens` a single token, and return the ids of those that are new.

    A single character joins the vocabulary itself. As an added token it would end its word, so that T5 would decode
    "señor" as "señ or".
    """
    characters = [token for token in dict.fromkeys(tokens) if len(token) == 1 and not token.isspace()]
    unknown = [character for character in characters if _is_unknown(tokenizer, character)]
    new_ids = _extend_vocabulary(tokenizer, unknown) if unknown else []
    return new_ids + vocabulary.add_tokens(tokenizer, [token for token in tokens if token not in characters])


def _extend_vocabulary(tokenizer: "PreTrainedTokenizerBase", characters: list[str]) -> list[int]:
    from tokenizers import Tokenizer

    backend = tokenizer.backend_tokenizer
    definition = json.loads(backend.to_str())
    model = definition["model"]
    pieces = characters
    if prefix := model.get("continuing_subword_prefix"):  # WordPiece has other tokens inside a word.
        pieces = [*characters, *(prefix + character for character in characters)]
    first_id = max(backend.get_vocab().values()) + 1
    # The ids of a vocabulary have no gaps, so the added tokens that follow it must join it too.
    appended = [*map(backend.id_to_token, range(len(model["vocab"]), first_id)), *pieces]
    if model["type"] == "Unigram":
        lowest_score = min(score for _, score in model["vocab"])
        model["vocab"] += [[piece, lowest_score] for piece in appended]
    else:
        model["vocab"] |= {piece: number for number, piece in enumerate(appended, len(model["vocab"]))}
    backend.model = Tokenizer.from_str(json.dumps(definition)).model
    return list(range(first_id, first_id + len(pieces)))
