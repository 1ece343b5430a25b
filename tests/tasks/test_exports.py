"""An export, opened by transformers alone, is the model that was scored."""

import json
import shutil
from datetime import datetime
from unittest import mock

import pytest
import torch

import tiny_lms
import toys
from command_lines import ROWS, classify, jsonl, sums, surestep, table
from surestep.cli.build import build_trainer
from surestep.cli.flags import parse
from surestep.storage.shards import CheckpointTensors

pytestmark = pytest.mark.slow

MOE = {"kind": "Mixtral", "num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
QUICK = ["--max_steps", 3, "--batch_size", 4, "--lr", 0.03, "--log_to", "none", "--sample_tokens", 0]
TESTED = sums(5)


def flags_for(tmp_path, *more, **model):
    data = [
        "--train_data",
        jsonl(tmp_path / "train.jsonl", sums(20)),
        "--test_data",
        jsonl(tmp_path / "test.jsonl", TESTED),
        "--keep_overlap",
    ]
    return ["--model", tiny_lms.save(tmp_path / "base", **model), *data, *QUICK, *more]


def train(*flags, stop=None, deepspeed=None):
    words = [str(flag) for flag in (*flags, *(["--deepspeed", deepspeed] if deepspeed else []))]
    build_trainer(parse(words), lambda given: [*given, *([toys.StopAt(stop)] if stop else [])]).train()


def scored(work_dir):
    return toys.status(work_dir)["last"]["test/loss"]


def refusal(capsys, *flags):
    with pytest.raises(SystemExit):
        surestep(*flags)
    return capsys.readouterr().err


MERGED = ["--lora_export", "merged"]
TIED = {"tie_word_embeddings": True}
CASES = {
    "experts, merged": (MOE, MERGED),
    "experts": (MOE, []),
    "DoRA, merged": ({}, ["--lora_args", "use_dora=true", "use_rslora=true", *MERGED]),
    "DoRA and a whole layer": ({}, ["--lora_args", "use_dora=true", "modules_to_save=lm_head"]),
    "a tied output layer, merged": (TIED, ["--lora_targets", "lm_head", "q_proj", *MERGED]),
    "4 bits, merged": ({"hidden_size": 64, "intermediate_size": 64}, ["--quantize", "4bit", *MERGED]),
    "new tokens": ({}, ["--add_tokens", "very", "?,"]),
    "new tokens, tied, merged": (TIED, ["--add_tokens", "very", *MERGED]),
    "new tokens, and a tied layer's adapter": (TIED, ["--add_tokens", "very", "--lora_targets", "lm_head", "q_proj"]),
    "a new end token, and a whole tied layer": (TIED | {"eos_token_id": 3}, ["--lora_args", "modules_to_save=lm_head"]),
    "GPT-2 in 4 bits, merged": ({"kind": "GPT2", "hidden_size": 64}, ["--quantize", "4bit", *MERGED]),
    "a small embedding": ({"vocab_size": 90}, []),
}


@pytest.mark.parametrize("name", CASES)
def test_a_lora_run_resumes_and_its_export_scores_as_it_did(tmp_path, name):
    model, more = CASES[name]
    flags = flags_for(tmp_path, "--lora_rank", 2, "--eval_on_start", *more, **model)
    train(*flags, "--work_dir", tmp_path / "unbroken")
    for stop in (2, None):
        train(*flags, "--work_dir", tmp_path / "broken", stop=stop)
    assert scored(tmp_path / "broken") == scored(tmp_path / "unbroken")
    assert tiny_lms.loss_on(tmp_path / "broken/best", TESTED) == pytest.approx(scored(tmp_path / "broken"), abs=1e-4)
    assert (
        toys.column(tmp_path / "broken", "eval/loss")[0][1]
        > toys.status(tmp_path / "broken")["last"]["eval/loss"] + 0.01
    )
    assert not any(
        "absmax" in name or name.endswith("q_proj.base_layer.weight")
        for name in CheckpointTensors(tmp_path / "broken/step_2")
    )


@pytest.mark.parametrize(
    ("layout", "name"),
    [("zero3", "new tokens"), ("zero3", "experts, merged"), ("ddp", "4 bits, merged")],
    indirect=["layout"],
)
def test_so_it_does_on_several_ranks(tmp_path, layout, name):
    model, more = CASES[name]
    flags = flags_for(tmp_path, "--lora_rank", 2, *more, "--sample_prompts", "What", "--sample_tokens", 3, **model)
    layout.run(train, *flags, "--work_dir", tmp_path / "run")
    assert tiny_lms.loss_on(tmp_path / "run/best", TESTED) == pytest.approx(scored(tmp_path / "run"), abs=1e-4)


def test_peft_opens_a_dora_export_too(tmp_path, monkeypatch):
    import peft

    train(*flags_for(tmp_path, "--lora_rank", 2, "--lora_args", "use_dora=true", "--work_dir", tmp_path / "run"))
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/best")
    monkeypatch.setattr(tiny_lms, "opened", lambda _: (model, tiny_lms.llama_tokenizer()))
    assert tiny_lms.loss_on(None, TESTED) == pytest.approx(scored(tmp_path / "run"), abs=1e-4)


def test_what_cannot_be_exported_is_refused_before_the_first_step(tmp_path, capsys):
    flags = flags_for(tmp_path, "--lora_rank", 2, "--work_dir", tmp_path / "run")
    assert "could not be exported" in refusal(capsys, *flags, *MERGED, "--lora_args", "alora_invocation_tokens=[5]")
    assert "changes the base weights" in refusal(capsys, *flags, "--lora_args", "init_lora_weights=pissa")
    assert 'Did you mean "use_dora"' in refusal(capsys, *flags, "--lora_args", "use_dra=true")
    assert not (tmp_path / "run/metrics.jsonl").read_text()
    surestep(*flags, *MERGED)


def test_an_adapter_brings_its_own_settings(tmp_path, said):
    flags = flags_for(tmp_path, "--lora_rank", 2)
    surestep(*flags, "--lora_alpha", 64, "--lora_targets", "v_proj", "--work_dir", run := tmp_path / "run")
    test, adapter = ["--test_data", tmp_path / "test.jsonl"], run / "best"
    for more in (
        [*flags, "--eval_only", adapter],
        [*flags, "--lora_alpha", 4, "--eval_only", run],
        [*test, "--eval_only", adapter],
        [*test, "--model", adapter, "--eval_only"],
    ):
        surestep(*more)
        assert json.loads(said[-1])["test/loss"] == pytest.approx(scored(run), abs=1e-6)
    assert sum("lora_alpha 64.0 and not 4.0" in message for message in said) == 1
    for number, more in enumerate((["--init_from", adapter], ["--model", adapter])):
        on = tmp_path / f"on_{number}"
        surestep(*flags, *more, "--val_data", test[1], "--eval_on_start", "--lr", 0.003, "--work_dir", on)
        assert toys.column(on, "eval/loss")[0][1] == pytest.approx(scored(run), abs=1e-6)
        assert scored(run) > scored(on) == pytest.approx(tiny_lms.loss_on(on / "best", TESTED), abs=1e-4)
    surestep(*flags, "--init_from", adapter, "--lora_alpha", 4, "--work_dir", tmp_path / "other")
    assert any("was trained with lora_alpha 64.0, but the model has 4.0" in message for message in said)


@pytest.mark.parametrize("more", [[], MERGED])
def test_an_adapter_with_new_tokens_is_exported_merged_and_brings_its_tokenizer(tmp_path, said, more):
    flags, run, test = flags_for(tmp_path), tmp_path / "run", tmp_path / "test.jsonl"
    surestep(*flags, "--lora_rank", 2, "--add_tokens", "very", *more, "--work_dir", run)
    assert not (run / "best/adapter_config.json").exists()
    assert tiny_lms.loss_on(run / "best", TESTED) == pytest.approx(scored(run), abs=1e-4)
    for given in (["--eval_only", run / "best/adapter"], ["--eval_only", run / "best"]):
        surestep("--test_data", test, *given)
        assert json.loads(said[-1])["test/loss"] == pytest.approx(scored(run), abs=1e-5)
    for option in ("--model", "--init_from"):
        on = tmp_path / option[2:]
        surestep(*flags, option, run / "best/adapter", "--val_data", test, "--eval_on_start", "--work_dir", on)
        assert toys.column(on, "eval/loss")[0][1] == pytest.approx(scored(run), abs=1e-6)
        assert tiny_lms.loss_on(on / "best", TESTED) == pytest.approx(scored(on), abs=1e-4)


@pytest.mark.parametrize("source", ["final", "final/model.safetensors"])
def test_an_adapter_on_weights_from_init_from_is_never_put_on_the_base_that_they_replaced(tmp_path, capsys, source):
    flags, run, test = flags_for(tmp_path), tmp_path / "run", tmp_path / "test.jsonl"
    surestep(*flags, "--work_dir", tmp_path / "whole")
    surestep(*flags, "--lora_rank", 2, "--init_from", tmp_path / "whole" / source, "--work_dir", run)
    assert tiny_lms.loss_on(run / "best", TESTED) == pytest.approx(scored(run), abs=1e-4)
    assert "names no base" in refusal(capsys, "--test_data", test, "--model", run / "best/adapter", "--eval_only")
    again = ["--lora_rank", 2, "--init_from", run / "best", "--val_data", test, "--eval_on_start"]
    surestep(*flags, *again, "--work_dir", tmp_path / "on")
    assert toys.column(tmp_path / "on", "eval/loss")[0][1] == pytest.approx(scored(run), abs=1e-5)


def test_an_older_export_with_the_base_beside_its_adapter_still_loads(tmp_path, said):
    flags, run = flags_for(tmp_path), tmp_path / "run"
    surestep(*flags, "--lora_rank", 2, "--work_dir", run)
    older = shutil.copytree(run / "best", shutil.move(tmp_path / "base", tmp_path / "older"), dirs_exist_ok=True)
    surestep("--test_data", tmp_path / "test.jsonl", "--model", older, "--eval_only")
    assert json.loads(said[-1])["test/loss"] == pytest.approx(scored(run), abs=1e-6)


@pytest.mark.parametrize("grown", [False, True])
def test_pefts_own_adapter_trains_on_chats_with_an_end_token_that_is_new_to_it(tmp_path, grown):
    import peft

    model, tokenizer = tiny_lms.opened(tiny_lms.save(tmp_path / "base", template=tiny_lms.CHATML))
    if grown:
        tokenizer.add_tokens(["Yes"])
        model.resize_token_embeddings(len(tokenizer))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "adapter")
    data = ["--train_data", jsonl(tmp_path / "chats.jsonl", CHATS), "--val_data", jsonl(tmp_path / "val.jsonl", TESTED)]
    surestep("--model", tmp_path / "adapter", *data, *QUICK, "--eval_on_start", "--work_dir", run := tmp_path / "run")
    (_, first), *_, (_, last) = toys.column(run, "eval/loss")
    assert last == pytest.approx(tiny_lms.loss_on(run / "final", TESTED), abs=1e-4)
    with mock.patch.object(tiny_lms, "opened", lambda _: (model, tokenizer)):
        assert first == pytest.approx(tiny_lms.loss_on(None, TESTED), abs=1e-5)


