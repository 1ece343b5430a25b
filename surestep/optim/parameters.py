from .freezing import Freezing as Freezing  # SHIM
from .selection import ParameterReplacements as Replaced  # noqa: F401  # SHIM
from .selection import find_sparse_embeddings as sparse_tables  # noqa: F401  # SHIM
from .selection import named_parameters as named_parameters  # SHIM
