"""Every record is trained on, scored or left out for a reason, and no input is both trained on and scored."""

import json
import random
import re
from collections import Counter

import numpy as np
import pytest

import tiny_tasks
import toys
from command_lines import SMALL, jsonl, refused, sums, surestep, table
from surestep.cli.task_function import find_task
from surestep.errors import SurestepError
from surestep.extension import named_sets
from surestep.tasks.text.splits import choose_held_out, hold_out_last, hold_out_stratified

RECORD_OF = {
    "classification": lambda text, answer: {"text": text, "label": "ab"[answer % 2]},
    "token_classification": lambda text, answer: {
        "tokens": text.split(),
        "tags": ["B-X", *["O"] * (len(text.split()) - 1)],
    },
    "seq2seq": lambda text, answer: {"source": text, "target": f"it is {answer}"},
    "causal_lm": lambda text, answer: {"prompt": text, "completion": f" it is {answer}"},
    "preference": lambda text, answer: {"prompt": text, "chosen": f" it is {answer}", "rejected": " no"},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_models):
    t5 = tiny_tasks.encoder_decoder(tmp_path_factory.mktemp("t5"))
    bert, gpt = tiny_models / "bert", tiny_models / "gpt"
    return {"classification": bert, "token_classification": bert, "seq2seq": t5, "causal_lm": gpt, "preference": gpt}


def places(datasets, tokenizer):
    """The file and line of each record that the datasets have an example of."""
    found = set()
    for dataset in named_sets(datasets).values():
        for index in range(len(dataset)):
            row = dataset[index]
            found |= {example.origin(tokenizer) for example in (row if isinstance(row, list) else [row])}
    return found


def shown_counts(summary):
    """The numbers in a ledger's lines, by option and use."""
    counts = Counter()
    for option, total, parts in re.findall(r"(\w+_data): (\d+) records = ([^;\n]+)", summary):
        counts[option, "read"] = int(total)
        for number, use in re.findall(r"(?:^|\+ )(\d+) (\w+ ?\w*)", parts):
            counts[option, use.strip()] += int(number)
    return counts


