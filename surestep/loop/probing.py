"""Gives lazy modules their shapes, which the optimizer and the ranks need before the first step.

Extra forward passes that leave no trace in what a model or a loss collects, such as its predictions.
"""

from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import seeding
from ..backend.model import UserModel, eval_mode
from ..data import user_loader
from ..data.datasets import named_sets
from ..data.hashing import preserve_dataset_state
from ..data.loader import BatchLoader
from ..data.pipeline import BatchToDevice
from ..data.stream import is_stream
from ..errors import SurestepError
from ..losses.probing import objects_used_by as used_by  # noqa: F401  # SHIM
from ..losses.probing import restore_attributes as restore_attributes  # SHIM
from ..messages import some
from .objective import Objective


def _lazy(model: torch.nn.Module) -> list[str]:
    tensors = chain(model.named_parameters(), model.named_buffers())
    return [name for name, tensor in tensors if torch.nn.parameter.is_lazy(tensor)]


def materialize(
    model: UserModel, objective: Objective, datasets: list[Any], batch_loader: BatchLoader, place: BatchToDevice
) -> None:
    """One pass over the first examples of the first dataset that there is. Its random numbers come from the seed."""
    dataset = next((each for given in datasets for each in named_sets(given).values()), None)
    if dataset is not None and _lazy(model.whole):
        collate_fn = batch_loader.collate_fn
        if isinstance(dataset, DataLoader):
            dataset, collate_fn, _ = user_loader.for_eval(dataset)
        for module in (model.whole, *model.companions.values()):
            module.to(place.device)
        with preserve_dataset_state(dataset), torch.set_grad_enabled(True), eval_mode(model.whole):
            seeding.reseed(batch_loader.seed, seeding.START, 1)
            examples = islice(dataset, 2) if is_stream(dataset) else (dataset[i] for i in range(min(2, len(dataset))))
            batch = place(collate_fn(list(examples)))
            output = objective.call(model.module, batch)
            if _lazy(model.whole):
                objective.scalars(output, batch)
    if left := _lazy(model.whole):
        raise SurestepError(
            f"{some(left)} is lazy, and has no shape yet: no pass over the data in eval mode reaches it. Call the "
            "model on one batch before you make the Trainer."
        )
