"""On a GPU: `pytest -m gpu`."""

import awkward
import pytest
import torch

import device_cases
import tiny_lms
import toys
from command_lines import jsonl
from surestep import Callback, SurestepError, Trainer
from surestep.cli.build import build_trainer
from surestep.cli.flags import parse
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


def first_gradients(model, data, work_dir, *flags):
    """Returns whether rows were packed, and the gradients of a step of `causal_lm`."""
    gradients = {}

    class Reads(Callback):
        def on_before_update(self, trainer):
            gradients.update({name: weight.grad.float().cpu() for name, weight in trainer.model.named_parameters()})

    flags = [*flags, "--model", model, "--train_data", data, "--work_dir", work_dir, "--max_steps", 1, "--val_share", 0]
    flags += ["--batch_size", 8, "--sample_tokens", 0, "--max_grad_norm", 0, "--log_to", "none"]
    trainer = build_trainer(parse(list(map(str, flags))), lambda given: [*given, Reads()])
    trainer.train()
    return trainer.runtime.packs_rows, torch.cat([gradient.flatten() for gradient in gradients.values()])


@pytest.mark.parametrize(
    ("kind", "settings", "packs"),
    [
        ("Llama", {"num_key_value_heads": 1}, True),
        ("Mistral", {"sliding_window": 3}, True),
        ("Granite", {"attention_multiplier": 0.9}, True),
        ("Llama", {"attention_dropout": 1e-9}, False),
    ],
)
def test_rows_without_padding_give_the_gradients_of_padded_ones_in_fp32(tmp_path, kind, settings, packs):
    model = tiny_lms.save(tmp_path / "model", kind, **settings)
    records = [{"input_ids": [5 + (n * n + row) % 90 for n in range(4 + 5 * row)]} for row in range(8)]
    data = jsonl(tmp_path / "data.jsonl", records)
    was_packed, expected = first_gradients(model, data, tmp_path / "fp32")
    assert not was_packed
    for precision in ("bf16", "fp16"):
        was_packed, found = first_gradients(model, data, tmp_path / precision, "--mixed_precision", precision)
        assert was_packed == packs
        assert torch.cosine_similarity(found, expected, 0) > 0.999


@pytest.mark.parametrize("more", [[], ["--gradient_checkpointing"], ["--lora_rank", 2]])
def test_rows_without_padding_resume_to_the_same_bits(tmp_path, more):
    """The examples are long enough for the kernel to add up several blocks' gradients."""
    model = tiny_lms.save(tmp_path / "model", hidden_size=128, max_position_embeddings=2048)
    records = [{"input_ids": [5 + (n * n + row) % 90 for n in range(700 + 37 * row)]} for row in range(16)]
    flags = ["--model", model, "--train_data", jsonl(tmp_path / "data.jsonl", records), "--max_length", 2048, *more]
    flags += ["--mixed_precision", "bf16", "--deterministic", "--max_steps", 6, "--batch_size", 4, "--val_share", 0]
    flags += ["--sample_tokens", 0, "--log_to", "none", "--log_step", 1]
    for name, stop in (("unbroken", 99), ("broken", 3), ("broken", 99)):
        words = list(map(str, [*flags, "--work_dir", tmp_path / name]))
        trainer = build_trainer(parse(words), lambda given, stop=stop: [*given, toys.StopAt(stop)])
        trainer.train()
        assert trainer.runtime.packs_rows
    assert toys.column(tmp_path / "unbroken") == toys.column(tmp_path / "broken")
    (one,), (other,) = ((tmp_path / name).glob("final/*.safetensors") for name in ("unbroken", "broken"))
    assert one.read_bytes() == other.read_bytes()


def convolutions(work_dir, **options):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(16, 32, 3), torch.nn.Flatten(), torch.nn.Linear(32 * 36, 64), torch.nn.Linear(64, 8)
    data = list(zip(torch.randn(256, 16, 8, 8), torch.randint(8, (256,)), strict=True))
    options |= {"batch_size": 64, "max_steps": 8, "log_step": 1, "log_to": "none", "work_dir": work_dir}
    stop = toys.StopAt(options.pop("stop", 99))
    loss_fn = torch.nn.CrossEntropyLoss()
    return Trainer(torch.nn.Sequential(*layers), data, loss_fn=loss_fn, callbacks=[stop], **options).train()


def test_tf32_and_cudnn_benchmark_change_only_the_rounding_and_resume(tmp_path, one):
    one.run(convolutions, tmp_path / "exact", tf32=False, cudnn_benchmark=False)
    for stop in (3, 99):
        one.run(convolutions, tmp_path / "fast", tf32=True, cudnn_benchmark=True, stop=stop)
    one.close()  # Both options belong to the process.
    exact, fast = ([loss for _, loss in toys.column(tmp_path / name)] for name in ("exact", "fast"))
    assert fast == pytest.approx(exact, abs=1e-2)
    assert fast != exact or torch.cuda.get_device_capability() < (8, 0)


def test_utilisation_is_the_flops_of_a_second_over_the_peak(tmp_path):
    figures = convolutions(tmp_path, mixed_precision="bf16", log_flops=True, peak_tflops=500)
    forward = 2 * (16 * 9 * 32 * 36 + 32 * 36 * 64 + 64 * 8)
    assert figures["train/flops_per_step"] == 3 * 64 * forward
    assert figures["train/utilisation"] == pytest.approx(figures["train/tflops_per_second"] / 500)
