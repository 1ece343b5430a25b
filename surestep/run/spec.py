"""Describes what a Trainer would train, and compares that with what a checkpoint or run.json says was trained.

The description has three parts, which a resume treats differently:

- The "identity" must never change within a run: the order of the examples, the optimizers and the tensors' shapes.
- The options and the user's "objects" (descriptions of the optimizers, the loss and the model) may change while a run
  is unfinished. A finished run refuses those changes that would have given another result.
- The "digests" of the datasets are their lengths and fingerprints, or the hashes of some examples. They are treated
  like the options, but a change always gets a warning.

resume.py applies these rules. This module only lists the differences, as phrases for messages.
"""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch

from ..backend import Backend
from ..checkpoint.warm_start import describe_optimizers
from ..config import Config
from ..config.options import BatchOptions, InitOptions, LossOptions, OptimizationOptions
from ..config.secrets import matches_redacted, redact
from ..data.datasets import named_sets
from ..data.fingerprint import (
    digest_eval_set,
    digest_eval_stream,
    digest_training_set,
    digest_training_stream,
    warn_if_ranks_differ,
)
from ..data.hashing import content_hash, digests_differ, get_fingerprint
from ..data.mix import Mix
from ..data.pipeline import DataPipeline
from ..data.stream import StreamPlan
from ..messages import describe_differences
from ..optim.settings import OptimizerSettings
from ..storage.formats import ModelFormat
from ..storage.records import CheckpointState, Digests, Options, RunRecord, SpecRecord, TaskState
from ..storage.tensors import LOSS_PREFIX, full_shape
from ..user_types import Dataset
from .bitwise_conditions import BitwiseConditions
from .checksums import base_weights_differ, checksum_base, checksum_companions
from .reader_changes import ReaderChanges

TRAINING_DATA = "the training data"  # The training set's key among the digests.

# The Trainer's options that affect a run's weights, its metrics, or which model is saved as the best one. The number of
# steps and the early-stopping patience do so too, but resume.py compares those itself.
_RESULT_OPTIONS = {
    *(
        name
        for section in (BatchOptions, OptimizationOptions, InitOptions, LossOptions)
        for name in section.model_fields
    ),
    *("min_delta", "mixed_precision", "pure_bf16", "tf32", "overfit_batch", "max_examples", "sync_batchnorm"),
    *("monitor", "monitor_mode", "best_after_step", "eval_max_batches"),
} - {"eval_batch_size", "num_workers", "global_batch_size", "max_bad_steps"}
# These decide the result too if evaluations steer the training, through patience or a plateau schedule.
_EVAL_SCHEDULE_OPTIONS = {"eval_strategy", "eval_step", "eval_epoch"}
# Any option of a task (the `--task` function that builds the model and data) may affect the result, except for those
# with these prefixes.
_POST_TRAINING_PREFIXES = ("test_", "sample_tokens", "sample_prompts", "push_to_hub")

Stored = TypeVar("Stored", CheckpointState, RunRecord)


