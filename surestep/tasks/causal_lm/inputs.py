"""Divides a language model's record into its input and its answer, by which the ledger finds equal records."""

from typing import NamedTuple

import numpy as np

from ..text.turns import Chat, Turn
from .formats import RecordContent, TextSegments


class InputAndAnswer(NamedTuple):
    """Two texts that are only compared, and never tokenized."""

    input: str
    answer: str


def find_input_and_answer(content: RecordContent) -> InputAndAnswer:
    """Return the record's last answer, and all that comes before it. A record without a prompt is all input.

    Roles are not part of the texts, so a prompt with its completion equals the chat that has the same two turns.
    """
    if isinstance(content, TextSegments):
        parts = content.parts
    elif isinstance(content, Chat):
        parts = [(repr(content.tools), False)] if content.tools else []
        parts += [(_describe_turn(turn), turn.trained) for turn in content.turns]
    else:  # The record is given as token ids. They are divided wherever the loss mask changes.
        is_trained = content.loss_mask > 0
        is_trained[0] = is_trained[:2][-1]  # Nothing predicts the first token, so its own mask says nothing.
        starts = [0, *(np.flatnonzero(np.diff(is_trained)) + 1)]
        spans = np.split(content.ids, starts[1:])
        parts = [(ids.tobytes().hex(), bool(is_trained[start])) for start, ids in zip(starts, spans, strict=True)]

    last_answer = max((index for index, (_, is_answer) in enumerate(parts) if is_answer), default=0)
    prompt = " ".join([text for text, _ in parts[:last_answer]])
    answer = " ".join([text for text, _ in parts[last_answer:]])
    return InputAndAnswer(prompt, answer) if prompt.strip() else InputAndAnswer(answer, "")


def _describe_turn(turn: Turn) -> str:
    return " ".join([turn.reasoning, turn.content, *(f"{call.name} {call.arguments}" for call in turn.calls)])
