import json

import pytest
from sklearn.metrics import accuracy_score, f1_score

import toys
from command_lines import ROWS, classify, jsonl, surestep, table
from surestep.tasks.classification.records import ClassificationReader
from surestep.tasks.readers.records import Record


@pytest.mark.parametrize("lora", [[], ["--lora_rank", 2]])
def test_the_export_gives_the_logged_figures_through_pipeline(tmp_path, tiny_models, said, lora):
    from transformers import pipeline

    test = [*ROWS[::4], ("good", "NA"), ("bad bad", "007")]
    data = ["--train_data", table(tmp_path / "train.csv", ROWS), "--test_data", table(tmp_path / "test.csv", test)]
    flags = [
        *data,
        "--keep_overlap",
        "--num_epoch",
        4,
        "--group_by_length",
        "--monitor",
        "macro_f1",
        "--batch_size",
        3,
        *lora,
    ]
    classify(tiny_models, tmp_path / "run", *flags)
    guessed = [
        result["label"]
        for result in pipeline("text-classification", str(tmp_path / "run/best"))([text for text, _ in test])
    ]
    true, last = [label for _, label in test], toys.status(tmp_path / "run")["last"]
    assert 0.5 < last["test/accuracy"] == pytest.approx(accuracy_score(true, guessed))
    assert last["test/macro_f1"] == pytest.approx(f1_score(true, guessed, average="macro"))
    assert last["train/padding"] < 0.15

    for source, key in (
        (tmp_path / "run/best", "test/loss"),
        (tmp_path / "run/epoch_4", "eval/loss"),
        ("true", "eval/loss"),
    ):
        classify(tiny_models, tmp_path / "run", *flags, "--eval_only", source)
        assert json.loads(said[-1])[key] == pytest.approx(last[key], abs=1e-6)
    surestep("--task", "classification", "--model", tmp_path / "run/best", *data[2:], "--eval_only")
    assert json.loads(said[-1])["test/accuracy"] == last["test/accuracy"]


def test_pairs_integer_labels_and_named_validation_sets(tmp_path, tiny_models, said):
    records = [
        {"premise": text, "hypothesis": "film", "label": (2, 10, 1)[index // 20]}
        for index, (text, _) in enumerate(ROWS)
    ]
    flags = ["--train_data", jsonl(tmp_path / "train.jsonl", records), "--max_steps", 2, "--eval_on_start"]
    flags += ["--keep_overlap"]
    flags += ["--val_data", f"near={tmp_path / 'train.jsonl'}", f"far={jsonl(tmp_path / 'far.jsonl', records[:3])}"]
    classify(tiny_models, tmp_path / "run", *flags)
    assert json.loads((tmp_path / "run/final/config.json").read_text())["id2label"] == {"0": "1", "1": "2", "2": "10"}
    assert [step for step, _ in toys.column(tmp_path / "run", "eval/far/accuracy")] == [0, 2]
    assert toys.status(tmp_path / "run")["best"]["monitor"] == "eval/near/loss"
    classify(tiny_models, tmp_path / "run", *flags, "--dry_run")
    assert any(message.endswith("<cls>good film<eos>film<eos> ⟦2⟧") for message in said)


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        (
            ("text", "category"),
            [("fine", "NA"), ("fine", "na")],
            'val.csv line 3: the label "na" is not among the 3 labels of train_data or the model. Did you mean "NA"?',
        ),
        (("text", "category"), [("fine", "-1")], "val.csv line 2: the label is -1, so this row has no label"),
        (("text", "category"), [("fine", "")], 'val.csv line 2: "category" is empty'),
        (
            ("text", "label", "class"),
            [("fine", "NA", "NA")],
            "the columns are text, label, class, and several could be the label. Choose with --label_column",
        ),
        (("words", "label"), [("fine", "NA")], "none is clearly the text. Choose with --text_column"),
    ],
)
def test_a_doubt_is_an_error_with_file_line_and_cause(tmp_path, tiny_models, capsys, header, rows, message):
    with pytest.raises(SystemExit):
        classify(
            tiny_models,
            tmp_path,
            "--train_data",
            table(tmp_path / "train.csv", ROWS),
            "--val_data",
            table(tmp_path / "val.csv", rows, header),
        )
    assert message in capsys.readouterr().err


def test_the_label_column_is_never_half_of_the_text_pair():
    record = Record("a.csv line 2", {"question": "Where?", "sentence": "In the garden."})
    assert list(ClassificationReader(None, "question").columns(record).texts) == ["sentence"]
