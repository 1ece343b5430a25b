"""A launch does what it was asked, or is refused: it never goes on with a change that has no effect."""

import errno
import fcntl
import os
import shutil

import psutil
import pytest
import torch
from safetensors.torch import save_file

import research
import toys
from command_lines import refused, surestep
from conftest import layouts
from surestep import SurestepError
from surestep.run import job, lease


def assert_refused(layout, folder, words, **options):
    before = toys.contents(folder)
    for error in layout.attempt(toys.train, folder, **options):
        assert isinstance(error, SurestepError) and words in str(error)
    assert toys.contents(folder) == before


@layouts("single", "ddp3")
def test_a_change_that_no_step_would_apply_is_refused(tmp_path, layout):
    layout.train(tmp_path, max_steps=3, patience=2)
    for more in ({"patience": 5}, {"patience": None}, {"patience": 2, "resume": "step_3"}):
        assert_refused(layout, tmp_path, "lr was 0.01 and is now 0.5", max_steps=3, lr=0.5, **more)
    layout.train(tmp_path, max_steps=3, patience=5)  # It would have given the same run.
    assert toys.status(tmp_path)["status"] == "finished"


@layouts("single", "ddp3")
def test_a_longer_run_whose_patience_has_run_out_does_not_pass_for_one_with_another_lr(tmp_path, layout):
    options = {"eval_step": 1, "patience": 1, "min_delta": 100, **toys.CONSTANT}
    layout.train(tmp_path, **options)
    weights = toys.weights(tmp_path)
    for error in layout.attempt(toys.train, tmp_path, max_steps=20, lr=0.5, **options):
        assert isinstance(error, SurestepError) and "lr was 0.01 and is now 0.5" in str(error)
    assert toys.status(tmp_path)["status"] == "finished" and toys.record(tmp_path)["config"]["lr"] == 0.01
    layout.train(tmp_path, **options)
    assert toys.difference(toys.weights(tmp_path), weights) == 0
    layout.train(tmp_path, lr=0.5, **options | {"patience": 2})
    assert toys.column(tmp_path, "train/lr") == [(1, 0.01), (2, 0.01), (3, 0.5)]


@layouts("single", "ddp3")
def test_what_the_checkpoint_has_made_impossible_is_refused(tmp_path, layout):
    save_file(toys.Tagger().state_dict(), other := tmp_path / "other.safetensors")
    run = layout.train(tmp_path / "run", stop=4)
    assert_refused(layout, run, "length is now 3 steps, but its checkpoint is already at step 4", max_steps=3)
    assert_refused(layout, run, "no step would be trained", max_steps=4, lr=0.5)
    assert_refused(layout, run, "skip_steps names step 2", skip_steps=[2, 7])
    assert_refused(layout, run, "init_from was None and is now", init_from=other, resume="step_4")
    layout.train(run, max_steps=4)
    assert toys.status(run)["status"] == "finished"


def test_a_named_checkpoint_or_a_fork_does_not_pass_for_another_model(tmp_path, tiny_models):
    from transformers import AutoModelForCausalLM

    other = shutil.copytree(tiny_models / "gpt", tmp_path / "other")
    model = AutoModelForCausalLM.from_pretrained(other)
    model.transformer.ln_f.bias.data += 1
    model.save_pretrained(other)
    (data := tmp_path / "data.jsonl").write_text("".join(f'{{"text": "the sum of {n}"}}\n' for n in range(40)))
    flags = ["--train_data", data, "--work_dir", run := tmp_path / "run", "--batch_size", 2, "--log_to", "none"]
    surestep(*flags, "--model", tiny_models / "gpt", "--max_steps", 1)
    for command in ([*flags, "--resume", "step_1"], ["fork", run, tmp_path / "fork"]):
        with refused("(?s)other are not those that the run started with.*init_from"):
            surestep(*command, "--model", other, "--max_steps", 2)
    copy = shutil.copytree(tiny_models / "gpt", tmp_path / "copy")
    surestep(*flags, "--resume", "step_1", "--model", copy, "--max_steps", 2)


