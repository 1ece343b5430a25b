"""Resuming."""

import random
import re
from pathlib import Path
from unittest import mock

import accelerate
import numpy as np
import pytest
import torch

import toys
from conftest import layouts
from surestep import Callback, SurestepError
from toys import assert_same, column, contents, difference, weights

FULL = {"max_steps": 20, "enable_ema": True, "log_step": 4}


def test_a_run_stopped_anywhere_ends_the_same(tmp_path, layout):
    """At an epoch's end, in the middle of epoch 3, and one step before the end."""
    layout.train(tmp_path / "unbroken", **FULL)
    for stop in (6, 15, 19, None):
        layout.train(tmp_path / "broken", stop=stop, **FULL)
        assert toys.status(tmp_path / "broken")["step"] == (stop or 20)
    assert_same(tmp_path / "unbroken", tmp_path / "broken")


@pytest.mark.parametrize(
    ("layout", "precision"),
    [*((name, "bf16") for name in ("single", "ddp", "zero2", "zero3")), ("single", "fp16"), ("ddp", "fp16")],
    indirect=["layout"],
)
def test_mixed_precision_resumes_to_the_same_bits(tmp_path, layout, precision):
    layout.train(tmp_path / "unbroken", mixed_precision=precision)
    for stop in (5, None):
        layout.train(tmp_path / "broken", stop=stop, mixed_precision=precision)
    assert_same(tmp_path / "unbroken", tmp_path / "broken")


def sparse():
    model = toys.Tagger(0.2)
    model.embed.sparse = True
    return model


@pytest.mark.parametrize(
    "options", [{}, {"deepspeed": "zero2"}, {"model": sparse(), "optimizer": "sgd", "weight_decay": 0}], ids=len
)
def test_three_ranks_resume_to_the_same_bits(tmp_path, three, options):
    """Two numbers have one sum. Three have several, by their order."""
    for name, stop in (("unbroken", None), ("broken", 1), ("broken", 5), ("broken", None)):
        three.run(toys.train, tmp_path / name, stop=stop, **options)
    assert_same(tmp_path / "unbroken", tmp_path / "broken")


def test_on_a_cpu_zero_runs_bf16_in_place_of_fp16(tmp_path, two):
    two.run(toys.train, tmp_path / "asked", deepspeed="zero2", mixed_precision="fp16", max_steps=3)
    two.run(toys.train, tmp_path / "bf16", deepspeed="zero2", mixed_precision="bf16", max_steps=3)
    assert_same(tmp_path / "asked", tmp_path / "bf16")
    assert "bf16" in (tmp_path / "asked/logs/rank_0.log").read_text()


@layouts("single", "ddp")
def test_loader_workers_change_nothing(tmp_path, layout, unbroken):
    expected = unbroken(layout)
    layout.train(tmp_path / "broken", stop=4)
    layout.train(tmp_path / "broken", num_workers=2)
    assert_same(expected, tmp_path / "broken")


@layouts("single", "zero2", "zero3")
def test_more_evals_logs_and_saves_change_no_weight(tmp_path, layout):
    layout.train(tmp_path / "unbroken", enable_ema=True, log_step=5)
    layout.train(tmp_path / "broken", enable_ema=True, log_step=5, stop=4)
    layout.train(tmp_path / "broken", enable_ema=True, eval_step=1, save_step=2)
    assert difference(weights(tmp_path / "unbroken"), weights(tmp_path / "broken")) == 0


@layouts("single", "ddp", "zero2")
def test_the_rate_is_the_same_at_every_step(tmp_path, layout):
    for stop in (7, None):
        layout.train(tmp_path, stop=stop, max_steps=100, warmup_steps=10, save_strategy="none", eval_strategy="none")
    expected = [1e-2 * (done / 10 if done < 10 else (100 - done) / 90) for done in range(100)]
    assert [lr for _, lr in column(tmp_path, "train/lr")] == pytest.approx(expected, abs=1e-15)


class FailsOnce(toys.Tagger):
    calls = 0

    def forward(self, **batch):
        self.calls += self.training
        if self.calls == self.fails_at:
            raise toys.Crash
        return super().forward(**batch)


@pytest.mark.parametrize("step", [3, 8])
def test_a_step_that_failed_half_way_leaves_no_gradient_behind(tmp_path, unbroken, step):
    """Before the first checkpoint, and after it."""
    model = FailsOnce(0.2)
    model.fails_at = 4 * step - 1
    made = toys.trainer(tmp_path, model=model)
    with pytest.raises(toys.Crash):
        made.train()
    made.train()
    assert difference(weights(unbroken()), weights(tmp_path)) == 0
    assert [step for step, _ in column(tmp_path)] == list(range(1, 13))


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


def test_a_save_asked_for_by_a_hook_follows_that_steps_log_and_eval(tmp_path, unbroken):
    class SaveAt4(Callback):
        def on_step_end(self, trainer):
            if trainer.train_state["step"] == 4:
                trainer.save()

    expected = unbroken(eval_step=4)
    with pytest.raises(toys.Crash):
        toys.train(tmp_path / "broken", eval_step=4, callbacks=[SaveAt4(), toys.CrashAt(5)])
    assert toys.checkpoints(tmp_path / "broken") == ["step_4"]
    toys.train(tmp_path / "broken", eval_step=4)
    assert_same(expected, tmp_path / "broken")


class Counted(toys.Tokens):
    """Far longer than it is wide. It notes what is loaded."""

    def __init__(self):
        super().__init__()
        self.loaded = []

    def __len__(self):
        return 900_000

    def __getitem__(self, index):
        self.loaded.append(index)
        return super().__getitem__(index % 48)


