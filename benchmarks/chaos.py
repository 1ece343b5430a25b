"""Kills runs with SIGKILL at seeded random moments, and compares each with its unbroken twin.

The task has dropout, random augmentation, loader workers, accumulation, EMA and rotation down to one checkpoint.
"""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from launch import command, logged

LAYOUTS = {"1 process": (1, 0), "DDP on 2": (2, 0), "ZeRO-3 on 2": (2, 3)}
SAVE_STEP = 3


def start(layout, work_dir, steps):
    flags = ["--work_dir", work_dir, "--max_steps", steps, "--global_batch_size", 24, "--batch_size", 4, "--lr", 3e-3]
    flags += ["--num_workers", 1, "--enable_ema", "--save_step", SAVE_STEP, "--save_total_limit", 1]
    flags += ["--log_step", 2, "--eval_step", 8, "--eval_batch_size", 16]
    return psutil.Popen(command(*layout, *flags), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(job):
    output = job.communicate()[0]
    if job.returncode:
        sys.exit(output)


def saving(work_dir):
    """Whether a checkpoint is being written, sealed or rotated out."""
    return any(work_dir.glob(".*_step_*"))


def wait_until(condition, job):
    while not condition() and job.poll() is None:
        time.sleep(0.001)


def kill_once(layout, work_dir, steps, in_a_save, rng):
    """Returns whether the kill left a save unfinished, or None if the run ended first."""
    job = start(layout, work_dir, steps)
    for line in job.stdout:
        if line.startswith("step "):
            break
    members = [*job.children(recursive=True), job] if job.poll() is None else []
    for _ in range(rng.randint(0, 1)):  # Let a save or none go by.
        wait_until(lambda: saving(work_dir), job)
        wait_until(lambda: not saving(work_dir), job)
    if in_a_save:
        wait_until(lambda: saving(work_dir), job)
    time.sleep(rng.uniform(0, 0.03 if in_a_save else 0.25))
    if job.poll() is not None:
        return finish(job)
    for member in {*members, *job.children(recursive=True)}:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    job.communicate()
    return saving(work_dir)


def result(work_dir):
    exports = [(work_dir / name / "model.safetensors").read_bytes() for name in ("final", "final/raw", "best")]
    return exports, [logged(work_dir, key) for key in ("train/loss", "train/grad_norm", "eval/loss")]


def chaos(name, kills, scratch, seed=0):
    """Returns the kills, those inside a save, and whether the run ended as its twin did."""
    rng, steps, layout = random.Random(f"{seed} {name}"), 12 + 8 * kills, LAYOUTS[name]
    finish(start(layout, scratch / "unbroken", steps))
    outcomes = [kill_once(layout, scratch / "killed", steps, index % 3 < 2, rng) for index in range(kills)]
    finish(start(layout, scratch / "killed", steps))
    return (
        kills - outcomes.count(None),
        outcomes.count(True),
        result(scratch / "killed") == result(scratch / "unbroken"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    wanted = parser.parse_args().kills
    print("| Layout | Kills | Inside a save | Same bits and losses |\n|---|---|---|---|")
    rows = []
    for index, name in enumerate(LAYOUTS):
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(chaos(name, len(range(index, wanted, len(LAYOUTS))), Path(scratch)))
        print(f"| {name} | {rows[-1][0]} | {rows[-1][1]} | {'yes' if rows[-1][2] else 'NO'} |", flush=True)
    kills, inside, same = map(sum, zip(*rows, strict=True))
    if kills < wanted or 3 * inside < kills or same < len(LAYOUTS):
        sys.exit("A run differs, or too few kills landed.")


if __name__ == "__main__":
    main()
