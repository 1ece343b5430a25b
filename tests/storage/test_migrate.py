"""A run of format 1 is read as one of today's, also where its files now give other tokens."""

import json
import shutil
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

import toys
from command_lines import SMALL, jsonl, refused, sums, surestep
from recipes import FORMAT_1
from surestep.storage import checkpoints
from surestep.storage.records import FORMAT, CheckpointState, ExportRecord, RunRecord
from surestep.storage.run_directory import read_export_record, read_run_record
from surestep.storage.shards import CheckpointTensors
from surestep.tasks.generation_metrics import GeneratedEval

OLDER = "An older surestep wrote"
LABELS = ["ёлка", "возврат", "other"]  # Read as Windows-1252, the first sorts before the second.
LINES = [f"Где мой возврат номер {number}? Карта всё ещё не пришла." for number in range(24)]


@pytest.mark.parametrize("folder", [path.parent for path in sorted(FORMAT_1.glob("*/run.json"))], ids=lambda f: f.name)
def test_every_released_record_reads_with_the_keys_that_its_type_declares(folder):
    optional = {"run", "bitwise", "forked_from", "checksums", "probe", "is_timed", "loss_counts"}
    for checkpoint in checkpoints.list_checkpoints(folder):
        state = checkpoints.read_state(checkpoint)
        assert (
            state["format"] == FORMAT and state.keys() - optional == CheckpointState.__annotations__.keys() - optional
        )
    record = read_run_record(folder)
    assert record["format"] == FORMAT and record.keys() - optional == RunRecord.__annotations__.keys() - optional
    for export in folder.glob("*/surestep.json"):
        assert read_export_record(export.parent).keys() <= ExportRecord.__annotations__.keys()


def test_a_new_run_writes_the_keys_that_the_types_declare(tmp_path):
    toys.train(tmp_path, max_steps=2)
    state = json.loads((tmp_path / "step_2/state.json").read_text())
    assert state["format"] == toys.record(tmp_path)["format"] == toys.record(tmp_path, "final")["format"] == 2
    assert state.keys() == CheckpointState.__annotations__.keys() - {"bitwise", "forked_from", "is_timed"}
    assert toys.record(tmp_path).keys() == RunRecord.__annotations__.keys() - {"forked_from"}
    assert toys.record(tmp_path, "final").keys() <= ExportRecord.__annotations__.keys()


def train_as_format_1_did(work_dir, *flags, edition=2):
    """Train two steps with every file taken for Windows-1252, and store the checkpoint in format 1."""
    with mock.patch("surestep.text_files._detect_encoding", return_value="cp1252"):
        surestep(*flags, "--work_dir", work_dir, "--max_steps", 2)
    state = checkpoints.read_state(work_dir / "step_2")
    for key in ("files", "sha256", "reader_changes"):
        del state[key]
    (work_dir / "step_2/state.json").unlink()
    task_state = {key: value for key, value in state["task"].items() if key not in ("began in format 1", "split")}
    checkpoints.seal(work_dir / "step_2", state | {"format": 1, "task": task_state | {"edition": edition}})
    run = toys.record(work_dir)
    run["launches"][-1]["decided"]["edition"] = edition
    (work_dir / "run.json").write_text(json.dumps(run | {"format": 1}))
    for export in work_dir.glob("*/surestep.json"):
        export.write_text(json.dumps(json.loads(export.read_text()) | {"format": 1}))
    return state


@pytest.mark.slow
def test_an_older_run_keeps_its_training_set_and_scores_none_of_it(tmp_path, said):
    flags = [*SMALL, "--max_length", 64, "--sample_tokens", 0, "--train_data", jsonl(tmp_path / "a.jsonl", sums(20))]
    flags += ["--val_data", jsonl(tmp_path / "b.jsonl", sums(25)[15:])]
    train_as_format_1_did(tmp_path / "old", *flags, "--keep_overlap")
    surestep(*flags, "--work_dir", tmp_path / "old")
    assert any(
        "20 records = 20 trained on" in each and "10 records = 5 evaluated + 5 left out" in each for each in said
    )
    assert sum("An older surestep wrote" in each for each in said) == 1
    with refused("c.jsonl line 1"):  # A file that the run has not read before is checked like any other.
        surestep(*flags, "--work_dir", tmp_path / "old", "--test_data", jsonl(tmp_path / "c.jsonl", [{}, *sums(30)]))


