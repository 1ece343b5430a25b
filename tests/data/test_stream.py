import random

import pytest
from torch.utils.data import IterableDataset

import toys
from conftest import layouts
from surestep import Callback, SurestepError
from toys import Tokens, assert_same


class Stream(IterableDataset):
    """Three shards of uneven size, 43 examples in all, shuffled with the global generator."""

    def __init__(self):
        self.data, self.read = Tokens(43, noisy=True), 0

    def __iter__(self):
        for shard in (range(30), range(30, 31), range(31, 43)):
            for index in random.sample(shard, len(shard)):
                yield self.data[index]


class Stateful(Stream):
    at = 0

    def __iter__(self):
        while self.at < 43:
            self.at, self.read = self.at + 1, self.read + 1
            yield self.data[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("kind", [Stream, Stateful])
@layouts("single", "ddp")
def test_a_stream_stopped_in_its_second_pass_ends_the_same(tmp_path, layout, kind):
    """A pass is 6 steps, the last one short."""
    options = {"drop_last": False, "max_steps": 15, "val": Stream()}
    layout.train(tmp_path / "unbroken", data=kind(), **options)
    for stop in (5, 6, 8, None):
        layout.train(tmp_path / "broken", data=kind(), stop=stop, num_workers=2 * (stop == 8), **options)
    assert_same(tmp_path / "unbroken", tmp_path / "broken")
    assert [step for step, _ in toys.column(tmp_path / "broken", "eval/loss")] == [6, 12, 15]
    toys.train(tmp_path / "single", data=kind(), **options)
    toys.assert_close(tmp_path / "single", tmp_path / "broken")


def test_a_streams_own_state_spares_reading_it_again(tmp_path):
    toys.train(tmp_path, data=Stateful(), max_steps=10, stop=9)
    toys.train(tmp_path, data=(data := Stateful()), max_steps=10)
    assert data.read == 8


def seen_in_one_pass(work_dir, **options):
    seen = []

    class Note(Callback):
        def on_step_end(self, trainer):
            seen.extend(
                index
                for micro in trainer.step_runner.step.micro_batches
                if micro.weights
                for index in micro.batch["index"].tolist()
            )

    toys.train(work_dir, data=Stream(), drop_last=False, max_steps=6, num_workers=2, callbacks=[Note()], **options)
    return seen


@layouts("single", "ddp")
def test_ranks_and_workers_share_a_pass_with_no_duplicate(tmp_path, layout):
    assert sorted(index for seen in layout.run(seen_in_one_pass, tmp_path) for index in seen) == list(range(43))


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_datasets_stream_resumes_also_with_a_shuffle_buffer(tmp_path, shuffled):
    import datasets

    def train(name, stop=None):
        stream = datasets.Dataset.from_dict({"index": list(range(43))}).to_iterable_dataset(3)
        stream = stream.shuffle(seed=1, buffer_size=10) if shuffled else stream
        toys.train(
            tmp_path / name,
            data=stream,
            val=(),
            stop=stop,
            collate_fn=lambda rows: toys.pad([Tokens()[row["index"]] for row in rows]),
        )

    train("unbroken")
    for stop in (3, 5, 7, None):
        train("broken", stop)
    assert_same(tmp_path / "unbroken", tmp_path / "broken")


def test_a_stream_needs_max_steps_and_must_start_again(tmp_path):
    with pytest.raises(SurestepError, match="Set max_steps"):
        toys.trainer(tmp_path, data=Stream(), max_steps=None)
    with pytest.raises(SurestepError, match="Pass 2 over the stream gave 0 examples"):
        toys.train(tmp_path, data=iter(Stream()))
