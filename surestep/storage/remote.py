"""A run directory at an fsspec URL, such as a bucket on S3. run/mirror.py decides what is copied there, and when.

An object store cannot rename, so the atomic writes of files.py are not possible. Two rules take their place:

- Each folder has a "marker": state.json in a checkpoint, and surestep.json in an export (a saved model, such as best/).
  The marker is uploaded last and deleted first, so a folder that has its marker is complete.
- A folder that replaces a complete one is first uploaded beside it, as NAME.next. One of the two is always complete,
  and readers prefer NAME.next.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ..config.secrets import redact
from ..errors import SurestepError
from . import checkpoints, files
from .checkpoints import EXPORT_RECORD_FILE, SHARDS_FILE, STATE_FILE
from .migrate import migrate_export_record, migrate_run_record, migrate_state
from .records import CheckpointState, ExportRecord, FileEntry, RunRecord
from .run_directory import RUN_FILE

NEXT_SUFFIX = ".next"


def checksum_weights(export: Path) -> dict[str, FileEntry]:
    """Return the size and the checksum of each weights file of a local export."""
    return checkpoints.describe_files(export, "*.safetensors")


def without_checksums(record: ExportRecord) -> ExportRecord:
    """Return a remote export's surestep.json without the checksums that the upload added, as it is stored locally."""
    local = record.copy()
    local.pop("checksums", None)
    return local


def has_same_weights(remote: ExportRecord, local: ExportRecord, local_checksums: dict[str, FileEntry]) -> bool:
    """Return whether two exports hold the same weights. If the remote one has no checksums, their steps decide."""
    if "checksums" in remote:
        return remote["checksums"] == local_checksums
    return remote.get("step") == local.get("step")


def _marker_name(folder_name: str) -> str:
    is_checkpoint = checkpoints.CHECKPOINT_NAME.fullmatch(folder_name.removesuffix(NEXT_SUFFIX))
    return STATE_FILE if is_checkpoint else EXPORT_RECORD_FILE


