"""The record of a launch: versions, git state, the task's source and a log for each rank. Secrets stay out of it."""

import hashlib
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ..config.secrets import known_secrets, redacted, redacted_command, redacted_diff
from ..messages import printable, root
from ..version import __version__

_PACKAGES = ("torch", "accelerate", "transformers", "deepspeed", "datasets", "peft", "numpy")


def _git(folder: Path, *words: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(["git", *words], cwd=folder, capture_output=True, timeout=20, check=True)
        return done.stdout.decode(errors="replace")
    return None


def was_restarted() -> bool:
    """By torch's launcher, or by SLURM."""
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def job_name() -> str:
    """The same for all restarts of a job. A launcher without an id is known by its process."""
    given = os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return hashlib.sha256(str(os.getppid() if given == "none" else given).encode()).hexdigest()[:8]


@cache
def versions() -> dict[str, str]:
    found = {"surestep": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def describe_launch(folder: Path, task_file: str | None) -> dict[str, Any]:
    """Facts for run.json. The task's source and the uncommitted changes are written to `folder`."""
    source = Path(task_file or getattr(sys.modules["__main__"], "__file__", ""))
    is_users = source.is_file() and Path(__file__).parents[1] not in source.resolve().parents
    repository = source.resolve().parent if is_users else Path.cwd()
    commit = _git(repository, "rev-parse", "HEAD")
    texts = {
        "task_file": (source.name, redacted(source.read_text("utf-8", "replace")) if source.is_file() else None),
        "git_diff": ("git.diff", commit and redacted_diff(_git(repository, "diff", "--no-ext-diff", "HEAD") or "")),
    }
    facts: dict[str, Any] = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": redacted_command(sys.argv),
        "versions": dict(versions()),
        "git_commit": commit and commit.strip(),
    }
    for key, (name, text) in texts.items():
        facts[key] = f"{folder.parent.name}/{folder.name}/{name}" if text else None
        if text:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8")
    return facts


class _LogFile(logging.FileHandler):
    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="replace")
        self.secrets = known_secrets()

    def format(self, record: logging.LogRecord) -> str:
        return printable(redacted(super().format(record), self.secrets))

    def handleError(self, record: logging.LogRecord) -> None:
        pass  # A full disk is reported by the next save, not by every line.


@contextmanager
def log_file(path: Path) -> Iterator[None]:
    path.parent.mkdir(exist_ok=True)
    handler = _LogFile(path)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        with suppress(OSError):
            handler.close()
