"""An adapter is used only on the base that it was trained on, and only with options that it can honour."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_tasks
from command_lines import jsonl, refused, surestep


@pytest.fixture
def train(tmp_path, tiny_models):
    """Trains one step into the folder of a given name. tmp_path/base is a model that the test may change."""
    shutil.copytree(tiny_models / "gpt", tmp_path / "base")
    data = jsonl(tmp_path / "rows.jsonl", tiny_tasks.descriptions(10))

    def train(name, *flags):
        usual = ["--train_data", data, "--max_steps", 1, "--sample_tokens", 0, "--log_to", "none"]
        surestep(*usual, "--work_dir", tmp_path / name, *flags)
        return tmp_path / name / "final"

    return train


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file({name: change(name, tensor).clone() for name, tensor in load_file(file).items()}, file, {"format": "pt"})


@pytest.mark.parametrize("export", ["adapter", "merged"])
def test_a_base_that_has_changed_is_refused(tmp_path, train, export):
    base = tmp_path / "base"
    adapter = train("first", "--model", base, "--lora_rank", 2, "--lora_export", export)
    adapter = adapter / "adapter" if export == "merged" else adapter
    rewrite(base, lambda name, tensor: tensor * 1.01 if name.endswith("attn.c_proj.weight") else tensor)
    for flags in (
        ["--model", adapter],
        ["--init_from", adapter],
        ["--init_from", tmp_path / "first"],
        ["--model", adapter, "--work_dir", "none", "--eval_only"],
    ):
        with refused("was trained on other weights than that has now"):
            train("second", *flags)
    assert train("second", "--model", base, "--init_from", adapter).exists()


def test_the_base_is_recognized_in_another_precision_and_with_new_tokens(tmp_path, train):
    adapter = train("first", "--model", tmp_path / "base", "--lora_rank", 2)
    rewrite(tmp_path / "base", lambda name, tensor: tensor.to(torch.bfloat16))
    assert train("second", "--model", adapter, "--add_tokens", "<new>").exists()


def test_options_that_the_adapter_cannot_honour_are_refused(tmp_path, train):
    options = ["--lora_rank", 2, "--lora_targets", "c_attn", "c_fc", "--add_tokens", "<one>", "--lora_export", "merged"]
    merged = train("first", "--model", tmp_path / "base", *options)
    with refused("trained with lora_rank 2 and not 4"):
        train("second", "--model", merged / "adapter", "--lora_rank", 4)
    with refused(r"cannot also train the new tokens \[\d+\]"):
        train("second", "--model", merged / "adapter", "--add_tokens", "<two>")
    assert train("same options", "--model", merged / "adapter", *options).exists()
    assert train("on top", "--model", merged, "--lora_rank", 4, "--add_tokens", "<two>").exists()
