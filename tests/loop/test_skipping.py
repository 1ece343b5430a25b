"""skip_steps, skip_spikes, and the steps that a log line names."""

import pytest
import torch

import spiky
import toys
from conftest import layouts
from spiky import SPIKE
from surestep import SurestepError
from surestep.callbacks.skip_spikes import SkipSpikes
from surestep.config import Config


def assert_is_the_plain_loop(work_dir, without, **loop):
    assert toys.difference(toys.weights(work_dir), spiky.plain_loop(without=without, **loop).state_dict()) < 2e-5


class Unreadable(torch.utils.data.Dataset):
    fingerprint = "of the test"

    def __len__(self):
        return spiky.EXAMPLES

    def __getitem__(self, index):
        assert index != spiky.CULPRIT
        return spiky.pairs()[index]


@layouts("single", "zero3")
def test_steps_that_are_left_out_are_not_loaded_and_move_no_other(tmp_path, layout):
    options = {"skip_steps": [1, "26-28", 40], "lr_scheduler": "linear", "train_dataset": Unreadable()}
    for stop in (27, None):
        layout.run(spiky.train, tmp_path, stop=stop, **options)
    assert_is_the_plain_loop(tmp_path, (1, 26, 27, 28, 40), rate=lambda step: 1e-2 * (41 - step) / 40)


class InOrder(torch.utils.data.IterableDataset):
    def __iter__(self):
        data = spiky.pairs()
        return (data[index] for step in range(1, 41) for index in spiky.indices_of(step))


@pytest.mark.parametrize("sharding", ["surestep", "own"])
def test_a_stream_is_read_past_them(tmp_path, sharding):
    spiky.train(tmp_path, train_dataset=InOrder(), max_steps=40, skip_steps=SPIKE, stream_sharding=sharding)
    assert_is_the_plain_loop(tmp_path, [SPIKE])


def test_steps_are_written_in_the_usual_ways():
    assert Config(skip_steps="7, 9 - 12,3..4").skip_steps == ["7", "9-12", "3-4"]
    for wrong in (0, "5-3", "a", 1.5, [[1, 2]], True, "-3"):
        with pytest.raises(SurestepError, match=r"skip_steps .* as in \[800, 1200-1210\]"):
            Config().changed({"skip_steps": wrong})


def test_steps_that_cannot_be_left_out_are_named(tmp_path, said):
    spiky.train(tmp_path, stop=10, skip_steps=["2-3"])
    spiky.train(tmp_path, stop=11, skip_steps=["2-3"])
    assert not any("skip_steps names" in each for each in said)
    with pytest.raises(SurestepError, match="names step 4, but the run is at step 11"):
        spiky.train(tmp_path, skip_steps=["2-4", 41])
    spiky.train(tmp_path, skip_steps=["2-3", 41])
    assert any("names step 41, but the run ends at step 40" in each for each in said)
    with pytest.raises(SurestepError, match="skip_steps was"):
        spiky.train(tmp_path, skip_steps=[9])


@layouts("single", "ddp3", "zero2", "zero3", "fsdp")
def test_a_spike_is_skipped_on_every_rank_and_after_a_resume(tmp_path, layout):
    for stop in (SPIKE - 2, None):
        layout.run(spiky.train, tmp_path, stop=stop, skip_spikes=6)
    assert_is_the_plain_loop(tmp_path, [SPIKE])
    assert [step for step, _ in toys.column(tmp_path, "skipped/grad_norm")] == [SPIKE]
    assert toys.status(tmp_path)["last"]["train/skipped_steps"] == 1


@pytest.mark.parametrize("options", [{"mixed_precision": "fp16"}, {"bitwise": True}, {"optimizer": "sgd"}], ids=str)
def test_it_is_skipped_as_if_it_were_left_out(tmp_path, options, said):
    options = options | {"loss_fn": lambda *given: spiky.squared(*given) / 100}  # Or fp16 would overflow.
    spiky.train(tmp_path / "spike", skip_spikes=6, **options)
    spiky.train(tmp_path / "left out", skip_steps=SPIKE, **options)
    assert toys.difference(toys.weights(tmp_path / "spike"), toys.weights(tmp_path / "left out")) == 0
    assert any(f"Step {SPIKE} is skipped" in each and f"trainer.explain({SPIKE})" in each for each in said)


def test_it_may_be_turned_on_just_before_the_spike(tmp_path):
    spiky.train(tmp_path, stop=SPIKE - 1)
    spiky.train(tmp_path, skip_spikes=6)
    assert_is_the_plain_loop(tmp_path, [SPIKE])


def test_the_command_line_logs_the_command_that_explains_it(tmp_path, said):
    spiky.run(work_dir := tmp_path / "a run", skip_spikes=6)
    assert any(each.endswith(f"surestep explain '{work_dir}' --step {SPIKE}") for each in said)
    found = spiky.as_json("explain", work_dir, "--step", SPIKE)
    assert found["is_exact"] and "skip_spikes" in found["skipped"]
    assert sum("is skipped" in each for each in said) == 1


def test_the_limit_is_the_mean_and_so_many_deviations_and_follows_norms_that_stay_high():
    def accepted(norms):
        judge = SkipSpikes(6)
        return [judge._accepts("grad_norm", norm) for norm in norms]

    usual = (1 + 0.1 * torch.randn(80, generator=torch.Generator().manual_seed(0))).double()
    limit = (usual[-50:].mean() + 6 * usual[-50:].std()).item()
    assert all(accepted([*usual.tolist(), limit * 0.999])) and not accepted([*usual.tolist(), limit * 1.001])[-1]
    assert accepted([*usual.tolist(), 1e9, 1, 5])[-3:] == [False, True, False]
    later = accepted([*usual.tolist(), *(10 * usual).tolist()])[80:]
    assert not later[0] and all(later[25:])


def test_a_line_names_its_spike_and_its_first_nan_also_after_a_resume(tmp_path):
    for stop in (SPIKE + 1, None):
        spiky.train(tmp_path / "loud", stop=stop)
    expected = spiky.loss_and_gradients(spiky.plain_loop(SPIKE - 1), spiky.indices_of(SPIKE))[0]
    assert toys.column(tmp_path / "loud", "train/spike_step") == [(30, SPIKE)]
    assert toys.column(tmp_path / "loud", "train/spike_loss") == [(30, pytest.approx(expected))]
    spiky.train(tmp_path / "nan", train_dataset=spiky.pairs(fault="nan"))
    assert toys.column(tmp_path / "nan", "train/nan_step") == [(30, SPIKE)]
    assert not toys.column(tmp_path / "nan", "train/spike_step")
