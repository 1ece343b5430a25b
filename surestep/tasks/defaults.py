"""The defaults that the built-in tasks have for the Trainer's options."""

from dataclasses import dataclass

# Every example is trained on, also those that do not fill an epoch's last step.
_COMMON_DEFAULTS = {"drop_last": False}


@dataclass(frozen=True)
class TaskDefaults:
    """One task's defaults. Its learning rate depends on what is trained.

    Attributes:
        lr: The learning rate for all weights of a pretrained model.
        lora_lr: The learning rate for a LoRA adapter, be it a new one or a saved one.
        scratch_lr: The learning rate for the model that the task makes if none is given, if it does that.
    """

    lr: float
    lora_lr: float
    scratch_lr: float | None = None

    def choose(self, model: object, is_pretrained: bool) -> dict[str, object]:
        """Return the defaults for training `model`."""
        lr = self.lr
        if hasattr(model, "peft_config"):
            lr = self.lora_lr
        elif self.scratch_lr and not is_pretrained:
            lr = self.scratch_lr
        return {**_COMMON_DEFAULTS, "lr": lr}

    def describe(self) -> dict[str, object]:
        """Return the defaults as `--help` and docs/reference/options.md show them."""
        from_scratch = f"; {self.scratch_lr:g} without a model" if self.scratch_lr else ""
        return {**_COMMON_DEFAULTS, "lr": f"{self.lr:g}; {self.lora_lr:g} with LoRA{from_scratch}"}
