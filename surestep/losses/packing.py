"""Packing: several examples in one row, without padding, and with their boundaries given to attention.

Rows are packed in two places, and both use this module:

- The `packing` option groups a dataset's examples into rows once, before training: see tasks/text/packing.py.
- Without that option, a padded batch is packed into one row just before the forward pass, if attention can make use
  of that. The collator prepares a `PackedBatch`, and hf_caller.py hands it to the model.

In a packed row, `position_ids` restart at 0 with each example. Flash attention also takes the boundaries directly. A
model that uses SDPA gets them through packed_sdpa.py.

Some architectures let a row's examples affect each other, without declaring it. `keeps_examples_apart` tests for that.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

import numpy as np
import torch

from ..data.loss_weights import IGNORE_INDEX
from .packed_sdpa import has_varlen_kernel, register_packed_sdpa

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PACKABLE_LAYER_TYPES = {"full_attention", "sliding_attention"}
_SPARSE_ATTENTION_SETTINGS = ("attention_chunk_size", "keep_window_size", "index_topk")
_ATTENTION_DROPOUT_SETTINGS = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")


class Boundaries(NamedTuple):
    """Where the examples of one packed row begin and end. It is made on the host, to avoid waiting for a GPU."""

    lengths: tuple[int, ...]
    position_ids: torch.Tensor  # Of shape [1, tokens].
    cu_seqlens: torch.Tensor  # The cumulative lengths, starting with 0.

    @classmethod
    def from_lengths(cls, lengths: Sequence[int]) -> Self:
        position_ids = torch.from_numpy(packed_positions(lengths))[None]
        return cls(tuple(lengths), position_ids, torch.tensor([0, *accumulate(lengths)], dtype=torch.int32))


def packed_positions(lengths: Sequence[int]) -> np.ndarray:
    """Return the position ids of a row with examples of these lengths: [0, 1, 2, 0, 1] for the lengths 3 and 2."""
    return np.concatenate([np.arange(length, dtype=np.int64) for length in lengths])


class PackedBatch(NamedTuple):
    """A padded batch, rewritten as one packed row."""

    input_ids: torch.Tensor  # Of shape [1, tokens].
    label_indices: torch.Tensor  # The positions in this row that have a label.
    boundaries: Boundaries


def pack_batch(input_ids: np.ndarray, labels: np.ndarray, lengths: Sequence[int]) -> PackedBatch:
    """Pack rows that are padded on the right, and whose real `lengths` are given, into one row."""
    is_real = np.arange(input_ids.shape[1]) < np.array(lengths)[:, None]
    return PackedBatch(
        input_ids=torch.from_numpy(input_ids[is_real])[None],
        label_indices=torch.from_numpy(np.flatnonzero(labels[is_real] != IGNORE_INDEX)),
        boundaries=Boundaries.from_lengths(lengths),
    )


# Telling attention about the boundaries

# Returns the keyword arguments with which a model keeps the examples of a packed row apart.
AttentionArguments: TypeAlias = Callable[[Boundaries], dict[str, object]]


def uses_flash_attention(model: "PreTrainedModel") -> bool:
    return "flash" in str(getattr(model.config, "_attn_implementation", ""))


def flash_attention_arguments(boundaries: Boundaries) -> dict[str, object]:
    """Return the boundaries as flash attention takes them.

    transformers would otherwise work them out from the positions in every layer, and wait for the device each time.
    """
    max_length = max(boundaries.lengths)
    return {
        "position_ids": boundaries.position_ids,
        "cu_seq_lens_q": boundaries.cu_seqlens,
        "cu_seq_lens_k": boundaries.cu_seqlens,
        "max_length_q": max_length,
        "max_length_k": max_length,
    }


def _sdpa_arguments(boundaries: Boundaries) -> dict[str, object]:
    """Return the boundaries as `PackedSdpa` takes them."""
    return {
        "position_ids": boundaries.position_ids,
        # Without a mask of ones, transformers would build a mask over the whole row from the positions.
        "attention_mask": torch.ones_like(boundaries.position_ids),
        "example_lengths": boundaries.lengths,
        "example_offsets": boundaries.cu_seqlens,
    }


def has_packable_layers(model: "PreTrainedModel") -> bool:
    """Return whether the model's only layers that mix tokens are full or sliding-window attention.

    A recurrent or convolutional layer carries its state from one example to the next. Chunked and sparse attention
    count from the start of the row, which a probe with a few tokens cannot show.
    """
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    has_state = getattr(model, "_is_stateful", False)
    has_sparse_attention = any(getattr(config, name, None) for name in _SPARSE_ATTENTION_SETTINGS)
    return layer_types <= _PACKABLE_LAYER_TYPES and not has_state and not has_sparse_attention


def prepare_packed_attention(
    model: "PreTrainedModel", device: torch.device, *, is_compiled: bool, is_16_bit: bool
) -> AttentionArguments | None:
    """Return how to give this model a packed batch, or None if packing would be wrong or gain nothing.

    For SDPA, this registers `PackedSdpa` with transformers. The caller must still check with `keeps_examples_apart`
    that the model respects the boundaries.
    """
    if not has_packable_layers(model):
        return None
    config = model.config.get_text_config()
    if uses_flash_attention(model):
        return flash_attention_arguments
    if is_compiled or getattr(config, "_attn_implementation", None) != "sdpa":
        return None
    has_dropout = any(getattr(config, name, None) for name in _ATTENTION_DROPOUT_SETTINGS)
    if device.type != "cpu" and not (has_varlen_kernel(device) and is_16_bit and not has_dropout):
        return None
    register_packed_sdpa()
    return _sdpa_arguments


# Checking that packed examples do not affect each other


def keeps_examples_apart(
    run_packed: Callable[[np.ndarray, np.ndarray], torch.Tensor],
    token_ids: np.ndarray,
    unpacked: torch.Tensor | None = None,
) -> bool:
    """Return whether the second example of a packed row gets the same outputs, whatever the first example holds.

    Args:
        run_packed: Runs the model on a row with two examples, given as token ids, and returns the second's outputs.
        token_ids: Two different examples of one length. The second is packed after each of them in turn.
        unpacked: The outputs of the second example in a row of its own. If they are given, they must match too.
    """
    after_other = run_packed(token_ids[0], token_ids[1]).float()
    after_itself = run_packed(token_ids[1], token_ids[1]).float()
    size = after_other.norm()
    if (after_other - after_itself).norm() > 1e-5 * size:
        return False
    if unpacked is None:
        return True
    # The two packed rows have one shape, and so round alike. A batch of another shape may round differently.
    tolerance = 1e-3 if unpacked.element_size() >= 4 else 5e-2
    return bool((after_other - unpacked).norm() <= tolerance * size)
