"""The files in which a run lists the hashes of the inputs that it has trained on.

They are in the run directory's folder trained_inputs/, and each is named after the hash of its content. A checkpoint's
`SplitRecord` has only that name, so the list is stored once, and a list of another run can never be taken for it.
tasks/text/trained_inputs.py defines the content.

Nothing here imports torch.
"""

import hashlib
import re
from pathlib import Path

from . import files

FOLDER = "trained_inputs"


def name_for(content: bytes) -> str:
    """Return the name of the file that has this content."""
    return hashlib.sha256(content).hexdigest()[:16]


def read(run: Path, name: str | None) -> bytes | None:
    """Return the content of the file `name` of a run, or None if it is missing or damaged."""
    if not (name and re.fullmatch(r"[0-9a-f]+", name)):
        return None
    try:
        content = (run / FOLDER / name).read_bytes()
    except OSError:
        return None
    return content if name_for(content) == name else None


def write(run: Path, content: bytes) -> None:
    """Store `content` in a run directory, unless it is there already."""
    name = name_for(content)
    if read(run, name) is not None:
        return
    file = run / FOLDER / name
    with files.explain_write_errors(run):
        file.parent.mkdir(exist_ok=True)
        draft = files.temporary_path(file)
        draft.write_bytes(content)
        files.sync(draft)
        draft.replace(file)
