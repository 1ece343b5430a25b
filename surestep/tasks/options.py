"""Options that several built-in tasks have."""

import codecs
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ..config.types import FILES, VERBATIM, Amount, Count, Place, Positive, Several, Share, Texts, switch_or_text, word


def _four_bit(value: Any) -> Any:
    return {"4": "4bit", "4-bit": "4bit", "nf4": "4bit", "none": None}.get(text := str(value).lower(), text)


def _repository(value: Any) -> Any:
    if switch_or_text(value) is True:
        raise ValueError("should be the repository's name, as in owner/name")
    return switch_or_text(value) or None


def _one_or_several(value: Any) -> Any:
    if isinstance(value, list | tuple | dict) and not value:
        raise ValueError("should name a file")
    if isinstance(value, dict):
        if any(isinstance(each, list | dict) for each in value.values()):
            raise ValueError("should have one file, folder or glob for each name")
        if any(isinstance(name, bool) for name in value):
            raise ValueError("should have quotes around a name such as no, which YAML takes for false")
        return {str(name): each for name, each in value.items()}
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _ratio(value: Any) -> Any:
    """Also 3:1, and a list in a text."""
    if isinstance(value, dict):
        return {str(name): each for name, each in value.items()}
    words = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(word, str | int | float) for word in words):
        return value
    return [part for word in words for part in re.split(r"[\s,:]+", str(word).strip().replace("%", "")) if part]


def _codec(value: Any) -> Any:
    if value is None:
        return None
    try:
        b"\n".decode(name := codecs.lookup(str(value).strip()).name, "replace")
    except (LookupError, ValueError):
        raise ValueError("should be the name of an encoding, such as cp1251, iso-8859-2, gbk or utf-8") from None
    return name


VAL_SHARE = 0.1
Sets = Annotated[Place | list[Place] | dict[str, Place] | None, BeforeValidator(_one_or_several), FILES]
TrainData = Annotated[
    Sets, "A file, folder, glob, saved datasets folder or Hub name. Several are mixed. Required for training."
]
TrainWeights = Annotated[
    list[Amount] | dict[str, Amount] | None,
    BeforeValidator(_ratio),
    "Each set's share of the examples, as in 3 1 1. Default: by their sizes.",
]
ValData = Annotated[Sets, "The same for eval. Several are scored apart, and can be named: name=file name=file."]
TestData = Annotated[Sets, "Scored once, at the end, with the best model."]
Encoding = Annotated[
    str | None, BeforeValidator(_codec), "Of the data files that are not Unicode, such as cp1251. Default: detected."
]
ValShare = Annotated[Share, "The part of train_data that is held out when there is no val_data."]
ModelKwargs = Annotated[
    dict[str, Any] | None, "For from_pretrained, such as {dtype: bfloat16, attn_implementation: sdpa}."
]
Truncation = Annotated[
    Literal["keep_start", "keep_end"],
    word(start="keep_start", end="keep_end"),
    "Of a longer example: keep_start or keep_end.",
]
Streaming = Annotated[bool, "Read and tokenize train_data while training. Needs max_steps."]
ShuffleBuffer = Annotated[Count, "With streaming: records that are shuffled together."]
LoraRank = Annotated[Count | None, "Train a LoRA adapter of this rank instead of the whole model."]
LoraAlpha = Annotated[Positive | None, "Default: twice lora_rank."]
LoraDropout = Annotated[Share, "Dropout before the adapter."]
LoraTargets = Annotated[Several[str] | None, "Names of the modules to adapt. Default: all linear layers."]
LoraArgs = Annotated[dict[str, Any] | None, "The rest of peft's LoraConfig, such as {use_dora: true}."]
Quantize = Annotated[
    Literal["4bit"] | None, BeforeValidator(_four_bit), "4bit: hold the frozen base in 4 bits, as QLoRA does."
]
PushToHub = Annotated[
    str | None, BeforeValidator(_repository), "Upload the finished model to this repository, as in owner/name."
]
LoraExport = Annotated[Literal["adapter", "merged"], word(), "adapter, or merged into the base weights."]
Model = Annotated[str | None, "A model or adapter, by Hub name or folder. Required."]
LabelSmoothing = Annotated[Share, "Of the loss, in training and in eval."]
ChatTemplate = Annotated[Place | None, "A Jinja file, or a model whose template is taken."]
AddTokens = Annotated[Texts[str] | None, VERBATIM, "New tokens. The embedding grows, and their rows train."]
EvalGenerate = Annotated[bool, "Eval also writes answers, and gives their BLEU, chrF, ROUGE and exact match."]
MaxNewTokens = Annotated[Count | None, "The most tokens of an answer that eval or predict writes. Default: up to 256."]
GenerationKwargs = Annotated[dict[str, Any] | None, "For those answers' generate(), such as {num_beams: 4}."]
AnswerPattern = Annotated[
    str | None, "A regular expression for the part of an answer that exact match compares, such as '#### (.+)'."
]
