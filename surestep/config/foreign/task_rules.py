"""The rules for other libraries' settings of the model and the data, whose counterparts only built-in tasks have."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ...text_files import read_settings
from .rule import (
    AXOLOTL,
    LLAMA_FACTORY,
    OFF,
    TRL,
    Differs,
    Outcome,
    Rule,
    Setting,
    Unmatched,
    Unneeded,
    as_list,
    if_on,
    keep,
    part_of,
    rename,
    table,
    unless,
)

PREFERENCE_LOSSES = {"sigmoid": "dpo", "dpo": "dpo", "ipo": "ipo", "simpo": "simpo", "orpo": "orpo"}

_SAVED_ADAPTER = ("adapter_name_or_path", "lora_model_dir")
_FILE_LOADERS = ("json", "csv", "parquet", "text")  # As a dataset's path, these only say what its data_files are.
_FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt", ".gz")
_COLUMN_OPTIONS = {
    "field": "text_column",
    "field_messages": "text_column",
    "text_column": "text_column",
    "field_prompt": "prompt_column",
    "field_chosen": "chosen_column",
    "field_rejected": "rejected_column",
}
# The keys of a dataset's entry that say where it is, or what surestep detects itself.
_UNDERSTOOD_KEYS = {"path", "name", "split", "train_on_split", "data_files", "ds_type", "type", *_COLUMN_OPTIONS}
_USUAL_MESSAGE_FIELDS = ({"role": "from", "content": "value"}, {"role": "role", "content": "content"})
_ONLY_ANSWERS = (
    "Only the answers of chats and of prompt-completion pairs are trained on. To train on the prompts too, put each "
    "whole text in one column, and name it in `text_column`."
)
_DATA_NAME = "Give the data as a path, or as a Hub dataset's name:config:split, in `train_data` or `val_data`."


# The model


def _model(setting: Setting) -> Outcome:
    if setting.get(*_SAVED_ADAPTER):
        return Unneeded("The saved adapter names its base model.")
    return {"model": setting.value}


def _saved_adapter(setting: Setting) -> list[Outcome]:
    if "beta" in setting.known:
        return [{"model": setting.value}, Differs("The reference model includes this adapter, as it is at the start.")]
    return [{"model": setting.value}]


def _attention(setting: Setting) -> Outcome | list[Outcome]:
    switches = {"flash_attention": "flash_attention_2", "sdp_attention": "sdpa", "flex_attention": "flex_attention"}
    names = {"fa2": "flash_attention_2", "fa3": "flash_attention_3", "disabled": "eager"}
    if setting.value in (False, "auto"):
        return OFF
    if "xformers" in (setting.value, setting.name.removesuffix("_attention")):
        return Unneeded("torch's own attention kernel is used.")
    name = switches.get(setting.name) or names.get(setting.value, setting.value)
    options = {"model_kwargs": {"attn_implementation": name}}
    if str(name).startswith("flash"):
        return [options, Differs("It needs a GPU and flash-attn. Without them, remove it from `model_kwargs`.")]
    return options


def _rope_scaling(setting: Setting) -> Outcome:
    if isinstance(setting.value, dict):
        return {"model_kwargs": {"rope_scaling": setting.value}}
    return Unmatched("The context is not extended. Give rope_scaling, with its type and factor, in `model_kwargs`.")


def _quantization(setting: Setting) -> Outcome:
    if not setting.value:
        return OFF
    if setting.name == "load_in_4bit" or setting.value == 4:
        return {"quantize": "4bit"}
    return Unmatched("The base model would not be quantized, and needs more memory. `quantize` can only be 4bit.")


def _push_to_hub(setting: Setting) -> Outcome | list[Outcome]:
    if setting.name == "push_to_hub":
        if isinstance(setting.value, str):
            return keep(setting)
        if setting.value and not setting.get("hub_model_id"):
            return Unmatched("Nothing would be uploaded. Set `push_to_hub` to the repository, as in owner/name.")
        return [] if setting.value else OFF
    if setting.name == "hub_model_id" and setting.library not in (None, AXOLOTL) and not setting.get("push_to_hub"):
        return Unneeded("It had no effect, since push_to_hub is not true.")
    return {"push_to_hub": setting.value}


# LoRA


def _lora(rule: Rule) -> Rule:
    """Return a rule that applies only if the config trains a new adapter. Libraries ignore its settings otherwise."""

    def apply(setting: Setting) -> Any:
        if setting.get(*_SAVED_ADAPTER):
            return Unneeded("The saved adapter has its own settings.")
        is_on = {
            AXOLOTL: setting.get("adapter") in ("lora", "qlora"),
            TRL: setting.get("use_peft"),
            LLAMA_FACTORY: setting.get("finetuning_type") == "lora",
        }.get(setting.library or "", True)
        if not is_on:
            return Unneeded("It had no effect, since LoRA is not turned on.")
        return rule(setting) if setting.value else OFF

    return apply


def _tuning_method(setting: Setting) -> list[Outcome]:
    if setting.value in (False, "full"):
        return [Unneeded("All weights are trained unless `lora_rank` is given.")]
    if setting.value not in (True, "lora", "qlora"):
        return [Unmatched("All weights would be trained. Give `lora_rank` for LoRA, or `train_only` for some layers.")]
    outcomes: list[Outcome] = [{"quantize": "4bit"}] if setting.value == "qlora" else []
    if setting.get(*_SAVED_ADAPTER):
        return outcomes
    outcomes.append({"lora_rank": setting.get("lora_r", "lora_rank", default=16 if setting.value is True else 8)})
    targets = setting.get("lora_target_modules", "lora_target_linear", "lora_target_parameters", "lora_targets")
    if setting.library in (TRL, AXOLOTL) and not targets:
        outcomes.append(
            Differs(
                "All linear layers are adapted. With no targets given, peft chose them by the architecture: for "
                "Llama and its like, set `lora_targets` to [q_proj, v_proj] to get the same."
            )
        )
    return outcomes


def _lora_targets(setting: Setting) -> Outcome:
    targets = as_list(setting.value)
    if setting.name != "lora_target_linear" and setting.get("lora_target_linear"):
        if {"embed_tokens", "lm_head"} & set(targets):
            return Unmatched("The embeddings and the output layer are not adapted. List all layers in `lora_targets`.")
        targets = [True]
    if targets in ([True], ["all"], ["all-linear"]):
        return Unneeded("All linear layers are adapted unless `lora_targets` is given.")
    return {"lora_targets": setting.value}


# The data


def _locate(entry: Mapping[str, Any], default_split: str | None) -> list[str]:
    """Return our names for the dataset that `load_dataset` would load with the arguments in `entry`."""
    path = entry["path"]
    split = str(entry.get("split") or entry.get("train_on_split") or "train").partition("[")[0]
    files = entry.get("data_files")
    if files and (path in _FILE_LOADERS or Path(path).is_dir()):
        return [str(file) for file in as_list(files[split] if isinstance(files, dict) else files)]
    if PurePath(path).suffix in _FILE_SUFFIXES:
        return [path]
    if entry.get("name"):
        return [f"{path}:{entry['name']}:{split}"]
    return [path if split == default_split else f"{path}:{split}"]


def _datasets(setting: Setting) -> list[Outcome]:
    """Translate the list of datasets of Axolotl or TRL."""
    option = "val_data" if setting.name == "test_datasets" else "train_data"
    entries = [entry if isinstance(entry, dict) else {"path": entry} for entry in as_list(setting.value)]
    names = [name for entry in entries for name in _locate(entry, "train" if option == "train_data" else None)]
    outcomes: list[Outcome] = [{option: names[0] if len(names) == 1 else names}]
    if setting.name == "pretraining_dataset":
        outcomes.append({"streaming": True})
    for entry in entries:
        outcomes += _describe_entry({key: value for key, value in entry.items() if value is not None}, setting)
    return outcomes


def _describe_entry(entry: Mapping[str, Any], setting: Setting) -> list[Outcome]:
    """Translate what a dataset's entry says besides where it is."""
    path = entry["path"]
    columns = {_COLUMN_OPTIONS[key]: value for key, value in entry.items() if key in _COLUMN_OPTIONS}
    if "beta" in setting.known and "text_column" in columns:  # The messages of preference data are its prompt.
        columns["prompt_column"] = columns.pop("text_column")
    outcomes: list[Outcome] = [columns]
    kind = entry.get("type", "chat_template")
    if kind == "alpaca":
        outcomes.append(Differs("Alpaca records are formatted with the chat template, not with Alpaca's prompt."))
    elif kind not in ("chat_template", "chat_template.default", "completion", "pretrain"):
        outcomes.append(
            Unmatched(f"The type of {path} is not used. Its format is told from its columns, which `dry_run` shows.")
        )
    if "[" in str(entry.get("split")):
        outcomes.append(Unmatched(f"All of the split of {path} is used, not a slice. See `max_examples`."))
    if "data_files" in entry and not (path in _FILE_LOADERS or Path(path).exists()):
        outcomes.append(Unmatched(f"All files of {path} are used. Download its data_files, and give their paths."))
    others = sorted(entry.keys() - _UNDERSTOOD_KEYS)
    if entry.get("roles_to_train") == ["assistant"]:
        others.remove("roles_to_train")
    if entry.get("message_property_mappings") in _USUAL_MESSAGE_FIELDS:
        others.remove("message_property_mappings")
    if others:
        outcomes.append(
            Unmatched(f"Not used for {path}: {', '.join(others)}. `dry_run` shows what would be trained on.")
        )
    return outcomes


