"""What a built-in task knows about the run that it is built for, and what it stores in that run.

A task is built before there is a Trainer, so the command line describes the run in a `TaskContext`. The task also
writes its own state there, which every checkpoint saves. That state has two parts:

- Decisions that must not change when the run is resumed, such as the size of the embedding. See `persist`.
- The inference config: what is needed to use the trained model, such as its labels. It is stored under the key "use".
  Exports (the model folders that a run writes, such as best/ and final/) keep this part too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..config import Config
from ..errors import SurestepError
from ..messages import list_names
from ..storage.migrate import redecode_stored_labels
from ..storage.records import CheckpointState, InferenceConfig, SplitRecord, TaskState
from ..storage.relative_paths import list_file_names

if TYPE_CHECKING:
    import torch

    from ..extension import Ranks

Value = TypeVar("Value")

# A user's task may call a built-in one with nothing but its options, so the context cannot be an argument of that call.
# Only `TaskBuilder.build_from_options` reads this variable. It passes the context on to every part that needs it.
_active_context: ContextVar["TaskContext"] = ContextVar("task_context")


@dataclass
class TaskContext:
    """Describes the run to a built-in task. The defaults describe a new run on a CPU."""

    config: Config = field(default_factory=Config)
    eval_path: str | None = None  # The checkpoint, export or run folder that `--eval_only` names.
    is_eval: bool = False  # True for `--eval_only` and for `--predict`.
    zero_stage: int = 0
    device: "torch.device | str" = "cpu"
    # The function behind `checkpoint_state`. The default returns an empty mapping, which means a new run.
    read_checkpoint_state: Callable[[], CheckpointState] = CheckpointState
    read_start_time: Callable[[], datetime] = datetime.now  # Returns when the run first began, by rank 0's clock.
    task_state: TaskState = field(default_factory=TaskState)  # What the task stores in every checkpoint.
    # In a replay, which repeats a run's steps to check that they give the same results, the original run's task state.
    replayed_state: TaskState | None = None
    # The group of all processes. It is only set with FSDP, so that rank 0 alone can read the weights for all ranks.
    fsdp_ranks: "Ranks | None" = None
    is_predict: bool = False  # With `--predict`, a task needs no data of its own.
    # With `is_eval`, the inference config that was stored with the model in use. It is empty in a training run.
    inference_config: InferenceConfig = field(default_factory=InferenceConfig)
    # If the weights that `--eval_only` scores lie in a run folder, the state.json of that run's newest checkpoint.
    evaluated_checkpoint: CheckpointState = field(default_factory=CheckpointState)
    evaluated_run: Path | None = None  # That run directory.
    # For a new run whose `model` or `init_from` lies in a run of the same task: that run's directory and its split.
    earlier_run: tuple[Path, SplitRecord] | None = None

    @staticmethod
    def current() -> "TaskContext":
        """Return the context that is active, or the default one if a task is called outside the command line."""
        return _active_context.get(None) or TaskContext()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the context of every built-in task that is called inside the block."""
        token = _active_context.set(self)
        try:
            yield
        finally:
            _active_context.reset(token)

    @cached_property
    def checkpoint_state(self) -> CheckpointState:
        """The state.json of the checkpoint that the run resumes from, or an empty mapping for a new run.

        The first access is a collective operation, so all ranks must make it together.
        """
        return self.read_checkpoint_state()

    @property
    def previous_state(self) -> TaskState:
        """The task state of the run that is resumed or replayed, or an empty mapping for a new run."""
        if self.checkpoint_state:
            return self.checkpoint_state.get("task") or {}
        return self.replayed_state or {}

    @property
    def trained_state(self) -> TaskState:
        """The task state of the run that has trained the weights in use, or an empty mapping for a new run."""
        return self.evaluated_checkpoint.get("task") or self.previous_state

    @property
    def run_directory(self) -> Path:
        """The directory of the run that `trained_state` belongs to."""
        return self.evaluated_run or Path(self.config.work_dir)

    def has_trained_with(self, option: str, value: object) -> bool:
        """Return whether the run of `trained_state` had the same files in a data option, wherever they were then."""
        stored_options = (self.evaluated_checkpoint or self.checkpoint_state).get("config", {})
        is_same = option not in stored_options or list_file_names(stored_options[option]) == list_file_names(value)
        return bool(self.trained_state) and is_same

    @cached_property
    def began_in_format_1(self) -> bool:
        """Whether an older surestep began the run. It must go on, also with data that a new run would refuse."""
        # storage/migrate.py stores True.
        self.task_state["began in format 1"] = bool(self.trained_state.get("began in format 1"))
        return self.task_state["began in format 1"]

    @property
    def checks_training_data(self) -> bool:
        """Whether to refuse what would train wrongly. That is pointless in an evaluation, and too late in format 1."""
        return not (self.is_eval or self.began_in_format_1)

    def persist(self, name: str, value: Value) -> Value:
        """Store a decision for the whole run. Return `value` in a new run, and the stored value after a resume.

        `name` is a key of `TaskState`.
        """
        if name in self.previous_state:
            value = self.previous_state[name]  # type: ignore[literal-required]
        self.task_state[name] = value  # type: ignore[literal-required]
        return value

    def persist_id_order(self, kind: str, names: list[str]) -> list[str]:
        """Return the characters of the vocabulary, or the labels of the head, in the order of their ids.

        `names` are the characters or labels that the data has now, and `kind` is what messages call them. A resumed run
        keeps its stored list as long as the list has all of `names`. Otherwise the data has changed, and the engine
        will refuse the resume. A fork (a new run that starts from another run's checkpoint) may change its data, so the
        engine would accept it. Its weights have no rows for new names, though, so this method refuses such a fork.
        """
        numbering = self.previous_state.get("numbering", names)
        if self.checkpoint_state and "numbering" in self.previous_state:
            # An older surestep may have read the files in a wrong encoding, and so stored garbled names.
            numbering = redecode_stored_labels(self.checkpoint_state, {**self.task_state, "numbering": names})
        unknown = sorted(set(names) - set(numbering))
        if unknown:
            if "forked_from" in self.checkpoint_state:
                raise SurestepError(
                    f"The data has the {kind} {list_names(list(map(repr, unknown)), 10)}, for which the run's model "
                    "has no weights. Remove them from the data, or fork with --step 0."
                )
            numbering = names
        self.task_state["numbering"] = numbering
        return numbering

    def record_for_inference(self, name: str, value: object) -> None:
        """Record something that is needed to use the trained model, under a key of `InferenceConfig`."""
        self.task_state.setdefault("use", {})[name] = value  # type: ignore[literal-required]
