"""A flag that is given twice loses no data."""

import pytest

from command_lines import SMALL, jsonl, sums, surestep
from surestep import SurestepError
from surestep.cli.flags import parse


def own_task(corpus: str = "", shards: list[str] = (), width: int = 1):
    raise AssertionError("It is only parsed.")


def options_of(command):
    request = parse(command.split())
    return request.task_options | dict(request.config)


@pytest.mark.parametrize(
    ("repeated", "once"),
    [
        *((f"--{name} a --{name} b c", f"--{name} a b c") for name in ("train_data", "val_data", "test_data")),
        ("--val_data=x=a --val-data y=b", "--val_data x=a y=b"),
        ("--train_data a --train_weights 1 --train_data b --train_weights 1", "--train_data a b --train_weights 1 1"),
        ("--train_data a --train_data a", "--train_data a"),
        ("--train_data a --train_data none --train_data b", "--train_data b"),
        ("--test_data a --test_data none", ""),
        ("--freeze a --freeze b,c --add_tokens x,y --add_tokens z", "--freeze a b c --add_tokens x,y z"),
        ("--model_kwargs a=1 b=2 --model_kwargs b=3", "--model_kwargs a=1 b=3"),
        ("--log_to none --log_to wandb --skip_steps 3 --skip_steps []", "--log_to wandb"),
        ("--lr 1 --lr 2 --model a --model b", "--lr 2 --model b"),
        (f"--task {__name__}:own_task --shards a --shards b", f"--task {__name__}:own_task --shards a b"),
    ],
)
def test_lists_and_mappings_add_up_and_the_last_single_value_counts(repeated, once):
    assert options_of(repeated) == options_of(once)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--train_data x=a --train_data x=b", "has a name twice: x"),
        ("--train_data x=a --train_data b", "both with and without names"),
        ("--predict a --predict b", "a would not be used"),
        ("--config a --config b", "a would not be used"),
        ("--text_column a --text_column b", "a would not be used"),
        (f"--task {__name__}:own_task --corpus a --corpus b", "a would not be used"),
    ],
)
def test_what_cannot_be_joined_is_refused(tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").touch()
    with pytest.raises(SurestepError, match=message):
        parse(command.split())


def test_both_files_are_trained_on(tmp_path, said):
    first, second = jsonl(tmp_path / "a.jsonl", sums(12)[:5]), jsonl(tmp_path / "b.jsonl", sums(12)[5:])
    flags = [*SMALL, "--max_length", 64, "--val_share", 0, "--work_dir", tmp_path / "run", "--dry_run"]
    surestep(*flags, "--train_data", first, "--train_data", second)
    assert "12 for training" in " ".join(said)
