"""`surestep fork` and `surestep resume`."""

import json
import shutil

import pytest

import spiky
import toys
from command_lines import ROWS, SMALL, classify, jsonl, refused, sums, surestep, table
from spiky import SPIKE

NOISY = {"dropout": 0.2, "enable_ema": True, "eval_step": 4, "lr_scheduler": "cosine"}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return spiky.run(tmp_path_factory.mktemp("runs") / "parent")


def assert_is_the_plain_loop(work_dir, **loop):
    assert toys.difference(toys.weights(work_dir), spiky.plain_loop(**loop).state_dict()) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 7, 20, 23])
def test_a_fork_without_changes_has_its_parents_bits_log_and_best(tmp_path, step):
    parent = spiky.run(tmp_path / "parent", **NOISY)
    before = toys.contents(parent)
    surestep("fork", parent, fork := tmp_path / "new/fork", "--step", step)
    toys.assert_same(fork, parent)
    assert toys.record(fork, "best")["best"] == toys.record(parent, "best")["best"]
    assert toys.contents(parent) == before and [each.name for each in fork.parent.iterdir()] == ["fork"]
    origin = toys.record(fork)["forked_from"]
    assert (origin["run"], origin["id"], origin["step"]) == (str(parent), toys.record(parent)["id"], step)
    assert toys.record(fork)["id"] != origin["id"]


def test_changed_options_hold_from_the_next_step_and_a_fork_is_explained_and_forked(parent, tmp_path):
    surestep("fork", parent, fork := tmp_path / "fork", "--step", 13, "--lr", 0.03, "--save_total_limit", 1)
    assert_is_the_plain_loop(fork, rate=lambda step: 0.01 if step <= 13 else 0.03)
    assert spiky.as_json("compare", parent, fork)[1]["options"]["lr"] == "0.01, 0.03 from step 14"
    found = spiky.as_json("explain", fork, "--step", SPIKE)
    assert (found["is_exact"], found["replayed_from"]) == (True, 0)
    surestep("fork", fork, second := tmp_path / "second", "--step", 30, "--lr", 0.02)
    assert_is_the_plain_loop(second, rate=lambda step: 0.01 if step <= 13 else 0.03 if step <= 30 else 0.02)
    assert spiky.exit_code("verify", fork) == spiky.exit_code("verify", second) == 0


@pytest.mark.parametrize("step", [[], ["--step", SPIKE], ["--step", 40]], ids=str)
def test_a_fork_begins_before_a_step_that_it_leaves_out(parent, tmp_path, step, said):
    for _ in range(2):
        surestep("fork", parent, tmp_path, *step, "--skip_steps", SPIKE)
    assert_is_the_plain_loop(tmp_path, without=[SPIKE])
    assert toys.record(tmp_path)["forked_from"]["step"] == SPIKE - 1 and "already finished" in said[-1]


def test_steps_to_skip_are_added_to_the_parents(tmp_path):
    parent = spiky.run(tmp_path / "parent", skip_steps="3,35")
    surestep("fork", parent, tmp_path / "more", "--skip_steps", SPIKE)
    assert_is_the_plain_loop(tmp_path / "more", without=[3, SPIKE, 35])
    surestep("fork", parent, tmp_path / "none", "--step", 20, "--skip_steps", "[]")
    assert [spiky.as_json("show", tmp_path / name)["left_out"] for name in ("more", "none")] == [
        ["3", "27", "35"],
        ["3"],
    ]


@pytest.mark.slow
def test_characters_keep_their_numbers_in_a_fork_with_a_corrected_file(tmp_path):
    def with_first(text):
        return jsonl(tmp_path / f"{len(text)}.jsonl", [{"question": text, "answer": "It is"}, *sums(40)])

    surestep("--train_data", with_first("What!"), *SMALL, "--save_step", 2, "--work_dir", parent := tmp_path / "parent")
    surestep("fork", parent, fork := tmp_path / "fork", "--step", 2, "--train_data", with_first("What"))
    surestep("resume", fork, "--max_steps", 5)
    assert (fork / "final/tokenizer.json").read_text() == (parent / "final/tokenizer.json").read_text()
    with refused("has the characters '#', for which the run's model has no weights"):
        surestep("fork", parent, tmp_path / "other", "--step", 2, "--train_data", with_first("What #"))


def test_and_so_do_labels(tmp_path, tiny_models):
    def with_first(label):
        return table(tmp_path / f"{label}.csv", [("good film", label)] * 3 + ROWS)

    classify(tiny_models, parent := tmp_path / "parent", "--train_data", with_first("other"), "--save_step", 2)
    surestep("fork", parent, fork := tmp_path / "fork", "--step", 2, "--train_data", with_first("NA"))
    assert (fork / "final/config.json").read_text() == (parent / "final/config.json").read_text()
    with refused("has the labels 'zero'"):
        surestep("fork", parent, tmp_path / "other", "--step", 2, "--train_data", with_first("zero"))


