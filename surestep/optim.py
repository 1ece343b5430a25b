"""Optimizers: which parameters each one updates, and with what settings."""

import inspect
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch

from .config import Config, Optimization
from .errors import SurestepError, did_you_mean
from .schedules import Schedule, curve


@dataclass
class Updater:
    """One optimizer with all that belongs to it. A run with a single one calls it ""."""

    name: str
    optimizer: torch.optim.Optimizer
    scheduler: Any
    max_grad_norm: float
    loss: str | None = None
    every: int = 1
    parameters: list[torch.nn.Parameter] = field(init=False)
    settings: list[dict[str, Any]] = field(init=False)
    group_sizes: list[int] = field(init=False)
    fused: bool = field(init=False)

    def __post_init__(self) -> None:
        groups = self.optimizer.param_groups
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self.settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        self.group_sizes = [len(group["params"]) for group in groups]
        # Fused SGD is left out: it does not initialize its momentum when the first step is skipped.
        self.fused = isinstance(self.optimizer, torch.optim.Adam) and all(group["fused"] for group in groups)

    def key(self, figure: str) -> str:
        return f"{figure}/{self.name}" if self.name else figure

    def reapply(self) -> None:
        """Loading a checkpoint brings its settings back. This launch's win."""
        rates = self.scheduler.get_last_lr()
        for group, settings, lr in zip(self.optimizer.param_groups, self.settings, rates, strict=True):
            group.update(settings, lr=lr)


def plain_name(name: str) -> str:
    """A tensor's name without what torch.compile adds."""
    return name.replace("_orig_mod.", "")


def full_shape(tensor: torch.Tensor) -> torch.Size:
    """Under ZeRO-3 a parameter is empty, and carries its shape beside it."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


def _undecayed(model: torch.nn.Module) -> set[torch.nn.Parameter]:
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


def optimizer_class(name: str) -> Any:
    known = {
        key.lower(): value for key, value in vars(torch.optim).items() if inspect.isclass(value) and key != "Optimizer"
    }
    found = known.get(name.lower().removeprefix("torch.optim.").removesuffix("_fused").removesuffix("_torch"))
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


def _optimizer(
    options: Optimization, model: torch.nn.Module, named: dict[str, torch.nn.Parameter], device: torch.device
) -> torch.optim.Optimizer:
    kind = optimizer_class(options.optimizer)
    takes = inspect.signature(kind).parameters
    arguments = {
        key: tuple(value) if isinstance(value, list) else value for key, value in options.optimizer_args.items()
    }
    if misplaced := {"lr", "weight_decay"} & arguments.keys():
        raise SurestepError(f"optimizer_args holds {misplaced.pop()}, which is an option of its own. Move it there.")
    can_fuse = device.type in ("cpu", "cuda") and all(parameter.is_floating_point() for parameter in named.values())
    if issubclass(kind, torch.optim.Adam) and "fused" in takes and can_fuse and "foreach" not in arguments:
        arguments.setdefault("fused", True)

    undecayed = _undecayed(model)
    groups: dict[Any, dict[str, Any]] = {}
    for parameter in named.values():
        exempt = parameter in undecayed
        settings = {"lr": options.lr, "weight_decay": 0.0 if exempt else options.weight_decay}
        groups.setdefault(exempt, {**settings, "params": []})["params"].append(parameter)
    try:
        return kind(list(groups.values()), lr=options.lr, **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SurestepError(
            f"optimizer_args is {options.optimizer_args}, but {kind.__name__} says: {error}. "
            f"It takes {list(takes)[1:]}."
        ) from None


def build_updaters(model: torch.nn.Module, config: Config, total_steps: int, device: torch.device) -> list[Updater]:
    named = {plain_name(name): parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not named:
        raise SurestepError("The model has no parameter to train. Check requires_grad.")
    optimizer = _optimizer(config, model, named, device)
    return [Updater("", optimizer, Schedule(optimizer, curve(config, total_steps)), config.max_grad_norm)]
