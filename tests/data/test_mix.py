"""Mix, from Python. tests/tasks/test_mixed_files.py has the command line."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

import research
import toys
from conftest import layouts
from surestep import Mix, SurestepError
from surestep.data.mix_plan import MixedPlan, fill_slots
from surestep.data.plan import BatchSizes

WEIGHTS = {"large": 2, "small": 1, "tiny": 1}
SIZES = {"large": 17, "small": 5, "tiny": 2}


def sets():
    return {name: research.pairs(size) for name, size in SIZES.items()}


@given(
    parts=st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 100)), min_size=1, max_size=4),
    seed=st.integers(0, 99),
    start=st.integers(0, 300),
)
def test_every_stretch_has_the_shares_and_no_set_repeats_before_its_end(parts, seed, start):
    mix = Mix({str(number): range(size) for number, (size, _) in enumerate(parts)}, [weight for _, weight in parts])
    indices = fill_slots(mix, seed, 0, 400, shuffle=True)
    assert fill_slots(mix, seed, start, 50, shuffle=True).tolist() == indices[start : start + 50].tolist()
    owners = np.searchsorted(mix.cumulative_sizes, indices, "right")
    for number, ((size, _), share) in enumerate(zip(parts, mix.shares.values(), strict=True)):
        assert abs((owners[start : start + 16] == number).sum() - 16 * share) < 2.5
        assert np.abs((owners == number).cumsum() - np.arange(1, 401) * share).max() < 2.5
        own = indices[owners == number]
        assert all(len(set(one := own[at : at + size])) == len(one) for at in range(0, len(own), size))


class Marked:
    """Each example says which it is."""

    def __init__(self, name):
        self.name, self.pairs = name, research.pairs(SIZES[name])

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        return *self.pairs[index], list(SIZES).index(self.name), index


def seen_in(work_dir, weights, **options):
    """Each step's examples, as the loss got them."""
    batches = []

    def loss(logits, batch):
        batches.append(batch)
        return research.cross_entropy(logits, batch)

    mix = Mix({name: Marked(name) for name in SIZES}, weights)
    said = research.train(work_dir, train_dataset=mix, loss_fn=loss, batch_size=8, **options)[1]
    return batches, said


def names_in(batches):
    return Counter(list(SIZES)[number] for batch in batches for number in batch[2].tolist())


def test_without_weights_an_epoch_is_one_pass_over_each(tmp_path):
    batches, _ = seen_in(tmp_path, None)
    for epoch in (batches[:3], batches[3:6], batches[6:]):
        examples = {pair for batch in epoch for pair in zip(batch[2].tolist(), batch[3].tolist(), strict=True)}
        assert len(examples) == 24 and names_in(epoch) == SIZES


def test_the_banner_gives_the_passes_that_are_then_made(tmp_path):
    batches, said = seen_in(tmp_path, WEIGHTS)
    assert all(names_in([batch]) == {"large": 4, "small": 2, "tiny": 2} for batch in batches)
    assert "large: 50.0% of the examples; 2.12 passes over 17" in said
    assert "tiny: 25.0% of the examples; 9.00 passes over 2" in said


def test_a_limit_on_examples_keeps_the_shares_and_a_weight_of_0_is_never_read(tmp_path):
    batches, _ = seen_in(tmp_path, [3, 1, 0], max_examples=8)
    assert names_in(batches) == {"large": 54, "small": 18}


def test_grouping_by_length_keeps_each_steps_shares_and_makes_no_copies():
    mix, sizes = Mix({"few": range(20), "many": range(5000)}, [1, 1]), BatchSizes(8, 8, 42, True, 0, 1)
    lengths = np.random.RandomState(0).randint(1, 200, len(mix))
    steps, plain = (
        MixedPlan(mix, lengths, sizes, group_by_length=grouped, shuffle=True).order(0).reshape(-1, 8)
        for grouped in (True, False)
    )
    assert all(len(set(step)) == 8 and (step < 20).sum() == 4 for step in steps)
    assert sorted(steps[:50].ravel()) == sorted(plain[:50].ravel())
    padding = [np.ptp(lengths[each[each >= 20].reshape(-1, 4)], axis=1).mean() for each in (steps, plain)]
    assert padding[0] < padding[1] / 10


def mixed(weights=WEIGHTS):
    return {"train_dataset": Mix(sets(), weights)}


@layouts("single", "ddp3", "zero3")
def test_any_layout_follows_a_plain_loop_and_resumes_bit_identically(tmp_path, layout):
    mix = mixed()["train_dataset"]
    in_order = [mix[int(index)] for index in fill_slots(mix, 42, 0, 72, shuffle=True)]
    model = research.Net()
    expected = research.plain_loop(model, data=in_order, shuffle=False)
    research.assert_follows(tmp_path, layout.run, mixed, expected)


class Counting(IterableDataset):
    def __init__(self, size=11):
        self.size = size

    def __iter__(self):
        return iter(research.pairs(self.size))


def with_a_stream():
    return {"train_dataset": Mix({"stream": Counting(), "small": research.pairs(5)}, [3, 1]), "shuffle": False}


