"""Steps with a NaN or infinite loss or gradient."""

import math

import pytest
import torch

import spiky
import toys
from conftest import layouts
from surestep import Callback, SurestepError
from surestep.storage.checkpoints import find_damage
from toys import CONSTANT, Tagger, Tokens, column, difference, weights


class Poisoned(Tagger):
    """Spoils the micro-batches that hold these examples."""

    def __init__(self, kind, examples):
        super().__init__()
        self.kind, self.examples = kind, examples

    def forward(self, input_ids, labels, noise, index):
        output = super().forward(input_ids, labels, noise, index)
        if self.training and set(index.tolist()) & self.examples:
            if self.kind == "gradient":
                output["logits"].register_hook(lambda gradient: gradient * math.inf)
            else:
                output["loss"] = output["loss"] + float(self.kind)
        return output


def reference_without(example):
    model = Tagger()
    forward = model.forward
    # A loss that reaches no parameter leaves every gradient None, so AdamW does nothing.
    model.forward = lambda **batch: (
        {"loss": torch.zeros((), requires_grad=True)} if example in batch["index"] else forward(**batch)
    )
    toys.plain_loop(model, Tokens(), 12, 8, factor=lambda done: (12 - done) / 12)
    return model.state_dict()


@pytest.mark.parametrize("kind", ["nan", "inf", "gradient"])
def test_all_ranks_skip_the_update_and_the_schedule_goes_on(tmp_path, layout, kind):
    layout.train(tmp_path, model=Poisoned(kind, {7}), noisy=False, warmup_steps=0)
    assert difference(weights(tmp_path), reference_without(7)) < 1e-5
    assert column(tmp_path, "train/skipped_steps")[-1] == (12, 2)


@pytest.mark.parametrize("kind", ["inf", "gradient"])
def test_the_path_that_never_reads_the_device_skips_and_clips_alike(tmp_path, kind):
    made = toys.trainer(tmp_path, model=Poisoned(kind, {7}), noisy=False, warmup_steps=0, log_step=6)
    made.run.ranks.device_is_async = True
    assert made.train()["train/skipped_steps"] == 2
    assert difference(weights(tmp_path), reference_without(7)) < 1e-5


def test_bf16_skips_too(tmp_path, layout):
    layout.train(tmp_path, model=Poisoned("gradient", {7}), mixed_precision="bf16")
    assert column(tmp_path, "train/skipped_steps")[-1] == (12, 2)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


class SpoilAfter4(Callback):
    def on_step_end(self, trainer):
        if trainer.train_state["step"] == 4:
            trainer.model.examples = set(range(48))


def test_too_many_in_a_row_stop_the_run_before_the_next_save(tmp_path, layout):
    options = {"max_bad_steps": 3, "log_step": 100, "save_step": 4, "save_total_limit": 1, "callbacks": [SpoilAfter4()]}
    for error in layout.attempt(toys.train, tmp_path, model=Poisoned("nan", set()), **options):
        assert isinstance(error, SurestepError) and "3 steps in a row, up to step 7" in str(error)
    assert toys.checkpoints(tmp_path) == ["step_4"] and find_damage(tmp_path / "step_4") is None
    assert toys.status(tmp_path)["status"] == "failed"


def test_fp16_overflows_do_not_count_as_bad_steps(tmp_path):
    made = toys.trainer(tmp_path, mixed_precision="fp16", max_bad_steps=2, max_steps=24, **CONSTANT)
    made.accelerator.scaler.load_state_dict(made.accelerator.scaler.state_dict() | {"scale": 2.0**30})
    assert 5 < made.train()["train/skipped_steps"] < 24


class NaNIn(Callback):
    """Makes the loss NaN in these steps."""

    def __init__(self, steps):
        self.steps = steps

    def on_step_start(self, trainer):
        self.factor = math.nan if trainer.train_state["step"] + 1 in self.steps else 1.0

    def loss(self, output, batch):
        return spiky.squared(output, batch) * self.factor


def with_bad_steps(work_dir, steps, callbacks=(), **options):
    spoiler = NaNIn(steps)
    options = {"val_dataset": None, "batch_size": spiky.SIZE, "save_step": 50} | options
    return spiky.trainer(work_dir, loss_fn=spoiler.loss, callbacks=[spoiler, *callbacks], **options)


