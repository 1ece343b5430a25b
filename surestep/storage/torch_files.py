"""Writing torch's files quickly, and so that they load without running code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError

import torch

from ..errors import SurestepError


@contextmanager
def without_crc() -> Iterator[None]:
    """torch.save would compute a checksum of its own while training waits. Ours is computed behind the next steps."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def check_loadable(path: Path) -> None:
    """Find out at the first save, not at the resume a week later."""
    try:
        torch.load(path, "cpu", weights_only=True, mmap=True)
    except UnpicklingError:
        kinds = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        raise SurestepError(
            f"A state_dict() of a callback or stream holds {kinds}, which cannot be loaded without running code. "
            "Return only tensors, numbers, text, lists and dicts."
        ) from None
