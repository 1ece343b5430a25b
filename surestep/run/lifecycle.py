"""What a checkpoint holds beside the model and the optimizers. The names are part of the run folder's format.

The end of a launch: whether the run is finished, and saying so.

The start of a launch: every check first, and only then the first change on disk.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from weakref import ReferenceType, ref

from .. import signals
from ..checkpoint.manager import CheckpointPart
from ..checkpoint.reshard import loaded_in_shards, saved_whole
from ..config.secrets import redacted
from ..data.hashing import differ
from ..data.plan import SkippedSteps
from ..data.sharded_stream import ShardedPlan
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..state import FINISH, Requests
from ..storage import checkpoints
from ..storage.checkpoints import CALLBACKS, STATE
from ..storage.run_directory import FORKED_FROM, Lineage, Record, RunDirectory, id_in
from . import corrections
from .folder import RunFolder, clear_the_way, set_run_aside
from .launch import ResolvedOptions
from .resume import ResumePlan, StoredRun, decide
from .spec import TRAINING_DATA, RunSpec, device_name

log = WrappedLogger(__name__)


_IN_CHECKPOINTS = (checkpoints.USE, checkpoints.NUMBERING)  # They may be long.
_last_started: "tuple[ReferenceType[Starter], str] | None" = None  # In this process, and its run's id.


@dataclass
class Starter:
    folder: RunFolder
    identity: RunSpec
    resolved: ResolvedOptions
    train_dataset: Any

    def fetch_early(self) -> None:
        """While the Trainer is made. A run that it may not go on with stays in its mirror, and train() says why."""
        resume, folder = self.resolved.options.config.resume, self.folder
        if self.train_dataset is None or not folder.mirrors or folder.overwrites:
            return
        if folder.ranks.on_rank0(
            lambda: any(mirror.is_ahead_of(RunDirectory(folder.path)) for mirror in folder.mirrors)
        ):
            self.identity.measure()
            with folder.held(), suppress(SurestepError):
                folder.ranks.on_rank0(partial(self._fetch, resume, checkpoints.Faults()))

    def _fetch(self, resume: bool | str, faults: checkpoints.Faults) -> None:
        def check(record: Record, state: Record, place: str) -> None:
            if refusal := StoredRun(self.identity, record, state, {}).refusal(place, isinstance(resume, str)):
                is_here = RunDirectory(self.folder.path).holds_run
                hint = "" if is_here else "\nThat run is in the mirror, so a new one needs a mirror of its own."
                raise SurestepError(refusal + hint)

        for mirror in self.folder.mirrors:
            mirror.fetch(resume, check, faults)

    def _decide(self, resume: bool | str) -> ResumePlan:
        folder, faults = self.folder, checkpoints.Faults()
        held = RunDirectory(folder.path)
        theirs = [mirror.check(held, resume, folder.overwrites) for mirror in folder.mirrors]
        if folder.overwrites:
            old = next(filter(None, [held.lineage, *theirs]), None)
            return decide(
                RunDirectory(folder.path, True),
                resume,
                self.identity,
                faults,
                Lineage(replaces=old.id if old else None),
            )
        self._fetch(resume, faults)
        held = RunDirectory(folder.path) if folder.mirrors else held
        return decide(held, resume, self.identity, faults, Lineage(replaces=held.record.get("replaces")))

    @contextmanager
    def started(self, resume: bool | str | Path | None, drain: Callable[[], None]) -> Iterator[ResumePlan]:
        """Holds the folder, and records the launch. `drain` ends what still writes to the folder."""
        global _last_started
        folder, ranks, identity = self.folder, self.folder.ranks, self.identity
        wanted = self._checked(resume)
        identity.measure()
        self._leave_if_signalled(wanted)
        with ExitStack() as stack:
            stack.enter_context(folder.held())
            stack.callback(drain)
            start = ranks.on_rank0(partial(self._decide, wanted))
            # Up to here, a refused launch has changed nothing.
            if folder.overwrites:
                ranks.on_rank0(self._overwrite)
                folder.overwrites = False  # A second train() carries on.
            stack.enter_context(folder.recorded(start, identity.state_dict(), self._facts()))
            _last_started = ref(self), start.lineage.id
            ranks.on_rank0(partial(clear_the_way, folder.path, start.lineage, start.source))
            identity.conditions.say(not start.source)
            state = checkpoints.read_state(start.source) if start.source else {}
            self._say_what_is_left_out(start, state.get("config", {}).get("skip_steps", []))
            if start.source:
                self._say_what_changed(start, state)
            yield start

    def _facts(self) -> Record:
        """For the launch's entry in run.json: what it takes to build this Trainer again."""
        launch, sizes = self.folder.launch, self.identity.data_pipeline.sizes
        facts: dict[str, Any] = {"layout": self.identity.backend.layout_in_words}
        facts["device"] = device_name(launch.ranks.device)
        facts["sizes"] = {"global_batch_size": sizes.global_batch, "batch_size": sizes.batch_size}
        if launch.task:
            facts["asked"] = {**launch.asked, **self.resolved.options.adopted}
            facts["decided"] = {name: value for name, value in launch.settled.items() if name not in _IN_CHECKPOINTS}
            facts["started_in"] = str(Path.cwd())
        return redacted(facts)

    def _checked(self, resume: bool | str | Path | None) -> bool | str:
        config = self.resolved.options.config
        if self.train_dataset is None:
            raise SurestepError(
                "There is nothing to train on. Give train_dataset, or --train_data at the command line."
            )
        wanted = config.resume if resume is None else config.changed({"resume": resume}).resume
        if wanted != config.resume:
            needed = self.folder.launch.resolve(self.folder.stored_state(wanted), self.train_dataset)
            self.resolved.check_serves(needed, self.identity.data_pipeline.sizes.batch_size, wanted)
        return wanted

    def _leave_if_signalled(self, resume: bool | str) -> None:
        """A signal is meant for the whole job. Only the run that it stopped may be started again."""
        name = next(filter(None, self.folder.ranks.gather(signals.take_received())), None)
        if not name or not _last_started or _last_started[0]() is self:
            return
        state, identity = self.folder.stored_state(resume), self.identity
        if id_in(state) == _last_started[1] and not identity.goes_another_way(state):
            return
        log.warning(f"{name} has stopped this job, so the run in {self.folder.path} is not started.")
        signals.leave()

    def _overwrite(self) -> None:
        work_dir, tb_logdir = self.folder.path, self.resolved.options.config.tb_logdir
        if tb_logdir and RunDirectory(work_dir).record:
            events = Path(tb_logdir) / work_dir.resolve().name
            if events.exists() and events.resolve() != work_dir.resolve():
                checkpoints.set_aside(events)
        set_run_aside(work_dir)

    def _say_what_is_left_out(self, start: ResumePlan, before: list[str]) -> None:
        data_pipeline = self.identity.data_pipeline
        if (first := data_pipeline.left_out.first_not_in(SkippedSteps(before))) and first <= start.step:
            log.warning(
                f"skip_steps names step {first}, but the run is at step {start.step} and has trained it. To undo that, "
                "fork the run, or have resume name an earlier checkpoint."
            )
        if late := [each.start for each in data_pipeline.left_out.stretches if each.start > data_pipeline.total_steps]:
            log.warning(f"skip_steps names step {late[0]}, but the run ends at step {data_pipeline.total_steps}.")

    def _say_what_changed(self, start: ResumePlan, state: Record) -> None:
        identity, data_pipeline = self.identity, self.identity.data_pipeline

        def warn_of_training_data() -> None:
            log.warning(
                f"The training data is not what {start.source} was trained on, and the run goes on with it. If this "
                "was to be a new run, stop it and give another work_dir."
            )

        def check_stream(_: Any) -> None:
            """One without a state of its own is read again from the start of its pass."""
            if differ(state.get("digests", {}).get(TRAINING_DATA, {}), identity.data[TRAINING_DATA]):
                warn_of_training_data()

        if changes := identity.other_options(state):
            log.info(f"Changed since the checkpoint: {'; '.join(changes)}.")
        if start.stays_finished:
            return
        other_data = identity.other_data(state)
        changes = identity.other_steps(state) if FORKED_FROM in state else []
        if changes and all("fingerprint" in each for each in changes):
            log.warning(f"From step {start.step + 1} on, the fork trains on other data, in its parent's order.")
        elif changes:
            log.warning(
                f"From step {start.step + 1} on, the fork's steps hold other examples than its parent's, so some may "
                f"come twice in this epoch, and others not at all: {'; '.join(changes)}."
                + " If your task numbers tokens or labels by its data, they must keep their numbers."
                * self.folder.launch.is_users
            )
        elif other_data and other_data[0].startswith(TRAINING_DATA):
            warn_of_training_data()
        elif data_pipeline.data.is_stream:
            data_pipeline.show_next_step_to(check_stream)
        if any(not each.startswith(TRAINING_DATA) for each in other_data) or state["eval_data"] != identity.eval_data():
            what = "The validation data, or the file that it is held out of," if changes else "The validation data"
            log.warning(f"{what} has changed since the checkpoint. best/ and patience compare with old figures.")
        if start.step > data_pipeline.total_steps:
            log.warning(
                f"The run is at step {start.step}, past its new length of {data_pipeline.total_steps}, and ends there."
            )


