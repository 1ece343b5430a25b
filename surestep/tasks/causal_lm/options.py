"""The options of the `causal_lm` task, beyond those that base.py declares for several tasks."""

from dataclasses import dataclass
from typing import Annotated

from ...config.types import VERBATIM, NonNegativeInt, PositiveInt, Ratio, TextList
from ..base import GeneratedEvalOptions, LanguageModelOptions


@dataclass(frozen=True, kw_only=True)
class CausalLMOptions(GeneratedEvalOptions, LanguageModelOptions):
    """The options of `causal_lm`."""

    model: Annotated[
        str | None, "The model or adapter to train, by Hub name or folder. Default: a small character-level GPT."
    ] = None
    max_length: Annotated[
        PositiveInt | None,
        "The most tokens in one example. Default: up to 1024, or 256 for the small GPT.",
    ] = None
    packing: Annotated[bool, "Put several short examples in one row. They never attend to each other."] = False

    text_column: Annotated[str | None, "The column that holds chats, or texts that are trained on in full."] = None
    prompt_column: Annotated[str | None, "The column of the prompt, which is not trained on."] = None
    completion_column: Annotated[
        str | None, "The column of the completion, which follows the prompt and is trained on."
    ] = None
    separator: Annotated[
        str | None,
        "The text between prompt and completion. Default: a line break, or none for a column named `completion`.",
    ] = None
    as_chat: Annotated[bool, "Format each prompt and completion as a chat: a user turn and an assistant turn."] = False

    # The small GPT is the built-in model that is trained from scratch when no `model` is given. See small_gpt.py.
    layers: Annotated[PositiveInt, "The small GPT's number of layers."] = 4
    heads: Annotated[PositiveInt, "The small GPT's number of attention heads."] = 4
    width: Annotated[PositiveInt, "The small GPT's hidden size."] = 128
    dropout: Annotated[Ratio, "The small GPT's attention dropout."] = 0.0

    sample_tokens: Annotated[
        NonNegativeInt,
        "The most tokens in a generated sample, such as the one shown when the run ends. 0 turns samples off.",
    ] = 200
    sample_prompts: Annotated[
        TextList[str | dict[str, object]] | None,
        VERBATIM,
        "Prompts that the model answers after each evaluation, in the console and the dashboards.",
    ] = None
