"""A run directory at an fsspec URL, such as a bucket on S3. run/mirror.py decides what is copied there, and when.

An object store cannot rename, so the atomic writes of files.py are not possible. Two rules take their place:

- Each folder has a "marker": state.json in a checkpoint, and surestep.json in an export (a saved model, such as best/).
  The marker is uploaded last and deleted first, so a folder that has its marker is complete.
- A folder that replaces a complete one is first uploaded beside it, as NAME.next. One of the two is always complete,
  and readers prefer NAME.next.

An S3 key may be limited to the directory's prefix. So nothing here needs a request to the bucket as a whole, such as a
bulk delete. And only listings tell what exists, since S3 may answer "forbidden" when asked for a missing object.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ..config.secrets import redact
from ..errors import SurestepError
from . import checkpoints, exports, files
from .checkpoints import EXPORT_RECORD_FILE, SHARDS_FILE, STATE_FILE
from .migrate import migrate_export_record, migrate_run_record, migrate_state
from .records import CheckpointState, ExportRecord, RunRecord
from .run_directory import RUN_FILE

NEXT_SUFFIX = ".next"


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
                f'mirror is "{self.url}", but: {error}. For S3, install surestep\'s "remote" extra.'
            ) from None
        self._is_s3 = "s3" in self.fs.protocol

    def _path(self, *names: str) -> str:
        return "/".join([self.root, *names])

    # Reading

    def list_names(self) -> list[str]:
        """Return the names of the directory's entries. If it does not exist, check that it could be created."""
        names = self._list(self.root)
        if names:
            return names
        bucket = self.root.partition("/")[0]  # On a file system without buckets, the path starts with a slash.
        if bucket:
            self._check_bucket(bucket)
            return []
        for parent in (self.root, *PurePosixPath(self.root).parents):
            if self.fs.isfile(str(parent)):
                raise SurestepError(f'mirror is "{self.url}", but {parent} is a file. Give a folder.')
        return []

    def _list(self, path: str) -> list[str]:
        """Return the names of a folder's entries, or nothing if there is no such folder."""
        try:
            entries = self.fs.ls(path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [PurePosixPath(entry).name for entry in entries if entry != path]

    def _exists(self, *names: str) -> bool:
        parent, _, name = self._path(*names).rpartition("/")
        return name in self._list(parent)

    def _find_files(self, path: str) -> list[str]:
        """Return the paths of all files in a folder, or that of a file itself."""
        try:
            return self.fs.find(path)
        except PermissionError:
            if self._list(path):
                raise
            return []

    def _check_bucket(self, bucket: str) -> None:
        """Refuse a bucket that does not exist, so that a mistyped one is noticed before any training."""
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
            if _marker_name(name) == STATE_FILE and self._exists(name, SHARDS_FILE)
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
        except PermissionError:
            if self._exists(*names):
                raise
            return {}

    def download_folder(self, name: str, work_dir: Path) -> Path:
        """Download a checkpoint or an export into a temporary folder in `work_dir`, and return that folder."""
        draft = files.temporary_path(work_dir / name)
        has_next = self._read_json(name + NEXT_SUFFIX, _marker_name(name))
        source = self._path(name + NEXT_SUFFIX if has_next else name)
        files.delete(draft)
        for path in self._find_files(source):
            relative = PurePosixPath(path).relative_to(source)
            if ".." not in relative.parts:  # An object's key must not lead out of the folder.
                (draft / relative).parent.mkdir(parents=True, exist_ok=True)
                self.fs.get_file(path, str(draft / relative))
        return draft

    def download_file(
        self, target: Path, *folders: str, before_replacing: Callable[[Path], None] | None = None
    ) -> None:
        """Replace `target` by the remote file of the same name, if it exists. `folders` are its remote parents.

        `before_replacing` is called with the path of the download, while `target` is still as it was.
        """
        source = self._path(*folders, target.name)
        if self._exists(*folders, target.name):
            draft = files.temporary_path(target)
            self.fs.get_file(source, str(draft))
            if before_replacing:
                before_replacing(draft)
            draft.replace(target)

    def download_new_files(self, folder: Path) -> None:
        """Download the files that the remote folder of the same name has, and `folder` lacks."""
        for name in self._list(self._path(folder.name)):
            if name != ".." and not (folder / name).exists():
                folder.mkdir(exist_ok=True)
                self.download_file(folder / name, folder.name)

    # Writing

    def _make_folder(self, path: str) -> None:
        # S3 has no folders. s3fs would try to create the bucket if the key may use only one prefix of it.
        if not self._is_s3:
            self.fs.makedirs(path, exist_ok=True)

    def upload_file(self, path: Path) -> None:
        """Upload a file to the top of the directory, if the file exists."""
        if path.exists():
            self._make_folder(self.root)
            self.fs.pipe_file(self._path(path.name), path.read_bytes())

    def upload_new_files(self, folder: Path) -> None:
        """Upload the files of `folder` that the remote folder of the same name lacks."""
        for path in folder.glob("[!.]*"):
            if not self._exists(folder.name, path.name):
                self._make_folder(self._path(folder.name))
                self.fs.put_file(str(path), self._path(folder.name, path.name))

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

    def upload_export(self, folder: Path, keep_old: bool, force: bool = False) -> str | None:
        """Upload an export, unless the same one is there already and `force` is false.

        With `keep_old`, a remote export of that name that has other weights is first moved to `set_aside_NAME`. A
        damaged export must not replace an intact one, so it is not uploaded, and the result says what is wrong with it.
        """
        name = folder.name
        marker_bytes = (folder / EXPORT_RECORD_FILE).read_bytes()
        local = migrate_export_record(json.loads(marker_bytes), folder)
        remote = migrate_export_record(self._read_json(name, EXPORT_RECORD_FILE), f"{self.url}/{name}")
        has_same_record = exports.without_checksums(remote) == exports.without_checksums(local)
        if force or not (has_same_record and exports.have_same_weights(remote, local)):
            damage = exports.find_damage(folder)
            if (folder / EXPORT_RECORD_FILE).read_bytes() != marker_bytes:
                raise OSError(f"{folder} was replaced during its upload")
            if damage:
                return damage
            if "checksums" not in local:
                local["checksums"] = exports.compute_checksums(folder)
            if remote:
                self._upload(folder, name + NEXT_SUFFIX, marker_bytes, local)
                if keep_old and not exports.have_same_weights(remote, local):
                    self._archive_folder(name)
            self._upload(folder, name, marker_bytes, local)
        self._delete_folder(name + NEXT_SUFFIX)
        return None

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
                self._make_folder(target.rpartition("/")[0])
                self.fs.put_file(str(path), target)
        if marker.read_bytes() != marker_bytes:
            raise OSError(f"{folder} was replaced during its upload")
        self.fs.pipe_file(self._path(name, marker.name), json.dumps(remote_marker, indent=1).encode())

    def delete(self, name: str) -> None:
        """Delete a checkpoint or an export, with its NAME.next."""
        self._delete_folder(name + NEXT_SUFFIX)
        self._delete_folder(name)

    def _delete_folder(self, name: str) -> None:
        if not self._exists(name):
            return
        folder = self._path(name)
        if self._exists(name, _marker_name(name)):
            self.fs.rm_file(self._path(name, _marker_name(name)))
        if self._is_s3:
            for path in self._find_files(folder):
                self.fs.rm_file(path)
        else:
            self.fs.rm(folder, recursive=True)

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
        for path in sorted(self._find_files(source), key=lambda path: PurePosixPath(path).name == _marker_name(name)):
            target = self._path(new_name) + path.removeprefix(source)
            self._make_folder(target.rpartition("/")[0])
            if self._is_s3:
                self.fs.cp_file(path, target)
                self.fs.rm_file(path)
            else:
                self.fs.mv(path, target)
        self._delete_folder(name)
