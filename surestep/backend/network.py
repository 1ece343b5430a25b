"""Helps gloo to connect machines. NCCL finds a network by itself, but gloo goes by the machine's name."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import psutil
from accelerate.utils import patch_environment

from ..errors import SurestepError


def _name_is_of_no_use() -> bool:
    """Debian and Ubuntu have a machine's own name resolve to 127.0.1.1, which no other machine can reach."""
    try:
        return ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:
        return True


def _interface_towards_rank0() -> str | None:
    """None where that would be loopback: on rank 0's machine, if it was given by that same name."""
    with suppress(OSError, KeyError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))  # Picks a route, and sends nothing.
        mine = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == mine for each in addresses) and not ipaddress.ip_address(mine).is_loopback:
                return name
    return None


@contextmanager
def reaching_other_hosts() -> Iterator[None]:
    """Around the start of a process group."""
    world = os.environ.get("WORLD_SIZE", "1")
    if os.environ.get("LOCAL_WORLD_SIZE") == world or world == "1":
        yield
        return
    interface = _interface_towards_rank0() if "GLOO_SOCKET_IFNAME" not in os.environ and _name_is_of_no_use() else None
    try:
        with patch_environment(gloo_socket_ifname=interface) if interface else nullcontext():
            yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise SurestepError(
            f"The machines cannot reach each other over gloo: {str(error).splitlines()[0]}\n"
            "On each one, set GLOO_SOCKET_IFNAME to the network interface that joins them. This one has "
            f"{', '.join(psutil.net_if_addrs())}."
        ) from None
