"""torch.profiler over chosen steps.

Logs each layer's parameter and gradient norm at every log step.

Estimates the work of a step, from which the log gives TFLOP/s and the device's utilisation.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ..loop.meter import to_floats
from ..messages import WrappedLogger
from .base import Observer

log = WrappedLogger(__name__)


if TYPE_CHECKING:
    from ..engine import Trainer

# Dense 16-bit TFLOP/s, by a part of the device's name. The first match counts.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "V100": 125,
}


def _known_peak(trainer: "Trainer") -> float | None:
    if trainer.run.ranks.device.type != "cuda" or trainer.config.mixed_precision == "no":
        return None
    return next((peak for part, peak in PEAKS.items() if part in torch.cuda.get_device_name()), None)


class Flops(Observer):
    def on_step_end(self, trainer: "Trainer") -> None:
        step, throughput = trainer.step_runner.step, trainer.step_runner.throughput
        if throughput.flops_each is not None or not step.micro_batches:
            return
        # Counted in a forward pass of its own, because counting changes the kernels, and so the bits.
        micro, fast_path = step.micro_batches[0], torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # Fused kernels are not counted.
        with trainer.evaluating(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            trainer.eval_runner.forward(trainer.data_pipeline.place(micro.batch))
        torch.backends.mha.set_fastpath_enabled(fast_path)
        # The backward pass costs one forward for the activations, and one for the weights that are trained.
        passes = 2 + trainer.get_model_param_count(trainable_only=True) / trainer.get_model_param_count()
        throughput.flops_each = passes * counter.get_total_flops() / (micro.padded or len(micro.items) or 1)
        throughput.peak_tflops = trainer.config.peak_tflops or _known_peak(trainer)


if TYPE_CHECKING:
    from ..engine import Trainer


def squared_norms(trainer: "Trainer") -> Iterator[tuple[str, str, float]]:
    """Before an update, of each parameter and of its gradient: which of the two it is, its layer, and the square."""
    norms = trainer.backend.norms(trainer.step_runner.updater)
    for (name, kind), norm in zip(norms, to_floats(list(norms.values())), strict=True):
        yield kind, name.rpartition(".")[0] or name, norm * norm


class LayerNorms(Observer):
    def __init__(self) -> None:
        self.squares: dict[str, float] = defaultdict(float)

    def on_before_update(self, trainer: "Trainer") -> None:
        if (trainer.train_state["step"] + 1) % trainer.config.log_step == 0:
            for kind, layer, square in squared_norms(trainer):
                self.squares[f"{kind}/{layer}"] += square

    def on_step_end(self, trainer: "Trainer") -> None:
        if self.squares:
            trainer.log({name: math.sqrt(total) for name, total in self.squares.items()}, "layers")
            self.squares.clear()


if TYPE_CHECKING:
    from ..engine import Trainer


class Profiler(Observer):
    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = first, last
        self.running: torch.profiler.profile | None = None

    def on_step_start(self, trainer: "Trainer") -> None:
        if self.running is None and self.first <= trainer.train_state["step"] + 1 <= self.last:
            self.running = torch.profiler.profile(record_shapes=True, acc_events=True)
            self.running.start()

    def on_step_end(self, trainer: "Trainer") -> None:
        if trainer.train_state["step"] >= self.last:
            self.on_train_end(trainer)

    def on_train_end(self, trainer: "Trainer") -> None:
        if self.running is not None:
            self.running.stop()
            path = trainer.work_dir / "profile" / f"rank_{trainer.run.ranks.rank}.json"
            path.parent.mkdir(exist_ok=True)
            self.running.export_chrome_trace(str(path))
            order = "self_device_time_total" if trainer.run.ranks.device_is_async else "self_cpu_time_total"
            path.with_suffix(".txt").write_text(self.running.key_averages().table(sort_by=order, row_limit=40), "utf-8")
            log.info(f"The profile is in {path}, for Perfetto, with a table beside it.")
            self.running = None
