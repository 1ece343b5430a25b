"""Build the run's optimizers. Each is held by an `Updater`, together with its scheduler and its options.

Most runs have one Updater. A run with several losses, such as a GAN, has one for each loss. The back ends (plain
PyTorch or DDP, FSDP and DeepSpeed) read an Updater to clip the gradients and step the optimizer.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..config import Config
from ..config.options import OptimizationOptions
from ..config.types import PositiveInt
from ..config.validation import validate_options
from ..errors import SurestepError
from ..user_types import StateDict
from .factory import make_optimizer
from .joint import optimizers_in, schedulers_in
from .scheduler_adapter import SchedulerAdapter, unwrap_numpy_numbers
from .schedules import RunLength, Schedule, has_default_decay, plateau_arguments
from .selection import check_globs, find_sparse_embeddings, named_parameters, select_parameters
from .user_optimizers import is_schedule_free, make_schedule, resolve_optimizer

SPARSE_OPTIMIZERS = (torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad)  # These take sparse gradients.


class UpdaterOptions(OptimizationOptions):
    """The options of one optimizer. Those that it does not set for itself come from the run's options."""

    params: Any = None  # The globs, modules or parameters that it trains. None means all.
    loss: str | None = None  # The key of its loss, where the model returns several.
    every: PositiveInt = 1  # It runs in every step whose number is a multiple of this.


class Updater:
    """One optimizer with its scheduler and options.

    Attributes:
        name: Its key in the Trainer's `optimizers`, if that is a mapping. Otherwise the optimizer has no name, and this
            is the empty string.
        is_user_made: True if the user has passed an optimizer object, and False if surestep has made it from options.
        plateau: The keyword arguments for the Plateau callback if the schedule is reduce_on_plateau, and else None.
        fused: Whether the optimizer is Adam or AdamW with a fused kernel, which can skip a non-finite update itself.
    """

    def __init__(
        self, name: str, optimizers: object, options: UpdaterOptions, length: RunLength, *, is_user_made: bool
    ) -> None:
        self.name = name
        self.options = options
        self.length = length
        self.is_user_made = is_user_made
        self.max_grad_norm = options.max_grad_norm
        self.loss = options.loss
        self.every = options.every

        self.optimizer, user_scheduler = resolve_optimizer(optimizers, options, length)
        class_names = dict.fromkeys(type(part).__name__ for part in optimizers_in(self.optimizer))
        self.class_name = " + ".join(class_names)  # For example "Muon + AdamW". Checkpoints store it.
        if has_default_decay(options) and all(map(is_schedule_free, optimizers_in(self.optimizer))):
            options.lr_scheduler = "constant"  # Its averaging of the weights takes the place of a decay.
        self.plateau = None if user_scheduler else plateau_arguments(options)
        self.scheduler = user_scheduler or make_schedule(self.optimizer, options, length)
        self._has_user_scheduler = user_scheduler is not None
        self._schedules = [part for part in schedulers_in(self.scheduler) if isinstance(part, Schedule)]
        if self._has_user_scheduler:
            unwrap_numpy_numbers(self.scheduler, self.optimizer)

        # Each group's hyperparameters, as they were when it was first seen.
        self.initial_settings: list[StateDict] = []
        self.record_groups()

    def record_groups(self) -> None:
        """Copy the parameters and settings out of the optimizer's groups. Call it whenever the groups have changed.

        The copies are needed because DeepSpeed replaces the groups' parameters, and loading a checkpoint replaces their
        settings.
        """
        groups = self.optimizer.param_groups
        self.parameters: list[nn.Parameter] = [parameter for group in groups for parameter in group["params"]]
        self.group_sizes = [len(group["params"]) for group in groups]
        for group in groups[len(self.initial_settings) :]:
            self.initial_settings.append({key: value for key, value in group.items() if key != "params"})
        # SGD has a fused kernel too, but cannot be left to skip updates by itself: if it skips the first one, its
        # momentum buffers stay uninitialized. So it is treated like any other optimizer.
        self.fused = isinstance(self.optimizer, torch.optim.Adam) and all(group["fused"] for group in groups)

    def metric_name(self, metric: str) -> str:
        """Return the name under which this optimizer's `metric` is logged, such as "lr" or "lr/generator"."""
        return f"{metric}/{self.name}" if self.name else metric

    def peak_learning_rates(self) -> list[float]:
        """Return each group's learning rate as it was configured, before a schedule or a hook has changed it."""
        peaks = [peak for scheduler in schedulers_in(self.scheduler) for peak in getattr(scheduler, "base_lrs", ())]
        return peaks if len(peaks) == len(self.initial_settings) else [group["lr"] for group in self.initial_settings]

    def before_update(self) -> None:
        """Let the built-in schedules see the learning rates that the user's code has set for this update."""
        for schedule in self._schedules:
            schedule.before_update()

    def advance(self, ends_epoch: bool) -> None:
        """Step the schedulers after a training step.

        Under `lr_interval: epoch`, a scheduler that the user has made is stepped only at the end of an epoch. A
        built-in Schedule is always stepped, and applies `lr_interval` itself. One of timm's is told of both steps and
        epochs.
        """
        for scheduler in schedulers_in(self.scheduler):
            if isinstance(scheduler, SchedulerAdapter) and scheduler.counts_both:
                scheduler.step_update()
                if ends_epoch:
                    scheduler.step()
            elif ends_epoch or self.options.lr_interval == "step" or isinstance(scheduler, Schedule):
                scheduler.step()
        if self._has_user_scheduler:
            unwrap_numpy_numbers(self.scheduler, self.optimizer)

    def reapply_settings(self) -> None:
        """Restore the configured hyperparameters, which loading a checkpoint has overwritten.

        The learning rate comes from the scheduler.
        """
        learning_rates = iter(self.scheduler.get_last_lr())
        for group, settings in zip(self.optimizer.param_groups, self.initial_settings, strict=True):
            group.update(settings, lr=next(learning_rates, settings["lr"]))


