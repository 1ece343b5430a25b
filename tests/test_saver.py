"""Resuming. The rows of docs/guarantees.md are named in the docstrings."""

import random

import pytest
import torch

import toys
from surestep import Callback, SurestepError
from toys import assert_same, column, difference, weights

FULL = {"max_steps": 20, "enable_ema": True, "log_step": 4}


def test_a_run_stopped_anywhere_ends_the_same(tmp_path, layout):
    """R1: at an epoch's end, in the middle of epoch 3, and one step before the end."""
    layout.train(tmp_path / "unbroken", **FULL)
    for stop in (6, 15, 19, None):
        layout.train(tmp_path / "broken", stop=stop, **FULL)
        assert toys.status(tmp_path / "broken")["step"] == (stop or 20)
    assert_same(tmp_path / "unbroken", tmp_path / "broken")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_resumes_to_the_same_bits(tmp_path, layout, precision):
    layout.train(tmp_path / "unbroken", mixed_precision=precision)
    for stop in (5, None):
        layout.train(tmp_path / "broken", stop=stop, mixed_precision=precision)
    assert_same(tmp_path / "unbroken", tmp_path / "broken")


def test_loader_workers_change_nothing(tmp_path, layout):
    """R2."""
    layout.train(tmp_path / "unbroken")
    layout.train(tmp_path / "broken", stop=4)
    layout.train(tmp_path / "broken", num_workers=2)
    assert_same(tmp_path / "unbroken", tmp_path / "broken")


def test_more_evals_logs_and_saves_change_no_weight(tmp_path, layout):
    """R3."""
    layout.train(tmp_path / "unbroken", enable_ema=True, log_step=5)
    layout.train(tmp_path / "broken", enable_ema=True, log_step=5, stop=4)
    layout.train(tmp_path / "broken", enable_ema=True, eval_step=1, save_step=2)
    assert difference(weights(tmp_path / "unbroken"), weights(tmp_path / "broken")) == 0


def test_the_rate_is_the_same_at_every_step(tmp_path, layout):
    """R6."""
    for stop in (7, None):
        layout.train(tmp_path, stop=stop, max_steps=100, warmup_steps=10, save_strategy="none", eval_strategy="none")
    expected = [1e-2 * (done / 10 if done < 10 else (100 - done) / 90) for done in range(100)]
    assert [lr for _, lr in column(tmp_path, "train/lr")] == pytest.approx(expected, abs=1e-15)


class Tally(Callback):
    def __init__(self, name):
        self.name, self.total = name, 0.0

    def on_step_start(self, trainer):
        self.total += random.random()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_callbacks_get_their_own_state_back_in_any_order(tmp_path):
    whole = [Tally("a")]
    toys.train(tmp_path / "unbroken", callbacks=whole)
    toys.train(tmp_path / "broken", callbacks=[Tally("a")], stop=5)
    added, kept = Tally("b"), Tally("a")
    added.on_step_start = lambda trainer: None
    toys.train(tmp_path / "broken", callbacks=[added, kept])
    assert (added.total, kept.total) == (0, whole[0].total)


def test_state_that_would_need_code_to_load_is_refused_at_the_first_save(tmp_path):
    tally = Tally("a")
    tally.total = torch.nn.Identity()
    tally.on_step_start = lambda trainer: None
    with pytest.raises(SurestepError, match="Identity, which cannot be loaded"):
        toys.train(tmp_path, callbacks=[tally])


class Normed(toys.Tagger):
    def __init__(self):
        super().__init__(0.2)
        self.norm = torch.nn.BatchNorm1d(1)
        self.embed.requires_grad_(False)

    def forward(self, input_ids, labels, noise, index):
        return super().forward(input_ids, labels, self.norm(noise[:, None])[:, 0], index)


def test_buffers_and_frozen_weights_come_back(tmp_path, layout):
    layout.train(tmp_path / "unbroken", model=Normed())
    layout.train(tmp_path / "broken", model=Normed(), stop=5)
    other = Normed()
    other.embed.weight.add_(1)
    layout.train(tmp_path / "broken", model=other)
    assert_same(tmp_path / "unbroken", tmp_path / "broken")


def test_a_save_asked_for_by_a_hook_follows_that_steps_log_and_eval(tmp_path):
    class SaveAt4(Callback):
        def on_step_end(self, trainer):
            if trainer.train_state["step"] == 4:
                trainer.save()

    toys.train(tmp_path / "unbroken", eval_step=4)
    with pytest.raises(toys.Crash):
        toys.train(tmp_path / "broken", eval_step=4, callbacks=[SaveAt4(), toys.CrashAt(5)])
    assert toys.checkpoints(tmp_path / "broken") == ["step_4"]
    toys.train(tmp_path / "broken", eval_step=4)
    assert_same(tmp_path / "unbroken", tmp_path / "broken")
