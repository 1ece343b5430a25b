"""Other code, weights or data never pass for the same run, and the same program always resumes."""

import argparse
import copy
import itertools
import json
import os
import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import toys
from command_lines import jsonl, sums, surestep
from conftest import layouts
from surestep import Callback, SurestepError, Trainer
from surestep.checkpoint import manager
from surestep.storage import checkpoints
from toys import contents, difference, weights

pytestmark = pytest.mark.slow


class Points:
    def __init__(self, size=1000, noise=0.0, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.x, self.noise = torch.randn(size, 4, generator=generator), noise
        self.y = (self.x[:, 0] > 0).long()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise * torch.randn(4), self.y[index]


def net(seed=0, dropout=0.1):
    if seed is not None:
        torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 2))


def cross_entropy(output, batch):
    return F.cross_entropy(output, batch[1])


def trainer(work_dir, model=None, data=None, val=None, stop=None, callbacks=(), kind=Trainer, **options):
    defaults = {"batch_size": 8, "global_batch_size": 16, "max_steps": 6, "lr": 0.03, "loss_fn": cross_entropy}
    defaults |= {"log_to": "none", "progress": "none", "log_step": 1, "eval_step": 2}
    callbacks = [*callbacks, *([toys.StopAt(stop)] if stop else [])]
    model, data, val = model or net(), data or Points(), val or Points(40, seed=1)
    return kind(model, data, val, work_dir=work_dir, callbacks=callbacks, **toys.over_defaults(defaults, options))


def train(work_dir, **options):
    return trainer(work_dir, **options).train()


def relabelled():
    data = Points()
    data.y[100:160] ^= 1
    return data


def distill(seed):
    teacher = net(seed)
    return {"companions": {"teacher": teacher}, "loss_fn": lambda output, batch: F.mse_loss(output, teacher(batch[0]))}


class Jitters(Points):
    """It draws from an unseeded generator of its own, as some augmentation libraries do."""

    def __init__(self, strength):
        super().__init__()
        self.strength, self.rng = strength, np.random.default_rng()

    def __getitem__(self, index):
        return self.x[index] + self.strength * torch.tensor(self.rng.normal(size=4)).float(), self.y[index]


class Streamed:
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        yield from Points(seed=self.seed)


CODE = "the code or the data has changed: one training batch's loss was"
CHANGES = {
    "loss": (
        CODE,
        lambda other: {"loss_fn": lambda out, batch: F.cross_entropy(out, batch[1], label_smoothing=other / 9)},
    ),
    "augmentation": ("the training data has changed", lambda other: {"data": Points(noise=0.1 + other / 10)}),
    "own generator": (CODE, lambda other: {"data": Jitters(0.1 + other / 10)}),
    "train_batch_fn": (CODE, lambda other: {"train_batch_fn": lambda batch: (batch[0] * (1 + other), batch[1])}),
    "collator": (
        CODE,
        lambda other: {"collate_fn": lambda rows: torch.utils.data.default_collate(rows[other:]), "batch_weight": len},
    ),
    "stream": (f"{CODE}|training data has changed", lambda other: {"data": Streamed(other)}),
    "labels": ("the training data has changed", lambda other: {"data": relabelled() if other else Points()}),
    "teacher": ('companion "?teacher', lambda other: distill(5 + other)),
}


@pytest.mark.parametrize("stop", [3, None], ids=["unfinished", "finished"])
@pytest.mark.parametrize("change", CHANGES)
def test_other_code_or_data_is_refused_until_a_checkpoint_is_named(tmp_path, change, stop):
    message, make = CHANGES[change]
    train(tmp_path, stop=stop, **make(0))
    before = contents(tmp_path)
    with pytest.raises(SurestepError, match=message) as refusal:
        train(tmp_path, **make(1))
    assert all(way_out in str(refusal.value) for way_out in ("resume", "overwrite", "another work_dir"))
    assert contents(tmp_path) == before
    train(tmp_path, **make(0))
    with pytest.raises(SurestepError, match="no step would be trained"):
        train(tmp_path, resume="step_6", **make(1))
    train(tmp_path, resume="step_6", max_steps=9, stop=7, **make(1))
    train(tmp_path, max_steps=9, **make(1))
    assert toys.record(tmp_path, "final")["step"] == 9


