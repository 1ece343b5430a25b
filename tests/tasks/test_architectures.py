"""Any architecture goes in, and comes out as what it was. `make conformance` runs the first test's checks on all."""

import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from conformance_case import PASS, check_architecture
from safetensors.torch import load_file, save_file
from tiny_architectures import model_class, save_tiny

import tiny_lms
import toys
from command_lines import ROWS, jsonl, refused, sums, surestep, table
from conftest import layouts
from surestep import Trainer
from tiny_tasks import train

pytestmark = pytest.mark.slow

RECORDS = sums(8)
QUICK = ["--max_steps", 2, "--batch_size", 2, "--global_batch_size", 4, "--lr", 0.01, "--log_to", "none"]


def language_model(folder, model, *more):
    data = jsonl(folder / "data.jsonl", RECORDS)
    files = ["--train_data", data, "--val_data", data, "--test_data", data, "--keep_overlap"]
    return ["--model", model, *files, *QUICK, "--sample_tokens", 0, "--eval_on_start", *more]


def first_and_last(run):
    return toys.column(run, "eval/loss")[0][1], toys.status(run)["last"]["test/loss"]


def stored(folder):
    return load_file(folder / "model.safetensors")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def own_class(model_type, folder):
    return model_class(model_type, "causal_lm").from_pretrained(folder)


@pytest.mark.parametrize(
    ("task", "model_type"),
    [
        *(("causal_lm", name) for name in ("mixtral", "nemotron_h", "gpt_neox", "qwen3_vl", "qwen3_5", "llava")),
        *(("causal_lm", name) for name in ("llama4", "roberta", "bloom")),
        ("classification", "gemma3"),
        ("classification", "xlnet"),
        ("token_classification", "qwen3_5"),
        ("seq2seq", "t5gemma"),
    ],
)
def test_it_trains_exports_and_adapts_as_in_transformers_and_peft(tmp_path, task, model_type):
    result = check_architecture(task, model_type, tmp_path)
    assert result.verdict == PASS, result
    assert not result.unused_parameters or model_type == "xlnet"  # It has embeddings for masks and segments.


@pytest.mark.parametrize(
    ("layout", "model_type", "more"),
    [
        ("ddp", "gemma3", []),
        ("ddp", "gemma3", ["--lora_rank", 2, "--lora_export", "merged"]),
        ("zero3", "mistral3", []),
        ("zero3", "glm4_moe", []),
        ("fsdp", "qwen3_5", []),
    ],
    indirect=["layout"],
)
def test_on_two_ranks_the_export_is_that_of_one_and_has_the_tower_unchanged(tmp_path, layout, model_type, more):
    base = save_tiny(model_type, "causal_lm", tmp_path / "base")
    flags = language_model(tmp_path, base, "--optimizer", "sgd", *more)
    train(*flags, "--work_dir", tmp_path / "one")
    layout.team.run(train, *flags, *layout.flags, "--work_dir", tmp_path / "two")
    before, one, two = (stored(tmp_path / folder) for folder in ("base", "one/final", "two/final"))
    assert toys.difference(one, two) < 1e-5 < toys.difference(before, two)
    assert all(torch.equal(two[name], before[name]) for name in before if "vis" in name or "projector" in name)


# Loading


def test_init_from_loads_experts_under_the_hubs_names_and_under_those_of_an_older_export(tmp_path):
    base = save_tiny("qwen3_moe", "causal_lm", tmp_path / "base")
    surestep(*language_model(tmp_path, base), "--work_dir", tmp_path / "run")
    trained = tmp_path / "run/best"
    assert any(".experts.0.gate_proj" in name for name in stored(trained))
    older = shutil.copytree(trained, tmp_path / "older")
    own_class("qwen3_moe", trained).save_pretrained(older, save_original_format=False)
    (older / "surestep.json").write_text('{"format": 1, "step": 2, "epoch": 1.0, "figures": {}}')
    for source in (trained, older, trained / "model.safetensors"):
        shutil.rmtree(tmp_path / "on", ignore_errors=True)
        surestep(*language_model(tmp_path, base), "--init_from", source, "--work_dir", tmp_path / "on")
        assert first_and_last(tmp_path / "on")[0] == first_and_last(tmp_path / "run")[1]


