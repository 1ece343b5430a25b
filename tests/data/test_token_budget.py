"""`batch_tokens`."""

from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import toys
from conftest import layouts
from surestep import Callback, SurestepError
from surestep.data.batching import TokenBudget, split_eval_set
from surestep.data.plan import split_into_micro_batches


def length_of(example):
    return len(example["input_ids"])


BUDGET = {"batch_tokens": 24, "batch_size": 8, "lengths": length_of}


@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(1, 70), st.none() | st.integers(1, 4))
def test_no_other_cut_within_the_budget_has_fewer_parts_or_then_less_padding(lengths, tokens, most):
    def fits(group):
        return len(group) == 1 or (len(group) * max(group) <= tokens and len(group) <= (most or len(group)))

    ordered, count = sorted(lengths, reverse=True), len(lengths)
    cuts = (inner for size in range(count) for inner in combinations(range(1, count), size))
    ways = ([ordered[start:end] for start, end in pairwise([0, *inner, count])] for inner in cuts)
    best = min((len(way), sum(len(each) * each[0] for each in way)) for way in ways if all(map(fits, way)))
    parts = split_into_micro_batches(range(count), lengths, 2, TokenBudget(tokens, most))
    assert (len(parts), sum(part.padded_tokens for part in parts)) == best
    for batches in ([part.items for part in parts], list(split_eval_set(count, lengths, 2, TokenBudget(tokens, most)))):
        assert sorted(index for batch in batches for index in batch) == list(range(count))
        assert all(fits([lengths[index] for index in batch]) for batch in batches)


def shapes_of(work_dir, **options):
    shapes, model = [], toys.Tagger(0.0)
    model.register_forward_pre_hook(lambda _, __, batch: shapes.append(batch["input_ids"].shape), with_kwargs=True)
    toys.train(work_dir, model=model, noisy=False, **options)
    return shapes


def test_the_run_is_that_of_counted_micro_batches_and_none_is_over_the_budget(tmp_path, unbroken, said):
    shapes = shapes_of(tmp_path, **BUDGET)
    assert max(shape.numel() for shape in shapes) <= 24 and len({shape[0] for shape in shapes}) > 2
    toys.assert_close(unbroken(noisy=False), tmp_path)
    assert dict(toys.column(tmp_path, "eval/loss")) == pytest.approx(
        dict(toys.column(unbroken(noisy=False), "eval/loss"))
    )
    assert any("micro-batches of up to 24 tokens and 8 examples" in each for each in said)


@layouts("ddp3", "zero2", "zero3", "fsdp")
def test_any_layout_takes_over_with_the_same_dropout(tmp_path, layout, unbroken):
    toys.train(tmp_path, stop=5, **BUDGET)
    layout.train(tmp_path, **BUDGET)
    toys.assert_close(unbroken(**BUDGET), tmp_path, 1e-4)


def test_bitwise_holds(tmp_path, three, unbroken):
    three.run(toys.train, tmp_path, bitwise=True, **BUDGET)
    assert toys.difference(toys.weights(unbroken(bitwise=True, **BUDGET)), toys.weights(tmp_path)) == 0


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (toys.Tokens()[index] for index in range(48))


@pytest.mark.parametrize("data", [None, Stream()], ids=["set", "stream"])
def test_an_example_over_the_budget_goes_alone_and_is_named(tmp_path, said, data):
    shapes = shapes_of(tmp_path, data=data, val=(), **BUDGET | {"batch_tokens": 9})
    assert {shape[0] for shape in shapes if shape.numel() > 9} == {1}
    assert sum("batch_tokens is 9, but" in each for each in said) == 1


def test_without_batch_size_a_step_has_32_examples_and_a_micro_batch_any_number(tmp_path):
    class Counts(Callback):
        def on_step_end(self, trainer):
            sizes.append(len(trainer.batch["input_ids"]))

    sizes, data = [], toys.Tokens()
    options = {"collate_fn": toys.pad, "lengths": length_of, "log_to": "none", "callbacks": [Counts()]}
    toys.Trainer(toys.Tagger(0.0), data, batch_tokens=1000, work_dir=tmp_path, **options).train()
    assert sizes == [32]
    with pytest.raises(SurestepError, match="gradient_accumulation_steps is 4, but with batch_tokens"):
        toys.Trainer(toys.Tagger(0.0), data, batch_tokens=9, gradient_accumulation_steps=4, work_dir=tmp_path / "b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": None}, "needs each example's length"),
        ({"batch_size": "auto"}, "batch_size auto would find a size itself"),
        ({"data": torch.utils.data.DataLoader(toys.Tokens(), batch_sampler=[[0, 1]])}, "makes its own batches"),
    ],
)
def test_what_it_cannot_go_with_is_refused(tmp_path, options, message):
    with pytest.raises(SurestepError, match=message):
        toys.trainer(tmp_path, **BUDGET | options)


def test_an_eval_set_without_lengths_is_named(tmp_path, said):
    toys.train(tmp_path, **BUDGET | {"lengths": list(map(len, toys.Tokens().rows))})
    assert sum("batch_tokens does not apply to it: its batches have 8" in each for each in said) == 1
