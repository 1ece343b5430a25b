"""Real launchers and ranks."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil
import torch

from surestep.backend.process_group import find_free_port

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
PATH = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))
TOY = ["--task", "tests/toys.py:task", "--batch_size", "2", "--global_batch_size", "8", "--lr", "1e-2"]
TOY += ["--max_steps", "12", "--warmup_steps", "2", "--log_step", "1", "--log_to", "none"]
FEWER_COLLECTIONS = 50_000  # New objects between two. There is a full one after each test.


# Imports take ten times as long as a toy's run, so ranks are forked from one process that has made them.
# CUDA does not survive a fork.
WARM = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload(
    ["surestep.cli.build", "torch._dynamo", "deepspeed", "transformers.models.llama.modeling_llama", "peft", "pytest"]
)


def free_port():
    return str(find_free_port())


def torchrun(world, *more):
    return [
        BIN / "torchrun",
        "--nproc_per_node",
        world,
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
        *more,
    ]


def accelerate(*more):
    return [BIN / "accelerate", "launch", "--main_process_ip", "127.0.0.1", "--main_process_port", free_port(), *more]


def start(command, cwd=ROOT, env=None, **more):
    environment = {
        **os.environ,
        "PYTHONPATH": PATH,
        **(env or {}),
    }
    environment["PATH"] = f"{BIN}{os.pathsep}{environment['PATH']}"
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True} | more
    return subprocess.Popen([str(word) for word in command], cwd=cwd, env=environment, **settings)


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []


def kill(process):
    members = family(process) if process.poll() is None else []
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def finish(process, code=0, timeout=240):
    """The output of a process that must end with `code`, or with any failure if that is None."""
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        kill(process)
    assert process.returncode != 0 if code is None else process.returncode == code, output
    return output


def run(command, code=0, **more):
    return finish(start(command, **more), code)


def wait_for(condition, process, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            kill(process)
            raise AssertionError(process.communicate()[0])
        time.sleep(0.01)


def spare_the_collector():
    """What a test has imported stays for good, and every later collection would walk it again."""
    gc.collect()
    gc.freeze()


def _as_rank(environment, output, function, *arguments):
    gc.freeze()  # DeepSpeed collects garbage several times in each start, and would walk all that was imported.
    gc.set_threshold(FEWER_COLLECTIONS)
    os.setsid()
    os.chdir(ROOT)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # For loader workers, as in a process of its own.
    if output:
        descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    function(*arguments)


def _fork(world, output, function, arguments_by_rank, launched=True):
    """With `launched`, the processes get the variables that a launcher would set."""
    shared = {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    processes = []
    for rank, arguments in enumerate(arguments_by_rank):
        variables = {**shared, "RANK": rank, "LOCAL_RANK": rank} if launched else {}
        environment = {**os.environ, "PYTHONPATH": PATH, **{name: str(value) for name, value in variables.items()}}
        processes.append(WARM.Process(target=_as_rank, args=(environment, output, function, *arguments)))
        processes[-1].start()
    return processes


def _kill_groups(processes):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _command_line(*flags):
    from surestep.cli import main

    sys.argv[1:] = flags
    main()


class Job:
    """The command line on `world` real ranks, without a launcher and without the wait for imports."""

    def __init__(self, world, *flags, terminal=None):
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        words = [str(flag) for flag in flags]
        self.ranks = _fork(world, terminal or self._file.name, _command_line, [words] * world, launched=world > 1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _kill_groups(self.ranks)
        self._file.close()

    @property
    def output(self):
        return Path(self._file.name).read_text()

    def wait_for(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert any(rank.is_alive() for rank in self.ranks) and time.monotonic() < deadline, self.output
            time.sleep(0.01)

    def exit_codes(self, timeout=120):
        for rank in self.ranks:
            rank.join(timeout)
            assert not rank.is_alive(), self.output
        return [rank.exitcode for rank in self.ranks]


class Team:
    """Real ranks that are started once, and then run any test function together."""

    def __init__(self, world, launched=True):
        self.launched = launched
        self.world, self.ranks, self.links = world, [], []

    def attempt(self, function, *arguments, **keywords):
        """Each rank's result, or its exception."""
        if not self.ranks:
            self.links, theirs = zip(*(WARM.Pipe() for _ in range(self.world)), strict=True)
            self.ranks = _fork(self.world, None, _serve, [[link] for link in theirs], self.launched)
            for link in theirs:
                link.close()
        try:
            for link in self.links:
                link.send_bytes(
                    pickle.dumps((function, arguments, keywords, os.environ.get("ACCELERATE_USE_CPU", "false")))
                )
            results = []
            for link in self.links:
                assert link.poll(120), f"a rank hangs; the others gave {results}"
                results.append(pickle.loads(link.recv_bytes()))
        except BaseException:
            self.close()
            raise
        return results

    def run(self, function, *arguments, **keywords):
        results = self.attempt(function, *arguments, **keywords)
        for result in results:
            if isinstance(result, Exception):
                self.close()
                raise result
        return results

    def close(self):
        _kill_groups(self.ranks)
        self.ranks = []


def _serve(link):
    while True:
        function, arguments, keywords, os.environ["ACCELERATE_USE_CPU"] = pickle.loads(link.recv_bytes())
        try:
            result = function(*arguments, **keywords)
        except Exception as error:
            error.add_note(traceback.format_exc())
            result = error
        link.send_bytes(pickle.dumps(result))
        torch.use_deterministic_algorithms(False)  # It belongs to the process.
        spare_the_collector()
