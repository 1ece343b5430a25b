"""Validates options, and reports every mistake in one error that says where each value came from.

People bring their configs from transformers' Trainer, TRL, LLaMA-Factory and Axolotl. So an unknown option is looked up
in two tables of those libraries' options, and the error says what to write instead.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from pydantic import ValidationError

from ..errors import SurestepError, did_you_mean

Model = TypeVar("Model")


def validate_options(
    model: Callable[..., Model], values: Mapping[str, object], known: Iterable[str], sources: Mapping[str, str]
) -> Model:
    """Build a pydantic model of options, or raise one SurestepError with a line for each option that is wrong.

    Args:
        model: The class to build.
        values: The options by name.
        known: The names of all options, from which a correction of a misspelled name is suggested.
        sources: Where each value came from, such as "run.yaml line 3". It need not have every name.
    """
    try:
        return model(**values)
    except ValidationError as failure:
        problems: dict[str, str] = {}
        for error in failure.errors():
            path = [str(part) for part in error["loc"]]
            name = path[0] if path else ""
            reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if not name:  # A check of several options together has failed, and its message names them.
                problem = reason
            elif error["type"] == "extra_forbidden" and len(path) == 1:
                problem = explain_unknown_option(name, known)
            elif error["type"] == "extra_forbidden":
                problem = f'{name} has no setting "{path[-1]}".'
            elif error["type"] == "missing" and len(path) == 1:
                problem = f"{name} is required: give --{name}, or set it in the config."
            else:
                problem = f"{name} is {values.get(name)!r}, but {reason}."
            # A union reports an error for each of its members, and the first one says enough.
            problems.setdefault(name, f"{sources[name]}: {problem}" if name in sources else problem)
        raise SurestepError("\n".join(problems.values())) from None


def explain_unknown_option(name: str, known: Iterable[str]) -> str:
    """Return the message for an option that does not exist, with what the user probably wants instead."""
    if name in _OUR_NAMES:
        return f'"{name}" is not a surestep option; ours is called "{_OUR_NAMES[name]}".'
    if name in _ADVICE:
        return f'"{name}" is not a surestep option; {_ADVICE[name]}.'
    suggestion = did_you_mean(name, known) or " `--help` lists them."
    return f'"{name}" is not an option.{suggestion}'


# Other libraries' options that have a direct counterpart here, and a few common guesses.
_OUR_NAMES = {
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


def _advise_nesting(option: str, **our_keys: str) -> dict[str, str]:
    """Return the advice for other libraries' options that are keys inside our mapping option `option`.

    Each keyword is another library's option, and its value is the key to write inside `option`.
    """
    return {theirs: f'write it as "{option}: {{{ours}: ...}}"' for theirs, ours in our_keys.items()}


def _advise(names: str, advice: str) -> dict[str, str]:
    """Return the same advice for each of the space-separated `names`."""
    return dict.fromkeys(names.split(), advice)


# Other libraries' options that cannot simply be renamed. Each value completes the error message.
_ADVICE = {
    **_advise_nesting("lora_args", use_dora="use_dora", use_rslora="use_rslora"),
    **_advise_nesting("lora_args", lora_target_parameters="target_parameters"),
    **_advise_nesting("lora_args", additional_target="modules_to_save", lora_modules_to_save="modules_to_save"),
    **_advise_nesting("model_kwargs", dtype="dtype", torch_dtype="dtype", trust_remote_code="trust_remote_code"),
    **_advise_nesting("model_kwargs", attn_implementation="attn_implementation", flash_attn="attn_implementation"),
    **_advise_nesting("model_kwargs", model_revision="revision", cache_dir="cache_dir", rope_scaling="rope_scaling"),
    **_advise_nesting("model_kwargs", moe_aux_loss_coef="router_aux_loss_coef"),
    **_advise_nesting("model_kwargs", router_aux_loss_coef="router_aux_loss_coef"),
    **_advise_nesting("param_groups", loraplus_lr_ratio="*lora_B*"),
    **_advise("finetuning_type use_peft adapter peft_config", 'give "lora_rank" for LoRA, and nothing to train it all'),
    **_advise("quantization_bit quantization_method load_in_4bit bnb_4bit_quant_type", 'write "quantize: 4bit"'),
    **_advise("use_bnb_nested_quant double_quantization", '"quantize: 4bit" quantizes the scales too'),
    **_advise("stage lora_task_type", 'ours is called "task": "causal_lm" does sft and pt, and "preference" dpo'),
    **_advise_nesting("generation_kwargs", num_beams="num_beams", generation_num_beams="num_beams"),
    **_advise("ref_model precompute_ref_log_probs", "leave it out, since the starting weights are scored once"),
    **_advise("do_predict", 'give "test_data" for metrics, or "predict" for predictions'),
    **_advise("dataset_dir dataset_config dataset_train_split", 'give "train_data" a path, or name:config:split'),
    **_advise("dataset_test_split", 'give "val_data" a path, or name:config:split'),
    **_advise("export_dir", 'exports are in "work_dir", and "lora_export: merged" merges them'),
    **_advise("auto_find_batch_size", 'write "batch_size: auto"'),
    **_advise("use_liger_kernel enable_liger_kernel", 'ours is called "chunked_loss", and built-in tasks have it on'),
    **_advise("padding_free", "leave it out, since rows are joined wherever the attention kernel gains by it"),
    **_advise("max_tokens_per_batch tokens_per_batch", 'ours is called "batch_tokens"'),
    **_advise("disable_shuffling", 'write "shuffle: false"'),
    **_advise("do_eval", 'ours is called "eval_strategy", and "eval_only" trains nothing'),
    **_advise("save_only_model", '"snapshot_step" saves the weights alone'),
    **_advise("train_sampling_strategy", 'ours are "group_by_length" and "shuffle"'),
    **_advise("hub_token hf_hub_token", "set HF_TOKEN in the environment"),
    **_advise("train_on_prompt", 'prompts are not trained on, but all of a "text_column" is'),
    **_advise("mask_history", 'give the earlier turns "weight": 0 in the data'),
    **_advise("enable_thinking", 'give the data a "chat_template_kwargs" column'),
    **_advise("assistant_only_loss completion_only_loss", "leave it out, since only answers are trained on"),
    **_advise("eos_token", "leave it out, since exports stop at the token with which the template ends a turn"),
    **_advise("resize_vocab", "leave it out, since the embedding grows with the tokenizer"),
    **_advise("load_best_model_at_end", 'leave it out, since best/ holds the best model by "monitor"'),
    **_advise("hub_private_repo", 'leave it out, since "push_to_hub" makes a new repository private'),
    **_advise("preprocessing_num_workers dataset_num_proc", "leave it out, since tokenizing uses every core"),
    **_advise("overwrite_cache tokenized_path", "leave it out, since tokens are cached by the data's content"),
    **_advise("do_train", "leave it out, since training is the default"),
}
