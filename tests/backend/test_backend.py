import json
import os
import sys
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import toys
from command_lines import SMALL, surestep
from conftest import layouts
from launching import ROOT, TOY, accelerate, finish, free_port, run, start, torchrun
from surestep import Callback, SurestepError
from toys import Tagger, assert_close


class Tied(Tagger):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(13, 13), nn.Linear(13, 13)
        self.second.weight = self.first.weight
        self.hidden = nn.Sequential(self.first, nn.Tanh(), self.second, self.hidden)


def train_compiled(work_dir, how, **options):
    model = torch.compile(Tied(), backend="eager") if how == "wrapped" else Tied()
    toys.train(work_dir, model=model, max_steps=3, compile="eager" if how == "option" else False, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "how"),
    [("single", "wrapped"), ("ddp", "option"), ("zero2", "wrapped"), ("zero3", "not")],
    indirect=["layout"],
)
def test_final_loads_strictly_into_the_plain_model(tmp_path, layout, how):
    toys.train(tmp_path / "plain", model=Tied(), max_steps=3)
    layout.run(train_compiled, tmp_path / "other", how)
    model = Tied()
    model.load_state_dict(load_file(tmp_path / "other/final/model.safetensors"), strict=True)
    assert model.first.weight is model.second.weight
    assert_close(tmp_path / "plain", tmp_path / "other")


def count_forwards(work_dir, **options):
    model, calls = Tied(), []
    model.first.forward = lambda x, forward=model.first.forward: calls.append(model.training) or forward(x)
    toys.train(work_dir, model=model, max_steps=2, **options)
    return sum(calls)


def test_gradient_checkpointing_recomputes_and_changes_nothing(tmp_path, layout):
    kept = layout.run(count_forwards, tmp_path / "kept")[0]
    assert layout.run(count_forwards, tmp_path / "again", gradient_checkpointing=True)[0] == 2 * kept
    toys.assert_same(tmp_path / "kept", tmp_path / "again")


def test_find_unused_parameters_is_still_accepted(tmp_path, two):
    model = Tagger(0.2)
    model.idle = nn.Linear(2, 2)
    two.run(toys.train, tmp_path / "two", model=model, find_unused_parameters=True)
    toys.train(tmp_path / "one", model=model)
    assert_close(tmp_path / "one", tmp_path / "two")


def test_a_back_end_may_replace_the_parameters_before_the_optimizer_is_built(tmp_path, monkeypatch, unbroken):
    def replace_parameters(backend, model):
        copies = {name: tensor.clone() for name, tensor in backend.model.state_dict().items()}
        backend.model.load_state_dict(copies, assign=True)
        return {}

    expected = unbroken()
    monkeypatch.setattr("surestep.backend.ddp.DDPBackend.shard_model", replace_parameters)
    toys.train(tmp_path)
    toys.assert_same(expected, tmp_path)


def test_kernel_options_reach_torch(tmp_path):
    for value in (True, False):
        toys.trainer(tmp_path, tf32=value, cudnn_benchmark=value)
        assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.benchmark == value


def test_what_zero_cannot_do_is_refused_at_the_start(tmp_path, two):
    for error in two.attempt(toys.trainer, tmp_path, deepspeed="zero2", optimizer="adafactor"):
        assert "whole matrices" in str(error)


def load_sharded(folder):
    from transformers import AutoModelForCausalLM

    from surestep.config import Config
    from surestep.run.launch import Launch

    Launch.start(Config(deepspeed="zero3"))
    model = AutoModelForCausalLM.from_pretrained(folder)
    return sum(p.numel() + p.ds_tensor.numel() for p in model.parameters()) / sum(
        p.ds_numel for p in model.parameters()
    )


def test_under_zero3_a_hub_model_is_built_in_shards_and_trains_to_the_same_loss(tmp_path, two):
    (tmp_path / "text.txt").write_text("to be or not to be, that is the question. " * 40)
    flags = [
        *SMALL,
        "--train_data",
        tmp_path / "text.txt",
        "--global_batch_size",
        8,
        "--batch_size",
        4,
        "--sample_tokens",
        5,
    ]
    surestep(*flags, "--work_dir", tmp_path / "base")
    assert two.run(load_sharded, tmp_path / "base/final") == [0.5, 0.5]
    flags += ["--model", tmp_path / "base/final", "--gradient_checkpointing"]
    surestep(*flags, "--work_dir", tmp_path / "plain")
    two.run(surestep, *flags, "--work_dir", tmp_path / "zero3", "--deepspeed", "zero3")
    assert_close(tmp_path / "plain", tmp_path / "zero3")


def layout_of(work_dir):
    layout = json.loads((work_dir / "epoch_2/state.json").read_text())["layout"]
    return layout["world"], layout["zero_stage"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["flags", "config file"])
