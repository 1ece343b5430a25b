"""Whatever is done to a run, no result is lost or credited to another.

Random sequences of launches are played on two machines that share a mirror, beside a small model of what the run
should be. The one weight shows its whole history: where it started, and each step's rate, data and code.
Set HISTORIES to play more of them.
"""

import json
import math
import os
import random
from dataclasses import dataclass, field, replace

import pytest
import torch
from safetensors.torch import load_file

import toys
from surestep import SurestepError, Trainer


class Drift(torch.nn.Module):
    def __init__(self, start, pull):
        super().__init__()
        self.pull = pull  # It stands for the user's code: no option and no tensor shows it.
        self.weight = torch.nn.Parameter(torch.tensor(start, dtype=torch.float64))

    def forward(self, x):
        if self.training:
            return -(self.weight**2 / 2 + self.weight * (x.mean() + self.pull))
        return (40 * self.weight).sin()


@dataclass(frozen=True)
class Options:
    lr: float = 0.1
    fold: float = 1.0
    pull: float = 0.0
    length: int = 4


@dataclass
class Run:
    """What the run should be. `steps` are the options of each step up to its newest checkpoint."""

    start: float
    steps: list = field(default_factory=list)
    finished_with: Options | None = None
    has_final: bool = False  # Whether its last launch that trained has also exported it.
    has_turned: bool = False  # Whether it ever left steps behind, which may have taken its best with them.

    def weights(self, steps=None):
        found = [self.start]
        for each in self.steps if steps is None else steps:
            found.append(found[-1] + each.lr * (found[-1] + each.fold + each.pull))
        return found


def weight_in(folder):
    return load_file(folder / "model.safetensors")["weight"].item()


def among(weight, others):
    return any(math.isclose(weight, other, rel_tol=1e-12) for other in others)


