import json
import os
import resource
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

import toys
from conftest import layouts
from launching import Job
from surestep import Callback, SurestepError
from surestep.storage import checkpoints as checkpoint
from surestep.storage.checkpoints import find_damage
from toys import checkpoints


def test_the_newest_is_found_by_its_real_step_and_users_files_are_left_alone(tmp_path, said):
    (tmp_path / "epoch_notes").mkdir()
    (tmp_path / "step_99999").mkdir()
    (tmp_path / "step_99999" / "state.json").write_text('{"step": 99999}')
    (tmp_path / "steps.txt").write_text("mine")
    options = {"max_steps": 200, "batch_size": 8, "eval_strategy": "none", "log_step": 50}
    toys.train(tmp_path, stop=12, save_epoch=2, **options)
    toys.train(tmp_path, stop=100, save_step=90, **options)
    assert checkpoints(tmp_path) == ["epoch_2", "epoch_notes", "step_100", "step_90", "step_99999"]
    toys.train(tmp_path, stop=102, save_epoch=17, save_total_limit=2, **options)
    assert any("step_100 at step 100" in message for message in said)
    assert checkpoints(tmp_path) == ["epoch_17", "epoch_notes", "step_100", "step_99999"]
    assert (tmp_path / "steps.txt").read_text() == "mine"


def test_saves_by_epoch_by_fraction_and_at_the_end(tmp_path):
    toys.train(tmp_path / "half", save_epoch=0.5, max_steps=13)
    assert checkpoints(tmp_path / "half") == ["epoch_1", "epoch_2", "step_13", "step_3", "step_9"]
    toys.train(tmp_path / "none", save_strategy="none")
    assert checkpoints(tmp_path / "none") == ["step_12"]


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {"missing": Path.unlink, "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]), "flipped": flip}


@pytest.mark.parametrize("damage", DAMAGE)
def test_any_damaged_file_is_named_and_the_checkpoint_before_serves(tmp_path, said, damage):
    toys.train(tmp_path / "unbroken", save_step=4)
    toys.train(tmp_path / "stopped", save_step=4, stop=8)
    for file in (tmp_path / "stopped/step_8").iterdir():
        copy = shutil.copytree(tmp_path / "stopped", tmp_path / file.name)
        DAMAGE[damage](copy / "step_8" / file.name)
        toys.train(copy, save_step=4)
        assert any(f"step_8/{file.name}" in message and "Falling back" in message for message in said)
        toys.assert_same(tmp_path / "unbroken", copy)


@layouts("single", "zero3")
def test_damage_in_any_layout_and_never_a_silent_fresh_start(tmp_path, layout, unbroken):
    expected = unbroken(layout)
    run = layout.train(tmp_path / "run", save_step=4, stop=8)

    def flip_largest(folder):
        flip(max(folder.rglob("*.*"), key=lambda path: path.stat().st_size))

    flip_largest(run / "step_8")
    layout.train(run, save_strategy="none")
    toys.assert_same(expected, run)
    for name in checkpoints(run):
        flip_largest(run / name)
    assert all("No checkpoint is complete" in str(error) for error in layout.attempt(toys.train, run))


def test_a_kill_between_any_two_disk_operations_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    """The folder is copied before each rename, sync and removal, as a kill at that moment would leave it."""
    options = {"save_step": 2, "save_total_limit": 1, "max_steps": 6, "eval_step": 2}
    toys.train(tmp_path / "unbroken", **options)
    run, moments = tmp_path / "run", []

    def copying(original):
        def operation(*arguments, **keywords):
            if (run / "step_2").exists() or (moments and not (run / "step_6").exists()):
                moments.append(shutil.copytree(run, tmp_path / str(len(moments))))
            return original(*arguments, **keywords)

        return operation

    class Waits(Callback):
        def on_save(self, trainer): ...

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        toys.train(run, callbacks=[Waits()], **options)
    assert len(moments) > 20
    for moment in moments:
        assert any(find_damage(moment / name) is None for name in checkpoints(moment))
        toys.train(moment, **options)
        toys.assert_same(tmp_path / "unbroken", moment)
        assert toys.difference(toys.weights(tmp_path / "unbroken", "best"), toys.weights(moment, "best")) == 0
        assert not list(moment.glob(".*_*"))


class ForkedLaunch(Job):
    """What checks/chaos.py starts and kills, without the wait for imports."""

    def __init__(self, layout, flags):
        super().__init__(layout[0], "--task", "checks/small_tasks.py:transformer", "--log_to", "none", *flags)

    def has_ended(self):
        return not any(rank.is_alive() for rank in self.ranks)

    def finish(self):
        with self:
            assert not any(self.exit_codes()), self.output

    def kill(self):
        self.__exit__()


@pytest.mark.slow
def test_sigkill_at_random_moments(tmp_path):
    """The short form of checks/chaos.py."""
    from chaos import chaos

    kills, _, same = chaos("DDP on 3", 3, tmp_path, launch=ForkedLaunch)
    assert (kills, same) == (3, True) and toys.record(tmp_path / "killed")["launches"][-1][
        "layout"
    ] == "3 processes, DDP"


def train_on_a_full_disk(work_dir, where, room=8000, **options):
    class Fills(Callback):
        def on_step_end(self, trainer):
            if trainer.train_state["step"] == 5:
                trainer.saver.wait()
                if where == "background":
                    stack.enter_context(mock.patch("os.fsync", side_effect=OSError(28, "No space left on device")))
                elif trainer.accelerator.is_last_process:
                    stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, resource.getrlimit(resource.RLIMIT_FSIZE))
                    resource.setrlimit(resource.RLIMIT_FSIZE, (room, -1))

    with ExitStack() as stack:
        toys.train(work_dir, save_step=4, save_total_limit=1, eval_strategy="none", callbacks=[Fills()], **options)


