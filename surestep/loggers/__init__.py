"""Where figures and messages go."""

from .base import Logger
from .hub import Loggers
from .media import Audio, Histogram, Image
from .messages import WrappedLogger
from .tensorboard import TensorBoardLogger
from .wandb import WandbLogger

__all__ = ["Audio", "Histogram", "Image", "Logger", "Loggers", "TensorBoardLogger", "WandbLogger", "WrappedLogger"]
