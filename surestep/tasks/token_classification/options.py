"""The options of the `token_classification` task, beyond those that base.py declares for several tasks."""

from dataclasses import dataclass
from typing import Annotated

from ..base import SmoothingOptions, TaskOptions
from ..classification.options import LabelOptions


@dataclass(frozen=True, kw_only=True)
class TokenClassificationOptions(LabelOptions, SmoothingOptions, TaskOptions):
    """The options of `token_classification`."""

    text_column: Annotated[str | None, "The column of the words, or its number in a CoNLL file."] = None
    label_column: Annotated[str | None, "The column of the tags, or its number in a CoNLL file."] = None
