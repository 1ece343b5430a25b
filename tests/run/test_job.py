"""`overwrite` starts again for a new job, and carries on for a restarted one. cli/test_launchers.py has torchrun."""

import inspect
import os
import shutil
import subprocess
import sys

import pytest

import toys
from surestep.run import job


@pytest.fixture
def new_process(monkeypatch):
    """Gives a function after which Trainers are made as in a new process of a SLURM job."""

    def start(job_id, restarts):
        monkeypatch.setenv("SLURM_JOB_ID", str(job_id))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        job._trainers.clear()

    return start


def first_steps(work_dir):
    return [launch["step"] for launch in toys.record(work_dir)["launches"]]


def test_a_requeued_job_carries_on_and_any_other_command_starts_again(tmp_path, new_process):
    for job_id, restarts, stop, expected in [
        (7, 0, 1, [0]),
        (7, 0, 2, [0]),  # A second command in the same allocation.
        (7, 1, 3, [0, 2]),
        (7, 3, 4, [0, 2, 3]),
        (7, 3, 5, [0]),  # A second command in the requeued allocation.
        (8, 1, 6, [0]),  # Another job, whose first start died before it got to the folder.
    ]:
        new_process(job_id, restarts)
        toys.train(tmp_path, overwrite=True, stop=stop)
        assert first_steps(tmp_path) == expected


def test_each_trainer_of_a_script_starts_again_also_after_a_restart(tmp_path, new_process, unbroken):
    new_process(7, 0)
    toys.train(tmp_path, overwrite=True)
    toys.train(tmp_path, overwrite=True, lr=0.5, stop=3)
    new_process(7, 1)
    toys.train(tmp_path, overwrite=True)  # The folder holds the second Trainer's run.
    toys.assert_same(unbroken(), tmp_path)
    toys.train(tmp_path, overwrite=True, lr=0.5)
    toys.assert_same(unbroken(lr=0.5), tmp_path)


def test_a_restarted_script_carries_on_in_each_of_its_folders(tmp_path, new_process):
    for restarts, stop in ((0, 2), (1, 3)):
        new_process(7, restarts)
        for fold in "ab":
            toys.train(tmp_path / fold, overwrite=True, stop=stop)
    assert first_steps(tmp_path / "a") == first_steps(tmp_path / "b") == [0, 2]


def test_a_job_that_is_requeued_on_another_machine_finds_its_run_in_the_mirror(tmp_path, new_process, unbroken):
    run, options = tmp_path / "run", {"overwrite": True, "mirror": tmp_path / "far"}
    new_process(7, 0)
    toys.train(run, stop=5, **options)
    shutil.rmtree(run)
    new_process(7, 1)
    toys.train(run, **options)
    assert first_steps(run) == [0, 5]
    toys.assert_same(unbroken(), run)


def test_the_commands_of_one_wrapper_script_are_one_attempt():
    """The test stands where the launcher would. The function is run alone, to spare the import of torch."""
    source = f"import psutil\n{inspect.getsource(job._find_worker)}\nprint(_find_worker().pid)"
    command = ["sh", "-c", 'echo $$; "$0" -c "$1"; "$0" -c "$1"; true', sys.executable, source]
    output = subprocess.check_output(command, env=os.environ | {"TORCHELASTIC_RUN_ID": "none"}, text=True)
    wrapper, first, second = output.split()
    assert wrapper == first == second
