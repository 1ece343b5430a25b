"""Streams that shard themselves by rank and worker."""

import os
import random
from functools import partial

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import research
import toys
from conftest import layouts
from research import Net
from surestep import Callback, SurestepError

SHARDS = [range(0, 11), range(11, 14), range(14, 19), range(19, 20), range(20, 27), range(27, 29)]
X, Y = research.pairs(29).tensors
OWN = {"stream_sharding": "own", "global_batch_size": 6, "drop_last": False, "max_steps": 14}


class Sharded(IterableDataset):
    by_worker = True

    def indices(self):
        info = get_worker_info() if self.by_worker else None
        mine = SHARDS[int(os.environ.get("RANK", 0)) :: int(os.environ.get("WORLD_SIZE", 1))]
        return [index for shard in (mine[info.id :: info.num_workers] if info else mine) for index in shard]

    def __iter__(self):
        return ((X[index], Y[index], index) for index in self.indices())


class Noisy(Sharded):
    def __iter__(self):
        return ((x + random.random(), y, index) for x, y, index in super().__iter__())


class Stateful(Sharded):
    at = start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for at, index in enumerate(self.indices()[start:], start + 1):
            self.at = at
            yield X[index], Y[index], index

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class ByRankAlone(Sharded):
    by_worker = False


class Unseeded(Sharded):
    def indices(self):
        return random.SystemRandom().sample(range(29), 29)


class ShardedAtRandom(Sharded):
    def __iter__(self):
        return ((x + random.SystemRandom().random(), 0) for x, *_ in super().__iter__())


class CountsItsPasses(Sharded):
    passes = 0

    def indices(self):
        self.passes += 1
        return random.Random(self.passes).sample(found := super().indices(), len(found))


class OwnGenerator(Sharded):
    """Its generator runs on from pass to pass, or gets a seed in each worker."""

    def __init__(self):
        self.rng = random.Random(3)

    def indices(self):
        return self.rng.sample(found := super().indices(), len(found))


def mapped_at_random():
    import datasets

    stream = datasets.Dataset.from_dict({"x": X.tolist(), "y": Y.tolist()}).to_iterable_dataset()
    return stream.map(lambda rows: {"y": [random.randrange(3) for _ in rows["y"]]}, batched=True, batch_size=10)


class Seen(Callback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, trainer):
        real = [micro for micro in trainer.step_runner.step.micro_batches if micro.weights]
        self.steps.append((trainer.train_state["epoch"], [i for micro in real for i in micro.batch[2].tolist()]))


def seen(work_dir, **options):
    research.train(work_dir, train_dataset=Sharded(), callbacks=[noted := Seen()], **OWN | options)
    return noted.steps


def recipe(kind):
    return {"train_dataset": kind()}


