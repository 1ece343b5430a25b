"""The callbacks that options switch on."""

from typing import TYPE_CHECKING

from . import Callback
from .best import Best
from .clock import Clock
from .early_stop import EarlyStop
from .ema import EMA
from .final_test import FinalTest
from .mirror import Mirror
from .snapshots import Snapshots

if TYPE_CHECKING:
    from ..engine import Trainer


def built_in(trainer: "Trainer") -> list[Callback]:
    config = trainer.config
    callbacks: list[Callback] = []
    if config.enable_ema:
        callbacks.append(EMA(trainer.backend))
    if config.monitor or (trainer.val_dataset is not None and config.eval_strategy != "none"):
        callbacks.append(Best(trainer))
    if config.patience:
        callbacks.append(EarlyStop(trainer, config.min_delta))
    if config.snapshot_step:
        callbacks.append(Snapshots(config.snapshot_step))
    if config.time_limit or config.save_minutes:
        callbacks.append(Clock())
    if trainer.test_dataset is not None:
        callbacks.append(FinalTest(trainer.test_dataset))
    if config.mirror:
        callbacks.append(Mirror(config.mirror))
    return callbacks
