"""`classification` as a regression, with several labels and with class weights, beside scikit-learn and SciPy."""

import json

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils.class_weight import compute_class_weight

import tiny_tasks
from command_lines import ROWS, jsonl, refused, surestep, table
from tiny_tasks import NO_DROPOUT, figures, label_sets, predicted, scores, train, trainer

UNEVEN = [{"text": text, "label": label} for text, label in ROWS[::3][:15]]


def classifier(tiny_models, data, work_dir):
    return ["--task", "classification", "--model", tiny_models / "bert", "--train_data", data, "--work_dir", work_dir]


@pytest.mark.parametrize("name", ["scores", "sets", "balanced", "balanced sets", "by name"])
def test_loss_and_gradient_are_torchs(tmp_path, tiny_models, name):
    records = scores(15) if name == "scores" else label_sets(15) if "sets" in name else UNEVEN
    more = ["--class_weights", "balanced"] if "balanced" in name else []
    more += ["--class_weights", "NA=5", "--label_smoothing", 0.1] if name == "by name" else []
    flags = classifier(tiny_models, jsonl(tmp_path / "a.jsonl", records), tmp_path / "run")
    made = trainer(*flags, "--val_share", 0, *NO_DROPOUT, *tiny_tasks.one_sgd_step(15), *more)
    model = tiny_tasks.plain_copy(made)
    batch = made.tokenizer([each["text"] for each in records], padding=True, return_tensors="pt")
    if name == "scores":
        loss = model(**batch, labels=torch.tensor([each["score"] for each in records])).loss
    elif "sets" in name:
        labels = torch.tensor(MultiLabelBinarizer().fit_transform([each["labels"] for each in records])).float()
        weighted = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - labels).sum(0) / labels.sum(0))
        loss = weighted(model(**batch).logits, labels) if more else model(**batch, labels=labels).loss
    else:
        labels = np.array([model.config.label2id[each["label"]] for each in records])
        weights = compute_class_weight("balanced" if name == "balanced" else {2: 5}, classes=np.arange(3), y=labels)
        criterion = torch.nn.CrossEntropyLoss(torch.tensor(weights).float(), label_smoothing=0.1 * (name == "by name"))
        loss = criterion(model(**batch).logits, torch.tensor(labels))
    tiny_tasks.assert_step_is_that_of(made, model, loss)


def trained(tmp_path, tiny_models, records, *more):
    from transformers import pipeline

    flags = classifier(tiny_models, jsonl(tmp_path / "a.jsonl", records), tmp_path / "run")
    flags += ["--keep_overlap"]
    train(*flags, "--test_data", test := jsonl(tmp_path / "t.jsonl", records), "--max_steps", 12, "--lr", 0.02, *more)
    found = pipeline("text-classification", str(tmp_path / "run/best"), top_k=None)([each["text"] for each in records])
    return [{each["label"]: each["score"] for each in row} for row in found], predicted(tmp_path / "run", test)


def test_a_regressions_figures_are_scipys(tmp_path, tiny_models, said):
    found, rows = trained(tmp_path, tiny_models, records := scores(40), "--monitor", "spearman")
    guessed, true = [row["prediction"] for row in rows], [each["score"] for each in records]
    assert guessed == pytest.approx([each["score"] for each in found], abs=1e-5)
    expected = {"mse": metrics.mean_squared_error(true, guessed), "pearson": stats.pearsonr(true, guessed)[0]}
    expected |= {"spearman": stats.spearmanr(true, guessed)[0], "loss": expected["mse"]}
    assert {key: figures(tmp_path / "run/best")[f"test/{key}"] for key in expected} == pytest.approx(expected)
    assert any("task          a regression, since" in each and "line 2 has 0.25" in each for each in said)


def test_several_labels_figures_are_scikit_learns(tmp_path, tiny_models):
    found, rows = trained(tmp_path, tiny_models, records := label_sets(40), "--max_steps", 6)
    sets = [sorted(name for name in each if each[name] > 0.5) for each in found]
    assert [row["prediction"] for row in rows] == sets
    binarizer = MultiLabelBinarizer().fit([each["labels"] for each in records])
    true, guessed = binarizer.transform([each["labels"] for each in records]), binarizer.transform(sets)
    expected = {f"{way}_f1": metrics.f1_score(true, guessed, average=way) for way in ("micro", "macro")}
    expected["accuracy"] = metrics.accuracy_score(true, guessed)
    assert {key: figures(tmp_path / "run/best")[f"test/{key}"] for key in expected} == pytest.approx(expected)
    assert 0 < expected["micro_f1"] < 1


