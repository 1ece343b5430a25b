"""What `predict` makes of each kind of output."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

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


@pytest.mark.parametrize(
    ("make", "name", "kept"),
    [
        (lambda x: {"score": x.squeeze(), "x": x}, "output['score']", "x"),
        (lambda x: {"heads": [x, x + 100], "x": x}, "output['heads']", "x"),
        (lambda x: (x.sum(), x.squeeze(), x), "output[1]", 0),
    ],
)
def test_an_output_without_rows_in_the_last_batch_is_named(tmp_path, said, make, name, kept):
    predicted = predictor(tmp_path, make)(5)
    assert len(predicted) == 1 and predicted[kept].flatten().tolist() == [0, 1, 2, 3, 4]
    assert sum(f"returned {name} with a row" in each and "not in one of 1" in each for each in said) == 1


def test_a_list_that_may_be_heads_or_examples_is_named(tmp_path, said):
    predict = predictor(tmp_path, lambda x: list(x.expand(-1, 2)))
    assert [row[0] for row in predict(5)] == [0, 1, 2, 3, 4]  # The last batch shows that these are examples.
    assert not any("in a tuple" in each for each in said)
    predict(4)
    assert any("in a tuple" in each for each in said)


def test_a_list_of_heads_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(SurestepError, match="in a tuple or a mapping"):
        predictor(tmp_path, lambda x: [x, x], batch_size=3)(6)


def fail_then_predict(work_dir):
    predict = predictor(work_dir, torch.squeeze, batch_size=3)
    with pytest.raises(SurestepError, match="the batch's 1 examples"):
        predict(10)
    return predict(6).tolist()


def test_one_ranks_bad_batch_fails_on_all_and_leaves_them_in_step(tmp_path, three):
    assert three.run(fail_then_predict, tmp_path) == [[0, 1, 2, 3, 4, 5]] * 3
