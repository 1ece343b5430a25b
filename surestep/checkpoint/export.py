"""Writes exports: folders such as final/ and best/, whose weights the plain model or `from_pretrained` can load.

An export is written into a temporary folder and then renamed, so it is never seen half-written. With EMA it holds the
averaged weights, and raw/ inside it holds the weights as they were trained. Weights that hold NaN are refused.
"""

import filecmp
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import save_file

from ..backend import Backend
from ..backend.model_with_loss import loss_tensor_names
from ..errors import SurestepError
from ..messages import list_names
from ..storage import checkpoints, exports, files
from ..storage.checkpoints import EXPORT_RECORD_FILE
from ..storage.formats import ExportSettings
from ..storage.records import BestMetric, ExportRecord
from ..storage.run_directory import read_export_record
from ..storage.tensors import local_part, strip_wrappers
from ..storage.weights import LOSS_FILE
from ..user_types import StateDict
from .model_card import ModelCard

_DEFAULT_SETTINGS = ExportSettings()
# The files and folders that one export of a model may have, and the next one may lack.
_EXPORT_FILES = (
    "model*.safetensors*", "*adapter*.safetensors", "adapter_config.json", "config.json", "generation_config.json",
    LOSS_FILE, "adapter", "raw", ".DS_Store",
)  # fmt: skip


class WeightsProvenance(Protocol):
    """Knows where the model's weights come from. `WeightsTracker` in run/results.py implements it."""

    def describe_weights(self) -> ExportRecord:
        """Return the record that an export of the model's weights gets."""

    def describe_stored_weights(self, path: Path) -> ExportRecord:
        """Return the record that an export of the weights at `path` gets."""

    def must_archive(self, folder: Path, old: ExportRecord, new: ExportRecord) -> bool:
        """Return whether the export in `folder` is a result that must be archived, and not overwritten."""