def _hub_dataset(setting: Setting) -> Outcome | list[Outcome]:
    """Translate dataset_name, of TRL or of transformers' example scripts, with its config and its splits."""
    if setting.get("datasets"):
        return Unneeded("datasets overrides it.")
    entry = {"path": setting.value, "name": setting.get("dataset_config", "dataset_config_name")}
    options = {"train_data": _locate(entry | {"split": setting.get("dataset_train_split")}, "train")[0]}
    strategy = setting.get("eval_strategy", "evaluation_strategy", default="no")
    if setting.library and (setting.get("do_eval") or strategy not in ("no", False)):
        if setting.get("validation_split_percentage"):
            return [options, Differs("A part of it is held out. To use a validation split, name it in `val_data`.")]
        split = setting.get("dataset_test_split", default="test" if setting.library == TRL else "validation")
        val_data = _locate(entry | {"split": split}, None)[0]
        if val_data == options["train_data"]:  # A single file has no splits.
            return [options, {"val_share": 0.1}, Differs("It has no test split, so a part of it is held out.")]
        options["val_data"] = val_data
    return options


def _dataset_split(setting: Setting) -> Outcome | list[Outcome]:
    if "[" in str(setting.value):
        return Unmatched("All of the split is used, not a slice. See `max_examples`.")
    return [] if setting.get("dataset_name") else Unmatched(_DATA_NAME)