def smoothed(output, batch):
    return F.cross_entropy(output, batch[1], label_smoothing=0.2)


@layouts("ddp3", "zero3", "fsdp")
def test_the_code_is_compared_across_layouts(tmp_path, layout):
    train(tmp_path, stop=2)
    assert all(CODE in str(error) for error in layout.attempt(train, tmp_path, loss_fn=smoothed))
    layout.run(train, tmp_path, stop=4)
    with pytest.raises(SurestepError, match=CODE):
        train(tmp_path, loss_fn=smoothed)
    train(tmp_path)
    assert layout.run(train, tmp_path)[0]["eval/loss"] == toys.record(tmp_path, "final")["figures"]["eval/loss"]


def test_on_another_device_only_the_loss_without_dropout_counts(tmp_path):
    train(tmp_path, stop=3)
    probe = checkpoints.read_state(tmp_path / "step_3")["probe"]
    probe["conditions"]["device"] = "A GPU"
    losses = probe["batches"]["the training data"]["losses"]
    losses["train"][0]["values"][0] *= 1.5
    losses["eval"][0]["values"][0] *= 1.001
    checkpoints.update_state(tmp_path / "step_3", {"probe": probe})
    with pytest.raises(SurestepError, match=CODE):
        train(tmp_path, loss_fn=smoothed)
    train(tmp_path)
    train(tmp_path / "unbroken")
    assert difference(weights(tmp_path), weights(tmp_path / "unbroken")) == 0


@pytest.mark.parametrize("has_copy", [True, False])
def test_a_refused_launch_does_not_pass_the_checkpoints_weights_to_the_next_run(tmp_path, monkeypatch, has_copy):
    if not has_copy:
        monkeypatch.setattr("surestep.callbacks.initial_state.MAX_BYTES", 0)

    def own():
        model = net()
        return {"model": model, "optimizers": torch.optim.Adam(model.parameters()), "loss_fn": smoothed}

    train(tmp_path / "old", stop=3, **own() | {"loss_fn": cross_entropy})
    options = own()
    with pytest.raises(SurestepError, match=CODE):
        train(tmp_path / "old", **options)
    if has_copy:
        train(tmp_path / "new", **options)
        train(tmp_path / "fresh", **own())
        assert difference(weights(tmp_path / "new"), weights(tmp_path / "fresh")) == 0
    else:
        with pytest.raises(SurestepError, match=r"still has the weights of .*step_3"):
            train(tmp_path / "new", **options)


def test_a_finished_run_is_not_the_result_of_another_step_hook_or_metric(tmp_path):
    class Penalized(Trainer):
        def backward(self, losses):
            super().backward(losses["loss"] * 2)

    first = {"kind": Penalized, "metrics": {"acc": lambda output, batch: output.argmax(1) == batch[1]}}
    train(tmp_path, **first)

    class Other(Trainer):
        def backward(self, losses):
            super().backward(losses["loss"] * 3)

    with pytest.raises(SurestepError, match="your code in the training loop was"):
        train(tmp_path, **first | {"kind": Trainer})
    with pytest.raises(SurestepError, match="backward: its code"):
        train(tmp_path, **first | {"kind": Other})
    with pytest.raises(SurestepError, match="the metric acc: its code"):
        train(tmp_path, **first | {"metrics": {"acc": lambda output, batch: output.argmin(1) == batch[1]}})


