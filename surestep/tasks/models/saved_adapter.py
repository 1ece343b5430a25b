"""Finds a LoRA adapter that was trained before, and reads what it brings: its settings, its weights, and side files.

An adapter can be in a folder that peft wrote, in a checkpoint, or in the `adapter/` folder of a merged export. A merged
export is a run's best/ or final/ folder in which the adapter has been merged into the base weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import SurestepError
from ...messages import list_names
from ...storage import checkpoints
from ...storage.relative_paths import locate
from ...storage.run_directory import read_export_record
from ...storage.tensors import strip_wrappers
from ...storage.weights import ADAPTER_CONFIG, is_merged_export, read_adapter_settings, read_weights
from ...user_types import StateDict
from . import hub

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class SavedAdapter:
    """A trained adapter on disk. `folder` holds peft's files, or is a checkpoint."""

    folder: Path

    @staticmethod
    def find_by_name(name: str, model_kwargs: Mapping[str, object]) -> "SavedAdapter | None":
        """Return the adapter that `--model` names, or None if it names none. An adapter on the Hub is downloaded."""
        location: dict[str, Any] = hub.location_arguments(model_kwargs)
        subfolder = location.pop("subfolder", "")
        folder = Path(name).expanduser()
        if not folder.exists():
            from huggingface_hub import snapshot_download
            from transformers.utils import find_adapter_config_file

            location.pop("trust_remote_code", None)
            try:
                if not find_adapter_config_file(name, subfolder=subfolder, **location):
                    return None
                folder = Path(snapshot_download(name, **location))
            except (OSError, ValueError):
                return None  # The name is then loaded as a model, which reports what is wrong with it.
        folder /= subfolder
        return SavedAdapter(folder) if (folder / ADAPTER_CONFIG).exists() else None

    @staticmethod
    def find_in_weights(source: str | None, wants_lora: bool) -> "SavedAdapter | None":
        """Return the adapter in the weights that `--eval_only` or `--init_from` names, or None if they have none.

        A run directory stands for its newest checkpoint. A merged export counts as an adapter only if the user
        `wants_lora` and its adapter names a base. Otherwise its merged weights serve as they are.
        """
        if not source or "://" in source or not Path(source).is_dir():
            return None
        folder = Path(source)
        if is_merged_export(source):
            adapter = SavedAdapter(folder / "adapter")
            return adapter if wants_lora and adapter.base_name else None
        run_checkpoints = checkpoints.list_checkpoints(folder)
        adapter = SavedAdapter(run_checkpoints[-1] if run_checkpoints else folder)
        return adapter if adapter.settings else None

    @cached_property
    def settings(self) -> StateDict:
        """The adapter's settings, as peft's adapter_config.json has them."""
        return read_adapter_settings(self.folder)

    @cached_property
    def base_name(self) -> str | None:
        """The Hub name or folder of the model that the adapter was trained on, if it names one."""
        name = self.settings.get("base_model_name_or_path")
        return locate(name, self.folder) if name else None

    @property
    def base_hashes(self) -> list[str]:
        """The hashes of the base that the adapter was trained on. The list is empty unless its run has noted them."""
        if self.is_checkpoint:
            return checkpoints.read_state(self.folder).get("task", {}).get("use", {}).get("base_hashes", [])
        export = self.find_folder_with(checkpoints.EXPORT_RECORD_FILE)
        return read_export_record(export).get("use", {}).get("base_hashes", []) if export else []

    @property
    def is_checkpoint(self) -> bool:
        """Whether the folder is a checkpoint, and not one that peft can read."""
        return not (self.folder / ADAPTER_CONFIG).exists()

    @property
    def holds_base(self) -> bool:
        """Whether the folder also holds the base model, as some exports of format 1 do."""
        return (self.folder / "config.json").exists()

    @property
    def trained_tokens(self) -> set[int]:
        """The ids of the tokens whose embedding rows were trained with the adapter."""
        indices = self.settings.get("trainable_token_indices") or []
        if isinstance(indices, dict):  # peft also takes a list for each layer.
            return set().union(*indices.values())
        return set(indices)

    def list_adapted_modules(self) -> set[str]:
        """Return the names of the base model's modules that the adapter has LoRA weights for."""
        return {strip_wrappers(name).partition(".lora_")[0] for name in read_weights(self.folder) if ".lora_" in name}

    def find_folder_with(self, file_name: str) -> Path | None:
        """Return the folder that has this file: the adapter's own, or the merged export around it."""
        folders = [self.folder, self.folder.parent] if self.folder.name == "adapter" else [self.folder]
        return next((folder for folder in folders if (folder / file_name).exists()), None)

    def count_embedding_rows(self, module_name: str) -> int:
        """Return the number of rows in the adapter's own copy of the embedding `module_name`, or 0 if it has none."""
        weights = read_weights(self.folder)
        for key in weights:
            if strip_wrappers(key) == f"{module_name}.weight":
                return len(weights[key])
        return 0

    def load_into(self, model: "PeftModel", has_new_head: bool) -> None:
        """Copy the adapter's weights into `model`, which has a new adapter with the same settings.

        With `has_new_head`, the model has modules that train in full, and that the saved adapter need not have.
        """
        import peft

        try:
            saved_weights = peft.load_peft_weights(str(self.folder), "cpu")
            # Token rows that only start to train now are not among the saved weights, and keep the base's values.
            current_weights = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
            new_weights = {
                name: value
                for name, value in current_weights.items()
                if "trainable_tokens_delta" in name or (has_new_head and ".lora_" not in name)
            }
            result = peft.set_peft_model_state_dict(model, new_weights | saved_weights)
        except (RuntimeError, ValueError, KeyError, OSError) as error:
            reason = " ".join(str(error).split())[:300]
            raise SurestepError(
                f"The adapter {self.folder} does not fit its base: {reason} "
                "Give the task and labels that it was trained with."
            ) from None

        # peft passes over these, and the model would then compute what its base does.
        missing = [name for name in result.missing_keys if ".lora_" in name]
        if result.unexpected_keys or missing:
            names = sorted(map(strip_wrappers, result.unexpected_keys or missing))
            problem = "has weights that its base has no place for" if result.unexpected_keys else "lacks weights"
            raise SurestepError(
                f"The adapter {self.folder} {problem}: {list_names(names, 3)}. Give the base model and the task that "
                "it was trained with."
            )
