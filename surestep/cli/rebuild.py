"""Builds a run's Trainer again in a scratch folder, for each stretch of steps with the options that it had.

From a launch's entry in run.json back to its options, and to the folder in which its paths hold.
"""

import gc
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..backend import Ranks
from ..backend.launcher_config import ConfigConflict
from ..config import Config
from ..config.secrets import HIDDEN, redacted
from ..engine import Trainer
from ..errors import SurestepError
from ..messages import only_warnings
from ..replay.replay import After, Replay, borrow_newest, do_nothing, start_of
from ..storage import checkpoints, files
from ..storage.history import Lines, RunHistory, Segment
from ..storage.run_directory import Record
from .build import in_scratch, scratch_for_a_command
from .flags import Request, parse

_OF_ONE_LAUNCH = ("work_dir", "resume", "overwrite")


def check_has_a_task(history: RunHistory, instead: str) -> None:
    if "task" not in history.record["config"]:
        script = Path(history.launches[-1]["command"][0]).name if history.launches else ""
        by = f"the script {script}" if script.endswith(".py") else "Python code"
        raise SurestepError(f"{history.path} was made by {by}, so its record names no task to build. {instead}")


def last_launch(history: RunHistory) -> Record:
    """The last one that has trained. A later one may have failed at its start, or found the run finished."""
    if not (own := history.record.get("launches")):
        raise SurestepError(f"{history.path} is a fork that has never started. Run its fork command again.")
    launches = history.launches[-len(own) :]
    return next((each for each in reversed(launches) if each["config"] == history.record["config"]), launches[-1])


def options_of(launch: Record) -> dict[str, Any]:
    """As they were given. An older release noted only the values, and those that are not defaults stand for them."""
    config = launch["config"]
    if (asked := launch.get("asked")) is None:
        defaults = dict(Config())
        asked = {name: value for name, value in config.items() if name not in defaults or value != defaults[name]}
        asked |= {f"{kind}_strategy": config[f"{kind}_strategy"] for kind in ("save", "eval")}
    return {name: value for name, value in asked.items() if name not in _OF_ONE_LAUNCH}


