"""The programs with which commit 5e3d89b wrote its run folders. They use only what the manual names, and never change.

format_1/NAME is the run of the function NAME, which got SIGTERM in step 5. NAME.safetensors holds the weights that the
same commit reached from there. As in the older folders, logs/ and launches/ are left out, and the host is "a-machine".

All paths are relative: call these in a folder that holds a copy of format_1/text_inputs. Its models are random, and
its texts made up.
"""

import torch
from torch import nn

from recipes import POINTS, Dropout
from surestep import Callback, Trainer
from surestep.cli import main


def _error(output, batch):
    return (output - batch[:, :1]).square().mean()


def _train(work_dir, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), Dropout(), nn.Linear(5, 3), nn.Linear(3, 1))
    model[3].weight.requires_grad_(False)
    usual = {"batch_size": 2, "global_batch_size": 8, "max_steps": 12, "lr": 0.05, "weight_decay": 0.3, "log_step": 2}
    usual |= {"enable_ema": True, "save_total_limit": 1, "log_to": "none"}
    Trainer(model, POINTS, POINTS[:7], loss_fn=_error, work_dir=work_dir, **usual | options).train()


def fsdp_bitwise(fsdp=True):
    """On two ranks."""
    _train("fsdp_bitwise", fsdp=fsdp, bitwise=True)


class Thaw(Callback):
    def on_step_end(self, trainer):
        if trainer.train_state["step"] == 3:
            trainer.model[3].weight.requires_grad_(True)


def thawed():
    """Before the stop, `unfreeze` has thawed one layer and a hook one weight. The norm is thawed after it."""
    _train("thawed", unfreeze={"0": 2, "1": 7}, callbacks=[Thaw()])


def _command(work_dir, flags):
    # With the usual eps, Adam would blow up the rounding of gradients that are zero, which differs between CPUs.
    usual = "--batch_size 2 --global_batch_size 4 --max_steps 8 --lr 0.01 --optimizer_args eps=0.001 --eval_step 2"
    main(f"{usual} --log_step 2 --log_to none --work_dir {work_dir} {flags}".split())


def mix():
    data = "--train_data text_inputs/sums.jsonl text_inputs/lines.jsonl --train_weights 2 1 --val_share 0.2"
    _command("mix", f"--task causal_lm --model text_inputs/llama {data} --sample_tokens 0 --save_total_limit 1")


def dpo():
    """The whole model trains, and the reference's numbers are in the checkpoint."""
    data = "--train_data text_inputs/pairs.jsonl --val_data text_inputs/pairs_val.jsonl"
    _command("dpo", f"--task preference --model text_inputs/llama {data} --beta 0.5 --save_total_limit 1")


def tagger():
    data = "--train_data text_inputs/train.conll --val_data text_inputs/dev.conll"
    _command("tagger", f"--task token_classification --model text_inputs/bert {data} --monitor f1 --save_total_limit 1")


def fork_parent():
    data = "--train_data text_inputs/reviews.jsonl --val_share 0.25"
    _command("fork_parent", f"--task classification --model text_inputs/bert {data} --save_step 3")


def fork():
    main("fork fork_parent fork --step 3 --lr 0.03 --save_total_limit 1".split())  # noqa: SIM905


# These two ran to their end at step 2, and need a copy of format_1/architecture_inputs. text_only_class.safetensors
# holds the adapter that the same commit reached when the run was extended to step 4.


def _adapt(name, model, steps, *more):
    flags = ["--model", f"architecture_inputs/{model}", "--train_data", "architecture_inputs/sums.jsonl"]
    flags += ["--lora_rank", "1", "--optimizer", "sgd", "--lr", "0.5", "--lr_scheduler", "constant"]
    flags += ["--batch_size", "2", "--val_share", "0", "--log_to", "none", "--log_step", "1"]
    main([*flags, "--max_steps", str(steps), "--work_dir", name, *more])


def text_only_class(steps):
    """That commit loaded only the language model of Qwen3.5, under other tensor names."""
    _adapt("text_only_class", "qwen3_5", steps, "--sample_tokens", "0")


def unended_targets(steps):
    """The tokenizer adds no end token, and that commit trained on its targets as they were."""
    _adapt("unended_targets", "t5", steps, "--task", "seq2seq", "--lora_export", "adapter")
