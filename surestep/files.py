"""Reading text as people save it, and writing so that a crash leaves the old or the new, never half."""

import codecs
import gzip
import io
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .errors import SurestepError

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_CHUNK = 1 << 20


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def _encoding(path: Path) -> str:
    """Go by the mark or the zero bytes. Else the first bytes beyond ASCII decide between UTF-8 and Windows-1252."""
    with _open_bytes(path) as file:
        chunk = file.read(_CHUNK)
        for mark, name in _MARKS:
            if chunk.startswith(mark):
                return name
        if chunk.count(0) > len(chunk) // 4:
            even, odd = chunk[0::2].count(0), chunk[1::2].count(0)
            if min(even, odd) > max(even, odd) // 8:
                raise SurestepError(f"{path} holds binary data, not text. Give a text file saved as UTF-8.")
            return "utf-16-be" if even > odd else "utf-16-le"
        # A file that is ASCII for this long is taken as UTF-8, so that a huge one is not read twice.
        for _ in range(64):
            if not chunk.isascii():
                text = (chunk + file.read(4)).decode("utf-8", errors="ignore")
                return "cp1252" if text.isascii() else "utf-8"
            chunk = file.read(_CHUNK)
    return "utf-8"


def _first_bad_line(path: Path, encoding: str) -> int:
    with io.TextIOWrapper(_open_bytes(path), encoding, errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a text file, gzipped or not, in any usual encoding. Every kind of line end reads as a newline."""
    try:
        encoding = _encoding(path)
        with io.TextIOWrapper(_open_bytes(path), encoding) as file:
            yield file
    except UnicodeError as error:
        raise SurestepError(
            f"{path} line {_first_bad_line(path, encoding)}: these bytes are not {encoding} like the rest of the "
            "file. Save the whole file as UTF-8."
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise SurestepError(f"{path} is a cut or damaged gzip file ({error}). Copy it again.") from error
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise SurestepError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def read_json(path: Path) -> dict[str, Any]:
    """One of our own JSON files; empty when it is missing or unreadable."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, content: Any) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps(content, indent=1, default=str) + "\n", encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove(folder: Path) -> None:
    """Delete a folder. It loses its name first, so that a half-deleted one is never taken for whole."""
    doomed = folder.with_name(f".removing_{folder.name}")
    shutil.rmtree(doomed, ignore_errors=True)
    folder.rename(doomed)
    shutil.rmtree(doomed)


def publish(draft: Path, folder: Path) -> None:
    """Give a finished draft its name. `tidy` brings the old folder back after a crash between the two renames."""
    old = folder.with_name(f".replaced_{folder.name}")
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    draft.rename(folder)
    sync(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".writing_{folder.name}")


def tidy(parent: Path) -> None:
    """Clear away what a killed job left of its saves."""
    for old in parent.glob(".replaced_*"):
        if not (folder := parent / old.name.removeprefix(".replaced_")).exists():
            old.rename(folder)
    for pattern in (".writing_*", ".removing_*", ".replaced_*"):
        for leftover in parent.glob(pattern):
            shutil.rmtree(leftover)


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Word a failure to write the draft of `folder`."""
    try:
        yield
    except SurestepError:
        raise
    except Exception as error:
        cause = error
        if not isinstance(error, OSError):
            # torch and safetensors hide the system's reason. Writing a little of our own brings it out.
            try:
                with tempfile.TemporaryFile(dir=draft_of(folder)) as probe:
                    probe.write(bytes(_CHUNK))
            except OSError as reason:
                cause = reason
            if cause is error and "inline_container" not in str(error):
                raise
        raise SurestepError(
            f"Cannot write {folder}: {cause}. Older checkpoints are intact. "
            "Free some space or correct the permissions, then start the same command again."
        ) from error
