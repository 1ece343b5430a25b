"""How `classification` reads scores, 0/1 columns and left-out lists, and which labels it refuses as mistakes."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from command_lines import jsonl, refused, surestep, table
from surestep import SurestepError
from surestep.tasks.classification import classification
from surestep.tasks.classification.label_checks import check_labels
from surestep.tasks.classification.scores import infer_decimal_mark, parse_score
from tiny_tasks import predicted, train


@pytest.fixture
def build(tiny_models):
    def build(data, **options):
        return classification(str(tiny_models / "bert"), str(data), val_share=0, **options)

    return build


def targets(task, dataset=None):
    dataset = task.train_dataset if dataset is None else dataset
    return task.collate_fn([dataset[index] for index in range(len(dataset))])["labels"].tolist()


def names(task):
    return list(task.model.config.id2label.values())


def column(path, cells, name="label"):
    return table(path, [(f"good {path.stem} {row}", cell) for row, cell in enumerate(cells)], ("text", name))


# Labels that look like mistakes


def check(*sources):
    places = {label: f"line {row}" for labels in sources for row, label in enumerate(labels)}
    counts = {type("Source", (), {"name": f"{index}.csv"}): Counter(labels) for index, labels in enumerate(sources)}
    check_labels(counts, places)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Refund", "refund"], "'refund' looks like 'Refund'"),
        (["card", "card."], "looks like"),
        (["card", '"card"'], "looks like"),
        (["card", "card\u200d"], "looks like"),
        (["lost card", "lost_card"], "looks like"),
        (["1", "1.0"], "looks like"),
        (["0", "1"] * 20 + ["-1"] * 2, r"the label is -1.*\(2 in all\)"),
        (["card", "refund"] * 20 + ["refnud"], "typo of 'refund'"),
    ],
)
def test_labels_that_look_like_mistakes_are_refused(labels, message):
    with pytest.raises(SurestepError, match=f"{message}.*--exact_labels"):
        check(labels)


def test_sets_without_a_common_label_are_refused():
    with pytest.raises(SurestepError, match=r"0\.csv has the labels 0, 1, but 1\.csv has only other labels"):
        check(["0", "1"], ["bad", "good"])


@pytest.mark.parametrize(
    "labels",
    [
        ["C", "C++", "C#", "NET", ".NET"],
        ["A+", "A", "A-", "A*"],
        ["1", "-1", "+1", "1.1", "1.10", "007", "7", "1-2", "1 2"],
        [".", ",", "?", "$.", "$,", "PRP", "PRP$"],
        ["-1", "0", "1"] * 20,
        ["Iran", "group a", "card"] * 20 + ["Iraq", "group b"],
    ],
)
def test_ordinary_labels_are_classes(tmp_path, build, labels):
    assert set(names(build(column(tmp_path / "a.csv", labels, "category")))) == set(labels)


def test_the_ways_out_train_both_labels_and_the_run_predicts(tmp_path, tiny_models, build):
    data = column(tmp_path / "a.csv", ["Refund", "refund"] * 2)
    flags = ["--task", "classification", "--model", tiny_models / "bert", "--train_data", data, "--val_share", 0]
    flags += ["--work_dir", tmp_path / "run", "--max_steps", 1]
    with refused(r"a.csv line 3: the label 'refund' looks like 'Refund' \(.*a.csv line 2\)"):
        surestep(*flags)
    assert names(build(data, model_kwargs={"id2label": {0: "refund", 1: "Refund"}})) == ["refund", "Refund"]
    train(*flags, "--exact_labels")
    assert {row["prediction"] for row in predicted(tmp_path / "run", data)} <= {"Refund", "refund"}
    assert names(classification(str(tmp_path / "run/final"), str(data))) == ["Refund", "refund"]


@pytest.mark.parametrize(
    ("name", "cells", "problem"),
    [
        ("label", ["a|b", "a"], "multi_label"),
        ("labels", ["2,8", "3"], "multi_label"),
        ("label", ["2,8", "1,4,7"], "multi_label"),
        ("label", ["2,8", "2", "8"], "multi_label"),
        ("label", [str(7 * row) for row in range(30)], "regression"),
        ("score", [str(row) for row in range(30)] * 4, "regression"),
    ],
)
def test_classes_that_may_be_another_problem_are_refused_until_it_is_set(tmp_path, build, name, cells, problem):
    data = column(tmp_path / "a.csv", cells, name)
    with pytest.raises(SurestepError, match=f"Set problem to {problem}"):
        build(data)
    assert set(names(build(data, problem="single_label"))) == set(cells)
    assert build(data, problem=problem).model.config.problem_type.startswith(problem)


def test_numbered_classes_with_one_example_each_are_ordinary(tmp_path, build):
    assert targets(build(column(tmp_path / "a.csv", range(30)))) == list(range(30))


def test_id2label_does_not_guess_which_name_is_for_which_word(tmp_path, build):
    with pytest.raises(SurestepError, match="asks for the labels positive, negative"):
        build(column(tmp_path / "a.csv", ["neg", "pos"]), model_kwargs={"id2label": {0: "positive", 1: "negative"}})


@pytest.mark.parametrize(
    ("cells", "message"),
    [([], "a.csv has no rows"), (["[]", "[]"], "No row of .* has a label"), (["a", "a"], "Every row .* label 'a'")],
)
def test_too_few_labels_are_refused_with_the_cause(tmp_path, build, cells, message):
    with pytest.raises(SurestepError, match=message):
        build(column(tmp_path / "a.csv", cells))


# Scores


@given(
    st.lists(st.integers(-(10**10), 10**10), max_size=6),
    st.sampled_from([",.", ".,", " ,", " .", "\u202f,", "'."]),
    st.integers(0, 3),
)
def test_formatted_scores_are_read_back(thousandths, marks, decimals):
    written = [f"{number / 1000:,.{decimals}f}" for number in thousandths] + ["1,250.5"]
    cells = [text.translate(str.maketrans(",.", marks)) for text in written]
    mark = infer_decimal_mark(cells)
    assert [parse_score("", "", cell, mark) for cell in cells] == [float(text.replace(",", "")) for text in written]


@pytest.mark.parametrize(
    ("cells", "scores"),
    [
        (["2,8", "3", "4,25"], [2.8, 3, 4.25]),
        (["3,5", "3", "5", "4", "4,5"], [3.5, 3, 5, 4, 4.5]),
        (["2,8", "1,125"], [2.8, 1.125]),
        (["1,250", "1,250.5", "1,25,000"], [1250, 1250.5, 125000]),
        (["1.250", "1.250,5"], [1250, 1250.5]),
        (["1 250,5", "7"], [1250.5, 7]),
        (["3.800", "1.250", "5"], [3.8, 1.25, 5]),
    ],
)
def test_scores_with_commas_are_a_regression(tmp_path, build, cells, scores):
    assert targets(build(column(tmp_path / "a.csv", cells))) == pytest.approx(scores)


@pytest.mark.parametrize(
    ("cells", "with_point", "with_comma"),
    [(["1,250", "3"], 1250, 1.25), (["1.250", "980"], 1.25, 1250), (["1,250", "20.5", "30,5"], 1250, 1.25)],
)
def test_a_score_in_doubt_is_refused_until_the_decimal_mark_is_given(tmp_path, build, cells, with_point, with_comma):
    data = column(tmp_path / "a.csv", cells, "score")
    with pytest.raises(SurestepError, match=r"line 2: .* --decimal_mark point"):
        build(data)
    assert targets(build(data, decimal_mark="point"))[0] == with_point
    assert targets(build(data, decimal_mark="comma"))[0] == with_comma


def test_a_validation_file_that_shows_no_decimal_mark_has_that_of_training(tmp_path, build):
    data = column(tmp_path / "a.csv", ["1.250,5", "3"])
    task = build(data, val_data=str(column(tmp_path / "b.csv", ["2.500"])))
    assert targets(task, task.val_dataset) == [2500]
    task = build(data, val_data=str(jsonl(tmp_path / "b.jsonl", [{"text": "bad", "label": 2.125}])))
    assert targets(task, task.val_dataset) == [2.125]


# A column for each label

HEADER = ("id", "text", "Toxic", "Hate Speech", "spam")
FLAGS = [(1, "good", 1, 0, 0), (2, "bad", "1.0", "TRUE", 0), (3, "film", 0, 0, 0)]


def test_a_column_for_each_label_is_trained_and_predicted(tmp_path, tiny_models, build):
    data = table(tmp_path / "a.csv", FLAGS, HEADER)
    task = build(data)
    assert (names(task), targets(task)) == (["Hate Speech", "Toxic", "spam"], [[0, 1, 0], [1, 1, 0], [0, 0, 0]])
    flags = ["--task", "classification", "--model", tiny_models / "bert", "--train_data", data, "--val_share", 0]
    train(*flags, "--label_column", "toxic", "Hate Speech", "--work_dir", tmp_path / "run", "--max_steps", 1)
    (row,) = predicted(tmp_path / "run", jsonl(tmp_path / "new.jsonl", [{"text": "good"}]))
    assert list(row["probabilities"]) == ["Hate Speech", "Toxic"]


def test_one_hot_columns_are_classes_if_the_problem_says_so(tmp_path, build):
    data = table(tmp_path / "a.csv", [("good", 0, 1), ("bad", 1, 0)], ("text", "a", "b"))
    assert targets(build(data, problem="single_label")) == [1, 0]
    with pytest.raises(SurestepError, match="line 3: this row has 2 labels"):
        build(table(tmp_path / "b.csv", FLAGS, HEADER), problem="single_label")


def test_doubtful_columns_are_refused(tmp_path, build):
    with pytest.raises(SurestepError, match="none is clearly the label"):
        build(table(tmp_path / "a.csv", [(*row, "angry") for row in FLAGS], (*HEADER, "mood")))
    with pytest.raises(SurestepError, match="line 5: \"spam\" is ''"):
        build(table(tmp_path / "b.csv", [*FLAGS, (4, "sum", 0, 0, "")], HEADER))
    with pytest.raises(SurestepError, match=r"val\.csv has a 0/1 column for each label, but none for spam"):
        val = table(tmp_path / "val.csv", [(9, "sum", 1, 0)], HEADER[:-1])
        build(table(tmp_path / "c.csv", FLAGS, HEADER), val_data=str(val))


# Lists that are left out


@pytest.mark.parametrize(
    ("key", "more", "options"),
    [("labels", {}, {}), ("labels", {"score": 0.5}, {}), ("tags", {}, {}), ("kinds", {}, {"label_column": "kinds"})],
)
def test_a_record_may_leave_out_an_empty_list(tmp_path, build, key, more, options):
    records = [{"text": "film"}, {"text": "good", key: ["b", "a"]}, {"text": "sum"}, {"text": "bad", key: ["b"]}]
    task = build(jsonl(tmp_path / "a.jsonl", [record | more for record in records]), **options)
    assert targets(task) == [[0, 0], [1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("first", "second"),
    [({"label": "a"}, {}), ({"labels": [0, 1]}, {}), ({"labels": ["a"]}, {"lables": ["b"]})],
)
def test_any_other_missing_label_is_refused(tmp_path, build, first, second):
    (data := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": "good"} | row) for row in (first, second)))
    with pytest.raises(SurestepError, match="line 2"):
        build(data)
