"""Steps over a dataset without a length.

Each rank reads the whole stream in its main process and keeps its share of every step; workers collate. So the steps
do not depend on the ranks, the workers or the stream's shards, nothing comes twice, and all ranks see it end together.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import chain, count, islice, pairwise
from typing import Any

from torch.utils.data import IterableDataset

from . import seeding
from .errors import SurestepError
from .plan import Sizes, Step, eval_round


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")


def _own_state(stream: Any) -> Any:
    if not (hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")):
        return None
    # The state of a `datasets` stream leaves out its shuffle buffer, and would resume with other examples.
    part = getattr(stream, "_ex_iterable", None)
    while part is not None:
        if "Shuffled" in type(part).__name__ or hasattr(part, "ex_iterables"):
            return None
        part = getattr(part, "ex_iterable", None)
    return copy.deepcopy(stream.state_dict())


class StreamPlan:
    def __init__(self, stream: Any, length_of: Callable[[Any], int] | None, sizes: Sizes) -> None:
        self.stream, self.length_of, self.sizes = stream, length_of, sizes
        # Where a resume starts reading: the stream's own state if it has one, else the start of the pass.
        self.position: dict[str, Any] = {"epoch": 0, "drawn": 0, "state": None}

    def _draws(self) -> Iterator[tuple[int, int, list[Any], dict[str, Any]]]:
        stream, sizes, position = self.stream, self.sizes, self.position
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

    def steps(self, done: int, total: int) -> Iterator[Step]:
        if done >= total:
            return
        last_epoch = self.position["epoch"] if self.position["state"] is not None else -1
        # One draw ahead, to know which step ends a pass. The last step needs none.
        draws = islice(self._draws(), total - self.position["drawn"])
        for (number, epoch, examples, position), following in pairwise(chain(draws, [None])):  # type: ignore[misc]
            if number > done:
                ends = following is not None and following[1] != epoch
                lengths = [self.length_of(example) for example in examples] if self.length_of else None
                step = self.sizes.step(number, float(epoch + ends), epoch != last_epoch, ends, examples, lengths)
                step.position = position
                yield step
            last_epoch = epoch


def eval_steps(stream: Any, most: int | None, batch_size: int, sizes: Sizes) -> Iterator[Step]:
    seeding.reseed(sizes.seed, seeding.EVAL_DRAW)
    examples, batches = islice(stream, most), []
    for index in count():
        seeding.reseed(sizes.seed, seeding.EVAL_DRAW, 1, index)
        if batch := list(islice(examples, batch_size)):
            batches.append(batch)
        if batches and (len(batches) == sizes.world or not batch):
            yield eval_round(batches, index - len(batches) + bool(batch), sizes.rank)
            batches = []
        if not batch:
            return
