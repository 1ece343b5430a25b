"""Sets a language model up for `eval_generate` and `--predict`."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...messages import WrappedLogger
from ..inference.generated_eval import AnswerPredictor, GeneratedEval
from ..inference.writer import Prompt, Writer
from ..readers.findings import Findings
from ..readers.records import Record, column_name
from ..readers.source import Source
from ..surroundings import Surroundings
from .encoder import CHATS, PAIRS, LanguageEncoder
from .formats import Reader
from .prompts import Prompter
from .vocabulary import stops_of

log = WrappedLogger(__name__)


class Answering:
    def __init__(
        self,
        encoder: LanguageEncoder,
        readers: Mapping[Source, Reader],
        asks: GeneratedEval | None,
        room: int,
        max_new_tokens: int | None,
    ) -> None:
        self.encoder, self.readers, self.asks = encoder, readers, asks
        self.room, self.max_new_tokens = room, max_new_tokens
        self.knows_only_chats = False

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.encoder, self.room, self.max_new_tokens)

    def to_score(self, source: Source, rows: Any) -> Any:
        if not (self.asks and len(rows)):
            return rows
        findings = Findings()
        rows = self.asks.asking(
            source.name, rows, self.prompter.questions(source, rows, self.readers[source], findings)
        )
        for warning in findings.warnings():
            log.warning(f"{source.name}: {warning}")
        return rows

    def _writer(self, model: Any, settings: dict[str, Any] | None) -> Writer:
        """It also stops where a turn or a text ends, which a model that is not trained here may not know."""
        encoder, tokenizer = self.encoder, self.encoder.tokenizer
        ends = [encoder.template.ending.token] if encoder.has_own_template else []
        learned = Surroundings.current().learned.get("stops", ())
        stops = [*stops_of(model), *learned, *tokenizer.convert_tokens_to_ids([*ends, tokenizer.eos_token])]
        return Writer(model, tokenizer, self.prompter.most, settings, list(dict.fromkeys(stops)))

    def _prompts(self, records: Sequence[Record], findings: Findings) -> list[Prompt]:
        read = self.encoder.read
        if self.knows_only_chats and not read.text:  # A bare prompt is then a user's turn.
            read = replace(read, as_chat=True, separator=None)
        if read.text and column_name(read.text) not in records[0][1]:
            read = replace(read, text=None, as_chat=self.knows_only_chats, separator=None)
        return self.prompter.prompts(records, findings, read)

    def set_up(
        self,
        model: Any,
        settings: dict[str, Any] | None,
        known: Collection[str],
        counts: Mapping[Source, Counter[str]],
        scored: Sequence[Any] = (),
    ) -> AnswerPredictor | None:
        """Once the model knows its end tokens. `counts` are those of the training sets."""
        if self.asks:
            self.asks.use(self._writer(model, settings), scored)
        around = Surroundings.current()
        around.note("answers", form := self._form_of(counts) if counts else around.learned.get("answers", {}))
        around.note("stops", stops_of(model))
        if not around.predicts:
            return None
        self.knows_only_chats, self.prompter.like = form.get("only chats", False), form.get("like", {})
        return AnswerPredictor(known, self._writer(model, settings), self._prompts)

    def _form_of(self, counts: Mapping[Source, Counter[str]]) -> dict[str, Any]:
        """An answer's column, and any space at its start, decide what goes between it and its prompt."""
        total, like = sum(counts.values(), Counter()), {}
        for source in counts:
            if counts[source][PAIRS] and source.first and source in self.readers:
                column = self.readers[source].columns(source.first)[-1]
                like[str(column)] = " x" if str(source.first[1][column])[:1].isspace() else "x"
        return {"only chats": bool(total[CHATS] and not total[PAIRS]), "like": like}
