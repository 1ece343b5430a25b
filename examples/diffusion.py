"""A diffusion model of scikit-learn's digits, with an EMA of its weights. It needs diffusers.

accelerate launch train.py --task examples/diffusion.py:task --enable_ema --batch_size 64 --lr 1e-3 --num_epoch 50

The evaluations, the samples and final/ use the EMA. `UNet2DModel.from_pretrained` opens final/.
"""

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel
from sklearn.datasets import load_digits

from surestep import Task, Trainer
from surestep.loggers import Image


def task(width: int = 32, timesteps: int = 200, images: int = 1797) -> Task:
    pixels = torch.tensor(load_digits().images[:images, None] / 8 - 1, dtype=torch.float32)
    scheduler = DDPMScheduler(timesteps, beta_schedule="squaredcos_cap_v2")
    unet = UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(width, width),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )

    def add_noise(clean: torch.Tensor) -> dict[str, torch.Tensor]:
        noise = torch.randn_like(clean)
        timestep = torch.randint(timesteps, (len(clean),), device=clean.device)
        return {"sample": scheduler.add_noise(clean, noise, timestep), "timestep": timestep, "noise": noise}

    def sample(trainer: Trainer) -> dict[str, Image]:
        digits = torch.randn(8, 1, 8, 8, device=trainer.runtime.device)
        for timestep in scheduler.timesteps:
            noise = trainer.runtime.forward({"sample": digits, "timestep": timestep}).sample
            digits = scheduler.step(noise, timestep, digits).prev_sample
        return {"digits": Image(torch.cat(list(digits), dim=-1).clamp(-1, 1) / 2 + 0.5)}

    held_out = images // 8
    return Task(
        unet,
        list(pixels[held_out:]),
        list(pixels[:held_out]),
        batch_fn=add_noise,
        loss_fn=lambda output, batch: F.mse_loss(output.sample, batch["noise"]),
        sample_fn=sample,
    )
