from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import toys
from surestep import Callback, SurestepError, Trainer
from toys import CONSTANT, Tagger, Tokens, column, difference, plain_loop, weights


def test_weights_equal_a_plain_torch_loop_bit_for_bit(tmp_path):
    reference = Tagger()
    losses = plain_loop(reference, Tokens(), 14, 8, clip=0, factor=lambda s: s / 2 if s < 2 else (14 - s) / 12)
    toys.train(tmp_path, noisy=False, batch_size=8, max_steps=14, max_grad_norm=0)
    assert difference(weights(tmp_path), reference.state_dict()) == 0
    assert [loss for _, loss in column(tmp_path)] == pytest.approx(losses, abs=1e-12)


@pytest.mark.parametrize("clip", [0.1, 0])
def test_uneven_micro_batches_give_the_plain_loops_weights_in_every_layout(tmp_path, layout, clip):
    reference = Tagger()
    losses = plain_loop(reference, Tokens(), 12, 8, clip=clip)
    layout.train(tmp_path, noisy=False, batch_size=3, max_grad_norm=clip, **CONSTANT)
    assert difference(weights(tmp_path), reference.state_dict()) < 1e-5
    assert [loss for _, loss in column(tmp_path)] == pytest.approx(losses, abs=1e-5)


class ThreeAndThreeHundred:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        ids = torch.arange(1, 301 if index else 4)
        return {"input_ids": ids, "labels": ids % 7, "noise": 0.0, "index": index}


def test_3_and_300_labels_give_the_gradient_of_one_batch_that_holds_both(tmp_path, layout):
    model, data = Tagger(), ThreeAndThreeHundred()
    model(**toys.pad([data[0], data[1]]))["loss"].backward()
    expected = {name: parameter - parameter.grad for name, parameter in model.named_parameters()}
    sgd = {"optimizer": "sgd", "lr": 1, "weight_decay": 0, "max_grad_norm": 0, **CONSTANT}
    layout.train(tmp_path, data=data, noisy=False, batch_size=1, global_batch_size=2, max_steps=1, **sgd)
    assert difference(weights(tmp_path), expected) < 1e-6
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
    assert column(tmp_path, "train/grad_norm") == [(1, pytest.approx(norm, rel=1e-5))]


def test_a_short_last_step_is_the_mean_of_what_it_holds(tmp_path, layout):
    reference = Tagger()
    plain_loop(reference, Tokens(10), 6, 4)
    layout.train(tmp_path, data=Tokens(10), noisy=False, global_batch_size=4, drop_last=False, max_steps=6, **CONSTANT)
    assert difference(weights(tmp_path), reference.state_dict()) < 1e-5


def test_micro_batches_and_steps_without_labels_add_nothing(tmp_path, layout):
    """With two labelled examples in 48, most steps have none, and the rest have one rank without."""
    data = Tokens(unlabelled=set(range(48)) - {5, 20})
    layout.train(tmp_path / "parts", data=data, noisy=False, batch_size=1)
    toys.train(tmp_path / "whole", data=data, noisy=False, batch_size=8)
    toys.assert_close(tmp_path / "parts", tmp_path / "whole")
    assert 2 <= len(column(tmp_path / "parts")) <= 4
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "parts").values())


def test_dropout_and_augmentation_do_not_depend_on_the_layout(tmp_path, layout, unbroken):
    expected = unbroken(enable_ema=True)
    layout.train(tmp_path / "other", enable_ema=True)
    toys.assert_close(expected, tmp_path / "other")
    for name in ("best", "final/raw"):
        assert difference(weights(expected, name), weights(tmp_path / "other", name)) < 1e-5


class Strict(Tagger):
    def forward(self, input_ids, labels, noise, index):
        assert input_ids.dtype == labels.dtype == torch.int64
        assert all(input_ids[row, 0] == Tokens().rows[i][0] for row, i in enumerate(index) if self.training)
        output = super().forward(input_ids, labels, noise, index)
        return {**output, "bits": torch.finfo(output["logits"].dtype).bits}


def test_token_ids_stay_integers_under_bf16(tmp_path, layout):
    assert max(row[0] for row in Tokens().rows) > 256
    layout.train(tmp_path, model=Strict(), mixed_precision="bf16", max_steps=24)
    assert {bits for _, bits in column(tmp_path, "train/bits")} == {16}
    assert column(tmp_path)[-1][1] < column(tmp_path)[0][1]
    assert weights(tmp_path)["head.weight"].dtype == torch.float32


def test_fp16_scales_its_loss_and_follows_fp32(tmp_path):
    toys.train(tmp_path / "full", noisy=False)
    half = toys.trainer(tmp_path / "half", model=Strict(), noisy=False, mixed_precision="fp16")
    assert half.train()["train/bits"] == 16
    assert half.accelerator.scaler.get_scale() > 1000
    assert column(tmp_path / "half")[-1][1] == pytest.approx(column(tmp_path / "full")[-1][1], abs=0.1)