def test_a_checkpoint_that_lacks_weights_of_its_body_is_refused(tmp_path):
    base = tiny_lms.save(tmp_path / "base")
    weights = {name.replace("mlp.up_proj", "mlp.up"): tensor for name, tensor in stored(base).items()}
    save_file(weights, base / "model.safetensors")
    with refused(r"no weights that fit .*up_proj.* It has .*mlp.up.weight instead"):
        surestep(*language_model(tmp_path, base), "--work_dir", tmp_path / "run")


def test_a_tensor_that_the_model_has_no_place_for_is_carried_and_stops_no_rank(tmp_path, two):
    base = tiny_lms.save(tmp_path / "base")
    save_file(stored(base) | {"v_head.summary.weight": torch.ones(1, 16)}, base / "model.safetensors")
    two.run(train, *language_model(tmp_path, base), "--work_dir", tmp_path / "run")
    assert stored(tmp_path / "run/best").keys() == stored(base).keys()
    surestep(*language_model(tmp_path, base), "--eval_only", tmp_path / "run/best")


def test_init_from_a_masked_language_model_gives_a_classifier_its_body(tmp_path):
    base = save_tiny("albert", "classification", tmp_path / "base")
    transformers.AlbertForMaskedLM(transformers.AutoConfig.from_pretrained(base)).save_pretrained(tmp_path / "mlm")
    flags = ["--task", "classification", "--model", base, "--train_data", table(tmp_path / "rows.csv", ROWS), *QUICK]
    surestep(*flags, "--lr", 1e-9, "--init_from", tmp_path / "mlm", "--work_dir", tmp_path / "run")
    body = {name: tensor for name, tensor in stored(tmp_path / "mlm").items() if name.startswith("albert.")}
    assert toys.difference(body, {name: stored(tmp_path / "run/final")[name] for name in body}) < 1e-6


def test_a_gated_model_is_named_as_such(tmp_path, monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def deny(*_, **__):
        raise GatedRepoError("401 Client Error.", response=mock.MagicMock())

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", deny)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with refused(r"gated\. Accept its terms at https://huggingface.co/owner/model, and log in"):
        surestep(*language_model(tmp_path, "owner/model"), "--work_dir", tmp_path / "run")


@pytest.mark.parametrize("command", [[], ["--eval_only"], ["--task", "preference"]])
def test_a_model_that_sees_later_tokens_is_refused(tmp_path, command):
    base = save_tiny("bert", "causal_lm", tmp_path / "base", is_decoder=False, initializer_range=0.02)
    flags = [*language_model(tmp_path, base), "--work_dir", tmp_path / "run", *command]
    if "--eval_only" in command:
        flags += ["--work_dir", "none"]
    if "preference" in command:
        del flags[flags.index("--sample_tokens") : flags.index("--eval_on_start")]
        jsonl(tmp_path / "data.jsonl", [{"prompt": f"Q{n}", "chosen": " yes", "rejected": " no"} for n in range(8)])
    with refused("attends to later tokens.*is_decoder=true"):
        surestep(*flags)
    surestep(*flags, "--model_kwargs", "is_decoder=true")


def test_the_reserved_positions_of_roberta_do_not_count_as_length(tmp_path):
    base = save_tiny("roberta", "classification", tmp_path / "base", max_position_embeddings=20)
    data = table(tmp_path / "long.csv", [(text * 9, label) for text, label in ROWS])
    surestep("--task", "classification", "--model", base, "--train_data", data, *QUICK, "--work_dir", tmp_path / "run")
    assert toys.status(tmp_path / "run")["status"] == "finished"


def test_gemma_3_trains_as_a_tagger_and_its_export_predicts(tmp_path):
    base = save_tiny("gemma3", "causal_lm", tmp_path / "base")
    data = jsonl(tmp_path / "tags.jsonl", [{"tokens": ["Paris", "is", "big"], "tags": ["B-LOC", "O", "O"]}] * 8)
    flags = ["--task", "token_classification", "--model", base, "--train_data", data, "--val_share", 0]
    surestep(*flags, *QUICK, "--max_steps", 12, "--work_dir", tmp_path / "run")
    surestep("--model", tmp_path / "run/final", "--predict", data, "--predict_to", tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])["prediction"] == ["B-LOC", "O", "O"]


