"""Mirrors a run to any fsspec URL, and brings it back on a machine that has nothing.

A folder's marker (state.json, or an export's surestep.json) is uploaded last and removed first, so a cut upload never
counts.
"""

import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from ..config.secrets import redacted
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoint, files
from ..storage.checkpoint import RECORD, SHARDS, STATE
from ..storage.files import METRICS
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)

LOOSE_FILES = ("run.json", METRICS)


class Mirror(Callback):
    """Owns the copy of one run at one URL."""

    def __init__(self, url: str, attempts: int = 4, pause: float = 1.0, **storage_options: Any) -> None:
        """The pause between two attempts starts at `pause` seconds, and doubles."""
        import fsspec

        self.url, self.attempts, self.pause = redacted(url), attempts, pause
        try:
            self.fs, self.root = fsspec.url_to_fs(url, **{"use_listings_cache": False, **storage_options})
        except (ImportError, ValueError) as error:
            raise SurestepError(
                f'mirror is "{self.url}", but: {error}. surestep\'s "remote" extra brings S3.'
            ) from None

    def on_setup(self, trainer: "Trainer") -> None:
        self.work_dir, self.config = trainer.work_dir, trainer.config
        trainer.run.followers.listeners.append(lambda folder: self._upload(folder, ["best"]))
        if trainer.train_dataset is not None and not isinstance(self.config.resume, str):
            with trainer.run.held():
                trainer.run.ranks.on_rank0(self._fetch)

    def on_train_end(self, trainer: "Trainer") -> None:
        if trainer.run.ranks.rank == 0 and trainer.last_checkpoint:
            trainer.run.followers.finish()
            self._upload(trainer.last_checkpoint, ["best", "final"])

    def _retried(self, what: str, work: Callable[[], Any]) -> Any:
        for attempt in range(1, self.attempts + 1):
            try:
                return work()
            except SurestepError:
                raise
            except Exception as error:  # Each back end has errors of its own.
                failure = f"Could not {what} {self.url} (attempt {attempt} of {self.attempts}): {redacted(str(error))}"
                if attempt < self.attempts:
                    log.warning(failure)
                    time.sleep(self.pause * 2 ** (attempt - 1))
        raise SurestepError(failure)

    def _json(self, path: str) -> dict[str, Any]:
        try:
            return json.loads(self.fs.cat_file(f"{self.root}/{path}"))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}

    def _remote(self) -> dict[str, int | None]:
        """The step of each checkpoint there. None marks a cut upload."""
        paths = self.fs.ls(self.root, detail=False) if self.fs.exists(self.root) else []
        names = [name for path in paths if checkpoint.NAME.fullmatch(name := PurePosixPath(path).name)]
        return {
            name: self._json(f"{name}/{STATE}").get("step")
            for name in names
            if self.fs.exists(f"{self.root}/{name}/{SHARDS}")
        }

    # Up

    def _remove(self, name: str, marker: str) -> None:
        for path in (f"{self.root}/{name}/{marker}", f"{self.root}/{name}"):
            if self.fs.exists(path):
                self.fs.rm(path, recursive=True)

    def _put(self, folder: Path, marker: str) -> None:
        content = (folder / marker).read_bytes()
        if self._json(f"{folder.name}/{marker}") == json.loads(content):
            return
        self._remove(folder.name, marker)
        # shards.json goes first: it tells a cut upload of ours from a folder of the user's.
        for path in sorted(folder.rglob("*"), key=lambda path: path.name != SHARDS):
            if path.is_file() and path != folder / marker:
                target = f"{self.root}/{folder.name}/{path.relative_to(folder).as_posix()}"
                self.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
                self.fs.put_file(str(path), target)
        if (folder / marker).read_bytes() != content:
            raise OSError(f"{folder} was replaced during its upload")
        self.fs.pipe_file(f"{self.root}/{folder.name}/{marker}", content)

    def _upload(self, folder: Path, exports: list[str]) -> None:
        def work() -> None:
            self.fs.makedirs(self.root, exist_ok=True)
            for name in LOOSE_FILES:
                if (self.work_dir / name).exists():
                    self.fs.pipe_file(f"{self.root}/{name}", (self.work_dir / name).read_bytes())
            for name in exports:
                if (self.work_dir / name / RECORD).exists():
                    self._put(self.work_dir / name, RECORD)
            self._put(folder, STATE)
            self._rotate(checkpoint.step_of(folder))

        try:
            self._retried(f"upload {folder.name} to", work)
        except SurestepError as error:
            log.error(f"{error}\n{folder} is only on this machine. The next save, or the next launch, tries again.")

    def _rotate(self, newest: float) -> None:
        remote = self._remote()
        older = sorted((step, name) for name, step in remote.items() if step is not None and step <= newest)
        stale = [name for _, name in older[: -(self.config.save_total_limit or len(older))]]
        for name, step in remote.items():
            if step is None or name in stale:
                self._remove(name, STATE)
            elif step > newest:  # The run was taken back to an earlier step.
                self.fs.mv(f"{self.root}/{name}", f"{self.root}/set_aside_{name}", recursive=True)

    # Down

    def _get(self, name: str) -> Path:
        draft, start = files.draft_of(self.work_dir / name), f"{self.root}/{name}"
        shutil.rmtree(draft, ignore_errors=True)
        for path in self.fs.find(start):
            inside = PurePosixPath(path).relative_to(start)
            if ".." not in inside.parts:
                (draft / inside).parent.mkdir(parents=True, exist_ok=True)
                self.fs.get_file(path, str(draft / inside))
        return draft

    def _fetch(self) -> None:
        remote = {name: step for name, step in self._retried("read", self._remote).items() if step is not None}
        if remote and not self.config.resume:
            raise SurestepError(f"resume is false, but {self.url} already holds a run. Give another mirror, or resume.")
        here = max(
            (state["step"] for each in checkpoint.listed(self.work_dir) if (state := checkpoint.read_state(each))),
            default=-1,
        )
        newer = [self.work_dir / name for name in sorted(remote, key=remote.__getitem__) if remote[name] > here]

        def download(folder: Path) -> str | None:
            draft = self._retried(f"download {folder.name} from", lambda: self._get(folder.name))
            fault = checkpoint.fault(draft)
            return fault and fault.replace(str(draft), f"{self.url}/{folder.name}")

        def rest() -> None:
            for name in LOOSE_FILES:
                if self.fs.exists(f"{self.root}/{name}"):
                    self.fs.get_file(f"{self.root}/{name}", str(self.work_dir / name))
            if self._json(f"best/{RECORD}"):
                files.publish(self._get("best"), self.work_dir / "best")

        # This machine's own checkpoints are the last resort, and are verified when the run resumes.
        own = checkpoint.listed(self.work_dir)[-1:] if here >= 0 else []
        folder = checkpoint.newest_whole([*own, *newer], lambda each: download(each) if each in newer else None)
        if folder and folder in newer:
            self._retried("download from", rest)
            files.publish(files.draft_of(folder), folder)
            log.info(f"Fetched {folder.name} from {self.url}.")
