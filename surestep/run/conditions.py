"""What `bitwise` cannot make equal. Checkpoints record it, and a launch that changes it warns."""

import platform
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..backend import Backend
from ..data.feed import Feed
from ..messages import WrappedLogger, differences
from .provenance import versions

log = WrappedLogger(__name__)

COMPUTING = ("surestep", "torch", "transformers", "peft", "numpy")  # The packages whose code computes a step.
THREADS = "the thread count"


def _processor() -> str:
    described = Path("/proc/cpuinfo")
    lines = described.read_text().splitlines() if described.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return _processor()
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return name_of(device) if name_of else device.type


class Conditions:
    def __init__(self, backend: Backend, feed: Feed) -> None:
        self.backend = backend
        self.feed = feed

    @cached_property
    def now(self) -> dict[str, Any]:
        """Empty without `bitwise`."""
        config, device, size = self.backend.config, self.backend.ranks.device, self.feed.sizes.batch_size
        if not config.bitwise:
            return {}
        is_offloaded = config.fsdp and config.fsdp_offload and device.type != "cpu"
        # FSDP's hooks cut a compiled graph at each block, and other operations are then fused.
        cuts = f" between FSDP's blocks {', '.join(config.fsdp_wrap)}".rstrip() if config.fsdp else ""
        return {
            "the device": device_name(device),
            "the optimizer's device": _processor() if is_offloaded else "the model's",
            THREADS: torch.get_num_threads(),
            "batch_size": size,
            "batch_tokens": self.feed.sizes.budget and str(self.feed.sizes.budget),
            "eval_batch_size": config.eval_batch_size or size,
            "mixed_precision": config.mixed_precision,
            "chunked_loss": config.chunked_loss,
            "tf32": config.tf32,
            "compile": config.compile and f"{config.compile}{cuts}",
            **{name: version for name, version in versions().items() if name in COMPUTING},
        }

    def say(self, is_new: bool) -> None:
        """At the start, on all ranks together."""
        config, now, world = self.backend.config, self.now, self.backend.ranks.world
        if not now:
            return
        limit = (
            f"micro-batches of up to {now['batch_tokens']}"
            if now["batch_tokens"]
            else f"batch_size {now['batch_size']}"
        )
        sizes = f"{limit} and global_batch_size {self.feed.sizes.global_batch}"
        log.info(
            f"bitwise: any layout gives these bits on {now['the device']}, with {now[THREADS]} thread(s) a process, "
            f"torch {now['torch']}, {sizes}."
        )
        for rank, theirs in enumerate(everyones := self.backend.ranks.gather(now)):
            if key := next((key for key in now if theirs.get(key) != everyones[0].get(key)), None):
                values = f"{everyones[0].get(key)} on rank 0 and {theirs.get(key)} on rank {rank}"
                log.warning(f"bitwise does not hold: {key} is {values}.")
                break
        counts_ranks = config.global_batch_size is None and (config.given("batch_size") or not config.batch_tokens)
        if is_new and (config.batch_size == "auto" or (counts_ranks and world > 1)):
            log.warning(
                "bitwise: the batch sizes have followed from this layout. A resume keeps them, but a new run on "
                f"another needs {sizes} for the same bits."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"bitwise": self.now} if self.now else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved, now = state.get("bitwise", {}), self.now
        if state["step"] >= self.feed.total_steps or not (saved or now):
            return
        if not now:
            log.warning("The run has had bitwise so far, and goes on without it: its bits now depend on the layout.")
        elif not saved:
            log.warning(f"bitwise holds only from here on: steps up to {state['step']:,} were made without it.")
        elif changes := differences({key: saved.get(key, now[key]) for key in now}, now):
            hint = f" OMP_NUM_THREADS={saved[THREADS]} sets the thread count." if saved[THREADS] != now[THREADS] else ""
            log.warning(
                f"bitwise does not hold across this resume: {'; '.join(changes)}. The run goes on, but may not end "
                f"with the bits of an unbroken one.{hint}"
            )
