"""BLEU and chrF by sacrebleu, ROUGE by rouge-score, and exact match."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from ...errors import SurestepError, require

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
