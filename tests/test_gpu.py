"""On a GPU: `pytest -m gpu`."""

import awkward
import pytest
import torch

import device_cases
import toys
from surestep import Callback, SurestepError, Trainer
from surestep.loop.auto_batch import MARGIN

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


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["one", pytest.param("two", marks=several)])
def test_bitwise_holds_under_ddp_and_fsdp(tmp_path, request, name, precision):
    options, team = {"bitwise": True, "mixed_precision": precision, "enable_ema": True}, request.getfixturevalue(name)
    awkward.train(tmp_path / "plain", **options)
    for stop, fsdp in ((3, False), (5, True), (None, True)):
        team.run(awkward.train, tmp_path / "moved", stop=stop, fsdp=fsdp, **options)
    awkward.assert_same_bits(tmp_path / "plain", tmp_path / "moved")


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", ["one", pytest.param("two", marks=several)])
def test_fsdp_agrees_with_plain_training(tmp_path, request, name, offload):
    team = request.getfixturevalue(name)
    awkward.train(tmp_path / "plain", enable_ema=True)
    for stop in (5, None):
        ran = team.run(awkward.train, tmp_path / "fsdp", stop=stop, fsdp=True, fsdp_offload=offload, enable_ema=True)
        assert ran[0][0] == (team.world, "fsdp")
    toys.assert_close(tmp_path / "plain", tmp_path / "fsdp", 1e-3)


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
    assert made.step_runner.step.micro_batches[0].batch["input_ids"].is_pinned()


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero2_offload", "zero3", "zero3_offload"])
def test_zero_on_one_gpu_agrees_with_plain_training_and_resumes_to_the_same_bits(tmp_path, one, name):
    options = {"enable_ema": True, "deterministic": True, "eval_step": 2}
    one.run(toys.train, tmp_path / "plain", **options)
    for folder, stop in (("unbroken", None), ("broken", 5), ("broken", None)):
        one.run(toys.train, tmp_path / folder, deepspeed=name, stop=stop, **options)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")
    toys.assert_close(tmp_path / "plain", tmp_path / "broken")


def test_a_run_moves_between_a_cpu_zero_and_a_gpu(tmp_path, one, monkeypatch):
    toys.train(tmp_path / "gpu", noisy=False)
    with monkeypatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        toys.train(tmp_path / "moved", noisy=False, stop=3)
    toys.train(tmp_path / "moved", noisy=False, stop=6)
    one.run(toys.train, tmp_path / "moved", noisy=False, stop=9, deepspeed="zero3")
    toys.train(tmp_path / "moved", noisy=False)
    toys.assert_close(tmp_path / "gpu", tmp_path / "moved", 1e-4)


def test_fp16_weights_train_with_fp16(tmp_path):
    toys.train(tmp_path, model=toys.Tagger().half(), mixed_precision="fp16", max_steps=36)
    assert toys.column(tmp_path)[-1][1] < toys.column(tmp_path)[0][1] - 0.3


@pytest.mark.parametrize("case", device_cases.CASES, ids=lambda case: case.__name__)
def test_what_holds_on_the_simulated_device_holds_here(tmp_path, tiny_models, case):
    case(tmp_path, "cuda", tiny_models)


def auto_in_little_memory(work_dir, **options):
    """84 M parameters in 1.25 GiB: room for weights and gradients, and none for 12 more bytes a parameter."""
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((1.25 * 2**30 + MARGIN * total) / total)
    try:
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(20)))
        settings = {"batch_size": "auto", "max_steps": 2, "log_to": "none", "work_dir": work_dir}
        return Trainer(
            model, torch.ones(64, 2048), loss_fn=lambda y, _: y.square().mean(), **settings, **options
        ).train()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_auto_reserves_nothing_for_an_offloaded_optimizer(tmp_path, one):
    one.close()
    (error,) = one.attempt(auto_in_little_memory, tmp_path, deepspeed="zero2")
    assert isinstance(error, SurestepError) and "do not fit in memory" in str(error)
    one.close()
    assert "train/loss" in one.run(auto_in_little_memory, tmp_path, deepspeed="zero2_offload")[0]
