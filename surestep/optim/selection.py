"""Select a model's parameters, by glob or by their role in the model."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import SurestepError, did_you_mean
from ..storage.tensors import full_shape, matches_any, strip_compile_prefix

NamedParameters = dict[str, nn.Parameter]
# Maps a parameter to the one that has taken its place, such as its FSDP shard or its fp32 master copy.
ParameterReplacements = Mapping[Any, nn.Parameter]


def named_parameters(model: nn.Module) -> NamedParameters:
    """Return the parameters by the names that the user knows, without the prefixes that wrappers add."""
    return {strip_compile_prefix(name): parameter for name, parameter in model.named_parameters()}


def check_globs(option: str, globs: Iterable[str], names: Collection[str]) -> None:
    """Raise an error that names `option` if one of its `globs` matches none of the parameters' `names`."""
    for glob in globs:
        if not any(matches_any(name, [glob]) for name in names):
            raise SurestepError(
                f'{option} has "{glob}", which matches no parameter. Their names are like {", ".join(list(names)[:4])}.'
                + did_you_mean(glob, names)
            )


def select_parameters(
    optimizer_name: str, params: str | nn.Module | Iterable[str | nn.Module | Tensor] | None, named: NamedParameters
) -> NamedParameters:
    """Return the parameters that an optimizer's `params` setting selects from `named`.

    The setting lists globs, modules or parameters. None selects all parameters.
    """
    if params is None:
        return named
    selectors = [params] if isinstance(params, str | nn.Module) else params
    globs = []
    listed: set[Tensor] = set()
    for selector in selectors:
        if isinstance(selector, str):
            globs.append(selector)
        elif isinstance(selector, nn.Module):
            listed.update(selector.parameters())
        else:
            listed.add(selector)
    check_globs(f'The optimizer "{optimizer_name}"', globs, named)
    return {name: parameter for name, parameter in named.items() if parameter in listed or matches_any(name, globs)}


def find_no_decay_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return the biases and norm weights, which get no weight decay.

    Models name them in many ways, so they are recognized by their shape and their module's class.
    """
    no_decay = set()
    for module in model.modules():
        is_norm = isinstance(module, nn.LayerNorm | nn.RMSNorm)  # Their weights can have several dimensions.
        for name, parameter in module.named_parameters(recurse=False):
            shape = full_shape(parameter)
            # A bias or gain may be shaped for broadcasting, as (1, C, 1, 1). The weight of a layer with one output
            # has such a shape too, but is decayed.
            is_for_broadcasting = sum(size > 1 for size in shape) < 2 and not name.startswith("weight")
            if len(shape) < 2 or is_norm or is_for_broadcasting or name == "bias":
                no_decay.add(parameter)
    return no_decay


def find_sparse_embeddings(model: nn.Module) -> set[nn.Parameter]:
    """Return the embedding weights whose gradients are sparse. A weight that is tied to a dense layer is not one."""
    uses: Counter[nn.Parameter] = Counter()
    for module in model.modules():
        uses.update(module.parameters(recurse=False))
    sparse_uses = Counter(layer.weight for layer in _embedding_layers(model) if layer.sparse)
    return {weight for weight, count in uses.items() if count == sparse_uses[weight]}


def find_embedding_weights(model: nn.Module) -> set[Tensor]:
    """Return the weights of the embeddings."""
    return {layer.weight for layer in _embedding_layers(model)}


def find_vocabulary_weights(model: nn.Module) -> set[Tensor]:
    """Return the weights of the embeddings, and of a transformers model's output layer."""
    layers = _embedding_layers(model)
    for module in model.modules():
        get_output_layer = getattr(module, "get_output_embeddings", None)
        if get_output_layer is not None:
            layers.append(get_output_layer())
    return {layer.weight for layer in layers if hasattr(layer, "weight")}


def _embedding_layers(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
