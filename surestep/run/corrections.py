"""Corrections that change what is trained. A checkpoint names those that it was trained with."""

from collections.abc import Mapping
from typing import Any

from ..backend.model import with_statistics
from ..config.types import as_meant
from ..data.containers import has_attributes
from ..data.loader import with_set_epoch
from ..data.plan import DUMMY, Step
from ..messages import WrappedLogger
from ..optim.schedules import Schedule
from .spec import RunSpec

log = WrappedLogger(__name__)

LABELS_AS_ATTRIBUTES = "labels as attributes"

# What the release that lacked each one did, and what happens now.
OTHERS = {
    "a loss's parameters": "did not train the parameters of loss_fn. From here on they train. To go on as before, "
    "freeze them or name their module in companions.",
    "summed losses": "averaged a summed loss over a step's micro-batches. From here on it is their sum. To go on as "
    "before, wrap the loss in a function of your own.",
    "a scheduler by epoch": "stepped your scheduler in every step. From here on it is stepped once an epoch. To go on "
    "as before, set lr_interval to step.",
    "set_epoch inside a wrapper": "did not call set_epoch of a dataset inside a Subset, ConcatDataset or ChainDataset. "
    "From here on it does.",
    "the model's own train()": "did not call the model's own train(), which keeps a part of it in eval mode. From "
    "here on it does.",
    "statistics under recomputing": "updated BatchNorm's statistics twice a step under gradient_checkpointing. From "
    "here on that happens once.",
    "fp32 masters": "stepped the model's 16-bit weights as they are, which loses small updates. From here on they have "
    "fp32 masters. To go on as before with bf16 weights, set pure_bf16 to true.",
    "switches as text": 'handed a quoted "false" in optimizer_args, lr_scheduler_args or model_kwargs on as text, '
    "which counts as true. From here on it is false. To go on as before, write true there.",
    "epoch hooks": "ignored requires_grad that a hook had set, and loaded an epoch's first steps before its "
    "on_epoch_start. If your hooks change the model's flags or the dataset, that now holds at once.",
}


def applied() -> dict[str, list[str]]:
    return {"corrections": [LABELS_AS_ATTRIBUTES, *OTHERS]}


def _touching(identity: RunSpec, has_epoch_hooks: bool) -> dict[str, bool]:
    trained, dataset = identity.backend.trained, identity.data_pipeline.data.dataset
    by_epoch = [each.scheduler for each in trained.updaters if each.options.lr_interval == "epoch"]
    arguments = [identity.options.get("model_kwargs")]
    arguments += [
        each for one in trained.updaters for each in (one.options.optimizer_args, one.options.lr_scheduler_args)
    ]
    texts = [value for each in arguments if isinstance(each, dict) for value in each.values() if isinstance(value, str)]
    return {
        "a loss's parameters": bool(trained.now & trained.of_loss),
        "summed losses": "reduction=sum" in identity.objects.get("the loss", ""),
        "a scheduler by epoch": not all(isinstance(each, Schedule) for each in by_epoch),
        "set_epoch inside a wrapper": any(each is not dataset for each in with_set_epoch(dataset)),
        "the model's own train()": trained.modes.is_overridden,
        "statistics under recomputing": trained.config.gradient_checkpointing
        and bool(with_statistics(trained.model.module)),
        "fp32 masters": bool(identity.backend.masters.copies()),
        "switches as text": any(as_meant(text) is False for text in texts),
        "epoch hooks": has_epoch_hooks,
    }


def warn_of_new_ones(identity: RunSpec, has_epoch_hooks: bool, state: Mapping[str, Any]) -> None:
    """Only of those that touch this run."""
    data_pipeline = identity.data_pipeline
    for name, touches in _touching(identity, has_epoch_hooks).items():
        if touches and name not in state.get("corrections", []):
            log.warning(f"The release that wrote this checkpoint {OTHERS[name]}")

    def check_weights(step: Step) -> None:
        if any(
            has_attributes(micro.batch) and micro.weights.get("", 0) != len(micro.items)
            for micro in step.micro_batches
            if micro.place != DUMMY
        ):
            log.warning(
                "The release that wrote this checkpoint weighed these batches by their examples. From here on they "
                "are weighed by their labels, which changes the gradient and the eval figures. To go on as before, "
                "give a batch_weight that returns a batch's number of examples."
            )

    if (
        LABELS_AS_ATTRIBUTES not in state.get("corrections", [])
        and data_pipeline.batch_loader.weigh.batch_weight is None
    ):
        data_pipeline.show_next_step_to(check_weights)
