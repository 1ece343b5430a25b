from .vocabulary import stop_token_ids as stops_of  # noqa: F401  # SHIM
