"""The options of the `preference` task, beyond those that base.py declares for several tasks."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ...config.types import NonNegativeFloat, PositiveFloat, PositiveInt, normalize_choice
from ..base import MAX_LENGTH_HELP, LanguageModelOptions


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions(LanguageModelOptions):
    """The options of `preference`."""

    loss_type: Annotated[
        Literal["dpo", "ipo", "simpo", "orpo"],
        normalize_choice(sigmoid="dpo"),
        "The preference loss.",
    ] = "dpo"
    beta: Annotated[PositiveFloat, "The factor by which rewards are scaled. SimPO's paper uses 2 or more."] = 0.1
    simpo_gamma: Annotated[NonNegativeFloat | None, "SimPO's target reward margin. Default: 0.5."] = None
    max_length: Annotated[PositiveInt | None, f"{MAX_LENGTH_HELP} Default 1024, for the prompt and one answer."] = None

    prompt_column: Annotated[
        str | None,
        "The column of the prompt, which is not trained on. Without one, it is the common start of both answers.",
    ] = None
    chosen_column: Annotated[str | None, "The column of the better answer."] = None
    rejected_column: Annotated[str | None, "The column of the worse answer."] = None
    separator: Annotated[
        str | None,
        "The text between prompt and answer, by default a line break. "
        "The default is empty if the prompt's column is named `prompt`.",
    ] = None
    as_chat: Annotated[bool, "Format each prompt and answer as a chat: a user turn and an assistant turn."] = False
