"""The options of the `preference` task, beyond those that base.py declares for several tasks."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ...config.types import NonNegativeFloat, PositiveFloat, PositiveInt, normalize_choice
from ..base import LanguageModelOptions


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions(LanguageModelOptions):
    """The options of `preference`."""

    loss_type: Annotated[
        Literal["dpo", "ipo", "simpo", "orpo"],
        normalize_choice(sigmoid="dpo"),
        "The preference loss: dpo, ipo, simpo or orpo.",
    ] = "dpo"
    beta: Annotated[PositiveFloat, "The factor by which rewards are scaled. SimPO's paper uses 2 or more."] = 0.1
    simpo_gamma: Annotated[NonNegativeFloat | None, "SimPO's target reward margin. Default: 0.5."] = None
    max_length: Annotated[
        PositiveInt | None,
        "The most tokens in a prompt with one answer. Default: up to 1024.",
    ] = None

    prompt_column: Annotated[
        str | None, "The column of the prompt. If the data has none, the prompt is the common start of the two answers."
    ] = None
    chosen_column: Annotated[str | None, "The column of the better answer."] = None
    rejected_column: Annotated[str | None, "The column of the worse answer."] = None
    separator: Annotated[
        str | None, "The text between prompt and answer. Default: a line break, or none for a column named `prompt`."
    ] = None
    as_chat: Annotated[bool, "Format each prompt and answer as a chat: a user turn and an assistant turn."] = False
