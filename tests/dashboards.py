"""Reads back what TensorBoard and an offline W&B were sent."""

import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0, "audio": 0}).Reload()


def wandb_records(work_dir):
    """Every record of the offline runs in a folder, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(work_dir.glob("wandb/offline-run-*/*.wandb")):
        data, at, pending = path.read_bytes(), 7, b""
        while at + 7 <= len(data):  # LevelDB's log format: blocks of 32 KiB, and 7 bytes before each piece.
            if (left := 32768 - at % 32768) < 7:
                at += left
                continue
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                yield Record.FromString(pending)
                pending = b""


def wandb_history(work_dir):
    rows = [record.history.item for record in wandb_records(work_dir) if record.HasField("history")]
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]
