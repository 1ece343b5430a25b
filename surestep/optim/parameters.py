"""Choosing parameters: by glob, and by what they are for."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ..errors import SurestepError, did_you_mean
from ..storage.tensors import full_shape, matches, plain_name

Named = dict[str, torch.nn.Parameter]
Replaced = Mapping[Any, Any]  # From a parameter to the one that now stands in its place.


def named_parameters(model: torch.nn.Module) -> Named:
    return {plain_name(name): parameter for name, parameter in model.named_parameters()}


def check_globs(option: str, globs: Iterable[str], names: Collection[str]) -> None:
    for glob in globs:
        if not any(matches(name, [glob]) for name in names):
            raise SurestepError(
                f'{option} has "{glob}", which matches no parameter. Their names are like {", ".join(list(names)[:4])}.'
                + did_you_mean(glob, names)
            )


def undecayed(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    """Biases and norm weights, known by their shape and their module's class, whatever they are called."""
    found = set()
    for module in model.modules():
        is_norm = isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm)  # These can span several dimensions.
        for name, parameter in module.named_parameters(recurse=False):
            shape = full_shape(parameter)
            # A bias or gain may be shaped for broadcasting, as (1, C, 1, 1). A layer with one output is neither.
            broadcasts = sum(size > 1 for size in shape) < 2 and not name.startswith("weight")
            if len(shape) < 2 or is_norm or broadcasts or name == "bias":
                found.add(parameter)
    return found


def _tables(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag)]


def sparse_tables(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    """Those whose gradient is sparse. That of a table which is tied to a dense layer is not."""
    uses = Counter(each for module in model.modules() for each in module.parameters(recurse=False))
    sparse_uses = Counter(table.weight for table in _tables(model) if table.sparse)
    return {weight for weight, count in sparse_uses.items() if count == uses[weight]}


def vocabulary_tables(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    """Embeddings, and a transformers model's output layer."""
    owners: list[Any] = [each for each in model.modules() if hasattr(each, "get_output_embeddings")]
    heads = [each.get_output_embeddings() for each in owners]
    return {layer.weight for layer in (*_tables(model), *heads) if hasattr(layer, "weight")}


def chosen_for(optimizer: str, params: Any, named: Named) -> Named:
    """Those of `named` that an optimizer's `params` setting means: globs, modules or parameters."""
    if params is None:
        return named
    globs = []
    listed: set[torch.Tensor] = set()
    for each in [params] if isinstance(params, str | torch.nn.Module) else params:
        if isinstance(each, str):
            globs.append(each)
        else:
            listed.update(each.parameters() if isinstance(each, torch.nn.Module) else [each])
    check_globs(f'The optimizer "{optimizer}"', globs, named)
    return {key: parameter for key, parameter in named.items() if parameter in listed or matches(key, globs)}
