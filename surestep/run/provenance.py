"""Records the code and environment of each launch (a run's first start, or a resume), and writes each rank's log.

The record has the package versions, the git state, and a copy of the source file that builds the model. That is the
user's script, or at the command line the file of the `--task` function. Secrets are redacted from everything that is
written here.
"""

import logging
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path

from ..config.secrets import redact, redact_diff, register_secrets
from ..messages import package_logger, printable, terminal
from ..storage.records import LaunchRecord
from ..version import __version__

_PACKAGES = ("torch", "accelerate", "transformers", "deepspeed", "datasets", "peft", "numpy")


def record_provenance(folder: Path, task_file: str | None) -> LaunchRecord:
    """Copy the task's source and the uncommitted changes to `folder`, and return the launch's entry in run.json.

    `folder` is `launches/N` in the run directory. Without a `task_file`, the running script is the source.
    """
    source = _locate_source(task_file)
    is_users_file = source.is_file() and Path(__file__).parents[1] not in source.resolve().parents
    repository = source.resolve().parent if is_users_file else Path.cwd()
    commit = _run_git(repository, "rev-parse", "HEAD").strip()
    diff = _run_git(repository, "diff", "--no-ext-diff", "HEAD") if commit else ""
    code = _read_source(source)
    register_secrets(code)
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": redact(sys.argv),
        "versions": dict(get_versions()),
        "git_commit": commit or None,
        "task_file": _write_copy(folder, source.name, redact(code)),
        "git_diff": _write_copy(folder, "git.diff", redact_diff(diff)),
    }


def _locate_source(task_file: str | None) -> Path:
    return Path(task_file or getattr(sys.modules["__main__"], "__file__", ""))


def _read_source(source: Path) -> str:
    return source.read_text("utf-8", "replace") if source.is_file() else ""


def _run_git(repository: Path, *arguments: str) -> str:
    """Return git's output. It is empty if git is missing or fails, as it does outside a repository."""
    try:
        process = subprocess.run(["git", *arguments], cwd=repository, capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return process.stdout.decode(errors="replace")


def _write_copy(folder: Path, name: str, text: str) -> str | None:
    """Write `text` unless it is empty, and return the file's path relative to the run directory."""
    if not text:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text, "utf-8")
    return f"{folder.parent.name}/{folder.name}/{name}"


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of surestep, of Python, and of those of `_PACKAGES` that are installed."""
    installed = {"surestep": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            installed[package] = metadata.version(package)
    return installed


@contextmanager
def log_to_file(path: Path, task_file: str | None = None) -> Iterator[None]:
    """Append all of surestep's messages to `path` inside the block, including those that the terminal does not show.

    Secrets are hidden, among them those in the task's source, which an error may quote. They are hidden on the terminal
    too, since W&B records what is printed.
    """
    register_secrets(_read_source(_locate_source(task_file)))
    path.parent.mkdir(exist_ok=True)
    handler = _RedactingFileHandler(path)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package_logger.addHandler(handler)
    terminal.addFilter(_redact_message)
    try:
        yield
    finally:
        terminal.removeFilter(_redact_message)
        package_logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def _redact_message(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


class _RedactingFileHandler(logging.FileHandler):
    """Writes log records without secrets or control characters."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="replace")

    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))

    def handleError(self, record: logging.LogRecord) -> None:
        pass  # On a full disk, every log line would print a traceback. The next checkpoint reports the problem once.
