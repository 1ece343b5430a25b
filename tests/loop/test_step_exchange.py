"""The ranks' exchange before a step."""

import pytest
import torch

from surestep import SurestepError, Trainer


def train_with_a_key_for_each_rank(work_dir):
    def batch_weight(batch):
        return {f"loss_{torch.distributed.get_rank()}": 2}

    model, data = torch.nn.Linear(3, 1), torch.ones(8, 3)
    options = {"batch_size": 2, "log_to": "none", "work_dir": work_dir}
    with pytest.raises(SurestepError, match=r"keys \['loss_0'\], then \['loss_1'\]"):
        Trainer(model, data, loss_fn=lambda output, batch: output.mean(), batch_weight=batch_weight, **options).train()


def test_weights_under_different_keys_are_not_added_across_ranks(tmp_path, two):
    two.run(train_with_a_key_for_each_rank, tmp_path)
