"""Each optimizer of a run, with its parameters, schedule and clipping."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from ..config import Config
from ..config.checks import checked
from ..config.options import Optimization
from ..config.types import Count
from ..errors import SurestepError
from ..storage.tensors import plain_name
from .from_options import ADAMS, make_optimizer
from .parameters import check_globs, chosen_for
from .schedules import RunLength, Schedule, plateau_arguments


class UpdaterOptions(Optimization):
    """What one optimizer may set for itself. The rest comes from the run's options."""

    params: Any = None
    loss: str | None = None
    every: Count = 1


class Updater:
    """Owns one optimizer and its schedule. A run with a single one calls it ""."""

    def __init__(
        self, name: str, optimizer: torch.optim.Optimizer, scheduler: Any, options: UpdaterOptions, length: RunLength
    ) -> None:
        self.name = name
        self.optimizer = optimizer
        self.plateau = None if scheduler else plateau_arguments(options)
        self.scheduler = scheduler or Schedule.from_options(optimizer, options, length)
        self.max_grad_norm = options.max_grad_norm
        self.loss = options.loss
        self.every = options.every
        # Noted now, because DeepSpeed replaces the groups' parameters, and a checkpoint their settings.
        groups = optimizer.param_groups
        self.parameters: list[torch.nn.Parameter] = [parameter for group in groups for parameter in group["params"]]
        self.settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        self.group_sizes = [len(group["params"]) for group in groups]
        # Fused SGD is left out: it does not initialize its momentum when the first step is skipped.
        self.fused = isinstance(optimizer, ADAMS) and all(group["fused"] for group in groups)

    def key(self, figure: str) -> str:
        return f"{figure}/{self.name}" if self.name else figure

    def reapply_settings(self) -> None:
        """Loading a checkpoint brings its settings back. This launch's win."""
        rates = self.scheduler.get_last_lr()
        for group, settings, lr in zip(self.optimizer.param_groups, self.settings, rates, strict=True):
            group.update(settings, lr=lr)


def _options(name: str, own: Mapping[str, Any], config: Config, is_one_of_several: bool) -> UpdaterOptions:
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


def build_updaters(
    model: torch.nn.Module, config: Config, optimizers: Any, length: RunLength, device: torch.device
) -> list[Updater]:
    """`optimizers` is the Trainer's argument. A parameter that none of them holds is frozen."""
    by_name = optimizers if isinstance(optimizers, Mapping) and optimizers else {"": optimizers or {}}
    trainable = {plain_name(key): parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    updaters = []
    for name, given in by_name.items():
        options = _options(name, given if isinstance(given, Mapping) else {}, config, len(by_name) > 1)
        optimizer, scheduler = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        if isinstance(given, Mapping):
            check_globs("param_groups", options.param_groups, trainable)
            named = trainable if options.params is None else chosen_for(name, options.params, trainable)
            if not named:
                raise SurestepError("There is no parameter to train. Check freeze, train_only and requires_grad.")
            optimizer = make_optimizer(options, model, named, device)
        elif not isinstance(optimizer, torch.optim.Optimizer):
            raise SurestepError(
                f"optimizers holds {given!r}. Give a mapping of options, an optimizer, or (optimizer, scheduler)."
            )
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise SurestepError(
                "A ReduceLROnPlateau needs a figure. Leave it out, and set lr_scheduler to reduce_on_plateau."
            )
        updaters.append(Updater(name, optimizer, scheduler, options, length))

    counts = Counter(parameter for updater in updaters for parameter in updater.parameters)
    for name, parameter in model.named_parameters():
        if (count := counts.pop(parameter, 0)) > 1:
            raise SurestepError(f"{name} belongs to {count} optimizers. Give each parameter to one.")
        if not count:
            parameter.requires_grad_(False)
    if counts:
        raise SurestepError("An optimizer holds tensors that are not parameters of the model. Make them part of it.")
    return updaters
