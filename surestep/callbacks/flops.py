"""Estimates the work of a step, from which the log gives TFLOP/s and the device's utilisation."""

from typing import TYPE_CHECKING

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .base import Bystander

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


class Flops(Bystander):
    def on_step_end(self, trainer: "Trainer") -> None:
        step, throughput = trainer.stepper.step, trainer.stepper.throughput
        if throughput.flops_each is not None or not step.micro_batches:
            return
        # Counted in a forward pass of its own, because counting changes the kernels, and so the bits.
        micro, fast_path = step.micro_batches[0], torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # Fused kernels are not counted.
        with trainer.evaluating(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            trainer.eval_runner.forward(trainer.feed.place(micro.batch))
        torch.backends.mha.set_fastpath_enabled(fast_path)
        # The backward pass costs one forward for the activations, and one for the weights that are trained.
        passes = 2 + trainer.get_model_param_count(trainable_only=True) / trainer.get_model_param_count()
        throughput.flops_each = passes * counter.get_total_flops() / (micro.padded or len(micro.items) or 1)
        throughput.peak_tflops = trainer.config.peak_tflops or _known_peak(trainer)
