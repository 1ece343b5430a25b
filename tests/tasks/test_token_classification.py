"""`token_classification` and its CoNLL files, beside transformers and seqeval."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics

import tiny_tasks
from command_lines import jsonl, read, refused, surestep, table
from surestep import SurestepError
from surestep.tasks.models.heads import LabelMap
from surestep.tasks.readers.records import DataWarnings
from surestep.tasks.readers.source import DataSource
from surestep.tasks.token_classification.data import TAGGING_COLUMNS, TaggingReader
from surestep.tasks.token_classification.tags import TagSet
from tiny_tasks import NO_DROPOUT, figures, predicted, tagged, train, trainer

NAMES = ["O", *(f"{letter}-{kind}" for kind in ("a", "b-c") for letter in "BIES")]


def by_seqeval(true, guessed):
    scores = {"precision": metrics.precision_score, "recall": metrics.recall_score, "f1": metrics.f1_score}
    found = {name: score(true, guessed, zero_division=0) for name, score in scores.items()}
    return found | {"accuracy": metrics.accuracy_score(true, guessed)}


@given(st.lists(st.lists(st.tuples(*[st.integers(0, 8)] * 2), min_size=1, max_size=8), min_size=1, max_size=6))
def test_entity_figures_are_seqevals(sentences):
    guessed, true = ([[NAMES[pair[side]] for pair in each] for each in sentences] for side in (0, 1))
    found = TagSet(LabelMap(NAMES, NAMES)).compute_metrics([tuple(torch.tensor(each).T) for each in sentences])
    assert found == pytest.approx(by_seqeval(true, guessed))


def test_bilou_tags_spell_the_same_entities():
    names = ["O", "B-a", "I-a", "L-a", "U-a"]
    found = TagSet(LabelMap(names, names)).compute_metrics(
        [(torch.tensor([4, 4, 1, 3, 0]), torch.tensor([4, 4, 1, 2, 3]))]
    )
    assert found["precision"] == found["recall"] == 2 / 3


SENTENCES = [(["#", "New", '"'], ["O", "B-LOC", "O"]), (["#tag", "1"], ["B-X", "O"])]
FILES = {
    "tabs.conll": '#\tO\nNew\tB-LOC\n"\tO\n\t\n#tag\tB-X\n1\tO',
    "2003.txt": '-DOCSTART- -X- -X- O\n\n# # I-NP O\nNew NN I-NP B-LOC\n" " O O\n\n\n#tag NN O B-X\n1 CD O O\n\n',
    "windows.iob2": '\ufeff# id = 1\r\n#\tO\r\nNew\tB-LOC \r\n"\tO\r\n\r\n# id 2\tdomain=x\r\n#tag\tB-X\r\n1\tO\r\n',
    "header.tsv": 'Word\tTag\n#\tO\nNew\tB-LOC\n"\tO\n\n#tag\tB-X\n1\tO\n',
    "excel.tsv": 'Word\tTag\tNote\n#\tO\ta\nNew\tB-LOC\tb\n""""\tO\tc\n\t\t\n#tag\tB-X\td\n1\tO\te\n',
    "quoted.tsv": '"#"\t"O"\n"New"\t"B-LOC"\n""""\t"O"\n\n"#tag"\t"B-X"\n"1"\t"O"\n',
    "first.bio": 'O\t#\nB-LOC\tNew\nO\t"\n\nB-X\t#tag\nO\t1\n',
    "counted": '1\t#\tO\n2\tNew\tB-LOC\n3\t"\tO\n\n1\t#tag\tB-X\n2\t1\tO\n',
    "python.csv": """tokens,ner_tags\n"['#', 'New', '""']","['O', 'B-LOC', 'O']"\n"['#tag', '1']","['B-X', 'O']"\n""",
    "numpy.csv": """tokens,tags\n"['#' 'New'\n '""']",['O' 'B-LOC' 'O']\n['#tag' '1'],['B-X' 'O']\n""",
    "spaced.tsv": 'sentence\tlabels\n# New "\tO B-LOC O\n#tag 1\tB-X O\n',
    "a.conllu": "# text = x\n"
    + "\n".join(
        "\t".join([*line.split(), *"______"]) if line else ""
        for line in ["1 # _ O", '2-3 New" _ _', "2 New _ B-LOC", '3 " _ O', "", "1 #tag _ B-X", "2 1 _ O"]
    ),
}


