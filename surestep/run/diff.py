"""Compares two descriptions of a run: what a checkpoint or run.json says was trained, and what a Trainer would train.

All that decides a result is laid out as one table of names and values, and `diff` lists the rows that differ. Each row
has a `Kind`. resume.py decides by those kinds whether a launch may go on.
"""

from collections.abc import Iterable, Iterator
from enum import Flag, auto
from pathlib import PurePath
from typing import NamedTuple

from ..config import Config
from ..config.options import BatchOptions, InitOptions, LossOptions, OptimizationOptions
from ..config.secrets import matches_redacted, redact
from ..data.hashing import Digest
from ..messages import list_names
from ..storage.records import CheckpointState, RunRecord, SpecRecord
from ..storage.tensors import LOSS_PREFIX
from .checksums import weights_differ
from .reader_changes import is_same_or_moved

TRAINING_DATA = "the training data"  # The training set's key among the digests.
STARTING_WEIGHTS = "the starting weights"  # These four are keys among the checksums.
MODEL_FILES = "model"
SOURCE_FILES = "the task's source files"
READ_WITH = "the examples' reader"  # Its hash stands for the CPU and the libraries that loaded the hashed examples.


class Kind(Flag):
    """What a row of the table is about."""

    STRUCTURE = auto()  # What a checkpoint's tensors must fit: shapes, labels, the optimizer, an adapter's base.
    DATA_ORDER = auto()  # Which examples each step holds: the seed, the size of a step, the length of the dataset.
    TRAINING_DATA = auto()
    VALIDATION_DATA = auto()
    SOURCE_MODEL = auto()  # The content of the models that the run is made from: `model`, `init_from`, or a teacher.
    IGNORED_WEIGHTS = auto()  # An option that asks for other weights to start from, which a checkpoint would replace.
    CODE = auto()  # What the model and the loss compute.
    STARTING_WEIGHTS = auto()  # The weights that the user's code has built, which a checkpoint replaces.
    SETTING = auto()  # An option that affects the result, such as `lr`, or such a setting of the user's objects.
    LENGTH = auto()  # The number of steps, and `patience`.
    OTHER = auto()  # An option that does not affect the result, such as `log_step`.


AFFECTS_RESULT = ~Kind.OTHER


class Change(NamedTuple):
    """One row that differs."""

    kind: Kind
    name: str
    text: str  # A phrase for messages, such as "lr was 0.1 and is now 0.2".


OTHER_STARTING_WEIGHTS = Change(Kind.STARTING_WEIGHTS, STARTING_WEIGHTS, "the starting weights are not the same")


def describe(changes: Iterable[Change], kinds: Kind) -> list[str]:
    """Return the phrases of those `changes` that are of one of the `kinds`."""
    return list(dict.fromkeys(change.text for change in changes if change.kind in kinds))


# The engine's options that affect a run's weights, its metrics, or which model is saved as the best one.
_SETTINGS = {
    *(name for section in (BatchOptions, OptimizationOptions, LossOptions) for name in section.model_fields),
    *InitOptions.model_fields,
    *("min_delta", "mixed_precision", "pure_bf16", "tf32", "overfit_batch", "max_examples", "sync_batchnorm"),
    *("monitor", "monitor_mode", "best_after_step", "eval_max_batches"),
} - {"eval_batch_size", "num_workers", "global_batch_size", "max_bad_steps"}
# These affect the result too if evaluations steer the training, through patience or a plateau schedule.
_EVAL_SCHEDULE_OPTIONS = ("eval_strategy", "eval_step", "eval_epoch")
# Any option of a task (the `--task` function) may affect the result, except for those with these prefixes.
_POST_TRAINING_PREFIXES = ("test_", "sample_tokens", "sample_prompts", "push_to_hub")
# These options only say where the data is, and how its files are written. Its content is compared instead.
_DATA_LOCATIONS = ("train_data", "val_data", "encoding", "quotes", "train_weights")
_INIT_OPTIONS = [name for name in InitOptions.model_fields if name.startswith("init_")]
_PER_LAUNCH_OPTIONS = ("resume", "overwrite", "work_dir")

Stored = CheckpointState | RunRecord | SpecRecord


def diff(old: Stored, new: CheckpointState, evals_steer_training: bool) -> list[Change]:
    """Return the rows in which `new` differs from `old`. A row that only one of them has recorded is not compared."""
    # The old side is redacted again, since it may hold a secret that was not known as one when it was written.
    old_options, new_options = redact([old["config"] | old["objects"], new["config"] | new["objects"]])
    changes = [*_diff_identity(old, new), *_diff_contents(old, new)]
    for name, value in old_options.items():
        if name in new_options and name not in _PER_LAUNCH_OPTIONS and not matches_redacted(value, new_options[name]):
            kind = _classify(name, old, new, evals_steer_training)
            changes.append(_make_change(kind, name, value, new_options[name]))
    if old["total_steps"] != new["total_steps"]:
        changes.append(_make_change(Kind.LENGTH, "its length in steps", old["total_steps"], new["total_steps"]))
    return changes


def _make_change(kind: Kind, name: str, old: object, new: object) -> Change:
    return Change(kind, name, f"{name} was {old} and is now {new}")


