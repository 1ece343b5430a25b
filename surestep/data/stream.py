"""Steps over a dataset without a length.

Each rank reads the whole stream in its main process and keeps its share of every step; workers collate. So the steps
do not depend on the ranks, the workers or the stream's shards, nothing comes twice, and all ranks see it end together.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice, pairwise
from typing import Any

from torch.utils.data import IterableDataset

from .. import seeding
from ..errors import SurestepError
from .digest import Digest, digest_of
from .plan import Sizes, Step, eval_round


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")


def _own_state(stream: Any) -> Any:
    if not (hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")):
        return None
    # The state of a `datasets` stream leaves out its shuffle buffer, and would resume with other examples.
    part = getattr(stream, "_ex_iterable", None)
    if part is None and type(stream).__module__.startswith("datasets."):  # A release that keeps its parts elsewhere.
        return None
    while part is not None:
        if "Shuffled" in type(part).__name__ or hasattr(part, "ex_iterables"):
            return None
        part = getattr(part, "ex_iterable", None)
    return copy.deepcopy(stream.state_dict())


class StreamPlan:
    """The plan for a stream. Its position is the stream's own state if it has one, else the start of the pass."""

    steps_per_epoch = 0

    def __init__(self, stream: Any, length_of: Callable[[Any], int] | None, sizes: Sizes, total_steps: int) -> None:
        self.stream = stream
        self.length_of = length_of
        self.sizes = sizes
        self.total_steps = total_steps
        self.first_examples: Digest = {}  # Noted as they pass, since a stream may not bear being read twice.

    def _draws(self, position: dict[str, Any]) -> Iterator[tuple[int, int, list[Any], dict[str, Any]]]:
        """From `position` on, each step's number, epoch and examples, and the position after it."""
        stream, sizes = self.stream, self.sizes
        drawn, state = position["drawn"], position["state"]
        for epoch in count(position["epoch"]):
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(epoch)
            if state is not None:
                stream.load_state_dict(state)
            elif position["state"] is None:
                position = {"epoch": epoch, "drawn": drawn, "state": None}
            seeding.reseed(sizes.seed, seeding.DRAW, 0, epoch)
            examples, before = iter(stream), drawn
            while True:
                seeding.reseed(sizes.seed, seeding.DRAW, drawn + 1, epoch)
                taken = list(islice(examples, sizes.global_batch))
                full = len(taken) == sizes.global_batch
                if not drawn:
                    self.first_examples = digest_of(taken)
                if full and (after := _own_state(stream)) is not None:
                    position = {"epoch": epoch, "drawn": drawn + 1, "state": after}
                if full or (taken and not sizes.drop_last):
                    drawn += 1
                    yield drawn, epoch, taken, position
                if not full:
                    break
            if drawn == before and state is None:
                raise SurestepError(
                    f"Pass {epoch + 1} over the stream gave {len(taken)} examples, fewer than one step of "
                    f"{sizes.global_batch}. Each iter() must start it again. Else lower batch_size or max_steps."
                )
            state = None

    def steps(self, numbers: Iterable[int], position: Any = None) -> Iterator[Step]:
        position = position or {"epoch": 0, "drawn": 0, "state": None}
        last_epoch = position["epoch"] if position["state"] is not None else -1
        # One draw ahead, to know which step ends a pass. The last step needs none.
        draws = islice(self._draws(position), max(0, self.total_steps - position["drawn"]))
        pairs: Iterator[Any] = pairwise(chain(draws, [None]))
        for wanted in numbers:
            number = 0
            while number < wanted:  # A stream without a state of its own is read again from the start of its pass.
                (number, epoch, examples, after), following = next(pairs)
                starts = epoch != last_epoch
                last_epoch = epoch
            ends = following is not None and following[1] != epoch
            lengths = [self.length_of(example) for example in examples] if self.length_of else None
            step = self.sizes.step(number, float(epoch + ends), starts, ends, examples, lengths)
            step.position = after
            yield step


def eval_steps(stream: Any, most: int | None, batch_size: int, sizes: Sizes, first: Digest) -> Iterator[Step]:
    """If `first` is empty, the first batch's digest is noted in it."""
    seeding.reseed(sizes.seed, seeding.EVAL_DRAW)
    examples, batches = islice(stream, most), []
    for index in count():
        seeding.reseed(sizes.seed, seeding.EVAL_DRAW, 1, index)
        if batch := list(islice(examples, batch_size)):
            batches.append(batch)
            if not first:
                first |= digest_of(batch)
        if batches and (len(batches) == sizes.world or not batch):
            yield eval_round(batches, index - len(batches) + bool(batch), sizes.rank)
            batches = []
        if not batch:
            return
