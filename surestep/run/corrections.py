"""Corrections that change what is trained. A checkpoint names those that it was trained with."""

from collections.abc import Mapping
from typing import Any

from ..data.devices import has_attributes
from ..data.feed import Feed
from ..data.plan import FILLER, Step
from ..messages import WrappedLogger

log = WrappedLogger(__name__)

LABELS_AS_ATTRIBUTES = "labels as attributes"


def applied() -> dict[str, list[str]]:
    return {"corrections": [LABELS_AS_ATTRIBUTES]}


def warn_of_new_ones(feed: Feed, state: Mapping[str, Any]) -> None:
    """Only of those that touch this run."""

    def check_weights(step: Step) -> None:
        if any(
            has_attributes(micro.batch) and micro.weights.get("", 0) != len(micro.items)
            for micro in step.micro_batches
            if micro.place != FILLER
        ):
            log.warning(
                "The release that wrote this checkpoint weighed these batches by their examples. From here on they "
                "are weighed by their labels, which changes the gradient and the eval figures. To go on as before, "
                "give a batch_weight that returns a batch's number of examples."
            )

    if LABELS_AS_ATTRIBUTES not in state.get("corrections", []) and feed.fetcher.weigh.batch_weight is None:
        feed.show_next_step_to(check_weights)
