"""Makes the torch optimizer that the options describe."""

import inspect
from importlib import import_module
from typing import Any

import torch

from ..config.options import Optimization
from ..errors import SurestepError, did_you_mean
from ..startup import importing
from ..storage.tensors import matches
from .parameters import Named, undecayed

ADAMS = (torch.optim.Adam, torch.optim.AdamW)  # Before torch 2.7, the second is no subclass of the first.
HAVE_FUSED_ADAM = {"cpu", "cuda"}
SINCE_TORCH = {"muon": "2.9"}


def optimizer_class(name: str) -> type[torch.optim.Optimizer]:
    known = {
        key.lower(): value for key, value in vars(torch.optim).items() if inspect.isclass(value) and key != "Optimizer"
    }
    found = known.get(name.lower().removeprefix("torch.optim.").removesuffix("_fused").removesuffix("_torch"))
    if found is None and (since := SINCE_TORCH.get(name.lower().removeprefix("torch.optim."))):
        raise SurestepError(
            f'optimizer "{name}" needs torch {since} or newer, and this is {torch.__version__}. '
            "Upgrade torch, or use another optimizer."
        )
    module, _, attribute = name.replace(":", ".").rpartition(".")
    if found is None and module:
        try:
            found = getattr(import_module(module), attribute)
        except (ImportError, AttributeError) as error:
            raise SurestepError(f'optimizer is "{name}", but: {error}. Check the import path.') from None
    if not (inspect.isclass(found) and issubclass(found, torch.optim.Optimizer)):
        raise SurestepError(
            f'optimizer is "{name}", but should be a torch.optim class or the import path of '
            f"one.{did_you_mean(name, known)}"
        )
    if found is torch.optim.LBFGS:
        raise SurestepError(
            "optimizer LBFGS repeats the forward pass inside its step, which surestep cannot do. Use another."
        )
    return found


def _groups(options: Optimization, model: torch.nn.Module, named: Named) -> list[dict[str, Any]]:
    """One group for each rule of `param_groups`, with and without decay. Checkpoints depend on their order."""
    without_decay = undecayed(model)
    rules = list(options.param_groups.items())
    groups: dict[tuple[int, bool], dict[str, Any]] = {}
    for name, parameter in named.items():
        rule = next((index for index, (glob, _) in enumerate(rules) if matches(name, [glob])), -1)
        is_undecayed = parameter in without_decay
        settings = {"lr": options.lr, "weight_decay": options.weight_decay, "undecayed": is_undecayed}
        if rule >= 0:
            settings |= rules[rule][1].model_dump(exclude_none=True)
        if is_undecayed:
            settings["weight_decay"] = 0.0
        groups.setdefault((rule, is_undecayed), {**settings, "params": []})["params"].append(parameter)
    return [groups[key] for key in sorted(groups)]


def make_optimizer(
    options: Optimization, model: torch.nn.Module, named: Named, device: torch.device
) -> torch.optim.Optimizer:
    kind: Any = optimizer_class(options.optimizer)
    takes = inspect.signature(kind).parameters
    arguments = {
        key: tuple(value) if isinstance(value, list) else value for key, value in options.optimizer_args.items()
    }
    if misplaced := {"lr", "weight_decay"} & arguments.keys():
        raise SurestepError(f"optimizer_args holds {misplaced.pop()}, which is an option of its own. Move it there.")
    can_fuse = device.type in HAVE_FUSED_ADAM and all(parameter.is_floating_point() for parameter in named.values())
    if issubclass(kind, ADAMS) and "fused" in takes and can_fuse and "foreach" not in arguments:
        arguments.setdefault("fused", True)
    try:
        with importing():  # The first optimizer imports torch._dynamo.
            return kind(_groups(options, model, named), lr=options.lr, **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SurestepError(
            f"optimizer_args is {options.optimizer_args}, but {kind.__name__} says: {error}. "
            f"It takes {list(takes)[1:]}."
        ) from None
