"""Calls a transformers model so that its output has the loss, and no logits.

Takes a transformers model's output layer out of its forward pass, and puts the loss into its output.

The hooks do nothing outside `asking`, so a model that is called in any other way still returns its logits.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from .. import seeding
from ..backend.model import eval_mode
from ..config import Config
from ..data.batches import IGNORED, shifts_labels
from ..errors import SurestepError
from ..messages import WrappedLogger, some
from .caller import ModelCaller
from .chunked import (
    OF_LOGITS,
    OF_THE_LOSS,
    Form,
    autocast_dtype,
    head_losses,
    language_model_in,
    over_labels,
    own_code_in,
    settings_of,
)
from .packing import Flat, way_to_join
from .probe import FAILURES, Forward, Unfit, added_bias, compare, form_of, in_fp32, keeps_examples_apart, trial_inputs

log = WrappedLogger(__name__)


@dataclass(frozen=True)
class LossRequest:
    labels: torch.Tensor  # Shifted already.
    places: torch.Tensor | None  # Of the flat labels that are not -100.
    reduction: str
    form: Form
    is_chunked: bool
    selects: bool = False  # On the plain way: the output layer is given only the `places`.
    in_flat_row: torch.Tensor | None = None  # Where the `places` lie, if the model is given its rows as one.


# torch.compile takes the size of whatever it reaches through a module or its hooks as fixed, and would compile again
# for each number of labels. A global's size may vary.
_request: LossRequest | None = None
_selected: torch.Tensor | None = None
_taken: list[tuple[torch.Tensor, torch.dtype | None]] | None = None  # The output layer's input, and autocast's type.


def _before_the_head(head: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    hidden = arguments[0] if arguments else None
    if _taken is not None and hidden is not None:
        _taken.append((hidden, autocast_dtype(hidden.device)))
        return hidden[:1, :1].detach(), *arguments[1:]  # The rest of the forward pass needs something to work on.
    if _selected is not None and hidden is not None:
        return hidden.flatten(0, 1)[_selected][None], *arguments[1:]
    return arguments


def _from_logits(logits: torch.Tensor, request: LossRequest) -> torch.Tensor:
    def losses_of(rows: torch.Tensor, labels: torch.Tensor, may_ignore: bool) -> torch.Tensor:
        losses = request.form.losses(rows, labels)
        return losses if request.reduction == "none" else losses.sum()

    return over_labels(losses_of, logits, request.labels, request.places, request.reduction)


def _in_chunks(model: Any, taken: list[Any], request: LossRequest) -> torch.Tensor:
    is_flat = request.in_flat_row is not None
    if len(taken) != 1 or not (is_flat or taken[0][0].shape[:-1] == request.labels.shape):
        raise SurestepError(
            f"The labels have the shape {list(request.labels.shape)}, but the output layer was given "
            f"{[list(hidden.shape) for hidden, _ in taken]}. Give a label for each token, or set chunked_loss to false."
        )
    ((hidden, dtype),) = taken
    hidden = hidden[:, request.in_flat_row] if is_flat else hidden
    head, is_summed = model.get_output_embeddings(), request.reduction != "none"
    losses_of = partial(head_losses, head, request.form, is_summed)
    with torch.autocast(hidden.device.type, dtype) if dtype else nullcontext():
        return over_labels(losses_of, hidden, request.labels, request.places, request.reduction)


@torch.compiler.disable
def _after_the_model(model: Any, arguments: Any, output: Any) -> Any:
    """Inside the model's call, where DDP, FSDP and ZeRO see the loss as one of its results."""
    global _request, _selected, _taken
    request, taken = _request, _taken
    _request = _selected = _taken = None
    if request is None:
        return output
    if taken is None:
        return type(output)(**{**output, "loss": _from_logits(output.logits, request)})
    return type(output)(**{**output, "loss": _in_chunks(model, taken, request), "logits": None})


def attach(model: Any) -> None:
    if _after_the_model not in model._forward_hooks.values():  # An earlier Trainer may have left them.
        model.register_forward_hook(_after_the_model)
    head = model.get_output_embeddings()
    if head is not None and _before_the_head not in head._forward_pre_hooks.values():
        head.register_forward_pre_hook(_before_the_head)


@contextmanager
def asking(request: LossRequest) -> Iterator[None]:
    """Around one call of the model."""
    global _request, _selected, _taken
    _request = request
    _taken = [] if request.is_chunked else None
    _selected = request.places if request.selects else None
    try:
        yield
    finally:
        _request = _selected = _taken = None


TARGETS, PLACES, FLAT = "shift_labels", "labelled", "flat_row"
# What a batch may hold beside its labels. Any other key may change the model's loss.
UNDERSTOOD = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "use_cache"),
    *("decoder_input_ids", "decoder_attention_mask", "labels"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
}


