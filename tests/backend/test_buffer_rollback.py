"""A skipped step leaves the buffers as a step does that was never run."""

from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spiky
import toys
from conftest import layouts
from launching import ROOT, Team
from research import Net
from spiky import SPIKE
from surestep import Callback
from surestep.backend.buffer_rollback import MIN_COPIED_BYTES, BufferRollback

LARGE = MIN_COPIED_BYTES // 4 + 1
BAD_STEP = 5


class Stateful(Net):
    """Its forward pass changes buffers in each of the ways in which models do."""

    def __init__(self):
        super().__init__(norm=True)
        nn.utils.parametrizations.spectral_norm(self.middle)
        self.instance_norm = nn.InstanceNorm1d(1, track_running_stats=True)
        self.register_buffer("assigned", torch.zeros(5))
        self.register_buffer("data_assigned", torch.zeros(5))
        self.register_buffer("unsaved", torch.zeros(5), persistent=False)
        self.register_buffer("codebook", torch.zeros(LARGE))
        self.register_buffer("late_queue", torch.zeros(LARGE))
        self.register_buffer("mask", torch.ones(LARGE))
        self.register_buffer("expanded", torch.ones(1).expand(5), persistent=False)
        self.register_buffer("absent", None)

    def forward(self, x):
        if self.training:
            mean = x.mean(0)
            self.instance_norm(x[:, None])
            self.assigned = 0.9 * self.assigned + mean
            self.data_assigned.data = 0.9 * self.data_assigned + mean
            self.unsaved.lerp_(mean, 0.1)
            self.codebook.data[:5].lerp_(mean, 0.1)
            if self.encoder[1].num_batches_tracked > 2:
                self.late_queue[:5] += mean
        return super().forward(x * self.mask[:5] * self.expanded + 0 * self.unsaved)


class CountingLoss(nn.Module):
    def __init__(self, asks_to_skip=False):
        super().__init__()
        self.asks_to_skip = asks_to_skip
        self.register_buffer("total", torch.zeros(()))

    def forward(self, output, batch):
        loss = spiky.squared(output, batch) / 100  # Or fp16 would overflow.
        self.total += loss.detach()
        return {"loss": loss, "skip_update": batch[1].max() > 10} if self.asks_to_skip else loss


def data_with(fault, bad_step):
    data = spiky.pairs(fault=None)
    inputs, targets = data.tensors
    row = spiky.indices_of(bad_step)[2]  # On two ranks, it is rank 1's.
    if fault == "nan":
        inputs[row, 1] = torch.nan
    else:
        targets[row] += 50
    return data


def train(work_dir, fault="nan", bad_step=BAD_STEP, stop=None, asks_to_skip=False, is_async=None, **options):
    """Return the first values of each of this rank's buffers."""
    options = {"max_steps": bad_step + 1, "val_dataset": None, "save_step": 100, "log_step": 100} | options
    data = data_with(fault, bad_step)
    loss = CountingLoss(asks_to_skip)
    model = Stateful()
    if options.get("bitwise"):  # It refuses any buffer that changes, except BatchNorm's.
        model, loss = Net(norm=True), spiky.squared
    trainer = spiky.trainer(work_dir, stop, model=model, loss_fn=loss, train_dataset=data, **options)
    if is_async:
        trainer.run.ranks.device_is_async = True
    trainer.train()
    return {name: buffer.flatten()[:7].tolist() for name, buffer in buffers_of(trainer)}


def buffers_of(trainer):
    return trainer.backend.model_with_loss.named_buffers()


def assert_leaves_no_trace(folder, run, **options):
    expected = run(train, folder / "left out", skip_steps=options.get("bad_step", BAD_STEP), **options)
    assert run(train, folder / "skipped", **options) == expected
    assert toys.difference(toys.weights(folder / "skipped"), toys.weights(folder / "left out")) == 0
    assert toys.status(folder / "skipped")["last"]["train/skipped_steps"] == 1


def test_a_nan_row_in_every_layout_and_as_the_first_step_of_a_resume(tmp_path, layout):
    assert_leaves_no_trace(tmp_path, layout.run, enable_ema=True)
    for stop in (BAD_STEP - 1, None):
        layout.run(train, tmp_path / "resumed", stop=stop, enable_ema=True)
    assert toys.difference(toys.weights(tmp_path / "resumed"), toys.weights(tmp_path / "left out")) == 0


