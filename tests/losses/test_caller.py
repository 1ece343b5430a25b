"""The kinds of examples and models that people try first."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import research
import toys
from conftest import layouts
from research import Net, assert_follows, plain_loop
from surestep import SurestepError


@dataclass(frozen=True)
class Example:
    x: torch.Tensor
    label: int
    name: str
    mask: torch.Tensor | None = None


def test_dataclass_examples(tmp_path):
    data = [Example(x, int(y), "text") for x, y in research.pairs()]
    research.train(tmp_path, train_dataset=data, loss_fn=nn.CrossEntropyLoss())
    assert toys.difference(toys.weights(tmp_path), plain_loop(Net())) < 2e-5


def test_an_index_after_the_target_is_no_label(tmp_path):
    data = [(x, torch.tensor(-100 if index % 3 else int(y)), index) for index, (x, y) in enumerate(research.pairs())]
    research.train(tmp_path, train_dataset=data, shuffle=False)
    assert toys.difference(toys.weights(tmp_path), plain_loop(Net(), data=data, shuffle=False)) < 2e-5


class Masked(Net):
    def forward(self, x, mask=None):
        return super().forward(x)


def test_a_target_that_would_go_to_an_optional_argument_is_refused(tmp_path):
    data = [(x, y, index) for index, (x, y) in enumerate(research.pairs())]
    with pytest.raises(SurestepError, match=r'optional argument "mask".*batch\[:2\]'):
        research.train(tmp_path / "a", model=Masked(), train_dataset=data)
    research.train(tmp_path / "a", model=Masked(), train_dataset=data, batch_fn=lambda batch: batch[:2])
    research.train(tmp_path / "b", model=Masked())
    for name in "ab":
        assert toys.difference(toys.weights(tmp_path / name), plain_loop(Net())) < 2e-5


def test_a_padding_mask_goes_to_an_optional_mask(tmp_path):
    class Padded(Net):
        def forward(self, x, mask=None):
            return super().forward(x * mask)

    data = [(x, torch.arange(5) <= index % 5, y) for index, (x, y) in enumerate(research.pairs())]
    research.train(tmp_path, model=Padded(), train_dataset=data, loss_fn=nn.CrossEntropyLoss())
    expected = plain_loop(Net(), data=[(x * mask, y) for x, mask, y in data])
    assert toys.difference(toys.weights(tmp_path), expected) < 2e-5


def lazy():
    return {"model": nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(3))}


@layouts("single", "ddp")
def test_lazy_modules(tmp_path, layout):
    model = research.trainer(tmp_path / "start", **lazy()).model
    assert_follows(tmp_path, layout.run, lazy, plain_loop(model))


class Physics(Net):
    def forward(self, x):
        x = x.clone().requires_grad_(True)
        (slope,) = torch.autograd.grad((y := super().forward(x)).sum(), x, create_graph=True)
        return (slope - 1).square().mean() + y.square().mean()


def physics():
    return {"model": Physics(), "loss_fn": None, "val_dataset": research.pairs(7), "eval_strategy": "epoch"}


@layouts("single", "ddp", "zero2")
def test_eval_grad(tmp_path, layout):
    expected = plain_loop(model := Physics(), loss=lambda output, _: output)
    assert_follows(tmp_path, layout.run, physics, expected, eval_grad=True)
    loss = model(research.pairs(7).tensors[0]).item()
    assert toys.column(tmp_path / "broken", "eval/loss")[-1][1] == pytest.approx(loss, 1e-4)
    with pytest.raises(SurestepError, match="Set eval_grad to true"):
        research.train(tmp_path / "off", physics)


def test_a_short_epoch_logs_its_training_loss_with_its_eval(tmp_path):
    for name, log_step in (("every", 1), ("short", 50)):
        research.train(tmp_path / name, val_dataset=research.pairs(7), eval_strategy="epoch", log_step=log_step)
    means = torch.tensor([loss for _, loss in toys.column(tmp_path / "every")]).view(3, 3).mean(1).tolist()
    assert dict(toys.column(tmp_path / "short")) == pytest.approx(dict(zip((3, 6, 9), means, strict=True)))


def test_a_tokenized_dataset_may_keep_its_text(tmp_path, tiny_models):
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models / "bert")
    texts = ["good film " * (1 + index % 4) for index in range(9)]
    data = datasets.Dataset.from_dict({"text": texts, "label": [index % 2 for index in range(9)]})
    data = data.map(lambda row: tokenizer(row["text"], return_offsets_mapping=True))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_models / "bert")
    collator = transformers.DataCollatorWithPadding(tokenizer)
    given = {"train_dataset": data, "val_dataset": data, "collate_fn": collator, "loss_fn": None}
    figures, said = research.train(tmp_path, model=model, max_steps=2, eval_strategy="epoch", **given)
    logits = model.eval()(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    assert figures["eval/loss"] == pytest.approx(F.cross_entropy(logits, torch.arange(9) % 2).item(), 1e-5)
    assert "does not take text, offset_mapping" in said
