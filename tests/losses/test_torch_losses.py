from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import research
import toys
from research import Net, assert_follows, plain_loop
from surestep import SurestepError

WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


def with_voids(size):
    x, y = research.pairs(size).tensors
    y[:2], y[4::3] = 255, 255  # The first eval batch has no label at all.
    return TensorDataset(x, y, torch.arange(size))


def as_numbers(size):
    x = research.pairs(size).tensors[0]
    return TensorDataset(x, x[:, :3].softmax(-1))


CASES = {
    "class weights": (lambda: nn.CrossEntropyLoss(WEIGHTS, ignore_index=255, label_smoothing=0.1), with_voids),
    "a sum": (lambda: nn.CrossEntropyLoss(WEIGHTS, ignore_index=255, reduction="sum"), with_voids),
    "a function": (lambda: partial(F.nll_loss, weight=WEIGHTS, ignore_index=255), with_voids),
    "soft labels": (lambda: nn.CrossEntropyLoss(WEIGHTS), as_numbers),
    "elements": (lambda: nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), as_numbers),
    "batchmean": (lambda: nn.KLDivLoss(reduction="batchmean"), as_numbers),
    "rows": (lambda: nn.MultiMarginLoss(weight=WEIGHTS), research.pairs),
}


def recipe(case):
    loss, data = CASES[case]
    return {"loss_fn": loss(), "train_dataset": data(24), "val_dataset": data(11), "eval_strategy": "epoch"}


@pytest.mark.parametrize(
    "layout,case",
    [*(("single", case) for case in CASES), ("ddp3", "class weights"), ("zero2", "a sum")],
    indirect=["layout"],
)
def test_the_result_is_that_of_one_whole_batch(tmp_path, layout, case):
    model, (loss, data, val, _), losses = Net(), recipe(case).values(), []

    def noted(output, batch):
        losses.append(loss(output, batch[1]))
        return losses[-1]

    assert_follows(tmp_path, layout.run, partial(recipe, case), plain_loop(model, data=data, loss=noted))
    assert [value for _, value in toys.column(tmp_path / "broken")] == pytest.approx(
        [each.item() for each in losses], 1e-4
    )
    whole = loss(model(val.tensors[0]), val.tensors[1]).item()
    assert toys.column(tmp_path / "broken", "eval/loss")[-1][1] == pytest.approx(whole, 1e-4)


def soften(batch):
    return batch[0], 0.7 * F.one_hot(batch[1], 3) + 0.1


def test_train_batch_fn_does_not_reach_eval_and_its_soft_labels_are_weighed_as_torch_does(tmp_path):
    model, loss, val = Net(), nn.CrossEntropyLoss(WEIGHTS), research.pairs(11)
    expected = plain_loop(model, loss=lambda output, batch: loss(output, soften(batch)[1]))
    figures, _ = research.train(tmp_path, loss_fn=loss, train_batch_fn=soften, val_dataset=val, eval_strategy="epoch")
    assert toys.difference(toys.weights(tmp_path), expected) < 2e-5
    assert figures["eval/loss"] == pytest.approx(loss(model(val.tensors[0]), val.tensors[1]).item(), 1e-4)


class Siamese(Net):
    def forward(self, *inputs):
        return tuple(Net.forward(self, each) for each in inputs)


def test_a_loss_of_two_outputs(tmp_path):
    x, y = research.pairs().tensors
    model, loss, data = Siamese(), nn.CosineEmbeddingLoss(), TensorDataset(x, x.flip(0), y % 2 * 2 - 1)
    made = research.trainer(tmp_path, model=model, train_dataset=data, loss_fn=loss)
    assert made.evaluate(data)["loss"] == pytest.approx(loss(*model(x, x.flip(0)), data.tensors[2]).item(), 1e-5)


def test_what_cannot_be_meant_is_refused_with_what_to_write(tmp_path):
    column = TensorDataset(torch.zeros(8, 5), torch.zeros(8))
    tokens = TensorDataset(torch.zeros(8, 4, 5), torch.zeros(8, 4, dtype=torch.long))
    for index, (given, words) in enumerate(
        [
            ({"loss_fn": nn.MSELoss(reduction="none")}, r"criterion\(input, target\)\.mean\(\)"),
            ({"loss_fn": nn.CTCLoss()}, "also needs sequence lengths"),
            ({"loss_fn": nn.MSELoss(), "model": Net(outputs=1), "train_dataset": column}, "would broadcast"),
            ({"loss_fn": nn.CrossEntropyLoss(), "train_dataset": tokens}, r"movedim\(-1, 1\)"),
            ({"loss_fn": None}, r"loss_fn=nn\.CrossEntropyLoss\(\)"),
            ({"loss_fn": lambda logits, target: F.cross_entropy(logits, target)}, "`_, target = batch`"),
        ]
    ):
        with pytest.raises(SurestepError, match=words):
            research.train(tmp_path / str(index), **given)
