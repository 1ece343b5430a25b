"""The callbacks that options switch on."""

from collections.abc import Callable
from typing import Any

from ..backend import Backend
from ..config import Config
from .base import Callback
from .companions import CompanionCheck
from .debug import Flops, LayerNorms, Profiler
from .ema import EMA, ScheduleFree, with_modes
from .mirror import Mirror
from .monitor import BestModel, EarlyStop, Monitor, Plateau
from .periodic import Clock, FinalTest, Sampling, Snapshots
from .scheduled_values import ScheduledValues
from .skip_spikes import SkipSpikes


def needed_at_setup(config: Config) -> list[Callback]:
    """Those that act before the run looks for a checkpoint."""
    return [Mirror(config.mirror)] if config.mirror else []


def weights_to_use(backend: Backend) -> list[ScheduleFree | EMA]:
    """Those that put other weights into the model for evals and exports, in that order."""
    switches = [ScheduleFree(backend)] if with_modes(backend) else []
    return [*switches, *([EMA(backend)] if backend.config.enable_ema else [])]


def built_in(
    backend: Backend, val_dataset: Any, test_dataset: Any, sample_fn: Callable[..., Any] | None
) -> list[Callback]:
    """`val_dataset` is None if the loop never evaluates it."""
    config = backend.config
    callbacks: list[Callback] = []
    for updater in backend.updaters:
        if updater.plateau is not None:
            monitor = Monitor(config, val_dataset)
            callbacks.append(Plateau(monitor, updater.key("Plateau"), updater.scheduler, **updater.plateau))
    if config.monitor or val_dataset is not None:
        callbacks.append(BestModel(Monitor(config, val_dataset)))
    if config.patience:
        callbacks.append(EarlyStop(Monitor(config, val_dataset), config.min_delta))
    if backend.trained.model.companions:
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
    if config.time_limit or config.save_minutes:
        callbacks.append(Clock())
    if test_dataset is not None:
        callbacks.append(FinalTest(test_dataset))
    return callbacks
