"""A task has its own defaults for the engine's options. They are for a new run, and anything that is set wins."""

import json
from collections import Counter

import pytest
import torch

import tiny_tasks
import toys
from command_lines import jsonl, refused, surestep
from surestep import Callback, Task
from surestep.cli.build import build_trainer
from surestep.cli.flags import parse
from surestep.tasks.causal_lm import causal_lm

RETURNED = {}  # What the task `returns_defaults` returns. A test edits it, as a user or a new release edits a task.
received = {}


@pytest.fixture(autouse=True)
def reset_defaults():
    RETURNED.clear()
    RETURNED.update(lr=0.05, drop_last=False)


def line(**fields):
    pairs = [(torch.tensor([x / 10]), torch.tensor([x / 5])) for x in range(9)]
    return Task(torch.nn.Linear(1, 1), pairs, loss_fn=torch.nn.MSELoss(), **fields)


def has_parameters(lr=1e-3, max_steps=6, lr_scheduler="constant", batch_size=2, optimizer_args={"eps": 0.1}):  # noqa: B006
    received.update(lr=lr, max_steps=max_steps)
    return line()


def returns_defaults():
    return line(defaults=RETURNED)


def has_both(lr: float):
    received.update(lr=lr)
    return line(defaults=RETURNED)


def has_own_optimizer():
    task = line(defaults=RETURNED)
    task.optimizers = torch.optim.SGD(task.model.parameters(), lr=0.25)
    return task


def overwrites(overwrite=True):
    return line()


def wraps_built_in(train_data: str, model: str):
    return causal_lm(train_data, model=model)


def flags_for(task, work_dir, *flags):
    name = f"{__name__}:{task}" if task in globals() else task
    return list(map(str, ["--task", name, "--work_dir", work_dir, "--log_to", "none", "--log_step", 1, *flags]))


def build(task, work_dir, *flags, callbacks=()):
    return build_trainer(parse(flags_for(task, work_dir, *flags)), lambda given: [*given, *callbacks])


def learning_rates(work_dir):
    return {line["train/lr"] for line in toys.lines(work_dir) if "train/lr" in line}


def test_parameter_defaults_train_as_the_same_flags_do(tmp_path):
    surestep(*flags_for("has_parameters", tmp_path / "a"))
    flags = "--lr 1e-3 --max_steps 6 --lr_scheduler constant --batch_size 2 --optimizer_args eps=0.1".split()  # noqa: SIM905
    surestep(*flags_for("line", tmp_path / "b", *flags))
    assert toys.difference(toys.weights(tmp_path / "a"), toys.weights(tmp_path / "b")) == 0
    assert learning_rates(tmp_path / "a") == {1e-3} and received == {"lr": 1e-3, "max_steps": 6}


@pytest.mark.parametrize("task", ["has_parameters", "returns_defaults"])
def test_a_flag_a_yaml_file_and_a_deepspeed_file_win(tmp_path, task):
    (tmp_path / "run.yaml").write_text("lr: 0.2")
    (tmp_path / "ds.json").write_text(json.dumps({"optimizer": {"type": "AdamW", "params": {"lr": 0.3, "eps": 0.5}}}))
    for lr, flags in {
        3e-4: ["--lr", 3e-4],
        0.2: ["--config", tmp_path / "run.yaml"],
        0.3: ["--deepspeed", tmp_path / "ds.json"],
    }.items():
        assert build(task, tmp_path / "run", *flags).optimizer.param_groups[0]["lr"] == lr
        assert task == "returns_defaults" or received["lr"] == lr


def test_a_flag_discards_the_defaults_that_would_overrule_it_or_not_fit_it(tmp_path):
    trainer = build("has_parameters", tmp_path, "--num_epoch", 2, "--optimizer", "sgd")
    assert (trainer.total_steps, trainer.config.optimizer_args) == (8, {})


def test_the_engine_uses_the_value_that_the_function_got(tmp_path):
    config = build("has_both", tmp_path).config
    assert config.lr == received["lr"] and not config.drop_last


def test_a_default_is_no_conflict_with_an_optimizer_of_ones_own(tmp_path):
    assert build("has_own_optimizer", tmp_path).optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize("before", [{}, {"lr": 0.05, "drop_last": False}], ids=["the engine's", "the task's"])
def test_a_run_keeps_its_values_when_the_defaults_change(tmp_path, said, before):
    RETURNED.clear()
    RETURNED.update(before)
    flags = ["--batch_size", 2, "--lr_scheduler", "constant", "--save_strategy", "none"]
    surestep(*flags_for("returns_defaults", tmp_path / "unbroken", *flags, "--max_steps", 9))
    run = tmp_path / "run"
    surestep(*flags_for("returns_defaults", run, *flags, "--max_steps", 3))

    RETURNED.update(lr=0.5, drop_last=not before.get("drop_last", True))
    surestep(*flags_for("returns_defaults", run, *flags, "--max_steps", 6))
    assert f"The run keeps lr {before.get('lr', 3e-4)}, where a new run would get 0.5." in " ".join(said)
    surestep("resume", run, "--max_steps", 9)
    surestep("verify", run)
    surestep("explain", run, "--step", 5)
    for step in (0, 5):
        surestep("fork", run, tmp_path / f"fork_{step}", "--step", step)
    for folder in (run, tmp_path / "fork_0", tmp_path / "fork_5"):
        assert toys.difference(toys.weights(folder), toys.weights(tmp_path / "unbroken")) == 0

    surestep("resume", run, "--max_steps", 10, "--lr", 0.125)
    assert learning_rates(run) == {before.get("lr", 3e-4), 0.125}
    assert build("returns_defaults", run, "--overwrite").config.lr == 0.5


