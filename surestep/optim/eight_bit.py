"""bitsandbytes' AdamW with 8-bit state, for the `optimizer` names adamw_8bit and paged_adamw_8bit.

As in transformers' Trainer, embeddings keep 32-bit state, since their gradients vary too much for 8 bits. transformers
arranges that through a table that is global to the process and goes by the identity of each parameter. Here it is the
setting `optim_bits` of a parameter group, which still applies when fp32 master weights replace the parameters.

Only factory.py imports this module, and only on demand, since bitsandbytes is optional.
"""

from collections.abc import Sequence

import bitsandbytes
import torch

from ..errors import SurestepError
from ..user_types import StateDict

_PAGING_DEVICES = ("cuda", "xpu")
_MIN_8BIT_SIZE = 4096  # bitsandbytes gives a smaller tensor 32-bit state.


class AdamW8bit(bitsandbytes.optim.AdamW):
    """AdamW with 8-bit state, except in the groups whose `optim_bits` is 32. Checkpoints store this class's name."""

    pages = False

    def __init__(
        self,
        params: Sequence[StateDict],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        min_8bit_size: int = _MIN_8BIT_SIZE,
    ) -> None:
        # Paging does not change the results. On a CPU there is nowhere to page to, and bitsandbytes would warn.
        is_paged = self.pages and params[0]["params"][0].device.type in _PAGING_DEVICES
        super().__init__(params, lr, betas, eps, optim_bits=8, min_8bit_size=min_8bit_size, is_paged=is_paged)

    def get_config(self, gindex: int, pindex: int, group: StateDict) -> StateDict:
        return {**super().get_config(gindex, pindex, group), "optim_bits": group.get("optim_bits", 8)}


class PagedAdamW8bit(AdamW8bit):
    """The same optimizer, whose state moves to CPU memory when the GPU's memory is full."""

    pages = True


def check_device(device: torch.device) -> None:
    """Raise an error unless bitsandbytes can make an 8-bit update on `device`. That depends on its build."""
    weight = torch.zeros(_MIN_8BIT_SIZE, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    try:
        AdamW8bit([{"params": [weight]}]).step()
    except (RuntimeError, AssertionError, AttributeError) as error:  # NotImplementedError is a RuntimeError.
        reason = str(error).strip().partition("\n")[0][:200]
        raise SurestepError(
            f"bitsandbytes {bitsandbytes.__version__} cannot run its 8-bit optimizers on {device.type}: {reason} "
            "Upgrade bitsandbytes, or set optimizer to adamw."
        ) from None
