"""Describes how parameters are sharded over the ranks, and reads a checkpoint of any parallel setup tensor by tensor.

Each rank describes its part of every trained parameter as a `Shard`, and a checkpoint lists these in shards.json.
With that list, `CheckpointTensors` reassembles full tensors from the files of a plain optimizer, of ZeRO or of FSDP.
The files are memory-mapped, so a rank holds at most one parameter's state beyond its own shards.

DeepSpeed's own tools cannot do this. Its loader refuses another number of processes, and its converter loses the
parameter group without weight decay under ZeRO-3.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

import torch

from ..user_types import StateDict
from .checkpoints import FSDP_RANK_FILE, SHARDS_FILE, ZERO_RANK_FILE, read_state

WEIGHTS_FILE = "pytorch_model.bin"


class Span(NamedTuple):
    """A contiguous range of a flattened parameter: its part in one of ZeRO's flat tensors, or its rows under FSDP."""

    start_in_tensor: int  # The offset in the tensor that this rank's optimizer updates.
    start_in_parameter: int  # The offset in the full, flattened parameter.
    size: int


class ShardEntry(TypedDict):
    """A `Shard` as shards.json stores it. That file holds a list of these for each rank."""

    name: str
    shape: list[int]
    optimizer: int
    slot: int
    span: list[int] | None


@dataclass
class Shard:
    """The part of a trained parameter that this rank updates. That is all of it, unless ZeRO or FSDP has split it."""

    name: str
    shape: torch.Size  # The shape of the full parameter.
    optimizer: int  # The index of the optimizer that updates it.
    slot: int  # The index of `tensor` among that optimizer's parameters.
    tensor: torch.Tensor  # The tensor that the optimizer updates. Under ZeRO it holds other parameters' shards too.
    span: Span | None = None  # It is None if `tensor` is the full parameter.

    @property
    def values(self) -> torch.Tensor:
        """A view of this shard's weights."""
        return self.view_in(self.tensor.data)

    def view_in(self, flat: torch.Tensor) -> torch.Tensor:
        """Return a view of this shard's part of something that is laid out like `tensor`, such as an Adam moment."""
        if self.span is None:
            return flat
        return flat.view(-1).narrow(0, self.span.start_in_tensor, self.span.size)

    def cut_from(self, full: torch.Tensor) -> torch.Tensor:
        """Return this shard's part of something that has the shape of the full parameter."""
        if self.span is None:
            return full
        return full.reshape(-1).narrow(0, self.span.start_in_parameter, self.span.size)

    def describe(self) -> ShardEntry:
        """Return this shard's entry in shards.json."""
        return {
            "name": self.name,
            "shape": list(self.shape),
            "optimizer": self.optimizer,
            "slot": self.slot,
            "span": None if self.span is None else list(self.span),
        }


def accelerate_file(folder: Path, stem: str, index: int) -> Path:
    """Return the file in which Accelerate saves the "optimizer" or the "scheduler" with this index."""
    return folder / (f"{stem}_{index}.bin" if index else f"{stem}.bin")


def fsdp_file(folder: Path, rank: int) -> Path:
    """Return a rank's file under FSDP. For each optimizer, it holds the "state_dict" and the "weights" by slot."""
    return folder / FSDP_RANK_FILE.format(rank=rank)


def load_mapped(path: Path) -> Any:
    """Load a torch file memory-mapped, without running code, and without importing DeepSpeed for its objects."""
    unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stubs = [(type("Stub", (_Stub,), {}), name) for name in unsafe_names if name.startswith("deepspeed.")]
    with torch.serialization.safe_globals(list(stubs)):
        return torch.load(path, "cpu", weights_only=True, mmap=True)


class _Stub:
    """Takes the place of a pickled DeepSpeed object, such as its loss scaler."""

    def __init__(self, *arguments: object) -> None:
        pass


class SavedPiece(ShardEntry):
    """A shard in a checkpoint, with the rank that saved it."""

    rank: int