@pytest.mark.parametrize(
    ("column", "cells", "more", "targets"),
    [
        ("label", ["0.0", "1.0"], [], [0, 1]),
        ("score", ["4.75", "3"], [], [4.75, 3]),
        ("category", ["1.1", "1.10"], [], [0, 1]),
        ("score", ["5", "3"], [], [1, 0]),
        ("score", ["5", "3"], ["--problem", "regression"], [5, 3]),
        ("score", ["5", "3"], ["--model_kwargs", "problem_type=regression"], [5, 3]),
        ("label", ["0.5", "1.5"], ["--problem", "single_label"], [0, 1]),
        ("score", ["4,75", "3"], [], [4.75, 3]),
        ("score", ["4,75", "3"], ["--problem", "regression"], [4.75, 3]),
        ("tags", ["['b', 'a']", "[]"], [], [[1, 1], [0, 0]]),
        ("labels", ['["b"]', "a"], [], [[0, 1], [1, 0]]),
        ("labels", ["[0, 1, 0]", "[1 1 0]"], [], [[0, 1, 0], [1, 1, 0]]),
        ("labels", ["[0, 2]", "[1]"], [], [[1, 0, 1], [0, 1, 0]]),
        ("labels", ["a; b", ""], ["--problem", "multi_label"], [[1, 1], [0, 0]]),
    ],
)
def test_the_labels_decide_the_problem(tmp_path, tiny_models, column, cells, more, targets):
    data = table(tmp_path / "a.csv", [("good", cell) for cell in cells], ("text", column))
    made = trainer(*classifier(tiny_models, data, tmp_path / "run"), "--val_share", 0, *more)
    assert (
        made.data_pipeline.batch_loader.collate_fn([made.train_dataset[0], made.train_dataset[1]])["labels"].tolist()
        == targets
    )


@pytest.mark.parametrize(
    ("cells", "more", "message"),
    [
        (["4.75", "2", "N/A"], [], "line 4: .* is 'N/A', but a regression needs a number"),
        (["4.75", "2", ""], [], 'line 4: "label" is empty'),
        (["4.75", "2", "1,250"], [], "line 4: .* --decimal_mark point"),
        (["[0.2, 0.8]", "[1, 0]"], [], "Several scores for one text"),
        (["[0, 1, 0]", "[1, 0]"], [], "a 0 or a 1 for every label"),
        (["4.75", "2"], ["--class_weights", "balanced"], "class_weights does not apply"),
        (["a", "b"], ["--class_weights", "c=2"], 'class_weights names "c"'),
        (["a", "b"], ["--class_weights", "even"], "should be balanced"),
    ],
)
def test_labels_that_do_not_fit_are_refused(tmp_path, tiny_models, cells, more, message):
    data = table(tmp_path / "a.csv", [("good", cell) for cell in cells], ("text", "label"))
    with refused(message):
        surestep(*classifier(tiny_models, data, tmp_path / "run"), "--val_share", 0, *more)


def test_an_older_run_keeps_its_classes(tmp_path, tiny_models):
    from surestep.storage import checkpoints

    records = [{"text": each["text"], "label": each["score"]} for each in scores(30)]
    flags = [*classifier(tiny_models, jsonl(tmp_path / "a.jsonl", records), tmp_path / "run"), "--max_steps", 4]
    train(*flags, "--problem", "single_label", stop=2)
    state = checkpoints.read_state(folder := tmp_path / "run/step_2")
    del state["task"]["problem"], state["task"]["use"], state["config"]["problem"], state["files"]
    (folder / "state.json").unlink()
    checkpoints.seal(folder, state | {"format": 1})
    with refused("this run began as single_label"):
        surestep(*flags, "--problem", "regression")
    train(*flags)
    assert len(json.loads((tmp_path / "run/final/config.json").read_text())["id2label"]) == 15
