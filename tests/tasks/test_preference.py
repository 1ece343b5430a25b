"""`preference`, beside TRL."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch

import tiny_lms
import toys
from command_lines import jsonl, refused, surestep
from surestep.tasks.preference.data import split_sides
from tiny_tasks import assert_step_is_that_of, figures, one_sgd_step, predicted, preferences, train, trainer

pytestmark = pytest.mark.slow

CHATML = tiny_lms.CHATML.replace("'<|end|>'", "'<|end|>\\n'")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def in_form(form, pair):
    prompt, chosen, rejected = pair.values()
    earlier = [user("Hi"), assistant("Hello"), user(prompt)]
    return {
        "texts": pair,
        "implied texts": {"chosen": prompt + chosen, "rejected": prompt + rejected},
        "chats": {"prompt": earlier, "chosen": [assistant(chosen)], "rejected": [assistant(rejected)]},
        "implied chats": {"chosen": [*earlier, assistant(chosen)], "rejected": [*earlier, assistant(rejected)]},
    }[form]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model with dropout, and the same after some training."""
    folder = tmp_path_factory.mktemp("preference")
    model, tokenizer = tiny_lms.opened(tiny_lms.save(folder / "base", template=CHATML, attention_dropout=0.5))
    with torch.no_grad():
        for each in model.parameters():
            each.add_(0.05 * torch.randn_like(each))
    model.save_pretrained(folder / "moved"), tokenizer.save_pretrained(folder / "moved")
    return folder


def preference(model, data, work_dir):
    return ["--task", "preference", "--model", model, "--train_data", data, "--work_dir", work_dir, "--val_share", 0]


def trls_loss(models, records, folder, **settings):
    trl = pytest.importorskip("trl", "1.0")
    from datasets import Dataset

    (model, tokenizer), (reference, _) = tiny_lms.opened(models / "moved"), tiny_lms.opened(models / "base")
    config = trl.DPOConfig(folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **settings)
    peer = trl.DPOTrainer(
        model, reference, config, train_dataset=Dataset.from_list(records), processing_class=tokenizer
    )
    loss = peer.compute_loss(model.eval(), peer.data_collator(list(peer.train_dataset)))
    return model, loss, {key: values[0] for key, values in peer._metrics["eval"].items()}


@pytest.mark.parametrize(
    ("form", "ours", "theirs"),
    [
        ("texts", [], {}),
        ("implied texts", ["--loss_type", "ipo", "--beta", 0.5], {"loss_type": "ipo", "beta": 0.5}),
        ("chats", ["--loss_type", "ipo", "--beta", 0.5], {"loss_type": "ipo", "beta": 0.5}),
        ("implied chats", ["--beta", 0.3], {"beta": 0.3}),
        ("texts", ["--max_length", 15], {"max_length": 15}),
    ],
)
def test_loss_gradient_and_rewards_are_trls(tmp_path, models, form, ours, theirs):
    records = [in_form(form, pair) for pair in preferences(7)]
    model, loss, logged = trls_loss(models, records, tmp_path / "trl", **theirs)
    made = trainer(
        *preference(models / "base", jsonl(tmp_path / "a.jsonl", records), tmp_path / "run"), *one_sgd_step(7), *ours
    )

    class Move(toys.Callback):
        def on_step_start(self, trainer):  # So that the model differs from its reference.
            trainer.model.load_state_dict(model.state_dict())

    made.callbacks = type(made.callbacks)(made, [*made.callbacks.all, Move()])
    assert_step_is_that_of(made, model, loss)
    names = {"reward_accuracy": "accuracies", "reward_margin": "margins", "chosen_reward": "chosen"}
    for name, their_name in names.items():
        assert made.figures[f"train/{name}"] == pytest.approx(logged[f"rewards/{their_name}"], abs=1e-5)


@pytest.mark.parametrize("kind", ["simpo", "orpo"])
def test_losses_without_a_reference_are_trls(tmp_path, models, kind):
    cpo, orpo = (pytest.importorskip(f"trl.experimental.{name}") for name in ("cpo", "orpo"))
    model, tokenizer = tiny_lms.opened(models / "base")

    def mean_log_probability(prompt, answer):
        ids, asked = tokenizer(prompt + answer + "</s>").input_ids, len(tokenizer(prompt).input_ids)
        return -model(torch.tensor([ids]), labels=torch.tensor([[-100] * asked + ids[asked:]])).loss

    pairs = preferences(7)
    chosen, rejected = (
        torch.stack([mean_log_probability(pair["prompt"], pair[side]) for pair in pairs])
        for side in ("chosen", "rejected")
    )
    peer = SimpleNamespace(beta=2.0, simpo_gamma=0.8, alpha=0.0, label_smoothing=0.0, loss_type=kind)
    peer.accelerator = SimpleNamespace(device="cpu")
    if kind == "simpo":
        loss = cpo.CPOTrainer.cpo_loss(peer, chosen, rejected)[0].mean()
    else:
        loss = (-chosen - orpo.ORPOTrainer.odds_ratio_loss(peer, chosen, rejected)[0]).mean()
    flags = preference(models / "base", jsonl(tmp_path / "a.jsonl", pairs), tmp_path / "run")
    flags += ["--loss_type", kind, "--beta", 2, *(["--simpo_gamma", 0.8] if kind == "simpo" else [])]
    assert_step_is_that_of(trainer(*flags, *one_sgd_step(7)), model, loss)


