"""Computes the user's loss on a few batches, whole and in two parts, to find what it is the mean of.

The parts are first collated by themselves, as micro-batches are. If no count fits those, the cause may lie before the
model: a random collator, mixup, or padding that the model is not blind to. So the parts are then taken as rows of the
finished batch. If still no count fits, a loss that cannot add up exactly, such as a random one, gets the closest.

The layers are in eval mode, which turns off dropout and BatchNorm's batch statistics. All ranks run the same passes,
because a pass may contain collectives, and so they all follow rank 0's decisions.
"""

import math
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from .. import seeding
from ..backend import Backend
from ..backend.collectives import SyncContext
from ..backend.parameter_guard import ParameterGuard
from ..backend.ranks import is_out_of_memory
from ..data.containers import map_tensors
from ..data.loss_counts import DEFAULT, SUMMED, Count, find_tensors
from ..data.loss_weights import IGNORE_INDEX
from ..data.pipeline import DataPipeline
from ..data.plan import DUMMY, Step
from ..data.probe_batches import (
    MAX_CUT_EXAMPLES,
    ProbeSource,
    choose_boundary,
    copy_batch,
    may_point_at_rows,
    take_rows,
)
from ..losses.reductions import ReductionWatcher
from ..messages import WrappedLogger
from ..user_types import Batch
from .count_search import CountSearch, Cut, Piece, UnseenValue
from .objective import Objective
from .probe_passes import ProbePasses

log = WrappedLogger(__name__)

Result = TypeVar("Result")

_FIRST_CUTS = 3  # So many batches are enough to confirm the expected count.
_ALL_CUTS = 8  # Another count, or a refusal, needs more evidence.
_EXAMPLES_FOR_TERMS = 64  # A loss of named terms gets so many, since a term may apply to few of them.
_MAX_TIE_BREAKS = 4
_FURTHER_DRAWS = 3
# A mixture of experts balances its load over each micro-batch, as BatchNorm normalizes over it. That is by design.
_EXPERTS = re.compile(r"expert|router|(?<![a-z])moe|moe(?![a-z])|(?<![a-z])aux_loss|balanc")


@dataclass(frozen=True)
class Finding:
    """The result of a check."""

    counts: dict[str, Count]  # The count of each term of the loss, by its key.
    problem: str = ""  # If no count fits some term, this sentence says so.
    unchecked: str = ""  # If nothing could be found out, this is the reason.
    gathers: bool = False  # Whether the loss sees the batches of the other ranks.
    differs_from_default: bool = False  # Whether the loader's own weights were seen to be wrong.


