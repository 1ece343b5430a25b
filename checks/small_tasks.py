"""Tasks for layouts.py and chaos.py."""

import json
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from surestep import Callback, Task
from surestep.storage.tensors import local_part

VOCABULARY, WIDTH = 61, 48


class Sequences:
    """Counting sequences of 6 to 30 tokens, of which a varying part is labelled. Some inputs are garbled at random."""

    def __init__(self, size):
        rng = np.random.RandomState(size)
        self.rows = [
            (rng.randint(VOCABULARY) + np.arange(rng.randint(7, 32)) * rng.randint(1, 4)) % VOCABULARY
            for _ in range(size)
        ]
        self.lengths = [len(row) - 1 for row in self.rows]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = torch.tensor(self.rows[index])
        inputs, labels = row[:-1].clone(), row[1:].clone()
        labels[: index % len(labels)] = -100
        if random.random() < 0.5:
            inputs[np.random.randint(len(inputs))] = torch.randint(VOCABULARY, ())
        return inputs, labels


def pad(examples):
    inputs, labels = zip(*examples, strict=True)
    return {"inputs": nn.utils.rnn.pad_sequence(inputs, True), "labels": nn.utils.rnn.pad_sequence(labels, True, -100)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attend = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.drop = nn.Dropout(0.1)

    def forward(self, hidden):
        heads = self.attend(self.norm(hidden)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        hidden = hidden + self.drop(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return hidden + self.drop(self.mlp(hidden))


class Transformer(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(32, WIDTH)
        self.blocks, self.head = nn.Sequential(*(Block() for _ in range(layers))), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, inputs, labels):
        hidden = self.tokens(inputs) + self.places(torch.arange(inputs.shape[1], device=inputs.device))
        return F.cross_entropy(self.head(self.blocks(hidden)).flatten(0, 1), labels.flatten())


class Probe(Callback):
    """Stops at a step, and notes the bytes that the fullest rank holds, read from the live tensors."""

    def __init__(self, stop):
        self.stop = stop

    def on_step_end(self, trainer):
        if trainer.train_state["step"] == self.stop:
            trainer.stop()

    def on_train_end(self, trainer):
        weights = [local_part(parameter) for parameter in trainer.model.parameters()]
        state = [tensor for entry in trainer.optimizer.state.values() for tensor in entry.values() if tensor.ndim]
        mine = torch.tensor([[sum(tensor.nbytes for tensor in kind) for kind in (weights, state)]])
        sizes = trainer.accelerator.gather(mine.to(trainer.accelerator.device)).amax(0).tolist()
        if trainer.accelerator.is_main_process:
            (trainer.work_dir / "bytes.json").write_text(json.dumps(sizes))


def transformer(layers: int = 2, stop: int = 0):
    return Task(Transformer(layers), Sequences(240), Sequences(37), collate_fn=pad, callbacks=[Probe(stop)])
