"""Calls a transformers model so that its output has the loss, and no logits."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from ... import seeding
from ...backend.whole import eval_mode
from ...config import Config
from ...data.batches import IGNORED, shifts_labels
from ...errors import SurestepError
from ...messages import WrappedLogger, some
from ..calling import Caller
from . import hooks, trial, trust
from .flat import Flat, way_to_join
from .linear import Form

log = WrappedLogger(__name__)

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


class _ChunkingCaller(Caller):
    """Owns what the trial has found. Until then, and where it fails, the loss is computed the plain way."""

    watched = trust.OF_LOGITS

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
        hooks.attach(model)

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
        now, then = trust.settings_of(self.model, self.watched), self._tried_with
        if changed := sorted(name for name in now | then if now.get(name) != then.get(name)):
            self._warn_once(
                f"The model's {changed[0].strip('_')} has changed since the start. For as long as it differs, the loss "
                "is computed the plain way, from all logits."
            )
        return not changed

    def _request(self, labels: torch.Tensor, places: torch.Tensor | None) -> hooks.Request:
        if self.form is None or not self._is_chunked():
            selects = places is not None and not self._keeps_logits and self._shifts
            return hooks.Request(
                labels, places, self.loss.reduction, Form(smoothing=self.loss.smoothing), False, selects
            )
        form = replace(self.form, added=trial.added_bias(self.model))
        return hooks.Request(labels, places, self.loss.reduction, form, True)

    def _try(self, forward: trial.Forward, inputs: dict[str, Any], labels: torch.Tensor) -> None:
        """Sets `form`, or raises Unfit."""
        raise NotImplementedError

    def try_out(self, forward: trial.Forward, device: torch.device) -> str | None:
        self.form, self._tried_with = None, trust.settings_of(self.model, self.watched)
        try:
            with seeding.preserved(), torch.no_grad(), eval_mode(self.model), torch.compiler.set_stance("force_eager"):
                self._try(forward, *trial.trial_inputs(self.model, device))
        except (trial.Unfit, *trial.FAILURES) as error:
            self.form = None
            is_unfit = isinstance(error, trial.Unfit)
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
        with hooks.asking(request):
            return super().__call__(module, rest)

    def _try(self, forward: trial.Forward, inputs: dict[str, Any], labels: torch.Tensor) -> None:
        if not self._shifts:
            inputs["decoder_input_ids"] = inputs["input_ids"]
        self.form = trial.form_of(self.model, forward, inputs, self.loss.smoothing)
        output, is_half = trial.in_fp32(self.model, forward, inputs)
        own = Form(smoothing=self.loss.smoothing).losses(output.logits.flatten(0, 1), labels.flatten())
        ours, count = forward({**inputs, TARGETS: labels}).loss, (labels != IGNORED).sum()
        ours = ours.sum() / count if ours.ndim else ours
        trial.compare(ours, own.sum() / count, "the one in chunks", 2e-2 if is_half else 1e-3)
        if self.loss.may_join_rows:
            self._join = way_to_join(self.model, labels.device, self._is_compiled)
        if self._join and not trial.keeps_examples_apart(self.model, forward, self._join, inputs["input_ids"]):
            log.debug("The model mixes up the examples of one row, so batches are padded.")
            self._join = None

    def settle(self, objections: list[str | None], eval_reads_logits: bool) -> None:
        super().settle(objections, eval_reads_logits)
        self.joins_rows = self._join is not None and self.form is not None


class ForLabels(_ChunkingCaller):
    """A user's model that computes its own loss from `labels`. The plain way is to let it."""

    watched = trust.OF_THE_LOSS

    def __init__(self, model: Any, config: Config) -> None:
        self._own_code = trust.own_code_in(model)  # Before Accelerate wraps its forward.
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
        with hooks.asking(self._request(labels, None)):
            return super().__call__(module, rest, optimizer)

    def _try(self, forward: trial.Forward, inputs: dict[str, Any], labels: torch.Tensor) -> None:
        if self._own_code:
            raise trial.Unfit(f"{self._own_code}. Such code can call surestep.chunked_cross_entropy itself")
        batch = {**inputs, "labels": labels}
        inputs, targets = self._apart(batch)
        form = trial.form_of(self.model, forward, inputs, 0.0)
        # A term may be added only in training. The model's parts stay without dropout.
        trust.language_model_in(self.model).training = True
        output, is_half = trial.in_fp32(self.model, forward, batch)
        plain = F.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten())
        trial.compare(plain, output.get("loss"), "the cross-entropy of its logits", 2e-6)
        self.form = form
        trial.compare(forward(batch).loss, plain, "the one in chunks", 2e-2 if is_half else 1e-3)


def caller_for(model: Any, loss_fn: Any, config: Config) -> Caller:
    if isinstance(loss_fn, TokenLoss):
        return ForTasks(model, loss_fn, config)
    if not config.chunked_loss:
        return Caller(model, loss_fn is not None)
    way_out = "Drop the option. A model of your own can call surestep.chunked_cross_entropy in its forward."
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise SurestepError(
            f"chunked_loss is true, but {type(model).__name__} is not one of transformers' language models. {way_out}"
        )
    if loss_fn is not None:
        raise SurestepError(f"chunked_loss is true, so there would be no logits for loss_fn. {way_out}")
    return ForLabels(model, config)
