"""A finished run stays what it is, and a run is never carried on as another."""

import re
import shutil

import pytest
import torch
from torch.optim.lr_scheduler import ChainedScheduler, LambdaLR, StepLR
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

import toys
from command_lines import jsonl, sums, surestep
from conftest import layouts
from launching import TOY
from surestep import SurestepError
from toys import Tagger, Tokens, contents, difference, weights

pytestmark = pytest.mark.slow


def fold(number, size=64):
    return Subset(Tokens(size), [index for index in range(size) if index % 4 != number])


class Relabelled(Tokens):
    def __getitem__(self, index):
        example = super().__getitem__(index)
        return example | {"labels": example["labels"].flip(0)}


class Stream:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


def sampled(first):
    return DataLoader(Tokens(64), 2, sampler=SubsetRandomSampler(range(first, first + 48)), collate_fn=toys.pad)


def own_sgd(lr):
    model = Tagger()
    return {"model": model, "optimizers": torch.optim.SGD(model.parameters(), lr)}


def scheduled(make):
    options = own_sgd(0.1)
    scheduler = make(options["optimizers"])
    return options | ({"optimizers": (options["optimizers"], scheduler)} if scheduler else {})


def with_layer(layer):
    model = Tagger()
    model.drop = layer
    return {"model": model}


def probe(frozen):
    model = Tagger()
    model.embed.requires_grad_(not frozen)
    return {"model": model}


OTHER_WAYS = {
    "what is trained was 7 tensors": probe,
    "activation was .*ReLU.*Tanh": lambda other: with_layer(torch.nn.Tanh() if other else torch.nn.ReLU()),
    "class was lr_scheduler and is now StepLR": lambda other: scheduled(lambda sgd: other and StepLR(sgd, 3)),
    "factor at step 1 was": lambda other: scheduled(lambda sgd: LambdaLR(sgd, lambda step: (0.9 - other / 2) ** step)),
    "step_size was 2 and is now 3": lambda other: scheduled(lambda sgd: ChainedScheduler([StepLR(sgd, 2 + other)])),
    "the validation data has (c)hanged": lambda other: {"val": Stream(fold(other, 12))},
    "lr was 0.01 and is now 0.02": lambda other: {"lr": 0.02 if other else 0.01},
    "batch_size was 2 and is now 4": lambda other: {"batch_size": 4 if other else 2, "global_batch_size": None},
    "its length in steps was 12 and is now 8": lambda other: {"max_steps": 8 if other else 12},
    "monitor_mode was auto and is now max": lambda other: {"monitor_mode": "max" if other else "auto"},
    r"dropout was \[0.1\] and is now \[0.3\]": lambda other: {"model": Tagger(0.3 if other else 0.1)},
    "lr was 0.1 and is now 0.5": lambda other: own_sgd(0.5 if other else 0.1),
    "optimizer all was .*0.1.* and is now .*0.5": lambda other: {"optimizers": {"all": {"lr": 0.5 if other else 0.1}}},
    "the training data has changed": lambda other: {"data": fold(other)},
    "the training data has (c)hanged": lambda other: {"data": Relabelled() if other else Tokens()},
    "the training data has c(h)anged": lambda other: {"data": sampled(other)},
    "the training data has ch(a)nged": lambda other: {"data": Stream(fold(other))},
    "the validation data has changed": lambda other: {"val": Relabelled(11) if other else Tokens(11)},
}


@pytest.mark.parametrize("message", OTHER_WAYS)
def test_a_finished_run_refuses_other_data_and_options_and_names_the_ways_out(tmp_path, message):
    first = toys.trainer(tmp_path, **OTHER_WAYS[message](0)).train()
    assert toys.trainer(tmp_path, **OTHER_WAYS[message](0)).train() == first
    before = contents(tmp_path)
    with pytest.raises(SurestepError, match=f"(?s)holds a finished run.*{message}.*work_dir.*overwrite.*patience"):
        toys.train(tmp_path, **OTHER_WAYS[message](1))
    assert contents(tmp_path) == before


