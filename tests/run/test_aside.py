"""Going back to an earlier checkpoint."""

import pytest

import toys
from toys import Tokens, difference, weights

pytestmark = pytest.mark.slow

# Every eval on the training set is better than the one before.
OPTIONS = {"noisy": False, "val": Tokens(), "eval_step": 3, "save_step": 2, "snapshot_step": 4}


@pytest.mark.parametrize(
    ("resume", "keep_every_best", "best_step"), [("step_4", False, None), ("step_4", True, 3), ("step_6", False, 6)]
)
def test_best_is_that_of_the_named_checkpoint_or_none(tmp_path, said, resume, keep_every_best, best_step):
    run, step = tmp_path / "run", int(resume[5:])
    toys.train(run, **OPTIONS, keep_every_best=keep_every_best)
    abandoned, lines = weights(run, "best"), (run / "metrics.jsonl").read_text()
    toys.train(run, **OPTIONS, resume=resume, stop=step + 1)
    assert difference(abandoned, weights(run, "set_aside_best")) == 0
    assert (run / "set_aside_metrics.jsonl").read_text() == lines and not (run / "final").exists()
    assert [path.name for path in (run / "snapshots").glob("step_*")] == ["step_4"]
    if best_step is None:
        assert toys.status(run)["best"] is None and any("step 3, the best as of" in message for message in said)
    else:
        toys.train(tmp_path / "short", **OPTIONS, stop=step)
        assert toys.status(run)["best"] == toys.status(tmp_path / "short")["best"]
        assert difference(weights(run, "best"), weights(tmp_path / "short", "best")) == 0


def test_a_best_from_steps_that_a_crash_lost_goes_when_they_are_trained_otherwise(tmp_path):
    with pytest.raises(toys.Crash):
        toys.train(tmp_path, **OPTIONS | {"save_step": 4}, callbacks=[toys.CrashAt(7)])
    assert toys.record(tmp_path, "best")["step"] == 6
    toys.train(tmp_path, **OPTIONS, lr=0)
    assert toys.status(tmp_path)["best"]["value"] == dict(toys.column(tmp_path, "eval/loss"))[6]
    assert difference(weights(tmp_path, "best"), weights(tmp_path)) == 0


def test_a_checkpoint_that_was_set_aside_can_be_taken_up_again(tmp_path, unbroken):
    toys.train(tmp_path, save_step=4, stop=8)
    toys.train(tmp_path, save_step=2, resume="step_4", lr=0.5, stop=6)
    toys.train(tmp_path, resume=tmp_path / "set_aside_step_8")
    assert toys.checkpoints(tmp_path) == ["epoch_2", "step_4"]
    assert difference(weights(tmp_path), weights(unbroken())) == 0