@pytest.mark.parametrize(("kind", "more"), [("Bert", []), ("Roberta", []), ("Bert", ["--quantize", "4bit"])])
def test_a_classifiers_adapter_opens_in_a_pipeline(tmp_path, tiny_models, said, kind, more):
    import transformers

    size = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(vocab_size=320, pad_token_id=2, initializer_range=0.1, **size)
    base = shutil.copytree(tiny_models / "bert", tmp_path / "bert")
    transformers.AutoModel.from_config(config).save_pretrained(base)
    data = ["--train_data", table(tmp_path / "train.csv", ROWS), "--test_data", table(tmp_path / "test.csv", ROWS[::7])]
    data += ["--keep_overlap"]
    classify(
        tmp_path, run := tmp_path / "run", *data, *more, "--lora_rank", 2, "--lora_export", "adapter", "--max_steps", 2
    )
    results = transformers.pipeline("text-classification", str(run / "best"), top_k=None)([row[0] for row in ROWS[::7]])
    scores = [{each["label"]: each["score"] for each in found} for found in results]
    right = [found[label] for found, (_, label) in zip(scores, ROWS[::7], strict=True)]
    assert -torch.tensor(right).log().mean().item() == pytest.approx(scored(run), abs=1e-5)
    for given in (["--model", run / "best", "--eval_only"], ["--eval_only", run / "best/adapter", *more]):
        surestep("--task", "classification", *data[2:], *given)
        assert json.loads(said[-1])["test/loss"] == pytest.approx(scored(run), abs=1e-5)


