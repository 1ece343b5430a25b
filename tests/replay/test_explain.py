"""`surestep explain`, against a plain loop."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import recipes
import spiky
import toys
from command_lines import refused, surestep
from conftest import layouts
from launching import Job
from spiky import CULPRIT, SPIKE, as_json, assert_explains
from surestep import Callback, Trainer


def explain(work_dir, step=SPIKE, *flags):
    return as_json("explain", work_dir, "--step", step, *flags)


@pytest.fixture(scope="module")
def work_dir(tmp_path_factory):
    return spiky.run(tmp_path_factory.mktemp("runs") / "run", eval_step=3)


@pytest.mark.parametrize(("step", "start"), [(1, 0), (10, 0), (11, 10), (SPIKE, 20), (40, 30)])
def test_any_step_is_that_of_the_plain_loop_and_the_run_is_untouched(work_dir, step, start):
    before = toys.contents(work_dir)
    found = explain(work_dir, step)
    assert_explains(found, step)
    assert (found["replayed_from"], found["is_exact"], found["skipped"]) == (start, True, None)
    assert toys.contents(work_dir) == before and list(work_dir.parent.iterdir()) == [work_dir]


def test_data_only_lists_the_examples_and_runs_no_model(work_dir, monkeypatch):
    monkeypatch.setattr(spiky.Net, "forward", lambda self, x: pytest.fail("it has run"))
    examples = explain(work_dir, SPIKE, "--data_only")["examples"]
    assert [(each["place"], each["loss"]) for each in examples] == [
        (f"index {i}", None) for i in spiky.indices_of(SPIKE)
    ]
    assert f"{spiky.pairs()[CULPRIT][1][0]:.4g}" in examples[2]["text"]


@layouts("ddp3", "zero2", "zero3", "fsdp")
def test_a_run_of_any_layout_is_exact_in_its_own_and_close_on_one_process(tmp_path, layout):
    layout.run(spiky.run, tmp_path / "run")
    own, alone = layout.team.run(explain, tmp_path / "run")[0], explain(tmp_path / "run")
    assert own["is_exact"] and alone["gap"] < 1e-4
    assert alone["is_exact"] or f"the run had {layout.world} processes" in alone["notes"][0]
    assert_explains(own)
    assert_explains(alone)


def test_a_bitwise_run_is_exact_on_one_process_with_dropout_and_without_a_checkpoint(tmp_path, three):
    options = {"bitwise": True, "fsdp": True, "dropout": 0.3, "global_batch_size": None, "save_total_limit": 1}
    three.run(spiky.run, tmp_path / "run", **options)
    found = explain(tmp_path / "run", 7)
    assert (found["is_exact"], found["replayed_from"], len(found["examples"])) == (True, 0, 6)


def test_each_step_gets_the_options_of_the_launch_that_trained_it(tmp_path):
    spiky.run(tmp_path / "run", max_steps=12, save_total_limit=1)
    spiky.run(tmp_path / "run", max_steps=22, lr=0.03, skip_steps=15, save_total_limit=1)
    spiky.run(tmp_path / "run", lr=0.02, save_total_limit=1)
    found = explain(tmp_path / "run")
    assert (found["is_exact"], found["replayed_from"]) == (True, 0)
    assert_explains(found, without=[15], rate=lambda step: 0.01 if step <= 12 else 0.03 if step <= 22 else 0.02)
    left_out = explain(tmp_path / "run", 15)
    assert left_out["is_exact"] and "skip_steps" in left_out["skipped"] and left_out["examples"][0]["loss"] > 0


def test_a_damaged_checkpoint_is_passed_over(work_dir, tmp_path, said):
    copy = shutil.copytree(work_dir, tmp_path / "copy")
    (copy / "step_20/optimizer.bin").write_bytes(b"")
    assert explain(copy)["replayed_from"] == 10
    assert any(f"{copy}/step_20/optimizer.bin has 0 bytes" in each for each in said)


def test_a_replay_that_is_not_the_run_says_so(work_dir):
    found = explain(work_dir, SPIKE, "--fault", "none at all")
    assert found["is_exact"] is False and found["gap"] > 0.9
    assert "THE REPLAY DIFFERS FROM THE LOGGED RUN" in found["notes"][0]


def test_the_step_that_failed_a_run_is_explained(tmp_path):
    with refused(f"surestep explain {tmp_path}/run --step {SPIKE}"):
        spiky.run(tmp_path / "run", fault="nan", max_bad_steps=1)
    found = explain(tmp_path / "run")
    assert (found["examples"][0]["index"], found["examples"][0]["loss"]) == (CULPRIT, "NaN")
    assert f"In index {CULPRIT}, the input contains a NaN" in found["skipped"]


def test_a_run_is_found_from_another_folder_and_after_a_move(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (project / "a_task_of_my_own.py").write_text(
        "import spiky\ndef task(file: str):\n    return spiky.task(open(file).read())\n"
    )
    (project / "fault.txt").write_text("loud")
    monkeypatch.chdir(project)
    spiky.run("runs/a", task="a_task_of_my_own.py:task", file="fault.txt")
    monkeypatch.chdir(tmp_path)
    assert explain("project/runs/a")["is_exact"]
    (project / "runs/a").rename("moved")
    assert explain("moved")["is_exact"]
    (project / "fault.txt").rename("elsewhere.txt")
    assert explain("moved", SPIKE, "--file", "elsewhere.txt")["is_exact"] and Path.cwd() == tmp_path


@pytest.mark.slow
def test_all_commands_work_while_the_run_trains_and_rotates(tmp_path):
    work_dir, toy = tmp_path / "run", ["--task", "toys:task", "--mishap", "slow", "--log_to", "none", "--log_step", 2]
    with Job(1, *toy, "--max_steps", 10**5, "--save_step", 3, "--save_total_limit", 3, "--work_dir", work_dir) as job:
        job.wait_for(lambda: (work_dir / "step_6").exists())
        shown = as_json("show", work_dir)
        assert shown["status"] == "running" and shown["seconds_left"] > 0.05 * 9e4
        assert explain(work_dir, shown["step"])["is_exact"]
        step = as_json("show", work_dir)["checkpoints"][-1]["step"]
        assert spiky.exit_code("verify", work_dir, "--step", step) == 0
        surestep("fork", work_dir, tmp_path / "fork", "--step", step, "--max_steps", step + 1)
        with refused("Another live job"):
            surestep("resume", work_dir)
        assert job.ranks[0].is_alive()
    assert as_json("show", work_dir)["status"] == "killed"


@pytest.mark.slow
def test_a_run_of_the_first_release_is_replayed_with_its_own_tokens(tmp_path):
    work_dir = shutil.copytree(recipes.FORMAT_1 / "lora", tmp_path / "lora")
    inputs = recipes.FORMAT_1 / "lora_inputs"
    found = explain(work_dir, 3, "--base", inputs / "base", "--data", inputs / "sums.jsonl")
    assert found["gap"] < 1e-5 and all("sums.jsonl line " in each["place"] for each in found["examples"])
    assert as_json("show", work_dir)["checkpoints"] == [{"name": "step_5", "step": 5}]


def test_what_cannot_be_explained_is_refused(work_dir, tmp_path):
    spiky.train(tmp_path / "from python", stop=3)
    (stopped := tmp_path / "stopped").mkdir()
    for words, message in (
        ([work_dir], "needs a step. Write: surestep explain RUN --step N"),
        ([work_dir, "--step", "x"], '"x" is not the number of a step'),
        ([work_dir, "--step", 0], "starting at 1"),
        ([work_dir, "--step", 41], "has 40 steps"),
        (["--step", 1, "--lr", 1, work_dir], "needs one run directory before its options, but got 0"),
        ([work_dir, "--step", 1, "--work_dir", "x"], "work_dir cannot be set too"),
        ([work_dir, "--step", 1, "--seed", 1], "no longer contain the examples.*seed was 42"),
        ([work_dir / "step_10", "--step", 1], f"Give the run directory itself, {work_dir}"),
        ([work_dir.parent, "--step", 1], f"such as {work_dir}"),
        ([stopped, "--step", 1], "there is no .*run.json"),
        ([tmp_path / "from python", "--step", 2], r"cannot rebuild its model and data.*trainer\.explain\(2\)"),
    ):
        with refused(message):
            surestep("explain", *words)


def test_an_example_may_be_a_flipped_view_of_an_array(tmp_path):
    images = [np.arange(3, dtype=np.float32)[::-1]] * 2
    options = {"batch_size": 2, "work_dir": tmp_path, "log_to": "none", "loss_fn": lambda output, batch: output.mean()}
    trainer = Trainer(torch.nn.Linear(3, 1), images, collate_fn=lambda rows: torch.tensor(np.stack(rows)), **options)
    assert [example.text for example in trainer.explain(1, data_only=True).examples] == ["[2, 1, 0]"] * 2


@pytest.mark.parametrize("seed", [None, 7])
def test_a_masked_language_models_examples_have_the_masks_that_were_trained(tmp_path, tiny_models, seed):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models / "bert", mask_token="<cls>")
    config = transformers.AutoConfig.from_pretrained(tiny_models / "bert")
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    texts = [dict(tokenizer("What is the sum of one and two? " * (1 + row % 3))) for row in range(8)]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4, seed=seed)
    trained = []

    class Note(Callback):
        def on_step_end(self, trainer):
            trained.append(trainer.batch)

    options = {"batch_size": 4, "max_steps": 2, "shuffle": False, "log_step": 1, "log_to": "none", "work_dir": tmp_path}
    model = transformers.BertForMaskedLM(config)
    trainer = Trainer(model, texts, collate_fn=collator, tokenizer=tokenizer, callbacks=[Note()], **options)
    trainer.train()
    batch = trained[1]
    found = trainer.explain(2)
    for example in found.examples:
        tokens, labels, is_real = (batch[key][example.index - 4] for key in ("input_ids", "labels", "attention_mask"))
        assert example.weight == (labels != -100).sum()
        shown = example.text.replace("⟦", "").replace("⟧", "")
        assert shown.replace("\ufffd", "") == tokenizer.decode(tokens[is_real.bool()]).replace("\ufffd", "")
    total = sum(example.weight for example in found.examples)
    mean = sum(example.weight * example.loss for example in found.examples if example.weight) / total
    assert found.is_exact and mean == pytest.approx(toys.column(tmp_path)[1][1], 1e-5)
