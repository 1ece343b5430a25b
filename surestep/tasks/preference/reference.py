"""The log-probabilities of the answers under the run's starting weights. Checkpoints keep them.

A pair's are computed in the micro-batch in which it is first trained or scored. So they depend on neither the layout
nor the run's length, and the first step's rewards are 0 in any precision.
"""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from ...callbacks import Callback
from ...checkpoint.weights import load_starting_weights
from ...data.datasets import named_sets
from ...engine import Trainer
from ...errors import SurestepError
from ...messages import WrappedLogger
from ...storage.checkpoints import USE
from ..models.pretrained import ModelLoader
from ..predict import batches_by_length, from_outputs
from ..text.token_cache import Encoded
from .data import Pairs
from .losses import log_probabilities

log = WrappedLogger(__name__)

KEPT = "reference"  # In the task's part of state.json: for how many steps, and for which eval sets.


def _first_batches(trainer: Trainer, after: int) -> Iterator[list[int]]:
    """The micro-batches in which some pair comes for the first time, in the steps `after` so many."""
    data_pipeline = trainer.data_pipeline
    if data_pipeline.plan is None:
        return
    plan: Any = copy.copy(data_pipeline.plan)
    plan.sizes = replace(data_pipeline.sizes, rank=0, dp_size=1)
    is_met = np.zeros(data_pipeline.data.size, bool)
    for step in plan.steps(range(1, data_pipeline.total_steps + 1)):
        for items in (list(micro.items) for micro in step.micro_batches):
            if step.number > after and not is_met[items].all():
                yield items
            is_met[items] = True
        if step.ends_epoch and is_met.all():
            return


def _scored_sets(trainer: Trainer) -> dict[str, tuple[Pairs, int]]:
    """By what tells them apart, each with the number of its pairs that are scored."""
    config, found = trainer.config, {}
    most = config.eval_max_batches and max(config.eval_max_batches, config.sanity_eval or 0)
    most = most and most * (config.eval_batch_size or trainer.data_pipeline.sizes.batch_size)
    for option, sets, limit in (("val", trainer.val_dataset, most), ("test", trainer.test_dataset, None)):
        for pairs in named_sets(sets).values():
            size = min(len(pairs), limit or len(pairs))
            found[f"{option} {pairs.fingerprint} {size}"] = pairs, size
    return found


