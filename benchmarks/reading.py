"""Reading and tokenizing files: beside `datasets`, and beside a tenth of the text."""

import csv
import json
import os
import random
import tempfile
import time
import tracemalloc
from itertools import cycle, islice
from pathlib import Path

import datasets
import openpyxl
import pyarrow.parquet
from transformers import AutoTokenizer

from surestep.messages import terminal
from surestep.tasks.causal_lm import encoder, formats
from surestep.tasks.classification import examples
from surestep.tasks.classification.labels import LabelStats
from surestep.tasks.classification.problems import SINGLE_LABEL, SingleLabel
from surestep.tasks.classification.records import CLASSIFICATION_COLUMNS, ClassificationReader
from surestep.tasks.context import TaskContext
from surestep.tasks.models.heads import LabelMap
from surestep.tasks.readers.source import DataSource
from surestep.tasks.text.examples import EncodedRecord, tabulate_records
from surestep.tasks.text.ledger import Ledger
from surestep.tasks.text.splits import hold_out_stratified
from surestep.tasks.text.token_cache import load_or_tokenize

datasets.disable_progress_bars()
terminal.setLevel("WARNING")
LANGUAGE, LABELS = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
FORMATS = ("txt", "wiki.txt", "jsonl", "json", "csv", "tsv", "parquet", "xlsx")


def write(path, records):
    """In the format that the name ends with. wiki.txt has a space at the end of each line."""
    kind, rows = path.name.partition(".")[2], [list(records[0]), *(list(each.values()) for each in records)]
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif kind == "xlsx":
        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        for row in rows:
            sheet.append(row)
        book.save(path)
    elif kind in ("csv", "tsv"):
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="," if kind == "csv" else "\t").writerows(rows)
    elif kind in ("json", "jsonl"):
        path.write_text(json.dumps(records) if kind == "json" else "\n".join(map(json.dumps, records)), "utf-8")
    else:
        text = "".join(f"{cell}\n" for row in rows[1:] for cell in row)
        path.write_text(text.replace("\n", " \n") if kind == "wiki.txt" else text, "utf-8")
    return path


def problems(data, count):
    lines = (data / "gsm8k/train.jsonl").read_text("utf-8").splitlines()
    # Numbered, since surestep tokenizes a text only once where it comes twice within a few hundred records.
    records = map(json.loads, islice(cycle(lines), count))
    return [{"text": f"{number}. {each['question']}\n{each['answer']}"} for number, each in enumerate(records)]


def questions(data, count):
    with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as file:
        return list(islice(cycle(list(csv.DictReader(file))), count))


def by_surestep(path, tokenizer, has_labels):
    if not has_labels:
        made = encoder.CausalLMEncoder(tokenizer, formats.CausalLMReader(None, None, None, None), 1024, "keep_start")
        return load_or_tokenize(DataSource(str(path), "train_data", formats.CAUSAL_LM_COLUMNS), made)
    source, read = DataSource(str(path), "train_data", CLASSIFICATION_COLUMNS), ClassificationReader(None, None)
    names = LabelStats({source: read}).label_names(SINGLE_LABEL)
    return load_or_tokenize(
        source, examples.ClassificationEncoder(tokenizer, read, SingleLabel(LabelMap(names, names)), 512, "keep_start")
    )


def by_datasets(path, tokenizer, has_labels):
    kind, cache = "csv" if has_labels else "json", os.environ["SURESTEP_CACHE"]
    rows = getattr(datasets.Dataset, f"from_{kind}")(str(path), cache_dir=cache)
    names = {name: number for number, name in enumerate(sorted(rows.unique("category")))} if has_labels else {}

    def encode(batch):
        found = tokenizer(batch["text"], truncation=True, max_length=512 if has_labels else 1024)
        return {**found, "label": [names[name] for name in batch["category"]]} if has_labels else found

    return rows.map(encode, batched=True, remove_columns=rows.column_names)


def seconds(side, path, has_labels=False):
    """From a file to tokens on disk, with empty caches and a tokenizer that is loaded."""
    tokenizer = AutoTokenizer.from_pretrained(LABELS if has_labels else LANGUAGE)
    with tempfile.TemporaryDirectory() as os.environ["SURESTEP_CACHE"]:
        began = time.perf_counter()
        (by_datasets if side == "datasets" else by_surestep)(Path(path), tokenizer, has_labels)
        return {"s": time.perf_counter() - began}


def tokenized_rows(folder, count):
    """The token caches of a training and a test file of short rows. The training file repeats some rows of both."""
    os.environ["SURESTEP_CACHE"] = str(folder)
    tokenizer, draw, caches = AutoTokenizer.from_pretrained(LABELS), random.Random(0), {}
    for option, size in (("train_data", count), ("test_data", count // 10)):
        rows = [{"text": f"row {draw.randrange(2 * count)}", "label": draw.choice("ab")} for _ in range(size)]
        path = write(folder / f"{option}_{count}.csv", rows)
        caches[DataSource(str(path), option, CLASSIFICATION_COLUMNS)] = by_surestep(path, tokenizer, has_labels=True)
    return caches


def settling(caches):
    """The time and the memory to match the rows' hashes and to hold out a tenth, and that time with the hashing."""
    chunk = [EncodedRecord((), f"row {number}") for number in range(500)]
    began = time.perf_counter()
    for _ in range(sum(len(cache.records) for cache in caches.values()) // len(chunk)):
        tabulate_records(chunk, [])
    hashing = time.perf_counter() - began

    def settle():
        ledger = Ledger(TaskContext(), keep_overlap=False, limit=None)
        for source, cache in caches.items():
            ledger.add(source, cache)
        ledger.settle(dict.fromkeys(caches, 0.1), hold_out_stratified, unused=())
        ledger.describe()

    began = time.perf_counter()
    settle()
    taken = time.perf_counter() - began
    tracemalloc.start()
    settle()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"s": taken, "s in all": hashing + taken, "MiB": peak / 2**20}
