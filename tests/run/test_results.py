"""Getting a run's weights back, and keeping other weights and figures from passing for them."""

import shutil

import pytest
import torch

import toys
from conftest import layouts
from surestep import Callback, SurestepError, Trainer
from toys import Tagger, Tokens, column, contents, difference, weights

pytestmark = pytest.mark.slow

# best/ is the worst, so that it is not final/.
OPTIONS = {"noisy": False, "eval_step": 2, "monitor_mode": "max", "freeze": "embed", "enable_ema": True}


def loss_of(state, data):
    model = Tagger()
    model.load_state_dict(state)
    return pytest.approx(model(**toys.pad([data[index] for index in range(len(data))]))["loss"].item(), abs=1e-5)


def scrambled():
    model = Tagger(0.2)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter))
    return model


def look_back(work_dir, **options):
    made = toys.trainer(work_dir, model=scrambled(), **OPTIONS, **options)
    scores = [made.evaluate()["loss"], made.test(Tokens(9))["loss"], made.evaluate()["loss"]]
    with pytest.raises(SurestepError, match=r"weights are not from that run.*load"):
        made.export()
    for name in ("best", "final", "last", work_dir / "best"):
        made.load(name)
        scores.append(made.test(Tokens(9))["loss"])
    return scores


@layouts("single", "zero3", "fsdp")
def test_a_new_trainer_tests_the_best_loads_any_and_replaces_nothing(tmp_path, layout):
    layout.train(tmp_path, **OPTIONS)
    before = contents(tmp_path)
    best, final = (loss_of(weights(tmp_path, name), Tokens(9)) for name in ("best", "final"))
    for given, tested, given_again, *loaded in layout.run(look_back, tmp_path):
        assert given == given_again and [tested, *loaded] == [best, best, final, final, best]
    assert best.expected != final and contents(tmp_path) == before


def test_without_a_best_it_tests_the_final_or_last_weights_and_needs_no_training_set(tmp_path, said):
    toys.train(tmp_path, val=(), stop=5)
    made = Trainer(scrambled(), work_dir=tmp_path, collate_fn=toys.pad)
    with pytest.raises(SurestepError, match=r'no "best" weights to load\. It has last'):
        made.load("best")
    made.predict(Tokens(3))
    assert "predict() uses the weights that the model was given" in said[-1]
    last = made.test(Tokens(9))["loss"]
    toys.train(tmp_path, val=())
    assert last != made.test(Tokens(9))["loss"] == loss_of(weights(tmp_path), Tokens(9))


def test_an_export_of_loaded_weights_says_what_they_are_and_keeps_the_old_result(tmp_path):
    made = toys.trainer(tmp_path, **OPTIONS, test_dataset=Tokens(9))
    made.train()
    final, best = weights(tmp_path), toys.record(tmp_path, "best")
    made.export()
    assert not list(tmp_path.glob("set_aside*"))
    made.load("best")
    assert made.evaluate()["loss"] == best["best"]["value"] != made.figures["eval/loss"]
    with pytest.raises(SurestepError, match="unrelated weights among the checkpoints"):
        made.save()
    made.export()
    toys.train(tmp_path, **OPTIONS)
    assert toys.record(tmp_path, "final")["step"] == best["step"] < 12
    assert difference(weights(tmp_path), weights(tmp_path, "best")) == 0
    assert difference(final, weights(tmp_path, "set_aside_final")) == 0


def test_the_runs_weights_are_known_when_the_user_has_loaded_them(tmp_path, said):
    toys.train(tmp_path, **OPTIONS)
    model, raw = Tagger(), weights(tmp_path, "final/raw")
    model.load_state_dict(weights(tmp_path))
    made = toys.trainer(tmp_path, model=model, **OPTIONS)
    made.evaluate()
    assert made.test(Tokens(9))["loss"] == loss_of(weights(tmp_path), Tokens(9))
    made.export()
    assert difference(raw, weights(tmp_path, "final/raw")) == 0 and not list(tmp_path.glob("set_aside*"))
    assert not any("uses the weights that the model was given" in message for message in said)


