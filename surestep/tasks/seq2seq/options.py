"""The options of the `seq2seq` task, beyond those that base.py declares for several tasks."""

from dataclasses import dataclass
from typing import Annotated

from ...config.types import PositiveInt
from ..base import (
    MAX_LENGTH_HELP,
    AddedTokens,
    AllowedUnused,
    GeneratedEvalOptions,
    SmoothingOptions,
    TaskOptions,
    TruncationOptions,
)


@dataclass(frozen=True, kw_only=True)
class Seq2SeqOptions(GeneratedEvalOptions, SmoothingOptions, TruncationOptions, TaskOptions):
    """The options of `seq2seq`."""

    source_column: Annotated[str | None, "The column of the source text, which the encoder reads."] = None
    target_column: Annotated[str | None, "The column of the target text, which the decoder learns to write."] = None
    prefix: Annotated[
        str | None,
        "A text to put before each source, such as 'summarize: '. Default: the prefix saved with the model, if any.",
    ] = None
    source_lang: Annotated[str | None, "For mBART and NLLB: the source's language, such as eng_Latn."] = None
    target_lang: Annotated[str | None, "For mBART and NLLB: the target's language."] = None
    max_length: Annotated[PositiveInt | None, f"{MAX_LENGTH_HELP} Default 1024, for the source alone."] = None
    max_target_length: Annotated[
        PositiveInt | None, "The maximum number of tokens in a target. Default: up to 256."
    ] = None
    add_tokens: AddedTokens = None
    allow_unused: AllowedUnused = None
    list_targets: Annotated[
        bool, "Accept a target that looks like a list, and train on it as one text, brackets included."
    ] = False
