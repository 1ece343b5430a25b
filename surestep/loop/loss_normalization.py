"""Checks that the loss is normalized in the way that gradient accumulation and evaluation assume.

Both combine the losses of several batches as a weighted mean. A batch's weight should be the number of items that its
loss is the mean of. By default that is its number of labels, and the Trainer's `batch_weight` argument overrides it. If
the weight is right, the loss of a batch equals the weighted mean of the losses of its two halves.

The first evaluation also collates a few batches in halves, and this module compares the losses. On a mismatch it warns,
and tries some common counts, such as the labels that are not 255, to suggest the `batch_weight` that would be right.
"""

import inspect
import math
import pickle
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TypeAlias

import torch
from torch import nn

from .. import seeding
from ..backend import Backend
from ..data.containers import get_fields, is_dataclass_like, map_tensors
from ..data.eval_loader import ProbeBatch
from ..data.pipeline import BatchToDevice
from ..losses.caller import Forward
from ..losses.probing import probing
from ..messages import WrappedLogger
from ..user_types import Batch
from .objective import Objective, weight_for

log = WrappedLogger(__name__)

SplitBatch: TypeAlias = Sequence[ProbeBatch]  # A whole batch, followed by its two halves.
Losses: TypeAlias = dict[str, float]  # The terms of one batch's loss, by key. It is empty for a batch of weight 0.

_SEEDS_FOR_NOISE = 6  # A loss that is the same under this many seeds is taken to be deterministic.
_MAX_CLASS_WEIGHT_CANDIDATES = 20
_IGNORE_LABELS = (255, -1, -100)  # Labels that commonly mean "does not count".
_PADDING_LABELS = (0, 1)  # Token ids that commonly stand for padding.


