"""A language model's loss: the next token's, and a mixture of experts' for its routers."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...callbacks import Callback
from ...data.batches import IGNORED
from ...data.containers import to_device
from ...losses.hf_caller import TokenLoss
from ...messages import WrappedLogger
from ..context import TaskContext
from ..text.token_cache import Encoded

if TYPE_CHECKING:
    from ...engine import Trainer

log = WrappedLogger(__name__)

_ROUTER_FACTORS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


def perplexity(figures: dict[str, float]) -> float:
    return math.exp(min(figures["loss"], 700))


def router_factor(model: Any) -> float:
    """Of the loss that balances the experts. 0 where the model has none, or is not asked for it."""
    config = model.config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return 0.0
    factors = (getattr(owner, name, None) for owner in (model, config) for name in _ROUTER_FACTORS)
    return float(next((each for each in factors if each is not None), 0.0))


def warn_if_routers_were_left_out(context: TaskContext) -> None:
    if context.stored and not context.is_eval and "router loss" not in (context.stored.get("task") or {}):
        log.warning(
            "This run has so far been trained without the routers' loss. From here on it is trained with it. To go on "
            "as before, give --model_kwargs output_router_logits=false."
        )
    context.settled["router loss"] = True


class WithRouterLoss(TokenLoss):
    """The routers' loss depends on which examples share a batch, so it is left out of eval, whose figures do not."""

    def __init__(self, model: Any, factor: float) -> None:
        super().__init__()
        self.model, self.factor = model, factor

    def __call__(self, output: Any, batch: dict[str, Any]) -> Any:
        return self.parts(output, batch) if self.model.training else output.loss

    def parts(self, output: Any, batch: dict[str, Any]) -> dict[str, Any]:
        tokens, routers = output.loss, getattr(output, "aux_loss", None)
        if not torch.is_tensor(routers):
            return {"loss": tokens}
        return {"loss": tokens + self.factor * routers, "token_loss": tokens, "router_loss": routers}


class CheckLoss(Callback):
    """The model is never given labels, so its own loss may have a term that ours lacks. One example shows that."""

    def __init__(self, loss: WithRouterLoss) -> None:
        self.loss = loss

    def on_train_start(self, trainer: "Trainer") -> None:
        ids = np.array([1, 2, 3, 1, 3, 2, 2, 1])
        batch = to_device(
            trainer.data_pipeline.batch_loader.collate_fn([Encoded(ids, ids != 3)]), trainer.run.ranks.device
        )
        labels = torch.from_numpy(np.where(ids != 3, ids, IGNORED))[None].to(trainer.run.ranks.device)
        whole = {"input_ids": torch.from_numpy(ids)[None].to(labels.device), "labels": labels, "use_cache": False}
        with trainer.evaluating(), torch.compiler.set_stance("force_eager"):
            ours = float(self.loss.parts(trainer.eval_runner.forward(batch), batch)["loss"])
            output = trainer.eval_runner.forward(whole)
        if (own := getattr(output, "loss", None)) is None:
            return
        # The decoders of BART's kind expect labels that are shifted already.
        unshifted = float(torch.nn.functional.cross_entropy(output.logits[0].float(), labels[0]))
        is_fp32 = trainer.config.mixed_precision == "no" and output.logits.dtype == torch.float32
        if not any(math.isclose(float(own), each, rel_tol=1e-4 if is_fp32 else 2e-2) for each in (ours, unshifted)):
            log.warning(
                f"On a trial example, the model's own loss is {float(own):.5f}, and the one that is trained here is "
                f"{ours:.5f}. Whatever else the model adds to the next token's cross-entropy is not trained. To train "
                "it, give the model and batches with labels to a Trainer, or to a task of your own."
            )
