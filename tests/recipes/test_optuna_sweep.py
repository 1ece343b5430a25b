"""The Optuna recipe, and what a pruned trial leaves behind."""

import json
import runpy

import numpy as np
import optuna
import pytest
import torch
import torch.nn.functional as F

import research
import toys
from command_lines import surestep
from dashboards import wandb_records
from launching import ROOT
from surestep import Callback

pytestmark = pytest.mark.slow


def plain_losses(example, width, lr, epochs):
    """The validation loss after each epoch of a plain loop with the Trainer's defaults."""
    model, (training, held_out) = example["make_model"](width), example["digits"]()
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / (15 * epochs))
    for epoch in range(epochs):
        for indices in np.random.RandomState([42, 1, epoch]).permutation(len(training)).reshape(15, -1):
            pixels, labels = training[indices]
            F.cross_entropy(model(pixels), labels).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        yield F.cross_entropy(model(held_out.tensors[0]), held_out.tensors[1]).item()


def test_every_trial_reports_a_plain_loops_losses_and_keeps_optunas_verdict(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/optuna_sweep.py"))
    trials = example["sweep"](tmp_path, trials=4, epochs=2).trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    for trial in trials:
        reported = list(trial.intermediate_values.values())
        assert reported == pytest.approx(list(plain_losses(example, **trial.params, epochs=2))[: len(reported)], 1e-4)
        status = toys.status(tmp_path / f"trial_{trial.number}")["status"]
        assert status == {"COMPLETE": "finished", "PRUNED": "pruned"}[trial.state.name]


class PrunesAt(Callback):
    def on_step_end(self, trainer):
        if trainer.train_state["step"] == 5:
            raise optuna.TrialPruned("behind the median")


def test_a_pruned_trial_has_not_failed_and_can_be_trained_on(tmp_path, said, capsys):
    with pytest.raises(optuna.TrialPruned):
        research.train(tmp_path, callbacks=[PrunesAt()], log_to="wandb", save_strategy="epoch")
    assert [record.exit.exit_code for record in wandb_records(tmp_path) if record.HasField("exit")] == [0]
    assert "error" not in toys.status(tmp_path) and not toys.record(tmp_path)["finished"]
    surestep("show", tmp_path)
    assert "pruned, at step 5 of 9" in said[-1] and "behind the median" in said[-1] and " left" not in said[-1]
    capsys.readouterr()
    surestep("show", tmp_path, "--json")
    assert json.loads(capsys.readouterr().out)["status"] == "pruned"
    research.train(tmp_path)
    assert toys.difference(toys.weights(tmp_path), research.plain_loop(research.Net())) < 2e-5


def test_all_ranks_go_on_to_the_next_trial(tmp_path, two):
    errors = two.attempt(research.train, tmp_path / "first", callbacks=[PrunesAt()])
    assert [type(error) for error in errors] == [optuna.TrialPruned] * 2
    two.run(research.train, tmp_path / "second")
    assert [toys.status(tmp_path / name)["status"] for name in ("first", "second")] == ["pruned", "finished"]
