"""`surestep verify RUN`."""

import math
from argparse import Namespace
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path

from ..errors import SurestepError
from ..messages import WrappedLogger, with_information
from ..replay.compare import (
    ROUNDING,
    Compared,
    Gap,
    compare_checkpoints,
    compare_exports,
    gaps,
    other_conditions,
    suspect,
)
from ..replay.explain import changed_data
from ..replay.replay import Replay, borrow, linked_copy, start_of
from ..storage import files
from ..storage.history import RunHistory, is_of_training
from ..storage.run_directory import FORKED_FROM, export_record
from .rebuild import Rebuilder, check_has_a_task, join_and_read, rebuilding, where_it_started

log = WrappedLogger(__name__)

SAME, DIFFERENT, UNPROVEN = 0, 1, 3  # The exit codes.


def _stretches(history: RunHistory, step: int | None) -> list[tuple[int, int]]:
    """A fork's begin where it does."""
    first = history.record.get(FORKED_FROM, {}).get("step", history.legs[0].start)
    stretches = list(pairwise(sorted({first, *(at for at in history.checkpoints if at > first)})))
    if not stretches:
        raise SurestepError(f"{history.path} has no checkpoint to compare a replay with yet. Wait for its first save.")
    if step is not None and not first < step <= stretches[-1][1]:
        raise SurestepError(f"step is {step}, but the checkpoints cover the steps {first + 1} to {stretches[-1][1]}.")
    return [each for each in stretches if step is None or each[0] < step <= each[1]]


def _pinned(history: RunHistory, stretches: list[tuple[int, int]], scratch: Path) -> dict[int, Path]:
    """A run that is training may remove its checkpoints before their turn has come."""
    pinned = dict(history.checkpoints)
    for step in pinned.keys() & chain(*stretches):
        with suppress(OSError):  # Its stretch says so.
            linked_copy(pinned[step], target := scratch / "pinned" / pinned[step].name)
            pinned[step] = target
    return pinned