def sentences_in(path):
    return [
        TaggingReader(None, None)(record, DataWarnings())
        for record in DataSource(str(path), "train_data", TAGGING_COLUMNS)
    ]


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_have_them(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert sentences_in(tmp_path / name) == SENTENCES


@pytest.mark.parametrize(
    ("name", "text_column", "label_column"),
    [
        ("tabs.conll", "1", "2"),
        ("2003.txt", "1", "4"),
        ("first.bio", "2", "1"),
        ("counted", "2", "3"),
        ("a.conllu", "2", "4"),
    ],
)
def test_every_column_of_a_file_without_a_header_goes_by_its_number(tmp_path, name, text_column, label_column):
    (tmp_path / name).write_bytes(FILES[name].encode())
    source = DataSource(str(tmp_path / name), "train_data", TAGGING_COLUMNS)
    assert [TaggingReader(text_column, label_column)(record, DataWarnings()) for record in source] == SENTENCES
    for number in ("0", "11"):
        with pytest.raises(SurestepError, match=f'label_column is "{number}", but the columns are'):
            TaggingReader(text_column, number)(source.first_record, DataWarnings())


def test_tags_that_datasets_stores_as_numbers_get_their_names(tmp_path):
    import datasets

    names = ["O", "B-LOC", "B-X"]
    rows = [{"tokens": words, "ner_tags": list(map(names.index, tags)), "pos_tags": [0]} for words, tags in SENTENCES]
    made = datasets.Dataset.from_list(rows).cast_column("ner_tags", datasets.Sequence(datasets.ClassLabel(names=names)))
    made.to_parquet(tmp_path / "a.parquet"), made.save_to_disk(str(tmp_path / "saved"))
    assert sentences_in(tmp_path / "a.parquet") == sentences_in(tmp_path / "saved") == SENTENCES


def test_a_line_that_lacks_a_column_is_named(tmp_path):
    (path := tmp_path / "a.conll").write_text("a O\nb O\nNew York B-LOC\nc O\n")
    with pytest.raises(SurestepError, match=r"line 3: 'New York B-LOC' has 3 columns"):
        read(path, TAGGING_COLUMNS)


def tagger(tiny_models, data, work_dir):
    return [
        "--task",
        "token_classification",
        "--model",
        tiny_models / "bert",
        "--train_data",
        data,
        "--work_dir",
        work_dir,
    ]


def first_pieces(encoding, row):
    words = encoding.word_ids(row)
    return {word: words.index(word) for word in words if word is not None}


def test_loss_and_gradient_are_the_models_own_on_first_pieces(tmp_path, tiny_models):
    records = tagged(7)
    flags = tagger(tiny_models, jsonl(tmp_path / "a.jsonl", records), tmp_path / "run")
    made = trainer(*flags, "--val_share", 0, *NO_DROPOUT, *tiny_tasks.one_sgd_step(7))
    model = tiny_tasks.plain_copy(made)
    batch = made.tokenizer(
        [each["tokens"] for each in records], is_split_into_words=True, padding=True, return_tensors="pt"
    )
    labels = torch.full_like(batch.input_ids, -100)
    for row, record in enumerate(records):
        for word, at in first_pieces(batch, row).items():
            labels[row, at] = model.config.label2id[record["ner_tags"][word]]
    assert (labels >= 0).sum() < batch.attention_mask.sum() - 2 * len(records)
    tiny_tasks.assert_step_is_that_of(made, model, model(**batch, labels=labels).loss)


def test_the_metrics_are_seqevals_on_what_the_export_predicts(tmp_path, tiny_models, said):
    from transformers import pipeline

    records = tagged(24)
    flags = tagger(tiny_models, jsonl(tmp_path / "a.jsonl", records), tmp_path / "run")
    flags += ["--test_data", test := jsonl(tmp_path / "t.jsonl", records), "--monitor", "f1", "--keep_overlap"]
    train(*flags, "--max_steps", 30, "--lr", 0.02)

    tag, guessed = pipeline("token-classification", str(tmp_path / "run/best")), []
    for record in records:
        batch = tag.tokenizer(record["tokens"], is_split_into_words=True, return_tensors="pt")
        numbers, firsts = tag.model(**batch).logits[0].argmax(-1).tolist(), first_pieces(batch, 0)
        words = range(len(record["tokens"]))
        guessed.append([tag.model.config.id2label[numbers[firsts[at]]] for at in words])
    expected = by_seqeval([each["ner_tags"] for each in records], guessed)
    assert {key: figures(tmp_path / "run/best")[f"test/{key}"] for key in expected} == pytest.approx(expected)
    assert expected["f1"] > 0.3
    assert [row["prediction"] for row in predicted(tmp_path / "run", test)] == guessed
    assert tag("two Zanzibar")[0]["entity"] == "B-LOC"

    # The same tags by other numbers keep their meaning.
    order = sorted(tag.model.config.label2id, reverse=True)
    numbered = jsonl(
        tmp_path / "n.jsonl", [each | {"ner_tags": list(map(order.index, each["ner_tags"]))} for each in records]
    )
    (tmp_path / "run/best/surestep.json").unlink()  # As in a model from the Hub.
    flags = ["--task", "token_classification", "--model", tmp_path / "run/best"]
    for more in ([], ["--train_data", numbered, "--keep_overlap"]):
        surestep(
            *flags, "--val_data", numbered, "--eval_only", "--model_kwargs", {"id2label": dict(enumerate(order))}, *more
        )
        assert json.loads(said[-1])["eval/f1"] == pytest.approx(expected["f1"])
    (text := tmp_path / "new.txt").write_text("User is bad\ntwo good film\n")
    with refused("For one sentence per line"):
        surestep(*flags, "--predict", text)
    with refused("was trained on single words"):
        surestep(*flags, "--task", "classification", "--predict", text)


def test_tags_that_would_be_misread_are_refused_or_named(tmp_path, tiny_models, said):
    flags = [*tagger(tiny_models, tmp_path / "a.jsonl", tmp_path / "run"), "--dry_run", "--batch_size", 2]
    flags += ["--keep_overlap"]
    for record, message in (
        ({"tokens": ["a", "b"], "ner_tags": ["O"]}, 'line 9: "tokens" has 2 words, but "ner_tags" has 1'),
        ({"tokens": ["a"], "ner_tags": [-100]}, "line 9: this sentence has the tag -100"),
        ({"tokens": ["a"], "ner_tags": ["0"]}, 'line 9: this sentence has the tag "0".*Did you mean "O"'),
    ):
        jsonl(tmp_path / "a.jsonl", [*tagged(8), record])
        with refused(message):
            surestep(*flags)
    jsonl(tmp_path / "a.jsonl", [{"tokens": ["a", "b"], "ner_tags": [0, 1]}] * 4)
    surestep(*flags)
    assert sum("count single words instead of entities" in each for each in said) == 1
    surestep(*flags, "--model_kwargs", "{id2label: {0: O, 1: B-PER}}")
    assert sum("count single words instead of entities" in each for each in said) == 1 and "⟦B-PER⟧" in said[-1]
    by_word = table(tmp_path / "b.csv", [("New", "B-LOC"), ("is", "O")] * 2, ("Word", "Tag"))
    with refused("has one word"):
        surestep(
            *flags, "--train_data", "none", "--train_data", by_word, "--text_column", "Word", "--label_column", "Tag"
        )
