"""A signal stops all ranks after the same step, with a checkpoint."""

import os
import signal
import sys
import time
from types import SimpleNamespace

import pytest

import toys
from launching import TOY, Job, accelerate, finish, start, torchrun, wait_for
from surestep import Callback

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


def test_a_run_stops_when_its_launcher_is_killed(tmp_path):
    process = start([*accelerate(), "train.py", *LONG, "--work_dir", tmp_path])
    wait_for(has_logged(tmp_path), process)
    process.kill()
    assert "Stopped at step" in finish(process, None)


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


class Signals(Callback):
    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_step_end(self, trainer):
        if trainer.train_state["step"] == self.step and trainer.accelerator.is_last_process:
            signal.raise_signal(self.number)


def folds(work_dir, number, step, **options):
    """Returns what ended the loop."""
    try:
        for fold in range(2):
            toys.train(work_dir / f"fold_{fold}", callbacks=[Signals(number, step)], **options)
    except (SystemExit, KeyboardInterrupt) as end:
        return repr(end)


@pytest.mark.parametrize(
    ("layout", "number", "step"), [("single", signal.SIGINT, 3), ("ddp", signal.SIGTERM, 12)], indirect=["layout"]
)
def test_a_signal_ends_a_scripts_loop_over_folds(tmp_path, layout, number, step):
    """Also one that comes in a fold's last step, and to one rank alone."""
    assert layout.run(folds, tmp_path, number, step) == ["SystemExit(0)"] * layout.world
    assert [path.name for path in tmp_path.iterdir()] == ["fold_0"] and toys.status(tmp_path / "fold_0")["step"] == step


def test_in_a_notebook_it_ends_the_cell_and_the_next_one_trains(tmp_path, monkeypatch, unbroken):
    shell = SimpleNamespace(execution_count=1)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    assert folds(tmp_path, signal.SIGINT, 3) == "KeyboardInterrupt()"
    made = toys.trainer(tmp_path / "fold_0", callbacks=[Signals(signal.SIGINT, 5)])
    made.train()
    shell.execution_count += 1
    toys.train(tmp_path / "fold_1")
    made.train()
    toys.assert_same(unbroken(), tmp_path / "fold_0")
