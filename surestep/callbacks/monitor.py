"""The monitored metric, and the three callbacks that act on it.

`BestModel` keeps the best weights in best/. When the metric stops improving, `EarlyStop` ends the run, and `Plateau`
lowers the learning rate.

An "export" is a saved model without training state, such as best/. Its "record" is the surestep.json in its folder,
which says at which step it was saved, and with which value of the metric.
"""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..checkpoint.weights import use_weights_from
from ..config import Config
from ..data.datasets import named_sets
from ..data.mix import Mix
from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger
from ..optim.schedules import Schedule
from ..run import export_recovery
from ..storage import checkpoints, files
from ..storage.records import BestMetric, ExportRecord
from ..user_types import Dataset, StateDict
from .base import Callback, Observer

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)

# With `monitor_mode: auto`, the words in the metric's name say which direction is better.
_LOWER_IS_BETTER = {
    "loss", "perplexity", "ppl", "error", "err", "mae", "mse", "rmse", "wer", "cer", "nll", "fid", "distance",
}  # fmt: skip
_HIGHER_IS_BETTER = {
    "accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "bleu", "rouge", "iou", "psnr", "reward",
}  # fmt: skip
# These count only in a name that has no word from `_LOWER_IS_BETTER`, so that "match_loss" is a loss.
_USUALLY_HIGHER_IS_BETTER = {"chrf", "rouge1", "rouge2", "rougel", "match", "pearson", "spearman"}


