"""A language model's batches: blocks of running text, packed rows, padding and the loss."""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...callbacks import Callback
from ...data.batches import IGNORED
from ...data.containers import to_device
from ...errors import SurestepError
from ...losses.hf_caller import FLAT, PLACES
from ...losses.packing import flash_limits, flat_row
from .datasets import TokenDataset
from .token_cache import Encoded, TokenCache, within

if TYPE_CHECKING:
    from ...engine import Trainer


class Blocks:
    """Block i reads `length` tokens and predicts each one's successor, so a pass predicts every token but the first.

    With `jitter`, a block starts at a random place within its stretch, so that epochs do not repeat the same cuts.
    """

    def __init__(self, store: TokenCache, start: int, stop: int, length: int, jitter: bool) -> None:
        self.store, self.start, self.stop, self.length, self.jitter = store, start, stop, length, jitter
        self.lengths: np.ndarray | None = None
        self.fingerprint = f"{store.fingerprint}[{start}:{stop}]/{length}"
        self.counts = {"examples": len(self), "tokens": stop - start, "labels": stop - start - 1}

    def __len__(self) -> int:
        return math.ceil(max(0, self.stop - self.start - 1) / self.length)

    def __getitem__(self, index: int) -> Encoded:
        first = self.start + index * self.length
        if self.jitter:
            first = max(self.start, min(first + np.random.randint(self.length), self.stop - self.length - 1))
        window = slice(first, min(self.stop, first + self.length + 1))
        origin = partial(self.store.place_of_tokens, window)
        return Encoded(self.store.ids[window], self.store.marks[window], origin=origin)


def pack(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Group whole examples into rows of at most `room` tokens: longest first, each into the fullest row that fits."""
    rows: list[list[int]] = []
    free: list[tuple[int, int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if (at := bisect_left(free, (lengths[index], 0))) == len(free):
            rows.append([])
        left, row = free.pop(at) if at < len(free) else (room, len(rows) - 1)
        rows[row].append(index)
        if left > lengths[index]:
            insort(free, (left - lengths[index], row))
    return rows


class Packed:
    def __init__(self, examples: TokenDataset, room: int) -> None:
        self.examples, self.rows = examples, pack(examples.lengths.tolist(), room)
        self.lengths = [int(examples.lengths[row].sum()) for row in self.rows]
        self.fingerprint = f"{examples.fingerprint}/{room}"
        self.store = examples.store

    @property
    def counts(self) -> dict[str, int]:
        return {**self.examples.counts, "packed rows": len(self.rows)}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> list[Encoded]:
        return [self.examples[each] for each in self.rows[index]]


def input_length(row: Encoded | list[Encoded]) -> int:
    return sum(map(input_length, row)) if isinstance(row, list) else max(1, len(row.ids) - 1)


def arrange_rows(examples: list[Encoded], length: int, packing: bool) -> list[Any]:
    """What `Blocks` and `Packed` do, for one buffer of a stream."""
    if examples and examples[0].label < 0:
        ids = np.concatenate([piece.ids for piece in examples])
        starts = [0, *accumulate(len(piece.ids) for piece in examples)]

        def block(start: int) -> Encoded:
            window, piece = ids[start : start + length + 1], bisect_right(starts, start) - 1
            origin = partial(within, examples[piece].origin, ids[starts[piece] : start], window)
            return Encoded(window, np.ones(len(window), bool), origin=origin)

        return list(map(block, range(0, len(ids) - 1, length)))
    if packing:
        return [[examples[index] for index in row] for row in pack([input_length(each) for each in examples], length)]
    return examples


def _any_packed(rows: list[Any]) -> bool:
    """In a mix, packed rows lie beside blocks of running text."""
    return any(isinstance(row, list) for row in rows)


def _examples_in(rows: list[Any]) -> list[Encoded]:
    return [example for row in rows for example in (row if isinstance(row, list) else [row])]


def collate(rows: list[Any]) -> dict[str, Any]:
    """Pad on the right. No token attends to later ones, so no mask is needed.

    Labels come from the marks and never from token ids, so an end token that is also the padding is still trained on.
    In a packed row the positions restart with each example, from which transformers builds its mask.
    """
    shape = len(rows), max(map(input_length, rows))
    inputs, positions, targets = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
    for index, row in enumerate(rows):
        at = 0
        for example in row if isinstance(row, list) else [row]:
            size = len(example.ids) - 1
            inputs[index, at : at + size] = example.ids[:-1]
            targets[index, at : at + size] = np.where(example.marks[1:], example.ids[1:], IGNORED)
            positions[index, at : at + size] = np.arange(size)
            at += size
    batch = {"input_ids": torch.from_numpy(inputs), "shift_labels": torch.from_numpy(targets), "use_cache": False}
    if _any_packed(rows):
        batch["position_ids"] = torch.from_numpy(positions)
    if len(labelled := np.flatnonzero(targets != IGNORED)) < targets.size:
        batch[PLACES] = torch.from_numpy(labelled)
    if not _any_packed(rows) and min(sizes := list(map(input_length, rows))) < shape[1]:
        batch[FLAT] = flat_row(inputs, targets, sizes)
    return batch


def collate_in_one_row(rows: list[Any]) -> dict[str, Any]:
    """For flash attention, which keeps packed examples apart only in a batch of one row, and needs no padding."""
    examples = _examples_in(rows)
    examples = [example for example in examples if len(example.ids) > 1] or examples[:1]
    sizes = [input_length(example) for example in examples]
    return collate([examples]) | flash_limits(torch.tensor([0, *accumulate(sizes)], dtype=torch.int32), max(sizes))


def collate_for_routers(rows: list[Any], most: int) -> dict[str, Any]:
    """The routers' loss is over every token that is read: the last one too, and no padding.

    A mask would hide from transformers that a row is packed, so packed rows are joined into one that has no padding.
    """

    def read_whole(example: Encoded) -> Encoded:
        is_full = len(example.ids) > most
        return example if is_full else Encoded(np.append(example.ids, 0), np.append(example.marks, 0))

    if _any_packed(rows):
        return collate([list(map(read_whole, _examples_in(rows)))])
    examples = list(map(read_whole, rows))
    lengths = torch.tensor([input_length(example) for example in examples])
    return collate(examples) | {"attention_mask": (torch.arange(int(lengths.max())) < lengths[:, None]).long()}


class CheckPacking(Callback):
    """Not every architecture keeps packed examples apart, and none says so. So this one is tried."""

    def on_train_start(self, trainer: "Trainer") -> None:
        def second_example(first: int) -> torch.Tensor:
            row = [Encoded(np.array(ids), np.ones(4)) for ids in ([first] * 4, [1, 2, 1, 2])]
            batch = to_device(trainer.data_pipeline.batch_loader.collate_fn([row, row]), trainer.run.ranks.device)
            del batch["shift_labels"]
            logits = trainer.eval_runner.forward(batch).logits
            return logits.reshape(4, -1, logits.shape[-1])[1::2].float()

        with trainer.evaluating(), torch.compiler.set_stance("force_eager"):
            one, other = second_example(1), second_example(2)
        if (one - other).abs().max() > 1e-4 * one.std():
            raise SurestepError(
                f"{type(trainer.model).__name__} lets packed examples attend to each other. Set packing to false and "
                'group_by_length to true, or try model_kwargs {attn_implementation: "sdpa"}.'
            )
