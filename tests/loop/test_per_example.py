"""What `predict` and the metrics make of each kind of output, compared with a loop over single examples."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from conftest import layouts
from surestep import SurestepError, Trainer


class Returns(nn.Linear):
    def __init__(self, make):
        super().__init__(1, 1)
        self.make = make

    def forward(self, x):
        return self.make(x)


def predictor(work_dir, make, batch_size=2):
    made = Trainer(Returns(make), None, batch_size=batch_size, work_dir=work_dir, log_to="none")
    return lambda size: made.predict(torch.arange(float(size))[:, None])


@dataclass(frozen=True, slots=True)
class Heads:
    first: torch.Tensor
    rest: object = None


def test_dataclasses_and_namespaces_come_as_dicts(tmp_path):
    predicted = predictor(tmp_path, lambda x: Heads(x, SimpleNamespace(second=x + 100, loss=x.sum())))(5)
    x = torch.arange(5.0)[:, None]
    torch.testing.assert_close(predicted, {"first": x, "rest": {"second": x + 100}})


def column(size):
    return torch.arange(float(size))[:, None]


@pytest.mark.parametrize(("size", "batch_size"), [(1, 2), (3, 1), (4, 2), (5, 2), (6, 3)])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda x: {"score": x.squeeze(), "x": x}, lambda x: {"score": x[:, 0], "x": x}),
        (lambda x: (x.sum(), x.squeeze(), x), lambda x: (x[:, 0], x)),
        (lambda x: [x, x + 100], lambda x: [x, x + 100]),
        (lambda x: list(x.expand(-1, 2)), lambda x: list(x.expand(-1, 2))),
        (lambda x: {"x": x, "codebook": torch.ones(7, 2)}, lambda x: {"x": x}),
        (lambda x: torch.stack([x, -x]), lambda x: torch.stack([x, -x], 1)),
        (lambda x: torch.stack([x, -x]).numpy(), lambda x: list(torch.stack([x, -x], 1).numpy())),
        (lambda x: pack_sequence(list(x)), list),
        (lambda x: x[x > 1] if x.max() > 1 else torch.empty(0), lambda x: x[x > 1]),
    ],
    ids=["squeezed", "tuple", "heads", "entries", "constant", "time", "numpy", "packed", "selected"],
)
def test_the_cut_into_batches_does_not_change_what_comes_back(tmp_path, make, expected, size, batch_size):
    torch.testing.assert_close(predictor(tmp_path, make, batch_size)(size), expected(column(size)))


class TimeFirst(nn.Module):
    """An LSTM in torch's default layout, whose states have the batch second too."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(2, 4, num_layers=4)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        steps, (hidden, _) = self.lstm(x)
        return {"loss": steps.mean(), "steps": steps, "hidden": hidden, "square": steps[-1]}


def sequences(size):
    return list(torch.randn(size, 4, 2, generator=torch.Generator().manual_seed(size)))


def predict_time_first(work_dir, size, **options):
    seen = []
    metrics = {"seen": (lambda output, batch: output["steps"], lambda steps: seen.append(steps) or 0)}
    options |= {"collate_fn": lambda examples: torch.stack(examples, 1), "metrics": metrics}
    made = Trainer(TimeFirst(), batch_size=4, work_dir=work_dir, log_to="none", **options)
    predicted, calls = made.predict(sequences(size)), made.model.calls
    made.evaluate(sequences(size))
    return predicted, made.predict(iter(sequences(size))), seen[0], calls


