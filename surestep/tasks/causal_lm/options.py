"""The options of the `causal_lm` task, beyond those that base.py declares for several tasks."""

from dataclasses import dataclass
from typing import Annotated

from ...config.types import VERBATIM, NonNegativeInt, PositiveInt, Ratio, TextList
from ..base import MAX_LENGTH_HELP, MODEL_HELP, GeneratedEvalOptions, LanguageModelOptions, ModelName


@dataclass(frozen=True, kw_only=True)
class CausalLMOptions(GeneratedEvalOptions, LanguageModelOptions):
    """The options of `causal_lm`."""

    model: Annotated[ModelName, f"{MODEL_HELP} Without it, a small character-level GPT is trained from scratch."] = None
    max_length: Annotated[PositiveInt | None, f"{MAX_LENGTH_HELP} Default 1024, or 256 without a model."] = None
    packing: Annotated[bool, "Pack several short examples into one sequence. They never attend to each other."] = False

    text_column: Annotated[str | None, "The column of chats, or of texts that are trained on in full."] = None
    prompt_column: Annotated[str | None, "The column of the prompt, which is not trained on."] = None
    completion_column: Annotated[
        str | None, "The column of the completion, which follows the prompt and is trained on."
    ] = None
    separator: Annotated[
        str | None,
        "The text between prompt and answer, by default a line break. "
        "The default is empty if the answer's column is named `completion`.",
    ] = None
    as_chat: Annotated[bool, "Format each prompt and answer as a chat: a user turn and an assistant turn."] = False

    # The small GPT is the built-in model that is trained from scratch when no `model` is given. See small_gpt.py.
    layers: Annotated[PositiveInt, "The number of layers of the small GPT that is trained if no model is given."] = 4
    heads: Annotated[PositiveInt, "The small GPT's number of attention heads."] = 4
    width: Annotated[PositiveInt, "The small GPT's hidden size."] = 128
    dropout: Annotated[Ratio, "The small GPT's attention dropout."] = 0.0

    sample_tokens: Annotated[
        NonNegativeInt,
        "The maximum number of tokens in a sample, such as the one shown when the run ends. 0 turns samples off.",
    ] = 200
    sample_prompts: Annotated[
        TextList[str | dict[str, object]] | None,
        VERBATIM,
        "Prompts that the model answers after each evaluation. The answers go to the console and the loggers.",
    ] = None