def test_a_finished_run_is_not_the_result_of_another_callback_that_trains(tmp_path):
    class Clamp(Callback):
        def __init__(self, limit):
            self.limit = limit

        def on_step_end(self, trainer):
            self.clamp(trainer.model[0].weight.data)

        def clamp(self, weight):
            weight.clamp_(-self.limit, self.limit)

    first = train(tmp_path, callbacks=[Clamp(0.2)])
    assert train(tmp_path, callbacks=[Clamp(0.2), toys.StopAt(9)]) == first
    for callbacks, message in (([], "your code in the training loop was"), ([Clamp(0.3)], "Clamp: limit was 0.2")):
        with pytest.raises(SurestepError, match=message):
            train(tmp_path, callbacks=callbacks)


@pytest.mark.parametrize("stop", [5, None])
def test_a_term_whose_weight_starts_at_zero_is_compared(tmp_path, stop):
    def make(power):
        model = net()
        model.beta = 0.0

        def loss(output, batch):
            return cross_entropy(output, batch) + model.beta * output.abs().pow(power).mean()

        return {"model": model, "loss_fn": loss, "schedules": {"model.beta": {0: 0, 4: 1}}}

    train(tmp_path, stop=stop, **make(2))
    with pytest.raises(SurestepError, match=CODE):
        train(tmp_path, **make(1))
    train(tmp_path, **make(2))


# Starting weights


def test_a_finished_run_refuses_other_starting_weights_however_close(tmp_path):
    first = train(tmp_path)
    nudged = net()
    nudged[0].weight.data[3, 2] += 1e-6
    for model in (net(1), nudged):
        with pytest.raises(SurestepError, match=r"(?s)starting weights are not the same.*manual_seed"):
            train(tmp_path, model=model)
    assert train(tmp_path) == first


def test_other_weights_in_init_from_are_refused_and_missing_ones_are_not(tmp_path):
    start, run = tmp_path / "start.safetensors", tmp_path / "run"
    save_file(net(1).state_dict(), start)
    first = train(run, model=net(None), init_from=start)
    assert train(run, model=net(None), init_from=start) == first
    save_file(net(2).state_dict(), start)
    with pytest.raises(SurestepError, match="starting weights are not the same"):
        train(run, init_from=start)
    start.rename(tmp_path / "other.safetensors")
    with pytest.raises(SurestepError, match="init_from was"):
        train(run, init_from=tmp_path / "other.safetensors", max_steps=9)
    assert train(run, init_from=start) == first


def test_init_from_of_the_same_name_in_another_folder_is_refused_unless_it_has_moved(tmp_path):
    first, second = (tmp_path / name / "start.safetensors" for name in "ab")
    for seed, file in enumerate((first, second)):
        file.parent.mkdir()
        save_file(net(seed).state_dict(), file)
    train(tmp_path / "run", init_from=first, stop=2)
    with pytest.raises(SurestepError, match="init_from was"):
        train(tmp_path / "run", init_from=second)
    first.replace(second)
    train(tmp_path / "run", init_from=second)


def test_a_script_of_several_folds_with_unseeded_weights_resumes(tmp_path):
    def script(callbacks=()):
        torch.seed()
        return [train(tmp_path / f"fold_{n}", model=net(None), save_step=2, callbacks=callbacks * n) for n in (0, 1)]

    with pytest.raises(toys.Crash):
        script([toys.CrashAt(5)])
    script()
    assert [launch["step"] for launch in toys.record(tmp_path / "fold_1")["launches"]] == [0, 4]
    with pytest.raises(SurestepError, match="starting weights"):
        script()


# What looks like a change, and is none

BETA = 0.0


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = net(), 1.0
        self.register_buffer("shift", torch.zeros(4), persistent=False)

    def forward(self, x):
        return self.net(x + self.shift) * self.scale


