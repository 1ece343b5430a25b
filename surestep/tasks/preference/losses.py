"""DPO, IPO, SimPO and ORPO. Each is a mean over pairs."""

from typing import Any

import torch
import torch.nn.functional as F

from ...data.batches import IGNORED
from ...errors import SurestepError
from ...losses.hf_caller import TokenLoss
from ...messages import WrappedLogger
from ..causal_lm.loss import router_factor
from .data import REFERENCE

log = WrappedLogger(__name__)


def log_probabilities(output: Any, batch: dict[str, Any]) -> torch.Tensor:
    """Of each answer, with a row for the better sides and one for the worse."""
    return -output.loss.view(2, -1, batch["shift_labels"].shape[1]).sum(-1)


def _log_odds(log_probability: torch.Tensor) -> torch.Tensor:
    below_one = log_probability.clamp(max=-1e-7)  # A certain answer would have infinite odds.
    return log_probability - torch.log(-torch.expm1(below_one))


class PreferenceLoss(TokenLoss):
    reduction = "none"

    def __init__(self, kind: str, beta: float, gamma: float | None) -> None:
        super().__init__(may_join_rows=True)
        if gamma is not None and kind != "simpo":
            raise SurestepError(f"simpo_gamma is given, but loss_type is {kind}. Set that to simpo, or drop it.")
        self.kind, self.beta, self.gamma = kind, beta, 0.5 if gamma is None else gamma
        self.has_reference = kind in ("dpo", "ipo")

    def in_words(self) -> str:
        return f"{self.kind} with beta {self.beta:g}" + (f" and gamma {self.gamma:g}" if self.kind == "simpo" else "")

    def by_pair(self, output: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Each pair's loss, and the rewards of both sides."""
        sums, sizes = log_probabilities(output, batch), (batch["shift_labels"] != IGNORED).sum(-1).view(2, -1)
        scores = sums - batch[REFERENCE] if self.has_reference else sums / sizes
        chosen, rejected = scores / sizes if self.kind == "ipo" else scores
        if self.kind == "dpo":
            losses = -F.logsigmoid(self.beta * (chosen - rejected))
        elif self.kind == "ipo":
            losses = (chosen - rejected - 1 / (2 * self.beta)) ** 2
        elif self.kind == "simpo":
            losses = -F.logsigmoid(self.beta * (chosen - rejected) - self.gamma)
        else:
            losses = -chosen - self.beta * F.logsigmoid(_log_odds(chosen) - _log_odds(rejected))
        return losses, self.beta * scores.detach()

    def __call__(self, output: Any, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        losses, (chosen, rejected) = self.by_pair(output, batch)
        exact = torch.float32 if losses.device.type == "mps" else torch.float64  # A third is not rounded early.
        return {
            "loss": losses.mean(),
            "reward_accuracy": (chosen > rejected).to(exact).mean(),
            "reward_margin": (chosen - rejected).mean(),
            "chosen_reward": chosen.mean(),
            "rejected_reward": rejected.mean(),
        }


def switch_dropout_off(model: Any, lora_dropout: float) -> None:
    """Or the model would differ from its reference by noise. Its config, and so the export, keeps the rates."""
    if lora_dropout:
        log.warning("lora_dropout is not used, since preferences are trained without dropout.")
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        # Attention keeps its rate as a number, and so do some blocks and routers.
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and any(word in name for word in ("dropout", "layerdrop", "jitter_noise")):
                setattr(module, name, 0.0)


def warn_of_routers(model: Any) -> None:
    if router_factor(model):
        log.warning("The model has output_router_logits, but the routers' loss is not trained with preferences.")