def _named_datasets(setting: Setting) -> list[Outcome]:
    """Translate LLaMA-Factory's names of datasets, which its file dataset_info.json defines."""
    option = "train_data" if setting.name == "dataset" else "val_data"
    if setting.library != LLAMA_FACTORY:
        return [{option: setting.value}]
    directory = Path(setting.get("dataset_dir", default="data"))
    index = directory / "dataset_info.json"
    try:
        definitions = json.loads(read_settings(index)) if index.is_file() else {}
    except json.JSONDecodeError as error:
        return [Unmatched(f"{index} line {error.lineno} is not valid JSON. Correct it, or add `{option}` yourself.")]
    paths: list[str] = []
    outcomes: list[Outcome] = []
    for name in as_list(setting.value):
        entry = definitions.get(name, {})
        if "hf_hub_url" in entry:
            location = {"path": entry["hf_hub_url"], "name": entry.get("subset"), "split": entry.get("split")}
            paths += _locate(location, "train" if option == "train_data" else None)
        elif "file_name" in entry:
            paths.append(str(directory / entry["file_name"]))
        else:
            outcomes.append(Unmatched(f"No file for {name} was found in {index}. Add its path to `{option}`."))
        unused = sorted(entry.keys() & {"columns", "tags", "num_samples", "folder"})
        if unused:
            outcomes.append(
                Unmatched(f"Not used for {name}: {', '.join(unused)}. `dry_run` shows what would be trained on.")
            )
    return [{option: paths[0] if len(paths) == 1 else paths}, *outcomes] if paths else outcomes


def _max_samples(setting: Setting) -> list[Outcome]:
    count = len(as_list(setting.get("dataset")))
    if count > 1:
        return [Unmatched("All examples are used. `max_examples` limits their total, and not each dataset.")]
    return [{"max_examples": setting.value}]


def _validation_size(setting: Setting) -> Outcome:
    if setting.name == "validation_split_percentage":
        return {"val_share": setting.value / 100}
    if setting.value < 1:
        return {"val_share": setting.value}
    return Unmatched(
        f"A tenth of the data would be held out. Set `val_share` to {setting.value:g} divided by the number of "
        "examples, or give `val_data`."
    )