class RemoteDirectory:
    """Reads and writes the run directory at `url`. `storage_options` go to fsspec's file system."""

    def __init__(self, url: str, **storage_options: object) -> None:
        import fsspec

        self.url = redact(url)  # It is for messages only.
        looks_like_mistyped_url = re.match(r"\w+(:/[^/]|//|:\w)", url) and "://" not in url
        if looks_like_mistyped_url and not url.startswith("file:"):
            raise SurestepError(
                f'mirror is "{self.url}", which would be a local folder. Write a URL as s3://bucket/run.'
            )
        try:
            self.fs, self.root = fsspec.url_to_fs(url, **{"use_listings_cache": False, **storage_options})
        except (ImportError, ValueError) as error:
            raise SurestepError(
                f'mirror is "{self.url}", but: {error}. surestep\'s "remote" extra brings S3.'
            ) from None

    def _path(self, *names: str) -> str:
        return "/".join([self.root, *names])

    # Reading

    def list_names(self) -> list[str]:
        """Return the names of the directory's entries. If it does not exist, check that it could be created."""
        if self.fs.exists(self.root):
            return [PurePosixPath(path).name for path in self.fs.ls(self.root, detail=False)]
        bucket = self.root.partition("/")[0]  # On a file system without buckets, the path starts with a slash.
        if bucket:
            self._check_bucket(bucket)
            return []
        for parent in PurePosixPath(self.root).parents:
            if self.fs.isfile(str(parent)):
                raise SurestepError(f'mirror is "{self.url}", but {parent} is a file. Give a folder.')
        return []

    def _check_bucket(self, bucket: str) -> None:
        """Refuse a bucket that does not exist, since creating the directory would create a mistyped bucket too."""
        try:
            self.fs.ls(bucket, detail=False)
        except FileNotFoundError:
            raise SurestepError(
                f'mirror is "{self.url}", but there is no bucket "{bucket}". Correct the name, or create the bucket.'
            ) from None
        except PermissionError:
            pass  # The credentials may be valid for only one folder of the bucket.

    def read_run_record(self) -> RunRecord:
        """Return run.json in the current format. It is empty if the file is missing or damaged."""
        return migrate_run_record(self._read_json(RUN_FILE), self.url, newest={}, status={}, final={})

    def read_states(self) -> dict[str, CheckpointState]:
        """Return each checkpoint's state.json, by the checkpoint's name. It is empty if the upload was interrupted."""
        names = [
            name.removesuffix(NEXT_SUFFIX)
            for name in self.list_names()
            if _marker_name(name) == STATE_FILE and self.fs.exists(self._path(name, SHARDS_FILE))
        ]
        return {name: migrate_state(self._read_marker(name), f"{self.url}/{name}") for name in names}

    def read_export_record(self, name: str) -> ExportRecord:
        """Return the surestep.json of the export `name`, with its checksums. It is empty without a complete upload."""
        return migrate_export_record(self._read_marker(name), f"{self.url}/{name}")

    def _read_marker(self, name: str) -> dict[str, Any]:
        marker = _marker_name(name)
        return self._read_json(name + NEXT_SUFFIX, marker) or self._read_json(name, marker)

    def _read_json(self, *names: str) -> dict[str, Any]:
        try:
            return json.loads(self.fs.cat_file(self._path(*names)))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}

    def download_folder(self, name: str, work_dir: Path) -> Path:
        """Download a checkpoint or an export into a temporary folder in `work_dir`, and return that folder."""
        draft = files.temporary_path(work_dir / name)
        has_next = self._read_json(name + NEXT_SUFFIX, _marker_name(name))
        source = self._path(name + NEXT_SUFFIX if has_next else name)
        files.delete(draft)
        for path in self.fs.find(source):
            relative = PurePosixPath(path).relative_to(source)
            if ".." not in relative.parts:  # An object's key must not lead out of the folder.
                (draft / relative).parent.mkdir(parents=True, exist_ok=True)
                self.fs.get_file(path, str(draft / relative))
        return draft

    def download_file(self, target: Path, *folders: str) -> None:
        """Replace `target` by the remote file of the same name, if it exists. `folders` are its remote parents."""
        source = self._path(*folders, target.name)
        if self.fs.exists(source):
            draft = files.temporary_path(target)
            self.fs.get_file(source, str(draft))
            draft.replace(target)

    # Writing

    def upload_file(self, path: Path) -> None:
        """Upload a file to the top of the directory, if the file exists."""
        if path.exists():
            self.fs.makedirs(self.root, exist_ok=True)
            self.fs.pipe_file(self._path(path.name), path.read_bytes())

    def upload_checkpoint(self, folder: Path) -> None:
        """Upload a checkpoint, unless the same one is there already."""
        marker_bytes = (folder / STATE_FILE).read_bytes()
        state = json.loads(marker_bytes)  # An old format is not converted, since its checksum must stay valid.
        remote = self._read_json(folder.name, STATE_FILE)
        if remote != state:
            if remote:
                self._upload(folder, folder.name + NEXT_SUFFIX, marker_bytes, state)
            self._upload(folder, folder.name, marker_bytes, state)
        self._delete_folder(folder.name + NEXT_SUFFIX)

    def upload_export(self, folder: Path, keep_old: bool) -> None:
        """Upload an export, unless the same one is there already.

        With `keep_old`, a remote export of that name that has other weights is first moved to `set_aside_NAME`.
        """
        name = folder.name
        marker_bytes = (folder / EXPORT_RECORD_FILE).read_bytes()
        local = migrate_export_record(json.loads(marker_bytes), folder)
        remote = migrate_export_record(self._read_json(name, EXPORT_RECORD_FILE), f"{self.url}/{name}")
        if without_checksums(remote) != local:
            # This reads all weights, so it is done here, in the background, and not when the export is written.
            local["checksums"] = checksum_weights(folder)
            if remote:
                self._upload(folder, name + NEXT_SUFFIX, marker_bytes, local)
                if keep_old and not has_same_weights(remote, local, local["checksums"]):
                    self._archive_folder(name)
            self._upload(folder, name, marker_bytes, local)
        self._delete_folder(name + NEXT_SUFFIX)

    def _upload(self, folder: Path, name: str, marker_bytes: bytes, remote_marker: Mapping[str, object]) -> None:
        """Upload `folder` as `name`, with `remote_marker` as the content of its marker.

        `marker_bytes` is the local marker as the caller read it. If that has changed by the end, the folder was
        replaced during the upload, and the upload is not marked as complete.
        """
        marker = folder / _marker_name(name)
        self._delete_folder(name)
        # Every checkpoint has a shards.json. It is uploaded first, so that an interrupted upload can be told apart from
        # a user's own folder with a name like step_N.
        for path in sorted(folder.rglob("*"), key=lambda path: path.name != SHARDS_FILE):
            if path.is_file() and path != marker:
                target = self._path(name, path.relative_to(folder).as_posix())
                self.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
                self.fs.put_file(str(path), target)
        if marker.read_bytes() != marker_bytes:
            raise OSError(f"{folder} was replaced during its upload")
        self.fs.pipe_file(self._path(name, marker.name), json.dumps(remote_marker, indent=1).encode())

    def delete(self, name: str) -> None:
        """Delete a checkpoint or an export, with its NAME.next."""
        self._delete_folder(name + NEXT_SUFFIX)
        self._delete_folder(name)

    def _delete_folder(self, name: str) -> None:
        if self.fs.exists(self._path(name)):
            for path in (self._path(name, _marker_name(name)), self._path(name)):
                if self.fs.exists(path):
                    self.fs.rm(path, recursive=True)

    def archive(self, name: str) -> None:
        """Move a checkpoint or an export, and its NAME.next, to `set_aside_NAME`."""
        for existing in {name, name + NEXT_SUFFIX}.intersection(self.list_names()):
            self._archive_folder(existing)

    def move_into(self, names: list[str], folder: str) -> None:
        """Move entries into `folder`, in this order. A second call completes a first one that was interrupted."""
        present = self.list_names()
        for name in names:
            for existing in {name, name + NEXT_SUFFIX}.intersection(present):
                self._move(existing, f"{folder}/{existing}")

    def _archive_folder(self, name: str) -> None:
        taken = self.list_names()
        self._move(name, checkpoints.find_archive_name(name, lambda candidate: candidate in taken))

    def _move(self, name: str, new_name: str) -> None:
        """Move an entry file by file, since S3 cannot copy a folder's placeholder object. The marker goes last."""
        source = self._path(name)
        for path in sorted(self.fs.find(source), key=lambda path: PurePosixPath(path).name == _marker_name(name)):
            target = self._path(new_name) + path.removeprefix(source)
            self.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
            self.fs.mv(path, target)
        self._delete_folder(name)