def _diff_identity(old: Stored, new: CheckpointState) -> Iterator[Change]:
    """Compare the tensors' shapes, the optimizers' classes and the order of the data. Only checkpoints have these."""
    if "identity" not in old:
        return
    saved, current = old["identity"], new["identity"]  # type: ignore[typeddict-item]
    for name in saved | current:
        before, now = saved.get(name, "absent"), current.get(name, "absent")
        is_on_one_side = name not in saved or name not in current
        # A loss may gain or lose tensors, and may begin to train them.
        if before == now or (is_on_one_side and name.startswith(f"the shape of {LOSS_PREFIX}.")):
            continue
        if "fingerprint" not in name:
            is_structure = name.startswith(("optimizer", "the shape of "))
            yield _make_change(Kind.STRUCTURE if is_structure else Kind.DATA_ORDER, name, before, now)
        elif before and now and not is_on_one_side:
            yield _make_change(Kind.TRAINING_DATA, name, before, now)

    # "numbering" lists the label or the character that each row of the head stands for.
    before, now = old["task"].get("numbering"), new["task"].get("numbering")  # type: ignore[typeddict-item]
    if before and now and before != now:
        name = "labels" if "labels" in new["task"].get("use", {}) else "characters"
        yield Change(Kind.STRUCTURE, name, f"the {name} were {list_names(before, 8)} and are now {list_names(now, 8)}")


def _diff_contents(old: Stored, new: CheckpointState) -> Iterator[Change]:
    """Compare the hashes of the datasets and of the weights."""
    saved, current = old.get("checksums", {}), new["checksums"]
    is_other_machine = weights_differ(saved.get(READ_WITH, {}), current.get(READ_WITH, {}))
    for name, digest in new["digests"].items():
        keys = _find_changed_keys(old["digests"].get(name, {}), digest)
        if is_other_machine:  # Loaded examples may be rounded differently there.
            keys = [key for key in keys if not key.startswith("field")]
        if keys:
            kind = Kind.TRAINING_DATA if name == TRAINING_DATA else Kind.VALIDATION_DATA
            yield Change(kind, name, f"{name} has changed (in {list_names(keys, 3)})")
    if "eval_data" in old and old["eval_data"].keys() != new["eval_data"].keys():  # type: ignore[typeddict-item]
        yield Change(Kind.VALIDATION_DATA, "the validation sets", "the validation sets are not the same ones")

    if weights_differ(old["base_weights"], new["base_weights"]):
        text = "the frozen base weights are not those that its adapter was trained on"
        yield Change(Kind.STRUCTURE, "the base weights", text)
    if weights_differ(saved.get(STARTING_WEIGHTS, {}), current.get(STARTING_WEIGHTS, {})):
        yield OTHER_STARTING_WEIGHTS
    if weights_differ(saved.get(MODEL_FILES, {}), current.get(MODEL_FILES, {})):
        text = (
            f"the weights or the config of the model {new['config'].get('model')} are not those that the run started "
            "with"
        )
        if old["config"].get("model") == new["config"].get("model"):
            yield Change(Kind.SOURCE_MODEL, MODEL_FILES, f"{text} (the weights come from the checkpoint)")
        else:
            yield Change(Kind.IGNORED_WEIGHTS, MODEL_FILES, text)


def _find_changed_keys(old: Digest, new: Digest) -> list[str]:
    """Return the keys in which two digests differ. A dataset may hold the same data under other attributes."""
    changed = [key for key, value in new.items() if old.get(key, value) != value]
    only_old = {value for key, value in old.items() if key.startswith("data") and key not in new}
    only_new = {key: value for key, value in new.items() if key.startswith("data") and key not in old}
    return changed + list(only_new) if only_old and only_old.isdisjoint(only_new.values()) else changed


def _classify(name: str, old: Stored, new: CheckpointState, evals_steer_training: bool) -> Kind:
    """Return the kind of an option that has changed, or of a setting of one of the user's objects."""
    if name not in new["config"]:
        return Kind.STARTING_WEIGHTS if name.startswith("the companion") else Kind.SETTING
    before, now = old["config"][name], new["config"][name]
    has_moved = is_same_or_moved(before, now)
    if name == "model":
        is_hashed = MODEL_FILES in old.get("checksums", {}) and MODEL_FILES in new["checksums"]
        if is_hashed or (old["base_weights"] and new["base_weights"]):
            return Kind.OTHER
        return Kind.SETTING if has_moved else Kind.IGNORED_WEIGHTS
    if name in _INIT_OPTIONS and now and not has_moved:
        # A resume still takes an adapter's base from there, and compares that by its checksums.
        return Kind.SOURCE_MODEL if old["base_weights"] else Kind.IGNORED_WEIGHTS
    if name in Config.model_fields:
        is_setting = name in _SETTINGS or (evals_steer_training and name in _EVAL_SCHEDULE_OPTIONS)
        return Kind.SETTING if is_setting else Kind.LENGTH if name == "patience" else Kind.OTHER
    is_same_task = name == "task" and PurePath(str(before)).name == PurePath(str(now)).name  # Its loss is compared.
    is_location = is_same_task or (name in _DATA_LOCATIONS and TRAINING_DATA in old["digests"])
    return Kind.OTHER if is_location or name.startswith(_POST_TRAINING_PREFIXES) else Kind.SETTING
