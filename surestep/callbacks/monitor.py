"""The monitored metric, and the three callbacks that act on it.

`Monitor` finds its values. `BestModel` keeps the best weights in best/. When the metric stops improving, `EarlyStop`
ends the run, and `Plateau` lowers the learning rate.

An "export" is a saved model without training state, such as best/. Its "record" is the surestep.json in its folder,
which says at which step it was saved, and with which value of the metric.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..backend import Ranks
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
from .metric_direction import infer_mode

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)

_GRACE_SHARE = 0.1  # The user's code has at least this share of the run to log the monitored metric for the first time.


class Monitor(Callback):
    """Finds each new value of the metric that the `monitor` option names, and passes it on to its followers.

    The loop measures most metrics itself, and gives all ranks the same value. Any other comes from `trainer.log`, which
    a single rank may call. Rank 0's value is then sent to the others, at the cost of a small collective in each step.

    Args:
        config: The run's options.
        ranks: The run's ranks.
        val_dataset: The validation set, or None if the loop never evaluates.
        user_code_logs: Whether there are hooks or a `sample_fn` of the user's, which may log the metric at any step.

    Attributes:
        key: The metric's full name. If the option leaves out the prefix, that is "eval/" until the user's code is
            found to log the metric under another.
        watches_hooks: Whether the metric may come from the user's code. It turns false, on all ranks at the same
            step, once the loop has measured the metric itself.
    """

    def __init__(self, config: Config, ranks: Ranks, val_dataset: Dataset | None, user_code_logs: bool) -> None:
        self.name = "monitored metric"
        self.ranks = ranks
        self._given_name = config.monitor or "loss"
        self._default_key = _full_metric_name(self._given_name, val_dataset)
        self.key = self._default_key
        self._loop_evaluates = val_dataset is not None
        self._user_code_logs = user_code_logs and config.monitor is not None
        if self.key.startswith("eval/") and not (self._loop_evaluates or self._user_code_logs):
            raise SurestepError(
                f'The monitored metric is "{self.key}", but this run has no evaluation. Give a validation set and an '
                "eval_strategy, or set monitor to train/loss, or to a metric that a callback logs."
            )
        mode = infer_mode(self.key) if config.monitor_mode == "auto" else config.monitor_mode
        if mode is None:
            raise SurestepError(
                f'monitor is "{config.monitor}", and its name does not show whether lower or higher is better. Set '
                "monitor_mode to min or max."
            )
        self.lower_is_better = mode == "min"

        self.watches_hooks = self._user_code_logs and self.key != "train/loss"
        self._logged: dict[str, float] = {}  # What `trainer.log` has got since the last look, under a fitting name.
        self._has_value = False  # Whether the run has had a value, and so `key` is certain.
        self._misses = 0  # How many of the loop's evaluations, or log lines, have lacked the metric.
        self._passed_over: str | None = None  # A fitting name that was logged before the first evaluation.
        self._has_trained = False
        self._has_given_up = False  # Whether this launch has been stopped because nothing logs the metric.
        self._has_hook: dict[str, bool] = {}  # A script may give a callback to rank 0 alone.

    def on_train_start(self, trainer: "Trainer") -> None:
        self._has_hook = {}
        self._has_given_up = False
        self._has_trained = False

    # Called by the Trainer

    def note_evaluation(self, metrics: Mapping[str, float]) -> None:
        """Take note of the names of the validation set's `metrics`. All ranks call this together."""
        if self._loop_evaluates and any(self.key == f"eval/{name}" for name in metrics):
            self.watches_hooks = False

    def check_name(self, trainer: "Trainer") -> None:
        """Raise an error before training if the evaluation will lack the metric. All ranks call this together."""
        if self._given_name == "loss" or not self.key.startswith("eval/") or self._user_code_logs:
            return
        for max_batches in (1, trainer.config.eval_max_batches):  # One batch usually gives every metric.
            with trainer.evaluating():
                metrics = trainer.eval_runner.score(trainer.val_dataset, "sanity check", max_batches)
            names = [f"eval/{name}" for name in metrics]
            if self.key in names:
                return
        raise SurestepError(self._describe_missing(names))

    def note_logged(self, metrics: Mapping[str, float]) -> None:
        """Keep those of the `metrics` that may be the monitored one. Any one rank may call this."""
        if self.watches_hooks:
            self._logged |= {name: value for name, value in metrics.items() if self._fits(name)}

    def fire_and_watch(self, trainer: "Trainer", hook: str, *arguments: object) -> None:
        """Call `hook` on all callbacks, and act on a value that they log. All ranks call this together."""
        # What on_train_start or on_save logs does not count, since it depends on where the run is saved and resumed.
        if not self._has_trained and hook in ("on_epoch_start", "on_step_start"):
            self._logged = {}
        trainer.callbacks.fire(hook, *arguments)
        if hook == "on_save":
            self._logged = {}
        elif self.watches_hooks and hook != "on_step_end" and self._any_rank_has(trainer, hook):
            # Act while the weights are those that were measured. After on_step_end, `after_step` does.
            self._pass_on(trainer, self._take_logged_value())

    def _any_rank_has(self, trainer: "Trainer", hook: str) -> bool:
        if hook not in self._has_hook:
            self._has_hook[hook] = any(self.ranks.gather(trainer.callbacks.has_hook(hook)))
        return self._has_hook[hook]

    def after_step(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        """Act on a step and its evaluation, whose new `metrics` the loop has measured. All ranks call this together."""
        self._has_trained = True
        if self.key in metrics:
            self.watches_hooks = False
            self._pass_on(trainer, metrics[self.key])
            return
        prefix = "eval/" if self._loop_evaluates and not self.key.startswith("train/") else "train/"
        names = [name for name in metrics if name.startswith(prefix)]
        # If even the loss is absent, no step since the last log line had a label, and the model reported no metrics.
        is_miss = bool(names) and any(name.endswith("/loss") for name in names)
        self._misses += is_miss
        if self.watches_hooks:
            self._pass_on(trainer, self._take_logged_value())
        if is_miss and not self._has_value:
            self._report_missing(trainer, names)

    def _pass_on(self, trainer: "Trainer", value: float | None) -> None:
        if value is None:
            return
        self._has_value = True
        for callback in trainer.callbacks.all:
            if isinstance(callback, Follower):
                callback.follow(trainer, value)

    # Metrics that the user's code logs

    def _fits(self, name: str) -> bool:
        """Return whether a logged metric may be the one that is meant: "mrr" fits "eval/mrr" and "sample/mrr"."""
        if name in (self.key, self._given_name):
            return True
        prefix, _, rest = name.partition("/")
        return rest == self._given_name and prefix not in ("test", "other")  # Those are of other weights or data.

    def _take_logged_value(self) -> float | None:
        """Return rank 0's new value of the metric, if it has one. The first value decides on `key`. Collective."""
        logged, self._logged = self._logged, {}
        if self.ranks.dp_size > 1:
            has_logged = self.ranks.exchange([len(logged)])[0][0]
            logged = self.ranks.gather(logged)[0] if has_logged else {}
        others = sorted(logged.keys() - {self.key})
        if not others:
            return logged.get(self.key)

        is_exact = self.key == self._given_name or (self.key.startswith("eval/") and self._has_value)
        if is_exact or (self.key in logged and self.key == self._default_key):
            return logged.get(self.key)
        if self._given_name in others:
            others = [self._given_name]
        elif self._has_value or len(others) > 1:
            names = sorted({*others, self.key} if self._has_value else others)
            raise SurestepError(
                f'monitor is "{self._given_name}", but the run logs {" and ".join(names)}. Set it to one of them.'
            )
        elif self._loop_evaluates and not self._misses:  # The first evaluation may yet measure such a metric.
            self._passed_over = others[0]
            return None
        if self._passed_over:
            raise SurestepError(
                f'monitor is "{self._given_name}", which was taken to mean {self.key}, but the evaluation has no such '
                f'metric. Set monitor to "{self._passed_over}", so that its earlier values count too.'
            )
        self.key = others[0]
        return logged[self.key]

    def _report_missing(self, trainer: "Trainer", names: Sequence[str]) -> None:
        """End the run, unless the user's code may still log the metric. `names` are what the loop has measured."""
        if not self._user_code_logs:
            raise SurestepError(self._describe_missing(names))
        if not trainer.runtime.is_replay and self._is_overdue(trainer):
            # The error is raised in on_train_end, after a checkpoint from which the corrected run can go on.
            self._has_given_up = True
            trainer.stop(f"{self.key} is not logged")

    def _is_overdue(self, trainer: "Trainer") -> bool:
        """Return whether the user's code has had enough time to log a first value. All ranks call this together."""
        state = trainer.train_state
        if self._misses < 2 or state["step"] <= trainer.config.best_after_step + _GRACE_SHARE * trainer.total_steps:
            return False
        has_epoch_hook = any(map(trainer.callbacks.has_user_hook, ("on_epoch_start", "on_epoch_end")))
        return state["epoch"] > 1 or not any(self.ranks.gather(has_epoch_hook))

    def on_train_end(self, trainer: "Trainer") -> None:
        has_ended = trainer.finished or self._has_given_up
        if not (has_ended and self._has_trained and self.watches_hooks and not self._has_value):
            return
        names = self.ranks.gather(list(trainer.figures))[0]
        outcome = (
            f"The run has stopped at step {trainer.train_state['step']}, and resumes from there once you have "
            "corrected this. If your code first logs the metric later, set best_after_step to just before that step."
        )
        if trainer.finished:
            outcome = "final/ is written, but no model was chosen for best/."
        raise SurestepError(
            f"{self._describe_missing(names)} {outcome} A callback must log the metric on rank 0, in a hook of a step, "
            "an evaluation or an epoch."
        )

    def _describe_missing(self, names: Sequence[str]) -> str:
        same_name = [name for name in names if name.partition("/")[2] == self._given_name]
        suggestion = f' Did you mean "{same_name[0]}"?' if same_name else did_you_mean(self.key, names)
        return (
            f'The monitored metric is "{self.key}", but the run logs {", ".join(names)}. '
            f"Set monitor to one of them.{suggestion}"
        )

    def state_dict(self) -> StateDict:
        return {
            "name": self._given_name,
            "key": self.key if self._has_value else None,
            "misses": self._misses,
            "passed_over": self._passed_over,
        }

    def load_state_dict(self, state: StateDict) -> None:
        if state["name"] != self._given_name:
            state = {}
        key = state.get("key")
        # An "eval/" name follows this launch's validation sets, which may have been renamed.
        self.key = key if key and not key.startswith("eval/") else self._default_key
        self._has_value = key == self.key
        self._misses = state.get("misses", 0)
        self._passed_over = state.get("passed_over")

    # For the followers

    def is_stale(self, trainer: "Trainer") -> bool:
        """Return whether the metric's earlier values were measured on other data, or by other code, than it is now."""
        return trainer.run.has_stale_metrics and self.key.startswith("eval/")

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


class Follower(Callback):
    """The base class of the callbacks that act on the monitored metric."""

    def follow(self, trainer: "Trainer", value: float) -> None:
        """Act on the metric's new `value`, which is the same on all ranks."""
        raise NotImplementedError


class BestModel(Follower, Observer):
    """Exports the weights to best/ whenever the monitored metric improves.

    If the process is killed, best/ can be from a later step than the checkpoint that the run resumes from. So two
    values are kept. `_exported` has the score of best/, which no worse model may replace. `best_so_far` is the
    best score up to the current step, and is what checkpoints store.
    """

    def __init__(self, monitor: Monitor) -> None:
        self.name = "best so far"
        self.monitor = monitor
        self._exported: BestMetric | None = None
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

        exported = self._exported = record.get("best")
        if exported and exported["monitor"] == self.monitor.key and exported["step"] <= step:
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
            f"best/ was evaluated again: its {self.monitor.key} was {record['best']['value']:.4g} and is now "
            f"{value:.4g}."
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
                "be chosen among the steps from here on. Set keep_every_best to keep the weights of every best step."
            )

    def follow(self, trainer: "Trainer", value: float) -> None:
        step = trainer.train_state["step"]
        if step <= trainer.config.best_after_step:
            return
        candidate = BestMetric(monitor=self.monitor.key, value=value, step=step)
        best_value_so_far = self.best_so_far["value"] if self.best_so_far else None
        if self.monitor.is_better(value, best_value_so_far):
            self.best_so_far = candidate
        exported = self._exported
        exported_value = exported["value"] if exported and exported["monitor"] == self.monitor.key else None
        if not self.monitor.is_better(value, exported_value):
            return

        self._exported = candidate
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


class PatienceCounter(Follower):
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

    def follow(self, trainer: "Trainer", value: float) -> None:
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
        log.info(
            f"{self.monitor.key} has reached a plateau, so the learning rate is now {schedule.get_last_lr()[0]:.3g}."
        )
