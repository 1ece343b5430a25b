"""Checksums of the weights that a run depends on, and that its checkpoints do not hold.

Those are its starting weights, an adapter's base model, and the "companion" models that are never trained, such as a
teacher in distillation. A later launch builds them again, and the checksums tell whether they are the same. They are
integer sums that are computed on the device, so that a large model need not be copied to the host.

The same base model may be held in fp32 at first, and cast to bf16 or fp16 after a resume. So there is one checksum for
each 16-bit dtype, and two base models are the same if either checksum agrees.
"""

import hashlib
from collections.abc import Collection
from contextlib import nullcontext

import torch

from ..backend import Backend
from ..storage.tensors import HALF_DTYPES

PERIOD = 251  # A value is weighted by its position modulo this prime, so that the order of the values counts.
CHUNK_SIZE = PERIOD * 2**14  # The number of values that are cast at a time, which bounds the extra memory.
_EXACT = "exact"


def checksum_base(backend: Backend) -> dict[str, str]:
    """Return the checksums of an adapter's base model, by dtype. All ranks must call this together.

    The result is empty if checkpoints hold all weights.
    """
    if backend.model_format.saves_frozen:
        return {}
    trained = backend.trainable
    position_weights = _make_position_weights(backend)
    sums = []
    for name, parameter in trained.by_name.items():
        if parameter in trained.loss_parameters or parameter in trained.always_saved:
            continue
        # Quantized weights depend on the kernel that packed them, and the float weights suffice to identify a model.
        if not parameter.is_floating_point():
            continue
        # peft keeps the unused original of a module that it trains in full. That is often a randomly initialized head.
        if "original_module" in name:
            continue
        with backend.gather_parameter(parameter) as full_parameter:
            sums.append(_sum_bits(full_parameter, position_weights))
    sums_by_dtype = torch.stack(sums).T.tolist() if sums else []
    checksums = {dtype: _hash_sums(column) for dtype, column in zip(HALF_DTYPES, sums_by_dtype, strict=False)}
    return backend.ranks.gather(checksums)[0]


def checksum_model(backend: Backend) -> dict[str, str]:
    """Return the checksums of all floating-point tensors that a checkpoint would hold. All ranks call this together.

    Beside those in the 16-bit dtypes there is an exact one, under a key that names the dtypes that the model has.
    """
    position_weights = _make_position_weights(backend)
    rounded_sums, exact_sums, dtypes = [], [], set()
    for tensor in backend.live_state_dict(backend.model_format.saves_frozen).values():
        if torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.layout == torch.strided:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            with backend.gather_parameter(tensor) if is_parameter else nullcontext(tensor) as whole:
                rounded_sums.append(_sum_bits(whole, position_weights).to(backend.ranks.device))
                exact_sums.append(_sum_bits(whole.float(), position_weights, [torch.float32]).to(backend.ranks.device))
            dtypes.add(str(tensor.dtype).removeprefix("torch."))
    if not dtypes:
        return {}
    checksums = dict(zip(HALF_DTYPES, map(_hash_sums, torch.stack(rounded_sums).T.tolist()), strict=True))
    checksums[f"{_EXACT} {' '.join(sorted(dtypes))}"] = _hash_sums(torch.cat(exact_sums).tolist())
    return backend.ranks.gather(checksums)[0]


def weights_differ(saved: dict[str, str], current: dict[str, str]) -> bool:
    """Return whether two sets of checksums are of different weights. An empty one matches any."""
    if not saved or not current:
        return False
    for key in saved.keys() & current.keys():
        if key.startswith(_EXACT):
            return saved[key] != current[key]
    return not any(current.get(dtype) == checksum for dtype, checksum in saved.items())


def checksum_companions(backend: Backend) -> dict[str, str]:
    """Return one checksum for each companion model, by its name."""
    checksums = {}
    for name, companion in backend.trainable.model.companions.items():
        position_weights = _make_position_weights(backend)
        sums = [
            _sum_bits(tensor.float(), position_weights)
            for tensor in companion.state_dict().values()
            if torch.is_tensor(tensor) and tensor.numel() and not tensor.is_quantized
        ]
        checksums[name] = _hash_sums(torch.stack(sums).flatten().tolist() if sums else [])
    return checksums


def _make_position_weights(backend: Backend) -> torch.Tensor:
    return (torch.arange(CHUNK_SIZE, dtype=torch.int32) % PERIOD + 1).to(backend.ranks.device)


def _sum_bits(
    tensor: torch.Tensor, position_weights: torch.Tensor, dtypes: Collection[torch.dtype] = HALF_DTYPES.values()
) -> torch.Tensor:
    """Return, for each of `dtypes`, the sum of the values' bit patterns in that dtype, weighted by their positions."""
    flat = tensor.detach().reshape(-1)
    position_weights = position_weights[: len(flat)].to(flat.device)
    total = torch.zeros(len(dtypes), dtype=torch.int64, device=flat.device)
    for chunk_number, chunk in enumerate(flat.split(CHUNK_SIZE), 1):
        bits_by_dtype = [chunk.to(dtype).view(torch.int16 if dtype.itemsize == 2 else torch.int32) for dtype in dtypes]
        total += torch.stack([(bits * position_weights[: len(chunk)]).sum() for bits in bits_by_dtype]) * chunk_number
    return total


def _hash_sums(sums: list[int]) -> str:
    return hashlib.sha256(repr(sorted(sums)).encode()).hexdigest()[:16]
