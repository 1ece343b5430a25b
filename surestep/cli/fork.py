"""`surestep fork RUN NEW`: a new run that begins with another's first steps."""

import json
import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backend import Ranks
from ..data.plan import SkippedSteps
from ..engine import Trainer
from ..errors import SurestepError
from ..messages import WrappedLogger, some
from ..replay.compare import ROUNDING, gaps, other_conditions, suspect
from ..replay.explain import changed_data
from ..replay.replay import do_nothing, linked_copy, standing_in, start_of
from ..run.resume import TRAINED_WITH
from ..storage import checkpoints, files
from ..storage.history import RunHistory
from ..storage.run_directory import FORKED_FROM, RUN, Lineage, RunDirectory, export_record
from .build import build_trainer
from .flags import Request
from .rebuild import (
    Rebuilder,
    check_has_a_task,
    join_and_read,
    last_launch,
    options_of,
    rebuilding,
    request_to_train_on,
    where_it_started,
)
from .resume import carry_on

log = WrappedLogger(__name__)

# With these, the fork would write over what its parent has sent elsewhere.
NOT_INHERITED = ("mirror", "push_to_hub", "wandb_id", "wandb_name")


def _request(history: RunHistory, flags: list[str], new: Path) -> Request:
    options = options_of(last_launch(history))
    request = request_to_train_on({name: options[name] for name in options if name not in NOT_INHERITED}, flags, new)
    for name in ("resume", "overwrite", "gradient_accumulation_steps"):
        if name in request.asked and request.asked[name] != options.get(name):
            way = "Give global_batch_size for another size of a step" if "steps" in name else "Leave it out"
            raise SurestepError(f"{name} does not go with fork. {way}.")
    if request.command.dry_run:
        raise SurestepError("--dry_run does not go with fork. Leave it out.")
    if left := [name for name in NOT_INHERITED if options.get(name) and name not in request.asked]:
        log.warning(f"The fork does not take its parent's {some(left, 4)}. Give it its own, if it needs one.")
    return request


def _fitted_to(step: int, request: Request, history: RunHistory) -> Request:
    """A checkpoint brings the weights and the size of a step. From step 0, the options must."""
    launch = last_launch(history)
    if step:
        before = options_of(launch)
        changed = [name for name, value in request.asked.items() if value != before.get(name)]
        if names := [name for name in changed if name == "model" or name.startswith("init_")]:
            log.warning(f"The fork has its parent's weights of step {step}, whatever {some(names)} says.")
    elif not request.config.global_batch_size and (sizes := history.sizes_of(launch)):
        size = {"global_batch_size": sizes["global_batch_size"], "gradient_accumulation_steps": None}
        return replace(request, config=request.config.changed(size), asked=request.asked | size)
    return request


def _step_for(history: RunHistory, request: Request, wanted: int | None) -> int:
    """Before the first step that the fork leaves out and the run has trained."""
    if wanted is not None and wanted > history.reached:
        raise SurestepError(f"step is {wanted}, but {history.path} has only come to step {history.reached}.")
    step, ours = history.reached if wanted is None else wanted, SkippedSteps(request.config.skip_steps)
    for leg in history.legs_between(0, step):
        first = ours.first_not_in(SkippedSteps(leg.launch["config"].get("skip_steps", [])), leg.start)
        if first and first <= min(step, leg.end):
            log.info(f"The fork begins after step {first - 1}, so that step {first} can be left out.")
            return first - 1
    return max(history.checkpoints, default=0) if wanted is None else wanted


def _is_this_fork(new: Path, history: RunHistory, step: int | None) -> bool:
    """Whether the same command has made NEW before. Any other run in it is refused."""
    held = RunDirectory(new)
    parent = held.record.get(FORKED_FROM, {})
    if parent.get("id") == history.id and step in (None, parent["step"]):
        return True
    if new.is_file() or held.record or held.states or (new / files.METRICS).exists():
        raise SurestepError(
            f"{new} already holds {'a file' if new.is_file() else 'a run'}. Give the fork a new folder."
        )
    if history.path.resolve() in new.resolve().parents:
        raise SurestepError(f"{new} lies inside {history.path}, which a fork leaves as it is. Give a folder beside it.")
    return False


