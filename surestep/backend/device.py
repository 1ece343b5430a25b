"""Setting up this process's device."""

import os

import torch

from ..config import Config


def choose_kernels(config: Config) -> None:
    """These settings belong to the process. One that the user has not given stays as their script left it."""
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Read when cuBLAS starts.
    if config.given("deterministic"):
        torch.use_deterministic_algorithms(config.deterministic)
    if config.given("tf32"):
        torch.backends.cuda.matmul.allow_tf32 = config.tf32
        torch.backends.cudnn.allow_tf32 = config.tf32
    if config.given("cudnn_benchmark"):
        torch.backends.cudnn.benchmark = config.cudnn_benchmark


def generator_of(device: torch.device) -> torch.Generator | None:
    """The default generator of a device that has one of its own."""
    if device.type == "cpu":
        return None
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    module = torch.get_device_module(device)
    module.init()
    return module.default_generators[module.current_device()]
