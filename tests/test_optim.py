import torch
from torch import nn

from surestep import Trainer


def test_biases_and_norm_weights_do_not_decay_whatever_they_are_called(tmp_path):
    model = nn.ModuleDict(
        {"a": nn.LayerNorm((3, 4)), "norm": nn.Linear(4, 1), "b": nn.MultiheadAttention(4, 1, add_bias_kv=True)}
    )
    model.gain = nn.Parameter(torch.ones(1, 4, 1, 1))
    groups = Trainer(model, work_dir=tmp_path).optimizer.param_groups
    decayed = {parameter for group in groups if group["weight_decay"] for parameter in group["params"]}
    names = {name for name, parameter in model.named_parameters() if parameter in decayed}
    assert names == {"norm.weight", "b.in_proj_weight", "b.out_proj.weight"}
    assert all(group["fused"] for group in groups)
