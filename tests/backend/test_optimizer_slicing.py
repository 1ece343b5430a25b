from functools import partial

import torch

import research
import toys
from conftest import layouts
from surestep import SurestepError


class Preset(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.1)


class Normalized(Preset):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(weight.grad / weight.grad.norm(), alpha=0.1)


def with_optimizer(kind):
    model = research.Net()
    return {"model": model, "optimizers": kind(model), "lr_scheduler": "constant"}


@layouts("zero2", "fsdp")
def test_an_optimizer_that_cannot_be_tried_on_slices_is_refused_unless_it_inherits_its_step(tmp_path, layout):
    for error in layout.attempt(research.train, tmp_path / "own", partial(with_optimizer, Normalized)):
        assert isinstance(error, SurestepError) and "a second Normalized" in str(error)
    layout.run(research.train, tmp_path / "inherited", partial(with_optimizer, Preset))
    model = research.Net()
    assert toys.difference(toys.weights(tmp_path / "inherited"), research.plain_loop(model, [Preset(model)])) < 1e-5
