"""Shows what a language model writes: after each eval for `sample_prompts`, and else when its run is over.

Sets a language model up for `eval_generate` and `--predict`.

A record's prompt and its last answer, for generated eval and predictions. They are tokenized as in training.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...callbacks import Callback
from ...data.datasets import named_sets
from ...errors import SurestepError
from ...messages import WrappedLogger
from ..context import TaskContext
from ..generate import Prompt, TextGenerator
from ..generation_metrics import AnswerPredictor, GeneratedEval, Question
from ..readers.records import DataWarnings, Record, column_name, is_filled
from ..readers.source import Source
from ..text.datasets import TokenDataset, records_at
from ..text.template import TemplateRefuses
from ..text.token_cache import Encoded
from ..text.turns import Chat, Turn
from .encoder import CHATS, PAIRS, SAME_RECORD, LanguageEncoder
from .formats import INSTRUCTIONS, PAIR_COLUMNS, Content, TextRecordReader, Texts, usual_forms
from .model import stops_of

log = WrappedLogger(__name__)


_SOME_ANSWER = "x"


def _last_answer(example: Encoded) -> tuple[list[int], list[int]]:
    """The tokens before the last stretch that is trained on, and those of it."""
    marked = np.flatnonzero(example.marks)
    if not len(marked):
        return example.ids.tolist(), []
    start = np.flatnonzero(example.marks[: marked[-1]] == 0).max(initial=-1) + 1
    return example.ids[:start].tolist(), example.ids[start : marked[-1] + 1].tolist()


class Prompter:
    def __init__(self, encoder: LanguageEncoder, room: int, max_new_tokens: int | None) -> None:
        """The model reads at most `room` tokens."""
        self.encoder, self.most = encoder, max_new_tokens or min(256, room // 2)
        self.longest = room - self.most
        if self.longest < 1:
            raise SurestepError(f"max_new_tokens is {self.most}, but the model reads at most {room} tokens. Lower it.")
        self.like: dict[str, Any] = {}  # By their columns, answers that start as the trained ones did.

    def _parts(self, place: str, content: Content, findings: DataWarnings) -> tuple[list[int], list[int]]:
        if isinstance(content, Texts) and len(content.parts) == 1:
            return self.encoder.started(self.encoder.tokens([text := content.parts[0][0]])[text]), []
        return _last_answer(self.encoder.uncut(lambda *_: content, findings).encode([(place, {})])[-1])

    def _fitting(self, place: str, prompt: list[int], findings: DataWarnings) -> Prompt:
        if len(prompt) > self.longest:
            findings.note(
                place,
                f"prompts are cut to their last {self.longest} tokens, so that the model has room for an answer of "
                f"{self.most}. Lower max_new_tokens to keep more.",
            )
        return tuple(prompt[-self.longest :])

    def questions(
        self, source: Source, rows: Any, read: TextRecordReader, findings: DataWarnings
    ) -> Iterator[Question | None]:
        """One for each row. Of a chat that is several examples, the last has it."""
        if not isinstance(rows, TokenDataset):  # Running text.
            return
        of_rows = np.cumsum(rows.store.rows[:, 2] != SAME_RECORD)[rows.indices] - 1
        numbers, sizes = np.unique(of_rows, return_counts=True)
        for record, size in zip(records_at(source, numbers.tolist()), sizes.tolist(), strict=True):
            yield from [None] * (size - 1)
            yield self._question(record, read(record, DataWarnings()), findings)

    def _question(self, record: Record, content: Content, findings: DataWarnings) -> Question | None:
        place, tokenizer = record[0], self.encoder.tokenizer
        prompt, answer = self._parts(place, content, DataWarnings())
        if not (prompt and answer):
            findings.note(place, "records without a prompt and an answer are left out of the generated figures.")
            return None
        if isinstance(content, Texts) and content.is_pair:
            reference = content.parts[-1][0].removesuffix(tokenizer.eos_token)
        else:
            reference = tokenizer.decode(answer[:-1] if isinstance(content, Chat) else answer, skip_special_tokens=True)
        return Question(place, tuple(prompt), self._fitting(place, prompt, findings), reference.strip(), len(answer))

    def _completed(self, record: Record, read: TextRecordReader) -> Record:
        """With some answer, where it has only a prompt."""
        place, values = record
        if read.completion:
            columns = [column_name(read.completion)]
        elif read.text:
            columns = []
        elif forms := usual_forms(tuple(values)):
            columns = list(forms[0][1:])
        else:
            columns = [answer for prompt, answer in INSTRUCTIONS + PAIR_COLUMNS if prompt in values]
            columns = [name for name in columns if name in self.like] or columns
        if not columns or is_filled(values.get(columns[0])):
            return record
        return place, {**values, columns[0]: self.like.get(columns[0], _SOME_ANSWER)}

    def prompts(self, records: Sequence[Record], findings: DataWarnings, read: TextRecordReader) -> list[Prompt]:
        """A chat that ends with the assistant's turn gets that one written again. A single text is continued."""
        prompts = []
        for record in records:
            content = read(self._completed(record, read), DataWarnings())
            if isinstance(content, Chat):
                *before, last = content.turns
                answer = [last] if last.role == "assistant" else [last, Turn("assistant", _SOME_ANSWER)]
                content = replace(content, turns=[*before, *answer[:-1], replace(answer[-1], trained=True)])
            prompt, answer_tokens = self._parts(record[0], content, findings)
            if not (prompt := prompt or answer_tokens):
                raise SurestepError(f"{record[0]}: the prompt is empty. Fill it in, or remove the row.")
            prompts.append(self._fitting(record[0], prompt, findings))
        return prompts


