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

LAYOUTS = {
    "1 process": (1, 0),
    "DDP on 2": (2, 0),
    "DDP on 3": (3, 0),
    "ZeRO-3 on 2": (2, 3),
    "FSDP2 on 3": (3, "fsdp"),
}
SAVE_STEP = 3


class Launch:
    """A run's launcher with all its processes."""

    def __init__(self, layout, flags):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.process = psutil.Popen(command(*layout, *flags, "--progress", "none"), **output)

    def has_ended(self):
        return self.process.poll() is not None

    def finish(self):
        output = self.process.communicate()[0]
        if self.process.returncode:
            sys.exit(output)

    def kill(self):
        for member in [*self.process.children(recursive=True), self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.communicate()


def flags_of(work_dir, steps):
    flags = ["--work_dir", work_dir, "--max_steps", steps, "--global_batch_size", 24, "--batch_size", 4, "--lr", 3e-3]
    flags += ["--num_workers", 1, "--enable_ema", "--save_step", SAVE_STEP, "--save_total_limit", 1]
    flags += ["--log_step", 2, "--eval_step", 8, "--eval_batch_size", 16]
    return flags


def log_lines(work_dir):
    """Of all launches. Unlike metrics.jsonl, this file only grows."""
    path = work_dir / "logs/rank_0.log"
    return path.read_text().count("train  loss") if path.exists() else 0


def saving(work_dir):
    """Whether a checkpoint is being written, sealed or rotated out."""
    return any(work_dir.glob(".*_step_*"))


def wait_until(condition, job):
    while not condition() and not job.has_ended():
        time.sleep(0.001)


def kill_once(start, work_dir, in_a_save, rng):
    """Returns whether the kill left a save unfinished, or None if the run ended first."""
    before, job = log_lines(work_dir), start(work_dir)
    wait_until(lambda: log_lines(work_dir) > before, job)
    for _ in range(rng.randint(0, 1)):  # Let a save or none go by.
        wait_until(lambda: saving(work_dir), job)
        wait_until(lambda: not saving(work_dir), job)
    if in_a_save:
        wait_until(lambda: saving(work_dir), job)
    time.sleep(rng.uniform(0, 0.03 if in_a_save else 0.25))
    if job.has_ended():
        return job.finish()
    job.kill()
    return saving(work_dir)


def result(work_dir):
    exports = [(work_dir / name / "model.safetensors").read_bytes() for name in ("final", "final/raw", "best")]
    return exports, [logged(work_dir, key) for key in ("train/loss", "train/grad_norm", "eval/loss")]


def chaos(name, kills, scratch, seed=0, launch=Launch):
    """Returns the kills, those inside a save, and whether the run ended as its twin did."""
    rng, steps, layout = random.Random(f"{seed} {name}"), 12 + 8 * kills, LAYOUTS[name]

    def start(work_dir):
        return launch(layout, flags_of(work_dir, steps))

    start(scratch / "unbroken").finish()
    outcomes = [kill_once(start, scratch / "killed", index % 3 < 2, rng) for index in range(kills)]
    start(scratch / "killed").finish()
    return (
        kills - outcomes.count(None),
        outcomes.count(True),
        result(scratch / "killed") == result(scratch / "unbroken"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=25 * len(LAYOUTS))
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
