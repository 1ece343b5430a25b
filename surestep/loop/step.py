"""One step, top to bottom: the ranks agree on its weights, run its micro-batches, and update.

Evens out a step's micro-batches. In one round, each rank runs one of them, or else a filler at weight 0.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import seeding
from ..backend import Backend, Ranks
from ..backend.collectives import SyncContext
from ..data.containers import map_tensors
from ..data.pipeline import BatchToDevice
from ..data.plan import DUMMY, MicroBatch, Step, Weights
from ..errors import SurestepError
from ..state import RESTORE_LOSS_SCALE, Requests
from .meter import LAST, NORM, Meter, Throughput, entries_of
from .objective import SKIP, Objective, warn_of_strangers, weight_of

MOST_WEIGHTS = 30


def total_of(weights: Sequence[Weights]) -> Weights:
    totals = dict(weights[0]) if weights else {}
    for each in weights[1:]:
        if each.keys() != totals.keys():
            raise SurestepError(
                f"batch_weight gave the keys {list(totals)[1:]}, then {list(each)[1:]}. Always give the same."
            )
        for key, weight in each.items():
            totals[key] += weight
    return totals


def as_row(totals: Weights) -> list[float]:
    """Of one length on all ranks, also on one that has no micro-batch."""
    if len(totals) > MOST_WEIGHTS:
        raise SurestepError(f"batch_weight gave {len(totals) - 1} weights. Give fewer than {MOST_WEIGHTS}.")
    return [*totals.values(), *[0] * (MOST_WEIGHTS - len(totals))]


def order_matters(micro_batches: Sequence[MicroBatch]) -> bool:
    """Whole numbers add up alike in any order, and without a gap the fillers all come last."""
    return not all(
        micro.weights and all(float(each).is_integer() for each in micro.weights.values()) for micro in micro_batches
    )


def _on_host(micro: MicroBatch) -> MicroBatch:
    return MicroBatch(DUMMY, (), batch=map_tensors(torch.Tensor.cpu, micro.batch))


class Rounds:
    """Owns the spare batch of a rank that has none. `counts` are the ranks' numbers of real micro-batches."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._spare: MicroBatch | None = None

    def _source(self, usable: Sequence[MicroBatch], counts: list[int]) -> MicroBatch:
        """What this rank's fillers repeat."""
        if self._spare is None and min(counts) == 0 < max(counts):
            lender = counts.index(max(counts))
            self._spare = self.ranks.gather(_on_host(usable[-1]) if self.ranks.rank == lender else None)[lender]
        return usable[-1] if usable else self._spare or MicroBatch(DUMMY, ())

    def dummy_batches(self, usable: Sequence[MicroBatch], counts: list[int]) -> list[MicroBatch]:
        """Valid batches at weight 0, so that every rank joins every collective."""
        source = self._source(usable, counts)
        return [MicroBatch(DUMMY, (), batch=source.batch) for _ in range(max(counts) - counts[self.ranks.rank])]

    def in_turn(self, usable: Sequence[MicroBatch], counts: list[int]) -> tuple[list[MicroBatch], Weights]:
        """For `bitwise`: this rank's list, and the weights added up by place, as one process adds them.

        A micro-batch without labels leaves a gap that a filler takes, so that no later one overtakes its neighbours.
        """
        source, dp_size = self._source(usable, counts), self.ranks.dp_size
        mine = {micro.place // dp_size: micro for micro in usable if micro.place != DUMMY}
        everyones = self.ranks.gather({micro.place: micro.weights for micro in mine.values()})
        weights = dict(sorted(pair for theirs in everyones for pair in theirs.items()))
        # A filler may come before its source here, and a model may change its batch in place.
        listed = [
            mine.get(number) or MicroBatch(DUMMY, (), batch=map_tensors(torch.clone, source.batch))
            for number in dict.fromkeys(place // dp_size for place in weights)
        ]
        return listed, total_of(list(weights.values()))


class StepRunner:
    """Owns the step that is being run, and the place within it."""

    def __init__(
        self, backend: Backend, objective: Objective, place: BatchToDevice, requests: Requests, by_cli: bool
    ) -> None:
        self.backend = backend
        self.ranks = backend.ranks
        self.objective = objective
        self.place = place
        self.requests = requests
        self.meter = Meter(backend.ranks, backend.config, by_cli)
        self.throughput = Throughput(backend.ranks, backend.config)
        self.step = Step(0, 0.0, False, False, 0, [])
        self.updater = backend.updaters[0]  # The one whose turn it is.
        self._micro = MicroBatch(DUMMY, ())  # The one that is being run.
        self.judge: Callable[[float], bool] | None = None  # Says by the gradient's norm whether to update.
        self._rates: list[float] = []  # Of the last step.
        self._rounds = Rounds(self.ranks)
        self._together = SyncContext(self.ranks, False)
        self._has_run = False

    def agree(self, step: Step) -> None:
        """Total the weights, even out the micro-batches and pool the requests, in a step's one small collective."""
        requests = sum(self.requests.mine)
        # A micro-batch with nothing to average over has a NaN loss, and is never run.
        usable = [micro for micro in step.micro_batches if micro.weights]
        mine = [micro for micro in usable if micro.place != DUMMY]
        totals = total_of([micro.weights for micro in mine])
        if self.ranks.dp_size > 1:
            needs_order = self.backend.config.bitwise and order_matters(step.micro_batches)
            rows = self.ranks.exchange([requests, len(mine), needs_order, *as_row(totals)])
            for row in rows:
                requests |= int(row[0])
            totals = {key: sum(row[3 + index] for row in rows) for index, key in enumerate(totals)}
            counts = [int(row[1]) for row in rows]
            if any(row[2] for row in rows):
                mine, totals = self._rounds.in_turn(usable, counts)
            else:
                mine += self._rounds.dummy_batches(usable, counts)
        step.micro_batches = mine
        step.totals = totals
        self.step = step
        self.requests.agreed = requests
        if requests & RESTORE_LOSS_SCALE:
            self._restore_loss_scale()

    def micro_batches(self, step: Step, optimizer: str | None) -> Iterator[Any]:
        names = [updater.name for updater in self.backend.updaters]
        if optimizer not in names and (optimizer is not None or len(names) > 1):
            raise SurestepError(
                f"micro_batches was given the optimizer {optimizer!r}, but the run's are {names}. Name one."
            )
        turn = names.index(optimizer) if optimizer else 0
        self.updater = self.backend.updaters[turn]
        self.backend.trained.follow(step.number - 1)
        for index, micro in enumerate(step.micro_batches, 1):
            self._micro = micro
            self.backend.begin_micro_batch(self.updater, index == len(step.micro_batches), micro.place == DUMMY)
            place = micro.place + (turn << 32)  # Each optimizer's pass draws numbers of its own.
            seeding.reseed(self.backend.config.seed, seeding.FORWARD, step.number, place)
            with SyncContext(self.ranks, micro.place == DUMMY) as self._together:
                yield self.place(micro.batch, for_training=True)
        self.backend.end_pass(self.updater, step.number)

    def forward(self, batch: Any) -> Any:
        backend = self.backend
        return backend.cast_output(self.objective.call(backend.wrapped, backend.cast_inputs(batch), self.updater.name))

    def backward(self, losses: Any) -> None:
        self.throughput.lap("forward")
        is_named = self.updater.loss and torch.is_tensor(losses)
        scalars = self.objective.scalars({self.updater.loss: losses} if is_named else losses)
        terms = self.objective.terms(scalars, self.updater.loss)
        if self.updater.loss:  # The other optimizers' losses are logged in their own passes.
            others = {updater.loss for updater in self.backend.updaters} - {self.updater.loss}
            scalars = {key: value for key, value in scalars.items() if key not in others}
        weights, totals = self.objective.weights_for(self._micro.weights), self.objective.weights_for(self.step.totals)
        if weights and self.objective.sums:  # Its weighted mean over the micro-batches is then their sum.
            terms = [(key, factor * weight_of(totals, key) / weight_of(weights, key)) for key, factor in terms]
        if weights:
            self.meter.add(self.step.number, entries_of(self.ranks, scalars, terms, weights), self._micro.place)
        loss = self._share(scalars, terms, weights, totals)
        if not getattr(loss, "requires_grad", False):
            raise SurestepError(
                f"The loss ({', '.join(key for key, _ in terms)}) does not depend on a trained parameter. "
                "Return the tensor itself, not .item() or .detach() of it."
            )
        if not self._has_run:
            self._has_run = True
            warn_of_strangers(loss, self.backend.trained.names, self.backend.leaf_of)
        if SKIP in scalars and weights:
            # A NaN gradient reaches every rank with the reduction, and all of them skip.
            loss = loss * torch.where(torch.as_tensor(scalars[SKIP]).bool(), torch.nan, 1.0)
            if self.backend.scaler and scalars[SKIP]:
                self.requests.mine.add(RESTORE_LOSS_SCALE)
        self.backend.backward(loss, self.updater)
        self.throughput.lap("backward")

    def _share(self, scalars: dict[str, Any], terms: list[tuple[str, float]], weights: Weights, totals: Weights) -> Any:
        """This micro-batch's part of the step's loss, times the ranks where their gradients are averaged."""
        loss = None
        for key, factor in terms:
            value = scalars[key]
            weight = weight_of(weights, key) if weights else 0.0
            if weight:
                factor *= weight * self.backend.averages_over / weight_of(totals, key)
                value = value if factor == 1 else value * factor
            elif (
                self._together.has_gathered
                or (self.backend.drops_dummy_gradients and not weights)
                or torch.as_tensor(value).isfinite()
            ):
                value = value * 0.0
            else:
                value = self.backend.zero_loss()  # A mean over nothing is NaN, and NaN times 0 is NaN.
            loss = value if loss is None else loss + value
        return loss

    def update(self, before_update: Callable[[], None]) -> None:
        if self.step.micro_batches:  # Else no rank has a label in this step.
            self.backend.trained.follow(self.step.number - 1)
            self.backend.finish_gradients(self.updater)
            before_update()
            norm = self.backend.update(self.updater, self.judge)
            if self.ranks.rank == 0:
                self.meter.add(self.step.number, [(self.updater.key(NORM), norm, 1.0, 1.0)], LAST)
        self.throughput.lap("update")

    def finish(self) -> None:
        self.backend.end_step()
        self._rates = [updater.optimizer.param_groups[0]["lr"] for updater in self.backend.updaters]
        for updater in self.backend.updaters:
            updater.advance(self.step.ends_epoch)
        self.throughput.count(self.step)

    def take_figures(self) -> dict[str, float]:
        """A log line's, for the steps since the last one."""
        rates = {updater.key("lr"): lr for updater, lr in zip(self.backend.updaters, self._rates, strict=True)}
        return self.meter.take() | rates | self.meter.extras | self.throughput.take(self.objective.call.joins_rows)

    def before_save(self) -> None:
        """Do what the next step's exchange would have done."""
        if self.backend.scaler and any(self.ranks.gather(RESTORE_LOSS_SCALE in self.requests.mine)):
            self._restore_loss_scale()

    def _restore_loss_scale(self) -> None:
        """fp16's scaler took an update that the model skipped for an overflow, and lowered the scale."""
        self.requests.mine.discard(RESTORE_LOSS_SCALE)
        if scaler := self.backend.scaler:
            scaler.update(scaler.get_scale() / scaler.get_backoff_factor())