def _max_length(setting: Setting) -> list[Outcome]:
    if setting.library == AXOLOTL and setting.get("excess_length_strategy") != "truncate":
        return [{"max_length": setting.value}, Differs("Longer examples are truncated. Axolotl drops most of them.")]
    return [{"max_length": setting.value}]


def _packing(setting: Setting) -> list[Outcome]:
    is_isolated = setting.get("neat_packing") or setting.name == "sample_packing" or setting.library != LLAMA_FACTORY
    if not setting.value:
        return [OFF]
    if is_isolated:
        return [{"packing": True}]
    return [{"packing": True}, Differs("Packed examples do not attend to each other, as with neat_packing.")]


def _chat_template(setting: Setting) -> Outcome:
    name = setting.value
    if re.fullmatch(r"\S*/\S*|\S+\.[a-z]\w+", name):  # It is a path or a Hub name, and not a name such as qwen2.5.
        return {"chat_template": name}
    if name == "tokenizer_default":
        return Unneeded("The tokenizer's own chat template is used by default.")
    return Unmatched(
        "Templates have no names here. The tokenizer's own is used, or a plain one if it has none, as base models may. "
        "For another, set `chat_template` to a Jinja file, or to a model that has it."
    )


def _added_tokens(setting: Setting) -> Outcome:
    return {"add_tokens": as_list(setting.value)}


def _special_tokens(setting: Setting) -> list[Outcome]:
    tokens = dict(setting.value)
    outcomes: list[Outcome] = []
    if tokens.pop("pad_token", None):
        outcomes.append(Unneeded("Padding is masked, so it needs no token of its own."))
    if "additional_special_tokens" in tokens:
        outcomes.append({"add_tokens": tokens.pop("additional_special_tokens")})
    if tokens:
        outcomes.append(
            Unmatched(
                f"The tokenizer keeps its own {', '.join(tokens)}. A chat model learns to stop at the token with which "
                "its template ends a turn. `add_tokens` adds tokens that the tokenizer lacks."
            )
        )
    return outcomes


def _answers_only(setting: Setting) -> Outcome:
    is_answers_only = setting.value == setting.name.endswith("_only_loss")
    return Unneeded("Only answers are trained on by default.") if is_answers_only else Unmatched(_ONLY_ANSWERS)


# The loss


def _training_method(setting: Setting) -> list[Outcome]:
    if setting.value in ("sft", "pt"):
        return [{"task": "causal_lm"}]
    if setting.value not in PREFERENCE_LOSSES:
        return [Unmatched("The built-in tasks do supervised fine-tuning, pretraining, DPO, IPO, SimPO and ORPO.")]
    outcomes: list[Outcome] = [{"task": "preference"}]
    if setting.value != "dpo" and setting.library:
        outcomes.append({"loss_type": setting.value})
    if setting.value == "simpo" and setting.get("cpo_alpha") != 0:
        outcomes.append(Differs("SimPO has no SFT term here, as with a cpo_alpha of 0."))
    return outcomes


def _loss_type(setting: Setting) -> Outcome:
    names = as_list(setting.value)
    if names in (["nll"], ["chunked_nll"]):
        return OFF
    if len(names) == 1 and names[0] in PREFERENCE_LOSSES:
        return {"loss_type": PREFERENCE_LOSSES[names[0]]}
    return Unmatched("The task's default loss would be used. `loss_type` is one of dpo, ipo, simpo and orpo.")


def _loss_weights(setting: Setting) -> Outcome:
    if isinstance(setting.value, dict):
        return keep(setting)
    return Unmatched("Preference losses cannot be combined. The run has one, with the weight 1.")


class Topic(NamedTuple):
    """The settings that concern one part of what a built-in task does."""

    advice: str  # What to do where the user's own code makes the model and the data.
    options: str  # Those of our options in this topic that other libraries do not have.
    rules: dict[str, Rule]