def test_other_runs_weights_replace_no_result(tmp_path, unbroken):
    theirs = shutil.copytree(unbroken(), tmp_path / "theirs")
    made = toys.trainer(tmp_path / "mine", lr=0.5)
    made.train()
    with pytest.raises(SurestepError, match="not from that run"):
        made.export(theirs / "best")
    made.export(tmp_path / "out")
    made.load(theirs / "final")
    made.test(Tokens(9))
    assert "test/loss" not in made.figures
    with pytest.raises(SurestepError, match="not from that run"):
        made.export()
    made.export(tmp_path / "out")
    assert difference(weights(tmp_path, "set_aside_out"), weights(tmp_path / "mine")) == 0


def test_a_trainer_whose_run_was_overwritten_leaves_the_new_one_alone(tmp_path):
    old = toys.trainer(tmp_path, lr=0.5)
    old.train()
    toys.train(tmp_path, overwrite=True)
    before = contents(tmp_path)
    assert old.test(Tokens(9))["loss"] == loss_of(weights(tmp_path / "set_aside_run"), Tokens(9))
    for call in (old.export, old.save):
        with pytest.raises(SurestepError, match="run in"):
            call()
    assert contents(tmp_path) == before


def test_a_script_that_saves_and_loads_before_it_trains_still_resumes(tmp_path, unbroken):
    for stop in (5, None):
        made = toys.trainer(tmp_path, model=scrambled() if stop is None else None, stop=stop)
        assert made.save().exists()
        if stop is None:
            made.load("last")
        made.train()
    toys.assert_same(unbroken(), tmp_path)


def test_another_test_set_of_the_same_length_is_scored_anew(tmp_path):
    toys.train(tmp_path, noisy=False, test_dataset=Tokens(40))
    other = Tokens(40)
    other.rows[2] = other.rows[2] + 1
    for sets, key in ((other, "test/loss"), ({"a": other}, "test/a/loss")):
        figures = toys.trainer(tmp_path, noisy=False, test_dataset=sets).train()
        recorded = {key: value for key, value in toys.record(tmp_path, "best")["figures"].items() if "test" in key}
        assert recorded == {key: figures[key]} and figures[key] == loss_of(weights(tmp_path, "best"), other)


def test_other_sets_never_become_the_runs_eval_figure(tmp_path, unbroken):
    class Looks(Callback):
        def on_step_start(self, trainer):
            if trainer.train_state["step"] == 7:
                trainer.evaluate({"hard": Tokens(5)})

    made = toys.trainer(tmp_path, callbacks=[Looks()])
    own = made.train()["eval/loss"]
    other = made.evaluate(Tokens(5))["loss"]
    exported = toys.record(made.export(tmp_path / "out").parent, "out")["figures"]
    assert [key for key in exported if not key.startswith("train/")] == ["eval/loss"]
    assert made.figures["eval/loss"] == exported["eval/loss"] == own != other
    assert column(tmp_path, "other/loss") == [(12, other)] and len(column(tmp_path, "eval/hard/loss")) == 1
    toys.assert_same(unbroken(), tmp_path)


class SavesIn(Callback):
    def __init__(self, hook):
        self.paths = []
        setattr(self, hook, lambda trainer: self.paths.append(trainer.save()))


class SavesAsUsual(Trainer):
    def maybe_save(self):
        super().maybe_save()


@pytest.mark.parametrize("kind", [Trainer, SavesAsUsual])
@pytest.mark.parametrize(
    "hook", ["on_train_start", "on_step_start", "on_before_update", "on_step_end", "on_save", "on_train_end"]
)
def test_save_returns_the_checkpoints_real_path_from_any_hook(tmp_path, hook, kind):
    saves = SavesIn(hook)
    options = {"batch_size": 4, "max_steps": 4, "save_epoch": 2, "collate_fn": toys.pad, "log_to": "none"}
    kind(Tagger(), Tokens(8), work_dir=tmp_path, callbacks=[saves], **options).train()
    assert saves.paths and all((path / "state.json").exists() for path in saves.paths)
    assert len(set(saves.paths)) == len(saves.paths)


def test_a_file_that_the_user_has_put_into_an_export_outlives_the_next_one(tmp_path):
    made = toys.trainer(tmp_path)
    made.train()
    (tmp_path / "final/model.gguf").write_text("converted")
    for _ in range(2):
        made.export()
    assert [path.read_text() for path in tmp_path.glob("*/model.gguf")] == ["converted"]
    assert len(list(tmp_path.glob("set_aside_*"))) == 1
