"""A run moves between layouts."""

import pytest

import toys
from conftest import Layout
from toys import assert_close

pytestmark = pytest.mark.slow


def test_a_run_follows_its_owner_through_every_layout(tmp_path, one, two, four):
    """The short form of checks/layouts.py."""
    options = {"max_steps": 20, "enable_ema": True, "weight_decay": 0.5, "log_step": 3, "global_batch_size": None}
    toys.train(tmp_path / "unbroken", gradient_accumulation_steps=4, **options)
    toys.train(tmp_path / "moved", gradient_accumulation_steps=4, stop=2, **options)
    legs = [(two, 3), (one, 3), (two, 2), (four, 2), (one, 1), (two, 0), (four, 3), (two, 1)]
    legs += [(four, "fsdp"), (two, 3), (two, "fsdp"), (four, "fsdp"), (two, 2), (two, 0), (two, "fsdp"), (one, 0)]
    for index, (team, stage) in enumerate(legs):
        sharding = {"fsdp": True} if stage == "fsdp" else {"deepspeed": f"zero{stage}"} if stage else {}
        ran = team.run(toys.train, tmp_path / "moved", stop=5 + index, **sharding, **options)
        assert ran == [(team.world, stage)] * team.world
    assert_close(tmp_path / "unbroken", tmp_path / "moved")


@pytest.mark.parametrize(
    "optimizer", [{"optimizer": "sgd", "optimizer_args": {"momentum": 0.9}}, {"optimizer": "nadam"}]
)
def test_other_optimizers_buffers_and_frozen_weights_move_too(tmp_path, two, optimizer):
    def frozen():
        model = toys.Tagger(0.2)
        model.embed.requires_grad_(False)
        return model

    toys.train(tmp_path / "unbroken", model=frozen(), **optimizer)
    toys.train(tmp_path / "moved", model=frozen(), stop=4, **optimizer)
    Layout("zero3", two).train(tmp_path / "moved", model=frozen(), stop=8, **optimizer)
    other = frozen()
    other.embed.weight.zero_()
    toys.train(tmp_path / "moved", model=other, **optimizer)
    assert_close(tmp_path / "unbroken", tmp_path / "moved")


def test_only_another_layout_is_converted(tmp_path, two):
    def converted(**options):
        before = len(two.run(toys.messages)[0])
        two.run(toys.train, tmp_path, **options)
        return any("converted" in message for message in two.run(toys.messages)[0][before:])

    toys.train(tmp_path, stop=2)
    assert [converted(stop=4), converted(stop=6, deepspeed="zero2"), converted(deepspeed="zero2")] == [
        False,
        True,
        False,
    ]
