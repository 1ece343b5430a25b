"""From a language model's records to tokens, each marked as trained on or not."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import SurestepError
from ..readers.columns import as_text, named, only
from ..readers.records import FOLLOWS, RUNNING, STARTS, Record
from ..text import chats
from ..text.token_store import Encoded

CHATS = ("messages", "conversations", "conversation")
PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("problem", "solution"),
    ("input", "output"),
    ("source", "target"),
)
INSTRUCTIONS = (("instruction", "output"), ("instruction", "response"))
TEXTS = ("text", "content")
KNOWN = {RUNNING, *CHATS, *TEXTS, *(name for pair in PAIRS + INSTRUCTIONS for name in pair)}
PIECES = "pieces of running text"
# An example as text: running text or a document as (text,), a (prompt, completion), or a chat's turns.
Content = tuple[str, ...] | list[dict[str, str]]


class Reader:
    def __init__(self, text: str | None, prompt: str | None, completion: str | None, separator: str | None) -> None:
        if bool(prompt) != bool(completion) or (text and prompt):
            raise SurestepError("Give either --text_column, or both --prompt_column and --completion_column.")
        self.text, self.prompt, self.completion, self.separator = text, prompt, completion, separator

    def _columns(self, record: Record) -> tuple[str, ...]:
        values = record[1]
        if RUNNING in values:
            return (RUNNING,)
        if self.text:
            return (named(record, "text_column", self.text),)
        if self.prompt and self.completion:
            return named(record, "prompt_column", self.prompt), named(record, "completion_column", self.completion)
        # The most structured form wins: chat and instruction sets often carry a flattened copy beside it.
        for forms in ([(name,) for name in CHATS], INSTRUCTIONS, [*PAIRS, *((name,) for name in TEXTS)]):
            if found := [form for form in forms if all(name in values for name in form)]:
                break
        return only(record, found, "the text", "--text_column, or --prompt_column and --completion_column")

    def __call__(self, record: Record) -> Content:
        (place, values), columns = record, self._columns(record)
        if columns[0] in CHATS or any(isinstance(values[name], list) for name in columns):
            turns = [turn for name in columns for turn in chats.read_turns(place, values[name])]
            has_system = values.get("system") and turns[0]["role"] != "system"
            return (
                [{"role": "system", "content": as_text(place, "system", values["system"])}, *turns]
                if has_system
                else turns
            )
        texts = [as_text(place, name, values[name], len(columns) == 1 or name == columns[0]) for name in columns]
        if len(columns) == 1:
            return (texts[0],)
        if columns in INSTRUCTIONS and not self.prompt:
            extra = [as_text(place, name, values[name], True) for name in ("input", "context") if values.get(name)]
            question = "\n\n".join(part for part in (texts[0], *extra) if part.strip())
            return [{"role": "user", "content": question}, {"role": "assistant", "content": texts[1]}]
        separator = self.separator
        if separator is None:
            runs_on = columns[1] == "completion" or texts[0][-1:].isspace() or texts[1][:1].isspace()
            separator = "" if runs_on else "\n"
        return texts[0] + separator, texts[1]


class LanguageEncoder:
    def __init__(self, tokenizer: Any, read: Reader, max_length: int, truncation: str) -> None:
        if tokenizer.eos_token is None:
            raise SurestepError("The model's tokenizer has no end token (eos_token), so it is not a language model's.")
        self.tokenizer, self.read, self.max_length, self.truncation = tokenizer, read, max_length, truncation
        self.settings = "causal_lm", vars(read), max_length, truncation
        self.counts: Counter[str] = Counter()
        self.start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        if not tokenizer.chat_template:  # It is exported with the tokenizer, so that inference builds the same prompt.
            tokenizer.chat_template = "{{ bos_token }}" * len(self.start) + chats.PLAIN_TEMPLATE
        special = {tokenizer.eos_token, *(str(token) for token in tokenizer.added_tokens_decoder.values())}
        self.ends = re.compile(
            rf"\s*(?:{'|'.join(map(re.escape, sorted(filter(str.strip, special), key=len, reverse=True)))})"
        )

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        contents = [self.read(record) for record in records]
        rendered = {
            index: chats.render(records[index][0], content, self.tokenizer, self.ends)
            for index, content in enumerate(contents)
            if isinstance(content, list)
        }
        # A prompt is tokenized apart from its completion, as it will be when the model is used.
        texts = [
            text
            for index, content in enumerate(contents)
            for text in (rendered[index][:1] if index in rendered else content)
        ]
        batch = self.tokenizer(
            texts,
            add_special_tokens=False,
            return_offsets_mapping=bool(rendered),
            return_attention_mask=False,
            verbose=False,
        )
        tokens, examples, end = iter(enumerate(batch["input_ids"])), [], [self.tokenizer.eos_token_id]
        for index, (_, values) in enumerate(records):
            at, ids = next(tokens)
            if index in rendered:
                starts, stops = np.array(batch["offset_mapping"][at]).reshape(-1, 2).T
                marks = np.zeros(len(ids), bool)
                for first, last in rendered[index][1]:
                    marks |= (starts < last) & ((stops > first) | (starts == first))
            elif RUNNING in values:
                ids = (end + self.start if values[FOLLOWS] else self.start) * values[STARTS] + ids
                self.counts.update({PIECES: 1, "tokens": len(ids)})
                examples.append(Encoded(np.array(ids, np.int32), np.ones(len(ids), bool), -1))
                continue
            else:
                prompt, answer = (ids, next(tokens)[1]) if len(contents[index]) == 2 else ([], ids)
                ids = self.start + prompt + answer + (end if answer[-1:] != end else [])
                marks = np.arange(len(ids)) >= len(self.start + prompt)
            examples.append(self._cut(np.array(ids, np.int32), marks))
        return examples

    def _cut(self, ids: np.ndarray, marks: np.ndarray) -> Encoded:
        kept = slice(self.max_length) if self.truncation == "keep_start" else slice(-self.max_length, None)
        example = Encoded(ids[kept], marks[kept])
        labels = int(example.marks[1:].sum())  # Nothing predicts the first token.
        lost = len(ids) - len(example.ids)
        self.counts.update({"examples": 1, "tokens": len(example.ids), "labels": labels})
        self.counts.update({f"cut to {self.max_length} tokens": int(lost > 0), "left with no label": int(not labels)})
        return example
