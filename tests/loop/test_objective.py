import pytest
import torch
from torch import nn

import research
import toys
from conftest import layouts
from surestep import SurestepError, Trainer
from toys import CONSTANT, column, difference, weights

SGD = {"optimizer": "sgd", "lr": 1, "weight_decay": 0, "max_grad_norm": 0, "log_to": "none", "log_step": 1, **CONSTANT}


class TwoLosses(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))

    def forward(self, x, marked):
        return {"all_loss": (self.a.sum() * x).mean(), "marked_loss": (self.b.sum() * x)[marked].mean(), "x": x.mean()}


ROWS = [{"x": float(i), "marked": i in (1, 6), "note": f"row {i}"} for i in range(8)]


def by_key(batch):
    return {"all_loss": len(batch["x"]), "marked_loss": batch["marked"].sum()}


def train_two_losses(work_dir, **options):
    settings = {"batch_size": 1, "global_batch_size": 8, "loss_weights": {"marked_loss": 0.5}, **SGD, **options}
    Trainer(TwoLosses(), ROWS, ROWS, work_dir=work_dir, batch_weight=by_key, **settings).train()


@layouts("single", "ddp", "zero2", "fsdp")
def test_each_loss_is_the_mean_over_its_own_weights(tmp_path, layout):
    """Most micro-batches have no marked row, so that their marked_loss is NaN."""
    layout.run(train_two_losses, tmp_path)
    assert difference(weights(tmp_path), {"a": torch.full((3,), 1 - 3.5), "b": torch.full((3,), 1 - 0.5 * 3.5)}) < 1e-6
    line = toys.lines(tmp_path)[0]
    assert [line[f"train/{key}"] for key in ("loss", "all_loss", "marked_loss", "x")] == [15.75, 10.5, 10.5, 3.5]


def test_keys_that_forward_does_not_take_are_dropped_with_one_line(tmp_path, said):
    train_two_losses(tmp_path)
    assert sum("does not take note" in message for message in said) == 1


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        (lambda y: y, {}, r"tensor of shape \(8, 1\).*loss_fn"),
        (lambda y: {"logits": y}, {}, 'no "loss" or'),
        (lambda y: {"loss": y}, {}, "Return its mean"),
        (lambda y: {"loss": y.mean().item()}, {}, r"not \.item\(\)"),
        (lambda y: {"kl_loss": y.mean()}, {"loss_weights": {"kl": 1}}, 'names "kl"'),
    ],
)
def test_an_output_that_is_no_loss_is_explained(tmp_path, output, options, message):
    class Model(nn.Linear):
        def forward(self, x):
            return output(super().forward(x))

    with pytest.raises(SurestepError, match=message):
        Trainer(Model(1, 1), torch.ones(8, 1), work_dir=tmp_path, log_to="none", **options).train()


@pytest.mark.slow
def test_a_causal_models_labels_are_counted_after_the_shift(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    def collate(rows):
        batch = toys.pad(rows)
        return {
            "input_ids": batch["input_ids"],
            "labels": batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100),
        }

    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=301, n_embd=8, n_layer=1, n_head=1, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    )
    data = toys.Tokens(8)
    expected = model(**collate([data[i] for i in range(8)])).loss.item()
    toys.train(tmp_path, model=model, data=data, collate_fn=collate, batch_size=1, max_steps=1)
    assert column(tmp_path) == [(1, pytest.approx(expected, abs=1e-6))]


def test_a_parameter_that_nothing_would_train_is_refused(tmp_path):
    scale = torch.nn.Parameter(torch.ones(3))

    def scaled(logits, batch):
        return research.cross_entropy(logits * scale, batch)

    with pytest.raises(SurestepError, match=r"parameters of shape \[3\] that would be neither trained nor saved"):
        research.train(tmp_path, loss_fn=scaled)
    scale.requires_grad_(False)
    research.train(tmp_path, loss_fn=scaled)
    assert toys.difference(toys.weights(tmp_path), research.plain_loop(research.Net())) < 2e-5


def test_a_parameter_with_an_optimizer_of_its_own_is_left_to_that(tmp_path):
    scale = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([scale], 0.1)

    class StepScale(toys.Callback):
        def on_step_end(self, trainer):
            optimizer.step()
            optimizer.zero_grad()

    research.train(
        tmp_path, loss_fn=lambda logits, batch: research.cross_entropy(logits * scale, batch), callbacks=[StepScale()]
    )
    assert (scale != 1).all()


def test_a_parameter_of_the_loss_that_your_optimizer_lacks_is_refused(tmp_path):
    class Scaled(torch.nn.Linear):
        def forward(self, logits, batch):
            return research.cross_entropy(super().forward(logits), batch)

    model = research.Net()
    with pytest.raises(SurestepError, match=r"loss_fn\.weight.* is in no optimizer"):
        research.trainer(tmp_path, model=model, loss_fn=Scaled(3, 3), optimizers=torch.optim.Adam(model.parameters()))
