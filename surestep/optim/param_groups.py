from .additions import ParameterAddition as Joining  # noqa: F401  # SHIM
from .additions import add_parameters as join  # noqa: F401  # SHIM
from .additions import adopt_user_groups as added_by_user  # noqa: F401  # SHIM
from .additions import plan_additions as planned  # noqa: F401  # SHIM
from .additions import remove_parameters as take_back  # noqa: F401  # SHIM
from .settings import OptimizerSettings as OptimizerSettings  # SHIM