class _OptimizerFile(NamedTuple):
    """What one rank has saved for one optimizer. Both fields are indexed by `Shard.slot`."""

    weights: Sequence[torch.Tensor]  # The fp32 master weights. A plain optimizer's file has none.
    state: dict[int, StateDict]


class CheckpointTensors(Mapping[str, torch.Tensor]):
    """A checkpoint's full weights and buffers, by name. `optimizer_state` gives a parameter's optimizer state."""

    def __init__(self, folder: Path) -> None:
        layout = read_state(folder)["layout"]  # The parallel setup that wrote the checkpoint.
        self.folder = folder
        self._zero_stage = layout["zero_stage"]
        self._is_fsdp = layout.get("fsdp", False)
        # Under ZeRO and FSDP, this file has only the buffers and the frozen weights.
        self.unsharded: StateDict = load_mapped(folder / WEIGHTS_FILE)
        self.entries_by_rank: list[list[ShardEntry]] = json.loads((folder / SHARDS_FILE).read_text())
        self.pieces: dict[str, list[SavedPiece]] = defaultdict(list)  # The non-empty shards of each parameter.
        for rank, entries in enumerate(self.entries_by_rank):
            for entry in entries:
                if entry["span"] is None or Span(*entry["span"]).size:
                    self.pieces[entry["name"]].append(cast(SavedPiece, {**entry, "rank": rank}))
        self._files: dict[tuple[int, int], _OptimizerFile] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.unsharded, *self.pieces]))

    def __len__(self) -> int:
        return len(self.unsharded.keys() | self.pieces.keys())

    def __contains__(self, name: object) -> bool:
        return name in self.unsharded or name in self.pieces

    def __getitem__(self, name: str) -> torch.Tensor:
        if name in self.unsharded or name not in self.pieces:
            return self.unsharded[name]
        return self._concatenate(name, [self._open(piece).weights[piece["slot"]] for piece in self.pieces[name]])

    def optimizer_state(self, name: str) -> StateDict:
        """Return the optimizer state of one parameter, as a plain optimizer would hold it. It may be empty."""
        pieces = self.pieces.get(name)
        if not pieces:
            return {}
        states = [self._open(piece).state.get(piece["slot"], {}) for piece in pieces]
        if pieces[0]["span"] is None:
            return states[0]
        full_state = {}
        for key, value in states[0].items():
            is_sharded = torch.is_tensor(value) and value.ndim > 0  # A scalar, such as a step count, is not.
            full_state[key] = self._concatenate(name, [state[key] for state in states]) if is_sharded else value
        return full_state

    def _concatenate(self, name: str, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Cut each piece of a parameter out of its rank's tensor, and join them. Ranks hold consecutive ranges."""
        pieces = self.pieces[name]
        parts = []
        for piece, tensor in zip(pieces, tensors, strict=True):
            assert piece["span"] is not None
            span = Span(*piece["span"])
            parts.append(tensor.detach().view(-1)[span.start_in_tensor : span.start_in_tensor + span.size])
        return torch.cat(parts).view(pieces[0]["shape"])

    def _open(self, piece: SavedPiece) -> _OptimizerFile:
        key = piece["rank"], piece["optimizer"]
        if key not in self._files:
            self._files[key] = self._read_optimizer_file(*key)
        return self._files[key]

    def _read_optimizer_file(self, rank: int, optimizer: int) -> _OptimizerFile:
        if self._is_fsdp:
            saved = load_mapped(fsdp_file(self.folder, rank))[optimizer]
            return _OptimizerFile(saved["weights"], saved["state_dict"]["state"])
        if not self._zero_stage:
            return _OptimizerFile([], load_mapped(accelerate_file(self.folder, "optimizer", optimizer))["state"])
        (path,) = self.folder.glob(ZERO_RANK_FILE.format(rank=rank))
        saved = load_mapped(path)["optimizer_state_dict"]
        if self._zero_stage < 3:
            return _OptimizerFile(saved["single_partition_of_fp32_groups"], saved["base_optimizer_state"]["state"])
        return _OptimizerFile(saved["fp32_flat_groups"], saved["optimizer_state_dict"]["state"])
