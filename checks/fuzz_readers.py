"""Fuzzes one reader with atheris, for crashes and for time that grows faster than the input.

pip install atheris; python checks/fuzz_readers.py csv -max_total_time=600
"""

import contextlib
import io
import json
import logging
import sys
import tempfile
import time
import zipfile
import zlib
from functools import partial
from pathlib import Path

import atheris
import numpy  # noqa: F401  These are imported first, so that they are not instrumented.
import openpyxl
import torch  # noqa: F401

with atheris.instrument_imports(include=["surestep", "yaml"]):
    from surestep.backend.launcher_config import read_deepspeed_file
    from surestep.config.files import read_options
    from surestep.config.secrets import redact
    from surestep.config.types import parse_literal
    from surestep.errors import SurestepError
    from surestep.tasks.causal_lm import formats
    from surestep.tasks.preference.data import PreferenceReader
    from surestep.tasks.preference.records import PREFERENCE_COLUMNS
    from surestep.tasks.readers.records import RUNNING_TEXT, DataWarnings
    from surestep.tasks.readers.source import DataSource
    from surestep.tasks.token_classification.data import TAGGING_COLUMNS, TaggingReader

SCRATCH = tempfile.TemporaryDirectory()
CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": "<think>b</think>", "weight": 1, "tool_calls": [CALL]},
    {"from": "observation", "value": {"c": 2.5}},
    {"from": "function_call", "value": '{"name": "f"}'},
]
RECORDS = [
    {"messages": TURNS, "tools": [{"name": "f"}], "system": "s", "chat_template_kwargs": {"a": True}},
    {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
    {"input_ids": [1, 2], "labels": [-100, 2], "attention_mask": [1, 1]},
    {"segments": [{"label": True, "text": "a"}]},
    {"prompt": TURNS[:1], "completion": "b", "label": 0},
]


def saved(name, content):
    (path := Path(SCRATCH.name, name)).write_bytes(content)
    return path


def records(name, content, named=()):
    read = formats.CausalLMReader(None, None, None, None)
    for record in DataSource(str(saved(name, content)), "train_data", formats.CAUSAL_LM_COLUMNS, named_columns=named):
        if RUNNING_TEXT not in record[1]:
            with contextlib.suppress(SurestepError):
                read(record, DataWarnings())


def tagged(content):
    for record in DataSource(
        str(saved("a.tsv" if len(content) % 2 else "a.conll", content)), "train_data", TAGGING_COLUMNS
    ):
        TaggingReader(None, None)(record, DataWarnings())


def pairs(content):
    for record in DataSource(str(saved("a.jsonl", content)), "train_data", PREFERENCE_COLUMNS):
        PreferenceReader(None, None, None, None, False)(record, DataWarnings())


def workbook_parts():
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in (["Title"], ["text", "label"], ["a", 1.5], ["=A3", True], ["#N/A", None]):
        book.active.append(row)
    book.save(file)
    with zipfile.ZipFile(file) as parts:
        return {name: parts.read(name) for name in parts.namelist()}


PARTS, SHEET = workbook_parts(), "xl/worksheets/sheet1.xml"


def sheet(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as parts:
        for name, part in (PARTS | {SHEET: content}).items():
            parts.writestr(name, part)
    records("a.xlsx", file.getvalue())


def config(content):
    words = content.decode(errors="replace").replace("\0", "").split("\n")
    redact(words), parse_literal(words)
    read_options(saved("a.yaml", content))


def table(content):
    name, named = [("a.csv", ()), ("a.tsv", ()), ("a.csv", ("2",)), ("a.txt", ("text",))][len(content) % 4]
    records(name, content, named)


# Each reader, with the inputs that it starts from.
READERS = {
    "csv": (
        table,
        [
            'Title\n\ntext,label\n"a ""b""\nc",1\n',
            "sep=;\nprompt;completion\n",
            "v1,text,,\n1,a, b,\n",
            'text\tlabel\n"a\t1\nb"\t0\n',
        ],
    ),
    "json": (
        partial(records, "a.jsonl"),
        [*(json.dumps(each) + "\n" for each in RECORDS), json.dumps({"data": RECORDS[1:]}, indent=1), "{}\n{}\n"],
    ),
    "conll": (
        tagged,
        [
            "-DOCSTART- O\n\n# id = 1\na B-X\n# O\n",
            "id\tword\ttag\n1\ta\tO\n",
            "tokens\ttags\n['a\\n' \"b\"]\t[0, 1]\n",
        ],
    ),
    "pairs": (
        pairs,
        [
            json.dumps({"prompt": TURNS[:1], "chosen": TURNS, "rejected": "a", "system": "b"}),
            json.dumps({"input": {"messages": TURNS[:1]}, "preferred_output": TURNS[1], "non_preferred_output": "a"}),
            json.dumps({"question": "a", "chosen": "ab", "rejected": "ac"}),
        ],
    ),
    "text": (partial(records, "a.txt"), ["Some words, \r\nand more. \n", "\ufeff我的退款\n在哪里"]),
    "xlsx": (sheet, [PARTS[SHEET].decode()]),
    "yaml": (config, ["a: &a [1e-4, {b: 2026-01-01}]\nc: {<<: {d: *a}, e: !!int 1, token: '0.9, 1'}\nf: |\n g\n"]),
    "deepspeed": (
        lambda content: read_deepspeed_file(str(saved("a.json", content))),
        ['{"fp16": {"enabled": "Auto", "loss_scale": "1e3",}, // a\n /* b */ "optimizer": {"betas": [0.9]} # c\n}'],
    ),
}


def seconds(read, content):
    began = time.process_time()
    with contextlib.suppress(SurestepError):
        read(content)
    return time.process_time() - began


def try_one(read, content):
    """Now and then, a stretch of the input is also repeated to 10 KB and to 100 KB.

    A jump between them must come again at 1 MB: a fault that lies past the first buffer is met later, but only once.
    """
    seconds(read, content)
    if content and (mark := zlib.crc32(content)) % 200 == 0:
        start = (mark >> 8) % len(content)
        stretch = content[start : start + 2 ** ((mark >> 24) % 7)]

        def seconds_at(size):
            return seconds(read, content[:start] + stretch * (size // len(stretch)) + content[start:])

        if all((taken := seconds_at(size)) > 0.2 and taken > 30 * seconds_at(size // 10) for size in (10**5, 10**6)):
            raise TimeoutError(f"Repeating {stretch!r} at {start} takes more than linear time.")


if __name__ == "__main__":
    read, starts = READERS[sys.argv.pop(1)]
    logging.disable()
    (corpus := Path(SCRATCH.name, "corpus")).mkdir()
    for number, text in enumerate(starts):
        (corpus / str(number)).write_text(text, "utf-8")
    flags = ["-max_len=3000", "-len_control=10", "-timeout=60"]
    atheris.Setup([*sys.argv, str(corpus), *flags], partial(try_one, read))
    atheris.Fuzz()