def test_the_launcher_can_bring_the_deepspeed_file(tmp_path, way):
    file = ROOT / "ds_configs/zero1.json"
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "DEEPSPEED", "num_processes": 2}
    (tmp_path / "launcher.json").write_text(
        json.dumps(config | {"deepspeed_config": {"deepspeed_config_file": str(file)}})
    )
    flags = ["--use_deepspeed", "--deepspeed_config_file", file, "--num_processes", 2]
    launcher = accelerate(*flags if way == "flags" else ["--config_file", tmp_path / "launcher.json"])
    run([*launcher, "train.py", *TOY, "--work_dir", tmp_path])
    assert layout_of(tmp_path) == (2, 1)


@pytest.mark.slow
def test_two_machines_train_one_run(tmp_path, unbroken):
    shared = [
        "--config_file",
        "configs/accelerate/several_machines.yaml",
        "--num_processes",
        2,
        "--main_process_port",
        free_port(),
    ]
    flags = ["train.py", *TOY, "--work_dir", tmp_path / "two", "--deepspeed", "zero2"]
    for process in [start([*accelerate(*shared, "--machine_rank", rank), *flags]) for rank in (0, 1)]:
        finish(process)
    assert layout_of(tmp_path / "two") == (2, 2)
    expected = unbroken()
    assert_close(expected, tmp_path / "two")


def collectives_in_two_steps(work_dir):
    toys.train(work_dir, batch_size=1, log_step=50, profile_steps=[3, 4])  # Four micro-batches a rank.
    trace = json.loads((work_dir / f"profile/rank_{torch.distributed.get_rank()}.json").read_text())
    return sorted(event["name"] for event in trace["traceEvents"] if event["name"].startswith("c10d::"))


def test_ddp_reduces_once_a_step_with_one_small_collective_between(tmp_path, two):
    assert (
        two.run(collectives_in_two_steps, tmp_path)
        == [["c10d::allgather_", "c10d::allreduce_", "c10d::allreduce_"]] * 2
    )


@pytest.mark.slow
def test_a_run_with_your_own_model_imports_no_library_that_it_does_not_use(tmp_path):
    script = (
        "import sys; from surestep.cli import main; main(); print('imported', sorted({name.split('.')[0] for "
        "name in sys.modules}))"
    )
    (tmp_path / "script.py").write_text(script)
    output = run([*torchrun(2), tmp_path / "script.py", *TOY, "--log_to", "tensorboard", "--work_dir", tmp_path])
    assert output.count("'accelerate'") == 2
    assert not [name for name in ("transformers", "deepspeed", "wandb", "datasets", "peft") if f"'{name}'" in output]


def train_large_table(work_dir, tied, **options):
    from transformers import GPT2Config, GPT2LMHeadModel

    def collate(rows):
        ids = toys.pad(rows)["input_ids"]
        return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}

    class Watch(Callback):
        def on_before_update(self, trainer):
            seen.add((model.transformer.wte.sparse, model.transformer.wte.weight.grad.is_sparse))

    torch.manual_seed(0)
    size = {
        "vocab_size": 1 << 14,
        "n_embd": 64,
        "n_layer": 1,
        "n_head": 1,
        "n_positions": 16,
        "tie_word_embeddings": tied,
    }
    model, seen = GPT2LMHeadModel(GPT2Config(**size, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)), set()
    toys.train(
        work_dir,
        model=model,
        collate_fn=collate,
        val=(),
        max_steps=4,
        optimizer="sgd",
        lr=1,
        callbacks=[Watch()],
        **options,
    )
    return seen, model.transformer.wte.sparse


