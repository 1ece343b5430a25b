"""adamw_8bit and paged_adamw_8bit train as bitsandbytes does under transformers' Trainer, and resume exactly."""

import warnings

import pytest
import torch
from torch import nn

import toys
from conftest import layouts
from surestep import SurestepError, Trainer

bitsandbytes = pytest.importorskip("bitsandbytes")

WIDTH = 256  # The embedding and the hidden layer are then large enough for 8-bit state.


def trainer(work_dir, model=None, **options):
    return toys.trainer(work_dir, model=model or toys.Tagger(0.2, WIDTH), **{"optimizer": "adamw_8bit"} | options)


@pytest.mark.parametrize("name", ["adamw_8bit", "paged_adamw_8bit"])
def test_it_trains_like_bitsandbytes_in_a_plain_loop(tmp_path, name):
    data = toys.Tokens(8)
    options = {"batch_size": 8, "shuffle": False, "max_steps": 5, "max_grad_norm": 0, "weight_decay": 0.1, "lr": 0.01}
    options |= {"lr_scheduler": "constant", "optimizer_args": {"betas": [0.8, 0.9]}, "log_to": "none"}
    ours = Trainer(toys.Tagger(0, WIDTH), data, collate_fn=toys.pad, optimizer=name, work_dir=tmp_path, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Paged")
        ours.train()

    model = toys.Tagger(0, WIDTH)
    vectors = [parameter for parameter in model.parameters() if parameter.ndim < 2]
    groups = [{"params": [model.hidden.weight, model.head.weight]}, {"params": vectors, "weight_decay": 0}]
    settings = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}
    optimizers = [
        bitsandbytes.optim.AdamW8bit(groups, **settings),
        bitsandbytes.optim.AdamW32bit([model.embed.weight], **settings),  # transformers keeps embeddings in 32 bits.
    ]
    for _ in range(5):
        model.zero_grad()
        model(**toys.pad([data[index] for index in range(8)]))["loss"].backward()
        for optimizer in optimizers:
            optimizer.step()
    assert toys.difference(ours.model.state_dict(), model.state_dict()) < 1e-6
    assert ours.optimizer.state[ours.model.hidden.weight]["state1"].dtype == torch.uint8


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"optimizer": "paged_adamw_8bit", "unfreeze": {"embed": 3}}),
        (torch.bfloat16, {"mixed_precision": "bf16"}),
        (torch.bfloat16, {"mixed_precision": "bf16", "pure_bf16": True}),
    ],
)
def test_it_resumes_bit_identically(tmp_path, dtype, options):
    for folder, stop in (("whole", None), ("parts", 5), ("parts", None)):
        made = trainer(tmp_path / folder, toys.Tagger(0.2, WIDTH).to(dtype), stop=stop, **options)
        made.train()
    toys.assert_same(tmp_path / "whole", tmp_path / "parts")
    dtypes = {tuple(state["state1"].shape): state["state1"].dtype for state in made.optimizer.state.values()}
    assert (dtypes[17, WIDTH], dtypes[301, WIDTH]) == (torch.uint8, torch.float32)


def test_its_state_survives_being_loaded_by_the_parameters_names(tmp_path):
    trainer(tmp_path / "whole").train()
    trainer(tmp_path / "first", stop=5).train()
    (checkpoint,) = toys.checkpoints(tmp_path / "first")
    trainer(tmp_path / "second", init_from=tmp_path / "first" / checkpoint, init_optimizer=True, init_step=True).train()
    assert toys.difference(toys.weights(tmp_path / "whole"), toys.weights(tmp_path / "second")) == 0


def refusal(work_dir, **options):
    with pytest.raises(SurestepError, match=r"AdamW8bit (works on|needs) whole"):
        trainer(work_dir, **options)


@layouts("zero2", "fsdp")
def test_sharding_is_refused(tmp_path, layout):
    layout.run(refusal, tmp_path)


def test_a_missing_package_a_missing_kernel_and_sparse_gradients_are_refused(tmp_path, monkeypatch):
    with pytest.raises(SurestepError, match="weight has sparse gradients, which adamw_8bit cannot take"):
        Trainer(nn.Embedding(4, 4, sparse=True), optimizer="adamw_8bit", work_dir=tmp_path)

    def no_kernel(*arguments, **keywords):
        raise NotImplementedError("Could not run this operator.")

    monkeypatch.setattr(bitsandbytes.functional, "optimizer_update_8bit_blockwise", no_kernel)
    with pytest.raises(SurestepError, match="cannot run its 8-bit optimizers on cpu"):
        trainer(tmp_path)
    monkeypatch.setattr("surestep.errors.find_spec", lambda name: None)
    with pytest.raises(SurestepError, match="bitsandbytes is not installed"):
        trainer(tmp_path)
