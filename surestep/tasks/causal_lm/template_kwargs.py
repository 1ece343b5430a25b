"""Gives a prompt the `chat_template_kwargs` that all training chats had, so that the model is prompted as trained.

An example is {"enable_thinking": false}, without which Qwen3's template ends its prompt differently.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from ...errors import SurestepError
from ...user_types import StateDict
from ..readers.records import RUNNING_TEXT, DataWarnings, Record, parse_numbers_in_dict
from ..readers.source import DataSource
from ..text.turns import Chat, parse_json_cell

Reader = Callable[[Record, DataWarnings], object]  # It returns a record's content, such as a chat or a pair of chats.

_COLUMN = "chat_template_kwargs"
_RECORDS_OF_A_STREAM = 500  # Only this many are read before training.


def find_common_kwargs(readers: Mapping[DataSource, Reader], streaming: bool) -> StateDict:
    """Return the template arguments that have the same value in every record of the training sets that hold chats."""
    common: StateDict | None = None
    for source, reader in readers.items():
        if not _starts_with_chat(source, reader):
            continue
        for _, values in islice(source, _RECORDS_OF_A_STREAM if streaming else None):
            cell = parse_json_cell(values.get(_COLUMN) or {})
            kwargs = parse_numbers_in_dict(cell) if isinstance(cell, dict) else {}
            common = {
                name: value for name, value in kwargs.items() if common is None or (name, value) in common.items()
            }
            if not common:
                return {}
    return common or {}


def _starts_with_chat(source: DataSource, reader: Reader) -> bool:
    if source.first_record and RUNNING_TEXT not in source.first_record.values:
        with suppress(SurestepError):  # A bad record is reported when it is tokenized.
            content = reader(source.first_record, DataWarnings())
            return isinstance(content[0] if isinstance(content, tuple) else content, Chat)
    return False


def with_default_kwargs(chat: Chat, defaults: Mapping[str, object]) -> Chat:
    """Return `chat` with `defaults` for the template arguments that it does not set itself."""
    kwargs = dict(defaults)
    if any(turn.trained and turn.extract_reasoning().reasoning.strip() for turn in chat.turns):
        kwargs.pop("enable_thinking", None)  # An answer with reasoning cannot be rendered with thinking switched off.
    return replace(chat, template_kwargs=kwargs | chat.template_kwargs)
