"""Callbacks that measure a run without changing it: per-layer norms, FLOP counts, and torch's profiler."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ..messages import WrappedLogger
from .base import Observer

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)

# The peak TFLOP/s of dense 16-bit matrix products, by a substring of the GPU's name. The first match counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "V100": 125,
}


class LayerNorms(Observer):
    """Logs the norm of each layer's weights and of its gradients, at every step that logs."""

    def __init__(self) -> None:
        self._squared_norms: dict[str, float] = defaultdict(float)  # Summed over all optimizers of the step.

    def on_before_update(self, trainer: "Trainer") -> None:
        current_step = trainer.train_state["step"] + 1
        if current_step % trainer.config.log_step == 0:
            for norm in trainer.runtime.parameter_norms():
                self._squared_norms[f"{norm.metric}/{norm.layer}"] += norm.value * norm.value

    def on_step_end(self, trainer: "Trainer") -> None:
        if self._squared_norms:
            trainer.log({name: math.sqrt(square) for name, square in self._squared_norms.items()}, "layers")
            self._squared_norms.clear()


class Flops(Observer):
    """Estimates the FLOPs of training once, so that the log can report TFLOP/s and model FLOPs utilization (MFU)."""

    def on_step_end(self, trainer: "Trainer") -> None:
        step = trainer.step_runner.step
        throughput = trainer.step_runner.throughput
        if throughput.flops_per_item is not None or not step.micro_batches:
            return
        micro_batch = step.micro_batches[0]

        # The counter does not know the fused attention kernels, so they are turned off. That changes the numerical
        # results, so the FLOPs are counted in an extra forward pass, and not in the training step.
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        with trainer.evaluating(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            trainer.eval_runner.forward(trainer.data_pipeline.to_device(micro_batch.batch))
        torch.backends.mha.set_fastpath_enabled(had_fast_path)

        # In units of a forward pass: 1 for itself, 1 for the activations' gradients, and up to 1 for the weights'
        # gradients, in proportion to the share of the weights that is trained.
        passes = 2 + trainer.get_model_param_count(trainable_only=True) / trainer.get_model_param_count()
        tokens_or_examples = micro_batch.padded_tokens or len(micro_batch.items) or 1
        throughput.flops_per_item = passes * counter.get_total_flops() / tokens_or_examples
        throughput.peak_tflops = trainer.config.peak_tflops or _look_up_peak_tflops(trainer)


def _look_up_peak_tflops(trainer: "Trainer") -> float | None:
    """Return the GPU's peak TFLOP/s, if the GPU is in `PEAK_TFLOPS` and the run uses 16-bit precision."""
    if trainer.runtime.device.type != "cuda" or trainer.config.mixed_precision == "no":
        return None
    device_name = torch.cuda.get_device_name()
    return next((peak for name, peak in PEAK_TFLOPS.items() if name in device_name), None)


class Profiler(Observer):
    """Runs torch.profiler over a range of steps, and writes each rank's trace and table to profile/."""

    def __init__(self, first_step: int, last_step: int) -> None:
        self.first_step = first_step
        self.last_step = last_step
        self._profile: torch.profiler.profile | None = None

    def on_step_start(self, trainer: "Trainer") -> None:
        current_step = trainer.train_state["step"] + 1
        if self._profile is None and self.first_step <= current_step <= self.last_step:
            self._profile = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profile.start()

    def on_step_end(self, trainer: "Trainer") -> None:
        if trainer.train_state["step"] >= self.last_step:
            self._stop_and_write(trainer)

    def on_train_end(self, trainer: "Trainer") -> None:
        self._stop_and_write(trainer)

    def _stop_and_write(self, trainer: "Trainer") -> None:
        if self._profile is None:
            return
        self._profile.stop()
        ranks = trainer.run.ranks
        path = trainer.work_dir / "profile" / f"rank_{ranks.rank}.json"
        path.parent.mkdir(exist_ok=True)
        self._profile.export_chrome_trace(str(path))
        sort_by = "self_device_time_total" if ranks.device_is_async else "self_cpu_time_total"
        table = self._profile.key_averages().table(sort_by=sort_by, row_limit=40)
        path.with_suffix(".txt").write_text(table, "utf-8")
        log.info(f"The profiler's trace is in {path}; open it in Perfetto. A summary table is beside it.")
        self._profile = None
