"""Tells which library and which task a config was written for, and what that library does with unset settings."""

from collections.abc import Mapping
from typing import Any

from .rule import AXOLOTL, LLAMA_FACTORY, TRANSFORMERS, TRL, as_list
from .task_rules import PREFERENCE_LOSSES

# The settings by which each library's configs are recognized. The first library that matches is taken.
_IDENTIFYING_SETTINGS = {
    AXOLOTL: "base_model micro_batch_size sequence_len val_set_size evals_per_epoch saves_per_epoch",
    LLAMA_FACTORY: "stage finetuning_type cutoff_len template lora_target dataset_dir",
    TRL: "use_peft lora_r packing dataset_text_field dataset_num_proc dataset_train_split dataset_test_split datasets "
    "assistant_only_loss completion_only_loss chat_template_path beta loss_type",
}
_SEQ2SEQ_SETTINGS = {"predict_with_generate", "source_prefix", "max_source_length", "max_target_length"}

TRANSFORMERS_DEFAULTS = {
    "learning_rate": 5e-5,
    "weight_decay": 0.0,
    "num_train_epochs": 3,
    "dataloader_drop_last": False,
    "eval_strategy": "no",
}


def detect_library(config: Mapping[str, Any]) -> str:
    """Return the library that a config was written for."""
    for library, names in _IDENTIFYING_SETTINGS.items():
        if config.keys() & names.split():
            return library
    # transformers' example scripts take a dataset_name too, but do not train without do_train.
    return TRL if "dataset_name" in config and "do_train" not in config else TRANSFORMERS


def detect_task(config: Mapping[str, Any]) -> str | None:
    """Return the built-in task that does what a config asks for, or None if the config does not say."""
    method = config.get("rl") or config.get("stage")
    if method or detect_library(config) in (AXOLOTL, LLAMA_FACTORY):
        return "preference" if str(method) in PREFERENCE_LOSSES else "causal_lm"
    loss = str(as_list(config.get("loss_type"))[0])
    if loss in PREFERENCE_LOSSES or config.keys() & {"beta", "precompute_ref_log_probs", "max_prompt_length"}:
        return "preference"
    if config.keys() & _SEQ2SEQ_SETTINGS:
        return "seq2seq"
    return "causal_lm" if config.keys() & {"packing", "dataset_text_field", "assistant_only_loss"} else None


def find_unsupported_method(config: Mapping[str, Any]) -> str | None:
    """Return the setting with which a config asks for a kind of training that no built-in task does, if it has one."""
    for name in ("rl", "stage"):
        if str(config.get(name) or "sft") not in ("sft", "pt", *PREFERENCE_LOSSES):
            return name
    return next((name for name in ("reward_model", "process_reward_model") if config.get(name)), None)


def list_defaults(library: str, config: Mapping[str, Any], task: str) -> dict[str, Any]:
    """Return those of a library's defaults that differ from ours and change the training, under its own names."""
    if library == AXOLOTL:
        defaults: dict[str, Any] = {"micro_batch_size": 1, "sequence_len": 512, "weight_decay": 0.0, "num_epochs": 1}
        defaults |= {"lr_scheduler": "cosine", "warmup_ratio": 0.03}
        return defaults if "bf16" in config else defaults | {"bf16": "auto"}  # An empty bf16 turns it off.

    defaults = dict(TRANSFORMERS_DEFAULTS)
    if config.get("do_eval") or "evaluation_strategy" in config:  # With do_eval, the scripts evaluate at the end.
        del defaults["eval_strategy"]
    if library == LLAMA_FACTORY:
        defaults |= {"finetuning_type": "lora", "cutoff_len": 2048, "disable_gradient_checkpointing": False}
        defaults |= {"packing": config.get("stage") == "pt"}
    if library == TRL:
        defaults |= {"learning_rate": 1e-6 if task == "preference" else 2e-5, "max_length": 1024}
        defaults |= {"bf16": not config.get("fp16"), "gradient_checkpointing": True}
        defaults |= {"lora_alpha": 32, "lora_dropout": 0.05}
    return defaults