class TokenLoss:
    """A built-in task's loss_fn. It finds the cross-entropy of the batch's `shift_labels` in `output.loss`."""

    reduction = "mean"  # Or "none", for each token's.

    def __init__(self, smoothing: float = 0.0, may_join_rows: bool = False) -> None:
        self.smoothing = smoothing
        self.may_join_rows = may_join_rows  # Whether a batch with padding brings its flat row.

    def __call__(self, output: Any, batch: dict[str, Any]) -> Any:
        return output.loss


def _mark_sizes_as_varying(inputs: list[Any]) -> None:
    """That spares torch.compile a first graph for fixed ones. Without this private call, it finds out itself."""
    if mark := getattr(torch._dynamo, "maybe_mark_dynamic", None):
        for tensor in filter(torch.is_tensor, inputs):
            for dimension in range(tensor.ndim):
                mark(tensor, dimension)


class _ChunkingCaller(ModelCaller):
    """Owns what the trial has found. Until then, and where it fails, the loss is computed the plain way."""

    watched = OF_LOGITS

    def __init__(self, model: Any, loss: TokenLoss | None, config: Config) -> None:
        super().__init__(model, loss is not None)
        self.model, self.loss, self.config = model, loss or TokenLoss(), config
        self.form: Form | None = None
        self.needs_trial = config.chunked_loss is not False
        self._keeps_logits = False
        self._tried_with: dict[str, Any] = {}
        self._said: set[str] = set()
        self._is_compiled = bool(config.compile) or os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"
        self._shifts = shifts_labels(model)
        attach(model)

    @contextmanager
    def keeping_logits(self) -> Iterator[None]:
        before, self._keeps_logits = self._keeps_logits, True
        try:
            yield
        finally:
            self._keeps_logits = before

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message, on_rank0=False)

    def _is_chunked(self) -> bool:
        """It keeps no memory of earlier steps, so a resumed run goes the same way."""
        if self.form is None or self._keeps_logits:
            return False
        now, then = settings_of(self.model, self.watched), self._tried_with
        if changed := sorted(name for name in now | then if now.get(name) != then.get(name)):
            self._warn_once(
                f"The model's {changed[0].strip('_')} has changed since the start. For as long as it differs, the loss "
                "is computed the plain way, from all logits."
            )
        return not changed

    def _request(self, labels: torch.Tensor, places: torch.Tensor | None) -> LossRequest:
        if self.form is None or not self._is_chunked():
            selects = places is not None and not self._keeps_logits and self._shifts
            return LossRequest(labels, places, self.loss.reduction, Form(smoothing=self.loss.smoothing), False, selects)
        form = replace(self.form, added=added_bias(self.model))
        return LossRequest(labels, places, self.loss.reduction, form, True)

    def _try(self, forward: Forward, inputs: dict[str, Any], labels: torch.Tensor) -> None:
        """Sets `form`, or raises Unfit."""
        raise NotImplementedError

    def try_out(self, forward: Forward, device: torch.device) -> str | None:
        self.form, self._tried_with = None, settings_of(self.model, self.watched)
        try:
            with seeding.preserved(), torch.no_grad(), eval_mode(self.model), torch.compiler.set_stance("force_eager"):
                self._try(forward, *trial_inputs(self.model, device))
        except (Unfit, *FAILURES) as error:
            self.form = None
            is_unfit = isinstance(error, Unfit)
            return str(error) if is_unfit else f"it fails on a trial of token ids ({type(error).__name__}: {error})"
        return None

    def settle(self, objections: list[str | None], eval_reads_logits: bool) -> None:
        if reason := next(filter(None, objections), None):
            self.form = None
            say = log.warning if self.config.chunked_loss else log.info
            say(f"The model's loss is computed the plain way, from all its logits: {reason}.")
        elif eval_reads_logits:
            log.info("The loss is computed in chunks. Eval holds all logits, since the metrics may read them.")


