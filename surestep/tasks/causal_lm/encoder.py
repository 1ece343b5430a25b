"""From a language model's records to tokens, each marked as trained on or not."""

import copy
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, Self

import numpy as np

from ...errors import SurestepError
from ..readers.records import FOLLOWS, RUNNING, STARTS, DataWarnings, Record
from ..text.chats import Chats, Exchange, Unaligned, tokens_and_marks
from ..text.template import PLAIN_TEMPLATE, Template, TemplateRefuses, sources_of
from ..text.token_cache import At, Encoded, continuing, encodings
from ..text.turns import Chat, Turn, with_results_in_order
from .formats import Content, TextRecordReader, Texts

# Counts that the task goes by.
PIECES, CHATS, CALLS, PAIRS = "pieces of running text", "chats", "tool calls", "prompts with a completion"
SAME_RECORD = 1  # The label of an example that comes from the same record as the one before it.
Tokens = dict[str, list[int]]  # By text.


def _tokens(backend: Any, texts: Iterable[str]) -> Tokens:
    distinct = list(dict.fromkeys(texts))
    return {text: each.ids for text, each in zip(distinct, encodings(backend, distinct), strict=True)}


def _joined(parts: Iterable[tuple[list[int], bool]]) -> Encoded:
    ids, marks = array("i"), bytearray()
    for part, is_trained in parts:
        ids.fromlist(part)
        marks += bytes([is_trained]) * len(part)
    return Encoded(np.frombuffer(ids, np.int32), np.frombuffer(marks, bool))


def _opens_thought(turn: Turn) -> bool:
    return turn.role == "assistant" and turn.content.lstrip().startswith("<think>")


def _stretches(example: list[Exchange]) -> list[tuple[str, str]]:
    """Each exchange's text up to its answer, and through it, from the end token before it.

    No token reaches across an end token, so these give the tokens of every prompt without tokenizing it whole.
    """
    ends = ["", *(exchange.ending.token for exchange in example)]
    texts = [(end + each.context, end + each.context + each.answer) for end, each in zip(ends, example, strict=False)]
    return [*texts, (ends[-1], ends[-1] + example[-1].ending.after)]