def with_sizes(options: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    """So that a step holds what it held, on any number of processes."""
    if not sizes:
        return dict(options)
    kept = {name: value for name, value in options.items() if name != "gradient_accumulation_steps"}
    return kept | {"global_batch_size": sizes["global_batch_size"]}


def _without_hidden(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_hidden(each) for key, each in value.items() if each != HIDDEN}


def request_for(options: Mapping[str, Any], flags: Sequence[str], work_dir: Path) -> Request:
    """A secret was not written down. One among other settings is left to the environment."""
    stored = {name: _without_hidden(value) for name, value in options.items()}
    request = parse(flags, stored)
    if "work_dir" in request.asked:
        raise SurestepError(f"The run's folder is {work_dir}, so there is no use for work_dir. Leave it out.")
    if hidden := [name for name, value in request.asked.items() if value == stored.get(name) and HIDDEN in str(value)]:
        raise SurestepError(
            f"The run's {hidden[0]} held a secret, which was not written down. Give --{hidden[0]} again."
        )
    if others := [name for name, value in request.command if value and name not in ("task", "config", "dry_run")]:
        raise SurestepError(f"--{others[0]} does not go with this command. Give it to train.py, with --work_dir.")
    request.config = request.config.changed({"work_dir": work_dir})
    return request


def request_to_train_on(options: Mapping[str, Any], flags: Sequence[str], work_dir: Path) -> Request:
    """skip_steps adds to the run's, or one spike would come back with the next one's removal. [] drops them all."""
    request = request_for(options, flags, work_dir)
    if given := request.config.skip_steps:
        steps = list(dict.fromkeys([*Config(skip_steps=options.get("skip_steps", [])).skip_steps, *given]))
        request.config, request.asked["skip_steps"] = request.config.changed({"skip_steps": steps}), steps
    return request


def _paths_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and 0 < len(value) < 250 and "\0" not in value:
        yield re.sub(r"(:\w+|[^/]*[*?].*)$", "", value) or "."  # Without a function, a split or a glob's pattern.
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(each)


def _folder_of(history: RunHistory, launch: Record) -> Path:
    """Where most of its paths are found: as far above the run as the launch was, where it was, or here."""
    run, given = history.path.resolve(), Path(launch["config"]["work_dir"]).parts
    above = [run.parents[len(given) - 1]] if given and run.parts[-len(given) :] == given != run.parts else []
    candidates = [*above, *map(Path, filter(None, [launch.get("started_in")])), Path.cwd()]
    options = options_of(launch)
    paths = [*_paths_in(options), options["task"].rpartition(":")[0].replace(".", "/") + ".py"]
    existing = [each for each in candidates if each.is_dir()]
    return max(existing, key=lambda folder: sum(os.path.exists(folder / path) for path in paths))


def _absolute(word: str) -> str:
    """For a flag's value, or the part of one, that is a path from here."""
    start, path, end = re.fullmatch(r"(?s)([\w-]+=|)(.*?)(:\w+|)", word).groups()  # type: ignore[union-attr]
    is_here = any(each != "." and os.path.exists(each) for each in _paths_in(path))
    return f"{start}{os.path.abspath(path)}{end}" if is_here else word


@contextmanager
def where_it_started(history: RunHistory, launch: Record, flags: Sequence[str]) -> Iterator[list[str]]:
    """Goes to the folder in which the run's relative paths hold. Gives the flags, and `history`, paths that do."""
    folder = _folder_of(history, launch)
    if is_elsewhere := not folder.samefile(Path.cwd()):
        history.pin_paths()
    flags = list(map(_absolute, flags) if is_elsewhere else flags)
    try:
        with chdir(folder) if is_elsewhere else nullcontext():
            yield flags
    except ConfigConflict as error:
        raise SurestepError(
            f"{error}\nHere the options are the run's own, with what it took from there when it was launched. Put that "
            "back as it was, or give the new values as flags."
        ) from None


# These change no step and no logged figure.
NO_PART_IN_A_REPLAY = (
    "mirror", "push_to_hub", "log_to", "tb_logdir", "progress", "wandb_", "save_", "snapshot_step", "keep_every_best",
    "time_limit", "profile_steps", "sanity_eval",
)  # fmt: skip
_NAMED_BY_DEEPSPEED = ("mixed_precision", "optimizer_args", "lr_scheduler_args")


def join_and_read(path: Path) -> tuple[Ranks, RunHistory]:
    """All ranks get one look at the run, which may be training."""
    ranks = Ranks(Config())
    return ranks, ranks.on_rank0(lambda: RunHistory(path))


def _replay_options(history: RunHistory, launch: Record) -> dict[str, Any]:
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

    def __init__(self, history: RunHistory, flags: Sequence[str], ranks: Ranks, scratch: Path) -> None:
        self.history = history
        self.flags = flags
        self.ranks = ranks
        self.folder = scratch / "run"
        self.lines: Lines = {}
        self.causes: list[str] = []  # Of a gap to the log.
        self._built: tuple[dict[str, Any], Trainer] | None = None
        self.legs: list[Segment] = []  # Those of one set of options are joined.
        for leg in history.legs:
            if self.legs and self._options(leg) == self._options(self.legs[-1]):
                leg = replace(self.legs.pop(), end=leg.end)
            self.legs.append(leg)

    def _options(self, leg: Segment) -> dict[str, Any]:
        return _replay_options(self.history, leg.launch)

    def leg_of(self, step: int) -> Segment:
        return next(leg for leg in self.legs if step <= leg.end)

    def borrow(self, up_to: int) -> Path | None:
        return self.ranks.on_rank0(lambda: borrow_newest(self.history, up_to, self.folder))

    def _keep_only(self, source: Path | None) -> None:
        """A task, and the Trainer, look at the newest checkpoint in their folder."""
        for other in set(checkpoints.listed(self.folder)) - {source}:
            files.delete(other)

    def trainer_for(self, leg: Segment, source: Path | None) -> Trainer:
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
def rebuilding(history: RunHistory, flags: Sequence[str], ranks: Ranks, beside: Path) -> Iterator[Rebuilder]:
    threads = torch.get_num_threads()
    try:
        with scratch_for_a_command(beside, ranks) as scratch, only_warnings():
            yield Rebuilder(history, flags, ranks, scratch)
    finally:
        torch.set_num_threads(threads)
