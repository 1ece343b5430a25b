"""`--check_resume`: runs the user's task straight, and again with a stop and a resume, each in a new process."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

from .callbacks import Callback
from .errors import SurestepError
from .loggers import WrappedLogger

if TYPE_CHECKING:
    from .engine import Trainer

log = WrappedLogger(__name__)

STEPS = 6
OWN_GENERATOR = "numpy.random.default_rng(), random.Random() or torch.Generator()"
# By what differs: the likely cause when that happens before the stop, and when it happens only after the resume.
CAUSES = {
    "batch": (
        f"the data is not a function of the seed: an unseeded {OWN_GENERATOR}, or the order of a set or a folder",
        f"the dataset or collator keeps its own random state or counter, such as a {OWN_GENERATOR}. "
        "Draw from the global generators, which surestep seeds for each micro-batch",
    ),
    "loss": (
        f"the model draws from an unseeded {OWN_GENERATOR}, or a kernel is not deterministic: set "
        "deterministic to true",
        "the model, the loss or a callback keeps state that is not in its state_dict(), such as a counter or "
        "a generator",
    ),
    "tensor": (
        "the starting weights are not seeded, or a kernel is not deterministic: set deterministic to true",
        "an optimizer or callback keeps state that is not in its state_dict(), or a callback changes weights at launch",
    ),
}


def digest(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        content = value.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        content = value.tobytes()
    elif isinstance(value, Mapping | list | tuple):
        content = "".join(map(digest, value.values() if isinstance(value, Mapping) else value)).encode()
    elif hasattr(value, "__dict__") and not callable(value):
        return digest(
            {key: each for key, each in vars(value).items() if not hasattr(each, "__dict__") or torch.is_tensor(each)}
        )
    else:
        content = repr(value).encode() if isinstance(value, str | bytes | int | float) else b""
    return hashlib.sha256(content).hexdigest()[:16]


class Trace(Callback):
    """Notes every batch, loss and tensor of this rank, and stops half-way or after the last step of the check."""

    def __init__(self, half: bool) -> None:
        self.half = half

    def _note(self, trainer: "Trainer", kind: str, values: Mapping[str, Any]) -> None:
        with (trainer.work_dir / f"trace_{trainer.backend.rank}.jsonl").open("a") as file:
            for name, value in values.items():
                print(json.dumps([trainer.train_state["step"], kind, name, value]), file=file)

    def _tensors(self, trainer: "Trainer") -> None:
        tensors = {shard.name: shard.values for shard in trainer.backend.shards()} | dict(trainer.model.named_buffers())
        self._note(trainer, "tensor", {f"the tensor {name}": digest(tensor) for name, tensor in tensors.items()})

    def on_train_start(self, trainer: "Trainer") -> None:
        self.left = (
            min(STEPS, trainer.total_steps - trainer.train_state["step"]) if not trainer.last_checkpoint else STEPS // 2
        )
        self.left = max(1, self.left // 2) if self.half else self.left
        if not trainer.last_checkpoint:
            self._tensors(trainer)

    def on_log(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        self._note(
            trainer, "batch", {"the batch": digest([micro.batch for micro in trainer.stepper.step.micro_batches])}
        )
        self._note(trainer, "loss", {"the loss": repr(figures.get("train/loss"))})
        self._tensors(trainer)
        self.left -= 1
        if not self.left:
            trainer.stop()


def _child(work_dir: str, half: str, *argv: str) -> None:
    from .callbacks.mirror import Mirror
    from .cli import build_trainer
    from .flags import parse

    request = parse(argv)
    quiet = {"log_to": "none", "mirror": None, "time_limit": None, "patience": None, "log_step": 1}
    request.config = request.config.changed({"work_dir": work_dir, "resume": True, **quiet})
    trainer = build_trainer(
        request, lambda given: [*(each for each in given if not isinstance(each, Mirror)), Trace(half == "half")]
    )
    trainer.train()
    trainer.backend.close()


def _gather(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def _launch(work_dir: Path, half: bool, argv: Sequence[str]) -> None:
    """Each rank starts its twin. The twins meet on a port of their own."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
    environment = {**os.environ, "PYTHONPATH": path, "TORCHELASTIC_USE_AGENT_STORE": "False"}
    with socket.socket() as probe:
        probe.bind(("", 0))
        environment["MASTER_PORT"] = str(_gather(probe.getsockname()[1])[0])
    command = [sys.executable, "-m", __name__, str(work_dir), "half" if half else "whole", *argv]
    done = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL)
    if any(_gather(done.returncode)):
        raise SurestepError("The check could not run the task: see the error above.")


def check_resume(argv: Sequence[str], work_dir: Path) -> bool:
    rank = int(os.environ.get("RANK", 0))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")
    work_dir.parent.mkdir(parents=True, exist_ok=True)  # Beside the run, which is on a disk that all ranks share.
    scratch = Path(_gather(rank or tempfile.mkdtemp(prefix=".check_resume_", dir=work_dir.parent))[0])

    def trace(name: str) -> list[list[Any]]:
        return [json.loads(line) for line in (scratch / name / f"trace_{rank}.jsonl").read_text().splitlines()]

    try:
        log.info("Running a few steps straight.")
        _launch(scratch / "straight", False, argv)
        log.info("Running them again, with a stop and a resume in a new process.")
        _launch(scratch / "resumed", True, argv)
        stop = trace("resumed")[-1][0]
        _launch(scratch / "resumed", False, argv)
        pairs = list(zip(trace("straight"), trace("resumed"), strict=False))
        firsts = _gather(next((one[:3] for one, other in pairs if one != other), None))
    finally:
        if rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
    if not any(firsts):
        log.info(
            f"The same: every batch, loss and tensor up to step {pairs[-1][0][0]}, with a resume after step {stop}."
        )
        return True
    step, kind, name = min(filter(None, firsts), key=lambda first: (first[0], list(CAUSES).index(first[1])))
    when = f"after the resume from step {stop}" if step > stop else "before any resume"
    log.error(
        f"Not the same: {name} differs first, at step {step}, {when}.\nLikely cause: {CAUSES[kind][step > stop]}."
    )
    return False


if __name__ == "__main__":
    from .cli import reporting_errors

    with reporting_errors():
        _child(*sys.argv[1:])
