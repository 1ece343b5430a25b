"""What a built-in task knows of the run that it is built for, also when a user's task has called it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..config import Config
from ..errors import SurestepError
from ..messages import some
from ..storage.checkpoints import NUMBERING, USE
from ..storage.run_directory import FORKED_FROM

if TYPE_CHECKING:
    from ..backend import Ranks

_current: ContextVar["TaskContext"] = ContextVar("surroundings")


@dataclass
class TaskContext:
    config: Config = field(default_factory=Config)
    scored: str | None = None  # The path that eval_only names.
    is_eval: bool = False
    zero_stage: int = 0
    device: Any = "cpu"
    read_state: Callable[[], Mapping[str, Any]] = dict  # Of the checkpoint that the run goes on from.
    began: Callable[[], datetime] = datetime.now  # When the run did, by rank 0's clock.
    settled: dict[str, Any] = field(default_factory=dict)  # Goes into every checkpoint.
    decided: Mapping[str, Any] | None = None  # What a run had settled, when it is replayed from its start.
    sharing: "Ranks | None" = None  # The ranks, where FSDP will send each its shards of what the first one has read.
    predicts: bool = False  # Then the task needs no data of its own.
    learned: Mapping[str, Any] = field(default_factory=dict)  # What `note` was told in the run that is scored or used.

    @staticmethod
    def current() -> "TaskContext":
        return _current.get(None) or TaskContext()

    @contextmanager
    def around_the_task(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @cached_property
    def stored(self) -> Mapping[str, Any]:
        return self.read_state()

    @property
    def is_current(self) -> bool:
        """False for a run that the first release began. It keeps that release's way of reading and tokenizing."""
        return self.settle("edition", 2, 1) > 1

    @property
    def _settled_before(self) -> Mapping[str, Any] | None:
        """None for a new run."""
        return (self.stored.get("task") or {}) if self.stored else self.decided

    def settle(self, name: str, new: Any, older: Any) -> Any:
        """A new run takes `new`, and keeps it through every resume. One that began without deciding takes `older`."""
        self.settled[name] = new if self._settled_before is None else self._settled_before.get(name, older)
        return self.settled[name]

    def numbered(self, what: str, found: list[str]) -> list[str]:
        """The characters or labels that the weights' rows stand for. A run keeps its own, if its data has no others."""
        kept = (self._settled_before or {}).get(NUMBERING, found)
        if new := sorted(set(found) - set(kept)):
            if FORKED_FROM in self.stored:
                raise SurestepError(
                    f"The data has the {what} {some(list(map(repr, new)), 10)}, for which the run's model has no "
                    "place. Take them out, or fork with --step 0."
                )
            kept = found
        self.settled[NUMBERING] = kept
        return kept

    def note(self, name: str, value: Any) -> None:
        """Something that the trained model cannot be used without. Checkpoints and exports keep it."""
        self.settled.setdefault(USE, {})[name] = value