@dataclass
class Exporter:
    """Exports the model's weights, with its tokenizer, a model card and surestep.json."""

    backend: Backend
    provenance: WeightsProvenance
    card: ModelCard
    tokenizer: object  # It is saved if it has `save_pretrained`.
    evaluating: Callable[[], AbstractContextManager[None]]  # Inside it, the model holds the weights to export.
    has_raw_weights: Callable[[], bool]  # Whether the model holds other weights outside of `evaluating`.
    is_enabled: bool = True  # It is false in a replay that needs no exports.
    nan_buffers: set[str] | None = None  # The buffers that held NaN when the model was handed over, and so may keep it.

    def __post_init__(self) -> None:
        if self.nan_buffers is None:
            self.nan_buffers = _find_nan_buffers(self.backend)

    def export(
        self, folder: Path, best: BestMetric | None = None, settings: ExportSettings = _DEFAULT_SETTINGS
    ) -> None:
        """Export the weights to `folder`. `best` is the metric that they were chosen by, if any. Collective."""
        if not self.is_enabled:
            return
        self.backend.model_format.check_settings(settings)
        self._write_draft(folder, settings)
        self.backend.ranks.on_rank0(lambda: self._publish(folder, best))

    def rebuild(self, folder: Path, checkpoint: Path, wanted: ExportRecord) -> bool:
        """Export the weights of `checkpoint` to `folder`, and archive what was there. Collective.

        `wanted` is what is known of the old export's record. If its checksums are of other weights, nothing is changed,
        and the result is false.
        """
        if not self.is_enabled:
            return False
        draft = files.temporary_path(folder)

        def publish() -> bool:
            record: ExportRecord = {**self.provenance.describe_stored_weights(checkpoint), **wanted}
            record |= {"format": checkpoints.FORMAT, "checksums": exports.compute_checksums(draft)}
            record.pop("has_memory_names", None)
            if not exports.have_same_weights(record, wanted):
                files.delete(draft)
                return False
            self._move_into_place(folder, record, archives_old=folder.exists())
            return True

        self._write_draft(folder, _DEFAULT_SETTINGS, checkpoint)
        return self.backend.ranks.on_rank0(publish)

    def check_exportable(self, is_new_run: bool) -> None:
        """Refuse, before the first step, a model that could not be exported after the last one. Collective.

        Where the format can only tell by trying, as for a merged adapter, a new run writes an export and deletes it.
        """
        model_format = self.backend.model_format
        folder = Path(self.backend.config.work_dir) / "final"
        try:
            model_format.check()
            if is_new_run and model_format.needs_trial_export:
                self._write_weights(folder, files.temporary_path(folder), _DEFAULT_SETTINGS)
        except SurestepError:
            raise
        except Exception as error:  # transformers and peft raise errors of many classes.
            reason = " ".join(str(error).split()).rstrip(".")
            message = f"This model could not be exported, so it is not trained: {reason}."
            if model_format.needs_trial_export:
                message += " Set lora_export to adapter, or change lora_targets or lora_args."
            raise SurestepError(message) from None
        finally:
            if self.backend.ranks.rank == 0:
                files.delete(files.temporary_path(folder))

    def write_metadata(self, folder: Path, record: ExportRecord) -> None:
        """Write or replace the model card and surestep.json in `folder`. Only rank 0 calls this."""
        self.card.write(folder, record)
        files.write_json(folder / EXPORT_RECORD_FILE, record)

    def _write_draft(self, folder: Path, settings: ExportSettings, checkpoint: Path | None = None) -> None:
        """Write the model's weights, or those of `checkpoint`, into the temporary folder for `folder`."""
        ranks = self.backend.ranks
        draft = files.temporary_path(folder)
        ranks.on_rank0(lambda: self._prepare_destination(folder))
        try:
            with self.evaluating():
                self._write_weights(folder, draft, settings, checkpoint)
            if self.has_raw_weights():
                self._write_weights(folder, draft / "raw", settings, checkpoint, averaged=False)
        except SurestepError:
            if ranks.rank == 0:
                files.delete(draft)
            raise

    def _prepare_destination(self, folder: Path) -> None:
        """Make sure that publishing to `folder` destroys none of the user's files, and remove a leftover draft."""
        holds_other_files = not (folder / EXPORT_RECORD_FILE).exists() and any(folder.glob("*"))
        is_outside_run = folder.parent != Path(self.backend.config.work_dir)
        if folder.is_file() or (holds_other_files and is_outside_run):
            raise SurestepError(
                f"{folder} contains files other than an exported model. Export to a new or empty folder."
            )
        files.delete(files.temporary_path(folder))

    def _write_weights(
        self, folder: Path, draft: Path, settings: ExportSettings, checkpoint: Path | None = None, averaged: bool = True
    ) -> None:
        """Gather the model's current weights, and write them to `draft` on rank 0. Errors name `folder`.

        With a `checkpoint`, its weights are written instead. `averaged` then says whether to take its EMA.
        """
        model_format = self.backend.model_format
        weights = self.backend.full_state_dict(model_format.exports_frozen(settings))
        if checkpoint:
            weights |= _read_checkpoint(self.backend, checkpoint, averaged, like=weights)
        # A loss module's tensors get a file of their own, because the plain model has no place for them.
        loss_weights = {
            name: weights.pop(name).clone()
            for name in loss_tensor_names(self.backend.model_with_loss)
            if name in weights
        }

        def write() -> None:
            self._refuse_nan(folder, weights | loss_weights)
            with files.explain_write_errors(folder):
                draft.mkdir(parents=True)
                model_format.write(draft, weights, settings)
                if loss_weights:
                    save_file({name: tensor.contiguous() for name, tensor in loss_weights.items()}, draft / LOSS_FILE)
                if hasattr(self.tokenizer, "save_pretrained"):
                    self.tokenizer.save_pretrained(draft)
                model_format.complete_side_files(draft)

        self.backend.ranks.on_rank0(write)

    def _refuse_nan(self, folder: Path, weights: StateDict) -> None:
        names = [name for name in _find_nan(weights) if name not in (self.nan_buffers or ())]
        if names:
            step = self.provenance.describe_weights()["step"]
            raise SurestepError(
                f"The model of step {step} holds NaN in {list_names(names, 3)}, so {folder} is not written, and what "
                "was there is kept. Go back to a checkpoint from before the NaN, by naming it in the resume option."
            )

    def _publish(self, folder: Path, best: BestMetric | None) -> None:
        """Add the metadata to the draft, and move it to `folder`. An earlier result there is archived first."""
        draft = files.temporary_path(folder)
        record: ExportRecord = {"format": checkpoints.FORMAT, **self.provenance.describe_weights()}
        if best:
            record["best"] = best

        old_record = read_export_record(folder)
        archives_old = bool(old_record) and self.provenance.must_archive(folder, old_record, record)
        if not old_record:  # Such a folder holds the user's own files, or an export whose record is damaged.
            archives_old = any(folder.glob("*"))
        elif archives_old and _have_same_weights(folder, draft) and not exports.find_damage(folder):
            # The same weights are exported again, so there is nothing to archive. The old metrics and raw/ are kept.
            archives_old = False
            if old_record.get("step") == record["step"]:
                metrics = old_record["figures"] | record["figures"]
                record = {**old_record, **record, "figures": metrics}
            if (folder / "raw").exists() and not (draft / "raw").exists():
                shutil.copytree(folder / "raw", draft / "raw")

        record["checksums"] = exports.compute_checksums(draft)
        self._move_into_place(folder, record, archives_old)

    def _move_into_place(self, folder: Path, record: ExportRecord, archives_old: bool) -> None:
        draft = files.temporary_path(folder)
        with files.explain_write_errors(folder):
            self.write_metadata(draft, record)
            files.sync_contents(draft)
            if archives_old or _holds_users_files(folder, draft):
                checkpoints.archive(folder)
            files.publish(draft, folder)


