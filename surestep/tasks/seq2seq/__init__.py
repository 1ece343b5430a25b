"""The `seq2seq` task, which trains an encoder-decoder model such as T5 or BART to turn one text into another.

This file has its options, and imports quickly for `--help`. The set-up is in task.py.
"""

from dataclasses import dataclass
from typing import Annotated

from ...config.types import PositiveInt
from .. import Task
from ..base import GeneratedEvalOptions, SmoothingOptions, TaskOptions, TruncationOptions, task_function


@dataclass(frozen=True, kw_only=True)
class Seq2SeqOptions(GeneratedEvalOptions, SmoothingOptions, TruncationOptions, TaskOptions):
    """The options of `seq2seq`."""

    source_column: Annotated[str | None, "The column that is read."] = None
    target_column: Annotated[str | None, "The column that is to be written."] = None
    prefix: Annotated[str | None, "Goes before each source, such as 'summarize: '. Default: an export's own."] = None
    source_lang: Annotated[str | None, "For mBART and NLLB: the source's language, such as eng_Latn."] = None
    target_lang: Annotated[str | None, "For mBART and NLLB: the target's language."] = None
    max_length: Annotated[PositiveInt | None, "Tokens of a source. Default: up to 1024."] = None
    max_target_length: Annotated[PositiveInt | None, "Tokens of a target. Default: up to 256."] = None


@task_function(Seq2SeqOptions)
def seq2seq(options: Seq2SeqOptions) -> Task:
    """Return the task of training an encoder-decoder model. Each field of `Seq2SeqOptions` is a keyword argument."""
    from .task import Seq2SeqBuilder

    return Seq2SeqBuilder.build_from_options(options)
