"""Runs a padded batch as one row without padding, where attention can be told where each example ends.

Flash attention takes those bounds itself. On a CPU, a call costs so little that SDPA is called once for each example.
On a GPU it would need a mask over the whole row, which costs more than the padding.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.batches import IGNORED
from ..errors import SurestepError

_OVER_WHOLE_EXAMPLES = {"full_attention", "sliding_attention"}  # Other kinds may count blocks from the row's start.


class Flat(NamedTuple):
    """What a collator adds to a batch that has padding. It is made on the host, so that no GPU is waited for."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    labelled: torch.Tensor  # The places in this row that have a label.
    bounds: torch.Tensor
    sizes: tuple[int, ...]


def flat_row(input_ids: np.ndarray, labels: np.ndarray, sizes: Sequence[int]) -> Flat:
    """Of rows that are padded on the right."""
    columns = np.broadcast_to(np.arange(input_ids.shape[1]), input_ids.shape)
    is_real = columns < np.array(sizes)[:, None]
    ids, positions = (torch.from_numpy(each[is_real])[None] for each in (input_ids, columns))
    labelled = torch.from_numpy(np.flatnonzero(labels[is_real] != IGNORED))
    return Flat(ids, positions, labelled, torch.tensor([0, *accumulate(sizes)], dtype=torch.int32), tuple(sizes))


def uses_flash_attention(model: Any) -> bool:
    return "flash" in str(getattr(model.config, "_attn_implementation", ""))


def flash_limits(bounds: torch.Tensor, longest: int) -> dict[str, Any]:
    """transformers would work these out from the positions in every layer, and wait for the device each time."""
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def _for_flash(flat: Flat) -> dict[str, Any]:
    return flash_limits(flat.bounds, max(flat.sizes))


def _for_sdpa(flat: Flat) -> dict[str, Any]:
    # Without a mask, transformers would build one over the whole row from the positions.
    return {"attention_mask": torch.ones_like(flat.input_ids), "example_sizes": flat.sizes}


class _ByExample:
    """transformers' SDPA. A call without `example_sizes` goes straight through."""

    def __init__(self, attend: Callable[..., Any]) -> None:
        self.attend = attend

    def __call__(self, module: Any, *given: Any, example_sizes: Sequence[int] = (), **settings: Any) -> Any:
        if not example_sizes:
            return self.attend(module, *given, **settings)
        mask = given[3] if len(given) > 3 else settings.pop("attention_mask", None)
        has_window = getattr(getattr(module, "config", None), "sliding_window", None)
        if mask is not None and not (has_window and mask.dtype == torch.bool):  # It may depend on the row's length.
            raise SurestepError("The model makes a mask of its own for a row of examples. Set chunked_loss to false.")
        parts = zip(*(states.split(example_sizes, 2) for states in given[:3]), strict=True)
        spans = [slice(*pair) for pair in pairwise([0, *accumulate(example_sizes)])]
        outputs = [
            self.attend(module, *states, None if mask is None else mask[..., span, span], **settings)[0]
            for states, span in zip(parts, spans, strict=True)
        ]
        return torch.cat(outputs, 1), None


def way_to_join(model: Any, device: torch.device, is_compiled: bool) -> Callable[[Flat], dict[str, Any]] | None:
    """What the model is to be told of a flat row. None where it gains nothing. A trial must still show it right."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if not kinds <= _OVER_WHOLE_EXAMPLES or getattr(config, "attention_chunk_size", None):
        return None
    if uses_flash_attention(model):
        return _for_flash
    if device.type != "cpu" or is_compiled or getattr(config, "_attn_implementation", None) != "sdpa":
        return None
    from transformers import AttentionInterface

    if not isinstance(attend := AttentionInterface()["sdpa"], _ByExample):
        AttentionInterface.register("sdpa", _ByExample(attend))
    return _for_sdpa