class _Stretch:
    """The steps after `start` and up to the checkpoint of step `end`."""

    def __init__(self, rebuilder: Rebuilder, start: int, end: int) -> None:
        self.rebuilder, self.history, self.ranks = rebuilder, rebuilder.history, rebuilder.ranks
        self.start, self.end = start, end
        self.theirs = rebuilder.folder.with_name("theirs")
        self.compared: dict[str, Compared] = {}
        self.conditions: list[str] = []
        self.causes: list[str] = []
        self.suspects: list[str] = []
        self.tolerance = 0.0
        self._exports: dict[str, int] = {}  # The steps of those that this stretch has written.

    def _borrow(self) -> tuple[Path, dict[str, int]]:
        files.delete(self.theirs)
        steps = {}
        snapshots = {f"snapshots/{each.name}": each for each in self.history.path.glob("snapshots/[sb]*_*")}
        snapshots = {name: each for name, each in snapshots.items() if not each.name.startswith("set_aside")}
        for name, folder in (self.history.exports | snapshots).items():
            if self.start < export_record(folder).get("step", 0) <= self.end:
                linked_copy(folder, self.theirs / name)
                steps[name] = export_record(self.theirs / name)["step"]
        return borrow(self.history.checkpoints[self.end], self.theirs), steps

    def _first_gap(self, over: float) -> Gap | None:
        lines = {step: line for step, line in self.rebuilder.lines.items() if self.start < step <= self.end}
        return next((gap for gap in gaps(self.history.lines, lines) if gap.share > over), None)

    def _after_a_step(self, replay: Replay) -> None:
        for name in (name for name, step in self._exports.items() if step == replay.step):
            replay.export(ours := replay.scratch / f"our_{Path(name).name}")
            self.compared[f"{name}/"] = self.ranks.on_rank0(lambda: compare_exports(self.theirs / name, ours))  # noqa: B023
            self.ranks.on_rank0(lambda: files.delete(ours))

    def _begun_at(self, replay: Replay) -> int:
        """init_step lets a run begin after step 0."""
        return replay.step if replay.step < self.rebuilder.legs[0].end else 0

    def replay(self) -> None:
        theirs, self._exports = self.ranks.on_rank0(self._borrow)
        source = self.rebuilder.borrow(self.start)
        self.start = start_of(source)
        with self.rebuilder.replaying(source, self.end, self._after_a_step, evaluates=True) as replay:
            trainer, self.start = replay.trainer, self.start or self._begun_at(replay)
            self.conditions = other_conditions(trainer, self.history.legs_between(self.start, self.end))
            self.tolerance = ROUNDING[trainer.config.mixed_precision] if self.conditions else 0.0
            self.causes = [*changed_data(trainer, self.history, self.end, refuses=False), *self.rebuilder.causes]
            self.suspects = suspect(trainer, self.start)
            replay.run_to(self.end, after=self._after_a_step)
            if replay.step < self.end:
                raise SurestepError(f"The run now ends at step {replay.step}: {'; '.join(self.causes)}.")
            ours = replay.save("ours")
        weights, states = self.ranks.on_rank0(lambda: compare_checkpoints(theirs, ours))
        self.ranks.on_rank0(lambda: files.delete(ours))
        self.compared = {"the weights": weights, "the optimizer and the callbacks": states, **self.compared}

    def verdict(self) -> tuple[int, str]:
        title = f"Steps {self.start + 1} to {self.end}"
        differing = {what: each for what, each in self.compared.items() if each.differing}
        if not differing and not self._first_gap(0):
            count, exports = sum(each.count for each in self.compared.values()), list(self.compared)[2:]
            with_exports = f", with {' and '.join(exports)}" if exports else ""
            ours = [
                at for at, line in self.rebuilder.lines.items() if self.start < at <= self.end and is_of_training(line)
            ]
            lacking = sum(not is_of_training(self.history.lines.get(at, {})) for at in ours)
            of_the_log = f". The log lacks {lacking} of its {len(ours)} lines" if lacking else ", and the same log"
            return SAME, f"{title}: the same bits in all {count:,} tensors{with_exports}{of_the_log}."
        first = self._first_gap(self.tolerance)
        lines = [
            f"  {each.differing:,} of {each.count:,} tensors differ in {what}; most of all {each.worst}, "
            + (f"by {each.gap:.1g} of its largest value." if each.gap < math.inf else "which is missing or unreadable.")
            for what, each in differing.items()
        ]
        if self.conditions and not first:
            head = f"{title}: not the same bits, but every logged figure is within {self.tolerance:g} of its value."
            return UNPROVEN, "\n".join([head, *lines, *(f"  Beware: {each}." for each in self.causes)])
        if first:
            before = max((step for step in self.history.column("train/loss") if step < first.step), default=0)
            since = f" That line covers the steps from {before + 1} on." if before + 1 < first.step else ""
            lines.insert(0, f"  The first logged step that differs is {first.step}: {first}.{since}")
        else:
            lines.insert(0, "  No logged figure differs.")
        guess = "the run's device made an error, its files were changed, or the task does not repeat itself"
        lines.append(f"  The likely cause: {'; '.join([*self.causes, *self.conditions, *self.suspects]) or guess}.")
        return DIFFERENT, "\n".join([f"{title}: NOT THE SAME.", *lines])


def run(arguments: Namespace) -> int:
    ranks, history = join_and_read(arguments.run)
    check_has_a_task(history, "trainer.explain(step) compares a replay with the log.")
    stretches, conditions, first = _stretches(history, arguments.step), [], history.reached
    with (
        where_it_started(history, history.launch_of(stretches[-1][1]), arguments.flags) as flags,
        rebuilding(history, flags, ranks, history.path) as rebuilder,
    ):
        if ranks.on_rank0(history.is_live):
            history.checkpoints = ranks.on_rank0(lambda: _pinned(history, stretches, rebuilder.folder.parent))
        for start, end in stretches:
            stretch = _Stretch(rebuilder, start, end)
            stretch.replay()
            first = min(first, stretch.start)
            code, words = stretch.verdict()
            with with_information():
                log.info(words)
            if code == DIFFERENT:
                return code
            conditions += stretch.conditions if code == UNPROVEN else []
    if conditions:
        log.warning(
            f"The run is not proven, since {'; '.join(dict.fromkeys(conditions))}. The same bits need the run's own "
            "layout, or bitwise."
        )
        return UNPROVEN
    later = f" The steps after {stretches[-1][1]} have no checkpoint yet." * (
        history.reached > max(history.checkpoints)
    )
    log.info(f"{history.path} is verified from step {first + 1} to step {stretches[-1][1]}.{later}")
    return SAME
