"""The interface that every logger implements, whether it is built in or written by the user."""

from collections.abc import Mapping

from .media import Loggable, to_loggable


class Logger:
    """The base class of loggers. A Trainer calls its loggers on rank 0 only. Only `log` has to be implemented.

    A logger may also define two more methods. `mark_failed()` is called before `close` if training has raised an error.
    If the `wandb_log_model` option is set, `log_model(folder)` is called when the run finishes, once with the folder of
    the final model and once with that of the best one.
    """

    def log(self, items: Mapping[str, object], step: int, prefix: str | None = "train") -> None:
        """Record numbers, text, `Image`s, `Audio` and `Histogram`s at `step`, each under the name "prefix/key"."""
        raise NotImplementedError

    def log_config(self, config: Mapping[str, object]) -> None:
        """Record the run's options. This is called at the start of every `train()`, also on a resume."""

    def flush(self) -> None:
        """Write out whatever is buffered. This is called before each save, and when training ends."""

    def close(self) -> None:
        """Release the logger's resources. A Trainer closes only the loggers that it created, when training ends."""


def prepare_items(items: Mapping[str, object], prefix: str | None) -> dict[str, Loggable]:
    """Put `prefix` in front of every name, and convert every value to a type that all loggers accept."""
    name_start = f"{prefix.rstrip('/')}/" if prefix else ""
    # Nearly all values are floats already, and skipping the conversion for them keeps logging cheap.
    return {
        f"{name_start}{name}": value if type(value) is float else to_loggable(name, value)
        for name, value in items.items()
    }
