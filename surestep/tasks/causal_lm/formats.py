"""What a language model's record holds: running text, texts, a chat, or tokens."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ...config.files import TooDeep
from ...data.batches import IGNORED
from ...errors import SurestepError
from ..readers.records import RUNNING, DataWarnings, Record, as_text, is_filled, named, only, with_numbers
from ..text.token_cache import Encoded
from ..text.turns import Chat, Turn, as_switch, read_tools, read_turns, structured

CHATS = ("messages", "conversations", "conversation")
PAIR_COLUMNS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("problem", "solution"),
    ("input", "output"),
    ("source", "target"),
)
INSTRUCTIONS = (("instruction", "output"), ("instruction", "response"))
TEXTS = ("text", "content")
TOKENS, SEGMENTS = "input_ids", "segments"
KNOWN = {RUNNING, TOKENS, SEGMENTS, *CHATS, *TEXTS, *(name for pair in PAIR_COLUMNS + INSTRUCTIONS for name in pair)}
_PREFERENCES = ("chosen", "rejected", "chosen_messages", "rejected_messages")
_VERDICTS = ("label", "kto_tag")
_OF_PREFERENCES = {"preferred_output", *_PREFERENCES, *_VERDICTS}
_STARTS_TURNS = re.compile(r'\[\{\s*"')
_MASKS = ("completion_mask", "assistant_masks")


@dataclass(frozen=True)
class Texts:
    """Texts in a row, each trained on or not. A document is one, and a prompt with its completion are two."""

    parts: list[tuple[str, bool]]
    is_pair: bool = False
    ends: bool = True  # Whether the end token follows.


Content = Texts | Chat | Encoded


@lru_cache(64)
def usual_forms(columns: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The most structured form wins: chat and instruction sets often carry a flattened copy beside it."""
    texts = [*PAIR_COLUMNS, *((name,) for name in TEXTS)]
    for forms in ([(name,) for name in CHATS], INSTRUCTIONS, texts, [(TOKENS,), (SEGMENTS,)]):
        if found := [form for form in forms if all(name in columns for name in form)]:
            return found
    return []


def holds_turns(value: Any) -> bool:
    """Also as JSON text. A list of other things in a text is that text."""
    if isinstance(value, str):
        found = structured(value) if _STARTS_TURNS.match(value) else None
        return isinstance(found, list) and all(
            isinstance(turn, dict) and ({"role", "content"} <= turn.keys() or {"from", "value"} <= turn.keys())
            for turn in found
        )
    return isinstance(value, list | dict)


def _numbers(place: str, name: str, value: Any, size: int | None = None) -> np.ndarray:
    listed = structured(value)
    try:
        numbers = np.array(listed, np.float64)
    except (ValueError, TypeError, OverflowError):
        numbers = np.zeros(0)
    if numbers.ndim != 1 or not len(numbers) or not (np.abs(numbers) < 2**31).all() or (numbers % 1).any():
        raise SurestepError(f'{place}: "{name}" should be a list of whole numbers, not {str(value)[:60]}.')
    if size not in (None, len(numbers)):
        raise SurestepError(
            f'{place}: "{name}" has {len(numbers)} numbers, but input_ids has {size}. Give one for each.'
        )
    return numbers.astype(np.int32)


def _tokenized(place: str, values: Mapping[str, Any], used: list[str]) -> Encoded:
    ids = _numbers(place, TOKENS, values[TOKENS])
    others = [name for name in ("labels", "attention_mask", *_MASKS) if is_filled(values.get(name))]
    given = {name: _numbers(place, name, values[name], len(ids)) for name in others}
    used += others
    labels = given.get("labels", ids)
    marks = np.all([labels != IGNORED, *(given[name] != 0 for name in _MASKS if name in given)], 0)
    real = given.get("attention_mask", np.ones(len(ids))) != 0
    if (wrong := np.flatnonzero(marks & real & (labels != ids))).size:
        raise SurestepError(
            f"{place}: label {wrong[0] + 1} is {labels[wrong[0]]}, but its token is {ids[wrong[0]]}. Give each token "
            f"itself or {IGNORED} as its label, without shifting them."
        )
    if not real.any():
        raise SurestepError(f'{place}: "attention_mask" hides every token. Remove the record.')
    return Encoded(ids[real], marks[real])


