import os
import pty
import sys

import pytest

import toys
from launching import BIN, ROOT, TOY, Job, accelerate, finish, free_port, kill, run, start, wait_for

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


def task_that_waits():
    is_waiting = "WAITS_FOR_A_NODE" in os.environ and os.environ["WORLD_SIZE"] == "1"
    return toys.task(mishap="hang" if is_waiting else "")


@pytest.mark.slow
def test_overwrite_carries_on_when_a_node_joins_and_starts_again_for_a_new_job(tmp_path, unbroken):
    """Nodes are ranked by their addresses, so the one that joins gets rank 0."""

    def node(address, port, is_host, **more):
        rendezvous = ["--rdzv_backend", "c10d", "--rdzv_id", "same", "--rdzv_endpoint", f"127.0.0.1:{port}"]
        rendezvous += ["--rdzv_conf", f"last_call_timeout=1,is_host={is_host}", "--local_addr", address]
        command = [BIN / "torchrun", "--nnodes", "1:2", *rendezvous, "train.py", *TOY, "--overwrite", "--save_step", 2]
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}
        return start([*command, "--work_dir", tmp_path, "--task", f"{__file__}:task_that_waits"], env=env | more)

    port = free_port()
    first = node("localhost", port, True, WAITS_FOR_A_NODE="1")
    try:
        wait_for(lambda: (tmp_path / "hanging").exists() and (tmp_path / "step_4").exists(), first)
        output = finish(node("127.0.0.1", port, False))
        finish(first)
    finally:
        kill(first)
    assert "2 processes, DDP" in output  # Only rank 0 says so.
    assert [launch["step"] for launch in toys.record(tmp_path)["launches"]] == [0, 4]
    toys.assert_close(unbroken(), tmp_path)

    finish(node("localhost", port, True))
    assert [launch["step"] for launch in toys.record(tmp_path)["launches"]] == [0]
    assert len(list(tmp_path.glob("set_aside_run*"))) == 1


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