class ForTasks(_ChunkingCaller):
    """The model is never given labels. The loss is the cross-entropy of its logits, and nothing else."""

    _join: Callable[[Flat], dict[str, Any]] | None = None

    def __call__(self, module: Callable[..., Any], inputs: Any, optimizer: str | None = None) -> Any:
        rest = {key: inputs[key] for key in inputs if key not in (TARGETS, PLACES, FLAT)}
        if TARGETS not in inputs:
            return super().__call__(module, rest)
        request = self._request(inputs[TARGETS], inputs.get(PLACES))
        if self._join and request.is_chunked and (flat := inputs.get(FLAT)):
            rest |= {"input_ids": flat.input_ids, "position_ids": flat.position_ids, **self._join(flat)}
            request = replace(request, in_flat_row=flat.labelled)
        if self._is_compiled and PLACES in inputs:
            _mark_sizes_as_varying([inputs[PLACES], *rest.values()])
        with asking(request):
            return super().__call__(module, rest)

    def _try(self, forward: Forward, inputs: dict[str, Any], labels: torch.Tensor) -> None:
        if not self._shifts:
            inputs["decoder_input_ids"] = inputs["input_ids"]
        self.form = form_of(self.model, forward, inputs, self.loss.smoothing)
        output, is_half = in_fp32(self.model, forward, inputs)
        own = Form(smoothing=self.loss.smoothing).losses(output.logits.flatten(0, 1), labels.flatten())
        ours, count = forward({**inputs, TARGETS: labels}).loss, (labels != IGNORED).sum()
        ours = ours.sum() / count if ours.ndim else ours
        compare(ours, own.sum() / count, "the one in chunks", 2e-2 if is_half else 1e-3)
        if self.loss.may_join_rows:
            self._join = way_to_join(self.model, labels.device, self._is_compiled)
        if self._join and not keeps_examples_apart(self.model, forward, self._join, inputs["input_ids"]):
            log.debug("The model mixes up the examples of one row, so batches are padded.")
            self._join = None

    def settle(self, objections: list[str | None], eval_reads_logits: bool) -> None:
        super().settle(objections, eval_reads_logits)
        self.joins_rows = self._join is not None and self.form is not None


class ForLabels(_ChunkingCaller):
    """A user's model that computes its own loss from `labels`. The plain way is to let it."""

    watched = OF_THE_LOSS

    def __init__(self, model: Any, config: Config) -> None:
        self._own_code = own_code_in(model)  # Before Accelerate wraps its forward.
        super().__init__(model, None, config)

    def _decoder_inputs(self, labels: torch.Tensor) -> torch.Tensor:
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            return self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        shifted = F.pad(labels[..., :-1], (1, 0), value=self.model.config.decoder_start_token_id)
        return shifted.masked_fill(shifted == IGNORED, self.model.config.pad_token_id)

    def _apart(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], torch.Tensor]:
        """What the model is given, and the label of each of its positions."""
        labels, rest = inputs["labels"], {key: inputs[key] for key in inputs if key != "labels"}
        if not self.model.config.is_encoder_decoder:
            return rest, F.pad(labels[..., 1:], (0, 1), value=IGNORED)
        if rest.get("decoder_input_ids") is None:
            rest["decoder_input_ids"] = self._decoder_inputs(labels)
        return {**rest, "use_cache": False}, labels

    def _is_understood(self, inputs: Any) -> bool:
        others = sorted(map(str, inputs.keys() - UNDERSTOOD)) if isinstance(inputs, Mapping) else ["no keys"]
        if others:
            self._warn_once(
                f"chunked_loss is true, but a batch has {some(others)}, which may change the model's loss. Such "
                "batches are computed the plain way, from all their logits."
            )
        return not others and inputs.get("labels") is not None

    def __call__(self, module: Callable[..., Any], inputs: Any, optimizer: str | None = None) -> Any:
        if not self._is_chunked() or not self._is_understood(inputs):
            return super().__call__(module, inputs, optimizer)
        rest, labels = self._apart(inputs)
        with asking(self._request(labels, None)):
            return super().__call__(module, rest, optimizer)

    def _try(self, forward: Forward, inputs: dict[str, Any], labels: torch.Tensor) -> None:
        if self._own_code:
            raise Unfit(f"{self._own_code}. Such code can call surestep.chunked_cross_entropy itself")
        batch = {**inputs, "labels": labels}
        inputs, targets = self._apart(batch)
        form = form_of(self.model, forward, inputs, 0.0)
        # A term may be added only in training. The model's parts stay without dropout.
        language_model_in(self.model).training = True
        output, is_half = in_fp32(self.model, forward, batch)
        plain = F.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten())
        compare(plain, output.get("loss"), "the cross-entropy of its logits", 2e-6)
        self.form = form
        compare(forward(batch).loss, plain, "the one in chunks", 2e-2 if is_half else 1e-3)


def caller_for(model: Any, loss_fn: Any, config: Config) -> ModelCaller:
    if isinstance(loss_fn, TokenLoss):
        return ForTasks(model, loss_fn, config)
    if not config.chunked_loss:
        return ModelCaller(model, loss_fn is not None)
    way_out = "Drop the option. A model of your own can call surestep.chunked_cross_entropy in its forward."
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise SurestepError(
            f"chunked_loss is true, but {type(model).__name__} is not one of transformers' language models. {way_out}"
        )
    if loss_fn is not None:
        raise SurestepError(f"chunked_loss is true, so there would be no logits for loss_fn. {way_out}")
    return ForLabels(model, config)
