"""Two ranks in different working directories, with a relative work_dir, stand in for machines with no shared disk."""

import os
import shutil
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest

import recipes
import toys
from conftest import layouts
from surestep import Callback, SurestepError
from surestep.storage import checkpoints, network_disk


def train_on_own_disk(parent, **options):
    disk = parent / f"machine_{os.environ['RANK']}"
    (disk / "run").mkdir(parents=True, exist_ok=True)
    with chdir(disk):
        toys.train("run", **options)


def files_in(folder):
    return {path: content for path, content in toys.contents(folder).items() if path.is_file() and path.name != ".lock"}


@layouts("ddp", "zero2", "fsdp")
def test_a_work_dir_on_each_machines_own_disk_is_refused(tmp_path, layout):
    for error in layout.attempt(train_on_own_disk, tmp_path):
        assert isinstance(error, SurestepError) and "Rank 1 cannot see" in str(error)
    assert not files_in(tmp_path)


@pytest.mark.parametrize("options", [{}, {"overwrite": True}], ids=str)
def test_a_copy_of_the_run_on_each_machine_is_refused_and_left_as_it_is(tmp_path, two, options):
    toys.train(tmp_path / "machine_0/run", stop=3)
    shutil.copytree(tmp_path / "machine_0", tmp_path / "machine_1")
    before = files_in(tmp_path)
    assert all("Rank 1 cannot see" in str(error) for error in two.attempt(train_on_own_disk, tmp_path, **options))
    assert files_in(tmp_path) == before


def resume_from_own_disk(parent):
    with chdir(parent / f"machine_{os.environ['RANK']}"):
        toys.train(parent / "shared", resume="old/step_3")


def test_a_named_checkpoint_must_be_the_same_on_each_machine(tmp_path, two, unbroken):
    toys.train(tmp_path / "machine_0/old", stop=3)
    toys.train(tmp_path / "machine_1/old", stop=3, lr=0.5)
    assert all("Rank 1 does not have" in str(error) for error in two.attempt(resume_from_own_disk, tmp_path))
    shutil.copytree(tmp_path / "machine_0", tmp_path / "machine_1", dirs_exist_ok=True)
    two.run(resume_from_own_disk, tmp_path)
    assert toys.difference(toys.weights(unbroken()), toys.weights(tmp_path / "shared")) < 1e-5


def load_from_own_disk(parent):
    with chdir(parent / f"machine_{os.environ['RANK']}"):
        toys.trainer("run").load("final")


def test_ranks_do_not_load_different_weights(tmp_path, two):
    for rank in range(2):
        toys.train(tmp_path / f"machine_{rank}/run", max_steps=2, seed=rank)
    assert all("Rank 1 does not have" in str(error) for error in two.attempt(load_from_own_disk, tmp_path))


def train_on_a_slow_disk(work_dir):
    """Rank 1 is the first rank of another machine. It finds a new hidden file only when it looks for the third time."""
    made, exists, looks = toys.trainer(work_dir, max_steps=2), Path.exists, []

    def exists_after_a_delay(path):
        if made.runtime.rank == 1 and path.name.startswith(".writing_probe"):
            looks.append(path)
            return len(looks) >= 3 and exists(path)
        return exists(path)

    with (
        mock.patch.object(Path, "exists", exists_after_a_delay),
        mock.patch.object(type(made.accelerator), "local_process_index", 0),
    ):
        made.train()
    return len(looks)


def test_another_machine_may_see_a_new_file_late(tmp_path, two):
    assert two.run(train_on_a_slow_disk, tmp_path) == [0, 3]
    assert toys.status(tmp_path)["status"] == "finished" and not list(tmp_path.glob(".writing_*"))


def lose_the_disk_in_mid_run(parent, **options):
    class MovesAway(Callback):
        def on_step_end(self, trainer):
            if trainer.train_state["step"] == 6 and trainer.runtime.rank == 1:
                os.chdir(parent / "elsewhere")

    with chdir(parent), mock.patch.object(network_disk, "MAX_DELAY_SECONDS", 0):
        toys.train("run", save_step=4, callbacks=[MovesAway()], **options)


@layouts("zero3", "fsdp")
def test_no_checkpoint_is_sealed_without_every_ranks_files(tmp_path, layout):
    (tmp_path / "elsewhere/run").mkdir(parents=True)
    for error in layout.attempt(lose_the_disk_in_mid_run, tmp_path):
        assert isinstance(error, SurestepError) and "Cannot save run/step_8: rank 1's file" in str(error)
    assert toys.checkpoints(tmp_path / "run") == ["step_4"] and toys.status(tmp_path / "run")["status"] == "failed"


@pytest.fixture
def sharded(tmp_path):
    """A draft of a checkpoint of two ranks, its state, and rank 1's file."""
    draft = shutil.copytree(recipes.FORMAT_1 / "zero2/step_5", tmp_path / "draft")
    state = checkpoints.read_state(draft)
    (draft / "state.json").unlink()
    return draft, state, next(draft.rglob("*rank_1_mp*"))


def test_the_seal_waits_for_a_file_that_has_only_partly_arrived(tmp_path, sharded):
    draft, state, file = sharded
    content = file.read_bytes()
    file.write_bytes(content[:500])
    with mock.patch.object(network_disk.time, "sleep", lambda _: file.write_bytes(content)):
        checkpoints.commit(draft, tmp_path / "step_5", state)
    assert checkpoints.read_state(tmp_path / "step_5")["files"] == state["files"]


def test_a_checkpoint_that_an_older_release_sealed_without_a_rank_is_damaged(sharded):
    draft, state, file = sharded
    file.unlink()
    checkpoints.seal(draft, state)
    assert "rank 1's file" in checkpoints.find_damage(draft)
