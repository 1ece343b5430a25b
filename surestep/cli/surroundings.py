"""Looks into the run folder for a task, before there is a Trainer. Nothing is read until the task asks."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from ..run.folder import RunFolder
from ..run.launch import Launch
from ..run.mirrored import MirroredRun
from ..state import Progress
from ..storage.checkpoint import USE
from ..storage.holdings import Holdings
from ..storage.remote import Remote
from ..tasks.surroundings import Surroundings
from .earlier_run import use_at


def surroundings_of(launch: Launch, eval_only: bool | str, predicts: bool = False) -> Surroundings:
    eval_only = eval_only or predicts
    config, ranks = launch.options.config, launch.ranks
    records: list[Mapping[str, Any]] = []  # run.json, from the mirror and from here. Rank 0 has them.

    def read_state() -> Mapping[str, Any]:
        if eval_only and not (config.given("work_dir") or config.mirror):
            return {}
        folder = RunFolder(launch, Progress())

        def look() -> None:
            held = Holdings(Path(config.work_dir))
            if config.mirror:
                folder.mirrors.append(copy := MirroredRun(Remote(config.mirror), config))
                copy.check(held, config.resume, folder.overwrites, trains=not eval_only)
            records.extend(filter(None, [*(each.record for each in folder.mirrors), held.record]))

        ranks.on_rank0(look)
        return folder.stored_state(config.resume)

    def began() -> datetime:
        def first_launch() -> datetime:
            launches = records[0].get("launches") if found.stored and records else None
            time = datetime.fromisoformat(launches[0]["time"]).astimezone() if launches else datetime.now()
            return time.replace(tzinfo=None, microsecond=0)

        _ = found.stored  # All ranks read it together.
        return ranks.on_rank0(first_launch)

    scored = eval_only if isinstance(eval_only, str) else None
    found = Surroundings(
        config, scored, bool(eval_only), launch.options.stage, ranks.device, read_state, began, launch.settled
    )
    # A user's task may do more with the model than to hand it over, such as to copy it for a teacher.
    found.sharing = ranks if config.fsdp and not launch.is_users else None
    found.predicts = predicts
    if eval_only and not launch.is_users:
        of_the_run = (found.stored.get("task") or {}).get(USE) or use_at(config.work_dir)
        found.learned = use_at(scored) if scored else of_the_run if found.stored else use_at(launch.task.get("model"))
    return found
