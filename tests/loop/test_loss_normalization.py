"""The first eval tries the loss on halves of a batch."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import research
import toys
from conftest import layouts

class_weights = torch.tensor([0.2, 1.0, 5.0])


def pixels(void=True):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(24, 6, 5, generator=generator), torch.randint(3, (24, 6), generator=generator)
    if void:  # None in the first batch, and nothing else in the last.
        y[4:][torch.rand(20, 6, generator=generator) < torch.rand(20, 1, generator=generator)] = 255
        y[20:] = 255
    return TensorDataset(x, y)


def ignoring(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch[1], ignore_index=255)


def weighted(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch[1], class_weights)


def both(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch[1], class_weights, ignore_index=255)


def each_pair(logits, batch):
    return torch.cdist(logits.flatten(1), logits.flatten(1)).mean()


def scored(work_dir, loss_fn, void=True, **options):
    before = len(toys.messages())
    made = research.trainer(work_dir, loss_fn=loss_fn, val_dataset=pixels(void), eval_batch_size=4, **options)
    figures = [made.evaluate()["loss"] for _ in range(2)]
    return figures[0], [each for each in toys.messages()[before:] if "halves" in each]


@pytest.mark.parametrize("loss,void", [(ignoring, True), (weighted, False), (both, True)])
def test_the_warning_gives_a_batch_weight_that_makes_the_figure_exact(tmp_path, loss, void):
    x, y = pixels(void).tensors
    whole = loss(research.Net()(x), (x, y)).item()
    figure, (warning,) = scored(tmp_path, loss, void)
    assert figure != pytest.approx(whole, 1e-4)
    suggested = eval(re.search(r"batch_weight=(lambda .*\))[.,]", warning)[1])
    assert scored(tmp_path, loss, void, batch_weight=suggested) == (pytest.approx(whole, 1e-5), [])


@layouts("ddp3", "zero3")
def test_on_several_ranks(tmp_path, layout):
    assert "(batch[1] != 255).sum()" in layout.run(scored, tmp_path, ignoring)[0][1][0]


def test_labels_that_batch_fn_voids_and_a_lone_void_batch_are_named(tmp_path):
    def void(batch):
        return batch[0][:, 0], batch[1][:, 0].where(batch[1][:, 0] > 0, 255)

    stock = nn.CrossEntropyLoss(ignore_index=255)
    assert "before batch_fn" in scored(tmp_path, stock, False, batch_fn=void)[1][0]
    data = pixels(False)
    data.tensors[1][10] = 255
    before = len(toys.messages())
    research.trainer(tmp_path, loss_fn=ignoring, eval_batch_size=1).evaluate(data)
    assert "The eval loss is NaN" in "".join(toys.messages()[before:])


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_set_that_is_sorted_by_class_is_tried_too(tmp_path, said, batch_size):
    data = TensorDataset(pixels().tensors[0], (torch.arange(24) // 8)[:, None].expand(24, 6))
    research.trainer(tmp_path, loss_fn=weighted, eval_batch_size=batch_size).evaluate(data)
    assert "class_weights[batch[1]].sum()" in "".join(said)


def test_a_loss_that_couples_examples_is_named(tmp_path):
    assert "couples a batch's examples" in scored(tmp_path, each_pair)[1][0]


def test_a_noisy_loss_raises_no_alarm(tmp_path):
    def noisy(logits, batch):
        return (logits + torch.randn_like(logits)).square().mean()

    def now_and_then(logits, batch):
        return logits.square().mean() * (1 + (torch.rand(()) < 0.5))

    def jitter(examples):
        x, y = torch.utils.data.default_collate(examples)
        return x + torch.randn_like(x), y

    for seed in range(5):
        assert not scored(tmp_path, noisy, seed=seed)[1] and not scored(tmp_path, now_and_then, seed=seed)[1]
    assert not scored(tmp_path, lambda logits, _: logits.square().mean(), collate_fn=jitter)[1]


def test_the_check_leaves_no_trace_in_what_a_loss_collects(tmp_path):
    seen = []

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("examples", torch.zeros(()))

        def forward(self, logits, batch):
            self.examples += len(logits)
            seen.append(len(logits))
            return logits.square().mean()

    scored(tmp_path, loss := Counting())
    assert loss.examples == sum(seen) == 2 * 24