def annealed():
    """Hooks set numbers that no checkpoint holds, in each of the places where people keep them."""
    global BETA
    BETA, model, state = 0.0, Annealed(), {"weight": 1.0}
    args, array = argparse.Namespace(delta=0.0, device=torch.device("cpu"), log=print), np.zeros(2)

    class Anneal(Callback):
        gamma = 0.0

        def on_step_start(self, trainer):
            global BETA
            BETA = model.scale = state["weight"] = self.gamma = 1 + trainer.train_state["step"] / 9
            args.delta = array[0] = BETA
            model.shift.fill_(BETA)

    anneal = Anneal()

    def loss(output, batch):
        return (
            state["weight"] * cross_entropy(output, batch)
            + (BETA + anneal.gamma + args.delta + array[0]) * output.square().mean()
        )

    return {"model": model, "loss_fn": loss, "callbacks": [anneal]}


class Momentum(nn.Module):
    """Its forward pass writes to parameters, buffers, attributes and a generator."""

    def __init__(self):
        super().__init__()
        self.net, self.norm = net(), nn.BatchNorm1d(4)
        self.slow = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.calls = self.calls + 1
            first, *others = zip(self.slow.parameters(), self.net.parameters(), strict=True)
            first[0].data = 0.5 * first[0].data + 0.5 * first[1].data
            for slow, fast in others:
                slow.data.lerp_(fast.data, 0.5)
        return self.net(self.norm(x)) + self.slow(x) * self.calls


def mean_teacher():
    student = net()
    teacher = copy.deepcopy(student)

    class Follow(Callback):
        def on_step_end(self, trainer):
            for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.5)

        def state_dict(self):
            return teacher.state_dict()

        def load_state_dict(self, state):
            teacher.load_state_dict(state)

    def loss(output, batch):
        return cross_entropy(output, batch) + F.mse_loss(output, teacher(batch[0]))

    return {"model": student, "companions": {"teacher": teacher}, "loss_fn": loss, "callbacks": [Follow()]}


@pytest.mark.parametrize("make", [annealed, lambda: {"model": Momentum()}, mean_teacher])
def test_state_that_training_changes_is_no_other_code_and_saving_leaves_no_trace_in_it(tmp_path, make):
    train(tmp_path / "unbroken", save_strategy="none", **make())
    for stop in (2, 4, None, None):
        train(tmp_path / "run", save_step=1, stop=stop, **make())
    toys.assert_same(tmp_path / "unbroken", tmp_path / "run")


def stateful_loss(kind):
    """A loss that keeps state outside the model, which no checkpoint holds."""
    model = net()
    model.num_forwards, bank, counts = 0, torch.zeros(70_000, 2), np.zeros(3)
    teacher, unlabelled = copy.deepcopy(model), itertools.cycle(Points(9).x) if kind == "iterator" else None

    def loss(output, batch):
        if not output.requires_grad and not model.training:
            return cross_entropy(output, batch)
        if kind == "closure":  # As an adversarial step does.
            with torch.enable_grad():
                model(batch[0].clone().requires_grad_()).sum().backward()
        model.num_forwards += 1
        counts[0] += 1
        bank[:8] = 0.5 * bank[:8] + output.detach()
        teacher[3].bias.data.add_(0.1)
        target = bank[:8] + teacher(batch[0] + (next(unlabelled) if unlabelled else 0)).detach()
        return cross_entropy(output, batch) + F.mse_loss(output, target) / (counts[0] + model.num_forwards)

    return {"model": model, "loss_fn": loss, "companions": {"teacher": teacher} if kind == "companion" else None}


def train_with_stateful_loss(work_dir, kind, **options):
    return train(work_dir, **stateful_loss(kind), **options)


@pytest.mark.parametrize(
    ("layout", "kind"), [("single", "closure"), ("single", "iterator"), ("fsdp", "companion")], indirect=["layout"]
)
def test_saving_leaves_no_trace_in_what_a_loss_keeps(tmp_path, layout, kind):
    layout.run(train_with_stateful_loss, tmp_path / "never", kind, save_strategy="none")
    layout.run(train_with_stateful_loss, tmp_path / "always", kind, save_step=1)
    toys.assert_same(tmp_path / "never", tmp_path / "always")


