"""The `preference` task, which trains a language model on pairs of a better and a worse answer.

This file has its options, and imports quickly for `--help`. The set-up is in task.py.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from ...config.types import NonNegativeFloat, PositiveFloat, PositiveInt, normalize_choice
from .. import Task
from ..base import LanguageModelOptions, task_function


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions(LanguageModelOptions):
    """The options of `preference`."""

    loss_type: Annotated[
        Literal["dpo", "ipo", "simpo", "orpo"], normalize_choice(sigmoid="dpo"), "dpo, ipo, simpo or orpo."
    ] = "dpo"
    beta: Annotated[PositiveFloat, "The factor of the rewards. SimPO's paper takes 2 or more."] = 0.1
    simpo_gamma: Annotated[NonNegativeFloat | None, "The margin that SimPO asks for. Default: 0.5."] = None
    max_length: Annotated[PositiveInt | None, "Tokens of a prompt with one answer. Default: up to 1024."] = None

    prompt_column: Annotated[str | None, "The column of the prompt. Without one, it is what both sides share."] = None
    chosen_column: Annotated[str | None, "The column of the better answer."] = None
    rejected_column: Annotated[str | None, "The column of the worse answer."] = None
    separator: Annotated[str | None, "After a prompt. Default: a line break, except after `prompt`."] = None
    as_chat: Annotated[bool, "Train a prompt and its answers as a user's turn and the assistant's."] = False


@task_function(PreferenceOptions)
def preference(options: PreferenceOptions) -> Task:
    """Return the task of training by DPO, IPO, SimPO or ORPO. Each field of `PreferenceOptions` is a keyword."""
    from .task import PreferenceBuilder

    return PreferenceBuilder.build_from_options(options)