class World:
    def __init__(self, root, seed):
        self.rng, self.root, self.far = random.Random(seed), root, root / "far"
        self.machine, self.run, self.options = 0, None, Options()
        self.runs_on = {}  # The run whose checkpoints each machine has.
        self.results = []  # Each finished final and best weight, with the folder that it was written to.
        self.played = []
        self.last_machine = 0  # The machine that has the run's newest state.

    @property
    def folder(self):
        return self.root / f"machine_{self.machine}"

    @property
    def is_behind(self):
        return self.machine != self.last_machine

    def trainer(self, options, start=None, folder=None, **more):
        settings = {"optimizer": "sgd", "weight_decay": 0, "max_grad_norm": 0, "batch_size": 1, **toys.CONSTANT}
        settings |= {"save_step": 2, "save_total_limit": 2, "eval_step": 1, "log_step": 1, "log_to": "none"}
        settings |= {"lr": options.lr, "max_steps": options.length, "mirror": str(self.far), "progress": "none"}
        model, data = (
            Drift(start or self.rng.random(), options.pull),
            torch.full((3,), options.fold, dtype=torch.float64),
        )
        return Trainer(model, data, torch.zeros(1), work_dir=folder or self.folder, **settings, **more)

    def is_refused(self, act, message, may_fetch=False):
        """And changes nothing, though a machine that is behind may first fetch the run, to compute its loss."""
        places = [self.far] if may_fetch else [self.folder, self.far]
        before = [toys.contents(each) for each in places]
        with pytest.raises(SurestepError, match=message):
            act()
        for each, held in zip(places, before, strict=True):
            files = {path: value for path, value in toys.contents(each).items() if path.name != ".lock"}
            assert files == {path: value for path, value in held.items() if path.name != ".lock"}

    # What can happen

    def change_an_option(self):
        name, values = self.rng.choice([("lr", [0.1, 0.2]), ("length", [3, 4, 6, 7, 9])])
        self.options = replace(self.options, **{name: self.rng.choice(values)})
        self.launch()

    def change_the_code_or_the_data(self):
        before = self.options
        self.options = self.rng.choice([replace(before, fold=3 - before.fold), replace(before, pull=0.5 - before.pull)])
        self.launch()
        way_out = self.rng.choice([self.rewind, self.overwrite, None])
        if way_out:
            way_out()
        if self.run.steps:  # Whatever the run has now is what the next launches give.
            self.options = replace(self.options, fold=self.run.steps[-1].fold, pull=self.run.steps[-1].pull)

    def move(self):
        self.machine = 1 - self.machine
        if self.runs_on.get(self.machine, self.run) is not self.run:  # It still has the run that was overwritten.
            self.is_refused(lambda: self.trainer(self.options).train(), "holds a different run")
            self.machine = 1 - self.machine
        self.launch()
        if toys.checkpoints(self.folder):  # Even a launch that was refused may have fetched the run.
            self.runs_on[self.machine] = self.run
        self.machine = self.last_machine  # After a refusal, the user goes back.

    def rewind(self):
        if self.runs_on.get(self.machine) is self.run and (names := toys.checkpoints(self.folder)):
            self.launch(resume=self.rng.choice(names))

    def overwrite(self):
        if self.run and self.runs_on.get(self.machine) is self.run:
            self.launch(overwrite=True)

    def export(self):
        if self.run and self.runs_on.get(self.machine) is self.run:
            made = self.trainer(self.options)
            self.is_refused(made.export, "not from that run")
            made.load("last")
            assert among(weight_in(made.export(self.root / "exported")), self.run.weights()[-1:])

    def borrow_the_mirror(self):
        if self.run:
            other = self.root / f"other_{len(self.played)}"
            self.is_refused(lambda: self.trainer(self.options, folder=other, seed=1).train(), "seed was 42")
            assert {path.name for path in other.glob("*")} <= {".lock"}

    def launch(self, **more):
        options = self.options
        start = (
            self.run.start if self.run and self.rng.random() < 0.6 and "overwrite" not in more else self.rng.random()
        )
        run = Run(start) if self.run is None or "overwrite" in more else self.run
        done = int(more["resume"][5:]) if "resume" in more else len(run.steps)
        mishap = self.rng.choice([None, None, toys.StopAt, toys.FinishAt, toys.CrashAt])
        at = done + self.rng.randint(3 if not done else 1, 4)  # The first checkpoint is always reached.
        self.played[-1] += f" {options} {more} {mishap and mishap.__name__} at {at} on {self.machine}"

        def train():
            return self.trainer(options, start, callbacks=[mishap(at)] if mishap else [], **more).train()

        was = run.finished_with
        may_go_on = not was or "resume" in more or options.length > was.length
        last = run.steps[-1] if run.steps else options
        if not may_go_on and (options != replace(last, length=was.length) or (start != run.start and run.has_final)):
            self.is_refused(train, "holds a finished run", self.is_behind)
            return
        if "resume" not in more and (options.fold, options.pull) != (last.fold, last.pull):
            self.is_refused(train, "(code or the|training) data has changed", self.is_behind)
            return
        if "resume" in more and done >= options.length:
            ended_here = done == len(run.steps) if run.has_final else self.ending_at(done)
            if ended_here and (options.fold, options.pull) != (run.steps[done - 1].fold, run.steps[done - 1].pull):
                self.is_refused(train, "no step would be trained")
                return
        end = max(done, min(options.length, at if mishap else math.inf)) if may_go_on else done
        crashes = mishap is toys.CrashAt and end == at
        steps = run.steps[:done] + [options] * (end - done)
        run.has_turned |= "resume" in more or (done > 0 and options != last)
        self.run = self.runs_on[self.machine] = run
        self.last_machine = self.machine
        if crashes:
            with pytest.raises(toys.Crash):
                train()
            run.steps = steps[: max(done, (end - 1) // 2 * 2)]
            run.finished_with = self.ending_at(len(run.steps))
            run.has_turned, run.has_final = True, False
            return
        figures = train()
        is_finished = end >= options.length or (mishap is toys.FinishAt and end == at) or not may_go_on
        run.finished_with = (was if end == len(run.steps) == done and was else options) if is_finished else None
        run.steps, run.has_final = steps, is_finished
        self.check(figures)

    def ending_at(self, step):
        """A checkpoint at which the run once finished still says so."""
        state = json.loads((self.folder / f"step_{step}/state.json").read_text())
        return state["ending"] and replace(self.run.steps[-1], length=state["ending"]["total_steps"])

    # What must hold

    def check(self, figures):
        run, folder, weights = self.run, self.folder, self.run.weights()
        losses = [math.sin(40 * weight) for weight in weights[1:]]
        assert figures["eval/loss"] == pytest.approx(losses[-1], abs=1e-9)
        assert [loss for _, loss in toys.column(folder, "eval/loss")] == pytest.approx(losses, abs=1e-9)
        assert toys.status(folder)["status"] == ("finished" if run.finished_with else "interrupted")
        if run.finished_with:
            assert toys.record(folder)["config"]["lr"] == run.steps[-1].lr
            for place in (folder, self.far):
                assert among(weight_in(place / "final"), weights[-1:])
            self.results += [
                (weight_in(folder / name), folder) for name in ("final", "best") if (folder / name).exists()
            ]
        if (folder / "best").exists():
            step = toys.record(folder, "best")["step"]
            ahead = run.weights(run.steps + [self.options] * step)  # A crash may have left one from further on.
            assert among(weight_in(folder / "best"), [ahead[step]])
            assert run.has_turned or losses[step - 1] == min(losses)
        else:
            assert run.has_turned

    def check_nothing_is_lost(self):
        kept = {
            place: [weight_in(each.parent) for each in place.rglob("model.safetensors")]
            for place in {self.far, *(folder for _, folder in self.results)}
        }
        for weight, folder in self.results:
            assert among(weight, kept[folder]) and among(weight, kept[self.far])


EVENTS = (
    ["launch", "change_the_code_or_the_data", "move", "rewind"] * 2
    + ["change_an_option"] * 3
    + ["overwrite", "export", "borrow_the_mirror"]
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", 8))))
def test_no_result_is_lost_or_credited_to_another_run(tmp_path, seed):
    world = World(tmp_path, seed)
    for event in ["launch", *world.rng.choices(EVENTS, k=14)]:
        world.played.append(event)
        try:
            getattr(world, event)()
            world.check_nothing_is_lost()
        except BaseException as error:
            error.add_note("\n".join(world.played))
            raise