def _reach(rebuilder: Rebuilder, step: int) -> Path | None:
    """A checkpoint of `step` in the scratch folder, beside the best weights so far if they are still there."""
    history, source = rebuilder.history, rebuilder.borrow(step)
    start = start_of(source)

    def borrow_best() -> None:
        kept = [*filter(None, [history.exports.get("best")]), *history.path.glob("snapshots/best_*")]
        steps = {each: export_record(each).get("step", step + 1) for each in kept}
        if earlier := [each for each in kept if steps[each] <= start]:
            linked_copy(max(earlier, key=steps.__getitem__), rebuilder.folder / "best")

    rebuilder.ranks.on_rank0(borrow_best)
    if start == step:
        return source
    with rebuilder.replaying(source, step, keeps_best=True) as replay:
        if replay.step > step:
            raise SurestepError(f"step is {step}, but by init_step the run began after step {replay.step}.")
        causes = [*changed_data(replay.trainer, history, step), *rebuilder.causes]
        causes += other_conditions(replay.trainer, history.legs_between(start, step))
        replay.run_to(step)
        source, line = replay.save(), history.line_that_covers(step)
        if line and line <= rebuilder.leg_of(step).end and not (causes or any(gaps(history.lines, rebuilder.lines))):
            with standing_in(replay.trainer.export_writer, export=do_nothing):  # Only the next line can confirm it.
                replay.run_to(line)
    worst = max(gaps(history.lines, rebuilder.lines), key=lambda gap: gap.share, default=None)
    if (worst and worst.share) or (causes and not worst):
        how = (
            "is not"
            if worst and worst.share >= ROUNDING[replay.trainer.config.mixed_precision]
            else "may not be exactly"
        )
        why = "; ".join([*([str(worst)] if worst else []), *causes, *suspect(replay.trainer, start)])
        log.warning(f"The fork's step {step} was replayed, and {how} the run's: {why}. A checkpoint's step is exact.")
    return source


def _plant(history: RunHistory, step: int, source: Path | None, draft: Path, new: Path) -> None:
    """Make the scratch folder's checkpoint that of a new run. With run.json, which comes last, it is whole."""
    lineage, launches = Lineage(), [leg.launch for leg in history.legs_between(0, step)]
    parent = {"run": str(history.path), "id": history.id, "step": step}
    trained = {key: history.record[key] for key in TRAINED_WITH if key in history.record}
    record = {"format": checkpoints.FORMAT, **lineage.for_run_json(), "finished": False, **trained}
    draft.mkdir(exist_ok=True)
    if source:
        ours: dict[str, Any] = {"config": launches[-1]["config"], "ending": None, FORKED_FROM: parent}
        checkpoints.restate(source, {**ours, **lineage.stamp()})
        source.rename(draft / f"step_{step}")
    if best := export_record(draft / "best"):
        files.write_json(draft / "best" / checkpoints.RECORD, best | lineage.stamp())
    with (draft / files.METRICS).open("w", encoding="utf-8") as file:
        for at, line in history.lines.items():
            if at <= step:
                own = {key: value for key, value in line.items() if not key.startswith(("test/", "other/"))}
                print(json.dumps({"step": at, **own}), file=file)
    files.write_json(draft / RUN, record | {FORKED_FROM: parent | {"launches": launches}})
    new.mkdir(parents=True, exist_ok=True)
    for name in (f"step_{step}", "best", files.METRICS, RUN):
        if (draft / name).exists():
            os.rename(draft / name, new / name)


def _make(history: RunHistory, ranks: Ranks, step: int, new: Path) -> None:
    if step and step not in history.checkpoints:
        log.info(f"Replaying {history.path} up to step {step}, which has no checkpoint.")
    with rebuilding(history, [], ranks, new / RUN) as rebuilder:
        source = _reach(rebuilder, step) if step else None
        ranks.on_rank0(lambda: _plant(history, step, source, rebuilder.folder, new))


def _check(trainer: Trainer, step: int) -> None:
    if trainer.total_steps <= step:
        raise SurestepError(
            f"The fork would begin after step {step}, and has only {trainer.total_steps}. Give it a greater max_steps "
            "or num_epoch, or an earlier step."
        )
    if state := checkpoints.read_state(trainer.work_dir / f"step_{step}"):
        identity, numbering = trainer._results.identity, checkpoints.NUMBERING
        misfits = identity.misfits(state)
        if numbering in trainer.run.launch.settled and numbering not in (state.get("task") or {}):
            misfits += identity.other_steps(state)  # An older release has not noted its characters or labels.
        if misfits:
            raise SurestepError(
                f"The fork cannot go on from its parent's step {step}: {some(misfits, 8)}. Leave that as it was, or "
                "fork with --step 0, and with init_from for the parent's weights."
            )


def _take_away(new: Path, step: int) -> None:
    """A fork that is refused leaves nothing."""
    for name in (RUN, f"step_{step}", "best", files.METRICS, ".lock"):
        files.delete(new / name)
    with suppress(OSError):
        new.rmdir()


def run(arguments: Namespace) -> int:
    ranks, history = join_and_read(arguments.run)
    check_has_a_task(history, "Give its Trainer a new work_dir, and one of this run's checkpoints as resume.")
    here = Path.cwd()
    with where_it_started(history, last_launch(history), arguments.flags) as flags:
        new = arguments.folders[1] if Path.cwd() == here else here / arguments.folders[1]
        request = _request(history, flags, new)
        step = _step_for(history, request, arguments.step)
        if not ranks.on_rank0(lambda: _is_this_fork(new, history, None if arguments.step is None else step)):
            _make(history, ranks, step, new)
        elif (fork := ranks.on_rank0(lambda: RunHistory(new))).record.get("launches"):
            return carry_on(fork, flags)
        try:
            trainer = build_trainer(_fitted_to(step, request, history))
            _check(trainer, step)
            trainer.train()
        except Exception:
            if ranks.rank == 0 and not files.read_json(new / RUN).get("launches"):
                _take_away(new, step)
            raise
    return 0
