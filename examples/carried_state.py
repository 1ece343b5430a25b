"""Truncated backpropagation through time: a GRU reads a long text, and carries its hidden state from step to step.

accelerate launch train.py --task examples/carried_state.py:task --train_data book.txt \
    --global_batch_size 32 --shuffle false --lr 3e-3

The text is cut into `global_batch_size` lanes, and each step reads the next window of every lane. The lanes' hidden
states are a buffer of the model, so checkpoints hold them.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from surestep import Config, SurestepError, Task, gather_rows


class Windows(torch.utils.data.Dataset):
    """The first window of each lane, then the second of each, and so on."""

    def __init__(self, tokens: torch.Tensor, lanes: int, window: int) -> None:
        self.tokens = tokens[: len(tokens) // lanes * lanes].view(lanes, -1)
        self.window = window

    def __len__(self) -> int:
        lanes, length = self.tokens.shape
        return lanes * ((length - 1) // self.window)

    def __getitem__(self, index: int) -> dict:
        position, lane = divmod(index, len(self.tokens))
        piece = self.tokens[lane, position * self.window : (position + 1) * self.window + 1]
        return {"inputs": piece[:-1], "labels": piece[1:], "lane": lane, "continues": position > 0}


class ByteModel(nn.Module):
    def __init__(self, lanes: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 256)
        self.register_buffer("carried", torch.zeros(lanes, width))

    def forward(self, inputs, labels, lane, continues) -> torch.Tensor:
        start = torch.where(continues[:, None], self.carried[lane], 0)  # Each epoch begins with zeros.
        hidden, last = self.gru(self.embed(inputs), start[None])
        if self.training:  # An evaluation leaves the training's state alone.
            all_lanes, _ = gather_rows(lane)  # Every rank keeps the states of all lanes.
            all_states, _ = gather_rows(last[0].detach())
            self.carried[all_lanes] = all_states.to(self.carried.dtype)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def task(config: Config, train_data: str, width: int = 256, window: int = 64) -> Task:
    lanes = config.global_batch_size
    if config.shuffle or not lanes:
        raise SurestepError("Each step must read on in every lane. Give global_batch_size, and set shuffle to false.")
    tokens = torch.tensor(list(Path(train_data).read_bytes()))
    split = len(tokens) * 9 // 10
    # Each lane of the validation set is one long window, so it needs no carried state.
    val_set = Windows(tokens[split:], lanes, window=(len(tokens) - split) // lanes - 1)
    return Task(ByteModel(lanes, width), Windows(tokens[:split], lanes, window), val_set)
