"""Several sets on the command line, each in its own format."""

import json

import pytest

import toys
from command_lines import ROWS, SMALL, classify, jsonl, refused, sums, surestep, table
from launching import Job
from surestep.cli.flags import parse
from surestep.tasks.text.sources import name_sets

pytestmark = pytest.mark.slow


@pytest.fixture
def files(tmp_path):
    (tmp_path / "story.txt").write_text("".join(f"{number} is «{number * number}».\n" for number in range(150)))
    pairs = [(f"Say {number}", f"{number}!") for number in range(20)]
    return [
        jsonl(tmp_path / "sums.jsonl", [{"text": each["answer"]} for each in sums(40)]),
        table(tmp_path / "faq.csv", pairs, ("question", "answer")),
        tmp_path / "story.txt",
    ]


def test_the_dry_run_shows_each_set_in_its_own_format(tmp_path, tiny_models, files, said):
    surestep(*SMALL, "--model", tiny_models / "gpt", "--train_data", *files, "--train_weights", 2, 1, 1, "--dry_run")
    shown = dict(message.strip().split(":\n", 1) for message in said if "An example of" in message)
    assert list(shown) == [f"An example of {name}" for name in ("sums", "faq", "story")]
    assert shown["An example of faq"] == "Say 0\n⟦0!<eos>⟧"
    (banner,) = [message for message in said if "passes over" in message]
    assert "sums: 50.0% of the examples" in banner and "0.44 passes over 18" in banner


def test_each_set_is_scored_on_the_part_that_it_would_hold_out_alone(tmp_path, tiny_models, files):
    flags = [*SMALL, "--model", tiny_models / "gpt", "--eval_on_start", "--sample_tokens", 0, "--max_steps", 1]
    surestep(*flags, "--train_data", *files, "--train_weights", 2, 1, 1, "--packing", "--work_dir", tmp_path / "mix")
    alone = []
    for file in files:
        surestep(*flags, "--train_data", file, "--work_dir", tmp_path / file.stem)
        alone.append(toys.column(tmp_path / file.stem, "eval/loss")[0][1])
        assert toys.column(tmp_path / "mix", f"eval/{file.stem}/loss")[0][1] == pytest.approx(alone[-1], abs=1e-6)
    assert toys.column(tmp_path / "mix", "eval/loss")[0][1] == pytest.approx((alone[0] + sum(alone)) / 4)


@pytest.mark.parametrize("more", [[], ["--streaming", "--shuffle_buffer", 7]], ids=["stored", "streamed"])
def test_a_killed_mix_ends_with_the_same_bits(tmp_path, files, more):
    flags = [*SMALL, "--train_data", *files, "--train_weights", 1, 3, 1, "--max_steps", 40, "--save_step", 3, *more]
    flags += ["--sample_tokens", 0, "--log_step", 1, "--dropout", 0.1]
    surestep(*flags, "--work_dir", tmp_path / "unbroken")
    with Job(1, *flags, "--work_dir", tmp_path / "killed") as job:
        job.wait_for(lambda: "step 20/40" in job.output)
    assert not (tmp_path / "killed/final").exists()
    surestep(*flags, "--work_dir", tmp_path / "killed")
    toys.assert_same(tmp_path / "unbroken", tmp_path / "killed")


def test_a_classifier_gets_the_labels_of_all_sets_and_columns_of_each(tmp_path, tiny_models):
    first = table(tmp_path / "first.csv", ROWS[:40], ("Body", "Category"))
    second = jsonl(tmp_path / "second.jsonl", [{"text": text, "label": label} for text, label in ROWS[20:]])
    classify(tiny_models, tmp_path / "run", "--train_data", first, second, "--text_column", "body", "--max_steps", 2)
    labels = json.loads((tmp_path / "run/final/config.json").read_text())["id2label"]
    assert list(labels.values()) == ["007", "<b>7</b>", "NA"]
    last = toys.status(tmp_path / "run")["last"]
    assert last["eval/accuracy"] == pytest.approx((last["eval/first/accuracy"] + last["eval/second/accuracy"]) / 2)


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["a.jsonl", "x/b.csv.gz"], ["a", "b"]),
        (["gsm8k/train.jsonl", "news/*.txt"], ["gsm8k", "news"]),
        (["de/faq.csv", "fr/faq.csv"], ["de_faq", "fr_faq"]),
        (["one=a.jsonl", "two=b.csv"], ["one", "two"]),
        (["a.jsonl"], [""]),
    ],
)
def test_what_the_sets_are_called(words, names):
    assert list(name_sets(parse(["--train_data", *words]).task_options["train_data"], "train_data")) == names


@pytest.mark.parametrize(
    ("count", "flags", "message"),
    [
        (3, ["--train_weights", 1, 2], "the datasets are sums, faq, story. Give one number for each"),
        (1, ["--train_weights", 1, 2], "train_data is not several datasets"),
        (2, ["--train_weights", "sums=1", "faqs=2"], 'Did you mean "faq"'),
        (1, ["--train_weights", 0], "train_data is not several datasets"),
        (0, ["a=one.csv", "a=two.csv"], "has a name twice"),
        (0, ["a=one.csv", "two.csv"], "give a name to all of them or to none"),
        (0, ["{a: [one.csv, two.csv]}"], "one file, folder or glob for each name"),
        (2, ["--streaming"], "Give --train_weights"),
    ],
)
def test_weights_that_do_not_fit_are_refused(files, count, flags, message):
    with refused(message):
        surestep(*SMALL, "--train_data", *files[:count], *flags, "--dry_run")


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (
            ["sums.jsonl", "faq.csv", "--train_weights", 1, 0, "--val_share", 0],
            "20 left out since their weight in train_weights is 0",
        ),
        (["sums.jsonl", "--streaming", "--val_share", 0.2], "val_share is not used"),
    ],
)
def test_what_would_pass_unnoticed_is_named(tmp_path, monkeypatch, files, said, flags, warning):
    monkeypatch.chdir(tmp_path)
    surestep(*SMALL, "--train_data", *flags, "--dry_run")
    assert sum(warning in message for message in said) == 1
