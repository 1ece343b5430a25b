"""The part of a launch's check that needs the model: its starting weights, and what it computes from a checkpoint.

run/resume.py has by then compared all that the stored records alone can show. The run has not been changed yet.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from ..checkpoint.manager import CheckpointManager
from ..checkpoint.warm_start import load_starting_weights
from ..errors import SurestepError
from ..run.checksums import checksum_model, weights_differ
from ..run.diff import OTHER_STARTING_WEIGHTS, STARTING_WEIGHTS, Change
from ..run.results import WeightsTracker
from ..run.resume import ResumePlan
from ..run.start import RunInitializer
from ..storage import checkpoints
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

    def run(self, plan: ResumePlan, saver: CheckpointManager, weights: WeightsTracker) -> ResumePlan:
        """Return `plan` with any further changes, or raise if they refuse the launch. It may load the checkpoint."""
        initializer = self.initializer
        spec = initializer.spec
        is_user_code = initializer.folder.launch.is_user_code
        state = checkpoints.read_state(plan.source) if plan.source else {}

        # A built-in task's model and loss follow from its options and files, which have been compared.
        compares_weights = False
        if is_user_code or spec.backend.config.init_from:
            if not plan.source:
                self._hash_new_runs_weights()
            elif weights.has_initial_weights and initializer.needs_same_starting_weights(plan):
                compares_weights = True
                if STARTING_WEIGHTS in state.get("checksums", {}):
                    with suppress(SurestepError):  # The weights of `init_from` may be gone by now.
                        load_starting_weights(spec.backend)
                        spec.hash_starting_weights()
        if is_user_code:
            self.probe.prepare(state.get("probe"))
        # An older surestep's checkpoint may have to be converted before it can be loaded.
        if not (is_user_code and plan.source) or initializer.reads_data_differently(plan, state):
            return initializer.revise_plan(compares_starting_weights=True) if compares_weights else plan

        starting_weights = spec.checksums.get(STARTING_WEIGHTS, {})
        saver.restore(plan.source, plan.is_own_checkpoint)
        changes = [*self.diff_companions(), *self.probe.diff(state.get("probe"))]
        if compares_weights and weights_differ(spec.checksums.get(STARTING_WEIGHTS, {}), starting_weights):
            # A model that holds the run's own last weights, as in a notebook, is that run's.
            if weights_differ(checksum_model(spec.backend), starting_weights):
                changes.append(OTHER_STARTING_WEIGHTS)
            else:
                compares_weights = False
        try:
            if changes or compares_weights:
                plan = initializer.revise_plan(changes, compares_weights)
        except SurestepError:
            # The user may well go on to start a new run with this model, as the message suggests.
            if not weights.is_trained and not (weights.has_initial_weights and self.undo_load()):
                _left_with_checkpoint.append((checksum_model(spec.backend), str(plan.source)))
            raise
        return replace(plan, is_loaded=True)

    def _hash_new_runs_weights(self) -> None:
        spec = self.initializer.spec
        spec.hash_starting_weights()
        for checksum, source in _left_with_checkpoint:
            if checksum == spec.checksums[STARTING_WEIGHTS] and not spec.backend.config.init_from:
                raise SurestepError(
                    f"The model still has the weights of {source}, which a refused train() had loaded to compare its "
                    "loss. Build the model and any optimizer anew. To start from those weights, give them as init_from."
                )