@dataclass(frozen=True)
class Ender:
    """All ranks call it together."""

    folder: RunFolder
    requests: Requests
    total_steps: int

    def reason(self) -> str | None:
        """For a stop before the last step."""
        reasons = self.folder.ranks.gather(self.requests.reason)
        return next(filter(None, reasons), None) if self.folder.progress.step < self.total_steps else None

    def ending(self) -> Record | None:
        """How the run finishes at the present step, if it does. A rank may have asked for that just now."""
        folder, step = self.folder, self.folder.progress.step
        if folder.record.get("finished") and folder.record["ending"]["step"] == step:
            return folder.record["ending"]
        if step < self.total_steps and not any(folder.ranks.gather(FINISH in self.requests.mine)):
            return None
        limits: dict[str, Any] = {"total_steps": self.total_steps, "patience": folder.launch.given.patience}
        return {"step": step, **limits, "reason": self.reason()}

    def close(self, start: ResumePlan, finished: bool) -> str:
        """Set the status. Returns the launch's last line."""
        folder, step = self.folder, self.folder.progress.step
        reason = folder.record["ending"]["reason"] if finished else self.reason()
        folder.set_status("finished" if finished else "interrupted", reason=reason)
        self.requests.clear()
        where = f"at step {step} of {self.total_steps} ({reason})" if reason else f"at step {step}"
        if not finished:
            command = "the command without overwrite" if folder.launch.given.overwrite else "the same command"
            return f"Stopped {where}. The checkpoint is {folder.last_checkpoint}; start {command} to carry on."
        best = folder.path / "best"
        models = f"The model is in {folder.path / 'final'}" + (f", and the best one in {best}" if best.exists() else "")
        if step > start.step or not start.source:
            return f"Finished {where}. {models}"
        if start.changes:
            log.warning(f"No step was trained, so the figures are those of before: {'; '.join(start.changes)}.")
        return f"The run was finished already, {where}, and this launch trained nothing. {models}"


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> None: ...


