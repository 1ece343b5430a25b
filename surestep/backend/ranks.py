"""This process among the others: its device, and what the ranks say to each other besides gradients."""

import copy
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedDataParallelKwargs, PartialState
from accelerate.utils import patch_environment

from .. import seeding
from ..config import Config
from ..errors import SurestepError
from .device import choose_kernels, generator_of
from .launcher import group_of_hosts, meet_afresh, uses_cpu
from .network import reaching_other_hosts
from .private import reset_accelerate

Result = TypeVar("Result")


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
        self.world: int = self.accelerator.num_processes
        if int(os.environ.get("WORLD_SIZE", self.world)) != self.world:
            raise SurestepError(
                f"The launcher started {os.environ['WORLD_SIZE']} processes, but this one joined {self.world}. "
                "Start them with accelerate launch, torchrun or deepspeed."
            )
        if self.device.type != "cpu":
            seeding.include_device(generator_of(self.device))
        # Such a device works behind the host, which waits whenever it reads a number.
        self.device_lags = self.device.type != "cpu"
        self._timeout = timeout
        self._hosts = group_of_hosts(dist.group.WORLD, timeout) if self.world > 1 else None

    def in_thread(self, name: str) -> "Ranks":
        """These ranks with a group of their own, for a thread whose collectives run beside the main one's."""
        ranks = copy.copy(self)
        ranks._hosts = group_of_hosts(dist.group.WORLD, self._timeout, name) if self.world > 1 else None
        return ranks

    def kept_for_log(self, value: Any) -> Any:
        """A number without its graph. It stays on a device that lags, and is read with the others at the log line."""
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone() if self.device_lags else value.item()

    def exchange(self, numbers: Sequence[float]) -> list[list[float]]:
        """Every rank's numbers, in one collective. All ranks must give equally many."""
        rows = torch.empty(self.world, len(numbers), dtype=torch.float64)
        dist.all_gather(list(rows), torch.tensor(numbers, dtype=torch.float64), group=self._hosts)
        return rows.tolist()

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def on_every_rank(self, work: Callable[[], Result]) -> list[Result]:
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

    def on_rank0(self, work: Callable[[], Result]) -> Result:
        """Do `work` on rank 0. Every rank gets its result or its error."""
        return self.on_every_rank(work if self.rank == 0 else lambda: None)[0]  # type: ignore[arg-type,return-value]

    def on_each_machine(self, work: Callable[[], Result]) -> Result:
        """Do `work` on the first rank of each machine. Every rank gets its own machine's result, or any error."""
        first_here = self.rank - self.accelerator.local_process_index
        return self.on_every_rank(work if self.rank == first_here else lambda: None)[first_here]  # type: ignore[arg-type,return-value]
