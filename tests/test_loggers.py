import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import toys
from toys import column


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


def test_tensorboard_gets_the_figures_and_the_config(tmp_path):
    toys.train(tmp_path / "run", log_to="tensorboard", tb_logdir=tmp_path / "tb", log_step=4)
    read = events(tmp_path / "tb" / "run")
    for key in ("loss", "lr", "grad_norm", "examples_per_second", "memory_gb"):
        expected = [(step, pytest.approx(value)) for step, value in column(tmp_path / "run", f"train/{key}")]
        assert [(event.step, event.value) for event in read.Scalars(f"train/{key}")] == expected
        assert len(expected) == 3
    assert b'"lr": 0.01' in read.Tensors("config/text_summary")[0].tensor_proto.string_val[0]


@pytest.mark.slow
def test_wandb_gets_the_figures_and_the_config(tmp_path):
    toys.train(tmp_path, log_to="wandb")
    assert [(row["step"], row["train/loss"]) for row in wandb_history(tmp_path) if "train/loss" in row] == column(
        tmp_path
    )
    config = {item.key: item.value_json for record in wandb_records(tmp_path) for item in record.config.update}
    assert config["lr"] == "0.01"


def test_a_line_is_the_weighted_mean_since_the_last_one(tmp_path):
    toys.train(tmp_path, noisy=False, lr=0, log_step=6, val=toys.Tokens(48))
    assert column(tmp_path)[0][1] == pytest.approx(column(tmp_path, "eval/loss")[0][1], abs=1e-6)


def test_figures_logged_after_training_join_the_run(tmp_path):
    made = toys.trainer(tmp_path)
    made.train()
    made.log({"bleu": 31.5}, "later")
    assert toys.lines(tmp_path)[-1] == {"step": 12, "epoch": 2, "later/bleu": 31.5}
