"""What the benchmarks share: starting a run in a layout, and reading its log."""

import json
import sys
from pathlib import Path

from surestep.backend.launcher import free_port

ROOT = Path(__file__).resolve().parents[1]


def command(world, stage, *flags):
    launcher = [sys.executable]
    if world > 1:
        launcher += ["-m", "torch.distributed.run", f"--nproc_per_node={world}", f"--master_port={free_port()}"]
    task = ["--task", f"{ROOT}/benchmarks/small_tasks.py:transformer", "--log_to", "none", "--log_step", 1]
    return [
        str(word)
        for word in (*launcher, ROOT / "train.py", *task, *flags, *(["--deepspeed", f"zero{stage}"] if stage else []))
    ]


def logged(work_dir, key):
    lines = map(json.loads, (Path(work_dir) / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[key]) for line in lines if key in line]
