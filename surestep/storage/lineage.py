"""Decides which checkpoints and exports (saved models, such as best/ and final/) belong to a run.

run.json holds the run's id and its "rewinds". A rewind is recorded whenever the run goes back to an earlier checkpoint
and abandons the later steps. The id and the rewinds together are the run's "lineage". Every checkpoint and export
stores them as they were when it was written, and that copy is its "stamp".

For example, a run reaches step 500 and is resumed from step 300, so that its rewinds become [300]. The old step_400 is
stamped with no rewinds, so the rewind to 300 came after it and has abandoned it. A new step_400 is stamped with [300],
and belongs to the run. The same rule applies to the local run directory and to its remote copy.
"""

import secrets
from dataclasses import dataclass, field, replace
from typing import Self, TypedDict

from .records import CheckpointState, Ending, ExportRecord, RunRecord, RunStamp

Stamped = CheckpointState | ExportRecord | Ending  # A record that may have a "run" key.


class Stamp(TypedDict):
    """The key that is merged into a record to stamp it."""

    run: RunStamp


def get_run_id(record: Stamped) -> str | None:
    """Return the id of the run that wrote a checkpoint or an export, or None if it has no stamp."""
    stamp = record.get("run")
    return stamp["id"] if stamp else None


def _get_rewinds(record: Stamped) -> list[int]:
    stamp = record.get("run")
    return stamp["rewinds"] if stamp else []


@dataclass(frozen=True)
class Lineage:
    """A run's id and rewinds. `Lineage()` is that of a new run."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    rewinds: tuple[int, ...] = ()
    replaces: str | None = None  # The id of the earlier run that this one replaced, with the `overwrite` option.
    ending: Ending | None = None  # How the run most recently finished, if it has. It is stamped like a checkpoint.

    @classmethod
    def from_run_record(cls, record: RunRecord) -> Self | None:
        """Return the lineage in a run.json, or None if the record is empty."""
        if "id" not in record:
            return None
        return cls(record["id"], tuple(record["rewinds"]), record["replaces"], record["ending"])

    @classmethod
    def from_stamp(cls, record: Stamped) -> Self | None:
        """Return the lineage that a checkpoint or an export was written with, or None if it has no stamp."""
        run_id = get_run_id(record)
        return cls(run_id, tuple(_get_rewinds(record))) if run_id else None

    def for_run_json(self) -> RunRecord:
        """Return the keys of run.json that hold this lineage."""
        return {"id": self.id, "rewinds": list(self.rewinds), "replaces": self.replaces, "ending": self.ending}

    def stamp(self) -> Stamp:
        """Return the key that marks a checkpoint or an export as written by this run, now."""
        return {"run": {"id": self.id, "rewinds": list(self.rewinds)}}

    def is_same_run(self, other: "Lineage") -> bool:
        """Return whether both are one run. Two copies that were rewound to different steps have become two runs."""
        shared = min(len(self.rewinds), len(other.rewinds))
        return self.id == other.id and self.rewinds[:shared] == other.rewinds[:shared]

    def wrote(self, record: Stamped) -> bool:
        """Return whether this run wrote the record. A record without a stamp is assumed to be this run's."""
        return get_run_id(record) in (None, self.id)

    def owns(self, record: Stamped) -> bool:
        """Return whether this run wrote the record, and has not abandoned its step since."""
        step = record.get("step", 0)
        return self.wrote(record) and all(step <= rewind for rewind in self._rewinds_since(record))

    def rewound_to(self, state: CheckpointState) -> Self:
        """Return this lineage after going back to the checkpoint `state`.

        If an earlier rewind has abandoned that checkpoint, the new rewind goes to the last step that the checkpoint and
        the current run have in common.
        """
        step = min([state["step"], *self._rewinds_since(state)])
        return replace(self, rewinds=(*self.rewinds, step))

    def must_keep(self, old: ExportRecord, new: ExportRecord) -> bool:
        """Return whether the export `old` must be kept under another name, and not deleted, when `new` replaces it.

        It is kept if the run does not own it, if it was the best model by another metric than `new`, or if it already
        existed when the run finished.
        """
        if not self.owns(old):
            return True
        old_best = old.get("best")
        new_best = new.get("best")
        if old_best and not (new_best and new_best["monitor"] == old_best["monitor"]):
            return True
        if not self.ending:
            return False
        # The export was there when the run finished if it is from no later step, and from no later rewind.
        return old.get("step", 0) <= self.ending["step"] and len(_get_rewinds(old)) <= len(_get_rewinds(self.ending))

    def _rewinds_since(self, record: Stamped) -> tuple[int, ...]:
        return self.rewinds[len(_get_rewinds(record)) :]
