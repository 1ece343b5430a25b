"""Where figures and messages go."""

from .base import Logger
from .hub import Loggers
from .messages import WrappedLogger
from .tensorboard import TensorBoardLogger
from .wandb import WandbLogger

__all__ = ["Logger", "Loggers", "TensorBoardLogger", "WandbLogger", "WrappedLogger"]
