"""Whether a step can be looked at: that the run has had it, and that its data is what it was."""

import math
from typing import Any

from ..backend.checksum import is_other_base
from ..data.digest import differ
from ..data.sharded_stream import ShardedPlan
from ..errors import SurestepError
from ..run.identity import TRAINING_DATA
from ..storage.history import History
from .replay import Trainer


def check_step(history: History | None, step: Any, data_only: bool) -> None:
    if isinstance(step, bool) or not isinstance(step, int) or step < 1:
        raise SurestepError(f"step is {step!r}, but should be the number of a step, from 1 on.")
    if history is None:
        return
    if step > (total := history.record.get("total_steps", math.inf)):
        raise SurestepError(f"step is {step}, but {history.path} has {total} steps.")
    # What has been trained since the last line has left no trace, if the run was killed.
    unseen = 0 if history.record.get("finished") else history.record["config"]["log_step"]
    if step > history.reached + unseen and not data_only:
        raise SurestepError(
            f"step is {step}, but {history.path} has only come to step {history.reached}. With data_only, a later "
            "step's examples are listed."
        )


def changed_data(trainer: Trainer, history: History, step: int, refuses: bool = True) -> list[str]:
    """What has changed about the data since the run trained `step`. It `refuses` if its examples are lost."""
    identity, feed = trainer._results.identity, trainer.feed
    identity.measure()
    launch = history.launch_of(step)
    if isinstance(feed.plan, ShardedPlan) and not launch["layout"].startswith(f"{feed.sizes.world} process"):
        raise SurestepError(
            f"With stream_sharding own, a step's examples depend on the processes, and the run had {launch['layout']}. "
            "Launch this with as many."
        )
    state = next((each for at, each in history.states.items() if at >= step), history.newest_state)
    changes = identity.other_steps(state) if state else []
    moved = [each for each in changes if "fingerprint" not in each]
    if moved and refuses:
        raise SurestepError(
            f"The steps no longer hold the examples that the run had: {'; '.join(moved)}. Put the data and the options "
            "back as they were."
        )
    digests = (state or history.record).get("digests", {}).get(TRAINING_DATA, {})
    is_other = changes or differ(digests, identity.data[TRAINING_DATA])
    found = ["the training data has changed since the run read it", *moved] if is_other else []
    if is_other_base((state or history.record).get("base_weights"), identity.base):
        found.append("the frozen base weights are not those that the run had")
    return found
