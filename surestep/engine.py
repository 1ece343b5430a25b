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
from .callbacks.defaults import built_in
from .callbacks.ema import EMA
from .config import POSITIONAL, Config
from .errors import SurestepError
from .export import export
from .feed import Feed
from .files import read_json
from .loggers import Loggers, WrappedLogger
from .loggers.console import Console
from .loss import Objective
from .meter import Meter
from .optim import build_updaters
from .plan import Step
from .report import Speedometer, banner
from .run_folder import RunFolder
from .saver import Saver
from .signals import stopping_on_signals
from .stepper import FAILED, FINISH, SAVE, STOP, Stepper
from .weights import borrowed

log = WrappedLogger(__name__)


class Trainer:
    """Trains `model` on `train_dataset`. Every option of `Config` is a keyword; docs/options.md lists them."""

    def __init__(
        self,
        model: torch.nn.Module,
        train_dataset: Any = None,
        val_dataset: Any = None,
        *positional: Any,
        test_dataset: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        batch_weight: Callable[[Any], Any] | None = None,
        lengths: Any = None,
        metrics: Mapping[str, Any] | None = None,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        config: Config | Backend | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise SurestepError(f"model is a {type(model).__name__}, but should be a torch.nn.Module.")
        # The command line starts the back end itself, before its task builds the model.
        backend = config if isinstance(config, Backend) else start(_configured(config, positional, options))
        backend.attach(model)
        self.backend, self.config, self.accelerator = backend, backend.config, backend.accelerator
        self.model, self.tokenizer = backend.model, tokenizer
        self.train_dataset, self.val_dataset, self.test_dataset = train_dataset, val_dataset, test_dataset
        self.metrics = evaluation.check_metrics(metrics)
        self.work_dir = Path(self.config.work_dir)
        self.train_state: dict[str, Any] = {"step": 0, "epoch": 0.0}
        self.figures: dict[str, float] = {}  # The latest value of everything logged.
        self.position: Any = None  # In a stream.
        self.evaluated_at = -1
        self.batch: Any = None
        self.output: Any = None
        self.finished = self._training = False
        self._reason = ""

        self.run, self.saver, self.meter = RunFolder(self), Saver(self), Meter(backend)
        self.console = Console(self.config.progress, backend.rank)
        self.loggers = Loggers(self)
        self.objective = Objective(backend, loss_fn)
        self.stepper = Stepper(self)
        self.callbacks = Callbacks(self, [*built_in(self), *callbacks])
        self.ema = next((callback for callback in self.callbacks.all if isinstance(callback, EMA)), None)

        self.callbacks.fire("on_setup")
        stored = self.saver.stored()
        backend.settled.inherit(stored.get("adopted"))
        self.feed = Feed(
            backend,
            self.objective,
            train_dataset,
            stored,
            collate_fn=collate_fn,
            batch_weight=batch_weight,
            lengths=lengths,
        )
        self.total_steps = self.feed.total_steps
        self.updaters = build_updaters(self.model, self.config, self.total_steps, backend.device)
        backend.prepare(self.updaters, self.feed.batch_size, self.feed.accumulation)
        self.model_wrapped = backend.wrapped
        self.optimizer, self.lr_scheduler = backend.optimizers[0], backend.schedulers[0]

    # The loop

    def train(self) -> dict[str, float]:
        """Train, carrying on from the newest whole checkpoint in work_dir. Returns the latest figures."""
        config, fire = self.config, self.callbacks.fire
        with self._launch(), closing(self._steps()) as steps:  # type: ignore[type-var]
            for step in steps:
                if step.starts_epoch:
                    fire("on_epoch_start")
                fire("on_step_start")
                self.train_step(step)
                self._advance(step)
                fire("on_step_end")

                last = step.number == self.total_steps
                fresh: dict[str, float] = {}
                if last or step.number % config.log_step == 0:
                    fresh |= self._log_training()
                if self._due(step, config.eval_strategy, config.eval_step, config.eval_epoch, last):
                    fresh |= {f"eval/{key}": value for key, value in self._evaluate_if_asked().items()}
                if fresh:
                    fire("on_log", fresh)  # best/ and patience act here.
                if step.ends_epoch:
                    fire("on_epoch_end")
                if self._due(step, config.save_strategy, config.save_step, config.save_epoch, False):
                    self._save(by_epoch=config.save_strategy == "epoch" and step.ends_epoch)
        return dict(self.figures)

    def train_step(self, step: Step) -> None:
        """One optimizer step. Override it for anything else, and build it from the same four calls."""
        for batch in self.micro_batches(step):
            self.backward(self.forward(batch))
        self.update()

    def micro_batches(self, step: Step) -> Iterator[Any]:
        """This rank's batches of the step: on the device, seeded, and reduced with the last one."""
        return self.stepper.micro_batches(step, self.updaters[0])

    def forward(self, batch: Any) -> dict[str, Any]:
        """Call the model and `loss_fn`. Returns the losses and other single numbers, by name."""
        self.output = self.objective.call(self.model_wrapped, batch)
        return self.objective.scalars(self.output, batch)

    def backward(self, losses: Any) -> None:
        """Add the current micro-batch's weighted share to the gradient, once. Takes a loss or a mapping of them."""
        self.stepper.backward(self.objective.scalars(losses))

    def update(self) -> None:
        """Clip and step the optimizer whose micro-batches were just run."""
        self.stepper.update()

    def _steps(self) -> Iterator[Step]:
        """The steps that are left. Between two of them, all ranks act on what any one has asked for."""
        with closing(self.feed.train_steps(self.train_state["step"], self.position)) as steps:  # type: ignore[type-var]
            for step in steps:
                self._requests = self.stepper.agree(step)
                if self._requests & FAILED:
                    self.saver.wait()
                if self._requests & STOP:
                    return
                if self._requests & SAVE:
                    self._save()
                yield step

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
        figures = self.meter.take() | rates | self.speedometer.take()
        self.log(figures, "train")
        return {f"train/{key}": value for key, value in figures.items()}

    def _evaluate_if_asked(self) -> dict[str, float]:
        return {} if self.val_dataset is None else self.evaluate()

    def _save(self, by_epoch: bool = False) -> None:
        self.stepper.requests.discard(SAVE)
        step = self.train_state["step"]
        if self.saver.last_step != step:
            with self.speedometer.paused():
                self.saver.save(f"epoch_{round(self.train_state['epoch'])}" if by_epoch else f"step_{step}")
            if self.callbacks.listening("on_save"):
                self.saver.wait()  # The hook finds a whole checkpoint.
                self.callbacks.fire("on_save")

    @contextmanager
    def _launch(self) -> Iterator[None]:
        """Around the loop: take the folder and resume; afterwards save, export, and say how it ended."""
        if self.train_dataset is None:
            raise SurestepError("There is no train_dataset to train on. Give one, or call evaluate() instead.")
        with ExitStack() as stack:
            stack.enter_context(self.run.held())
            stack.callback(self.saver.drain)
            source = self.backend.first(self.saver.find)
            if source:
                self.saver.check(source)  # Up to here, a refused launch has changed nothing.
            stack.enter_context(self.run.recorded(source))
            stack.enter_context(stopping_on_signals(self.stop))
            if source:
                self.saver.restore(source)
            self.run.set_status("running")
            stack.enter_context(self.loggers.opened(self.train_state["step"] if source else -1))
            if not self.model.training:
                self.model.train()  # from_pretrained gives a model in eval mode. A part that the user chose stays.
            log.info(banner(self, source))
            stack.enter_context(self.console.training(self.train_state["step"], self.total_steps))
            self.speedometer, self._requests = Speedometer(self.backend), 0
            self._training = True
            stack.callback(setattr, self, "_training", False)
            self.callbacks.fire("on_train_start")
            if self.config.eval_on_start and not source:
                self._evaluate_if_asked()
            yield
            message = self._end()
            log.debug(message)
        log.info(message)  # Last, after whatever the loggers print as they close.

    def _end(self) -> str:
        step, final, best = self.train_state["step"], self.work_dir / "final", self.work_dir / "best"
        self.finished = step >= self.total_steps or bool(self._requests & FINISH)
        self._save()
        self.saver.wait()
        if self.finished and self.backend.first(lambda: read_json(final / "surestep.json").get("step")) != step:
            export(self, final)
        self.callbacks.fire("on_train_end")
        reason = next(filter(None, self.backend.gather(self._reason)), None) if step < self.total_steps else None
        self.run.set_status("finished" if self.finished else "interrupted", reason=reason)
        self.stepper.requests, self._reason = set(), ""
        where = f"at step {step}" + (f" of {self.total_steps} ({reason})" if reason else "")
        if not self.finished:
            return f"Stopped {where}. The checkpoint is {self.last_checkpoint}; start the same command to carry on."
        return f"Finished {where}. The model is in {final}" + (f", and the best one in {best}" if best.exists() else "")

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
            if self._training:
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
        if (dataset := self.val_dataset if dataset is None else dataset) is None:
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
        """Send numbers to every logger, at the current step. Rank 0's values are the ones written."""
        self.figures |= self.loggers.log(items, prefix)

    def save(self) -> Path:
        """Save a checkpoint. Inside the loop, that happens once the current step is complete."""
        if self._training:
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
        self._reason = self._reason or reason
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