def failure_of(trainer):
    with pytest.raises(SurestepError, match="NaN or infinite") as caught:
        trainer.train()
    assert toys.status(trainer.work_dir)["status"] == "failed" and not (trainer.work_dir / "final").exists()
    return str(caught.value)


def test_a_short_run_of_only_bad_steps_fails_every_time(tmp_path):
    trainer = with_bad_steps(tmp_path, range(9), max_steps=8, log_step=100)
    for attempt in (trainer, trainer, with_bad_steps(tmp_path, range(9), max_steps=8)):
        assert failure_of(attempt).endswith("trainer.explain(1)")
    assert "not finite" in trainer.explain(1).skipped


def test_a_large_share_fails_early_whatever_the_kills_and_the_log_and_can_be_accepted(tmp_path):
    steps = [3, *(step for step in range(110, 210) if step % 8 in (1, 2, 6))]
    unbroken = with_bad_steps(tmp_path / "unbroken", steps, max_steps=10**6, log_step=1)
    message = failure_of(unbroken)
    assert f"21 of them, up to step {steps[21]}." in message and message.endswith(f"trainer.explain({steps[1]})")
    assert unbroken.train_state["step"] == steps[21]

    with pytest.raises(toys.Crash):
        with_bad_steps(tmp_path / "killed", steps, [toys.CrashAt(155)], max_steps=210, log_step=70).train()
    assert failure_of(with_bad_steps(tmp_path / "killed", steps, max_steps=210, log_step=70)) == message
    accepted = with_bad_steps(tmp_path / "killed", steps, max_steps=210, max_bad_steps=40)
    assert accepted.train()["train/skipped_steps"] == len(steps) and accepted.finished


def test_a_run_that_finishes_early_is_judged_by_the_steps_that_it_ran(tmp_path):
    for _ in range(2):
        trainer = with_bad_steps(tmp_path, range(9), [toys.FinishAt(4)], max_steps=1000, save_step=2)
        assert "20% of the run's 4 steps" in failure_of(trainer)


@pytest.mark.parametrize("skip_steps", [[], ["3-6"]])
def test_one_bad_step_of_six_does_not_fail_the_run(tmp_path, skip_steps):
    trainer = with_bad_steps(tmp_path, [1], max_steps=6, log_step=1, skip_steps=skip_steps)
    assert trainer.train()["train/skipped_steps"] == 1 and trainer.finished


def test_a_gradient_that_is_not_finite_at_any_loss_scale_is_no_overflow(tmp_path):
    trainer = toys.trainer(tmp_path, model=Poisoned("gradient", set(range(48))), mixed_precision="fp16")
    trainer.accelerator.scaler.load_state_dict(trainer.accelerator.scaler.state_dict() | {"scale": 2.0**-10})
    assert failure_of(trainer).endswith("trainer.explain(5)")


class Picky(Tagger):
    def forward(self, input_ids, labels, noise, index):
        output = super().forward(input_ids, labels, noise, index)
        return output | {"skip_update": True} if 7 in index else output


def test_a_model_can_skip_an_update_from_one_rank(tmp_path, layout):
    layout.train(tmp_path, model=Picky(), noisy=False, warmup_steps=0, max_bad_steps=1)
    assert difference(weights(tmp_path), reference_without(7)) < 1e-5
    assert len(column(tmp_path)) == 12


def final_scale(work_dir, model, **options):
    made = toys.trainer(work_dir, model=model, mixed_precision="fp16", **options)
    made.accelerator.scaler.load_state_dict(made.accelerator.scaler.state_dict() | {"scale": 64.0})
    return made.train()["train/skipped_steps"], made.accelerator.scaler.get_scale()


@layouts("single", "ddp", "fsdp")
def test_a_skipped_update_leaves_fp16s_scale_alone(tmp_path, layout):
    for name, model in (("skip_update", Picky()), ("nan", Poisoned("nan", {7}))):
        assert layout.run(final_scale, tmp_path / name, model, save_step=7) == [(2, 64)] * layout.world
