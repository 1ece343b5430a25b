"""Around the loop: take the run folder and resume; afterwards save, export, and say how it ended."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from .checkpoint import RECORD, set_aside
from .errors import SurestepError
from .evaluation import score
from .export import export
from .files import read_json
from .loggers import WrappedLogger
from .report import banner
from .signals import stopping_on_signals
from .stepper import FINISH

if TYPE_CHECKING:
    from .engine import Trainer

log = WrappedLogger(__name__)


@contextmanager
def launch(trainer: "Trainer") -> Iterator[None]:
    config, saver, run = trainer.config, trainer.saver, trainer.run
    if trainer.train_dataset is None:
        raise SurestepError("There is nothing to train on. Give train_dataset, or --train_data at the command line.")
    with ExitStack() as stack:
        stack.enter_context(run.held())
        stack.callback(saver.drain)
        if source := trainer.backend.first(saver.find):
            saver.check(source)  # Up to here, a refused launch has changed nothing.
        stack.enter_context(run.recorded(source))
        stack.enter_context(stopping_on_signals(trainer.stop))
        if source:
            saver.restore(source)
        elif trainer.backend.rank == 0 and (best := trainer.work_dir / "best").exists():
            set_aside(best)  # Left by a launch that died before its first save, perhaps with another model.
        run.set_status("running")
        stack.enter_context(trainer.loggers.opened(trainer.train_state["step"] if source else -1))
        # from_pretrained gives a model in eval mode, also inside peft's wrapper. A part that the user chose stays so.
        if not (trainer.model.training and getattr(trainer.model, "get_base_model", lambda: trainer.model)().training):
            trainer.model.train()
        log.info(banner(trainer, source))
        trainer.in_loop = True
        stack.callback(setattr, trainer, "in_loop", False)
        trainer.callbacks.fire("on_train_start")
        if config.sanity_eval:
            with trainer.evaluating():
                score(trainer, trainer.val_dataset, "sanity eval", config.sanity_eval)
        if config.eval_on_start and not source and trainer.has_eval:
            trainer.evaluate()
        with trainer.console.training(trainer.train_state["step"], trainer.total_steps), trainer.backend.training():
            trainer.speedometer.restart()
            yield
        message = _end(trainer)
        log.debug(message)
    log.info(message)  # Last, after whatever the loggers print as they close.


def _end(trainer: "Trainer") -> str:
    backend, stepper = trainer.backend, trainer.stepper
    step, final, best = trainer.train_state["step"], trainer.work_dir / "final", trainer.work_dir / "best"
    trainer.finished = step >= trainer.total_steps or bool(stepper.agreed & FINISH)
    trainer.saver.save_once()
    trainer.saver.wait()
    if is_new := trainer.finished and backend.first(lambda: read_json(final / RECORD).get("step")) != step:
        export(trainer, final)
    trainer.callbacks.fire("on_train_end")
    for folder in (final, best) if is_new else ():
        trainer.loggers.log_model(folder)
    reason = next(filter(None, backend.gather(stepper.reason)), None) if step < trainer.total_steps else None
    trainer.run.set_status("finished" if trainer.finished else "interrupted", reason=reason)
    stepper.requests, stepper.reason = set(), ""
    where = f"at step {step}" + (f" of {trainer.total_steps} ({reason})" if reason else "")
    if not trainer.finished:
        return f"Stopped {where}. The checkpoint is {trainer.last_checkpoint}; start the same command to carry on."
    return f"Finished {where}. The model is in {final}" + (f", and the best one in {best}" if best.exists() else "")
