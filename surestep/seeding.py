"""Seeds every random draw from the run's seed and the draw's position in the run.

The global random number generators are seeded anew before each micro-batch is loaded, before each forward pass and
before each callback's hook. No draw therefore depends on what this process drew earlier. That is why a checkpoint needs
no generator state, and why a micro-batch gets the same dropout masks on whichever rank it runs.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# What a seed is for. These numbers and the arithmetic in `mix` decide every run's result, so they never change.
START = 0  # Building the model.
ORDER = 1  # Shuffling an epoch.
DRAW = 2  # Reading examples from a training stream.
LOAD = 3  # Loading and collating a training micro-batch.
FORWARD = 4  # A training micro-batch's forward pass.
EVAL_DRAW = 5  # Reading examples from an evaluation stream.
EVAL_LOAD = 6  # Loading and collating an evaluation batch.
EVAL_FORWARD = 7  # An evaluation batch's forward pass.
HOOK = 8  # A callback's hook.
EPOCH = 9  # A dataset's `set_epoch`.
MIX = 10  # Interleaving the datasets of a weighted mixture.
WORKER = 11  # The seed that a loader worker's `worker_init_fn` sees.

_LOW_64_BITS = (1 << 64) - 1

# Like the host's generators, a device's generator is global to the process.
_device_generator: torch.Generator | None = None


def set_device_generator(generator: torch.Generator | None) -> None:
    """Seed and preserve this device generator too, from now on.

    A loader worker passes None, because it must not touch a GPU.
    """
    global _device_generator
    _device_generator = generator


def reseed(seed: int, purpose: int, step: int = 0, place: int = 0) -> None:
    """Seed the global generators of Python, NumPy, torch and the device.

    Args:
        seed: The run's seed.
        purpose: One of the constants above.
        step: The number of the step, or another counter that suits the purpose, such as the epoch.
        place: The position within the step, such as the index of a micro-batch.
    """
    mixed = mix(seed, purpose, step, place)
    random.seed(mixed)
    # NumPy and torch use the same algorithm, and torch reads only the low 32 bits. NumPy gets the high ones, so that
    # the two do not draw the same numbers.
    np.random.seed(mixed >> 32)
    # `torch.manual_seed` would seed every kind of device, which takes 25 times as long.
    torch.default_generator.manual_seed(mixed)
    if _device_generator is not None:
        _device_generator.manual_seed(mixed)


def mix(seed: int, *parts: int) -> int:
    """Hash the numbers into one of 64 bits, with the multipliers of SplitMix64."""
    mixed = seed
    for part in parts:
        mixed = (mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9 + part + 1
        mixed = (mixed * 0x94D049BB133111EB) & _LOW_64_BITS
    return mixed ^ (mixed >> 31)


def list_global_generators() -> list[object]:
    """Return the generators that `reseed` seeds."""
    # The functions of `random` and of `numpy.random` are methods of the global generators.
    hosts = [function.__self__ for function in (random.random, np.random.rand)]  # type: ignore[attr-defined]
    return [*hosts, torch.default_generator, _device_generator]


# A generator below is a random.Random, a NumPy Generator or RandomState, or a torch.Generator.


def seed_generator(generator: Any, seed: int) -> None:
    """Seed a generator in place, from a number of up to 64 bits."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(seed >> 32)
        except TypeError:  # It was made around another algorithm than its default one.
            algorithm = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(algorithm(seed).state)
    else:
        generator.seed(seed)


def get_state(generator: Any) -> Any:
    """Return a copy of a generator's state."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    """Give a generator a state that `get_state` has returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def describe_torch_state() -> list[bytes]:
    """Return the states of torch's generators, by which a caller can tell whether some code has drawn from them."""
    generators = filter(None, [torch.default_generator, _device_generator])
    return [generator.get_state().numpy().tobytes() for generator in generators]


def capture() -> Callable[[], None]:
    """Return a function that gives every global generator the state that it has now."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    generators = [torch.default_generator]
    if _device_generator is not None:
        generators.append(_device_generator)
    torch_states = [generator.get_state() for generator in generators]

    def restore() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)

    return restore


@contextmanager
def preserved() -> Iterator[None]:
    """Restore the state of every global generator at the end of the block."""
    restore = capture()
    try:
        yield
    finally:
        restore()
