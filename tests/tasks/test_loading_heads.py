"""A classifier starts from the pretrained weights, whichever way this release of transformers loads them."""

import json

import pytest
import torch

import toys
from command_lines import ROWS, table
from surestep.errors import SurestepError
from tiny_tasks import train

pytestmark = pytest.mark.slow

TWO_CLASSES = [(text, "yes" if "good" in text else "no") for text, _ in ROWS]


def classifier(model, rows, work_dir):
    """Its one step is too small to move a weight."""
    data = table(work_dir.with_suffix(".csv"), rows)
    flags = ["--task", "classification", "--model", model, "--train_data", data, "--work_dir", work_dir]
    return [*flags, "--max_steps", 1, "--lr", 1e-9]


def assert_starts_from(start, run, but=()):
    before, after = toys.weights(start), toys.weights(run)
    kept = [name for name in before if not name.startswith(but)]
    assert len(kept) > 30 and all((before[name] - after[name]).abs().max() < 1e-6 for name in kept)


@pytest.fixture
def start(tmp_path, tiny_models):
    train(*classifier(tiny_models / "bert", ROWS, tmp_path / "start"))
    return tmp_path / "start"


def test_zero3_keeps_the_weights_with_or_without_a_head(tmp_path, tiny_models, start, one):
    one.run(train, *classifier(start / "final", ROWS, tmp_path / "again"), "--deepspeed", "zero3")
    assert_starts_from(start, tmp_path / "again")
    one.run(train, *classifier(tiny_models / "bert", ROWS, tmp_path / "new"), "--deepspeed", "zero3")
    assert_starts_from(start, tmp_path / "new", but=("classifier.",))


def test_a_head_of_another_size_is_refused_under_zero3_and_replaced_in_the_other_layouts(tmp_path, start, two):
    with pytest.raises(SurestepError, match="has 3 outputs, and this run needs 2"):
        two.run(train, *classifier(start / "final", TWO_CLASSES, tmp_path / "run"), "--deepspeed", "zero3")
    for number, layout in enumerate([["--deepspeed", "zero2"], *([["--fsdp"]] if torch.__version__ >= "2.7" else [])]):
        two.run(train, *classifier(start / "final", TWO_CLASSES, run := tmp_path / f"run{number}"), *layout)
        assert_starts_from(start, run, but=("classifier.",))
        head = toys.weights(run)["classifier.weight"]
        assert head.shape == (2, 16) and 0 < head.abs().max() < 2


def test_an_adapter_trains_a_head_of_another_size_and_nothing_else_whole(tmp_path, start):
    flags = classifier(start / "final", TWO_CLASSES, tmp_path / "run")
    train(*flags, "--lora_rank", 2, "--lora_export", "adapter")
    settings = json.loads((tmp_path / "run/final/adapter/adapter_config.json").read_text())
    assert set(settings["modules_to_save"]) - {"pre_classifier", "score"} == {"classifier"}
