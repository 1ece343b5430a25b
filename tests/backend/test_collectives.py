"""Forward passes that reach across the ranks, against one process with the whole batch."""

import pytest
import torch
import torch.nn.functional as F

import research
import toys
from conftest import layouts
from research import Net, assert_follows, plain_loop
from surestep import SurestepError, gather_rows


def contrastive(output, batch):
    others, start = gather_rows(output[:, 3:])
    return F.cross_entropy(output[:, :3] @ others.T, start + torch.arange(len(output)))


def two_towers():
    return {
        "model": Net(outputs=6),
        "loss_fn": contrastive,
        "val_dataset": research.pairs(17),
        "eval_strategy": "epoch",
    }


@pytest.mark.parametrize("layout,batch_size", [("ddp3", 3), ("ddp3", 4), ("zero2", 5)], indirect=["layout"])
def test_gather_rows_with_uneven_batches_and_fillers(tmp_path, layout, batch_size):
    model = Net(outputs=6)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)  # Adam would blow up the gradient of a bias that cancels out.
    expected = plain_loop(model, [optimizer], loss=contrastive)
    assert_follows(tmp_path, layout.run, two_towers, expected, batch_size=batch_size, optimizer="sgd", lr=0.1)
    rounds = research.pairs(17).tensors[0].split(batch_size * layout.world)
    whole = sum(contrastive(model(x), None).item() * len(x) for x in rounds) / 17
    assert toys.column(tmp_path / "broken", "eval/loss")[-1][1] == pytest.approx(whole, 1e-4)


def with_batchnorm():
    return {"model": Net(norm=True), "sync_batchnorm": True}


@pytest.mark.parametrize("layout,batch_size", [("ddp3", 3), ("ddp3", 7), ("zero2", 4)], indirect=["layout"])
def test_sync_batchnorm_with_uneven_batches_and_fillers(tmp_path, layout, batch_size):
    assert_follows(tmp_path, layout.run, with_batchnorm, plain_loop(Net(norm=True)), batch_size=batch_size)


@layouts("single")
def test_sync_batchnorm_needs_such_a_layer(tmp_path, layout):
    with pytest.raises(SurestepError, match="no BatchNorm layer"):
        research.trainer(tmp_path, sync_batchnorm=True)
