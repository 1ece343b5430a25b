"""16-bit weights train through fp32 masters. The reference is a plain loop that keeps such copies itself."""

import copy

import pytest
import torch
from torch.utils.data import TensorDataset

import research
import toys
from conftest import layouts
from research import Net
from surestep import Callback, SurestepError


class Rounded(torch.nn.Module):
    """Holds fp32 weights, and computes with them in bf16."""

    def __init__(self):
        super().__init__()
        self.net = Net().bfloat16().float()

    def forward(self, x):
        weights = {name: each.bfloat16() for name, each in self.net.named_parameters()}
        return torch.func.functional_call(self.net, weights, x)


def halved():
    x, y = research.pairs().tensors
    return TensorDataset(x.bfloat16(), y)


def in_bf16():
    return {"model": Net().bfloat16(), "train_dataset": halved(), "lr": 1e-4, "batch_size": 8}


def with_own_optimizers():
    given = in_bf16()
    del given["lr"]
    matrices, others = ([each for each in given["model"].parameters() if each.ndim == n] for n in (2, 1))
    return given | {"optimizers": [torch.optim.Adagrad(matrices, 1e-4), torch.optim.SGD(others, 1e-4, 0.9)]}


def plain(make=lambda net: [torch.optim.Adam(net.parameters(), 1e-4)]):
    model = Rounded()
    research.plain_loop(model, make(model.net), halved())
    return model.net.state_dict()


@layouts("single", "ddp", "fsdp")
def test_small_updates_add_up_and_resume_to_the_same_bits(tmp_path, layout):
    assert toys.difference(plain(), Rounded().net.state_dict()) > 5e-4
    said = research.assert_follows(tmp_path, layout.run, in_bf16, plain(), tolerance=1e-6)
    assert "bf16 weights with fp32 master copies" in said


def here(function, *arguments, **options):
    return [function(*arguments, **options)]


def test_the_users_own_optimizers_step_masters_too(tmp_path):
    def make(net):
        matrices, others = ([each for each in net.parameters() if each.ndim == n] for n in (2, 1))
        return [torch.optim.Adagrad(matrices, 1e-4), torch.optim.SGD(others, 1e-4, 0.9)]

    research.assert_follows(tmp_path, here, with_own_optimizers, plain(make), tolerance=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"enable_ema": True},
        {"unfreeze": {"encoder": 2}, "mixed_precision": "bf16"},
        {"optimizer": "schedulefree.AdamWScheduleFree"},
        {"pure_bf16": True, "lr": 0.01},
    ],
    ids=lambda options: next(iter(options)),
)
def test_evals_and_a_resume_change_no_bit(tmp_path, options):
    research.train(tmp_path / "unbroken", in_bf16, **options)
    for stop in (4, None):
        evals = {"val_dataset": halved(), "eval_strategy": "step", "eval_step": 1}
        research.train(tmp_path / "broken", in_bf16, stop, **options, **evals)
    assert toys.difference(toys.weights(tmp_path / "unbroken"), toys.weights(tmp_path / "broken")) == 0
    kinds = {each.dtype for each in toys.weights(tmp_path / "broken").values()}
    assert kinds == {torch.bfloat16 if "pure_bf16" in options else torch.float32}


def test_a_weight_that_a_hook_changes_stays_changed(tmp_path):
    class Prune(Callback):
        def on_step_end(self, trainer):
            if trainer.train_state["step"] == 2:
                trainer.model.head.weight.data[0] = 0

    trainer = research.trainer(tmp_path, callbacks=[Prune()], **in_bf16())
    before = copy.deepcopy(trainer.model)
    trainer.train()
    assert trainer.model.head.weight[0].abs().max() < 1e-3 < before.head.weight[0].abs().max()
    assert trainer.model.head.weight.dtype == torch.bfloat16
    assert trainer.model.head.weight in trainer.optimizer.state


def test_pure_bf16_is_refused_where_it_would_mean_nothing(tmp_path):
    with pytest.raises(SurestepError, match="no trainable weight is in bf16"):
        research.trainer(tmp_path, pure_bf16=True)
    with pytest.raises(SurestepError, match="fp16 always updates fp32 weights"):
        research.trainer(tmp_path, pure_bf16=True, mixed_precision="fp16", **in_bf16())
