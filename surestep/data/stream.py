"""Steps over a dataset without a length.

Each rank reads the whole stream in its main process and keeps its share of every step; workers collate. So the steps
do not depend on the ranks, the workers or the stream's shards, nothing comes twice, and all ranks see it end together.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice, pairwise
from typing import Any

from torch.utils.data import IterableDataset

from .. import seeding
from ..errors import SurestepError
from ..messages import WrappedLogger
from .digest import Digest, content_hash, digest_of
from .epochs import pause_before, set_epoch
from .plan import Sizes, Step
from .stream_state import NOT_REPEATED, OwnState, begin_at, reopened

log = WrappedLogger(__name__)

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

    def __init__(self, stream: Any, length_of: Callable[[Any], int] | None, sizes: Sizes, total_steps: int) -> None:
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


def eval_batches(stream: Any, most: int | None, batch_size: int, seed: int, first: Digest) -> Iterator[list[Any]]:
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
