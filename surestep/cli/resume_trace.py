"""The process that `--check_resume` starts for each launch. It notes every batch, loss and tensor."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from ..backend.ranks import leave_together
from ..callbacks import Callback
from ..callbacks.base import Observer
from ..data.hashing import content_hash
from ..engine import Trainer
from .build import build_trainer
from .flags import parse
from .main import reporting_errors

STEPS = 6


class Trace(Callback):
    """Notes every batch, loss and tensor of this rank, and stops half-way or after the last step of the check."""

    def __init__(self, half: bool) -> None:
        self.half = half

    def _note(self, trainer: Trainer, kind: str, values: Mapping[str, Any]) -> None:
        with (trainer.work_dir / f"trace_{trainer.run.ranks.rank}.jsonl").open("a") as file:
            for name, value in values.items():
                print(json.dumps([trainer.train_state["step"], kind, name, value]), file=file)

    def _tensors(self, trainer: Trainer) -> None:
        tensors = {shard.name: shard.values for shard in trainer.backend.shards()} | dict(trainer.model.named_buffers())
        self._note(trainer, "tensor", {f"the tensor {name}": content_hash(tensor) for name, tensor in tensors.items()})

    def on_train_start(self, trainer: Trainer) -> None:
        self.left = (
            min(STEPS, trainer.total_steps - trainer.train_state["step"]) if not trainer.last_checkpoint else STEPS // 2
        )
        self.left = max(1, self.left // 2) if self.half else self.left
        if not trainer.last_checkpoint:
            self._tensors(trainer)

    def on_log(self, trainer: Trainer, figures: Mapping[str, float]) -> None:
        self._note(
            trainer,
            "batch",
            {"the batch": content_hash([micro.batch for micro in trainer.step_runner.step.micro_batches])},
        )
        self._note(trainer, "loss", {"the loss": repr(figures.get("train/loss"))})
        self._tensors(trainer)
        self.left -= 1
        if not self.left:
            trainer.stop()


def main(work_dir: str, half: str, *argv: str) -> None:
    request = parse(argv)
    quiet = {"log_to": "none", "mirror": None, "time_limit": None, "patience": None, "log_step": 1}
    request.config = request.config.changed({"work_dir": work_dir, "resume": True, "overwrite": False, **quiet})
    trainer = build_trainer(
        request,
        lambda given: [*(each for each in given if not isinstance(each, Observer)), Trace(half == "half")],
    )
    trainer.train()
    leave_together()


if __name__ == "__main__":
    with reporting_errors():
        main(*sys.argv[1:])
