"""Monitoring a metric that the user's code logs, and the direction of a metric."""

from functools import partial

import pytest
import torch

import research
import toys
from conftest import layouts
from research import Net, plain_loop
from surestep import Callback, SurestepError
from surestep.callbacks.metric_direction import infer_mode

SCORES = [None, 0.1, 0.3, 0.2, 0.5, 0.4, 0.4, 0.3, 0.9, 0.9]  # By the number of steps that are done.
STEERED = {"patience": 3, "lr_scheduler": "reduce_on_plateau", "lr_scheduler_args": {"patience": 0, "factor": 0.5}}
EVALS = {"val_dataset": research.pairs(4), "eval_strategy": "step", "eval_step": 1}


def score(trainer):
    return {"mrr": SCORES[trainer.train_state["step"]]}


class Logs(Callback):
    """Rank 0 logs the score. The others log another value in even steps, and nothing in odd ones."""

    def __init__(self, hook, prefix="train"):
        setattr(self, hook, partial(self.report, prefix))

    def report(self, prefix, trainer, *_):
        step = trainer.train_state["step"]
        if step and trainer.accelerator.is_main_process:
            trainer.log(score(trainer), prefix)
        elif step and step % 2 == 0:
            trainer.log({"mrr": -step}, prefix)


def weights_by_step():
    """A plain loop whose rate torch's ReduceLROnPlateau lowers by the scores."""
    model, weights = Net(), {}
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0, threshold=0)

    def after(done):
        weights[done] = {name: value.clone() for name, value in model.state_dict().items()}
        plateau.step(SCORES[done])

    plain_loop(model, [optimizer], after=after)
    return weights


def assert_steered_by_the_score(folder, run, recipe, key, last_step=7, stops=(3, 5)):
    for stop in (*stops, None):
        run(research.train, folder, recipe, stop, **STEERED)
    status, expected = toys.status(folder), weights_by_step()
    assert (status["status"], status["step"]) == ("finished", last_step)
    assert status["best"] == {"monitor": key, "value": 0.5, "step": 4}
    assert toys.difference(toys.weights(folder, "best"), expected[4]) < 2e-5
    assert toys.difference(toys.weights(folder), expected[last_step]) < 2e-5


def logging(hook, prefix, monitor, **options):
    return {"callbacks": [Logs(hook, prefix)], "monitor": monitor, **options}


@layouts("single", "ddp", "zero3", "fsdp")
def test_best_patience_and_plateau_follow_rank_0s_metric_without_a_validation_set(tmp_path, layout):
    recipe = partial(logging, "on_step_end", "retrieval", "mrr")
    assert_steered_by_the_score(tmp_path, layout.run, recipe, "retrieval/mrr", stops=(5,))


@layouts("single")
@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        (partial(logging, "on_eval_end", "eval", "mrr", **EVALS), "eval/mrr"),
        (partial(logging, "on_eval_end", "train", "mrr", **EVALS), "train/mrr"),
        (partial(logging, "on_log", "val", "val/mrr", **EVALS | {"eval_step": 4}), "val/mrr"),
        (partial(logging, "on_log", "train", "train/mrr"), "train/mrr"),
        (partial(dict, sample_fn=score, monitor="mrr", eval_strategy="step", eval_step=1), "sample/mrr"),
    ],
)
def test_the_metric_may_come_from_any_hook_under_any_prefix(tmp_path, layout, recipe, key):
    assert_steered_by_the_score(tmp_path, layout.run, recipe, key)


@layouts("single")
def test_a_metric_from_before_a_step_picks_the_weights_that_it_has_measured(tmp_path, layout):
    recipe = partial(logging, "on_step_start", "eval", "mrr")
    assert_steered_by_the_score(tmp_path, layout.run, recipe, "eval/mrr", last_step=8)


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_epoch_start"])
def test_a_metric_of_each_epoch_is_counted_once(tmp_path, hook):
    for stop in (3, 6, None):
        recipe = partial(logging, hook, "eval", "mrr", monitor_mode="min", patience=2, max_steps=8)
        research.train(tmp_path, recipe, stop)
    assert toys.status(tmp_path)["step"] == 8
    assert toys.status(tmp_path)["best"] == {"monitor": "eval/mrr", "value": 0.2, "step": 3}


def test_a_replay_lowers_the_rate_by_the_samples_too(tmp_path):
    trainer = research.trainer(tmp_path, sample_fn=score, monitor="mrr", eval_strategy="step", eval_step=1, **STEERED)
    trainer.train()
    assert trainer.explain(7).gap == 0


def test_the_evaluations_metric_wins_over_a_callbacks_of_the_same_name(tmp_path):
    options = EVALS | {"eval_step": 3, "metrics": {"mrr": lambda logits, batch: logits.argmax(-1) == batch[1]}}
    research.train(tmp_path, partial(logging, "on_step_end", "train", "mrr", **options))
    step, value = max(toys.column(tmp_path, "eval/mrr"), key=lambda pair: pair[1])
    assert toys.status(tmp_path)["best"] == {"monitor": "eval/mrr", "value": value, "step": step}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": [Logs("on_step_end", "a"), Logs("on_step_end", "b")]}, "logs a/mrr and b/mrr"),
        ({"callbacks": [Logs("on_step_end")], **EVALS, "eval_step": 3}, 'Set monitor to "train/mrr"'),
        ({"callbacks": [Logs("on_step_end")], "monitor": "ndcg", "log_step": 99}, "final/ is written, but no model"),
        ({"callbacks": [Logs("on_save")], "save_strategy": "epoch"}, "in a hook of a step, an evaluation or an epoch"),
    ],
)
def test_a_name_that_fits_no_metric_or_several_is_an_error(tmp_path, options, message):
    with pytest.raises(SurestepError, match=message):
        research.train(tmp_path, **{"monitor": "mrr"} | options)


DIRECTIONS = {
    "max": "mrr MRR@10 mrr_at_10 ndcg ndcg@10 NDCG10 cosine_ndcg@10 iou mean_iou mIoU meanIoU dice dice_score map mAP "
    "map_50 mAP50-95 map@100 mAP@0.5 bbox_mAP AP50 r2 R2 r2_score r^2 r_squared recall@5 hits@10 rouge1 rougeL f1 "
    "top5_accuracy acc1 exact_match eval/near/accuracy",
    "min": "loss val_loss dice_loss iou_loss map_loss match_loss wer cer rmse top1_error fid eval/map/loss",
    None: "score r f l2 value attention_map_entropy feature_map map_size neg_loss neg_mean_squared_error "
    "accuracy_drop reward_std reward_loss eval/accuracy/count",
}


@pytest.mark.parametrize("mode", DIRECTIONS)
def test_the_direction_of_the_usual_metrics_is_known_and_no_other_is_guessed(mode):
    names = DIRECTIONS[mode].split()
    assert {name: infer_mode(name) for name in names} == dict.fromkeys(names, mode)
