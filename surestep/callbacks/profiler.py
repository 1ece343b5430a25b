"""torch.profiler over chosen steps."""

from typing import TYPE_CHECKING

import torch

from ..messages import WrappedLogger
from .base import Bystander

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)


class Profiler(Bystander):
    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = first, last
        self.running: torch.profiler.profile | None = None

    def on_step_start(self, trainer: "Trainer") -> None:
        if self.running is None and self.first <= trainer.train_state["step"] + 1 <= self.last:
            self.running = torch.profiler.profile(record_shapes=True, acc_events=True)
            self.running.start()

    def on_step_end(self, trainer: "Trainer") -> None:
        if trainer.train_state["step"] >= self.last:
            self.on_train_end(trainer)

    def on_train_end(self, trainer: "Trainer") -> None:
        if self.running is not None:
            self.running.stop()
            path = trainer.work_dir / "profile" / f"rank_{trainer.run.ranks.rank}.json"
            path.parent.mkdir(exist_ok=True)
            self.running.export_chrome_trace(str(path))
            order = "self_device_time_total" if trainer.run.ranks.device_lags else "self_cpu_time_total"
            path.with_suffix(".txt").write_text(self.running.key_averages().table(sort_by=order, row_limit=40), "utf-8")
            log.info(f"The profile is in {path}, for Perfetto, with a table beside it.")
            self.running = None
