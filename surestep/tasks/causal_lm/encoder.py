"""Tokenizes a language model's records, and decides which tokens are trained on.

Every text is tokenized as it will be when the model is used: a prompt gets the tokens that it has on its own, whatever
follows it. Records are encoded in chunks, so that the tokenizer can process many texts in parallel.

Running text is the content of a plain text file. It arrives in pieces, which are joined again after tokenization. An
`Exchange` is one trained turn of a rendered chat: the text since the previous answer, and the answer itself. A `place`
is the file and line of a record, for messages.
"""

import copy
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np

from ...errors import SurestepError
from ..readers.records import FOLLOWS_TEXT, RUNNING_TEXT, STARTS_FILE, DataWarnings, Record
from ..text import windows
from ..text.alignment import UnalignedTurnError
from ..text.chats import ChatSplitter, Exchange
from ..text.examples import Cut, EncodedRecord, Encoder, TokenizedExample, backend_without_prefix_space, tokenize_batch
from ..text.template import PLAIN_TEMPLATE, ChatTemplate, ChatTemplateError, template_sources
from ..text.turns import Chat, Turn, sort_tool_results
from .formats import CausalLMReader, RecordContent, TextSegments
from .inputs import find_input_and_answer
from .long_chats import tokenize_in_excerpts

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

# Keys of the encoder's `counts`, from which the task learns what kinds of record the data has.
PIECE_COUNT_KEY = "pieces of running text"
CHAT_COUNT_KEY = "chats"
TOOL_CALL_COUNT_KEY = "tool calls"
PAIR_COUNT_KEY = "prompts with a completion"

# A language model's targets are its own tokens, so an example's `task_value` is only a flag. It is 0 or one of these
# values.
SAME_RECORD = 1  # The example comes from the same record as the one before it. Only fingerprints still hash this.
TEXT_PIECE = -1  # The example is a piece of running text, which is joined with its neighbors and cut into blocks.

IdsByText = dict[str, list[int]]
_Span = tuple[list[int], bool]  # Some token ids, and whether they are trained on.
# What `_prepare` makes of a record: plain texts, a rendered chat (a list of exchanges for each example), or token ids.
_Prepared = TextSegments | list[list[Exchange]] | TokenizedExample


