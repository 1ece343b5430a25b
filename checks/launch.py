"""What the checks share: starting a run in a layout, and reading its log."""

import json
import sys
from pathlib import Path

from surestep.backend.process_group import find_free_port

ROOT = Path(__file__).resolve().parents[1]


def command(world, stage, *flags):
    """`stage` is ZeRO's, or "fsdp". The flags may name another task."""
    launcher = [sys.executable]
    if world > 1:
        launcher += ["-m", "torch.distributed.run", f"--nproc_per_node={world}", f"--master_port={find_free_port()}"]
    task = ["--task", f"{ROOT}/checks/small_tasks.py:transformer", "--log_to", "none", "--log_step", 1]
    sharding = ["--fsdp"] if stage == "fsdp" else ["--deepspeed", f"zero{stage}"] if stage else []
    return [str(word) for word in (*launcher, ROOT / "train.py", *task, *flags, *sharding)]


def name(world, stage):
    kind = "FSDP2" if stage == "fsdp" else f"ZeRO-{stage}" if stage else "DDP"
    return "1 process" if world == 1 else f"{kind} on {world}"


def check_layout(work_dir, world, stage):
    """Launchers can silently start fewer processes. The newest checkpoint says what has run."""
    newest = max(Path(work_dir).glob("step_*"), key=lambda path: int(path.name.partition("_")[2]))
    saved = json.loads((newest / "state.json").read_text())["layout"]
    assert (saved["world"], "fsdp" if saved.get("fsdp") else saved["zero_stage"]) == (world, stage)


def logged(work_dir, key):
    lines = map(json.loads, (Path(work_dir) / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[key]) for line in lines if key in line]