class RunSpec:
    """What one Trainer would train. After all ranks have called `compute_digests`, a rank may compare on its own.

    `options` are those of the task and of the engine. `optimizers` is the Trainer's argument of that name, `loss`
    describes the loss function, and `task_state` is what a built-in task stores in checkpoints, such as its labels.
    """

    def __init__(
        self,
        backend: Backend,
        data_pipeline: DataPipeline,
        val_dataset: Dataset | None,
        options: Mapping[str, object],
        optimizers: object,
        loss: dict[str, str],
        task_state: TaskState,
    ) -> None:
        self.backend = backend
        self.data_pipeline = data_pipeline
        self.val_dataset = val_dataset
        self.options = json.loads(json.dumps(options, default=str))  # They are compared with values read from JSON.
        self.settings = OptimizerSettings(backend.updaters, optimizers, backend.config.schedules)
        self.objects: dict[str, object] = {**self.settings.description, **_describe_model(backend), **loss}
        # What bit-identical results depend on besides the options, such as the device and the package versions.
        self.conditions = BitwiseConditions(backend, data_pipeline)
        # Recognizes data that differs only because an older surestep read the same files differently.
        self.reader_changes = ReaderChanges(self.options, task_state)
        # The validation sets, by their keys among the digests.
        self._eval_sets = {
            f"the validation data {prefix.removesuffix('/')}".strip(): dataset
            for prefix, dataset in named_sets(val_dataset).items()
        }
        self._digests: Digests | None = None

    # Describing

    def compute_digests(self) -> None:
        """Compute the datasets' digests and the checksums of an adapter's base model, once. All ranks must call it."""
        if self._digests is not None:
            return
        # Reading a dataset can change its state, so every rank reads its own, though only rank 0's digests are kept.
        by_rank = self.backend.ranks.on_every_rank(self._compute_digests)
        self._digests = by_rank[0]
        warn_if_ranks_differ(TRAINING_DATA, [digests[TRAINING_DATA] for digests in by_rank])
        _ = self.base_checksums  # Computing them takes all ranks, and later only rank 0 reads them.

    def _compute_digests(self) -> Digests:
        validation = {name: digest_eval_set(self.data_pipeline, dataset) for name, dataset in self._eval_sets.items()}
        if isinstance(self.val_dataset, Mix):
            shares = {name: f"{share:.9f}" for name, share in self.val_dataset.shares.items()}
            validation["the weighting of the validation data"] = shares
        return {TRAINING_DATA: digest_training_set(self.data_pipeline), **validation}

    @cached_property
    def base_checksums(self) -> dict[str, str]:
        """The checksums of an adapter's base model. All ranks must make the first access together."""
        return checksum_base(self.backend)

    @property
    def digests(self) -> Digests:
        """The digest of each dataset. A stream's is empty until its first examples have been read."""
        assert self._digests is not None, "compute_digests() has not been called"
        pipeline = self.data_pipeline
        streamed = {name: pipeline.eval_stream_digests.get(id(dataset)) for name, dataset in self._eval_sets.items()}
        if isinstance(pipeline.plan, StreamPlan) and not get_fingerprint(pipeline.plan.stream):
            streamed[TRAINING_DATA] = pipeline.plan.first_examples
        return {name: digest | (streamed.get(name) or {}) for name, digest in self._digests.items()}

    def identity(self) -> dict[str, object]:
        """Return the values that must not change within a run."""
        tensors = self.backend.live_state_dict(self.backend.model_format.saves_frozen)
        shapes = {
            f"the shape of {name}": list(full_shape(tensor))
            for name, tensor in tensors.items()
            if torch.is_tensor(tensor)
        }
        return {**self.data_pipeline.identity(), **describe_optimizers(self.backend), **shapes}

    def eval_fingerprints(self) -> dict[str, str]:
        """Return the fingerprint of each validation set, or "" for one without, by the prefix of its metrics."""
        datasets = named_sets(self.val_dataset)
        return {prefix: str(getattr(dataset, "fingerprint", "")) for prefix, dataset in datasets.items()}

    def state_dict(self) -> SpecRecord:
        """Return the keys that both state.json and run.json store."""
        return {
            "config": self.options,
            "objects": self.objects,
            "total_steps": self.data_pipeline.total_steps,
            "digests": self.digests,
            "base_weights": self.base_checksums,
            "reader_changes": [],
        }

    def load_state_dict(self, state: CheckpointState) -> None:
        """Take over the checkpoint's digest of each stream, until the stream's first examples are read again."""
        self._digests = {name: digest or state["digests"].get(name, {}) for name, digest in self.digests.items()}

    # Comparing the identity

    def checkpoint_mismatches(self, state: CheckpointState, ignore_data: bool = False) -> list[str]:
        """Return the reasons why the checkpoint whose state.json is `state` cannot be resumed.

        With `ignore_data`, only the model and the optimizers are compared, and not the data.
        """
        saved = dict(state["identity"])
        current = self.identity()
        mismatches = []
        if base_weights_differ(state["base_weights"], self.base_checksums):
            mismatches.append("the frozen base weights are not those that its adapter was trained on")
        if not ignore_data and self.reader_changes.can_explain_difference(state):
            mismatches += self.reader_changes.find_label_mismatches(state, current)
            saved = self.reader_changes.update_identity(state, current)

        for key in saved.keys() ^ current.keys():  # A loss may gain or lose tensors, and may begin to train them.
            if key.startswith(f"the shape of {LOSS_PREFIX}."):
                saved.pop(key, None)
                current.pop(key, None)
        # A fork (a new run that starts from another run's checkpoint) may change its data. It may not if the checkpoint
        # holds a position in a stream or a reference model's scores, because those are valid only for the old data.
        is_bound_to_data = self.data_pipeline.data.is_stream or "reference" in state["task"]
        if ignore_data or ("forked_from" in state and not is_bound_to_data):
            saved = {key: value for key, value in saved.items() if _describes_weights(key)}
            current = {key: value for key, value in current.items() if _describes_weights(key)}
        return mismatches + describe_differences(saved, current)

    def data_order_changes(self, state: CheckpointState) -> list[str]:
        """Return the reasons why the steps hold other examples than they did in the checkpoint's run."""
        saved = {key: value for key, value in state["identity"].items() if not _describes_weights(key)}
        return describe_differences(saved, self.data_pipeline.identity())

    # Comparing options and data. Only what both sides have recorded is compared.

    def diff_data(self, stored: SpecRecord, read_streams: bool = False) -> list[str]:
        """Return which datasets have changed. With `read_streams`, a stream's first examples are read to find out."""
        saved = stored["digests"]
        current = self.digests
        for name in current:
            if read_streams and saved.get(name) and not current[name]:
                if name in self._eval_sets:
                    current[name] = digest_eval_stream(self.data_pipeline, self._eval_sets[name])
                elif isinstance(self.data_pipeline.plan, StreamPlan):
                    current[name] = digest_training_stream(self.data_pipeline.plan)
        return [
            f"{name} has changed" for name, digest in current.items() if digests_differ(saved.get(name, {}), digest)
        ]

    def diff_options(self, stored: SpecRecord) -> list[str]:
        """Return all options and objects that have changed, except for `resume`, `overwrite` and `work_dir`."""
        per_launch = ("resume", "overwrite", "work_dir")
        saved = {name: value for name, value in stored["config"].items() if name not in per_launch}
        return _diff_shared_keys(saved | stored["objects"], self.options | self.objects)

    def option_changes(self, stored: SpecRecord) -> list[str]:
        """Return the options and objects that have changed and would give another result."""
        task_options = self.options.keys() - Config.model_fields.keys()
        names = _RESULT_OPTIONS | task_options
        if self.options["patience"] or any(updater.plateau is not None for updater in self.backend.updaters):
            names |= _EVAL_SCHEDULE_OPTIONS
        # Files and models may have moved. Where their content can be compared, their paths are not.
        if TRAINING_DATA in stored["digests"]:
            names -= {"train_data", "val_data", "encoding", "train_weights"}
        if stored["base_weights"] and self.base_checksums:
            names -= {"model"}
        changed_options = _diff_shared_keys(_select(stored["config"], names), _select(self.options, names))
        return changed_options + _diff_shared_keys(stored["objects"], self.objects)

    def trains_differently(self, stored: SpecRecord) -> bool:
        """Return whether this Trainer's steps would differ from those that `stored` describes."""
        if self.option_changes(stored) or self.diff_data(stored):
            return True
        return stored["total_steps"] != self.data_pipeline.total_steps

    def accept_reader_changes(self, stored: Stored) -> Stored:
        """Return `stored`, updated to the current data if an older surestep may have read the same files differently.

        Comparing with the result then finds only what the user has changed. See reader_changes.py.
        """
        if not stored or not self.reader_changes.can_explain_difference(stored):
            return stored
        accepted = stored.copy()
        accepted["digests"] = self.digests
        # A length in epochs follows the size of the training set.
        if all(stored["config"][name] == self.options[name] for name in ("max_steps", "num_epoch")):
            accepted["total_steps"] = self.data_pipeline.total_steps
            ending = stored["ending"]
            if ending and ending["total_steps"] == stored["total_steps"]:
                accepted["ending"] = ending | {"total_steps": self.data_pipeline.total_steps}
        return accepted


