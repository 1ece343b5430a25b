from .factory import FUSED_ADAM_DEVICES as HAVE_FUSED_ADAM  # noqa: F401  # SHIM
from .factory import find_optimizer_class as optimizer_class  # noqa: F401  # SHIM
from .updater import Updater as Updater  # SHIM
from .updater import UpdaterOptions as UpdaterOptions  # SHIM
from .updater import build_updaters as build_updaters  # SHIM
