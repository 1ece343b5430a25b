"""Gives lazy modules, such as `nn.LazyLinear`, their shapes before the optimizer is built and the model is wrapped."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch.utils.data import DataLoader

from .. import seeding, snapshot
from ..backend.model import UserModel
from ..data import user_loader
from ..data.datasets import named_sets
from ..data.loader import BatchLoader
from ..data.pipeline import BatchToDevice
from ..errors import SurestepError
from ..losses.probing import probing, sample_batch
from ..messages import list_names
from ..user_types import Dataset
from .objective import Objective


def materialize_lazy_modules(
    model: UserModel,
    objective: Objective,
    datasets: Sequence[Dataset],
    batch_loader: BatchLoader,
    to_device: BatchToDevice,
) -> None:
    """If the model or its loss has lazy modules, run one batch from the first of `datasets` that is not None.

    The new weights are drawn from the run's seed, so they are the same on every rank, and again after a resume.
    """
    all_sets = chain.from_iterable(named_sets(dataset).values() for dataset in datasets)
    dataset = next(all_sets, None)
    if dataset is not None and _lazy_names(model.model_with_loss):
        collate_fn = batch_loader.collate_fn
        if isinstance(dataset, DataLoader):
            dataset, collate_fn, _ = user_loader.unpack_eval_loader(dataset)
        for module in (model.model_with_loss, *model.companions.values()):
            module.to(to_device.device)
        # Autograd stays on, because a model may take a gradient inside its forward pass.
        with snapshot.preserved_data(dataset), probing(model.model_with_loss, grad=True):
            seeding.reseed(batch_loader.seed, seeding.START, 1)
            batch = to_device(sample_batch(dataset, collate_fn))
            output = objective.call_model(model.module, batch)
            if _lazy_names(model.model_with_loss):  # What is still lazy may belong to `loss_fn`, which this call runs.
                objective.extract_scalars(output, batch)
    if still_lazy := _lazy_names(model.model_with_loss):
        raise SurestepError(
            f"{list_names(still_lazy)} is lazy and still uninitialized, because no forward pass in eval mode reaches "
            "it. Call the model on one batch before you create the Trainer."
        )


def _lazy_names(model: torch.nn.Module) -> list[str]:
    """Return the names of the parameters and buffers that have no shape yet."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    return [name for name, tensor in tensors if torch.nn.parameter.is_lazy(tensor)]
