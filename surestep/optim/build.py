"""Each optimizer of a run, with its parameters, schedule and clipping.

Makes the torch optimizer that the options describe.
"""

import inspect
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch

from ..config import Config
from ..config.options import Optimization
from ..config.types import Count, arguments_as_meant
from ..config.validation import checked
from ..errors import SurestepError, did_you_mean
from ..startup import importing
from ..storage.tensors import full_shape, matches
from .parameters import Named, check_globs, chosen_for, named_parameters, sparse_tables, undecayed, vocabulary_tables
from .schedules import RunLength, Schedule, plateau_arguments
from .user import JointOptimizer, check_optimizers, kind_of, schedulers_in, take_given, warn_of_unused_options

ADAMS = (torch.optim.Adam, torch.optim.AdamW)  # Before torch 2.7, the second is no subclass of the first.
HAVE_FUSED_ADAM = {"cpu", "cuda"}
SINCE_TORCH = {"muon": "2.9"}


class UpdaterOptions(Optimization):
    """What one optimizer may set for itself. The rest comes from the run's options."""

    params: Any = None
    loss: str | None = None
    every: Count = 1


def options_for(name: str, own: Mapping[str, Any], config: Config, is_one_of_several: bool) -> UpdaterOptions:
    # Arguments belong to the run's optimizer or schedule, and do not carry over to another kind.
    shared = {key: getattr(config, key) for key in Optimization.model_fields if key.removesuffix("_args") not in own}
    if "warmup_ratio" in own:
        shared["warmup_steps"] = None
    places = dict.fromkeys(own, f'optimizers["{name}"]')
    options = checked(UpdaterOptions, {**shared, **own}, UpdaterOptions.model_fields, places)
    if is_one_of_several:
        options.params = name if options.params is None else options.params
        options.loss = options.loss or f"{name}_loss"
    return options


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
    without_decay, sparse = undecayed(model), sparse_tables(model)
    rules = list(options.param_groups.items())
    groups: dict[tuple[int, bool], dict[str, Any]] = {}
    for name, parameter in named.items():
        rule = next((index for index, (glob, _) in enumerate(rules) if matches(name, [glob])), -1)
        is_undecayed = parameter in without_decay
        settings = {"lr": options.lr, "weight_decay": options.weight_decay, "undecayed": is_undecayed}
        if rule >= 0:
            settings |= rules[rule][1].model_dump(exclude_none=True)
        if is_undecayed or (parameter in sparse and settings["weight_decay"]):  # No optimizer decays a sparse table.
            is_undecayed = True
            settings |= {"weight_decay": 0.0, "undecayed": True}
        groups.setdefault((rule, is_undecayed), {**settings, "params": []})["params"].append(parameter)
    return [groups[key] for key in sorted(groups)]


def _arguments(takes: Mapping[str, inspect.Parameter], given: Mapping[str, Any]) -> dict[str, Any]:
    """Each is read by its default: torch checks few of their types, and some only in mid-run."""
    texts = [
        name
        for name, each in takes.items()
        if isinstance(each.default, str) or re.search(r"\bstr\b", str(each.annotation))
    ]
    arguments = arguments_as_meant(given, texts)
    for name, value in arguments.items():
        default = takes[name].default if name in takes and name not in texts else None
        if isinstance(value, str) and isinstance(default, int | float | tuple):
            kind = "true or false" if isinstance(default, bool) else f"like {default}"
            raise SurestepError(f'optimizer_args has {name}: "{value}", but that should be {kind}.')
    return {name: tuple(value) if isinstance(value, list) else value for name, value in arguments.items()}


def _made(
    kind: Any, options: Optimization, model: torch.nn.Module, named: Named, device: torch.device
) -> torch.optim.Optimizer:
    takes = inspect.signature(kind).parameters
    arguments = _arguments(takes, options.optimizer_args)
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


def _taken_by(kind: type, model: torch.nn.Module, named: Named, is_late: bool) -> Named | None:
    """What an optimizer that cannot take every parameter gets. None for any other."""
    sparse = sparse_tables(model)
    if kind is torch.optim.SparseAdam:
        taken = {name: each for name, each in named.items() if each in sparse}
        return taken if sparse or is_late else None  # The forward pass itself may ask for sparse gradients.
    if kind is not getattr(torch.optim, "Muon", None):
        return None
    matrices = {name: each for name, each in named.items() if len(full_shape(each)) == 2 and each not in sparse}
    if len(matrices) == len(named) and not is_late:
        return matrices
    tables = vocabulary_tables(model)
    return {name: each for name, each in matrices.items() if each not in tables}


