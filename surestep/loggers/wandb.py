"""The logger that sends a run to Weights & Biases."""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from ..config.secrets import redact
from ..errors import require
from ..messages import rank
from .base import Logger, prepare_items
from .media import Audio, Histogram, Image, Loggable


class WandbLogger(Logger):
    """Starts or resumes a Weights & Biases run on rank 0, and does nothing on the other ranks.

    A Trainer creates its own if the `log_to` option names wandb. You can also use one without a Trainer.

    Args:
        work_dir: The folder in which W&B keeps its files. By default, the W&B run is named after it.
        **settings: Arguments for `wandb.init`, such as `project` and `id`. Empty ones are left out.
    """

    def __init__(self, work_dir: str | Path, **settings: object) -> None:
        self.wandb = require("wandb", "wandb")
        self.run = None
        self._audio_folder = TemporaryDirectory()
        self._exit_code = 0
        if rank() != 0:
            return

        folder = Path(work_dir).resolve()  # W&B's service process keeps the working directory that it began in.
        folder.mkdir(parents=True, exist_ok=True)
        init_settings: dict[str, object] = {"name": folder.name}
        for name, value in settings.items():
            if value:
                init_settings[name] = redact(value) if name in ("name", "notes", "tags") else value
        init_settings.setdefault("settings", _choose_private_settings())
        original_argv = sys.argv
        sys.argv = redact(sys.argv)  # W&B records the command line, which may hold secrets.
        try:
            self.run = self.wandb.init(dir=str(folder), resume="allow", reinit="create_new", **init_settings)
        finally:
            sys.argv = original_argv
        # W&B drops a point whose built-in step does not increase, which happens after a resume. So the training step is
        # logged as a metric, and that metric is made the x axis of all others.
        self.run.define_metric("step")
        self.run.define_metric("*", step_metric="step")

    def log(self, items: Mapping[str, object], step: int, prefix: str | None = "train") -> None:
        """Log values at a step.

        Args:
            items: Numbers, text, `Image`, `Audio` or `Histogram` objects, by name.
            step: The training step.
            prefix: The start of their logged names, as in `train/loss`. With None, the names are used as they are.
        """
        if self.run is not None:
            converted = {name: self._to_wandb(value) for name, value in prepare_items(items, prefix).items()}
            self.run.log({**converted, "step": step})

    def _to_wandb(self, value: Loggable) -> object:
        if isinstance(value, Image):
            return self.wandb.Image(value.pixels)
        if isinstance(value, Histogram):
            return self.wandb.Histogram(np_histogram=(value.counts, value.edges))
        if isinstance(value, Audio):
            # Given samples instead of a file, W&B would need the soundfile package.
            path = Path(self._audio_folder.name) / f"{uuid4().hex}.wav"
            path.write_bytes(value.wav())
            return self.wandb.Audio(str(path))
        if isinstance(value, str):
            return self.wandb.Table(columns=["text"], data=[[value]])
        return value

    def log_config(self, config: Mapping[str, object]) -> None:
        """Add a run's options to the W&B run's config, without any secrets in them."""
        if self.run is not None:
            self.run.config.update(redact(config), allow_val_change=True)

    def log_model(self, folder: Path) -> None:
        """Upload an exported model's folder as an artifact."""
        if self.run is not None:
            artifact = self.wandb.Artifact(f"model-{self.run.id}-{folder.name}", "model")
            artifact.add_dir(str(folder))
            self.run.log_artifact(artifact)

    def mark_failed(self) -> None:
        """Make `close` report the run as failed."""
        self._exit_code = 1

    def close(self) -> None:
        """Finish the W&B run."""
        if self.run is not None:
            self.run.finish(exit_code=self._exit_code)
        self._audio_folder.cleanup()


def _choose_private_settings() -> dict[str, object]:
    """Return the W&B settings that keep secrets out of what W&B collects by itself."""
    settings: dict[str, object] = {}
    if "WANDB_SAVE_CODE" not in os.environ:
        settings["save_code"] = False  # An account's default may be to upload the script and the diff as they are.
    # W&B removes the password from the URL of the git remote, but not a token that stands in the user's place.
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "config", "--get", "remote.origin.url"]
        url = subprocess.run(command, capture_output=True, timeout=20).stdout.decode(errors="replace").strip()
        if redact(url) != url:
            settings["git_remote_url"] = redact(url)
    return settings
