"""Records that are longer than a limit are split, scored in full or refused, and lose nothing unnoticed."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import tiny_lms
from command_lines import jsonl, refused, surestep
from surestep.errors import SurestepError
from surestep.tasks.causal_lm import causal_lm
from surestep.tasks.causal_lm.encoder import CausalLMEncoder
from surestep.tasks.causal_lm.formats import CausalLMReader
from surestep.tasks.causal_lm.prompts import PromptEncoder
from surestep.tasks.preference import preference
from surestep.tasks.readers.records import DataWarnings, Record
from surestep.tasks.seq2seq import seq2seq
from surestep.tasks.seq2seq.data import split_example
from surestep.tasks.text import windows
from surestep.tasks.text.examples import Cut, TokenizedExample
from surestep.tasks.text_scores import TextScores
from tiny_tasks import encoder_decoder, figures, predicted, train, trainer

slow = pytest.mark.slow

BOS = 1
READER = CausalLMReader(None, None, None, None)
# Like a reasoning model's template, it shortens earlier answers, so that each answer is an example of its own.
FORGETFUL = tiny_lms.CHATML.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return str(tiny_lms.save(tmp_path_factory.mktemp("llama")))


def encode(values, max_length, truncation="keep_start", template=tiny_lms.CHATML):
    tokenizer = tiny_lms.llama_tokenizer()
    tokenizer.chat_template = template
    return CausalLMEncoder(tokenizer, READER, max_length, truncation).encode([Record("here", values)])[0]


def labels_of(examples):
    return [int(token) for example in examples for token in example.ids[1:][example.loss_mask[1:] > 0]]


def chat(rounds):
    turns = [{"role": "system", "content": "Hi"}]
    for number in range(rounds):
        thought = "hm" * (150 if number == rounds - 3 else number % 4)
        turns.append({"role": "user", "content": f"Q{number}"})
        turns.append({"role": "assistant", "content": f"<think>{thought}</think>A{number}"})
    return {"messages": turns}


@pytest.mark.parametrize("bos_id", [0, None])
def test_windows_have_each_label_once_after_its_own_context(bos_id):
    random = np.random.RandomState(0)
    for _ in range(300):
        size, length = random.randint(2, 60), random.randint(2, 20)
        mask = np.repeat(random.rand(size) < 0.5, random.randint(1, 9))[:size]
        whole = TokenizedExample(np.arange(size), mask)  # Each token is its own position.
        document = TokenizedExample(np.arange(size), np.ones(size, bool))
        scored = windows.windows_for_scoring(whole, length, bos_id)
        splits = [windows.split_document(document, length, bos_id, from_end) for from_end in (False, True)]
        for original, parts in ((whole, scored), (document, splits[0]), (document, splits[1])):
            assert labels_of(parts) == labels_of([original])
            for part in parts:
                assert len(part.ids) <= length and (np.diff(part.ids)[part.loss_mask[1:]] == 1).all()
                assert part.ids[0] == 0 or bos_id is None or length == 2
        assert all(len(part.ids) == min(length, part.ids[-1] + 1) for part in scored)
        assert len(splits[0][0].ids) == len(splits[1][-1].ids) == min(size, length)


@slow
@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("text", {}),
        ("text", {"truncation": "keep_end"}),
        ("input_ids", {"packing": True}),
        ("text", {"streaming": True}),
    ],
)
def test_every_token_of_long_documents_is_trained_on_and_scored_once(tmp_path, llama, column, options):
    tokenizer = tiny_lms.llama_tokenizer()
    texts = [" ".join(map(str, range(first, first + 40))) for first in range(22)]
    ids = [[*tokenizer(text).input_ids, tokenizer.eos_token_id] for text in texts]
    records = [{column: value} for value in (texts if column == "text" else ids)]
    data, val = str(jsonl(tmp_path / "a.jsonl", records[:20])), str(jsonl(tmp_path / "v.jsonl", records[20:]))
    task = causal_lm(model=llama, train_data=data, val_data=val, max_length=16, **options)
    for dataset, documents in ((task.train_dataset, ids[:20]), (task.val_dataset, ids[20:])):
        examples = [example for row in dataset for example in (row if isinstance(row, list) else [row])]
        assert sorted(labels_of(examples)) == sorted(token for document in documents for token in document[1:])
        assert all(example.ids[0] == BOS and len(example.ids) <= 16 for example in examples)


@pytest.mark.parametrize("template", [tiny_lms.CHATML, FORGETFUL])
@pytest.mark.parametrize("rounds", [4, 40])
def test_a_long_chat_is_scored_whole_and_names_the_least_length_that_keeps_it(template, rounds):
    cut, whole = (encode(chat(rounds), length, template=template) for length in (80, 10**6))
    assert cut.cut == Cut.WHOLE_ANSWER and labels_of(cut.eval_examples) == labels_of(whole.examples)
    tokens = [example.ids.tobytes() for example in whole.examples]
    assert all(any(window.ids.tobytes() in text for text in tokens) for window in cut.eval_examples)
    assert encode(chat(rounds), cut.full_length, template=template).cut == Cut.NOTHING
    assert encode(chat(rounds), cut.full_length - 1, template=template).cut == Cut.END_OF_ANSWER


def test_what_a_record_loses_is_reported():
    pair = {"prompt": "0123456789", "completion": "abc"}  # With the start token and a space, the prompt has 12 tokens.
    outcomes = [encode(pair, length) for length in (12, 13, 16)]
    assert [record.cut for record in outcomes] == [Cut.WHOLE_ANSWER, Cut.END_OF_ANSWER, Cut.NOTHING]
    assert [len(record.examples) for record in outcomes] == [0, 1, 1] and outcomes[0].full_length == 16
    kept = encode(pair, 8, "keep_end")
    assert kept.cut == Cut.INPUT and tiny_lms.llama_tokenizer().decode(kept.examples[0].ids) == "<s>789abc</s>"
    unanswered = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "weight": 0}]}
    for values in (unanswered, {"input_ids": [5, 6], "labels": [-100, -100]}):
        assert encode(values, 99).left_out and not encode(values, 99).examples


def test_a_cut_prompt_keeps_its_start_token():
    encoder = CausalLMEncoder(tiny_lms.llama_tokenizer(), READER, 10, "keep_start")
    record = Record("here", {"prompt": "0123456789"})
    (prompt,) = PromptEncoder(encoder, 10, 5, {}).encode_prompts([record], READER, {}, DataWarnings())
    assert encoder.tokenizer.decode(prompt) == "<s>6789"


@slow
@pytest.mark.parametrize(
    ("task", "option", "make"),
    [
        (causal_lm, "max_length", lambda text: {"prompt": text, "completion": "yes"}),
        (preference, "max_length", lambda text: {"prompt": text, "chosen": "yes", "rejected": "no"}),
        (seq2seq, "max_target_length", lambda text: {"source": text[-2:], "target": text * 8}),
    ],
)
def test_the_advised_length_keeps_every_answer(tmp_path, llama, task, option, make):
    model = str(encoder_decoder(tmp_path / "t5")) if task is seq2seq else llama
    data = str(jsonl(tmp_path / "a.jsonl", [make("x" * 4 * number + str(number)) for number in range(10)]))
    with pytest.raises(SurestepError, match="would keep all answers complete") as refusal:
        task(model=model, train_data=data, **({} if task is seq2seq else {option: 20}))
    advised = int(re.search(rf"--{option} (\d+) would", str(refusal.value))[1])
    summaries = [
        task(model=model, train_data=data, val_share=0, **{option: length}).train_dataset.records_summary
        for length in (advised, advised - 1)
    ]
    assert summaries[0].endswith("10 records = 10 trained on") and "1 of those in use are truncated" in summaries[1]


@slow
def test_a_length_beyond_the_models_is_not_advised(tmp_path, llama):
    data = str(jsonl(tmp_path / "a.jsonl", [{"prompt": "x" * 200 + end, "completion": "yes"} for end in "ab"]))
    with pytest.raises(SurestepError, match=r"the model reads at most 128\. .* give --truncation keep_end"):
        causal_lm(model=llama, train_data=data)
    assert len(causal_lm(model=llama, train_data=data, truncation="keep_end").train_dataset) == 1


@torch.no_grad()
def answer_log_probability(model, tokenizer, prompt, answer, dropped):
    """The prompt has lost `dropped` tokens after its start token."""
    prompt_ids = tokenizer(prompt).input_ids
    answer_ids = tokenizer(prompt + answer + "</s>").input_ids[len(prompt_ids) :]
    ids = torch.tensor([[BOS, *prompt_ids[1 + max(0, dropped) :], *answer_ids]])
    log_probabilities = model(ids).logits[0, -len(answer_ids) - 1 : -1].log_softmax(-1)
    return log_probabilities[range(len(answer_ids)), answer_ids].sum().item()


@slow
def test_answers_after_long_prompts_are_scored_in_a_test_set_and_where_they_are_held_out(tmp_path, llama, said):
    records = [{"prompt": f"{number:02}" * (20 if number >= 38 else 2), "completion": "abc"} for number in range(42)]
    data = jsonl(tmp_path / "a.jsonl", records[:40])
    made = trainer("--model", llama, "--train_data", data, "--max_length", 20, "--work_dir", tmp_path / "run")
    assert made.train_dataset.records_summary.endswith("36 trained on + 4 held out")
    assert len(labels_of(made.val_dataset)) == 4 * 4

    test = jsonl(tmp_path / "t.jsonl", records[36:])
    surestep("--model", llama, "--test_data", test, "--max_length", 20, "--eval_only", "--eval_generate")
    model, tokenizer = tiny_lms.opened(llama)
    prompts = [record["prompt"] for record in records[36:]]
    total = sum(answer_log_probability(model, tokenizer, prompt, "abc", len(prompt) + 6 - 20) for prompt in prompts)
    assert float(re.search(r'"test/loss": ([\d.]+)', said[-1])[1]) == pytest.approx(-total / 24, abs=1e-4)


@slow
def test_every_pair_is_scored_and_predicted_with_its_whole_answers(tmp_path, llama):
    short = [{"prompt": f"Q{number}", "chosen": "abc", "rejected": "d"} for number in range(4)]
    tie = {"prompt": "T", "chosen": "a", "rejected": "a"}
    long_prompt = {"prompt": "0123456789" * 3, "chosen": "abc", "rejected": "d"}
    late_difference = {"prompt": "P", "chosen": "x" * 30 + "a", "rejected": "x" * 30 + "b"}
    test = jsonl(tmp_path / "t.jsonl", [long_prompt, late_difference])
    flags = ["--task", "preference", "--model", llama, "--train_data", jsonl(tmp_path / "a.jsonl", [*short, tie])]
    flags += ["--test_data", test, "--val_share", 0, "--max_length", 20, "--max_steps", 2, "--lr", 0.01]
    (made := trainer(*flags, "--work_dir", tmp_path / "run")).train()
    assert "4 trained on + 1 left out since their two answers are the same" in made.train_dataset.records_summary

    trained, reference = tiny_lms.opened(tmp_path / "run/final"), tiny_lms.opened(llama)
    expected = []
    for pair, dropped in ((long_prompt, 36 - 20), (late_difference, 0)):
        for side in ("chosen", "rejected"):
            after, before = (
                answer_log_probability(*lm, pair["prompt"], pair[side], dropped) for lm in (trained, reference)
            )
            expected.append(0.1 * (after - before))
    rewards = [row[f"{side}_reward"] for row in predicted(tmp_path / "run", test) for side in ("chosen", "rejected")]
    assert rewards == pytest.approx(expected, abs=1e-4)
    margin = (sum(expected[::2]) - sum(expected[1::2])) / 2
    assert figures(tmp_path / "run/final")["test/reward_margin"] == pytest.approx(margin, abs=1e-4)


# Generated answers


def test_a_bare_gold_answer_matches_only_an_answer_with_the_pattern():
    scores = TextScores("#### (.+)")
    matches = [scores([text], [["11"]])["exact_match"] for text in ("5 + 6\n#### 11", "11", "#### 12", "")]
    assert matches == [1, 0, 0, 0]


@slow
def test_bare_gold_answers_are_read_but_a_pattern_that_misses_is_refused(tmp_path, llama):
    def build(answers, option="test_data"):
        records = [{"question": f"Q{number}", "answer": answer} for number, answer in enumerate(answers)]
        files = {"train_data": jsonl(tmp_path / "a.jsonl", [{"question": q, "answer": "#### 1"} for q in "ab"])}
        files[option] = jsonl(tmp_path / "t.jsonl", records)
        paths = {name: str(path) for name, path in files.items()}
        return causal_lm(model=llama, eval_generate=True, answer_pattern="#### (.+)", **paths)

    for answers in ([11, "12"], ["New York", "Rome"], ["So\n#### 3", "11"]):
        assert len(build(answers).test_dataset) == 2
    for arguments in ((["So 5 + 6\n### 11"],), (["#### 3", "It is 4"],), (["11", "12"], "train_data")):
        with pytest.raises(SurestepError, match="answer_pattern finds nothing"):
            build(*arguments)


@slow
def test_an_answer_may_be_as_long_as_its_reference_by_default(tmp_path, llama):
    """The model reads 128 tokens, so a prompt leaves room for 64."""
    answer = "".join(character for character in map(chr, range(33, 110)) if character not in "RY")
    data = jsonl(tmp_path / "a.jsonl", [{"prompt": "~", "completion": answer}])
    flags = ["--model", llama, "--train_data", data, "--test_data", data, "--keep_overlap", "--val_share", 0]
    flags += ["--eval_generate", "--batch_size", 1, "--max_steps", 60, "--lr", 0.03, "--sample_tokens", 0]
    train(*flags, "--work_dir", tmp_path / "run", "--save_step", 60)
    assert figures(tmp_path / "run/final")["test/exact_match"] == 1
    rows = predicted(tmp_path / "run", jsonl(tmp_path / "p.jsonl", [{"prompt": "~"}, {"prompt": "x" * 300}]))
    assert rows[0]["prediction"] == answer and rows[1]["prediction"] is not None


# Characters that a tokenizer lacks


def t5_with_its_own_tokenizer(folder):
    from transformers import T5Tokenizer

    encoder_decoder(folder, vocab_size=24, pad_token_id=0, eos_token_id=1, decoder_start_token_id=0, dropout_rate=0.0)
    for path in Path(folder).glob("tokenizer*"):
        path.unlink()
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"abeors12", "<extra_id_0>"]
    T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=1).save_pretrained(folder)
    return folder


@slow
@pytest.mark.parametrize(
    ("make_model", "more"),
    [
        (t5_with_its_own_tokenizer, []),
        (t5_with_its_own_tokenizer, ["--lora_rank", 8]),
        (partial(encoder_decoder, kind="Bart", dropout=0.0), []),
    ],
)
def test_characters_that_cannot_be_written_are_refused_and_can_be_added(tmp_path, make_model, more):
    from transformers import AutoTokenizer

    records = [{"source": "a", "target": "señor «a»"}]
    data = jsonl(tmp_path / "a.jsonl", records)
    flags = ["--task", "seq2seq", "--model", make_model(tmp_path / "base"), "--train_data", data, "--val_share", 0]
    flags += ["--work_dir", tmp_path / "run", "--max_steps", 60, "--save_step", 60, "--batch_size", 1]
    flags += ["--lr", 0.03, *more]
    with refused("line 1: the target has '«'.* --add_tokens '«' '»' 'ñ'"):
        surestep(*flags)
    (made := trainer(*flags, "--add_tokens", "«", "»", "ñ")).train()
    exported = AutoTokenizer.from_pretrained(tmp_path / "run/final")
    assert exported(records[0]["target"]).input_ids == split_example(made.train_dataset[0]).target.tolist()
    for written in (
        predicted(tmp_path / "run", data),
        predicted(tmp_path / "no", data, "--model", tmp_path / "run/final"),
    ):
        assert [row["prediction"] for row in written] == [record["target"] for record in records]


@slow
def test_sources_are_refused_only_if_much_of_them_is_unknown(tmp_path):
    model = str(encoder_decoder(tmp_path / "base"))
    records = [{"source": f"an ordinary source {number}", "target": "a"} for number in range(20)]
    rare = str(jsonl(tmp_path / "a.jsonl", [*records, {"source": "☺", "target": "a"}]))
    assert len(seq2seq(model=model, train_data=rare, val_share=0).train_dataset) == 21
    common = str(jsonl(tmp_path / "b.jsonl", [*records, {"source": "жди" * 9, "target": "a"}]))
    for streaming in (False, True):
        with pytest.raises(SurestepError, match=r"lacks \d% of the characters.* --add_tokens 'д' 'ж' 'и'"):
            seq2seq(model=model, train_data=common, streaming=streaming)
    assert seq2seq(model=model, train_data=common, add_tokens=list("жди")).train_dataset
