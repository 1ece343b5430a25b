"""Real launchers and ranks. A Team is started once, and then runs any test function on all of its ranks."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Listener
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
TOY = ["--task", "tests/toys.py:task", "--batch_size", "2", "--global_batch_size", "8", "--lr", "1e-2"]
TOY += ["--max_steps", "12", "--warmup_steps", "2", "--log_step", "1", "--log_to", "none"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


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
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}{os.pathsep}{ROOT / 'tests/released'}",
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


class Team:
    def __init__(self, world):
        self.world, self.process = world, None

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        address = f"{self.folder.name}/socket"
        with Listener(address) as listener:
            listener._listener._socket.settimeout(120)
            self.process = start([*torchrun(self.world), __file__, address], stdout=None, stderr=None)
            links = [listener.accept() for _ in range(self.world)]
        self.links = [link for _, link in sorted((link.recv(), link) for link in links)]

    def attempt(self, function, *arguments, **keywords):
        """Each rank's result, or its exception."""
        if self.process is None:
            self._start()
        try:
            for link in self.links:
                link.send_bytes(pickle.dumps((function, arguments, keywords)))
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
        if self.process is not None:
            kill(self.process)
            self.folder.cleanup()
        self.process = None


def serve(address):
    link = Client(address)
    link.send(int(os.environ["RANK"]))
    while True:
        function, arguments, keywords = pickle.loads(link.recv_bytes())
        try:
            result = function(*arguments, **keywords)
        except Exception as error:
            error.add_note(traceback.format_exc())
            result = error
        link.send_bytes(pickle.dumps(result))


if __name__ == "__main__":
    serve(sys.argv[1])
