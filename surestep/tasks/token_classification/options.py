"""The options of the `token_classification` task, beyond those that base.py declares for several tasks."""

from dataclasses import dataclass
from typing import Annotated

from ..base import SmoothingOptions, TaskOptions
from ..classification.options import LabelOptions


@dataclass(frozen=True, kw_only=True)
class TokenClassificationOptions(LabelOptions, SmoothingOptions, TaskOptions):
    """The options of `token_classification`."""

    text_column: Annotated[str | None, "The column of the words. Unnamed CoNLL columns go by number."] = None
    label_column: Annotated[str | None, "The column of the tags. Unnamed CoNLL columns go by number."] = None
