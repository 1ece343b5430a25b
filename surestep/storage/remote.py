"""A run folder at an fsspec URL.

A store cannot rename. So a folder's marker (state.json, or an export's surestep.json) is uploaded last and removed
first, and a folder that takes the place of a whole one is first uploaded beside it, as NAME.next.
"""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

from ..config.secrets import redacted
from ..errors import SurestepError
from . import checkpoints as checkpoint
from . import files
from .checkpoints import RECORD, SHARDS, STATE

NEXT = ".next"
CHECKSUMS = "checksums"  # Of its weights. An export's record has them only in a mirror.


def checksums_of(export: Path) -> dict[str, Any]:
    return checkpoint.listing(export, "*.safetensors")


def without_checksums(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key != CHECKSUMS}


def has_same_weights(there: dict[str, Any], mine: dict[str, Any]) -> bool:
    """The first release uploaded no checksums."""
    return there[CHECKSUMS] == mine[CHECKSUMS] if CHECKSUMS in there else there.get("step") == mine.get("step")


def _marker(name: str) -> str:
    return STATE if checkpoint.NAME.fullmatch(name.removesuffix(NEXT)) else RECORD


class Remote:
    def __init__(self, url: str, **storage_options: Any) -> None:
        import fsspec

        self.url = redacted(url)
        if re.match(r"\w+(:/[^/]|//|:\w)", url) and "://" not in url and not url.startswith("file:"):
            raise SurestepError(
                f'mirror is "{self.url}", which would be a local folder. Write a URL as s3://bucket/run.'
            )
        try:
            self.fs, self.root = fsspec.url_to_fs(url, **{"use_listings_cache": False, **storage_options})
        except (ImportError, ValueError) as error:
            raise SurestepError(
                f'mirror is "{self.url}", but: {error}. surestep\'s "remote" extra brings S3.'
            ) from None

    def _at(self, *names: str) -> str:
        return "/".join([self.root, *names])

    # Reading

    def names(self) -> list[str]:
        if self.fs.exists(self.root):
            return [PurePosixPath(path).name for path in self.fs.ls(self.root, detail=False)]
        if bucket := self.root.partition("/")[0]:  # Where there are none, the path starts with a slash.
            self._check_bucket(bucket)
        elif file := next(filter(self.fs.isfile, map(str, PurePosixPath(self.root).parents)), None):
            raise SurestepError(f'mirror is "{self.url}", but {file} is a file. Give a folder.')
        return []

    def _check_bucket(self, bucket: str) -> None:
        """Making the run's folder would make a mistyped bucket too."""
        try:
            self.fs.ls(bucket, detail=False)
        except FileNotFoundError:
            raise SurestepError(
                f'mirror is "{self.url}", but there is no bucket "{bucket}". Correct the name, or create the bucket.'
            ) from None
        except PermissionError:
            pass  # A key may be good for one folder of it alone.

    def json(self, *names: str) -> dict[str, Any]:
        try:
            return json.loads(self.fs.cat_file(self._at(*names)))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}

    def marker_of(self, name: str) -> dict[str, Any]:
        """Of a checkpoint or export. Empty if no upload of it is whole."""
        return self.json(name + NEXT, _marker(name)) or self.json(name, _marker(name))

    def checkpoints(self) -> dict[str, dict[str, Any]]:
        """The state of each by its name. That of a cut upload is empty."""
        ours = [
            name.removesuffix(NEXT)
            for name in self.names()
            if _marker(name) == STATE and self.fs.exists(self._at(name, SHARDS))
        ]
        return {name: self.marker_of(name) for name in ours}

    def get(self, name: str, work_dir: Path) -> Path:
        """Downloads a folder as the draft of its twin in `work_dir`."""
        draft = files.draft_of(work_dir / name)
        start = self._at(name + NEXT if self.json(name + NEXT, _marker(name)) else name)
        files.delete(draft)
        for path in self.fs.find(start):
            inside = PurePosixPath(path).relative_to(start)
            if ".." not in inside.parts:
                (draft / inside).parent.mkdir(parents=True, exist_ok=True)
                self.fs.get_file(path, str(draft / inside))
        return draft

    def get_file(self, path: Path, *inside: str) -> None:
        if self.fs.exists(self._at(*inside, path.name)):
            self.fs.get_file(self._at(*inside, path.name), str(draft := files.draft_of(path)))
            draft.replace(path)

    # Writing

    def put_file(self, path: Path) -> None:
        if path.exists():
            self.fs.makedirs(self.root, exist_ok=True)
            self.fs.pipe_file(self._at(path.name), path.read_bytes())

    def put(self, folder: Path, is_result: bool = False) -> None:
        """With `is_result`, an export there with other weights is set aside."""
        name = folder.name
        there, content = self.json(name, _marker(name)), (folder / _marker(name)).read_bytes()
        mine = json.loads(content)
        if without_checksums(there) != mine:
            if _marker(name) == RECORD:  # Only now, behind the next steps, since it takes a reading of the weights.
                mine[CHECKSUMS] = checksums_of(folder)
            if there:
                self._write(folder, name + NEXT, content, mine)
                if is_result and not has_same_weights(there, mine):
                    self._move_aside(name)
            self._write(folder, name, content, mine)
        self._remove(name + NEXT)

    def _write(self, folder: Path, name: str, content: bytes, described: dict[str, Any]) -> None:
        """`content` is the folder's marker as it was when that was described."""
        marker = folder / _marker(name)
        self._remove(name)
        # shards.json goes first: it tells a cut upload of ours from a folder of the user's.
        for path in sorted(folder.rglob("*"), key=lambda path: path.name != SHARDS):
            if path.is_file() and path != marker:
                target = self._at(name, path.relative_to(folder).as_posix())
                self.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
                self.fs.put_file(str(path), target)
        if marker.read_bytes() != content:
            raise OSError(f"{folder} was replaced during its upload")
        self.fs.pipe_file(self._at(name, marker.name), json.dumps(described, indent=1).encode())

    def _remove(self, name: str) -> None:
        if self.fs.exists(self._at(name)):
            for path in (self._at(name, _marker(name)), self._at(name)):
                if self.fs.exists(path):
                    self.fs.rm(path, recursive=True)

    def remove(self, name: str) -> None:
        self._remove(name + NEXT)
        self._remove(name)

    def _move(self, name: str, target: str) -> None:
        """File by file, since S3 cannot copy a folder's own entry. The marker goes last."""
        start = self._at(name)
        for path in sorted(self.fs.find(start), key=lambda path: PurePosixPath(path).name == _marker(name)):
            moved = self._at(target) + path.removeprefix(start)
            self.fs.makedirs(moved.rpartition("/")[0], exist_ok=True)
            self.fs.mv(path, moved)
        self._remove(name)

    def _move_aside(self, name: str) -> None:
        self._move(name, checkpoint.name_aside(name, self.names().__contains__))

    def set_aside(self, name: str) -> None:
        for each in {name, name + NEXT}.intersection(self.names()):
            self._move_aside(each)

    def set_all_aside(self, names: list[str], place: str) -> None:
        """In this order. A second call ends what the first has left undone."""
        there = self.names()
        for name in names:
            for each in {name, name + NEXT}.intersection(there):
                self._move(each, f"{place}/{each}")