class LossCheck:
    """Runs the check, and leaves no trace in the run. All ranks call its methods together."""

    def __init__(self, backend: Backend, pipeline: DataPipeline, objective: Objective, passes: ProbePasses) -> None:
        self._backend = backend
        self._pipeline = pipeline
        self._objective = objective
        self._passes = passes
        self._begin(is_training=True, preferred={})

    def _begin(self, is_training: bool, preferred: Mapping[str, Count]) -> None:
        self._is_training = is_training
        self._preferred = preferred
        to_device = self._pipeline.to_device
        self._has_batch_fn = bool(to_device.batch_fn or (is_training and to_device.train_batch_fn))
        self._head: nn.Module | None = None  # The layer that computes the model's output.
        self._has_run = False
        self._gathers = False
        self._failure = "no batch has a finite loss"

    def run(self, source: ProbeSource, preferred: Mapping[str, Count]) -> Finding | None:
        """Check the loss on batches of `source`, or return None if they cannot be loaded ahead of the run.

        A term keeps its `preferred` count, or else the default one, unless another is better.
        """
        self._begin(source.is_training, preferred)
        if not self._on_all_ranks(self._passes.can_be_undone()):
            return Finding({}, unchecked="the loss reads from an iterator")
        cuts = self._load(source, range(_FIRST_CUTS))
        if cuts is None:
            return None
        cuts = self._run_cuts(cuts)
        cut_count = self._decide(lambda: self._count_needed_cuts(cuts))
        if cut_count > _FIRST_CUTS:
            cuts += self._run_cuts(self._load(source, range(_FIRST_CUTS, cut_count)) or [])
        if self._decide(lambda: bool(cuts) and self._all_fit(cuts)):
            return self._conclude(cuts, is_exact=True)
        has_random_batches = self._decide(lambda: self._has_batch_fn or source.has_random_collator)
        # Rows of a batch keep its padding, and so would hide that the loss is a mean over that too.
        counts_padding = self._decide(
            lambda: any(search.divides_by_padding() for search in self._search(cuts).values())
        )
        if has_random_batches or not counts_padding:
            sliced = self._run_cuts(self._slice([cut.whole for cut in cuts]))
            if self._decide(lambda: len(sliced) > 1 and not self._mistakes_mean_for_sum(sliced, cuts)):
                return self._conclude(sliced, is_exact=True)
        return self._conclude(cuts, is_exact=not has_random_batches)

    def run_on_step(self, step: Step) -> Finding:
        """Check the training loss on rows of the batches of a step that is loaded already."""
        self._begin(is_training=True, preferred={})
        if not self._on_all_ranks(self._passes.can_be_undone()):
            return Finding({}, unchecked="the loss reads from an iterator")
        own = []
        for micro in step.micro_batches[:_ALL_CUTS]:
            size = min(len(micro.items), MAX_CUT_EXAMPLES)
            rows = take_rows(micro.batch, len(micro.items), slice(size))
            loses_rows = size < len(micro.items) and may_point_at_rows(micro.batch, len(micro.items))
            if micro.index != DUMMY and size > 1 and rows is not None and not loses_rows:
                own.append((micro.index, size, map_tensors(lambda tensor: tensor.to("cpu", copy=True), rows)))
        ranks = self._backend.ranks
        batches = sorted(chain(*ranks.gather(_if_picklable(own) if ranks.dp_size > 1 else own)), key=lambda row: row[0])
        wholes = [Piece(size, batch, None) for _, size, batch in (batches * _ALL_CUTS)[:_ALL_CUTS]]
        self._failure = "its batches cannot be split into parts"
        wholes = [whole for index, whole in enumerate(wholes) if self._run_piece(whole, index)]
        return self._conclude(self._run_cuts(self._slice(wholes)), is_exact=True)

    def _decide(self, decide: Callable[[], Result]) -> Result:
        """Return rank 0's result of `decide` on every rank."""
        return self._backend.ranks.on_rank0(decide)

    def _on_all_ranks(self, holds: bool) -> bool:
        return all(self._backend.ranks.gather(holds))

    # Making the batches

    def _load(self, source: ProbeSource, numbers: range) -> list[Cut] | None:
        loaded = source.load_cuts(numbers)
        if not self._on_all_ranks(loaded is not None) or len(set(self._backend.ranks.gather(len(loaded or ())))) > 1:
            return None
        return [Cut(*(Piece(size, batch, None) for size, batch in pieces)) for pieces in loaded or ()]

    def _slice(self, wholes: Sequence[Piece]) -> list[Cut]:
        """Cut batches that have been run into parts, by taking rows of the tensors that the model has got."""
        if not self._on_all_ranks(not all(may_point_at_rows(whole.batch, whole.num_examples) for whole in wholes)):
            return []  # In a part, such indices would be out of range, which a GPU does not recover from.
        cuts = []
        for index, whole in enumerate(wholes):
            size = whole.num_examples
            boundary = choose_boundary(size, index)
            parts = []
            for rows in (slice(0, boundary), slice(boundary, size)):
                loaded = take_rows(whole.loaded, size, rows)
                batch = take_rows(whole.batch, size, rows) if self._has_batch_fn else loaded
                parts.append(Piece(rows.stop - rows.start, loaded, batch))
            if self._on_all_ranks(size > 1 and all(part.batch is not None for part in parts)):
                cuts.append(Cut(whole, *parts))
        return cuts

    def _plant(self, cut: Cut, unseen: UnseenValue) -> Cut | None:
        """Return a copy of `cut` that has the value in its first part, and at the same places in the whole."""
        path, value, fills_part = unseen
        if any(piece.batch is not piece.loaded for piece in cut):
            pieces = [Piece(piece.num_examples, copy_batch(piece.loaded), copy_batch(piece.batch)) for piece in cut]
        else:
            pieces = [Piece(piece.num_examples, copy_batch(piece.loaded), None) for piece in cut]
        try:
            for attribute in ("loaded", "batch") if self._has_batch_fn else ("loaded",):
                whole, first = (find_tensors(getattr(piece, attribute), path)[0] for piece in pieces[:2])
                region = [slice(size) for size in first.shape]
                region[-1] = slice(0 if fills_part else first.shape[-1] // 2, first.shape[-1])
                whole[tuple(region)] = first[tuple(region)] = value
        except (LookupError, AttributeError, TypeError, RuntimeError):
            return None
        return Cut(*pieces)

    # Judging

    def _search(self, cuts: Sequence[Cut]) -> dict[str, CountSearch]:
        """Return a search for each term of the loss that has been finite."""
        backend = self._backend
        dtypes = {parameter.dtype for parameter in backend.model.parameters()}
        if dtypes & {torch.float16, torch.bfloat16} or backend.config.mixed_precision != "no":
            tolerance = 1e-2
        else:  # By default a GPU computes convolutions in TF32, which has 10 bits of precision.
            tolerance = 1e-5 if backend.ranks.device.type == "cpu" else 1e-3
        keys = dict.fromkeys(key for cut in cuts for key in cut.whole.losses)
        searches = {key: CountSearch(cuts, key, self._preferred.get(key, DEFAULT), tolerance) for key in keys}
        return {key: search for key, search in searches.items() if search.cuts}

    def _count_needed_cuts(self, first_cuts: Sequence[Cut]) -> int:
        if any(key != "loss" for cut in first_cuts for key in cut.whole.losses):
            return max(_ALL_CUTS, _EXAMPLES_FOR_TERMS // first_cuts[0].whole.num_examples)
        return _FIRST_CUTS if self._confirms_preferred(first_cuts) else _ALL_CUTS

    def _confirms_preferred(self, cuts: Sequence[Cut]) -> bool:
        searches = self._search(cuts)
        if not cuts:  # More batches would fail in the same way, unless it is only their parts that are too small.
            return not self._has_run
        return bool(searches) and all(
            len(search.cuts) == _FIRST_CUTS
            and search.has_two_parts()
            and self._preferred.get(key, DEFAULT) in search.find_fits()
            for key, search in searches.items()
        )

    def _all_fit(self, cuts: Sequence[Cut]) -> bool:
        return all(search.find_fits() for search in self._search(cuts).values())

    def _mistakes_mean_for_sum(self, sliced: Sequence[Cut], collated: Sequence[Cut]) -> bool:
        """Return whether a term looks like a sum only in rows of a batch, since the collator has done the dividing."""
        searches = self._search(collated)
        return any(
            search.find_fits()[:1] == [SUMMED] and searches[key].errors[SUMMED] > searches[key].errors[DEFAULT]
            for key, search in self._search(sliced).items()
            if key in searches
        )

    def _conclude(self, cuts: Sequence[Cut], is_exact: bool) -> Finding:
        """Choose each term's count. `is_exact` says that the parts hold the very same inputs as the whole."""
        searches = self._search(cuts)
        all_fits = self._decide(lambda: {key: search.find_fits() for key, search in searches.items()})
        if not all_fits:
            return self._decide(lambda: Finding({}, unchecked=self._failure))
        if not all(all_fits.values()) and self._is_random(cuts[0].whole):
            is_exact = False
            if self._decide(lambda: any(not (fits or searches[key].divisors) for key, fits in all_fits.items())):
                self._average_over_draws(cuts)  # Only the losses themselves can tell whether the term is a sum.
                searches = self._search(cuts)
        unseen = self._decide(
            lambda: [item for key, fits in all_fits.items() for item in searches[key].find_unseen_values(fits)]
        )
        for value in list(dict(zip(map(repr, unseen), unseen, strict=True)).values())[:_MAX_TIE_BREAKS]:
            planted = self._plant(max(cuts, key=lambda cut: cut.first.num_examples), value)
            if self._on_all_ranks(planted is not None) and planted is not None and self._run_cuts([planted]):
                for key, search in self._search([*cuts, planted]).items():
                    still_fit = [count for count in search.find_fits() if count in all_fits.get(key, ())]
                    all_fits[key] = still_fit or all_fits.get(key, [])
        return self._decide(lambda: self._choose(searches, all_fits, is_exact))

    def _choose(
        self, searches: Mapping[str, CountSearch], all_fits: Mapping[str, list[Count]], is_exact: bool
    ) -> Finding:
        counts = {}
        problem = ""
        for key, search in searches.items():
            fits = all_fits[key]
            count = fits[0] if fits else None
            if count is not None and DEFAULT in fits and self._is_what_default_counts(count, search.cuts[0].whole):
                count = DEFAULT
            if count is None and _EXPERTS.search(key):
                count = self._preferred.get(key, DEFAULT)
            if count is None and (not is_exact or self._has_layers_that_couple()):
                count = search.find_closest()
            if count is None and not problem:
                problem = _describe_problem(key, search)
            if count is None and self._gathers and search.is_coupled_sum():  # Each rank sums over its own rows.
                count = SUMMED
            counts[key] = count or self._preferred.get(key, DEFAULT)
        differs = any(count != DEFAULT and DEFAULT not in all_fits[key] for key, count in counts.items())
        return Finding(counts, problem, gathers=self._gathers, differs_from_default=differs)

    def _is_what_default_counts(self, count: Count, whole: Piece) -> bool:
        """Return whether `count` is that of the usual labels, which the loader counts anyway."""
        weigher = self._pipeline.batch_loader.weigh
        is_usual = count.kind == "other than" and count.value == IGNORE_INDEX
        return is_usual and (weigher.is_built_in or weigher.count_labels(whole.loaded) is not None)

    def _has_layers_that_couple(self) -> bool:
        """Return whether the model has experts, or BatchNorm that uses batch statistics even in eval mode."""
        return any(
            _EXPERTS.search(f"{name} {type(module).__name__}".lower().replace("balanc", ""))
            or (isinstance(module, _BatchNorm) and module.running_mean is None)
            for name, module in self._backend.model.named_modules()
        )

    def _is_random(self, whole: Piece) -> bool:
        """Return whether the loss of one batch changes with the draws."""
        results = []
        for seed_index in range(4):
            repeated = replace(whole, losses={}, divisors={}, ignored=[])
            self._run_piece(repeated, seed_index, times=1 + seed_index % 2)
            results.append(list(repeated.losses.values()))
        differs = any(
            not math.isclose(first, other, rel_tol=1e-6)
            for losses in results
            for first, other in zip(results[0], losses, strict=False)
            if math.isfinite(first) or math.isfinite(other)
        )
        return self._decide(lambda: differs)

    def _average_over_draws(self, cuts: Sequence[Cut]) -> None:
        """Replace each piece's losses by their means over several seeds."""
        for index, piece in enumerate(chain(*cuts)):
            draws = [replace(piece, losses={}, divisors={}, ignored=[]) for _ in range(_FURTHER_DRAWS)]
            for number, draw in enumerate(draws, 1):
                self._run_piece(draw, seed_index=number * 3 * _ALL_CUTS + index)
            for key in piece.losses:
                values = [draw.losses[key] for draw in (piece, *draws) if key in draw.losses]
                piece.losses[key] = sum(values) / len(values)

    # Running the passes

    def _run_cuts(self, cuts: Sequence[Cut]) -> list[Cut]:
        """Compute the losses of all pieces, and return the cuts in which the model has taken each."""
        return [
            cut for index, cut in enumerate(cuts) if all(piece.losses or self._run_piece(piece, index) for piece in cut)
        ]

    def _run_piece(self, piece: Piece, seed_index: int, times: int = 1) -> bool:
        """Fill in the piece's losses, and return whether that has worked on all ranks.

        The pass is run so many `times`, which advances the generators that the user's objects hold.
        """
        failure = None
        try:
            if not self._has_run:
                self._find_head(piece)
            with self._leaving_no_trace() as guard, self._offsetting_head():
                seeding.reseed(self._backend.config.seed, seeding.FORWARD, 0, seed_index)
                for _ in range(times):
                    self._compute_losses(piece, guard)
        except Exception as error:  # A model may refuse a single example. A real fault will show in the first step.
            if self._backend.shards_model and is_out_of_memory(error):  # The other ranks are waiting for this one.
                error.add_note(
                    "This happened in an extra forward pass that checks how the loss is normalized. Give batch_weight "
                    "to skip the check."
                )
                raise
            if self._passes.enables_grad_after(error):
                return self._run_piece(piece, seed_index, times)
            log.debug(f"The loss normalization check cannot compute a batch's loss: {type(error).__name__}: {error}")
            failure = f"computing it outside of a step raises {type(error).__name__}"
        self._failure = failure or self._failure
        has_worked = self._on_all_ranks(failure is None)
        self._has_run |= has_worked
        if not has_worked:
            piece.losses = {}
        return has_worked

    def _compute_losses(self, piece: Piece, guard: ParameterGuard) -> None:
        backend = self._backend
        objective = self._objective
        if piece.batch is None:
            piece.batch = piece.loaded
            if self._has_batch_fn:
                transformed = self._pipeline.to_device(copy_batch(piece.loaded), for_training=self._is_training)
                piece.batch = map_tensors(lambda item: item.to("cpu"), transformed, leaf_method="to")
        to_device = replace(self._pipeline.to_device, batch_fn=None)
        passes = [(updater.name, updater.loss) for updater in backend.updaters] if self._is_training else [(None, None)]
        gathers_before = SyncContext.gather_calls
        for optimizer, own_loss in passes:
            batch = to_device(copy_batch(piece.batch))
            with ReductionWatcher() as watcher:
                scalars = self._passes.compute_scalars(batch, optimizer, guard)
            for key, _ in objective.loss_terms(scalars, own_loss):
                piece.losses[key] = float(torch.as_tensor(scalars[key]).detach())
                piece.divisors[key] = watcher.get_divisors(piece.losses[key])
            piece.note_ignored(watcher.ignored)
            piece.class_weights = watcher.class_weights or piece.class_weights
        self._gathers |= guard.has_seen_collective or SyncContext.gather_calls > gathers_before
        default_weights = self._pipeline.batch_loader.weigh(piece.loaded, piece.num_examples)
        piece.default_weights = objective.select_weights(default_weights)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[ParameterGuard]:
        guard = ParameterGuard()
        with self._passes.leaving_no_trace(guard):  # This restores the modes too.
            # The flags are set directly, because a module's own `train()` may change its weights.
            roots = (self._backend.model, self._backend.trainable.model.loss_module)
            for module in self._backend.model_with_loss.modules():
                if module not in self._passes.quantized_layers:  # In eval mode these may repack their weights.
                    # A model may compute its loss, or a part of it, only in training.
                    module.training = self._is_training and module in roots
            yield guard

    def _find_head(self, piece: Piece) -> None:
        """Run `piece`, and note the last linear or convolutional layer that it goes through."""
        if self._objective.call_model.may_chunk:  # The output layer does not return the logits then.
            return
        with self._leaving_no_trace() as guard, ExitStack() as stack:
            for module in self._backend.model.modules():
                if isinstance(module, nn.Linear | _ConvNd):
                    stack.enter_context(module.register_forward_hook(lambda layer, *_: setattr(self, "_head", layer)))
            self._compute_losses(Piece(piece.num_examples, piece.loaded, piece.batch), guard)

    @contextmanager
    def _offsetting_head(self) -> Iterator[None]:
        """Add a fixed bias to the model's output. A new model would else give all labels nearly the same loss."""
        with ExitStack() as stack:
            if self._head is not None:
                trailing_dims = len(self._head.kernel_size) if isinstance(self._head, _ConvNd) else 0
                stack.enter_context(self._head.register_forward_hook(partial(_add_offsets, trailing_dims)))
            yield


def _add_offsets(trailing_dims: int, layer: nn.Module, inputs: object, output: Batch) -> Batch:
    if not torch.is_tensor(output) or output.is_nested:
        return output
    offsets = torch.sin(1 + 2.4 * torch.arange(output.shape[-1 - trailing_dims])).to(output)
    return output + offsets.view(-1, *[1] * trailing_dims)


def _describe_problem(key: str, search: CountSearch) -> str:
    whole, first, second = search.cuts[0]
    return (
        f'Cannot tell how the "{key}" is normalized. No weighting by examples, labels or elements gives a batch\'s '
        f"value from the values of its parts: it is {whole.losses[key]:.5g} for {whole.num_examples} examples, but "
        f"{first.losses.get(key, 0):.5g} for {first.num_examples} of them and {second.losses.get(key, 0):.5g} for the "
        f"other {second.num_examples}"
    )


def _if_picklable(values: list[Result]) -> list[Result]:
    """Return `values`, or nothing if they cannot be sent. A failure inside a gather would leave the others waiting."""
    try:
        pickle.dumps(values)
    except (pickle.PicklingError, TypeError, AttributeError):
        return []
    return values