def test_an_edit_between_two_calls_of_train_is_other_data(tmp_path):
    data = Points()
    made = trainer(tmp_path, data=data)
    made.train()
    data.y[5] ^= 1
    for launch in (made, trainer(tmp_path, data=data)):
        with pytest.raises(SurestepError, match=r"the training data has changed \(in data.y"):
            launch.train()


def test_compare_loss_turns_the_comparison_off(tmp_path):
    train(tmp_path, stop=3)
    train(tmp_path, loss_fn=smoothed, compare_loss=False)
    assert checkpoints.read_state(tmp_path / "step_6")["probe"] is None


def test_noise_that_cannot_be_seeded_is_no_other_code(tmp_path):
    def noisy(output, batch):
        return cross_entropy(output, batch) + os.urandom(1)[0] / 1000

    for stop in (2, 4, None, None):
        train(tmp_path, stop=stop, loss_fn=noisy)
    with pytest.raises(SurestepError, match=CODE):
        train(tmp_path, loss_fn=lambda output, batch: noisy(output, batch) + 50)


def test_a_dataset_that_training_has_changed_resumes_in_the_same_process_but_an_edit_does_not(tmp_path):
    class Caches(Points):
        def set_epoch(self, epoch):
            self.x = self.x.roll(1, 1)

        def __getitem__(self, index):
            self.cache[index] = super().__getitem__(index)
            return self.cache[index]

    data = Caches(32)
    data.cache = [None] * 32
    for stop in (1, 3):
        train(tmp_path, data=data, stop=stop)
    data.y[7] ^= 1
    with pytest.raises(SurestepError, match="the training data has changed"):
        train(tmp_path, data=data)


def test_a_generator_with_other_examples_is_refused_when_they_come(tmp_path):
    for stop in (2, 3):
        train(tmp_path, data=iter(Streamed(0)), stop=stop)
    with pytest.raises(SurestepError, match="the stream gives different examples"):
        train(tmp_path, data=iter(Streamed(1)))
    assert toys.checkpoints(tmp_path) == ["step_2", "step_3"]


def test_a_stream_whose_loss_is_not_compared_is_refused_by_its_examples(tmp_path):
    train(tmp_path, data=Streamed(0), stop=2, compare_loss=False)
    with pytest.raises(SurestepError, match="the stream gives different examples"):
        train(tmp_path, data=Streamed(1), compare_loss=False)


# Other validation data


@pytest.mark.parametrize("val", [lambda: Points(40, seed=2), lambda: Points(40, noise=3.0, seed=1)])
def test_best_is_scored_anew_on_other_validation_data(tmp_path, val):
    train(tmp_path, stop=4, patience=1)
    old = toys.record(tmp_path, "best")
    scorer = trainer(tmp_path / "scorer", val=val())
    scorer.load(tmp_path / "best")
    expected = scorer.evaluate()["loss"]
    assert expected != old["best"]["value"]

    train(tmp_path, val=val(), stop=5, patience=1)
    new = toys.record(tmp_path, "best")
    assert (new["step"], new["best"]["value"], new["figures"]["eval/loss"]) == (4, expected, expected)
    last = train(tmp_path, val=val(), patience=1)["eval/loss"]
    assert toys.record(tmp_path, "best")["best"]["value"] == min(expected, last)


def test_a_run_that_ends_at_once_reports_the_new_validation_data(tmp_path):
    train(tmp_path, stop=4)
    made = trainer(tmp_path, val=Points(40, seed=2), max_steps=4)
    assert (
        made.train()["eval/loss"] == made.evaluate()["loss"] == toys.record(tmp_path, "final")["figures"]["eval/loss"]
    )


def test_best_is_scored_anew_by_a_changed_metric(tmp_path):
    train(tmp_path, stop=4, monitor="error", metrics={"error": lambda output, batch: output[:, 0].abs()})
    old = toys.record(tmp_path, "best")["best"]["value"]
    train(tmp_path, stop=5, monitor="error", metrics={"error": lambda output, batch: 100 * output[:, 0].abs()})
    assert toys.record(tmp_path, "best")["best"]["value"] == pytest.approx(100 * old)