@pytest.mark.parametrize(
    ("layout", "where"),
    [
        ("single", "writing"),
        ("single", "background"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in (("ddp", "writing"), ("ddp", "background"), ("zero3", "background"))
        ),
    ],
    indirect=["layout"],
)
def test_a_failed_save_stops_every_rank_and_spares_older_checkpoints(tmp_path, layout, where):
    """run/test_folder.py has a rank that fails inside DeepSpeed's own save."""
    for error in layout.attempt(train_on_a_full_disk, tmp_path, where):
        assert isinstance(error, SurestepError) and "Cannot write" in str(error)
        assert ("No space left" if where == "background" else "File too large") in str(error)
    assert checkpoints(tmp_path) == ["step_4"] and find_damage(tmp_path / "step_4") is None
    assert toys.status(tmp_path)["status"] == "failed"


@pytest.mark.parametrize("room", [30, 300])
def test_a_disk_with_room_for_one_line_still_gets_the_status(tmp_path, one, room):
    assert "File too large" in str(one.attempt(train_on_a_full_disk, tmp_path, "writing", room=room)[0])
    assert toys.status(tmp_path)["status"] == "failed"


def test_an_interrupt_that_ends_the_run_at_once_does_not_leave_it_running(tmp_path):
    class Interrupts(Callback):
        def on_step_end(self, trainer):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        toys.train(tmp_path, callbacks=[Interrupts()])
    assert toys.status(tmp_path)["status"] == "failed"


@pytest.mark.parametrize("resume", [True, "step_4"])
def test_checkpoints_and_exports_may_be_links_whose_targets_stay(tmp_path, unbroken, resume):
    run, options = tmp_path / "run", {"save_step": 2, "eval_step": 2, "val": toys.Tokens(), "noisy": False}
    toys.train(run, stop=4, **options)
    (elsewhere := tmp_path / "big disk").mkdir()
    for name in ("step_4", "best"):
        (run / name).symlink_to(Path("..", (run / name).rename(elsewhere / name).relative_to(tmp_path)))
    (run / "keep").symlink_to("step_2")
    (run / "final").symlink_to(tmp_path / "gone")
    before = toys.contents(elsewhere)
    toys.train(shutil.copytree(run, tmp_path / "again", symlinks=True), overwrite=True, max_steps=2)
    assert find_damage(tmp_path / "again/set_aside_run/step_4") is None
    toys.train(run, resume=resume, save_total_limit=1, **options)
    assert checkpoints(run) == ["step_12", "step_2"] and toys.contents(elsewhere) == before
    assert toys.record(run, "best")["step"] == 12 and not list(run.glob(".*_*"))
    toys.assert_same(unbroken(**options), run)


def test_links_to_a_disk_that_is_gone_are_no_fresh_start(tmp_path):
    toys.train(tmp_path, stop=5)
    shutil.rmtree(tmp_path / "step_5")
    (tmp_path / "step_5").symlink_to("/unmounted/step_5")
    with pytest.raises(SurestepError, match="step_5 is a link to /unmounted/step_5, which does not exist"):
        toys.train(tmp_path)


def test_a_save_reads_no_more_for_the_checkpoints_before_it(tmp_path):
    def reads(steps):
        folder = tmp_path / str(steps)
        with mock.patch("json.loads", wraps=json.loads) as loads:
            toys.train(folder / "run", max_steps=steps, save_step=1, save_total_limit=99, val=(), mirror=folder / "far")
        return loads.call_count

    assert reads(20) < 4 * reads(5)


def test_training_goes_on_while_a_save_is_sealed(tmp_path, monkeypatch):
    went_on, seal, overlapped = threading.Event(), checkpoint.seal, []

    class Later(Callback):
        def on_step_end(self, trainer):
            if trainer.train_state["step"] == 7:
                went_on.set()

    monkeypatch.setattr(checkpoint, "seal", lambda *arguments: (overlapped.append(went_on.wait(10)), seal(*arguments)))
    toys.train(tmp_path, save_step=4, callbacks=[Later()])
    assert overlapped == [True] * 3


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(SurestepError, match="format 99"):
        toys.train(tmp_path)
