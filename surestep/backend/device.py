"""Setting up this process's device."""

import os
from typing import Any

import torch

from ..config import Config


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
