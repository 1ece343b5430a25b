"""The Python examples of the guides, run as they are written."""

import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import sklearn.metrics
import torch
import torch.nn.functional as F
import torchmetrics
from safetensors.torch import load_file
from torch import nn

import research
import surestep
import toys
from command_lines import jsonl, sums
from launching import ROOT
from research import Net, plain_loop

PAGES = "own_model callbacks losses datasets mixing optimization custom_training memory logging"
TEXT = "".join((ROOT / f"docs/guides/{page}.md").read_text() for page in PAGES.split())
BLOCKS = re.findall(r"(?s)```python.*?\n(.*?)```", TEXT)
TESTED = set()


def example(words):
    """Gives the test a function that runs the one block with these words, and returns its names."""
    (block,) = [each for each in BLOCKS if words in each]
    TESTED.add(block)

    def run(folder, **given):
        made = []

        def trainer(*arguments, **options):
            made.append(
                surestep.Trainer(*arguments, **toys.over_defaults(research.OPTIONS, options) | {"work_dir": folder})
            )
            return made[-1]

        names = {"torch": torch, "nn": nn, "F": F, "np": np, "math": math, "sklearn": sklearn, "surestep": surestep}
        names |= {"torchmetrics": torchmetrics, "Callback": surestep.Callback, "Trainer": trainer, "made": made}
        names |= {"model": Net(), "pairs": research.pairs(), "val_pairs": research.pairs(11)} | given
        exec(block, names)
        return names

    return pytest.mark.parametrize("run", [run], ids=[""])


def assert_trains_to(folder, trainer, expected):
    trainer.train()
    assert toys.difference(toys.weights(folder), expected) < 2e-5