class CausalLMEncoder(Encoder):
    """Turns records into a language model's examples. A chat or a long document may become several examples.

    Args:
        tokenizer: The model's tokenizer. If it has no chat template, it is given surestep's `PLAIN_TEMPLATE`.
        read: The reader, which returns the content of a record when it is called.
        max_length: The most tokens in an example.
        truncation: "keep_start" or "keep_end".
        stop_tokens: The tokens at which the model stops generating, besides the eos token.
        now: The time for a chat template that writes the date.
        embedding_rows: The size of the model's embedding, which may have rows for more tokens than the tokenizer has.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        read: CausalLMReader,
        max_length: int,
        truncation: str,
        stop_tokens: Collection[str] = (),
        now: datetime | None = None,
        embedding_rows: int = 0,
    ) -> None:
        if tokenizer.eos_token is None:
            raise SurestepError(
                "The model's tokenizer has no end token (eos_token), which a language model needs. Check that --model "
                "is a causal language model."
            )
        if max_length < 2:
            raise SurestepError(
                "max_length is 1, but an example needs a token to read and one to predict. Increase max_length."
            )
        super().__init__(tokenizer)
        self.read = read
        self.max_length = max_length
        self.truncation = truncation
        self._vocab_size = max(len(tokenizer), embedding_rows)
        # Having a bos token does not mean that the tokenizer adds it. So tokenize any text, and look at its first
        # token. The list is [bos] or empty.
        self._bos_ids = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self._eos_ids = [tokenizer.eos_token_id]

        if not tokenizer.chat_template:
            # The plain template is saved with the trained model's tokenizer, so that inference builds the same prompts.
            tokenizer.chat_template = "{{ bos_token }}" * len(self._bos_ids) + PLAIN_TEMPLATE
        self.has_own_template = not template_sources(tokenizer)[0].endswith(PLAIN_TEMPLATE)
        self.template = ChatTemplate(tokenizer, stop_tokens, now)
        self._chat_splitter = ChatSplitter(self.template, self._is_too_long)
        self._whole_chat_splitter = ChatSplitter(self.template)
        rendered_sources = list(self.template.sources.values())
        sorted_stop_tokens = sorted(self.template.stop_tokens)
        self.cache_version = (6, rendered_sources, sorted_stop_tokens, self._vocab_size, read.allow_unused)

    @property
    def settings(self) -> tuple[object, ...]:
        return "causal_lm", self.read.settings, self.max_length, self.truncation

    def with_reader(self, reader: CausalLMReader) -> Self:
        """Return a copy that uses another reader. It shares this encoder's `ChatTemplate`."""
        encoder = copy.copy(self)
        encoder.read = reader
        return encoder

    def tokenize_whole(self, place: str, content: RecordContent, warnings: DataWarnings) -> list[TokenizedExample]:
        """Return the examples of one record's content without any limit on their length, and count nothing."""
        encoder = copy.copy(self)
        encoder.reset_statistics()
        encoder.warnings = warnings
        encoder._chat_splitter = self._whole_chat_splitter
        return encoder._tokenize_prepared([encoder._prepare(place, content)])[0]

    def encode(self, records: Sequence[Record]) -> list[EncodedRecord]:
        _, first_values = records[0]
        if RUNNING_TEXT in first_values:
            return self._encode_running_text(records)

        contents = [self.read(record, self.warnings) for record in records]
        prepared = [self._prepare(record.place, content) for record, content in zip(records, contents, strict=True)]
        encoded = []
        for index, wholes in enumerate(self._tokenize_prepared(prepared)):
            content = contents[index]
            result = self._fit(content, wholes)
            if isinstance(content, Chat) and _has_skipped_answers(content, prepared[index]):
                self._score_long_chat(records[index].place, content, result)
            for number, example in enumerate(result.examples):
                example.task_value = SAME_RECORD if number else 0
                self.counts["examples"] += 1
                self.counts["tokens"] += len(example.ids)
                self.counts["labels"] += _count_labels(example)
            encoded.append(result)
        return encoded

    def _tokenize_prepared(self, prepared: list[_Prepared]) -> list[list[TokenizedExample]]:
        """Return the untruncated examples of each record."""
        texts = []
        continuations = []
        for content in prepared:
            if isinstance(content, TextSegments):
                texts.append(content.parts[0][0])
                continuations += [text for text, _ in content.parts[1:]]
            elif isinstance(content, list):
                for exchanges in content:
                    texts += [text for pair in _texts_to_tokenize(exchanges) for text in pair]
        text_ids = self.tokenize(texts)
        continuation_ids = self._tokenize_continuations(continuations)

        wholes = []
        for content in prepared:
            if isinstance(content, TextSegments):
                wholes.append([self._join_segments(content, text_ids, continuation_ids)])
            elif isinstance(content, list):
                wholes.append([whole for exchanges in content for whole in self._join_exchanges(exchanges, text_ids)])
            else:
                wholes.append([content])
        return wholes

    def _prepare(self, place: str, content: RecordContent) -> _Prepared:
        """Check a record's content, and render it if it is a chat."""
        if isinstance(content, Chat):
            return self._render_chat(place, content)
        if isinstance(content, TokenizedExample):
            unknown_ids = content.ids[(content.ids < 0) | (content.ids >= self._vocab_size)]
            if unknown_ids.size:
                raise SurestepError(
                    f"{place}: input_ids has {unknown_ids[0]}, but the model's token ids go from 0 to "
                    f"{self._vocab_size - 1}. Tokenize with this model's tokenizer, or give the text."
                )
            return content
        if content.is_pair:
            self.counts[PAIR_COUNT_KEY] += 1
            prompt, _ = content.parts[0]
            if self.bypasses_template(prompt):
                self.warnings.note(
                    place,
                    "prompts and completions are trained as plain text, without the model's chat template. To train "
                    "them as a user turn and an assistant turn, give --as_chat.",
                )
        # Empty parts are dropped, unless all parts are empty.
        filled_parts = [(text, is_trained) for text, is_trained in content.parts if text]
        return replace(content, parts=filled_parts) if 0 < len(filled_parts) < len(content.parts) else content

    def bypasses_template(self, prompt: str) -> bool:
        """Return whether the model has a chat template, and the plain text `prompt` was not written with it."""
        return self.has_own_template and not self.template.special_token_pattern.search(prompt)

    # Fitting a record into max_length

    def _fit(self, content: RecordContent, wholes: list[TokenizedExample]) -> EncodedRecord:
        """Return the record whose untruncated examples are `wholes`."""
        record = EncodedRecord(wholes, *find_input_and_answer(content))
        if not any(map(_count_labels, wholes)):
            record.examples = ()
            record.left_out = (
                f"since they have no {'assistant turn' if isinstance(content, Chat) else 'token'} to train on"
            )
            return record
        if len(wholes) > 1:
            self.counts["chats whose turns are separate examples"] += 1
        if all(len(whole.ids) <= self.max_length for whole in wholes):
            return record

        length, bos_id = self.max_length, self.tokenizer.bos_token_id
        keeps_end = self.truncation == "keep_end"
        if not (record.answer_text or isinstance(content, Chat)):  # It has no prompt, so no part of it needs another.
            kept = windows.split_document(wholes[0], length, bos_id, keeps_end)
            self.warnings.differs_from_format_1 = True
        elif keeps_end:
            kept = [self._keep_end(whole) for whole in wholes]
            record.cut = Cut.INPUT
            self.warnings.differs_from_format_1 = True
        else:
            kept = [TokenizedExample(whole.ids[:length], whole.loss_mask[:length]) for whole in wholes]
            record.cut = max(windows.find_cut(whole, length) for whole in wholes)
            record.full_length = max(map(windows.needed_length, wholes))
        record.examples = [example for example in kept if _count_labels(example)]
        if sum(map(_count_labels, kept)) < sum(map(_count_labels, wholes)):
            record.eval_examples = [window for whole in wholes for window in self._windows_for_scoring(whole)]
        return record

    def _keep_end(self, whole: TokenizedExample) -> TokenizedExample:
        if len(whole.ids) <= self.max_length:
            return whole
        bos = windows.count_bos(whole.ids, self.tokenizer.bos_token_id, self.max_length)
        stop = windows.needed_length(whole)
        return windows.take_window(whole, bos, stop - self.max_length + bos, stop)

    def _windows_for_scoring(self, whole: TokenizedExample) -> list[TokenizedExample]:
        return windows.windows_for_scoring(whole, self.max_length, self.tokenizer.bos_token_id)

    def _score_long_chat(self, place: str, chat: Chat, record: EncodedRecord) -> None:
        """Complete the record of a chat whose later answers were not rendered, since they cannot be trained on."""
        tokenize_chat = partial(self.tokenize_whole, place, warnings=DataWarnings())
        eval_examples = []
        for whole, missing_tokens in tokenize_in_excerpts(chat, self.max_length, self.tokenize, tokenize_chat):
            eval_examples += self._windows_for_scoring(whole)
            record.full_length = max(record.full_length, missing_tokens + windows.needed_length(whole))
        record.eval_examples = eval_examples

    # Calling the tokenizer

    def tokenize(self, texts: Iterable[str]) -> IdsByText:
        """Return the token ids of each text. No special tokens are added."""
        return _tokenize_distinct(self.tokenizer.backend_tokenizer, texts)

    def _tokenize_continuations(self, texts: list[str]) -> IdsByText:
        """Return the token ids of texts that continue others, and so must not get a space in front."""
        return _tokenize_distinct(self._continuation_backend, texts) if texts else {}

    @cached_property
    def _continuation_backend(self) -> "Tokenizer":
        return backend_without_prefix_space(self.tokenizer)

    def add_bos(self, ids: list[int]) -> list[int]:
        """Put the bos token in front of `ids`, if the tokenizer adds one and it is not there yet."""
        return ids if ids[:1] == self._bos_ids else self._bos_ids + ids

    # Plain texts

    def _encode_running_text(self, records: Sequence[Record]) -> list[EncodedRecord]:
        """Return an example for each piece of running text. An eos token separates two files."""
        pieces = [(str(values[RUNNING_TEXT]), values[STARTS_FILE], values) for _, values in records]
        opening_ids = self.tokenize(text for text, starts_file, _ in pieces if starts_file)
        continuation_ids = self._tokenize_continuations([text for text, starts_file, _ in pieces if not starts_file])
        encoded = []
        for text, starts_file, values in pieces:
            if not starts_file:
                ids = continuation_ids[text]
            elif values[FOLLOWS_TEXT]:
                ids = self._eos_ids + self.add_bos(opening_ids[text])
            else:
                ids = self.add_bos(opening_ids[text])
            self.counts.update({PIECE_COUNT_KEY: 1, "tokens": len(ids)})
            example = TokenizedExample(np.array(ids, np.int32), np.ones(len(ids), bool), TEXT_PIECE)
            encoded.append(EncodedRecord([example], text))
        return encoded

    def _join_segments(
        self, segments: TextSegments, text_ids: IdsByText, continuation_ids: IdsByText
    ) -> TokenizedExample:
        (first_text, is_first_trained), *later_parts = segments.parts
        ids_after_bos = self.add_bos(text_ids[first_text])[len(self._bos_ids) :]
        spans = [(self._bos_ids, False), (ids_after_bos, is_first_trained)]
        spans += [(continuation_ids[text], is_trained) for text, is_trained in later_parts]
        last_ids, _ = spans[-1]
        if segments.append_eos and last_ids[-1:] != self._eos_ids:
            spans.append((self._eos_ids, True))
        return _join_spans(spans)

    # Chats

    def adapt_chat(self, chat: Chat) -> Chat:
        """Return `chat` in the form that the template expects, and warn of arguments that the template never reads."""
        template_kwargs = {name: value for name, value in chat.template_kwargs.items() if self.template.mentions(name)}
        self.warnings.add_unused(chat.template_kwargs, template_kwargs, " of chat_template_kwargs")
        turns = chat.turns
        if self.template.has_own_reasoning_markup:
            turns = [turn.extract_reasoning() if _starts_with_think_tag(turn) else turn for turn in turns]
        has_parallel_calls = any(len(turn.calls) > 1 for turn in turns)
        if has_parallel_calls and not self.template.mentions("tool_call_id"):
            turns = sort_tool_results(turns)  # Without ids, only a result's position tells which call it answers.
        return Chat(turns, chat.tools, template_kwargs)

    def _render_chat(self, place: str, chat: Chat) -> list[list[Exchange]] | TokenizedExample:
        """Return the exchanges of each of the chat's examples.

        A chat without a trained turn has no exchanges, and is returned as one tokenized example.
        """
        chat = self.adapt_chat(chat)
        self.counts[CHAT_COUNT_KEY] += 1
        trained_turns = [turn for turn in chat.turns if turn.trained]
        if any(_starts_with_think_tag(turn) and "</think>" not in turn.content for turn in trained_turns):
            raise SurestepError(
                f"{place}: an answer opens <think> and never closes it, so the model would learn to stop in the middle "
                "of its reasoning. Close it, or remove the record."
            )
        if closing_text := self.template.ending.closing_text:
            self.warnings.note(
                place,
                f"the template ends a turn with {closing_text}, which is not a token of this tokenizer. It is trained "
                f"as ordinary text, followed by {self.tokenizer.eos_token}. To have the model stop there, give "
                f"--add_tokens '{closing_text}'.",
            )
        if call_count := sum(len(turn.calls) for turn in trained_turns):
            self.counts[TOOL_CALL_COUNT_KEY] += call_count

        try:
            if examples := self._chat_splitter.split(place, chat, self.warnings, self.read.allow_unused):
                return examples
            text = self.template.text(chat.turns, chat)  # No turn is trained on.
            return _join_spans([(self.tokenize([text])[text], False)])
        except (UnalignedTurnError, ChatTemplateError) as error:
            raise SurestepError(
                f"{place}: the model's chat template refuses this chat: {str(error).rstrip('.')}. Correct the chat, "
                "or give another chat_template."
            ) from None

    def _is_too_long(self, prompt: str) -> bool:
        """Return whether truncation cuts off everything that follows `prompt`."""
        if self.truncation != "keep_start" or len(prompt) <= self.max_length:  # Counting characters is cheaper.
            return False
        return len(self.tokenize([prompt])[prompt]) > self.max_length

    def _join_exchanges(self, exchanges: list[Exchange], text_ids: IdsByText) -> list[TokenizedExample]:
        """Return one example that holds all `exchanges`, after separate examples for answers that cannot be part of it.

        An answer's first characters may merge with the end of its prompt into one token. When the model generates, the
        prompt is tokenized alone, so that merged token never occurs. Such an answer is therefore tokenized on its own,
        and trained in a separate example.
        """
        spans: list[_Span] = []
        separate_examples = []
        for index, (prompt_text, whole_text) in enumerate(_texts_to_tokenize(exchanges)):
            skipped = 1 if index else 0  # Later texts start with the previous end token, which is in `spans` already.
            prompt_ids = text_ids[prompt_text][skipped:]
            whole_ids = text_ids[whole_text][skipped:]
            if whole_ids[: len(prompt_ids)] == prompt_ids:
                is_answer = index < len(exchanges)  # The last pair only adds what follows the last end token.
                spans += [(prompt_ids, False), (whole_ids[len(prompt_ids) :], is_answer)]
                continue
            answer = exchanges[index].answer
            answer_ids = self._tokenize_continuations([answer])[answer]
            history = [(ids, False) for ids, _ in spans]
            separate_examples.append(_join_spans([*history, (prompt_ids, False), (answer_ids, True)]))
            spans.append((whole_ids, False))
        if len(separate_examples) == len(exchanges):
            return separate_examples
        return [*separate_examples, _join_spans(spans)]


