"""`eval_generate`: a metric that has the model answer a set's prompts, and scores the answers.

The eval pass only collects which prompts it has met. They are answered when all ranks compute the figures together.

BLEU and chrF by sacrebleu, ROUGE by rouge-score, and exact match.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..callbacks import Callback
from ..data.datasets import named_sets
from ..errors import SurestepError, require
from ..messages import WrappedLogger
from .generate import Prompt, TextGenerator
from .predict import Predictor
from .readers.records import DataWarnings, Record
from .text.datasets import TokenDataset
from .text.token_cache import Encoded

log = WrappedLogger(__name__)


ROUGES = ("rouge1", "rouge2", "rougeL")
_WITHOUT_SPACES = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese.


class _AnyWords:
    """rouge-score's own tokenizer drops every letter but a to z."""

    def tokenize(self, text: str) -> list[str]:
        from sacrebleu.tokenizers.tokenizer_intl import TokenizerV14International

        apart = TokenizerV14International()(re.sub(f"[{_WITHOUT_SPACES}]", r" \g<0> ", text.lower()))
        return [word for word in apart.split() if any(map(str.isalnum, word))]


def script_of(references: Sequence[Sequence[str]]) -> str:
    """Of most letters: "latin", "unspaced" or "other"."""
    letters = "".join(filter(str.isalpha, "".join(each[0] for each in references)))
    if 2 * len(re.findall(f"[{_WITHOUT_SPACES}]", letters)) > len(letters):
        return "unspaced"
    return "other" if 2 * len(re.findall("[A-Za-z]", letters)) < len(letters) else "latin"


class TextScores:
    def __init__(self, answer_pattern: str | None) -> None:
        require("sacrebleu", "scores")
        require("rouge_score", "scores")
        try:
            self.pattern = re.compile(answer_pattern) if answer_pattern else None
        except re.error as error:
            raise SurestepError(
                f'answer_pattern is "{answer_pattern}", which is no regular expression: {error}.'
            ) from None

    def answer_in(self, text: str) -> str | None:
        """The first group of the pattern's last match, or all of that match."""
        if not self.pattern:
            return text.strip()
        found = list(self.pattern.finditer(text))
        return (found[-1][min(1, self.pattern.groups)] or "").strip() if found else None

    def __call__(self, written: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
        """Each text has one reference or more. ROUGE and exact match take the best of those."""
        from rouge_score.rouge_scorer import RougeScorer
        from rouge_score.tokenizers import DefaultTokenizer
        from sacrebleu.metrics import BLEU, CHRF

        script, pairs = script_of(references), list(zip(written, references, strict=True))
        columns: Any = list(zip_longest(*references))  # None stands where a text has fewer.
        bleu = BLEU(tokenize="char" if script == "unspaced" else None, force=True)
        rouge = RougeScorer(ROUGES, tokenizer=DefaultTokenizer() if script == "latin" else _AnyWords())
        rouges = [rouge.score_multi(wanted, text) for text, wanted in pairs]
        return {
            "bleu": bleu.corpus_score(written, columns).score,
            "chrf": CHRF().corpus_score(written, columns).score,
            **{name: fmean(each[name].fmeasure for each in rouges) for name in ROUGES},
            "exact_match": fmean(self.answer_in(text) in map(self.answer_in, wanted) for text, wanted in pairs),
        }


if TYPE_CHECKING:
    from ..engine import Trainer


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


class AskedRows(TokenDataset):
    def __init__(self, rows: TokenDataset, numbers: list[int]) -> None:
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
        self.writer: TextGenerator  # The task gives it, once it knows at which tokens the model stops.

    def asking(self, name: str, rows: TokenDataset, questions: Iterable[Question | None]) -> TokenDataset:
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

    def use(self, writer: TextGenerator, datasets: Sequence[Any]) -> None:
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
    def __init__(self, known: Collection[str], writer: TextGenerator, prompts_of: Callable[..., list[Prompt]]) -> None:
        """`prompts_of` takes records and findings."""
        super().__init__(known)
        self.writer, self.prompts_of = writer, prompts_of
        self._has_begun = False

    def look_at(self, record: Record) -> None:
        self.prompts_of([record], DataWarnings())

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
