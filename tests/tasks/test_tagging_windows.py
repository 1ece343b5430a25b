"""A tagger's long sentences are covered by windows, and a tag lands on its word whatever blanks stand around it."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from command_lines import jsonl, surestep
from surestep.tasks.models.heads import LabelMap
from surestep.tasks.token_classification.data import (
    Sentence,
    TaggingCollator,
    TaggingEncoder,
    TaggingReader,
    join_windows,
    predict_tags,
)
from surestep.tasks.token_classification.tags import TagSet
from tiny_tasks import figures, predicted, tagged, train

NAMES = [f"tag{number}" for number in range(60)]
TAGS = TagSet(LabelMap(NAMES, NAMES))


def roberta_like():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        ["in Oslo"], trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    )
    backend.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="</s>")


TOKENIZER = roberta_like()


def encode(words, max_length):
    """Return the batch of a sentence in which each word's tag is its index."""
    encoder = TaggingEncoder(TOKENIZER, TaggingReader(None, None), TAGS, max_length)
    (encoded,) = encoder.encode_sentences([Sentence(words, list(range(len(words))))])
    return TaggingCollator(TOKENIZER, TAGS)(encoded.examples)


@pytest.mark.parametrize(
    "words", [["in", " ", "Oslo"], ["in", "", "Oslo"], ["in ", "Oslo"], ["in", " Oslo"], [" ", "\n", "  ", "Oslo"]]
)
def test_a_tag_lands_on_its_word_and_not_on_a_blank(words):
    batch = encode(words, 50)
    assert batch["input_ids"][0].tolist() == TOKENIZER(" ".join(words)).input_ids
    assert TOKENIZER.convert_ids_to_tokens(batch["input_ids"][batch["labels"] == len(words) - 1]) == ["ĠOslo"]


@given(st.lists(st.sampled_from(["in", "Oslo", "ab", "x" * 30, ""]), min_size=1, max_size=60), st.integers(3, 40))
def test_each_word_is_in_one_window_with_context_on_both_sides(words, max_length):
    whole, batch = encode(words, 10_000), encode(words, max_length)
    text = whole["input_ids"][0, 1:-1].tolist()
    positions = {tag: position for position, tag in enumerate(whole["labels"][0, 1:].tolist()) if tag >= 0}
    assert batch["input_ids"].shape[1] == min(max_length, len(text) + 2)
    assert batch["labels"][batch["labels"] >= 0].tolist() == list(positions)

    context = (max_length - 2) // 4
    for ids, labels in zip(batch["input_ids"].tolist(), batch["labels"][:, 1:].tolist(), strict=True):
        assert (ids[0], ids[-1]) == (0, 1)
        for before, tag in enumerate(labels):
            if tag >= 0:
                start = positions[tag] - before
                assert ids[1:-1] == text[start : start + len(ids) - 2]
                assert before >= context or start == 0
                assert len(ids) - 3 - before >= context or start + len(ids) - 2 == len(text)

    # A model that is right at every first token is right for every word that has one.
    logits = torch.nn.functional.one_hot(batch["labels"].clamp(min=0), len(NAMES))
    ((guessed, true),) = join_windows(predict_tags(type("Output", (), {"logits": logits}), batch))
    assert true.tolist() == list(range(len(words)))
    assert guessed.tolist() == [index if index in positions else -1 for index in range(len(words))]


def document(first, count):
    """Return the sentences from `first` on as one record, which ends with an entity that is longer than a window."""
    parts = tagged(first + count)[first:]
    words = [word for part in parts for word in part["tokens"]] + ["Assistant"] + ["film"] * 20
    return {
        "tokens": words,
        "ner_tags": [tag for part in parts for tag in part["ner_tags"]] + ["B-PER"] + ["I-PER"] * 20,
    }


def test_long_sentences_are_trained_scored_and_predicted_whole(tmp_path, tiny_models, said):
    records = [document(1, 190), *tagged(3), document(2, 5)]
    assert len(records[0]["tokens"]) > 800
    data = jsonl(tmp_path / "a.jsonl", [document(0, 12), document(3, 12)])
    test = jsonl(tmp_path / "t.jsonl", records)
    flags = ["--task", "token_classification", "--max_length", 16, "--test_data", test]
    run = ["--model", tiny_models / "bert", "--train_data", data, "--val_share", 0, "--work_dir", tmp_path / "run"]
    train(*flags, *run, "--max_steps", 10, "--lr", 0.02)

    true = [record["ner_tags"] for record in records]
    guessed = [row["prediction"] for row in predicted(tmp_path / "run", test)]
    expected = {"test/f1": metrics.f1_score(true, guessed), "test/accuracy": metrics.accuracy_score(true, guessed)}
    assert 0.3 < expected["test/f1"] < 1
    assert guessed[0][-20:] == ["I-PER"] * 20
    assert {key: figures(tmp_path / "run/final")[key] for key in expected} == pytest.approx(expected)
    for size in (1, 7):
        surestep(*flags, "--model", tmp_path / "run/final", "--eval_only", "--eval_batch_size", size)
        assert {key: json.loads(said[-1])[key] for key in expected} == pytest.approx(expected)
