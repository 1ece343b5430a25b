"""`--predict`: which weights it takes, and what it writes."""

import csv
import json
import math
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from command_lines import ROWS, classify, jsonl, refused, surestep, table
from launching import Job
from surestep import SurestepError
from surestep.cli.flags import parse
from surestep.cli.prediction_file import PredictionFile, format_cell
from surestep.cli.stored_options import filter_options
from surestep.cli.task_function import BUILT_IN_TASKS, build_options_model, find_task
from surestep.storage import checkpoints
from surestep.tasks.predict import RECORDS_PER_CHUNK
from surestep.tasks.readers.records import Record
from tiny_tasks import predicted

TASK = """
import torch
from surestep import Task

def task(gives: str = "rows"):
    data = [(torch.tensor([1.0]), torch.tensor([3.0]))] * 8
    def predict(trainer, rows):
        return trainer.model(torch.tensor([[float(row["X"])] for row in rows]))[: 1 if gives == "one" else None, 0]
    return Task(torch.nn.Linear(1, 1), data, loss_fn=torch.nn.MSELoss(), predict_fn=None if gives == "no" else predict)

def doubling():
    made = task()
    made.predict_fn = lambda trainer, rows: [{"prediction": 2 * int(row["X"]), "score": -1} for row in rows]
    return made

def sharing(predict: str | None = None):
    print("got", predict)
    return task()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_models):
    folder = tmp_path_factory.mktemp("predict")
    rows = [(text, label.replace("007", "=1+1")) for text, label in ROWS]
    classify(tiny_models, folder / "run", "--train_data", table(folder / "a.csv", rows), "--num_epoch", 4)
    return folder / "run"


def test_a_table_keeps_its_columns_and_order_and_no_text_becomes_a_formula(tmp_path, run, said):
    from transformers import pipeline

    header = ["", "Ticket ID", "Text", "Prediction", "=note"]
    rows = [
        [str(i), f"00{i}", text, "-1.5", note]
        for i, ((text, _), note) in enumerate(zip(ROWS[::7], ["=A1", "+x", "@y", "- z", 'é "a",\nb'] * 2, strict=False))
    ]
    surestep("--work_dir", run, "--predict", table(tmp_path / "new.csv", rows, header))
    with (run / "predictions/new.csv").open(encoding="utf-8-sig", newline="") as file:
        names, *written = csv.reader(file)
    assert names == ["", "Ticket ID", "Text", "Prediction", "'=note", "new_prediction", "probability"]
    assert [row[:5] for row in written] == [[*row[:4], row[4] if "é" in row[4] else f"'{row[4]}"] for row in rows]
    expected = pipeline("text-classification", str(run / "best"))([row[2] for row in rows])
    assert [row[5] for row in written] == [each["label"].replace("=", "'=") for each in expected]
    assert [float(row[6]) for row in written] == pytest.approx([each["score"] for each in expected], abs=1e-5)
    assert any(f"Predicting with {run / 'best'}" in each for each in said) and written[0][5] == "'=1+1"


def test_json_keeps_every_value_as_it_was_written(tmp_path, run):
    lines = [
        '{"Id": 12345678901234567890.10, "text": "bad film", "More": {"a": [1, null, "=1\u2028"]}}',
        '{"text": "a"}',
    ]
    (data := tmp_path / "new.jsonl").write_text("\n".join(lines), "utf-8")
    surestep("--work_dir", run, "--predict", data)
    written = (run / "predictions/new.jsonl").read_text("utf-8").split("\n")
    assert [line.partition(', "prediction"')[0] + "}" for line in written[:-1]] == lines
    surestep("--work_dir", run, "--predict", data, "--predict_to", tmp_path / "out.csv")
    first, second = csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig", newline=""))
    assert first["Id"] == "12345678901234567890.10" and json.loads(first["More"])["a"][:2] == [1, None]
    assert second["Id"] == "" and second["prediction"]


@pytest.mark.parametrize("text", ["=1", " =1", "\t=1", "+1+1", "-1+1", "@SUM(A1)", "-"])
def test_what_a_spreadsheet_would_compute_gets_an_apostrophe(text):
    assert format_cell(text) == f"'{text}"


def test_bad_requests_are_refused_and_leave_nothing(tmp_path, run, tiny_models):
    data = jsonl(tmp_path / "new.jsonl", [{"text": "good"}, {"text": [1]}])
    out = tmp_path / "out.jsonl"
    for flags, message in (
        (["--work_dir", run, "--predict", data, "--predict_to", out], 'line 2: "text" is a list'),
        (["--work_dir", run, "--predict", data, "--predict_to", data], "would replace"),
        (["--work_dir", run, "--predict", data, "--predict_to", "out.xlsx"], "should end with .csv or .jsonl"),
        (["--work_dir", run, "--predict", tmp_path / "none.csv"], "no such file"),
        (["--work_dir", run, "--model", run / "final", "--predict", data], "are both trained models"),
        (
            ["--model", run / "best", "--predict", jsonl(run / "p.jsonl", [{"text": "a", "text_pair": "b"}])],
            "has a pair",
        ),
        (["--work_dir", run, "--predict_to", out], "nothing to predict"),
        (["--task", "classification", "--model", tiny_models / "bert", "--predict", data], "would predict at random"),
    ):
        with refused(message):
            surestep(*flags)
    assert [file.name for file in tmp_path.iterdir()] == ["new.jsonl"]


def test_a_run_keeps_its_labels_when_its_data_changes(tmp_path, tiny_models, said):
    data = table(tmp_path / "a.csv", ROWS, ("body", "Category"))
    classify(tiny_models, tmp_path / "run", "--train_data", data, "--text_column", "body", "--num_epoch", 8)
    table(data, [(text, label.replace("007", "z")) for text, label in ROWS], ("body", "Category"))
    (new := tmp_path / "new.csv").write_text("id,Customer msg\n1,good film\n2,\n3,bad film\n")
    rows = predicted(tmp_path / "run", new, "--text_column", "Customer msg")
    assert [row["prediction"] for row in rows] == ["007", None, "NA"] and any(
        "get no prediction" in each for each in said
    )
    with refused("The run was trained on the labels 007"):
        classify(tiny_models, tmp_path / "run", "--train_data", data, "--text_column", "body", "--eval_only")


@pytest.mark.parametrize(("column", "seen"), [("response", "Hi\\n'"), ("completion", "Hi'")])
def test_an_export_knows_what_follows_a_prompt(tmp_path, tiny_models, said, column, seen):
    data = jsonl(tmp_path / "a.jsonl", [{"prompt": f"Hi {i}", column: "good"} for i in range(10)])
    surestep("--model", tiny_models / "gpt", "--train_data", data, "--work_dir", tmp_path / "run", "--log_to", "none")
    predicted(tmp_path / "none", jsonl(tmp_path / "p.jsonl", [{"prompt": "Hi"}]), "--model", tmp_path / "run/final")
    assert any(each.startswith("The first prompt") and each.endswith(seen) for each in said)


def test_a_users_task(tmp_path, capsys):
    (file := tmp_path / "a_line.py").write_text(TASK)
    task, data = ["--task", f"{file}:task"], jsonl(tmp_path / "new.jsonl", [{"X": 1}, {"X": 2.5}])
    surestep(*task, "--work_dir", tmp_path / "run", "--max_steps", 99, "--lr", 0.2, "--log_to", "none")
    rows = predicted(tmp_path / "run", data, *task)
    assert [row["X"] for row in rows] == [1, 2.5] and math.isclose(rows[0]["prediction"], 3, abs_tol=0.1)
    for gives, message in (("no", "Give its Task a predict_fn"), ("one", "an entry for each")):
        with refused(message):
            predicted(tmp_path / "run", data, *task, "--gives", gives)
    # A task that has a parameter named `predict` gets the file's name, and the file is still predicted.
    assert len(predicted(tmp_path / "run", data, "--task", f"{file}:sharing")) == 2
    assert f"got {data}" in capsys.readouterr().out


@pytest.fixture(params=["run.json", "surestep.json", "state.json"])
def storing(request, tmp_path, run):
    """Gives a function that stores options in one kind of record, and returns the flags that read it."""
    copy = shutil.copytree(run, tmp_path / "copy")
    folder = {"run.json": copy, "surestep.json": copy / "best", "state.json": checkpoints.list_checkpoints(copy)[-1]}
    file = folder[request.param] / request.param

    def store(options):
        record = json.loads(file.read_text())
        holder = record["task"] if file.name == "state.json" else record
        holder, key = (record, "config") if file.name == "run.json" else (holder["use"], "options")
        holder[key] = holder[key] | options if isinstance(options, dict) else options
        if file.name == "state.json":
            checkpoints._write_state(file.parent, record)
        else:
            file.write_text(json.dumps(record))
        return ["--work_dir" if file.name == "run.json" else "--model", str(file.parent), "--predict", "new.csv"]

    store.name = file.name
    return store


def test_a_record_cannot_choose_code_to_run(tmp_path, storing):
    (file := tmp_path / "helper.py").write_text("open(__file__ + '.ran', 'w').close()")
    with refused(f"{storing.name} names the task .*helper.py.*--task"):
        surestep(*storing({"task": f"{file}:task"}))
    assert not (tmp_path / "helper.py.ran").exists()


def test_a_setting_that_is_not_plain_needs_the_users_flag(storing):
    for option, name, value in (
        *(("model_kwargs", "trust_remote_code", value) for value in (True, 1, 0.5, "yes", [0])),
        ("model_kwargs", "attn_implementation", "someone/kernel"),
        ("model_kwargs", "weights_only", 0),
        ("model_kwargs", "use_kernels", True),
        ("model_kwargs", "a_future_switch", 1),
        ("lora_args", "megatron_core", "helper"),
    ):
        flags = storing({"model_kwargs": None, option: {name: value}})
        with refused(f"{storing.name} sets '{name}' in {option}.*--{option}"):
            surestep(*flags)
        assert parse([*flags, f"--{option}", f"{name}=true"]).task_options[option] == {name: True}
        assert parse([*flags, f"--{option}", "none"]).task_options[option] is None
    with refused(f"{storing.name} sets 'custom_generate'"):
        surestep(*storing({"lora_args": None, "generation_kwargs": {"custom_generate": "someone/code"}}))


def test_plain_settings_are_used_and_places_to_write_are_not(storing):
    plain = {"dtype": "bfloat16", "revision": "refs/pr/1", "attn_pdrop": 0.1, "use_kernels": "false"}
    writes = {"predict_to": "a.csv", "config": "a.yaml", "push_to_hub": "a/b"}
    request = parse(storing({"model_kwargs": plain | {"cache_dir": "cache", "token": "***"}, **writes}))
    assert request.task_options["model_kwargs"] == plain and request.task_options["push_to_hub"] is None
    assert request.command.predict_to is request.command.config is None
    with refused("sets 'find_lr'"):
        surestep(*storing({"find_lr": "a.png"}))


@pytest.mark.parametrize("options", [[1], {"task": ["a"]}, {"model_kwargs": "a"}, {"max_length": {}}], ids=str)
def test_a_malformed_record_is_named(storing, options):
    with refused(storing.name):
        surestep(*storing(options))


@pytest.mark.parametrize("task", BUILT_IN_TASKS)
def test_the_allow_list_knows_every_option_of_a_built_in_task(tmp_path, task):
    stored = dict.fromkeys(build_options_model(find_task(task)).model_fields)
    assert stored.keys() - filter_options(stored, tmp_path, (), BUILT_IN_TASKS).keys() == {"push_to_hub"}


def test_only_the_same_inputs_unchanged_output_is_replaced(tmp_path, run, monkeypatch):
    data, out = jsonl(tmp_path / "twice.jsonl", [{"text": "good"}]), run / "predictions/twice.jsonl"
    surestep("--work_dir", run, "--predict", data)
    jsonl(data, [{"text": "good"}, {"text": "bad"}])
    monkeypatch.chdir(tmp_path)
    surestep("--work_dir", run, "--predict", data.name)
    assert len(out.read_text().splitlines()) == 2

    def is_kept(file, reason, *flags):
        before = file.read_bytes()
        with refused(f"would replace .*{file.name}, which {reason}.*--predict_to"):
            surestep("--work_dir", run, "--predict", *flags)
        return file.read_bytes() == before

    (tmp_path / "other").mkdir()
    (link := tmp_path / "link.jsonl").symlink_to(out)
    assert is_kept(out, "holds the predictions for another input", shutil.copy(data, tmp_path / "other"))
    assert is_kept(run.parent / "a.csv", "is not recorded", data, "--predict_to", run.parent / "a.csv")
    assert is_kept(link, "is a symbolic link", data, "--predict_to", link)
    out.write_text(out.read_text().replace("good", "fine"))
    assert is_kept(out, "has changed", data)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_file_that_appears_while_predicting_is_kept(tmp_path, name):
    output = PredictionFile(tmp_path / name, "new.csv")
    output.start()
    output.path.write_text("mine")
    with pytest.raises(SurestepError, match="would replace"):
        output.finish()
    output.discard()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def write_rows(path, rows):
    """Writes one file, or for a format with fixed columns a folder in which the last row has a file of its own."""
    if path.suffix == ".jsonl":
        return jsonl(path, rows)
    if path.suffix == ".json":
        path.write_text(json.dumps(rows))
        return path
    (folder := path.with_suffix("")).mkdir()
    for name, part in (("a", rows[:-1]), ("b", rows[-1:])):
        if path.suffix == ".csv":
            table(folder / f"{name}.csv", [row.values() for row in part], list(part[0]))
        else:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), folder / f"{name}.parquet")
    return folder


@pytest.mark.parametrize(
    ("source", "output", "world"),
    [
        *((source, output, 1) for source in ("jsonl", "json", "csv", "parquet") for output in ("csv", "jsonl")),
        pytest.param("jsonl", "jsonl", 2, marks=pytest.mark.slow),
    ],
)
def test_no_prediction_lands_in_a_column_that_first_appears_in_a_later_chunk(tmp_path, source, output, world):
    (file := tmp_path / f"doubles_{source}_{output}_{world}.py").write_text(TASK)
    own = {"prediction": "mine", "Score": "high", "new_prediction": "also mine"}
    rows = [*({"X": number} for number in range(RECORDS_PER_CHUNK)), {"X": RECORDS_PER_CHUNK, **own}]
    data, out = write_rows(tmp_path / f"new.{source}", rows), tmp_path / f"out.{output}"
    flags = ["--task", f"{file}:doubling", "--batch_size", 2, "--predict", data, "--predict_to", out]
    if world == 1:
        surestep(*flags)
    else:
        with Job(world, *flags) as job:
            assert job.exit_codes() == [0, 0], job.output
    with out.open(encoding="utf-8-sig", newline="") as lines:
        written = list(csv.DictReader(lines) if output == "csv" else map(json.loads, lines))
    assert [{name: str(value) for name, value in row.items() if value != ""} for row in written] == [
        {**row, "X": str(row["X"]), "new_new_prediction": str(2 * row["X"]), "new_score": "-1"} for row in rows
    ]


def test_a_renamed_prediction_does_not_replace_another_one(tmp_path):
    output = PredictionFile(tmp_path / "out.jsonl", "new.jsonl")
    output.start()
    output.add([Record("line 1", {"score": 1})], [{"score": 2, "new_score": 3}])
    output.finish()
    assert json.loads(output.path.read_text()) == {"score": 1, "new_new_score": 2, "new_score": 3}