class Hooks(Stateful, Protocol):
    def listening(self, hook: str, /) -> bool: ...


def checkpoint_parts(
    ender: Ender,
    identity: RunSpec,
    meter: Stateful,
    callbacks: Hooks,
    recipe: dict[str, Any],
) -> list[CheckpointPart]:
    folder, progress = ender.folder, ender.folder.progress
    backend, data_pipeline, settings = identity.backend, identity.data_pipeline, identity.settings
    conditions = identity.conditions
    has_epoch_hooks = callbacks.listening("on_epoch_start")

    def stream_position() -> Any:
        position = progress.stream_position
        return data_pipeline.plan.to_save(position) if isinstance(data_pipeline.plan, ShardedPlan) else position

    def set_stream_position(position: Any) -> None:
        progress.stream_position = position

    return [
        CheckpointPart(STATE, "trained", backend.trained.state_dict),  # It is loaded before the optimizers.
        CheckpointPart(STATE, None, progress.state_dict, progress.load_state_dict),
        CheckpointPart(STATE, "meter", meter.state_dict, meter.load_state_dict),
        CheckpointPart(STATE, None, settings.state_dict, settings.load_state_dict),
        CheckpointPart(
            CALLBACKS,
            None,
            partial(saved_whole, backend, callbacks.state_dict),
            partial(loaded_in_shards, backend, callbacks.load_state_dict),
        ),
        CheckpointPart(CALLBACKS, "stream position", stream_position, set_stream_position),
        CheckpointPart(STATE, None, identity.state_dict, identity.load_state_dict),
        CheckpointPart(
            STATE, None, corrections.applied, partial(corrections.warn_of_new_ones, identity, has_epoch_hooks)
        ),
        CheckpointPart(STATE, None, conditions.state_dict, conditions.load_state_dict),
        # These are read before the run is built, or before anything is loaded.
        CheckpointPart(STATE, None, lambda: folder.lineage.stamp()),
        CheckpointPart(STATE, "task", lambda: folder.launch.settled),
        CheckpointPart(STATE, "ending", ender.ending),
        CheckpointPart(STATE, "eval_data", identity.eval_data),
        CheckpointPart(STATE, "adopted", lambda: recipe),
        CheckpointPart(STATE, "batch_size", lambda: data_pipeline.sizes.batch_size),
        CheckpointPart(STATE, "identity", identity.sizes),
        CheckpointPart(STATE, "layout", backend.layout),
    ]