@pytest.mark.slow
def test_a_small_gpt_whose_letters_were_garbled_one_for_one_trains_on_as_it_would_have(tmp_path):
    (data := tmp_path / "a.txt").write_text("\n".join(LINES * 4), "cp1251")
    flags = [*SMALL, "--train_data", data, "--sample_tokens", 0, "--lr_scheduler", "constant"]
    train_as_format_1_did(tmp_path / "old", *flags)
    surestep(*flags, "--work_dir", tmp_path / "old")
    train_as_format_1_did(tmp_path / "garbled", *flags)
    surestep(*flags, "--work_dir", tmp_path / "garbled", "--encoding", "cp1252")
    assert toys.difference(toys.weights(tmp_path / "old"), toys.weights(tmp_path / "garbled")) == 0
    right, garbled = (AutoTokenizer.from_pretrained(tmp_path / name / "final") for name in ("old", "garbled"))
    assert right.encode(LINES[0]) == garbled.encode(LINES[0].encode("cp1251").decode("cp1252"))


@pytest.mark.slow
def test_a_small_gpt_goes_on_with_other_characters_and_says_so_once(tmp_path, said):
    text = "".join(f"我的退款在哪里 {number}? 银行卡还没有收到.\n" for number in range(24))
    (data := tmp_path / "a.txt").write_text(text * 4, "gbk")
    run, flags = tmp_path / "run", [*SMALL, "--train_data", data, "--sample_tokens", 0, "--lr_scheduler", "constant"]
    old_letters = train_as_format_1_did(run, *flags)["task"]["numbering"]
    old = dict(CheckpointTensors(shutil.copytree(run / "step_2", tmp_path / "before")))

    surestep(*flags, "--work_dir", run, "--max_steps", 3)
    converted = CheckpointTensors(run / "step_2")
    new_letters = checkpoints.read_state(run / "step_3")["task"]["numbering"]
    assert "我" in new_letters and "我" not in old_letters
    for name, tensor in old.items():
        if "embed_tokens" not in name and "lm_head" not in name:
            assert torch.equal(converted[name], tensor)
    embedding = "model.embed_tokens.weight"
    for letter in "0123456789? .":  # The two rows before the letters are those of the end token and the unknown one.
        assert torch.equal(
            converted[embedding][2 + new_letters.index(letter)], old[embedding][2 + old_letters.index(letter)]
        )
    kept = run / "set_aside_old_vocabulary/step_2"
    assert checkpoints.describe_files(kept) == checkpoints.describe_files(tmp_path / "before")

    surestep(*flags, "--work_dir", run, "--max_steps", 4)
    assert sum(OLDER in message for message in said) == 1 and toys.status(run)["step"] == 4
    data.write_text(text * 5, "gbk")
    with refused("Cannot resume"):  # From its first new checkpoint on, the run is compared strictly again.
        surestep(*flags, "--work_dir", run, "--max_steps", 5)


