import random

import numpy as np
import torch

import toys
from conftest import layouts
from surestep import Callback


class SetsUp(Callback):
    def on_setup(self, trainer):
        random.random()


def draws_around_a_run(work_dir, **options):
    """The next draws of each generator: without a run before them, and after a run, a resume and the calls around."""
    examples, draws = [toys.Tokens()[index] for index in range(16)], []
    for stop in (0, 3, None):
        model = toys.Tagger()
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        if stop != 0:
            made = toys.trainer(
                work_dir, model=model, data=iter(examples), max_examples=16, stop=stop, callbacks=[SetsUp()], **options
            )
            made.train(), made.evaluate(), made.test(toys.Tokens(3, noisy=True)), made.save(), made.load("last")
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
    return draws


@layouts("single", "zero2")
def test_the_global_generators_are_left_as_they_were_found(tmp_path, layout):
    for untouched, *after in layout.run(draws_around_a_run, tmp_path):
        assert after == [untouched] * 2
