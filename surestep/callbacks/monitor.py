"""The monitored figure, which best/, patience and a plateau schedule all judge by."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ..config import Config
from ..data.datasets import named_sets
from ..data.mix import Mix
from ..errors import SurestepError, did_you_mean

LOWER = {"loss", "perplexity", "ppl", "error", "err", "mae", "mse", "rmse", "wer", "cer", "nll", "fid", "distance"}
HIGHER = {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "bleu", "rouge", "iou", "psnr", "reward"}
# These count only in a name that has none of those, so that "match_loss" is a loss.
ALSO_HIGHER = {"chrf", "rouge1", "rouge2", "rougel", "match", "pearson", "spearman"}


class Monitor:
    """Knows the figure's full name, and which way is better."""

    def __init__(self, config: Config, val_dataset: Any) -> None:
        name = re.sub(r"^(eval|train)_", r"\1/", config.monitor or "loss")
        # Among several validation sets, a bare name means the first one's figure. A Mix has one of its own.
        first = "" if "/" in name or isinstance(val_dataset, Mix) else next(iter(named_sets(val_dataset)), "")
        self.key = name if name.startswith(("eval/", "train/")) else f"eval/{first}{name}"
        self.prefix = self.key[: self.key.index("/") + 1]
        if self.prefix == "eval/" and val_dataset is None:
            raise SurestepError(
                f'The monitored figure is "{self.key}", but this run has no eval. '
                "Give a validation set and an eval_strategy, or set monitor to train/loss."
            )
        words = set(re.split(r"[^a-z0-9]+", self.key.rpartition("/")[2].lower()))
        higher = HIGHER if words & LOWER else HIGHER | ALSO_HIGHER
        if config.monitor_mode == "auto" and bool(words & LOWER) == bool(words & higher):
            raise SurestepError(f'monitor is "{config.monitor}". Say which way is better: monitor_mode min or max.')
        self.sign = 1 if config.monitor_mode == "min" or (config.monitor_mode == "auto" and words & LOWER) else -1

    def read(self, figures: Mapping[str, float]) -> float | None:
        """The figure, if this step brought a new one."""
        same_kind = [key for key in figures if key.startswith(self.prefix)]
        # Without a loss among them, no step since the last line had a label, and the model's figures are absent.
        if self.key not in figures and any(key.endswith("/loss") for key in same_kind):
            raise SurestepError(
                f'The monitored figure is "{self.key}", but the run logs {", ".join(same_kind)}. '
                f"Set monitor to one of them.{did_you_mean(self.key, same_kind)}"
            )
        return figures.get(self.key)

    def better(self, value: float, than: float | None, by: float = 0.0) -> bool:
        return math.isfinite(value) and (than is None or self.sign * (than - value) > by)
