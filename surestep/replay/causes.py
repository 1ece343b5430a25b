"""Finds the reasons why a replay may differ from the run, by comparing its Trainer with what the run has recorded.

A replay trains some of a run's steps again. Each function returns phrases, which the commands join into a sentence.

A "launch" is one start of the run's processes, so each resume is another launch. A `Segment` is the range of steps that
one launch trained. The launch's "layout" is its parallel setup in words, such as "2 processes, ZeRO-2".
"""

from collections.abc import Sequence

from ..engine import Trainer
from ..errors import SurestepError
from ..extension import NUMERIC_PACKAGES, Kind, describe, get_device_name, get_versions
from ..messages import describe_differences
from ..storage.history import RunHistory, Segment
from ..storage.records import SpecRecord


def find_environment_changes(trainer: Trainer, segments: Sequence[Segment]) -> list[str]:
    """Return the reasons why `trainer` may round floating-point results differently than the run did in `segments`."""
    config = trainer.config
    runtime = trainer.runtime
    current_device = get_device_name(runtime.device)
    current_versions = get_versions()
    changes = []
    for segment in segments:
        launch = segment.launch
        # The `bitwise` option makes results independent of the parallel setup.
        is_layout_irrelevant = config.bitwise and launch["config"].get("bitwise")
        if launch["layout"] != runtime.parallel_layout and not is_layout_irrelevant:
            changes.append(f"the run had {launch['layout']}, and the replay has {runtime.parallel_layout}")
        run_versions = {
            package: version for package, version in launch["versions"].items() if package in NUMERIC_PACKAGES
        }
        changes += describe_differences(
            run_versions, {package: current_versions.get(package) for package in run_versions}
        )
        if launch.get("device") not in (None, current_device):
            changes.append(f"the run was on {launch['device']}, and the replay is on {current_device}")
    if runtime.device.type != "cpu" and not (config.deterministic or config.bitwise):
        changes.append("without `deterministic`, a GPU's results are not reproducible")
    return list(dict.fromkeys(changes))


def find_option_changes(trainer: Trainer, history: RunHistory, segments: Sequence[Segment]) -> list[str]:
    """Return the options in which a Trainer that the user has made differs from the launches of these `segments`."""
    runtime = trainer.runtime
    changes = []
    run_lengths = []
    for segment in segments:
        options = segment.launch["config"]
        spec: SpecRecord = history.record.copy()
        spec["config"] = options
        kinds = Kind.SETTING | Kind.SOURCE_MODEL | Kind.IGNORED_WEIGHTS | Kind.STARTING_WEIGHTS
        changes += describe(runtime.diff(spec), kinds)
        run_lengths.append(runtime.total_steps_with(options))
    for length in run_lengths:
        if length != trainer.total_steps:
            changes.append(f"the run's length was {length} and is now {trainer.total_steps}")
    return list(dict.fromkeys(changes))


def find_data_changes(trainer: Trainer, history: RunHistory, step: int, allow_other_order: bool = False) -> list[str]:
    """Return how the training data, or an adapter's base model, has changed since the run trained `step`.

    If the steps no longer hold the same examples at all, that is an error, unless `allow_other_order` is set.
    All ranks must call this together.
    """
    runtime = trainer.runtime
    run_layout = history.launch_of(step)["layout"]
    if runtime.data.is_sharded_stream and not run_layout.startswith(f"{runtime.dp_size} process"):
        raise SurestepError(
            "With stream_sharding own, a step's examples depend on the number of processes, and the run had "
            f"{run_layout}. Launch this command with the same number."
        )

    # The first checkpoint from that step on says what the step was trained with.
    later_states = (state for saved_step, state in history.states.items() if saved_step >= step)
    state = next(later_states, history.newest_state)
    stored = state or history.record
    differences = runtime.diff(stored)
    order_changes = describe(differences, Kind.DATA_ORDER)
    if order_changes and not allow_other_order:
        raise SurestepError(
            f"The steps no longer contain the examples that the run had: {'; '.join(order_changes)}. Restore the "
            "original data and options."
        )

    changes = []
    if order_changes or describe(differences, Kind.TRAINING_DATA):
        changes = ["the training data has changed since the run read it", *order_changes]
        # "reader_changes" lists how the built-in tasks' reading of files has changed since an older version's run.
        if stored["reader_changes"] and runtime.task_state.get("encodings"):
            changes.append(
                "an older surestep may have decoded its files differently, which --encoding cp1252 reproduces"
            )
    if any(difference.name == "the base weights" for difference in differences):
        changes.append("the frozen base weights are not those that the run had")
    return changes


def guess_unrecorded_changes(trainer: Trainer, start_step: int) -> list[str]:
    """Return further possible reasons why a replay from `start_step` differs, which the run's files cannot confirm."""
    init_from = trainer.config.init_from
    if init_from and start_step == 0:
        return [f"init_from {init_from} may not hold the same weights as when the run started"]
    return []
