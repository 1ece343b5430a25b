"""A good run prints no warning and no bar of another library, and a real warning still gets through."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import launching
import tiny_tasks
from command_lines import ROWS, SMALL, classify, jsonl, sums, surestep, table
from surestep import Trainer

FLAGS = ["--max_steps", 2, "--batch_size", 2]


def run_every_task(folder, models):
    """Libraries warn as they are imported, and only once, so this needs a new process."""
    chats = [
        {"messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]}
        for row in sums(20)
    ]
    rows = [(number, f"{text} {number}", label) for number, (text, label) in enumerate(ROWS)]
    reviews = table(folder / "reviews.csv", rows, ("id", "text", "label"))
    pairs = [{"source": f"item {number}", "target": f"a cat is {number}"} for number in range(20)]
    (folder / "story.txt").write_text("".join(f"This is line {number}.\n" for number in range(200)))
    tasks = {
        "causal_lm": (models / "gpt", jsonl(folder / "chats.jsonl", chats), "--lora_rank", 2, "--sample_tokens", 4),
        "classification": (models / "bert", reviews),
        "token_classification": (models / "bert", jsonl(folder / "tags.jsonl", tiny_tasks.tagged(20))),
        "preference": (models / "gpt", jsonl(folder / "preferences.jsonl", tiny_tasks.preferences(20))),
        "seq2seq": (folder / "t5", jsonl(folder / "pairs.jsonl", pairs), "--eval_generate", "false"),
    }
    surestep(*SMALL, "--train_data", folder / "story.txt", "--work_dir", folder / "small")
    for task, (model, data, *more) in tasks.items():
        flags = ["--task", task, "--model", model, "--train_data", data, "--work_dir", folder / task, *FLAGS, *more]
        surestep(*flags)
        surestep(*flags, "--eval_only")
    surestep("--work_dir", folder / "classification", "--predict", reviews)
    surestep("export", folder / "causal_lm", folder / "merged", "--as", "model")


def run_scripts(folder):
    """Train a plain module and a transformers model as a user's script would."""
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.utils.logging import is_progress_bar_enabled

    options = {"max_steps": 2, "batch_size": 2, "progress": "none"}
    points = [(torch.full((3,), float(number)), number % 2) for number in range(8)]
    Trainer(nn.Linear(3, 2), points, points, loss_fn=nn.CrossEntropyLoss(), work_dir=folder / "a", **options).train()
    config = LlamaConfig(vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    texts = [dict.fromkeys(("input_ids", "labels"), torch.arange(number, number + 4)) for number in range(8)]
    Trainer(LlamaForCausalLM(config), texts, texts, work_dir=folder / "b", **options).train()
    assert is_progress_bar_enabled() and "DS_ACCELERATOR" not in os.environ


def quiet_output(command, folder):
    """Return the standard output of a command that must print no warning, and nothing on standard error."""
    environment = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    done = subprocess.run(
        [str(word) for word in command],
        cwd=folder,
        env=environment | {"PYTHONPATH": launching.PATH},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    assert "warning" not in done.stdout.lower(), done.stdout
    return done.stdout


def test_the_built_in_tasks_print_no_warning(tmp_path, tiny_models):
    tiny_tasks.encoder_decoder(tmp_path / "t5")
    output = quiet_output([sys.executable, __file__, tmp_path, tiny_models], tmp_path)
    assert output.count("The model is in ") == 6 and 'not used: "id"' in output
    assert output.count("The model gets a new head, which starts with random weights: classifier.") == 2


@pytest.mark.slow
def test_a_script_on_two_ranks_prints_no_warning(tmp_path):
    assert quiet_output([*launching.torchrun(2), __file__, tmp_path], tmp_path).count("The model is in ") == 2


@pytest.fixture
def transformers_said():
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    yield messages
    logging.getLogger("transformers").removeHandler(handler)


@pytest.mark.parametrize(
    ("flags", "weight"),
    [(["--model_kwargs", "num_hidden_layers=1"], "encoder.layer.1"), (["--eval_only"], "classifier.weight")],
    ids=["a layer is dropped", "a random head is evaluated"],
)
def test_transformers_still_reports_any_other_difference(tmp_path, tiny_models, transformers_said, flags, weight):
    work_dir = "none" if "--eval_only" in flags else tmp_path / "run"
    classify(tiny_models, work_dir, "--train_data", table(tmp_path / "a.csv", ROWS), *FLAGS, *flags)
    assert any("LOAD REPORT" in message and weight in message for message in transformers_said)


def test_a_run_leaves_the_settings_of_other_libraries_as_they_were(tmp_path, tiny_models):
    from huggingface_hub.utils import are_progress_bars_disabled
    from transformers.utils.logging import is_progress_bar_enabled, set_tqdm_hook

    classify(tiny_models, tmp_path / "run", "--train_data", table(tmp_path / "a.csv", ROWS), *FLAGS)
    assert is_progress_bar_enabled() and not are_progress_bars_disabled() and set_tqdm_hook(None) is None
    assert not logging.getLogger("transformers.modeling_utils").filters


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[1:]]
    if len(paths) == 2:
        run_every_task(*paths)
    else:
        run_scripts(*paths)
