"""Tags, scores, generated answers and preferences, in every layout and through a stop."""

import awkward
import pytest

import toys
from command_lines import surestep
from tiny_tasks import figures, flags_of, predicted, train

NAMES = ["tags", "scores", "label sets", "seq2seq", "answers", "preference"]


@pytest.mark.parametrize("name", NAMES)
def test_a_run_that_moves_between_layouts_has_the_same_bits_figures_and_predictions(
    tmp_path, tiny_models, two, three, said, name
):
    flags, data = flags_of(name, tmp_path, tiny_models)
    train(*flags, "--bitwise", "--work_dir", one := tmp_path / "one")
    moved = [*flags, "--bitwise", "--work_dir", tmp_path / "moved"]
    assert three.run(train, *moved, "--fsdp", stop=2) == [(3, "fsdp")] * 3
    assert two.run(train, *moved) == [(2, 0)] * 2
    assert toys.difference(toys.weights(one), toys.weights(tmp_path / "moved")) == 0
    assert awkward.figures(one) == awkward.figures(tmp_path / "moved")
    assert len(figures(one / "best")) > 8
    sharded = ["--predict", data, "--predict_to", tmp_path / "three.jsonl", "--fsdp", "--bitwise"]
    three.run(surestep, "--work_dir", one, *sharded)
    assert len(predicted(one, data, "--bitwise")) == len(data.read_text().splitlines())
    assert not any("val_share" in each for each in said)
    assert (tmp_path / "three.jsonl").read_text() == (tmp_path / "out.jsonl").read_text()


@pytest.mark.parametrize("name", NAMES)
def test_zero3_through_a_stop_agrees_with_one_process(tmp_path, tiny_models, two, name):
    flags = [*flags_of(name, tmp_path, tiny_models)[0], "--optimizer", "sgd"]
    # A new head would get other random values in shards.
    train(*flags, "--work_dir", tmp_path / "start", "--max_steps", 1)
    flags += ["--model", tmp_path / "start/final"]
    train(*flags, "--work_dir", tmp_path / "one")
    for stop in (2, None):
        assert (
            two.run(train, *flags, "--deepspeed", "zero3", "--work_dir", tmp_path / "zero", stop=stop) == [(2, 3)] * 2
        )
    toys.assert_close(tmp_path / "one", tmp_path / "zero")
    one, zero = (
        {key: each for key, each in figures(tmp_path / run / "best").items() if "test/" in key}
        for run in ("one", "zero")
    )
    assert one and zero == pytest.approx(one, abs=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_dry_run_and_a_lora_export_that_scores_the_same(tmp_path, tiny_models, said, name):
    flags, data = flags_of(name, tmp_path, tiny_models)
    flags += ["--lora_rank", 2, "--work_dir", tmp_path / "run", "--group_by_length"]
    surestep(*flags, "--dry_run")
    assert sum("Example" in each and "⟦" in each for each in said) == 3 and any("Padding" in each for each in said)
    assert not (tmp_path / "run").exists()
    train(*flags)
    of_the_run = predicted(tmp_path / "run", data)
    of_the_export = predicted(tmp_path / "none", data, "--model", tmp_path / "run/best")
    for one, other in zip(of_the_run, of_the_export, strict=True):
        assert all(other[key] == pytest.approx(one[key], abs=1e-4) for key in one)
