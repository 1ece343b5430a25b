"""The formats of a plain torch module and of a diffusers model. The first is also the base class of all formats."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import save_file

from ..weights import read_weights

Weights = Mapping[str, torch.Tensor]

FORMAT_ATTRIBUTE = "_surestep_format"  # The attribute of a model that holds the format which its task has given it.


@dataclass(frozen=True)
class ExportSettings:
    """What the user asks of one export. None leaves a choice to the format.

    Attributes:
        dtype: The dtype of the floating-point tensors.
        merge: For a peft model, whether to write the whole model with the adapter merged in, or the adapter alone.
    """

    dtype: torch.dtype | None = None
    merge: bool | None = None


class ModelFormat:
    """The format of any torch module. An export holds one safetensors file, with the names of the state dict."""

    saves_frozen = True  # Whether checkpoints hold the weights that are not trained.
    weights_file = "model.safetensors"

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.trained: Collection[str] = ()  # The names of the parameters that are trained at any time of the run.

    def attach_to_model(self) -> None:
        """Make this the format that `detect_format` gives for the model."""
        vars(self.model)[FORMAT_ATTRIBUTE] = self

    def for_model(self, model: torch.nn.Module) -> Self:
        """Return a copy of this format for `model`, so that two Trainers of one model share nothing."""
        other = copy.copy(self)
        other.model = model
        return other

    def is_in_training_mode(self) -> bool:
        """Return whether the model, as the user handed it over, is in training mode."""
        return self.model.training

    def saves_tensor(self, name: str) -> bool:
        """Return whether this entry of the model's state dict is saved at all."""
        return True

    def saves_even_if_frozen(self, name: str) -> bool:
        """Return whether this entry of the model's state dict is saved where the other frozen weights are not."""
        return False

    # Writing an export

    def exports_frozen(self, settings: ExportSettings) -> bool:
        """Return whether such an export holds the weights that are not trained."""
        return True

    @property
    def needs_trial_export(self) -> bool:
        """Whether a new run writes a throwaway export before its first step, so that `write` cannot fail at the end."""
        return False

    def check(self) -> None:
        """Raise an error if the model has settings that could not be exported."""

    def check_settings(self, settings: ExportSettings) -> None:
        """Raise an error if an export with these `settings` would not be the trained model."""

    def write(self, folder: Path, weights: Weights, settings: ExportSettings) -> None:
        """Write the full `weights` to an export's `folder`."""
        # safetensors cannot store shared memory. A tied weight is copied for each of its names, so it loads strictly.
        addresses = set()
        tensors = {}
        for name, tensor in cast_floats(weights, settings.dtype).items():
            if torch.is_tensor(tensor):
                address = tensor.untyped_storage().data_ptr()
                tensors[name] = (tensor.clone() if address in addresses else tensor).contiguous()
                addresses.add(address)
        save_file(tensors, folder / self.weights_file, {"format": "pt"})

    def complete_side_files(self, folder: Path) -> None:
        """Add or correct the files beside the weights. It is called once the tokenizer has been saved in `folder`."""

    # Reading weights

    def read(self, source: Path, averaged: bool = False) -> Weights:
        """Return the tensors of a checkpoint, an export or a file, under the names that they have in memory.

        With `averaged`, a checkpoint gives its averaged weights where it has some.
        """
        return read_weights(source, averaged=averaged)

    def read_for_new_run(self, source: Path) -> Weights:
        """Return the tensors that `init_from` takes from `source`."""
        return self.read(source)

    def may_stay_unused(self, name: str) -> bool:
        """Return whether a stored tensor that the model lacks is known to be of no use to it.

        That is so for a buffer that the model computes itself, which older versions of its code have saved.
        """
        module_name, _, attribute = name.rpartition(".")
        try:
            return attribute in self.model.get_submodule(module_name)._non_persistent_buffers_set
        except AttributeError:
            return False

    def may_be_missing(self, name: str) -> bool:
        """Return whether stored weights are whole without this tensor of the model, which is not trained."""
        return name.endswith(".num_batches_tracked")  # BatchNorm has not always had this counter.

    def may_be_unmatched(self, name: str, stored_names: Collection[str]) -> bool:
        """Return whether `init_from` may leave this tensor out, if the stored weights do not match the model in it.

        `name` is the tensor's name in the model or among the stored weights.
        """
        return ModelFormat.may_be_missing(self, name)

    def describe_other_settings(self, source: Path) -> str | None:
        """Return a message if the weights at `source` were trained with settings that change what they compute."""
        return None


class DiffusersFormat(ModelFormat):
    """The format of a diffusers model. Its `save_pretrained` cannot be given weights, so the files are written here."""

    weights_file = "diffusion_pytorch_model.safetensors"

    def write(self, folder: Path, weights: Weights, settings: ExportSettings) -> None:
        self.model.save_config(folder)  # type: ignore[operator]
        super().write(folder, weights, settings)


def cast_floats(weights: Weights, dtype: torch.dtype | None) -> dict[str, torch.Tensor]:
    """Return `weights` with the floating-point tensors in `dtype`, or as they are if that is None."""
    return {
        name: tensor.to(dtype) if dtype and torch.is_tensor(tensor) and tensor.is_floating_point() else tensor
        for name, tensor in weights.items()
    }
