"""`bitwise`: the same bits on any number of processes, with or without FSDP."""

import math
from fractions import Fraction
from functools import partial
from unittest import mock

import awkward
import pytest
import torch
import torch.nn.functional as F
from awkward import Model, assert_same_bits
from torch import nn
from torch.utils.data import TensorDataset

import research
import toys
from conftest import layouts
from surestep import Callback, SurestepError, Trainer, gather_rows


class Spiky(Model):
    """Its gradients are about 1e-9, but those of two examples are about 1e6, and one's loss is NaN."""

    def forward(self, input_ids, labels, noise, index):
        factor = math.nan if 13 in index else 1e7 if 5 in index or 30 in index else 1e-8
        return super().forward(input_ids, labels, noise, index)["loss"] * (factor if self.training else 1)


class TwoLosses(Model):
    def forward(self, input_ids, labels, noise, index):
        output = super().forward(input_ids, labels, noise, index)
        return {"blocks_loss": output["loss"], "rest_loss": output["loss"] + output["logits"].square().mean()}


class Penalized(Model):
    def forward(self, input_ids, labels, noise, index):
        loss = super().forward(input_ids, labels, noise.requires_grad_(), index)["loss"]
        return loss + torch.autograd.grad(loss, noise, create_graph=True)[0].square().mean()


class LearnedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(301))

    def forward(self, output, batch):
        return F.cross_entropy((output["logits"] + self.bias).flatten(0, 1), batch["labels"].flatten())


def count_labels(batch):
    """The weight for the losses here that depend on how a step is cut."""
    return (batch["labels"] >= 0).sum()


def spikes():
    options = {"batch_weight": count_labels}
    return options | {"model": Spiky(), "max_steps": 12, "max_grad_norm": 0, "optimizer_args": {"eps": 1e-20}}


def two_optimizers():
    model = TwoLosses()
    rest = [each for name, each in model.named_parameters() if not name.startswith("blocks")]
    sgd = {"optimizer": "sgd", "optimizer_args": {"momentum": 0.9}, "every": 2, "params": rest}
    return {"model": model, "optimizers": {"blocks": {}, "rest": sgd}, "batch_weight": count_labels}


def own_optimizers():
    model = Model()
    rest = [each for name, each in model.named_parameters() if not name.startswith("blocks")]
    adam = torch.optim.Adam(model.blocks.parameters(), 1e-2, fused=True)
    return {"model": model, "optimizers": [adam, torch.optim.Adagrad(rest, 1e-2, initial_accumulator_value=0.1)]}


def fractional_weights():
    return {"batch_weight": lambda batch: (batch["labels"] >= 0).sum().item() / 7.3, "batch_size": 2}


def batchnorm(momentum=0.1):
    return {"model": Model(norm=nn.BatchNorm1d(awkward.WIDTH, momentum=momentum))}


def torchmetric():
    import torchmetrics

    errors = (
        lambda output, batch: (output["logits"][..., 0], batch["labels"].float()),
        torchmetrics.MeanSquaredError(),
    )
    return {"metrics": {"error": errors}, "eval_batch_size": 2}


RECIPES = {
    "fp32": lambda: {"enable_ema": True, "log_layer_norms": True, "log_step": 2},
    "bf16": lambda: {"enable_ema": True, "mixed_precision": "bf16", "gradient_checkpointing": True},
    "fp16": lambda: {"mixed_precision": "fp16"},
    "16-bit weights": lambda: {"model": Model().bfloat16(), "mixed_precision": "bf16"},
    "spikes and skipped steps": spikes,
    "two optimizers": two_optimizers,
    "the user's optimizers": own_optimizers,
    "fractional weights": fractional_weights,
    "fewer micro-batches than ranks": lambda: {"batch_size": 4},
    "unfreezing": lambda: {"unfreeze": {"blocks.1": 2, "embed": 6}, "freeze": "blocks.0"},
    "a loss module": lambda: {"loss_fn": LearnedLoss()},
    "a gradient penalty": lambda: {"model": Penalized(), "eval_grad": True, "batch_weight": count_labels},
    "BatchNorm": batchnorm,
    "BatchNorm without momentum": partial(batchnorm, None),
    "torchmetrics": torchmetric,
}


