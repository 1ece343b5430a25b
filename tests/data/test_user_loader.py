import random

import pytest
import torch
from torch.utils import data

import toys
from conftest import layouts
from surestep import SurestepError
from toys import CONSTANT, Tagger, Tokens, pad


class UnevenBatches:
    def __len__(self):
        return 12

    def __iter__(self):
        order = random.sample(range(48), 48)
        return (order[start : start + 1 + start % 3] for start in range(0, 48, 4))


LOADERS = {
    "shuffled": lambda: data.DataLoader(Tokens(noisy=True), 4, True, collate_fn=pad),
    "weighted": lambda: data.DataLoader(
        Tokens(noisy=True),
        4,
        sampler=data.WeightedRandomSampler(range(1, 49), 30, generator=torch.Generator()),
        collate_fn=pad,
    ),
    "batches": lambda: data.DataLoader(Tokens(noisy=True), batch_sampler=UnevenBatches(), collate_fn=pad),
}


def train_with(work_dir, kind, stop=None, **options):
    from surestep import Trainer

    val = data.DataLoader(Tokens(11), 3, collate_fn=pad)
    settings = {"global_batch_size": 2 if kind == "batches" else 8, "max_steps": 10, "log_step": 1, "log_to": "none"}
    Trainer(
        Tagger(0.2), LOADERS[kind](), val, work_dir=work_dir, callbacks=[toys.StopAt(stop)], **settings, **options
    ).train()


@layouts("single", "ddp")
@pytest.mark.parametrize("kind", LOADERS)
def test_a_users_loader_keeps_the_promises(tmp_path, layout, kind, said):
    train_with(tmp_path / "single", kind)
    assert any("orders the examples by `seed`" in message or "Your sampler decides" in message for message in said)
    for name, stop in (("unbroken", None), ("broken", 7), ("broken", None)):
        layout.run(train_with, tmp_path / name, kind, stop)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")
    toys.assert_close(tmp_path / "single", tmp_path / "broken")


def test_the_samplers_order_is_the_one_trained_on(tmp_path):
    made = toys.trainer(tmp_path, sampler=range(47, 7, -1), batch_size=8, max_steps=7, **CONSTANT)
    made.train()
    assert made.batch["index"].tolist() == list(range(39, 31, -1))


def test_an_eval_loaders_subset_is_honoured(tmp_path):
    loader = data.DataLoader(torch.arange(10.0), 2, sampler=data.SubsetRandomSampler([1, 2, 9]))
    assert toys.trainer(tmp_path, model=toys.Echo()).evaluate(loader) == {"loss": 4}


def test_a_sampler_that_shards_is_refused(tmp_path):
    with pytest.raises(SurestepError, match="leave out any DistributedSampler"):
        toys.trainer(tmp_path, sampler=data.DistributedSampler(Tokens(), 2, 0))
