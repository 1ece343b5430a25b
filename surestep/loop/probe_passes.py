"""Forward passes through the user's model and loss that are no part of the run, and leave no trace in it.

loss_probe.py and loss_check.py compute their losses with these.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from .. import seeding, snapshot
from ..backend import Backend
from ..backend.model import eval_mode
from ..backend.parameter_guard import ParameterGuard
from ..data.pipeline import BatchToDevice
from ..user_types import Batch
from .objective import Objective, Scalars


class ProbePasses:
    """Runs the passes, and undoes what they change. `loss_fn` is the Trainer's argument.

    Attributes:
        is_running: Whether a pass is under way, so that what the user's code logs is to be dropped.
        user_objects: The objects whose code and state decide the loss of a batch.
        quantized_layers: The layers that have integer weights.
    """

    def __init__(self, backend: Backend, to_device: BatchToDevice, objective: Objective, loss_fn: object) -> None:
        self.is_running = False
        companions = backend.trainable.model.companions.values()
        self.user_objects = [backend.model, loss_fn, *companions, to_device.batch_fn, to_device.train_batch_fn]
        self.quantized_layers = {
            layer
            for model in (backend.model, *companions)
            for layer in model.modules()
            if any(weight.dtype in (torch.int8, torch.uint8) for weight in layer.parameters(recurse=False))
        }
        self._backend = backend
        self._objective = objective
        self._needs_grad = backend.config.eval_grad

    def can_be_undone(self) -> bool:
        """Return False if the loss takes examples from an iterator of its own, as in semi-supervised training."""
        return not snapshot.Snapshot(self.user_objects, records_buffers=False).has_iterator

    def enables_grad_after(self, error: Exception) -> bool:
        """If `error` shows that the loss takes a gradient itself, turn autograd on for later passes and return True."""
        if "require grad" in str(error) and not self._needs_grad and not self._backend.shards_model:
            self._needs_grad = True
            return True
        return False

    def compute_scalars(self, batch: Batch, optimizer: str | None, guard: ParameterGuard) -> Scalars:
        """Call the model and `loss_fn` on a batch that is on the device. Call it inside of `leaving_no_trace`."""
        backend = self._backend
        output = self._objective.call_model(backend.eval_model, backend.cast_inputs(batch), optimizer)
        if backend.shards_model:  # The collectives so far have gathered the weights.
            guard.has_seen_collective = False
        return self._objective.extract_scalars(backend.cast_output(output), batch)

    @contextmanager
    def leaving_no_trace(self, guard: ParameterGuard, in_eval_mode: bool = False) -> Iterator[None]:
        """Seed all generators, and afterwards restore them and the user's objects."""
        backend = self._backend
        with ExitStack() as stack:
            undo_restoring = stack.enter_context(ExitStack())
            before = stack.enter_context(snapshot.preserved(self.user_objects))
            # An 8-bit layer moves its weights into its own state in its first pass, and that must not be undone.
            stack.callback(lambda: undo_restoring.callback(snapshot.Snapshot(self.quantized_layers).restore))
            before.seed_generators()
            # A sharded model's forward pass only sees gathered copies of its parameters.
            sharded = set(backend.model.parameters()) if backend.shards_model else set()
            tensors = [tensor for tensor in before.uncopied_tensors if tensor not in sharded]
            if in_eval_mode:
                stack.enter_context(eval_mode(backend.model_with_loss))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.set_grad_enabled(self._needs_grad))
            stack.enter_context(backend.evaluating())
            seeding.reseed(backend.config.seed, seeding.FORWARD)
            if not backend.shards_model:  # A `backward()` in the user's code must add to no parameter's gradient.
                stack.enter_context(_frozen([tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]))
            stack.enter_context(guard.protecting(tensors))
            self.is_running = True
            stack.callback(setattr, self, "is_running", False)
            yield


@contextmanager
def _frozen(parameters: Sequence[torch.nn.Parameter]) -> Iterator[None]:
    flags = [parameter.requires_grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter, flag in zip(parameters, flags, strict=True):
            parameter.requires_grad_(flag)
