"""The run folders that commit 5e3d89b wrote open in every later one. Never write them anew."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import recipes_5e3d89b as recipes
from safetensors.torch import load_file

import toys
from recipes import FORMAT_1
from surestep.cli import main

EVERY_RUN = sorted(each.parent.name for each in FORMAT_1.glob("*/run.json"))
OF_BUILT_IN_TASKS = ["mix", "dpo", "tagger", "fork_parent", "fork"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy(*names):
    for name in names:
        shutil.copytree(FORMAT_1 / name, name)


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def shown(name, capsys):
    capsys.readouterr()
    main(["show", name, "--json"])
    return json.loads(capsys.readouterr().out)


def assert_has_the_released_weights(work_dir, name):
    # Another CPU may round otherwise than the one that wrote the folders.
    assert toys.difference(toys.weights(work_dir), load_file(FORMAT_1 / f"{name}.safetensors")) < 2e-6


def assert_resumed(name):
    record, before = toys.record(name), toys.lines(FORMAT_1 / name)
    assert record["launches"][-1]["resumed_from"] == ("epoch_1" if name == "mix" else "step_5")
    assert record["id"] == toys.record(FORMAT_1 / name)["id"] and toys.status(name)["status"] == "finished"
    assert toys.lines(name)[: len(before)] == before and not list(Path(name).glob("set_aside*"))
    assert_has_the_released_weights(name, name)


def fsdp_bitwise_in(folder):
    with contextlib.chdir(folder):
        recipes.fsdp_bitwise()


def test_a_bitwise_fsdp_run_resumes_in_its_own_layout(tmp_path, two):
    copy("fsdp_bitwise")
    two.run(fsdp_bitwise_in, tmp_path)
    assert_resumed("fsdp_bitwise")
    assert toys.record("fsdp_bitwise")["launches"][-1]["layout"].startswith("2 processes, FSDP2")


def test_a_bitwise_fsdp_run_resumes_on_one_process():
    copy("fsdp_bitwise")
    recipes.fsdp_bitwise(fsdp=False)
    assert_resumed("fsdp_bitwise")


def test_what_was_thawed_trains_on():
    copy("thawed")
    recipes.thawed()
    assert_resumed("thawed")


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_BUILT_IN_TASKS)
def test_a_built_in_task_resumes_by_its_own_command(name):
    copy("text_inputs", *{name, "fork_parent"})
    getattr(recipes, name)()
    assert_resumed(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_BUILT_IN_TASKS)
def test_a_built_in_task_resumes_from_its_record_alone(name):
    copy("text_inputs", name)
    main(["resume", name])
    assert_resumed(name)


@pytest.mark.parametrize("name", EVERY_RUN)
def test_show_opens_every_run_and_leaves_it_as_it_was(name, said, capsys):
    copy(name)
    before, status = toys.contents(Path(name)), toys.status(FORMAT_1 / name)
    main(["show", name])
    assert f"{name}: {status['status']}, at step {status['step']}" in said[-1]
    assert status["step"] in [each["step"] for each in shown(name, capsys)["checkpoints"]]
    assert toys.contents(Path(name)) == before


@pytest.mark.slow
def test_a_fork_still_knows_its_parent_when_it_is_carried_on(capsys):
    copy("text_inputs", "fork_parent", "fork")
    parent = {"run": "fork_parent", "id": toys.record(FORMAT_1 / "fork_parent")["id"], "step": 3}
    before = toys.contents(Path("fork_parent"))
    assert shown("fork", capsys)["forked_from"] == parent
    recipes.fork()
    assert [shown("fork", capsys)[key] for key in ("forked_from", "step")] == [parent, 8]
    assert toys.contents(Path("fork_parent")) == before


@pytest.mark.slow
def test_a_new_fork_of_the_parent_ends_where_the_released_one_did():
    copy("text_inputs", "fork_parent")
    recipes.fork()
    assert_has_the_released_weights("fork", "fork")


@pytest.mark.slow
def test_a_taggers_export_predicts_with_its_own_labels():
    """Without its run, its base or its data. Commit 5e3d89b wrote tagger_predictions.jsonl in the same way."""
    shutil.copytree(FORMAT_1 / "tagger/best", "export")
    main(["--model", "export", "--predict", str(FORMAT_1 / "text_inputs/reviews.jsonl"), "--predict_to", "tags.jsonl"])
    assert rows("tags.jsonl") == rows(FORMAT_1 / "tagger_predictions.jsonl")


@pytest.mark.slow
def test_a_run_on_the_text_only_class_keeps_that_class_and_so_does_its_adapter(said):
    copy("architecture_inputs", "text_only_class")
    trained_on = ["--test_data", "architecture_inputs/sums.jsonl", "--keep_overlap"]
    main(["--model", "text_only_class/final", *trained_on, "--eval_only"])
    assert any("made for Qwen3_5ForCausalLM" in message for message in said)
    recipes.text_only_class(4)
    reached = load_file("text_only_class/final/adapter_model.safetensors")
    assert toys.difference(reached, load_file(FORMAT_1 / "text_only_class.safetensors")) < 2e-6


@pytest.mark.slow
def test_a_run_whose_targets_had_no_end_token_resumes_on_the_corrected_ones_and_says_so(said):
    copy("architecture_inputs", "unended_targets")
    recipes.unended_targets(4)
    assert toys.record("unended_targets")["launches"][-1]["resumed_from"] == "step_2"
    assert sum("older surestep" in message for message in said) == 1
