"""Fine-tunes a Llama of 1.2B random weights on a GPU, beside TRL's `SFTTrainer`. It needs no network and no data.

python benchmarks/llama.py                 # every job
python benchmarks/llama.py chats long_lora
"""

import argparse
import random
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # The checkout need not be installed.

import torch
import transformers
from beside_trl import RANK, our_trainer, trl_trainer
from loops import DEVICE
from relay import race

from surestep.checkpoint.staging import peak_memory

ON_GPU = DEVICE.type == "cuda"
# The shape of Llama 3.2 1B. Without a GPU, a tiny model shows only that the benchmark runs.
SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
TINY = {"hidden_size": 256, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 64}
STEPS, WARM_UP = (24, 4) if ON_GPU else (3, 1)
LONG_ROW = 4096 if ON_GPU else 32
# For each job: whether its examples are chats, the examples of a step, and whether it trains a LoRA adapter.
JOBS = {
    "chats": (True, 32, False),
    "chats_lora": (True, 32, True),
    "long": (False, 2, False),
    "long_lora": (False, 2, True),
}


def save_model(folder):
    """Saves random weights, and a tokenizer that is never used, because the data is token ids."""
    from tokenizers import Tokenizer, models

    backend = Tokenizer(models.WordLevel({"<end>": 0, "<unknown>": 1}, "<unknown>"))
    tokens = {"eos_token": "<end>", "pad_token": "<end>", "unk_token": "<unknown>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tokens).save_pretrained(folder)
    config = transformers.LlamaConfig(
        **SHAPE if ON_GPU else TINY, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True,
        max_position_embeddings=LONG_ROW + 1024, bos_token_id=None, eos_token_id=0,
    )  # fmt: skip
    torch.manual_seed(0)
    with DEVICE:
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    torch.cuda.empty_cache()


def make_records(are_chats, count, vocabulary):
    """The lengths of a chat's prompt and answer are log-normal, and near those of GSM8K with a chat template."""
    generator, records = random.Random(0), []
    for _ in range(count):
        prompt, answer = 0, LONG_ROW
        if are_chats:
            prompt, answer = 30 + int(generator.lognormvariate(4.0, 0.37)), int(generator.lognormvariate(4.65, 0.45))
        ids = generator.choices(range(2, vocabulary), k=prompt + answer)
        records.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return records


class Timed(Exception):
    """Ends a run after its last step, before it writes gigabytes of checkpoint."""


class OneTurn:
    """Times each step of a side within one turn, because the activations of two sides need not fit on one GPU."""

    def __init__(self, baton):
        self.baton, self.times = baton, []

    def lap(self):
        if not self.times:
            self.baton.lap()
        if ON_GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def stop(self):
        self.lap()
        torch.cuda.empty_cache()
        self.baton.stop()
        raise Timed


def run_side(baton, side, model, job):
    """Returns the mean time of a step, the tokens a second and the peak memory."""
    are_chats, size, has_lora = JOBS[job]
    records = make_records(are_chats, size * STEPS, transformers.AutoConfig.from_pretrained(model).vocab_size)
    turn = OneTurn(baton)
    with tempfile.TemporaryDirectory() as folder:
        work = (folder, STEPS, (size, size), model, records)
        if side.startswith("surestep"):
            flags = ["--max_length", LONG_ROW + 1024, "--sample_tokens", 0, *["--lora_rank", RANK] * has_lora]
            flags += ["--mixed_precision", "bf16" if ON_GPU else "no", "--compile", "compile" in side]
            trainer = our_trainer(turn, *work, *flags)
        else:
            settings = {"max_length": None, "bf16": ON_GPU, "use_liger_kernel": "Liger" in side}
            trainer = trl_trainer(turn, "SFT", *work, has_lora, **settings)
        with suppress(Timed):
            trainer.train()
    tokens = sum(len(record["input_ids"]) for record in records[size * WARM_UP :])
    seconds = turn.times[-1] - turn.times[WARM_UP]
    return {"ms": 1e3 * seconds / (STEPS - WARM_UP), "tokens/s": tokens / seconds, "GiB": peak_memory(DEVICE)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"any of {', '.join(JOBS)}")
    jobs = parser.parse_args().jobs
    peer = "TRL with Liger" if ON_GPU and find_spec("liger_kernel") else "TRL"
    print("| Job | Side | A step | Tokens a second | Memory | Speed against the last side |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as model:
        save_model(model)
        for job in jobs:
            results = race(run_side, {side: (side, model, job) for side in ("surestep", peer)})
            for side, found in results.items():
                figures = f"{found['ms']:.0f} ms | {found['tokens/s']:,.0f} | {found['GiB']:.1f} GiB"
                print(f"| {job} | {side} | {figures} | {results[peer]['ms'] / found['ms']:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
