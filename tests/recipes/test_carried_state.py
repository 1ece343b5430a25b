"""examples/carried_state.py, against a plain loop that carries the hidden state in a variable."""

import pytest
import torch
import torch.nn.functional as F

import toys
from conftest import layouts
from examples.carried_state import task
from surestep import Config, Trainer

LANES, WINDOW, STEPS = 6, 4, 7  # An epoch has 4 steps. On two ranks, one of them runs a dummy batch.
OPTIONS = {"global_batch_size": LANES, "batch_size": 2, "shuffle": False, "max_steps": STEPS, "eval_step": 2}
OPTIONS |= {"lr": 1e-2, "weight_decay": 0, "log_step": 1, "log_to": "none", "progress": "none"} | toys.CONSTANT


def build(file):
    torch.manual_seed(0)
    return task(Config(**OPTIONS), file, width=9, window=WINDOW)


def train(work_dir, file, stop=None, **options):
    made = build(file)
    options |= {"work_dir": work_dir, "callbacks": [toys.StopAt(stop)]}
    trainer = Trainer(made.model, made.train_dataset, made.val_dataset, **OPTIONS, **options)
    trainer.train()
    return toys.layout_of(trainer)


def plain_loop(file):
    model = build(file).model
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    lanes = torch.tensor(list(file.read_bytes()[:108])).view(LANES, -1)
    losses, state = [], None
    for step in range(STEPS):
        start = step % 4 * WINDOW
        hidden, state = model.gru(model.embed(lanes[:, start : start + WINDOW]), state.detach() if start else None)
        loss = F.cross_entropy(model.head(hidden).mT, lanes[:, start + 1 : start + WINDOW + 1])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.state_dict() | {"carried": state[0]}, losses


@layouts("single", "ddp", "zero3", "fsdp")
def test_the_state_is_carried_through_evaluations_and_a_resume(tmp_path, layout):
    file = tmp_path / "text.txt"
    file.write_text(("the quick brown fox jumps over the lazy dog. " * 3)[:120])
    weights, losses = plain_loop(file)
    for name, stop in (("unbroken", None), ("broken", 3), ("broken", None)):
        assert layout.run(train, tmp_path / name, file, stop)[0] == (layout.world, layout.stage)
    assert toys.difference(toys.weights(tmp_path / "unbroken"), weights) < 1e-4
    assert [loss for _, loss in toys.column(tmp_path / "unbroken")] == pytest.approx(losses, 1e-5)
    assert len(toys.column(tmp_path / "unbroken", "eval/loss")) == 4
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")