class LanguageEncoder:
    def __init__(
        self,
        tokenizer: Any,
        read: TextRecordReader,
        max_length: int,
        truncation: str,
        stops: Collection[str] = (),
        now: datetime | None = None,
        rows: int = 0,
    ) -> None:
        """`stops` are the model's own end tokens, `now` is for a template's date, and `rows` the embedding's."""
        if tokenizer.eos_token is None:
            raise SurestepError("The model's tokenizer has no end token (eos_token), so it is not a language model's.")
        self.tokenizer, self.read, self.max_length, self.truncation = tokenizer, read, max_length, truncation
        self.vocabulary = max(len(tokenizer), rows)
        self.counts: Counter[str] = Counter()
        self.findings = DataWarnings()
        self.start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self.end = [tokenizer.eos_token_id]
        if not tokenizer.chat_template:  # It is exported with the tokenizer, so that inference builds the same prompt.
            tokenizer.chat_template = "{{ bos_token }}" * len(self.start) + PLAIN_TEMPLATE
        self.has_own_template = not sources_of(tokenizer)[0].endswith(PLAIN_TEMPLATE)
        self.template = Template(tokenizer, stops, now)
        self.chats = Chats(self.template, self._is_beyond)
        self.edition: Any = 3, list(self.template.dated.values()), sorted(self.template.stops), self.vocabulary

    @property
    def settings(self) -> Any:
        return "causal_lm", vars(self.read), self.max_length, self.truncation

    def reading_with(self, read: TextRecordReader) -> Self:
        other = copy.copy(self)
        other.read = read
        return other

    def uncut(self, read: Callable[[Record, DataWarnings], Content], findings: DataWarnings) -> Self:
        """One that keeps every token, and takes its contents from `read`."""
        other: Any = copy.copy(self)
        other.read, other.findings, other.counts, other.max_length = read, findings, Counter(), sys.maxsize
        other.chats = Chats(self.template, lambda _: False)
        return other

    @cached_property
    def _continuing(self) -> Any:
        return continuing(self.tokenizer)

    def tokens(self, texts: Iterable[str]) -> Tokens:
        return _tokens(self.tokenizer.backend_tokenizer, texts)

    def _tokens_going_on(self, texts: list[str]) -> Tokens:
        return _tokens(self._continuing, texts) if texts else {}

    def _is_beyond(self, prompt: str) -> bool:
        may_be = self.truncation == "keep_start" and len(prompt) > self.max_length
        return may_be and len(self.tokens([prompt])[prompt]) > self.max_length

    def started(self, ids: list[int]) -> list[int]:
        """With the start token, once."""
        return ids if ids[:1] == self.start else self.start + ids

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        if RUNNING in records[0][1]:
            return self._running(records)
        contents = [self._content(record) for record in records]
        first, later = [], []
        for content in contents:
            if isinstance(content, Texts):
                first.append(content.parts[0][0])
                later += [text for text, _ in content.parts[1:]]
            elif isinstance(content, list):
                first += [text for example in content for pair in _stretches(example) for text in pair]
        tokens, going_on = self.tokens(first), self._tokens_going_on(later)

        examples = []
        for (place, _), content in zip(records, contents, strict=True):
            if isinstance(content, Texts):
                found = [self._texts(content, tokens, going_on)]
            elif isinstance(content, list):
                found = [each for example in content for each in self._exchanges(example, tokens)]
            else:
                found = [content]
            if len(found) > 1:
                self.counts["chats whose turns are separate examples"] += 1
                found = self._within_reach(place, found)
            for number, each in enumerate(found):
                examples.append(self.cut(each.ids, each.loss_mask, SAME_RECORD if number else 0))
                examples[-1].origin = At(place)
        return examples

    def _within_reach(self, place: str, examples: list[Encoded]) -> list[Encoded]:
        kept = [each for each in examples if self.truncation == "keep_end" or each.loss_mask[: self.max_length].any()]
        if len(kept) < len(examples):
            self.findings.note(
                place,
                f"later turns begin beyond max_length {self.max_length}, and are not trained. Raise it, or set "
                "truncation to keep_end.",
            )
        return kept or examples[:1]

    def _content(self, record: Record) -> Texts | list[list[Exchange]] | Encoded:
        place, content = record[0], self.read(record, self.findings)
        if isinstance(content, Chat):
            return self._chat(place, content)
        if isinstance(content, Encoded):
            if (outside := content.ids[(content.ids < 0) | (content.ids >= self.vocabulary)]).size:
                raise SurestepError(
                    f"{place}: input_ids has {outside[0]}, but the model has the tokens 0 to {self.vocabulary - 1}. "
                    "Tokenize with this model's tokenizer, or give the text."
                )
            return content
        if content.is_pair:
            self.counts[PAIRS] += 1
            if self.has_own_template and not self.template.special.search(content.parts[0][0]):
                self.findings.note(
                    place,
                    "prompts and completions are trained as plain text, without the model's chat template. To train "
                    "them as a user's turn and the answer, give --as_chat.",
                )
        filled = [part for part in content.parts if part[0]]
        return replace(content, parts=filled) if 0 < len(filled) < len(content.parts) else content

    def understood(self, chat: Chat) -> Chat:
        """In the terms of this template."""
        reads, turns = self.template.reads, chat.turns
        settings = {name: value for name, value in chat.settings.items() if reads(name)}
        self.findings.unused(chat.settings, settings, " of chat_template_kwargs")
        if self.template.has_other_thoughts:
            turns = [each.with_thought_apart() if _opens_thought(each) else each for each in turns]
        if any(len(turn.calls) > 1 for turn in turns) and not reads("tool_call_id"):  # Then only its place tells.
            turns = with_results_in_order(turns)
        return Chat(turns, chat.tools, settings)

    def _chat(self, place: str, chat: Chat) -> list[list[Exchange]] | Encoded:
        chat = self.understood(chat)
        self.counts[CHATS] += 1
        if any(turn.trained and _opens_thought(turn) and "</think>" not in turn.content for turn in chat.turns):
            self.findings.note(place, "an answer opens <think> and never closes it. It is trained as it is written.")
        if closer := self.template.ending.as_text:
            self.findings.note(
                place,
                f"the template ends a turn with {closer}, which is not a token. It is trained as text, and "
                f"{self.tokenizer.eos_token} after it. To have the model stop there, give --add_tokens '{closer}'.",
            )
        if calls := sum(len(turn.calls) for turn in chat.turns if turn.trained):
            self.counts[CALLS] += calls
        try:
            if examples := self.chats.examples(place, chat, self.findings):
                return examples
            text = self.template.text(chat.turns, chat)
            return _joined([(self.tokens([text])[text], False)])
        except (Unaligned, TemplateRefuses) as error:
            if not chat.is_plain:
                raise SurestepError(
                    f"{place}: the model's chat template refuses this chat: {str(error).rstrip('.')}. Correct the "
                    "chat, or give another chat_template."
                ) from None
            ids, marks = tokens_and_marks(place, chat.turns, self.template)
        self.findings.note(
            place,
            "the template gives no generation prompt that leads to these answers, so they are trained where the "
            "finished chat has them. Check them with --dry_run, or give another chat_template.",
        )
        return Encoded(np.array(ids, np.int32), marks)

    def _texts(self, content: Texts, tokens: Tokens, going_on: Tokens) -> Encoded:
        """A prompt is tokenized apart from its completion, as it will be when the model is used."""
        (text, trained), *rest = content.parts
        ids = self.started(tokens[text])
        parts = [(self.start, False), (ids[len(self.start) :], trained), *((going_on[text], on) for text, on in rest)]
        if content.ends and parts[-1][0][-1:] != self.end:
            parts.append((self.end, True))
        return _joined(parts)

    def _exchanges(self, example: list[Exchange], tokens: Tokens) -> list[Encoded]:
        """One example, unless an answer's first letters would melt into its prompt's last token."""
        parts: list[tuple[list[int], bool]] = []
        apart = []
        for number, texts in enumerate(_stretches(example)):
            prompt, whole = (tokens[text][1 if number else 0 :] for text in texts)
            if whole[: len(prompt)] == prompt:
                parts += [(prompt, False), (whole[len(prompt) :], number < len(example))]
            else:
                answer = self._tokens_going_on([example[number].answer])[example[number].answer]
                apart.append(_joined([*((ids, False) for ids, _ in parts), (prompt, False), (answer, True)]))
                parts.append((whole, False))
        return apart if len(apart) == len(example) else [*apart, _joined(parts)]

    def _running(self, records: Sequence[Record]) -> list[Encoded]:
        first = self.tokens(values[RUNNING] for _, values in records if values[STARTS])
        later = self._tokens_going_on([values[RUNNING] for _, values in records if not values[STARTS]])
        examples = []
        for _, values in records:
            if values[STARTS]:
                ids = (self.end if values[FOLLOWS] else []) + self.started(first[values[RUNNING]])
            else:
                ids = later[values[RUNNING]]
            examples.append(self.piece(ids))
        return examples

    def piece(self, ids: list[int]) -> Encoded:
        self.counts.update({PIECES: 1, "tokens": len(ids)})
        return Encoded(np.array(ids, np.int32), np.ones(len(ids), bool), -1)

    def cut(self, ids: np.ndarray, marks: np.ndarray, label: int = 0) -> Encoded:
        kept = slice(self.max_length) if self.truncation == "keep_start" else slice(-self.max_length, None)
        example = Encoded(ids[kept], marks[kept], label)
        labels = int(np.count_nonzero(example.loss_mask[1:]))  # Nothing predicts the first token.
        counts = self.counts
        counts["examples"] += 1
        counts["tokens"] += len(example.ids)
        counts["labels"] += labels
        counts[f"cut to {self.max_length} tokens"] += len(ids) > self.max_length
        counts["left with no label"] += not labels
        return example
