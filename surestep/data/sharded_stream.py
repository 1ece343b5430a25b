"""`stream_sharding: own`: a stream that gives each rank and loader worker its own part.

Each worker reads, collates and weighs one rank's whole share of a step, and a rank's workers take turns. A rank whose
part has ended runs fillers until all have. So the steps depend on the numbers of ranks and workers.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from .. import seeding
from ..errors import SurestepError
from ..messages import WrappedLogger
from .hashing import Digest, content_hash, digest_of
from .loader import BatchLoader, load_own, pause_before, set_epoch
from .plan import Step
from .stream import NOT_REPEATED, START, OwnState, Position, StreamPlan, begin_at, reopened, too_short

log = WrappedLogger(__name__)

Gather = Callable[[Any], list[Any]]


@dataclass
class Share:
    """One rank's part of a step, and where the worker that read it stands afterwards."""

    step: Step
    worker: int
    place: dict[str, Any]  # "shares" so far in this pass, the stream's "state", and the hash of its "opening" share.
    digest: Digest  # Of the run's very first examples.
    telling: str  # A hash of the pass's first examples, once there are two that differ.
    is_repeated: bool

    def pin_memory(self) -> "Share":
        self.step.pin_memory()
        return self


def _no_step() -> Step:
    return Step(0, 0.0, False, False, 0, [])


@dataclass
class _Reader(IterableDataset[Share | None]):
    plan: "ShardedPlan"
    epoch: int
    places: dict[int, dict[str, Any]]  # By worker.
    last_worker: int
    has_ended: bool = False  # The pass is only begun again, to see that the stream repeats itself.

    def _draws(self, worker: int, place: dict[str, Any]) -> Iterator[tuple[list[Any], int, OwnState]]:
        stream, sizes = self.plan.stream, self.plan.sizes
        size, reader = sizes.global_batch // sizes.dp_size, (1 + sizes.rank + worker * sizes.dp_size) << 32
        begin_at(stream, place["state"], self.epoch)
        # A stream may shuffle its shards before it takes its part, which all readers must do alike.
        seeding.reseed(sizes.seed, seeding.DRAW, 0, self.epoch)
        examples, own = iter(stream), OwnState(stream)
        if place["state"] is None:
            examples = chain(own.take(examples, 1), examples)
        for number in count(1 if place["state"] is None else place["state at"] + 1):
            seeding.reseed(sizes.seed, seeding.DRAW, number, self.epoch + reader)
            if len(taken := own.take(examples, size)) < (size if sizes.drop_last else 1):
                return
            yield taken, number, own

    def __iter__(self) -> Iterator[Share | None]:
        worker = info.id if (info := get_worker_info()) else 0
        place = self.places.get(worker, {"shares": 0, "state": None})
        if worker <= self.last_worker:
            yield None  # After a resume, the turn is not the first worker's.
        draws, is_repeated = self._draws(worker, place), True
        if place["shares"] and place["state"] is None:
            missed = 0 if info else self.epoch - self.plan.passes_begun  # Each pass's workers get a fresh copy.
            draws, is_repeated = reopened(self.plan.stream, draws, missed, place["opening"])
        self.plan.passes_begun = max(self.plan.passes_begun, self.epoch + 1)
        if self.has_ended:
            yield Share(_no_step(), worker, place, {}, "", is_repeated)
            return
        hashes: list[str] = []
        for taken, number, own in draws:
            if number == 1:
                place = place | {"opening": content_hash(taken)}
            if self.epoch == 0 and len(hashes) == (number - 1) * len(taken) < 2:
                hashes += map(content_hash, taken)
            if number > place["shares"]:
                state = own.now()
                place = place | {"shares": number} | ({} if state is None else {"state": state, "state at": number})
                digest = digest_of(taken) if (self.epoch, number, worker) == (0, 1, 0) else {}
                telling = content_hash(hashes) if len(set(hashes)) > 1 else ""
                yield Share(self._loaded(taken, number, worker), worker, place, digest, telling, is_repeated)
                is_repeated = True

    def _loaded(self, examples: list[Any], number: int, worker: int) -> Step:
        plan, sizes = self.plan, self.plan.sizes
        lengths = [plan.length_of(example) for example in examples] if plan.length_of else None
        # The number only seeds the collator: which step this will be is not known here.
        seeds = number + (worker << 32) + (self.epoch << 48)
        step = replace(sizes, rank=0, dp_size=1).step(seeds, 0.0, False, False, examples, lengths)
        for micro in step.micro_batches:
            micro.place = micro.place * sizes.dp_size + sizes.rank
        return plan.batch_loader.__getitems__(step)


