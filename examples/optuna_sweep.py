"""Search a learning rate and a width with Optuna, which prunes the trials that fall behind.

python examples/optuna_sweep.py runs/sweep
surestep compare runs/sweep/*
"""

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from surestep import Callback, Trainer

TRAINING = 1500


def digits() -> tuple[TensorDataset, TensorDataset]:
    pixels, labels = load_digits(return_X_y=True)
    pixels, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    return TensorDataset(pixels[:TRAINING], labels[:TRAINING]), TensorDataset(pixels[TRAINING:], labels[TRAINING:])


def make_model(width: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 10))


class Prune(Callback):
    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial

    def on_log(self, trainer: Trainer, figures: Mapping[str, float]) -> None:
        if "eval/loss" in figures:
            self.trial.report(figures["eval/loss"], trainer.train_state["step"])
            if self.trial.should_prune():
                raise optuna.TrialPruned


def objective(trial: optuna.Trial, folder: Path, epochs: int) -> float:
    trainer = Trainer(
        make_model(trial.suggest_categorical("width", [16, 64, 256])),
        *digits(),
        loss_fn=nn.CrossEntropyLoss(),
        lr=trial.suggest_float("lr", 1e-4, 1e-1, log=True),
        batch_size=100,
        num_epoch=epochs,
        callbacks=[Prune(trial)],
        work_dir=folder / f"trial_{trial.number}",
        progress="none",
    )
    return trainer.train()["eval/loss"]


def sweep(folder: Path, trials: int = 20, epochs: int = 10) -> optuna.Study:
    """Run more trials. The study is kept in `folder`, so a second call goes on with new trial numbers."""
    folder.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        study_name="digits",
        storage=f"sqlite:///{folder / 'study.db'}",
        load_if_exists=True,
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))
    study.optimize(partial(objective, folder=folder, epochs=epochs), n_trials=trials)
    return study


if __name__ == "__main__":
    best = sweep(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/sweep")).best_trial
    print(f"Trial {best.number} has the lowest validation loss, {best.value:.4f}, with {best.params}.")
