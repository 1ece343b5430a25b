"""surestep beside its peers, taking turns in one run. Prints the table of docs/performance.md."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
missed = []


def in_new_process(script, *arguments):
    began = time.time()
    done = subprocess.run([sys.executable, HERE / script, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    return result | {"launch": result.get("first_step_done", began) - began}


def turns(work, sides, rounds):
    """Each side's results. The order is reversed in every other round."""
    results = {side: [] for side in sides}
    with contextlib.redirect_stdout(sys.stderr):
        for number in range(rounds):
            for side in sides[:: -1 if number % 2 else 1]:
                results[side].append(work(side))
    return results


def column(results, key, factor=1):
    return {side: [result[key] * factor for result in values] for side, values in results.items()}


def row(work, ours, theirs, unit, *, at_most=None, faster=None):
    def cell(values):
        return f"{median(values):.3g} {unit} ({min(values):.3g} to {max(values):.3g})"

    ratio = median(ours) / median(theirs)
    met = ratio <= at_most if at_most else 1 / ratio >= faster
    verdict = (
        f"**{ratio:.2f}x** as much | at most {at_most}x"
        if at_most
        else f"**{1 / ratio:.2f}x** as fast | at least {faster}x"
    )
    print(f"| {work} | {cell(ours)} | {cell(theirs)} | {verdict}{'' if met else ', MISSED'} |", flush=True)
    missed.extend([] if met else [work])


def tiny(data, rounds):
    from tiny_mlp import measure

    results = turns(
        lambda side: measure(side, 2000, 20_000), ["surestep", "bare", "trainer", "lightning"], 2 * rounds + 1
    )
    times = column(results, "step", 1e3)
    row("Tiny MLP, a step, beside a bare torch loop", times["surestep"], times["bare"], "ms", at_most=1.25)
    row("The same, beside Trainer", times["surestep"], times["trainer"], "ms", faster=1.5)
    row("The same, beside Lightning", times["surestep"], times["lightning"], "ms", faster=1.5)


def launch(data, rounds):
    results = turns(lambda side: in_new_process("tiny_mlp.py", side, 10, 1000), ["surestep", "trainer"], rounds + 2)
    row("Launch to first step, own model", *column(results, "launch").values(), "s", at_most=0.5)


def scale(data, rounds):
    results = turns(
        lambda times: in_new_process("tiny_mlp.py", "surestep", 2000 * times, 100_000 * times), [10, 1], rounds
    )
    row("10x the steps and examples, a step, beside 1x", *column(results, "step", 1e3).values(), "ms", at_most=1.1)
    row("The same, peak memory", *column(results, "memory").values(), "MiB", at_most=1.1)


def streaming(data, rounds):
    with tempfile.TemporaryDirectory() as scratch:

        def peak(times):
            file, work_dir = Path(scratch) / f"{times}.jsonl", Path(tempfile.mkdtemp(dir=scratch))
            with file.open("w") as lines:
                lines.writelines(json.dumps({"text": f"Line {n}. " * 20}) + "\n" for n in range(50_000 * times))
            flags = [
                "--train_data",
                file,
                "--streaming",
                "--max_steps",
                5,
                "--sample_tokens",
                0,
                "--work_dir",
                work_dir,
            ]
            subprocess.run([sys.executable, "-m", "surestep", *map(str, flags)], check=True, capture_output=True)
            return json.loads((work_dir / "status.json").read_text())["last"]["train/memory_gb"]

        row("`--streaming` 10x the data, peak memory, beside 1x", *turns(peak, [10, 1], 1).values(), "GiB", at_most=1.2)


def banking(data, rounds):
    from hub_models import banking_eval, banking_step

    # Trainer needs a micro-batch that divides the step. Both sides are slower at 32.
    sizes = {"surestep": (15, 10, 7), "trainer": (16, 8, 4)}
    tried = turns(
        lambda side: {size: banking_step(side, data, micro_batch=size, steps=12) for size in sizes[side]},
        list(sizes),
        1,
    )
    best = {side: min(times, key=times.get) for side, (times,) in tried.items()}
    print(f"Seconds a step, by micro-batch: {tried}", file=sys.stderr)
    times = turns(lambda side: banking_step(side, data, micro_batch=best[side]), list(sizes), rounds)
    row(
        f"MiniLM on Banking77, a step, at micro-batches of {best['surestep']} and {best['trainer']}",
        *times.values(),
        "s",
        faster=1.7,
    )
    times = turns(lambda side: banking_step(side, data, grouped=True), list(sizes), rounds)
    row("The same with `group_by_length`, at 32", *times.values(), "s", faster=1)
    row(
        "Eval of the Banking77 test set",
        *turns(lambda side: banking_eval(side, data), list(sizes), rounds).values(),
        "s",
        faster=2,
    )


def gsm8k(data, rounds):
    results = turns(lambda side: in_new_process("hub_models.py", side, data), ["surestep", "trainer"], rounds)
    row("distilgpt2 on GSM8K answers, a step", *column(results, "step").values(), "s", faster=1.25)
    row("The same, peak memory", *column(results, "memory").values(), "GiB", at_most=1)


PARTS = {part.__name__: part for part in (tiny, launch, scale, streaming, banking, gsm8k)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds banking77/ and gsm8k/")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    print("| Work | surestep | Peer | Ratio | Target |\n|---|---|---|---|---|")
    for name in options.only:
        if name in ("banking", "gsm8k") and not any(options.data.glob(f"{name}*/train.*")):
            print(f"{name} is left out: {options.data} does not hold its data.", file=sys.stderr)
        else:
            PARTS[name](options.data, options.rounds)
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
