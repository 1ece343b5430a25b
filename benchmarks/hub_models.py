"""Fine-tuning Hub models with surestep's built-in tasks, and with transformers' Trainer as its documentation shows.

As a script: hub_models.py SIDE DATA, for the GSM8K run, whose peak memory needs a process of its own.
"""

import csv
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from tiny_mlp import DEVICE, their_arguments

from surestep import Callback
from surestep.cli import build_trainer
from surestep.flags import parse
from surestep.speed import peak_memory

MINILM, GPT, STEP, LR = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", 32, 2e-4


def now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch:
    """From the start of the first step to the end of the last: neither side's set-up, saving or export."""

    def start(self):
        self.began = getattr(self, "began", None) or now()

    def lap(self, steps):
        self.step = (now() - self.began) / steps


class OurWatch(Stopwatch, Callback):
    def on_step_start(self, trainer):
        self.start()

    def on_step_end(self, trainer):
        self.lap(trainer.train_state["step"])


class TheirWatch(Stopwatch, transformers.TrainerCallback):
    def on_step_begin(self, *arguments, **keywords):
        self.start()

    def on_step_end(self, arguments, state, control, **keywords):
        self.lap(state.global_step)


def ours(folder, *flags):
    watch, shared = OurWatch(), ["--val_share", 0, "--global_batch_size", STEP, "--lr", LR, "--work_dir", folder]
    return build_trainer(parse([str(word) for word in (*shared, *flags)]), lambda given: [*given, watch]), watch


def theirs(folder, model, collator, rows, micro_batch, metrics=None, **more):
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": STEP // micro_batch}
    watch, arguments = (
        TheirWatch(),
        their_arguments(folder, learning_rate=LR, per_device_eval_batch_size=32, **sizes, **more),
    )
    return transformers.Trainer(model, arguments, collator, rows, callbacks=[watch], compute_metrics=metrics), watch


def banking(side, data, folder, micro_batch=32, steps=60, grouped=False):
    """Returns the trainer, its stopwatch, and the test set as that trainer takes it."""
    train, test = data / "banking77/train.csv", data / "banking77/test.csv"
    if side == "surestep":
        flags = [
            "--task",
            "classification",
            "--model",
            MINILM,
            "--train_data",
            train,
            "--test_data",
            test,
            "--max_steps",
            steps,
        ]
        trainer, watch = ours(folder, *flags, "--batch_size", micro_batch, "--group_by_length", grouped)
        trainer.callbacks = type(trainer.callbacks)(trainer, [watch])  # The test set is not scored after training.
        return trainer, watch, trainer.test_dataset
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    tables = [list(csv.DictReader(path.read_text("utf-8").splitlines(keepends=True))) for path in (train, test)]
    names = sorted({row["category"] for row in tables[0]})
    rows = [[{**tokenizer(row["text"]), "labels": names.index(row["category"])} for row in table] for table in tables]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=len(names))

    def accuracy(result):
        return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}

    order = {"train_sampling_strategy": "group_by_length"} if grouped else {}
    collator = transformers.DataCollatorWithPadding(tokenizer)
    return *theirs(folder, model, collator, rows[0], micro_batch, accuracy, max_steps=steps, **order), rows[1]


def banking_step(side, data, **settings):
    with tempfile.TemporaryDirectory() as folder:
        trainer, watch, _ = banking(side, data, folder, **settings)
        trainer.train()
    return watch.step


def banking_eval(side, data):
    with tempfile.TemporaryDirectory() as folder:
        trainer, _, test = banking(side, data, folder)
        began = now()
        trainer.evaluate(test)
        return now() - began


def gsm8k(side, data, folder):
    train = data / "gsm8k/train.jsonl"
    if side == "surestep":
        return ours(
            folder, "--model", GPT, "--train_data", train, "--batch_size", 4, "--max_steps", 5, "--sample_tokens", 0
        )
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(GPT, pad_token="<|endoftext|>"), []
    for record in map(json.loads, train.read_text("utf-8").splitlines()):
        prompt = tokenizer(record["question"] + "\n").input_ids
        answer = [*tokenizer(record["answer"]).input_ids, tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT)
    return theirs(folder, model, transformers.DataCollatorForSeq2Seq(tokenizer), rows, 4, max_steps=5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fitter, stopwatch = gsm8k(sys.argv[1], Path(sys.argv[2]), scratch)
        fitter.train()
    print(json.dumps({"step": stopwatch.step, "memory": peak_memory(DEVICE)}))
