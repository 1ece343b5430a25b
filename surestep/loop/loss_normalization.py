"""Tries whether the loss is the mean that its weights say: a batch's loss must be the weighted mean of its halves'."""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import seeding
from ..backend import Backend
from ..data.containers import attributes, has_attributes, map_tensors
from ..data.eval_loader import Piece
from ..data.pipeline import BatchToDevice
from ..messages import WrappedLogger
from .objective import Objective, weight_of
from .probing import restore_attributes, used_by

log = WrappedLogger(__name__)

DRAWS = 6  # A loss that gives the same under so many seeds is not noisy.
VOID_LABELS = (255, -1, -100, 0, 1)


def _tensors_in(batch: Any) -> dict[str, torch.Tensor]:
    """By the code that takes each out of `batch`. Labels tend to come last, so the last comes first."""
    parts = {"batch": batch}
    if has_attributes(batch):
        parts = {f"batch.{name}": value for name, value in attributes(batch).items()}
    elif isinstance(batch, Mapping):
        parts = {f'batch["{key}"]': value for key, value in batch.items()}
    elif isinstance(batch, tuple | list):
        parts = {f"batch[{index}]": value for index, value in enumerate(batch)}
    return {code: value for code, value in reversed(parts.items()) if torch.is_tensor(value) and value.ndim}


def _counts(tensor: torch.Tensor, class_weights: Sequence[torch.Tensor]) -> dict[str, float]:
    """What a loss might average over, by the code that counts it. {} stands for the tensor."""
    counts = {"len({})": len(tensor), "{}.numel()": tensor.numel(), "{}.sum()": tensor.sum().item()}
    if tensor.is_floating_point():
        return counts | {
            "({} != 0).sum()": (tensor != 0).sum().item(),
            "{}.isfinite().sum()": tensor.isfinite().sum().item(),
        }
    labels = tensor.long()
    for void in VOID_LABELS:
        counts[f"({{}} != {void}).sum()"] = (labels != void).sum().item()
        counts[f"({{}}[..., 1:] != {void}).sum()"] = (labels[..., 1:] != void).sum().item()
    for weights in class_weights:
        ways = {"{}": labels} | {f"{{}}[{{}} != {void}]": labels[labels != void] for void in VOID_LABELS[:3]}
        for code, kept in ways.items():
            if ((kept >= 0) & (kept < len(weights))).all():
                counts[f"class_weights[{code}].sum()"] = weights[kept].sum().item()
    return counts


def _to_send(tried: Any) -> Any:
    """Nothing, if a batch cannot be pickled: the other ranks would wait for it."""
    try:
        return pickle.loads(pickle.dumps(map_tensors(torch.Tensor.cpu, tried)))
    except (pickle.PicklingError, TypeError, AttributeError):
        return []


def _mean(losses: Sequence[float], weights: Sequence[float]) -> float:
    total = sum(weights)
    return sum(loss * w for loss, w in zip(losses, weights, strict=True) if w) / total if total > 0 else math.nan


