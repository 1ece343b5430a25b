"""`trainer.explain()`, and what it finds in a step with a NaN."""

from dataclasses import asdict

import pytest
import schedulefree
import torch
from torch import nn

import spiky
import toys
from conftest import layouts
from research import Net
from spiky import CULPRIT, SPIKE
from surestep import Callback, Mix, SurestepError, Trainer
from surestep.callbacks import initial_state


@pytest.mark.parametrize("step", [3, SPIKE])
def test_before_and_after_train(tmp_path, step):
    (trained := spiky.trainer(tmp_path / "run")).train()
    before = toys.contents(tmp_path / "run")
    for trainer in (trained, trained, spiky.trainer(tmp_path / "run")):
        found = trainer.explain(step)
        spiky.assert_explains(asdict(found), step)
        assert found.is_exact
    assert toys.contents(tmp_path / "run") == before and len(list(tmp_path.iterdir())) == 1


def schedule_free():
    optimizer = schedulefree.AdamWScheduleFree((model := Net()).parameters(), 1e-2)
    return {"model": model, "optimizers": optimizer}


def own_scheduler():
    optimizer = torch.optim.SGD((model := Net()).parameters(), 1e-2, momentum=0.9)
    return {"model": model, "optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9))}


class Short(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(list(spiky.pairs(50, None)))


TWO = {"a": {"params": "head.*", "every": 2, "loss": "loss"}, "b": {"params": "[em]*", "loss": "loss"}}
PLATEAU = {"lr_scheduler": "reduce_on_plateau", "lr_scheduler_args": {"patience": 0, "threshold": 1, "factor": 0.5}}
RECIPES = {
    "EMA and BatchNorm": lambda: {"model": Net(norm=True), "enable_ema": True, "skip_spikes": 6},
    "a plateau": lambda: {**PLATEAU, "eval_step": 2},
    "schedule-free": schedule_free,
    "a scheduler": own_scheduler,
    "fp16": lambda: {"mixed_precision": "fp16"},
    "16-bit weights": lambda: {"model": Net().bfloat16(), "mixed_precision": "bf16"},
    "workers": lambda: {"num_workers": 1},
    "a stream": lambda: {"train_dataset": Short(), "max_steps": 40},
    "its own shards": lambda: {"train_dataset": Short(), "max_steps": 40, "stream_sharding": "own", "num_workers": 1},
    "a loader": lambda: {"train_dataset": torch.utils.data.DataLoader(spiky.pairs(), 2, drop_last=True)},
    "recomputing": lambda: {"gradient_checkpointing": True},
    "two optimizers": lambda: {"optimizers": TWO},
    "unfreezing": lambda: {"unfreeze": {"encoder": 15, "middle": 5}, "eval_step": 3},
    "unfreezing under Muon": lambda: {"unfreeze": {"encoder": 15}, "optimizer": "muon"},
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_replay_is_exact_and_the_trainer_is_put_back(tmp_path, recipe):
    spiky.train(tmp_path / "unbroken", **RECIPES[recipe]())
    trainer, inputs = spiky.trainer(tmp_path / "run", stop=32, **RECIPES[recipe]()), spiky.pairs(9, None)
    figures, predicted = trainer.train(), trainer.predict(inputs)
    weights = {name: each.clone() for name, each in trainer.model.state_dict().items()}
    for step in (8, SPIKE):
        found, listed = trainer.explain(step), trainer.explain(step, data_only=True)
        assert found.is_exact and all(each.loss and each.grad_norm and not each.fault for each in found.examples)
        assert sorted(each.text for each in found.examples) == sorted(each.text for each in listed.examples)
        assert (trainer.figures, trainer.train_state["step"]) == (figures, 32)
        assert toys.difference(trainer.model.state_dict(), weights) == 0
        assert torch.equal(trainer.predict(inputs), predicted)
    trainer.train()
    toys.assert_same(tmp_path / "run", tmp_path / "unbroken")


def test_a_run_that_crashed_before_its_first_save_trains_the_same_after_it(tmp_path):
    spiky.train(tmp_path / "unbroken", enable_ema=True)
    with pytest.raises(toys.Crash):
        spiky.train(tmp_path / "run", callbacks=[toys.CrashAt(7)], enable_ema=True)
    trainer = spiky.trainer(tmp_path / "run", enable_ema=True)
    assert trainer.explain(4).is_exact
    with pytest.raises(SurestepError, match="has only reached step 7"):
        trainer.explain(20)
    trainer.train()
    toys.assert_same(tmp_path / "run", tmp_path / "unbroken")


def test_a_large_model_needs_a_new_trainer_before_the_first_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(initial_state, "MAX_BYTES", 100)
    (trainer := spiky.trainer(tmp_path / "run")).train()
    with pytest.raises(SurestepError, match="Create a new Trainer"):
        trainer.explain(3)
    assert trainer.explain(11).is_exact and len(trainer.explain(3, data_only=True).examples) == spiky.SIZE


@layouts("single", "fsdp")
def test_loaded_weights_stay_although_parameters_join_in_the_replay(tmp_path, layout):
    layout.run(spiky.train, tmp_path / "run", unfreeze={"encoder": 15})
    assert all(layout.run(keeps_its_weights, tmp_path / "run", unfreeze={"encoder": 15}))


def keeps_its_weights(work_dir, **options):
    (trainer := spiky.trainer(work_dir, **options)).load("final")
    before = trainer.evaluate()
    return trainer.explain(18).is_exact and trainer.explain(12).is_exact and trainer.evaluate() == before


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def forward(self, x):
        return self.scale * super().forward(x)


class Marking(Callback):
    def on_step_start(self, trainer):
        trainer.train_dataset.mark = trainer.train_state["step"]


def test_what_schedules_and_hooks_have_set_is_put_back(tmp_path):
    schedules = {"model.scale": {0: 0.1, 40: 1}, "loss_weights.loss": {0: 0.5, 40: 2}}
    (trainer := spiky.trainer(tmp_path / "run", model=Scaled(), schedules=schedules, callbacks=[Marking()])).train()
    before = trainer.evaluate()
    assert trainer.explain(3).is_exact and trainer.evaluate() == before and trainer.train_dataset.mark == 39


class WithEpochs(torch.utils.data.TensorDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch


def test_a_dataset_gets_its_epoch_back_and_is_listed_before_there_is_a_run(tmp_path):
    trainer = spiky.trainer(tmp_path / "run", train_dataset=WithEpochs(*spiky.pairs(8, None).tensors), num_epoch=3)
    assert len(trainer.explain(3, data_only=True).examples) == 4 and not list(tmp_path.iterdir())
    trainer.train()
    assert trainer.explain(1).is_exact and trainer.train_dataset.epoch == 2


def test_other_options_are_named(tmp_path):
    spiky.train(tmp_path / "run")
    found = spiky.trainer(tmp_path / "run", lr=0.1).explain(SPIKE)
    assert not found.is_exact and "lr was 0.01 and is now 0.1" in str(found)


class Busy(Callback):
    def on_step_end(self, trainer):
        (trainer.work_dir / "mine.txt").write_text(str(trainer.train_state["step"]))
        trainer.log({"mine": 1})
        trainer.save()
        trainer.export(trainer.work_dir.parent / "exported")


def test_nothing_that_a_callback_asks_for_is_written(tmp_path):
    (trainer := spiky.trainer(tmp_path / "run", max_steps=5, callbacks=[Busy()], log_to="tensorboard")).train()
    before = toys.contents(tmp_path)
    assert trainer.explain(4).is_exact and toys.contents(tmp_path) == before


class WithPenalty(Trainer):
    def train_step(self, step):
        for batch in self.micro_batches(step):
            self.backward(self.forward(batch)["loss"] + 100)
        self.update()


def test_a_step_of_ones_own_is_the_one_that_is_measured(tmp_path):
    (trainer := spiky.trainer(tmp_path / "run", kind=WithPenalty)).train()
    found = trainer.explain(12)
    assert found.is_exact and all(100 < each.loss < 101 for each in found.examples)


def test_examples_keep_their_draws_lose_their_dropout_and_may_have_no_label(tmp_path):
    data = toys.Tokens(noisy=False, unlabelled=range(0, 48, 2))
    (trainer := toys.trainer(tmp_path / "run", data=data)).train()
    found, model = trainer.explain(1), toys.Tagger()
    assert found.is_exact and {each.loss is None for each in found.examples} == {True, False}
    for each in found.examples:
        batch = toys.pad([data[each.index]])
        assert each.weight == (batch["labels"] != -100).sum()
        assert each.loss == (pytest.approx(model(**batch)["loss"].item()) if each.weight else None)
    seen = []

    class Note(Callback):
        def on_step_end(self, trainer):
            for batch in trainer.runtime.step_batches():
                seen.extend(zip(batch["index"].tolist(), batch["noise"].tolist(), strict=True))

    noisy = toys.trainer(tmp_path / "noisy", max_steps=1, callbacks=[Note()])
    noisy.train()
    trained_on = {(index, f"noise: {noise:.4g}") for index, noise in seen}
    assert all(
        any(i == each.index and noise in each.text for i, noise in trained_on) for each in noisy.explain(1).examples
    )


def test_an_index_is_that_in_its_own_set(tmp_path):
    sets = {"news": spiky.pairs(20, None), "forum": torch.utils.data.Subset(spiky.pairs(30, None), range(10, 30))}
    (trainer := spiky.trainer(tmp_path / "run", train_dataset=Mix(sets), global_batch_size=40, batch_size=40)).train()
    places = {each.index: each.place for each in trainer.explain(1, data_only=True).examples}
    assert (places[3], places[23]) == ("news, index 3", "forum, index 3 of the Subset, 13 of its dataset")


class Root(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x * self.scale)


class Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Identity()

    def forward(self, x):
        return self.inner((x + 20).log())


@pytest.mark.parametrize(
    ("first", "value", "words"),
    [
        (lambda: Root(lambda x: (x + 20).log()), -30, "0 (Root) is the first to produce a NaN"),
        (lambda: Root(torch.exp), 200, "0 (Root) is the first to produce an infinity"),
        (Around, -30, "0 (Around) is the first to produce a NaN, which it passes to 0.inner (Identity)"),
        (
            lambda: Root(lambda x: x.abs().sqrt()),
            0,
            "0 (Root) is the first to produce a gradient that is not finite, in Sq",
        ),
        (nn.Identity, None, "no module produces a NaN, so it begins in the loss"),
    ],
)
def test_a_skipped_step_names_its_example_and_its_module(tmp_path, first, value, words):
    data = spiky.pairs(fault=None)
    data.tensors[value is None][CULPRIT, 0] = torch.nan if value is None else value
    (trainer := spiky.trainer(tmp_path / "run", model=nn.Sequential(first(), Net()), train_dataset=data)).train()
    found = trainer.explain(SPIKE)
    assert found.is_exact and f"In index {CULPRIT}, {words}" in found.skipped
    assert [(each.index, bool(each.fault)) for each in found.examples if each.fault] == [
        (found.examples[0].index, True)
    ]


def test_a_nan_that_no_example_has_alone(tmp_path):
    model = nn.Sequential(Root(lambda x: x * (1.5 - len(x)) ** torch.tensor(0.5)), Net())
    trainer = spiky.trainer(tmp_path / "run", model=model, max_steps=2, val_dataset=None, max_bad_steps=100)
    trainer.train()
    assert "No single example causes that. In the whole step, 0 (Root) is the first" in trainer.explain(2).skipped


def test_a_model_that_needs_several_examples_blames_only_the_one_that_stands_out(tmp_path):
    model = nn.Sequential(Root(lambda x: x + 0 * x.std(0)), Net())
    (
        trainer := spiky.trainer(
            tmp_path / "run", model=model, val_dataset=None, train_dataset=spiky.pairs(fault="nan")
        )
    ).train()
    sound, spoilt = trainer.explain(3), trainer.explain(SPIKE)
    assert not any(each.fault or each.loss for each in sound.examples) and "cannot be run alone" in str(sound)
    assert f"In index {CULPRIT}, the input contains a NaN" in spoilt.skipped and spoilt.examples[0].index == CULPRIT


def test_a_nan_that_the_input_holds_on_purpose_is_not_blamed(tmp_path):
    data, clean = spiky.pairs(fault="nan"), nn.Identity()
    data.tensors[0][CULPRIT, 0], clean.forward = 200, torch.nan_to_num
    (
        trainer := spiky.trainer(
            tmp_path / "run", model=nn.Sequential(clean, Root(torch.exp), Net()), train_dataset=data
        )
    ).train()
    assert "1 (Root) is the first to produce an infinity" in trainer.explain(SPIKE).skipped


def test_the_example_that_crashed_a_run(tmp_path):
    def picky(x):
        assert x.max() < 100, "too large"
        return x

    data = spiky.pairs(fault=None)
    data.tensors[0][CULPRIT] = 1000
    trainer = spiky.trainer(tmp_path / "run", model=nn.Sequential(Root(picky), Net()), train_dataset=data)
    with pytest.raises(AssertionError):
        trainer.train()
    first = trainer.explain(SPIKE).examples[0]
    assert first.index == CULPRIT and "raises AssertionError: too large" in first.fault


def explained(work_dir, **options):
    (trainer := spiky.trainer(work_dir, **options)).train()
    evaluated, found = trainer.evaluate(), trainer.explain(SPIKE)
    return asdict(found), trainer.evaluate() == evaluated


@layouts("ddp", "zero3")
def test_on_several_ranks(tmp_path, layout):
    for found, is_put_back in layout.run(explained, tmp_path / "run"):
        spiky.assert_explains(found)
        assert found["is_exact"] and is_put_back
