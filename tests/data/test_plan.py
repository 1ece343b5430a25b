from itertools import combinations, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import toys
from conftest import layouts
from surestep.data.batching import split_eval_set
from surestep.data.eval_plan import plan_eval_rounds
from surestep.data.plan import DUMMY, BatchSizes, ShuffledPlan, balance_across_ranks, split_into_micro_batches

sizes = st.lists(st.integers(1, 50), min_size=12, max_size=60)


def steps(lengths, sort, global_batch, batch_size, dp_size, done=0):
    """Two epochs, as {step: {place: examples}} over all ranks."""
    found = {}
    for rank in range(dp_size):
        sizes = BatchSizes(global_batch, batch_size, 1, False, rank, dp_size)
        plan = ShuffledPlan(len(lengths), np.array(lengths) if sort else None, sizes, group_by_length=sort == "grouped")
        for step in plan.steps(range(done + 1, 2 * plan.steps_per_epoch + 1)):
            for micro in step.micro_batches:
                if micro.index == DUMMY:
                    continue
                assert micro.index not in found.setdefault(step.number, {})
                found[step.number][micro.index] = list(micro.items)
    return found


@given(sizes, st.sampled_from([False, True, "grouped"]), st.integers(1, 12), st.integers(1, 12), st.integers(2, 5))
def test_a_step_depends_on_neither_the_ranks_nor_where_the_run_began(lengths, sort, global_batch, batch_size, dp_size):
    alone = steps(lengths, sort, global_batch, batch_size, 1)
    assert steps(lengths, sort, global_batch, batch_size, dp_size) == alone
    assert steps(lengths, sort, global_batch, batch_size, dp_size, done=1) == {n: alone[n] for n in alone if n > 1}
    batches = [batch for number in sorted(alone) for batch in alone[number].values()]
    assert max(map(len, batches)) <= batch_size
    seen = [index for batch in batches for index in batch]
    assert sorted(seen[: len(lengths)]) == sorted(seen[len(lengths) :]) == list(range(len(lengths)))


@given(sizes, st.integers(1, 20), st.integers(1, 5))
def test_an_eval_holds_each_example_once_in_equally_many_rounds(lengths, batch_size, dp_size):
    ranks = [
        list(plan_eval_rounds(split_eval_set(len(lengths), lengths, batch_size, None), rank, dp_size))
        for rank in range(dp_size)
    ]
    assert len({len(rounds) for rounds in ranks}) == 1
    real = [step.micro_batches[0] for rounds in ranks for step in rounds if step.micro_batches[0].index >= 0]
    assert sorted(index for micro in real for index in micro.items) == list(range(len(lengths)))


@given(st.lists(st.integers(1, 50), min_size=1, max_size=11), st.integers(1, 11))
def test_the_cut_pads_no_more_than_any_other_into_as_few_parts(lengths, batch_size):
    parts, ordered = split_into_micro_batches(range(len(lengths)), lengths, batch_size), sorted(lengths, reverse=True)
    assert len(parts) == -(-len(lengths) // batch_size)
    assert all(part.padded_tokens == len(part.items) * max(lengths[index] for index in part.items) for part in parts)
    others = [
        list(pairwise([0, *inner, len(lengths)])) for inner in combinations(range(1, len(lengths)), len(parts) - 1)
    ]
    allowed = [spans for spans in others if all(end - start <= batch_size for start, end in spans)]
    assert sum(part.padded_tokens for part in parts) == min(
        sum(ordered[a] * (b - a) for a, b in spans) for spans in allowed
    )


def test_ranks_get_about_equal_work():
    parts = split_into_micro_batches(range(8), list(range(1, 9)), 1)
    assert [sum(part.padded_tokens for part in balance_across_ranks(parts, rank, 2)) for rank in (0, 1)] == [18, 18]


@layouts("single", "ddp")
def test_without_dropout_sorting_leaves_the_gradient_unchanged(tmp_path, layout):
    one_step = {"noisy": False, "batch_size": 5, "global_batch_size": 24, "max_steps": 1, **toys.CONSTANT}
    sgd = {"optimizer": "sgd", "lr": 1, "weight_decay": 0, "max_grad_norm": 0}  # So the weights move by the gradient.
    layout.train(tmp_path / "sorted", lengths=[len(row) for row in toys.Tokens().rows], **one_step, **sgd)
    toys.train(tmp_path / "drawn", **one_step, **sgd)
    assert toys.difference(toys.weights(tmp_path / "sorted"), toys.weights(tmp_path / "drawn")) < 5e-7
    assert toys.difference(toys.weights(tmp_path / "sorted"), toys.Tagger().state_dict()) > 0.01
    assert toys.column(tmp_path / "sorted", "train/padding")[0][1] < 0.15
