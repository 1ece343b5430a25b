"""Show an example to the user as the model gets it, for `--dry_run` and for `explain`, which inspects one step."""

from collections.abc import Mapping, Sequence
from itertools import compress, groupby
from typing import TYPE_CHECKING

import torch

from ..user_types import Batch, Example
from .collators import CollateFn
from .containers import map_tensors
from .loss_weights import IGNORE_INDEX

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def format_example(
    example: Example, collate_fn: CollateFn, tokenizer: "PreTrainedTokenizerBase | None", model: torch.nn.Module
) -> str:
    """Return `example` as text, with the part that is trained on in ⟦brackets⟧.

    Without a tokenizer or token ids, return the dtypes and shapes of a batch that holds just this example.
    """
    is_built_in = hasattr(collate_fn, "task_description")  # The built-in tasks' collators describe their own examples.
    if is_built_in and hasattr(collate_fn, "describe") and tokenizer is not None:
        return collate_fn.describe(example, tokenizer)
    return format_batch_of_one(collate_fn([example]), tokenizer, model)


def format_batch_of_one(batch: Batch, tokenizer: "PreTrainedTokenizerBase | None", model: torch.nn.Module) -> str:
    """Like `format_example`, for an example that is collated already."""
    if tokenizer is None or not isinstance(batch, Mapping) or "input_ids" not in batch:
        return str(map_tensors(lambda tensor: f"{tensor.dtype}{list(tensor.shape)}", batch))

    tokens = batch["input_ids"][0].tolist()
    labels = batch.get("labels")
    loss_mask = [False] * len(tokens)
    suffix = ""
    if "shift_labels" in batch:  # Each token's label is the next token, so the last label is not among the inputs.
        targets = batch["shift_labels"][0].tolist()
        if targets[-1] != IGNORE_INDEX:
            tokens.append(targets[-1])
        loss_mask = [False, *(target != IGNORE_INDEX for target in targets)]
    elif labels is not None and labels.shape == batch["input_ids"].shape:
        loss_mask = (labels[0] != IGNORE_INDEX).tolist()
    elif labels is not None and labels.numel() == 1:  # The whole text has one class.
        class_names = getattr(getattr(model, "config", None), "id2label", {})
        suffix = f" ⟦{class_names.get(labels.item(), labels.item())}⟧"
    attention_mask = batch.get("attention_mask")
    if torch.is_tensor(attention_mask) and attention_mask.shape == (1, len(tokens)):  # The padding is not shown.
        is_real = attention_mask[0].tolist()
        tokens, loss_mask = list(compress(tokens, is_real)), list(compress(loss_mask, is_real))
    return decode_with_brackets(tokenizer, tokens, loss_mask) + suffix


def decode_with_brackets(
    tokenizer: "PreTrainedTokenizerBase", tokens: Sequence[int], loss_mask: Sequence[object]
) -> str:
    """Decode `tokens`, and put ⟦brackets⟧ around each run of tokens whose entries in `loss_mask` are true."""
    result = ""
    decoded = ""
    end = 0
    for is_trained, run in groupby(loss_mask[: len(tokens)]):
        end += len(list(run))
        # The text so far may end in the first bytes of a character, which decode to the replacement character.
        start = len(decoded.rstrip("\ufffd"))
        # Each run is decoded with all tokens before it. If it were decoded alone, it might lose a leading space.
        decoded = tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
        result += f"⟦{decoded[start:]}⟧" if is_trained else decoded[start:]
    return result
