import errno
import inspect
import json
import math
import os
import shutil
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import toys
from command_lines import SMALL, jsonl, sums, surestep
from surestep.cli.build import build_trainer
from surestep.cli.flags import parse
from surestep.storage.shards import CheckpointTensors, load_mapped

pytestmark = pytest.mark.slow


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


def shown(said, tmp_path, model, records, *flags):
    """The first example, as --dry_run shows it."""
    data = jsonl(tmp_path / "data.jsonl", records)
    flags = ("--val_share", 0, *flags)
    surestep(
        "--model", model, "--train_data", data, "--batch_size", 1, "--work_dir", tmp_path / "run", "--dry_run", *flags
    )
    assert not (tmp_path / "run").exists()
    return [message for message in said if "Example 1:" in message][-1].partition(":\n")[2]


CHAT = [("system", "Be brief."), ("user", "Say Hi"), ("assistant", "Hi"), ("user", "Again"), ("assistant", " Hi! ")]
MESSAGES = {"messages": [{"role": role, "content": content} for role, content in CHAT]}
PLAIN = "System:\nBe brief.\nUser:\nSay Hi\nAssistant:\n⟦Hi<eos>⟧\nUser:\nAgain\nAssistant:\n⟦ Hi! <eos>⟧\n"


@pytest.mark.parametrize(
    ("record", "flags", "expected"),
    [
        ({"Text": "What is"}, [], "What⟦ is<eos>⟧"),
        ({"prompt": "One and", "completion": " two"}, [], "One and⟦ two<eos>⟧"),
        ({"question": "Why?", "answer": 1.10}, [], "Why?\n⟦1.1<eos>⟧"),
        (
            {"a": "Why?", "b": "NA"},
            ["--prompt_column", "a", "--completion_column", "b", "--separator", " = "],
            "Why? = ⟦NA<eos>⟧",
        ),
        (
            {"instruction": "Add", "input": "1 2", "output": "3", "text": "x"},
            [],
            "User:\nAdd\n\n1 2\nAssistant:\n⟦3<eos>⟧",
        ),
        (MESSAGES, [], PLAIN[:-1]),
        (
            {"conversations": [{"from": {"user": "human", "assistant": "gpt"}.get(r, r), "value": c} for r, c in CHAT]},
            [],
            PLAIN[:-1],
        ),
        ({"prompt": "What and two", "completion": " is three"}, ["--max_length", 4], "What and two⟦ is⟧"),
        (
            {"prompt": "one and two", "completion": " is three"},
            ["--max_length", 4, "--truncation", "keep_end"],
            " two⟦ is three<eos>⟧",
        ),
    ],
)
def test_only_answers_and_their_end_token_are_trained_on(tmp_path, tiny_models, said, record, flags, expected):
    assert shown(said, tmp_path, tiny_models / "gpt", [record], *flags) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{% for m in messages %}{{ m.role[0] }}: {{ m.content | trim }}<turn>{% endfor %}",
            "s: Be brief.<turn>u: Say Hi<turn>⟦a: Hi<turn>⟧u: Again<turn>⟦a: Hi!<turn>⟧",
        ),
        (
            "{% for m in messages[1:] %}[{{ m.content | upper if loop.index == 2 and m.content == 'Hi' else "
            "m.content }}]{% endfor %}",
            "[Say Hi]⟦[HI]<eos>⟧",
        ),
    ],
)
def test_templates_that_mark_nothing_trim_or_rewrite(tmp_path, tiny_models, said, template, expected):
    shutil.copytree(tiny_models / "gpt", tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(template)
    assert shown(said, tmp_path, tmp_path / "model", [MESSAGES], "--allow_unused", "system") == expected


def test_a_hub_models_own_template(tmp_path):
    from transformers import AutoTokenizer

    from surestep.tasks.causal_lm.encoder import CausalLMEncoder
    from surestep.tasks.causal_lm.formats import CausalLMReader
    from surestep.tasks.readers.records import Record

    try:
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("the Hub cannot be reached")
    encoder = CausalLMEncoder(tokenizer, CausalLMReader(None, None, None, None), 99, "keep_start")
    (example,) = encoder.encode([Record("here", MESSAGES)])[0].examples
    assert example.ids.tolist() == tokenizer.apply_chat_template(MESSAGES["messages"])["input_ids"]
    assert tokenizer.decode(example.ids[example.loss_mask]) == "Hi<|im_end|> Hi! <|im_end|>"


def test_the_log_counts_what_was_cut_and_what_lost_its_answer(tmp_path, tiny_models, said):
    records = [{"prompt": "What" + " and" * count, "completion": " two"} for count in (*[1] * 18, 4, 9)]
    shown(said, tmp_path, tiny_models / "gpt", records, "--max_length", 6, "--val_share", 0)
    counts = "19 trained on + 1 left out since their answer lies beyond max_length 6; 1 of those"
    assert any(counts in message for message in said)
    assert any(message.startswith("Padding: 0.0%") for message in said)


def test_packing_gives_the_loss_and_gradient_of_separate_examples(tmp_path, tiny_models):
    flags = ["--model", tiny_models / "gpt", "--train_data", jsonl(tmp_path / "data.jsonl", sums(12)), "--val_share", 0]
    flags += ["--max_steps", 1, "--drop_last", "false", "--batch_size", 12, "--sample_tokens", 0, "--log_to", "none"]
    flags += ["--model_kwargs", "attn_pdrop=0", "resid_pdrop=0", "embd_pdrop=0"]
    for packing in ("true", "false"):
        surestep(*flags, "--packing", packing, "--work_dir", tmp_path / packing)
    packed, apart = toys.lines(tmp_path / "true")[0], toys.lines(tmp_path / "false")[0]
    assert [packed["train/loss"], packed["train/grad_norm"]] == pytest.approx(
        [apart["train/loss"], apart["train/grad_norm"]], rel=1e-5
    )
    assert json.loads((tmp_path / "true/epoch_1/state.json").read_text())["identity"]["dataset length"] < 4


def loss_one_at_a_time(folder, records):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for record in records:
        prompt, answer = tokenizer(record["question"] + "\n").input_ids, [*tokenizer(record["answer"]).input_ids, 0]
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    return total / count


def surestep_until_step_2(*flags, deepspeed=None, stop=False):
    words = [str(flag) for flag in (*flags, *(["--deepspeed", deepspeed] if deepspeed else []))]
    build_trainer(parse(words), lambda given: [*given, *[toys.StopAt(2)] * stop]).train()


@pytest.mark.parametrize(
    ("layout", "export"),
    [("single", "adapter"), ("ddp", "merged"), ("zero3", "adapter"), ("zero3", "merged")],
    indirect=["layout"],
)
def test_lora_saves_no_base_weights_resumes_and_exports(tmp_path, tiny_models, layout, export):
    flags = [
        "--model",
        tiny_models / "gpt",
        "--train_data",
        jsonl(tmp_path / "train.jsonl", sums(40)),
        "--lora_rank",
        2,
    ]
    flags += [
        "--test_data",
        jsonl(tmp_path / "test.jsonl", sums(7)),
        "--keep_overlap",
        "--lora_export",
        export,
        "--lora_dropout",
        0.1,
    ]
    flags += [
        "--max_steps",
        4,
        "--batch_size",
        4,
        "--lr",
        0.03,
        "--log_to",
        "none",
        "--sample_tokens",
        2,
        "--gradient_checkpointing",
    ]
    for name, stop in (("unbroken", False), ("broken", True), ("broken", False), ("broken", False)):
        layout.run(surestep_until_step_2, *flags, "--work_dir", tmp_path / name, stop=stop)
    assert [toys.column(tmp_path / "unbroken", key) for key in ("train/loss", "test/loss")] == [
        toys.column(tmp_path / "broken", key) for key in ("train/loss", "test/loss")
    ]
    assert all("lora_" in name for name in CheckpointTensors(tmp_path / "broken/step_2"))
    for path in (tmp_path / "broken/step_2").rglob("*model_states.pt"):
        assert not load_mapped(path).get("frozen_param_fragments")
    ((_, logged),) = toys.column(tmp_path / "broken", "test/loss")
    assert logged == pytest.approx(loss_one_at_a_time(tmp_path / "broken/best", sums(7)), abs=1e-4)
    assert logged < loss_one_at_a_time(tiny_models / "gpt", sums(7)) - 0.01
    assert toys.column(tmp_path / "broken", "test/perplexity")[0][1] == pytest.approx(math.exp(logged))
    assert (tmp_path / "broken/best/adapter_config.json").exists() == (export == "adapter")
    assert "| test/loss |" in (tmp_path / "broken/best/README.md").read_text()


def test_tokens_are_cached_by_content_and_a_changed_file_is_noticed(tmp_path, tiny_models, said, capsys):
    records = [{"text": f"cached {number}"} for number in range(20)]
    flags = [
        "--model",
        tiny_models / "gpt",
        "--max_steps",
        2,
        "--log_to",
        "none",
        "--sample_tokens",
        0,
        "--work_dir",
        tmp_path / "run",
    ]
    for name in ("one.jsonl", "copy.jsonl"):
        surestep(*flags, "--train_data", jsonl(tmp_path / name, records))
    assert sum(message.startswith("Tokenizing") for message in said) == 1
    assert "Assistant" in (tmp_path / "run/final/chat_template.jinja").read_text()
    with pytest.raises(SystemExit):
        surestep(*flags, "--train_data", jsonl(tmp_path / "one.jsonl", [{"text": "other"}, *records[1:]]))
    assert "data fingerprint was" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["records", "packed", "text", "text files"])
