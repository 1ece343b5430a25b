"""Trains configs/shakespeare.yaml under every layout, with and without `bitwise`, and compares the weights."""

import argparse
import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path

from chaos import Launch, wait_until
from launch import ROOT, check_layout, logged, name
from safetensors.torch import load_file

# Each leg is (processes, sharding). All but a run's last leg end with SIGKILL.
RUNS = [[(1, 0)], [(2, 0)], [(3, 0)], [(4, 0)], [(2, "fsdp")], [(3, "fsdp")], [(3, 0), (1, 0), (2, "fsdp")]]
FIGURES = ("train/loss", "train/grad_norm", "eval/loss")


def logged_step(work_dir):
    path = work_dir / "metrics.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(whole_lines[-1])["step"] if whole_lines else 0


def train(work_dir, legs, flags, steps):
    flags = ["--task", "causal_lm", "--config", ROOT / "configs/shakespeare.yaml", *flags, "--work_dir", work_dir]
    flags += ["--dropout", 0.1, "--batch_size", 2, "--max_steps", steps, "--save_step", steps // 6]
    flags += ["--eval_step", steps, "--sample_tokens", 0]
    for number, layout in enumerate(legs, 1):
        job = Launch(layout, flags)
        if number == len(legs):
            job.finish()
        else:  # Some steps after a save, so that the next launch has to make them again.
            past = steps * number // len(legs) + steps // 15
            wait_until(lambda past=past: logged_step(work_dir) >= past, job)
            if job.has_ended():
                job.finish()
                sys.exit("The run ended before it could be killed. Give more steps.")
            job.kill()
        check_layout(work_dir, *layout)
    launches = json.loads((work_dir / "run.json").read_text())["launches"]
    assert len(launches) == len(legs) and all(each["step"] for each in launches[1:])
    return work_dir


def weights_file(work_dir):
    return work_dir / "final/model.safetensors"


def drift(one, other):
    ones, others = load_file(weights_file(one)), load_file(weights_file(other))
    return max((ones[key] - others[key]).abs().max().item() for key in ones)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="Tiny Shakespeare")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--precision", nargs="+", default=["fp32", "bf16"])
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # As a launcher sets it for several processes.
    print("| Precision | Layout | SHA-256 with `bitwise` | Same log | Largest difference in a weight without it |")
    print("|---|---|---|---|---|")
    all_agree = True
    for precision in given.precision:
        flags = ["--train_data", given.text, "--mixed_precision", precision]
        with tempfile.TemporaryDirectory() as scratch:
            for index, legs in enumerate(RUNS):
                exact = train(Path(scratch, f"exact_{index}"), legs, [*flags, "--bitwise"], given.steps)
                usual = train(Path(scratch, f"usual_{index}"), legs, flags, given.steps)
                first = Path(scratch, "exact_0")
                digests = [hashlib.sha256(weights_file(each).read_bytes()).hexdigest() for each in (first, exact)]
                same_log = all(logged(first, key) == logged(exact, key) for key in FIGURES)
                all_agree &= same_log and digests[0] == digests[1]
                cells = [precision, ", killed, ".join(name(*leg) for leg in legs), digests[1][:16]]
                cells += ["yes" if same_log else "NO", f"{drift(Path(scratch, 'usual_0'), usual):.1e}"]
                print(f"| {' | '.join(cells)} |", flush=True)
    if not all_agree:
        sys.exit("A layout differs.")


if __name__ == "__main__":
    main()
