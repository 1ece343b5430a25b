"""What is a secret is written nowhere, and what is none stays readable."""

import json
import sys

import pytest

import toys
from command_lines import SMALL, jsonl, sums
from surestep.cli import main
from surestep.config.secrets import matches_redacted, redact, redact_command, redact_diff


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [
        *((name, True) for name in ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "apiToken")),
        *((name, False) for name in ("TOKENIZER_PATH", "HF_TOKEN_PATH", "MAX_TOKENS", "GIT_AUTHOR_NAME", "EOS_TOKEN")),
    ],
)
def test_a_variable_goes_by_the_words_of_its_name(monkeypatch, name, is_secret):
    monkeypatch.setenv(name, "some/long-value")
    assert redact({"model": "some/long-value"}) == {"model": "***" if is_secret else "some/long-value"}


def test_an_option_goes_by_its_name():
    plain = {"pad_token": "<pad>", "add_tokens": ["<a>"], "sample_tokens": 5, "model_kwargs": {"token": True}}
    assert redact(plain) == plain
    secret = {"model_kwargs": {"token": "a", "use_auth_token": "b"}, "openai_api_key": "c"}
    assert redact(secret) == {"model_kwargs": {"token": "***", "use_auth_token": "***"}, "openai_api_key": "***"}


@pytest.mark.parametrize(
    "words", [["--model_kwargs", "token=xyz"], ["--hub_token", "xyz"], ["--model_kwargs", '{"token": "xyz", "a": 1}']]
)
def test_a_command_line_loses_only_the_secret(words):
    assert redact_command([*words, "--lr", "1"]) == [*(word.replace("xyz", "***") for word in words), "--lr", "1"]


def test_a_diff_loses_the_secrets_of_settings_and_keeps_its_code():
    settings = "diff --git a/a.yaml b/a.yaml\n model_kwargs:\n-  token: xyz\n+token: 'xyz'\n+pad_token: <pad>\n"
    code = "diff --git a/a.py b/a.py\n+load(name, token=token)\n"
    assert redact_diff(settings + code) == settings.replace("xyz", "***") + code


def test_a_hidden_part_of_a_stored_option_matches_any_text():
    assert matches_redacted({"model": "***/base"}, {"model": "/models/base"})
    assert not matches_redacted({"model": "***/base"}, {"model": "/models/large"})


def test_a_run_stores_no_token_and_resumes_with_a_new_one(tmp_path, tiny_models, monkeypatch):
    monkeypatch.setenv("TOKENIZER_PATH", base := str(tiny_models / "gpt"))
    flags = [*SMALL, "--model", base, "--train_data", jsonl(tmp_path / "a.jsonl", sums(20)), "--lora_rank", 2]
    flags += ["--work_dir", work_dir := tmp_path / "run", "--log_to", "tensorboard", "wandb"]
    for steps in (2, 3):
        words = [*flags, "--max_steps", steps, "--model_kwargs", f"token=made-up-{steps}-token"]
        monkeypatch.setattr(sys, "argv", ["train.py", *map(str, words)])
        main()
    assert toys.record(work_dir)["launches"][-1]["resumed_from"]
    files = [path for path in work_dir.rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files) and any("tfevents" in path.name for path in files)
    assert [path for path in files if b"made-up-" in path.read_bytes()] == []
    assert "***" not in (work_dir / "final/README.md").read_text().replace("\\", "").partition("token")[0]
    assert json.loads((work_dir / "final/adapter_config.json").read_text())["base_model_name_or_path"] == base
    assert toys.record(work_dir)["config"]["model"] == base
