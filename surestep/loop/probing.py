from ..losses.probing import objects_used_by as used_by  # noqa: F401  # SHIM
from ..losses.probing import restore_attributes as restore_attributes  # SHIM
from .lazy_modules import materialize_lazy_modules as materialize  # noqa: F401  # SHIM
