"""Lowers an optimizer's rate when the monitored figure has stopped improving.

Ends the run when the monitored figure has stopped improving.

Keeps the best weights so far in best/.

The monitored figure, which best/, patience and a plateau schedule all judge by.
"""

import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config import Config
from ..data.datasets import named_sets
from ..data.mix import Mix
from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger
from ..optim.schedules import Schedule
from ..storage import files
from ..storage.checkpoints import RECORD
from ..storage.run_directory import export_record
from .base import Callback, Observer

log = WrappedLogger(__name__)


LOWER = {"loss", "perplexity", "ppl", "error", "err", "mae", "mse", "rmse", "wer", "cer", "nll", "fid", "distance"}
HIGHER = {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "bleu", "rouge", "iou", "psnr", "reward"}
# These count only in a name that has none of those, so that "match_loss" is a loss.
ALSO_HIGHER = {"chrf", "rouge1", "rouge2", "rougel", "match", "pearson", "spearman"}


class Monitor:
    """Knows the figure's full name, and which way is better."""

    def __init__(self, config: Config, val_dataset: Any) -> None:
        name = re.sub(r"^(eval|train)_", r"\1/", config.monitor or "loss")
        # Among several validation sets, a bare name means the first one's figure. A Mix has one of its own.
        first = "" if "/" in name or isinstance(val_dataset, Mix) else next(iter(named_sets(val_dataset)), "")
        self.key = name if name.startswith(("eval/", "train/")) else f"eval/{first}{name}"
        self.prefix = self.key[: self.key.index("/") + 1]
        if self.prefix == "eval/" and val_dataset is None:
            raise SurestepError(
                f'The monitored figure is "{self.key}", but this run has no eval. '
                "Give a validation set and an eval_strategy, or set monitor to train/loss."
            )
        words = set(re.split(r"[^a-z0-9]+", self.key.rpartition("/")[2].lower()))
        higher = HIGHER if words & LOWER else HIGHER | ALSO_HIGHER
        if config.monitor_mode == "auto" and bool(words & LOWER) == bool(words & higher):
            raise SurestepError(f'monitor is "{config.monitor}". Say which way is better: monitor_mode min or max.')
        self.sign = 1 if config.monitor_mode == "min" or (config.monitor_mode == "auto" and words & LOWER) else -1

    def read(self, figures: Mapping[str, float]) -> float | None:
        """The figure, if this step brought a new one."""
        same_kind = [key for key in figures if key.startswith(self.prefix)]
        # Without a loss among them, no step since the last line had a label, and the model's figures are absent.
        if self.key not in figures and any(key.endswith("/loss") for key in same_kind):
            raise SurestepError(
                f'The monitored figure is "{self.key}", but the run logs {", ".join(same_kind)}. '
                f"Set monitor to one of them.{did_you_mean(self.key, same_kind)}"
            )
        return figures.get(self.key)

    def better(self, value: float, than: float | None, by: float = 0.0) -> bool:
        return math.isfinite(value) and (than is None or self.sign * (than - value) > by)


if TYPE_CHECKING:
    from ..engine import Trainer


