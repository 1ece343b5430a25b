"""Keeps secrets out of whatever is written down or shown."""

import os
import re
from pathlib import Path
from typing import Any

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)


def known_secrets() -> list[str]:
    found = [text for name in os.environ if _SECRET_NAME.search(name) and len(text := os.environ[name]) >= 8]
    return sorted(found, key=len, reverse=True)


def redacted(value: Any, secrets: list[str] | None = None) -> Any:
    """Without the values of secret environment variables, and without passwords and signatures in URLs."""
    hidden = known_secrets() if secrets is None else secrets

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [clean(each) for each in item]
        if not isinstance(item, str | Path):
            return item
        text = str(item)
        for secret in hidden:
            text = text.replace(secret, "***")
        text = re.sub(r"(://[^/\s:@]*:)[^/\s@]+@", r"\1***@", text)
        return re.sub(r"(?i)([?&][\w-]*(?:sig|token|key|credential)[\w-]*=)[^&\s]+", r"\1***", text)

    return clean(value)
