"""How a parameter lies in the ranks' files, and reading a checkpoint of any layout one whole tensor at a time.

The files are memory-mapped, so no rank holds more than one parameter's state beyond its own shards. DeepSpeed's own
loader refuses another process count, and its converter loses the no-decay group under ZeRO-3.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .checkpoints import SHARDS, read_state

WEIGHTS = "pytorch_model.bin"


class Span(NamedTuple):
    """A stretch of a flattened parameter inside one of ZeRO's flat tensors, or the rows that FSDP has cut from it."""

    start_in_tensor: int
    start_in_parameter: int
    size: int


@dataclass
class Shard:
    """The part of a trained parameter that this rank updates: all of it, unless ZeRO or FSDP has split it."""

    name: str
    shape: torch.Size  # Of the whole parameter.
    optimizer: int
    slot: int  # Where `tensor` stands among that optimizer's.
    tensor: torch.Tensor  # What the optimizer steps. Under ZeRO it holds other parameters' shards too.
    span: Span | None = None

    @property
    def values(self) -> torch.Tensor:
        return self.within(self.tensor.data)

    def within(self, flat: torch.Tensor) -> torch.Tensor:
        """This shard's place in something that is laid out like `tensor`, such as one of its moments."""
        return flat if self.span is None else flat.view(-1).narrow(0, self.span.start_in_tensor, self.span.size)

    def cut_from(self, whole: torch.Tensor) -> torch.Tensor:
        """This shard's part of something that is shaped like the whole parameter."""
        return whole if self.span is None else whole.reshape(-1).narrow(0, self.span.start_in_parameter, self.span.size)

    def describe(self) -> dict[str, Any]:
        """Its entry in shards.json."""
        place = {"optimizer": self.optimizer, "slot": self.slot, "span": self.span and list(self.span)}
        return {"name": self.name, "shape": list(self.shape), **place}


class _Inert:
    """Stands in for the DeepSpeed objects in its files, so that reading needs no DeepSpeed and runs no code."""

    def __init__(self, *arguments: Any) -> None:
        pass


def load_mapped(path: Path) -> Any:
    names = [
        name for name in torch.serialization.get_unsafe_globals_in_checkpoint(path) if name.startswith("deepspeed.")
    ]
    with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in names]):
        return torch.load(path, "cpu", weights_only=True, mmap=True)


def numbered(folder: Path, kind: str, index: int) -> Path:
    """Accelerate's name for the file of an optimizer or a scheduler."""
    return folder / f"{kind}{f'_{index}' if index else ''}.bin"


def fsdp_file(folder: Path, rank: int) -> Path:
    """It holds a list with an entry for each optimizer: its "state_dict", and its "weights" by slot."""
    return folder / f"fsdp_rank_{rank}.pt"


class SavedTensors(Mapping[str, Any]):
    """A checkpoint's weights by name, and with `moments` its optimizer state."""

    def __init__(self, folder: Path) -> None:
        layout = read_state(folder)["layout"]
        self.folder, self.stage, self.is_fsdp = folder, layout["zero_stage"], layout.get("fsdp", False)
        self.plain = load_mapped(folder / WEIGHTS)
        self.by_rank = json.loads((folder / SHARDS).read_text())
        self.pieces = defaultdict(list)
        for rank, shards in enumerate(self.by_rank):
            for shard in shards:
                if shard["span"] is None or shard["span"][2]:
                    self.pieces[shard["name"]].append({**shard, "file": (rank, shard["optimizer"])})
        self._files: dict[tuple[int, int], tuple[Any, Any]] = {}

    def _read(self, rank: int, optimizer: int) -> tuple[Any, Any]:
        if self.is_fsdp:
            entry = load_mapped(fsdp_file(self.folder, rank))[optimizer]
            return entry["weights"], entry["state_dict"]["state"]
        if not self.stage:
            return None, load_mapped(numbered(self.folder, "optimizer", optimizer))["state"]
        (path,) = self.folder.glob(f"pytorch_model/*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        zero = load_mapped(path)["optimizer_state_dict"]
        if self.stage < 3:
            return zero["single_partition_of_fp32_groups"], zero["base_optimizer_state"]["state"]
        return zero["fp32_flat_groups"], zero["optimizer_state_dict"]["state"]

    def _file(self, key: tuple[int, int]) -> tuple[Any, Any]:
        """The master weights and the state that one rank holds for one optimizer."""
        if key not in self._files:
            self._files[key] = self._read(*key)
        return self._files[key]

    def _joined(self, name: str, flats: Sequence[torch.Tensor]) -> torch.Tensor:
        pieces = self.pieces[name]
        parts = [
            flat.detach().view(-1)[piece["span"][0] :][: piece["span"][2]]
            for piece, flat in zip(pieces, flats, strict=True)
        ]
        return torch.cat(parts).view(pieces[0]["shape"])  # Ranks hold consecutive stretches.

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.plain, *self.pieces]))

    def __len__(self) -> int:
        return len(self.plain.keys() | self.pieces.keys())

    def __contains__(self, name: object) -> bool:
        return name in self.plain or name in self.pieces

    def __getitem__(self, name: str) -> Any:
        if name in self.plain or name not in self.pieces:
            return self.plain[name]
        return self._joined(name, [self._file(piece["file"])[0][piece["slot"]] for piece in self.pieces[name]])

    def moments(self, name: str) -> dict[str, Any]:
        """The optimizer's state for one parameter, as a plain optimizer would hold it."""
        states = [self._file(piece["file"])[1].get(piece["slot"], {}) for piece in self.pieces.get(name, [])]
        if not states or self.pieces[name][0]["span"] is None:
            return states[0] if states else {}
        return {
            key: self._joined(name, [state[key] for state in states])
            if torch.is_tensor(value) and value.ndim
            else value
            for key, value in states[0].items()
        }
