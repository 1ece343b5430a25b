"""Trainer: builds the parts in order, runs the loop, and offers the calls around it."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import seeding
from .backend import adjust_precision, build_backend
from .backend.model import eval_mode, place_beside, take_model
from .backend.trainable import TrainableParameters
from .callbacks import Callback
from .callbacks.base import CallbackList
from .callbacks.defaults import built_in, needed_at_setup, weights_to_use
from .callbacks.ema import EMA
from .callbacks.initial_state import InitialState
from .checkpoint.export import Exporter, ModelCard
from .checkpoint.manager import CheckpointManager, CheckpointNamer
from .checkpoint.weights import warm_start, weights_from
from .config import Config
from .data.pipeline import BatchToDevice
from .data.plan import Step
from .errors import SurestepError
from .loggers.group import LoggerGroup
from .loop.banner import banner
from .loop.build_pipeline import PipelineBuilder
from .loop.evaluate import Evaluator
from .loop.meter import logs_training
from .loop.metrics import check_metrics
from .loop.objective import Objective
from .loop.probing import materialize
from .loop.step import StepRunner
from .messages import WrappedLogger
from .optim.schedules import RunLength
from .replay.in_process import explain_with
from .run.folder import RunFolder
from .run.launch import Launch, given_options
from .run.lifecycle import Ender, Starter, checkpoint_parts
from .run.outputs import Outputs
from .run.results import WeightsTracker
from .run.resume import ResumePlan
from .run.spec import RunSpec
from .runtime import Runtime
from .signals import stopping_on_signals
from .state import SAVE, SAVE_FAILED, STOP, Progress, Requests

log = WrappedLogger(__name__)


def _kept_by_progress(name: str) -> Any:
    return property(lambda self: getattr(self._progress, name), lambda self, new: setattr(self._progress, name, new))


class Trainer:
    """Trains `model` on `train_dataset`. Every option is a keyword: see docs/options.md and docs/python.md."""

    def __init__(
        self,
        model: torch.nn.Module,
        train_dataset: Any = None,
        val_dataset: Any = None,
        *positional: Any,
        test_dataset: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        batch_fn: Callable[[Any], Any] | None = None,
        train_batch_fn: Callable[[Any], Any] | None = None,
        batch_weight: Callable[[Any], Any] | None = None,
        lengths: Any = None,
        sampler: Any = None,
        optimizers: Any = None,
        companions: Mapping[str, torch.nn.Module] | None = None,
        metrics: Mapping[str, Any] | None = None,
        sample_fn: Callable[["Trainer"], Mapping[str, Any] | None] | None = None,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        loggers: Sequence[Any] = (),
        config: Config | None = None,
        launch: Launch | None = None,  # The command line's.
        **options: Any,
    ) -> None:
        # Subclasses and callbacks add attributes of their own, so a new one here must not take a likely name.
        # First the ranks, the model and the folder: all that on_setup may use.
        self._launch = Launch.start(given_options(config, positional, options), launch)
        self._ranks = ranks = self._launch.ranks
        self.accelerator = ranks.accelerator
        self.config: Config = self._launch.options.config.frozen()
        user_model = take_model(model, self.config, loss_fn, companions)
        self.model = user_model.module
        self.companions = user_model.companions
        self.tokenizer = tokenizer
        self.train_dataset = train_dataset
        self.val_dataset = val_dataset
        self.test_dataset = test_dataset
        self._progress = Progress()
        self._requests = Requests()
        self.run = RunFolder(self._launch, self._progress)
        self.work_dir = self.run.path
        self.loggers = LoggerGroup(self.config, ranks, self._progress, loggers)
        self.batch: Any = None
        self.output: Any = None
        self.finished = False
        self._has_eval = val_dataset is not None or sample_fn is not None
        self._eval_figures: Mapping[str, float] = {}
        metrics = check_metrics(metrics)
        callbacks = [*needed_at_setup(self.config), *callbacks]
        with seeding.preserved():
            CallbackList(self, callbacks).fire("on_setup")

        # The options, once the checkpoint and a user's loader have had their say.
        resolved = self._launch.resolve(self.run.stored_state(self.config.resume), train_dataset)
        self.config = config = resolved.options.config
        self.described_options = self._launch.describe(config)
        self.objective = objective = Objective(self.model, loss_fn, config, train_batch_fn is not None)

        # The data, and the back end with the optimizers.
        place = BatchToDevice(ranks.device, batch_fn, train_batch_fn)
        feeding = PipelineBuilder(resolved, objective, place, train_dataset, collate_fn, batch_weight, lengths, sampler)
        materialize(
            user_model, objective, [feeding.data.dataset, val_dataset, test_dataset], feeding.batch_loader, place
        )
        place_beside(user_model, ranks)
        with (freezing := user_model.freezing(config)).applied():
            adjust_precision(user_model, resolved.options)
            self.data_pipeline = data_pipeline = feeding.data_pipeline(ranks, freezing)
            length = RunLength(data_pipeline.total_steps, data_pipeline.steps_per_epoch)
            make_trained = partial(TrainableParameters, user_model, config, freezing, optimizers, length, ranks.device)
            self.backend = backend = build_backend(
                ranks, resolved.options, user_model, data_pipeline.sizes, make_trained
            )
        self.total_steps = data_pipeline.total_steps
        self.model_wrapped = backend.wrapped
        self.optimizer = backend.optimizers[0]
        self.optimizers = {each.name: backend.optimizers[index] for index, each in enumerate(backend.updaters)}
        self.lr_scheduler = backend.schedulers[0]
        warm_start(backend, data_pipeline, self._progress, resolved.resumes)

        # What the loop calls.
        self.step_runner = StepRunner(backend, objective, place, self._requests, bool(self._launch.task))
        self.eval_runner = Evaluator(
            backend, data_pipeline, objective, metrics, self.loggers.console, self._launch.is_users
        )
        self.eval_runner.try_the_call()
        self._weights_to_use = weights_to_use(backend)
        self.ema = next((each for each in self._weights_to_use if isinstance(each, EMA)), None)
        identity = RunSpec(
            backend,
            data_pipeline,
            val_dataset,
            self.described_options,
            optimizers,
            objective.described(),
            self._launch.settled,
        )
        self._results = WeightsTracker(self.run, identity)
        card = ModelCard(self.described_options, data_pipeline, type(self.model).__name__)
        self.export_writer = Exporter(backend, self._results, card, tokenizer, self.evaluating, self._has_raw_weights)
        evaluates = config.eval_strategy != "none" or type(self).maybe_eval is not Trainer.maybe_eval
        monitored = val_dataset if evaluates else None
        features = built_in(backend, monitored, test_dataset, sample_fn) if train_dataset is not None else []
        self.callbacks = CallbackList(self, [*self._weights_to_use, *features, *callbacks])
        self._starter = Starter(self.run, identity, resolved, train_dataset)
        self._ender = Ender(self.run, self._requests, data_pipeline.total_steps)
        parts = checkpoint_parts(
            self._ender, identity, self.step_runner.meter, self.callbacks, resolved.options.recipe()
        )
        self.saver = CheckpointManager(self.run, backend, parts, self._requests)
        self._naming = CheckpointNamer(config, self.saver, type(self).maybe_save is not Trainer.maybe_save)
        self._beginning = InitialState(backend, self.callbacks, self._progress, is_wanted=not self._launch.task)
        self._outputs = Outputs(
            config, self.run, self.loggers, self.saver, self._naming, self._results, self.export_writer
        )
        self.runtime = Runtime(
            backend, data_pipeline, self.step_runner, self.eval_runner, identity, lambda: self._outputs
        )
        self._starter.fetch_early()

    # The loop

    def train(self, resume: bool | str | Path | None = None) -> dict[str, float]:
        """Train, and return the latest figures. `resume` stands in for the option of that name."""
        with self._launched(resume) as start, closing(self._steps()) as steps:
            for step in () if start.stays_finished else steps:
                self._go_through(step)
        return dict(self.figures)

    def _go_through(self, step: Step) -> None:
        fire = self.callbacks.fire
        if step.is_pause:
            return fire("on_epoch_start")
        fire("on_step_start")
        if not step.is_left_out:
            with self.backend.running_users_code():
                self.train_step(step)
        self.step_runner.finish()
        self._progress.advance(step.number, step.epoch, step.position)
        self.loggers.console.advance()
        fire("on_step_end")

        new_figures = {}
        if step.number == self.total_steps or logs_training(self.config, self._progress, self._has_eval):
            new_figures = self.loggers.log(self.step_runner.take_figures(), "train")
        self._evaluate_and_act(new_figures)
        if step.ends_epoch:
            fire("on_epoch_end")
        self.maybe_save()

    def _evaluate_and_act(self, new_figures: dict[str, float]) -> None:
        self._eval_figures = {}
        self.maybe_eval()
        new_figures |= {f"eval/{key}": value for key, value in self._eval_figures.items()}
        if new_figures:  # best/, patience and plateaus act here.
            self.callbacks.fire("on_log", new_figures)

    def train_step(self, step: Step) -> None:
        """One step. Override it for anything else, and build yours from the same four calls."""
        for updater in self.backend.updaters:
            if step.number % updater.every == 0:
                for batch in self.micro_batches(step, updater.name):
                    self.backward(self.forward(batch))
                self.update()

    def micro_batches(self, step: Step, optimizer: str | None = None) -> Iterator[Any]:
        """This rank's batches of the step, for the named optimizer: on the device, and each under its own seed."""
        for batch in self.step_runner.micro_batches(step, optimizer):
            self.batch = batch
            self.output = None  # Or the last logits would stay alive through this forward pass.
            yield batch

    def forward(self, batch: Any) -> dict[str, Any]:
        """Call the model and `loss_fn`. Returns the losses and other single numbers, by name."""
        self.output = self.step_runner.forward(batch)
        return self.objective.scalars(self.output, batch)

    def backward(self, losses: Any) -> None:
        """Add the current micro-batch's weighted share to the gradient, once. Takes a loss or a mapping of them."""
        self.step_runner.backward(losses)

    def update(self) -> None:
        """Clip and step the optimizer whose micro-batches were just run."""
        self.step_runner.update(partial(self.callbacks.fire, "on_before_update"))

    def maybe_eval(self) -> None:
        """Called after every step. An override calls `evaluate()` when it wants, and must decide alike on all ranks."""
        config = self.config
        is_last = (self._progress.step == self.total_steps or self.finished) and config.eval_strategy != "none"
        if self._has_eval and (
            is_last or self._progress.is_due(config.eval_strategy, config.eval_step, config.eval_epoch)
        ):
            self._eval_figures = self.evaluate()

    def maybe_save(self) -> None:
        """Called last in every step. An override calls `save()` when it wants."""
        config = self.config
        if self._progress.is_due(config.save_strategy, config.save_step, config.save_epoch):
            self._save_once(self._naming.scheduled())

    def _steps(self) -> Generator[Step, None, None]:
        """The steps that are left. Between two of them, all ranks act on what any one has asked for."""
        lap, requests = self.step_runner.throughput.lap, self._requests
        has_hooks = self.callbacks.has_epoch_hooks
        has_begun = False  # A step whose pause has passed is run, or its hook would fire again on a resume.
        with closing(
            self.data_pipeline.train_steps(self._progress.step, self._progress.stream_position, has_hooks)
        ) as steps:
            for step in steps:
                lap("data")
                self.step_runner.agree(step)
                if requests.agreed & SAVE_FAILED:
                    self.saver.wait()
                if requests.agreed & STOP and not has_begun:
                    return
                if requests.agreed & SAVE and not has_begun:
                    self._save_once()
                has_begun = step.is_pause
                self.run.note_training()
                self._naming.in_hand = step, self._progress.epoch
                lap("other")
                try:
                    yield step
                finally:
                    self._naming.in_hand = None
                lap("other")

    def _save_once(self, name: str | None = None, is_last: bool = False) -> None:
        """Save the current step, unless that is done."""
        self._requests.mine.discard(SAVE)
        if self.saver.last_step != self._progress.step:
            with self.step_runner.throughput.paused():
                has_hook = self.callbacks.listening("on_save")
                self._save_as(name or f"step_{self._progress.step}", is_last or has_hook)
                if has_hook:
                    self.saver.wait()  # The hook finds a whole checkpoint.
                    self.callbacks.fire("on_save")

    def _save_as(self, name: str, is_awaited: bool) -> None:
        self.step_runner.before_save()
        self.loggers.flush()
        self.saver.save(name, is_awaited)

    # Before and after the loop

    @contextmanager
    def _launched(self, resume: bool | str | Path | None) -> Iterator[ResumePlan]:
        config, folder = self.config, self.run
        with ExitStack() as stack:
            stack.enter_context(seeding.preserved())
            start = stack.enter_context(self._starter.started(resume, self.saver.drain))
            stack.enter_context(stopping_on_signals(self.stop))
            stack.enter_context(self.backend.trained.training())
            self.finished = False
            self._beginning.keep()
            self.saver.restore(start)
            keep_to = self._progress.step if start.source or self._results.is_trained else -1
            self._results.note_resumed(start)
            folder.set_status("running")
            options = folder.record["config"] if start.stays_finished else self.described_options
            stack.enter_context(self.loggers.opened(keep_to, folder.record, options))
            log.info(banner(self.backend, self.data_pipeline, self.val_dataset, start.in_words))
            self.export_writer.rehearse(not start.source)
            self.callbacks.fire("on_train_start")
            self.backend.trained.after_start(self._progress.step)
            if config.sanity_eval:
                with self.evaluating():
                    self.eval_runner.score(self.val_dataset, "sanity eval", config.sanity_eval)
            if config.eval_on_start and not start.source and self._has_eval:
                self.evaluate()
            with self.loggers.console.training(self._progress.step, self.total_steps), self.backend.training():
                self.step_runner.throughput.restart()
                yield start
            message = self._end(start)
            log.debug(message)
        log.info(message)  # Last, after whatever the loggers print as they close.

    def _end(self, start: ResumePlan) -> str:
        """Save, export, and say how the launch ended."""
        ending = start.ending if start.stays_finished else self._ender.ending()
        self.finished = ending is not None
        is_new = ending is not None and not self.run.record["finished"]
        is_unscored = self._progress.evaluated_at != self._progress.step
        if is_new and is_unscored and type(self).maybe_eval is Trainer.maybe_eval:  # It ends between two evals.
            self._evaluate_and_act({})
        self._save_once(is_last=True)
        self.saver.wait()
        if ending and is_new:
            self.export_writer.export(self.work_dir / "final")
            self.run.note_ending(ending)
        self.callbacks.fire("on_train_end")
        for name in ("final", "best") if is_new else ():
            self.loggers.log_model(self.work_dir / name)
        return self._ender.close(start, self.finished)

    # Calls for users and callbacks. All ranks make them together, except log(), and stop() and save() in the loop.

    train_state = _kept_by_progress("train_state")
    figures = _kept_by_progress("figures")

    @property
    def last_checkpoint(self) -> Path | None:
        return self.run.last_checkpoint

    def get_model_param_count(self, trainable_only: bool = False) -> int:
        """Of the whole model, also where it is sharded. A tied weight counts once."""
        return self.backend.trained.count_in_model(trainable_only)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, no gradients, and the averaged weights if there are any. Everything is put back afterwards."""
        with seeding.preserved(), self.step_runner.throughput.paused(), ExitStack() as stack:
            for weights in self._weights_to_use:
                stack.enter_context(weights.applied())
            with (
                torch.set_grad_enabled(self.config.eval_grad),
                eval_mode(self.backend.whole),
                self.backend.evaluating(),
            ):
                yield

    def _has_raw_weights(self) -> bool:
        return self.ema is not None and bool(self.ema.average) and not self.ema.in_use

    def evaluate(self, dataset: Any = None) -> dict[str, float]:
        """Exact figures over the validation set, or over `dataset`. They are logged, and returned on every rank."""
        if dataset is None and self.val_dataset is None and not self._has_eval:
            raise SurestepError("There is no val_dataset to evaluate. Give one to Trainer, or to evaluate().")
        sets = self.val_dataset if dataset is None else dataset
        prefix = self._results.eval_prefix(sets, self.val_dataset)
        with self.evaluating():
            self.callbacks.fire("on_eval_start")
            figures = self.eval_runner.score(sets, "eval", self.config.eval_max_batches)
            self.log(figures, prefix)
            if prefix == "eval" and (sets is self.val_dataset or self.val_dataset is None):
                self._progress.evaluated_at = self._progress.step
            self.callbacks.fire("on_eval_end")
        if sets is self.val_dataset:
            self._eval_figures = figures
        return figures

    eval_loop = evaluate

    def test(self, dataset: Any) -> dict[str, float]:
        """Exact figures over all of `dataset`, with the run's best weights unless others were loaded. Logged too."""
        source = self._results.to_test()
        with self.evaluating(), weights_from(self.backend, source) if source else nullcontext():
            figures = self.eval_runner.score(dataset, "test")
        self.log(figures, "other" if self._results.is_foreign else "test")
        return figures

    def load(self, weights: str | Path = "best") -> Path:
        """Give the model the run's "best", "final" or "last" weights, or those at a path. Returns where they are."""
        self._beginning.keep()
        path = self._results.load(weights)
        for weights_of_the_run in self._weights_to_use:
            weights_of_the_run.forget()
        return path

    def predict(self, dataset: Any) -> Any:
        """The model's outputs for every example, in the dataset's order, on the host of every rank."""
        self._results.warn_if_as_given("predict")
        with self.evaluating():
            return self.eval_runner.predict(dataset)

    def explain(self, step: int, data_only: bool = False) -> Any:
        """Replay the run up to `step`, and show and return its examples, by their loss. Nothing is left changed."""
        return explain_with(self, step, data_only)

    def log(self, items: Mapping[str, Any], prefix: str = "train") -> None:
        """Send numbers, text and media to every logger, at the current step. Rank 0's values are the ones written."""
        self.loggers.log(items, prefix)

    def save(self) -> Path:
        """Save a checkpoint. Inside the loop, that happens once the current step is complete."""
        if self.run.is_launched:
            self._requests.mine.add(SAVE)
            return self._naming.promised()
        with self.run.held():
            if standing := self._results.instead_of_saving():
                return standing
            self._save_as(name := f"step_{self._progress.step}", is_awaited=True)
            self.saver.wait()
            self.saver.drain()
        return self.work_dir / name

    def export(self, folder: str | Path | None = None) -> Path:
        """Write the weights to use, by default to work_dir/final."""
        folder = Path(folder or self.work_dir / "final").absolute()
        self._results.check_export(folder)
        self.export_writer.export(folder)
        return folder

    def stop(self, reason: str = "trainer.stop()", finished: bool = False) -> None:
        """Stop every rank after the current step, with a checkpoint. `finished` also writes final/."""
        self._requests.stop(reason, finished)
