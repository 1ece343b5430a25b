"""A run folder that a release wrote opens in every later one. Never write these folders anew."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import recipes
import toys
from command_lines import refused
from surestep import SurestepError, Trainer
from surestep.storage import checkpoints


def copied(name, tmp_path):
    return shutil.copytree(recipes.FORMAT_1 / name, tmp_path / name)


def assert_resumed_to_the_released_weights(work_dir):
    assert json.loads((work_dir / "run.json").read_text())["launches"][-1]["resumed_from"] == "step_5"
    (final,) = (work_dir / "final").glob("*model.safetensors")
    # Another CPU may round otherwise than the one that wrote the folders.
    assert toys.difference(load_file(final), load_file(recipes.FORMAT_1 / f"{work_dir.name}.safetensors")) < 2e-6


@pytest.mark.parametrize("name", ["line", "stream", "plateau", pytest.param("lora", marks=pytest.mark.slow)])
def test_a_run_of_one_process_resumes(tmp_path, name):
    getattr(recipes, name)(work_dir := copied(name, tmp_path))
    assert_resumed_to_the_released_weights(work_dir)
    assert toys.status(work_dir)["step"] == {"line": 8, "stream": 12, "plateau": 10, "lora": 8}[name]


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_a_zero_run_resumes_in_its_own_layout(tmp_path, two, name):
    two.run(getattr(recipes, name), work_dir := copied(name, tmp_path))
    assert_resumed_to_the_released_weights(work_dir)


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_a_zero_run_resumes_on_one_process_without_deepspeed(tmp_path, name):
    getattr(recipes, name)(work_dir := copied(name, tmp_path), deepspeed=None)
    assert_resumed_to_the_released_weights(work_dir)


def test_a_finished_run_is_checked_against_the_options_that_trained_it(tmp_path):
    work_dir = copied("finished", tmp_path)
    results = toys.contents(work_dir / "final")
    assert toys.record(work_dir)["config"]["lr"] == 0.5
    for _ in range(2):
        with pytest.raises(SurestepError, match=r"lr was 0\.05 and is now 0\.5"):
            recipes.finished(work_dir, lr=0.5)
        recipes.finished(work_dir)
        assert toys.record(work_dir)["config"]["lr"] == 0.05 and toys.contents(work_dir / "final") == results
    recipes.finished(work_dir, max_steps=6)
    assert [toys.record(work_dir, name)["step"] for name in ("set_aside_final", "final")] == [5, 6]


def test_a_run_that_was_declared_finished_stays_so_and_gives_its_weights(tmp_path):
    work_dir = copied("declared_finished", tmp_path)
    made = Trainer(torch.nn.Linear(3, 1), work_dir=work_dir)
    made.load("last")
    made.export()
    assert toys.difference(made.model.state_dict(), toys.weights(work_dir)) == 0
    for _ in range(2):
        recipes.declared_finished(work_dir)
        assert [toys.status(work_dir)[key] for key in ("status", "step", "reason")] == ["finished", 3, "good enough"]
    assert not list(work_dir.glob("set_aside*"))


def test_its_mirror_is_known_for_its_own(tmp_path):
    far, work_dir = shutil.copytree(recipes.FORMAT_1 / "plateau", tmp_path / "far"), copied("finished", tmp_path)
    with pytest.raises(SurestepError, match="holds a different run"):
        recipes.finished(work_dir, mirror=far)
    far = shutil.copytree(work_dir, tmp_path / "own")
    recipes.finished(work_dir, mirror=far, max_steps=6)
    assert toys.checkpoints(far) == ["step_6"]


@pytest.mark.slow
def test_a_run_whose_tokens_have_changed_resumes_on_todays_and_says_so_once(tmp_path, said):
    work_dir = copied("old_tokens", tmp_path)
    recipes.old_tokens(work_dir, stop=6)
    recipes.old_tokens(work_dir)
    assert sum("An older surestep wrote" in message for message in said) == 1
    assert toys.status(work_dir)["step"] == 8 and toys.record(work_dir)["launches"][1]["resumed_from"] == "step_5"
    assert any("+ 1 left out of this older run" in message for message in said)
    with refused('line 3: "label" is False, which marks an unwanted'):  # A new run does not get the older one's tokens.
        recipes.old_tokens(tmp_path / "new")


@pytest.mark.slow
def test_a_run_whose_tokens_are_the_same_is_told_nothing(tmp_path, said):
    recipes.lora(copied("lora", tmp_path))
    assert said and not any("An older surestep wrote" in message for message in said)


@pytest.mark.slow
def test_a_run_whose_files_read_differently_resumes_on_todays_records(tmp_path, said):
    work_dir = copied("old_reading", tmp_path)
    recipes.old_reading(work_dir, stop=6)
    recipes.old_reading(work_dir)
    assert sum("An older surestep wrote" in message for message in said) == 1
    assert checkpoints.read_state(work_dir / "step_8")["identity"]["dataset length"] == 84
    kept = work_dir / "set_aside_old_vocabulary/step_5"
    assert checkpoints.describe_files(kept) == checkpoints.describe_files(recipes.FORMAT_1 / "old_reading/step_5")


@pytest.mark.parametrize("pure", [False, True])
def test_a_run_in_bf16_gains_masters_unless_pure_bf16_is_set(tmp_path, said, pure):
    recipes.in_bf16(work_dir := copied("in_bf16", tmp_path), pure_bf16=pure)
    assert any("with fp32 master copies" in message for message in said) != pure
    weights = toys.weights(work_dir)
    assert weights["weight"].dtype == (torch.bfloat16 if pure else torch.float32)
    assert toys.difference(weights, load_file(recipes.FORMAT_1 / "in_bf16.safetensors")) < 5e-3