_MODEL_RULES = table({
    "base_model model_name_or_path model_name": _model,
    "adapter_name_or_path lora_model_dir": _saved_adapter,
    "model_init_kwargs": "model_kwargs",
    "model_config overrides_of_model_config": lambda setting: {"model_kwargs": dict(setting.value)},
    "dtype torch_dtype": "model_kwargs.dtype",
    "trust_remote_code": if_on({"model_kwargs": {"trust_remote_code": True}}),
    "model_revision revision_of_model": "model_kwargs.revision",
    "cache_dir": "model_kwargs.cache_dir",
    "router_aux_loss_coef moe_aux_loss_coef": "model_kwargs.router_aux_loss_coef",
    "rope_scaling": _rope_scaling,
    "attn_implementation flash_attn flash_attention sdp_attention flex_attention xformers_attention": _attention,
    "model_type tokenizer_type is_*_derived_model use_fast_tokenizer lora_task_type lora_fan_in_fan_out": Unneeded(
        "The task and the model's own files decide this."
    ),
    "tokenizer_name tokenizer_config": Unmatched("The tokenizer comes from `model`. Save both in one folder."),
    "processor_type image_* video_* audio_*": Unmatched("The built-in tasks train on text only."),
    "load_in_4bit load_in_8bit quantization_bit": _quantization,
    "quantization_config": Unmatched("The base model would not be quantized. `quantize` can be 4bit."),
    "quantization_method quantization_type bnb_4bit_quant_type": unless(
        ["bnb", "bitsandbytes", "nf4"], Unmatched("`quantize` always uses bitsandbytes' NF4.")
    ),
    "use_bnb_nested_quant double_quantization": unless([True], Unmatched("`quantize` always quantizes the scales.")),
    "resize_vocab resize_token_embeddings_to_32x": Unneeded("The embedding grows with the tokenizer."),
    "export_dir": Unmatched("Models are exported to `work_dir`. `lora_export` merged merges an adapter into them."),
    "problem_type": "problem",
    "num_labels": Unneeded("The labels are counted in the data."),
})  # fmt: skip

_HUB_RULES = table({
    "push_to_hub hub_model_id export_hub_model_id": _push_to_hub,
    "hub_token hf_token hf_hub_token token use_auth_token hf_use_auth_token": Unneeded(
        "The Hub's login comes from HF_TOKEN in the environment, or from hf auth login."
    ),
    "hub_private_repo": unless([True], Unmatched("A new repository is private. Make it public on the Hub.")),
    "hub_strategy hub_always_push hub_revision": unless(
        ["end", False], Unmatched("Only the finished model is uploaded, to the main branch.")
    ),
})  # fmt: skip

_LORA_RULES = table({
    "adapter use_peft finetuning_type": _tuning_method,
    "peft_config": Unmatched("All weights would be trained. Give `lora_rank` for LoRA."),
    "lora_r lora_rank": _lora(rename("lora_rank")),
    "lora_alpha lora_dropout": _lora(keep),
    "lora_target lora_target_modules target_modules lora_target_linear": _lora(_lora_targets),
    "lora_modules_to_save additional_target": _lora(rename("lora_args.modules_to_save")),
    "lora_target_parameters": _lora(rename("lora_args.target_parameters")),
    "use_dora peft_use_dora": _lora(rename("lora_args.use_dora")),
    "use_rslora peft_use_rslora": _lora(rename("lora_args.use_rslora")),
    "peft_layers_to_transform": _lora(rename("lora_args.layers_to_transform")),
    "create_new_adapter": if_on(Unmatched("The saved adapter is trained further. Merge it first to train a new one.")),
})  # fmt: skip

