"""An example as the model sees it, for people to read."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from .batches import IGNORED
from .devices import map_tensors


def with_brackets(tokenizer: Any, tokens: Sequence[int], marks: Sequence[Any]) -> str:
    """Each stretch is decoded with all before it: alone, a tokenizer might hide a space at its start."""
    shown, before, end = "", "", 0
    for marked, run in groupby(marks[: len(tokens)]):
        end += len(list(run))
        text = tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
        new = text[len(before.rstrip("\ufffd")) :]  # A character may be cut in two.
        shown, before = shown + (f"⟦{new}⟧" if marked else new), text
    return shown


def as_seen(example: Any, collate: Any, tokenizer: Any, model: Any) -> str:
    """As text, with the trained-on part in ⟦⟧. Without a tokenizer, the shapes of its batch."""
    if hasattr(collate, "task_in_words") and tokenizer is not None:  # A built-in task's Collator.
        return collate.describe(example, tokenizer)
    batch = collate([example])
    if tokenizer is None or not isinstance(batch, Mapping) or "input_ids" not in batch:
        return str(map_tensors(lambda tensor: f"{tensor.dtype}{list(tensor.shape)}", batch))
    tokens, labels = batch["input_ids"][0].tolist(), batch.get("labels")
    marks, ending = [False] * len(tokens), ""
    if "shift_labels" in batch:
        targets = batch["shift_labels"][0].tolist()
        if targets[-1] != IGNORED:
            tokens.append(targets[-1])
        marks = [False, *(target != IGNORED for target in targets)]
    elif labels is not None and labels.shape == batch["input_ids"].shape:
        marks = (labels[0] != IGNORED).tolist()
    elif labels is not None and labels.numel() == 1:
        names = getattr(getattr(model, "config", None), "id2label", {})
        ending = f" ⟦{names.get(labels.item(), labels.item())}⟧"
    return with_brackets(tokenizer, tokens, marks) + ending