def load_whole_and_in_part(folder, **options):
    model = research.Net(norm=True)
    model.middle.requires_grad_(False)
    made = research.trainer(folder / "run", model=model, **options)
    for name in ("middle.weight", "encoder.1.running_var"):
        with pytest.raises(SurestepError, match=f"{name} .* is missing"):
            made.load(folder / f"{name}.pt")
    made.load(folder / "encoder.1.num_batches_tracked.pt")
    return made.predict(research.pairs())


@layouts("single", "ddp3")
def test_load_needs_the_frozen_weights_and_the_buffers(tmp_path, layout):
    source, inputs = research.Net(norm=True, seed=1), research.pairs().tensors[0]
    source(inputs)  # This moves BatchNorm's statistics.
    for name in source.state_dict():
        torch.save({key: value for key, value in source.state_dict().items() if key != name}, tmp_path / f"{name}.pt")
    for predicted in layout.run(load_whole_and_in_part, tmp_path):
        torch.testing.assert_close(predicted, source.eval()(inputs))


def load_and_train(work_dir, weights, stop=None):
    made = research.trainer(work_dir, stop)
    made.load(weights)
    made.train()


@layouts("single", "ddp3")
def test_a_checkpoint_replaces_loaded_weights_only_if_the_run_began_with_them(tmp_path, layout):
    run, first, second = tmp_path / "run", tmp_path / "1.pt", tmp_path / "2.pt"
    torch.save(research.Net(seed=1).state_dict(), first)
    torch.save(research.Net(seed=2).state_dict(), second)
    for weights, stop in ((first, 2), ("last", 4), (first, None)):
        layout.run(load_and_train, run, weights, stop)
        for wrong in (second, run / "step_2") if stop == 4 else (second,):
            for error in layout.attempt(load_and_train, run, wrong):
                assert "not from the weights that load() has loaded" in str(error)
    assert toys.difference(toys.weights(run), research.plain_loop(research.Net(seed=1))) < 2e-5


@layouts("single", "ddp3")
@pytest.mark.parametrize("damaged", ["here", "far", None])
def test_a_mirror_that_is_ahead_loses_no_line_of_the_local_metrics(tmp_path, layout, damaged):
    here, far = tmp_path / "here", tmp_path / "far"
    layout.train(here, stop=2, mirror=far)
    layout.train(tmp_path / "elsewhere", stop=4, mirror=far)
    if damaged:
        file = tmp_path / damaged / "metrics.jsonl"
        file.write_bytes(b"\xff" + file.read_bytes())
    before = (here / "metrics.jsonl").read_bytes()
    layout.train(here, stop=5, mirror=far)
    kept = here / "set_aside_metrics.jsonl"
    assert kept.read_bytes() == before if damaged else not kept.exists()
    assert [step for step, _ in toys.column(here)][-4:] == [2, 3, 4, 5]


def train_under_a_launcher(work_dir, job_name, attempt, stop):
    """Rank 0 is on a node that has just joined, if there are others. Their launcher has run for an hour."""
    worker = psutil.Process()
    has_joined = os.environ.get("RANK") == "0"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "_find_attempts", lambda: {job_name: attempt})
        patch.setattr(job, "_trainers", type(job._trainers)(list))
        made = toys.trainer(work_dir, time_limit="59m", stop=stop)
        patch.setenv("TORCHELASTIC_RUN_ID", "same")
        patch.setattr(job, "_find_worker", lambda: worker)
        started_at = worker.parent().create_time() + (0 if has_joined else 3600)
        patch.setattr(worker, "create_time", lambda: started_at)
        patch.setattr(worker, "parent", psutil.Process().parent)
        made.train()
    return made.train_state["step"]


@layouts("single", "ddp3")
def test_the_time_limit_goes_on_counting_when_a_node_joins(tmp_path, layout):
    for job_name, attempt, stop, reached in (("a", "1", 2, 2), ("a", "2", 6, 3), ("b", "1", 6, 6)):
        assert set(layout.run(train_under_a_launcher, tmp_path, job_name, attempt, stop)) == {reached}


def test_a_second_job_is_refused_on_a_disk_without_locks(tmp_path, monkeypatch):
    def lockf(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", lockf)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.2)
    with lease.holding_lease(tmp_path / ".lock") as is_held, pytest.raises(SurestepError, match="Another live job"):
        assert is_held
        toys.train(tmp_path, max_steps=2)
    toys.train(tmp_path, max_steps=2)  # The other job's token is still in the file.