@layouts("ddp")
@pytest.mark.parametrize("option", ["sync_batchnorm", "bitwise"])
def test_where_all_ranks_rows_reach_the_statistics(tmp_path, layout, option):
    assert_leaves_no_trace(tmp_path, layout.run, **{option: True})


@layouts("single")
@pytest.mark.parametrize(
    "options",
    [{"is_async": True}, {"mixed_precision": "fp16"}, {"fault": "loud", "asks_to_skip": True}],
    ids=["without reading the norm", "fp16", "skip_update"],
)
def test_other_ways_to_skip(tmp_path, layout, options):
    assert_leaves_no_trace(tmp_path, layout.run, **options)


@layouts("single")
def test_a_spike(tmp_path, layout):
    assert_leaves_no_trace(tmp_path, layout.run, fault="loud", bad_step=SPIKE, skip_spikes=12)


class NotesSyncs(Callback):
    """Notes where surestep has made the host wait, from the end of the first step to the end of the last."""

    def on_step_end(self, trainer):
        from simulated_device import SYNCS

        if trainer.train_state["step"] == 1:
            SYNCS.clear()
        self.places = [place for place in SYNCS if place.startswith(str(ROOT / "surestep"))]


def on_the_simulated_device(folder):
    import simulated_device  # noqa: F401

    notes = NotesSyncs()
    expected = train(folder / "left out", skip_steps=BAD_STEP)
    return train(folder / "skipped", callbacks=[notes]) == expected, notes.places


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the simulated device cannot stand beside a real one")
def test_the_host_does_not_wait_for_the_device(tmp_path):
    with closing(Team(1, launched=False)) as process:
        assert process.run(on_the_simulated_device, tmp_path) == [(True, [])]


class GAN(nn.Module):
    """Both optimizers' passes show the real rows to the critic, but only the critic's loss depends on them."""

    def __init__(self):
        super().__init__()
        self.generator = Net(norm=True, outputs=5)
        self.critic = Net(norm=True, outputs=1, seed=1)

    def forward(self, x, y):
        real = self.critic(x)
        fake = self.critic(self.generator(torch.randn_like(x)))
        return {"critic_loss": (F.softplus(-real) + F.softplus(fake)).mean(), "generator_loss": -fake.mean()}


@pytest.mark.parametrize("order", [("critic", "generator"), ("generator", "critic")])
def test_one_skipped_update_undoes_the_passes_of_all_optimizers(tmp_path, order):
    def buffers_after(steps):
        options = {"loss_fn": None, "val_dataset": None, "optimizers": {name: {} for name in order}}
        trainer = spiky.trainer(tmp_path, steps, model=GAN(), train_dataset=data_with("nan", BAD_STEP), **options)
        trainer.train()
        return dict(buffers_of(trainer))

    before = buffers_after(BAD_STEP - 1)
    assert toys.difference(before, buffers_after(BAD_STEP)) == 0
    assert toys.difference(before, buffers_after(BAD_STEP + 1)) > 0


def run_step(rollback, forward, is_skipped):
    rollback.before_forward_passes()
    forward()
    rollback.after_update(is_skipped)
    rollback.end_step()


@pytest.mark.parametrize("is_skipped", [True, torch.tensor(True)], ids=["on the host", "on the device"])
def test_a_large_constant_is_not_touched_until_it_changes(is_skipped):
    model = nn.Module()
    model.register_buffer("table", torch.ones(LARGE))
    rollback = BufferRollback(model, parameter_count=0)
    run_step(rollback, lambda: None, is_skipped=False)
    with torch.profiler.profile() as profile:
        run_step(rollback, lambda: None, is_skipped)
    assert not profile.events()
    run_step(rollback, model.table.zero_, is_skipped)
    assert model.table.min() == 1


def test_a_cache_that_grows_is_kept_and_a_tensor_that_was_assigned_is_not_written_to():
    model = nn.Module()
    model.register_buffer("cache", torch.zeros(2))
    model.register_buffer("frequencies", torch.zeros(2))
    long_frequencies = torch.ones(2)

    def forward():
        model.cache = torch.ones(4)
        model.frequencies = long_frequencies

    run_step(BufferRollback(model, parameter_count=0), forward, is_skipped=True)
    assert (model.cache.tolist(), model.frequencies.tolist(), long_frequencies.tolist()) == ([1] * 4, [0, 0], [1, 1])
