"""torch's own losses as `loss_fn`: what they are called with, and what they average over."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from ..backend.model import is_stock_loss
from ..data.containers import attributes, has_attributes
from ..data.plan import Weights
from ..errors import SurestepError
from .caller import ModelCaller

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
# With class weights, torch divides by those of the labels, but by the examples once mixup has made the labels soft.
IF_SOFT = "with soft labels"
BY_CLASS = ("crossentropy", "linearcrossentropy", "nll")
BY_ROW = ("multimargin", "multilabelmargin", "multilabelsoftmargin", "cosineembedding", "tripletmargin")


def is_stock(loss_fn: Any) -> bool:
    function = getattr(loss_fn, "func", loss_fn)
    return is_stock_loss(loss_fn) or (inspect.isfunction(function) and function.__module__ == F.__name__)


def target_in(batch: Any, caller: ModelCaller) -> Any:
    """None if the batch has none to tell."""
    batch = attributes(batch) if has_attributes(batch) else batch
    if named := [key for key in TARGET_KEYS if key in getattr(batch, "_fields", ())]:
        return getattr(batch, named[0])
    if isinstance(batch, Mapping):
        keys = [key for key in TARGET_KEYS if key in batch]
        keys = keys or [key for key in batch if key not in caller.named and torch.is_tensor(batch[key])]
        return batch[keys[0]] if len(keys) == 1 else None
    if isinstance(batch, tuple | list):
        place = caller.count_for(batch) - (not caller.has_loss_fn)  # A model with a loss of its own takes it last.
        return batch[place] if place < len(batch) else batch[0] if len(batch) == 1 else None
    return batch  # An autoencoder's.


def _described(value: Any) -> str:
    return f"{list(value.shape)} of {value.dtype}" if torch.is_tensor(value) else f"a {type(value).__name__}"


class StockLoss:
    """Stands for `loss_fn(output, batch)` and `batch_weight(batch)`."""

    def __init__(self, loss: Any, caller: ModelCaller, may_soften: bool) -> None:
        self.loss = loss
        self.caller = caller
        function = getattr(loss, "func", loss)
        self.name = function.__name__ if inspect.isfunction(function) else type(loss).__name__
        own_class = next((each for each in type(loss).__mro__ if "forward" in vars(each)), None)
        self.kind = (own_class.__name__ if own_class else self.name).lower().replace("_", "").replace("loss", "")
        parameters = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
        self.arguments = [each.name for each in parameters if each.default is each.empty]
        self._keywords = {each.name: each.default for each in parameters if each.default is not each.empty}
        if self._keywords.get("reduce") is False or self._keywords.get("size_average") is False:  # The old names.
            self._keywords["reduction"] = "none" if self._keywords["reduce"] is False else "sum"
        self._weight = self.setting("weight")
        self._on_host = None if self._weight is None else self._weight.detach().cpu().double()
        self._may_soften = may_soften and self.kind in BY_CLASS and self._weight is not None
        self._is_soft = False  # Of the last target.
        self.sums = self.setting("reduction") == "sum"
        if self.kind == "ctc" or self.setting("reduction") == "none":
            call = f"criterion({', '.join(self.arguments)})" + ("" if self.kind == "ctc" else ".mean()")
            why = "takes lengths too" if self.kind == "ctc" else 'has reduction "none", which gives no single number'
            raise SurestepError(f"loss_fn, a {self.name}, {why}. Write loss_fn=lambda output, batch: {call}.")

    def setting(self, name: str) -> Any:
        return self._keywords.get(name, getattr(self.loss, name, None))

    def described(self) -> str:
        """For telling two runs apart."""
        settings = {**vars(self.loss), **vars(self.loss).get("_buffers", {})} | self._keywords
        settings = {key: value.tolist() if torch.is_tensor(value) else value for key, value in settings.items()}
        shown = [key for key in sorted(settings) if isinstance(settings[key], str | int | float | list)]
        return f"{self.kind}({', '.join(f'{key}={settings[key]}' for key in shown if key != 'training')})"

    def _given(self, tensors: list[Any]) -> str:
        return " and ".join(f"{name} {_described(each)}" for name, each in zip(self.arguments, tensors, strict=True))

    def __call__(self, output: Any, batch: Any) -> torch.Tensor:
        target = target_in(batch, self.caller)
        outputs = [output.get("logits", output) if isinstance(output, Mapping) else output]
        outputs = list(output) if isinstance(output, tuple | list) and len(self.arguments) > 2 else outputs
        if "target" in self.arguments:
            outputs.insert(self.arguments.index("target"), target)
        if len(outputs) != len(self.arguments) or not all(map(torch.is_tensor, outputs)):
            keys = f", with the keys {list(batch)}" if isinstance(batch, Mapping) else ""
            raise SurestepError(
                f"loss_fn, a {self.name}, takes the tensors {', '.join(self.arguments)}, but the model returned "
                f"{_described(output)} and the batch is {_described(batch)}{keys}. Say which they are: "
                "loss_fn=lambda output, batch: criterion(output[0], batch[1]), or the like."
            )
        is_by_element = len(outputs) == 2 and not self.kind.startswith(BY_CLASS + BY_ROW)
        if is_by_element and outputs[0].shape != target.shape:
            raise SurestepError(
                f"loss_fn, a {self.name}, compares element by element, but got {self._given(outputs)}. "
                "torch would broadcast them, or fail. Give both one shape, as with squeeze(-1) in the model."
            )
        self._is_soft = torch.is_tensor(target) and target.is_floating_point()
        for name in ("weight", "pos_weight"):  # Those of a module have moved with it.
            if torch.is_tensor(tensor := self._keywords.get(name)):
                self._keywords[name] = tensor.to(outputs[0].device)
        try:
            return self.loss(*outputs, **{key: each for key, each in self._keywords.items() if torch.is_tensor(each)})
        except (RuntimeError, ValueError, IndexError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            is_class_last = self.kind in BY_CLASS and outputs[0].ndim > 2 and outputs[0].shape[:-1] == target.shape
            hint = " It wants the classes second: return logits.movedim(-1, 1)." if is_class_last else ""
            raise SurestepError(
                f"loss_fn, a {self.name}, got {self._given(outputs)}, and says: {error}.{hint}"
            ) from None

    def weigh(self, batch: Any) -> Any:
        """On the host, before `batch_fn`. None stands for the number of examples."""
        target = target_in(batch, self.caller)
        if not torch.is_tensor(target) or not target.ndim or self.kind.startswith(BY_ROW):
            return None
        if self.setting("reduction") == "batchmean":
            return len(target)
        if self.kind not in BY_CLASS:
            return target.numel()
        if target.is_floating_point():
            return target.numel() // target.shape[1] if target.ndim > 1 else None
        labels = target[target != self.setting("ignore_index")].cpu().long()
        if self._on_host is None or self.sums:
            return len(labels)
        if len(labels) and not 0 <= labels.min() <= labels.max() < len(self._on_host):
            raise SurestepError(
                f"A batch has labels from {labels.min()} to {labels.max()}, but loss_fn has weights for "
                f"{len(self._on_host)} classes. Give one for each class, and any void label as ignore_index."
            )
        total = self._on_host[labels].sum().item()
        return {"": total, IF_SOFT: target.numel()} if self._may_soften else total

    def chosen(self, weights: Weights) -> Weights:
        """The weight that holds for the target that the loss has just had."""
        return {"": weights[IF_SOFT if self._is_soft else ""]} if IF_SOFT in weights else weights
