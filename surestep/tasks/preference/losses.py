"""The losses of DPO, IPO, SimPO and ORPO. docs/tasks/preference.md has their formulas.

A batch of n pairs has 2n rows: first the chosen answers, then the rejected ones. The engine computes each token's
cross-entropy, and the functions here sum that into the log-probability of each answer.
"""

import torch
import torch.nn.functional as F

from ...errors import SurestepError
from ...extension import IGNORE_INDEX, TokenLoss
from ...user_types import Batch, ModelOutput
from .data import REFERENCE


def answer_log_probabilities(output: ModelOutput, batch: Batch) -> torch.Tensor:
    """Return the log-probability of each answer, with shape (2, pairs). The first row has the chosen answers."""
    return -output.loss.view(2, -1, batch["shift_labels"].shape[1]).sum(-1)


class PreferenceLoss(TokenLoss):
    """The `loss_fn` of the preference task. Its loss is the mean over the pairs of a batch.

    Args:
        loss_type: "dpo", "ipo", "simpo" or "orpo".
        beta: The factor by which rewards are scaled.
        gamma: SimPO's margin, if the user has given one.
    """

    reduction = "none"  # The engine leaves each token's cross-entropy in `output.loss`.

    def __init__(self, loss_type: str, beta: float, gamma: float | None) -> None:
        super().__init__(may_pack=True)
        if gamma is not None and loss_type != "simpo":
            raise SurestepError(
                f"simpo_gamma is given, but loss_type is {loss_type}. Set loss_type to simpo, or remove simpo_gamma."
            )
        self.loss_type = loss_type
        self.beta = beta
        self.gamma = 0.5 if gamma is None else gamma
        self.has_reference = loss_type in ("dpo", "ipo")

    def __call__(self, output: ModelOutput, batch: Batch) -> dict[str, torch.Tensor]:
        losses, (chosen_rewards, rejected_rewards) = self.losses_and_rewards(output, batch)
        # In float64, an accuracy such as one third is not rounded before it is averaged. MPS lacks that type.
        accuracy_dtype = torch.float32 if losses.device.type == "mps" else torch.float64
        return {
            "loss": losses.mean(),
            "reward_accuracy": (chosen_rewards > rejected_rewards).to(accuracy_dtype).mean(),
            "reward_margin": (chosen_rewards - rejected_rewards).mean(),
            "chosen_reward": chosen_rewards.mean(),
            "rejected_reward": rejected_rewards.mean(),
        }

    def losses_and_rewards(self, output: ModelOutput, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each pair's loss, with shape (pairs,), and each answer's reward, with shape (2, pairs)."""
        log_probabilities = answer_log_probabilities(output, batch)
        answer_lengths = (batch["shift_labels"] != IGNORE_INDEX).sum(-1).view(2, -1)
        # With a reference model, an answer's score is its log-probability minus the reference's. Without one, it is its
        # mean log-probability per token.
        scores = log_probabilities - batch[REFERENCE] if self.has_reference else log_probabilities / answer_lengths
        # IPO's loss divides each score by the length of the answer. Its rewards are not divided.
        chosen, rejected = (scores / answer_lengths) if self.loss_type == "ipo" else scores

        if self.loss_type == "dpo":
            losses = -F.logsigmoid(self.beta * (chosen - rejected))
        elif self.loss_type == "ipo":
            losses = (chosen - rejected - 1 / (2 * self.beta)) ** 2
        elif self.loss_type == "simpo":
            losses = -F.logsigmoid(self.beta * (chosen - rejected) - self.gamma)
        else:  # ORPO
            losses = -chosen - self.beta * F.logsigmoid(_log_odds(chosen) - _log_odds(rejected))
        return losses, self.beta * scores.detach()

    def describe(self) -> str:
        """Return the loss and its settings as a phrase for the summary that is logged when a run starts."""
        description = f"{self.loss_type} with beta {self.beta:g}"
        if self.loss_type == "simpo":
            description += f" and gamma {self.gamma:g}"
        return description


def _log_odds(log_probability: torch.Tensor) -> torch.Tensor:
    clamped = log_probability.clamp(max=-1e-7)  # An answer with probability 1 would have infinite odds.
    return log_probability - torch.log(-torch.expm1(clamped))
