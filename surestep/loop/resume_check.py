"""The part of a launch's check that needs the model: its starting weights, and what it computes from a checkpoint.

run/resume.py has by then compared all that the stored records alone can show. The run has not been changed yet.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType

from ..checkpoint.manager import CheckpointManager
from ..checkpoint.warm_start import load_starting_weights
from ..data.attributes import walk
from ..data.hashing import content_hash
from ..errors import SurestepError
from ..run.checksums import checksum_model, weights_differ
from ..run.diff import OTHER_STARTING_WEIGHTS, SOURCE_FILES, STARTING_WEIGHTS, Change
from ..run.results import WeightsTracker
from ..run.resume import ResumePlan
from ..run.start import RunInitializer
from ..snapshot import is_users_code
from ..storage import checkpoints
from ..storage.records import CheckpointState
from .loss_probe import LossProbe

# The checksums of the models that a refused launch has left with a checkpoint's weights, and that checkpoint's path.
_left_with_checkpoint: list[tuple[dict[str, str], str]] = []


@dataclass(frozen=True)
class ResumeCheck:
    """Compares the user's model with the stored run. All ranks call `run` together."""

    initializer: RunInitializer
    probe: LossProbe
    diff_companions: Callable[[], list[Change]]  # It compares them with the checkpoint that was just loaded.
    undo_load: Callable[[], bool]  # It puts the Trainer's initial state back, and returns whether it could.
    with_stored_numbers: Callable[[], AbstractContextManager[None]]  # It sets those that hooks had set by then.
    user_objects: Sequence[object]  # The model, the loss and all else that the loss of a training batch depends on.

    def run(self, plan: ResumePlan, saver: CheckpointManager, weights: WeightsTracker) -> ResumePlan:
        """Return `plan` with any further changes, or raise if they refuse the launch. It may load the checkpoint."""
        weights.check_loaded_weights(plan)
        launch = self.initializer.folder.launch
        # A built-in task's model and loss follow from its options and files, which have been compared.
        has_own_weights = launch.is_user_code or bool(self.initializer.spec.backend.config.init_from)
        if launch.is_user_code and launch.task_file:
            self.initializer.spec.checksums[SOURCE_FILES] = _hash_source_files(launch.task_file, self.user_objects)

        if plan.source is None:
            if has_own_weights:
                self._hash_new_runs_weights()
            if launch.is_user_code:
                self.probe.prepare(None)
            return plan

        state = checkpoints.read_state(plan.source)
        compares_weights = (
            has_own_weights and weights.has_initial_weights and self.initializer.needs_same_starting_weights(plan)
        )
        if compares_weights:
            self._hash_resumed_runs_weights(state)
        if launch.is_user_code:
            self.probe.prepare(state.get("probe"))
            # An older surestep's checkpoint may have to be converted before it can be loaded.
            if not self.initializer.reads_data_differently(plan, state):
                return self._load_and_compare(plan, state, saver, weights, compares_weights)
        return self.initializer.revise_plan(compares_starting_weights=True) if compares_weights else plan

    def _load_and_compare(
        self,
        plan: ResumePlan,
        state: CheckpointState,
        saver: CheckpointManager,
        weights: WeightsTracker,
        compares_weights: bool,
    ) -> ResumePlan:
        """Load the checkpoint, and compare the companions, the losses and perhaps the starting weights with its."""
        spec = self.initializer.spec
        given_weights = spec.checksums.get(STARTING_WEIGHTS, {})
        saver.restore(plan.source, plan.is_own_checkpoint)
        stored_weights = spec.checksums.get(STARTING_WEIGHTS, {})  # Loading has replaced that entry.

        with self.with_stored_numbers():
            changes = [*self.diff_companions(), *self.probe.diff(state.get("probe"))]
        if compares_weights and weights_differ(stored_weights, given_weights):
            # A model that was given with the run's own last weights, as in a notebook, is that run's.
            compares_weights = weights_differ(checksum_model(spec.backend), given_weights)
            if compares_weights:
                changes.append(OTHER_STARTING_WEIGHTS)
        if changes or compares_weights:
            try:
                plan = self.initializer.revise_plan(changes, compares_weights)
            except SurestepError:
                self._unload_after_refusal(plan, weights)
                raise
        return replace(plan, is_loaded=True)

    def _unload_after_refusal(self, plan: ResumePlan, weights: WeightsTracker) -> None:
        """Keep the checkpoint's weights out of the new run that the user may well start with this model."""
        if weights.is_trained or (weights.has_initial_weights and self.undo_load()):
            return
        _left_with_checkpoint.append((checksum_model(self.initializer.spec.backend), str(plan.source)))

    def _hash_resumed_runs_weights(self, state: CheckpointState) -> None:
        """Hash the weights that a new run would start from, if the checkpoint has such a hash to compare with."""
        if STARTING_WEIGHTS in state.get("checksums", {}):
            spec = self.initializer.spec
            with suppress(SurestepError):  # The weights of `init_from` may be gone by now.
                load_starting_weights(spec.backend)
                spec.hash_starting_weights()

    def _hash_new_runs_weights(self) -> None:
        spec = self.initializer.spec
        spec.hash_starting_weights()
        for checksum, source in _left_with_checkpoint:
            if checksum == spec.checksums[STARTING_WEIGHTS] and not spec.backend.config.init_from:
                raise SurestepError(
                    f"The model still has the weights of {source}, which an earlier train() loaded to compare the loss "
                    "before it refused to resume. Build the model and any optimizer again. To start from those "
                    "weights, give them as init_from."
                )


def _hash_source_files(task_file: str, user_objects: Sequence[object]) -> dict[str, str]:
    """Return the hashes of the task's file, and of the user's other files whose functions the objects use.

    If they are unchanged, a loss that differs is explained by a new value of one of the task's options.
    """
    files = {"the task": Path(task_file)}
    for attribute in walk({str(index): value for index, value in enumerate(user_objects)}):
        function = attribute.value
        if type(function) is FunctionType and is_users_code(function.__globals__.get("__name__")):
            files[function.__globals__["__name__"]] = Path(function.__globals__.get("__file__") or "")
    return {name: content_hash(path.read_bytes()) for name, path in files.items() if path.is_file()}
