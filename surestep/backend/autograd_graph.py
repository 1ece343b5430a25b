"""Walks the autograd graph behind a loss."""

from collections.abc import Iterator

import torch
from torch.autograd.graph import Node


def walk_graph(loss: torch.Tensor) -> Iterator[tuple[Node, torch.Tensor | None]]:
    """Yield each node once, with the leaf tensor whose gradient it accumulates, if it is such a node."""
    stack = [loss.grad_fn]
    visited = set()
    while stack:
        node = stack.pop()
        if node is not None and node not in visited:
            visited.add(node)
            stack += [parent for parent, _ in node.next_functions]
            yield node, getattr(node, "variable", None)
