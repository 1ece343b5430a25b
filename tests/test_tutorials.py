"""The README and the pages under docs/start, run as a reader would: each command in a shell, each script in Python."""

import re
import sys
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from transformers import pipeline

from launching import ROOT, free_port, run

pytestmark = pytest.mark.slow


class Block(NamedTuple):
    language: str
    title: str
    text: str


def blocks_of(page):
    found = re.findall(r'(?ms)^```(\w+)(?: title="(.*?)")?\n(.*?)^```$', (ROOT / page).read_text())
    return [Block(*parts) for parts in found]


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def without_numbers(text):
    """The last digits differ between machines."""
    return re.sub(r"\d*\.\d+|\d+%", "#", text)


def follow(blocks, folder):
    """Write each block with a title to that file, and run the others. A `text` block is a part of the last output."""
    output = ""
    for language, title, text in blocks:
        if title:
            with (folder / title).open("a") as file:
                file.write(text)
        elif language == "bash":
            output = run(["bash", "-e", "-c", text], cwd=folder, env={"PET_MASTER_PORT": free_port()})
        elif language == "python":
            output = run([sys.executable, "-c", text], cwd=folder)
        elif language == "text":
            assert all(line in without_numbers(output) for line in without_numbers(text).splitlines()), output
        if "surestep" in text and not title:
            assert "warning" not in output.lower(), output
    return output


def run_side(page, side, folder):
    """Run one side of a ported script, and return the number that it prints last."""
    script = "\n".join(block.text for block in blocks_of(page) if block.title in ("Both", side))
    (folder / "script.py").write_text(script)
    return float(re.findall(r"(?m)^[\d.]+$", run([sys.executable, "script.py"], cwd=folder))[-1])


def test_the_readme(clone):
    install, command, script, _ = blocks_of("README.md")
    assert install.text.startswith("pip install")
    assert command in blocks_of("docs/start/command_line.md")  # That page's test runs it.
    follow([script], clone)
    assert load_file(clone / "runs/mine/best/model.safetensors")["weight"].argmax(-1).tolist() == [0, 1, 2]


def test_the_command_line_tutorial(clone):
    blocks = blocks_of("docs/start/command_line.md")
    for language, name in (("csv", "tickets.csv"), ("json", "chats.jsonl")):
        (shown,) = [block.text for block in blocks if block.language == language]
        assert set(shown.splitlines()) <= set((ROOT / "examples/data" / name).read_text().splitlines())
    follow(blocks, clone)


def test_the_python_tutorial_ends_with_the_same_weights_on_two_processes(clone):
    *alone, on_two = blocks_of("docs/start/python.md")
    assert "finished" in follow(alone, clone)
    expected = load_file(clone / "runs/spiral/final/model.safetensors")
    assert "2 processes" in follow([on_two], clone)
    torch.testing.assert_close(load_file(clone / "runs/spiral/final/model.safetensors"), expected, atol=1e-3, rtol=0)


def test_the_script_that_is_ported_from_transformers(clone):
    """The two sides shuffle differently, so each must learn, and the port's score must be that of its saved model."""
    page = "docs/start/from_trainer.md"
    assert run_side(page, "transformers", clone) > 0.7
    f1 = run_side(page, "surestep", clone)

    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(clone)
        exec(blocks_of(page)[0].text, names)
    held_out = names["data"]["test"]
    classify = pipeline("text-classification", model=str(clone / "runs/after/best"))
    predicted = [classify.model.config.label2id[result["label"]] for result in classify(list(held_out["text"]))]
    assert f1 > 0.7 and f1 == pytest.approx(names["f1_score"](list(held_out["label"]), predicted, average="macro"))


def test_the_script_that_is_ported_from_lightning_trains_the_same_weights(clone):
    page = "docs/start/from_lightning.md"
    assert run_side(page, "surestep", clone) == pytest.approx(run_side(page, "Lightning", clone))
    (checkpoint,) = clone.glob("lightning_logs/*/checkpoints/*.ckpt")
    expected = {name.removeprefix("net."): value for name, value in torch.load(checkpoint)["state_dict"].items()}
    torch.testing.assert_close(load_file(clone / "runs/ported/final/model.safetensors"), expected)


def test_the_axolotl_config_is_translated_as_shown(clone):
    config, command, shown, *_ = blocks_of("docs/start/from_trl.md")
    follow([config], clone)
    output = run(["bash", "-c", command.text], code=None, cwd=clone)
    assert set(shown.text.splitlines()) <= set(output.splitlines())


def test_the_config_that_replaces_a_trl_script_trains_an_adapter_of_the_same_form(clone):
    *_, script, config = blocks_of("docs/start/from_trl.md")
    follow([script._replace(title=""), config, Block("bash", "", "surestep --config sft.yaml")], clone)
    folders = [clone / "runs/trl/checkpoint-2", clone / "runs/sft/final"]
    theirs, ours = (load_file(folder / "adapter_model.safetensors") for folder in folders)
    assert {name: value.shape for name, value in ours.items()} == {name: value.shape for name, value in theirs.items()}