@pytest.mark.parametrize("seed", range(60))
def test_the_ledger_adds_up_for_any_files_and_options(tmp_path, models, seed):
    draw = random.Random(seed)
    task = list(RECORD_OF)[seed % len(RECORD_OF)]
    is_language_model = task in ("causal_lm", "preference")
    input_at, too_long = {}, set()

    def write(name, count, inputs):
        path, records = tmp_path / f"{name}.jsonl", []
        for line in range(1, count + 1):
            number = input_at[f"{path} line {line}"] = draw.choice(inputs)
            text = draw.choice(["film {}", "Film {}", "film  {}"]).format(number)
            if is_language_model and line == 7 and draw.random() < 0.5:
                input_at[f"{path} line {line}"], text = name, name + " bad film" * 20
                too_long.add(f"{path} line {line}")
            records.append(RECORD_OF[task](text, line))
        return str(jsonl(path, records))

    variety = draw.choice([40, 100, 1000])
    train_files = [write(f"train{index}", draw.randint(25, 60), range(variety)) for index in range(draw.choice([1, 2]))]
    options = {
        "train_data": train_files if len(train_files) > 1 else train_files[0],
        "val_share": draw.choice([0, 0.1, 0.3]),
        "keep_overlap": draw.random() < 0.25,
        "max_length": 30,
    }
    for option in ("val_data", "test_data"):
        if draw.random() < 0.5:
            options[option] = write(option, draw.randint(1, 12), range(variety // 2, 2 * variety))
    if task == "causal_lm":
        options["packing"] = draw.random() < 0.5
    made = find_task(task)(model=str(models[task]), **options)

    trained, val, test = (
        places(data, made.tokenizer) for data in (made.train_dataset, made.val_dataset, made.test_dataset)
    )
    read = {
        option: {place for place in input_at if f"{tmp_path}/{option}" in place} for option in ("train", "val", "test")
    }
    held_out = val & read["train"]
    assert val - held_out == read["val"] and test == read["test"] and not trained & held_out
    assert bool(held_out) == bool(options["val_share"] and not read["val"])

    scored_inputs = set() if options["keep_overlap"] else {input_at[place] for place in val | test}
    assert not scored_inputs & {input_at[place] for place in trained}
    left_out = read["train"] - trained - held_out
    assert all(input_at[place] in scored_inputs or place in too_long for place in left_out)
    expected = {
        ("train_data", "read"): len(read["train"]),
        ("train_data", "trained on"): len(trained),
        ("train_data", "held out"): len(held_out),
        ("train_data", "left out"): len(left_out),
        **{(f"{name}_data", use): len(read[name]) for name in ("val", "test") for use in ("read", "evaluated")},
    }
    assert +shown_counts(made.train_dataset.records_summary) == +Counter(expected)


def test_rows_that_come_twice_do_not_inflate_the_accuracy(tmp_path, tiny_models):
    """A nearest-neighbour model stands for one that has memorized its training set. The labels are random."""
    draw = random.Random(0)
    words = ["good", "bad", "film", "sum", "two", "is"]
    texts = list(dict.fromkeys(" ".join(draw.choices(words, k=8)) for _ in range(200)))
    data = table(tmp_path / "rows.csv", [(text, draw.choice("ab")) for text in texts] * 2)

    def accuracy(**options):
        made = find_task("classification")(str(tiny_models / "bert"), str(data), val_share=0.25, **options)
        memory = {
            example.ids.tobytes(): example.task_value for example in map(made.train_dataset.__getitem__, range(300))
        }
        val = list(map(made.val_dataset.__getitem__, range(100)))
        assert (len(made.train_dataset), len(made.val_dataset)) == (300, 100)
        return np.mean([memory.get(example.ids.tobytes(), 0) == example.task_value for example in val])

    assert 0.45 < accuracy() < 0.55 and accuracy(keep_overlap=True) > 0.8


@pytest.mark.parametrize("rule", [hold_out_last, hold_out_stratified])
def test_an_input_that_would_fill_the_validation_set_stays_in_training(rule):
    for position in range(0, 70, 3):
        keys = np.insert(np.arange(70), position, np.full(30, -1))
        held_out = choose_held_out(keys, np.zeros(100, int), np.ones(100, int), rule, 0.1, "rows")
        assert len(held_out) == 7 and -1 not in keys[held_out]


def test_no_chat_is_both_trained_on_and_held_out(tmp_path, tiny_models):
    (template := tmp_path / "forgets.jinja").write_text("{% for m in messages[-2:] %}{{ m.content }}<eos>{% endfor %}")
    turns = [[("user", f"Say {i}"), ("assistant", "Hi"), ("user", "Again"), ("assistant", "Hi!")] for i in range(5)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    data = jsonl(tmp_path / "chats.jsonl", chats)
    made = find_task("causal_lm")(str(data), model=str(tiny_models / "gpt"), chat_template=str(template))
    assert (len(made.train_dataset), len(made.val_dataset)) == (8, 2)


@pytest.mark.parametrize("prompts", [["Tell a joke."], ["Tell a joke.", "Write a poem."]])
def test_a_prompt_that_asks_for_any_answer_is_split_by_its_answers(tmp_path, tiny_models, prompts):
    records = [{"prompt": prompts[i % len(prompts)], "completion": f" It is {i}."} for i in range(50)]
    data = {
        "train_data": jsonl(tmp_path / "a.jsonl", records * 2),
        "test_data": jsonl(tmp_path / "b.jsonl", records[:10]),
    }
    made = find_task("causal_lm")(model=str(tiny_models / "gpt"), **{name: str(path) for name, path in data.items()})
    assert "100 records = 72 trained on + 8 held out + 20 left out" in made.train_dataset.records_summary


def test_a_prompt_with_its_completion_equals_the_same_chat(tmp_path, tiny_models):
    chat = [{"role": "user", "content": sums(9)[3]["question"]}, {"role": "assistant", "content": "Twelve."}]
    files = jsonl(tmp_path / "a.jsonl", sums(9)), jsonl(tmp_path / "b.jsonl", [{"messages": chat}])
    made = find_task("causal_lm")(*map(str, files), model=str(tiny_models / "gpt"))
    assert f"{files[0]} line 4" not in places(made.train_dataset, made.tokenizer) and len(made.train_dataset) == 8


def test_documents_that_are_scored_are_cut_out_of_running_text(tmp_path):
    for folder, names in (("docs", "abcad"), ("scored", "b")):
        (tmp_path / folder).mkdir()
        for index, name in enumerate(names):
            (tmp_path / folder / f"{index}.txt").write_text(name * (10 if name == "d" else 50))
    made = find_task("causal_lm")(
        str(tmp_path / "docs"), test_data=str(tmp_path / "scored"), val_share=0.2, max_length=16
    )

    def predicted(blocks):
        ids = np.concatenate([blocks[index].ids[1:] for index in range(len(blocks))])
        return made.tokenizer.decode(ids, skip_special_tokens=True)

    # The validation part begins inside the second copy of "a", so the first copy is left out.
    assert predicted(made.train_dataset) == "c" * 50 + "a" * 28 and predicted(made.val_dataset) == "a" * 21 + "d" * 10
    assert (
        "214 tokens of running text = 80 trained on + 33 held out + 101 left out" in made.train_dataset.records_summary
    )


def test_a_stream_leaves_out_what_is_scored(tmp_path, tiny_models, said):
    files = jsonl(tmp_path / "a.jsonl", sums(20)), jsonl(tmp_path / "b.jsonl", sums(30)[15:])
    made = find_task("causal_lm")(*map(str, files), model=str(tiny_models / "gpt"), streaming=True)
    origins = {example.origin(made.tokenizer) for example in made.train_dataset}
    assert origins == {f"{files[0]} line {line}" for line in range(1, 16)}
    assert any("20 streamed records (15 trained on + 5 left out" in message for message in said)


def test_a_stream_whose_first_answers_are_too_long_is_refused(tmp_path):
    with pytest.raises(SurestepError, match=r"20 of the 20 records of the start of .* an answer that lies beyond"):
        find_task("causal_lm")(str(jsonl(tmp_path / "a.jsonl", sums(20))), streaming=True, max_length=3)


def test_one_file_as_both_needs_the_option(tmp_path, tiny_models):
    data, copy = (str(jsonl(tmp_path / name, sums(9))) for name in ("a.jsonl", "b.jsonl"))
    build = find_task("causal_lm")
    with pytest.raises(SurestepError, match=r"a.jsonl is in train_data .* and in test_data .* --keep_overlap"):
        build(data, test_data=data, model="no/such-model")
    with pytest.raises(
        SurestepError, match=r"Nothing of .*a.jsonl would be trained on: 9 records = 9 left .*keep_overlap"
    ):
        build(data, copy, model=str(tiny_models / "gpt"))
    assert len(build(data, data, model=str(tiny_models / "gpt"), keep_overlap=True).train_dataset) == 9


def test_the_banner_the_dry_run_and_the_model_card_show_the_ledger(tmp_path, said):
    flags = [*SMALL, "--max_length", 64, "--work_dir", tmp_path / "run", "--sample_tokens", 0]
    flags += [
        "--train_data",
        jsonl(tmp_path / "a.jsonl", sums(24)),
        "--test_data",
        jsonl(tmp_path / "b.jsonl", sums(4)),
    ]
    line = "train_data: 24 records = 18 trained on + 2 held out + 4 left out since the same input is evaluated"
    for more in (["--dry_run"], []):
        said.clear()
        surestep(*flags, *more)
        assert sum(line in message and "test_data: 4 records = 4 evaluated" in message for message in said) == 1
    assert line in (tmp_path / "run/final/README.md").read_text()


def test_a_test_set_that_comes_later_is_scored_without_what_was_trained_on(tmp_path, said):
    flags = [*SMALL, "--max_length", 64, "--work_dir", tmp_path / "run", "--sample_tokens", 0, "--val_share", 0]
    flags += ["--train_data", jsonl(tmp_path / "a.jsonl", sums(20))]
    surestep(*flags, "--val_data", jsonl(tmp_path / "val.jsonl", sums(2)))

    def test_loss(records, *more):
        surestep(*flags, "--test_data", jsonl(tmp_path / "test.jsonl", records), "--eval_only", *more)
        return json.loads(said[-1])["test/loss"]

    unseen = sums(2) + sums(25)[20:]
    assert test_loss(sums(25)) == test_loss(unseen) != test_loss(sums(25), "--keep_overlap")
    assert any("25 records = 7 evaluated + 18 left out since the run has trained on" in message for message in said)
    with refused("Nothing of .*test.jsonl would be evaluated"):
        test_loss(sums(20)[2:])
    surestep(*flags, "--max_steps", 6)  # The training set stays the same without the validation file.
    assert toys.status(tmp_path / "run")["step"] == 6


@pytest.mark.parametrize("where", ["run", "run/final", "run/epoch_1"])
def test_an_evaluation_by_path_or_with_keep_overlap_has_the_runs_own_split(tmp_path, said, where):
    flags = [
        *SMALL,
        "--max_length",
        64,
        "--sample_tokens",
        0,
        "--train_data",
        jsonl(tmp_path / "a.jsonl", sums(20) * 2),
    ]
    surestep(*flags, "--work_dir", tmp_path / "run", "--test_data", jsonl(tmp_path / "test.jsonl", sums(20)[17:]))
    logged = toys.status(tmp_path / "run")["last"]["eval/loss"]
    flags += ["--test_data", jsonl(tmp_path / "later.jsonl", sums(21)), "--eval_only", tmp_path / where]
    for more, scored in (([], "6 evaluated + 15 left out"), (["--keep_overlap"], "21 evaluated")):
        said.clear()
        surestep(*flags, *more)
        assert json.loads(said[-1])["eval/loss"] == pytest.approx(logged)
        assert any(f"test_data: 21 records = {scored}" in message for message in said)


def test_one_book_among_short_texts_is_not_held_out(tmp_path):
    texts = [{"text": f"Text {number}."} for number in range(20)] + [{"text": "A long book. " * 50}]
    made = find_task("causal_lm")(str(jsonl(tmp_path / "a.jsonl", texts)), max_length=16)
    assert len(made.val_dataset) == 2 and len(made.train_dataset) > 50


def test_a_set_of_one_input_in_a_mix_holds_out_nothing(tmp_path):
    files = [jsonl(tmp_path / "sums.jsonl", sums(20)), jsonl(tmp_path / "one.jsonl", sums(31)[30:] * 10)]
    made = find_task("causal_lm")(list(map(str, files)))
    assert "30 records = 28 trained on + 2 held out" in made.train_dataset.records_summary


def test_a_stream_resumes_on_the_same_records_whatever_is_scored_then(tmp_path, said):
    flags = [*SMALL, "--max_length", 64, "--sample_tokens", 0, "--lr_scheduler", "constant", "--streaming"]
    flags += ["--train_data", jsonl(tmp_path / "a.jsonl", sums(60)), "--val_data", jsonl(tmp_path / "b.jsonl", sums(5))]
    surestep(*flags, "--work_dir", tmp_path / "straight")
    surestep(*flags, "--work_dir", tmp_path / "run", "--max_steps", 2)
    later = [*flags, "--work_dir", tmp_path / "run", "--test_data", jsonl(tmp_path / "c.jsonl", sums(25))]
    with refused("has 20 inputs that the run did not keep out of its stream"):
        surestep(*later)
    surestep(*later, "--eval_only", "--streaming", "false")
    assert any("test_data: 25 records = 5 evaluated + 20 left out" in message for message in said)
    surestep(*later, "--keep_overlap")
    assert toys.column(tmp_path / "run", "train/loss")[-1][0] == 4
    last, straight = (toys.column(tmp_path / name, "eval/loss")[-1] for name in ("run", "straight"))
    assert last == straight
    with refused("The first 60 records of .* would all be left out"):
        surestep(*flags, "--work_dir", tmp_path / "new", "--test_data", jsonl(tmp_path / "d.jsonl", sums(60)))


def test_what_a_run_has_trained_on_is_never_held_out_later(tmp_path, said):
    data, val = jsonl(tmp_path / "a.jsonl", sums(40)), jsonl(tmp_path / "b.jsonl", sums(45)[40:])
    flags = [*SMALL, "--max_length", 64, "--sample_tokens", 0, "--train_data", data]
    test = ["--test_data", val, "--eval_only"]
    surestep(*flags, "--work_dir", tmp_path / "whole", "--val_data", val)
    surestep(*flags, "--work_dir", tmp_path / "whole", *test)
    assert "test/loss" in json.loads(said[-1]) and "eval/loss" not in json.loads(said[-1])
    with refused("val_share is 0.1, but the run has held out 0 of"):
        surestep("fork", tmp_path / "whole", tmp_path / "fork", "--val_data", "none", "--max_steps", 6)

    surestep(*flags, *(run := ["--work_dir", tmp_path / "run"]))
    with refused("val_share is 0.3, but the run has held out 0.1"):
        surestep(*flags, *run, "--val_share", 0.3, "--eval_only")
    surestep(*flags, *run, "--val_data", val, "--max_steps", 6)
    assert any("examples      36 for training, 5 for validation" in message for message in said)
    jsonl(data, sums(20) + sums(40)[:19:-1])
    surestep(*flags, *run, *test)
    assert "eval/loss" not in json.loads(said[-1])


@pytest.mark.parametrize("form", ["transcript", "sentences", "repeated"])
def test_pairs_of_one_prompt_stay_together_whatever_their_answers_share(tmp_path, tiny_models, form):
    def pair(number, opening):
        question = f"What is the sum of {number} and two?"
        start = f"\n\nHuman: {question}\n\nAssistant:" if form == "transcript" else question
        sides = {"chosen": f"{start} It is {opening}good", "rejected": f"{start} It is {opening}bad"}
        return sides | ({"prompt": question} if form == "repeated" else {})

    data = jsonl(tmp_path / "a.jsonl", [pair(number, opening) for opening in ("", "so ") for number in range(10)])
    made = find_task("preference")(str(tiny_models / "gpt"), str(data))
    assert places(made.val_dataset, made.tokenizer) == {f"{data} line 10", f"{data} line 20"}
