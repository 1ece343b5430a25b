"""`surestep export` writes any weights of a run so that transformers and peft alone open them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import tiny_lms
import toys
from command_lines import ROWS, classify, jsonl, refused, sums, surestep, table

pytestmark = pytest.mark.slow

RECORDS = sums(8)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    data = jsonl(folder / "data.jsonl", RECORDS)
    flags = ["--model", tiny_lms.save(folder / "base", dtype=torch.bfloat16, tie_word_embeddings=True)]
    flags += [
        "--train_data",
        data,
        "--val_data",
        data,
        "--keep_overlap",
        "--lora_rank",
        2,
        "--lr",
        0.03,
        "--batch_size",
        2,
    ]
    flags += ["--max_steps", 4, "--save_step", 2, "--eval_step", 2, "--sample_tokens", 0, "--log_to", "none"]
    surestep(*flags, "--work_dir", folder / "run")
    return folder / "run"


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(("weights", "step"), [("best", 4), ("final", 4), ("last", 4), ("step_2", 2)])
@pytest.mark.parametrize("kind", ["model", "adapter"])
def test_any_weights_come_out_as_a_model_or_an_adapter_with_the_logged_loss(run, tmp_path, weights, step, kind):
    before = files_of(run)
    surestep("export", run, tmp_path / "out", "--from", weights, "--as", kind, "--dtype", "float32")
    assert (tmp_path / "out/config.json").exists() == (kind == "model")
    logged = dict(toys.column(run, "eval/loss"))[step]
    assert tiny_lms.loss_on(tmp_path / "out", RECORDS, dtype="float32") == pytest.approx(logged, abs=1e-5)
    assert files_of(run) == before and [path.name for path in tmp_path.iterdir()] == ["out"]


def test_the_model_card_has_the_runs_name(run, tmp_path):
    renamed = shutil.copytree(run, tmp_path / "export")
    surestep("export", renamed, tmp_path / "out")
    assert "\n# export\n" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(("more", "dtype"), [([], torch.bfloat16), (["--dtype", "fp16"], torch.float16)])
def test_a_merged_model_has_the_tensors_of_its_base_in_the_chosen_dtype(run, tmp_path, more, dtype):
    surestep("export", run, tmp_path / "out", *more)
    weights = load_file(tmp_path / "out/model.safetensors")
    assert weights.keys() == load_file(run.parent / "base/model.safetensors").keys()
    assert {tensor.dtype for tensor in weights.values()} == {dtype} == {tiny_lms.opened(tmp_path / "out")[0].dtype}


def test_an_exported_classifier_predicts_as_its_run_does(tmp_path, tiny_models):
    data = table(tmp_path / "rows.csv", ROWS)
    classify(tiny_models, tmp_path / "run", "--train_data", data, "--max_steps", 3, "--max_length", 4)
    surestep("export", tmp_path / "run", tmp_path / "out")
    surestep("--work_dir", tmp_path / "run", "--predict", data, "--predict_to", tmp_path / "of_run.csv")
    surestep("--model", tmp_path / "out", "--predict", data, "--predict_to", tmp_path / "of_export.csv")
    assert (tmp_path / "of_run.csv").read_text() == (tmp_path / "of_export.csv").read_text()
    assert json.loads((tmp_path / "out/surestep.json").read_text())["step"] == 3
    with refused("full model, not an adapter"):
        surestep("export", tmp_path / "run", tmp_path / "other", "--as", "adapter")


def test_exports_that_are_refused(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for words, message in (
        ([tmp_path], "already exists"),
        ([tmp_path / "notes.txt"], "already exists"),
        ([run / "final"], "a run's own exported models"),
        ([run.parent / "base"], "already exists"),
        ([tmp_path / "out", "--from", "step_3"], 'no "step_3" to export. It has best, final, last, step_2'),
        ([tmp_path / "out", "--dtype", "int8"], "invalid choice"),
    ):
        with refused(message):
            surestep("export", run, *words)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_an_adapter_that_would_not_give_the_trained_model_is_not_exported_alone(tmp_path, tiny_models):
    data = table(tmp_path / "rows.csv", ROWS)
    classify(tiny_models, tmp_path / "run", "--train_data", data, "--max_steps", 1, "--lora_rank", 2)
    with refused("cannot store the labels.*Export the merged model"):
        surestep("export", tmp_path / "run", tmp_path / "out", "--as", "adapter")
    assert {path.name for path in tmp_path.iterdir()} == {"rows.csv", "run"}
