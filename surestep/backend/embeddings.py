"""Keeps a large embedding table from making each backward pass dear on a CPU.

A pass would allocate, zero and add a gradient as large as the table, to change a few rows of it. Here it hands over
only its rows. They are added to one dense gradient, allocated once, which is all that DDP and the optimizer see.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

LARGE = 1 << 20


@contextmanager
def accumulating_rows(model: Any) -> Iterator[None]:
    """For a transformers model's input embeddings. Any other model is left as it is."""
    try:
        table = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        table = None
    is_plain = type(table) is torch.nn.Embedding and not (table.sparse or table.scale_grad_by_freq)
    if not (is_plain and table.weight.requires_grad and table.weight.numel() >= LARGE):
        yield
        return
    dense = torch.empty_like(table.weight)  # Never touched, and so never resident, if a tied output layer gives one.

    def densify(weight: Any) -> None:
        if weight.grad.is_sparse:  # The step's first pass. Autograd adds the later ones in place.
            weight.grad = dense.zero_().add_(weight.grad)

    table.sparse = True
    try:
        with table.weight.register_post_accumulate_grad_hook(densify):
            yield
    finally:
        table.sparse = False