class LossNormalizationCheck:
    """Compares losses on whole batches with those on their halves.

    All ranks run it together, and on the same batches, because a forward pass may contain collectives. For the same
    reason they all follow rank 0's decisions.
    """

    def __init__(self, backend: Backend, objective: Objective, to_device: BatchToDevice, forward: Forward) -> None:
        self._backend = backend
        self._ranks = backend.ranks
        self._objective = objective
        self._to_device = to_device
        self._forward = forward
        dtypes = {parameter.dtype for parameter in backend.model.parameters()}
        if dtypes & {torch.float16, torch.bfloat16} or backend.config.mixed_precision != "no":
            self._tolerance = 1e-2
        elif backend.ranks.device.type == "cpu":
            self._tolerance = 1e-4
        else:
            self._tolerance = 2e-3  # By default a GPU computes convolutions in TF32, which has 10 bits of precision.

    def run(self, local_batches: Sequence[SplitBatch], eval_loss: float) -> bool:
        """Check the split batches of all ranks, and return whether that has led to a warning."""
        if self._ranks.dp_size > 1:
            local_batches = _copy_for_sending(local_batches)
        batches = [pieces for pieces in chain.from_iterable(self._ranks.gather(local_batches)) if pieces[0].weights]
        model = self._backend.model
        try:
            with probing(model, grad=torch.is_grad_enabled(), restore=[model, self._objective.loss_fn]):
                warning = self._find_problem(batches, eval_loss)
        except Exception as error:  # The check is optional, and a model may refuse a half, such as a single example.
            log.debug(f"The loss could not be tried on halves: {type(error).__name__}: {error}")
            return False
        if warning:
            log.warning(warning)
        return warning is not None

    def _find_problem(self, batches: Sequence[SplitBatch], eval_loss: float) -> str | None:
        """Return a warning for the first loss that is not the weighted mean of its halves', or for a NaN eval loss."""
        all_losses = [[self._compute_losses(piece, seed_index=0) for piece in pieces] for pieces in batches]
        for pieces, losses in zip(batches, all_losses, strict=True):
            whole, *halves = losses
            for key, whole_loss in whole.items():
                weights = [weight_for(half.weights, key) if half.weights else 0.0 for half in pieces[1:]]
                mean = _weighted_mean([half.get(key, 0.0) for half in halves], weights)
                # If the whole batch's loss is NaN, it has no labels or the model has diverged, which says nothing about
                # the weight. If only a half's loss is NaN, that half should have had the weight 0, which is a mismatch.
                can_compare = any(weights) and math.isfinite(whole_loss)
                if not self._follow_rank0(can_compare and not _is_close(whole_loss, mean, self._tolerance)):
                    continue
                if self._follow_rank0(self._is_noisy(pieces, losses, key)):
                    return None
                expression = self._find_weight_expression(batches, all_losses, key)
                return self._mismatch_warning(key, whole_loss, mean, expression, has_other_terms=len(whole) > 1)

        has_finite_batch = any(math.isfinite(sum(whole.values())) for whole, *_ in all_losses)
        if math.isnan(eval_loss) and has_finite_batch:
            return (
                "The eval loss is NaN, though that of some batches is not. If a batch can have nothing to average "
                "over, give a batch_weight that is 0 for it, such as lambda batch: (batch[1] != 255).sum()."
            )
        return None

    def _follow_rank0(self, decision: bool) -> bool:
        """Return rank 0's `decision` on every rank."""
        return self._ranks.gather(decision)[0]

    def _compute_losses(self, piece: ProbeBatch, seed_index: int) -> Losses:
        """Return the terms of the loss on a whole batch or a half. `seed_index` chooses the random draws."""
        if not piece.weights:
            return {}
        seeding.reseed(self._backend.config.seed, seeding.EVAL_FORWARD, 1, seed_index)
        batch = self._to_device(map_tensors(torch.clone, piece.batch))  # A batch_fn or a model may change it in place.
        scalars = self._objective.extract_scalars(self._forward(batch), batch)
        return {key: float(torch.as_tensor(scalars[key]).detach()) for key, _ in self._objective.loss_terms(scalars)}

    def _is_noisy(self, pieces: SplitBatch, first_losses: Sequence[Losses], key: str) -> bool:
        """Return whether the loss changes with the seed, in which case a mismatch proves nothing."""
        is_noisy = False
        # The loops never end early, because all ranks must make the same forward passes.
        for seed_index in range(1, _SEEDS_FOR_NOISE):
            for piece, first in zip(pieces, first_losses, strict=True):
                if first:
                    repeated = self._compute_losses(piece, seed_index)
                    is_noisy |= not _is_close(repeated[key], first[key], self._tolerance / 30)
        return is_noisy

    def _mismatch_warning(
        self, key: str, whole_loss: float, mean: float, expression: str | None, *, has_other_terms: bool
    ) -> str:
        problem = (
            f'A batch\'s "{key}" is {whole_loss:.5g}, but the weighted mean of its two halves is {mean:.5g}. '
            "So eval metrics are not exact, and the gradient depends on how a step is cut into micro-batches. "
        )
        weight = expression or "<what the loss averages over>"
        if has_other_terms:
            weight = f'{{"{key}": {weight}}}'
        argument = f"batch_weight=lambda batch: {weight}"
        if expression:
            ending = ", with the loss's weights on the host." if "class_weights" in expression else "."
            return f"{problem}Give {argument}{ending}"
        if self._to_device.batch_fn:
            problem += "Weights are counted before batch_fn. "
        return (
            f"{problem}If it is a mean, give {argument}, such as (labels != 255).sum() for a void label, or "
            "class_weights[labels].sum(). If it is a sum, divide it. If it couples a batch's examples, as a "
            "contrastive or Dice loss does, no weight makes it exact: keep batch_size and eval_batch_size fixed."
        )

    # Finding the right weight

    def _find_weight_expression(
        self, batches: Sequence[SplitBatch], all_losses: Sequence[Sequence[Losses]], key: str
    ) -> str | None:
        """Return Python code for a weight that makes each batch's loss `key` the mean of its halves', or None."""

        def is_match(expression: str, losses: Sequence[Losses], half_counts: Sequence[Mapping[str, float]]) -> bool:
            whole, *halves = (piece_losses.get(key, 0.0) for piece_losses in losses)
            weights = [counts.get(expression, -1) for counts in half_counts]  # -1 if a half lacks this count.
            return min(weights) >= 0 and _is_close(whole, _weighted_mean(halves, weights), self._tolerance / 3)

        for class_weights in (None, *self._class_weight_candidates()):
            counts = [[_candidate_counts(half.batch, class_weights) for half in pieces[1:]] for pieces in batches]
            for expression in counts[0][0]:  # An expression must fit every half, so the first half's are enough to try.
                pairs = zip(all_losses, counts, strict=True)
                if all(is_match(expression, losses, half_counts) for losses, half_counts in pairs):
                    return expression
        return None

    def _class_weight_candidates(self) -> list[torch.Tensor]:
        """Return the float vectors that the model or the loss refers to, any of which may hold class weights."""
        objects = _list_objects_used_by(self._backend.model, self._objective.loss_fn)
        reachable: list[object] = []
        for value in objects:
            if isinstance(value, nn.Module):
                for module in value.modules():
                    reachable += [*vars(module).values(), *module.buffers(recurse=False)]
        tensors = dict.fromkeys(value for value in reachable + objects if isinstance(value, torch.Tensor))
        vectors = [tensor for tensor in tensors if tensor.ndim == 1 and tensor.is_floating_point()]
        # The last ones are kept, because the loss's own vectors come after the model's.
        return [vector.detach().cpu().double() for vector in vectors[-_MAX_CLASS_WEIGHT_CANDIDATES:]]


