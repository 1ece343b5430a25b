"""What `--predict` needs of a built-in task.

Work on batches that the ranks share, with the same batches on any number of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import seeding
from ..data.containers import to_device
from ..data.plan import eval_batches
from .readers.records import DataWarnings, EmptyCell, Record
from .readers.source import Source

if TYPE_CHECKING:
    from ..engine import Trainer

Work = Callable[[list[int]], Sequence[Any]]  # From the indices of a batch to a result for each.


def batches_by_length(trainer: "Trainer", lengths: Any) -> list[list[int]]:
    """As eval cuts them."""
    given, sizes = trainer.config.eval_batch_size, trainer.data_pipeline.sizes
    return list(eval_batches(len(lengths), lengths, given or sizes.batch_size, None if given else sizes.budget))


def over_batches(trainer: "Trainer", batches: Sequence[list[int]], work: Work, title: str) -> dict[int, Any]:
    """Each index's first result, on every rank. All ranks call it together, inside `trainer.evaluating()`."""
    ranks, mine = trainer.run.ranks, {}
    with (
        trainer.loggers.console.counting(title, sum(map(len, batches))) as advance,
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        for first in range(0, len(batches), ranks.dp_size):
            seeding.reseed(trainer.config.seed, seeding.EVAL_FORWARD, 0, place := first + ranks.rank)
            if place < len(batches):
                mine[place] = work(batches[place])
            elif trainer.backend.shards_model:  # Every rank must join each forward pass.
                work(batches[first][:1])
            advance(sum(map(len, batches[first : first + ranks.dp_size])))
    results = {place: each for theirs in ranks.gather(mine) for place, each in theirs.items()}
    places = reversed(range(len(batches)))
    return {index: each for place in places for index, each in zip(batches[place], results[place], strict=True)}


def from_outputs(
    trainer: "Trainer",
    examples: Sequence[Any],
    lengths: Any,
    read: Callable[[Any, dict[str, Any]], Sequence[Any]],
    batches: Sequence[list[int]] | None = None,
    title: str = "predict",
) -> dict[int, Any]:
    """What `read(output, batch)` finds for each example, or for those of `batches`."""

    def work(indices: list[int]) -> Sequence[Any]:
        batch = to_device(trainer.data_pipeline.batch_loader.collate_fn([examples[each] for each in indices]), device)
        return read(trainer.eval_runner.forward(batch), batch)

    device = trainer.run.ranks.device
    return over_batches(trainer, batches_by_length(trainer, lengths) if batches is None else batches, work, title)


if TYPE_CHECKING:
    from ..engine import Trainer

CHUNK = 4096  # The records that are held, sorted by length and predicted together.


class Predictor(ABC):
    """A `predict_fn` that reads records with their places, so that its errors can name them."""

    def __init__(self, known: Collection[str]) -> None:
        self.known = known  # The columns by which a file's header is found.
        self.findings = DataWarnings()

    def prepare(self, trainer: "Trainer", source: Source) -> None:  # noqa: B027
        """While the model is as the task built it, before a run's weights are loaded."""

    @abstractmethod
    def look_at(self, record: Record) -> None:
        """Raise EmptyCell if there is nothing to predict."""

    def has_input(self, record: Record) -> bool:
        try:
            self.look_at(record)
        except EmptyCell as empty:
            self.findings.note(record[0], f'"{empty.column}" is empty in some rows, which get no prediction.')
            return False
        return True

    @abstractmethod
    def __call__(self, trainer: "Trainer", records: Sequence[Record]) -> list[dict[str, Any]]:
        """Each record's new columns. All ranks call it together, inside `trainer.evaluating()`."""