def _segments(place: str, value: Any) -> Texts:
    """Axolotl's form without a template. It has its own end tokens."""
    parts = structured(value)
    if not (parts and isinstance(parts, list)) or not all(
        isinstance(part, dict) and as_switch(part.get("label")) is not None for part in parts
    ):
        raise SurestepError(f'{place}: "segments" should be a list, such as [{{"label": true, "text": "Hi"}}].')
    texts = [(as_text(place, "text", part.get("text"), True), bool(as_switch(part["label"]))) for part in parts]
    return Texts(texts, ends=False)


def _history(place: str, value: Any) -> list[Turn]:
    """Alpaca's earlier rounds. LLaMA-Factory trains on their answers too."""
    rounds = structured(value)
    if not isinstance(rounds, list) or not all(isinstance(each, list) and len(each) == 2 for each in rounds):
        raise SurestepError(f'{place}: "history" should be a list of pairs, such as [["Hi", "Hello"]].')
    return [
        Turn(role, as_text(place, "history", text, True), trained=role == "assistant")
        for each in rounds
        for role, text in zip(("user", "assistant"), each, strict=True)
    ]


def read_chat(record: Record, columns: tuple[str, ...], used: list[str], findings: DataWarnings) -> Chat:
    """From one column with the whole chat, or from a prompt and its answer. What else it takes is added to `used`."""
    place, values = record

    def take(name: str) -> Any:
        used.append(name)
        return values[name] if is_filled(values.get(name)) else None

    if len(columns) == 1:
        turns = read_turns(place, values[columns[0]], findings)
    else:
        prompt, completion = (values[name] for name in columns)
        if columns[0] in CHATS or holds_turns(prompt):
            turns = [replace(turn, trained=False) for turn in read_turns(place, prompt, findings)]
        else:
            more = [name for name in ("input", "context") if columns[0] == "instruction" and name not in columns]
            texts = [as_text(place, name, values[name], True) for name in (columns[0], *filter(take, more))]
            turns = _history(place, values["history"]) if take("history") else []
            turns.append(Turn("user", "\n\n".join(text for text in texts if text.strip())))
        if holds_turns(completion):
            answer = read_turns(place, completion, findings)
        else:
            answer = [Turn("assistant", as_text(place, columns[1], completion), trained=True)]
        # Preference sets often repeat the prompt at the start of each answer.
        repeats = [(turn.role, turn.content) for turn in answer[: len(turns)]] == [(t.role, t.content) for t in turns]
        turns += answer[len(turns) :] if repeats else answer
    system = next((name for name in ("system", "system_prompt") if is_filled(values.get(name))), None)
    if system and (text := as_text(place, system, values[system], True)):
        turns = turns if turns[0].role == "system" else [Turn("system", text), *turns]
        used += [system] if turns[0].content == text else []

    name = "tools" if is_filled(values.get("tools")) else "functions"
    if (tools := read_tools(take(name) or [])) is None:
        fault = f'"{name}" should be a list of JSON schemas, each with a "name"'
        if any(turn.calls for turn in turns):
            raise SurestepError(f"{place}: {fault}, not {str(values[name])[:60]}. Correct it.")
        findings.note(place, f"{fault}. It is left out where it is not.")
    settings = structured(take("chat_template_kwargs") or {})
    if not isinstance(settings, dict):
        raise SurestepError(f'{place}: "chat_template_kwargs" should be like {{"enable_thinking": false}}.')
    return Chat(turns, tools or [], with_numbers(settings))


