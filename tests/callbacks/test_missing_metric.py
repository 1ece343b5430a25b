"""A monitored metric that the user's code never logs ends the run early, and one that it logs late does not."""

from functools import partial

import pytest

import toys
from command_lines import ROWS, classify, refused, table
from conftest import layouts
from surestep import Callback, SurestepError


class LogsFrom(Callback):
    def __init__(self, first_step, hook="on_step_end"):
        setattr(self, hook, partial(self.report, first_step))

    def report(self, first_step, trainer):
        step = trainer.train_state["step"]
        if step >= first_step and trainer.accelerator.is_main_process:
            trainer.log({"mrr": -abs(step - 20)}, "retrieval")


def train(work_dir, monitor, *logs_from, **options):
    """30 steps, in epochs of 6."""
    options = {"eval_step": 1, "eval_max_batches": 1, "save_strategy": "none", "max_steps": 30} | options
    toys.train(work_dir, monitor=monitor, callbacks=[LogsFrom(*logs_from)], **options)


@layouts("single", "ddp")
def test_a_name_that_is_never_logged_stops_the_run_and_the_corrected_run_goes_on(tmp_path, layout):
    for error in layout.attempt(train, tmp_path, "ndcg", 1):
        assert isinstance(error, SurestepError) and "retrieval/mrr" in str(error) and "stopped at step 4" in str(error)
    assert toys.checkpoints(tmp_path) == ["step_4"] and not (tmp_path / "final").exists()
    layout.run(train, tmp_path, "retrieval/mrr", 1)
    assert toys.status(tmp_path)["best"] == {"monitor": "retrieval/mrr", "value": 0, "step": 20}


def test_best_after_step_gives_a_late_metric_its_time(tmp_path):
    with pytest.raises(SurestepError, match="set best_after_step"):
        train(tmp_path, "mrr", 20)
    train(tmp_path, "mrr", 20, best_after_step=19)
    assert toys.status(tmp_path)["best"]["step"] == 20


def test_an_epoch_hook_has_the_first_epoch(tmp_path):
    train(tmp_path / "logs", "mrr", 1, "on_epoch_end")
    assert toys.status(tmp_path / "logs")["best"]["step"] == 18
    with pytest.raises(SurestepError, match="stopped at step 7"):
        train(tmp_path / "does not", "ndcg", 1, "on_epoch_end")


def test_a_built_in_task_refuses_a_wrong_name_before_its_first_step(tmp_path, tiny_models):
    flags = ["--train_data", table(tmp_path / "a.csv", ROWS), "--max_steps", 3]
    with refused(r'"eval/f1", but the run logs .*eval/macro_f1'):
        classify(tiny_models, tmp_path / "run", *flags, "--monitor", "f1")
    assert toys.status(tmp_path / "run")["step"] == 0

    classify(tiny_models, tmp_path / "run", *flags, "--monitor", "macro_f1")
    classify(tiny_models, tmp_path / "unchecked", *flags)
    assert toys.difference(toys.weights(tmp_path / "run"), toys.weights(tmp_path / "unchecked")) == 0