_DATA_RULES = table({
    "datasets test_datasets pretraining_dataset": _datasets,
    "dataset eval_dataset": _named_datasets,
    "dataset_name": _hub_dataset,
    "dataset_config dataset_config_name dataset_train_split dataset_test_split": _dataset_split,
    "dataset_dir": part_of("dataset", _DATA_NAME),
    "train_file": "train_data",
    "validation_file eval_data": "val_data",
    "test_file": "test_data",
    "val_set_size val_size test_split_size validation_split_percentage": _validation_size,
    "max_samples": _max_samples,
    "streaming dataset_streaming": "streaming",
    "buffer_size": "shuffle_buffer",
    "interleave_probs": "train_weights",
    "mix_strategy": unless(["concat"], Unmatched("Datasets are mixed by their sizes, or by `train_weights`.")),
    "dataset_text_field": lambda setting: OFF if setting.value == "text" else {"text_column": setting.value},
    "formatting_func dataset_kwargs": Unmatched("Prepare the data beforehand, and save it in a file."),
    "sequence_len cutoff_len max_length max_seq_length max_source_length block_size": _max_length,
    "max_prompt_length max_completion_length": Unmatched("Only the whole example is limited, by `max_length`."),
    "excess_length_strategy": unless(["truncate"], Unmatched("Longer examples are truncated to `max_length`.")),
    "truncation_mode": "truncation",
    "source_prefix": "prefix",
    "packing sample_packing neat_packing": _packing,
    "packing_strategy": unless(["bfd", "ffd"], Unmatched("`packing` never splits an example over two rows.")),
    "eval_packing eval_sample_packing padding_free pad_to_sequence_len pad_to_multiple_of pad_token": Unneeded(
        "Padding is handled automatically, and does not change the loss."
    ),
    "chat_template template chat_template_path": _chat_template,
    "chat_template_jinja default_system default_system_message": Unmatched(
        "The tokenizer's own template is used as it is. Save yours in a Jinja file, and give that as `chat_template`."
    ),
    "enable_thinking chat_template_kwargs": Unmatched("Give the data a chat_template_kwargs column for this."),
    "tokens add_tokens add_special_tokens new_special_tokens": _added_tokens,
    "special_tokens": _special_tokens,
    "eos_token eot_tokens": Unneeded("A chat model learns to stop at the token with which its template ends a turn."),
    "train_on_inputs train_on_prompt assistant_only_loss completion_only_loss": _answers_only,
    "mask_history": if_on(Unmatched('All answers are trained on. Give earlier ones "weight": 0 in the data.')),
    "dataset_prepared_path tokenized_path overwrite_cache skip_prepare_dataset preprocessing_num_workers "
    "dataset_num_proc dataset_processes": Unneeded("Tokenizing uses every core, and is cached by the data's content."),
})  # fmt: skip

_LOSS_RULES = table({
    "stage rl": _training_method,
    "loss_type pref_loss dpo_loss_type": _loss_type,
    "loss_weights": _loss_weights,
    "beta pref_beta rl_beta dpo_beta orpo_alpha": "beta",
    "simpo_gamma": keep,
    "label_smoothing_factor label_smoothing": "label_smoothing",
    "pref_ftx rpo_alpha cpo_alpha dpo_label_smoothing ld_alpha use_weighting dpo_use_weighting": if_on(
        Unmatched("The preference loss is used in its plain form, without this term.")
    ),
    "f_divergence_type": unless(["reverse_kl"], Unmatched("DPO always uses the reverse KL divergence.")),
    "f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha ref_model_sync_steps": Unneeded(
        "It only tunes a variant of DPO that is not available."
    ),
    "ref_model sync_ref_model": if_on(Unmatched("The reference model is always the model as it is at the start.")),
    "precompute_ref_log_probs precompute_ref_batch_size": Unneeded("The reference's scores are always precomputed."),
    "disable_dropout": unless([True], Unmatched("Dropout is always off in preference training.")),
})  # fmt: skip

_GENERATION_RULES = table({
    "predict_with_generate": "eval_generate",
    "max_new_tokens": keep,
    "generation_max_length": lambda setting: [
        {"max_new_tokens": setting.value},
        Differs("That counts only the generated tokens, and not a prompt or a start token."),
    ],
    "num_beams generation_num_beams eval_num_beams": "generation_kwargs.num_beams",
    "generation_config": Unmatched("The model's own is used. Give other settings in `generation_kwargs`."),
})  # fmt: skip

TOPICS = (
    Topic("Your own code loads the model, so apply it there.", "model model_kwargs quantize problem", _MODEL_RULES),
    Topic("Upload final/ from the run directory yourself, as with hf upload.", "", _HUB_RULES),
    Topic(
        "For LoRA, wrap the model with peft.get_peft_model in your own code.",
        "lora_targets lora_args lora_export",
        _LORA_RULES,
    ),
    Topic(
        "Your own code makes the datasets, so apply it there. Give them as `train_dataset` and `val_dataset`.",
        "train_data val_data test_data val_share text_column truncation",
        _DATA_RULES,
    ),
    Topic("Your own code computes the loss, so apply it there. `loss_fn` can replace the model's.", "", _LOSS_RULES),
    Topic(
        "Nothing is generated in an evaluation unless your own code does it. "
        "Give `metrics` a function that calls model.generate() on the batch.",
        "eval_generate generation_kwargs",
        _GENERATION_RULES,
    ),
)
