from .datasets import create_encoder as choose_encoder  # noqa: F401  # SHIM