class ShardedPlan(StreamPlan):
    """Its steps come loaded. All ranks draw them together."""

    def __init__(
        self, plain: StreamPlan, batch_loader: BatchLoader, workers: int, device: torch.device, gather: Gather
    ) -> None:
        super().__init__(plain.stream, plain.length_of, plain.sizes, plain.total_steps)
        self.batch_loader = batch_loader
        self.workers = workers
        self.device = device
        self.gather = gather
        self._has_warned = False
        sizes = self.sizes
        if sizes.global_batch % sizes.dp_size:
            raise SurestepError(
                f"With stream_sharding own, each of the {sizes.dp_size} ranks reads an equal part of a step, but "
                f"global_batch_size is {sizes.global_batch}. Make it a multiple of {sizes.dp_size}."
            )

    def to_save(self, position: Position | None) -> Position | None:
        """With every rank's places. Any other plan reads this as the start of the pass."""
        if position and "mine" in position:
            everyones = {"workers": self.workers, "ranks": self.gather(position["mine"])}
            return {key: position[key] for key in START} | everyones
        return position

    def _mine_in(self, position: Position, done: int) -> dict[str, Any] | None:
        if position.get("workers") == self.workers and len(position["ranks"]) == self.sizes.dp_size:
            return position["ranks"][self.sizes.rank]
        if "ranks" in position and position["ranks"][0]["has_ended"]:
            return None
        if "ranks" in position or position["state"] is not None or position["drawn"] < done:
            log.warning(
                f"The checkpoint was not written with stream_sharding own on {self.sizes.dp_size} ranks with "
                f"{self.workers} workers each, so its place in the stream does not apply. The pass starts again."
            )
            return {"places": {}, "last_worker": -1}
        return position.get("mine")

    def steps(self, numbers: Iterable[int], position: Any = None) -> Iterator[Step]:
        position, numbers = position or START, iter(numbers)
        if (number := next(numbers, 0)) == 0:
            return
        mine = self._mine_in(position, number - 1)
        if mine and mine.get("has_ended"):
            self._begin_again(position["epoch"] - 1, mine)
            mine = None
        for epoch in count(position["epoch"]):
            starts = mine is None
            if starts and self.pauses:
                yield pause_before(number, float(epoch), False)
            set_epoch(self.stream, self.sizes.seed, epoch)
            with closing(self._pass(epoch, mine or {"places": {}, "last_worker": -1})) as steps:
                for step in steps:
                    step.number, step.starts_epoch, starts = number, starts, False
                    step.position = {"epoch": int(step.epoch), "drawn": number, "state": None} | step.position
                    yield step
                    if (number := next(numbers, 0)) == 0:
                        return
            if starts:
                raise too_short(
                    epoch, f"no rank or worker its {self.sizes.global_batch // self.sizes.dp_size} examples"
                )
            mine = None

    def _pass(self, epoch: int, mine: dict[str, Any]) -> Generator[Step, None, None]:
        reader = _Reader(self, epoch, mine["places"], mine["last_worker"])
        openings: dict[tuple[int, int], str] = {}
        has_warned = False
        with closing(load_own(reader, self.workers, self.device)) as loaded:
            shares = filter(None, loaded)
            following = next(shares, None)
            while True:
                share, following = following, next(shares, None)
                step = share.step if share else _no_step()
                if share:
                    mine = {"places": mine["places"] | {share.worker: share.place}, "last_worker": share.worker}
                    self.first_examples = share.digest or self.first_examples
                said = (share.worker, share.telling, share.is_repeated) if share else (0, "", True)
                rows = self.gather((step.examples, step.tokens, step.padded, following is not None, said))
                step.examples, step.tokens, step.padded, more = (sum(row[i] for row in rows) for i in range(4))
                self._look_for_copies([row[4][:2] for row in rows], openings)
                if not all(row[4][2] for row in rows) and not has_warned:
                    has_warned = True
                    log.warning(NOT_REPEATED)
                if not step.examples:
                    return
                step.ends_epoch, step.epoch = not more, float(epoch + (not more))
                step.position = {"mine": mine | {"has_ended": not more}}
                yield step
                if not more:
                    return

    def _begin_again(self, epoch: int, mine: dict[str, Any]) -> None:
        reader = _Reader(self, epoch, mine["places"], -1, has_ended=True)
        set_epoch(self.stream, self.sizes.seed, epoch)
        is_repeated = [share.is_repeated for share in load_own(reader, self.workers, self.device)]
        if not all(self.gather(all(is_repeated))) and not self.pauses:  # A hook may have changed the stream since.
            log.warning(NOT_REPEATED)

    def _look_for_copies(self, said: list[tuple[int, str]], openings: dict[tuple[int, int], str]) -> None:
        """Only where all agree: a stream that draws its shards at random gives two readers the same now and then."""
        new = {(rank, worker): telling for rank, (worker, telling) in enumerate(said) if telling}
        if self._has_warned or new.keys() <= openings.keys():
            return
        openings |= new
        for kind, way, readers in (
            ("rank", "rank", [(rank, 0) for rank in range(self.sizes.dp_size)]),
            ("loader worker", "get_worker_info()", [(0, worker) for worker in range(self.workers)]),
        ):
            found = {openings.get(reader) for reader in readers}
            if len(readers) > 1 and len(found) == 1 and None not in found:
                self._has_warned = True
                log.warning(
                    f"stream_sharding is own, but the stream gives every {kind} the same first examples, so each is "
                    f"trained on {len(readers)} times. Unless it draws its shards at random, have it take its part by "
                    f"{way}, or leave the option out, and surestep deals the examples."
                )