@layouts("single", "ddp3")
def test_a_stream_and_a_set_start_again_when_they_end(tmp_path, layout):
    stream, small = research.pairs(11), research.pairs(5)
    steps = [
        [*(stream[(6 * n + i) % 11] for i in range(6)), small[2 * n % 5], small[(2 * n + 1) % 5]] for n in range(9)
    ]
    expected = research.plain_loop(research.Net(), data=[each for step in steps for each in step], shuffle=False)
    research.assert_follows(tmp_path, layout.run, with_a_stream, expected, stops=(1, 4))


def scored():
    return mixed() | {"val_dataset": Mix(sets(), WEIGHTS), "eval_strategy": "epoch"}


@layouts("single", "ddp3")
def test_each_set_has_its_metric_and_their_mean_picks_the_best(tmp_path, layout):
    layout.run(research.train, tmp_path, scored)
    (model := research.Net()).load_state_dict(toys.weights(tmp_path))
    batches = {name: default_collate(list(each)) for name, each in sets().items()}
    losses = {name: research.cross_entropy(model(batch[0]), batch).item() for name, batch in batches.items()}
    status = toys.status(tmp_path)
    assert {name: status["last"][f"eval/{name}/loss"] for name in SIZES} == pytest.approx(losses, abs=1e-6)
    assert status["last"]["eval/loss"] == pytest.approx(sum(losses[name] * WEIGHTS[name] / 4 for name in SIZES))
    assert status["best"]["monitor"] == "eval/loss"


def test_split_holds_the_same_part_of_each_set_out_whatever_the_seed():
    parts = []
    for seed in (0, 1):
        torch.manual_seed(seed), np.random.seed(seed)
        train, val = Mix({"a": range(50), "b": range(100, 110)}, [1, 3]).split(0.2)
        parts.append([list(each) for each in val.datasets])
    assert parts[0] == parts[1] and list(map(len, parts[0])) == [10, 2]
    assert sorted([*train, *val]) == [*range(50), *range(100, 110)]
    assert train.shares == val.shares == {"a": 0.25, "b": 0.75}


def test_a_resume_with_other_shares_is_refused_and_one_with_the_same_is_not(tmp_path):
    research.train(tmp_path, mixed, stop=4)
    with pytest.raises(SurestepError, match="each set's share"):
        research.train(tmp_path, **mixed([1, 1, 1]))
    research.train(tmp_path, **mixed([0.5, 0.25, 0.25]))
    assert toys.status(tmp_path)["step"] == research.STEPS


@pytest.mark.parametrize("rare", [Counting, research.pairs])
def test_a_rare_set_that_has_changed_beside_a_stream_is_noticed(tmp_path, rare):
    def mix(size):
        return Mix({"usual": Counting(), "rare": rare(size)}, [99, 1])

    research.train(tmp_path, stop=2, train_dataset=mix(20))
    research.train(tmp_path, stop=4, train_dataset=mix(20))
    changed = mix(21) if rare is Counting else mix(20)
    if rare is not Counting:
        changed.sets["rare"].tensors[0][0] += 1
    with pytest.raises(SurestepError, match=r"the training data has changed .* in set 2"):
        research.train(tmp_path, train_dataset=changed)


def test_other_weights_of_the_validation_sets_are_noticed(tmp_path):
    research.train(tmp_path, scored, stop=4)
    said = research.train(tmp_path, scored, val_dataset=Mix(sets(), [1, 1, 9]))[1]
    assert "the weighting of the validation data has changed" in said and "best/ was evaluated again" in said


@pytest.mark.parametrize("wrap", [lambda mix: {"all": mix}, DataLoader, lambda mix: Subset(mix, [0, 20])])
def test_a_validation_mix_that_would_lose_its_weights_is_refused(tmp_path, wrap):
    with pytest.raises(SurestepError, match="its weights"):
        research.train(tmp_path, val_dataset=wrap(Mix(sets(), WEIGHTS)), eval_strategy="epoch")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mix(list(sets().values())), "takes datasets by name"),
        (sets, r"wrap the dict in surestep\.Mix"),
        (lambda: Mix({"a": Counting(), "b": Counting(0)}, [1, 1]), 'In the dataset "b": Pass 1'),
        (lambda: Mix(sets(), [1, 2]), "Give one number for each"),
        (lambda: Mix(sets(), {"larg": 1}), 'Did you mean "large"'),
        (lambda: Mix(sets(), [1, -1, 1]), "numbers of 0 or more"),
        (lambda: Mix(sets(), [1, float("nan"), 1]), "numbers of 0 or more"),
        (lambda: Mix({"a": [], "b": [1]}), '"a" has no examples'),
        (lambda: Mix({"a": Counting(), "b": [1]}), "Give weights"),
        (lambda: Subset(Mix(sets(), WEIGHTS), range(9)), "inside a Subset would lose its weights"),
        (lambda: DataLoader(Mix(sets(), WEIGHTS), 2), "weights of the Mix would be ignored"),
    ],
)
def test_what_would_lose_the_shares_is_refused(tmp_path, make, message):
    with pytest.raises(SurestepError, match=message):
        research.train(tmp_path, train_dataset=make())
