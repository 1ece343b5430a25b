"""Which number and name each class gets."""

import pytest

import toys
from command_lines import ROWS, classify, refused, table
from surestep import SurestepError
from surestep.tasks.models.heads import apply_label_arguments

WORDS, DIGITS = ["card", "refund"], ["0", "2"]


@pytest.mark.parametrize(
    ("names", "given", "in_data", "exported"),
    [
        (WORDS, {"id2label": {0: "refund", 1: "card"}}, ["refund", "card"], ["refund", "card"]),
        (WORDS, {"label2id": {"card": 2, "x": 0, "refund": 1}}, ["x", "refund", "card"], ["x", "refund", "card"]),
        (WORDS, {"num_labels": 2}, WORDS, WORDS),
        (DIGITS, {"num_labels": 3}, ["0", "1", "2"], ["0", "1", "2"]),
        (DIGITS, {"id2label": {"0": "bad", "1": "so", "2": "good"}}, ["0", "1", "2"], ["bad", "so", "good"]),
        (["1", "5"], {"id2label": {0: "one", 1: "five"}}, ["1", "5"], ["one", "five"]),
    ],
)
def test_labels_in_model_kwargs_are_honoured(names, given, in_data, exported):
    assert apply_label_arguments(names, given) == (in_data, exported)


@pytest.mark.parametrize(
    "given",
    [
        {"num_labels": 7},
        {"id2label": {0: "refund", 1: "cards"}},
        {"id2label": {1: "refund", 2: "card"}},
        {"id2label": {0: "refund", 1: "card"}, "label2id": {"card": 0, "refund": 1}},
    ],
)
def test_or_refused(given):
    with pytest.raises(SurestepError, match="model_kwargs"):
        apply_label_arguments(WORDS, given)


def test_the_export_names_what_was_trained_and_another_head_is_warned_of(tmp_path, tiny_models, said):
    from transformers import pipeline

    flags = ["--train_data", table(tmp_path / "a.csv", ROWS[:40]), "--max_steps", 20]
    classify(tiny_models, tmp_path / "run", *flags, "--model_kwargs", "{id2label: {0: NA, 1: '007'}}")
    assert toys.status(tmp_path / "run")["last"]["eval/accuracy"] == 1
    final = tmp_path / "run/final"
    assert [each["label"] for each in pipeline("text-classification", str(final))(["good film", "bad film"])] == [
        "007",
        "NA",
    ]
    assert not any("on other labels" in message for message in said)
    for start in ("--init_from", "--model"):
        classify(
            tiny_models, tmp_path / "b", "--train_data", table(tmp_path / "b.csv", ROWS[20:]), start, final, "--dry_run"
        )
    assert sum("was trained on other labels" in message for message in said) == 2
    with refused("a regression needs a number"):
        classify(tiny_models, tmp_path / "c", *flags, "--model_kwargs", "problem_type=regression")