def test_the_function_gets_the_value_that_the_run_keeps(tmp_path, monkeypatch):
    surestep(*flags_for("has_parameters", tmp_path))
    monkeypatch.setattr(has_parameters, "__defaults__", (0.5, *has_parameters.__defaults__[1:]))
    surestep(*flags_for("has_parameters", tmp_path, "--max_steps", 8))
    assert received == {"lr": 1e-3, "max_steps": 8} and learning_rates(tmp_path) == {1e-3}


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"learning_rate": 1}, 'Task.defaults: "learning_rate" .* ours is called "lr"'),
        ({"lr": -1}, "Task.defaults: lr is -1"),
        ({"mixed_precision": "bf16"}, "Give the function a parameter mixed_precision='bf16'"),
    ],
)
def test_a_default_that_cannot_apply_is_refused(tmp_path, defaults, message):
    RETURNED.update(defaults)
    with refused(message):
        surestep(*flags_for("returns_defaults", tmp_path))


def test_no_default_sets_a_run_aside(tmp_path):
    with refused("parameter overwrite .* only the user may set"):
        surestep(*flags_for("overwrites", tmp_path))


# The built-in tasks


@pytest.mark.parametrize(
    ("kind", "whole", "lora"),
    [
        ("answers", 2e-5, 2e-4),
        ("preference", 1e-6, 1e-5),
        *((kind, 5e-5, 5e-4) for kind in ("seq2seq", "scores", "tags")),
    ],
)
def test_each_built_in_task_has_its_learning_rates(tmp_path, tiny_models, kind, whole, lora):
    (_, task, _, model, _, data, *_), _ = tiny_tasks.flags_of(kind, tmp_path, tiny_models)
    for lr, flags in {whole: [], lora: ["--lora_rank", 2]}.items():
        trainer = build(task, tmp_path / "run", "--model", model, "--train_data", data, *flags)
        assert trainer.optimizer.param_groups[0]["lr"] == lr


def test_the_learning_rate_follows_what_is_trained(tmp_path, tiny_models, said):
    data = ["--train_data", jsonl(tmp_path / "rows.jsonl", tiny_tasks.descriptions(10))]
    base = ["--model", tiny_models / "gpt"]
    surestep(*flags_for("causal_lm", tmp_path / "lora", *data, *base, "--lora_rank", 2, "--sample_tokens", 0))
    adapter = tmp_path / "lora" / "final"
    for task, flags, lr in [
        ("causal_lm", ["--model", adapter], 2e-4),
        ("causal_lm", ["--init_from", adapter], 2e-4),
        ("causal_lm", ["--layers", 1, "--width", 8], 3e-4),
        ("wraps_built_in", base, 2e-5),
    ]:
        said.clear()
        surestep(*flags_for(task, tmp_path / "new", *data, *flags, "--dry_run"))
        shown = "\n".join(said)
        assert f" lr: {lr}," in shown and " drop_last: false," in shown and f"lr {lr:g}" in shown


class RecordTexts(Callback):
    """Collects the letter that stands for each text which this rank trains on."""

    def __init__(self):
        self.letters = Counter()

    def on_train_start(self, trainer):
        self.tokenizer = trainer.tokenizer

    def on_step_end(self, trainer):
        for batch in trainer.runtime.step_batches():
            text = self.tokenizer.decode(batch["input_ids"].flatten())
            self.letters.update(letter for letter in text if letter.isupper())


def train_on_letters(work_dir, *flags, stop=None):
    recorder = RecordTexts()
    small = ["--layers", 1, "--width", 8, "--heads", 1, "--max_length", 12, "--val_share", 0, "--sample_tokens", 0]
    build("causal_lm", work_dir, *small, *flags, callbacks=[recorder, *([toys.StopAt(stop)] if stop else [])]).train()
    return recorder.letters


LETTERS = "ABCDEFGHIJKLMNO"


def letter_file(path, letters=LETTERS):
    return jsonl(path, [{"text": letter + "x" * (ord(letter) % 4 + 1)} for letter in letters])


@pytest.mark.parametrize(
    "flags",
    [[], ["--batch_size", 32], ["--group_by_length", "--batch_size", 4], ["--packing"], ["--batch_tokens", 20]],
    ids=str,
)
@pytest.mark.parametrize("parts", [[LETTERS], [LETTERS[:4], LETTERS[4:13], LETTERS[13:]]], ids=["one file", "a mix"])
def test_an_epoch_trains_on_every_example_once(tmp_path, flags, parts):
    files = [letter_file(tmp_path / f"{part}.jsonl", part) for part in parts]
    assert train_on_letters(tmp_path / "run", "--train_data", *files, *flags) == Counter(LETTERS)


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_stream_is_trained_on_in_full_also_through_a_resume(tmp_path, stop):
    flags = ["--train_data", letter_file(tmp_path / "a.jsonl"), "--streaming", "--max_steps", 4]
    letters = train_on_letters(tmp_path / "run", *flags, stop=stop) + train_on_letters(tmp_path / "run", *flags)
    assert letters == Counter(LETTERS * 2)


def test_three_ranks_train_on_every_example_once(tmp_path, three):
    flags = ["--train_data", letter_file(tmp_path / "a.jsonl"), "--batch_size", 2, "--global_batch_size", 7]
    three.run(train_on_letters, tmp_path / "three", *flags)  # Their counts include dummy batches.
    assert train_on_letters(tmp_path / "one", *flags) == Counter(LETTERS)
    assert toys.difference(toys.weights(tmp_path / "three"), toys.weights(tmp_path / "one")) < 1e-5
