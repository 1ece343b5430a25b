"""Packing: several examples in one row, without padding, and with their boundaries given to attention.

Rows are packed in two places, and both use this module:

- The `packing` option groups a dataset's examples into rows once, before training: see tasks/text/packing.py.
- Without that option, a padded batch is packed into one row just before the forward pass, if attention can make use
  of that. The collator prepares a `PackedBatch`, and hf_caller.py hands it to the model.

In a packed row, `position_ids` restart at 0 with each example. Flash attention also takes the boundaries directly. On
a CPU, a kernel call costs so little that SDPA is called once for each example. On a GPU, SDPA needs a mask over the
whole row, which costs more than padding does, so there a padded batch is left as it is.

Some architectures let a row's examples affect each other, without declaring it. `keeps_examples_apart` tests for that.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import nn

from ..data.loss_weights import IGNORE_INDEX
from ..errors import SurestepError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PACKABLE_LAYER_TYPES = {"full_attention", "sliding_attention"}
_SPARSE_ATTENTION_SETTINGS = ("attention_chunk_size", "keep_window_size", "index_topk")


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
    """Return the boundaries as `_PerExampleSdpa` takes them."""
    return {
        "position_ids": boundaries.position_ids,
        # Without a mask of ones, transformers would build a mask over the whole row from the positions.
        "attention_mask": torch.ones_like(boundaries.position_ids),
        "example_lengths": boundaries.lengths,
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
    model: "PreTrainedModel", device: torch.device, *, is_compiled: bool
) -> AttentionArguments | None:
    """Return how to give this model a packed batch, or None if packing would be wrong or gain nothing.

    For SDPA on a CPU, this registers `_PerExampleSdpa` with transformers. The caller must still check with
    `keeps_examples_apart` that the model respects the boundaries.
    """
    if not has_packable_layers(model):
        return None
    config = model.config.get_text_config()
    if uses_flash_attention(model):
        return flash_attention_arguments
    if device.type != "cpu" or is_compiled or getattr(config, "_attn_implementation", None) != "sdpa":
        return None
    from transformers import AttentionInterface

    sdpa = AttentionInterface()["sdpa"]
    if not isinstance(sdpa, _PerExampleSdpa):
        AttentionInterface.register("sdpa", _PerExampleSdpa(sdpa))
    return _sdpa_arguments


class _PerExampleSdpa:
    """Wraps transformers' SDPA, and calls it once for each example of a packed row.

    It is registered for the whole process, so a call without `example_lengths` is passed on unchanged.
    """

    def __init__(self, sdpa: Callable[..., tuple[torch.Tensor, None]]) -> None:
        self._sdpa = sdpa

    def __call__(
        self, module: nn.Module, *tensors: torch.Tensor, example_lengths: Sequence[int] = (), **keywords: object
    ) -> tuple[torch.Tensor, None]:
        """`tensors` are the query, the key, the value and perhaps the mask, with the tokens in dimension 2."""
        if not example_lengths:
            return self._sdpa(module, *tensors, **keywords)
        mask = tensors[3] if len(tensors) > 3 else keywords.pop("attention_mask", None)
        # Only a sliding window's mask can be cut up. Any other may depend on the length of the whole row.
        has_window = getattr(getattr(module, "config", None), "sliding_window", None)
        window_mask = mask if has_window and isinstance(mask, torch.Tensor) and mask.dtype == torch.bool else None
        if mask is not window_mask:
            raise SurestepError(
                "The model builds its own attention mask, which does not work with examples packed into one row. Set "
                "chunked_loss to false."
            )

        queries, keys, values = (states.split(example_lengths, dim=2) for states in tensors[:3])
        spans = [slice(start, stop) for start, stop in pairwise([0, *accumulate(example_lengths)])]
        outputs = []
        for query, key, value, span in zip(queries, keys, values, spans, strict=True):
            example_mask = None if window_mask is None else window_mask[..., span, span]
            outputs.append(self._sdpa(module, query, key, value, example_mask, **keywords)[0])
        return torch.cat(outputs, dim=1), None  # Outputs have the tokens in dimension 1. SDPA returns no weights.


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
