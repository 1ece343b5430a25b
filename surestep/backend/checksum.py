"""A checksum of the frozen weights that checkpoints leave out: an adapter's base, and companions."""

import hashlib

import torch

from ..storage.tensors import DTYPES
from .base import Backend

# The same base may be held in fp32, or cast to either of DTYPES. So there is a sum for each, and one must agree.
PERIOD = 251
CHUNK = PERIOD * 2**14


def _sums(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Of the values' bits, each weighted by its place. It is worked out on the device, in whole numbers."""
    flat = values.detach().reshape(-1)
    places = places[: len(flat)].to(flat.device)
    total = torch.zeros(len(DTYPES), dtype=torch.int64, device=flat.device)
    for number, chunk in enumerate(flat.split(CHUNK), 1):
        bits = [chunk.to(kind).view(torch.int16) for kind in DTYPES.values()]
        total += torch.stack([(each * places[: len(chunk)]).sum() for each in bits]) * number
    return total


def _places(backend: Backend) -> torch.Tensor:
    return (torch.arange(CHUNK, dtype=torch.int32) % PERIOD + 1).to(backend.ranks.device)


def _digest(sums: list[int]) -> str:
    return hashlib.sha256(repr(sorted(sums)).encode()).hexdigest()[:16]


def base_checksum(backend: Backend) -> dict[str, str]:
    """Empty where checkpoints hold every weight. All ranks call it together."""
    if backend.format.saves_frozen:
        return {}
    sums = []
    places = _places(backend)
    for name, parameter in backend.trained.named.items():
        if parameter in backend.trained.of_loss:
            continue
        # peft keeps the unused original of a module that it trains whole, often a head of random numbers.
        # Quantized weights depend on the kernel that packed them, and the others tell two bases apart.
        if parameter not in backend.trained.kept and parameter.is_floating_point() and "original_module" not in name:
            with backend.gathered(parameter) as whole:
                sums.append(_sums(whole, places))
    columns = torch.stack(sums).T.tolist() if sums else []
    mine = {kind: _digest(column) for kind, column in zip(DTYPES, columns, strict=False)}
    return backend.ranks.gather(mine)[0]


def companion_checksums(backend: Backend) -> dict[str, str]:
    found = {}
    for name, companion in backend.trained.model.companions.items():
        places = _places(backend)
        tensors = [each for each in companion.state_dict().values() if torch.is_tensor(each) and each.numel()]
        sums = [_sums(each.float(), places) for each in tensors if not each.is_quantized]
        found[name] = _digest(torch.stack(sums).flatten().tolist() if sums else [])
    return found


def is_other_base(saved: dict[str, str] | None, now: dict[str, str]) -> bool:
    return bool(saved and now) and not any(now.get(kind) == value for kind, value in (saved or {}).items())
