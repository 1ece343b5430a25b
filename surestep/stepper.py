"""Inside one step: the ranks agree on its weights, run its micro-batches, and update."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import seeding
from .errors import SurestepError
from .optim import Updater
from .plan import MicroBatch, Step

if TYPE_CHECKING:
    from .engine import Trainer

# Bits that any rank may raise, and that all ranks then act on at the same step.
STOP, FINISH, SAVE, FAILED = 1, 2, 4, 8
MOST_WEIGHTS = 30


class Stepper:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.backend, self.objective = trainer, trainer.backend, trainer.objective
        self.requests: set[int] = set()  # A set, so that a signal handler can add to it at any moment.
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
        step.micro_batches, step.totals = mine, totals
        return requests

    def _fillers(self, mine: list[MicroBatch], counts: list[int]) -> list[MicroBatch]:
        """Valid batches at weight 0, so that every rank joins every collective."""
        if self._spare is None and min(counts) == 0 < max(counts):
            lender = counts.index(max(counts))
            self._spare = self.backend.gather(mine[-1] if self.backend.rank == lender else None)[lender]
        source = mine[-1] if mine else self._spare
        return [MicroBatch(-1, (), batch=source.batch) for _ in range(max(counts) - len(mine))] if source else []

    def micro_batches(self, step: Step, updater: Updater) -> Iterator[Any]:
        trainer, backend, last = self.trainer, self.backend, len(step.micro_batches) - 1
        self.step, self.updater = step, updater
        for index, self.micro in enumerate(step.micro_batches):
            trainer.output = None  # Or the last logits would stay alive through this forward pass.
            trainer.batch = backend.to_device(self.micro.batch)
            backend.begin(index == last)
            seeding.reseed(trainer.config.seed, seeding.FORWARD, step.number, self.micro.place, backend.generator)
            yield trainer.batch

    def backward(self, scalars: dict[str, Any]) -> None:
        objective, weights, step = self.objective, self.micro.weights, self.step
        terms = objective.terms(scalars, self.updater.loss)
        if weights:
            self.trainer.meter.add(step.number, objective.entries(scalars, terms, weights))
        loss = objective.share(scalars, terms, weights, step.totals)
        if not getattr(loss, "requires_grad", False):
            raise SurestepError(
                f"The loss ({', '.join(key for key, _ in terms)}) does not depend on a trained parameter. "
                "Return the tensor itself, not .item() or .detach() of it."
            )
        self.backend.backward(loss, self.updater)

    def update(self) -> None:
        updater = self.updater
        if self.step.micro_batches:  # Else no rank has a label in this step.
            self.backend.finish_gradients(updater)
            self.trainer.callbacks.fire("on_before_update")
            norm = self.backend.update(updater)
            if self.backend.rank == 0:
                self.trainer.meter.add(self.step.number, [(updater.key("grad_norm"), norm, 1.0, 1.0)])
