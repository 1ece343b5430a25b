"""Makes transformers' SDPA attention keep the examples of a packed row apart, without a mask over the whole row.

On a GPU, torch's `varlen_attn` does that in one kernel call. It needs 16 bits and has no dropout. On a CPU, a kernel
call costs so little that SDPA is called once for each example.
"""

import inspect
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.attention.varlen import varlen_attn

from ..errors import SurestepError
from .linear import autocast_dtype

# torch 2.11 always accepts fewer key heads than query heads. Later releases have to be asked.
_GROUPED_QUERIES: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def has_varlen_kernel(device: torch.device) -> bool:
    """Return whether `varlen_attn` runs on `device`, which takes an NVIDIA GPU of the Ampere generation or later."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def register_packed_sdpa() -> None:
    """Put `PackedSdpa` in the place of transformers' SDPA, for the whole process."""
    from transformers import AttentionInterface

    sdpa = AttentionInterface()["sdpa"]
    if not isinstance(sdpa, PackedSdpa):
        AttentionInterface.register("sdpa", PackedSdpa(sdpa))


class PackedSdpa:
    """Wraps transformers' SDPA. A call without `example_lengths` is passed on unchanged."""

    def __init__(self, sdpa: Callable[..., tuple[torch.Tensor, None]]) -> None:
        self._sdpa = sdpa

    def __call__(
        self,
        module: nn.Module,
        *tensors: torch.Tensor,
        example_lengths: Sequence[int] = (),
        example_offsets: torch.Tensor | None = None,
        **keywords: Any,
    ) -> tuple[torch.Tensor, None]:
        """Return the attention's output, with the tokens in dimension 1, and None for its weights.

        Args:
            module: The attention layer.
            *tensors: The query, the key, the value and perhaps the mask, with the tokens in dimension 2.
            example_lengths: The number of tokens of each example in the row.
            example_offsets: Their cumulative sums, starting with 0, on the row's device.
            **keywords: What the layer passes to any attention function, such as `dropout` and `scaling`.
        """
        if not example_lengths:
            return self._sdpa(module, *tensors, **keywords)
        mask = tensors[3] if len(tensors) > 3 else keywords.pop("attention_mask", None)
        # Only a sliding window's mask is understood. Any other may depend on the length of the whole row.
        has_window = getattr(getattr(module, "config", None), "sliding_window", None)
        if mask is not None and not (has_window and isinstance(mask, torch.Tensor) and mask.dtype == torch.bool):
            raise SurestepError("The model makes a mask of its own for a row of examples. Set chunked_loss to false.")

        states = tensors[:3]
        window = None if mask is None else keywords.get("sliding_window")
        # A few layers apply a window or dropout that their config does not announce. SDPA gets those right.
        needs_sdpa = (mask is not None and not window) or keywords.get("dropout")
        if example_offsets is None or not has_varlen_kernel(example_offsets.device) or needs_sdpa:
            return self._attend_per_example(module, states, mask, example_lengths, keywords), None
        return _attend_varlen(states, example_offsets, max(example_lengths), keywords.get("scaling"), window), None

    def _attend_per_example(
        self,
        module: nn.Module,
        states: Sequence[torch.Tensor],
        mask: torch.Tensor | None,
        lengths: Sequence[int],
        keywords: dict[str, Any],
    ) -> torch.Tensor:
        queries, keys, values = (tensor.split(list(lengths), dim=2) for tensor in states)
        spans = [slice(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]
        outputs = []
        for query, key, value, span in zip(queries, keys, values, spans, strict=True):
            example_mask = None if mask is None else mask[..., span, span]
            outputs.append(self._sdpa(module, query, key, value, example_mask, **keywords)[0])
        return torch.cat(outputs, dim=1)


def _attend_varlen(
    states: Sequence[torch.Tensor], offsets: torch.Tensor, max_length: int, scale: float | None, window: int | None
) -> torch.Tensor:
    """Return causal attention within each example. A `window` counts the token itself, as transformers does."""
    dtype = autocast_dtype(offsets.device) or states[0].dtype  # Unlike SDPA, this kernel ignores autocast.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in states)
    window_size = (window - 1 if window else -1, 0)
    output: Any = varlen_attn(
        query, key, value, offsets, offsets, max_length, max_length,
        scale=scale, window_size=window_size, **_GROUPED_QUERIES,
    )  # fmt: skip
    return output[None]