def named(name):
    return RECIPES[name]()


@pytest.mark.parametrize("name", RECIPES)
def test_one_process_ddp_and_fsdp_give_the_same_bits_and_so_does_a_run_that_moves(tmp_path, two, three, name):
    train = partial(awkward.train, recipe=partial(named, name), bitwise=True)
    said = [train(tmp_path / "one")[1]]
    # The run that moves has steps in each layout, and an eval in a sharded one. Some recipes also stay in one.
    launches = [
        (three, "moved", {"stop": 2}, (3, 0)),
        (three, "moved", {"stop": 4, "fsdp": True}, (3, "fsdp")),
        (two, "moved", {"stop": 7, "fsdp": True, "fsdp_wrap": "none"}, (2, "fsdp")),
    ]
    if name in ("fp32", "bf16", "spikes and skipped steps", "BatchNorm", "torchmetrics"):
        launches.insert(2, (three, "moved", {"stop": 5, "fsdp": True}, (3, "fsdp")))
        launches += [(three, "ddp", {}, (3, 0)), (three, "fsdp", {"fsdp": True}, (3, "fsdp"))]
    for team, folder, options, ran in launches:
        (layout, text), *_ = team.run(train, tmp_path / folder, **options)
        assert layout == ran
        said.append(text)
    said.append(train(tmp_path / "moved")[1])
    for folder in {folder for _, folder, _, _ in launches}:
        assert_same_bits(tmp_path / "one", tmp_path / folder, ("final", "best"))
    assert "cannot guarantee" not in "".join(said) and "not trained or saved" not in "".join(said)
    if "spikes" in name:
        norms = [norm for _, norm in toys.column(tmp_path / "one", "train/grad_norm")]
        assert min(norms) < 1e-7 and max(norms) > 1e6 and toys.column(tmp_path / "one", "train/skipped_steps")


def test_without_it_the_layouts_differ(tmp_path, three):
    awkward.train(tmp_path / "one")
    three.run(awkward.train, tmp_path / "three")
    assert toys.difference(toys.weights(tmp_path / "one"), toys.weights(tmp_path / "three")) > 0


def small_buckets(work_dir, **options):
    with mock.patch("surestep.backend.buckets.BUCKET_SIZE", 500):
        return awkward.train(work_dir, bitwise=True, **options)


def test_buckets_that_leave_during_the_backward_pass_change_nothing(tmp_path, three):
    awkward.train(tmp_path / "one", bitwise=True, freeze="never,rare")
    three.run(small_buckets, tmp_path / "three", freeze="never,rare")
    assert_same_bits(tmp_path / "one", tmp_path / "three")


@layouts("single", "ddp3", "fsdp3")
def test_it_is_the_plain_loop(tmp_path, layout):
    research.assert_follows(tmp_path, layout.run, dict, research.plain_loop(research.Net()), bitwise=True)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batchnorms_statistics_are_those_of_one_process_without_it(tmp_path, momentum):
    for bitwise in (False, True):
        awkward.train(tmp_path / str(bitwise), partial(batchnorm, momentum), bitwise=bitwise, lr=1e-4)
    toys.assert_close(tmp_path / "False", tmp_path / "True", 1e-4)


def test_statistics_that_are_frozen_by_track_running_stats_stay(tmp_path):
    parts = batchnorm()
    norm = parts["model"].norm
    norm.track_running_stats = False
    awkward.train(tmp_path, lambda: parts, bitwise=True)
    assert norm.running_var.tolist() == [1] * awkward.WIDTH


class Dot(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(200))

    def forward(self, x):
        return (x @ self.weight).mean()


class Gradient(Callback):
    def on_before_update(self, trainer):
        gradient = trainer.model.weight.grad
        self.values = (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient).tolist()


def scattered():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(64, 200, generator=generator) * torch.logspace(-9, 6, 200)


