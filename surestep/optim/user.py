from .joint import JointOptimizer as JointOptimizer  # SHIM
from .joint import JointSchedule as JointSchedule  # SHIM
from .joint import optimizers_in as optimizers_in  # SHIM
from .joint import schedulers_in as schedulers_in  # SHIM
from .user_optimizers import apply_replacements as with_replaced  # noqa: F401  # SHIM
from .user_optimizers import is_schedule_free as has_modes  # noqa: F401  # SHIM
from .user_optimizers import replace_parameters as replace_parameters  # SHIM