@pytest.mark.parametrize("layout,workers", [("ddp3", 2), ("zero2", 0)], indirect=["layout"])
def test_each_example_comes_once_a_pass_and_the_steps_are_a_plain_loops(tmp_path, layout, workers):
    by_rank = layout.run(seen, tmp_path, num_workers=workers)
    steps = [[index for _, mine in step for index in mine] for step in zip(*by_rank, strict=True)]
    first_pass = 1 + [epoch for epoch, _ in by_rank[0]].index(1)
    assert sorted(index for step in steps[:first_pass] for index in step) == list(range(29))
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in steps:
        research.cross_entropy(model(X[step]), (None, Y[step])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    assert toys.difference(toys.weights(tmp_path), model.state_dict()) < 2e-5


@pytest.mark.parametrize(
    "layout,kind,workers", [("ddp", Noisy, 2), ("ddp3", Stateful, 0), ("single", Stateful, 2)], indirect=["layout"]
)
def test_a_resume_is_exact(tmp_path, layout, kind, workers):
    train = partial(layout.run, research.train, recipe=partial(recipe, kind), num_workers=workers, **OWN)
    train(tmp_path / "unbroken")
    pass_ends = next(line["step"] for line in toys.lines(tmp_path / "unbroken") if line["epoch"] == 1)
    for stop in (1, 4, pass_ends, None):
        said = train(tmp_path / "broken", stop=stop)[0][1]
        assert "starts again" not in said and "different examples" not in said
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")


@pytest.mark.parametrize("sharding", ["surestep", "own"])
@pytest.mark.parametrize("kind", [CountsItsPasses, mapped_at_random, OwnGenerator])
def test_a_later_pass_resumes_exactly(tmp_path, kind, sharding):
    if kind is mapped_at_random and (stream := kind()).state_dict() and list(stream) and not list(stream):
        pytest.skip("this release of datasets cannot read a batched map twice")
    options = OWN | {"stream_sharding": sharding, "max_steps": 18, "loss_fn": torch.nn.CrossEntropyLoss()}
    research.train(tmp_path / "unbroken", partial(recipe, kind), **options)
    for stop in (7, 10, 12, None):
        research.train(tmp_path / "broken", partial(recipe, kind), stop, **options)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")


@pytest.mark.parametrize("sharding", ["surestep", "own"])
@pytest.mark.parametrize("stop", [2, 5, 7])
def test_a_stream_that_does_not_repeat_itself_resumes_only_on_the_users_word(tmp_path, sharding, stop):
    train = partial(research.train, tmp_path, **OWN | {"stream_sharding": sharding})
    train(train_dataset=Unseeded(), stop=stop)
    with pytest.raises(SurestepError, match=f"different examples than it did.*resume: step_{stop}"):
        train(train_dataset=Unseeded())
    assert toys.checkpoints(tmp_path) == [f"step_{stop}"]
    assert "different examples" in train(train_dataset=Unseeded(), stop=8, resume=f"step_{stop}")[1]
    stream = Unseeded()
    stream.fingerprint = "the 29 pairs"
    with pytest.raises(SurestepError, match=r"different examples than it did.*resume: step_8"):
        train(train_dataset=stream)
    train(train_dataset=stream, resume="step_8")
    assert toys.status(tmp_path)["status"] == "finished"


def test_what_would_lose_or_repeat_examples_is_refused(tmp_path, two):
    def assert_refused(message, name, kind, **options):
        for error in two.attempt(research.train, tmp_path / name, partial(recipe, kind), **options):
            assert isinstance(error, SurestepError) and message in str(error)

    for name, kind in enumerate((Sharded, Unseeded, ShardedAtRandom)):
        assert_refused("loses 50% of its data", str(name), kind)
    assert_refused("every loader worker the same", "c", ByRankAlone, num_workers=2, **OWN)
    two.run(research.train, tmp_path / "d", partial(recipe, Sharded), stop=2, **OWN)
    with pytest.raises(SurestepError, match="the stream starts again"):
        research.train(tmp_path / "d", partial(recipe, Sharded), **OWN)
    assert (
        "the stream starts again" in research.train(tmp_path / "d", partial(recipe, Sharded), resume="step_2", **OWN)[1]
    )
    with pytest.raises(SurestepError, match="is a map-style dataset"):
        research.trainer(tmp_path, stream_sharding="own")


def seed_worker(worker_id):
    get_worker_info().dataset.rng = random.Random(get_worker_info().seed)


def test_worker_init_fn_gives_each_pass_its_own_order(tmp_path):
    def train(name, stop=None):
        loader = torch.utils.data.DataLoader(OwnGenerator(), 2, num_workers=1, worker_init_fn=seed_worker)
        research.train(tmp_path / name, train_dataset=loader, callbacks=[noted := Seen()], stop=stop, **OWN)
        return [indices for _, indices in noted.steps]

    steps = train("unbroken")
    assert steps[:5] != steps[5:10]
    assert train("broken", 7) + train("broken") == steps


def evaluated(work_dir):
    return research.trainer(work_dir).evaluate(Sharded())["loss"]


@layouts("ddp3")
def test_an_eval_stream_that_shards_itself_is_exact(tmp_path, layout):
    whole = research.cross_entropy(Net()(X), (X, Y)).item()
    assert layout.run(evaluated, tmp_path) == pytest.approx([whole] * 3, 1e-5)


def from_tar_files(folder):
    import webdataset

    files = sorted(map(str, folder.glob("*.tar")))
    stream = webdataset.WebDataset(files, shardshuffle=False, nodesplitter=webdataset.split_by_node)
    stream = stream.decode().to_tuple("cls").map(lambda row: (X[row[0]], Y[row[0]], row[0]))
    research.train(folder / "run", train_dataset=stream, callbacks=[noted := Seen()], num_workers=1, **OWN)
    ends = [epoch for epoch, _ in noted.steps].index(1)
    return [index for _, step in noted.steps[: ends + 1] for index in step]


def test_webdataset(tmp_path, two):
    import webdataset

    for number, shard in enumerate(SHARDS):
        with webdataset.TarWriter(str(tmp_path / f"{number}.tar")) as writer:
            for index in shard:
                writer.write({"__key__": str(index), "cls": index})
    assert sorted(index for mine in two.run(from_tar_files, tmp_path) for index in mine) == list(range(29))
