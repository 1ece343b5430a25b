from .checkpoint_contents import build_checkpoint_parts as checkpoint_parts  # noqa: F401  # SHIM
from .finish import RunFinalizer as Ender  # noqa: F401  # SHIM
from .start import RunInitializer as Starter  # noqa: F401  # SHIM