@example("This resumes")
def test_the_first_trainer(tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run(tmp_path, model=toys.Tagger(), train_dataset=toys.Tokens(), val_dataset=toys.Tokens(11), pad=toys.pad)
    assert names["trainer"].finished and toys.status(tmp_path / "runs/first")["step"] == 18


@example('trainer.load("best")')
def test_loading_a_trained_model(tmp_path, run):
    toys.train(tmp_path, noisy=False)
    examples, expected = [toys.Tokens()[0]], toys.Tagger()
    expected.load_state_dict(load_file(tmp_path / "best/model.safetensors"))
    outputs = run(tmp_path, model=toys.Tagger(), pad=toys.pad, examples=examples)["outputs"]
    assert torch.allclose(outputs["logits"], expected(**toys.pad(examples))["logits"])


@pytest.mark.slow
@example("def with_my_callback")
def test_a_task_that_starts_from_a_built_in_one(tmp_path, run):
    task = run(tmp_path, MyCallback=surestep.Callback)["with_my_callback"](
        str(jsonl(tmp_path / "sums.jsonl", sums(20)))
    )
    assert type(task.callbacks[-1]) is surestep.Callback and task.model.peft_config["default"].r == 8


@example("def sample(")
def test_media(tmp_path, run, monkeypatch):
    monkeypatch.setitem(research.OPTIONS, "eval_strategy", "epoch")
    run(tmp_path)["made"][0].train()
    assert {"grid", "voice", "caption"} <= {path.name for path in (tmp_path / "media/sample").iterdir()}


@example("def build(")
def test_a_task(tmp_path, run):
    task = run(tmp_path, make_model=lambda hidden: toys.Tagger(width=hidden), load=str, pad=toys.pad)["build"](5)
    assert task.model.embed.embedding_dim == 5 and task.train_dataset == "data.pt"


@example("class Count(")
def test_a_callback(tmp_path, run):
    for stop in (4, None):
        research.train(tmp_path, stop=stop, callbacks=[count := run(tmp_path)["Count"]()])
    assert count.seen == research.STEPS


@example("trainer.runtime.forward")
def test_the_runtimes_forward_pass(tmp_path, run):
    examples = [toys.Tokens()[index] for index in range(3)]
    trainer = toys.trainer(tmp_path, noisy=False)
    trainer.model.register_forward_hook(lambda model, inputs, output: SimpleNamespace(**output))
    logits = run(tmp_path, trainer=trainer, examples=examples)["logits"]
    assert torch.equal(logits, toys.Tagger()(**toys.pad(examples))["logits"]) and not logits.requires_grad


@example("weight=class_weights")
def test_a_stock_loss(tmp_path, run):
    weights = torch.tensor([0.2, 1.0, 5.0])
    expected = plain_loop(Net(), loss=lambda logits, batch: F.cross_entropy(logits, batch[1], weights))
    assert_trains_to(tmp_path, run(tmp_path, class_weights=weights)["made"][0], expected)


@example("class Tempered")
def test_a_loss_with_parameters(tmp_path, run):
    names, model = run(tmp_path), Net()
    loss = names["Tempered"]()
    expected = plain_loop(model, [torch.optim.Adam([*model.parameters(), loss.log_scale], 1e-2)], loss=loss)
    assert_trains_to(tmp_path, names["made"][0], expected)


@example("def distill")
def test_a_companion(tmp_path, run):
    names = run(tmp_path, teacher=Net(seed=1))
    assert_trains_to(tmp_path, names["made"][0], plain_loop(Net(), loss=names["distill"]))


@example("class Clamp")
def test_editing_weights(tmp_path, run):
    model = Net()
    expected = plain_loop(model, after=lambda _: model.head.bias.data.clamp_(-0.1, 0.1))
    assert toys.difference(expected, plain_loop(Net())) > 1e-3
    assert_trains_to(tmp_path, research.trainer(tmp_path, callbacks=[run(tmp_path)["Clamp"]()]), expected)


@example("def mixup")
def test_mixup(tmp_path, run):
    (trainer,), (x, y) = run(tmp_path)["made"], research.pairs(11).tensors
    trainer.train()
    assert trainer.batch[1].shape == (2, 3)
    assert trainer.evaluate()["loss"] == pytest.approx(F.cross_entropy(trainer.model(x), y).item())


@example("def contrastive")
def test_gathering(tmp_path, run):
    images, texts = research.pairs(8).tensors[0].split(4)
    assert run(tmp_path)["contrastive"]((images, texts), None) == F.cross_entropy(images @ texts.T, torch.arange(4))


@example('"perplexity"')
def test_metrics_of_tokens(tmp_path, run):
    batch = toys.pad([toys.Tokens(11)[index] for index in range(11)])
    output, counts = toys.Tagger()(**batch), batch["labels"] != -100
    accuracy = sklearn.metrics.accuracy_score(batch["labels"][counts], output["logits"].argmax(-1)[counts])
    figures = toys.trainer(tmp_path, noisy=False, metrics=run(tmp_path)["metrics"]).evaluate()
    assert (figures["accuracy"], figures["perplexity"]) == pytest.approx((accuracy, output["loss"].exp().item()))


@example("roc_auc_score")
def test_metrics_of_examples(tmp_path, run):
    x, y = research.pairs(11).tensors
    logits = Net()(x).detach()
    expected = {
        "loss": F.cross_entropy(logits, y).item(),
        "auc": sklearn.metrics.roc_auc_score(y == 1, logits.softmax(-1)[:, 1]),
        "f1": sklearn.metrics.f1_score(y, logits.argmax(-1), average="macro"),
        "error": sklearn.metrics.mean_absolute_error(y, logits.argmax(-1)),
    }
    figures = research.trainer(tmp_path, metrics=run(tmp_path)["metrics"]).evaluate(research.pairs(11))
    assert figures == pytest.approx(expected)


@example("class Curriculum")
def test_a_curriculum(tmp_path, run):
    kind = run(tmp_path)["Curriculum"]
    data = kind(research.pairs())
    expected = plain_loop(Net(), data=data, before=lambda done: data.set_epoch(done // 3))
    research.train(tmp_path, stop=4, train_dataset=kind(research.pairs()))
    assert_trains_to(tmp_path, research.trainer(tmp_path, train_dataset=kind(research.pairs())), expected)


@example("halving")
def test_your_own_optimizers(tmp_path, run):
    plain = run(tmp_path / "unused")
    optimizers = [plain["sgd"], plain["adamw"]]
    expected = plain_loop(plain["model"], optimizers, after=lambda done: done % 3 or plain["halving"].step())
    assert_trains_to(tmp_path, run(tmp_path)["made"][0], expected)


class Duel(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.generator, self.mapper = nn.Linear(5, 1), nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x):
        score = self.critic(self.generator(self.mapper(x))).mean()
        return {"critic_loss": score, "fool_loss": -score}


@example("fool_loss")
def test_several_optimizers(tmp_path, run):
    (trainer,) = run(tmp_path, gan=Duel(), data=research.pairs().tensors[0])["made"]
    trainer.train()
    steps = {name: {int(state["step"]) for state in each.state.values()} for name, each in trainer.optimizers.items()}
    assert steps == {"critic": {9}, "generator": {1}}


def subclass(work_dir, kind, **options):
    return kind(
        Net(), research.pairs(), loss_fn=research.cross_entropy, work_dir=work_dir, **research.OPTIONS | options
    )


@example("def train_step")
def test_your_own_step(tmp_path, run):
    def penalty(model):
        return model.head.weight.square().sum()

    model, kind = Net(), run(tmp_path, Trainer=surestep.Trainer, penalty=penalty)["MyTrainer"]
    expected = plain_loop(model, loss=lambda logits, batch: research.cross_entropy(logits, batch) + penalty(model))
    assert_trains_to(tmp_path, subclass(tmp_path, kind), expected)


@example("def maybe_eval")
def test_your_own_times(tmp_path, run):
    subclass(tmp_path, run(tmp_path, Trainer=surestep.Trainer)["MyTrainer"], val_dataset=research.pairs(7)).train()
    assert [step for step, _ in toys.column(tmp_path, "eval/loss")] == [1, 2, 4, 8]


@example("import Mix")
def test_a_mix(tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(tmp_path, model=toys.Echo(), news=torch.zeros(50, 1), forum=torch.ones(30, 1))
    (work_dir,) = (path.parent for path in tmp_path.rglob("status.json"))
    last = toys.status(work_dir)["last"]
    assert [last[f"{key}loss"] for key in ("train/", "eval/", "eval/news/", "eval/forum/")] == [0.25, 0.25, 0, 1]


def test_every_example_is_run():
    assert set(BLOCKS) == TESTED


@example("chunked_cross_entropy")
def test_a_language_model_of_ones_own(tmp_path, run):
    model, batch = run(tmp_path)["LanguageModel"](), toys.pad([toys.Tokens()[index] for index in range(4)])
    logits = model.head(model.body(model.tokens(batch["input_ids"]))[0])
    assert torch.allclose(model(batch["input_ids"], batch["labels"]), F.cross_entropy(logits.mT, batch["labels"]))
