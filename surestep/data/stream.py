"""Steps over a dataset without a length.

Each rank reads the whole stream in its main process and keeps its share of every step; workers collate. So the steps
do not depend on the ranks, the workers or the stream's shards, nothing comes twice, and all ranks see it end together.

Getting back to a place in a stream: by its own state, or by reading its pass again.
"""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset

from .. import seeding
from ..errors import SurestepError
from ..messages import WrappedLogger
from .hashing import Digest, content_hash, digest_of
from .loader import pause_before, set_epoch
from .plan import BatchSizes, Step

log = WrappedLogger(__name__)


Draw = TypeVar("Draw", bound=tuple[Any, ...])  # Its first item is a list of examples.

NOT_REPEATED = (
    "The stream gives other examples than it did before the checkpoint, so the run does not go on as it would have, "
    "and some of a pass may come twice. Seed the stream's shuffling, or give it a state_dict()."
)


def _generators() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2], torch.get_rng_state().numpy().tobytes()


def _parts(stream: Any) -> Iterator[Any]:
    """Of a `datasets` stream."""
    part = getattr(stream, "_ex_iterable", None)
    while part is not None:
        yield part
        part = getattr(part, "ex_iterable", None)


class OwnState:
    """Reads from a stream, and knows whether its state_dict() would bring back the same examples."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        parts = list(_parts(stream))
        self.holds = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        if type(stream).__module__.startswith("datasets.") and not parts:  # A release that keeps its parts elsewhere.
            self.holds = False
        # The state of a `datasets` stream leaves out its shuffle buffer.
        if any("Shuffled" in type(part).__name__ or hasattr(part, "ex_iterables") for part in parts):
            self.holds = False
        # It also maps a batch again that it was in the middle of, and a random map would then draw other numbers.
        self._maps_batches = any(getattr(part, "batched", False) for part in parts)

    def take(self, examples: Iterator[Any], count: int) -> list[Any]:
        before = _generators() if self.holds and self._maps_batches else None
        taken = list(islice(examples, count))
        self.holds = self.holds and (before is None or before == _generators())
        return taken

    def now(self) -> Any:
        return copy.deepcopy(self.stream.state_dict()) if self.holds else None


def begin_at(stream: Any, state: Any, epoch: int) -> None:
    """Without a state, at the start. Older releases of `datasets` would begin every later pass at a loaded one."""
    if state is not None:
        stream.load_state_dict(state)
    elif epoch and getattr(stream, "_starting_state_dict", None):
        stream._starting_state_dict = None


def reopened(stream: Any, draws: Iterator[Draw], missed: int, opening: str) -> tuple[Iterator[Draw], bool]:
    """`draws` of a pass from its start, and whether it begins as it did.

    A stream may count its passes itself, as webdataset's detshuffle does. So the `missed` ones are begun first.
    """
    for _ in range(0 if hasattr(stream, "set_epoch") or hasattr(stream, "__next__") else missed):
        next(iter(stream), None)
    first = list(islice(draws, 1))
    return chain(first, draws), bool(first) and content_hash(first[0][0]) == opening


Position = dict[str, Any]
START: Position = {"epoch": 0, "drawn": 0, "state": None}


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")


def too_short(epoch: int, what: str) -> SurestepError:
    return SurestepError(
        f"Pass {epoch + 1} over the stream gave {what}. Each iter() must start it again. Else lower batch_size or "
        "max_steps, or set drop_last to false."
    )


class StreamPlan:
    """The plan for a stream. Its position is the stream's own state if it has one, else the start of the pass."""

    steps_per_epoch = 0

    def __init__(
        self, stream: Any, length_of: Callable[[Any], int] | None, sizes: BatchSizes, total_steps: int
    ) -> None:
        self.stream = stream
        self.length_of = length_of
        self.sizes = sizes
        self.total_steps = total_steps
        self.pauses = False  # Whether a pause comes before each pass.
        self.passes_begun = 0
        self.watcher: Callable[[list[Any]], bool] | None = None  # It is shown each draw, until it returns False.
        self.first_examples: Digest = {}  # Noted as they pass, since a stream may not bear being read twice.

    def _draws(self, epoch: int, position: Position) -> Iterator[tuple[list[Any], Position]]:
        """To the end of the pass, each step's examples and the position after it."""
        stream, sizes = self.stream, self.sizes
        drawn, state = position["drawn"], position["state"] if position["epoch"] == epoch else None
        self.passes_begun = max(self.passes_begun, epoch + 1)
        set_epoch(stream, sizes.seed, epoch)
        begin_at(stream, state, epoch)
        seeding.reseed(sizes.seed, seeding.DRAW, 0, epoch)
        examples, before, own = iter(stream), drawn, OwnState(stream)
        while True:
            seeding.reseed(sizes.seed, seeding.DRAW, drawn + 1, epoch)
            taken = own.take(examples, sizes.global_batch)
            full = len(taken) == sizes.global_batch
            if self.watcher and not self.watcher(taken):
                self.watcher = None
            if not drawn:
                self.first_examples = digest_of(taken)
            after = {"epoch": epoch, "drawn": drawn + 1, "state": own.now()} if full else {"state": None}
            if full or (taken and not sizes.drop_last):
                drawn += 1
                yield taken, after
            if not full:
                break
        if drawn == before and state is None:
            raise too_short(epoch, f"{len(taken)} examples, fewer than one step of {sizes.global_batch}")

    def _read_again(self, began: tuple[int, int, str], warns: bool) -> Iterator[tuple[list[Any], Position]]:
        epoch, drawn, opening = began
        draws = self._draws(epoch, {"epoch": epoch, "drawn": drawn, "state": None})
        draws, is_repeated = reopened(self.stream, draws, epoch - self.passes_begun, opening)
        if warns and not is_repeated:
            log.warning(NOT_REPEATED)
        return draws

    def steps(self, numbers: Iterable[int], position: Any = None) -> Iterator[Step]:
        position = position or START
        number, numbers = position["drawn"], iter(numbers)
        if (wanted := next(numbers, None)) is None:
            return
        # Of the last pass that had begun: its epoch, the steps before it, and the hash of its first examples.
        began = position.get("began")
        if began and began[0] < position["epoch"]:
            first_examples = self.first_examples
            self._read_again(began, warns=not self.pauses)  # A hook may have changed the stream since.
            self.first_examples = first_examples
        for epoch in count(position["epoch"]):
            starts = position["state"] is None or epoch != position["epoch"]
            if position["state"] is None:
                position = {"epoch": epoch, "drawn": number, "state": None}
            if starts and self.pauses and number + 1 == wanted:
                yield pause_before(wanted, float(epoch), False)
            if began and began[0] == epoch:
                draws = self._read_again(began, warns=epoch > 0)  # The run compares the first pass's itself.
            else:
                draws = self._draws(epoch, position | {"drawn": number})
            # One draw ahead, to know which step ends the pass. The run's last step needs none.
            pairs: Iterator[Any] = pairwise(chain(islice(draws, self.total_steps - number), [None]))
            for (examples, after), following in pairs:
                if starts and position["state"] is None:
                    began = (epoch, number, content_hash(examples))
                number += 1
                ends = following is None and number < self.total_steps
                if after["state"] is not None:
                    position = after
                elif ends and position["state"] is None:
                    position = {"epoch": epoch + 1, "drawn": number, "state": None}
                if number == wanted:  # Else a stream without a state is being read again from the start of its pass.
                    lengths = [self.length_of(example) for example in examples] if self.length_of else None
                    step = self.sizes.step(number, float(epoch + ends), starts, ends, examples, lengths)
                    step.position = position if position["state"] is not None else position | {"began": began}
                    yield step
                    if (wanted := next(numbers, None)) is None:
                        return
                starts = False


def stream_eval_batches(
    stream: Any, most: int | None, batch_size: int, seed: int, first: Digest
) -> Iterator[list[Any]]:
    """If `first` is empty, the first batch's digest is noted in it."""
    seeding.reseed(seed, seeding.EVAL_DRAW)
    examples = islice(stream, most)
    for index in count():
        seeding.reseed(seed, seeding.EVAL_DRAW, 1, index)
        if not (batch := list(islice(examples, batch_size))):
            return
        if not first:
            first |= digest_of(batch)
        yield batch
