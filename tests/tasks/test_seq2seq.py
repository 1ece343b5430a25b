"""`seq2seq`, and generated eval for it and for `causal_lm`, beside transformers, sacrebleu and rouge-score."""

from statistics import fmean

import pytest
import sacrebleu
import torch
from rouge_score.rouge_scorer import RougeScorer

import tiny_lms
import tiny_tasks
from command_lines import jsonl, refused, surestep
from surestep.tasks.text_scores import TextScores
from tiny_tasks import descriptions, encoder_decoder, figures, predicted, train, trainer

slow = pytest.mark.slow


def seq2seq(model, data, work_dir):
    return ["--task", "seq2seq", "--model", model, "--train_data", data, "--work_dir", work_dir]


@slow
@pytest.mark.parametrize("kind", ["T5", "Bart", "MBart", "Pegasus", "M2M100"])
def test_loss_and_gradient_are_the_models_own(tmp_path, kind):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

    base = encoder_decoder(tmp_path / "base", kind, **{"dropout_rate" if kind == "T5" else "dropout": 0.0})
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    records = descriptions(4)
    batch = DataCollatorForSeq2Seq(tokenizer)(
        [tokenizer(f"say: {each['source']}", text_target=each["target"]) for each in records]
    )
    flags = [*seq2seq(base, jsonl(tmp_path / "a.jsonl", records), tmp_path / "run"), "--prefix", "say: "]
    flags += ["--val_share", 0, *tiny_tasks.one_sgd_step(len(records))]
    made = trainer(*flags, *([] if kind == "T5" else ["--model_kwargs", "attention_dropout=0.0"]))
    tiny_tasks.assert_step_is_that_of(made, model, model(**batch).loss)


def by_the_libraries(written, references):
    columns = [[each[at] if at < len(each) else None for each in references] for at in range(3)]
    rouge = RougeScorer(["rouge1", "rouge2", "rougeL"])
    pairs = list(zip(written, references, strict=True))
    return {
        "bleu": sacrebleu.corpus_bleu(written, columns).score,
        "chrf": sacrebleu.corpus_chrf(written, columns).score,
        **{
            name: fmean(max(rouge.score(r, text)[name].fmeasure for r in rs) for text, rs in pairs)
            for name in rouge.rouge_types
        },
        "exact_match": fmean(text in wanted for text, wanted in pairs),
    }


def grouped(records):
    sources = dict.fromkeys(each["source"] for each in records)
    return {source: [each["target"] for each in records if each["source"] == source] for source in sources}


LEARNING = ["--max_steps", 60, "--lr", 0.03, "--batch_size", 10, "--val_share", 0, "--eval_generate", "--keep_overlap"]


def assert_scored(folder, written, references):
    expected = by_the_libraries(written, list(references.values()))
    assert expected["bleu"] > 0 and {key: figures(folder)[f"test/{key}"] for key in expected} == pytest.approx(expected)


@slow
def test_generated_figures_are_those_of_the_export_one_source_at_a_time(tmp_path, said):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    records = [*descriptions(13), {"source": "item 1 big", "target": "a cät is 1"}]
    test = jsonl(tmp_path / "t.jsonl", records)
    flags = seq2seq(encoder_decoder(tmp_path / "base"), jsonl(tmp_path / "a.jsonl", descriptions(10)), tmp_path / "run")
    flags += ["--test_data", test, "--prefix", "say: ", "--max_target_length", 16, "--generation_kwargs", "num_beams=2"]
    train(*flags, *LEARNING, "--max_new_tokens", 25)
    assert any("in use are truncated" in each for each in said) and any("tokenizer lacks" in each for each in said)

    final = tmp_path / "run/final"
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(final), AutoTokenizer.from_pretrained(final)
    references = grouped(records)
    outputs = [model.generate(**tokenizer(f"say: {source}", return_tensors="pt"))[0] for source in references]
    written = [tokenizer.decode(each, skip_special_tokens=True).strip() for each in outputs]
    assert_scored(final, written, references)
    # The export knows its prefix and its settings.
    rows = predicted(tmp_path / "none", test, "--task", "seq2seq", "--model", final)
    assert {row["source"]: row["prediction"] for row in rows} == dict(zip(references, written, strict=True))


@slow
@pytest.mark.parametrize("as_chat", [False, True])
def test_a_language_model_is_scored_by_its_answers(tmp_path, as_chat):
    records, base = descriptions(13), tiny_lms.save(tmp_path / "base", template=tiny_lms.CHATML if as_chat else None)
    flags = ["--model", base, "--train_data", jsonl(tmp_path / "a.jsonl", descriptions(10)), "--as_chat", as_chat]
    flags += ["--test_data", jsonl(tmp_path / "t.jsonl", records), "--work_dir", tmp_path / "run", "--sample_tokens", 0]
    # max_length cuts some references, which are scored whole all the same.
    train(*flags, *LEARNING, "--max_new_tokens", 24, "--max_length", 52 if as_chat else 32)

    model, tokenizer = tiny_lms.opened(tmp_path / "run/final")
    references, written = grouped(records), []
    for source in references:
        chat = f"user\n{source}<|end|>assistant\n"
        ids = tokenizer(
            chat if as_chat else f"{source}\n", add_special_tokens=not as_chat, return_tensors="pt"
        ).input_ids
        output = model.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :]
        written.append(tokenizer.decode(output, skip_special_tokens=True).strip())
    assert_scored(tmp_path / "run/final", written, references)
    prompts = jsonl(tmp_path / "p.jsonl", [{"source": source} for source in references])
    assert [row["prediction"] for row in predicted(tmp_path / "run", prompts)] == written


