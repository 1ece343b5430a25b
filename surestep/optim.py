"""Optimizers: which parameters each one updates, and with what settings."""

import inspect
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

import torch

from .config import Config, Optimization
from .errors import SurestepError, did_you_mean
from .options import Count, checked
from .schedules import SHAPES, Schedule, curve, reduce_on_plateau
from .startup import importing


@dataclass
class Updater:
    """One optimizer with all that belongs to it. A run with a single one calls it ""."""

    name: str
    optimizer: torch.optim.Optimizer
    scheduler: Any
    max_grad_norm: float
    loss: str | None = None
    every: int = 1
    plateau: dict[str, Any] | None = None  # The schedule's arguments, if it reacts to the monitored figure.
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


def matches(name: str, globs: Iterable[str]) -> bool:
    """A glob matches a tensor's name, or the name of a module around it."""
    return any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for glob in globs)


def _check_globs(option: str, globs: Iterable[str], names: Collection[str]) -> None:
    for glob in globs:
        if not any(matches(name, [glob]) for name in names):
            raise SurestepError(
                f'{option} has "{glob}", which matches no parameter. Their names are like {", ".join(list(names)[:4])}.'
                + did_you_mean(glob, names)
            )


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
    rules = list(options.param_groups.items())
    for name, parameter in named.items():
        rule = next((index for index, (glob, _) in enumerate(rules) if matches(name, [glob])), -1)
        settings = {"lr": options.lr, "weight_decay": options.weight_decay, "undecayed": parameter in undecayed}
        settings |= rules[rule][1].model_dump(exclude_none=True) if rule >= 0 else {}
        settings |= {"weight_decay": 0.0} if settings["undecayed"] else {}
        groups.setdefault((rule, settings["undecayed"]), {**settings, "params": []})["params"].append(parameter)
    try:
        with importing():  # The first optimizer imports torch._dynamo.
            return kind([groups[key] for key in sorted(groups)], lr=options.lr, **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SurestepError(
            f"optimizer_args is {options.optimizer_args}, but {kind.__name__} says: {error}. "
            f"It takes {list(takes)[1:]}."
        ) from None


class _Spec(Optimization):
    """One of several optimizers. What it leaves out comes from the run's options."""

    params: Any = None
    loss: str | None = None
    every: Count = 1


def _chosen(name: str, params: Any, named: dict[str, torch.nn.Parameter]) -> dict[str, torch.nn.Parameter]:
    given = [params] if isinstance(params, str | torch.nn.Module) else list(params)
    globs = [each for each in given if isinstance(each, str)]
    _check_globs(f'The optimizer "{name}"', globs, named)
    listed = {
        p
        for each in given
        if not isinstance(each, str)
        for p in (each.parameters() if isinstance(each, torch.nn.Module) else [each])
    }
    return {key: parameter for key, parameter in named.items() if parameter in listed or matches(key, globs)}


def _updater(
    name: str,
    given: Any,
    model: torch.nn.Module,
    config: Config,
    several: bool,
    length: tuple[int, int],
    device: torch.device,
) -> Updater:
    optimizer, scheduler = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    ready = isinstance(optimizer, torch.optim.Optimizer)
    if not ready and not isinstance(given, Mapping):
        raise SurestepError(
            f"optimizers holds {given!r}. Give a mapping of options, an optimizer, or (optimizer, scheduler)."
        )
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise SurestepError(
            "A ReduceLROnPlateau needs a figure. Leave it out, and set lr_scheduler to reduce_on_plateau."
        )
    own = {} if ready else dict(given)
    # Arguments belong to the run's optimizer or schedule, and do not carry over to another kind.
    shared = {key: getattr(config, key) for key in Optimization.model_fields if key.removesuffix("_args") not in own}
    shared |= {"warmup_steps": None} if "warmup_ratio" in own else {}
    spec = checked(_Spec, shared | own, _Spec.model_fields, dict.fromkeys(own, f'optimizers["{name}"]'))
    if not ready:
        named = {plain_name(key): parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
        _check_globs("param_groups", spec.param_groups, named)
        if several or spec.params is not None:
            named = _chosen(name, name if spec.params is None else spec.params, named)
        if not named:
            raise SurestepError("There is no parameter to train. Check freeze, train_only and requires_grad.")
        optimizer = _optimizer(spec, model, named, device)
    on_plateau = scheduler is None and SHAPES.get(spec.lr_scheduler) is reduce_on_plateau
    if scheduler is None:
        lowest = (spec.final_lr or spec.lr_scheduler_args.get("min_lr", 0)) / (spec.lr or 1)
        scheduler = Schedule(optimizer, curve(spec, *length), lowest)
    plateau = {
        key: value for key, value in spec.lr_scheduler_args.items() if key in ("factor", "patience", "threshold")
    }
    loss = spec.loss or (f"{name}_loss" if several else None)
    return Updater(name, optimizer, scheduler, spec.max_grad_norm, loss, spec.every, plateau if on_plateau else None)


def freeze(model: torch.nn.Module, config: Config) -> None:
    named = {plain_name(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)}
    _check_globs("freeze", config.freeze, named)
    _check_globs("train_only", config.train_only, named)
    wanted = {
        parameter for name, parameter in named.items() if not config.train_only or matches(name, config.train_only)
    }
    for name, parameter in named.items():
        if parameter not in wanted or matches(name, config.freeze):
            parameter.requires_grad_(False)


def build_updaters(
    model: torch.nn.Module, config: Config, optimizers: Any, length: tuple[int, int], device: torch.device
) -> list[Updater]:
    """`length` is the run's steps, and an epoch's."""
    specs = optimizers if isinstance(optimizers, Mapping) and optimizers else {"": optimizers or {}}
    updaters = [_updater(name, given, model, config, len(specs) > 1, length, device) for name, given in specs.items()]
    counts = Counter(parameter for updater in updaters for parameter in updater.parameters)
    for name, parameter in model.named_parameters():
        if (count := counts.pop(parameter, 0)) > 1:
            raise SurestepError(f"{name} belongs to {count} optimizers. Give each parameter to one.")
        if not count:
            parameter.requires_grad_(False)
    if counts:
        raise SurestepError("An optimizer holds tensors that are not parameters of the model. Make them part of it.")
    return updaters