CHAT = [{"role": "system", "content": "Be brief"}, user("Why?")]
SHARE_GPT = [{"from": "system", "value": "Be brief"}, {"from": "human", "value": "Why?"}]
GOOD, BAD = assistant("So"), assistant("No")
FORMS = [
    {"instruction": "Why?", "input": "", "system": "Be brief", "chosen": "So", "rejected": "No"},
    {"conversations": SHARE_GPT, "chosen": {"from": "gpt", "value": "So"}, "rejected": {"from": "gpt", "value": "No"}},
    {"system": "Be brief", "question": "Why?", "chosen": "So", "rejected": "No"},
    {"chosen_messages": [*CHAT, GOOD], "rejected_messages": [*CHAT, BAD]},
    {"prompt": "Why?", "chosen": [*CHAT, GOOD], "rejected": [*CHAT, BAD], "messages": [*CHAT, GOOD]},
    {"prompt": CHAT, "chosen": [*CHAT, GOOD], "rejected": [*CHAT, BAD]},
    {"messages": CHAT, "chosen": GOOD, "rejected": BAD},
    {"prompt": CHAT, "chosen": "So", "rejected": "No"},
    {"input": {"messages": CHAT}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
]


def test_every_form_gives_the_same_pair(tmp_path, models):
    made = trainer(*preference(models / "base", jsonl(tmp_path / "a.jsonl", FORMS), tmp_path / "run"))
    shown = {
        made.data_pipeline.batch_loader.collate_fn.describe(made.train_dataset[i], made.tokenizer)
        for i in range(len(FORMS))
    }
    start = "system\nBe brief<|end|>\nuser\nWhy?<|end|>\nassistant\n"
    assert shown == {f"chosen: {start}⟦So<|end|>\n⟧\nrejected: {start}⟦No<|end|>\n⟧"}


@pytest.mark.parametrize(
    ("record", "warning", "kept"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": ""}, "a rejected answer is empty", 3),
        ({"chosen": "b", "rejected": "c"}, "have no common prefix", 3),
    ],
)
def test_a_doubtful_pair_is_named(tmp_path, models, said, record, warning, kept):
    data = jsonl(tmp_path / "a.jsonl", [*preferences(2), record])
    made = trainer(*preference(models / "base", data, tmp_path / "run"), "--max_length", 40)
    assert any(warning in each and "line 3" in each for each in said) and len(made.train_dataset) == kept
    assert all(side.loss_mask.any() for index in range(kept) for side in split_sides(made.train_dataset[index]))


def test_what_cannot_be_honoured_is_refused(tmp_path, models):
    flags = preference(models / "base", jsonl(tmp_path / "a.jsonl", preferences(4)), tmp_path / "run")
    for more, message in (
        (["--streaming", "--max_steps", 1], "not possible with streaming"),
        (["--simpo_gamma", 1], "loss_type is dpo"),
        (["--chosen_column", "chosen"], "Give both"),
        (
            ["--train_data", "none", "--train_data", jsonl(tmp_path / "b.jsonl", [{"prompt": "a", "completion": "b"}])],
            "--chosen_column",
        ),
    ):
        with refused(message):
            surestep(*flags, *more)


def test_the_reference_stays_the_starting_weights_when_a_run_grows_or_gets_another_set(tmp_path, models, said):
    data, val = jsonl(tmp_path / "a.jsonl", preferences(12)), jsonl(tmp_path / "v.jsonl", preferences(17)[12:])
    more = ["--init_from", models / "moved", "--batch_size", 2, "--lr", 0.01, "--lr_scheduler", "constant"]
    straight, grown = ([*preference(models / "base", data, tmp_path / name), *more] for name in ("straight", "grown"))
    train(*straight, "--max_steps", 8, "--val_data", val)
    assert toys.column(tmp_path / "straight", "train/reward_margin")[0] == (1, 0)
    said.clear()
    train(*grown, "--max_steps", 3, stop=2)
    train(*grown, "--max_steps", 3)
    train(*grown, "--max_steps", 8, "--val_data", val)
    assert [each.split()[-2] for each in said if "Computing the reference" in each] == ["6", "11"]
    assert toys.difference(toys.weights(tmp_path / "straight"), toys.weights(tmp_path / "grown")) == 0
    margin = figures(tmp_path / "straight/final")["eval/reward_margin"]
    assert figures(tmp_path / "grown/final")["eval/reward_margin"] == margin > 0.1

    surestep(*straight, "--val_data", val, "--eval_only", "--batch_size", 2)
    assert f'"eval/reward_margin": {margin}' in said[-1]
    rows = predicted(tmp_path / "straight", val)
    assert math.isclose(sum(row["chosen_reward"] - row["rejected_reward"] for row in rows) / 5, margin, abs_tol=1e-5)
    export, scoring = tmp_path / "straight/final", ["--task", "preference", "--val_data", val, "--batch_size", 2]
    with refused("would be its own reference"):
        surestep(*scoring, "--model", export, "--eval_only")
    surestep(*scoring, "--model", models / "moved", "--eval_only", export)
    assert f'"eval/reward_margin": {margin}' in said[-1]


def test_pipeline_opens_the_adapter_and_writes_what_predict_does(tmp_path, models):
    from transformers import pipeline

    flags = preference(models / "base", jsonl(tmp_path / "a.jsonl", preferences(8)), tmp_path / "run")
    train(*flags, "--lora_rank", 2, "--lr", 0.03, "--max_steps", 3)
    rows = predicted(tmp_path / "run", jsonl(tmp_path / "p.jsonl", [{"prompt": "What is 1?"}]), "--max_new_tokens", 5)
    (written,) = pipeline("text-generation", str(tmp_path / "run/final"))(
        "What is 1?", max_new_tokens=5, do_sample=False
    )
    assert rows[0]["prediction"] == written["generated_text"].removeprefix("What is 1?").strip() != ""


def test_keep_end_leaves_both_sides_the_same_prompt(tmp_path, models):
    records = [{"prompt": "0123456789", "chosen": chosen, "rejected": "z"} for chosen in ("ab", "abcdefghijkl")]
    flags = preference(models / "base", jsonl(tmp_path / "a.jsonl", records), tmp_path / "run")
    made = trainer(*flags, "--max_length", 10, "--truncation", "keep_end")
    assert [
        made.data_pipeline.batch_loader.collate_fn.describe(made.train_dataset[i], made.tokenizer) for i in (0, 1)
    ] == [
        "chosen: <s>456789⟦ab</s>⟧\nrejected: <s>456789⟦z</s>⟧",
        "chosen: <s>6789⟦abcde⟧\nrejected: <s>6789⟦z</s>⟧",
    ]


def test_an_export_keeps_its_loss_and_another_reference_is_noticed(tmp_path, models):
    data = jsonl(tmp_path / "a.jsonl", preferences(8))
    more = ["--lora_rank", 2, "--lr", 0.03, "--max_steps", 2]
    train(*preference(models / "base", data, tmp_path / "simpo"), *more, "--loss_type", "simpo", "--beta", 2)
    assert predicted(tmp_path / "simpo", data) == predicted(tmp_path / "no", data, "--model", tmp_path / "simpo/final")

    train(*preference(tmp_path / "simpo/final", data, tmp_path / "dpo"), *more)
    with refused("has a base model that was not its reference model"):
        predicted(tmp_path / "no", data, "--model", tmp_path / "dpo/final")
    way_out = ["--model", tmp_path / "simpo/final", "--eval_only", tmp_path / "dpo/final"]
    assert predicted(tmp_path / "no", data, *way_out) == predicted(tmp_path / "dpo", data)

    shutil.copytree(models / "base", base := tmp_path / "base")
    train(
        *(flags := [*preference(base, data, tmp_path / "whole"), "--batch_size", 2, "--drop_last", "true"]),
        "--max_steps",
        2,
    )
    shutil.copy(models / "moved/model.safetensors", base)
    for command in (["--max_steps", 4], ["--predict", data]):
        with refused("does not have the weights that the run started from"):
            surestep(*flags, *command)


def test_a_model_that_reads_its_dropout_from_its_config_starts_at_its_reference(tmp_path):
    model = tiny_lms.save(tmp_path / "falcon", "Falcon", hidden_dropout=0.5)
    pairs = [{"prompt": f"Q{n}", "chosen": f" yes {n}", "rejected": " no"} for n in range(8)]
    surestep(*preference(model, jsonl(tmp_path / "pairs.jsonl", pairs), tmp_path / "run"), "--max_steps", 1)
    assert toys.column(tmp_path / "run")[0][1] == pytest.approx(math.log(2), abs=1e-5)
    assert json.loads((tmp_path / "run/final/config.json").read_text())["hidden_dropout"] == 0.5
