"""All that differs between one process, DDP and DeepSpeed. No file outside this package asks which it is."""

from ..config import Config
from ..loggers import WrappedLogger
from . import zero_config
from .plain import Backend, Shard
from .ranks import refuse_unsupported, uses_cpu

__all__ = ["Backend", "Shard", "start"]


def start(config: Config) -> Backend:
    """Join the other ranks. The back end's `config` adds what the launcher and a DeepSpeed file say."""
    refuse_unsupported()
    settled = zero_config.settle(config, uses_cpu())
    if settled.stage:
        from .zero import ZeroBackend

        backend: Backend = ZeroBackend(settled)
    else:
        # ZeRO stage 0 is plain data parallelism. DeepSpeed's own would apply a NaN update, so DDP runs it.
        backend = Backend(settled)
    if settled.substitutes:
        WrappedLogger(__name__).warning(f"{settled.source}: " + "; ".join(settled.substitutes) + ".")
    return backend
