"""Decide which examples each training step takes from a stream: an IterableDataset, or any dataset without a length.

Each rank reads the whole stream in its main process, and keeps its own micro-batches of every step. Loader workers only
collate. So the steps do not depend on the ranks, the workers or the stream's shards, no example comes twice, and all
ranks see the stream end at the same step. One pass over the stream is an epoch.

A resume has two ways to get back to its position in the stream. If the stream has a usable `state_dict()`, that state
is loaded. Otherwise the pass is read again from its start, under the same seeds, and the finished steps are discarded.
Either way, the random generators that the stream keeps for itself first get back the states that they had there.
"""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice, pairwise
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset

from .. import seeding
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..stream_position import GeneratorStates, PassStart, StreamPosition, start_of_pass
from ..user_types import Dataset, Example, StateDict
from .epochs import epoch_marker, set_epoch
from .generators import OwnGenerators
from .hashing import Digest, content_hash, digest_examples
from .plan import BatchSizes, Steps

log = WrappedLogger(__name__)

LengthFn = Callable[[Example], int]
DrawObserver = Callable[[list[Example]], None]  # It is called with each step's examples as they are read.

OTHER_EXAMPLES = (
    "the stream gives different examples than it did before the checkpoint, so some examples of this pass may be seen "
    "twice and others not at all. Seed the stream's shuffling, or give it a state_dict()"
)


def is_stream(dataset: Dataset) -> bool:
    """Whether `dataset` can only be read from start to end, and not by index."""
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")


class _StepExamples(NamedTuple):
    """One step's examples, as they were read from the stream."""

    examples: list[Example]
    position: StreamPosition | None  # The position after them, if the stream has a usable state there.


