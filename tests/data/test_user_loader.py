import multiprocessing
import random
from functools import partial

import pytest
import torch
from torch.utils import data

import research
import toys
from conftest import layouts
from surestep import Callback, SurestepError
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


# worker_init_fn


class OpenedByWorker:
    """It can be read only once `worker_init_fn` has given it a generator."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.full((5,), self.rng.random()), index % 3


def open_in_worker(worker_id):
    info = data.get_worker_info()
    info.dataset.rng = random.Random(info.seed)


class Inputs(Callback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, trainer):
        self.steps.append([batch[0][:, 0].tolist() for batch in trainer.runtime.step_batches()])


def test_worker_init_fn_is_called_with_the_users_dataset(tmp_path):
    def train(name, workers, stop=None):
        train_set, val_set = (
            data.DataLoader(OpenedByWorker(), 2, num_workers=workers, worker_init_fn=open_in_worker) for _ in "ab"
        )
        options = {"val_dataset": val_set, "eval_strategy": "step", "eval_step": 6, "max_steps": 6}
        research.train(tmp_path / name, train_dataset=train_set, callbacks=[inputs := Inputs()], stop=stop, **options)
        return inputs.steps

    children = set(multiprocessing.active_children())
    steps = train("unbroken", 2)
    assert set(multiprocessing.active_children()) <= children  # Also after a worker has failed to hash the examples.
    assert len({draw for step in steps for batch in step for draw in batch}) == 48
    assert train("broken", 1, stop=4) + train("broken", 2) == steps
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")


# A batch sampler whose len() is only an estimate


class Estimated:
    """It cuts one list, which it shuffles again in each epoch, into another number of batches each time."""

    def __init__(self, length):
        self.length, self.indices, self.epoch = length, list(range(24)), 0

    def __len__(self):
        return self.length

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.indices)
        size = (4, 3, 5)[(self.epoch - 1) % 3]
        return (self.indices[start : start + size] for start in range(0, 24, size))


def estimated(length):
    loader = data.DataLoader(research.pairs(), batch_sampler=Estimated(length))
    return {"train_dataset": loader, "batch_size": 1, "max_steps": None, "num_epoch": 3, "drop_last": False}


@pytest.mark.parametrize(
    ("layout", "length", "per_step"), [("single", 2, 1), ("single", 6, 1), ("ddp", 11, 2)], indirect=["layout"]
)
def test_every_batch_is_trained_on_whatever_len_says(tmp_path, layout, length, per_step):
    model, pairs, sampler, ends = research.Net(), research.pairs(), Estimated(length), [0]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(3):
        batches = list(sampler)
        starts = range(0, len(batches), per_step)
        ends.append(ends[-1] + len(starts))
        for start in starts:
            batch = pairs[[index for indices in batches[start : start + per_step] for index in indices]]
            research.cross_entropy(model(batch[0]), batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    recipe = partial(estimated, length)
    research.assert_follows(tmp_path, layout.run, recipe, model.state_dict(), stops=(8,), global_batch_size=per_step)
    assert [line["step"] for line in toys.lines(tmp_path / "broken") if line["epoch"] % 1 == 0] == ends[1:]


def test_batches_that_a_hook_adds_or_removes_are_spread_over_the_planned_steps(tmp_path):
    sampler = data.BatchSampler(range(24), 4, False)
    seen = []

    class Resizable:
        __len__, __iter__ = sampler.__len__, sampler.__iter__

    class Resize(Callback):
        def on_epoch_start(self, trainer):
            sampler.batch_size = (4, 3, 8)[len(seen)]
            seen.append([])

        def on_step_end(self, trainer):
            seen[-1] += [value for batch in trainer.runtime.step_batches() for value in batch.tolist()]

    loader = data.DataLoader(torch.arange(24), batch_sampler=Resizable())
    options = {"batch_size": 1, "global_batch_size": 1, "max_steps": 18, "loss_fn": None, "model": toys.Echo()}
    research.train(tmp_path, train_dataset=loader, callbacks=[Resize()], **options)
    assert seen == [list(range(24))] * 3


# Keys that only some examples have


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("kind", ["dataset", "loader", "transformers"])
def test_a_key_that_only_some_examples_have_is_refused(tmp_path, kind, row):
    examples = [{"x": torch.ones(5)} for _ in range(8)]
    examples[row]["label"] = 1
    options = {"train_dataset": data.DataLoader(examples, 2) if kind == "loader" else examples, "shuffle": False}
    if kind == "transformers":
        from transformers.data.data_collator import default_data_collator

        options["collate_fn"] = default_data_collator
    with pytest.raises(SurestepError, match='Only some examples have the key "label"'):
        research.train(tmp_path, loss_fn=lambda output, batch: output.mean(), **options)
