"""The `classification` task, which trains a model to give a text or a pair one class, several labels, or a score.

This file has its options, and imports quickly for `--help`. The set-up is in task.py.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator

from ...config.types import ListOf, PositiveFloat, normalize_choice
from .. import Task
from ..base import SmoothingOptions, TaskOptions, TruncationOptions, task_function

# The value of the `problem` option for each of transformers' values of `problem_type`.
PROBLEM_BY_TRANSFORMERS_NAME = {
    "single_label_classification": "single_label",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}


def _parse_class_weights(value: object) -> object:
    """Turn the labels in a mapping of weights into texts. YAML reads a label such as 1 or true as another type."""
    if isinstance(value, dict):
        return {str(name).lower() if isinstance(name, bool) else str(name): weight for name, weight in value.items()}
    if value not in (None, "balanced"):
        raise ValueError("should be balanced, or weights by label, such as {spam: 5}")
    return value


@dataclass(frozen=True, kw_only=True)
class ClassificationOptions(SmoothingOptions, TruncationOptions, TaskOptions):
    """The options of `classification`."""

    text_column: Annotated[ListOf[str] | None, "The column of the text, or the two of a pair."] = None
    label_column: Annotated[str | None, "The column of the label."] = None
    problem: Annotated[
        Literal["auto", "single_label", "regression", "multi_label"],
        normalize_choice(**PROBLEM_BY_TRANSFORMERS_NAME),
        "single_label, regression or multi_label. auto goes by the labels.",
    ] = "auto"
    class_weights: Annotated[
        Literal["balanced"] | dict[str, PositiveFloat] | None,
        BeforeValidator(_parse_class_weights),
        "balanced, or weights by label, such as {spam: 5}. Others keep 1.",
    ] = None


@task_function(ClassificationOptions)
def classification(options: ClassificationOptions) -> Task:
    """Return the task of training a text classifier. Each field of `ClassificationOptions` is a keyword argument."""
    from .task import ClassificationBuilder

    return ClassificationBuilder.build_from_options(options)
