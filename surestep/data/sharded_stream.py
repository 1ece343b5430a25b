"""Build the training steps from a stream (an iterable dataset) that shards itself by rank and by loader worker.

The option `stream_sharding: own` selects this "plan", which is the object that decides which examples each step holds.
A rank's examples for one step are called its "share". One loader worker reads and collates a share and counts its
labels, and a rank's workers take turns. So the steps depend on the numbers of ranks and workers, unlike in other plans.

A "pass" is one reading of the stream, and counts as an epoch. A rank that runs out of examples early runs dummy
batches, only to join the collectives, until the pass has ended on all ranks. A "position" records how far the stream
has been read, so that a resume can go on from there. stream_position.py explains its keys.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from .. import seeding
from ..errors import SurestepError
from ..stream_position import RankPosition, StreamPosition, WorkerPosition, start_of_pass
from ..user_types import Dataset, Example
from .epochs import epoch_marker, set_epoch
from .generators import OwnGenerators
from .hashing import Digest, content_hash, digest_examples
from .loader import BatchLoader, load_sharded
from .plan import BatchSizes, Step, Steps
from .stream import (
    OTHER_EXAMPLES,
    LengthFn,
    StreamPlan,
    StreamReader,
    hash_opening,
    pass_too_short_error,
    reopen_pass,
    seek,
)
from .stream_checks import Gather


@dataclass
class _Share:
    """What a loader worker sends to its rank for one step."""

    step: Step  # Its batches are collated. Its counts are this rank's alone, and it has no step number yet.
    worker: int
    worker_position: WorkerPosition  # Where the worker stands after this share.
    starts_as_before: bool  # False if the pass, read again for a resume, begins with other examples than before.
    first_digest: Digest  # Hashes of its examples, for a resume to compare. Only the run's very first share has them.
    signature: str  # A hash of the worker's first examples, or "". Equal hashes reveal a stream that is not sharded.

    def pin_memory(self) -> "_Share":
        self.step.pin_memory()
        return self


class _RankReport(NamedTuple):
    """What the ranks tell each other in every step. The defaults are those of a rank that has no examples left."""

    num_examples: int = 0
    num_tokens: int = 0
    padded_tokens: int = 0
    has_more: bool = False  # Whether it has a share for the next step too.
    worker: int = 0
    signature: str = ""
    starts_as_before: bool = True


class ShardedPlan(StreamPlan):
    """The plan for a stream that shards itself.

    Its steps hold collated batches already. Fetching a step is a collective, so all ranks must iterate together.
    """

    def __init__(
        self,
        stream: Dataset,
        length_fn: LengthFn | None,
        sizes: BatchSizes,
        total_steps: int,
        batch_loader: BatchLoader,
        num_workers: int,
        device: torch.device,
        gather: Gather,
    ) -> None:
        if sizes.global_batch % sizes.dp_size:
            raise SurestepError(
                f"With stream_sharding own, each of the {sizes.dp_size} ranks reads an equal part of a step, but "
                f"global_batch_size is {sizes.global_batch}. Make it a multiple of {sizes.dp_size}."
            )
        super().__init__(stream, length_fn, sizes, total_steps)
        self.share_size = sizes.global_batch // sizes.dp_size
        self.batch_loader = batch_loader
        self._num_workers = num_workers
        self._device = device
        self._gather = gather

    def steps(self, numbers: Iterable[int], position: StreamPosition | None = None) -> Steps:
        return self.load_steps(numbers, position, self.batch_loader)

    def load_steps(
        self,
        numbers: Iterable[int],
        position: StreamPosition | None,
        batch_loader: BatchLoader,
        *,
        with_markers: bool = False,
    ) -> Steps:
        """Yield the loaded steps that follow `position`, and give them these `numbers`.

        The first number must be the one right after `position`, because this plan cannot skip over steps.
        `with_markers` yields an empty step before each pass, at which the loop calls on_epoch_start (see epochs.py).
        """
        numbers = iter(numbers)
        number = next(numbers, None)
        if number is None:
            return
        position = position or start_of_pass(0, 0)
        rank_position = self._find_rank_position(position, steps_done=number - 1)
        if rank_position and rank_position.get("has_ended"):  # The checkpoint's step has ended the previous pass.
            starts_as_before = self._reopen_ended_pass(position["epoch"] - 1, rank_position, batch_loader)
            if not starts_as_before and not with_markers:  # An epoch hook may have changed the stream on purpose.
                self.report_lost_position(OTHER_EXAMPLES)
            rank_position = None

        for epoch in count(position["epoch"]):
            starts_epoch = rank_position is None
            if starts_epoch and with_markers:
                yield epoch_marker(number, float(epoch))
            set_epoch(self.stream, self.sizes.seed, epoch)
            with closing(self._load_pass(epoch, rank_position or _start_of_rank(), batch_loader)) as steps:
                for step, position_after in steps:
                    step.number = number
                    step.starts_epoch = starts_epoch
                    step.stream_position = {**start_of_pass(int(step.epoch), number), "mine": position_after}
                    yield step
                    starts_epoch = False
                    number = next(numbers, None)
                    if number is None:
                        return
            if starts_epoch:
                raise pass_too_short_error(
                    epoch, f"no rank or worker the {self.share_size} examples that it needs for a step"
                )
            rank_position = None

    def gather_positions(self, position: StreamPosition | None) -> StreamPosition | None:
        """Return a step's `position` as a checkpoint stores it, with the positions of all ranks.

        All ranks call this together. If the run is resumed without `stream_sharding: own`, it begins the pass again.
        """
        if not position or "mine" not in position:
            return position
        return {
            "epoch": position["epoch"],
            "drawn": position["drawn"],
            "state": position["state"],
            "workers": self._num_workers,
            "ranks": self._gather(position["mine"]),
        }

    def _find_rank_position(self, position: StreamPosition, steps_done: int) -> RankPosition | None:
        """Return this rank's part of `position`, or None if a new pass is to begin."""
        if "ranks" in position:  # It comes from a checkpoint that this kind of plan has written.
            ranks = position["ranks"]
            if position.get("workers") == self._num_workers and len(ranks) == self.sizes.dp_size:
                return ranks[self.sizes.rank]
            if ranks[0]["has_ended"]:  # Between two passes, the numbers of ranks and workers may change.
                return None
        elif position["state"] is None and position["drawn"] >= steps_done:
            return position.get("mine")
        self.report_lost_position(
            f"the checkpoint was not written with stream_sharding own on {self.sizes.dp_size} ranks with "
            f"{self._num_workers} workers each, so its position in the stream does not apply, and the pass over the "
            "stream starts again"
        )
        return _start_of_rank()

    def _load_pass(
        self, epoch: int, position: RankPosition, batch_loader: BatchLoader
    ) -> Generator[tuple[Step, RankPosition], None, None]:
        """Yield the steps up to the end of the pass on all ranks, each with this rank's position after it."""
        dataset = _ShareDataset(self, batch_loader, epoch, position["places"], position["last_worker"])
        signatures: dict[tuple[int, int], str] = {}
        has_reported = False
        with closing(load_sharded(dataset, batch_loader, self._num_workers, self._device, epoch)) as loaded:
            shares = filter(None, loaded)  # A worker yields None to skip its turn.
            next_share = next(shares, None)
            while True:
                share = next_share
                next_share = next(shares, None)  # Reading one share ahead shows which step ends the pass.
                if share is None:
                    step = Step.unnumbered(0, [])
                    report = _RankReport()
                else:
                    step = share.step
                    report = _RankReport(
                        step.examples,
                        step.tokens,
                        step.padded_tokens,
                        has_more=next_share is not None,
                        worker=share.worker,
                        signature=share.signature,
                        starts_as_before=share.starts_as_before,
                    )
                    worker_positions = position["places"] | {share.worker: share.worker_position}
                    position = {"places": worker_positions, "last_worker": share.worker}
                    self.first_examples = share.first_digest or self.first_examples

                reports = self._gather(report)
                self._check_is_sharded(reports, signatures)
                if not has_reported and not all(report.starts_as_before for report in reports):
                    has_reported = True
                    self.report_lost_position(OTHER_EXAMPLES)
                step.examples = sum(report.num_examples for report in reports)
                if not step.examples:
                    return
                step.tokens = sum(report.num_tokens for report in reports)
                step.padded_tokens = sum(report.padded_tokens for report in reports)
                has_ended = not any(report.has_more for report in reports)
                step.ends_epoch = has_ended
                step.epoch = float(epoch + 1 if has_ended else epoch)
                if has_ended:
                    # Without workers, the stream's own generators run on into the next pass.
                    states = OwnGenerators({"stream": self.stream}).get_states()
                    yield step, {**position, "has_ended": True, "generators": states}
                    return
                yield step, {**position, "has_ended": False}

    def _reopen_ended_pass(self, epoch: int, position: RankPosition, batch_loader: BatchLoader) -> bool:
        """Reread the start of the pass that ended at the checkpoint. Return whether it is unchanged on all ranks."""
        dataset = _ShareDataset(self, batch_loader, epoch, position["places"], last_worker=-1, only_reopens=True)
        set_epoch(self.stream, self.sizes.seed, epoch)
        shares = list(load_sharded(dataset, batch_loader, self._num_workers, self._device, epoch))
        OwnGenerators({"stream": self.stream}).set_states(position.get("generators", {}))
        starts_as_before = all(share.starts_as_before for share in shares if share)
        return all(self._gather(starts_as_before))

    def _check_is_sharded(self, reports: list[_RankReport], signatures: dict[tuple[int, int], str]) -> None:
        """Raise an error if all ranks, or all workers, begin with the same examples.

        `signatures` collects the hash of each worker's first examples, by (rank, worker). Two equal hashes are not
        enough: a stream that draws its shards at random gives two workers the same shard now and then.
        """
        latest = {(rank, report.worker): report.signature for rank, report in enumerate(reports) if report.signature}
        if latest.keys() <= signatures.keys():
            return
        signatures |= latest
        by_rank = [signatures.get((rank, 0)) for rank in range(self.sizes.dp_size)]
        by_worker = [signatures.get((0, worker)) for worker in range(self._num_workers)]
        for reader, shard_by, seen in (
            ("rank", "the rank", by_rank),
            ("loader worker", "get_worker_info()", by_worker),
        ):
            if len(seen) > 1 and len(set(seen)) == 1 and None not in seen:
                raise SurestepError(
                    f"stream_sharding is own, but the stream gives every {reader} the same first examples, so each "
                    f"would be trained on {len(seen)} times. Use {shard_by} to select the stream's part of the data, "
                    "or to seed its choice of shards. Or leave the option out, and surestep distributes the examples."
                )


