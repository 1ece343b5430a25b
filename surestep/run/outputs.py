"""Groups the objects through which the training loop writes its logs, checkpoints and exported models.

`train()` gives the loop objects that write to the run directory. A "replay", which trains past steps again in order to
inspect them, gives it objects that write to a scratch folder or nowhere, so that the run's files stay untouched.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from ..checkpoint.export import Exporter
from ..checkpoint.manager import CheckpointManager, CheckpointNamer
from ..config import Config
from ..loggers.group import LoggerGroup, RecordingLoggerGroup
from ..storage.history import MetricsByStep
from .folder import RunFolder
from .results import WeightsTracker


@dataclass(frozen=True)
class Outputs:
    """One destination for the logs, checkpoints and exports of a Trainer."""

    config: Config  # The run's options, with the `work_dir` of this destination.
    folder: RunFolder
    loggers: LoggerGroup
    saver: CheckpointManager
    namer: CheckpointNamer  # Chooses the name of each checkpoint's folder.
    weights: WeightsTracker  # Knows whether the model holds initial, trained or loaded weights.
    exporter: Exporter  # Saves the model alone, as in best/ and final/.
    is_replay: bool = False  # In a replay, the loop writes none of the scheduled and requested checkpoints.
    evaluates: bool = True  # Whether `trainer.evaluate()` computes anything.

    def for_replay(self, scratch: Path, metrics_by_step: MetricsByStep, *, evaluates: bool, exports: bool) -> "Outputs":
        """Return outputs that write their files into `scratch`, and their logged metrics into `metrics_by_step`."""
        config = self.config.changed({"work_dir": scratch}).frozen()
        folder = self.folder.for_replay(scratch)
        saver = CheckpointManager(
            folder, self.saver.backend, self.saver.parts, self.saver.requests, folder.post_save_jobs
        )
        weights = WeightsTracker(folder, self.weights.spec, is_trained=True)
        return Outputs(
            config,
            folder,
            RecordingLoggerGroup(config, folder.ranks, folder.progress, metrics_by_step),
            saver,
            CheckpointNamer(config, saver, folder.progress, self.namer.has_custom_schedule),
            weights,
            replace(self.exporter, provenance=weights, is_enabled=exports),
            is_replay=True,
            evaluates=evaluates,
        )
