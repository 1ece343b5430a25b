"""Finds out what a model does between its output layer and its loss, by running it. No list of models is kept."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
import torch

from ..data.batches import IGNORED
from ..data.containers import to_device
from ..errors import SurestepError
from .chunked import Form
from .packing import Flat, flat_row

Forward = Callable[[dict[str, Any]], Any]
FAILURES = (TypeError, ValueError, AttributeError, LookupError, RuntimeError, AssertionError, SurestepError)


class Unfit(Exception):
    """Why the loss cannot be computed in chunks."""


def added_bias(model: Any) -> torch.Tensor | None:
    """BART and its kin add one after their output layer."""
    bias = getattr(model, "final_logits_bias", None)
    return None if isinstance(bias, torch.nn.Parameter) else bias


def trial_inputs(model: Any, device: torch.device) -> tuple[dict[str, Any], torch.Tensor]:
    """Two short rows, and labels with a gap."""
    rows = getattr(model.get_input_embeddings(), "num_embeddings", 4)
    ids = torch.tensor([[1, 2, 3, 1, 3, 2, 2, 1], [3, 1, 1, 2, 1, 3, 2, 3]]) % rows
    labels = ids.flip(0)
    labels[0, 2] = IGNORED
    return {"input_ids": ids.to(device), "use_cache": False}, labels.to(device)


@contextmanager
def _with_outputs(head: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yields a list that gets the layer's own outputs."""
    outputs: list[torch.Tensor] = []

    def changed(module: Any, arguments: Any, output: torch.Tensor) -> torch.Tensor:
        outputs.append(output)
        return change(output)

    with head.register_forward_hook(changed):
        yield outputs


def _spread(like: torch.Tensor) -> torch.Tensor:
    """Logits from -100 to 100. On a model's own, a soft cap may hardly show."""
    return (torch.arange(like.numel(), device=like.device) * 37 % 201 - 100).float().view(like.shape)


def form_of(model: Any, forward: Forward, inputs: dict[str, Any], smoothing: float) -> Form:
    """The layer's outputs are replaced by known ones, which note each number and tensor that they meet."""
    if (head := model.get_output_embeddings()) is None:
        raise Unfit("it has no output layer")
    met: list[Any] = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
            given = [*arguments, *(keywords or {}).values()]
            met.extend(given[1:] if given and type(given[0]) is cls else given)
            return super().__torch_function__(function, types, arguments, keywords)

    with _with_outputs(head, lambda output: _spread(output).as_subclass(Watched)) as outputs:
        output = forward(inputs)
    numbers = {float(each) for each in met if type(each) in (int, float) and each > 0}
    # Such a tensor may be zero now and train, or be the logits themselves without their gradient.
    bias = added_bias(model)
    has_others = any(torch.is_tensor(each) and each is not bias for each in met)
    if not isinstance(output, Mapping) or "logits" not in output:
        raise Unfit("its output has no logits by that name")
    if len(outputs) != 1 or outputs[0].shape[:-1] != inputs["input_ids"].shape:
        raise Unfit("it does not call its output layer once, with a vector for each token")
    logits, given = output["logits"].as_subclass(torch.Tensor).float(), _spread(outputs[0])
    scales, caps = [1.0, *sorted(numbers), *sorted(1 / each for each in numbers)], [None, *sorted(numbers)]
    for form in (Form(scale, cap, smoothing, bias) for scale, cap in product(scales, caps)):
        if not has_others and logits.shape == given.shape and torch.allclose(form.logits(given), logits, 1e-5, 1e-5):
            return form
    raise Unfit("it does more to its logits than scale and cap them")


def in_fp32(model: Any, forward: Forward, inputs: dict[str, Any]) -> tuple[Any, bool]:
    """The output with all after the output layer in fp32, and whether that layer was in 16 bits."""
    with _with_outputs(model.get_output_embeddings(), torch.Tensor.float) as outputs:
        return forward(inputs), outputs[0].element_size() < 4


def compare(ours: torch.Tensor, theirs: torch.Tensor | None, whose: str, tolerance: float) -> None:
    if theirs is None:
        raise Unfit("it returns no loss of its own")
    if not math.isclose(float(ours), float(theirs), rel_tol=tolerance, abs_tol=tolerance):
        raise Unfit(f"on a trial example its own loss is {float(theirs):.6g}, and {whose} is {float(ours):.6g}")


def keeps_examples_apart(
    model: Any, forward: Forward, join: Callable[[Flat], dict[str, Any]], ids: torch.Tensor
) -> bool:
    """Whether the second of two examples in a flat row gets the same as in a padded batch, whatever the first holds."""
    given: list[torch.Tensor] = []
    rows, first = ids.cpu().numpy(), 5

    def second_example(inputs: dict[str, Any]) -> torch.Tensor:
        forward({**inputs, "use_cache": False})
        return given.pop().flatten(0, 1)[-ids.shape[1] :]

    def joined(one: np.ndarray) -> torch.Tensor:
        flat = to_device(flat_row(np.stack([one, rows[1]]), rows, [first, ids.shape[1]]), ids.device)
        return second_example({"input_ids": flat.input_ids, "position_ids": flat.position_ids, **join(flat)}).float()

    def note(module: Any, arguments: Any, output: torch.Tensor) -> None:
        given.append(arguments[0] if output.element_size() >= 4 else arguments[0].to(output.dtype))

    with model.get_output_embeddings().register_forward_hook(note):
        try:
            padded, one, other = second_example({"input_ids": ids}), joined(rows[0]), joined(rows[1])
        except FAILURES:
            return False
    # Rows of other shapes may be rounded otherwise, but not two of one shape.
    rounding = 1e-3 if padded.element_size() >= 4 else 5e-2
    return bool((one - other).norm() <= 1e-5 * one.norm() and (one - padded).norm() <= rounding * one.norm())