def test_the_17_options_go_by_position(tmp_path):
    values = (
        4,
        0.2,
        1e-3,
        0.5,
        0,
        "cosine",
        True,
        2,
        "none",
        tmp_path / "run",
        tmp_path / "tb",
        "step",
        7,
        1,
        "step",
        9,
        2,
    )
    made = Trainer(Tagger(), Tokens(), Tokens(11), *values, collate_fn=toys.pad)
    made.train()
    assert (made.config.weight_decay, made.config.lr_scheduler, made.train_state) == (
        0.2,
        "cosine",
        {"step": 24, "epoch": 2},
    )
    assert toys.checkpoints(tmp_path / "run") == ["step_21", "step_24"]
    assert [step for step, _ in column(tmp_path / "run", "eval/loss")] == [9, 18, 24]
    assert made.eval_loop() == {"loss": column(tmp_path / "run", "eval/loss")[2][1]}


def test_a_stock_classifier_needs_no_wrapper(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(64, 5)
    data = TensorDataset(x, (x[:, 0] > 0).long())
    made = Trainer(
        nn.Linear(5, 2), data, data, lr=0.1, num_epoch=5, work_dir=tmp_path, log_to="none",
        loss_fn=lambda output, batch: F.cross_entropy(output, batch[1]),
    )  # fmt: skip
    assert made.train()["eval/loss"] == pytest.approx(F.cross_entropy(made.model(x), data.tensors[1]).item())
    assert made.figures["eval/loss"] < 0.3


def test_a_set_smaller_than_one_step_is_an_error(tmp_path):
    with pytest.raises(SurestepError, match=r"5 examples, fewer than the 8 that one step needs.*drop_last"):
        toys.trainer(tmp_path, data=Tokens(5))


class Spy(Callback):
    def __init__(self):
        self.seen = []
        for hook in dir(Callback):
            if hook.startswith("on_"):
                setattr(self, hook, lambda trainer, *_, hook=hook: self.seen.append(hook[3:]))


def test_hooks_run_in_the_documented_order(tmp_path):
    spy = Spy()
    made = toys.trainer(tmp_path, data=Tokens(8), max_steps=1, callbacks=[spy])
    made.train()
    assert spy.seen == [
        "setup", "train_start", "epoch_start", "step_start", "before_update", "step_end", "eval_start", "eval_end",
        "log", "epoch_end", "save", "train_end",
    ]  # fmt: skip
    assert made.output["logits"].shape[:2] == made.batch["input_ids"].shape


def test_a_misspelt_hook_is_an_error(tmp_path):
    class Typo(Callback):
        def on_step_ended(self, trainer): ...

    with pytest.raises(SurestepError, match='Did you mean "on_step_end"'):
        toys.trainer(tmp_path, callbacks=[Typo()])


def test_the_banner_and_last_line_say_what_runs_and_where_it_ends(tmp_path, said):
    toys.train(tmp_path, stop=5)
    toys.train(tmp_path)
    banner = [message for message in said if message.startswith("surestep run")][-1]
    for fact in ("48 for training", "12 (6 per epoch)", "global batch  8", "4,311", "fp32", "1 process", "step_5"):
        assert fact in banner
    assert str(tmp_path / "final") in said[-1]


class Doubling(Trainer):
    def train_step(self, step):
        for batch in self.micro_batches(step):
            loss = self.model_wrapped(**batch)["loss"]
            self.backward({"loss": 2 * loss, "plain": loss})
        self.update()


def train_doubled(work_dir, **options):
    settings = {"batch_size": 3, "global_batch_size": 8, "max_steps": 12, "log_step": 1, "log_to": "none"}
    Doubling(Tagger(), Tokens(), collate_fn=toys.pad, work_dir=work_dir, lr=0.05, **settings, **options).train()


def test_train_step_can_be_overridden(tmp_path, layout):
    sgd = {"optimizer": "sgd", "weight_decay": 0, "max_grad_norm": 0, **CONSTANT}
    layout.run(train_doubled, tmp_path / "own", **sgd)
    toys.train(tmp_path / "usual", noisy=False, lr=0.1, **sgd)
    assert difference(weights(tmp_path / "own"), weights(tmp_path / "usual")) < 1e-6
    assert column(tmp_path / "own", "train/plain")[-1] == pytest.approx(column(tmp_path / "usual")[-1])


def test_nested_batches_with_other_fields_and_a_hook_to_reshape_them(tmp_path):
    class Model(nn.Linear):
        def forward(self, x, about):
            assert about["path"][0] == Path("a") and about["none"][0] is None and about["ids"].shape == (8, 2)
            return super().forward(x).square().mean()

    rows = [{"inputs": (torch.ones(2), [1.0]), "about": {"path": Path("a"), "none": None, "ids": [1, 2]}}] * 8
    model = Model(3, 1)
    expected = nn.Linear.forward(model, torch.ones(3)).square().item()

    def joined(batch):
        return {"x": torch.cat(batch["inputs"], 1), "about": batch["about"]}

    figures = Trainer(model, rows, rows, batch_fn=joined, lr=0, work_dir=tmp_path, log_to="none").train()
    assert figures["train/loss"] == figures["eval/loss"] == pytest.approx(expected)