@dataclass
class TextRecordReader:
    """Owns the user's choice of columns."""

    text: str | None
    prompt: str | None
    completion: str | None
    separator: str | None
    as_chat: bool = False

    def __post_init__(self) -> None:
        if bool(self.prompt) != bool(self.completion) or (self.text and self.prompt):
            raise SurestepError("Give either --text_column, or both --prompt_column and --completion_column.")
        if self.as_chat and self.separator is not None:
            raise SurestepError(
                "as_chat has the template join a prompt and its completion. Drop separator, or as_chat."
            )

    def columns(self, record: Record) -> tuple[str, ...]:
        if self.text:
            return (named(record, "text_column", self.text),)
        if self.prompt and self.completion:
            return named(record, "prompt_column", self.prompt), named(record, "completion_column", self.completion)
        return only(
            record,
            usual_forms(tuple(record[1])),
            "the text",
            "--text_column, or --prompt_column and --completion_column",
        )

    def __call__(self, record: Record, findings: DataWarnings) -> Content:
        try:
            return self._content(record, findings)
        except TooDeep as error:
            raise SurestepError(f"{record[0]}: in a cell, {error}. Correct or remove the record.") from None

    def _content(self, record: Record, findings: DataWarnings) -> Content:
        place, values = record
        self._refuse_preferences(record)
        columns = self.columns(record)
        used = list(columns)
        content: Content
        if columns == (TOKENS,):
            content = _tokenized(place, values, used)
        elif columns == (SEGMENTS,):
            content = _segments(place, values[SEGMENTS])
        elif self._is_chat(values, columns):
            content = read_chat(record, columns, used, findings)
        elif len(columns) == 1:
            if self.as_chat:
                raise SurestepError(
                    f'{place}: as_chat needs a prompt and a completion, but there is only "{columns[0]}". Drop it, or '
                    "give --prompt_column and --completion_column."
                )
            content = Texts([(as_text(place, columns[0], values[columns[0]], True), True)])
        else:
            prompt, completion = (as_text(place, name, values[name], name == columns[0]) for name in columns)
            content = Texts([(prompt + self.between(prompt, completion, columns[1]), False), (completion, True)], True)
        is_answer = "completion" in columns or columns[0] in CHATS
        if is_answer and str(values.get("label")) == "0" and not (self.text or self.prompt):
            findings.note(
                place, 'records whose "label" is 0 are trained on too. If those are bad answers, remove them.'
            )
        findings.unused(values, used)
        return content

    def chat(self, place: str, values: Mapping[str, Any]) -> Chat:
        """Of a record that is no part of the data."""
        if not (columns := [name for name in CHATS if name in values]):
            raise SurestepError(f'{place}: {str(values)[:60]} should be a text, or a record with "messages".')
        return read_chat((place, values), (columns[0],), [], DataWarnings())

    def between(self, prompt: str, completion: str, column: str) -> str:
        if self.separator is not None:
            return self.separator
        return "" if column == "completion" or prompt[-1:].isspace() or completion[:1].isspace() else "\n"

    def _refuse_preferences(self, record: Record) -> None:
        place, values = record
        if self.text or self.prompt or _OF_PREFERENCES.isdisjoint(values):
            return
        if is_filled(values.get("preferred_output")):
            raise SurestepError(
                f'{place}: "preferred_output" makes this a file of preferences, which causal_lm does not learn from. '
                'Give --task preference. Or add each better answer to its input\'s "messages", and save those alone.'
            )
        if found := [name for name in _PREFERENCES if is_filled(values.get(name))]:
            raise SurestepError(
                f'{place}: "{found[0]}" makes this a file of preferences, which causal_lm does not learn from. Give '
                "--task preference. To train on the better answers alone, name them: --prompt_column prompt "
                "--completion_column chosen, or --text_column chosen where that holds the whole chat."
            )
        for name in _VERDICTS:
            value = str(values.get(name)).strip().lower()
            is_verdict = value in ("true", "false") or (name == "kto_tag" and value in ("0", "1"))
            if is_verdict and (len(columns := self.columns(record)) == 2 or columns[0] in CHATS):
                flags = ["--text_column"] if len(columns) == 1 else ["--prompt_column", "--completion_column"]
                naming = " ".join(f"{flag} {column}" for flag, column in zip(flags, columns, strict=True))
                raise SurestepError(
                    f'{place}: "{name}" says which answers are good and which are bad, and causal_lm would train on '
                    f"both. Keep only the good records, without that column. To train on all of them, give {naming}."
                )

    def _is_chat(self, values: Mapping[str, Any], columns: tuple[str, ...]) -> bool:
        if columns[0] in CHATS or holds_turns(values[columns[0]]) or isinstance(values[columns[-1]], list | dict):
            return True
        return len(columns) == 2 and (self.as_chat or (columns in INSTRUCTIONS and not self.prompt))
