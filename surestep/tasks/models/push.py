"""The callback behind `--push_to_hub`, which uploads the finished model to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...callbacks.base import Observer
from ...errors import SurestepError
from ...messages import WrappedLogger

if TYPE_CHECKING:
    from ...engine import Trainer

log = WrappedLogger(__name__)

# An upload deletes the repository's files that match these patterns. Otherwise the files of an earlier upload could be
# loaded in place of the new model, or together with it.
_MODEL_FILES = ["model*.safetensors*", "adapter_*", "config.json", "adapter/*"]


class PushToHub(Observer):
    """Creates the repository when training starts, and uploads best/, or else final/, when the run has finished."""

    def __init__(self, repository: str) -> None:
        self.repository = repository

    def on_train_start(self, trainer: "Trainer") -> None:
        # This reports a wrong name, or a token that may not write, before any time is spent on training.
        trainer.runtime.on_rank0(self.create_repository)

    def on_train_end(self, trainer: "Trainer") -> None:
        if trainer.finished:
            folder = trainer.runtime.best_export() or trainer.work_dir / "final"
            trainer.runtime.on_rank0_without_timeout(
                lambda: self.upload(folder, "The same command tries the upload again.")
            )

    def create_repository(self) -> None:
        """Create the repository as a private one, unless it exists."""
        from huggingface_hub import HfApi

        with self._explain_errors("Check the name, and log in with `hf auth login` or set HF_TOKEN."):
            self.repository = HfApi().create_repo(self.repository, private=True, exist_ok=True).repo_id

    def upload(self, folder: Path, advice: str) -> None:
        """Replace the model in the repository by the export in `folder`. An error message ends with `advice`."""
        from huggingface_hub import HfApi

        with self._explain_errors(f"The complete model is in {folder}. {advice}"):
            api = HfApi()
            api.upload_folder(
                repo_id=self.repository,
                folder_path=folder,
                commit_message=f"Upload {folder.name}/ of a surestep run",
                ignore_patterns=["raw/*", "surestep.json"],
                delete_patterns=_MODEL_FILES,
            )
        log.info(f"Uploaded {folder} to {api.endpoint}/{self.repository}.")

    @contextmanager
    def _explain_errors(self, advice: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub's client raises errors of many unrelated classes.
            reason = " ".join(str(error).split())
            raise SurestepError(
                f'push_to_hub is "{self.repository}", but the request failed: {reason}\n{advice}'
            ) from None