def test_streaming_resumes_to_the_same_bits_in_its_second_pass(tmp_path, tiny_models, kind):
    data = jsonl(tmp_path / "data.jsonl", sums(7))
    data = data.rename(tmp_path / "data.txt") if kind == "text" else data
    if kind == "text files":  # Three to a buffer, so the resume starts at a file that follows another.
        (data := tmp_path / "texts").mkdir()
        for number, record in enumerate(sums(9)):
            (data / f"{number}.txt").write_text(f"{record['question']} {record['answer']} " * 5)
    flags = [
        "--model",
        tiny_models / "gpt",
        "--train_data",
        data,
        "--streaming",
        "--shuffle_buffer",
        3,
        "--max_steps",
        7,
    ]
    flags += [
        "--batch_size",
        4,
        "--max_length",
        80 if kind == "text" else 50,
        "--packing",
        kind == "packed",
        "--log_step",
        1,
        "--sample_tokens",
        2,
    ]
    for name, stop in (("unbroken", False), ("broken", True), ("broken", False)):
        surestep_until_step_2(*flags, "--work_dir", tmp_path / name, stop=stop)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")
    assert toys.status(tmp_path / "broken")["epoch"] >= (1 if kind == "text files" else 2)


def train_without_locks(cache, *flags):
    no_locks = mock.patch("fcntl.lockf", side_effect=OSError(errno.ENOLCK, "No locks available"))
    with no_locks, mock.patch.dict(os.environ, {"SURESTEP_CACHE": str(cache)}):
        surestep(*flags)


