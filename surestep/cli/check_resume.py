"""`--check_resume`: runs the user's task straight, and again with a stop and a resume, each in a new process."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..backend.ranks import free_port
from ..errors import SurestepError
from ..messages import WrappedLogger

log = WrappedLogger(__name__)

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


def _gather(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def _launch(work_dir: Path, half: bool, argv: Sequence[str]) -> None:
    """Each rank starts its twin. The twins meet on a port of their own."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    environment = {**os.environ, "PYTHONPATH": path, "TORCHELASTIC_USE_AGENT_STORE": "False"}
    environment["MASTER_PORT"] = str(_gather(free_port(""))[0])
    command = [sys.executable, "-m", "surestep.cli.resume_trace", str(work_dir), "half" if half else "whole", *argv]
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
