"""D6, with real launchers and signals."""

import os
import signal
import sys
import time

import pytest

import toys
from launching import TOY, accelerate, family, finish, start, torchrun, wait_for

pytestmark = pytest.mark.slow
LAUNCHERS = {"python": lambda: [sys.executable], "accelerate": accelerate, "torchrun": lambda: torchrun(2)}


def running(work_dir, launcher, *flags):
    process = start([*LAUNCHERS[launcher](), "train.py", *TOY, "--work_dir", work_dir, "--max_steps", 200, *flags])
    wait_for(lambda: (work_dir / "metrics.jsonl").exists() and (work_dir / "metrics.jsonl").stat().st_size, process)
    return process


@pytest.mark.parametrize(
    ("launcher", "stage", "target", "number"),
    [
        ("python", 0, "group", signal.SIGINT),
        ("accelerate", 0, "launcher", signal.SIGTERM),
        ("torchrun", 0, "one rank", signal.SIGUSR1),
        ("torchrun", 3, "launcher", signal.SIGTERM),
    ],
)
def test_a_signal_stops_all_ranks_with_a_checkpoint(tmp_path, two, launcher, stage, target, number):
    zero = {"deepspeed": f"zero{stage}"} if stage else {}
    process = running(
        tmp_path / "run", launcher, "--mishap", "slow", "--num_workers", 1, *(["--deepspeed", "zero3"] if stage else [])
    )
    if target == "group":
        os.killpg(process.pid, number)
    elif target == "launcher":
        process.send_signal(number)
    else:
        family(process)[0].children()[-1].send_signal(number)
    # A launcher that was signalled itself exits with its own code.
    output = finish(process, None if target == "launcher" else 0)
    status = toys.status(tmp_path / "run")
    assert (status["status"], status["reason"]) == ("interrupted", number.name), output
    assert f"Stopped at step {status['step']} of 200" in output

    train = (lambda *a, **k: two.run(toys.train, *a, **k)) if launcher == "torchrun" else toys.train
    for name in ("run", "unbroken"):
        train(tmp_path / name, max_steps=200, stop=status["step"] + 3, **zero)
        train(tmp_path / name, max_steps=status["step"] + 3, **zero)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.parametrize("launcher", ["python", "torchrun"])
def test_a_second_ctrl_c_exits_at_once(tmp_path, launcher):
    process = running(tmp_path, launcher, "--mishap", "hang")
    wait_for((tmp_path / "hanging").exists, process)
    os.killpg(process.pid, signal.SIGINT)
    time.sleep(1)
    assert process.poll() is None
    os.killpg(process.pid, signal.SIGINT)
    finish(process, None, timeout=15)  # The step would take 100 s, and the launcher would wait 30.