def _candidate_counts(batch: Batch, class_weights: torch.Tensor | None) -> dict[str, float]:
    """Return what a loss might average over in `batch`, keyed by the Python code that counts it."""
    if is_dataclass_like(batch):
        parts = {f"batch.{name}": value for name, value in get_fields(batch).items()}
    elif isinstance(batch, Mapping):
        parts = {f'batch["{key}"]': value for key, value in batch.items()}
    elif isinstance(batch, tuple | list):
        parts = {f"batch[{index}]": value for index, value in enumerate(batch)}
    else:
        parts = {"batch": batch}
    counts: dict[str, float] = {}
    for code, value in reversed(parts.items()):  # Labels tend to come last, and the first count that fits is taken.
        if isinstance(value, torch.Tensor) and value.ndim:
            counts |= _tensor_counts(code, value.cpu(), class_weights)
    return counts


def _tensor_counts(code: str, tensor: torch.Tensor, class_weights: torch.Tensor | None) -> dict[str, float]:
    """Return the candidate counts of one tensor, which `code` takes out of the batch."""
    counts = {f"len({code})": len(tensor), f"{code}.numel()": tensor.numel(), f"{code}.sum()": tensor.sum().item()}
    if tensor.is_floating_point():
        counts[f"({code} != 0).sum()"] = (tensor != 0).sum().item()
        counts[f"{code}.isfinite().sum()"] = tensor.isfinite().sum().item()
        return counts

    labels = tensor.long()
    for ignored in _IGNORE_LABELS + _PADDING_LABELS:
        counts[f"({code} != {ignored}).sum()"] = (labels != ignored).sum().item()
        counts[f"({code}[..., 1:] != {ignored}).sum()"] = (labels[..., 1:] != ignored).sum().item()
    if class_weights is not None:
        selections = {code: labels}
        selections |= {f"{code}[{code} != {ignored}]": labels[labels != ignored] for ignored in _IGNORE_LABELS}
        for selection_code, selected in selections.items():
            if ((selected >= 0) & (selected < len(class_weights))).all():
                counts[f"class_weights[{selection_code}].sum()"] = class_weights[selected].sum().item()
    return counts


def _copy_for_sending(batches: Sequence[SplitBatch]) -> Sequence[SplitBatch]:
    """Return a copy of the batches on the host, or an empty list if they cannot be pickled.

    Pickling is tried here, because a failure inside the gather would leave the other ranks waiting.
    """
    try:
        return pickle.loads(pickle.dumps(map_tensors(torch.Tensor.cpu, batches)))
    except (pickle.PicklingError, TypeError, AttributeError):
        return []


def _weighted_mean(losses: Sequence[float], weights: Sequence[float]) -> float:
    """Return the weighted mean, to which a loss of weight 0 adds nothing even if it is NaN."""
    total_weight = sum(weights)
    if not total_weight > 0:
        return math.nan
    return sum(loss * weight for loss, weight in zip(losses, weights, strict=True) if weight) / total_weight


def _is_close(first: float, second: float, tolerance: float) -> bool:
    both_nan = math.isnan(first) and math.isnan(second)
    return both_nan or math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance * 1e-2)


def _list_objects_used_by(model: nn.Module, loss_fn: object) -> list[object]:
    """Return the model, the loss function, and the globals and closure variables that their code refers to."""
    objects = [model, loss_fn]
    for function in (getattr(loss_fn, "forward", loss_fn), type(model).forward):
        if inspect.isfunction(function) or inspect.ismethod(function):
            variables = inspect.getclosurevars(function)
            objects += [*variables.globals.values(), *variables.nonlocals.values()]
    return objects