@pytest.mark.parametrize("tied", [False, True])
def test_a_large_embedding_accumulates_by_rows_to_the_same_gradient(tmp_path, two, monkeypatch, tied):
    with monkeypatch.context() as patch:
        patch.setattr("surestep.backend.sparse_embedding.MIN_TABLE_SIZE", 1 << 40)
        assert train_large_table(tmp_path / "plain", tied, batch_size=8) == ({(False, False)}, False)
    by_rows = ({(True, False)}, False)
    for passes in (1, 2):
        alone, shared = tmp_path / f"one_{passes}", tmp_path / f"two_{passes}"
        assert train_large_table(alone, tied, batch_size=8 // passes) == by_rows
        assert two.run(train_large_table, shared, tied, batch_size=4 // passes) == [by_rows] * 2
        assert_close(tmp_path / "plain", alone)
        assert_close(tmp_path / "plain", shared)


def test_a_large_embedding_resumes_beside_a_callback(tmp_path):
    """Checkpoints keep what hooks assign, and must not take the embedding's `sparse` flag for such a value."""
    expected = train_large_table(tmp_path / "unbroken", tied=False)
    train_large_table(tmp_path / "resumed", tied=False, stop=2, save_step=1)
    assert train_large_table(tmp_path / "resumed", tied=False, resume="step_1") == expected
    assert toys.difference(toys.weights(tmp_path / "unbroken"), toys.weights(tmp_path / "resumed")) == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_train_with_fp16_as_their_fp32_copies_do(tmp_path, dtype):
    toys.train(tmp_path / "half", model=Tagger(0.2).to(dtype), mixed_precision="fp16")
    toys.train(tmp_path / "full", model=Tagger(0.2).to(dtype).float(), mixed_precision="fp16")
    toys.assert_same(tmp_path / "half", tmp_path / "full")


def test_a_model_that_is_spread_over_devices_is_refused(tmp_path):
    model = Tagger()
    model.hf_device_map = {"embed": 0, "head": 1}  # What from_pretrained leaves with device_map="auto".
    with pytest.raises(SurestepError, match=r"spreads it over 0, 1.*zero3"):
        toys.trainer(tmp_path, model=model)


def test_without_torchs_private_kernels_the_result_is_the_same(tmp_path, monkeypatch, unbroken):
    class WithoutPrivateNames:
        def __getattr__(self, name):
            return getattr(torch, "missing" if name.startswith("_") else name)

    expected = unbroken(enable_ema=True)
    monkeypatch.setattr("surestep.backend.optimizer_step.torch", WithoutPrivateNames())
    toys.train(tmp_path, enable_ema=True)
    assert_close(expected, tmp_path, 1e-6)


def start_with_misread_partitions(work_dir, stage, how):
    from surestep.backend.zero import ZeroBackend

    def shards(backend, real=ZeroBackend.shards):
        if how == "renamed":
            raise AttributeError("no such attribute")
        return [replace(shard, tensor=shard.tensor.flip(0)) if backend.ranks.rank else shard for shard in real(backend)]

    with mock.patch.object(ZeroBackend, "shards", shards):
        toys.trainer(work_dir, deepspeed=f"zero{stage}")


@pytest.mark.parametrize(("stage", "how"), [(2, "moved"), (3, "moved"), (3, "renamed")])
def test_a_deepspeed_whose_partitions_lie_otherwise_is_refused_on_every_rank(tmp_path, two, stage, how):
    for error in two.attempt(start_with_misread_partitions, tmp_path, stage, how):
        assert isinstance(error, SurestepError) and "exports would be wrong" in str(error)


def weights_at_each_wait(work_dir):
    made, seen = toys.trainer(work_dir, deepspeed="zero3", enable_ema=True, max_steps=3), []
    made.train()
    part = made.model.hidden.weight.ds_tensor
    real = part.clone()
    made.run.ranks.device_is_async = True
    with mock.patch("torch.accelerator.synchronize", lambda: seen.append(part.equal(real))), made.evaluating():
        pass
    return seen


def test_zero3_waits_for_the_device_before_and_after_its_weights_are_swapped(tmp_path, two):
    assert two.run(weights_at_each_wait, tmp_path) == [[True, False, False, True]] * 2


def held_after_each_trainer(work_dir, **options):
    """gloo's threads, Python's, and open files and sockets."""
    counts = []
    for index in range(3):
        toys.train(work_dir / str(index), log_to="tensorboard", max_steps=2, **options)
        gloos = sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
        pythons = [each for each in threading.enumerate() if not each.name.startswith("surestep") or each.join(5)]
        counts.append((gloos, len(pythons), len(os.listdir("/proc/self/fd"))))
    return counts


@layouts("ddp", "zero2", "zero3")
def test_further_trainers_in_one_process_leave_no_threads_or_descriptors_behind(tmp_path, layout):
    for first, *later in layout.run(held_after_each_trainer, tmp_path):
        assert first[0] > 0 and later == [first, first]


ENDS_WITH_A_COLLECTIVE = """
import atexit, os, threading, time, torch
from surestep.backend.ranks import Ranks
from surestep.config import Config

ready, says_ready = os.pipe()
child = os.fork()
os.environ["RANK"] = os.environ["LOCAL_RANK"] = "1" if child else "0"
ranks, done, exiting = Ranks(Config()), threading.Event(), threading.Event()
if child:
    os.read(ready, 1)  # Rank 0's callback is in place, so it will run on gloo's thread.
work = torch.distributed.all_reduce(torch.ones(1), async_op=True)
if child:
    print("rank 0 exits with", os.waitstatus_to_exitcode(os.wait()[1]))
else:
    # Exit handlers run last to first, so this one comes just before surestep's.
    atexit.register(exiting.set)
    work.get_future().then(lambda _: (done.set(), exiting.wait(), time.sleep(0.03)))
    os.write(says_ready, b"x")
    done.wait()
"""


@pytest.mark.slow
def test_a_gloo_thread_that_is_late_does_not_abort_a_finished_script():
    launch = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert "rank 0 exits with 0" in run([sys.executable, "-c", ENDS_WITH_A_COLLECTIVE], env=launch)
