"""Gives a prompt what all training chats had in common, so that the model is prompted as it was trained.

That may be a system turn, the tools, or `chat_template_kwargs` such as {"enable_thinking": false}, without which
Qwen3's template ends its prompt differently. Whatever a prompt has itself is kept.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

from ...errors import SurestepError
from ...storage.records import ChatDefaults
from ..readers.records import RUNNING_TEXT, DataWarnings, Record
from ..readers.source import DataSource
from ..text.turns import Chat, Turn

Reader = Callable[[Record, DataWarnings], object]  # It returns a record's content, such as a chat or a pair of chats.

# Parsing every chat at each start would be slow. So this many of a dataset's first records are compared, and after
# them one in `_STRIDE`. Of a stream, only the first ones are read.
_FIRST_RECORDS = 500
_STRIDE = 50


def find_chat_defaults(readers: Mapping[DataSource, Reader], streaming: bool) -> ChatDefaults:
    """Return what the chats of the training sets have in common. Sets that hold no chats are ignored."""
    common: ChatDefaults | None = None
    for source, reader in readers.items():
        for chat in _sample_chats(source, reader, streaming):
            first = chat.turns[0]
            system = [first.role, first.content] if _starts_with_system_turn(chat) else []
            common = common or {"system": system, "tools": chat.tools, "template_kwargs": chat.template_kwargs}
            common = {
                "system": system if system == common["system"] else [],
                "tools": chat.tools if chat.tools == common["tools"] else [],
                "template_kwargs": dict(
                    item for item in chat.template_kwargs.items() if item in common["template_kwargs"].items()
                ),
            }
            if not any(common.values()):
                return {}
    return common or {}


def _sample_chats(source: DataSource, reader: Reader, streaming: bool) -> Iterator[Chat]:
    if not source.first_record or RUNNING_TEXT in source.first_record.values:
        return
    for index, record in enumerate(islice(source, _FIRST_RECORDS if streaming else None)):
        if index >= _FIRST_RECORDS and index % _STRIDE:
            continue
        try:
            content = reader(record, DataWarnings())
        except SurestepError:  # A bad record is reported when it is tokenized.
            continue
        chat = content[0] if isinstance(content, tuple) else content
        if not isinstance(chat, Chat):
            return
        yield chat


def _starts_with_system_turn(chat: Chat) -> bool:
    return chat.turns[0].role in ("system", "developer")


def with_defaults(chat: Chat, defaults: ChatDefaults) -> Chat:
    """Return `chat` with `defaults` for whatever it does not have itself."""
    turns = chat.turns
    if defaults.get("system") and not _starts_with_system_turn(chat):
        role, content = defaults["system"]
        turns = [Turn(role, content), *turns]
    kwargs = dict(defaults.get("template_kwargs", {}))
    if any(turn.trained and turn.extract_reasoning().reasoning.strip() for turn in turns):
        kwargs.pop("enable_thinking", None)  # An answer with reasoning cannot be rendered with thinking switched off.
    tools = chat.tools or defaults.get("tools", [])
    return replace(chat, turns=turns, tools=tools, template_kwargs=kwargs | chat.template_kwargs)