def _start_of_rank() -> RankPosition:
    return {"places": {}, "last_worker": -1}


class _ShareExamples(NamedTuple):
    """One share's examples, as a worker has read them."""

    examples: list[Example]
    number: int  # It counts the worker's shares in this pass, from 1.
    reader: StreamReader


@dataclass
class _ShareDataset(IterableDataset[_Share | None]):
    """Yields a rank's shares in one pass. Each loader worker iterates over a copy of it, and yields its own shares."""

    plan: ShardedPlan
    batch_loader: BatchLoader
    epoch: int
    worker_positions: dict[int, WorkerPosition]
    last_worker: int  # The worker that had the last turn, or -1 at the start of a pass.
    only_reopens: bool = False  # If set, each worker yields just one empty share, to report its `starts_as_before`.

    def __iter__(self) -> Iterator[_Share | None]:
        worker_info = get_worker_info()
        worker = worker_info.id if worker_info else 0
        position = self.worker_positions.get(worker, {"shares": 0, "state": None})
        if worker <= self.last_worker:
            yield None  # A new DataLoader starts with worker 0. After a resume, workers that had their turn skip one.

        generators = OwnGenerators({"stream": self.plan.stream})
        if not position["shares"]:
            position = {**position, "generators": generators.get_states()}
        draws = self._read_shares(worker, position, generators)
        starts_as_before = True
        if position["shares"] and position["state"] is None:  # The pass has to be read again from its start.
            # A stream may count its own passes, and a resumed process has missed the earlier ones. That matters only
            # in the main process, because a worker gets a fresh copy of the stream in every pass.
            missed_passes = 0 if worker_info else self.epoch - self.plan.passes_begun
            draws, starts_as_before = reopen_pass(self.plan.stream, draws, missed_passes, position["opening"])
        self.plan.passes_begun = max(self.plan.passes_begun, self.epoch + 1)
        if self.only_reopens:
            yield _Share(Step.unnumbered(0, []), worker, position, starts_as_before, first_digest={}, signature="")
            return

        first_hashes: list[str] = []
        for examples, number, reader in draws:
            if number == 1:
                position = {**position, "opening": hash_opening(examples)}
            # The signature covers the worker's first share of the run, or its first two if a share is a single example.
            has_all_earlier_hashes = len(first_hashes) == (number - 1) * len(examples)
            if self.epoch == 0 and has_all_earlier_hashes and len(first_hashes) < 2:
                first_hashes += map(content_hash, examples)
            if number <= position["shares"]:  # It was trained on before the checkpoint.
                continue

            position = {**position, "shares": number}
            state = reader.get_state()
            if state is not None:
                position = {**position, "state": state, "state at": number, "generators": generators.get_states()}
            is_first_of_run = self.epoch == 0 and number == 1 and worker == 0
            first_digest = digest_examples(examples) if is_first_of_run else {}
            # Examples that all have the same hash cannot tell one worker from another.
            signature = content_hash(first_hashes) if len(set(first_hashes)) > 1 else ""
            step = self._load_share(examples, number, worker)
            yield _Share(step, worker, position, starts_as_before, first_digest, signature)
            starts_as_before = True  # A difference is reported only once.

    def _read_shares(
        self, worker: int, position: WorkerPosition, generators: OwnGenerators
    ) -> Iterator[_ShareExamples]:
        """Yield the examples of the worker's shares, from the stream's state in `position` or from the pass's start."""
        sizes = self.plan.sizes
        state = position["state"]
        seek(self.plan.stream, state, self.epoch)
        generators.set_states(position.get("generators", {}))
        # A stream may shuffle its shards before it takes its part. All ranks and workers must do that alike, so the
        # first example is read under a common seed.
        seeding.reseed(sizes.seed, seeding.DRAW, 0, self.epoch)
        reader = StreamReader(self.plan.stream)
        if state is None:
            reader.read_ahead()

        seed_offset = (1 + sizes.rank + worker * sizes.dp_size) << 32  # From here on, each worker has its own seeds.
        min_examples = self.plan.share_size if sizes.drop_last else 1
        first_number = 1 if state is None else position["state at"] + 1
        for number in count(first_number):
            seeding.reseed(sizes.seed, seeding.DRAW, number, self.epoch + seed_offset)
            examples = reader.take(self.plan.share_size)
            if len(examples) < min_examples:
                return
            yield _ShareExamples(examples, number, reader)

    def _load_share(self, examples: list[Example], number: int, worker: int) -> Step:
        """Split a share into micro-batches, and collate them."""
        sizes = self.plan.sizes
        lengths = self.plan.measure(examples)
        # A worker does not know which step this will be. This stand-in for the step's number seeds the collator.
        unique_number = number + (worker << 32) + (self.epoch << 48)
        step = sizes.for_one_rank().make_step(
            unique_number, epoch=0.0, starts_epoch=False, ends_epoch=False, items=examples, lengths=lengths
        )
        for micro in step.micro_batches:  # The index seeds random draws, so it must differ between the ranks.
            micro.index = micro.index * sizes.dp_size + sizes.rank
        return self.batch_loader.__getitems__(step)
