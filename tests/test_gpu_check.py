"""`make gpu-check` at tiny sizes on the CPU, so that it still works on the day that someone has a GPU."""

import sys

import pytest
import torch

from launching import run

pytestmark = pytest.mark.slow


def test_every_check_passes_or_is_skipped_by_name():
    output = run([sys.executable, "checks/gpu_check.py", "--device", "cpu"])
    rows = [line.split(" | ") for line in output.partition("|---|---|---|\n")[2].splitlines() if line.startswith("|")]
    assert [(name, result) for name, result, _ in rows if result != "ok"] == [
        ("| Host syncs between log lines", "skipped")
    ]
    assert len(rows) == 13 and "as fast as SFTTrainer" in rows[-2][2] and "as fast as Trainer" in rows[-1][2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so():
    import gpu_check

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="no CUDA device"):
        patch.setenv("HF_HUB_OFFLINE", "1")  # It sets this, and the other tests must not inherit it.
        gpu_check.main([])
