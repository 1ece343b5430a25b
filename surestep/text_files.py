"""Opens a user's text file, which may be gzipped and in any encoding.

The encoding is the one that the user names, or else chardet's guess. Bytes that cannot be decoded are never replaced.
They raise an error that gives their line.
"""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .errors import SurestepError
from .messages import WrappedLogger

log = WrappedLogger(__name__)

SETTINGS_LIMIT = 4 << 20  # The maximum number of characters in a config, a DeepSpeed config or a chat template.
_HEAD_BYTES = 64 << 20  # Only this much of a file is looked at to detect its encoding.


@dataclass(frozen=True)
class TextFile:
    """A text file and the encoding that it is read in."""

    path: Path
    encoding: str
    # If the encoding is not Unicode, this is a phrase like `line 2 reads "café"`, by which the user can check it.
    sample_line: str = ""
    advice: str = "Save the whole file as UTF-8."  # What a decoding error tells the user to do.

    @staticmethod
    def inspect(path: Path, encoding: str | None = None) -> "TextFile":
        """Read the start of the file at `path`, and find its encoding.

        The user's `encoding` applies unless the file is Unicode, so that one run can read both Unicode and other files.
        """
        with _open_bytes(path) as file:
            head = file.read(_HEAD_BYTES).removesuffix(b"\x1a")  # Old Windows programs end a file with Ctrl+Z.
        detected = _detect_encoding(path, head)
        if detected and detected.startswith("utf"):
            return TextFile(path, detected)
        encoding = encoding or detected or "utf-8"
        if encoding.startswith("utf"):
            return TextFile(path, encoding)
        return TextFile(path, encoding, _quote_non_ascii_line(head, encoding))

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Open the file for reading. Every kind of line end is read as a newline."""
        try:
            with _open_bytes(self.path) as content, io.TextIOWrapper(content, self.encoding) as file:
                yield file
        except UnicodeDecodeError as error:
            line = self._find_undecodable_line()
            raise SurestepError(
                f"{self.path} line {line}: these bytes are not {self.encoding}. {self.advice}"
            ) from error
        except UnicodeError as error:  # The codecs for UTF-16 and UTF-32 raise this if there is no byte-order mark.
            raise SurestepError(f"{self.path} is not {self.encoding}: {error}. {self.advice}") from error

    def _find_undecodable_line(self) -> int:
        """Read the file again to find the line, since a decoding error only has a position within one buffer."""
        line = 1
        with (
            _open_bytes(self.path) as content,
            io.TextIOWrapper(content, self.encoding, errors="replace") as file,
            suppress(UnicodeError),
        ):
            while text := file.read(1 << 20):
                decodable, replacement, _ = text.partition("\ufffd")
                line += decodable.count("\n")
                if replacement:
                    break
        return line


def read_settings(path: Path) -> str:
    """Return the whole text of a small file, such as a config or a chat template."""
    text_file = TextFile.inspect(path)
    with text_file.open() as file:
        text = file.read(SETTINGS_LIMIT + 1)
    if len(text) > SETTINGS_LIMIT:
        raise SurestepError(f"{path} is longer than the limit of {SETTINGS_LIMIT:,} characters. Check the path.")
    if text_file.sample_line:
        log.warning(
            f"{path} is not Unicode, so it is read as {text_file.encoding}: {text_file.sample_line}. If that is wrong, "
            "save the file as UTF-8."
        )
    return text.rstrip("\x1a")


@contextmanager
def _open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Open a file for reading bytes. It is unzipped if its content is gzip, whatever its name."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2).startswith(b"\x1f\x8b")
            yield gzip.GzipFile(fileobj=file) if is_gzipped else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise SurestepError(f"{path} is a truncated or damaged gzip file ({error}). Copy it again.") from error
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise SurestepError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _detect_encoding(path: Path, head: bytes) -> str | None:
    """Return chardet's guess for a file that starts with `head`, or None if those bytes reveal no encoding."""
    import chardet

    # chardet judges by the start of its input, so a long ASCII prefix is skipped. The number of skipped bytes is a
    # multiple of four, so that no code unit of UTF-16 or UTF-32 is split.
    first_non_ascii = None if head.isascii() else re.search(rb"[\x80-\xff]", head)
    start = max(0, first_non_ascii.start() - 1024) // 4 * 4 if first_non_ascii else 0
    # The code pages of DOS, classic Mac OS and mainframes are excluded, since chardet would choose them wrongly for
    # short files in Western European languages.
    eras = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
    guess = chardet.detect(
        head[start:], encoding_era=eras, max_bytes=_HEAD_BYTES, compat_names=False, prefer_superset=True
    )
    encoding = guess["encoding"]
    if encoding is None and bytes(64) in head:
        raise SurestepError(f"{path} holds binary data, not text. Give a text file saved as UTF-8.")
    is_unicode = encoding is not None and encoding.startswith("utf")
    return encoding if first_non_ascii or is_unicode else None


def _quote_non_ascii_line(head: bytes, encoding: str) -> str:
    """Return a phrase such as `line 2 reads "café"`, or an empty string if `head` is ASCII."""
    # A wrong encoding is easiest to see where several non-ASCII bytes follow each other, as in "Ã©".
    for run_length in (3, 2, 1):
        if match := re.search(rb"[\x80-\xff]{%d}" % run_length, head):
            position = match.start()
            line_start = max(head.rfind(b"\n", 0, position), head.rfind(b"\r", 0, position)) + 1
            excerpt = head[max(line_start, position - 30) : position + 200].splitlines()[0]
            line = max(head.count(b"\n", 0, position), head.count(b"\r", 0, position)) + 1
            return f'line {line} reads "{excerpt.decode(encoding, "replace")[:80]}"'
    return ""
