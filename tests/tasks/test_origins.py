"""`explain` names each built-in task's examples by their file and line."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny_tasks
from command_lines import SMALL, jsonl, surestep, table
from spiky import as_json

pytestmark = pytest.mark.slow
QUIET = ["--log_to", "none", "--log_step", 1, "--max_steps", 2]


def explained(tmp_path, *flags):
    surestep(*flags, "--work_dir", tmp_path / "run")
    found = as_json("explain", tmp_path / "run", "--step", 2)
    listed = as_json("explain", tmp_path / "run", "--step", 2, "--data_only")["examples"]
    assert found["is_exact"] and len(listed) >= 8
    assert {(each["place"], each["text"]) for each in listed} == {(e["place"], e["text"]) for e in found["examples"]}
    return found


def assert_each_names_its_line(found):
    """Each record of these tests holds a number of its own, as in n17n."""
    for each in found["examples"]:
        file, line = each["place"].rsplit(" line ", 1)
        with open(file) as lines:
            assert re.search(r"n\d+n", lines.readlines()[int(line) - 1])[0] in re.sub("[ ⟦⟧]", "", each["text"])


def with_blank_lines(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" * (1 + number % 2) for number, record in enumerate(records)))
    return path


def texts(numbers):
    return [{"text": f"n{i}n{' so' * (i % 3)}"} for i in numbers]


@pytest.mark.parametrize("flags", [[], ["--packing"], ["--streaming", "--packing"], ["--num_workers", 1]], ids=str)
def test_a_folder_of_records(tmp_path, flags):
    for name, numbers in (("a.jsonl", range(60)), ("a line 1.jsonl", range(60, 120))):
        with_blank_lines(tmp_path / "data" / name, texts(numbers))
    assert_each_names_its_line(explained(tmp_path, "--train_data", tmp_path / "data", *SMALL, *QUIET, *flags))


def test_a_mix_and_a_cache_that_another_file_has_filled(tmp_path):
    one = with_blank_lines(tmp_path / "one.jsonl", texts(range(20)))
    other = table(tmp_path / "other.csv", [[f"n{i}n\nof two lines"] for i in range(20, 40)], ["text"])
    surestep("--train_data", one, other, *SMALL, "--dry_run")
    found = explained(tmp_path, "--train_data", one.rename(tmp_path / "moved.jsonl"), other, *SMALL, *QUIET)
    assert_each_names_its_line(found)
    assert {each["place"].split("/")[-1].split()[0] for each in found["examples"]} == {"moved.jsonl", "other.csv"}


@pytest.mark.parametrize("flags", [[], ["--streaming"]], ids=str)
def test_running_text(tmp_path, flags):
    (file := tmp_path / "text.txt").write_text("".join(f"line {number}\n" for number in range(1, 9000)))
    for each in explained(tmp_path, "--train_data", file, *SMALL, *QUIET, *flags)["examples"]:
        first, last = map(int, re.fullmatch(r".*text.txt lines (\d+) to (\d+)", each["place"]).groups())
        lines = re.sub("[⟦⟧]", "", each["text"]).rstrip("\n").split("\n")
        assert len(lines) == last - first + 1 and lines[1] == f"line {first + 1}"


def test_a_language_models_losses_are_those_of_transformers(tmp_path, tiny_models):
    data = with_blank_lines(tmp_path / "rows.jsonl", texts(range(30)))
    found = explained(tmp_path, "--train_data", data, "--model", tiny_models / "gpt", *QUIET, "--snapshot_step", 1)
    model = AutoModelForCausalLM.from_pretrained(folder := tmp_path / "run/snapshots/step_1").eval()
    for each in found["examples"]:
        ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(re.sub("[⟦⟧]", "", each["text"])).input_ids)
        loss = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:])
        norm = torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())]).norm()
        assert (each["loss"], each["grad_norm"], each["weight"]) == pytest.approx(
            (loss.item(), norm.item(), len(ids) - 1), 1e-4
        )


def test_pairs_after_some_that_are_left_out(tmp_path, tiny_models):
    pairs = [{"prompt": f"n{i}n", "chosen": " Yes", "rejected": " No" if i % 3 else " Yes"} for i in range(40)]
    flags = ["--task", "preference", "--model", tiny_models / "gpt", "--max_length", 24, *QUIET]
    assert_each_names_its_line(explained(tmp_path, "--train_data", jsonl(tmp_path / "pairs.jsonl", pairs), *flags))
    surestep("verify", tmp_path / "run")


def test_classes_and_sequences(tmp_path, tiny_models):
    data = table(tmp_path / "rows.csv", [(f"n{i}n", "ab"[i % 2]) for i in range(30)])
    flags = ["--task", "classification", "--model", tiny_models / "bert", "--train_data", data]
    assert_each_names_its_line(explained(tmp_path / "classes", *flags, *QUIET))
    data = jsonl(tmp_path / "rows.jsonl", [{"source": f"n{i}n", "target": "a cat"} for i in range(30)])
    flags = ["--task", "seq2seq", "--model", tiny_tasks.encoder_decoder(tmp_path / "t5"), "--train_data", data]
    assert_each_names_its_line(explained(tmp_path / "sequences", *flags, *QUIET))