class Answering:
    def __init__(
        self,
        encoder: LanguageEncoder,
        readers: Mapping[Source, TextRecordReader],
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
        findings = DataWarnings()
        rows = self.asks.asking(
            source.name, rows, self.prompter.questions(source, rows, self.readers[source], findings)
        )
        for warning in findings.warnings():
            log.warning(f"{source.name}: {warning}")
        return rows

    def _writer(self, model: Any, settings: dict[str, Any] | None) -> TextGenerator:
        """It also stops where a turn or a text ends, which a model that is not trained here may not know."""
        encoder, tokenizer = self.encoder, self.encoder.tokenizer
        ends = [encoder.template.ending.token] if encoder.has_own_template else []
        learned = TaskContext.current().learned.get("stops", ())
        stops = [*stops_of(model), *learned, *tokenizer.convert_tokens_to_ids([*ends, tokenizer.eos_token])]
        return TextGenerator(model, tokenizer, self.prompter.most, settings, list(dict.fromkeys(stops)))

    def _prompts(self, records: Sequence[Record], findings: DataWarnings) -> list[Prompt]:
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
        context = TaskContext.current()
        context.note("answers", form := self._form_of(counts) if counts else context.learned.get("answers", {}))
        context.note("stops", stops_of(model))
        if not context.predicts:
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


if TYPE_CHECKING:
    from ...engine import Trainer


class ShowSample(Callback):
    def __init__(self, tokens: int, context: int) -> None:
        self.tokens, self.context = tokens, context

    def on_train_end(self, trainer: "Trainer") -> None:
        if not trainer.finished:
            return
        # The prompt of the first validation example, or its first few tokens if all of it is trained on.
        sets = [*named_sets(trainer.val_dataset).values(), *named_sets(trainer.train_dataset).values()]
        example = next(iter(sets[0]))
        example = example[0] if isinstance(example, list) else example
        tokens = example.ids[: int(example.marks.argmax()) if example.marks.argmax() > 1 else 8].tolist()
        ends = {trainer.tokenizer.eos_token_id, *trainer.tokenizer.all_special_ids, *stops_of(trainer.model)}
        # A plain loop, not generate(): the window slides past a short context, and a sharded model needs every
        # rank in every forward pass, so all follow rank 0's draw.
        with trainer.evaluating(), torch.compiler.set_stance("force_eager"):
            for _ in range(self.tokens):
                window = torch.tensor([tokens[-self.context :]], device=trainer.accelerator.device)
                logits = trainer.backend.for_eval(input_ids=window, use_cache=False).logits[0, -1].float()
                likely = logits.nan_to_num().topk(min(40, len(logits)))
                drawn = int(likely.indices[torch.multinomial((likely.values / 0.8).softmax(-1), 1)])
                tokens.append(trainer.run.ranks.gather(drawn)[0])
                if tokens[-1] in ends:
                    break
        text = trainer.tokenizer.decode(tokens, skip_special_tokens=True)
        log.info(f"A sample:\n{text}\n")
        trainer.log({"text": text}, "sample")


def _prompt_text(prompt: str | dict[str, Any], encoder: LanguageEncoder, counts: Counter[str], column: str) -> str:
    """As the training examples begin. A mapping is a record with a chat."""
    if isinstance(prompt, str) and not counts[CHATS]:
        return prompt + (encoder.read.between(prompt, "", column) if counts[PAIRS] else "")
    chat = Chat([Turn("user", prompt)]) if isinstance(prompt, str) else encoder.read.chat("sample_prompts", prompt)
    try:
        return encoder.template.text(chat.turns, encoder.understood(chat), True)
    except TemplateRefuses as error:
        raise SurestepError(f"sample_prompts: the chat template refuses {str(prompt)[:60]}: {error}") from None


class AnswerPrompts:
    """A `sample_fn`. It always takes the likeliest token, so that two evals differ only by their weights."""

    def __init__(
        self,
        prompts: Sequence[Any],
        encoder: LanguageEncoder,
        counts: Counter[str],
        column: str,
        tokens: int,
        room: int,
    ) -> None:
        """`column` is that of the data's completions, and `room` the most tokens that the model reads."""
        if not tokens:
            raise SurestepError("sample_prompts is given, but sample_tokens is 0. Raise it.")
        self.prompts, self.tokens, self.room = prompts, tokens, room
        texts = [_prompt_text(prompt, encoder, counts, column) for prompt in prompts]
        found = encoder.tokens(texts)
        self.ids = [
            found[text] if counts[CHATS] or not isinstance(prompt, str) else encoder.started(found[text])
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        for number, ids in enumerate(self.ids, 1):
            if not 0 < len(ids) < room:
                raise SurestepError(f"sample_prompts: prompt {number} has {len(ids)} tokens. Give 1 to {room - 1}.")

    def __call__(self, trainer: "Trainer") -> dict[str, str]:
        model: Any = trainer.model
        samples = {}
        for number, (prompt, ids) in enumerate(zip(self.prompts, self.ids, strict=True), 1):
            inputs = torch.tensor([ids], device=trainer.accelerator.device)
            with trainer.accelerator.autocast(), torch.compiler.set_stance("force_eager"):
                (written,) = model.generate(
                    input_ids=inputs,
                    attention_mask=torch.ones_like(inputs),
                    max_new_tokens=min(self.tokens, self.room - len(ids)),
                    do_sample=False,
                    use_cache=True,
                    pad_token_id=trainer.tokenizer.eos_token_id,
                    synced_gpus=trainer.backend.shards_model,  # Every rank must join each forward pass.
                )
            answer = trainer.tokenizer.decode(written[len(ids) :])
            shown = prompt if isinstance(prompt, str) else trainer.tokenizer.decode(ids)[-200:]
            log.info(f"Prompt {number}: {shown}\nAnswer {number}: {answer}")
            samples[f"prompt_{number}"] = f"{shown}\n\n{answer}"
        return samples
