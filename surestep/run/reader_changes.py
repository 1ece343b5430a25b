"""Lets a run that an older surestep saved (in format 1) resume, although this version reads its files differently.

A resume normally refuses a changed training set. But the built-in tasks (such as classification) may now get other
rows, another split or other tokens from the very same files, and the user could do nothing about that.

Such changes in surestep's own code are called "reader changes". When storage/migrate.py converts an old checkpoint, it
lists those that may apply under "reader_changes". If one does apply, and the user has changed no data option, then the
data's size and fingerprint in the checkpoint are replaced by the current ones. The run goes on with the current data,
and logs a warning. Its next checkpoint is compared strictly again.

Each row of an embedding or a classifier's head must keep its meaning. A task's state lists the character or the label
of each row under "numbering". If the vocabulary of the small GPT (the built-in character-level model) has changed,
checkpoint/vocabulary.py converts its checkpoint. A classifier's label keeps its row if its text differs only because
the file is now decoded correctly. Any other change of the labels is refused.
"""

import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from ..checkpoint.vocabulary import VOCABULARY_TENSORS
from ..storage.migrate import DATA_OPTIONS, DATA_PATH_OPTIONS, redecode_stored_labels
from ..storage.records import CheckpointState, Options, SpecRecord, TaskState

# The entries of `RunSpec.identity()` that depend on the content of the training set, and not on an option.
_CONTENT_KEYS = ("dataset length", "data fingerprint", "each set's size", "each set's share", "each set's fingerprint")
_VOCABULARY_KEYS = tuple(f"the shape of {name}" for name in VOCABULARY_TENSORS)


class ReaderChanges:
    """Decides whether a checkpoint's data differs from the current data only because surestep's readers have changed.

    `options` and `task_state` are those of the new Trainer. Some methods take its `identity`, which holds the
    values that must be unchanged for a run to resume, such as the data's fingerprint and the shapes of the weights.
    Their `state` is the checkpoint's state.json.
    """

    def __init__(self, options: Options, task_state: TaskState) -> None:
        self._options = options
        self._task_state = task_state

    def can_explain_difference(self, stored: SpecRecord) -> bool:
        """Return whether a change in surestep, and not one by the user, can explain why the data now differs."""
        if not self._task_state:  # No built-in task has read the data.
            return False
        changes = stored["reader_changes"]
        was_guessed = not stored["config"].get("encoding")
        is_decoded_differently = "decoding" in changes and was_guessed and self._task_state.get("encodings")
        is_corrected = "corrections" in changes and self._task_state.get("corrects data")
        if not (is_decoded_differently or is_corrected or "tokenization" in changes):
            return False
        return self._has_same_data_options(stored["config"])

    def _has_same_data_options(self, saved: Options) -> bool:
        current = self._options
        shared = saved.keys() & current.keys()
        if not saved.get("encoding"):  # The user may now name the encoding that was guessed wrong.
            shared.discard("encoding")
        if any(saved[name] != current[name] for name in shared.intersection(DATA_OPTIONS)):
            return False
        return all(is_same_or_moved(saved[name], current[name]) for name in shared.intersection(DATA_PATH_OPTIONS))

    def accept(self, stored: Any, current: CheckpointState) -> Any:
        """Return a state.json or run.json with the `current` data in place of its own, if reader changes apply.

        Comparing with the result then finds only what the user has changed.
        """
        if not stored or not self.can_explain_difference(stored):
            return stored
        accepted = stored | {"digests": current["digests"]}
        # A length in epochs follows the size of the training set.
        if all(stored["config"][name] == self._options[name] for name in ("max_steps", "num_epoch")):
            accepted["total_steps"] = current["total_steps"]
            ending = stored["ending"]
            if ending and ending["total_steps"] == stored["total_steps"]:
                accepted["ending"] = ending | {"total_steps": current["total_steps"]}
        if "identity" in stored:
            accepted["identity"] = self._update_identity(stored, current["identity"])
            accepted["eval_data"] = current["eval_data"]
            # A checkpoint is converted to new characters. Labels must be the same, once they are decoded correctly.
            compares_labels = self._has_labels and self.changes_training_set(stored, current["identity"])
            numbering = redecode_stored_labels(stored, self._task_state) if compares_labels else []
            accepted["task"] = stored["task"] | {"numbering": numbering}
        return accepted

    def _update_identity(self, state: CheckpointState, identity: Mapping[str, object]) -> dict[str, object]:
        """Return the checkpoint's identity, with the current values for the entries that depend on the data."""
        saved = state["identity"]
        updated = {key: value for key, value in saved.items() if key not in _CONTENT_KEYS}
        updated |= {key: identity[key] for key in _CONTENT_KEYS if key in identity}
        if self.changes_characters(state, identity):
            for key in _VOCABULARY_KEYS:
                shape = identity.get(key)
                # Only the number of rows may change, and not the model's width.
                if key in saved and isinstance(shape, list) and shape[1:] == saved[key][1:]:
                    updated[key] = shape
        return updated

    def changes_training_set(self, state: CheckpointState, identity: Mapping[str, object]) -> bool:
        """Return whether reader changes have given the checkpoint's run another training set."""
        is_changed = any(state["identity"].get(key) != identity.get(key) for key in _CONTENT_KEYS)
        return is_changed and self.can_explain_difference(state)

    def changes_any_data(
        self, state: CheckpointState, identity: Mapping[str, object], eval_fingerprints: Mapping[str, str]
    ) -> bool:
        """Return whether reader changes affect the run's training or validation set, or the text of its labels."""
        if not self.can_explain_difference(state):
            return False
        numbering = self._task_state.get("numbering")
        has_other_spelling = bool(numbering) and state["task"].get("numbering", numbering) != numbering
        has_other_eval_data = state["eval_data"] != eval_fingerprints
        return has_other_spelling or has_other_eval_data or self.changes_training_set(state, identity)

    def changes_characters(self, state: CheckpointState, identity: Mapping[str, object]) -> bool:
        """Return whether the model is the small GPT, and reader changes have given it another vocabulary."""
        if "numbering" not in self._task_state or self._has_labels or not self.changes_training_set(state, identity):
            return False
        if "numbering" in state["task"]:
            return state["task"]["numbering"] != self._task_state["numbering"]
        # The old characters are not known, so only a change of their number can be seen.
        return any(state["identity"].get(key) != identity.get(key) for key in _VOCABULARY_KEYS)

    @property
    def _has_labels(self) -> bool:
        # "use" holds what is needed to use the trained model for prediction. A classifier has its labels there.
        return "labels" in self._task_state.get("use", {})


def is_same_or_moved(saved: object, current: object) -> bool:
    """Return whether two values of a path option mean the same files. A file that has moved keeps its name."""
    if saved == current:
        return True
    if isinstance(saved, str) and isinstance(current, str):
        return PurePath(saved).name == PurePath(current).name and not os.path.exists(saved)
    if isinstance(saved, dict) and isinstance(current, dict):
        return is_same_or_moved(list(saved.values()), list(current.values()))
    if isinstance(saved, list) and isinstance(current, list):
        return len(saved) == len(current) and all(map(is_same_or_moved, saved, current))
    return False
