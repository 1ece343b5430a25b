"""A signal stops all ranks after the same step, with a checkpoint."""

import os
import signal
import time

import pytest

import toys
from launching import TOY, Job, accelerate, finish, start, torchrun, wait_for

pytestmark = pytest.mark.slow
LONG = [*TOY, "--max_steps", 200, "--mishap", "slow", "--num_workers", 1]


def has_logged(work_dir):
    return lambda: (work_dir / "metrics.jsonl").exists() and (work_dir / "metrics.jsonl").stat().st_size


def assert_stopped_and_resumes_to_the_same_bits(tmp_path, layout, number, output):
    status = toys.status(tmp_path / "run")
    assert (status["status"], status["reason"]) == ("interrupted", number.name), output
    assert f"Stopped at step {status['step']} of 200" in output
    for name in ("run", "unbroken"):
        layout.train(tmp_path / name, max_steps=200, stop=status["step"] + 3)
        layout.train(tmp_path / name, max_steps=status["step"] + 3)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.parametrize(
    ("layout", "number"),
    [("single", signal.SIGINT), ("ddp", signal.SIGUSR1), ("zero3", signal.SIGTERM)],
    indirect=["layout"],
)
def test_a_signal_to_one_rank_and_its_loader_workers(tmp_path, layout, number):
    with Job(layout.world, *LONG, *layout.flags, "--work_dir", tmp_path / "run") as job:
        job.wait_for(has_logged(tmp_path / "run"))
        os.killpg(job.ranks[-1].pid, number)
        assert job.exit_codes() == [0] * layout.world
        assert_stopped_and_resumes_to_the_same_bits(tmp_path, layout, number, job.output)


@pytest.mark.parametrize(
    ("layout", "launcher"), [("single", accelerate), ("ddp", lambda: torchrun(2))], indirect=["layout"]
)
def test_sigterm_to_the_launcher(tmp_path, layout, launcher):
    process = start([*launcher(), "train.py", *LONG, "--work_dir", tmp_path / "run"])
    wait_for(has_logged(tmp_path / "run"), process)
    process.terminate()
    output = finish(process, None)  # A launcher that was signalled itself exits with its own code.
    assert_stopped_and_resumes_to_the_same_bits(tmp_path, layout, signal.SIGTERM, output)


def test_a_second_ctrl_c_exits_at_once(tmp_path):
    with Job(1, *TOY, "--mishap", "hang", "--work_dir", tmp_path) as job:
        job.wait_for((tmp_path / "hanging").exists)
        os.killpg(job.ranks[0].pid, signal.SIGINT)
        time.sleep(0.5)
        assert job.ranks[0].is_alive()
        os.killpg(job.ranks[0].pid, signal.SIGINT)
        assert job.exit_codes(timeout=15) == [-signal.SIGINT]  # The step would take 100 s.


def test_a_second_ctrl_c_exits_at_once_under_torchs_launcher(tmp_path):
    process = start([*torchrun(2), "train.py", *TOY, "--mishap", "hang", "--work_dir", tmp_path])
    wait_for((tmp_path / "hanging").exists, process)
    os.killpg(process.pid, signal.SIGINT)
    time.sleep(1)
    assert process.poll() is None
    os.killpg(process.pid, signal.SIGINT)
    finish(process, None, timeout=15)  # The launcher would wait 30 s.
