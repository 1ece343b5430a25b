"""From a launch's entry in run.json back to its options, and to the folder in which its paths hold."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ...backend.reconcile import Contradiction
from ...config.options import Config
from ...config.secrets import HIDDEN
from ...errors import SurestepError
from ...storage.history import History
from ...storage.lineage import Record
from ..flags import Request, parse

_OF_ONE_LAUNCH = ("work_dir", "resume", "overwrite")


def check_has_a_task(history: History, instead: str) -> None:
    if "task" not in history.record["config"]:
        script = Path(history.launches[-1]["command"][0]).name if history.launches else ""
        by = f"the script {script}" if script.endswith(".py") else "Python code"
        raise SurestepError(f"{history.path} was made by {by}, so its record names no task to build. {instead}")


def last_launch(history: History) -> Record:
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


def _folder_of(history: History, launch: Record) -> Path:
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
def where_it_started(history: History, launch: Record, flags: Sequence[str]) -> Iterator[list[str]]:
    """Goes to the folder in which the run's relative paths hold. Gives the flags, and `history`, paths that do."""
    folder = _folder_of(history, launch)
    if is_elsewhere := not folder.samefile(Path.cwd()):
        history.pin_paths()
    flags = list(map(_absolute, flags) if is_elsewhere else flags)
    try:
        with chdir(folder) if is_elsewhere else nullcontext():
            yield flags
    except Contradiction as error:
        raise SurestepError(
            f"{error}\nHere the options are the run's own, with what it took from there when it was launched. Put that "
            "back as it was, or give the new values as flags."
        ) from None
