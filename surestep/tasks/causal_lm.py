"""The built-in task for language models. Heavy imports wait until it runs, so that `--help` stays quick."""

import hashlib
from pathlib import Path
from typing import Annotated

from ..files import read_text
from ..options import Count, Natural, Place, Share
from . import Task


def causal_lm(
    train_data: Annotated[Place, "A text file."],
    val_data: Annotated[Place | None, "The same for eval. Default: the last tenth of train_data."] = None,
    model: Annotated[str | None, "A Hub name or a folder. Default: a small GPT over the data's characters."] = None,
    max_length: Annotated[Count, "Tokens in one example."] = 256,
    layers: Annotated[Count, "Of the small GPT."] = 4,
    heads: Annotated[Count, "Of the small GPT."] = 4,
    width: Annotated[Count, "Of the small GPT."] = 128,
    dropout: Annotated[Share, "Of the small GPT's attention."] = 0.0,
    sample_tokens: Annotated[Natural, "Length of the sample that is printed at the end. 0: none."] = 200,
) -> Task:
    import numpy as np
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from .generation import ShowSample
    from .hub import pretrained, quiet_libraries
    from .small_gpt import character_tokenizer, small_gpt
    from .text_blocks import Blocks, next_token_loss, pad

    quiet_libraries()
    texts = [read_text(Path(name)) for name in (train_data, val_data) if name]
    if model:
        tokenizer, network = pretrained(AutoTokenizer, model), pretrained(AutoModelForCausalLM, model, dtype="float32")
    else:
        tokenizer = character_tokenizer("".join(texts))
        network = small_gpt(tokenizer, layers, heads, width, max_length, dropout)
    tokens = [np.array(tokenizer(text, verbose=False)["input_ids"]) for text in texts]
    train, val = tokens if val_data else np.split(tokens[0], [len(tokens[0]) * 9 // 10])
    fingerprint = hashlib.sha256(train.tobytes()).hexdigest()[:16]
    return Task(
        network, Blocks(train, max_length, True, fingerprint), Blocks(val, max_length, False, ""),
        collate_fn=pad, loss_fn=next_token_loss, tokenizer=tokenizer,
        callbacks=[ShowSample(val[:8].tolist(), sample_tokens, max_length)] if sample_tokens else [],
    )  # fmt: skip