class Monitor:
    """The full name of the metric that the `monitor` option chooses, and the direction in which it improves."""

    def __init__(self, config: Config, val_dataset: Dataset | None) -> None:
        self.key = _full_metric_name(config.monitor or "loss", val_dataset)
        self.prefix = "eval/" if self.key.startswith("eval/") else "train/"
        if self.prefix == "eval/" and val_dataset is None:
            raise SurestepError(
                f'The monitored metric is "{self.key}", but this run has no eval. '
                "Give a validation set and an eval_strategy, or set monitor to train/loss."
            )
        mode = _guess_mode(self.key) if config.monitor_mode == "auto" else config.monitor_mode
        if mode is None:
            raise SurestepError(f'monitor is "{config.monitor}". Say which way is better: monitor_mode min or max.')
        self.lower_is_better = mode == "min"

    def read(self, metrics: Mapping[str, float]) -> float | None:
        """Return the monitored value among a step's new `metrics`, or None if this step has not measured it."""
        candidates = [name for name in metrics if name.startswith(self.prefix)]
        # If even the loss is absent, no step since the last log line had a label, and the model reported no metrics.
        has_loss = any(name.endswith("/loss") for name in candidates)
        if has_loss and self.key not in metrics:
            raise SurestepError(
                f'The monitored metric is "{self.key}", but the run logs {", ".join(candidates)}. '
                f"Set monitor to one of them.{did_you_mean(self.key, candidates)}"
            )
        return metrics.get(self.key)

    def is_stale(self, trainer: "Trainer") -> bool:
        """Return whether the metric's earlier values were measured on other data, or by other code, than it is now."""
        return trainer.run.has_stale_metrics and self.prefix == "eval/"

    def is_better(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        """Return whether `value` is finite, and improves on `best` by more than `margin`."""
        if not math.isfinite(value):
            return False
        if best is None:
            return True
        improvement = best - value if self.lower_is_better else value - best
        return improvement > margin


def _full_metric_name(monitor: str, val_dataset: Dataset | None) -> str:
    """Return the name under which the monitored metric is logged. Both "loss" and "eval_loss" give "eval/loss"."""
    name = re.sub(r"^(eval|train)_", r"\1/", monitor)
    if name.startswith(("eval/", "train/")):
        return name
    if "/" in name or isinstance(val_dataset, Mix):  # A Mix of datasets also logs metrics over all of them.
        return f"eval/{name}"
    # Among several validation sets, a bare name means the first set's metric.
    first_set_prefix = next(iter(named_sets(val_dataset)), "")
    return f"eval/{first_set_prefix}{name}"


def _guess_mode(metric: str) -> str | None:
    """Return "min" or "max" by the words in a metric's name, or None if they say neither or both."""
    words = set(re.split(r"[^a-z0-9]+", metric.rpartition("/")[2].lower()))
    if words & _LOWER_IS_BETTER:
        return None if words & _HIGHER_IS_BETTER else "min"
    return "max" if words & (_HIGHER_IS_BETTER | _USUALLY_HIGHER_IS_BETTER) else None


class BestModel(Observer):
    """Exports the weights to best/ whenever the monitored metric improves.

    If the process is killed, best/ can be from a later step than the checkpoint that the run resumes from. So two
    values are kept. `_exported_value` is the score of best/, which no worse model may replace. `best_so_far` is the
    best score up to the current step, and is what checkpoints store.
    """

    def __init__(self, monitor: Monitor) -> None:
        self.name = "best so far"
        self.monitor = monitor
        self._exported_value: float | None = None
        self.best_so_far: BestMetric | None = None

    def on_train_start(self, trainer: "Trainer") -> None:
        step = trainer.train_state["step"]
        best = self.best_so_far
        if best and (best["monitor"] != self.monitor.key or best["step"] > step):
            self.best_so_far = None

        record = trainer.run.export_record("best")
        if self.best_so_far and not record:
            self._restore_export(trainer, self.best_so_far)
            record = trainer.run.export_record("best")

        if self.monitor.is_stale(trainer):
            self.best_so_far = None
            if record.get("best") and record["best"]["monitor"] == self.monitor.key:
                record = self._score_again(trainer, record)

        exported = record.get("best")
        self._exported_value = None
        if exported and exported["monitor"] == self.monitor.key:
            self._exported_value = exported["value"]
            if exported["step"] <= step:
                self.best_so_far = exported

    def _score_again(self, trainer: "Trainer", record: ExportRecord) -> ExportRecord:
        """Score best/ as this launch evaluates, so that later steps are compared with it fairly. Return its record."""
        folder = trainer.work_dir / "best"
        with trainer.evaluating(), use_weights_from(trainer.backend, folder):
            scores = trainer.eval_runner.score(trainer.val_dataset, "eval of best/", trainer.config.eval_max_batches)
        metrics = {f"eval/{name}": value for name, value in scores.items()}
        value = metrics.get(self.monitor.key, math.nan)
        if not math.isfinite(value):
            trainer.runtime.on_rank0(lambda: checkpoints.archive(folder))
            return {}
        log.info(
            f"best/ is scored anew: its {self.monitor.key} was {record['best']['value']:.4g} and is now {value:.4g}."
        )
        other_metrics = {name: old for name, old in record["figures"].items() if not name.startswith("eval/")}
        record["figures"] = other_metrics | files.replace_non_finite(metrics)
        record["best"]["value"] = value
        trainer.runtime.on_rank0(lambda: trainer.export_writer.write_metadata(folder, record))
        return record

    def _restore_export(self, trainer: "Trainer", best: BestMetric) -> None:
        """Recreate best/, which was moved aside because the run has gone back to a checkpoint from before it."""
        export = trainer.work_dir / "best"
        wanted: ExportRecord = {"step": best["step"], "best": best}
        if best["step"] == trainer.train_state["step"]:
            trainer.export_writer.export(export, best)
        elif not export_recovery.rebuild(trainer.run, trainer.export_writer, export, wanted):
            log.warning(
                f"The weights of step {best['step']}, the best as of this checkpoint, are no longer kept. best/ will "
                "be chosen among the steps from here on. keep_every_best keeps them all."
            )

    def on_log(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        value = self.monitor.read(figures)
        step = trainer.train_state["step"]
        if value is None or step <= trainer.config.best_after_step:
            return
        candidate = BestMetric(monitor=self.monitor.key, value=value, step=step)
        best_value_so_far = self.best_so_far["value"] if self.best_so_far else None
        if self.monitor.is_better(value, best_value_so_far):
            self.best_so_far = candidate
        if not self.monitor.is_better(value, self._exported_value):
            return

        self._exported_value = value
        self.best_so_far = candidate
        if trainer.config.keep_every_best:
            trainer.export_writer.export(trainer.work_dir / f"snapshots/best_{step}", candidate)
        # best/ is written last, because once it exists, a resumed run does not export this step again.
        trainer.export_writer.export(trainer.work_dir / "best", candidate)

    def state_dict(self) -> StateDict:
        return dict(self.best_so_far or {})

    def load_state_dict(self, state: StateDict) -> None:
        self.best_so_far = None
        if state:
            self.best_so_far = BestMetric(monitor=state["monitor"], value=state["value"], step=state["step"])


class PatienceCounter(Callback):
    """Counts how many values of the monitored metric in a row have not improved on the best one by `margin`."""

    def __init__(self, monitor: Monitor, margin: float) -> None:
        self.monitor = monitor
        self.margin = margin
        self.best: float | None = None
        self.bad_count = 0

    def on_train_start(self, trainer: "Trainer") -> None:
        if self.monitor.is_stale(trainer):
            self.best = None
            self.bad_count = 0

    def on_log(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        value = self.monitor.read(figures)
        if value is None:
            return
        if self.monitor.is_better(value, self.best, self.margin):
            self.best = value
            self.bad_count = 0
        else:
            self.bad_count += 1
        self.check_patience(trainer)

    def check_patience(self, trainer: "Trainer") -> None:
        """Act if the count has become too high."""
        raise NotImplementedError

    def state_dict(self) -> StateDict:
        return {"monitor": self.monitor.key, "best": self.best, "bad": self.bad_count}

    def load_state_dict(self, state: StateDict) -> None:
        if state["monitor"] == self.monitor.key:  # With another metric, the count starts again.
            self.best = state["best"]
            self.bad_count = state["bad"]


class EarlyStop(PatienceCounter):
    """Finishes the run when the monitored metric has failed to improve `patience` times in a row."""

    def on_train_start(self, trainer: "Trainer") -> None:
        super().on_train_start(trainer)
        self.check_patience(trainer)  # A run that ran out of patience stays stopped, unless its patience was raised.

    def check_patience(self, trainer: "Trainer") -> None:
        if self.bad_count >= (trainer.config.patience or 1):
            trainer.stop(f"{self.monitor.key} has not improved {self.bad_count} times in a row", finished=True)


class Plateau(PatienceCounter):
    """Multiplies one optimizer's learning rate by `factor` on a plateau, as torch's ReduceLROnPlateau does."""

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

    def check_patience(self, trainer: "Trainer") -> None:
        if self.bad_count <= self.patience:
            return
        self.bad_count = 0
        schedule = self.schedule
        schedule.scale = max(schedule.scale * self.factor, schedule.floor)
        schedule.step(schedule.last_epoch)  # This applies the new scale without advancing the schedule.
        log.info(f"{self.monitor.key} is on a plateau: the learning rate is now {schedule.get_last_lr()[0]:.3g}.")