CHATS = [
    {"messages": [{"role": "user", "content": str(n)}, {"role": "assistant", "content": "Yes"}]} for n in range(40)
]


@pytest.mark.parametrize("lora", [[], ["--lora_rank", 4]])
def test_a_base_model_stops_where_its_template_ends_a_turn(tmp_path, said, lora):
    base = tiny_lms.save(tmp_path / "base")
    (base / "generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0.6}')
    other = tiny_lms.llama_tokenizer()
    other.add_tokens(["<|done|>"], special_tokens=True)
    other.chat_template = tiny_lms.CHATML.replace("<|end|>", "<|done|>")
    other.save_pretrained(tmp_path / "other")
    flags = [
        "--model",
        base,
        "--train_data",
        jsonl(tmp_path / "chats.jsonl", CHATS),
        "--chat_template",
        tmp_path / "other",
    ]
    flags += ["--max_steps", 30, "--lr", 0.03, "--sample_prompts", "Well, 7", "--sample_tokens", 9, "--eval_step", 15]
    surestep(*flags, *lora, "--work_dir", tmp_path / "run")
    model, tokenizer = tiny_lms.opened(tmp_path / "run/final")
    asked = [{"role": "user", "content": "7"}]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=9)[0]).endswith("assistant\nYes<|done|>")
    assert "Prompt 1: Well, 7\nAnswer 1: Yes<|done|>" in said
    assert sorted(path.name for path in (tmp_path / "run/media/sample/prompt_1").iterdir()) == [
        "step_15.txt",
        "step_30.txt",
    ]


