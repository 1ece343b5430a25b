"""Starting the ranks, and what they say to each other besides gradients."""

import os
import secrets
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import parse_flag_from_env, patch_environment

from ..config import Config
from ..errors import SurestepError

Result = TypeVar("Result")


def uses_cpu() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()


def refuse_unsupported() -> None:
    names = {
        "FSDP": "FSDP",
        "MEGATRON_LM": "Megatron-LM",
        "PARALLELISM_CONFIG": "tensor, context or sequence parallelism (parallelism_config)",
    }
    if asked := [name for key, name in names.items() if parse_flag_from_env(f"ACCELERATE_USE_{key}")]:
        raise SurestepError(
            f"The launcher asks for {' and '.join(asked)}, which surestep does not support. "
            "Take it out of the launcher's flags or config, and shard the model with --deepspeed zero3."
        )


def _meet_afresh(cpu: bool, timeout: timedelta) -> None:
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
    for other in range(1, world) if rank == 0 else ():
        while not store.check([f"{name}/heard/{other}"]) and time.monotonic() < deadline:
            store.set(f"surestep/answer/{store.get(f'surestep/ask/{other}').decode()}", name)
            time.sleep(0.005)
    device = None if cpu else torch.accelerator.current_accelerator()
    backend = dist.get_default_backend_for_device(device or "cpu")
    dist.init_process_group(backend, timeout=timeout, world_size=world, rank=rank, store=dist.PrefixStore(name, store))


class Ranks:
    def __init__(self, config: Config, plugin: Callable[[], Any] | None = None) -> None:
        self.started_at = time.monotonic()
        # Accelerate keeps its state for the life of the process. A second Trainer may want another precision or stage.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        cpu, timeout = uses_cpu(), timedelta(seconds=config.timeout)
        _meet_afresh(cpu, timeout)
        # The options have taken in the launcher's settings, which Accelerate would apply a second time.
        with patch_environment(
            accelerate_use_deepspeed=plugin is not None, accelerate_use_cpu=False, accelerate_config_ds_fields="",
            accelerate_gradient_accumulation_steps=1,
        ):  # fmt: skip
            # Without this first, each CPU rank under DeepSpeed takes itself for a world of one.
            PartialState(cpu=cpu, timeout=timeout)
            self.accelerator = Accelerator(
                cpu=cpu and plugin is None,
                mixed_precision=config.mixed_precision,
                deepspeed_plugin=plugin() if plugin else None,
                step_scheduler_with_optimizer=False,
                kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=config.find_unused_parameters)],
            )
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.world: int = self.accelerator.num_processes
        if int(os.environ.get("WORLD_SIZE", self.world)) != self.world:
            raise SurestepError(
                f"The launcher started {os.environ['WORLD_SIZE']} processes, but this one joined {self.world}. "
                "Start them with accelerate launch, torchrun or deepspeed."
            )
        # Small messages travel between hosts, so that they never make a GPU wait.
        self.group = dist.new_group(backend="gloo", timeout=timeout) if self.world > 1 else None

    def exchange(self, numbers: Sequence[float]) -> list[list[float]]:
        """Every rank's numbers, in one collective. All ranks must give equally many."""
        rows = torch.empty(self.world, len(numbers), dtype=torch.float64)
        dist.all_gather(list(rows), torch.tensor(numbers, dtype=torch.float64), group=self.group)
        return rows.tolist()

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def everywhere(self, work: Callable[[], Result]) -> list[Result]:
        """Do `work` on every rank, and wait. If it fails on one, as on a full disk, it fails on all with that error."""
        result, failure = None, None
        try:
            result = work()
        except (SurestepError, OSError) as error:
            failure = str(error) if self.world == 1 or self.rank == 0 else f"rank {self.rank}: {error}"
        results = self.gather((result, failure))
        for _, failure in results:
            if failure is not None:
                raise SurestepError(failure)
        return [result for result, _ in results]  # type: ignore[misc]

    def first(self, work: Callable[[], Result]) -> Result:
        """Do `work` on rank 0. Every rank gets its result or its error."""
        return self.everywhere(work if self.rank == 0 else lambda: None)[0]  # type: ignore[arg-type,return-value]

    def close(self) -> None:
        if dist.is_initialized():
            self.gather(None)
            dist.destroy_process_group()
