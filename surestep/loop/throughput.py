"""Throughput, memory, and where a step's time goes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter

import torch

from ..backend import Ranks
from ..config import Config
from ..data.plan import Step
from ..messages import WrappedLogger
from ..run.memory import peak_memory

log = WrappedLogger(__name__)

PHASES = ("data", "forward", "backward", "update", "other")


class Throughput:
    """Owns the counts and times since the last log line, without the time spent on eval and saving."""

    def __init__(self, ranks: Ranks, config: Config) -> None:
        self.ranks = ranks
        self.config = config
        self.flops_each: float | None = None  # For a padded token where lengths are known, else for an example.
        self.peak_tflops: float | None = None
        self._waits = ranks.device_lags and config.log_timings  # A GPU's time can only be told apart by waiting.
        self._pauses = 0
        self._hinted = False
        self._data_seconds = self._all_seconds = 0.0  # Since the launch.
        self.restart()

    def restart(self) -> None:
        self.seconds, self._last = dict.fromkeys(PHASES, 0.0), perf_counter()
        self.steps = self.examples = self.tokens = self.padded = self.ids = 0

    def lap(self, phase: str) -> None:
        """The time since the last call went to `phase`."""
        if self._waits:
            torch.accelerator.synchronize()
        now = perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now

    def count(self, step: Step) -> None:
        self.steps += 1
        self.examples += step.examples
        if step.padded:
            self.tokens += step.tokens
            self.padded += step.padded
        elif (
            step.micro_batches
            and isinstance(batch := step.micro_batches[0].batch, Mapping)
            and torch.is_tensor(ids := batch.get("input_ids"))
        ):
            self.ids += step.examples * ids[0].numel()

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = perf_counter()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._last += perf_counter() - began

    def take(self, is_unpadded: bool) -> dict[str, float]:
        self.lap("other")
        seconds = max(sum(self.seconds.values()), 1e-9)
        figures = {"examples_per_second": self.examples / seconds}
        if self.tokens or self.ids:
            figures["tokens_per_second"] = (self.tokens or self.ids) / seconds
        if self.padded:
            figures["padding"] = 0.0 if is_unpadded else 1 - self.tokens / self.padded
        if self.flops_each:
            flops = self.flops_each * (self.padded or self.examples)
            figures |= {"flops_per_step": flops / self.steps, "tflops_per_second": flops / seconds / 1e12}
            if self.peak_tflops:
                figures["utilisation"] = figures["tflops_per_second"] / self.peak_tflops / self.ranks.world
        if self.config.log_timings:
            figures |= {f"{phase}_ms": 1000 * spent / self.steps for phase, spent in self.seconds.items()}
        self._hint(seconds)
        self.restart()
        return figures | {"memory_gb": peak_memory(self.ranks.device)}

    def _hint(self, seconds: float) -> None:
        # Without waiting, a GPU works while the host loads, and the host's time says nothing.
        self._data_seconds += self.seconds["data"]
        self._all_seconds += seconds
        sure = self.config.log_timings or (not self.ranks.device_lags and self._all_seconds > 30)
        if sure and not self._hinted and self._data_seconds > 0.5 * self._all_seconds:
            self._hinted = True
            share = self._data_seconds / self._all_seconds
            log.warning(
                f"The loader is the bottleneck: {share:.0%} of the time goes to waiting for data. "
                f"Raise num_workers from {self.config.num_workers}, or prepare the examples beforehand."
            )
