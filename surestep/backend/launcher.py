"""What a launcher tells its processes, and how they find and leave each other."""

import atexit
import os
import secrets
import socket
import time
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from accelerate.utils import parse_flag_from_env

from ..errors import SurestepError
from .network import reaching_other_hosts


def free_port(host: str = "127.0.0.1") -> int:
    with socket.socket() as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]


def stand_in_for_a_launcher() -> None:
    """DeepSpeed needs a process group even for one process."""
    if "LOCAL_RANK" not in os.environ:
        os.environ.update(
            RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())
        )


def uses_cpu() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()


def refuse_unsupported() -> None:
    names = {
        "MEGATRON_LM": "Megatron-LM",
        "PARALLELISM_CONFIG": "tensor, context or sequence parallelism (parallelism_config)",
    }
    if asked := [name for key, name in names.items() if parse_flag_from_env(f"ACCELERATE_USE_{key}")]:
        raise SurestepError(
            f"The launcher asks for {' and '.join(asked)}, which surestep does not support. "
            "Take it out of the launcher's flags or config, and shard the model with --fsdp or --deepspeed zero3."
        )


def meet_afresh(cpu: bool, timeout: timedelta) -> None:
    """Start the process group under a name that no earlier attempt has used.

    torch's launcher keeps its store through --max_restarts, so restarted ranks would read the dead ones' addresses.
    Its restart count can differ between machines, so rank 0 picks a name, and answers each rank's own random word.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or dist.is_initialized():
        return
    store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
    name, deadline = secrets.token_hex(8), time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"surestep/ask/{rank}", name)
        name = store.get(f"surestep/answer/{name}").decode()
        store.set(f"{name}/heard/{rank}", "")
    else:
        for other in range(1, world):
            while not store.check([f"{name}/heard/{other}"]) and time.monotonic() < deadline:
                store.set(f"surestep/answer/{store.get(f'surestep/ask/{other}').decode()}", name)
                time.sleep(0.005)
    device = None if cpu else torch.accelerator.current_accelerator()
    backend = dist.get_default_backend_for_device(device or "cpu")
    dist.init_process_group(backend, timeout=timeout, world_size=world, rank=rank, store=dist.PrefixStore(name, store))


_main_groups: list[dist.ProcessGroup] = []


@cache
def group_of_hosts(everyone: dist.ProcessGroup, timeout: timedelta, thread: str = "main") -> dist.ProcessGroup:
    """Small messages travel between hosts, so that they never make a GPU wait.

    A group's threads poll for as long as `everyone` lives, so the Trainers of one process share it.
    """
    # gloo's threads let go of a collective's tensors just after it has ended, and need Python's lock for that.
    # One that asks for the lock while Python shuts down aborts the process, so they get a moment before.
    atexit.register(time.sleep, 0.1)
    with reaching_other_hosts():
        group = dist.new_group(dist.get_process_group_ranks(everyone), backend="gloo", timeout=timeout)
    if thread == "main":
        _main_groups.append(group)
    return group


def leave_together() -> None:
    """For the end of the process."""
    if dist.is_initialized():
        if _main_groups:
            dist.barrier(_main_groups[-1])
        _main_groups.clear()
        group_of_hosts.cache_clear()
        dist.destroy_process_group()
