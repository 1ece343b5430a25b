"""Reading text as people save it."""

import codecs
import gzip
import io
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
