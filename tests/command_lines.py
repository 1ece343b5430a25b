"""Runs the command line inside the test's process, on small files that the tests write."""

import csv
import io
import json
import re
from contextlib import contextmanager, redirect_stderr

import pytest

from surestep.cli import main
from surestep.tasks.readers.source import DataSource

SMALL = ["--layers", 1, "--width", 16, "--heads", 2, "--max_length", 32, "--max_steps", 4, "--log_to", "none"]


def surestep(*flags):
    main([str(flag) for flag in flags])


@contextmanager
def refused(pattern):
    """The command line ends with this message, and without a traceback."""
    with redirect_stderr(io.StringIO()) as shown, pytest.raises(SystemExit):
        yield
    assert re.search(pattern, shown.getvalue()) and "Traceback" not in shown.getvalue(), shown.getvalue()


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(name, known=("text", "label"), option="train_data", **settings):
    """The records that a task gets for a name on its command line."""
    return [dict(values) for _, values in DataSource(str(name), option, known, **settings)]


def sums(count):
    return [
        {"question": f"What is {i} and {i * i}?", "answer": "It is " + "very " * (i % 5) + f"{i + i * i}."}
        for i in range(count)
    ]


ROWS = [
    (f"{word} film{' film' * (i % 4)}", label)
    for word, label in (("good", "007"), ("bad", "NA"), ("sum", "<b>7</b>"))
    for i in range(20)
]


def table(path, rows, header=("Text", "Category")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def classify(tiny_models, work_dir, *flags):
    surestep(
        "--task",
        "classification",
        "--model",
        tiny_models / "bert",
        "--lr",
        0.01,
        "--log_to",
        "none",
        "--work_dir",
        work_dir,
        *flags,
    )
