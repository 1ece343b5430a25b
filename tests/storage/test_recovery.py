"""A damaged run.json, status.json or metrics.jsonl is kept aside, the user is told, and the run stays the same run."""

import shutil

import pytest

import recipes
import spiky
import toys
from command_lines import refused, surestep
from surestep import SurestepError
from surestep.storage.run_directory import read_run_record

RELEASED = sorted(path.parent for path in recipes.FORMAT_1.glob("*/run.json"))
DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "another object": lambda content: b'{"format": 2}',
}


def damage(file, kind="cut"):
    file.write_bytes(DAMAGE[kind](file.read_bytes()))
    return file.read_bytes()


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_finished_run_stays_that_finished_run(tmp_path, unbroken, said, kind):
    run = shutil.copytree(unbroken(), tmp_path / "run")
    record = toys.record(run)
    damaged = {name: damage(run / name, kind) for name in ("run.json", "status.json")}
    before, final, first_launch = toys.contents(run), toys.contents(run / "final"), toys.contents(run / "launches/1")
    with pytest.raises(SurestepError, match="holds a finished run"):
        toys.train(run, lr=0.5)
    assert toys.contents(run) == before

    toys.train(run)
    assert "had already finished" in said[-1]
    for name, content in damaged.items():
        assert (run / f"set_aside_{name}").read_bytes() == content
        assert any(f"{name} is damaged. It is kept as set_aside_{name}" in message for message in said)
    assert all(toys.record(run)[key] == record[key] for key in ("id", "rewinds", "ending", "finished", "config"))
    assert toys.contents(run / "final") == final and toys.contents(run / "launches/1") == first_launch
    assert len(list(run.glob("set_aside_*"))) == 2 and toys.status(run)["status"] == "finished"


def test_a_run_that_finished_after_its_last_save_stays_finished(tmp_path):
    """No checkpoint knows of this ending."""
    toys.train(tmp_path, save_step=4, callbacks=[toys.FinishAt(4, "on_save")])
    damage(tmp_path / "run.json")
    toys.train(tmp_path)
    assert (toys.status(tmp_path)["step"], toys.status(tmp_path)["reason"]) == (4, "good enough")


def test_a_final_that_the_user_exported_does_not_end_the_run(tmp_path, unbroken):
    made = toys.trainer(tmp_path, stop=5)
    made.train()
    made.export()
    damage(tmp_path / "run.json")
    toys.train(tmp_path)
    toys.assert_same(unbroken(), tmp_path)


def test_a_run_that_is_being_extended_keeps_its_earlier_result(tmp_path):
    toys.train(tmp_path, max_steps=4)
    earlier = toys.weights(tmp_path)
    toys.train(tmp_path, stop=7, save_total_limit=1)
    damage(tmp_path / "run.json")
    toys.train(tmp_path)
    assert toys.difference(toys.weights(tmp_path, "set_aside_final"), earlier) == 0


def test_a_run_keeps_its_rewinds_and_its_wandb_run(tmp_path):
    toys.train(tmp_path, save_step=2, stop=4)
    toys.train(tmp_path, save_step=2, resume="step_2", stop=3)
    (tmp_path / "wandb/offline-run-20260101_120000-my-id").mkdir(parents=True)
    record = toys.record(tmp_path)
    damage(tmp_path / "run.json")
    toys.train(tmp_path, stop=4)
    assert [toys.record(tmp_path)[key] for key in ("id", "rewinds", "wandb_id")] == [record["id"], [2], "my-id"]


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_a_released_folder_is_finished_or_not_as_before(tmp_path, folder):
    damage(shutil.copytree(folder, tmp_path / "run") / "run.json")
    assert read_run_record(tmp_path / "run")["finished"] == read_run_record(folder)["finished"]


def test_show_tells_of_the_damage_and_writes_nothing(tmp_path, said):
    run = spiky.run(tmp_path / "run")
    expected = spiky.as_json("show", run)
    damage(run / "run.json")
    damage(run / "status.json")
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n{"step": 4')
    before = toys.contents(run)
    assert spiky.as_json("show", run) == expected | {"layout": None, "seconds_left": None}
    assert all(name in message for name, message in zip(["run.json", "status.json", "Lines"], said[-3:], strict=True))
    assert spiky.as_json("compare", run)[0]["status"] == "finished"
    with refused("run.json is damaged.*run the training command"):
        surestep("resume", run)
    assert toys.contents(run) == before


def test_a_rebuilt_run_can_be_verified_and_forked(tmp_path):
    run = spiky.run(tmp_path / "run")
    damage(run / "run.json")
    spiky.run(run)
    assert spiky.exit_code("verify", run) == 0
    surestep("fork", run, tmp_path / "fork", "--step", 35)
    assert toys.difference(toys.weights(run), toys.weights(tmp_path / "fork")) == 0


def test_a_mirrors_copy_takes_the_place_of_a_damaged_run_json(tmp_path):
    toys.train(tmp_path / "run", mirror=tmp_path / "far", stop=5)
    damaged = damage(tmp_path / "run/run.json")
    toys.train(tmp_path / "run", mirror=tmp_path / "far", stop=6)
    assert [path.read_bytes() for path in tmp_path.glob("run/set_aside_*")] == [damaged]
    assert len(toys.record(tmp_path / "run")["launches"]) == 2


def test_damaged_lines_of_metrics_are_kept_aside(tmp_path, said):
    toys.train(tmp_path, stop=5)
    metrics = tmp_path / "metrics.jsonl"
    lines = metrics.read_bytes().splitlines()
    lines[1], lines[3] = lines[1][:20], b"\xff\0\0"
    metrics.write_bytes(damaged := b"\n".join(lines))  # The last line is whole, but has no line break.
    toys.train(tmp_path, stop=7)
    toys.train(tmp_path, stop=8)
    assert [step for step, _ in toys.column(tmp_path)] == [1, 3, 5, 6, 7, 8]
    assert [path.read_bytes() for path in tmp_path.glob("set_aside_*")] == [damaged]
    assert sum("Lines 2, 4 of" in message and "set_aside_metrics.jsonl" in message for message in said) == 1
