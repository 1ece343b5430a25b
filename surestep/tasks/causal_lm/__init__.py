"""The `causal_lm` task, which trains a language model on running text, prompts with completions, or chats.

This file has its options, and imports quickly for `--help`. The set-up is in task.py.
"""

from dataclasses import dataclass
from typing import Annotated

from ...config.types import VERBATIM, NonNegativeInt, PositiveInt, Ratio, TextList
from .. import Task
from ..base import DATA_PARAMETERS, GeneratedEvalOptions, LanguageModelOptions, task_function


@dataclass(frozen=True, kw_only=True)
class CausalLMOptions(GeneratedEvalOptions, LanguageModelOptions):
    """The options of `causal_lm`."""

    model: Annotated[
        str | None, "A model or adapter, by Hub name or folder. Default: a small GPT over the data's characters."
    ] = None
    max_length: Annotated[
        PositiveInt | None,
        "Tokens in one example. Default: up to 1024; 256 for the small GPT.",
    ] = None
    packing: Annotated[bool, "Put several short examples in one row. They never attend to each other."] = False

    text_column: Annotated[str | None, "The column that is trained on whole, or that holds chats."] = None
    prompt_column: Annotated[str | None, "The column that is read, and not trained on."] = None
    completion_column: Annotated[str | None, "The column that follows it, and is trained on."] = None
    separator: Annotated[str | None, "Between those two. Default: a line break, except before `completion`."] = None
    as_chat: Annotated[bool, "Train a prompt and its completion as a user's turn and the answer."] = False

    # The small GPT is the built-in model that is trained from scratch when no `model` is given. See small_gpt.py.
    layers: Annotated[PositiveInt, "Of the small GPT."] = 4
    heads: Annotated[PositiveInt, "Of the small GPT."] = 4
    width: Annotated[PositiveInt, "Of the small GPT."] = 128
    dropout: Annotated[Ratio, "Of the small GPT's attention."] = 0.0

    sample_tokens: Annotated[NonNegativeInt, "The most tokens of a sample, such as the one at the end. 0: none."] = 200
    sample_prompts: Annotated[
        TextList[str | dict[str, object]] | None,
        VERBATIM,
        "Answered after each eval, in the console and the dashboards.",
    ] = None


@task_function(CausalLMOptions, positional=DATA_PARAMETERS)
def causal_lm(options: CausalLMOptions) -> Task:
    """Return the task of training a causal language model. Each field of `CausalLMOptions` is a keyword argument."""
    from .task import CausalLMBuilder

    return CausalLMBuilder.build_from_options(options)