class StreamPlan:
    """Cuts a stream into steps. Each step that it yields carries the position from which a resume can go on."""

    steps_per_epoch = 0  # 0 means that the length of an epoch is unknown.

    def __init__(self, stream: Dataset, length_fn: LengthFn | None, sizes: BatchSizes, total_steps: int) -> None:
        self.stream = stream
        self.length_fn = length_fn
        self.sizes = sizes
        self.total_steps = total_steps
        self.passes_begun = 0  # The number of passes that this process has begun.
        # The hashes of the first step's examples, by which a resume recognizes the stream. They are taken while that
        # step is read for training, since not every stream can be read twice.
        self.first_examples: Digest = {}
        # A launch sets this if it must fail where it cannot get back to its position. It is the error's text, with
        # "{problem}" in the place of the reason. Otherwise the user has accepted that, and is only told.
        self.refusal = ""

    def set_refusal(self, refusal: str) -> None:
        """Set `refusal`, also for the plans through which a Mix reads its sets."""
        self.refusal = refusal
        if type(self.stream).__module__.startswith("surestep.") and hasattr(self.stream, "refusal"):
            self.stream.refusal = refusal

    def report_lost_position(self, problem: str) -> None:
        """Refuse to go on without getting back to the checkpoint's position, unless the user has accepted that."""
        if self.refusal:
            raise SurestepError(self.refusal.replace("{problem}", problem))
        log.warning(f"The resumed run will differ from an uninterrupted one: {problem}.")

    def steps(self, numbers: Iterable[int], position: StreamPosition | None = None) -> Steps:
        return self.read_steps(numbers, position, self.total_steps)

    def read_steps(
        self,
        numbers: Iterable[int],
        position: StreamPosition | None,
        total_steps: int,
        *,
        with_markers: bool = False,
        observer: DrawObserver | None = None,
    ) -> Steps:
        """Read the stream from `position` on, and yield the steps with these consecutive `numbers`.

        Nothing is read beyond the step `total_steps`. `with_markers` yields an empty step before each pass, at which
        the loop calls on_epoch_start (see epochs.py). stream_position.py explains the keys of `position`.
        """
        numbers = iter(numbers)
        wanted = next(numbers, None)
        if wanted is None:
            return
        position = position or start_of_pass(0, 0)
        number = position["drawn"]  # The last step that was read.
        last_pass = position.get("began")  # (epoch, steps before it, hash of its first examples), or None.
        if last_pass and last_pass[0] < position["epoch"]:
            # The checkpoint is at the end of a pass. Reread that pass's start, to check that the stream is the same.
            # That cannot be told if an epoch hook may have changed it since, or if its own generators have run on.
            first_digest = self.first_examples
            _, starts_as_before = self._reread_pass(last_pass, observer, OwnGenerators({}))
            if not (starts_as_before or with_markers or "generators" in position):
                self.report_lost_position(OTHER_EXAMPLES)
            self.first_examples = first_digest
        OwnGenerators({"stream": self.stream}).set_states(position.get("generators", {}))

        for epoch in count(position["epoch"]):
            state = position["state"] if position["epoch"] == epoch else None
            starts_epoch = state is None
            if starts_epoch and with_markers and number + 1 == wanted:
                yield epoch_marker(wanted, float(epoch))
            generators = OwnGenerators({"stream": self.stream})
            if position["state"] is None:
                position = _with_generators(start_of_pass(epoch, number), generators.get_states())
            if last_pass and last_pass[0] == epoch:
                draws, starts_as_before = self._reread_pass(last_pass, observer, generators)
                if not starts_as_before:
                    self.report_lost_position(OTHER_EXAMPLES)
            else:
                draws = self._read_pass(epoch, number, None if state is None else position, observer, generators)

            # Reading one step ahead shows which step ends the pass. Nothing is read ahead of the run's last step.
            for draw, next_draw in pairwise(chain(islice(draws, total_steps - number), [None])):
                assert draw is not None
                if starts_epoch and position["state"] is None:
                    last_pass = (epoch, number, hash_opening(draw.examples))
                number += 1
                ends_epoch = next_draw is None and number < total_steps
                if draw.position is not None:
                    position = draw.position
                elif ends_epoch and position["state"] is None:
                    position = _with_generators(start_of_pass(epoch + 1, number), generators.get_states())

                if number == wanted:  # An earlier step is read only to get past it.
                    step = self.sizes.make_step(
                        number,
                        epoch=float(epoch + 1 if ends_epoch else epoch),
                        starts_epoch=starts_epoch,
                        ends_epoch=ends_epoch,
                        items=draw.examples,
                        lengths=self.measure(draw.examples),
                    )
                    if position["state"] is None:  # A resume will read the pass again, and compare how it begins.
                        step.stream_position = {**position, "began": last_pass}
                    else:
                        step.stream_position = position
                    yield step
                    wanted = next(numbers, None)
                    if wanted is None:
                        return
                starts_epoch = False

    def measure(self, examples: list[Example]) -> list[int] | None:
        """Return the lengths of `examples`, or None if the user has given no function for them."""
        return [self.length_fn(example) for example in examples] if self.length_fn else None

    def _read_pass(
        self,
        epoch: int,
        steps_before: int,
        position: StreamPosition | None,
        observer: DrawObserver | None,
        generators: OwnGenerators,
    ) -> Iterator[_StepExamples]:
        """Yield each step's examples up to the end of the pass `epoch`, from `position`'s state or from its start."""
        seed = self.sizes.seed
        step_size = self.sizes.global_batch
        self.passes_begun = max(self.passes_begun, epoch + 1)
        set_epoch(self.stream, seed, epoch)
        state = position["state"] if position else None
        seek(self.stream, state, epoch)
        if position:  # `set_epoch` may have seeded them for the start of the pass.
            generators.set_states(position.get("generators", {}))
        seeding.reseed(seed, seeding.DRAW, 0, epoch)
        reader = StreamReader(self.stream)

        for number in count(steps_before + 1):
            seeding.reseed(seed, seeding.DRAW, number, epoch)
            examples = reader.take(step_size)
            if observer:
                observer(examples)
            if number == 1:
                self.first_examples = digest_examples(examples)
            if len(examples) < step_size:
                break
            state_after = reader.get_state()
            if state_after is None:
                yield _StepExamples(examples, None)
            else:
                after: StreamPosition = {"epoch": epoch, "drawn": number, "state": state_after}
                yield _StepExamples(examples, _with_generators(after, generators.get_states()))

        if examples and not self.sizes.drop_last:
            yield _StepExamples(examples, None)
        elif number == steps_before + 1 and state is None:  # The whole pass has not filled one step.
            raise pass_too_short_error(
                epoch, f"{len(examples)} examples, fewer than the {step_size} that one step needs"
            )

    def _reread_pass(
        self, start: PassStart, observer: DrawObserver | None, generators: OwnGenerators
    ) -> tuple[Iterator[_StepExamples], bool]:
        """Begin again a pass that had begun before the checkpoint. The result is that of `reopen_pass`."""
        epoch, steps_before, first_hash = start
        draws = self._read_pass(epoch, steps_before, None, observer, generators)
        return reopen_pass(self.stream, draws, epoch - self.passes_begun, first_hash)


def _with_generators(position: StreamPosition, states: GeneratorStates) -> StreamPosition:
    return {**position, "generators": states} if states else position


def hash_opening(examples: list[Example]) -> str:
    """Return the hash by which a resume recognizes the first examples of a pass, also if their files have moved."""
    return content_hash(digest_examples(examples))


