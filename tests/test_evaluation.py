import re
from pathlib import Path

import pytest
import torch

import toys
from surestep import Callback, Trainer
from toys import Echo, Tagger, Tokens


def evaluate_echo(work_dir, values, **options):
    return Trainer(Echo(), None, torch.tensor(values), batch_size=5, work_dir=work_dir, **options).evaluate()


@pytest.mark.parametrize(("values", "mean"), [(list(range(9)), 4), ([7], 7), (list(range(11)), 5)])
def test_every_example_counts_once(tmp_path, layout, values, mean):
    """A4."""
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
    """A8."""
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
def test_ten_times_the_eval_data_needs_no_more_memory(tmp_path, layout):
    """A7."""
    small, large = (layout.run(peak_of_eval, tmp_path, size)[0] for size in (16, 160))
    assert large - small < 32 * 1024
