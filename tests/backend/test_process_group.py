"""Two machines whose names resolve to loopback, as on Debian and Ubuntu. Each is a network namespace."""

import os
import shutil
import subprocess
import sys

import pytest

import toys
from launching import TOY, finish, start
from surestep import SurestepError
from surestep.backend.process_group import using_reachable_interface

ADDRESSES = ["10.231.0.1", "10.231.0.2"]


@pytest.fixture
def machines():
    names = [f"surestep{os.getpid()}_{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    commands = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [
            f"-n {name} {rest}" for rest in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.slow
def test_they_connect_over_the_interface_that_leads_to_rank_0(tmp_path, machines, unbroken):
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": ADDRESSES[0],
        "MASTER_PORT": "29500",
    }
    named = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"]
    train = [sys.executable, "train.py", *TOY, "--work_dir", tmp_path, "--timeout", 60]
    for process in [
        start(["ip", "netns", "exec", name, *named, *train], env=shared | {"RANK": str(rank)})
        for rank, name in enumerate(machines)
    ]:
        finish(process)
    assert "2 processes" in (tmp_path / "logs/rank_0.log").read_text()
    toys.assert_close(unbroken(), tmp_path)


def test_where_they_cannot_the_error_names_the_variable(monkeypatch):
    for name, value in {
        "WORLD_SIZE": "16",
        "LOCAL_WORLD_SIZE": "8",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SurestepError, match="set GLOO_SOCKET_IFNAME"), using_reachable_interface():
        raise RuntimeError("Gloo connectFullMesh failed with: Connection refused")
