"""The next launch removes the scratch files of a killed command, and never those of a live one or of the user."""

import errno
import fcntl
import os
import shutil
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import toys
from command_lines import jsonl, surestep
from launching import TOY, Job
from surestep.storage.scratch import remove_abandoned, scratch_folder


def pause_if_asked():
    """Tells the test that this process has got here, and waits to be killed."""
    if "PAUSE_FILE" in os.environ:
        Path(os.environ["PAUSE_FILE"]).write_text(str(os.getpid()))
        time.sleep(120)


def pausing():
    pause_if_asked()
    return toys.task()


def pausing_in_predict():
    task = toys.task()
    task.predict_fn = lambda trainer, rows: [pause_if_asked()] * len(rows)
    return task


def hidden(folder):
    return {path for path in folder.rglob(".*") if path.name != ".lock"}


def leave_behind(parent, host=None, process_id=None):
    """Makes what a killed process leaves: a scratch folder with an owner file that nobody has locked."""
    parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(parent) as live:
        (live / "weights").write_text("large")
        folder = shutil.copytree(live, live.with_name(f"{live.name}_killed"))
    if host or process_id:
        (folder / ".surestep_owner").write_text(f"{process_id or 1} {host or socket.gethostname()}")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fork", "explain", "verify", "export", "--find_lr", "--check_resume"])
def test_training_removes_a_commands_scratch_folder_once_it_is_killed(tmp_path, monkeypatch, command):
    run, paused = tmp_path / "runs/first", tmp_path / "paused"
    training = [*TOY, "--task", f"{__file__}:pausing", "--max_steps", 3, "--work_dir", run]
    surestep(*training)
    words = {
        "fork": ["fork", run, tmp_path / "runs/second", "--step", 1],
        "explain": ["explain", run, "--step", 1],
        "verify": ["verify", run],
        "export": ["export", run, tmp_path / "exported"],
    }.get(command, [*training, command])
    monkeypatch.setenv("PAUSE_FILE", str(paused))
    with Job(1, *words) as job:
        monkeypatch.delenv("PAUSE_FILE")
        job.wait_for(lambda: paused.exists() and paused.read_text())
        worker = psutil.Process(int(paused.read_text()))
        if command == "--check_resume":  # The child process outlives its parent, and still needs the folder.
            job.ranks[0].kill()
            job.ranks[0].join()
        in_use = hidden(tmp_path)
        surestep(*training)
        assert in_use and hidden(tmp_path) == in_use
    while is_alive(worker):
        time.sleep(0.01)
    assert hidden(tmp_path) == in_use
    surestep(*training)
    assert not hidden(tmp_path)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_killed_predict_leaves_nothing(tmp_path, monkeypatch):
    data, paused = jsonl(tmp_path / "new.jsonl", [{"text": "a"}]), tmp_path / "paused"
    monkeypatch.setenv("PAUSE_FILE", str(paused))
    flags = ["--task", f"{__file__}:pausing_in_predict", "--predict", data, "--predict_to", tmp_path / "out/a.csv"]
    with Job(1, *flags) as job:
        job.wait_for(paused.exists)
    assert not list((tmp_path / "out").iterdir())

    # It has a scratch folder only while it writes the finished output.
    monkeypatch.delenv("PAUSE_FILE")
    left = leave_behind(tmp_path / "out")
    surestep(*flags)
    assert not left.exists()


def test_training_cleans_its_own_folder_and_spares_the_users_files(tmp_path):
    run = tmp_path / "run"
    (users := tmp_path / ".surestep_scratch_notes").mkdir()
    (users / "notes.txt").write_text("mine")
    kept = leave_behind(tmp_path).rename(tmp_path / "kept")
    (tmp_path / ".surestep_scratch_link").symlink_to(kept)
    (tmp_path / ".surestep_scratch_file").write_text("mine")
    in_predictions, in_run = leave_behind(tmp_path / "other"), leave_behind(run)
    (in_run / "link").symlink_to(users)
    in_predictions = Path(shutil.move(in_predictions, run / "predictions" / in_predictions.name))
    with scratch_folder(tmp_path) as of_this_process:
        assert in_run.exists() and in_predictions.exists()
        toys.train(run, max_steps=1)
        assert of_this_process.exists()
    assert not in_run.exists() and not in_predictions.exists()
    assert (users / "notes.txt").exists() and (kept / "weights").exists()
    assert len(list(tmp_path.glob(".surestep_scratch_*"))) == 3


@pytest.mark.parametrize(
    ("kind", "options", "is_removed"),
    [("nfs4", "rw,local_lock=none", True), ("nfs", "rw,nolock", False), ("fuse.sshfs", "rw", False)],
)
def test_another_hosts_folder_is_removed_only_if_its_lock_would_be_seen(
    tmp_path, monkeypatch, kind, options, is_removed
):
    folder = leave_behind(tmp_path, host="another-host")
    mounts = [("/", "ext4", "rw"), (str(tmp_path), kind, options)]
    partitions = [SimpleNamespace(mountpoint=path, fstype=kind, opts=options) for path, kind, options in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    remove_abandoned(tmp_path)
    assert folder.exists() != is_removed


def test_on_a_disk_without_locks_the_process_id_decides(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", fail)
    unused_id = 2**22 + 1  # This is above Linux's limit.
    live, remote = leave_behind(tmp_path), leave_behind(tmp_path, "another-host", unused_id)
    dead = leave_behind(tmp_path, process_id=unused_id)
    remove_abandoned(tmp_path)
    assert live.exists() and remote.exists() and not dead.exists()
