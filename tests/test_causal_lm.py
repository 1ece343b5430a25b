import pytest
import torch

import toys
from surestep.cli import main

pytestmark = pytest.mark.slow
SMALL = ["--layers", 1, "--width", 16, "--heads", 2, "--max_length", 32, "--max_steps", 4, "--log_to", "none"]


def surestep(*flags):
    main([str(flag) for flag in flags])


def test_plain_text_is_scored_on_its_whole_last_tenth(tmp_path, said):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "".join(f"{number} is «{number * number}».\n" for number in range(150))
    (tmp_path / "text.txt").write_text(text)
    surestep(*SMALL, "--train_data", tmp_path / "text.txt", "--work_dir", tmp_path / "run")
    final = tmp_path / "run/final"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(final), AutoTokenizer.from_pretrained(final)
    ids = tokenizer(text[len(text) * 9 // 10 :], return_tensors="pt").input_ids
    assert tokenizer.decode(ids[0]) == text[len(text) * 9 // 10 :]
    windows = [ids[:, start : start + 33] for start in range(0, ids.shape[1] - 1, 32)]
    with torch.no_grad():
        total = sum(model(window, labels=window).loss.item() * (window.shape[1] - 1) for window in windows)
    assert toys.column(tmp_path / "run", "eval/loss")[-1][1] == pytest.approx(total / (ids.shape[1] - 1), abs=1e-5)
    assert any(message.startswith("A sample:") for message in said)
    surestep(*SMALL, "--train_data", tmp_path / "text.txt", "--work_dir", tmp_path / "more", "--model", final)
    assert toys.column(tmp_path / "more", "eval/loss")[-1][1] < total / (ids.shape[1] - 1)
