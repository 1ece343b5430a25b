"""The callbacks that options switch on."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import Callback
from .best import Best
from .clock import Clock
from .early_stop import EarlyStop
from .ema import EMA
from .final_test import FinalTest
from .flops import Flops
from .layer_norms import LayerNorms
from .mirror import Mirror
from .plateau import Plateau
from .profiler import Profiler
from .sampling import Sampling
from .scheduled_values import ScheduledValues
from .snapshots import Snapshots

if TYPE_CHECKING:
    from ..engine import Trainer


def built_in(trainer: "Trainer", sample_fn: Callable[..., Any] | None) -> list[Callback]:
    config = trainer.config
    callbacks: list[Callback] = []
    if config.enable_ema:
        callbacks.append(EMA(trainer.backend))
    if trainer.train_dataset is None:
        return callbacks
    if config.monitor or (trainer.val_dataset is not None and config.eval_strategy != "none"):
        callbacks.append(Best(trainer))
    if config.patience:
        callbacks.append(EarlyStop(trainer, config.min_delta))
    if config.schedules:
        callbacks.append(ScheduledValues())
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
    if trainer.test_dataset is not None:
        callbacks.append(FinalTest(trainer.test_dataset))
    if config.mirror:
        callbacks.append(Mirror(config.mirror))
    return callbacks


def for_optimizers(trainer: "Trainer") -> list[Callback]:
    """Those that can be made only once the optimizers exist."""
    return [
        Plateau(trainer, updater.key("Plateau"), updater.scheduler, **updater.plateau)
        for updater in trainer.updaters
        if updater.plateau is not None and trainer.train_dataset is not None
    ]
