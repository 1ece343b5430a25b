"""Throughput, memory, and where a step's time goes.

Training figures since the last log line. Values stay on the device until someone needs them.
"""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch

from ..backend import Ranks
from ..checkpoint.background import peak_memory
from ..config import Config
from ..data.plan import Step, Weights
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..state import Progress
from ..storage.history import RecentLosses
from .objective import SKIP, weight_of

log = WrappedLogger(__name__)


# A number to log: key, value, weight and factor. The mean of a key is sum(value * weight * factor) / sum(weight).
Entry = tuple[str, Any, float, float]
# Starts the keys of the loss's terms. Each term has its own weights, so the loss is the sum of their means.
TERM = "loss:"
NORM = "grad_norm"
RECENT_NORMS = 50
LAST = 1 << 32  # The place of what comes after a step's micro-batches.


def entries_of(
    ranks: Ranks, scalars: Mapping[str, Any], terms: list[tuple[str, float]], weights: Weights
) -> list[Entry]:
    """What one micro-batch adds to the logged figures."""
    if len(weights) > 1 and not any(key in weights for key, _ in terms):
        raise SurestepError(
            f"batch_weight gives weights for {[key for key in weights if key]}, but the loss is made of "
            f"{[key for key, _ in terms]}. Use the same keys, or return one number."
        )
    kept = ranks.kept_for_log
    entries = [(TERM + key, kept(scalars[key]), weight_of(weights, key), factor) for key, factor in terms]
    entries += [(key, kept(value), weight_of(weights, key), 1.0) for key, value in scalars.items() if key != "loss"]
    return entries


def to_floats(values: Sequence[Any]) -> list[float]:
    """Read numbers and single-number tensors with one transfer for each device and dtype."""
    floats = list(values)
    kinds = defaultdict(list)
    for index, value in enumerate(floats):
        if type(value) is not float and isinstance(value, torch.Tensor):
            kinds[value.device, value.dtype].append(index)
    for indices in kinds.values():
        for index, value in zip(indices, torch.stack([floats[i] for i in indices]).tolist(), strict=True):
            floats[index] = value
    return floats