@pytest.mark.slow
def test_a_preference_run_scores_its_reference_again_on_the_new_tokens(tmp_path, tiny_models, said):
    rows = "".join(f"{line},Да: {line[:7]},Нет\n" for line in LINES[:8])
    (data := tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\n" + rows, "cp1251")
    flags = ["--task", "preference", "--model", tiny_models / "gpt", "--train_data", data, "--val_share", 0]
    flags += ["--batch_size", 2, "--lr", 0.01, "--log_to", "none"]
    train_as_format_1_did(tmp_path / "old", *flags)
    surestep(*flags, "--work_dir", tmp_path / "old", "--max_steps", 4)
    surestep(*flags, "--work_dir", tmp_path / "new", "--max_steps", 4)
    resumed, fresh = (
        torch.load(tmp_path / name / "epoch_1/callbacks.pt")["reference log-probabilities"]["train 0"]
        for name in ("old", "new")
    )
    assert fresh.isfinite().all() and torch.equal(resumed, fresh)
    assert sum(OLDER in message for message in said) == 1


@pytest.mark.slow
def test_a_record_that_is_left_out_does_not_shift_the_questions_of_the_validation_set(tmp_path, tiny_models):
    def chat(number, **more):
        turns = [{"role": "user", "content": f"Say {number}"}, {"role": "assistant", "content": str(number)}]
        return {"messages": turns, **more}

    data = jsonl(tmp_path / "chats.jsonl", map(chat, range(8)))
    flags = ["--model", tiny_models / "gpt", "--train_data", data, "--val_share", 0.25, "--batch_size", 2]
    flags += ["--log_to", "none", "--sample_tokens", 0]
    train_as_format_1_did(tmp_path / "run", *flags, edition=None)
    jsonl(data, [chat(0), chat(100, chat_template_kwargs="no mapping"), *map(chat, range(1, 8))])

    spy = mock.patch.object(GeneratedEval, "add_questions", autospec=True, side_effect=GeneratedEval.add_questions)
    with spy as add:
        surestep(*flags, "--work_dir", tmp_path / "run", "--max_steps", 3, "--eval_generate", "--max_new_tokens", 2)
    assert [question.reference for question in add.call_args.args[-1]] == ["6", "7"]


def classifier_flags(folder, tiny_models):
    rows = "".join(f"{line},{LABELS[number % 3]}\n" for number, line in enumerate(LINES))
    (data := folder / "a.csv").write_text("text,label\n" + rows, "cp1251")
    flags = ["--task", "classification", "--model", tiny_models / "bert", "--train_data", data, "--log_to", "none"]
    return [*flags, "--batch_size", 2, "--val_share", 0.25]


@pytest.mark.slow
def test_an_older_model_is_not_given_a_file_that_it_may_have_learned_garbled(tmp_path, tiny_models):
    train_as_format_1_did(run := tmp_path / "run", *classifier_flags(tmp_path, tiny_models))
    data = tmp_path / "a.csv"
    for command in (
        ["--work_dir", run, "--predict", data],
        ["--model", run / "best", "--predict", data, "--predict_to", tmp_path / "out.csv"],
        [*classifier_flags(tmp_path, tiny_models), "--work_dir", run, "--eval_only"],
    ):
        with refused("give --encoding cp1251.*give --encoding cp1252"):
            surestep(*command)
        surestep(*command, "--encoding", "cp1252")
    (western := tmp_path / "b.csv").write_text("text\n" + "Où est ma carte ? Elle a été commandée hier\n" * 9, "cp1252")
    surestep("--work_dir", run, "--predict", western)
    assert "Où est" in (run / "predictions/b.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("encoding", [[], ["--encoding", "cp1251"]], ids=["guessed", "named"])
def test_a_classifiers_garbled_labels_get_their_spelling_and_keep_their_rows(tmp_path, tiny_models, encoding):
    flags = classifier_flags(tmp_path, tiny_models)
    garbled = train_as_format_1_did(tmp_path / "run", *flags)["task"]["numbering"]
    for steps in (3, 4):
        surestep(*flags, *encoding, "--work_dir", tmp_path / "run", "--max_steps", steps, "--lr", 0.3)
    right = [label.encode("cp1252").decode("cp1251") for label in garbled]
    for export in ("final", "best"):  # With that learning rate, the old best/ has the lowest loss.
        exported = json.loads((tmp_path / "run" / export / "config.json").read_text())["id2label"]
        assert list(exported.values()) == right != sorted(LABELS)
    assert toys.record(tmp_path / "run", "set_aside_best")["step"] == 2
    surestep("--work_dir", tmp_path / "run", "--predict", tmp_path / "a.csv")


@pytest.mark.slow
def test_another_data_option_is_still_refused(tmp_path):
    (data := tmp_path / "a.txt").write_text("\n".join(LINES * 4), "cp1251")
    flags = [*SMALL, "--train_data", data, "--sample_tokens", 0]
    train_as_format_1_did(tmp_path / "run", *flags)
    with refused("Cannot resume"):
        surestep(*flags, "--work_dir", tmp_path / "run", "--val_share", 0.3)
