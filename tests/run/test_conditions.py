"""What `bitwise` cannot make equal is recorded, and a change of it is named."""

import json

import pytest
import torch

import research


@pytest.mark.parametrize(
    ("first", "then", "words"),
    [
        ({}, {"batch_size": 4}, "batch_size was 2 and is now 4"),
        ({}, {"mixed_precision": "bf16"}, "mixed_precision was no and is now bf16"),
        ({}, {"bitwise": False}, "continues without it"),
        ({"bitwise": False}, {}, "steps up to 3 were trained without it"),
    ],
)
def test_a_resume_with_other_options_warns(tmp_path, first, then, words):
    research.train(tmp_path, stop=3, **{"bitwise": True} | first)
    assert words in research.train(tmp_path, **{"bitwise": True} | then)[1]


def test_a_resume_with_other_threads_warns_and_one_with_the_same_does_not(tmp_path):
    research.train(tmp_path, stop=3, bitwise=True)
    assert "cannot guarantee" not in research.train(tmp_path, stop=5, bitwise=True)[1]
    torch.set_num_threads(2)
    try:
        said = research.train(tmp_path, bitwise=True)[1]
    finally:
        torch.set_num_threads(1)
    assert "the thread count was 1 and is now 2" in said and "OMP_NUM_THREADS=1" in said


def test_the_device_and_the_versions_are_recorded_and_compared(tmp_path, monkeypatch):
    research.train(tmp_path, stop=3, bitwise=True)
    recorded = json.loads((tmp_path / "step_3/state.json").read_text())["bitwise"]
    assert torch.__version__.startswith(recorded["torch"].partition("+")[0])
    monkeypatch.setattr("surestep.run.bitwise_conditions.get_versions", lambda: {"torch": "9.9"})
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "OTHER")
    said = research.train(tmp_path, bitwise=True)[1]
    assert (
        f"torch was {recorded['torch']} and is now 9.9" in said and f"the device was {recorded['the device']}" in said
    )


def with_uneven_threads(work_dir):
    torch.set_num_threads(1 + torch.distributed.get_rank())
    try:
        return research.train(work_dir, bitwise=True)[1]
    finally:
        torch.set_num_threads(1)


def test_a_global_batch_that_follows_the_layout_and_ranks_that_differ_are_named(tmp_path, two):
    said = two.run(research.train, tmp_path / "implied", bitwise=True, global_batch_size=None)[0][1]
    assert "needs batch_size 2 and global_batch_size 4" in said
    assert "the thread count is 1 on rank 0 and 2 on rank 1" in two.run(with_uneven_threads, tmp_path / "uneven")[0]