def test_ranks_share_a_token_cache_on_a_disk_without_locks(tmp_path, three):
    flags = [*SMALL, "--train_data", jsonl(tmp_path / "data.jsonl", sums(60)), "--max_length", 99]
    flags += ["--batch_size", 2, "--global_batch_size", 6, "--sample_tokens", 0]
    three.run(train_without_locks, tmp_path / "cache", *flags, "--work_dir", tmp_path / "three")
    surestep(*flags, "--work_dir", tmp_path / "one")
    toys.assert_close(tmp_path / "one", tmp_path / "three")
    assert len([path for path in (tmp_path / "cache").iterdir() if path.is_dir()]) == 1


def attend_within_bounds(query, key, value, cu_seqlens_q, **settings):
    """flash_attn_varlen_func's result, from torch's attention on each stretch."""
    parts = [
        F.scaled_dot_product_attention(*(x[start:end].transpose(0, 1) for x in (query, key, value)), is_causal=True)
        for start, end in pairwise(cu_seqlens_q.tolist())
    ]
    return torch.cat(parts, 1).transpose(0, 1).contiguous()


def attend_over_rows(query, key, value, **settings):
    """flash_attn_func's: it knows nothing of packing."""
    heads_first = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


def test_flash_attention_needs_no_padding_and_gives_the_run_of_separate_examples(tmp_path, monkeypatch):
    """transformers' own code for flash attention runs, around stand-ins for the two CUDA kernels."""
    from transformers import modeling_flash_attention_utils as flash

    from surestep.tasks.causal_lm import small_gpt

    def with_flash(*sizes, make=small_gpt.create_model):
        model = make(*sizes)
        model.config._attn_implementation = "flash_attention_2"
        return model

    flags = [*SMALL, "--train_data", jsonl(tmp_path / "data.jsonl", sums(12)), "--max_length", 128, "--val_share", 0.25]
    flags += ["--batch_size", 12, "--drop_last", "false", "--optimizer", "sgd", "--lr", 1, "--sample_tokens", 2]
    surestep(*flags, "--chunked_loss", "false", "--work_dir", tmp_path / "apart")
    kernels = attend_over_rows, attend_within_bounds, None, None, None
    # Newer releases take a second function for the kernels' keywords, for paged attention.
    takes_two = "process_paged_kwargs_fn" in inspect.getsource(flash._flash_attention_forward)
    keywords = (lambda **_: {}, None) if takes_two else lambda **_: {}
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: (kernels, keywords))
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
    monkeypatch.setattr(small_gpt, "create_model", with_flash)
    surestep(*flags, "--packing", "--work_dir", tmp_path / "packed")
    toys.assert_close(tmp_path / "apart", tmp_path / "packed")
    surestep(*flags, "--work_dir", tmp_path / "flat")
    toys.assert_close(tmp_path / "apart", tmp_path / "flat")
    assert (
        toys.column(tmp_path / "flat", "train/padding")[0][1]
        == 0
        < toys.column(tmp_path / "apart", "train/padding")[0][1]
    )