def pass_too_short_error(epoch: int, outcome: str) -> SurestepError:
    """Return the error for a pass that did not fill a single step. `outcome` says what it gave."""
    return SurestepError(
        f"Pass {epoch + 1} over the stream gave {outcome}. Each call of iter() must restart the stream from the "
        "beginning. If it does, lower batch_size or max_steps, or set drop_last to false."
    )


# Getting back to a place in a stream


class StreamReader:
    """Reads one pass over a stream, and tracks whether its `state_dict()` would give the same examples again."""

    def __init__(self, stream: Dataset) -> None:
        self._stream = stream
        self._examples = iter(stream)
        stages = get_hf_stages(stream)
        has_state = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        # The stages are private to `datasets`. If a release keeps them elsewhere, the state is not trusted.
        has_unknown_stages = type(stream).__module__.startswith("datasets.") and not stages
        # The state of a `datasets` stream leaves out its shuffle buffer, which may also be in an interleaved stream.
        may_shuffle = any("Shuffled" in type(stage).__name__ or hasattr(stage, "ex_iterables") for stage in stages)
        self._is_state_usable = has_state and not has_unknown_stages and not may_shuffle
        # After loading its state, a stream with `map(batched=True)` maps the partly consumed batch again. A random map
        # would then draw other numbers, so `take` stops trusting the state once reading has used a random generator.
        self._has_batched_map = any(getattr(stage, "batched", False) for stage in stages)

    def take(self, count: int) -> list[Example]:
        """Return the next `count` examples, or fewer if the pass ends."""
        if not (self._is_state_usable and self._has_batched_map):
            return list(islice(self._examples, count))
        generators_before = _get_generator_states()
        examples = list(islice(self._examples, count))
        self._is_state_usable = _get_generator_states() == generators_before
        return examples

    def read_ahead(self) -> None:
        """Read one example now, under the current seed, and keep it for the next call of `take`."""
        first = self.take(1)
        self._examples = chain(first, self._examples)

    def get_state(self) -> StateDict | None:
        """Return a copy of the stream's state, or None if it has no usable one."""
        return copy.deepcopy(self._stream.state_dict()) if self._is_state_usable else None


def get_hf_stages(stream: Dataset) -> list[object]:
    """Return the stages of a Hugging Face `datasets` stream, such as its maps and shuffles. Other streams have none."""
    stages = []
    stage = getattr(stream, "_ex_iterable", None)
    while stage is not None:
        stages.append(stage)
        stage = getattr(stage, "ex_iterable", None)
    return stages


def _get_generator_states() -> tuple[object, ...]:
    """Return the states of Python's, NumPy's and torch's global generators, in a form that == can compare."""
    numpy_state = np.random.get_state(legacy=False)["state"]
    torch_state = torch.get_rng_state().numpy()
    return random.getstate(), numpy_state["key"].tobytes(), numpy_state["pos"], torch_state.tobytes()


def seek(stream: Dataset, state: StateDict | None, epoch: int) -> None:
    """Make the next iter() of the stream begin at `state`, or without one at the start of the pass."""
    if state is not None:
        stream.load_state_dict(state)
    elif epoch and getattr(stream, "_starting_state_dict", None):
        # A `datasets` stream keeps a loaded state, and would begin there whenever it reads that epoch again, as it
        # does when past steps are replayed, or for a second Trainer.
        stream._starting_state_dict = None


class _HasExamples(Protocol):
    @property
    def examples(self) -> list[Example]: ...


AnyDraw = TypeVar("AnyDraw", bound=_HasExamples)


def reopen_pass(
    stream: Dataset, draws: Iterator[AnyDraw], missed_passes: int, first_hash: str
) -> tuple[Iterator[AnyDraw], bool]:
    """Start `draws`, which yields each step's examples from the beginning of a pass, and check how the pass begins.

    Return an iterator over all the draws, and whether the first one's examples hash to `first_hash`, as they did before
    the checkpoint.

    A stream without `set_epoch` may count its passes itself, as webdataset's detshuffle does. To advance that count,
    one example is first read from each of the `missed_passes` earlier passes that this process has not read. That is
    not done to an iterator, which would lose those examples.
    """
    if not hasattr(stream, "set_epoch") and not hasattr(stream, "__next__"):
        with OwnGenerators({"stream": stream}).preserved():
            for _ in range(missed_passes):
                next(iter(stream), None)
    first = next(draws, None)
    if first is None:
        return draws, False
    # Earlier checkpoints hold the hash of the whole examples.
    return chain([first], draws), first_hash in (hash_opening(first.examples), content_hash(first.examples))
