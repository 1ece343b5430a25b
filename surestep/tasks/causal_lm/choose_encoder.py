"""A run makes the same tokens at every launch: on any day, and in any later release."""

from datetime import datetime
from typing import Any

from ...messages import WrappedLogger
from ..models.pretrained import ModelLoader, rows_of
from ..readers.source import Source
from ..text.template import writes_the_date
from .encoder import LanguageEncoder
from .formats import TextRecordReader
from .model import stops_of

log = WrappedLogger(__name__)


def choose_encoder(
    pretrained: ModelLoader,
    model: Any,
    tokenizer: Any,
    read: TextRecordReader,
    length: int,
    truncation: str,
    source: Source | None,
    streaming: bool,
) -> LanguageEncoder:
    now = None
    if writes_the_date(tokenizer):
        began = pretrained.context.read_start_time().isoformat()
        now = datetime.fromisoformat(pretrained.context.persist("date", began))
    stops = tokenizer.convert_ids_to_tokens([each for each in stops_of(model) if 0 <= each < len(tokenizer)])
    arguments = tokenizer, read, length, truncation, stops, now, rows_of(model)
    return LanguageEncoder(*arguments)