# The built-in tasks' model


def test_other_weights_in_model_are_refused_and_the_same_ones_may_move(tmp_path, tiny_models, capsys):
    def tune(model, *flags):
        files = ["--model", tmp_path / model, "--train_data", tmp_path / "data.jsonl", "--work_dir", tmp_path / "run"]
        surestep(*files, "--batch_size", 2, "--sample_tokens", 0, "--log_to", "none", *flags)

    file = shutil.copytree(tiny_models / "gpt", tmp_path / "base") / "model.safetensors"
    shutil.copytree(tmp_path / "base", tmp_path / "moved")
    jsonl(tmp_path / "data.jsonl", sums(12))
    tune("base", "--max_steps", 1)
    tensors = load_file(file)
    tensors["transformer.wte.weight"][7, 3] += 1e-6
    save_file(tensors, file, {"format": "pt"})
    for steps in (1, 2):
        with pytest.raises(SystemExit):
            tune("base", "--max_steps", steps)
        assert "the weights or the config of the model" in capsys.readouterr().err
    tune("moved", "--max_steps", 2)
    assert toys.record(tmp_path / "run", "final")["step"] == 2


# No work_dir


def train_without_work_dir(folder, noise, **options):
    os.chdir(folder)
    made = Trainer(net(), Points(noise=noise), loss_fn=cross_entropy, max_steps=2, log_to="none", **options)
    return made.train()["train/loss"], made.work_dir


@layouts("single", "ddp")
def test_each_trainer_without_a_work_dir_gets_a_new_folder(tmp_path, layout, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home = layout.run(current_folder)[0]
    try:
        results = [layout.run(train_without_work_dir, tmp_path, noise) for noise in (0.0, 0.0, 2.0)]
    finally:
        layout.run(go_to, home)
    assert all(len(set(by_rank)) == 1 for by_rank in results)
    (same, first), (again, second), (other, third) = [by_rank[0] for by_rank in results]
    assert same == again != other
    assert sorted((tmp_path / "runs").iterdir()) == sorted({tmp_path / folder for folder in (first, second, third)})
    with pytest.raises(SurestepError, match="no work_dir to resume from"):
        train_without_work_dir(tmp_path, 0.0, resume=True)


def current_folder(**_):
    return os.getcwd()


def go_to(folder, **_):
    os.chdir(folder)


# Saving by the clock


@pytest.fixture
def four_minutes_a_step(monkeypatch):
    class Tick(Callback):
        now = 0

        def on_step_end(self, trainer):
            Tick.now += 240

    monkeypatch.setattr(manager, "monotonic", lambda: Tick.now)
    monkeypatch.setattr("surestep.engine.monotonic", lambda: Tick.now)
    return Tick()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [15, 18]),
        ({"save_step": 8}, [8, 14, 16, 19]),
        ({"save_step": 8, "save_total_limit": 3}, [8, 16, 19]),
        ({"save_minutes": 20}, [5, 10, 15]),
        ({"save_strategy": "none"}, []),
    ],
)
def test_a_run_saves_every_ten_minutes_and_keeps_two_of_those(tmp_path, four_minutes_a_step, said, options, kept):
    far = tmp_path / "far"
    far.mkdir()
    tmp_path /= "run"
    with pytest.raises(toys.Crash):
        train(tmp_path, max_steps=30, callbacks=[four_minutes_a_step, toys.CrashAt(20)], mirror=far, **options)
    assert toys.checkpoints(far) == toys.checkpoints(tmp_path)
    assert sorted(json.loads(path.read_text())["step"] for path in tmp_path.glob("step_*/state.json")) == kept
    assert bool(re.search(r"checkpoints .*every \d+ minutes", "\n".join(said))) == bool(kept)
    train(tmp_path, max_steps=30, **options)
    train(far.parent / "unbroken", max_steps=30)
    toys.assert_same(far.parent / "unbroken", tmp_path)