@layouts("ddp", "zero3")
def test_all_ranks_refuse_together(tmp_path, layout):
    layout.train(tmp_path, data=fold(0))
    assert all("training data has changed" in str(each) for each in layout.attempt(toys.train, tmp_path, data=fold(1)))


def test_the_same_command_trains_nothing_and_leaves_the_record_alone(tmp_path, said):
    toys.train(tmp_path, test_dataset=Tokens(9))
    record, lines, results = toys.record(tmp_path), toys.lines(tmp_path), contents(tmp_path / "final")
    said.clear()
    toys.train(tmp_path, test_dataset=Tokens(9), log_step=3, num_workers=1, save_total_limit=5)
    assert "already finished at step 12, so nothing was trained" in said[-1]
    assert not any("resuming" in message for message in said)
    assert toys.record(tmp_path) | {"launches": 0} == record | {"launches": 0}
    assert (toys.lines(tmp_path), contents(tmp_path / "final")) == (lines, results)


def test_a_longer_run_may_change_and_keeps_its_earlier_result(tmp_path, said):
    toys.train(tmp_path, val=Tokens())
    final, best = weights(tmp_path), weights(tmp_path, "best")
    toys.train(tmp_path, val=Tokens(), lr=0.02, max_steps=18)
    assert any("lr was 0.01 and is now 0.02" in message for message in said)
    assert (toys.record(tmp_path)["config"]["lr"], toys.record(tmp_path, "final")["step"]) == (0.02, 18)
    assert difference(final, weights(tmp_path, "set_aside_final")) == 0
    assert difference(best, weights(tmp_path, "set_aside_best")) == 0


@pytest.mark.parametrize(("layout", "hook"), [("single", "on_save"), ("ddp", "on_step_end")], indirect=["layout"])
def test_a_run_that_was_declared_finished_stays_so(tmp_path, layout, hook):
    layout.train(tmp_path, save_step=5, callbacks=[toys.FinishAt(5, hook)])
    for max_steps, step in ((12, 5), (13, 13)):
        layout.train(tmp_path, max_steps=max_steps)
        assert (toys.status(tmp_path)["status"], toys.status(tmp_path)["step"]) == ("finished", step)


def test_the_weights_that_it_was_declared_finished_with_are_evaluated(tmp_path):
    toys.train(tmp_path / "scored", eval_step=5, stop=5)
    ((_, loss),) = toys.column(tmp_path / "scored", "eval/loss")
    for callbacks in ([toys.FinishAt(5)], []):
        assert (
            toys.trainer(tmp_path / "run", eval_step=3, save_step=5, callbacks=callbacks).train()["eval/loss"] == loss
        )
    assert [step for step, _ in toys.column(tmp_path / "run", "eval/loss")] == [3, 5]
    assert toys.record(tmp_path / "run", "final")["figures"]["eval/loss"] == loss


def test_the_first_command_is_refused_once_the_run_has_been_trained_past_it(tmp_path):
    toys.train(tmp_path)
    toys.train(tmp_path, max_steps=20, stop=14)
    with pytest.raises(SurestepError, match="since been trained further, to step 14"):
        toys.train(tmp_path)


def test_it_stays_so_after_a_kill_between_its_checkpoint_and_its_export(tmp_path, monkeypatch):
    made = toys.trainer(tmp_path, val=(), save_step=5, callbacks=[toys.FinishAt(5)])
    monkeypatch.setattr(made.backend.model_format, "write", None)
    with pytest.raises(TypeError):
        made.train()
    toys.train(tmp_path, val=())
    assert (toys.record(tmp_path, "final")["step"], toys.status(tmp_path)["reason"]) == (5, "good enough")


def test_a_finished_run_without_its_last_checkpoint_is_still_not_another(tmp_path, unbroken):
    toys.train(tmp_path)
    shutil.rmtree(tmp_path / "epoch_2")
    with pytest.raises(SurestepError, match="holds a finished run"):
        toys.train(tmp_path, lr=0.5)
    toys.train(tmp_path)
    toys.assert_same(unbroken(), tmp_path)