def test_a_classifiers_loss_is_in_fp32_whatever_its_weights_are_in(tmp_path):
    base = save_tiny("llama", "classification", tmp_path / "base", torch.bfloat16)
    flags = ["--task", "classification", "--model", base, "--train_data", table(tmp_path / "rows.csv", ROWS), *QUICK]
    flags += ["--model_kwargs", "dtype=bfloat16", "--batch_size", 4, "--log_step", 1]
    surestep(*flags, "--work_dir", tmp_path / "run")
    losses = torch.tensor([loss for _, loss in toys.column(tmp_path / "run")])
    assert (losses != losses.bfloat16()).all()


# Adapters


@pytest.mark.parametrize("text_only", [False, True], ids=["as TRL makes it", "on the text-only class"])
def test_an_adapter_of_an_image_text_model_gives_pefts_loss_and_keeps_its_tower(tmp_path, monkeypatch, text_only):
    base = save_tiny("qwen3_5", "causal_lm", tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(base) if text_only else own_class("qwen3_5", base)
    settings = peft.LoraConfig(r=2, task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, settings)
    model.save_pretrained(tmp_path / "adapter")
    monkeypatch.setattr(tiny_lms, "opened", lambda _: (model, transformers.AutoTokenizer.from_pretrained(base)))
    before = load_file(tmp_path / "adapter/adapter_model.safetensors")
    for number, given in enumerate((["--model", tmp_path / "adapter"], ["--init_from", tmp_path / "adapter"])):
        surestep(*language_model(tmp_path, base), *given, "--work_dir", run := tmp_path / f"run_{number}")
        assert first_and_last(run)[0] == pytest.approx(tiny_lms.loss_on(None, RECORDS), abs=1e-5)
        after = load_file(next((run / "final").rglob("adapter_model.safetensors")))
        assert {name for name in before if torch.equal(before[name], after[name])} == {
            name for name in before if "visual" in name
        }


@pytest.mark.parametrize("option", ["--model", "--init_from", "--eval_only"])
def test_an_adapter_with_a_key_that_matches_nothing_is_refused(tmp_path, option):
    base = tiny_lms.save(tmp_path / "base")
    peft.get_peft_model(tiny_lms.opened(base)[0], peft.LoraConfig(r=2)).save_pretrained(tmp_path / "adapter")
    weights = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    save_file(weights | {"base_model.model.model.layers.7.mlp.up_proj.lora_A.weight": torch.ones(2, 16)}, file)
    with refused(r"layers\.7"):
        surestep(*language_model(tmp_path, base), option, tmp_path / "adapter", "--work_dir", tmp_path / "run")


SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.mark.parametrize(
    ("model_type", "targets", "in_peft"),
    [("qwen3_moe", SEVEN, SEVEN), ("llama", [r".*layers\.\d{1,2}\.mlp\.(up|down)_proj"], r".*mlp\.(up|down)_proj")],
)
def test_targets_adapt_what_they_do_in_peft(tmp_path, model_type, targets, in_peft):
    base = save_tiny(model_type, "causal_lm", tmp_path / "base")
    flags = language_model(tmp_path, base, "--lora_targets", *targets, "--work_dir", tmp_path / "run")
    with refused("lora_targets would not be used, since there is no lora_rank"):
        surestep(*flags)
    surestep(*flags, "--lora_rank", 2)
    theirs = peft.get_peft_model(own_class(model_type, base), peft.LoraConfig(r=2, target_modules=in_peft))
    ours = load_file(next((tmp_path / "run/final").rglob("adapter_model.safetensors")))
    assert {name: tensor.shape for name, tensor in ours.items()} == {
        name: tensor.shape for name, tensor in peft.get_peft_model_state_dict(theirs).items()
    }


@pytest.mark.parametrize(
    ("targets", "words"), [(["q_proj", "w1"], 'names "w1"'), (["gate_proj"], "also targeting up_proj")]
)
def test_an_experts_target_that_peft_would_not_adapt_is_refused(tmp_path, targets, words):
    flags = language_model(tmp_path, save_tiny("qwen3_moe", "causal_lm", tmp_path / "base"), "--lora_rank", 2)
    with refused(words):
        surestep(*flags, "--lora_targets", *targets, "--work_dir", tmp_path / "run")


def test_a_merged_export_keeps_embeddings_tied_that_the_adapter_has_left_alone(tmp_path):
    base = tiny_lms.save(tmp_path / "base", tie_word_embeddings=True)
    surestep(
        *language_model(tmp_path, base, "--lora_rank", 2, "--lora_export", "merged"), "--work_dir", tmp_path / "run"
    )
    assert stored(tmp_path / "run/final").keys() == stored(base).keys()
    assert config_of(tmp_path / "run/final")["tie_word_embeddings"]


def test_an_image_text_model_is_merged_under_zero3(tmp_path, two):
    base = save_tiny("gemma3", "causal_lm", tmp_path / "base")
    flags = language_model(tmp_path, base, "--lora_rank", 2, "--lora_export", "merged", "--deepspeed", "zero3")
    two.run(train, *flags, "--work_dir", tmp_path / "run")
    assert tiny_lms.loss_on(tmp_path / "run/best", RECORDS) == pytest.approx(
        first_and_last(tmp_path / "run")[1], abs=1e-4
    )


def test_qlora_leaves_the_tower_as_it_came(tmp_path):
    base = save_tiny("qwen3_5", "causal_lm", tmp_path / "base")
    flags = language_model(tmp_path, base, "--lora_rank", 2, "--lora_export", "merged", "--quantize", "4bit")
    surestep(*flags, "--work_dir", tmp_path / "run")
    before, after = stored(base), stored(tmp_path / "run/final")
    assert all(torch.equal(after[name], before[name]) for name in before if "visual" in name or "lm_head" in name)


def test_new_tokens_train_beside_an_fp16_base_in_bf16(tmp_path):
    base = tiny_lms.save(tmp_path / "base", dtype=torch.float16)
    flags = language_model(tmp_path, base, "--lora_rank", 2, "--add_tokens", "very", "--mixed_precision", "bf16")
    surestep(*flags, "--work_dir", tmp_path / "run")
    assert tiny_lms.loss_on(tmp_path / "run/best", RECORDS) == pytest.approx(
        first_and_last(tmp_path / "run")[1], abs=0.03
    )


def test_a_language_models_adapter_trains_on_as_a_classifier(tmp_path):
    surestep(
        *language_model(tmp_path, tiny_lms.save(tmp_path / "base")), "--lora_rank", 2, "--work_dir", tmp_path / "sft"
    )
    flags = ["--task", "classification", "--model", tmp_path / "sft/final", *QUICK, "--lr", 1e-9]
    surestep(*flags, "--train_data", table(tmp_path / "rows.csv", ROWS), "--work_dir", tmp_path / "run")
    before = load_file(tmp_path / "sft/final/adapter_model.safetensors")
    after = load_file(tmp_path / "run/final/adapter/adapter_model.safetensors")
    assert after.keys() - before.keys() == {"base_model.model.score.weight"}
    assert toys.difference(before, {name: after[name] for name in before}) < 1e-6


# What an export takes over


MERGED = ["--lora_rank", 2, "--lora_export", "merged"]
ONLY_THE_HEAD = [*MERGED, "--lora_args", "modules_to_save=lm_head", "--freeze", "*lora_*"]


@pytest.mark.parametrize("lora", [[], MERGED, ONLY_THE_HEAD], ids=["whole", "merged", "a whole layer"])
@pytest.mark.parametrize(("lr", "dtype"), [(0.03, torch.bfloat16), (1e-6, torch.float32)])
def test_a_16_bit_model_comes_out_in_16_bits_unless_that_loses_what_was_learned(tmp_path, lora, lr, dtype):
    base = tiny_lms.save(tmp_path / "base", dtype=torch.bfloat16)
    surestep(*language_model(tmp_path, base, "--lr", lr, *lora), "--work_dir", run := tmp_path / "run")
    assert {tensor.dtype for tensor in stored(run / "final").values()} == {dtype}
    assert tiny_lms.opened(run / "final")[0].dtype == dtype
    (_, before), *_, (_, after) = toys.column(run, "eval/loss")
    kept = tiny_lms.loss_on(base, RECORDS, dtype="float32") - tiny_lms.loss_on(run / "final", RECORDS, dtype="float32")
    assert kept == pytest.approx(before - after, rel=0.05, abs=1e-6)


def test_tensors_and_files_that_transformers_does_not_load_come_out_too(tmp_path):
    base = save_tiny("qwen3_5", "causal_lm", tmp_path / "base", torch.bfloat16)
    weights = stored(base) | {"mtp.fc.weight": torch.randn(3, 3).bfloat16()}
    weights |= {name: tensor.float() for name, tensor in weights.items() if name.endswith("A_log")}
    save_file(weights, base / "model.safetensors")
    for name in ("preprocessor_config.json", "video_preprocessor_config.json", "LICENSE"):
        (base / name).write_text(json.dumps({"name": name}))
    surestep(*language_model(tmp_path, base, "--lr", 0.03), "--work_dir", tmp_path / "run")
    export = tmp_path / "run/final"
    assert {name: tensor.dtype for name, tensor in stored(export).items()} == {n: t.dtype for n, t in weights.items()}
    assert torch.equal(stored(export)["mtp.fc.weight"], weights["mtp.fc.weight"])
    assert config_of(export)["architectures"] == config_of(base)["architectures"]
    assert {path.name for path in base.iterdir()} <= {path.name for path in export.iterdir()}


@pytest.mark.parametrize("loaded_limit", [None, 100])
def test_an_exported_tokenizer_truncates_as_it_was_loaded_but_on_the_runs_side(tmp_path, tiny_models, loaded_limit):
    from tokenizers import Tokenizer

    base = shutil.copytree(tiny_models / "bert", tmp_path / "base")
    if loaded_limit:
        backend = Tokenizer.from_file(str(base / "tokenizer.json"))
        backend.enable_truncation(loaded_limit)
        backend.save(str(base / "tokenizer.json"))
    flags = ["--task", "classification", "--model", base, "--train_data", table(tmp_path / "rows.csv", ROWS), *QUICK]
    surestep(*flags, "--max_length", 4, "--truncation", "keep_end", "--work_dir", tmp_path / "run")
    truncation = Tokenizer.from_file(str(tmp_path / "run/final/tokenizer.json")).truncation
    assert (truncation and (truncation["max_length"], truncation["direction"])) == (loaded_limit and (100, "left"))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/final").truncation_side == "left"


@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>", "$A </s>"])
def test_a_target_has_one_start_token_and_one_end_token(tmp_path, template):
    from tokenizers.processors import TemplateProcessing

    from surestep.cli.build import build_task_and_trainer
    from surestep.cli.flags import parse

    tokenizer = tiny_lms.llama_tokenizer()
    tokenizer.pad_token = "<unk>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.save_pretrained(tmp_path / "base")
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": len(tokenizer)}
    config = transformers.T5Config(**sizes, decoder_start_token_id=1, eos_token_id=2, pad_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    data = jsonl(tmp_path / "pairs.jsonl", [{"source": "a", "target": "abc"}, {"source": "b", "target": "abcdefghi"}])
    flags = ["--task", "seq2seq", "--model", tmp_path / "base", "--train_data", data, "--val_share", 0]
    flags += ["--max_target_length", 6, "--batch_size", 2, "--work_dir", tmp_path / "run"]
    task, _ = build_task_and_trainer(parse([str(flag) for flag in flags]))
    batch = task.collate_fn([task.train_dataset[0], task.train_dataset[1]])
    short, cut = (tokenizer(text, add_special_tokens=False).input_ids for text in ("abc", "abcd"))
    assert batch["shift_labels"].tolist() == [[*short, 2, -100], [*cut, 2]]
    assert batch["decoder_input_ids"].tolist() == [[1, *short, 2], [1, *cut]]


# diffusers


def denoiser():
    from diffusers import UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return UNet2DModel(4, in_channels=1, out_channels=1, layers_per_block=1, norm_num_groups=2, **blocks)


def denoising_loss(output, batch):
    return (output.sample - batch["sample"]).square().mean()


def train_denoiser(work_dir, **options):
    images = torch.randn(8, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    data = [{"sample": image, "timestep": torch.tensor(3)} for image in images]
    options |= {"batch_size": 2, "global_batch_size": 4, "max_steps": 2, "optimizer": "sgd", "log_to": "none"}
    trainer = Trainer(denoiser(), data, data, loss_fn=denoising_loss, work_dir=work_dir, **options)
    last = trainer.train()["eval/loss"]
    trainer.load("best")
    assert trainer.evaluate()["loss"] == pytest.approx(last)


@layouts("single", "zero3")
def test_a_diffusers_model_is_checkpointed_exported_and_loaded_again(tmp_path, layout):
    train_denoiser(tmp_path / "plain")
    layout.run(train_denoiser, tmp_path / "run", gradient_checkpointing=True)
    plain, other = (type(denoiser()).from_pretrained(tmp_path / run / "best").state_dict() for run in ("plain", "run"))
    assert toys.difference(plain, other) < 1e-6 < toys.difference(plain, denoiser().state_dict())