def build_updaters(
    model: nn.Module, config: Config, optimizers: object, length: RunLength, device: torch.device
) -> list[Updater]:
    """Return the run's Updaters. `optimizers` is the Trainer's argument of that name, and may be None."""
    # Anything but a mapping of names describes a single optimizer, whose name is "". The entry {} overrides no option.
    entries = optimizers if isinstance(optimizers, Mapping) and optimizers else {"": optimizers or {}}
    named = named_parameters(model)
    updaters = []
    for name, entry in entries.items():
        # An entry is either a mapping of options, or the user's own optimizer and scheduler.
        overrides = entry if isinstance(entry, Mapping) else {}
        options = _merge_options(name, overrides, config)
        if len(entries) > 1:  # By default, the name "critic" means the module `critic` and the loss "critic_loss".
            options.params = name if options.params is None else options.params
            options.loss = options.loss or f"{name}_loss"
        if not isinstance(entry, Mapping):
            updaters.append(Updater(name, entry, options, length, is_user_made=True))
            continue
        check_globs("param_groups", options.param_groups, named)
        selected = select_parameters(name, options.params, named)
        trained = {key: parameter for key, parameter in selected.items() if parameter.requires_grad}
        if not trained:
            raise SurestepError("There is no parameter to train. Check freeze, train_only and requires_grad.")
        optimizer = make_optimizer(options, model, trained, device)
        updaters.append(Updater(name, optimizer, options, length, is_user_made=False))

    _check_optimizers(model, updaters)
    return updaters


def _merge_options(name: str, overrides: Mapping[str, object], config: Config) -> UpdaterOptions:
    """Return the run's optimization options, with the `overrides` of the optimizer `name`."""
    # The run's `optimizer_args` are meant for the run's optimizer class, so they are not inherited if the overrides
    # choose their own `optimizer`. Likewise, overriding `lr_scheduler` drops the run's `lr_scheduler_args`.
    inherited = {
        key: getattr(config, key)
        for key in OptimizationOptions.model_fields
        if key.removesuffix("_args") not in overrides
    }
    if not config.given("lr_scheduler"):  # The default decay gives way where a chosen one would not.
        inherited.pop("lr_scheduler", None)
    if "warmup_ratio" in overrides:  # An inherited warmup_steps would take precedence over this ratio.
        inherited["warmup_steps"] = None
    origins = dict.fromkeys(overrides, f'optimizers["{name}"]')
    return validate_options(UpdaterOptions, {**inherited, **overrides}, UpdaterOptions.model_fields, origins)


def _check_optimizers(model: nn.Module, updaters: Sequence[Updater]) -> None:
    """Check that each optimized tensor is a parameter of the model, and has exactly one optimizer that can step it."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    optimizers = [part for updater in updaters for part in optimizers_in(updater.optimizer)]
    assignments: list[tuple[Optimizer, nn.Parameter]] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            assignments += [(optimizer, parameter) for parameter in group["params"]]

    for parameter, count in Counter(parameter for _, parameter in assignments).items():
        if parameter not in names:
            raise SurestepError(
                f"An optimizer contains a tensor of shape {list(parameter.shape)} that is not a parameter of the model "
                "or of loss_fn. Make it part of one of them."
            )
        if count > 1:
            raise SurestepError(f"{names[parameter]} belongs to {count} optimizers. Give each parameter to one.")

    sparse = find_sparse_embeddings(model)
    for optimizer, parameter in assignments:
        is_from_torch = type(optimizer).__module__.startswith("torch.optim.")  # Nothing is known of other optimizers.
        needs_dense = is_from_torch and not isinstance(optimizer, SPARSE_OPTIMIZERS)
        if parameter in sparse and parameter.requires_grad and needs_dense:
            raise SurestepError(
                f"{names[parameter]} has sparse gradients, which {type(optimizer).__name__} does not support. Set "
                "optimizer to sparseadam, which leaves the other parameters to AdamW, or build the embedding with "
                "sparse=False."
            )
