import json
import os
import subprocess

import pytest

import toys
from launching import TOY, Job, free_port, run, torchrun
from surestep import SurestepError
from surestep.cli import main
from surestep.storage.checkpoints import find_damage


@pytest.mark.slow
def test_a_live_job_holds_the_folder_and_a_dead_one_does_not(tmp_path):
    """The dead job's loader worker is still alive."""
    with Job(1, *TOY, "--work_dir", tmp_path, "--mishap", "hang", "--num_workers", 1) as job:
        job.wait_for((tmp_path / "hanging").exists)
        (process,) = job.ranks
        with pytest.raises(SurestepError, match=f"process {process.pid} on .*another work_dir"):
            toys.train(tmp_path)
        process.kill()
        process.join()
        toys.train(tmp_path)
    assert [step for step, _ in toys.column(tmp_path)] == list(range(1, 13))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "flags", "error"),
    [
        ("raise", [], "KeyError: 'only on this rank'"),
        ("full disk", ["--deepspeed", "zero2"], "File too large"),
    ],
)
def test_one_ranks_failure_ends_all_and_is_easy_to_find(tmp_path, mishap, flags, error):
    flags = [*flags, "--mishap", mishap, "--save_step", 4, "--eval_strategy", "none", "--work_dir", tmp_path]
    with Job(2, *TOY, *flags) as job:
        assert all(job.exit_codes())
        output = job.output
    status = toys.status(tmp_path)
    assert (status["status"], status["rank"]) == ("failed", 1) and error in status["error"]
    assert "rank 1 failed" in output and "Traceback" in (tmp_path / status["log"]).read_text()
    assert find_damage(tmp_path / "step_4") is None


@pytest.mark.slow
def test_a_hung_collective_times_out(tmp_path):
    flags = ["--mishap", "hang", "--timeout", "3s", "--deepspeed", "zero2", "--work_dir", tmp_path]
    with Job(2, *TOY, *flags) as job:
        job.wait_for(lambda: (tmp_path / "hanging").exists() and toys.status(tmp_path)["status"] == "failed")
    assert "Rank 0 waited 3 s" in toys.status(tmp_path)["error"]


@pytest.mark.slow
def test_max_restarts_recovers_from_a_killed_rank(tmp_path, two):
    flags = ["--overwrite", "--mishap", "die once", "--save_step", 2, "--work_dir", tmp_path / "run"]
    run([*torchrun(2, "--max_restarts", 1), "train.py", *TOY, *flags])
    assert [launch["step"] > 0 for launch in json.loads((tmp_path / "run/run.json").read_text())["launches"]] == [
        False,
        True,
    ]
    two.run(toys.train, tmp_path / "unbroken")
    toys.assert_same(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.slow
def test_the_slurm_script_requeues_until_the_run_is_finished(tmp_path):
    """srun and scontrol are stand-ins; the launcher and the run are real."""
    for name, text in {
        "srun": 'shift 2; exec "$@"',
        "scontrol": f'[ $1 = show ] && echo 127.0.0.1 || echo "$@" >> {tmp_path}/asked',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_NNODES": "1",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "a",
    }
    env["PET_LOCAL_ADDR"] = "127.0.0.1"
    script = ["bash", "examples/requeue.sbatch", tmp_path / "run", *TOY]
    for flags in (["--time_limit", "0.001s"], ["--help"], ["--resume", "True"]):  # The second leaves the status.
        run([*script, *flags], env=env | {"PORT": free_port()})
        assert (tmp_path / "asked").read_text() == "requeue 7\n"
    assert "Leave --resume out" in run([*script, "--resume", tmp_path / "run/step_1"], code=2, env=env)
    assert toys.status(tmp_path / "run")["status"] == "finished"


def test_the_record_has_code_and_versions_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_very_secret")
    source = tmp_path / "recorded_task.py"
    source.write_text("import toys\ndef task(note: str = ''):\n    return toys.task()\n")
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-m", "one"],
    ):
        subprocess.run(["git", *words], cwd=tmp_path, check=True, capture_output=True)
    source.write_text(source.read_text() + "# changed, with hf_very_secret\n")
    work_dir = tmp_path / "run"
    for note, steps in (("hf_very_secret", "12"), ("s3://me:password1@bucket/x", "13")):
        flags = ["--note", note, "--max_steps", steps, "--work_dir", str(work_dir), "--log_to", "tensorboard"]
        main([*TOY, "--task", f"{source}:task", *flags])
    record = json.loads((work_dir / "run.json").read_text())
    first, second = record["launches"]
    assert (record["format"], record["config"]["lr"], second["resumed_from"]) == (2, 0.01, "epoch_2")
    assert len(record["git_commit"]) == 40 and {"torch", "accelerate", "surestep"} <= record["versions"].keys()
    assert "+# changed" in (work_dir / first["git_diff"]).read_text()
    assert "def task" in (work_dir / first["task_file"]).read_text()
    assert "step 12/12" in (work_dir / "logs/rank_0.log").read_text()
    written = b"".join(path.read_bytes() for path in work_dir.rglob("*") if path.is_file())
    assert b"very_secret" not in written and b"password1" not in written


def train_in_a_folder_of_its_own(parent):
    toys.train(parent / str(os.getpid()))


def test_a_work_dir_that_differs_by_rank_is_refused(tmp_path, two):
    assert all("needs the same one" in str(error) for error in two.attempt(train_in_a_folder_of_its_own, tmp_path))
