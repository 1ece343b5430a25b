import os
import pty
import sys

import pytest

import toys
from launching import BIN, ROOT, TOY, Job, accelerate, free_port, run

WRAPPED = ["--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP", "--fsdp_transformer_layer_cls_to_wrap", "Linear"]


def test_help_and_mistakes_come_before_torch_is_imported():
    for flags, code in ((["--help"], 0), (["--learning_rate", "1"], 2)):
        output = run([sys.executable, "-X", "importtime", "train.py", *flags], code)
        assert "lr" in output and "Traceback" not in output
        assert "torch" not in [line.rpartition("|")[2].strip() for line in output.splitlines()]


def test_the_front_doors_give_the_packages_classes():
    import engine
    import loggers
    import surestep

    assert engine.Trainer is surestep.Trainer
    assert loggers.WandbLogger is surestep.loggers.WandbLogger


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "flags", "ranks"),
    [
        (
            lambda: accelerate("--config_file", "configs/accelerate/two_cpu_processes.yaml", "-m", "surestep"),
            [],
            "2 processes, DDP",
        ),
        (
            lambda: [BIN / "deepspeed", "--num_gpus", 2, "--master_port", free_port(), "train.py"],
            ["--deepspeed", "ds_configs/zero2.json"],
            "2 processes, ZeRO-2",
        ),
        (
            lambda: accelerate("--use_fsdp", "--fsdp_version", 2, "--num_processes", 2, *WRAPPED, "train.py"),
            [],
            "2 processes, FSDP2 in 2 blocks",
        ),
    ],
    ids=["accelerate", "deepspeed", "fsdp"],
)
def test_launchers_start_two_real_ranks_that_agree_with_one(tmp_path, launcher, flags, ranks, unbroken):
    output = run([*launcher(), *TOY, *flags, "--work_dir", tmp_path / "two"])
    assert output.count(ranks) == 1 and output.count("step 12/12") == 2 and "\r" not in output
    expected = unbroken()
    toys.assert_close(expected, tmp_path / "two")


@pytest.mark.slow
def test_a_terminal_gets_bars(tmp_path):
    ours, theirs = pty.openpty()
    os.system(f"stty cols 160 rows 40 < {os.ttyname(theirs)}")
    with Job(1, *TOY, "--work_dir", tmp_path, terminal=os.ttyname(theirs)) as job:
        assert job.exit_codes() == [0]
    screen = b""
    while b"Finished" not in screen:
        screen += os.read(ours, 1 << 16)
    assert b"train: 100%" in screen and b"eval:" in screen and b"grad_norm" in screen


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(tmp_path, source):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT])
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    run([*pip, "install", "--no-deps", "--target", site, next(tmp_path.glob("*.whl"), f"git+file://{ROOT}")])
    assert {path.name for path in site.iterdir() if "-info" not in path.name} == {"bin", "surestep"}
    flags = [*TOY, "--task", ROOT / "tests/toys.py:task", *(["--deepspeed", "zero2"] if source == "wheel" else [])]
    output = run([site / "bin/surestep", *flags], cwd=tmp_path, env={"PYTHONPATH": str(site)})
    assert toys.status(tmp_path / "runs/default")["status"] == "finished"
    assert ("ZeRO-2" in output) == (source == "wheel")
