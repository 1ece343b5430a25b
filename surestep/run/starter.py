"""The start of a launch: every check first, and only then the first change on disk."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import ReferenceType, ref

from .. import signals
from ..config.secrets import redacted
from ..data.digest import differ
from ..data.left_out import LeftOut
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoint
from ..storage.holdings import FORKED_FROM, Holdings
from ..storage.lineage import Lineage, Record, id_in
from .aside import clear_the_way, set_run_aside
from .conditions import device_name
from .folder import RunFolder
from .identity import TRAINING_DATA, Identity
from .launch import Resolved
from .resume import Past, Start, decide

log = WrappedLogger(__name__)

_IN_CHECKPOINTS = (checkpoint.USE, checkpoint.NUMBERING)  # They may be long.
_last_started: "tuple[ReferenceType[Starter], str] | None" = None  # In this process, and its run's id.


@dataclass
class Starter:
    folder: RunFolder
    identity: Identity
    resolved: Resolved
    train_dataset: Any

    def fetch_early(self) -> None:
        """While the Trainer is made. A run that it may not go on with stays in its mirror, and train() says why."""
        resume, folder = self.resolved.options.config.resume, self.folder
        if self.train_dataset is None or not folder.mirrors or folder.overwrites:
            return
        if folder.ranks.on_rank0(lambda: any(mirror.is_ahead_of(Holdings(folder.path)) for mirror in folder.mirrors)):
            self.identity.measure()
            with folder.held(), suppress(SurestepError):
                folder.ranks.on_rank0(partial(self._fetch, resume, checkpoint.Faults()))

    def _fetch(self, resume: bool | str, faults: checkpoint.Faults) -> None:
        def check(record: Record, state: Record, place: str) -> None:
            if refusal := Past(self.identity, record, state, {}).refusal(place, isinstance(resume, str)):
                is_here = Holdings(self.folder.path).holds_run
                hint = "" if is_here else "\nThat run is in the mirror, so a new one needs a mirror of its own."
                raise SurestepError(refusal + hint)

        for mirror in self.folder.mirrors:
            mirror.fetch(resume, check, faults)

    def _decide(self, resume: bool | str) -> Start:
        folder, faults = self.folder, checkpoint.Faults()
        held = Holdings(folder.path)
        theirs = [mirror.check(held, resume, folder.overwrites) for mirror in folder.mirrors]
        if folder.overwrites:
            old = next(filter(None, [held.lineage, *theirs]), None)
            return decide(
                Holdings(folder.path, True), resume, self.identity, faults, Lineage(replaces=old.id if old else None)
            )
        self._fetch(resume, faults)
        held = Holdings(folder.path) if folder.mirrors else held
        return decide(held, resume, self.identity, faults, Lineage(replaces=held.record.get("replaces")))

    @contextmanager
    def started(self, resume: bool | str | Path | None, drain: Callable[[], None]) -> Iterator[Start]:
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
            state = checkpoint.read_state(start.source) if start.source else {}
            self._say_what_is_left_out(start, state.get("config", {}).get("skip_steps", []))
            if start.source:
                self._say_what_changed(start, state)
            yield start

    def _facts(self) -> Record:
        """For the launch's entry in run.json: what it takes to build this Trainer again."""
        launch, sizes = self.folder.launch, self.identity.feed.sizes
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
            self.resolved.check_serves(needed, self.identity.feed.sizes.batch_size, wanted)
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
        if tb_logdir and Holdings(work_dir).record:
            events = Path(tb_logdir) / work_dir.resolve().name
            if events.exists() and events.resolve() != work_dir.resolve():
                checkpoint.set_aside(events)
        set_run_aside(work_dir)

    def _say_what_is_left_out(self, start: Start, before: list[str]) -> None:
        feed = self.identity.feed
        if (first := feed.left_out.first_not_in(LeftOut(before))) and first <= start.step:
            log.warning(
                f"skip_steps names step {first}, but the run is at step {start.step} and has trained it. To undo that, "
                "fork the run, or have resume name an earlier checkpoint."
            )
        if late := [each.start for each in feed.left_out.stretches if each.start > feed.total_steps]:
            log.warning(f"skip_steps names step {late[0]}, but the run ends at step {feed.total_steps}.")

    def _say_what_changed(self, start: Start, state: Record) -> None:
        identity, feed = self.identity, self.identity.feed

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
        elif feed.data.is_stream:
            feed.show_next_step_to(check_stream)
        if any(not each.startswith(TRAINING_DATA) for each in other_data) or state["eval_data"] != identity.eval_data():
            what = "The validation data, or the file that it is held out of," if changes else "The validation data"
            log.warning(f"{what} has changed since the checkpoint. best/ and patience compare with old figures.")
        if start.step > feed.total_steps:
            log.warning(f"The run is at step {start.step}, past its new length of {feed.total_steps}, and ends there.")
