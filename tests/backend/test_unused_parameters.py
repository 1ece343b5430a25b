"""A parameter without a gradient is not updated, on any back end that takes the model."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import research
import toys
from conftest import layouts
from research import Net, assert_follows, plain_loop
from surestep import SurestepError, seeding


def decayed(make_model, **given):
    model = make_model()
    return {"model": model, "optimizers": torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.5), **given}


def plain_decayed(make_model, **more):
    given = decayed(make_model)
    return plain_loop(given["model"], [given["optimizers"]], **more)


class Branches(Net):
    """Few examples take one branch, none takes another, and only the loss uses the scale."""

    def __init__(self):
        super().__init__()
        self.rare, self.never, self.scale = nn.Linear(5, 3), nn.Linear(2, 2), nn.Parameter(torch.ones(3))

    def forward(self, x):
        logits = super().forward(x)
        is_rare = x[:, :1] > research.pairs().tensors[0][:, 0].topk(3).values[-1]  # Two examples: so not every step.
        return (logits + self.rare(x) * is_rare if is_rare.any() else logits), self.scale


def scaled_loss(output, batch):
    return F.cross_entropy(output[0] * output[1], batch[1])


@pytest.mark.parametrize(
    ("layout", "batch_size"), [("ddp", 2), ("ddp3", 2), ("ddp3", 4), ("fsdp3", 2)], indirect=["layout"]
)
def test_parameters_that_some_ranks_or_none_use(tmp_path, layout, batch_size):
    recipe = partial(decayed, Branches, loss_fn=scaled_loss, batch_size=batch_size)
    assert_follows(tmp_path, layout.run, recipe, plain_decayed(Branches, loss=scaled_loss))


class Bert(nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        torch.manual_seed(0)
        sizes = {"vocab_size": 9, "hidden_size": 4, "intermediate_size": 4, "max_position_embeddings": 5}
        dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.5}
        self.bert = BertModel(BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes, **dropout))
        self.bert.encoder.layer[0].attention.self.key.bias = None  # Its gradient is rounding noise, which Adam scales.

    def forward(self, x):
        return self.bert((x.abs() * 2).long()).last_hidden_state.mean(1)


@layouts("ddp3", "zero1", "zero2", "zero3", "fsdp")
def test_berts_pooler_stays_as_it_was(tmp_path, layout):
    layout.run(research.train, tmp_path, partial(decayed, Bert))
    weights = toys.weights(tmp_path)
    assert toys.difference(weights, plain_decayed(Bert)) < 1e-4
    assert torch.equal(weights["bert.pooler.dense.weight"], Bert().bert.pooler.dense.weight)


class Speech(nn.Module):
    def __init__(self):
        from transformers import Wav2Vec2Config, Wav2Vec2Model

        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 3, "num_attention_heads": 1}
        convolutions = {"conv_dim": [4], "conv_kernel": [2], "conv_stride": [1], "num_conv_pos_embeddings": 2}
        more = {"num_conv_pos_embedding_groups": 1, "mask_time_prob": 0.0, "layerdrop": 0.7}
        self.speech = Wav2Vec2Model(Wav2Vec2Config(**sizes, **convolutions, **more))

    def forward(self, x):
        return self.speech(x).last_hidden_state.mean(1)


def with_momentum():
    model = Speech()
    return {"model": model, "optimizers": torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)}


def plain_layerdrop():
    """Which layers are dropped is drawn for each micro-batch, from the seed that docs/architecture.md describes."""
    given, steps = with_momentum(), []

    def micro_batches(x):
        outputs = []
        for index, part in enumerate(x.split(2)):
            seeding.reseed(42, seeding.FORWARD, steps[-1] + 1, index)
            outputs.append(Speech.forward(given["model"], part))
        return torch.cat(outputs)

    given["model"].forward = micro_batches
    return plain_loop(given["model"], [given["optimizers"]], before=steps.append)


@layouts("ddp", "ddp3")
def test_wav2vec2s_layerdrop(tmp_path, layout):
    layout.run(research.train, tmp_path, with_momentum)
    assert toys.difference(toys.weights(tmp_path), plain_layerdrop()) < 1e-4


@layouts("zero2", "zero3", "fsdp")
def test_layerdrop_is_refused_where_all_ranks_must_run_the_same_layers(tmp_path, layout):
    for error in layout.attempt(research.train, tmp_path, with_momentum):
        assert isinstance(error, SurestepError) and "speech.encoder has a layerdrop of 0.7" in str(error), error


def count_examples(batch):
    return len(batch[1])


class TwoHeads(Net):
    """The first feature of a batch chooses its head."""

    def __init__(self):
        super().__init__()
        self.other_head = nn.Linear(6, 3)

    def forward(self, x):
        return (self.head if x[0, 0] > 0 else self.other_head)(self.middle(self.encoder(x)))


@pytest.mark.parametrize(
    ("deepspeed", "words"), [("zero1", "mixed up their gradients"), ("zero2", "mixed up their gradients")]
)
def test_zero_refuses_parameters_that_come_and_go(tmp_path, two, deepspeed, words):
    given = {"model": TwoHeads(), "batch_size": 4, "batch_weight": count_examples, "deepspeed": deepspeed}
    for error in two.attempt(research.train, tmp_path, **given):
        assert isinstance(error, SurestepError) and words in str(error) and "head.weight" in str(error), error


class TwoTasks(Net):
    """The second loss has a head of its own, and is a mean over nothing in most micro-batches."""

    def __init__(self):
        super().__init__()
        self.other_head = nn.Linear(7, 3)

    def forward(self, x, y):
        hidden = self.encoder(x)
        rare_loss = (self.other_head(hidden).square().sum(1) * (y == 0)).sum() / (y == 0).sum()
        return {"main_loss": F.cross_entropy(self.head(self.middle(hidden)), y), "rare_loss": rare_loss}


def two_tasks():
    def weigh(batch):
        return {"main_loss": len(batch[1]), "rare_loss": int((batch[1] == 0).sum())}

    return {"model": TwoTasks(), "loss_fn": None, "batch_weight": weigh}


@layouts("ddp3", "zero2", "zero3")
def test_a_loss_term_that_some_ranks_lack(tmp_path, layout):
    research.train(tmp_path / "one", two_tasks)
    layout.run(research.train, tmp_path / "several", two_tasks, **research.partitioning_all(tmp_path, layout))
    toys.assert_close(tmp_path / "one", tmp_path / "several")


def test_zero_on_one_rank_refuses_a_parameter_that_only_some_steps_use(tmp_path, one):
    given = {"model": TwoHeads(), "batch_size": research.SIZE, "batch_weight": count_examples, "deepspeed": "zero2"}
    (error,) = one.attempt(research.train, tmp_path, **given)
    assert isinstance(error, SurestepError) and "in some steps and not in others" in str(error), error