class BestModel(Observer):
    def __init__(self, monitor: Monitor) -> None:
        self.name = "best so far"
        self.monitor = monitor
        self.value: float | None = None  # Of best/.
        self.so_far: dict[str, Any] = {}  # The best as of the present step. After a kill, best/ may be ahead of it.

    def on_train_start(self, trainer: "Trainer") -> None:
        # best/ says itself what it scored. It may be newer than the checkpoint, and must not lose to a worse model.
        record = trainer.run.export_record("best")
        if self.so_far.get("monitor") != self.monitor.key or self.so_far["step"] > trainer.train_state["step"]:
            self.so_far = {}
        if self.so_far and not record:
            self._bring_back(trainer)
            record = trainer.run.export_record("best")
        best = record["best"] if record.get("best", {}).get("monitor") == self.monitor.key else {}
        self.value = best.get("value")
        if best and best["step"] <= trainer.train_state["step"]:
            self.so_far = best

    def _bring_back(self, trainer: "Trainer") -> None:
        """The run has gone back to a checkpoint, and its best/ was of a later step."""
        folder, step = trainer.work_dir / "best", self.so_far["step"]

        def copy() -> bool:
            homes = [trainer.work_dir, *([trainer.last_checkpoint.parent] if trainer.last_checkpoint else [])]
            names = (f"snapshots/best_{step}", "best", "set_aside_best*")
            for source in (each for home in homes for name in names for each in home.glob(name)):
                if (record := export_record(source)).get("best") == self.so_far:
                    _copy_export(source, folder, record | trainer.run.lineage.stamp())
                    return True
            return False

        if step == trainer.train_state["step"]:
            trainer.export_writer.export(folder, best=self.so_far)
        elif not trainer.run.ranks.on_rank0(copy):
            log.warning(
                f"The weights of step {step}, the best as of this checkpoint, are no longer kept. best/ will be chosen "
                "among the steps from here on. keep_every_best keeps them all."
            )

    def on_log(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        value, step = self.monitor.read(figures), trainer.train_state["step"]
        if value is None or step <= trainer.config.best_after_step:
            return
        best = {"monitor": self.monitor.key, "value": value, "step": step}
        if self.monitor.better(value, self.so_far.get("value")):
            self.so_far = best
        if not self.monitor.better(value, self.value):
            return
        self.value, self.so_far = value, best
        if trainer.config.keep_every_best:
            trainer.export_writer.export(trainer.work_dir / f"snapshots/best_{step}", best=best)
        # best/ comes last: once it is written, a resumed run does not come here again for this step.
        trainer.export_writer.export(trainer.work_dir / "best", best=best)

    def state_dict(self) -> dict[str, Any]:
        return self.so_far

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.so_far = dict(state)


def _copy_export(source: Path, folder: Path, record: Mapping[str, Any]) -> None:
    draft = files.draft_of(folder)
    with files.explaining_failure(folder):
        shutil.copytree(source, draft, dirs_exist_ok=True)
        files.write_json(draft / RECORD, record)
        files.sync_inside(draft)
        files.publish(draft, folder)


if TYPE_CHECKING:
    from ..engine import Trainer


class Stagnation(Callback):
    """Counts the monitored figures in a row that were no better than the best before them."""

    def __init__(self, monitor: Monitor, margin: float) -> None:
        self.monitor = monitor
        self.margin = margin
        self.best: float | None = None
        self.bad = 0

    def on_log(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        if (value := self.monitor.read(figures)) is not None:
            improved = self.monitor.better(value, self.best, self.margin)
            self.best, self.bad = (value, 0) if improved else (self.best, self.bad + 1)
            self.act(trainer)

    def act(self, trainer: "Trainer") -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor.key, "best": self.best, "bad": self.bad}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["monitor"] == self.monitor.key:
            self.best, self.bad = state["best"], state["bad"]


class EarlyStop(Stagnation):
    def act(self, trainer: "Trainer") -> None:
        if self.bad >= (trainer.config.patience or 1):
            trainer.stop(f"{self.monitor.key} has not improved {self.bad} times in a row", finished=True)

    def on_train_start(self, trainer: "Trainer") -> None:
        self.act(trainer)  # A run that ran out of patience stays stopped, unless its patience was raised.


if TYPE_CHECKING:
    from ..engine import Trainer


class Plateau(Stagnation):
    def __init__(
        self,
        monitor: Monitor,
        name: str,
        schedule: Schedule,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 0.0,
    ) -> None:
        super().__init__(monitor, threshold)
        self.name = name
        self.schedule = schedule
        self.factor = factor
        self.patience = patience

    def act(self, trainer: "Trainer") -> None:
        if self.bad > self.patience:  # As in torch's ReduceLROnPlateau.
            self.bad = 0
            self.schedule.scale = max(self.schedule.scale * self.factor, self.schedule.floor)
            self.schedule.step(self.schedule.last_epoch)
            log.info(f"{self.monitor.key} is on a plateau: the rate is now {self.schedule.get_last_lr()[0]:.3g}.")
