import time
from types import SimpleNamespace

import psutil
import pytest
import torch

import toys
from conftest import layouts
from surestep import Callback, SurestepError
from toys import CONSTANT, Tagger, Tokens, column, difference, weights


@pytest.mark.parametrize("interval", [1, 3])
def test_ema_is_the_average_worked_out_by_hand(tmp_path, layout, interval):
    model, steps = Tagger(), iter(range(1, 13))
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def update():
        if (step := next(steps)) % interval == 0:
            decay = min(0.7, (1 + step) / (4 + step)) ** interval
            for name, tensor in model.state_dict().items():
                average[name] = decay * average[name] + (1 - decay) * tensor

    toys.plain_loop(model, Tokens(), 12, 8, after_step=update)
    layout.train(tmp_path, noisy=False, enable_ema=True, ema_decay=0.7, ema_warmup=4, ema_interval=interval, **CONSTANT)
    assert difference(weights(tmp_path), average) < 1e-5
    assert difference(weights(tmp_path, "final/raw"), model.state_dict()) < 1e-5
    model.load_state_dict(average)
    loss = model(**toys.pad([Tokens(11)[i] for i in range(11)]))["loss"].item()
    assert column(tmp_path, "eval/loss")[-1][1] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(("mode", "pick"), [("auto", min), ("max", max)])
def test_best_holds_the_weights_that_scored_best(tmp_path, mode, pick):
    toys.train(tmp_path, noisy=False, eval_step=1, monitor_mode=mode, lr=0.1)
    step, loss = pick(column(tmp_path, "eval/loss"), key=lambda pair: pair[1])
    assert toys.status(tmp_path)["best"] == {"monitor": "eval/loss", "value": loss, "step": step}
    model = Tagger()
    model.load_state_dict(weights(tmp_path, "best"))
    assert toys.trainer(tmp_path / "again", model=model, noisy=False).evaluate()["loss"] == loss


def test_a_training_figure_can_pick_the_best(tmp_path):
    toys.train(tmp_path, val=(), monitor="train/loss")
    assert toys.status(tmp_path)["best"]["value"] == min(loss for _, loss in column(tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "accuracy"}, "the run logs eval/loss"),
        ({"monitor": "score"}, "monitor_mode to min or max"),
        ({"monitor": "loss", "val": ()}, "has no eval"),
    ],
)
def test_a_monitor_that_cannot_work_is_an_error(tmp_path, options, message):
    with pytest.raises(SurestepError, match=message):
        toys.train(tmp_path, **options)


def test_snapshots_and_every_best_outlive_rotation(tmp_path):
    options = {"eval_step": 2, "val": Tokens(), "keep_every_best": True, "best_after_step": 8, "snapshot_step": 5}
    toys.train(tmp_path / "run", save_step=1, save_total_limit=1, **options)
    assert sorted(path.name for path in (tmp_path / "run/snapshots").iterdir()) == [
        "best_10",
        "best_12",
        "step_10",
        "step_5",
    ]
    assert (
        difference(weights(tmp_path / "run", "snapshots/step_10"), weights(tmp_path / "run", "snapshots/best_10")) == 0
    )


@layouts("single", "ddp")
def test_the_clock_saves_and_stops_all_ranks_at_one_step(tmp_path, layout, unbroken):
    expected = unbroken(layout, max_steps=4)
    layout.train(tmp_path / "run", max_steps=4, time_limit="0.001s")
    assert [toys.status(tmp_path / "run")[key] for key in ("status", "step", "reason")] == [
        "interrupted",
        1,
        "time_limit",
    ]
    layout.train(tmp_path / "run", max_steps=4, save_minutes=1e-9, time_limit="3h50m")
    assert toys.checkpoints(tmp_path / "run")[:2] == ["step_1", "step_2"]
    toys.assert_same(expected, tmp_path / "run")


@layouts("single", "ddp", "zero3")
def test_any_one_rank_can_stop_all(tmp_path, layout):
    layout.train(tmp_path, callbacks=[toys.StopAt(5, rank=layout.world - 1)])
    assert toys.checkpoints(tmp_path) == ["step_5"] and not (tmp_path / "final").exists()


def test_the_time_limit_counts_from_the_launchers_start_after_a_restart(tmp_path, monkeypatch):
    launcher = SimpleNamespace(cmdline=list, create_time=lambda: psutil.Process().create_time() - 3600)
    monkeypatch.setattr(psutil.Process, "parent", lambda process: launcher)
    for restarts, limit, step in ((0, "59m", 12), (1, "70m", 12), (1, "59m", 1)):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        toys.train(folder := tmp_path / f"{restarts}_{limit}", time_limit=limit)
        assert toys.status(folder)["step"] == step


@pytest.mark.parametrize(("minutes_left", "step"), [(30, 12), (4, 1)])
def test_the_time_limit_ends_before_slurms_job_does(tmp_path, monkeypatch, minutes_left, step):
    monkeypatch.setenv("SLURM_JOB_START_TIME", str(int(time.time()) - 4 * 3600))
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 60 * minutes_left))
    toys.train(tmp_path, time_limit="3h50m")
    assert toys.status(tmp_path)["step"] == step


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda trainer: setattr(trainer, "train_dataset", []), "has replaced trainer.train_dataset"),
        (lambda trainer: setattr(trainer.train_dataset, "scale", 2), 'set "scale" on trainer.train_dataset'),
    ],
)
def test_a_hooks_change_that_the_run_would_ignore_is_refused(tmp_path, change, words):
    callback = Callback()
    callback.on_step_end = change
    with pytest.raises(SurestepError, match=words):
        toys.train(tmp_path, data=torch.utils.data.Subset(toys.Tokens(), range(16)), callbacks=[callback])
