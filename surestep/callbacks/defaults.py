"""The callbacks that options switch on."""

from typing import TYPE_CHECKING

from . import Callback
from .best import Best
from .ema import EMA

if TYPE_CHECKING:
    from ..engine import Trainer


def built_in(trainer: "Trainer") -> list[Callback]:
    config = trainer.config
    callbacks: list[Callback] = []
    if config.enable_ema:
        callbacks.append(EMA(trainer.backend))
    if config.monitor or (trainer.val_dataset is not None and config.eval_strategy != "none"):
        callbacks.append(Best(trainer))
    return callbacks
