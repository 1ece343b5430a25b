"""Builds the built-in callbacks that a run's options ask for.

A Trainer calls its callbacks in this order: those from `build_weight_averages`, those from `build_training_callbacks`,
the mirror (which keeps a remote copy of the run), and then the user's own.
"""

from ..backend import Backend
from ..config import Config
from ..optim.schedules import Schedule
from ..user_types import Dataset
from .base import Callback
from .companions import CompanionCheck
from .debug import Flops, LayerNorms, Profiler
from .ema import EMA, ScheduleFree, find_schedule_free_optimizers
from .export_check import ExportCheck
from .mirror import Mirror
from .monitor import BestModel, EarlyStop, Monitor, Plateau
from .periodic import FinalTest, SampleFn, Sampling, Snapshots, TimeLimit
from .scheduled_values import ScheduledValues
from .skip_spikes import SkipSpikes


def build_setup_callbacks(config: Config) -> list[Callback]:
    """Return the callbacks whose `on_setup` must run before the Trainer looks for a checkpoint."""
    return [Mirror(config.mirror)] if config.mirror else []


def build_weight_averages(backend: Backend) -> list[ScheduleFree | EMA]:
    """Return the callbacks that put averaged weights into the model for evaluating it and for saving it.

    They are listed in the order in which their averages are applied.
    """
    averages: list[ScheduleFree | EMA] = []
    if find_schedule_free_optimizers(backend):
        averages.append(ScheduleFree(backend))
    if backend.config.enable_ema:
        averages.append(EMA(backend))
    return averages


def build_training_callbacks(
    backend: Backend, val_dataset: Dataset | None, test_dataset: Dataset | None, sample_fn: SampleFn | None
) -> list[Callback]:
    """Return the callbacks of a Trainer that has a training set. `val_dataset` is None if the loop never evaluates."""
    config = backend.config
    callbacks: list[Callback] = [ExportCheck()]
    for updater in backend.updaters:  # Each is one optimizer with its learning rate scheduler.
        if updater.plateau is not None:  # It holds the arguments of a reduce-on-plateau schedule.
            assert isinstance(updater.scheduler, Schedule)
            monitor = Monitor(config, val_dataset)
            callbacks.append(Plateau(monitor, updater.metric_name("Plateau"), updater.scheduler, **updater.plateau))
    if config.monitor or val_dataset is not None:
        callbacks.append(BestModel(Monitor(config, val_dataset)))
    if config.patience:
        callbacks.append(EarlyStop(Monitor(config, val_dataset), config.min_delta))
    if backend.trainable.model.companions:  # These are frozen extra models, such as a distillation teacher.
        callbacks.append(CompanionCheck(backend))
    if config.schedules:
        callbacks.append(ScheduledValues())
    if config.skip_spikes:
        callbacks.append(SkipSpikes(config.skip_spikes))
    if sample_fn:
        callbacks.append(Sampling(sample_fn))
    if config.log_layer_norms:
        callbacks.append(LayerNorms())
    if config.profile_steps:
        callbacks.append(Profiler(min(config.profile_steps), max(config.profile_steps)))
    if config.log_flops or config.peak_tflops:
        callbacks.append(Flops())
    if config.snapshot_step:
        callbacks.append(Snapshots(config.snapshot_step))
    if config.time_limit:
        callbacks.append(TimeLimit())
    if test_dataset is not None:
        callbacks.append(FinalTest(test_dataset))
    return callbacks
