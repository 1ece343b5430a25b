"""This process among the others: its device, and what the ranks say to each other besides gradients.

Setting up this process's device.

Helps gloo to connect machines. NCCL finds a network by itself, but gloo goes by the machine's name.

What a launcher tells its processes, and how they find and leave each other.
"""

import atexit
import copy
import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedDataParallelKwargs, PartialState
from accelerate.utils import parse_flag_from_env, patch_environment
from accelerate.utils.memory import should_reduce_batch_size

from .. import seeding
from ..config import Config
from ..errors import SurestepError
from .optimizer_step import reset_accelerate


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
    store, rank, dp_size = next(dist.rendezvous("env://", timeout=timeout))
    name, deadline = secrets.token_hex(8), time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"surestep/ask/{rank}", name)
        name = store.get(f"surestep/answer/{name}").decode()
        store.set(f"{name}/heard/{rank}", "")
    else:
        for other in range(1, dp_size):
            while not store.check([f"{name}/heard/{other}"]) and time.monotonic() < deadline:
                store.set(f"surestep/answer/{store.get(f'surestep/ask/{other}').decode()}", name)
                time.sleep(0.005)
    device = None if cpu else torch.accelerator.current_accelerator()
    backend = dist.get_default_backend_for_device(device or "cpu")
    dist.init_process_group(
        backend, timeout=timeout, world_size=dp_size, rank=rank, store=dist.PrefixStore(name, store)
    )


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
    dp_size = os.environ.get("WORLD_SIZE", "1")
    if os.environ.get("LOCAL_WORLD_SIZE") == dp_size or dp_size == "1":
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


def choose_kernels(config: Config) -> None:
    """These settings belong to the process. One that the user has not given stays as their script left it."""
    if config.deterministic or config.bitwise:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Read when cuBLAS starts.
    if config.given("deterministic"):
        torch.use_deterministic_algorithms(config.deterministic)
    elif config.bitwise:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if config.given("tf32"):
        torch.backends.cuda.matmul.allow_tf32 = config.tf32
        torch.backends.cudnn.allow_tf32 = config.tf32
    if config.given("cudnn_benchmark") or config.bitwise:
        torch.backends.cudnn.benchmark = config.cudnn_benchmark


class _ThroughModule:
    """Stands in for the default generator of a device whose module does not hand it out, such as Apple's MPS."""

    def __init__(self, module: Any) -> None:
        self.manual_seed = module.manual_seed
        self.get_state = module.get_rng_state
        self.set_state = module.set_rng_state


def generator_of(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    if not hasattr(module, "default_generators"):
        return _ThroughModule(module)
    module.init()
    return module.default_generators[module.current_device()]


Result = TypeVar("Result")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)


class Ranks:
    """Owns the Accelerator and the process groups. All ranks must make the same calls in the same order."""

    def __init__(self, config: Config, make_plugin: Callable[[], DeepSpeedPlugin] | None = None) -> None:
        choose_kernels(config)
        reset_accelerate()  # It keeps its state for the life of the process. A second Trainer may want another stage.
        cpu = uses_cpu()
        timeout = timedelta(seconds=config.timeout)
        # The options have taken in the launcher's settings, which Accelerate would apply a second time.
        with patch_environment(
            accelerate_use_deepspeed=make_plugin is not None,
            accelerate_use_cpu=False,
            accelerate_use_fsdp=False,
            accelerate_config_ds_fields="",
            accelerate_gradient_accumulation_steps=1,
        ):
            # Without this first, each CPU rank under DeepSpeed takes itself for a world of one.
            with reaching_other_hosts():
                meet_afresh(cpu, timeout)
                PartialState(cpu=cpu, timeout=timeout)
            self.accelerator = Accelerator(
                cpu=cpu and make_plugin is None,
                mixed_precision=config.mixed_precision,
                deepspeed_plugin=make_plugin() if make_plugin else None,
                step_scheduler_with_optimizer=False,
                kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=config.find_unused_parameters)],
            )
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.dp_rank: int = self.accelerator.process_index
        self.dp_size: int = self.accelerator.num_processes
        if int(os.environ.get("WORLD_SIZE", self.dp_size)) != self.dp_size:
            raise SurestepError(
                f"The launcher started {os.environ['WORLD_SIZE']} processes, but this one joined {self.dp_size}. "
                "Start them with accelerate launch, torchrun or deepspeed."
            )
        if self.device.type != "cpu":
            seeding.include_device(generator_of(self.device))
        # Such a device works behind the host, which waits whenever it reads a number.
        self.device_is_async = self.device.type != "cpu"
        self._timeout = timeout
        self._hosts = group_of_hosts(dist.group.WORLD, timeout) if self.dp_size > 1 else None

    @property
    def dp_group(self) -> dist.ProcessGroup | None:
        """The process group over which gradients are reduced and weights are sharded."""
        return dist.group.WORLD

    def in_thread(self, name: str) -> "Ranks":
        """These ranks with a group of their own, for a thread whose collectives run beside the main one's."""
        ranks = copy.copy(self)
        ranks._hosts = group_of_hosts(dist.group.WORLD, self._timeout, name) if self.dp_size > 1 else None
        return ranks

    def kept_for_log(self, value: Any) -> Any:
        """A number without its graph. It stays on a device that lags, and is read with the others at the log line."""
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone() if self.device_is_async else value.item()

    def exchange(self, numbers: Sequence[float]) -> list[list[float]]:
        """Every rank's numbers, in one collective. All ranks must give equally many."""
        rows = torch.empty(self.dp_size, len(numbers), dtype=torch.float64)
        dist.all_gather(list(rows), torch.tensor(numbers, dtype=torch.float64), group=self._hosts)
        return rows.tolist()

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value."""
        values = [value] * self.dp_size
        if self.dp_size > 1:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def on_every_rank(self, work: Callable[[], Result]) -> list[Result]:
        """Do `work` on every rank, and wait. If it fails on one, as on a full disk, it fails on all with that error."""
        result, failure = None, None
        try:
            result = work()
        except (SurestepError, OSError) as error:
            failure = str(error) if self.dp_size == 1 or self.rank == 0 else f"rank {self.rank}: {error}"
        results = self.gather((result, failure))
        for _, failure in results:
            if failure is not None:
                raise SurestepError(failure)
        return [result for result, _ in results]  # type: ignore[misc]

    def on_rank0(self, work: Callable[[], Result]) -> Result:
        """Do `work` on rank 0. Every rank gets its result or its error."""
        return self.on_every_rank(work if self.rank == 0 else lambda: None)[0]  # type: ignore[arg-type,return-value]

    def on_each_machine(self, work: Callable[[], Result]) -> Result:
        """Do `work` on the first rank of each machine. Every rank gets its own machine's result, or any error."""
        first_here = self.rank - self.accelerator.local_process_index
        return self.on_every_rank(work if self.rank == first_here else lambda: None)[first_here]  # type: ignore[arg-type,return-value]