def test_starting_weights_that_have_changed_are_noticed_also_before_the_first_log_line(parent, tmp_path):
    shutil.copytree(parent / "step_10", source := tmp_path / "source")
    run = spiky.run(tmp_path / "run", init_from=source, init_step=True)
    with refused("init_step made the run begin after step 10"):
        surestep("fork", run, tmp_path / "fork", "--step", 5)
    run = spiky.run(tmp_path / "other", init_from=source)
    shutil.copytree(parent / "step_20", source, dirs_exist_ok=True)
    with refused(f"differs from the run's.*init_from {source} may not hold.*Give --step 0"):
        surestep("fork", run, tmp_path / "fork", "--step", 3)
    shutil.copytree(parent / "step_10", source, dirs_exist_ok=True)
    surestep("fork", run, tmp_path / "fork", "--step", 3, "--global_batch_size", 8)
    assert spiky.as_json("compare", run, tmp_path / "fork")[1]["options"]["global_batch_size"] == "4, 8 from step 4"


def test_a_fork_keeps_an_earlier_best(tmp_path):
    parent = spiky.run(tmp_path / "parent", eval_step=10, monitor="loss", monitor_mode="max")
    surestep("fork", parent, tmp_path / "fork", "--step", 30)
    assert toys.record(tmp_path / "fork", "best")["step"] == 10 == toys.record(parent, "best")["step"]
    assert toys.difference(toys.weights(tmp_path / "fork", "best"), toys.weights(parent, "best")) == 0
    assert not list((tmp_path / "fork").glob("set_aside*"))


def test_a_fork_may_take_other_data_and_a_resume_of_it_may_not(parent, tmp_path, said):
    surestep("fork", parent, tmp_path, "--step", 20, "--seed", 1, "--max_steps", 30)
    assert any("contain different examples" in each and "seed was 42 and is now 1" in each for each in said)
    assert spiky.as_json("explain", tmp_path, "--step", 15)["is_exact"]
    assert spiky.as_json("explain", tmp_path, "--step", 25)["is_exact"]
    with refused("seed was 1 and is now 2"):
        surestep("resume", tmp_path, "--seed", 2, "--max_steps", 40)


def test_a_fork_sends_nothing_to_its_parents_mirror(tmp_path, said):
    parent = spiky.run(tmp_path / "parent", mirror=tmp_path / "mirror")
    before = toys.contents(tmp_path / "mirror")
    surestep("fork", parent, tmp_path / "fork", "--step", 25)
    assert spiky.exit_code("verify", parent) == 0 and toys.contents(tmp_path / "mirror") == before
    assert any("does not inherit its parent's mirror" in each for each in said)


def test_a_zero_run_is_forked_on_its_ranks(tmp_path, two):
    two.run(spiky.run, tmp_path / "parent", deepspeed="zero2", **NOISY)
    two.run(surestep, "fork", tmp_path / "parent", tmp_path / "fork", "--step", 23)
    toys.assert_same(tmp_path / "fork", tmp_path / "parent")


def test_forks_that_are_refused(parent, tmp_path):
    other = spiky.run(tmp_path / "other", max_steps=1)
    before = toys.contents(other)
    for words, message in (
        ([other], "already holds a run"),
        ([parent], "already holds a run"),
        ([parent / "inside"], "lies inside"),
        ([tmp_path / "new", "--step", 41], "has only reached step 40"),
        ([tmp_path / "new", "--lrr", 1], 'Did you mean "lr"'),
        ([tmp_path / "new", "--gradient_accumulation_steps", 4], "Give --global_batch_size"),
        ([tmp_path / "new", "--overwrite"], "overwrite cannot be changed in a fork"),
    ):
        with refused(message):
            surestep("fork", parent, *words)
    assert list(tmp_path.iterdir()) == [other] and toys.contents(other) == before
    with refused("greater max_steps"):
        surestep("fork", parent, tmp_path / "new")
    with refused("cannot continue from its parent's step 20: optimizer was AdamW and is now SGD"):
        surestep("fork", parent, tmp_path / "new", "--step", 20, "--optimizer", "sgd")
    assert list(tmp_path.iterdir()) == [other]
    surestep("fork", parent, tmp_path / "new", "--max_steps", 42)
    assert toys.status(tmp_path / "new")["step"] == 42


def test_resume_needs_neither_the_flags_nor_the_config_nor_the_launchers_settings(tmp_path, monkeypatch):
    spiky.run(tmp_path / "unbroken", mixed_precision="bf16", **NOISY)
    (config := tmp_path / "run.yaml").write_text(json.dumps(NOISY | {"overwrite": True}))
    with monkeypatch.context() as patch, pytest.raises(toys.Crash):
        patch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
        patch.setattr("surestep.engine.Trainer.maybe_eval", lambda self: toys.CrashAt(25).on_step_end(self))
        spiky.run(tmp_path / "run", config=config, lr_scheduler=None)
    config.unlink()
    surestep("resume", tmp_path / "run")
    assert toys.record(tmp_path / "run")["launches"][-1]["resumed_from"] == "step_20"
    assert toys.difference(toys.weights(tmp_path / "run"), toys.weights(tmp_path / "unbroken")) == 0
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cosine").mkdir()  # The value of an option that takes no path is not taken for this folder.
    surestep("resume", "run", "--num_epoch", 1.5, "--progress", "none", "--wandb_name", "cosine")
    assert toys.status(tmp_path / "run")["step"] == 60
    assert toys.record(tmp_path / "run")["config"]["wandb_name"] == "cosine"


def test_a_secret_has_to_be_given_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "not for the record")
    spiky.run(tmp_path, fault="not for the record", max_steps=2)
    assert "not for the record" not in (tmp_path / "run.json").read_text()
    with refused("held a secret.*--fault again"):
        surestep("resume", tmp_path)
    surestep("resume", tmp_path, "--fault", "not for the record", "--max_steps", 3)
