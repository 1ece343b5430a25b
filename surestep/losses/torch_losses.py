"""Support for torch's own losses as `loss_fn`, such as `nn.CrossEntropyLoss()` or `F.mse_loss`.

A `loss_fn` is called with the output and the whole batch, but torch's losses take a target. `TorchLoss` finds the
target in the batch. It also knows what each loss divides by, so the weighted mean over micro-batches equals the loss
of the whole step, with class weights and `ignore_index` too.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..backend.model_with_loss import is_torch_loss_module
from ..data.containers import get_fields, is_dataclass_like
from ..data.plan import LossWeights
from ..errors import SurestepError
from ..user_types import Batch, ModelOutput
from .caller import ModelCaller

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")

# With class weights, torch divides by the sum of the labels' weights. But if mixup has made the labels soft, it divides
# by their number. A batch's divisor is counted when it is loaded, before mixup runs. So where mixup is possible, the
# batch carries both: the sum under the default key "", and the number under this key.
_SOFT_LABELS = "with soft labels"

# These are names as `_normalized_name` returns them. A loss in neither tuple is treated as elementwise.
_CLASSIFICATION_LOSSES = ("crossentropy", "linearcrossentropy", "nll")
_PER_ROW_LOSSES = ("multimargin", "multilabelmargin", "multilabelsoftmargin", "cosineembedding", "tripletmargin")


def is_torch_loss(loss_fn: object) -> bool:
    """Return whether `loss_fn` is a loss module of torch.nn, a function of torch.nn.functional, or a partial of one."""
    function = getattr(loss_fn, "func", loss_fn)
    return is_torch_loss_module(loss_fn) or (inspect.isfunction(function) and function.__module__ == F.__name__)


def find_target(batch: Batch, caller: ModelCaller) -> object:
    """Return the part of `batch` that a loss or a metric compares the output with, or None if that is not clear."""
    if is_dataclass_like(batch):
        batch = get_fields(batch)
    for key in _TARGET_KEYS:
        if key in getattr(batch, "_fields", ()):  # A named tuple.
            return getattr(batch, key)
    if isinstance(batch, Mapping):
        keys = [key for key in _TARGET_KEYS if key in batch]
        if not keys:
            keys = [key for key in batch if key not in caller.parameter_names and torch.is_tensor(batch[key])]
        return batch[keys[0]] if len(keys) == 1 else None
    if isinstance(batch, tuple | list):
        index = caller.count_inputs(batch)
        if not caller.has_loss_fn:  # A model that computes its own loss takes the target as its last input.
            index -= 1
        if index < len(batch):
            return batch[index]
        return batch[0] if len(batch) == 1 else None
    return batch  # A batch that is one tensor is its own target, as for an autoencoder.


class TorchLoss:
    """Wraps one of torch's losses, and serves as both `loss_fn(output, batch)` and `batch_weight(batch)`.

    A batch's "weight" is what its mean loss divides by, such as its number of labels. Micro-batches are averaged with
    these weights. `may_get_soft_labels` says that class indices may be turned into probabilities, as mixup does.
    """

    def __init__(self, loss: Callable[..., torch.Tensor], caller: ModelCaller, may_get_soft_labels: bool) -> None:
        self.loss = loss
        self._caller = caller
        function = getattr(loss, "func", loss)
        self._name = function.__name__ if inspect.isfunction(function) else type(loss).__name__
        self._family = _normalized_name(loss, self._name)

        parameters = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
        self._tensor_names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        self._keywords = {
            parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
        }
        # torch still accepts these two deprecated spellings of `reduction`.
        if self._keywords.get("reduce") is False:
            self._keywords["reduction"] = "none"
        elif self._keywords.get("size_average") is False:
            self._keywords["reduction"] = "sum"
        self.is_sum: bool = self.setting("reduction") == "sum"

        weight = self.setting("weight")
        self._class_weights: torch.Tensor | None = None if weight is None else weight.detach().cpu().double()
        self._labels_may_soften = may_get_soft_labels
        self._last_target_was_soft = False
        self._refuse_if_unsupported()

    def _refuse_if_unsupported(self) -> None:
        call = f"criterion({', '.join(self._tensor_names)})"
        if self._family == "ctc":
            problem = "also needs sequence lengths"
        elif self.setting("reduction") == "none":
            problem = 'has reduction "none", which does not give a scalar'
            call += ".mean()"
        else:
            return
        raise SurestepError(f"loss_fn, a {self._name}, {problem}. Write loss_fn=lambda output, batch: {call}.")

    def setting(self, name: str) -> Any:
        """Return a setting such as "ignore_index", from a function's keywords or a module's attributes, or None."""
        return self._keywords.get(name, getattr(self.loss, name, None))

    def describe(self) -> str:
        """Return the loss and its settings as text. Checkpoints store this, so its format must not change."""
        settings = vars(self.loss) | vars(self.loss).get("_buffers", {}) | self._keywords
        parts = []
        for key in sorted(settings):
            value = settings[key].tolist() if torch.is_tensor(settings[key]) else settings[key]
            if key != "training" and isinstance(value, str | int | float | list):
                parts.append(f"{key}={value}")
        return f"{self._family}({', '.join(parts)})"

    # As `loss_fn`

    def __call__(self, output: ModelOutput, batch: Batch) -> torch.Tensor:
        target = find_target(batch, self._caller)
        if isinstance(output, Mapping):
            tensors = [output.get("logits", output)]
        elif isinstance(output, tuple | list) and len(self._tensor_names) > 2:  # As for a triplet loss.
            tensors = list(output)
        else:
            tensors = [output]
        if "target" in self._tensor_names:
            tensors.insert(self._tensor_names.index("target"), target)
        if len(tensors) != len(self._tensor_names) or not all(map(torch.is_tensor, tensors)):
            raise self._missing_tensors_error(output, batch)
        is_elementwise = len(tensors) == 2 and not self._family.startswith(_CLASSIFICATION_LOSSES + _PER_ROW_LOSSES)
        if is_elementwise and tensors[0].shape != tensors[1].shape:
            raise SurestepError(
                f"loss_fn, a {self._name}, compares element by element, but got {self._describe_tensors(tensors)}. "
                "torch would broadcast them, or fail. Give both the same shape, for example with squeeze(-1) in the "
                "model."
            )

        self._last_target_was_soft = isinstance(target, torch.Tensor) and target.is_floating_point()
        # A loss module's class weights have moved to the device with it, but those in a partial's keywords have not.
        for name in ("weight", "pos_weight"):
            if isinstance(self._keywords.get(name), torch.Tensor):
                self._keywords[name] = self._keywords[name].to(tensors[0].device)
        tensor_keywords = {key: value for key, value in self._keywords.items() if torch.is_tensor(value)}
        try:
            return self.loss(*tensors, **tensor_keywords)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._rejected_tensors_error(tensors, error) from None

    def _missing_tensors_error(self, output: ModelOutput, batch: Batch) -> SurestepError:
        keys = f", with the keys {list(batch)}" if isinstance(batch, Mapping) else ""
        return SurestepError(
            f"loss_fn, a {self._name}, takes the tensors {', '.join(self._tensor_names)}, but the model returned "
            f"{_describe_value(output)} and the batch is {_describe_value(batch)}{keys}. Select the tensors yourself, "
            "as in loss_fn=lambda output, batch: criterion(output[0], batch[1])."
        )

    def _rejected_tensors_error(self, tensors: Sequence[torch.Tensor], error: Exception) -> SurestepError:
        message = f"loss_fn, a {self._name}, got {self._describe_tensors(tensors)}, and raised: {error}."
        logits, target = tensors[0], tensors[-1]
        if self._family in _CLASSIFICATION_LOSSES and logits.ndim > 2 and logits.shape[:-1] == target.shape:
            message += " It expects the classes in dimension 1: return logits.movedim(-1, 1)."
        return SurestepError(message)

    def _describe_tensors(self, tensors: Sequence[torch.Tensor]) -> str:
        pairs = zip(self._tensor_names, tensors, strict=True)
        return " and ".join(f"{name} {_describe_value(tensor)}" for name, tensor in pairs)

    # As `batch_weight`

    def weigh(self, batch: Batch) -> LossWeights | float | None:
        """Return what the loss divides by on `batch`, or None if that is the number of examples.

        The batch is still on the host, and has not been through `train_batch_fn`, where mixup would run.
        """
        target = find_target(batch, self._caller)
        if not isinstance(target, torch.Tensor) or not target.ndim or self._family.startswith(_PER_ROW_LOSSES):
            return None
        if self.setting("reduction") == "batchmean":
            return len(target)
        if self._family not in _CLASSIFICATION_LOSSES:
            return target.numel()
        if target.is_floating_point():  # Class probabilities, with the classes in dimension 1.
            return target.numel() // target.shape[1] if target.ndim > 1 else None

        labels = target[target != self.setting("ignore_index")].cpu().long()
        if self._class_weights is None or self.is_sum:
            return len(labels)
        if len(labels) and (labels.min() < 0 or labels.max() >= len(self._class_weights)):
            raise SurestepError(
                f"A batch has labels from {labels.min()} to {labels.max()}, but loss_fn has weights for "
                f"{len(self._class_weights)} classes. Give one weight for each class, and pass a label that should be "
                "ignored as ignore_index."
            )
        total = self._class_weights[labels].sum().item()
        return {"": total, _SOFT_LABELS: target.numel()} if self._labels_may_soften else total

    def select_weights(self, weights: LossWeights) -> LossWeights:
        """Return the batch's divisor for hard labels or the one for soft labels, whichever the last call had."""
        if _SOFT_LABELS not in weights:
            return weights
        return {"": weights[_SOFT_LABELS if self._last_target_was_soft else ""]}


def _normalized_name(loss: object, name: str) -> str:
    """Return one name for a loss's function, module and subclasses, such as "crossentropy"."""
    for loss_class in type(loss).__mro__:
        if "forward" in vars(loss_class):
            name = loss_class.__name__
            break
    return name.lower().replace("_", "").replace("loss", "")


def _describe_value(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{list(value.shape)} of {value.dtype}"
    return f"a {type(value).__name__}"