def summed(work_dir, **options):
    sizes = {"batch_size": 1, "global_batch_size": 64, "max_steps": 1, "callbacks": [seen := Gradient()]}
    Trainer(Dot(), TensorDataset(scattered()), work_dir=work_dir, **research.OPTIONS | sizes | options).train()
    return seen.values


@layouts("single", "ddp3", "fsdp3")
def test_each_value_of_the_sum_is_the_true_one_rounded_once(tmp_path, layout):
    true = torch.tensor([float(sum(map(Fraction, column)) / 64) for column in scattered().T.tolist()]).tolist()
    assert layout.run(summed, tmp_path / "bitwise", bitwise=True)[0] == true
    assert layout.run(summed, tmp_path / "default")[0] != true


# What it cannot make equal is said.


class Counting(research.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("fixed", torch.ones(()))

    def forward(self, x):
        self.seen.data += x.sum()
        return super().forward(x) * self.fixed


class Thawing(research.Net):
    def __init__(self):
        super().__init__()
        self.middle.requires_grad_(False)

    def forward(self, x):
        self.middle.requires_grad_(True)
        return super().forward(x)


def counting():
    return {"model": Counting()}


def renormed():
    model = nn.Sequential(nn.Embedding(24, 3, max_norm=0.5))
    return {"model": model, "train_dataset": TensorDataset(torch.arange(24), torch.arange(24) % 3)}


def thawing():
    return {"model": Thawing()}


def gathering():
    return {
        "loss_fn": lambda logits, batch: (logits @ gather_rows(logits)[0].T).logsumexp(1).mean(),
        "batch_weight": lambda batch: len(batch[0]),
    }


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (counting, "the forward pass changes the buffer seen,"),
        (gathering, "gather_rows"),
        (renormed, "changes the weight 0.weight"),
        (thawing, "the gradient of middle.weight, middle.bias arrived outside"),
    ],
)
def test_a_step_that_cannot_be_exact_is_refused(tmp_path, three, recipe, words):
    for error in three.attempt(research.train, tmp_path, recipe, bitwise=True):
        assert isinstance(error, SurestepError) and "bitwise cannot guarantee" in str(error) and words in str(error), (
            error
        )


class ReachedTwice(research.Net):
    def forward(self, x):
        hidden = self.encoder(x)
        halves = [torch.utils.checkpoint.checkpoint(self.middle, hidden, use_reentrant=True) / 2 for _ in range(2)]
        return self.head(sum(halves).tanh())


def test_a_gradient_outside_the_order_still_counts_under_fsdp(tmp_path, three):
    three.run(research.train, tmp_path, model=ReachedTwice(), fsdp=True, fsdp_wrap="none")
    assert toys.difference(toys.weights(tmp_path), research.plain_loop(research.Net())) < 2e-5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"deepspeed": "zero1"}, "bitwise cannot guarantee .* under ZeRO-1.* --fsdp"),
        ({"deepspeed": "zero2"}, "bitwise cannot guarantee .* under ZeRO-2.* --fsdp"),
        ({"deterministic": False}, "deterministic is false"),
        ({"cudnn_benchmark": True}, "cudnn_benchmark"),
        ({"sync_batchnorm": True}, "sync_batchnorm"),
        ({"stream_sharding": "own"}, "stream_sharding"),
    ],
)
def test_what_contradicts_it_is_refused(tmp_path, options, words):
    with pytest.raises(SurestepError, match=words):
        research.trainer(tmp_path, bitwise=True, **options)


def test_it_turns_deterministic_kernels_on(tmp_path):
    assert not torch.are_deterministic_algorithms_enabled()
    research.trainer(tmp_path, bitwise=True)
    assert torch.are_deterministic_algorithms_enabled()


def test_an_earlier_zero3_run_in_the_process_changes_no_bit(tmp_path, two):
    two.run(toys.train, tmp_path / "zero", deepspeed="zero3", max_steps=1)
    options = {"mixed_precision": "bf16", "bitwise": True, "max_steps": 2}
    two.run(awkward.train, tmp_path / "two", **options)
    awkward.train(tmp_path / "one", **options)
    assert_same_bits(tmp_path / "one", tmp_path / "two")