def test_another_runs_checkpoint_in_the_folder_is_refused(tmp_path, unbroken):
    toys.train(tmp_path, stop=3)
    shutil.copytree(unbroken() / "epoch_1", tmp_path / "epoch_1")
    with pytest.raises(SurestepError, match=f"epoch_1 is from run {toys.record(unbroken())['id']}"):
        toys.train(tmp_path)


# overwrite


def relative(folder):
    return {path.relative_to(folder): content for path, (_, content) in contents(folder).items() if content}


@layouts("single", "ddp")
def test_overwrite_sets_the_run_aside_whole_and_starts_again(tmp_path, layout, unbroken):
    layout.train(tmp_path, lr=0.5, seed=1, global_batch_size=4, snapshot_step=6, log_to="tensorboard")
    old, first = relative(tmp_path), toys.record(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    layout.train(tmp_path, overwrite=True)
    assert relative(tmp_path / "set_aside_run") == old and (tmp_path / "notes.txt").exists()
    assert all(toys.record(tmp_path)[key] != first[key] for key in ("id", "wandb_id"))
    toys.assert_same(unbroken(layout), tmp_path)


def test_overwrite_happens_once_for_a_trainer_and_once_for_a_job(tmp_path, monkeypatch, unbroken):
    toys.train(tmp_path, lr=0.5, overwrite=True)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")  # The job's first start died before it got to the folder.
    made = toys.trainer(tmp_path, overwrite=True, callbacks=[toys.StopAt(3), toys.StopAt(5)])
    made.train()
    made.train()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    toys.train(tmp_path, overwrite=True)
    assert [launch["step"] for launch in toys.record(tmp_path)["launches"]] == [0, 3, 5]
    toys.assert_same(unbroken(), tmp_path)


def test_a_kill_in_the_middle_of_overwrite_leaves_no_half_run(tmp_path, monkeypatch, unbroken):
    toys.train(tmp_path, lr=0.5)
    old, rename = relative(tmp_path), type(tmp_path).rename
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(type(tmp_path), "rename", lambda path, to: 1 / 0 if path.name == "epoch_2" else rename(path, to))
        toys.train(tmp_path, overwrite=True)
    toys.train(tmp_path)
    assert relative(tmp_path / "set_aside_run") == old
    toys.assert_same(unbroken(), tmp_path)


def test_overwrite_with_one_of_the_runs_own_checkpoints_is_refused(tmp_path, unbroken, capsys):
    shutil.copytree(unbroken(), tmp_path / "run")
    with pytest.raises(SystemExit):
        surestep(*TOY, "--work_dir", tmp_path / "run", "--overwrite", "--resume", "epoch_1")
    assert re.search("epoch_1, but overwrite would move it", capsys.readouterr().err)


# An adapter's base


def tune(tmp_path, *flags, **options):
    flags = [*flags, *(word for name, value in options.items() for word in (f"--{name}", value))]
    files = ["--model", tmp_path / "base", "--train_data", tmp_path / "data.jsonl", "--work_dir", tmp_path / "run"]
    usual = ["--lora_rank", 2, "--batch_size", 2, "--global_batch_size", 4, "--sample_tokens", 0, "--log_to", "none"]
    surestep(*files, *usual, *flags)


def test_an_adapter_is_refused_on_other_base_weights_and_taken_in_any_precision(tmp_path, tiny_models, two, capsys):
    from safetensors.torch import load_file, save_file

    base = shutil.copytree(tiny_models / "gpt", tmp_path / "base") / "model.safetensors"
    jsonl(tmp_path / "data.jsonl", sums(12))
    two.run(tune, tmp_path, max_steps=1, deepspeed="zero3", mixed_precision="bf16")
    tune(tmp_path, max_steps=2)
    tensors = load_file(base)
    tensors["transformer.wte.weight"][[7, 8]] = tensors["transformer.wte.weight"][[8, 7]]
    save_file(tensors, base, {"format": "pt"})
    before = contents(tmp_path / "run")
    for flags in (["--max_steps", 3], ["--eval_only", tmp_path / "run/final"]):
        with pytest.raises(SystemExit):
            tune(tmp_path, *flags)
        assert "base weights" in capsys.readouterr().err
    assert contents(tmp_path / "run") == before
