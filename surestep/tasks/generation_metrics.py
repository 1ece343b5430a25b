"""The metric behind `eval_generate`: the model answers the prompts of a dataset, and its answers are scored.

A prompt with its reference answer is called a question. All questions are listed when the datasets are built, and
each example carries the id of its question through the batch. The evaluation's forward passes only collect those
ids. The answers are generated afterwards, when all ranks compute the metrics together.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..callbacks import Callback
from ..errors import SurestepError
from ..extension import named_sets
from ..messages import WrappedLogger
from ..user_types import Batch, Dataset, Example, ModelOutput
from .base import GeneratedEvalOptions
from .generate import Prompt, TextGenerator
from .readers.source import DataSource
from .text.datasets import TokenDataset
from .text.token_cache import TokenizedExample
from .text_scores import TextScores, detect_script

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)

QUESTION_IDS = "questions"  # The key under which a batch has the id of each example's question.
NO_QUESTION = -1  # The id of an example that has none.
_BARE_ANSWER_WORDS = 3  # A set's references are bare answers if most of them have no more words than this.


class Question(NamedTuple):
    """A prompt, and the answer that the data gives for it."""

    place: str  # The file and line of its record.
    # A key for the source text (the model's input) before any truncation. Questions with the same `source` are answered
    # once, and that answer is scored against all their references.
    source: Hashable
    prompt: Prompt
    reference: str
    reference_tokens: int  # The length of the reference, in tokens.


@dataclass(slots=True)
class ExampleWithQuestion(TokenizedExample):
    """A tokenized example that knows the id of its question."""

    question_id: int = NO_QUESTION


class DatasetWithQuestions(TokenDataset):
    """A view of a validation or test set, whose examples carry the ids of their questions."""

    def __init__(self, dataset: TokenDataset, question_ids: list[int]) -> None:
        self.dataset = dataset
        self.question_ids = question_ids
        self.cache = dataset.cache
        self.indices = dataset.indices
        self.lengths = dataset.lengths
        self.fingerprint = dataset.fingerprint

    @property
    def counts(self) -> dict[str, int]:
        return self.dataset.counts

    def __getitem__(self, index: int) -> ExampleWithQuestion:
        example = self.dataset[index]
        return ExampleWithQuestion(example.ids, example.loss_mask, example.task_value, self.question_ids[index])


def collate_with_questions(examples: list[Example], collate: Callable[[list[Example]], Batch]) -> Batch:
    """Call `collate`, and add the question ids to the batch if the examples have them."""
    batch = collate(examples)
    if isinstance(examples[0], ExampleWithQuestion):
        batch[QUESTION_IDS] = torch.tensor([example.question_id for example in examples])
    return batch


class GeneratedEval(Callback):
    """Holds the questions of all validation and test sets, and computes the metrics of their answers.

    A task calls `add_questions` for each set, and then `set_generator`. It gives the Trainer this object as a
    callback, and `(collect, compute)` as a metric: `collect` runs on each batch, and `compute` on the joined results.
    """

    generator: TextGenerator
    trainer: "Trainer"

    def __init__(self, answer_pattern: str | None, has_given_limit: bool) -> None:
        self._has_given_limit = has_given_limit  # Whether the user has set `max_new_tokens`.
        self._has_warned_of_cut_answers = False
        self.scores = TextScores(answer_pattern)
        self.questions: list[Question] = []  # A question's id is its index here.

    def add_questions(
        self, source: DataSource, dataset: TokenDataset, questions: Iterable[Question | None]
    ) -> TokenDataset:
        """Register a question, or None, for each example of a dataset that comes from `source`.

        Returns a view of the dataset whose examples carry the ids of their questions.
        """
        first_id = len(self.questions)
        question_ids = []
        for question in questions:
            if question:
                question_ids.append(len(self.questions))
                self.questions.append(question)
            else:
                question_ids.append(NO_QUESTION)
        if len(dataset):
            self._check_questions(source, self.questions[first_id:])
        return DatasetWithQuestions(dataset, question_ids)

    def _check_questions(self, source: DataSource, questions: list[Question]) -> None:
        name = source.name
        if not questions:
            raise SurestepError(
                f"eval_generate needs prompts with their answers, but {name} has none. Give data with prompt and "
                "completion columns or with chats, or remove eval_generate."
            )
        self._check_pattern(questions, is_training_data=source.option == "train_data")
        script = detect_script(question.reference for question in questions)
        if script != "latin":
            effect = (
                "BLEU and ROUGE are computed on characters instead of words"
                if script == "unspaced"
                else "ROUGE keeps non-Latin letters instead of dropping them"
            )
            log.info(f"{name} is mostly in a non-Latin script, so {effect}.")

    def _check_pattern(self, questions: list[Question], is_training_data: bool) -> None:
        """Refuse a reference in which `answer_pattern` finds nothing, unless it is a bare answer such as "11".

        Training data has no bare answers, since a model that learned from them would never write the pattern.
        """
        unmatched = [question for question in questions if self.scores.extract_answer(question.reference) is None]
        word_counts = [len(question.reference.split()) for question in unmatched]
        is_set_of_bare_answers = len(unmatched) == len(questions) and median(word_counts) <= _BARE_ANSWER_WORDS
        for question, word_count in zip(unmatched, word_counts, strict=True):
            is_bare = word_count == 1 or (is_set_of_bare_answers and "\n" not in question.reference)
            if is_training_data or not is_bare:
                raise SurestepError(
                    f"{question.place}: answer_pattern finds nothing in the answer, which ends with "
                    f"{question.reference[-60:]!r}. Correct the pattern, or write the answer so that the pattern "
                    "matches it."
                )

    def set_generator(self, generator: TextGenerator, eval_datasets: Sequence[Dataset]) -> None:
        """Set the generator. This is a separate step, since a task learns its stop tokens from the tokenized data."""
        self.generator = generator
        if not any(map(named_sets, eval_datasets)):
            log.warning("eval_generate is not used, since there is no validation or test set.")
        if not self._has_given_limit:
            lengths = [question.reference_tokens for question in self.questions]
            generator.max_new_tokens = max([generator.max_new_tokens, *lengths])
        too_long = [
            question
            for question in self.questions
            if question.reference_tokens > generator.answer_limit(question.prompt)
        ]
        if too_long:
            log.warning(
                f"{len(too_long):,} of {len(self.questions):,} reference answers are longer than a generated answer "
                f"may be. The first is at {too_long[0].place}, with {too_long[0].reference_tokens} tokens. Set "
                "max_new_tokens to at least that."
            )

    def on_setup(self, trainer: "Trainer") -> None:
        self.trainer = trainer

    def on_train_start(self, trainer: "Trainer") -> None:
        if self.questions:
            with trainer.evaluating():
                self.generator.check_settings(trainer, self.questions[0].prompt)

    def collect(self, output: ModelOutput, batch: Batch) -> torch.Tensor:
        """Return the question id of each example in an evaluation's batch."""
        if QUESTION_IDS in batch:
            return batch[QUESTION_IDS]
        return torch.full((len(batch["input_ids"]),), NO_QUESTION)

    def compute(self, question_ids: torch.Tensor) -> dict[str, float]:
        """Answer the questions with these ids, and return the metrics. All ranks call this together."""
        by_source: dict[Hashable, list[Question]] = {}
        for question_id in question_ids[question_ids != NO_QUESTION].tolist():
            question = self.questions[question_id]
            by_source.setdefault(question.source, []).append(question)
        if not by_source:
            return {}

        answers = self.generator(self.trainer, [group[0].prompt for group in by_source.values()])
        cut_count = sum(answer.is_truncated for answer in answers)
        is_before_training = self.trainer.runtime.is_training and not self.trainer.train_state["step"]
        if cut_count and not (self._has_warned_of_cut_answers or is_before_training):
            self._has_warned_of_cut_answers = True
            log.warning(f"{cut_count:,} of {len(answers):,} {self.generator.describe_cut_answers()}")
        texts = [answer.text for answer in answers]
        references = [[question.reference for question in group] for group in by_source.values()]
        return self.trainer.runtime.on_rank0(lambda: self.scores(texts, references))


def create_generated_eval(options: GeneratedEvalOptions, is_predict: bool) -> GeneratedEval | None:
    """Return the metric if `eval_generate` is set. Otherwise return None, and report options that need it."""
    if options.eval_generate:
        return GeneratedEval(options.answer_pattern, has_given_limit=options.max_new_tokens is not None)
    if not is_predict:
        if options.answer_pattern:
            raise SurestepError(
                "answer_pattern applies only to generated answers. Give --eval_generate too, or remove answer_pattern."
            )
        if options.max_new_tokens or options.generation_kwargs:
            log.info(
                "max_new_tokens and generation_kwargs are not used, since they apply only to eval_generate and predict."
            )
    return None
