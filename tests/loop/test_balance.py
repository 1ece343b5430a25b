"""Steps whose micro-batches do not deal evenly among the ranks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import toys
from surestep.data.plan import BatchSizes
from surestep.loop.balance import even_batch_size, wasted_share


class Counts(toys.Tagger):
    def __init__(self):
        super().__init__(0.2)
        self.sizes = []

    def forward(self, input_ids, labels, noise, index):
        self.sizes.append(len(index))
        return super().forward(input_ids, labels, noise, index)


def sizes_in_a_step(work_dir, **options):
    toys.messages()
    toys.train(work_dir, model=(model := Counts()), val=(), max_steps=2, global_batch_size=24, **options)
    return model.sizes[: len(model.sizes) // 2], [text for text in toys.messages() if "surestep run in" in text][-1]


@pytest.mark.parametrize("deepspeed", [None, "zero3"])
def test_a_filler_is_as_small_as_the_smallest_real_micro_batch(tmp_path, three, deepspeed):
    results = three.run(sizes_in_a_step, tmp_path / "three", batch_size=7, deepspeed=deepspeed)
    assert [sizes for sizes, _ in results] == [[7, 3]] * 3
    assert "about 20% of their time, so set batch_size to 4" in results[0][1]
    sizes_in_a_step(tmp_path / "one", batch_size=7)
    toys.assert_close(tmp_path / "one", tmp_path / "three")


def test_an_even_step_gets_no_warning(tmp_path, three):
    assert "warning" not in three.run(sizes_in_a_step, tmp_path, batch_size=4)[0][1]


def test_a_filler_without_labels_is_not_used(tmp_path, three):
    data = toys.Tokens(unlabelled=set(range(48)) - {3, 9, 20, 33, 41})
    options = {"data": data, "global_batch_size": 7, "batch_size": 2, "noisy": False}
    three.run(toys.train, tmp_path / "three", **options)
    toys.train(tmp_path / "one", **options)
    toys.assert_close(tmp_path / "one", tmp_path / "three")
    assert all(tensor.isfinite().all() for tensor in toys.weights(tmp_path / "three").values())


def test_waste_worked_out_on_paper():
    assert wasted_share(BatchSizes(256, 31, 0, True, 0, 8)) == 1 - 32 / (31 + 8)
    assert wasted_share(BatchSizes(24, 8, 0, True, 0, 2)) == 1 - 12 / 16
    assert wasted_share(BatchSizes(8, 8, 0, True, 0, 4)) == 3 / 4
    assert wasted_share(BatchSizes(32, 15, 0, True, 0, 1)) == 0


@given(st.integers(1, 40), st.integers(1, 40), st.integers(2, 8))
def test_the_even_size_fits_and_needs_no_more_rounds(per_rank, most, world):
    even = BatchSizes(per_rank * world, even_batch_size(per_rank * world, most, world), 0, True, 0, world)
    assert even.batch_size <= most and even.accumulation == -(-per_rank // most)
    assert even.batch_size * even.accumulation - per_rank < even.accumulation


def test_pinning_leaves_alone_what_cannot_be_pinned():
    from surestep.data.containers import pin_batch

    batch = {"elsewhere": torch.empty(2, device="meta"), "sparse": torch.ones(2).to_sparse()}
    assert all(pin_batch(batch)[key] is batch[key] for key in batch)
