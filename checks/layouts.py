"""Trains one small transformer under every layout, and compares each step's loss with the first run's."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from launch import check_layout, command, logged, name

STEPS, TOLERANCE = 50, 1e-5
# Each leg is (processes, ZeRO stage or "fsdp").
RUNS = [[(1, 0)], [(2, 0)], [(3, 0)], [(4, 0)], [(2, 1)], [(2, 2)], [(2, 3)], [(2, "fsdp")], [(3, "fsdp")]]
RUNS += [[(1, 0), (2, 3)], [(2, 2), (4, 2)], [(2, 3), (1, 0)], [(2, 3), (3, "fsdp")], [(3, "fsdp"), (2, 2)]]


def train(work_dir, legs):
    for index, (world, stage) in enumerate(legs):
        flags = ["--max_steps", STEPS, "--global_batch_size", 24, "--batch_size", 3, "--lr", 3e-3, "--warmup_steps", 5]
        flags += [
            "--work_dir",
            work_dir,
            "--save_strategy",
            "none",
            "--stop",
            STEPS // 2 if index + 1 < len(legs) else 0,
        ]
        done = subprocess.run(command(world, stage, *flags), capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        check_layout(work_dir, world, stage)


def gap(one, other, key):
    return max(abs(a - b) for (_, a), (_, b) in zip(logged(one, key), logged(other, key), strict=True))


def main():
    print(
        "| Layout | Largest difference in a step's loss | In the eval loss | Weight bytes a rank | Optimizer "
        "bytes a rank |"
    )
    print("|---|---|---|---|---|")
    worst = 0
    with tempfile.TemporaryDirectory() as scratch:
        for index, legs in enumerate(RUNS):
            work_dir = Path(scratch) / str(index)
            train(work_dir, legs)
            gaps = [gap(Path(scratch) / "0", work_dir, key) for key in ("train/loss", "eval/loss")]
            sizes = json.loads((work_dir / "bytes.json").read_text())
            cells = [
                ", then ".join(name(*leg) for leg in legs),
                *(f"{x:.1e}" for x in gaps),
                *(f"{x:,}" for x in sizes),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
            worst = max(worst, *gaps)
    if worst > TOLERANCE:
        sys.exit(f"The largest difference, {worst:.1e}, is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