def _read_checkpoint(backend: Backend, checkpoint: Path, averaged: bool, like: StateDict) -> StateDict:
    """Return the checkpoint's values for the tensors of `like`, with their dtypes and ties."""
    saved = backend.model_format.read(checkpoint, averaged)
    saved_names = {strip_wrappers(name): name for name in saved}
    live = {name: tensor for name, tensor in backend.live_state_dict().items() if torch.is_tensor(like.get(name))}
    # Tied weights may be stored under only one of their names, so they are looked up by the tensor's identity.
    saved_by_id = {
        id(tensor): saved[saved_names[strip_wrappers(name)]].to(like[name].dtype)
        for name, tensor in live.items()
        if strip_wrappers(name) in saved_names
    }
    return {name: saved_by_id[id(tensor)] for name, tensor in live.items() if id(tensor) in saved_by_id}


def _find_nan(tensors: StateDict) -> list[str]:
    """Return the names of the tensors that hold NaN."""
    has_nan = {
        name: local_part(tensor).isnan().any()
        for name, tensor in tensors.items()
        if torch.is_tensor(tensor) and tensor.is_floating_point() and not (tensor.is_meta or tensor.is_sparse)
    }
    return [name for name in has_nan if has_nan[name]]


def _find_nan_buffers(backend: Backend) -> set[str]:
    """Return the names, as in the state dict, of the model's buffers that hold NaN."""
    buffers = dict(backend.model_with_loss.named_buffers())
    ids = {id(buffers[name]) for name in _find_nan(buffers)}
    return {name for name, tensor in backend.live_state_dict().items() if id(tensor) in ids} if ids else set()


def _holds_users_files(old: Path, new: Path) -> bool:
    """Return whether the user has added something to the export `old`, which replacing it by `new` would delete."""
    left_over = [path for path in old.glob("*") if not (new / path.name).exists()]
    return any(not any(map(path.match, _EXPORT_FILES)) for path in left_over)


def _have_same_weights(first: Path, second: Path) -> bool:
    """Return whether two exports have weight files, and all of them are equal byte for byte."""
    names = {path.name for folder in (first, second) for path in folder.glob("*.safetensors")}
    equal_names, _, _ = filecmp.cmpfiles(first, second, names, shallow=False)
    return bool(names) and len(equal_names) == len(names)
