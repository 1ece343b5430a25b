"""`Replay`, which trains a run's steps again without touching the run.

A replay goes through the Trainer's own step, with the user's callbacks and overrides, so it computes what the run
computed. Only the outputs differ: metrics are collected in memory, and files go to a scratch folder. The replay/
package, the commands `explain`, `verify` and `fork`, and `--find_lr` are built on this module.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol, Self

import torch

from . import seeding, snapshot
from .callbacks.base import Callback, Observer
from .callbacks.ema import ScheduleFree
from .callbacks.monitor import BestModel
from .data.plan import Step
from .engine import Trainer
from .errors import SurestepError
from .run.diff import Kind, describe
from .storage.checkpoints import read_state
from .storage.history import MetricsByStep

AfterStep = Callable[["Replay"], bool | None]  # It is called after each step, and ends the replay by returning True.


class Inspector(Protocol):
    """Runs one step of a replay in place of the Trainer. That step's micro-batches keep their uncollated `examples`."""

    step_number: int

    def prepare(self, step: Step) -> None:
        """Look at the step as it was loaded, before ranks with fewer micro-batches add dummy ones."""

    def train_step(self, step: Step) -> None:
        """Run the step, in place of `Trainer.train_step`."""


class Replay:
    """Drives a Trainer's loop, with a scratch folder as its `work_dir`. All ranks use it together.

    For example, this trains steps 101 to 150 again::

        with Replay(trainer, scratch, metrics_by_step).entered() as replay:
            replay.begin(checkpoint_of_step_100)
            replay.run_to(150)

    Args:
        trainer: A Trainer that was built as the run's was.
        scratch: The folder that receives all files.
        metrics_by_step: It receives the logged metrics, by step.
        evaluates: Whether to always run the evaluations. Otherwise they run only with `writes_exports`, or if they
            could affect the training, through the reduce_on_plateau schedule or the user's own code.
        writes_exports: Whether to export models, such as the best one so far to best/.
        total_steps: The number of steps, if it is to differ from the run's.
    """

    def __init__(
        self,
        trainer: Trainer,
        scratch: Path,
        metrics_by_step: MetricsByStep,
        evaluates: bool = False,
        writes_exports: bool = False,
        total_steps: int | None = None,
    ) -> None:
        self.trainer = trainer
        self.scratch = scratch
        self.metrics_by_step = metrics_by_step
        self._total_steps = total_steps
        # An `Observer` is a built-in callback that has no effect on the training, such as the profiler.
        self._callbacks = [
            callback
            for callback in trainer.callbacks.all
            if not isinstance(callback, Observer) or (writes_exports and isinstance(callback, BestModel))
        ]
        # An evaluation can affect the training through reduce_on_plateau, or through any code of the user's.
        has_plateau = any(updater.plateau is not None for updater in trainer.backend.updaters)
        has_user_code = not all(_is_built_in(part) for part in [trainer, *self._callbacks])
        evaluates = evaluates or writes_exports or has_plateau or has_user_code
        self._outputs = trainer._outputs.for_replay(
            scratch, metrics_by_step, evaluates=evaluates, exports=writes_exports
        )

    @property
    def step(self) -> int:
        """The number of steps that are done."""
        return self.trainer.train_state["step"]

    @property
    def can_begin_without_checkpoint(self) -> bool:
        """Whether the Trainer is still in its initial state, or has kept a copy of that."""
        initial_state = self.trainer._initial_state
        return not initial_state.has_changed or initial_state.has_copy

    @contextmanager
    def entered(self, restore_trainer: bool = False) -> Iterator[Self]:
        """Inside the block, redirect the Trainer's metrics and files to the replay. Call the other methods there.

        With `restore_trainer`, the Trainer's weights, optimizers, callbacks and progress are restored on exit.
        """
        trainer = self.trainer
        with ExitStack() as stack:
            if restore_trainer:
                # The `schedules` option and hooks set attributes that no checkpoint holds.
                objective = trainer.objective
                stack.enter_context(snapshot.preserved([trainer.model, objective.loss_fn, objective.loss_weights]))
                stack.enter_context(snapshot.preserved_data(trainer.train_dataset))
            trainer._spec.compute_digests()
            stack.enter_context(seeding.preserved())
            stack.enter_context(trainer._redirected(self._outputs, self._total_steps or trainer.total_steps))
            stack.enter_context(trainer.step_runner.meter.replaying())
            stack.enter_context(trainer.backend.trainable.training())
            if restore_trainer:
                stack.enter_context(self._restoring_from_checkpoint())
            yield self

    @contextmanager
    def _restoring_from_checkpoint(self) -> Iterator[None]:
        """Save the Trainer's state to the scratch folder, and load it again on exit."""
        trainer = self.trainer
        # Loading a checkpoint puts schedule-free optimizers into training mode.
        in_eval_mode = [
            callback
            for callback in trainer.callbacks.all
            if isinstance(callback, ScheduleFree) and not callback.is_training
        ]
        with trainer._progress.preserved():
            checkpoint = self.save("before")
            try:
                yield
            finally:
                self.model.zero_grad()
                self._load(checkpoint)
                for callback in in_eval_mode:
                    callback.discard_average()  # This marks it as in eval mode again, and leaves the weights alone.

    def _load(self, checkpoint: Path) -> None:
        trainer = self.trainer
        state = read_state(checkpoint)
        # Labels may be spelled differently than an older surestep did, which does not keep the weights from loading.
        mismatches = describe(trainer.runtime.diff({**state, "task": {}}), Kind.STRUCTURE)
        if mismatches:
            raise SurestepError(
                f"The task no longer builds the model of the run's {checkpoint.name}: {'; '.join(mismatches[:3])}. "
                "Restore the code and data that the run was trained with."
            )
        # The Trainer may be ahead of the checkpoint, and train parameters that were still frozen then.
        trainer.backend.trainable.undo_additions_since(state.get("trained", {}))
        trainer.saver.restore(checkpoint)

    # Running steps

    def begin(self, checkpoint: Path | None) -> None:
        """Load `checkpoint`, or with None go back to the initial state, and then start as `train()` does."""
        trainer = self.trainer
        if checkpoint:
            self._load(checkpoint)
        elif trainer._initial_state.has_changed:
            trainer._initial_state.restore()
            trainer.step_runner.meter.reset()
        self.model.zero_grad()
        trainer._normalization.prepare_training()
        with trainer._using_callbacks(self._callbacks):
            trainer.callbacks.fire("on_train_start")
            trainer.backend.trainable.after_start(self.step)
            trainer._find_weights_changed_by_forward()
            if trainer.config.eval_on_start and not checkpoint and trainer._has_eval:
                trainer.evaluate()

    def run_to(
        self,
        last_step: int,
        after: AfterStep | None = None,
        *,
        extra_callbacks: Sequence[Callback] = (),
        inspector: Inspector | None = None,
        advance_schedulers: bool = True,
    ) -> None:
        """Train up to and including `last_step`. Requests to stop or to save are ignored.

        Args:
            last_step: The step to end with. Nothing happens if it is done already.
            after: It is called after each step, and may end the replay early.
            extra_callbacks: They run after the Trainer's own.
            inspector: It runs one of the steps in place of the Trainer.
            advance_schedulers: Whether the learning rate schedulers are stepped.
        """
        if self.step >= last_step:
            return
        trainer = self.trainer
        with trainer._using_callbacks([*self._callbacks, *extra_callbacks]), trainer.backend.training():
            steps = trainer.data_pipeline.train_steps(
                self.step,
                trainer._progress.stream_position,
                trainer.callbacks.has_epoch_hooks,
                total_steps=self._total_steps,
                inspected_step=inspector.step_number if inspector else None,
            )
            progress_bar = trainer.eval_runner.console.counting("replay", last_step - self.step, "step")
            with closing(steps), progress_bar as advance_bar, ExitStack() as stack:
                stack.callback(trainer._assigned_numbers.note_changes_by_training)
                for step in steps:
                    train_step = trainer.train_step
                    if inspector and step.number == inspector.step_number and not step.is_epoch_marker:
                        inspector.prepare(step)
                        train_step = inspector.train_step
                    trainer.step_runner.begin_step(step)
                    trainer._run_step(step, train_step, advance_schedulers)
                    if step.is_epoch_marker:  # This is no real step. It only triggers `on_epoch_start`.
                        continue
                    advance_bar(1)
                    ends_early = after is not None and after(self)
                    if ends_early or step.number == last_step:
                        return

    # Writing into the scratch folder

    def save(self, name: str | None = None) -> Path:
        """Save a checkpoint of the current step, by default as step_N, and return its path."""
        name = name or f"step_{self.step}"
        self.trainer._write_checkpoint(name, blocking=True)
        return self.scratch / name

    def export(self, folder: Path) -> None:
        """Export the current weights to `folder`, also without `writes_exports`."""
        replace(self._outputs.exporter, is_enabled=True).export(folder)

    def stop_exporting(self) -> None:
        """Stop exporting models, so that best/ stays as it is even if a later step scores better."""
        self._outputs.exporter.is_enabled = False

    # For an inspector

    @property
    def model(self) -> torch.nn.Module:
        """The module that holds all trained parameters: the user's model, with the loss if that is a module."""
        return self.trainer.backend.model_with_loss

    @property
    def can_continue_after_error(self) -> bool:
        """Whether more steps can be run after one has raised an error.

        They cannot on several ranks, where the others would hang, nor under DeepSpeed, which is left in mid-step.
        """
        backend = self.trainer.backend
        return backend.ranks.dp_size == 1 and not backend.has_flat_partitions

    def probe(self, step: Step, shrink: float = 1.0) -> dict[str, float]:
        """Run the forward and backward passes of `step`, and return its metrics, even those that are not finite.

        No hook is called and nothing is updated. The gradients, and so their logged norms, are divided by `shrink`.
        """
        trainer = self.trainer
        with (
            snapshot.preserved([trainer.model, trainer.objective.loss_fn]),
            trainer.backend.preserving_loss_scale(),
            trainer._using_callbacks([]),
            torch.compiler.set_stance("force_eager"),
        ):
            return trainer.step_runner.probe(step, trainer.train_step, shrink)

    def peek_metrics(self, step_number: int) -> dict[str, float]:
        """Return the metrics of the step that `train_step` has just run, even those that are not finite."""
        return self.trainer.step_runner.meter.peek(step_number)


def _is_built_in(part: object) -> bool:
    return type(part).__module__.startswith("surestep.")
