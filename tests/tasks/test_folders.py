"""Folders as they are downloaded: which of their files are read, and for what."""

import json

import pytest

import toys
from command_lines import ROWS, classify, read, refused, table
from surestep import SurestepError
from surestep.tasks.readers.records import RUNNING_TEXT


def folder_of(top, *names):
    """Each file has one record, whose text is the file's name."""
    for name in names:
        (path := top / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"text\n{name}\n" if name.endswith("csv") else json.dumps({"text": name}) + "\n")
    return top / "data"


def files_read(name, option="train_data"):
    return [each["text"] for each in read(name, option=option)]


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "dev.csv", "test.csv"),
        ("TrainSet.jsonl", "ValSet.jsonl", "TestSet.jsonl"),
        ("x/train-00000-of-00001.jsonl", "x/validation-00000-of-00001.jsonl", "x/test-00000-of-00001.jsonl"),
        ("training/a.csv", "valid/a.csv", "testing/train_tickets.csv"),
    ],
)
def test_each_file_is_used_as_its_name_says(tmp_path, names):
    folder = folder_of(tmp_path, *names, "README.md", "sample_submission.csv")
    assert [files_read(folder, option) for option in ("train_data", "val_data", "test_data")] == [[n] for n in names]
    assert files_read(f"{folder}:test") == [names[2]] and files_read(f"{folder}:all") == sorted(names)
    assert files_read(folder / "**/*.*") == [names[0]]


def test_a_name_that_only_contains_the_word_says_nothing(tmp_path):
    names = ["contest.csv", "devices.csv", "latest.csv", "trains.csv"]
    assert files_read(folder_of(tmp_path, *names)) == names


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("tickets.csv", "test.csv"), "Say which files to read:"),
        (("train.csv", "test.csv", "labels.csv"), "labels.csv for no particular split"),
        (("dev.csv", "test.csv"), "has no file that is named for train"),
    ],
)
def test_a_doubt_is_an_error(tmp_path, names, message):
    with pytest.raises(SurestepError, match=message):
        read(folder_of(tmp_path, *names))


@pytest.mark.parametrize("notes", ['{"mine": {"file_name": "a.jsonl"}}', "[1]", "not JSON"])
def test_another_tools_notes_are_left_out_and_named(tmp_path, said, notes):
    folder = folder_of(tmp_path, "a.jsonl", "b.jsonl")
    (folder / "dataset_info.json").write_text(notes)
    assert files_read(folder) == ["a.jsonl", "b.jsonl"]
    assert "left out: dataset_info.json" in said[0]


def test_links_are_followed_and_a_broken_one_is_refused(tmp_path):
    folder, other = folder_of(tmp_path, "a.csv"), folder_of(tmp_path / "far", "b.csv")
    (folder / "more").symlink_to(other)
    (other / "back").symlink_to(folder)
    assert files_read(folder) == ["a.csv", "b.csv"]
    (folder / "c.csv").symlink_to("gone.csv")
    with pytest.raises(SurestepError, match=r"c\.csv is a broken symbolic link"):
        read(folder)


def test_folders_and_globs_of_text(tmp_path):
    long = "A line of words.\n" * 40_000
    for name, text in (("b.txt", "second\r\n"), ("a.txt", long), (".hidden", "no")):
        (tmp_path / name).write_bytes(text.encode())
    for name in (tmp_path, tmp_path / "*.txt"):
        assert "".join(piece[RUNNING_TEXT] for piece in read(name, [RUNNING_TEXT])) == long + "second\n"


def test_a_run_on_the_folder_is_the_run_on_its_three_files(tmp_path, tiny_models):
    (folder := tmp_path / "data").mkdir()
    parts = {"train": ROWS[::2], "val": ROWS[1::6], "test": ROWS[3::6]}
    flags = [word for key, rows in parts.items() for word in (f"--{key}_data", table(folder / f"{key}.csv", rows))]
    classify(tiny_models, tmp_path / "named", *flags, "--max_steps", 3)
    classify(tiny_models, tmp_path / "found", "--train_data", folder, "--max_steps", 3)
    toys.assert_same(tmp_path / "named", tmp_path / "found")
    assert toys.column(tmp_path / "named", "test/loss") == toys.column(tmp_path / "found", "test/loss") != []

    table(folder / "test.csv", [("fine", -1)])
    with refused(r'(?s)line 2: the label is -1, so this row has no label.*data:train"'):
        classify(tiny_models, tmp_path / "hidden", "--train_data", folder)
