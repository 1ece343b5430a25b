import json
import time
import wave
from types import SimpleNamespace

import pytest
import torch

import toys
from conftest import layouts
from dashboards import events, wandb_history, wandb_records
from surestep import Callback
from surestep.config import Config
from surestep.loggers import Audio, Histogram, Image
from surestep.loggers.group import RecordingLoggerGroup
from surestep.state import Progress
from toys import column


def test_tensorboard_gets_the_metrics_and_the_config(tmp_path):
    toys.train(tmp_path / "run", log_to="tensorboard", tb_logdir=tmp_path / "tb", log_step=4)
    read = events(tmp_path / "tb" / "run")
    for key in ("loss", "lr", "grad_norm", "examples_per_second", "memory_gb"):
        expected = [(step, pytest.approx(value)) for step, value in column(tmp_path / "run", f"train/{key}")]
        assert [(event.step, event.value) for event in read.Scalars(f"train/{key}")] == expected
        assert len(expected) == 3
    assert b'"lr": 0.01' in read.Tensors("config/text_summary")[0].tensor_proto.string_val[0]


@pytest.mark.slow
def test_wandb_gets_the_metrics_and_the_config(tmp_path):
    toys.train(tmp_path, log_to="wandb")
    assert [(row["step"], row["train/loss"]) for row in wandb_history(tmp_path) if "train/loss" in row] == column(
        tmp_path
    )
    config = {item.key: item.value_json for record in wandb_records(tmp_path) for item in record.config.update}
    assert config["lr"] == "0.01"


def test_a_line_is_the_weighted_mean_since_the_last_one(tmp_path):
    toys.train(tmp_path, noisy=False, lr=0, log_step=6, val=toys.Tokens(48))
    assert column(tmp_path)[0][1] == pytest.approx(column(tmp_path, "eval/loss")[0][1], abs=1e-6)


def test_metrics_logged_after_training_join_the_run(tmp_path):
    made = toys.trainer(tmp_path)
    made.train()
    made.log({"bleu": 31.5}, "later")
    assert toys.lines(tmp_path)[-1] == {"step": 12, "epoch": 2, "later/bleu": 31.5}


@layouts("single", "ddp")
def test_after_a_crash_every_log_shows_each_step_once(tmp_path, layout):
    options = {"max_steps": 48, "log_step": 4, "save_step": 30, "log_to": "tensorboard"}
    layout.train(tmp_path / "unbroken", **options)
    run = tmp_path / "crashed"
    assert all(
        isinstance(error, toys.Crash)
        for error in layout.attempt(toys.train, run, callbacks=[toys.CrashAt(37)], **options)
    )
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "train/lo')
    time.sleep(1)  # Event files are ordered by the second in their name.
    layout.train(run, **options)
    toys.assert_same(tmp_path / "unbroken", run)
    shown = [(event.step, event.value) for event in events(run / "tensorboard").Scalars("train/loss")]
    assert shown == [(step, pytest.approx(loss)) for step, loss in column(run)]


@pytest.mark.slow
def test_wandb_continues_the_same_run_against_our_step(tmp_path):
    options = {"max_steps": 48, "log_step": 4, "save_step": 30, "log_to": "wandb"}
    with pytest.raises(toys.Crash):
        toys.train(tmp_path, callbacks=[toys.CrashAt(37)], **options)
    time.sleep(1)
    toys.train(tmp_path, **options)
    records = list(wandb_records(tmp_path))
    assert {record.run.run_id for record in records if record.HasField("run")} == {
        json.loads((tmp_path / "run.json").read_text())["wandb_id"]
    }
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    assert any(record.metric.glob_name == "*" and record.metric.step_metric == "step" for record in records)
    assert {(row["step"], row["train/loss"]) for row in wandb_history(tmp_path) if "train/loss" in row} == set(
        column(tmp_path)
    )


def test_a_failing_logger_is_one_warning(tmp_path, said):

    class Sabotage(Callback):
        def on_step_end(self, trainer):
            trainer.loggers.open_loggers[0].writer = "broken"

    toys.train(tmp_path, log_to="tensorboard", callbacks=[Sabotage()])
    assert sum("TensorBoardLogger.log failed" in message for message in said) == 1
    assert len(column(tmp_path)) == 12


