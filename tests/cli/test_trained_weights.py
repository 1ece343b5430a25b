"""`--predict` and `--eval_only` use the weights that are meant, from any folder, or are refused."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file

import tiny_lms
import toys
from command_lines import ROWS, classify, jsonl, refused, sums, surestep, table
from launching import TOY
from surestep import SurestepError, Trainer
from surestep.storage import checkpoints

RECORDS = sums(8)
CONFIG = {
    "model": "models/base", "train_data": "data.jsonl", "val_data": "data.jsonl", "lora_rank": 2, "lr": 0.03,
    "keep_overlap": True,
    "batch_size": 2, "max_steps": 2, "sample_tokens": 0, "max_new_tokens": 4, "log_to": "none",
    "chat_template": "chat.jinja", "work_dir": "runs/lora",
}  # fmt: skip


def predictions(tmp_path, *flags):
    (out := tmp_path / "out.jsonl").unlink(missing_ok=True)
    surestep(*flags, "--predict", jsonl(tmp_path / "new.jsonl", RECORDS[:2]), "--predict_to", out)
    return out.read_text()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A project in which all paths are relative. It has a LoRA run, and that run's adapter as an export of its own."""
    folder = tmp_path_factory.mktemp("paths") / "project"
    tiny_lms.save(folder / "models/base")
    jsonl(folder / "data.jsonl", RECORDS)
    (folder / "chat.jinja").write_text(tiny_lms.CHATML)
    (folder / "run.yaml").write_text(yaml.safe_dump(CONFIG))
    with chdir(folder):
        surestep("--config", "run.yaml")
        surestep("export", "runs/lora", "shipped/adapter_1", "--as", "adapter")
    return folder


@pytest.fixture(params=["in place", "moved"])
def project(request, original, tmp_path, monkeypatch):
    """The project, as seen from a folder that has another model under the name of its base."""
    tiny_lms.save(tmp_path / "elsewhere/models/base", initializer_range=0.5)
    monkeypatch.chdir(tmp_path / "elsewhere")
    if request.param == "in place":
        yield original
        return
    moved = original.rename(tmp_path / "moved")
    yield moved
    moved.rename(original)


def loss_of(run):
    return pytest.approx(toys.status(run)["last"]["eval/loss"], abs=1e-5)


# Which weights are meant


@pytest.mark.slow
@pytest.mark.parametrize("command", [["--eval_only"], ["--predict", "data.jsonl"]], ids=["eval_only", "predict"])
def test_a_work_dir_without_weights_is_refused(original, tmp_path, monkeypatch, command):
    monkeypatch.chdir(original)
    (tmp_path / "begun").mkdir()
    shutil.copy("runs/lora/run.json", tmp_path / "begun")
    for flags, message in (
        (["--work_dir", "runs/lorra"], 'runs/lorra holds no run.*Did you mean "lora".*--work_dir none'),
        (["--work_dir", "runs/lorra", "--model", "models/base", "--val_data", "data.jsonl"], "holds no run"),
        (["--config", "run.yaml", "--work_dir", "runs/lorra"], "holds no run"),
        (["--config", "run.yaml", "--work_dir", "runs/second", "--model", "runs/lora/best"], "holds no run"),
        (["--config", "run.yaml", "--work_dir", "runs/lora/best"], "is a saved model, and not a run"),
        (["--config", "run.yaml", "--work_dir", tmp_path / "begun"], "has saved no weights yet"),
        (["--config", "run.yaml", "--work_dir", tmp_path / "new", "--mirror", tmp_path / "far"], "nor the mirror"),
    ):
        with refused(message):
            surestep(*flags, *command)
    assert [path.name for path in Path("runs").iterdir()] == ["lora"]


def test_a_work_dir_without_weights_is_refused_for_a_users_task_too(tmp_path):
    with refused("holds no run"):
        surestep(*TOY, "--work_dir", tmp_path / "mistyped", "--eval_only")


@pytest.mark.slow
def test_the_model_as_loaded_is_used_where_no_run_is_meant(original, tmp_path, monkeypatch, said):
    monkeypatch.chdir(original)
    untrained = pytest.approx(tiny_lms.loss_on("models/base", RECORDS), abs=1e-5)
    for flags, loss in (
        (["--config", "run.yaml", "--work_dir", "none"], untrained),
        (["--model", "models/base"], untrained),
        (["--model", "runs/lora/best", "--work_dir", tmp_path / "output"], loss_of("runs/lora")),
        (["--config", "run.yaml", "--overwrite"], loss_of("runs/lora")),
    ):
        surestep(*flags, "--val_data", "data.jsonl", "--eval_only")
        assert json.loads(said[-1])["eval/loss"] == loss


