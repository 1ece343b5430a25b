import pickle
import re
from pathlib import Path

import pytest
import torch

import toys
from conftest import layouts
from surestep import Callback, Trainer
from toys import Echo, Tagger, Tokens


def evaluate_echo(work_dir, values, **options):
    return Trainer(Echo(), None, torch.tensor(values), batch_size=5, work_dir=work_dir, **options).evaluate()


@pytest.mark.parametrize(("values", "mean"), [(list(range(9)), 4), ([7], 7), (list(range(11)), 5)])
def test_every_example_counts_once(tmp_path, layout, values, mean):
    assert layout.run(evaluate_echo, tmp_path, values) == [{"loss": mean}] * layout.world


def evaluate_tagger(work_dir, **options):
    return toys.trainer(work_dir, noisy=False, val=Tokens(11, unlabelled={0, 1, 2}), **options).evaluate()["loss"]


def test_eval_loss_is_the_mean_over_all_labels(tmp_path, layout):
    data = Tokens(11, unlabelled={0, 1, 2})
    expected = Tagger()(**toys.pad([data[i] for i in range(11)]))["loss"].item()
    assert layout.run(evaluate_tagger, tmp_path) == [pytest.approx(expected, abs=1e-6)] * layout.world


def test_a_noisy_eval_repeats_and_leaves_the_callers_random_state_alone(tmp_path):
    made = toys.trainer(tmp_path)
    before = torch.get_rng_state()
    first = made.evaluate()
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(5)
    assert made.evaluate() == first


def test_every_module_is_back_in_the_mode_it_had(tmp_path):
    model, modes = Tagger(0.5), set()
    model.scale.eval()

    class Watch(Callback):
        def on_before_update(self, trainer):
            modes.add(("train", model.training, model.drop.training, model.scale.training))

        def on_eval_end(self, trainer):
            modes.add(("eval", model.training, model.drop.training, model.scale.training))

    toys.train(tmp_path, model=model, eval_step=2, callbacks=[Watch()])
    assert modes == {("train", True, True, False), ("eval", False, False, False)}


class Wide(torch.nn.Embedding):
    def forward(self, ids):
        logits = super().forward(ids)
        return {"loss": logits.logsumexp(-1).mean(), "logits": logits}


def peak_of_eval(work_dir, size, **options):
    """In KiB. A batch's logits are 64 MiB."""
    made = Trainer(Wide(4, 32768), None, torch.zeros(size, 64, dtype=torch.long), work_dir=work_dir, **options)
    Path("/proc/self/clear_refs").write_text("5")
    made.evaluate()
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.slow
@layouts("single", "ddp")
def test_ten_times_the_eval_data_needs_no_more_memory(tmp_path, layout):
    small, large = (layout.run(peak_of_eval, tmp_path, size)[0] for size in (16, 160))
    assert large - small < 32 * 1024


def right(output, batch):
    return (output["logits"].argmax(-1) == batch["labels"])[batch["labels"] != -100]


def first_score(output, batch):
    return output["logits"][:, 0, 0], batch["index"] % 2


def measure(work_dir, **options):
    from sklearn.metrics import roc_auc_score

    data = Tokens(11)
    data.lengths = [len(row) for row in data.rows]
    metrics = {"accuracy": right, "auc": (first_score, lambda scores, kinds: roc_auc_score(kinds, scores))}
    made = toys.trainer(work_dir, noisy=False, val=data, metrics=metrics, **options)
    return made.evaluate(), [logits[0] for logits in made.predict(data)["logits"]]


def test_metrics_are_exact_and_predictions_come_in_the_datasets_order(tmp_path, layout):
    from sklearn.metrics import roc_auc_score

    batch = toys.pad([Tokens(11)[i] for i in range(11)])
    output = Tagger()(**batch)
    scores, kinds = first_score(output, batch)
    for figures, predicted in layout.run(measure, tmp_path):
        assert figures["accuracy"] == pytest.approx(right(output, batch).double().mean().item())
        assert figures["auc"] == pytest.approx(roc_auc_score(kinds, scores.detach()))
        torch.testing.assert_close(torch.stack(predicted), output["logits"][:, 0].detach())


def test_eval_can_be_capped(tmp_path):
    assert evaluate_echo(tmp_path, list(range(100)), eval_max_batches=2) == {"loss": 4.5}


def score_with_the_best(work_dir, **options):
    made = toys.trainer(work_dir, noisy=False, eval_step=2, monitor_mode="max", enable_ema=True, **options)
    made.train()
    return made.test(Tokens(11))["loss"], made.evaluate()["loss"]


def test_the_test_set_gets_the_best_weights_and_the_model_keeps_its_own(tmp_path, layout):
    best, last = layout.run(score_with_the_best, tmp_path)[0]
    losses = [loss for _, loss in toys.column(tmp_path, "eval/loss")]
    assert (best, last) == (max(losses), losses[-2]) and best != last


@pytest.mark.parametrize("lora", [False, True])
def test_a_pretrained_model_trains_with_its_dropout_on(tmp_path, tiny_models, lora):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_models / "gpt")
    model = get_peft_model(model, LoraConfig(fan_in_fan_out=True)) if lora else model
    Trainer(model, [{"input_ids": [1, 2], "labels": [1, 2]}] * 8, work_dir=tmp_path, log_to="none").train()
    assert all(module.training for module in model.modules())


def bytes_through_the_devices_group(work_dir, size, **options):
    scoring = {"metrics": {"count": (lambda output, batch: output, len)}, "loss_fn": lambda output, batch: batch.mean()}
    made, sizes = Trainer(torch.nn.Linear(1, 9), batch_size=2, work_dir=work_dir, **scoring, **options), []
    gather = made.accelerator.gather_for_metrics
    made.accelerator.gather_for_metrics = lambda data, **how: (
        sizes.append(len(pickle.dumps(data))) or gather(data, **how)
    )
    assert made.evaluate(torch.ones(size, 1)) == {"loss": 1, "count": size}
    assert len(made.predict(torch.ones(size, 1))) == size
    return sum(sizes)


def test_only_sums_go_through_the_devices_and_each_examples_values_stay_on_the_hosts(tmp_path, two):
    assert all(0 < sent < 200 for sent in two.run(bytes_through_the_devices_group, tmp_path, 400))
