"""A run folder that a release wrote opens in every later one. Never write these folders anew."""

import json
import shutil

import pytest
from safetensors.torch import load_file

import recipes
import toys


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
