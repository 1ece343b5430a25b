"""Options that both built-in tasks have."""

from typing import Annotated, Any, Literal

from ..config.types import Count, Place, Positive, Several, Share, word

TrainData = Annotated[Place | None, "A file, folder, glob, saved datasets folder or Hub name. Required for training."]
ValData = Annotated[Place | dict[str, Place] | None, "The same for eval, or several: name=file name=file."]
TestData = Annotated[Place | None, "Scored once, at the end, with the best model."]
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
LoraExport = Annotated[Literal["adapter", "merged"], word(), "adapter, or merged into the base weights."]
