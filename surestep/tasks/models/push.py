"""Uploads the finished model to the Hugging Face Hub."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...callbacks.base import Observer
from ...errors import SurestepError
from ...messages import WrappedLogger

if TYPE_CHECKING:
    from ...engine import Trainer

log = WrappedLogger(__name__)

# Whatever an earlier upload left of these would be loaded in place of the new model, or on top of it.
_REPLACED = ["model*.safetensors*", "adapter_*", "config.json", "adapter/*"]


class PushToHub(Observer):
    def __init__(self, repository: str) -> None:
        self.repository = repository

    def _tried(self, trainer: "Trainer", work: Callable[[Any], None], way_out: str) -> None:
        def attempt() -> None:
            from huggingface_hub import HfApi

            try:
                work(HfApi())
            except Exception as error:  # The Hub's client has many.
                reason = " ".join(str(error).split())
                raise SurestepError(f'push_to_hub is "{self.repository}", but: {reason}\n{way_out}') from None

        trainer.run.ranks.on_rank0(attempt)

    def on_train_start(self, trainer: "Trainer") -> None:
        """A wrong name or a token that may not write is met now, and not after the training."""

        def create(api: Any) -> None:
            self.repository = api.create_repo(self.repository, private=True, exist_ok=True).repo_id

        self._tried(trainer, create, "Check the name, and log in with `hf auth login` or set HF_TOKEN.")

    def on_train_end(self, trainer: "Trainer") -> None:
        if not trainer.finished:
            return
        folder = trainer.run.best() or trainer.work_dir / "final"

        def upload(api: Any) -> None:
            api.upload_folder(
                repo_id=self.repository,
                folder_path=folder,
                commit_message=f"Upload {folder.name}/ of a surestep run",
                ignore_patterns=["raw/*", "surestep.json"],
                delete_patterns=_REPLACED,
            )
            log.info(f"Uploaded {folder} to {api.endpoint}/{self.repository}.")

        self._tried(trainer, upload, f"The model is whole in {folder}. The same command tries the upload again.")