def test_a_fault_in_a_template_file_is_named_there(tmp_path, capsys):
    (tmp_path / "mine.jinja").write_text("{% for m in messages %}\n{{ m.content }\n{% endfor %}")
    assert "mine.jinja line 2: unexpected" in refusal(
        capsys, *flags_for(tmp_path), "--chat_template", tmp_path / "mine.jinja"
    )


def test_a_run_keeps_its_date_on_another_day_and_machine(tmp_path, monkeypatch, said):
    base = tiny_lms.save(tmp_path / "base", template="{{ strftime_now('%d %b %Y') }}" + tiny_lms.CHATML)
    flags = ["--model", base, "--train_data", jsonl(tmp_path / "chats.jsonl", CHATS), *QUICK]

    def on_day(day, *more, **options):
        monkeypatch.setenv("SURESTEP_CACHE", str(tmp_path / f"cache_{day}"))
        clock = mock.Mock(wraps=datetime, now=lambda: datetime(2031, 3, day))
        with mock.patch("surestep.cli.build.datetime", clock):
            train(*flags, *more, **options) if options else surestep(*flags, *more)

    on_day(1, "--work_dir", tmp_path / "unbroken")
    on_day(1, "--work_dir", tmp_path / "here", "--mirror", tmp_path / "far", stop=2)
    on_day(2, "--work_dir", tmp_path / "there", "--mirror", tmp_path / "far")
    assert toys.difference(toys.weights(tmp_path / "unbroken"), toys.weights(tmp_path / "there")) == 0
    for name, shown in (("there", "01 Mar 2031"), ("new", "02 Mar 2031")):
        on_day(2, "--work_dir", tmp_path / name, "--dry_run")
        assert shown in said[-1]
    assert "macro" not in (tmp_path / "there/final/chat_template.jinja").read_text()


