"""Builds a run's Trainer again in a scratch folder, for each stretch of steps with the options that it had."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...backend import Ranks
from ...config import Config
from ...config.secrets import redacted
from ...engine import Trainer
from ...errors import SurestepError
from ...messages import only_warnings
from ...replay.replay import After, Replay, do_nothing
from ...replay.scratch import borrow_newest, start_of
from ...storage import checkpoint, files
from ...storage.history import History, Leg, Lines
from ...storage.lineage import Record
from ..in_scratch import in_scratch, scratch_for_a_command
from .stored import options_of, request_for, with_sizes

# These change no step and no logged figure.
NO_PART_IN_A_REPLAY = (
    "mirror", "push_to_hub", "log_to", "tb_logdir", "progress", "wandb_", "save_", "snapshot_step", "keep_every_best",
    "time_limit", "profile_steps", "sanity_eval",
)  # fmt: skip
_NAMED_BY_DEEPSPEED = ("mixed_precision", "optimizer_args", "lr_scheduler_args")


def join_and_read(path: Path) -> tuple[Ranks, History]:
    """All ranks get one look at the run, which may be training."""
    ranks = Ranks(Config())
    return ranks, ranks.on_rank0(lambda: History(path))


def _replay_options(history: History, launch: Record) -> dict[str, Any]:
    sizes, config = history.sizes_of(launch), launch["config"]
    options = with_sizes(options_of(launch), sizes)
    if options.get("batch_size") == "auto" and sizes:
        options["batch_size"] = sizes["batch_size"]
    if os.environ.get("WORLD_SIZE", "1") == "1" and not launch["layout"].startswith("1 process"):
        options |= {name: config[name] for name in _NAMED_BY_DEEPSPEED if name in options}
        options = {name: value for name, value in options.items() if not name.startswith(("deepspeed", "fsdp"))}
    is_ours = Config.model_fields.keys() | {"push_to_hub"}
    return {name: options[name] for name in options if not (name in is_ours and name.startswith(NO_PART_IN_A_REPLAY))}


class Rebuilder:
    """Owns the scratch folder's Trainer, and the figures that its replays have logged."""

    def __init__(self, history: History, flags: Sequence[str], ranks: Ranks, scratch: Path) -> None:
        self.history = history
        self.flags = flags
        self.ranks = ranks
        self.folder = scratch / "run"
        self.lines: Lines = {}
        self.causes: list[str] = []  # Of a gap to the log.
        self._built: tuple[dict[str, Any], Trainer] | None = None
        self.legs: list[Leg] = []  # Those of one set of options are joined.
        for leg in history.legs:
            if self.legs and self._options(leg) == self._options(self.legs[-1]):
                leg = replace(self.legs.pop(), end=leg.end)
            self.legs.append(leg)

    def _options(self, leg: Leg) -> dict[str, Any]:
        return _replay_options(self.history, leg.launch)

    def leg_of(self, step: int) -> Leg:
        return next(leg for leg in self.legs if step <= leg.end)

    def borrow(self, up_to: int) -> Path | None:
        return self.ranks.on_rank0(lambda: borrow_newest(self.history, up_to, self.folder))

    def _keep_only(self, source: Path | None) -> None:
        """A task, and the Trainer, look at the newest checkpoint in their folder."""
        for other in set(checkpoint.listed(self.folder)) - {source}:
            files.delete(other)

    def trainer_for(self, leg: Leg, source: Path | None) -> Trainer:
        self.ranks.on_rank0(lambda: self._keep_only(source))
        options = self._options(leg)
        torch.set_num_threads(leg.launch["threads"])  # A CPU's sums depend on it.
        if not (source and self._built and self._built[0] == options):
            self._built = None
            gc.collect()  # The one before may fill the GPU.
            request = request_for(options, self.flags, self.folder)
            if request.command.dry_run:
                raise SurestepError("--dry_run does not go with this command. Leave it out.")
            request.decided = (self.history.newest_state.get("task") or {}) | leg.launch.get("decided", {})
            self._built = options, in_scratch(request, self.folder)
            self._note_other_code(leg.launch, self._built[1].run.launch.task_file)
        return self._built[1]

    def _note_other_code(self, launch: Record, task_file: str | None) -> None:
        is_own = any(each["time"] == launch["time"] for each in self.history.record.get("launches", []))
        copy = self.history.path / (launch.get("task_file") or "")
        if is_own and task_file and copy.is_file():
            now = redacted(Path(task_file).read_text("utf-8", "replace"))
            if now != copy.read_text("utf-8") and (cause := f"{task_file} is not what {copy} was") not in self.causes:
                self.causes.append(cause)

    @contextmanager
    def replaying(
        self, source: Path | None, step: int, after: After = do_nothing, **settings: bool
    ) -> Iterator[Replay]:
        """Gives a replay that has begun, with the options of `step`. Steps with other options are done by then."""
        while True:
            leg = self.leg_of(min(step, start_of(source) + 1))
            with Replay(self.trainer_for(leg, source), self.folder, self.lines, **settings).entered() as replay:
                replay.begin(source)
                if step <= leg.end:
                    yield replay
                    return
                replay.run_to(int(leg.end), after=after)
                source = replay.save()
            del replay


@contextmanager
def rebuilding(history: History, flags: Sequence[str], ranks: Ranks, beside: Path) -> Iterator[Rebuilder]:
    threads = torch.get_num_threads()
    try:
        with scratch_for_a_command(beside, ranks) as scratch, only_warnings():
            yield Rebuilder(history, flags, ranks, scratch)
    finally:
        torch.set_num_threads(threads)
