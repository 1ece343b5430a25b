"""`--check_resume`: tests whether the user's task resumes with bit-identical results.

The task (the model and data that `--task` builds) is trained for a few steps twice: once straight through, and once
with a stop half-way and a resume. That takes three launches. Each is a new process that runs this module, since state
that survives in memory would hide the very bugs that the check looks for. Both runs write a trace, with every loss and
a hash of every batch, weight and buffer. The first entry in which the two traces differ points to the cause.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import torch.distributed as dist

from ..callbacks import Callback
from ..engine import Trainer
from ..errors import SurestepError
from ..extension import content_hash, destroy_process_groups, find_free_port
from ..messages import WrappedLogger, rank
from ..replay.scratch import choose_scratch_place
from ..storage.scratch import keep_alive, scratch_folder
from .build import build_trainer, drop_observers
from .error_reporting import report_errors
from .flags import parse

log = WrappedLogger(__name__)

Value = TypeVar("Value")
Category = Literal["batch", "loss", "tensor"]

STEPS = 6  # The number of steps that are compared.


class _TraceEntry(NamedTuple):
    """One line of a trace."""

    step: int
    category: Category
    name: str
    digest: str  # A hash of the batch or tensor, or the exact value of the loss.


class _Causes(NamedTuple):
    """The likely cause of a difference, depending on when it first appears."""

    before_stop: str
    after_resume: str


_GENERATORS = "numpy.random.default_rng(), random.Random() or torch.Generator()"
# These are in causal order: within a step, a different batch changes the loss, which then changes the weights.
_CAUSES: dict[Category, _Causes] = {
    "batch": _Causes(
        f"the data depends on something other than the seed, such as an unseeded {_GENERATORS}, or the order of a "
        "Python set or a directory listing",
        "the dataset or collator keeps its own random state or counter, which surestep cannot seed. "
        "Draw from the global generators, or from one that is kept as an attribute",
    ),
    "loss": _Causes(
        f"the model draws from an unseeded {_GENERATORS}, or a kernel is not deterministic: set deterministic to true",
        "the model, the loss or a callback keeps state that is not in its state_dict(), such as a counter or "
        "a generator",
    ),
    "tensor": _Causes(
        "the starting weights are not seeded, or a kernel is not deterministic: set deterministic to true",
        "an optimizer or callback keeps state that is not in its state_dict(), or a callback changes weights at every "
        "start or resume",
    ),
}


def check_resume(argv: Sequence[str], work_dir: Path) -> bool:
    """Run the check on the task that the flags `argv` describe. Log the result, and return whether it has passed."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")  # These processes only coordinate, and leave the GPUs to their children.
    with ExitStack() as stack:
        created = stack.enter_context(scratch_folder(choose_scratch_place(work_dir))) if rank() == 0 else Path()
        scratch = _gather(created)[0]
        log.info("Running a few steps without interruption.")
        straight = _launch(scratch / "straight", argv, stop_half_way=False)
        log.info("Running them again, with a stop and a resume in a new process.")
        stop_step = _launch(scratch / "resumed", argv, stop_half_way=True)[-1].step
        resumed = _launch(scratch / "resumed", argv, stop_half_way=False)
        pairs = list(zip(straight, resumed, strict=False))
        first_difference = next((expected for expected, actual in pairs if expected != actual), None)
        differences = [entry for entry in _gather(first_difference) if entry is not None]

    if differences:
        _report_difference(differences, stop_step)
        return False
    last_step = pairs[-1][0].step
    log.info(
        f"The check passed: every batch, loss and tensor is bit-identical up to step {last_step}, with a resume after "
        f"step {stop_step}."
    )
    return True


def _report_difference(differences: list[_TraceEntry], stop_step: int) -> None:
    """Log the earliest of the ranks' first differences, and its likely cause."""
    first = min(differences, key=lambda entry: (entry.step, list(_CAUSES).index(entry.category)))
    if first.step > stop_step:
        when = f"after the resume from step {stop_step}"
        cause = _CAUSES[first.category].after_resume
    else:
        when = "before any resume"
        cause = _CAUSES[first.category].before_stop
    log.error(f"The check failed: {first.name} differs first, at step {first.step}, {when}.\nLikely cause: {cause}.")


def _launch(work_dir: Path, argv: Sequence[str], *, stop_half_way: bool) -> list[_TraceEntry]:
    """Train in a child process, and return this rank's trace of all launches in `work_dir` so far.

    Every rank starts one child, and the children form a process group of their own on a new port.
    """
    package_parent = str(Path(__file__).parents[2])
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_parent])),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "MASTER_PORT": str(_gather(find_free_port(""))[0]),
    }
    command = [sys.executable, "-m", __name__, str(work_dir), "half" if stop_half_way else "whole", *argv]
    child = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL)
    if any(_gather(child.returncode)):
        raise SurestepError("The check could not run the task: see the error above.")
    return [_TraceEntry(*json.loads(line)) for line in _get_trace_path(work_dir).read_text().splitlines()]


def _get_trace_path(work_dir: Path) -> Path:
    return work_dir / f"trace_{rank()}.jsonl"


def _gather(value: Value) -> list[Value]:
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


# The child process


class _Tracer(Callback):
    """Writes this rank's trace, and stops the launch half-way through the check or at its end."""

    def __init__(self, stop_half_way: bool) -> None:
        self._stop_half_way = stop_half_way
        self._steps_left = 0

    def on_train_start(self, trainer: Trainer) -> None:
        if trainer.last_checkpoint:
            self._steps_left = STEPS // 2
        else:
            self._steps_left = min(STEPS, trainer.total_steps - trainer.train_state["step"])
            self._trace_tensors(trainer)
        if self._stop_half_way:
            self._steps_left = max(1, self._steps_left // 2)

    def on_log(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        self._write(trainer, "batch", {"the batch": content_hash(trainer.runtime.step_batches())})
        self._write(trainer, "loss", {"the loss": repr(metrics.get("train/loss"))})
        self._trace_tensors(trainer)
        self._steps_left -= 1
        if self._steps_left == 0:
            trainer.stop()

    def _trace_tensors(self, trainer: Trainer) -> None:
        tensors = trainer.runtime.local_weights() | dict(trainer.model.named_buffers())
        self._write(trainer, "tensor", {f"the tensor {name}": content_hash(tensor) for name, tensor in tensors.items()})

    def _write(self, trainer: Trainer, category: Category, digests: Mapping[str, str]) -> None:
        with _get_trace_path(trainer.work_dir).open("a") as file:
            for name, digest in digests.items():
                print(json.dumps(_TraceEntry(trainer.train_state["step"], category, name, digest)), file=file)


def _train_with_trace(work_dir: str, length: str, *argv: str) -> None:
    """Train with a `_Tracer`, and without the callbacks that only log or save. `length` is "half" or "whole"."""
    request = parse(argv)
    isolated = {"work_dir": work_dir, "resume": True, "overwrite": False, "log_to": "none", "mirror": None}
    # Every step has to reach `on_log`, and only the tracer may stop the run.
    every_step = {"log_step": 1, "time_limit": None, "patience": None}
    request.config = request.config.changed(isolated | every_step)
    tracer = _Tracer(stop_half_way=length == "half")
    build_trainer(request, lambda callbacks: [*drop_observers(callbacks), tracer]).train()
    destroy_process_groups()


if __name__ == "__main__":
    # This process goes on for a few steps if its parent is killed, and needs the scratch directory until then.
    with report_errors(), keep_alive(Path(sys.argv[1]).parent):
        _train_with_trace(*sys.argv[1:])