def make_optimizer(
    options: Optimization, model: torch.nn.Module, named: Named, device: torch.device, is_late: bool = False
) -> torch.optim.Optimizer:
    """With `is_late`, it is for parameters that start to train during the run."""
    kind = optimizer_class(options.optimizer)
    if (taken := _taken_by(kind, model, named, is_late)) is None:
        return _made(kind, options, model, named, device)
    parts = [_made(kind, options, model, taken, device)] if taken else []
    if rest := {name: each for name, each in named.items() if name not in taken}:
        parts.append(_made(torch.optim.AdamW, options.model_copy(update={"optimizer_args": {}}), model, rest, device))
    return JointOptimizer(parts)


class Updater:
    """Owns one optimizer and its schedule. A run with a single one calls it ""."""

    def __init__(self, name: str, given: Any, options: UpdaterOptions, length: RunLength, is_users: bool) -> None:
        self.name = name
        self.options = options
        self.is_users = is_users  # Else the options made it.
        self.optimizer, scheduler = take_given(given, options, length)
        self.kind = kind_of(self.optimizer)
        self.plateau = None if scheduler else plateau_arguments(options)
        self.scheduler = scheduler or Schedule.from_options(self.optimizer, options, length)
        self.max_grad_norm = options.max_grad_norm
        self.loss = options.loss
        self.every = options.every
        self.settings: list[dict[str, Any]] = []
        self.note_groups()

    def note_groups(self) -> None:
        """Noted here, because DeepSpeed replaces the groups' parameters, and a checkpoint their settings."""
        groups = self.optimizer.param_groups
        self.parameters: list[torch.nn.Parameter] = [parameter for group in groups for parameter in group["params"]]
        self.settings += [{key: each[key] for key in each if key != "params"} for each in groups[len(self.settings) :]]
        self.group_sizes = [len(group["params"]) for group in groups]
        # Fused SGD is left out: it does not initialize its momentum when the first step is skipped.
        self.fused = isinstance(self.optimizer, ADAMS) and all(group["fused"] for group in groups)

    def key(self, figure: str) -> str:
        return f"{figure}/{self.name}" if self.name else figure

    def advance(self, ends_epoch: bool) -> None:
        """After a step. Our own schedules count steps, whatever `lr_interval` is."""
        for scheduler in schedulers_in(self.scheduler):
            if ends_epoch or self.options.lr_interval == "step" or isinstance(scheduler, Schedule):
                scheduler.step()

    def reapply_settings(self) -> None:
        """Loading a checkpoint brings its settings back. This launch's win."""
        rates = iter(self.scheduler.get_last_lr())
        for group, settings in zip(self.optimizer.param_groups, self.settings, strict=True):
            group.update(settings, lr=next(rates, settings["lr"]))


def build_updaters(
    model: torch.nn.Module, config: Config, optimizers: Any, length: RunLength, device: torch.device
) -> list[Updater]:
    """`optimizers` is the Trainer's argument."""
    by_name = optimizers if isinstance(optimizers, Mapping) and optimizers else {"": optimizers or {}}
    named, updaters = named_parameters(model), []
    for name, given in by_name.items():
        is_users = not isinstance(given, Mapping)
        options = options_for(name, {} if is_users else given, config, len(by_name) > 1)
        if not is_users:
            check_globs("param_groups", options.param_groups, named)
            trained = {key: each for key, each in chosen_for(name, options.params, named).items() if each.requires_grad}
            if not trained:
                raise SurestepError("There is no parameter to train. Check freeze, train_only and requires_grad.")
            given = make_optimizer(options, model, trained, device)
        updaters.append(Updater(name, given, options, length, is_users))
    check_optimizers(model, [updater.optimizer for updater in updaters], config)
    makes_schedule = any(isinstance(each, Schedule) for it in updaters for each in schedulers_in(it.scheduler))
    warn_of_unused_options(config, not all(updater.is_users for updater in updaters), makes_schedule)
    return updaters