def test_a_run_whose_checkpoints_were_deleted_is_used_through_its_exports(tmp_path, tiny_models, said):
    run, data = tmp_path / "run", table(tmp_path / "rows.csv", ROWS)
    flags = ["--train_data", data, "--val_data", data, "--keep_overlap", "--max_steps", 3]
    classify(tiny_models, run, *flags)
    surestep("--work_dir", run, "--predict", data, "--predict_to", tmp_path / "before.csv")
    for checkpoint in checkpoints.list_checkpoints(run):
        shutil.rmtree(checkpoint)
    classify(tiny_models, run, *flags, "--eval_only")
    assert json.loads(said[-1])["eval/loss"] == loss_of(run)
    surestep("--work_dir", run, "--predict", data, "--predict_to", tmp_path / "after.csv")
    assert (tmp_path / "after.csv").read_text() == (tmp_path / "before.csv").read_text()


@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors", "export"])
def test_weights_with_extra_layers_are_not_loaded(tmp_path, name):
    def build(layers):
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(layers)))
        return Trainer(model, work_dir=tmp_path / "run", log_to="none")

    deeper, trainer = build(3), build(2)
    torch.save(deeper.model.state_dict(), tmp_path / "weights.pt")
    save_file(deeper.model.state_dict(), tmp_path / "weights.safetensors")
    deeper.export(tmp_path / "export")
    before = trainer.model[0].weight.clone()
    with pytest.raises(SurestepError, match=r"does not have: 2\.bias.*2\.weight"):
        trainer.load(tmp_path / name)
    assert torch.equal(trainer.model[0].weight, before)


# From another folder


@pytest.mark.slow
def test_a_relative_base_is_found_from_another_folder(project, tmp_path, said):
    run = project / "runs/lora"
    with chdir(project):
        expected = predictions(tmp_path, "--work_dir", "runs/lora")
    assert predictions(tmp_path, "--work_dir", run) == expected
    assert predictions(tmp_path, "--model", run / "best") == expected

    for flags in (
        ["--model", run / "best", "--eval_only"],
        ["--model", project / "shipped/adapter_1", "--eval_only"],
        ["--eval_only", run / "best"],
        ["--eval_only", run],
    ):
        surestep(*flags, "--val_data", project / "data.jsonl")
        assert json.loads(said[-1])["eval/loss"] == loss_of(run)

    surestep("export", run, "merged")
    assert tiny_lms.loss_on("merged", RECORDS) == loss_of(run)

    shutil.rmtree("models")  # A path that the user gives is first looked for in the current folder.
    surestep("--config", project / "run.yaml", "--work_dir", run, "--eval_only")
    assert json.loads(said[-1])["eval/loss"] == loss_of(run)


@pytest.mark.slow
def test_an_adapter_is_trained_on_from_another_folder(project, said):
    data = project / "data.jsonl"
    flags = [
        "--train_data",
        data,
        "--val_data",
        data,
        "--keep_overlap",
        "--max_steps",
        1,
        "--sample_tokens",
        0,
        "--log_to",
        "none",
    ]
    surestep("--model", project / "runs/lora/best", *flags, "--eval_on_start", "--work_dir", "second")
    assert toys.column("second", "eval/loss")[0][1] == loss_of(project / "runs/lora")
    second = Path("second").absolute()
    with chdir(project):
        surestep("--model", second / "final", "--val_data", data, "--eval_only")
    assert json.loads(said[-1])["eval/loss"] == loss_of(second)


@pytest.mark.slow
def test_a_copied_adapter_finds_its_base_and_a_lost_base_is_not_looked_up_on_the_hub(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = original / "runs/lora"
    expected = predictions(tmp_path, "--work_dir", run)
    assert predictions(tmp_path, "--model", shutil.copytree(run / "best", "copy")) == expected
    base = (original / "models/base").rename(tmp_path / "new_place")
    try:
        for flags in (["--work_dir", run], ["--model", run / "best"], ["--eval_only", run]):
            with refused('trained from the base model in the folder "models/base", which is no longer at'):
                predictions(tmp_path, *flags)
        assert predictions(tmp_path, "--work_dir", run, "--model", base) == expected
        assert predictions(tmp_path, "--eval_only", run / "best", "--model", base) == expected
    finally:
        base.rename(original / "models/base")


@pytest.mark.slow
def test_a_small_gpt_finds_its_training_text_after_a_move(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    jsonl(project / "data.jsonl", RECORDS)
    with chdir(project):
        size = ["--layers", 1, "--width", 16, "--heads", 2, "--max_steps", 1, "--max_new_tokens", 4]
        flags = ["--train_data", "*.jsonl", "--batch_size", 2, "--log_to", "none"]
        surestep(*size, *flags, "--work_dir", project / "run")
        expected = predictions(tmp_path, "--work_dir", "run")
    monkeypatch.chdir(tmp_path)
    assert predictions(tmp_path, "--work_dir", project.rename("moved") / "run") == expected
    surestep("export", "moved/run", "exported")
    assert predictions(tmp_path, "--model", "exported") == expected