def test_a_resume_deep_in_an_epoch_loads_nothing_that_it_skips(tmp_path):
    options = {"batch_size": 8, "max_steps": 100_002, "val": ()}
    made = toys.trainer(tmp_path, data=Counted(), **options)
    made.train_state["step"] = 100_000
    made.save()
    with mock.patch("surestep.data.loader.skip_first_batches", wraps=accelerate.skip_first_batches) as skip:
        toys.train(tmp_path, data=(data := Counted()), **options)
    ((loader, skipped),) = [call.args for call in skip.call_args_list]
    assert (
        isinstance(loader, accelerate.data_loader.DataLoaderShard)
        and skipped == 100_000 // loader.batch_sampler.batch_size
    )
    assert data.loaded == np.random.RandomState([42, 1, 0]).permutation(900_000)[800_000:800_016].tolist()


@layouts("single", "ddp")
def test_patience_is_remembered_and_a_finished_run_trains_nothing(tmp_path, layout):
    """At a rate of 0, every eval after the first is a bad one."""
    options = {"lr": 0, "eval_step": 2, "max_steps": 14}
    for more, step, status in (
        ({"patience": 3, "stop": 6}, 6, "interrupted"),
        ({"patience": 3}, 8, "finished"),
        ({"patience": 3}, 8, "finished"),
        ({"patience": 9}, 14, "finished"),
        ({"patience": 9}, 14, "finished"),
    ):
        layout.train(tmp_path, **options, **more)
        assert (toys.status(tmp_path)["step"], toys.status(tmp_path)["status"]) == (step, status)
        assert [step for step, _ in column(tmp_path)] == list(range(1, step + 1))


@layouts("single", "zero3")
def test_a_resume_of_another_run_is_refused_and_changes_nothing(tmp_path, layout):
    layout.train(tmp_path, stop=3)
    before = contents(tmp_path)
    for options, message in (
        ({"seed": 1}, "seed was 42 and is now 1.*init_from"),
        ({"data": toys.Tokens(50)}, "dataset length was 48 and is now 50"),
        ({"model": toys.Tagger(width=5)}, r"embed.weight was \[301, 13\] and is now \[301, 5\]"),
        ({"global_batch_size": 4}, "global_batch_size was 8 and is now 4"),
        ({"optimizer": "sgd"}, "optimizer was AdamW and is now SGD"),
        ({"resume": False}, "already holds a run.*another work_dir"),
    ):
        for error in layout.attempt(toys.train, tmp_path, **options):
            assert isinstance(error, SurestepError) and re.search(message, str(error), re.DOTALL)
    assert contents(tmp_path) == before


def test_new_values_apply_on_resume_and_the_log_says_so(tmp_path, layout, said):
    new = {"lr": 0.05, "batch_size": 4, "max_steps": 20, "max_grad_norm": 0.01, "weight_decay": 0.9}
    layout.train(tmp_path / "resumed", lr=0, noisy=False, optimizer="sgd", max_steps=6)
    layout.train(tmp_path / "resumed", noisy=False, optimizer="sgd", **new)
    assert column(tmp_path / "resumed", "train/lr")[6] == (7, pytest.approx(0.05 * 14 / 18))
    # Six steps at a rate of 0 leave plain SGD where it began.
    direct = toys.trainer(tmp_path / "direct", noisy=False, optimizer="sgd", **new)
    direct.train_state["step"] = 6
    direct.lr_scheduler.step(6)
    direct.train()
    assert difference(weights(tmp_path / "resumed"), weights(tmp_path / "direct")) < 1e-6
    log = (tmp_path / "resumed/logs/rank_0.log").read_text()
    assert "lr was 0.0 and is now 0.05" in log and "batch_size was 2 and is now 4" in log


@layouts("single", "zero2")
def test_a_moved_run_resumes_and_knows_its_best(tmp_path, layout):
    options = {"eval_step": 2, "monitor_mode": "max"}
    layout.train(tmp_path / "unbroken", **options)
    layout.train(tmp_path / "old", stop=7, **options).rename(tmp_path / "new")
    layout.train(tmp_path / "new", **options)
    assert_same(tmp_path / "unbroken", tmp_path / "new")
    assert toys.status(tmp_path / "new")["best"] == toys.status(tmp_path / "unbroken")["best"]
    assert toys.status(tmp_path / "new")["best"]["step"] < 7


def test_going_back_to_a_named_checkpoint_keeps_the_later_ones_aside(tmp_path):
    toys.train(tmp_path / "run", save_step=4)
    toys.train(tmp_path / "branch", resume=tmp_path / "run/step_4")
    assert difference(weights(tmp_path / "run"), weights(tmp_path / "branch")) == 0
    toys.train(tmp_path / "run", resume=tmp_path / "run/step_4", stop=5)
    assert toys.checkpoints(tmp_path / "run") == ["step_4", "step_5"]
    assert (tmp_path / "run/set_aside_step_12/state.json").exists()
    toys.train(tmp_path / "run", lr=0.5)
    assert difference(weights(tmp_path / "run"), weights(tmp_path / "branch")) > 0.1


def test_the_optimizers_file_is_mapped_and_let_go_of(tmp_path):
    toys.train(tmp_path, stop=5)
    made = toys.trainer(tmp_path, stop=6)
    with mock.patch("torch.load", wraps=torch.load) as load:
        made.train()
    assert {call.kwargs.get("mmap") for call in load.call_args_list if "optimizer.bin" in str(call.args[0])} == {True}
    assert str(tmp_path / "step_5/optimizer.bin") not in Path("/proc/self/maps").read_text()


def test_a_save_with_the_average_in_the_model_is_refused(tmp_path):
    made = toys.trainer(tmp_path, enable_ema=True, max_steps=2)
    made.train()
    with pytest.raises(SurestepError, match="inside evaluating"), made.evaluating():
        made.save()
