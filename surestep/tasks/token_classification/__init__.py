"""The `token_classification` task, which trains a model to give each word a tag, as for named entities.

This file has its options, and imports quickly for `--help`. The set-up is in task.py.
"""

from dataclasses import dataclass
from typing import Annotated

from .. import Task
from ..base import SmoothingOptions, TaskOptions, task_function


@dataclass(frozen=True, kw_only=True)
class TokenClassificationOptions(SmoothingOptions, TaskOptions):
    """The options of `token_classification`."""

    text_column: Annotated[str | None, "The column of the words. In a CoNLL file, its number."] = None
    label_column: Annotated[str | None, "The column of the tags. In a CoNLL file, its number."] = None


@task_function(TokenClassificationOptions)
def token_classification(options: TokenClassificationOptions) -> Task:
    """Return the task of training a tagger. Each field of `TokenClassificationOptions` is a keyword argument."""
    from .task import TokenClassificationBuilder

    return TokenClassificationBuilder.build_from_options(options)
