"""The token cache: that it holds the tokens of the whole file, and notices damage."""

import multiprocessing
import os
import signal

import numpy as np
import pytest

from command_lines import jsonl
from surestep import SurestepError
from surestep.tasks.causal_lm import encoder, formats
from surestep.tasks.readers.source import DataSource
from surestep.tasks.text import token_cache
from surestep.tasks.text.token_cache import load_or_tokenize


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SURESTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def tokenizer(tiny_models):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_models / "gpt")


def store_of(path, tokenizer):
    made = encoder.CausalLMEncoder(tokenizer, formats.CausalLMReader(None, None, None, None), 64, "keep_start")
    return load_or_tokenize(DataSource(str(path), "train_data", formats.CAUSAL_LM_COLUMNS), made)


@pytest.mark.parametrize(
    "piece", [" = What is = \n \n the sum , of one . \n", "What is the sum of one and two? ", "我的退款。\n", "\n \t"]
)
def test_running_text_gives_the_tokens_of_the_whole(tmp_path, tokenizer, piece):
    (tmp_path / "a.txt").write_text(text := piece * (300_000 // len(piece)) + "end", "utf-8")
    assert store_of(tmp_path / "a.txt", tokenizer).ids.tolist() == tokenizer(text).input_ids


DAMAGES = {
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_noticed_and_built_again(tmp_path, tokenizer, said, damage):
    data = jsonl(tmp_path / "a.jsonl", [{"text": f"What is {number}?"} for number in range(20)])
    store = store_of(data, tokenizer)
    whole = {path: path.read_bytes() for path in store.folder.iterdir()}
    assert len(whole) == 6 and np.any(store.ids)
    for path in whole:
        DAMAGES[damage](path)
        store_of(data, tokenizer)
        assert {path: path.read_bytes() for path in store.folder.iterdir()} == whole
    assert sum("is being rebuilt" in message for message in said) == (5 if damage == "deleted" else 6)


def test_a_failed_build_leaves_no_draft(tmp_path, tokenizer, cache):
    with pytest.raises(SurestepError, match="line 1201"):
        store_of(jsonl(tmp_path / "a.jsonl", [{"text": "What is"}] * 1200 + [{"text": [1]}]), tokenizer)
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


@pytest.mark.slow
def test_the_draft_of_a_killed_build_is_removed_by_a_run_on_other_data(tmp_path, tokenizer, cache):
    store_of(data := jsonl(tmp_path / "a.jsonl", [{"text": "What is"}]), tokenizer)
    whole = set(cache.iterdir())
    other = jsonl(tmp_path / "b.jsonl", [{"text": "the sum"}])

    def build_and_die():
        token_cache._write_files = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        store_of(other, tokenizer)

    process = multiprocessing.get_context("fork").Process(target=build_and_die)
    process.start()
    process.join()
    assert any(path.is_dir() for path in set(cache.iterdir()) - whole)
    store_of(data, tokenizer)
    assert [path.suffix for path in set(cache.iterdir()) - whole] == [".lock"]
