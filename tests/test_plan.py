import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from surestep.plan import Plan, Sizes, eval_steps

sizes = st.lists(st.integers(1, 50), min_size=12, max_size=60)


def steps(lengths, sort, global_batch, batch_size, world, done=0):
    """Two epochs, as {step: {place: examples}} over all ranks."""
    found = {}
    for rank in range(world):
        sizes = Sizes(global_batch, batch_size, 1, False, rank, world)
        plan = Plan(len(lengths), np.array(lengths) if sort else None, sizes, grouped=sort == "grouped")
        for step in plan.steps(done, 2 * plan.steps_per_epoch):
            for micro in step.micro_batches:
                assert micro.place not in found.setdefault(step.number, {})
                found[step.number][micro.place] = list(micro.items)
    return found


@given(sizes, st.sampled_from([False, True, "grouped"]), st.integers(1, 12), st.integers(1, 12), st.integers(2, 5))
def test_a_step_depends_on_neither_the_ranks_nor_where_the_run_began(lengths, sort, global_batch, batch_size, world):
    alone = steps(lengths, sort, global_batch, batch_size, 1)
    assert steps(lengths, sort, global_batch, batch_size, world) == alone
    assert steps(lengths, sort, global_batch, batch_size, world, done=1) == {n: alone[n] for n in alone if n > 1}
    batches = [batch for number in sorted(alone) for batch in alone[number].values()]
    assert max(map(len, batches)) <= batch_size
    seen = [index for batch in batches for index in batch]
    assert sorted(seen[: len(lengths)]) == sorted(seen[len(lengths) :]) == list(range(len(lengths)))


@given(sizes, st.integers(1, 20), st.integers(1, 5))
def test_an_eval_holds_each_example_once_in_equally_many_rounds(lengths, batch_size, world):
    ranks = [list(eval_steps(len(lengths), lengths, batch_size, rank, world)) for rank in range(world)]
    assert len({len(rounds) for rounds in ranks}) == 1
    real = [step.micro_batches[0] for rounds in ranks for step in rounds if step.micro_batches[0].place >= 0]
    assert sorted(index for micro in real for index in micro.items) == list(range(len(lengths)))