def means(sums: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Each key's weighted mean, with the loss's terms added up as "loss"."""
    figures = {key: total / weight for key, (total, weight) in sums.items() if weight}
    terms = [figures.pop(key) for key in sorted(figures) if key.startswith(TERM)]
    return {"loss": sum(terms), **figures} if terms else figures


def logs_training(config: Config, progress: Progress, has_eval: bool) -> bool:
    """Every `log_step` steps, and with the eval of an epoch that is shorter than that."""
    if progress.step % config.log_step == 0:
        return True
    if not (has_eval and config.eval_strategy == "epoch" and progress.is_due("epoch", 1, config.eval_epoch)):
        return False
    # A monitored training figure counts for patience at each line, and more lines would change the run.
    is_monitored = (config.monitor or "").startswith(("train/", "train_"))
    return progress.step - max(progress.evaluated_at, 0) < config.log_step and not is_monitored


class Meter:
    """Owns the sums behind the next log line, and the counts of skipped and bad steps."""

    def __init__(self, ranks: Ranks, config: Config, by_cli: bool = False) -> None:
        self.ranks = ranks
        self.config = config
        self.extras: dict[str, float] = {}  # Callbacks add these to each training line.
        self.by_cli = by_cli  # Whether the command line has made the run.
        self.pending: list[tuple[int, int, list[Entry]]] = []
        self.sums: dict[str, list[float]] = {}
        self.skipped = self.bad_in_a_row = 0
        self.recent = RecentLosses()
        self.recent_norms: dict[str, list[float]] = {}  # For a launch or a fork that turns skip_spikes on.
        self.marks: dict[str, float] = {}  # Single steps that the next line names, since its mean would hide them.

    def add(self, step: int, entries: list[Entry], place: int) -> None:
        self.pending.append((step, place, entries))

    def _collect(self) -> None:
        """Fold the pending steps of all ranks into the sums, by step and place: no bit depends on when, or on ranks."""
        values = iter(to_floats([entry[1] for _, _, entries in self.pending for entry in entries]))
        mine = [
            (step, place, key, next(values) * factor * weight, weight)
            for step, place, entries in self.pending
            for key, _, weight, factor in entries
        ]
        self.pending = []
        by_step = defaultdict(list)
        for rows in self.ranks.gather(mine):
            for step, place, key, total, weight in rows:
                if weight:
                    by_step[step].append((place, key, total, weight))
        for step in sorted(by_step):
            self._fold(step, [row[1:] for row in sorted(by_step[step], key=lambda row: row[0])])

    def _fold(self, step: int, rows: Iterable[tuple[str, float, float]]) -> None:
        bad_loss = skipped = asked = False
        terms: dict[str, tuple[float, float]] = {}
        for key, total, weight in rows:
            if key.startswith(TERM):
                so_far = terms.get(key, (0.0, 0.0))
                terms[key] = so_far[0] + total, so_far[1] + weight
            asked |= key == SKIP and total > 0
            if math.isfinite(total):
                pair = self.sums.setdefault(key, [0.0, 0.0])
                pair[0] += total
                pair[1] += weight
                if key.startswith(NORM):
                    self.recent_norms[key] = [*self.recent_norms.get(key, ())[1 - RECENT_NORMS :], total]
            else:
                bad_loss |= key.startswith(TERM)
                skipped |= key.startswith(NORM)
        self.skipped += skipped
        # With fp16, a gradient that overflows while the loss is finite only means that the scale was too high.
        if not asked and (bad_loss or (skipped and self.config.mixed_precision != "fp16")):
            self.bad_in_a_row += 1
            self.marks.setdefault("nan_step", step)
        elif not skipped:
            self.bad_in_a_row = 0
        if terms and not bad_loss:
            self._look_for_a_spike(step, sum(total / weight for total, weight in terms.values()))
        if self.bad_in_a_row >= self.config.max_bad_steps:
            raise SurestepError(
                f"The loss or gradient was NaN or infinite in {self.bad_in_a_row} steps in a row, up to step {step}. "
                "Those updates were skipped, and the checkpoints are intact. Lower lr, raise max_bad_steps, or look at "
                f"the first of them with: {self.how_to_explain(step - self.bad_in_a_row + 1)}"
            )

    def _look_for_a_spike(self, step: int, loss: float) -> None:
        is_spike = self.recent.usual_below(loss) is not None
        if is_spike and self.config.log_step > 1 and loss > self.marks.get("spike_loss", -math.inf):
            self.marks |= {"spike_step": step, "spike_loss": loss}

    def how_to_explain(self, step: int) -> str:
        if self.by_cli:
            return f"surestep explain {shlex.quote(self.config.work_dir)} --step {step}"
        return f"trainer.explain({step})"

    def take(self) -> dict[str, float]:
        """The figures since the last call."""
        self._collect()
        figures, self.sums, self.marks = means(self.sums) | self.marks, {}, {}
        return figures | {"skipped_steps": self.skipped} if self.skipped else figures

    def state_dict(self) -> dict[str, Any]:
        self._collect()
        sums = {key: list(pair) for key, pair in self.sums.items()}
        counts = {"skipped": self.skipped, "bad_in_a_row": self.bad_in_a_row}
        recent = {"recent": list(self.recent.losses), "recent_norms": dict(self.recent_norms)}
        return {"sums": sums, **counts, **recent, "marks": dict(self.marks)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.pending, self.sums = [], state["sums"]
        self.skipped, self.bad_in_a_row = state["skipped"], state["bad_in_a_row"]
        self.recent, self.marks = RecentLosses(state.get("recent", ())), dict(state.get("marks", {}))
        self.recent_norms = dict(state.get("recent_norms", {}))


PHASES = ("data", "forward", "backward", "update", "other")


class Throughput:
    """Owns the counts and times since the last log line, without the time spent on eval and saving."""

    def __init__(self, ranks: Ranks, config: Config) -> None:
        self.ranks = ranks
        self.config = config
        self.flops_each: float | None = None  # For a padded token where lengths are known, else for an example.
        self.peak_tflops: float | None = None
        self._waits = ranks.device_is_async and config.log_timings  # A GPU's time can only be told apart by waiting.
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
                figures["utilisation"] = figures["tflops_per_second"] / self.peak_tflops / self.ranks.dp_size
        if self.config.log_timings:
            figures |= {f"{phase}_ms": 1000 * spent / self.steps for phase, spent in self.seconds.items()}
        self._hint(seconds)
        self.restart()
        return figures | {"memory_gb": peak_memory(self.ranks.device)}

    def _hint(self, seconds: float) -> None:
        # Without waiting, a GPU works while the host loads, and the host's time says nothing.
        self._data_seconds += self.seconds["data"]
        self._all_seconds += seconds
        sure = self.config.log_timings or (not self.ranks.device_is_async and self._all_seconds > 30)
        if sure and not self._hinted and self._data_seconds > 0.5 * self._all_seconds:
            self._hinted = True
            share = self._data_seconds / self._all_seconds
            log.warning(
                f"The loader is the bottleneck: {share:.0%} of the time goes to waiting for data. "
                f"Raise num_workers from {self.config.num_workers}, or prepare the examples beforehand."
            )
