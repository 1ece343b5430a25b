"""On a GPU: `pytest -m gpu`."""

import pytest
import torch

import toys
from surestep import Callback

pytestmark = pytest.mark.gpu
several = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_a_resume_gives_the_same_bits(tmp_path, precision):
    options = {"mixed_precision": precision, "enable_ema": True, "deterministic": True, "num_workers": 2}
    assert toys.trainer(tmp_path / "probe").accelerator.device.type == "cuda"
    toys.train(tmp_path / "unbroken", **options)
    for stop in (5, None):
        toys.train(tmp_path / "broken", stop=stop, **options)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")


@several
@pytest.mark.parametrize("name", [None, "zero1", "zero2", "zero2_offload", "zero3", "zero3_offload"])
def test_two_gpus_agree_with_one(tmp_path, two, name):
    toys.train(tmp_path / "one")
    assert [world for world, _ in two.run(toys.train, tmp_path / "two", deepspeed=name)] == [2, 2]
    toys.assert_close(tmp_path / "one", tmp_path / "two")


def test_deepspeeds_fp16_trains(tmp_path, one):
    one.run(toys.train, tmp_path, deepspeed="zero2", mixed_precision="fp16", max_steps=60)
    assert toys.column(tmp_path)[-1][1] < toys.column(tmp_path)[0][1]


class Forbids(Callback):
    """From the third step, when everything is allocated, to the last one before the log line."""

    def on_step_end(self, trainer):
        torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.train_state["step"] < 5 else "default")


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_no_host_sync_between_log_steps(tmp_path, precision):
    made = toys.trainer(
        tmp_path, max_steps=5, log_step=5, mixed_precision=precision, enable_ema=True, callbacks=[Forbids()]
    )
    try:
        made.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert made.stepper.step.micro_batches[0].batch["input_ids"].is_pinned()
