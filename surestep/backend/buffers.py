"""Keeps the model's buffers, such as BatchNorm's statistics, equal on all ranks."""

from collections import defaultdict

import torch
import torch.distributed as dist


def saved_buffers(model: torch.nn.Module) -> list[str]:
    saved = model.state_dict(keep_vars=True).keys()
    return [name for name, _ in model.named_buffers() if name in saved]


def broadcast_buffers(model: torch.nn.Module, names: list[str], device: torch.device) -> None:
    """Rank 0's values hold for all, so that eval and resume see one model."""
    by_dtype = defaultdict(list)
    for name in names:
        buffer = model.get_buffer(name)
        by_dtype[buffer.dtype].append(buffer.data)
    for buffers in by_dtype.values():
        flat = torch.cat([buffer.reshape(-1) for buffer in buffers]).to(device)
        dist.broadcast(flat.view(torch.uint8), 0)
        for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_(part.view_as(buffer))
