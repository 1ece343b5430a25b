"""`surestep show`, `surestep compare` and `--find_lr`."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import recipes
import spiky
import toys
from command_lines import refused, surestep
from launching import run
from spiky import SPIKE, as_json
from surestep.cli import find_lr
from surestep.storage.spikes import LossSpikeDetector


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return spiky.run(folder / "a", eval_step=10), spiky.run(folder / "_b$x$", eval_step=10, lr=0.02, skip_steps=SPIKE)


def test_show_has_the_runs_facts_and_marks_its_spike(runs, said):
    found = as_json("show", runs[0])
    assert (found["status"], found["step"], found["total_steps"], found["seconds_left"]) == ("finished", 40, 40, 0)
    assert found["best"] == toys.status(runs[0])["best"]
    assert [each["name"] for each in found["checkpoints"]] == toys.checkpoints(runs[0])
    assert list(map(tuple, found["curves"]["train/loss"])) == toys.column(runs[0])
    assert [each["step"] for each in found["spikes"]] == [SPIKE] and not as_json("show", runs[1])["spikes"]
    surestep("show", runs[0])
    top = next(line for line in said[-1].splitlines() if "|" in line).partition("|")[2]
    assert top.index("!") == round((SPIKE - 5) / 35 * 71)
    assert said[-1].endswith(f"surestep explain {runs[0]} --step {SPIKE}")


def test_show_of_a_run_that_is_stopped_failed_or_cut_in_a_line(tmp_path, said):
    spiky.train(tmp_path / "stopped", stop=30, log_step=1)
    with (tmp_path / "stopped/metrics.jsonl").open("a") as file:
        file.write('{"step": 31, "train/lo')
    found = as_json("show", tmp_path / "stopped")
    assert (found["status"], found["step"], [each["step"] for each in found["spikes"]]) == ("interrupted", 30, [SPIKE])
    assert found["seconds_left"] > 0
    with pytest.raises(toys.Crash):
        spiky.train(tmp_path / "failed", callbacks=[toys.CrashAt(2)])
    surestep("show", tmp_path / "failed")
    assert "failed, at step 2 of 40" in said[-1] and "Crash" in said[-1]
    spiky.train(tmp_path / "nan", train_dataset=spiky.pairs(fault="nan"))
    surestep("show", tmp_path / "nan")
    assert said[-1].endswith(
        f"Skipped (not finite): step {SPIKE}.\nTo see that step's examples: trainer.explain({SPIKE})"
    )


def test_noise_and_a_falling_curve_have_no_spikes():
    random = np.random.RandomState(0)
    for losses in (2 + 0.1 * random.randn(2000), 5 * 0.99 ** np.arange(2000) + 0.3 + 0.02 * random.randn(2000)):
        recent = LossSpikeDetector()
        assert sum(recent.add_loss(loss) is not None for loss in losses) <= 1


def test_a_spike_is_found_while_the_loss_still_falls_steeply():
    losses, recent = 3 * 0.93 ** np.arange(60) + 0.3, LossSpikeDetector()
    losses[20] += 1.5
    assert [at for at, loss in enumerate(losses) if recent.add_loss(loss)] == [20]


def test_compare_has_only_the_options_that_differ(runs, tmp_path, said):
    found = as_json("compare", *runs, "--plot", picture := tmp_path / "new/curves.png")
    assert [each["options"] for each in found] == [{"lr": 0.01, "skip_steps": []}, {"lr": 0.02, "skip_steps": ["27"]}]
    assert [each["results"]["eval/loss"] for each in found] == [toys.column(each, "eval/loss")[-1][1] for each in runs]
    colors = {color[:3] for _, color in Image.open(picture).getcolors(10**6)}
    assert {(31, 119, 180), (255, 127, 14)} <= colors  # matplotlib's first two.
    surestep("compare", *runs, picture)
    assert "curves.png is not a run directory" in said[-2]
    assert said[-1].splitlines()[0].split() == "run lr skip_steps status step train/loss eval/loss best".split()  # noqa: SIM905
    with refused("should end with .png"):
        surestep("compare", *runs, "--plot", "curves.txt")
    with refused("there is no .*run.json"):
        surestep("compare", runs[0], tmp_path / "typo")


def test_an_option_that_an_older_release_lacked_has_its_default(runs):
    old, new = as_json("compare", recipes.FORMAT_1 / "line", runs[1])
    assert (old["options"]["skip_steps"], new["options"]["skip_steps"]) == ([], ["27"])
    assert "bitwise" not in old["options"]


def test_both_import_no_torch_and_run_no_code(runs, tmp_path):
    copy = shutil.copytree(runs[0], tmp_path / "copy")
    record = toys.record(copy)
    record["config"]["task"] = "missing.py:task\x1b[2J"
    (copy / "run.json").write_text(json.dumps(record))
    script = (
        "import sys; from surestep.cli import main; main(['show', sys.argv[1]]); main(['compare', *sys.argv[1:]]); "
    )
    shown = run(
        [sys.executable, "-c", script + "print({'torch', 'numpy', 'spiky'} & sys.modules.keys())", copy, runs[0]]
    )
    assert shown.endswith("set()\n") and "missing.py:task\\x1b" in shown


@pytest.mark.parametrize("schedule", [{"warmup_steps": 10}, {"lr_scheduler": "onecycle", "max_steps": 5}], ids=str)
def test_find_lr_sweeps_as_a_plain_loop_does_and_leaves_only_its_picture(tmp_path, said, monkeypatch, schedule):
    swept = []
    monkeypatch.setattr(
        find_lr, "suggest_exponent", lambda losses, real=find_lr.suggest_exponent: swept.append(losses) or real(losses)
    )
    surestep(*spiky.flags(tmp_path / "run", fault="none", **schedule), "--find_lr", tmp_path / "lr.png")
    assert [each.name for each in tmp_path.iterdir()] == ["lr.png"]
    model = spiky.plain_loop(25, rate=lambda step: 1e-7 * 1e8 ** ((step - 1) / 99))
    assert list(swept[0].values())[25] == pytest.approx(spiky.loss_and_gradients(model, spiky.indices_of(26))[0])

    def final_loss(rate):
        return toys.column(spiky.run(tmp_path / str(rate), fault="none", lr=rate), "eval/loss")[-1][1]

    rate = float(re.search(r"--lr (\S+)\.$", said[-1])[1])
    assert final_loss(rate) < min(final_loss(rate / 30), final_loss(rate * 30)) / 3


def flat_task():
    return toys.Task(toys.Echo(), spiky.pairs().tensors[0])


def test_find_lr_suggests_nothing_where_nothing_is_learned(tmp_path, said):
    assert spiky.exit_code("--task", "test_show:flat_task", "--find_lr", "--work_dir", tmp_path / "run") == 1
    assert "At no learning rate did the loss fall" in said[-1]
