"""The options of the `classification` task, beyond those that base.py declares for several tasks."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator

from ...config.types import ListOf, PositiveFloat, normalize_choice
from ..base import SmoothingOptions, TaskOptions, TruncationOptions

# The value of the `problem` option for each of transformers' values of `problem_type`.
PROBLEM_BY_TRANSFORMERS_NAME = {
    "single_label_classification": "single_label",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}


def _parse_class_weights(value: object) -> object:
    """Turn the keys of a mapping of weights into strings. YAML reads a label such as 1 or true as an int or a bool."""
    if isinstance(value, dict):
        return {str(name).lower() if isinstance(name, bool) else str(name): weight for name, weight in value.items()}
    if value not in (None, "balanced"):
        raise ValueError("should be balanced, or weights by label, such as {spam: 5}")
    return value


def _unwrap_single_name(value: object) -> object:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """How the labels of a classifier or the tags of a tagger are checked."""

    exact_labels: Annotated[bool, "Accept labels that look like typing mistakes, such as Refund beside refund."] = False


@dataclass(frozen=True, kw_only=True)
class ClassificationOptions(LabelOptions, SmoothingOptions, TruncationOptions, TaskOptions):
    """The options of `classification`."""

    text_column: Annotated[ListOf[str] | None, "The column of the text, or the two columns of a pair of texts."] = None
    label_column: Annotated[
        str | list[str] | None,
        BeforeValidator(_unwrap_single_name),
        "The column of the label, or a 0/1 column for each label.",
    ] = None
    problem: Annotated[
        Literal["auto", "single_label", "regression", "multi_label"],
        normalize_choice(**PROBLEM_BY_TRANSFORMERS_NAME),
        "The kind of problem. auto infers it from the labels.",
    ] = "auto"
    decimal_mark: Annotated[
        Literal["auto", "point", "comma"],
        normalize_choice(**{".": "point", ",": "comma"}),
        "The decimal mark in regression targets such as 1,250. auto infers it from the rest of the column.",
    ] = "auto"
    class_weights: Annotated[
        Literal["balanced"] | dict[str, PositiveFloat] | None,
        BeforeValidator(_parse_class_weights),
        "The labels' weights in the loss, as in {spam: 5}, where the others have 1. balanced uses inverse frequencies.",
    ] = None
