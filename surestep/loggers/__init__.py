"""The loggers that a run's metrics, samples and messages go to, and the kinds of media that they accept."""

from ..messages import WrappedLogger
from .base import Logger
from .media import Audio, Histogram, Image
from .tensorboard import TensorBoardLogger
from .wandb import WandbLogger

__all__ = ["Audio", "Histogram", "Image", "Logger", "TensorBoardLogger", "WandbLogger", "WrappedLogger"]
