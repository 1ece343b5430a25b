"""Choosing parameters: by glob, for freezing, and for weight decay."""

from collections.abc import Collection, Iterable
from typing import Any

import torch

from ..config import Config
from ..errors import SurestepError, did_you_mean
from ..storage.tensors import full_shape, matches, plain_name

Named = dict[str, torch.nn.Parameter]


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


def chosen_for(optimizer: str, params: Any, named: Named) -> Named:
    """Those of `named` that an optimizer's `params` setting means: globs, modules or parameters."""
    globs = []
    listed: set[torch.Tensor] = set()
    for each in [params] if isinstance(params, str | torch.nn.Module) else params:
        if isinstance(each, str):
            globs.append(each)
        else:
            listed.update(each.parameters() if isinstance(each, torch.nn.Module) else [each])
    check_globs(f'The optimizer "{optimizer}"', globs, named)
    return {key: parameter for key, parameter in named.items() if parameter in listed or matches(key, globs)}


def freeze(model: torch.nn.Module, config: Config) -> None:
    named = {plain_name(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)}
    check_globs("freeze", config.freeze, named)
    check_globs("train_only", config.train_only, named)
    wanted = {
        parameter for name, parameter in named.items() if not config.train_only or matches(name, config.train_only)
    }
    for name, parameter in named.items():
        if parameter not in wanted or matches(name, config.freeze):
            parameter.requires_grad_(False)
