"""Make the torch optimizer that the options `optimizer`, `optimizer_args` and `param_groups` describe."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from importlib import import_module

import torch
from torch import nn
from torch.optim import Optimizer

from ..config.options import OptimizationOptions
from ..config.types import parse_arguments
from ..errors import SurestepError, did_you_mean, require
from ..startup import fast_imports
from ..storage.tensors import full_shape, matches_any
from ..user_types import StateDict
from .joint import JointOptimizer
from .selection import (
    NamedParameters,
    find_embedding_weights,
    find_no_decay_parameters,
    find_sparse_embeddings,
    find_vocabulary_weights,
)

FUSED_ADAM_DEVICES = {"cpu", "cuda"}  # The device types on which Adam and AdamW use their fused kernel by default.
_EIGHT_BIT_CLASSES = {"adamw_8bit": "AdamW8bit", "paged_adamw_8bit": "PagedAdamW8bit"}  # They are in eight_bit.py.


def make_optimizer(
    options: OptimizationOptions,
    model: nn.Module,
    named: NamedParameters,
    device: torch.device,
    *,
    mid_run: bool = False,
) -> Optimizer:
    """Return an optimizer for the parameters `named` of `model`.

    Muon and SparseAdam cannot take every parameter. For them the result is a JointOptimizer, which presents them and an
    AdamW for the other parameters as one optimizer.

    `mid_run` says that `named` holds only parameters that were unfrozen during the run.
    """
    optimizer_class = find_optimizer_class(options.optimizer)
    if options.optimizer.lower() in _EIGHT_BIT_CLASSES:
        return _make_8bit_optimizer(optimizer_class, options, model, named, device)
    if optimizer_class is torch.optim.Muon:
        supported = _select_for_muon(model, named, mid_run)
    elif optimizer_class is torch.optim.SparseAdam:
        sparse = find_sparse_embeddings(model)
        if not sparse and not mid_run:  # The forward pass may ask for sparse gradients itself, through F.embedding.
            return _instantiate(optimizer_class, options, model, named, device)
        supported = {name: parameter for name, parameter in named.items() if parameter in sparse}
    else:
        return _instantiate(optimizer_class, options, model, named, device)

    parts = []
    if supported:
        parts.append(_instantiate(optimizer_class, options, model, supported, device))
    rest = {name: parameter for name, parameter in named.items() if name not in supported}
    if rest:
        adamw_options = options.model_copy(update={"optimizer_args": {}})
        parts.append(_instantiate(torch.optim.AdamW, adamw_options, model, rest, device))
    return JointOptimizer(parts)


def find_optimizer_class(name: str) -> type[Optimizer]:
    """Return the class that `name` means: one of torch.optim's, in any case, an 8-bit AdamW, or an import path."""
    if name.lower() in _EIGHT_BIT_CLASSES:
        require("bitsandbytes", "quantize")
        from . import eight_bit

        return getattr(eight_bit, _EIGHT_BIT_CLASSES[name.lower()])
    torch_classes = {
        key.lower(): value for key, value in vars(torch.optim).items() if inspect.isclass(value) and key != "Optimizer"
    }
    # The suffixes are those of transformers' names, such as "adamw_torch_fused".
    short_name = name.lower().removeprefix("torch.optim.").removesuffix("_fused").removesuffix("_torch")
    optimizer_class = torch_classes.get(short_name)
    module, _, attribute = name.replace(":", ".").rpartition(".")
    if optimizer_class is None and module:
        try:
            optimizer_class = getattr(import_module(module), attribute)
        except (ImportError, AttributeError) as error:
            raise SurestepError(f'optimizer is "{name}", but: {error}. Check the import path.') from None
    if not (inspect.isclass(optimizer_class) and issubclass(optimizer_class, Optimizer)):
        raise SurestepError(
            f'optimizer is "{name}", but should be a torch.optim class, adamw_8bit, paged_adamw_8bit, or the import '
            f"path of an optimizer class.{did_you_mean(name, [*torch_classes, *_EIGHT_BIT_CLASSES])}"
        )
    if optimizer_class is torch.optim.LBFGS:
        raise SurestepError(
            "optimizer LBFGS repeats the forward pass inside its step, which surestep cannot do. Use another."
        )
    return optimizer_class


def _make_8bit_optimizer(
    optimizer_class: type[Optimizer],
    options: OptimizationOptions,
    model: nn.Module,
    named: NamedParameters,
    device: torch.device,
) -> Optimizer:
    from .eight_bit import check_device

    check_device(device)
    sparse = find_sparse_embeddings(model)
    for name, parameter in named.items():
        if parameter in sparse:
            raise SurestepError(
                f"{name} has sparse gradients, which {options.optimizer} cannot take. Build the embedding with "
                "sparse=False, or set optimizer to sparseadam."
            )
    return _instantiate(optimizer_class, options, model, named, device, in_32_bits=find_embedding_weights(model))