@layouts("single", "ddp3", "zero3", "fsdp")
@pytest.mark.parametrize("size", [4, 10, 16])
def test_a_time_first_output_as_long_as_the_batch_comes_by_example(tmp_path, layout, size):
    singles = [TimeFirst()(sequence[:, None]) for sequence in sequences(size)]
    expected = {key: torch.stack([single[key][:, 0] for single in singles]) for key in ("steps", "hidden")}
    expected["square"] = torch.cat([single["square"] for single in singles])
    for predicted, streamed, seen, calls in layout.run(predict_time_first, tmp_path, size):
        torch.testing.assert_close((predicted, streamed, seen), (expected, expected, expected["steps"]))
        assert calls == -(-size // (4 * layout.world))  # The probes have left no trace in the model.


class Graphs(list):
    """Each example is a graph's nodes. The first has none."""

    def __init__(self, size, has_lengths):
        generator = torch.Generator().manual_seed(0)
        super().__init__(torch.randn(index * 3 % 5, 2, generator=generator) for index in range(size))
        if has_lengths:
            self.lengths = [len(nodes) + 1 for nodes in self]


class NodeScorer(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(2, 3)

    def forward(self, graphs):
        nodes = super().forward(torch.cat(graphs))
        per_graph = nodes.split([len(graph) for graph in graphs])
        return {
            "loss": torch.stack([scores.sum() for scores in per_graph]).mean(),
            "nodes": nodes,
            "graphs": torch.stack([scores.sum(0) for scores in per_graph]),
            "kept": nodes[nodes[:, 0] > 0].T,
            "boxes": [{"scores": scores} for scores in per_graph],
            "split": per_graph,
        }


def score_graphs(work_dir, size, has_lengths, **options):
    seen = []
    metrics = {
        "seen": (lambda output, batch: (output["nodes"], output["graphs"]), lambda *both: seen.append(both) or 0),
        "mean": lambda output, batch: output["nodes"][:, 0],
    }
    options |= {"collate_fn": lambda graphs: {"graphs": graphs}, "metrics": metrics}
    made = Trainer(NodeScorer(), work_dir=work_dir, log_to="none", **options)
    mean = made.evaluate(Graphs(size, has_lengths))["mean"]
    return made.predict(Graphs(size, has_lengths)), seen[-1], mean


@layouts("single", "ddp3")
@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize(
    ("size", "options"), [(3, {"batch_size": 3}), (11, {"batch_size": 3}), (11, {"batch_tokens": 9})]
)
def test_any_number_of_rows_comes_in_the_datasets_order(tmp_path, layout, size, has_lengths, options):
    singles = [NodeScorer()([graph]) for graph in Graphs(size, False)]
    expected = {key: torch.cat([single[key] for single in singles]) for key in ("nodes", "graphs")}
    expected["kept"] = torch.cat([single["kept"].T for single in singles])
    expected |= {key: [single[key][0] for single in singles] for key in ("boxes", "split")}
    for predicted, seen, mean in layout.run(score_graphs, tmp_path, size, has_lengths, **options):
        torch.testing.assert_close(predicted, expected)
        torch.testing.assert_close(seen, (expected["nodes"], expected["graphs"]))
        assert mean == pytest.approx(expected["nodes"][:, 0].mean().item())


def test_a_metric_may_collect_one_row_for_a_whole_batch(tmp_path):
    metrics = {"total": (lambda output, batch: output.sum(0), sum)}
    made = Trainer(
        Returns(torch.clone), batch_size=2, loss_fn=lambda x, _: x.mean(), metrics=metrics, work_dir=tmp_path
    )
    assert made.evaluate(column(7))["total"] == 21


def test_a_square_output_of_a_model_that_cannot_be_probed_is_refused(tmp_path):
    with pytest.raises(SurestepError, match=r"shape \[4, 4\] for 4 examples.*different eval_batch_size"):
        predictor(tmp_path, lambda x: x.view(4, 1).expand(4, 4), batch_size=4)(8)
    assert predictor(tmp_path, lambda x: x.view(4, 1).expand(4, 5), batch_size=4)(8).shape == (8, 5)


def fail_then_predict(work_dir):
    predict = predictor(work_dir, lambda x: {"x": x, "late": x if x[0] < 9 else None}, batch_size=3)
    with pytest.raises(SurestepError, match=r"output\['late'\] for some batches, but not for others"):
        predict(10)
    return predict(6)["late"].flatten().tolist()


def test_one_ranks_bad_batch_fails_on_all_and_leaves_them_in_step(tmp_path, three):
    assert three.run(fail_then_predict, tmp_path) == [[0, 1, 2, 3, 4, 5]] * 3
