"""`eval_generate`: a metric that has the model answer a set's prompts, and scores the answers.

The eval pass only collects which prompts it has met. They are answered when all ranks compute the figures together.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...callbacks import Callback
from ...data.datasets import named_sets
from ...errors import SurestepError
from ...messages import WrappedLogger
from ..readers.findings import Findings
from ..readers.records import Record
from ..text.examples import Rows
from ..text.token_store import Encoded
from .predictor import Predictor
from .text_scores import TextScores, script_of
from .writer import Prompt, Writer

if TYPE_CHECKING:
    from ...engine import Trainer

log = WrappedLogger(__name__)

QUESTIONS = "questions"  # A batch's key for each example's number among them.
NONE = -1


class Question(NamedTuple):
    place: str
    source: Any  # Those with the same one are one question with several references.
    prompt: Prompt
    reference: str
    reference_tokens: int


@dataclass(slots=True)
class Asked(Encoded):
    question: int = NONE


class AskedRows(Rows):
    def __init__(self, rows: Rows, numbers: list[int]) -> None:
        self.rows, self.numbers = rows, numbers
        self.store, self.indices, self.lengths, self.fingerprint = (
            rows.store,
            rows.indices,
            rows.lengths,
            rows.fingerprint,
        )

    @property
    def counts(self) -> dict[str, int]:
        return self.rows.counts

    def __getitem__(self, index: int) -> Asked:
        example = self.rows[index]
        return Asked(example.ids, example.marks, example.label, self.numbers[index])


def with_questions(examples: list[Any], collate: Callable[[list[Any]], dict[str, Any]]) -> dict[str, Any]:
    if not isinstance(examples[0], Asked):
        return collate(examples)
    return collate(examples) | {QUESTIONS: torch.tensor([example.question for example in examples])}


class GeneratedEval(Callback):
    """Owns the questions of all sets."""

    def __init__(self, answer_pattern: str | None) -> None:
        self.scores = TextScores(answer_pattern)
        self.questions: list[Question] = []
        self.writer: Writer  # The task gives it, once it knows at which tokens the model stops.

    def asking(self, name: str, rows: Rows, questions: Iterable[Question | None]) -> Rows:
        """`rows` with a question or None for each."""
        numbers, first = [], len(self.questions)
        for question in questions:
            numbers.append(len(self.questions) if question else NONE)
            self.questions += [question] if question else []
        asked = self.questions[first:]
        if len(rows) and not asked:
            raise SurestepError(
                f"eval_generate needs prompts with their answers, but {name} has none. Give it such columns or "
                "chats, or drop the option."
            )
        if unmatched := next((each for each in asked if self.scores.answer_in(each.reference) is None), None):
            raise SurestepError(
                f"{unmatched.place}: answer_pattern finds nothing in the answer, which ends with "
                f"{unmatched.reference[-60:]!r}. Correct the pattern or the record."
            )
        if asked and (script := script_of([[each.reference] for each in asked])) != "latin":
            way = "BLEU and ROUGE go by characters" if script == "unspaced" else "ROUGE keeps all its letters"
            log.info(f"{name} is mostly in another script than Latin, so {way}.")
        return AskedRows(rows, numbers)

    def use(self, writer: Writer, datasets: Sequence[Any]) -> None:
        self.writer = writer
        if not any(map(named_sets, datasets)):
            log.warning("eval_generate is not used, since there is no validation or test set.")
        if longer := [each.place for each in self.questions if each.reference_tokens > writer.most]:
            log.warning(
                f"{len(longer):,} of {len(self.questions):,} references are longer than the {writer.most} tokens that "
                f"an answer may have (first at {longer[0]}). Raise max_new_tokens."
            )

    def on_setup(self, trainer: "Trainer") -> None:
        self.trainer = trainer

    def on_train_start(self, trainer: "Trainer") -> None:
        if self.questions:
            with trainer.evaluating():
                self.writer.try_out(trainer, self.questions[0].prompt)

    def collect(self, output: Any, batch: dict[str, Any]) -> torch.Tensor:
        return batch[QUESTIONS] if QUESTIONS in batch else torch.full((len(batch["input_ids"]),), NONE)

    def compute(self, numbers: torch.Tensor) -> dict[str, float]:
        by_source: dict[Any, list[Question]] = {}
        for number in numbers[numbers != NONE].tolist():
            by_source.setdefault(self.questions[number].source, []).append(self.questions[number])
        if not by_source:
            return {}
        written = [text for text, _ in self.writer(self.trainer, [each[0].prompt for each in by_source.values()])]
        references = [[question.reference for question in each] for each in by_source.values()]
        return self.trainer.run.ranks.on_rank0(lambda: self.scores(written, references))


def generated_eval(is_on: bool, answer_pattern: str | None, of_writing: Sequence[Any], predicts: bool) -> Any:
    """None unless it `is_on`. `of_writing` are the values of max_new_tokens and generation_kwargs."""
    if answer_pattern and not is_on and not predicts:
        raise SurestepError("answer_pattern is for generated answers. Give --eval_generate too, or drop it.")
    if any(of_writing) and not (is_on or predicts):
        log.info("max_new_tokens and generation_kwargs are for eval_generate and predict, and neither is given.")
    return GeneratedEval(answer_pattern) if is_on else None


class AnswerPredictor(Predictor):
    def __init__(self, known: Collection[str], writer: Writer, prompts_of: Callable[..., list[Prompt]]) -> None:
        """`prompts_of` takes records and findings."""
        super().__init__(known)
        self.writer, self.prompts_of = writer, prompts_of
        self._has_begun = False

    def look_at(self, record: Record) -> None:
        self.prompts_of([record], Findings())

    def __call__(self, trainer: "Trainer", records: Sequence[Record]) -> list[dict[str, Any]]:
        prompts, writer = self.prompts_of(records, self.findings), self.writer
        if not self._has_begun:
            self._has_begun = True
            log.info(f"The first prompt, as the model sees it: {writer.tokenizer.decode(prompts[0])[-500:]!r}")
            writer.try_out(trainer, prompts[0])
        answers = writer(trainer, prompts)
        for (place, _), (_, is_cut) in zip(records, answers, strict=True):
            if is_cut:
                self.findings.note(place, f"answers are cut off after {writer.most} tokens. Raise max_new_tokens.")
        return [{"prediction": text} for text, _ in answers]