def media(trainer):
    from matplotlib.figure import Figure

    assert not trainer.model.training and not torch.is_grad_enabled()
    figure = Figure(figsize=(1, 1))
    figure.subplots().plot(torch.rand(3))
    pictures = {"grid": Image(torch.ones(3, 1, 4, 5)), "../plot": figure}
    return pictures | {
        "tone": Audio(torch.full((800,), 0.5), 8000),
        "weights": Histogram(torch.randn(99)),
        "note": "<b>*x*</b>",
    }


class Collects:
    def __init__(self):
        self.steps = []

    def log(self, items, step, prefix):
        if prefix == "sample":
            self.steps.append((step, type(items["../plot"])))


def test_samples_reach_tensorboard_files_and_a_users_logger_and_disturb_nothing(tmp_path, unbroken):
    expected = unbroken(eval_step=4)
    toys.train(
        tmp_path / "run",
        eval_step=4,
        sample_fn=media,
        sample_from_step=8,
        log_to="tensorboard",
        loggers=[own := Collects()],
    )
    toys.assert_same(expected, tmp_path / "run")
    assert own.steps == [(8, Image), (12, Image)]
    read, folder = events(tmp_path / "run/tensorboard"), tmp_path / "run/media/sample"
    assert [(image.step, image.height, image.width) for image in read.Images("sample/grid")] == [
        (8, 9, 11),
        (12, 9, 11),
    ]
    assert (
        read.Audio("sample/tone")[0].length_frames == 800
        and read.Histograms("sample/weights")[0].histogram_value.num == 99
    )
    assert read.Tensors("sample/note/text_summary")[0].tensor_proto.string_val[0] == b"    <b>*x*</b>"
    assert sorted(str(path.relative_to(folder)) for path in folder.rglob("step_8.*")) == [
        "__/plot/step_8.png", "grid/step_8.png", "note/step_8.txt", "tone/step_8.wav", "weights/step_8.json",
    ]  # fmt: skip
    with wave.open(str(folder / "tone/step_8.wav")) as sound:
        assert (sound.getframerate(), sound.readframes(1)) == (8000, (16383).to_bytes(2, "little"))


def sound_and_sight(trainer):
    return {key: value for key, value in media(trainer).items() if "plot" not in key}


@pytest.mark.slow
def test_wandb_takes_media_names_and_models(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    names = {
        "wandb_project": "p",
        "wandb_entity": "e",
        "wandb_id": "i",
        "wandb_name": "n",
        "wandb_notes": "x",
        "wandb_tags": "a,b",
    }
    toys.train(tmp_path, log_to="wandb", sample_fn=sound_and_sight, wandb_log_model=True, **names)
    records = list(wandb_records(tmp_path))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.entity, run.run_id, run.display_name, run.notes, list(run.tags)) == (
        "p",
        "e",
        "i",
        "n",
        "x",
        ["a", "b"],
    )
    kinds = {value for row in wandb_history(tmp_path) for key, value in row.items() if key.endswith("._type")}
    assert kinds == {"image-file", "audio-file", "histogram", "table-file"}
    assert {"model-i-final", "model-i-best"} <= {record.artifact.name for record in records}


@pytest.mark.parametrize("style", ["json", "none"])
def test_progress_as_json_or_nothing(tmp_path, capsys, style):
    toys.train(tmp_path, progress=style)
    printed = capsys.readouterr().out
    assert (
        [json.loads(line) for line in printed.splitlines()] == toys.lines(tmp_path)
        if style == "json"
        else "loss" not in printed
    )


def test_a_recording_group_keeps_the_metrics_and_writes_nothing(tmp_path, capsys):
    lines = {}
    config = Config(work_dir=tmp_path, progress="json")
    group = RecordingLoggerGroup(config, SimpleNamespace(rank=0), Progress(), lines)
    with group.opened(0, {}, {}):
        group.log({"loss": float("nan"), "lr": 0.5, "note": "text"}, "train")
    assert lines == {0: {"train/loss": None, "train/lr": 0.5}}
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().out