class LossNormalizationCheck:
    """Warns once. All ranks run it together, on the same batches, since a forward pass may hold collectives."""

    def __init__(
        self, backend: Backend, objective: Objective, place: BatchToDevice, forward: Callable[[Any], Any]
    ) -> None:
        self.backend = backend
        self.objective = objective
        self.place = place
        self.forward = forward
        is_16_bits = any(each.dtype in (torch.float16, torch.bfloat16) for each in backend.model.parameters())
        # A GPU's convolutions round to 10 bits by default.
        rounding = 1e-4 if backend.ranks.device.type == "cpu" else 2e-3
        self.tolerance = 1e-2 if is_16_bits or backend.config.mixed_precision != "no" else rounding

    def _losses(self, piece: Piece, draw: int) -> dict[str, float]:
        seeding.reseed(self.backend.config.seed, seeding.EVAL_FORWARD, 1, draw)
        batch = self.place(map_tensors(torch.clone, piece.batch))  # A batch_fn or a model may change it in place.
        scalars = self.objective.scalars(self.forward(batch), batch)
        return {key: float(torch.as_tensor(scalars[key]).detach()) for key, _ in self.objective.terms(scalars)}

    def _is_close(self, one: float, other: float, tolerance: float) -> bool:
        return math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance * 1e-2) or repr(one) == repr(other)

    def run(self, mine: Sequence[Sequence[Piece]], figure: float) -> bool:
        """Each of `mine` is one of this rank's batches, and its halves. Returns whether it has warned."""
        if self.backend.ranks.dp_size > 1:
            mine = _to_send(mine)
        tried = [pieces for theirs in self.backend.ranks.gather(mine) for pieces in theirs]
        try:
            with restore_attributes(used_by(self.backend.model, self.objective.loss_fn)):
                warning = self._find_fault([pieces for pieces in tried if pieces[0].weights], figure)
        except Exception as error:  # Such as a model that takes no batch of one.
            log.debug(f"The loss could not be tried on halves: {type(error).__name__}: {error}")
            return False
        if warning:
            log.warning(warning)
        return bool(warning)

    def _find_fault(self, tried: Sequence[Sequence[Piece]], figure: float) -> str | None:
        losses = [[self._losses(piece, 0) if piece.weights else {} for piece in pieces] for pieces in tried]
        for pieces, (whole, *halves) in zip(tried, losses, strict=True):
            for key in whole:
                weights = [weight_of(piece.weights, key) if piece.weights else 0.0 for piece in pieces[1:]]
                mean = _mean([half.get(key, 0.0) for half in halves], weights)
                # A NaN whole is a void batch or a diverged model. A NaN half of a finite whole is a wrong weight.
                is_off = (
                    any(weights) and math.isfinite(whole[key]) and not self._is_close(whole[key], mean, self.tolerance)
                )
                if self.backend.ranks.gather(is_off)[0]:
                    if self.backend.ranks.gather(self._is_noisy(pieces, [whole, *halves], key))[0]:
                        return None
                    values = [[each.get(key, 0.0) for each in row] for row in losses]
                    return self._worded(key, len(whole) > 1, whole[key], mean, self._right_count(tried, values))
        if math.isnan(figure) and any(math.isfinite(sum(whole.values())) for whole, *_ in losses):
            return (
                "The eval loss is NaN, though that of some batches is not. If a batch can have nothing to average "
                "over, give a batch_weight that is 0 for it, such as lambda batch: (batch[1] != 255).sum()."
            )
        return None

    def _is_noisy(self, pieces: Sequence[Piece], losses: Sequence[Mapping[str, float]], key: str) -> bool:
        again = [
            self._is_close(self._losses(piece, draw)[key], first[key], self.tolerance / 30)
            for draw in range(1, DRAWS)
            for piece, first in zip(pieces, losses, strict=True)
            if first
        ]
        return not all(again)

    def _class_weights(self) -> list[torch.Tensor]:
        used = used_by(self.backend.model, self.objective.loss_fn)
        modules = [part for each in used if isinstance(each, torch.nn.Module) for part in each.modules()]
        near = [each for part in modules for each in (*vars(part).values(), *part.buffers(recurse=False))] + used
        vectors = [each for each in near if torch.is_tensor(each) and each.ndim == 1 and each.is_floating_point()]
        return [each.detach().cpu().double() for each in dict.fromkeys(vectors)][-20:]

    def _right_count(self, tried: Sequence[Sequence[Piece]], values: Sequence[Sequence[float]]) -> str | None:
        """The code of a weight with which every tried batch adds up."""
        for class_weights in ([], *([each] for each in self._class_weights())):
            counts = [
                [
                    {
                        code.replace("{}", part): count
                        for part, tensor in _tensors_in(piece.batch).items()
                        for code, count in _counts(tensor.cpu(), class_weights).items()
                    }
                    for piece in pieces[1:]
                ]
                for pieces in tried
            ]
            for code in counts[0][0]:
                weights = [[half.get(code, -1) for half in halves] for halves in counts]
                if all(
                    min(its_weights) >= 0 and self._is_close(row[0], _mean(row[1:], its_weights), self.tolerance / 3)
                    for row, its_weights in zip(values, weights, strict=True)
                ):
                    return code
        return None

    def _worded(self, key: str, is_one_of_several: bool, whole: float, mean: float, code: str | None) -> str:
        start = (
            f'A batch\'s "{key}" is {whole:.5g}, but the weighted mean of its two halves is {mean:.5g}. '
            "So eval figures are not exact, and the gradient depends on how a step is cut into micro-batches. "
        )
        if self.place.batch_fn and not code:
            start += "Weights are counted before batch_fn. "
        count = code or "<what the loss averages over>"
        line = "batch_weight=lambda batch: " + (f'{{"{key}": {count}}}' if is_one_of_several else count)
        if code:
            return f"{start}Give {line}" + (", with the loss's weights on the host." if "class_w" in code else ".")
        return (
            f"{start}If it is a mean, give {line}, such as (labels != 255).sum() for a void label, or "
            "class_weights[labels].sum(). If it is a sum, divide it. If it couples a batch's examples, as a "
            "contrastive or Dice loss does, no weight makes it exact: keep batch_size and eval_batch_size fixed."
        )
