"""Turning values into options, or into one error that names every fault.

The options of transformers' Trainer, TRL, LLaMA-Factory and Axolotl, and what to write in their place.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from ..errors import SurestepError, did_you_mean

# Those that have one counterpart, with a few usual guesses.
THEIR_NAMES = {
    "activation_checkpointing": "gradient_checkpointing",
    "adam_beta1": "optimizer_args",
    "adam_beta2": "optimizer_args",
    "adam_epsilon": "optimizer_args",
    "adapter_name_or_path": "model",
    "add_special_tokens": "add_tokens",
    "base_model": "model",
    "bf16": "mixed_precision",
    "block_size": "max_length",
    "buffer_size": "shuffle_buffer",
    "chat_template_path": "chat_template",
    "compute_metrics": "metrics",
    "criterion": "loss_fn",
    "cutoff_len": "max_length",
    "data_collator": "collate_fn",
    "data_seed": "seed",
    "dataloader_drop_last": "drop_last",
    "dataloader_num_workers": "num_workers",
    "dataset": "train_data",
    "dataset_name": "train_data",
    "dataset_text_field": "text_column",
    "datasets": "train_data",
    "ddp_find_unused_parameters": "find_unused_parameters",
    "ddp_timeout": "timeout",
    "disable_tqdm": "progress",
    "early_stopping_patience": "patience",
    "early_stopping_steps": "patience",
    "epochs": "num_epoch",
    "eval_data": "val_data",
    "eval_dataset": "val_dataset",
    "eval_steps": "eval_step",
    "evaluation_strategy": "eval_strategy",
    "export_hub_model_id": "push_to_hub",
    "fp16": "mixed_precision",
    "freeze_trainable_layers": "train_only",
    "freeze_trainable_modules": "train_only",
    "full_determinism": "deterministic",
    "generation_max_length": "max_new_tokens",
    "greater_is_better": "monitor_mode",
    "hub_model_id": "push_to_hub",
    "label_smoothing_factor": "label_smoothing",
    "learning_rate": "lr",
    "logging_dir": "tb_logdir",
    "logging_steps": "log_step",
    "lora_r": "lora_rank",
    "lora_target": "lora_targets",
    "lora_target_modules": "lora_targets",
    "lr_scheduler_kwargs": "lr_scheduler_args",
    "lr_scheduler_type": "lr_scheduler",
    "max_eval_samples": "eval_max_batches",
    "max_samples": "max_examples",
    "max_seq_length": "max_length",
    "max_source_length": "max_length",
    "max_train_samples": "max_examples",
    "metric_for_best_model": "monitor",
    "micro_batch_size": "batch_size",
    "model_init_kwargs": "model_kwargs",
    "model_name": "model",
    "model_name_or_path": "model",
    "neat_packing": "packing",
    "new_special_tokens": "add_tokens",
    "num_epochs": "num_epoch",
    "num_train_epochs": "num_epoch",
    "optim": "optimizer",
    "optim_args": "optimizer_args",
    "output_dir": "work_dir",
    "overwrite_output_dir": "overwrite",
    "per_device_eval_batch_size": "eval_batch_size",
    "per_device_train_batch_size": "batch_size",
    "predict_with_generate": "eval_generate",
    "pref_beta": "beta",
    "pref_loss": "loss_type",
    "problem_type": "problem",
    "project": "wandb_project",
    "report_to": "log_to",
    "resume_from_checkpoint": "resume",
    "run_name": "wandb_name",
    "sample_packing": "packing",
    "save_steps": "save_step",
    "scheduler": "lr_scheduler",
    "sequence_len": "max_length",
    "shuffle_dataset": "shuffle",
    "source_prefix": "prefix",
    "target_modules": "lora_targets",
    "template": "chat_template",
    "torch_compile": "compile",
    "torch_compile_backend": "compile",
    "train_file": "train_data",
    "truncation_mode": "truncation",
    "val_set_size": "val_share",
    "val_size": "val_share",
    "validation_file": "val_data",
}


def _inside(option: str, **keys: str) -> dict[str, str]:
    return {theirs: f'write it as "{option}: {{{ours}: ...}}"' for theirs, ours in keys.items()}


def _all(names: str, way: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), way)


THEIR_WAYS = {
    **_inside("lora_args", use_dora="use_dora", use_rslora="use_rslora", lora_target_parameters="target_parameters"),
    **_inside("lora_args", additional_target="modules_to_save", lora_modules_to_save="modules_to_save"),
    **_inside("model_kwargs", dtype="dtype", torch_dtype="dtype", trust_remote_code="trust_remote_code"),
    **_inside("model_kwargs", attn_implementation="attn_implementation", flash_attn="attn_implementation"),
    **_inside("model_kwargs", model_revision="revision", cache_dir="cache_dir", rope_scaling="rope_scaling"),
    **_inside("model_kwargs", moe_aux_loss_coef="router_aux_loss_coef", router_aux_loss_coef="router_aux_loss_coef"),
    **_inside("param_groups", loraplus_lr_ratio="*lora_B*"),
    **_all("finetuning_type use_peft adapter peft_config", 'give "lora_rank" for LoRA, and nothing to train it all'),
    **_all("quantization_bit quantization_method load_in_4bit bnb_4bit_quant_type", 'write "quantize: 4bit"'),
    **_all("use_bnb_nested_quant double_quantization", '"quantize: 4bit" quantizes the scales too'),
    **_all("stage lora_task_type", 'ours is called "task", and "causal_lm" does both sft and pt, and "preference" dpo'),
    **_inside("generation_kwargs", num_beams="num_beams", generation_num_beams="num_beams"),
    **_all("ref_model precompute_ref_log_probs", "leave it out, since the starting weights are scored once"),
    **_all("do_predict", 'give "test_data" for figures, or "predict" for predictions'),
    **_all("dataset_dir dataset_config dataset_train_split", 'give "train_data" a path, or name:config:split'),
    **_all("dataset_test_split", 'give "val_data" a path, or name:config:split'),
    **_all("export_dir", 'exports are in "work_dir", and "lora_export: merged" merges them'),
    **_all("auto_find_batch_size", 'write "batch_size: auto"'),
    **_all("use_liger_kernel enable_liger_kernel", 'ours is called "chunked_loss", and the built-in tasks have it on'),
    **_all("padding_free", "leave it out, since rows are joined wherever the attention kernel gains by it"),
    **_all("max_tokens_per_batch tokens_per_batch", 'ours is called "batch_tokens"'),
    **_all("disable_shuffling", 'write "shuffle: false"'),
    **_all("do_eval", 'ours is called "eval_strategy", and "eval_only" trains nothing'),
    **_all("save_only_model", '"snapshot_step" saves the weights alone'),
    **_all("train_sampling_strategy", 'ours are "group_by_length" and "shuffle"'),
    **_all("hub_token hf_hub_token", "set HF_TOKEN in the environment"),
    **_all("train_on_prompt", 'prompts are not trained on, but all of a "text_column" is'),
    **_all("mask_history", 'give the earlier turns "weight": 0 in the data'),
    **_all("enable_thinking", 'give the data a "chat_template_kwargs" column'),
    **_all("assistant_only_loss completion_only_loss", "leave it out, since only answers are trained on"),
    **_all("eos_token", "leave it out, since exports stop at the token with which the template ends a turn"),
    **_all("resize_vocab", "leave it out, since the embedding grows with the tokenizer"),
    **_all("load_best_model_at_end", 'leave it out, since best/ holds the best model by "monitor"'),
    **_all("hub_private_repo", 'leave it out, since "push_to_hub" makes a new repository private'),
    **_all("preprocessing_num_workers dataset_num_proc", "leave it out, since tokenizing uses every core"),
    **_all("overwrite_cache tokenized_path", "leave it out, since tokens are cached by the data's content"),
    **_all("do_train", "leave it out, since training is the default"),
}


def unknown_option(name: str, known: Iterable[str]) -> str:
    if name in THEIR_NAMES:
        return f'"{name}" is not a surestep option; ours is called "{THEIR_NAMES[name]}".'
    if name in THEIR_WAYS:
        return f'"{name}" is not a surestep option; {THEIR_WAYS[name]}.'
    return f'"{name}" is not an option.{did_you_mean(name, known) or " `--help` lists them."}'


Checked = TypeVar("Checked")


def checked(
    build: Callable[..., Checked], values: Mapping[str, Any], known: Iterable[str], places: Mapping[str, str]
) -> Checked:
    """Build options from `values`, or raise one error that lists every fault with its place."""
    try:
        return build(**values)
    except ValidationError as failure:
        faults: dict[str, str] = {}
        for error in failure.errors():
            path = [str(part) for part in error["loc"]]
            name = path[0] if path else ""
            reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if error["type"] == "extra_forbidden":
                fault = unknown_option(name, known) if len(path) == 1 else f'{name} has no setting "{path[-1]}".'
            elif error["type"] == "missing" and len(path) == 1:
                fault = f"{name} is required: give --{name}, or set it in the config."
            else:
                fault = f"{name} is {values.get(name)!r}, but {reason}." if name else reason
            # A union reports once for each of its members: the first says enough.
            faults.setdefault(name, f"{places[name]}: {fault}" if name in places else fault)
        raise SurestepError("\n".join(faults.values())) from None
