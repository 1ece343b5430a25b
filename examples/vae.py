"""A VAE on scikit-learn's digits, with two weighted losses; then a classifier that starts from its encoder.

accelerate launch train.py --config configs/vae.yaml
accelerate launch train.py --config configs/vae_classifier.yaml
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from surestep import Task
from surestep.loggers import Image

WIDTH, TRAINING = 256, 1500


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)


def encoder() -> nn.Module:
    return nn.Sequential(nn.Linear(64, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU())


class VAE(nn.Module):
    def __init__(self, latent: int) -> None:
        super().__init__()
        self.encoder, self.posterior = encoder(), nn.Linear(WIDTH, 2 * latent)
        self.decoder = nn.Sequential(nn.Linear(latent, WIDTH), nn.GELU(), nn.Linear(WIDTH, 64))

    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        mean, log_variance = self.posterior(self.encoder(pixels)).chunk(2, -1)
        logits = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        return {
            "reconstruction_loss": 64 * F.binary_cross_entropy_with_logits(logits, pixels),
            "kl_loss": (mean**2 + log_variance.exp() - log_variance - 1).sum(-1).mean() / 2,
            "squared_error": F.mse_loss(logits.sigmoid(), pixels),
            "pixels": logits.sigmoid(),
        }


def task(latent: int = 12) -> Task:
    pixels, _ = digits()

    def reconstruct(trainer) -> dict:
        shown = pixels[TRAINING : TRAINING + 12]
        rows = torch.stack([shown, trainer.predict(shown)["pixels"]]).view(2, 12, 8, 8)
        return {
            "reconstructions": Image(
                rows.transpose(1, 2).reshape(16, 96).repeat_interleave(6, 0).repeat_interleave(6, 1)
            )
        }

    return Task(VAE(latent), pixels[:TRAINING], pixels[TRAINING:], sample_fn=reconstruct)


def classifier(labelled: int = 100) -> Task:
    pixels, labels = digits()
    model = nn.Sequential()
    model.encoder, model.head = encoder(), nn.Linear(WIDTH, 10)  # init_from finds the encoder by its name.
    return Task(
        model,
        TensorDataset(pixels[:labelled], labels[:labelled]),
        TensorDataset(pixels[TRAINING:], labels[TRAINING:]),
        loss_fn=lambda logits, batch: F.cross_entropy(logits, batch[1]),
        metrics={"accuracy": lambda logits, batch: logits.argmax(-1) == batch[1]},
    )
