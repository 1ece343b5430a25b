"""Where the loop's outputs go.

`train()` hands the loop the run's own folder, loggers, checkpoint saver and exporter. A replay hands it others, which
write to a scratch folder or nowhere. The loop and users' hooks reach the outside only through these.
"""

from dataclasses import dataclass

from ..checkpoint.export import Exporter
from ..checkpoint.manager import CheckpointManager, CheckpointNamer
from ..config import Config
from ..loggers.group import LoggerGroup
from .folder import RunFolder
from .results import WeightsTracker


@dataclass
class Outputs:
    """One destination for the logs, checkpoints and exports of a Trainer."""

    config: Config  # The run's options, with the `work_dir` of this destination.
    folder: RunFolder
    loggers: LoggerGroup
    saver: CheckpointManager
    namer: CheckpointNamer
    weights: WeightsTracker
    exporter: Exporter
    saves: bool = True  # Whether scheduled and requested checkpoints are written.
    exports: bool = True  # Whether `trainer.export()` and best/ write anything.
    evaluates: bool = True  # Whether scheduled evaluations are run.
