"""Converts a checkpoint of the small GPT to another character vocabulary.

The small GPT is the model that `causal_lm` trains from scratch when no `model` is given. It has one embedding row for
each character of its training data, and a checkpoint lists those characters under "numbering". If the files of a run
from an older surestep now decode to other characters (see run/reader_changes.py), each row of the embedding and of the
LM head has to move to its character's new token id. A character that had no row starts from the mean of the old rows,
as a new token does in transformers. The optimizer state of these two tensors starts afresh. Everything else is kept.

The new checkpoint is written as one process without ZeRO would write it, and any parallel setup reshards it on loading.
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from ..backend import Backend
from ..messages import WrappedLogger
from ..storage import checkpoints, files
from ..storage.checkpoints import CALLBACKS_FILE, SHARDS_FILE
from ..storage.lineage import Lineage
from ..storage.records import CheckpointState
from ..storage.shards import WEIGHTS_FILE, CheckpointTensors, ShardEntry, accelerate_file, load_mapped
from ..storage.tensors import full_shape
from ..user_types import StateDict

log = WrappedLogger(__name__)

VOCABULARY_TENSORS = ("model.embed_tokens.weight", "lm_head.weight")
_LEADING_TOKENS = 2  # The rows are those of the end token, the unknown token, the characters, and any added tokens.


def convert_checkpoint(backend: Backend, source: Path, target: Path, characters: list[str], lineage: Lineage) -> None:
    """Write the checkpoint `source` to `target` for the model of `backend`, which has these `characters`.

    `target` lies in the run directory, and may be `source` itself. The old checkpoint, best/ and snapshots/ no longer
    fit the model, and are kept in set_aside_old_vocabulary/. `lineage` identifies the run, and is recorded in the new
    checkpoint. Only rank 0 calls this.
    """
    work_dir = target.parent
    state = checkpoints.read_state(source)
    if "numbering" in state["task"]:
        outcome = "Characters that it already had keep their embeddings, and new ones start from the mean embedding."
    else:
        outcome = (
            "The run did not record its old characters, so their embeddings are reinitialized. The other weights are "
            "kept."
        )
    new_rows = full_shape(backend.live_state_dict()[VOCABULARY_TENSORS[0]])[0]
    originals = checkpoints.find_archive_path(work_dir / "old_vocabulary")
    with files.explain_write_errors(target):
        _write_converted(source, files.temporary_path(target), state | lineage.stamp(), characters, new_rows)
        shutil.copytree(source, originals / target.name)
        for name in ("best", "snapshots"):
            if (work_dir / name).exists():
                (work_dir / name).rename(originals / name)
        files.publish(files.temporary_path(target), target)
    log.warning(
        f"The model now has a different character vocabulary. {outcome} The old checkpoint and any best/ are in "
        f"{originals}."
    )


def _map_rows(old: Sequence[str] | None, new: Sequence[str], old_rows: int, new_rows: int) -> list[int | None]:
    """Return, for each new row, the old row of the same token, or None. `old` is None for an unknown vocabulary."""
    rows: list[int | None] = list(range(_LEADING_TOKENS))
    if old is not None:
        row_of = {character: row for row, character in enumerate(old, _LEADING_TOKENS)}
        rows += [row_of.get(character) for character in new]
        rows += range(_LEADING_TOKENS + len(old), old_rows)  # The added tokens.
    return (rows + [None] * new_rows)[:new_rows]


def _write_converted(
    source: Path, temp_dir: Path, state: CheckpointState, characters: list[str], new_rows: int
) -> None:
    saved = CheckpointTensors(source)
    old_rows = len(saved[VOCABULARY_TENSORS[0]])
    rows = _map_rows(state["task"].get("numbering"), characters, old_rows, new_rows)

    files.delete(temp_dir)
    temp_dir.mkdir()
    weights = _move_rows(dict(saved), rows)
    torch.save(weights, temp_dir / WEIGHTS_FILE)
    _write_optimizer_state(saved, weights, temp_dir)
    # An EMA is stored as tensors by name too.
    callback_states = load_mapped(source / CALLBACKS_FILE)
    for name, callback_state in callback_states.items():
        if isinstance(callback_state, dict):
            callback_states[name] = _move_rows(callback_state, rows)
    torch.save(callback_states, temp_dir / CALLBACKS_FILE)
    for path in (*source.glob("scheduler*.bin"), *source.glob("scaler.pt")):
        shutil.copyfile(path, temp_dir / path.name)

    state["task"]["numbering"] = characters
    # "identity" holds what a resume checks to be unchanged, which includes the tensors' shapes.
    for name in VOCABULARY_TENSORS:
        if f"the shape of {name}" in state["identity"]:
            state["identity"][f"the shape of {name}"][0] = new_rows
    # "layout" describes the parallel setup that wrote the checkpoint. No real optimizer has an empty list of parameter
    # groups, so this matches no setup, and the checkpoint is always loaded tensor by tensor.
    state["layout"] = {"world": 1, "zero_stage": 0, "precision": state["layout"]["precision"], "groups": []}
    checkpoints.seal(temp_dir, state)  # This writes state.json, with the checksums of the other files.


def _move_rows(tensors: StateDict, rows: list[int | None]) -> StateDict:
    """Return `tensors` with the rows of the vocabulary tensors among them rearranged."""
    moved = dict(tensors)
    for name in tensors.keys() & VOCABULARY_TENSORS:
        old = tensors[name].detach()
        mean = old.float().mean(0).to(old.dtype)
        moved[name] = torch.stack([mean if row is None else old[row] for row in rows])
    return moved


def _write_optimizer_state(saved: CheckpointTensors, weights: StateDict, temp_dir: Path) -> None:
    """Write shards.json and the optimizers' files, with every parameter as one unsharded piece."""
    entries: list[ShardEntry] = []
    states: dict[int, dict[int, StateDict]] = {}  # By the optimizer's index, and the parameter's ("slot").
    for slot, (name, pieces) in enumerate(saved.pieces.items()):
        optimizer = pieces[0]["optimizer"]
        shape = list(weights[name].shape)
        entries.append({"name": name, "shape": shape, "optimizer": optimizer, "slot": slot, "span": None})
        states.setdefault(optimizer, {})[slot] = {} if name in VOCABULARY_TENSORS else saved.optimizer_state(name)
    (temp_dir / SHARDS_FILE).write_text(json.dumps([entries]))
    for optimizer, state in states.items():
        torch.save({"state": state}, accelerate_file(temp_dir, "optimizer", optimizer))