def _select_for_muon(model: nn.Module, named: NamedParameters, mid_run: bool) -> NamedParameters:
    """Return the parameters that Muon should take: the matrices, except for embeddings and the output layer."""
    sparse = find_sparse_embeddings(model)
    matrices = {
        name: parameter
        for name, parameter in named.items()
        if len(full_shape(parameter)) == 2 and parameter not in sparse
    }
    if len(matrices) == len(named) and not mid_run:  # If only matrices train, Muon takes even the embeddings.
        return matrices
    vocabulary_weights = find_vocabulary_weights(model)
    return {name: matrix for name, matrix in matrices.items() if matrix not in vocabulary_weights}


def _instantiate(
    optimizer_class: type[Optimizer],
    options: OptimizationOptions,
    model: nn.Module,
    named: NamedParameters,
    device: torch.device,
    in_32_bits: Collection[torch.Tensor] = frozenset(),
) -> Optimizer:
    signature = inspect.signature(optimizer_class).parameters
    arguments = _parse_arguments(options.optimizer_args, signature)
    misplaced = {"lr", "weight_decay"} & arguments.keys()
    if misplaced:
        raise SurestepError(f"optimizer_args has {misplaced.pop()}, which is an option of its own. Move it there.")

    has_fused_kernel = issubclass(optimizer_class, torch.optim.Adam) and "fused" in signature  # AdamW is a subclass.
    can_fuse = device.type in FUSED_ADAM_DEVICES and all(parameter.is_floating_point() for parameter in named.values())
    if has_fused_kernel and can_fuse and "foreach" not in arguments:
        arguments.setdefault("fused", True)

    construct: Callable[..., Optimizer] = optimizer_class  # Its signature is not the base class's.
    try:
        with fast_imports():  # The first optimizer imports torch._dynamo.
            return construct(_make_param_groups(options, model, named, in_32_bits), lr=options.lr, **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        accepted = list(signature)[1:]  # The first argument is the parameters.
        raise SurestepError(
            f"optimizer_args is {options.optimizer_args}, but {optimizer_class.__name__} says: {error}. "
            f"It takes {accepted}."
        ) from None


def _parse_arguments(
    optimizer_args: Mapping[str, object], signature: Mapping[str, inspect.Parameter]
) -> dict[str, object]:
    """Convert quoted values such as "1e-8", and refuse text where the argument's default is a number or a tuple.

    torch checks the types of few arguments, and of some only in the middle of the run.
    """
    text_arguments = [
        name
        for name, argument in signature.items()
        if isinstance(argument.default, str) or re.search(r"\bstr\b", str(argument.annotation))
    ]
    arguments = parse_arguments(optimizer_args, text_arguments)
    for name, value in arguments.items():
        if not isinstance(value, str) or name not in signature or name in text_arguments:
            continue
        default = signature[name].default
        if isinstance(default, int | float | tuple):
            expected = "true or false" if isinstance(default, bool) else f"like {default}"
            raise SurestepError(f'optimizer_args has {name}: "{value}", but that should be {expected}.')
    return {name: tuple(value) if isinstance(value, list) else value for name, value in arguments.items()}


def _make_param_groups(
    options: OptimizationOptions, model: nn.Module, named: NamedParameters, in_32_bits: Collection[torch.Tensor]
) -> list[StateDict]:
    """Return up to two groups for each rule of `param_groups`, one with weight decay and one without.

    The parameters that match no rule come first. Checkpoints depend on the order of the groups. `in_32_bits` are the
    parameters whose state an 8-bit optimizer must not quantize, and they get further groups.
    """
    no_decay = find_no_decay_parameters(model)
    sparse = find_sparse_embeddings(model)
    rules = list(options.param_groups.items())
    groups: dict[tuple[int, bool, bool], StateDict] = {}
    for name, parameter in named.items():
        settings = {"lr": options.lr, "weight_decay": options.weight_decay}
        rule_index = -1  # This stands for no rule, and sorts first.
        for index, (glob, overrides) in enumerate(rules):
            if matches_any(name, [glob]):
                rule_index = index
                settings |= overrides.model_dump(exclude_none=True)
                break
        # No optimizer can apply weight decay to a sparse embedding.
        is_undecayed = parameter in no_decay or (parameter in sparse and settings["weight_decay"] != 0)
        if is_undecayed:
            settings["weight_decay"] = 0.0
        if parameter in in_32_bits:
            settings["optim_bits"] = 32
        key = (rule_index, is_undecayed, parameter in in_32_bits)
        group = groups.setdefault(key, {**settings, "undecayed": is_undecayed, "params": []})
        group["params"].append(parameter)
    return [groups[key] for key in sorted(groups)]
