"""BYOL on scikit-learn's digits: a student learns to predict what its momentum teacher makes of another view.

accelerate launch train.py --task examples/momentum_teacher.py:task --batch_size 128 --lr 3e-3 --num_epoch 30
"""

import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from surestep import Callback, Task, Trainer


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, outputs, bias=False))


class Student(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = mlp(64, width, 32)
        self.predictor = mlp(32, width, 32)

    def forward(self, view: torch.Tensor) -> torch.Tensor:
        return self.predictor(self.encoder(view))


def two_views(images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two noisy copies of the images. The student gets the first, and the teacher the second."""
    first, second = (F.dropout(images, 0.2) + 0.1 * torch.randn_like(images) for _ in range(2))
    return first, second


class MomentumTeacher(Callback):
    def __init__(self, teacher: nn.Module, momentum: float) -> None:
        self.teacher = teacher
        self.momentum = momentum

    def on_train_start(self, trainer: Trainer) -> None:
        self.teacher.train()  # Its BatchNorm normalizes by the batch, and keeps statistics of its own.

    def on_step_end(self, trainer: Trainer) -> None:
        encoder = trainer.model.encoder
        with trainer.full_weights(encoder):
            for slow, fast in zip(self.teacher.parameters(), encoder.parameters(), strict=True):
                slow.lerp_(fast, 1 - self.momentum)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self.teacher.state_dict()

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.teacher.load_state_dict(state)


def task(width: int = 256, momentum: float = 0.99, images: int = 1792) -> Task:
    pixels = torch.tensor(load_digits().data[:images] / 16, dtype=torch.float32)
    student = Student(width)
    teacher = copy.deepcopy(student.encoder)

    def loss(prediction: torch.Tensor, views: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return 2 - 2 * F.cosine_similarity(prediction, teacher(views[1])).mean()

    return Task(
        student,
        list(pixels),
        batch_fn=two_views,
        loss_fn=loss,
        companions={"teacher": teacher},
        callbacks=[MomentumTeacher(teacher, momentum)],
    )
