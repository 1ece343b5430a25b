"""Trainer: the loop, and the calls around it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from . import evaluation, seeding
from .backend import Backend, start
from .callbacks import Callback, Callbacks
from .callbacks.defaults import built_in, for_optimizers
from .callbacks.ema import EMA
from .config import POSITIONAL, Config
from .errors import SurestepError
from .export import export
from .feed import Feed
from .lifecycle import launch
from .loggers import Loggers
from .loggers.console import Console
from .loss import Objective
from .meter import Meter
from .optim import build_updaters, freeze
from .plan import Step
from .run_folder import RunFolder
from .saver import Saver
from .speed import Speedometer
from .stepper import FAILED, FINISH, SAVE, STOP, Stepper
from .warm_start import warm_start
from .weights import borrowed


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
        batch_weight: Callable[[Any], Any] | None = None,
        lengths: Any = None,
        sampler: Any = None,
        optimizers: Any = None,
        metrics: Mapping[str, Any] | None = None,
        sample_fn: Callable[["Trainer"], Mapping[str, Any] | None] | None = None,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        loggers: Sequence[Any] = (),
        config: Config | Backend | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise SurestepError(f"model is a {type(model).__name__}, but should be a torch.nn.Module.")
        # The command line starts the back end itself, before its task builds the model.
        backend = config if isinstance(config, Backend) else start(_configured(config, positional, options))
        backend.attach(model)
        self.backend, self.config, self.accelerator = backend, backend.config, backend.accelerator
        self.model, self.tokenizer, self.metrics = backend.model, tokenizer, evaluation.check_metrics(metrics)
        self.train_dataset, self.val_dataset, self.test_dataset = train_dataset, val_dataset, test_dataset
        self.has_eval = val_dataset is not None or sample_fn is not None
        self.work_dir = Path(self.config.work_dir)

        self.train_state: dict[str, Any] = {"step": 0, "epoch": 0.0}
        self.position: Any = None  # In a stream.
        self.figures: dict[str, float] = {}  # The latest value of everything logged.
        self.extra_figures: dict[str, float] = {}  # Callbacks add these to each training line.
        self.evaluated_at = -1
        self.batch: Any = None
        self.output: Any = None
        self.finished = self.in_loop = False

        self.run, self.saver = RunFolder(self), Saver(self)
        self.meter, self.speedometer = Meter(backend), Speedometer(backend)
        self.console, self.loggers = Console(self.config.progress, backend.rank), Loggers(self, loggers)
        self.objective = Objective(backend, loss_fn)
        self.stepper = Stepper(self)
        self.callbacks = Callbacks(self, [*built_in(self, sample_fn), *callbacks])
        self.ema = next((callback for callback in self.callbacks.all if isinstance(callback, EMA)), None)
        self.callbacks.fire("on_setup")

        stored = self.saver.stored()
        backend.settled.inherit(stored.get("adopted"))
        freeze(self.model, self.config)
        self.feed = feed = Feed(
            backend, self.objective, train_dataset, stored,
            collate_fn=collate_fn, batch_fn=batch_fn, batch_weight=batch_weight, lengths=lengths, sampler=sampler,
        )  # fmt: skip
        self.total_steps, length = feed.total_steps, (feed.total_steps, feed.steps_per_epoch)
        self.updaters = build_updaters(self.model, self.config, optimizers, length, backend.device)
        self.callbacks = Callbacks(self, [*for_optimizers(self), *self.callbacks.all])
        backend.prepare(self.updaters, feed.batch_size, feed.accumulation)
        self.model_wrapped = backend.wrapped
        self.optimizer, self.lr_scheduler = backend.optimizers[0], backend.schedulers[0]
        self.optimizers = {
            each.name: prepared for each, prepared in zip(self.updaters, backend.optimizers, strict=True)
        }
        # A resume needs init_from again only for what checkpoints leave out: an adapter's base weights.
        if self.config.init_from and not (stored and backend.saves_frozen):
            warm_start(self, self.config.init_from, weights_only=bool(stored))

    # The loop

    def train(self) -> dict[str, float]:
        """Train, carrying on from the newest whole checkpoint in work_dir. Returns the latest figures."""
        config, fire = self.config, self.callbacks.fire
        with launch(self), closing(self._steps()) as steps:  # type: ignore[type-var]
            for step in steps:
                if step.starts_epoch:
                    fire("on_epoch_start")
                fire("on_step_start")
                self.train_step(step)
                self._advance(step)
                fire("on_step_end")

                last = step.number == self.total_steps
                fresh = self._log_training() if last or step.number % config.log_step == 0 else {}
                if self.has_eval and self._due(step, config.eval_strategy, config.eval_step, config.eval_epoch, last):
                    fresh |= {f"eval/{key}": value for key, value in self.evaluate().items()}
                if fresh:
                    fire("on_log", fresh)  # best/, patience and plateaus act here.
                if step.ends_epoch:
                    fire("on_epoch_end")
                if self._due(step, config.save_strategy, config.save_step, config.save_epoch, False):
                    self.saver.save_once(by_epoch=config.save_strategy == "epoch" and step.ends_epoch)
        return dict(self.figures)

    def train_step(self, step: Step) -> None:
        """One step. Override it for anything else, and build yours from the same four calls."""
        for updater in self.updaters:
            if step.number % updater.every == 0:
                for batch in self.micro_batches(step, updater.name):
                    self.backward(self.forward(batch))
                self.update()

    def micro_batches(self, step: Step, optimizer: str | None = None) -> Iterator[Any]:
        """This rank's batches of the step, for the named optimizer: on the device, and each under its own seed."""
        return self.stepper.micro_batches(step, optimizer)

    def forward(self, batch: Any) -> dict[str, Any]:
        """Call the model and `loss_fn`. Returns the losses and other single numbers, by name."""
        self.output = self.objective.call(self.model_wrapped, batch, optimizer=self.stepper.updater.name)
        return self.objective.scalars(self.output, batch)

    def backward(self, losses: Any) -> None:
        """Add the current micro-batch's weighted share to the gradient, once. Takes a loss or a mapping of them."""
        self.speedometer.lap("forward")
        self.stepper.backward(self.objective.scalars(losses))
        self.speedometer.lap("backward")

    def update(self) -> None:
        """Clip and step the optimizer whose micro-batches were just run."""
        self.stepper.update()
        self.speedometer.lap("update")

    def _steps(self) -> Iterator[Step]:
        """The steps that are left. Between two of them, all ranks act on what any one has asked for."""
        lap = self.speedometer.lap
        with closing(self.feed.train_steps(self.train_state["step"], self.position)) as steps:  # type: ignore[type-var]
            for step in steps:
                lap("data")
                requests = self.stepper.agree(step)
                if requests & FAILED:
                    self.saver.wait()
                if requests & STOP:
                    return
                if requests & SAVE:
                    self.saver.save_once()
                lap("other")
                yield step
                lap("other")

    def _advance(self, step: Step) -> None:
        self.backend.end_step()
        self._rates = [updater.optimizer.param_groups[0]["lr"] for updater in self.updaters]
        for updater in self.updaters:
            updater.scheduler.step()
        self._epoch_before, self.position = self.train_state["epoch"], step.position
        self.train_state["step"], self.train_state["epoch"] = step.number, step.epoch
        self.speedometer.count(step)
        self.console.advance()

    def _due(self, step: Step, strategy: str, steps: int, epochs: float, last: bool) -> bool:
        if strategy == "none" or last:
            return strategy != "none"
        if strategy == "step":
            return step.number % steps == 0
        return math.floor(step.epoch / epochs + 1e-9) > math.floor(self._epoch_before / epochs + 1e-9)

    def _log_training(self) -> dict[str, float]:
        rates = {updater.key("lr"): lr for updater, lr in zip(self.updaters, self._rates, strict=True)}
        return self.loggers.log(self.meter.take() | rates | self.extra_figures | self.speedometer.take(), "train")

    # Calls for users and callbacks. All ranks make them together, except log(), and stop() and save() in the loop.

    @property
    def last_checkpoint(self) -> Path | None:
        return self.saver.last

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, no gradients, and the averaged weights if there are any. Everything is put back afterwards."""
        modes = [(module, module.training) for module in self.model.modules()]
        with ExitStack() as stack:
            stack.enter_context(seeding.preserved(self.backend.generator))
            stack.enter_context(torch.no_grad())
            stack.enter_context(self.speedometer.paused())
            if self.ema:
                stack.enter_context(self.ema.applied())
            try:
                self.model.eval()
                yield
            finally:
                # Through train(), which a module may override. Parents come first, so each child has the last word.
                for module, mode in modes:
                    if module.training != mode:
                        module.train(mode)

    def evaluate(self, dataset: Any = None) -> dict[str, float]:
        """Exact figures over the validation set, or over `dataset`. They are logged, and returned on every rank."""
        if (dataset := self.val_dataset if dataset is None else dataset) is None and not self.has_eval:
            raise SurestepError("There is no val_dataset to evaluate. Give one to Trainer, or to evaluate().")
        with self.evaluating():
            self.callbacks.fire("on_eval_start")
            figures = evaluation.score(self, dataset, "eval", self.config.eval_max_batches)
            self.log(figures, "eval")
            self.evaluated_at = self.train_state["step"]
            self.callbacks.fire("on_eval_end")
        return figures

    eval_loop = evaluate

    def best_folder(self) -> Path | None:
        folder = self.work_dir / "best"
        exists = self.backend.first(folder.exists)
        return folder if exists and self.run.record else None

    def test(self, dataset: Any) -> dict[str, float]:
        """Exact figures over all of `dataset`, with the run's best weights if it has chosen any. They are logged."""
        best = self.best_folder()
        with self.evaluating(), borrowed(self.backend, best) if best else nullcontext():
            figures = evaluation.score(self, dataset, "test")
        self.log(figures, "test")
        return figures

    def predict(self, dataset: Any) -> Any:
        """The model's outputs for every example, in the dataset's order, on the host of every rank."""
        with self.evaluating():
            return evaluation.predict(self, dataset)

    def log(self, items: Mapping[str, Any], prefix: str = "train") -> None:
        """Send numbers, text and media to every logger, at the current step. Rank 0's values are the ones written."""
        self.loggers.log(items, prefix)

    def save(self) -> Path:
        """Save a checkpoint. Inside the loop, that happens once the current step is complete."""
        if self.in_loop:
            self.stepper.requests.add(SAVE)
        else:
            with self.run.held():
                self.saver.save(f"step_{self.train_state['step']}")
                self.saver.wait()
        return self.work_dir / f"step_{self.train_state['step']}"

    def export(self, folder: str | Path | None = None) -> Path:
        """Write the weights to use, by default to work_dir/final."""
        folder = Path(folder or self.work_dir / "final").absolute()
        export(self, folder)
        return folder

    def stop(self, reason: str = "trainer.stop()", finished: bool = False) -> None:
        """Stop every rank after the current step, with a checkpoint. `finished` also writes final/."""
        self.stepper.reason = self.stepper.reason or reason
        self.stepper.requests |= {STOP, FINISH} if finished else {STOP}


def _configured(config: Config | None, positional: Sequence[Any], options: dict[str, Any]) -> Config:
    if len(positional) > len(POSITIONAL):
        raise SurestepError(
            f"Trainer takes {len(POSITIONAL)} options by position, not {len(positional)}. Name the rest."
        )
    by_position = dict(zip(POSITIONAL, positional, strict=False))
    if twice := by_position.keys() & options.keys():
        raise SurestepError(f"{', '.join(sorted(twice))} is given by position and by name. Keep one.")
    return (config or Config()).changed(by_position | options)
