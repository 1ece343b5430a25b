"""Makes the own random generators of a dataset, a collator, a model or a loss as repeatable as the global ones.

Left alone, such a generator is copied into every loader worker and every rank, which then all draw the same numbers,
and a resume starts it again from its first draw. So it is seeded for each micro-batch, like the global generators. Code
that seeds it again before it draws, such as from the example's index, gets the numbers that it asks for.

A stream is read in order, so its generators are left to run on. Their states are saved with its position instead.
"""

import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch

from .. import seeding
from ..snapshot import GENERATORS
from ..stream_position import GeneratorStates
from .attributes import get_instance_dict, is_part_of_data, walk

Result = TypeVar("Result")

_NOTHING_TO_SEED = nullcontext()


class OwnGenerators:
    """The generators that can be reached from `roots`, which are the user's objects by name.

    `exclude` is an object to leave out, such as the dataset that a sampler refers to. Without `enters_libraries`, a
    library's object is searched only if it is a module, a transform or a container.
    """

    def __init__(self, roots: Mapping[str, object], exclude: object = None, enters_libraries: bool = True) -> None:
        self._roots = roots
        self._enters_libraries = enters_libraries
        self._exclude = exclude
        self._self_managed: set[str] = set()  # The paths at which the user's code makes a new generator for each use.
        self._search()

    @property
    def count(self) -> int:
        """The number of generators that have been found."""
        return len(self._by_path)

    def _search(self) -> None:
        """Find the generators, and the places where the user's code may yet make one when it first needs it."""
        self._by_path: dict[str, Any] = {}
        self._watched: list[tuple[dict[Any, Any], Any, object]] = []  # Each is a dict, a key, and its value there.
        self._sizes: list[tuple[dict[str, Any], int]] = []  # The objects' attributes, and how many each had.
        self._streams: dict[str, int] = {}  # For each generator's path, the number that sets its draws apart.
        seen = {id(generator) for generator in seeding.list_global_generators()}
        by_state: dict[str, int] = {}
        for path, owner, key, value in walk(self._roots, self._enters):
            attributes = get_instance_dict(value)
            if attributes is not None:
                self._sizes.append((attributes, len(attributes)))
            is_generator = _is_generator(value)
            if path in self._self_managed or not (is_generator or value is None):
                continue
            holder = owner if type(owner) is dict else get_instance_dict(owner)
            if holder is not None and holder.get(key) is value:
                self._watched.append((holder, key, value))
            if is_generator and id(value) not in seen:
                seen.add(id(value))
                self._by_path[path] = value
                # Generators that were seeded alike, as for an image and its mask, must go on drawing alike.
                self._streams[path] = by_state.setdefault(repr(_export_state(value)), zlib.crc32(path.encode()))

    def _enters(self, value: object) -> bool:
        return value is not self._exclude and (self._enters_libraries or is_part_of_data(value))

    def call_seeded(self, function: Callable[[], Result], seed: int, purpose: int, step: int, place: int) -> Result:
        """Call `function` with the global generators and these ones seeded. See `seeding.reseed` for the arguments.

        If it makes a generator on first use, as transformers' collators do, it is called again with that one seeded.
        """
        for is_repeat in (False, True):
            seeding.reseed(seed, purpose, step, place)
            with self.seeded(seed, purpose, step, place):
                result = function()
            if not self._has_changed():
                break
            known = self._by_path
            self._search()
            new_paths = {path for path, generator in self._by_path.items() if known.get(path) is not generator}
            if not new_paths:
                break
            if is_repeat:
                self._self_managed |= new_paths
                self._search()
        return result

    def _has_changed(self) -> bool:
        for attributes, size in self._sizes:
            if len(attributes) != size:
                return True
        return any(holder.get(key) is not value for holder, key, value in self._watched)

    def seed(self, seed: int, purpose: int, step: int = 0, place: int = 0) -> None:
        """Seed these generators, each differently from the global ones."""
        for path, generator in self._by_path.items():
            seeding.seed_generator(generator, seeding.mix(seed, purpose, step, place, self._streams[path]))

    def seeded(self, seed: int, purpose: int, step: int, place: int) -> AbstractContextManager[None]:
        """Seed these generators for a block. Other code may share them, so they get their states back afterwards."""
        return self._seeded(seed, purpose, step, place) if self._by_path else _NOTHING_TO_SEED

    @contextmanager
    def _seeded(self, seed: int, purpose: int, step: int, place: int) -> Iterator[None]:
        with self.preserved():
            self.seed(seed, purpose, step, place)
            yield

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Restore the generators' states at the end of the block."""
        states = [(generator, seeding.get_state(generator)) for generator in self._by_path.values()]
        try:
            yield
        finally:
            for generator, state in states:
                seeding.set_state(generator, state)

    def get_states(self) -> GeneratorStates:
        """Return the generators' states as plain values, which a checkpoint can hold."""
        if self._has_changed():
            self._search()
        return {path: _export_state(generator) for path, generator in self._by_path.items()}

    def set_states(self, states: GeneratorStates) -> None:
        """Take back a result of `get_states`, for each generator that is still of the same kind."""
        for path, generator in self._by_path.items():
            kind, state = states.get(path, ("", None))
            if kind == _describe_kind(generator):
                if isinstance(generator, torch.Generator):
                    state = torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
                seeding.set_state(generator, state)


def _is_generator(value: object) -> bool:
    kind = type(value)
    if not issubclass(kind, GENERATORS) or issubclass(kind, random.SystemRandom):
        return False
    is_on_device = isinstance(value, torch.Generator) and value.device.type != "cpu"
    return not (is_on_device and torch.utils.data.get_worker_info())  # A worker must not touch the GPU.


def _describe_kind(generator: object) -> str:
    if isinstance(generator, torch.Generator):
        return generator.device.type
    return type(getattr(generator, "bit_generator", generator)).__name__


def _export_state(generator: object) -> tuple[str, Any]:
    """Return the generator's kind, and its state without arrays or tensors."""
    state = seeding.get_state(generator)
    plain = state.numpy().tobytes().hex() if isinstance(state, torch.Tensor) else _without_arrays(state)
    return _describe_kind(generator), plain


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