def test_exact_match_compares_what_the_pattern_finds_last():
    written = ["so #### 3\nno, #### 18", "18", "#### 7 ", "#### 70"]
    assert (
        TextScores("#### (.+)")(written, [["x\n#### 18"], ["#### 18"], ["#### 1", "#### 7"], ["#### 7"]])["exact_match"]
        == 0.5
    )


@pytest.mark.parametrize("text", ["Кошка сидит на окне.", "猫坐在窗台上。"])
def test_other_scripts_score_as_latin_does(text):
    assert TextScores(None)([text], [[text]]) == pytest.approx(
        {"bleu": 100, "chrf": 100, "rouge1": 1, "rouge2": 1, "rougeL": 1, "exact_match": 1}
    )


@slow
def test_no_source_is_in_both_sets_and_a_cut_source_keeps_its_prefix(tmp_path):
    records = [{"translation": {"en": "x " * 9 + each["source"], "de": each["target"]}} for each in descriptions(30)]
    flags = seq2seq(encoder_decoder(tmp_path / "base"), jsonl(tmp_path / "a.jsonl", records), tmp_path / "run")
    flags += ["--source_column", "en", "--target_column", "de", "--prefix", "say: ", "--val_share", 0.3]
    made = trainer(*flags, "--max_length", 22, "--truncation", "keep_end")
    shown = [
        {
            made.data_pipeline.batch_loader.collate_fn.describe(rows[i], made.tokenizer).partition("</s>")[0]
            for i in range(len(rows))
        }
        for rows in (made.train_dataset, made.val_dataset)
    ]
    assert list(map(len, shown)) == [21, 9] and shown[0].isdisjoint(shown[1])
    assert all(each.startswith("say:") and "item" in each for each in shown[0])


@slow
def test_references_listed_in_one_cell_are_refused_unless_they_are_the_target(tmp_path):
    rows = ["source,target", "a,[sic] a cat", "e,[1]", """b,"['a cat', 'the cat']\"""", "d,[a dog]"]
    (table := tmp_path / "a.csv").write_text("\n".join(rows))
    flags = [*seq2seq(encoder_decoder(tmp_path / "base"), table, tmp_path / "run"), "--val_share", 0]
    with refused('line 4: "target" looks like a list.*--list_targets'):
        surestep(*flags)
    assert len(trainer(*flags, "--list_targets").train_dataset) == 4


@slow
def test_scoring_with_a_config_for_training_says_why_nothing_is_held_out(tmp_path, said):
    flags = ["--task", "seq2seq", "--model", encoder_decoder(tmp_path / "base")]
    surestep(*flags, "--test_data", jsonl(tmp_path / "a.jsonl", descriptions(3)), "--val_share", 0.3, "--eval_only")
    assert any("val_share is not used, since there is no train_data" in each for each in said)


@slow
def test_a_model_with_tokens_for_languages_needs_them(tmp_path):
    from transformers import AutoModelForSeq2SeqLM, NllbTokenizer

    base = encoder_decoder(tmp_path / "base", "M2M100", vocab_size=400)
    words = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefgimst0123456789"]
    languages = ["eng_Latn", "deu_Latn", "fra_Latn"]
    try:
        tokenizer = NllbTokenizer({word: at for at, word in enumerate(words)}, [], additional_special_tokens=languages)
    except (TypeError, ImportError, OSError):
        pytest.skip("transformers 4 builds this tokenizer only from a file")
    tokenizer.save_pretrained(base)
    flags = seq2seq(base, jsonl(tmp_path / "a.jsonl", descriptions(6)), tmp_path / "run")
    with refused("source_lang is not given, but this model needs one of"):
        surestep(*flags)
    (made := trainer(*flags, "--source_lang", "fra_Latn", "--target_lang", "deu_Latn", "--max_steps", 1)).train()
    shown = made.data_pipeline.batch_loader.collate_fn.describe(made.train_dataset[0], made.tokenizer)
    assert shown.startswith("fra_Latn") and "⟦deu_Latn" in shown
    written = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run/final").generate(torch.tensor([[5, 6]]))
    assert written[0, 1] == tokenizer.convert_tokens_to_ids("deu_Latn")


@slow
def test_what_cannot_be_honoured_is_refused_before_the_first_step(tmp_path, tiny_models):
    flags = seq2seq(encoder_decoder(tmp_path / "base"), jsonl(tmp_path / "a.jsonl", descriptions(9)), tmp_path / "run")
    (text := tmp_path / "text.txt").write_text("Some running text. " * 50)
    for more, message in (
        (["--model", tiny_models / "gpt"], "has no encoder and decoder"),
        (["--generation_kwargs", "num_beam=2"], 'Did you mean "num_beams"'),
        (["--generation_kwargs", "temperature=0.5"], "needs do_sample"),
        (["--eval_generate", "--generation_kwargs", "repetition_penalty=-1.0"], "Check generation_kwargs"),
        (["--eval_generate", "--answer_pattern", "#### (.+)"], r"line \d+: answer_pattern finds nothing"),
        (["--eval_generate", "--answer_pattern", "("], "not a valid regular expression"),
        (["--answer_pattern", "cat"], "Give --eval_generate too"),
        (["--target_lang", "deu_Latn"], "no tokens for languages"),
        (
            [
                "--task",
                "causal_lm",
                "--model",
                tiny_models / "gpt",
                "--train_data",
                "none",
                "--train_data",
                text,
                "--eval_generate",
            ],
            "has none",
        ),
    ):
        with refused(message):
            surestep(*flags, "--log_to", "none", *more)
    assert not list(tmp_path.glob("run/step*"))