class Reference(Callback):
    """Owns when they are computed. The sets hold them."""

    def __init__(self, pretrained: ModelLoader) -> None:
        self.name = "reference log-probabilities"
        self.context, self.source = pretrained.context, pretrained.name
        self.is_the_result, self.is_an_adapter = pretrained.is_the_result, pretrained.is_an_adapter
        self.sets: dict[str, Pairs] = {}
        self._is_restored = self._has_start = False

    def _scored(self, trainer: Trainer, examples: Any, lengths: Any, batches: Any) -> dict[int, Any]:
        model: Any = trainer.model
        is_base_meant = self.is_the_result and self.is_an_adapter
        with trainer.evaluating(), model.disable_adapter() if is_base_meant else nullcontext():
            found = from_outputs(
                trainer, examples, lengths, lambda *given: log_probabilities(*given).T.tolist(), batches, "reference"
            )
        if not np.isfinite(list(found.values())).all():
            raise SurestepError("The starting model gives some answers no finite probability. Try bf16 or fp32.")
        return found

    def _check_start(self, trainer: Trainer) -> None:
        """A trial pair shows whether these are the weights that the run started from."""
        ids, config, context = np.arange(16) % 5 + 1, trainer.config, self.context
        way = f"{config.mixed_precision} {trainer.backend.zero_stage} {config.fsdp} {trainer.run.ranks.device.type}"
        way += "" if config.chunked_loss is False else " in chunks"
        now = {"values": self._scored(trainer, [Encoded(ids, np.ones(16), 8)], [0], None)[0], "way": way}
        then = (context.learned if context.is_eval else (context.stored.get("task") or {}).get(USE, {})).get(KEPT, now)
        context.note(KEPT, then)
        is_same = np.allclose(then["values"], now["values"], rtol=1e-4 if then["way"] == way else 2e-2, atol=0)
        if self.is_the_result and not (self.is_an_adapter and is_same):
            what = "is scored against its base, which was not its" if self.is_an_adapter else "is its own"
            log.warning(
                f"{self.source} {what} reference, so these are not its run's rewards. For those, give the model that "
                f"it was trained from as --model, and add --eval_only {self.source}."
            )
        elif not is_same:
            raise SurestepError(
                f"{self.source}{' with init_from' if config.init_from else ''} does not have the weights that the run "
                "started from, which are its reference. Give the model and init_from that it had, as they were."
            )

    def of(self, trainer: Trainer, examples: Any, lengths: Any, batches: Sequence[list[int]] | None) -> dict[int, Any]:
        """The model must not have been given a checkpoint's weights yet."""
        if not self._has_start:
            self._has_start = True
            if self.context.stored:
                load_starting_weights(trainer.backend)
            self._check_start(trainer)
        return self._scored(trainer, examples, lengths, batches)

    def _compute(self, trainer: Trainer, kept: dict[str, Any]) -> None:
        """All but what is `kept`."""
        batches = [] if self.context.is_eval else list(_first_batches(trainer, kept.get("steps", 0)))
        scored = [each for key, each in _scored_sets(trainer).items() if key not in kept.get("sets", ())]
        if count := sum(map(len, batches)) + sum(size for _, size in scored):
            log.info(f"Computing the reference's log-probabilities of {count:,} pairs.")
        if batches:
            dataset = trainer.data_pipeline.data.dataset
            for index, values in self.of(trainer, dataset, None, batches).items():
                dataset[index].reference[:] = values
        for pairs, size in scored:
            for index, values in self.of(
                trainer, pairs, None, batches_by_length(trainer, pairs.lengths[:size])
            ).items():
                pairs.reference[index] = values

    def before_any_checkpoint(self, trainer: Trainer) -> None:
        """A run that has grown longer, or has other eval sets, needs its starting weights once more."""
        trained = {f"train {number}": each for number, each in enumerate(named_sets(trainer.train_dataset).values())}
        self.sets = trained | {key: pairs for key, (pairs, _) in _scored_sets(trainer).items()}
        stored, now = self.context.stored, json.loads(json.dumps(trainer.data_pipeline.identity()))
        if self.context.is_eval and not self.context.predicts:
            self._compute(trainer, {})
        elif stored and not self.context.is_eval and all(stored["identity"].get(key) == now[key] for key in now):
            self._compute(trainer, stored["task"].get(KEPT, {}))  # Any other run is about to be refused.

    def on_train_start(self, trainer: Trainer) -> None:
        if not self._is_restored:
            if trainer.config.init_step:
                log.warning("init_from is this run's reference, and not the model that its earlier steps started from.")
            self._compute(trainer, {})
        dataset = trainer.data_pipeline.data.dataset
        scored = (pairs.reference[:size] for pairs, size in _scored_sets(trainer).values())
        trained = (dataset[index].reference for batch in _first_batches(trainer, 0) for index in batch)
        if any(np.isnan(each).any() for each in chain(scored, trained)):
            raise SurestepError(
                f"{trainer.last_checkpoint} lacks the reference's log-probabilities of some pairs. Give that "
                "checkpoint as --resume, and they are computed."
            )
        if self.context.stored:
            self.context.note(KEPT, self.context.stored["task"][USE][KEPT])
        self.context.settled[KEPT] = {"steps": trainer.total_steps, "sets": list(_scored_sets(trainer))}

    def state_dict(self) -> dict[str, Any]:
        return {key: torch.from_numpy(pairs.reference.copy()) for key, pairs in self.sets.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_restored = True
        for key in self.sets.keys() & state.keys():
            kept = state[key].numpy()
            if len(kept) != len(self.sets[key]):  # Only a replay comes this far with other data.
                raise SurestepError(
                    f"The run had {len(kept):,} pairs, and there are now {len(self.sets[key]):,}. Put the data back."
                )
            np.copyto(self.sets[key].reference, kept, where=~np.isnan(kept))


class TrainerWithReference(Trainer):
    """No hook comes between the building of a Trainer and the loading of its checkpoint."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for callback in self.callbacks.all:
            if isinstance(callback, Reference):
                callback.before_any_checkpoint(self)