def _count_labels(example: TokenizedExample) -> int:
    return int(np.count_nonzero(example.loss_mask[1:]))  # Nothing predicts the first token.


def _has_skipped_answers(chat: Chat, rendered: _Prepared) -> bool:
    """Return whether the splitter has passed over answers of the chat, since they begin beyond `max_length`."""
    return isinstance(rendered, list) and sum(map(len, rendered)) < sum(turn.trained for turn in chat.turns[1:])


def _texts_to_tokenize(exchanges: list[Exchange]) -> list[tuple[str, str]]:
    """Return two texts for each exchange: one without its answer, and one with it.

    A last pair does the same for what the template writes after the last end token, such as a line break. Every pair
    but the first starts with the end token of the previous answer. The tokenizer never merges text across an end token,
    so tokenizing these short texts gives the same tokens as tokenizing each whole prompt.
    """
    pairs = []
    end_token = ""
    for exchange in exchanges:
        prompt = end_token + exchange.context
        pairs.append((prompt, prompt + exchange.answer))
        end_token = exchange.ending.token
    pairs.append((end_token, end_token + exchanges[-1].ending.text_after_token))
    return pairs


def _tokenize_distinct(backend: "Tokenizer", texts: Iterable[str]) -> IdsByText:
    distinct_texts = list(dict.fromkeys(texts))
    encodings = tokenize_batch(backend, distinct_texts)
    return {text: encoding.ids for text, encoding in zip(distinct_texts, encodings, strict=True)}


def _join_spans(spans: Iterable[_Span]) -> TokenizedExample:
    # For short lists, `array` and `bytearray` are quicker to fill than NumPy's arrays.
    ids = array("i")
    loss_mask = bytearray()
    for span_ids, is_trained in spans:
        ids.fromlist(span_ids)
        loss_mask += bytes([is_trained]) * len(span_ids)
    return TokenizedExample(np.frombuffer(ids, np.int32), np.frombuffer(loss_mask, bool))


def _starts_with_think_tag(turn: Turn) -> bool:
    return turn.role == "assistant" and turn.content.lstrip().startswith("<think>")
