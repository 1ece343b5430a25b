"""Inside one step: the ranks agree on its weights, run its micro-batches, and update."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from . import seeding
from .errors import SurestepError
from .loss import SKIP
from .plan import MicroBatch, Step

if TYPE_CHECKING:
    from .engine import Trainer

# Bits that any rank may raise, and that all ranks then act on at the same step.
STOP, FINISH, SAVE, FAILED, SKIPPED = 1, 2, 4, 8, 16
MOST_WEIGHTS = 30


class Stepper:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.backend, self.objective = trainer, trainer.backend, trainer.objective
        self.requests: set[int] = set()  # A set, so that a signal handler can add to it at any moment.
        self.agreed = 0  # Everyone's requests, as of the last exchange.
        self.reason = ""
        self.step: Any = None
        self._spare: MicroBatch | None = None

    def agree(self, step: Step) -> int:
        """Total the step's weights over the ranks, and even out their micro-batches. Returns everyone's requests.

        This is the one collective of a step besides the gradient's.
        """
        requests, backend = sum(self.requests) | (FAILED if self.trainer.saver.failed() else 0), self.backend
        # A micro-batch with nothing to average over has a NaN loss, and is never run.
        mine = [micro for micro in step.micro_batches if micro.weights]
        totals = dict(mine[0].weights) if mine else {}
        for micro in mine[1:]:
            if micro.weights.keys() != totals.keys():
                raise SurestepError(
                    f"batch_weight gave the keys {list(totals)[1:]}, then {list(micro.weights)[1:]}. "
                    "Always give the same."
                )
            for key, weight in micro.weights.items():
                totals[key] += weight
        if backend.world > 1:
            if len(totals) > MOST_WEIGHTS:
                raise SurestepError(f"batch_weight gave {len(totals) - 1} weights. Give fewer than {MOST_WEIGHTS}.")
            rows = backend.exchange([requests, len(mine), *totals.values(), *[0] * (MOST_WEIGHTS - len(totals))])
            for row in rows:
                requests |= int(row[0])
            totals = {key: sum(row[2 + index] for row in rows) for index, key in enumerate(totals)}
            mine += self._fillers(mine, [int(row[1]) for row in rows])
        self.step, step.micro_batches, step.totals = step, mine, totals
        self.agreed = requests
        if requests & SKIPPED:
            self._restore_scale()
        return requests

    def _restore_scale(self) -> None:
        """fp16's scaler took an update that the model skipped for an overflow, and lowered the scale."""
        self.requests.discard(SKIPPED)
        self.backend.scaler.update(self.backend.scaler.get_scale() / self.backend.scaler.get_backoff_factor())

    def settle(self) -> None:
        """Before a save, do what the next step's exchange would have done."""
        if self.backend.scaler and any(self.backend.gather(SKIPPED in self.requests)):
            self._restore_scale()

    def _fillers(self, mine: list[MicroBatch], counts: list[int]) -> list[MicroBatch]:
        """Valid batches at weight 0, so that every rank joins every collective."""
        if self._spare is None and min(counts) == 0 < max(counts):
            lender = counts.index(max(counts))
            self._spare = self.backend.gather(mine[-1] if self.backend.rank == lender else None)[lender]
        source = mine[-1] if mine else self._spare
        return [MicroBatch(-1, (), batch=source.batch) for _ in range(max(counts) - len(mine))] if source else []

    def micro_batches(self, step: Step, name: str | None) -> Iterator[Any]:
        trainer, backend, last = self.trainer, self.backend, len(step.micro_batches) - 1
        names = [updater.name for updater in trainer.updaters]
        if name not in names and (name is not None or len(names) > 1):
            raise SurestepError(f"micro_batches was given the optimizer {name!r}, but the run's are {names}. Name one.")
        turn = names.index(name) if name else 0
        self.updater = trainer.updaters[turn]
        for index, self.micro in enumerate(step.micro_batches):
            trainer.output = None  # Or the last logits would stay alive through this forward pass.
            backend.begin(index == last)
            place = self.micro.place + (turn << 32)  # Each optimizer's pass draws numbers of its own.
            seeding.reseed(trainer.config.seed, seeding.FORWARD, step.number, place, backend.generator)
            trainer.batch = trainer.feed.on_device(self.micro.batch)
            yield trainer.batch

    def backward(self, scalars: dict[str, Any]) -> None:
        objective, weights, step = self.objective, self.micro.weights, self.step
        terms = objective.terms(scalars, self.updater.loss)
        if self.updater.loss:  # The other optimizers' losses are logged in their own passes.
            others = {updater.loss for updater in self.trainer.updaters} - {self.updater.loss}
            scalars = {key: value for key, value in scalars.items() if key not in others}
        if weights:
            self.trainer.meter.add(step.number, objective.entries(scalars, terms, weights))
        loss = objective.share(scalars, terms, weights, step.totals)
        if not getattr(loss, "requires_grad", False):
            raise SurestepError(
                f"The loss ({', '.join(key for key, _ in terms)}) does not depend on a trained parameter. "
                "Return the tensor itself, not .item() or .detach() of it."
            )
        if SKIP in scalars and weights:
            # A NaN gradient reaches every rank with the reduction, and all of them skip.
            loss = loss * torch.where(torch.as_tensor(scalars[SKIP]).bool(), torch.nan, 1.0)
            if self.backend.scaler and scalars[SKIP]:
                self.requests.add(SKIPPED)
        self.backend.backward(loss, self.updater)

    def update(self) -> None:
        updater = self.updater
        if self.step.micro_batches:  # Else no rank has a label in this step.
            self.backend.finish_gradients(updater)
            self.trainer.callbacks.fire("on_before_update")
            norm = self.backend.update(updater)
            if self.backend.rank == 0:
                self.trainer.meter.add(self.step.number, [(updater.key("grad_norm"), norm, 1.0, 1.0)])
