"""Scores generated texts against their references: BLEU and chrF by sacrebleu, ROUGE by rouge-score, and exact match.

The default tokenizers of those libraries are made for English. If the references are in another writing system, this
module chooses tokenizers that can handle it.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any, Literal

from ..errors import SurestepError, require

ROUGE_TYPES = ("rouge1", "rouge2", "rougeL")
# The scripts that put no spaces between words: Thai, Lao, Japanese and Chinese.
_UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")


def detect_script(texts: Iterable[str]) -> Literal["latin", "unspaced", "other"]:
    """Return the writing system of most letters in `texts`. "unspaced" is one without spaces between its words."""
    letters = "".join(filter(str.isalpha, "".join(texts)))
    if 2 * len(_UNSPACED_LETTER.findall(letters)) > len(letters):
        return "unspaced"
    if 2 * len(re.findall("[A-Za-z]", letters)) < len(letters):
        return "other"
    return "latin"


class TextScores:
    """Computes all the metrics of generated texts.

    `answer_pattern` is a regular expression for the part of a text that exact match compares. Without one, the whole
    text is compared. A generated text that lacks the pattern is wrong. A reference that lacks it is the answer itself.
    """

    def __init__(self, answer_pattern: str | None) -> None:
        # These are optional dependencies. If one is missing, the error says to install the "scores" extra.
        require("sacrebleu", "scores")
        require("rouge_score", "scores")
        try:
            self.pattern = re.compile(answer_pattern) if answer_pattern else None
        except re.error as error:
            raise SurestepError(
                f'answer_pattern is "{answer_pattern}", which is not a valid regular expression: {error}.'
            ) from None

    def __call__(self, texts: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
        """Return the metrics of `texts`. If a text has several references, ROUGE and exact match use the best."""
        from rouge_score.rouge_scorer import RougeScorer
        from rouge_score.tokenizers import DefaultTokenizer
        from sacrebleu.metrics import BLEU, CHRF

        script = detect_script(alternatives[0] for alternatives in references)
        bleu = BLEU(tokenize="char" if script == "unspaced" else None, force=True)
        rouge = RougeScorer(ROUGE_TYPES, tokenizer=DefaultTokenizer() if script == "latin" else _UnicodeTokenizer())

        rouge_scores = []
        exact_matches = []
        for text, alternatives in zip(texts, references, strict=True):
            rouge_scores.append(rouge.score_multi(alternatives, text))
            exact_matches.append(self.extract_answer(text) in set(map(self._gold_answer, alternatives)))

        # sacrebleu takes all first references, then all second ones, and so on, with None where a text has fewer.
        reference_columns: list[Any] = list(zip_longest(*references))
        return {
            "bleu": bleu.corpus_score(texts, reference_columns).score,
            "chrf": CHRF().corpus_score(texts, reference_columns).score,
            **{name: fmean(scores[name].fmeasure for scores in rouge_scores) for name in ROUGE_TYPES},
            "exact_match": fmean(exact_matches),
        }

    def _gold_answer(self, reference: str) -> str:
        answer = self.extract_answer(reference)
        return reference.strip() if answer is None else answer

    def extract_answer(self, text: str) -> str | None:
        """Return the part of `text` that exact match compares, or None if the pattern does not match.

        That part is the pattern's last match, or the first group of that match if the pattern has groups.
        """
        if not self.pattern:
            return text.strip()
        matches = list(self.pattern.finditer(text))
        if not matches:
            return None
        answer = matches[-1][1 if self.pattern.groups else 0]
        return (answer or "").strip()


class _UnicodeTokenizer:
    """A tokenizer for ROUGE that keeps the letters of every script. rouge-score's own keeps only a to z."""

    def tokenize(self, text: str) -> list[str]:
        from sacrebleu.tokenizers.tokenizer_intl import TokenizerV14International

        spaced = _UNSPACED_LETTER.sub(r" \g<0> ", text.lower())
        words = TokenizerV14International()(spaced).split()
        return [word for word in words if any(map(str.isalnum, word))]
