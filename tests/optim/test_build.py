import pytest
import torch
from torch import nn

import toys
from conftest import layouts
from surestep import SurestepError, Trainer


def test_biases_and_norm_weights_do_not_decay_whatever_they_are_called(tmp_path):
    model = nn.ModuleDict(
        {"a": nn.LayerNorm((3, 4)), "norm": nn.Linear(4, 1), "b": nn.MultiheadAttention(4, 1, add_bias_kv=True)}
    )
    model.gain = nn.Parameter(torch.ones(1, 4, 1, 1))
    groups = Trainer(model, work_dir=tmp_path).optimizer.param_groups
    decayed = {parameter for group in groups if group["weight_decay"] for parameter in group["params"]}
    names = {name for name, parameter in model.named_parameters() if parameter in decayed}
    assert names == {"norm.weight", "b.in_proj_weight", "b.out_proj.weight"}
    assert all(group["fused"] for group in groups)


class Duel(nn.Module):
    """Each side's loss depends on both sides' weights. The critic has a part that nothing uses."""

    def __init__(self, noise=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.maker, self.critic, self.noise = nn.Linear(3, 3), nn.ModuleList([nn.Linear(3, 1), nn.Linear(1, 1)]), noise

    def forward(self, x, optimizer_name=None):
        score = self.critic[0](self.maker(x + self.noise * torch.randn_like(x)).tanh()).float()
        return {"critic_loss": (score - x[:, :1]).square().mean(), "maker_loss": (score - 1).square().mean()}


POINTS = torch.linspace(-1, 1, 24).view(8, 3).sin()


def duel(work_dir, noise=0.0, stop=None, **options):
    optimizers = {
        "critic": {"optimizer": "sgd", "lr": 0.1, "max_grad_norm": 0.2, "weight_decay": 0.5},
        "maker": {"optimizer": "adam", "lr": 0.05, "every": 2, "lr_scheduler": "linear", "weight_decay": 0},
    }
    settings = {
        "batch_size": 3,
        "global_batch_size": 8,
        "max_steps": 8,
        "log_step": 1,
        "log_to": "none",
        **toys.CONSTANT,
    }
    callbacks = [toys.StopAt(stop)]
    Trainer(
        Duel(noise), POINTS, POINTS, optimizers=optimizers, work_dir=work_dir, callbacks=callbacks, **settings | options
    ).train()


PLAIN = layouts("single", "ddp")


@PLAIN
def test_several_optimizers_equal_a_hand_written_loop(tmp_path, layout):
    model = Duel()
    critic = torch.optim.SGD(
        [{"params": model.critic[0].weight, "weight_decay": 0.5}, {"params": model.critic[0].bias}], 0.1
    )
    maker = torch.optim.Adam(model.maker.parameters())
    for step in range(1, 9):
        model.zero_grad()
        model(POINTS)["critic_loss"].backward()
        nn.utils.clip_grad_norm_(model.critic.parameters(), 0.2)
        critic.step()
        if step % 2 == 0:
            model.zero_grad()
            model(POINTS)["maker_loss"].backward()
            nn.utils.clip_grad_norm_(model.maker.parameters(), 1.0)
            maker.param_groups[0]["lr"] = 0.05 * (9 - step) / 8
            maker.step()
    layout.run(duel, tmp_path)
    assert toys.difference(toys.weights(tmp_path), model.state_dict()) < 1e-6
    assert [
        len(toys.column(tmp_path, f"train/{key}"))
        for key in ("critic_loss", "maker_loss", "grad_norm/maker", "lr/maker")
    ] == [8, 4, 4, 8]


@PLAIN
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_several_optimizers_resume_bit_identically(tmp_path, layout, precision):
    options = {"noise": 0.1, "mixed_precision": precision, "enable_ema": True}
    for name, stop in (("unbroken", None), ("broken", 3), ("broken", None)):
        layout.run(duel, tmp_path / name, stop=stop, **options)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")
    assert toys.difference(toys.weights(tmp_path / "broken"), Duel().state_dict()) > 0.01


def test_deepspeed_refuses_several_optimizers_at_the_start(tmp_path, two):
    assert all(
        "cannot run several optimizers" in str(error) for error in two.attempt(duel, tmp_path, deepspeed="zero2")
    )


def test_groups_and_frozen_globs(tmp_path):
    groups = {"head": {"lr": 0.5}, "hid*": {"weight_decay": 0.3}}
    made = toys.trainer(
        tmp_path, optimizer="torch.optim.RMSprop", param_groups=groups, freeze="embed.*", **toys.CONSTANT
    )
    names = made.backend.trainable.names
    found = {
        names[p]: (group["lr"], group["weight_decay"]) for group in made.optimizer.param_groups for p in group["params"]
    }
    assert (found["head.weight"], found["head.bias"], found["hidden.weight"]) == ((0.5, 0.01), (0.5, 0), (0.01, 0.3))
    made.train()
    assert torch.equal(toys.weights(tmp_path)["embed.weight"], toys.Tagger().embed.weight)
    with pytest.raises(SurestepError, match='freeze has "embd", which matches no parameter'):
        toys.trainer(tmp_path, freeze=["embd"])


@pytest.mark.parametrize("name", ["Adafactor", "rmsprop", "torch.optim.adamax:Adamax", "ready"])
def test_any_optimizer_resumes_bit_identically(tmp_path, name):
    for folder, stop in (("unbroken", None), ("broken", 5), ("broken", None)):
        model = toys.Tagger(0.2)
        own = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        options = (
            {"optimizers": (own, torch.optim.lr_scheduler.ExponentialLR(own, 0.9))}
            if name == "ready"
            else {"optimizer": name}
        )
        toys.train(tmp_path / folder, model=model, stop=stop, **options)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_the_direct_kernel_call_gives_the_bits_of_step_and_hooks_still_run(tmp_path, name):
    calls, hooked = [], toys.trainer(tmp_path / "hooked", optimizer=name)
    hooked.optimizer.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    hooked.train()
    toys.train(tmp_path / "direct", optimizer=name)
    toys.assert_same(tmp_path / "hooked", tmp_path / "direct")
    assert len(calls) == 12
