"""Makes scratch folders, and removes those that a killed process has left behind.

A scratch folder is called `.surestep_scratch_*`. It has an owner file, which names the host and the process that made
it. Each process that uses the folder holds a shared lock on that file, and the system releases the lock however the
process ends. So a folder is abandoned if its owner file can be locked exclusively. A folder without an owner file is
never touched, whatever its name.

The locks are those of `flock`. Unlike POSIX locks, they also hold against another thread or Trainer of the same
process.
"""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_PREFIX = ".surestep_scratch_"
_OWNER_FILE = ".surestep_owner"
# With these options, NFS and Lustre grant a lock without asking the other hosts.
_LOCAL_LOCK_OPTIONS = {"nolock", "local_lock=flock", "local_lock=all", "localflock"}


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`, or else in the system's temporary directory, and delete it on exit.

    Abandoned scratch folders in that place and above it are removed first.
    """
    parent = parent or Path(tempfile.gettempdir())
    remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent.absolute()))
    try:
        (folder / _OWNER_FILE).touch()
        with keep_alive(folder):
            # The file is empty until it is locked, so that no other process takes the new folder for abandoned.
            (folder / _OWNER_FILE).write_text(f"{os.getpid()} {socket.gethostname()}", "utf-8")
            yield folder
    finally:
        with suppress(OSError):
            _delete(folder)


@contextmanager
def keep_alive(folder: Path) -> Iterator[None]:
    """Inside the block, the scratch `folder` does not count as abandoned, even if the process that made it dies."""
    with (folder / _OWNER_FILE).open("rb") as owner_file:
        with suppress(OSError):  # Some network disks have no locks.
            fcntl.flock(owner_file, fcntl.LOCK_SH)
        yield


def remove_abandoned(place: Path) -> None:
    """Remove the abandoned scratch folders in `place`, in the folders above it, and in the temporary directory.

    What cannot be read or deleted, such as another user's folder, is left as it is.
    """
    place = Path(os.path.realpath(place))
    for parent in {place, *place.parents, Path(tempfile.gettempdir())}:
        with suppress(OSError):
            for folder in list(parent.glob(f"{_PREFIX}*")):
                with suppress(OSError, ValueError):
                    if _is_abandoned(folder):
                        _delete(folder)


def _is_abandoned(folder: Path) -> bool:
    """Return whether no live process uses `folder`. It raises an error if the owner file is missing or malformed."""
    if folder.is_symlink():
        return False
    with (folder / _OWNER_FILE).open("r+", encoding="utf-8") as owner_file:
        process_id, host = owner_file.read().split(" ", 1)
        is_this_host = host == socket.gethostname()
        try:
            fcntl.flock(owner_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # On a disk without locks, only a process of this host can be known to have ended.
            return is_this_host and not psutil.pid_exists(int(process_id))
    return is_this_host or _shares_locks_between_hosts(folder)


def _shares_locks_between_hosts(folder: Path) -> bool:
    """Return whether a lock that another host holds in `folder` would be seen here. Under FUSE that is unknown."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))  # A later mount hides an earlier one.
    return "fuse" not in mount.fstype and _LOCAL_LOCK_OPTIONS.isdisjoint(mount.opts.split(","))


def _delete(folder: Path) -> None:
    """Delete a scratch folder. Its owner file goes last, so that the next launch can finish an interrupted deletion."""
    for entry in list(folder.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != _OWNER_FILE:
            entry.unlink()
    (folder / _OWNER_FILE).unlink(missing_ok=True)
    folder.rmdir()