@pytest.mark.parametrize("packing", [False, True])
def test_a_mixture_of_experts_trains_on_its_own_loss(tmp_path, said, packing):
    flags = ["--model", tiny_lms.save(tmp_path / "base", **MOE), "--train_data", jsonl(tmp_path / "data.jsonl", TESTED)]
    flags += [
        "--val_data",
        flags[-1],
        "--keep_overlap",
        "--eval_on_start",
        "--max_steps",
        1,
        "--batch_size",
        5,
        "--drop_last",
        "false",
    ]
    flags += ["--optimizer", "sgd", "--lr", 1, "--weight_decay", 0, "--max_grad_norm", 0, "--sample_tokens", 2]
    surestep(*flags, "--packing", packing, "--log_to", "none", "--work_dir", tmp_path / "run")
    model, tokenizer = tiny_lms.opened(tmp_path / "base")
    rows = [[torch.tensor(each) for each in tiny_lms.labelled(tokenizer, record)] for record in TESTED]
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(column, True, fill)
        for column, fill in zip(zip(*rows, strict=True), (0, -100), strict=True)
    )
    output = model(ids, attention_mask=(ids > 0).long(), labels=labels)
    output.loss.backward()
    last = toys.status(tmp_path / "run")["last"]
    assert [last["train/loss"], last["train/router_loss"]] == pytest.approx(
        [output.loss.item(), output.aux_loss.item()]
    )
    stepped = {name: (each - each.grad).detach() for name, each in model.named_parameters()}
    assert toys.difference(stepped, dict(tiny_lms.opened(tmp_path / "run/final")[0].state_dict())) < 1e-5
    assert toys.column(tmp_path / "run", "eval/loss")[0][1] == pytest.approx(
        tiny_lms.loss_on(tmp_path / "base", TESTED)
    )
    assert not any("own loss" in message for message in said)


def test_a_term_of_the_models_loss_that_is_not_trained_is_named(tmp_path, said, monkeypatch):
    monkeypatch.setattr("surestep.tasks.causal_lm.loss._ROUTER_FACTORS", ())
    surestep(*flags_for(tmp_path, **MOE), "--work_dir", tmp_path / "run")
    assert any("the model's own loss is" in message for message in said)


def test_a_frozen_base_stays_in_its_16_bits_under_mixed_precision(tmp_path):
    flags = flags_for(tmp_path, "--lora_rank", 2, *MERGED, "--work_dir", tmp_path / "run", dtype=torch.bfloat16)
    for precision, frozen in (("no", torch.float32), ("fp16", torch.bfloat16), ("bf16", torch.bfloat16)):
        trainer = build_trainer(parse([str(flag) for flag in (*flags, "--mixed_precision", precision)]))
        kinds = {(each.requires_grad, each.dtype) for each in trainer.model.parameters()}
        assert kinds == {(True, torch.float32), (False, frozen)}
    trainer.train()
    assert tiny_lms.loss_on(tmp_path / "run/best", TESTED) == pytest.approx(scored(tmp_path / "run"), abs=0.03)


def test_a_model_in_bf16_learns_at_a_small_rate_as_one_in_fp32_does(tmp_path, said):
    flags = flags_for(
        tmp_path,
        "--lr",
        3e-5,
        "--lr_scheduler",
        "constant",
        "--max_steps",
        60,
        "--eval_strategy",
        "none",
        dtype=torch.bfloat16,
    )
    before, gains = tiny_lms.loss_on(tmp_path / "base", TESTED, dtype="float32"), {}
    in_bf16 = ["--model_kwargs", "dtype=bfloat16", "--save_strategy", "none"]
    for name, more in (
        ("fp32", in_bf16[2:]),
        ("bf16 weights with", in_bf16),
        ("bf16 weights without", [*in_bf16, "--pure_bf16"]),
    ):
        surestep(*flags, *more, "--work_dir", tmp_path / name)
        gains[name] = before - tiny_lms.loss_on(tmp_path / name / "final", TESTED, dtype="float32")
        assert any(f"precision     {name}" in message for message in said)
    assert gains["bf16 weights with"] == pytest.approx(gains["fp32"], rel=0.05)
    assert gains["bf16 weights without"] < gains["fp32"] / 4


def test_dry_run_shows_a_space_that_an_answer_starts_with(tmp_path, said):
    data = jsonl(
        tmp_path / "data.jsonl", [{"question": "Ready?", "answer": "Yes"}, {"prompt": "So", "completion": " Yes"}]
    )
    surestep(
        "--model",
        tiny_lms.save(tmp_path / "base"),
        "--train_data",
        data,
        "--val_share",
        0,
        "--batch_size",
        1,
        "--dry_run",
    )
    assert [message.partition("<s>")[2].lstrip() for message in said[-2:]] == ["Ready?\n⟦Yes</s>⟧", "So⟦ Yes</s>⟧"]
