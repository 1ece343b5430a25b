"""Begins a launch, which is the first start of a run or a resume. All checks come before the first change on disk.

`RunInitializer` locks the run directory, and downloads from the run's "mirror" (its copy at a URL) if that is newer.
resume.py then chooses the checkpoint, or refuses the launch, and so may loop/resume_check.py. If the run goes back to
an earlier checkpoint, the later ones are "archived": renamed, and not deleted. Finally the launch is added to run.json,
and the user is told what has changed since the checkpoint.

Below, `state` is that checkpoint's state.json. A `Lineage` is a run's id, with the steps that the run has gone back to.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import ReferenceType, ref

import torch

from .. import signals
from ..checkpoint import vocabulary
from ..config import Config
from ..config.secrets import redact
from ..data.plan import Step
from ..data.stream import OTHER_EXAMPLES, StreamPlan
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoints
from ..storage.checkpoints import DamageCache
from ..storage.lineage import Lineage, get_run_id
from ..storage.records import CheckpointState, LaunchRecord, RunRecord
from ..storage.run_directory import RunDirectory
from ..user_types import Dataset
from .archive import archive_abandoned, archive_run
from .bitwise_conditions import get_device_name
from .diff import Change, Kind, describe
from .folder import RunFolder
from .folds import was_script_cut_short
from .launch import ResolvedOptions
from .resume import ResumePlan, StoredRun, find_checkpoint, plan_resume, trains_other_steps
from .shared_disk import check_weights_are_shared
from .spec import RunSpec

log = WrappedLogger(__name__)


class _StartedRun(NamedTuple):
    initializer: "ReferenceType[RunInitializer]"
    run_id: str


_last_started: _StartedRun | None = None  # The run that this process started last.


@dataclass
class RunInitializer:
    """Starts or resumes the run of one Trainer. All ranks must call its public methods together."""

    folder: RunFolder
    spec: RunSpec  # Describes the Trainer's options, data and model, and compares them with a checkpoint's.
    resolved: ResolvedOptions
    train_dataset: Dataset | None
    _is_named: bool = field(default=False, init=False)  # Whether `resume` names the checkpoint of this launch.
    _make_plan: Callable[..., ResumePlan] = field(init=False)  # Only rank 0 has it.

    @property
    def _config(self) -> Config:
        return self.resolved.options.config

    def download_from_mirror(self) -> None:
        """Download from a mirror that is ahead, while the Trainer is being built.

        If this Trainer may not resume the mirror's run, nothing is downloaded, and `train()` will raise the error.
        """
        folder = self.folder
        if self.train_dataset is None or not folder.mirrors or folder.overwrites:
            return

        def is_behind() -> bool:
            return any(mirror.is_ahead_of(RunDirectory(folder.path)) for mirror in folder.mirrors)

        if folder.ranks.on_rank0(is_behind):
            self.spec.compute_digests()
            with folder.locked(), suppress(SurestepError):
                folder.ranks.on_rank0_without_timeout(lambda: self._fetch(self._config.resume, DamageCache()))

    @contextmanager
    def planned(self, resume: bool | str | Path | None, drain: Callable[[], None]) -> Iterator[ResumePlan]:
        """Lock the run directory for one call of `train()`, and yield the plan that says where training begins.

        `resume` overrides the option of that name. `drain` waits for background writes, before the lock is released.
        """
        resume = self._resolve_resume(resume)
        self._is_named = isinstance(resume, str)
        self.spec.compute_digests()
        self._exit_if_job_was_stopped(resume)
        with ExitStack() as stack:
            stack.enter_context(self.folder.locked())
            stack.callback(drain)
            plan = self.folder.ranks.on_rank0_without_timeout(lambda: self._plan(resume))  # It may download.
            if plan.source:
                check_weights_are_shared(self.folder.ranks, plan.source, self._config.timeout)
            yield plan

    def revise_plan(self, changes: Sequence[Change] = (), compares_starting_weights: bool = False) -> ResumePlan:
        """Plan the launch again, now that more is known about it. See `plan_resume` for the arguments."""
        return self.folder.ranks.on_rank0(lambda: self._make_plan(changes, compares_starting_weights))

    def needs_same_starting_weights(self, plan: ResumePlan) -> bool:
        """Return whether the launch would pass a finished run off as the result of the model's present weights.

        A script that trains several folds from unseeded weights passes its finished runs on the way to the one that
        was cut short. It has other weights for them now, and must be able to go on all the same.
        """
        if not (plan.stays_finished and plan.has_final) or self._is_named:
            return False
        is_unseeded = not self.folder.launch.task and torch.initial_seed() >= 2**32  # torch's own seeds have 64 bits.
        is_passing = self.folder.ranks.on_rank0(lambda: is_unseeded and was_script_cut_short(self.folder.path))
        if is_passing:
            log.info("This script is resuming a later run, so this one's unseeded starting weights are not compared.")
        return not is_passing

    @contextmanager
    def started(self, plan: ResumePlan) -> Iterator[ResumePlan]:
        """Prepare the directory for `plan`, and record the launch. Until this call, a launch has changed nothing."""
        global _last_started
        folder = self.folder
        ranks = folder.ranks
        if folder.overwrites:
            ranks.on_rank0(self._archive_old_run)
            folder.overwrites = False  # A second train() continues the new run.
        state: CheckpointState = checkpoints.read_state(plan.source) if plan.source else {}
        if state:
            self.spec.load_state_dict(state)
        with folder.record_launch(plan, self.spec.state_dict(), self._describe_launch()):
            _last_started = _StartedRun(ref(self), plan.lineage.id)
            ranks.on_rank0(lambda: archive_abandoned(folder.path, plan.lineage, plan.source))

            # Under the `bitwise` option, warn of differences that prevent bit-identical results, such as the device.
            self.spec.conditions.report(is_new_run=not plan.source)
            self._warn_of_useless_skips()
            reads_data_differently = self.reads_data_differently(plan, state)
            folder.has_stale_metrics = plan.has_stale_metrics or reads_data_differently
            if plan.source:
                self._report_changes(plan, state, reads_data_differently)
            if reads_data_differently:
                ranks.gather(None)  # A barrier: all ranks must read the checkpoint before rank 0 converts it.
                plan = ranks.on_rank0(lambda: self._adapt_to_reader_changes(plan, state))
            yield plan

    # Before anything changes

    def _resolve_resume(self, resume: bool | str | Path | None) -> bool | str:
        """Return the argument `resume`, or else the option. Raise if it needs a Trainer built with other options."""
        if self.train_dataset is None:
            raise SurestepError(
                "There is nothing to train on. Give train_dataset, or --train_data at the command line."
            )
        config = self._config
        validated = config.resume if resume is None else config.changed({"resume": resume}).resume
        if validated != config.resume:
            needed = self.folder.launch.resolve(self.folder.read_resume_state(validated), self.train_dataset)
            self.resolved.check_compatible(needed, self.spec.data_pipeline.sizes.batch_size, validated)
        return validated

    def _exit_if_job_was_stopped(self, resume: bool | str) -> None:
        """Exit if a signal has stopped an earlier run of this process, such as the previous fold of a cross-validation.

        The signal was meant for the whole job. Only the run that it stopped may be started again.
        """
        received = self.folder.ranks.gather(signals.pop_received_signal())
        signal_name = next(filter(None, received), None)
        if not signal_name or not _last_started or _last_started.initializer() is self:
            return
        state = self.folder.read_resume_state(resume)
        if get_run_id(state) == _last_started.run_id and not trains_other_steps(self.spec.diff(state)):
            return
        log.warning(f"{signal_name} stopped this job, so the run in {self.folder.path} is not started.")
        signals.exit_job()

    def _plan(self, resume: bool | str) -> ResumePlan:
        folder = self.folder
        damage = DamageCache()
        directory = RunDirectory(folder.path)
        mirrored = [mirror.check(directory, resume, folder.overwrites) for mirror in folder.mirrors]
        if folder.overwrites:
            replaced = next(filter(None, [directory.lineage, *mirrored]), None)
            new_lineage = Lineage(replaces=replaced.id if replaced else None)
            directory = RunDirectory(folder.path, empty=True)
        else:
            if folder.mirrors:
                self._fetch(resume, damage)
                directory = RunDirectory(folder.path)
            new_lineage = Lineage(replaces=directory.record.get("replaces"))
        source = find_checkpoint(directory, resume, damage)
        self._make_plan = partial(plan_resume, directory, source, self._is_named, self.spec, new_lineage)
        return self._make_plan()

    def _fetch(self, resume: bool | str, damage: DamageCache) -> None:
        """Download a mirror's newer checkpoint, but only if this Trainer may resume from it."""

        def check(record: RunRecord, state: CheckpointState, place: str) -> None:
            try:
                StoredRun(self.spec, record, state).check(place, is_named=isinstance(resume, str))
            except SurestepError as error:
                if RunDirectory(self.folder.path).holds_run:
                    raise
                hint = "That run is in the mirror, so a new one needs a mirror of its own."
                raise SurestepError(f"{error}\n{hint}") from None

        for mirror in self.folder.mirrors:
            mirror.fetch(resume, check, damage)

    # Changes to the directory

    def _archive_old_run(self) -> None:
        work_dir = self.folder.path
        if self._config.tb_logdir and RunDirectory(work_dir).record:
            events = Path(self._config.tb_logdir) / work_dir.resolve().name
            if events.exists() and events.resolve() != work_dir.resolve():
                checkpoints.archive(events)
        archive_run(work_dir)

    def _describe_launch(self) -> LaunchRecord:
        """Return the part of the launch's entry in run.json that is needed to build this Trainer again later."""
        launch = self.folder.launch
        sizes = self.spec.data_pipeline.sizes
        details: LaunchRecord = {
            "layout": self.spec.backend.layout_description,
            "device": get_device_name(launch.ranks.device),
            "sizes": {"global_batch_size": sizes.global_batch, "batch_size": sizes.batch_size},
        }
        if launch.task:  # The command line has built this Trainer, from a `--task` function.
            task_state = launch.task_state.copy()
            # The settings for prediction and the list of labels or characters may be long, and checkpoints have them.
            task_state.pop("use", None)
            task_state.pop("numbering", None)
            details["asked"] = {**launch.given_options, **self.resolved.options.adopted}
            details["decided"] = task_state
            details["started_in"] = str(Path.cwd())
        return redact(details)

    def reads_data_differently(self, plan: ResumePlan, state: CheckpointState) -> bool:
        """Return whether the launch continues a run of an older format, whose files surestep now reads differently."""
        if not plan.source or plan.stays_finished:
            return False
        spec = self.spec
        return spec.reader_changes.changes_any_data(state, spec.identity(), spec.eval_fingerprints())

    def _adapt_to_reader_changes(self, plan: ResumePlan, state: CheckpointState) -> ResumePlan:
        """Convert the checkpoint if its vocabulary has changed, and archive the old best model. Return the new plan."""
        assert plan.source is not None
        if self.spec.reader_changes.changes_characters(state, self.spec.identity()):
            target = self.folder.path / (plan.source.name if plan.is_own_checkpoint else f"step_{plan.step}")
            characters = self.folder.launch.task_state["numbering"]
            vocabulary.convert_checkpoint(self.spec.backend, plan.source, target, characters, plan.lineage)
            plan = replace(plan, source=target, is_own_checkpoint=True)
        if (self.folder.path / "best").exists():  # Its metric was measured on the old data.
            checkpoints.archive(self.folder.path / "best")
        return plan

    # Messages

    def _warn_of_useless_skips(self) -> None:
        """Warn of steps in `skip_steps` that lie beyond the run's end."""
        pipeline = self.spec.data_pipeline
        too_late = [steps.start for steps in pipeline.skipped_steps.ranges if steps.start > pipeline.total_steps]
        if too_late:
            log.warning(f"skip_steps names step {too_late[0]}, but the run ends at step {pipeline.total_steps}.")

    def _report_changes(self, plan: ResumePlan, state: CheckpointState, reads_data_differently: bool) -> None:
        """Tell the user what has changed since the checkpoint whose state is `state`."""
        settings = describe(plan.changes, Kind.SETTING | Kind.LENGTH | Kind.OTHER | Kind.VALIDATION_DATA)
        if settings:
            log.info(f"Changed since the checkpoint: {'; '.join(settings)}.")
        if plan.stays_finished:
            return
        if reads_data_differently:
            self._warn_of_reader_changes(plan, state)
        self._warn_of_accepted_changes(plan)
        pipeline = self.spec.data_pipeline
        if isinstance(pipeline.plan, StreamPlan) and plan.source:
            refusal = (
                f"Cannot resume from {plan.source}: {{problem}}. To resume anyway, confirm it by naming the checkpoint "
                f"once, as in resume: {plan.source.name}. To start a new run, give another work_dir."
            )
            is_accepted = self._is_named or "forked_from" in state or reads_data_differently
            pipeline.plan.set_refusal("" if is_accepted else refusal)
            if not is_accepted:
                pipeline.call_on_next_step(partial(self._check_stream, pipeline.plan, state))
        total_steps = self.spec.data_pipeline.total_steps
        if plan.step > total_steps:
            log.warning(f"The run is at step {plan.step}, past its new length of {total_steps}, and ends there.")

    def _warn_of_reader_changes(self, plan: ResumePlan, state: CheckpointState) -> None:
        spec = self.spec
        message = (
            f"An older surestep wrote {plan.source}, and either it read the data files into different records, tokens "
            f"or splits than this version does, or the files have changed. From step {plan.step + 1} on, the run uses "
            "the data as it is read now."
        )
        if state["total_steps"] != spec.data_pipeline.total_steps:
            message += f" It has {spec.data_pipeline.total_steps} steps instead of {state['total_steps']}."
        log.warning(f"{message} The choice of best/ and the patience count start over.")

    def _warn_of_accepted_changes(self, plan: ResumePlan) -> None:
        """Name the changes that only a fork, a named checkpoint or a task's new option gets past the checks."""
        changes = describe(plan.changes, Kind.TRAINING_DATA | Kind.SOURCE_MODEL | Kind.CODE)
        order_changes = describe(plan.changes, Kind.DATA_ORDER)
        if order_changes:
            message = (
                f"From step {plan.step + 1} on, the fork's steps contain different examples from its parent's, so some "
                f"may be seen twice in this epoch, and others not at all: {'; '.join(order_changes)}."
            )
            if self.folder.launch.is_user_code:
                message += " If your task derives token or label ids from its data, those ids must stay the same."
            log.warning(message)
        elif changes:
            log.warning(f"From step {plan.step + 1} on, the run trains with these changes: {'; '.join(changes)}.")

    def _check_stream(self, stream_plan: StreamPlan, state: CheckpointState, _: Step) -> None:
        """Compare the hashes of the stream's first examples with the checkpoint's, once a step has been loaded.

        New hashes exist only if the stream has no `state_dict()`, and so was read again from the start of its pass.
        """
        if any(self.folder.ranks.gather(describe(self.spec.diff(state), Kind.TRAINING_DATA))):
            stream_plan.report_lost_position(OTHER_EXAMPLES)