def _describe_model(backend: Backend) -> dict[str, object]:
    """Describe those settings of the model that its tensors' shapes do not show, and that sweeps often vary."""
    trained = backend.trainable
    # The list must stay comparable with stored runs. It includes frozen parameters that an optimizer holds, and leaves
    # out those of a loss module.
    names = sorted(trained.names[parameter] for parameter in trained.in_optimizers() - trained.loss_parameters)
    dropouts = _find_layers_like(backend.model, torch.nn.Dropout)
    description: dict[str, object] = {
        "what is trained": f"{len(names)} tensors ({content_hash(names)[:6]})",
        "the model's dropout": sorted({float(vars(layer)["p"]) for layer in dropouts} - {0.0}),
    }
    for name, checksum in checksum_companions(backend).items():  # A companion is a frozen model, such as a teacher.
        description[f"the companion {name}"] = checksum
    # This is only for plain modules, since transformers changes its models' activation classes between releases.
    if type(backend.model_format) is ModelFormat:
        activations = _find_layers_like(backend.model, torch.nn.ReLU)
        description["the model's activation"] = sorted({type(layer).__name__ for layer in activations})
    return description


def _find_layers_like(model: torch.nn.Module, example: type[torch.nn.Module]) -> list[torch.nn.Module]:
    """Return the layers whose class is defined in the same file of torch as `example`, such as all dropouts."""
    return [layer for layer in model.modules() if type(layer).__module__ == example.__module__]


def _describes_weights(identity_key: str) -> bool:
    """Return whether a key of the identity is about the model or the optimizers. The others are about the data."""
    return identity_key.startswith(("optimizer", "the shape of "))


def _select(options: Options, names: set[str]) -> Options:
    """Return the options among `names` that affect training. The path of a task's file is cut to its name."""
    selected = {
        name: value for name, value in options.items() if name in names and not name.startswith(_POST_TRAINING_PREFIXES)
    }
    if "task" in selected:
        selected["task"] = Path(str(selected["task"])).name
    return selected


def _diff_shared_keys(saved: Options, current: Options) -> list[str]:
    # The stored side is redacted again, since it may hold a secret that was not known as one when it was written.
    saved, current = redact([saved, current])
    changed = [key for key in saved if key in current and not matches_redacted(saved[key], current[key])]
    return describe_differences({key: saved[key] for key in changed}, {key: current[key] for key in changed})
