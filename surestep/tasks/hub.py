"""Loading models and tokenizers from the Hub or a folder."""

import os
import sys
from pathlib import Path
from typing import Any

from ..errors import SurestepError


def quiet_libraries() -> None:
    """One set of progress bars at most, and none in a log file."""
    from transformers.utils import logging

    if not sys.stderr.isatty() or int(os.environ.get("RANK", 0)):
        logging.disable_progress_bar()


def pretrained(loader: Any, name: str, **arguments: Any) -> Any:
    try:
        return loader.from_pretrained(str(Path(name).expanduser()) if name.startswith("~") else name, **arguments)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise SurestepError(
            f'Cannot load model "{name}": {str(error).strip().splitlines()[0]}\n'
            "Give the name of a model on huggingface.co, or a folder that save_pretrained wrote."
        ) from None
