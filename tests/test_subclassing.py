"""The calls that a script or a subclass builds on: train(resume=...), maybe_eval, maybe_save and the options."""

import copy

import pytest
import torch

import toys
from command_lines import surestep
from conftest import layouts
from launching import TOY
from surestep import Callback, SurestepError, Task, Trainer
from surestep.config import Config
from toys import Tagger, Tokens, column


def test_resume_as_an_argument_does_what_the_option_does(tmp_path, unbroken):
    toys.trainer(tmp_path, stop=5).train(resume=False)
    with pytest.raises(SurestepError, match=r"resume is false, but .* already holds a run"):
        toys.trainer(tmp_path).train(resume=False)
    toys.trainer(tmp_path, resume=False, stop=9).train(resume=True)
    toys.trainer(tmp_path).train(resume=tmp_path / "step_5")
    assert (tmp_path / "set_aside_step_9").exists()
    toys.assert_same(unbroken(), tmp_path)


def test_a_trainer_that_was_built_without_the_checkpoints_sizes_refuses_to_resume_it(tmp_path):
    toys.train(tmp_path, stop=5)
    made = toys.trainer(tmp_path, resume=False, global_batch_size=None)
    with pytest.raises(SurestepError, match=r"Give resume=True to Trainer"):
        made.train(resume=True)


class OwnTimes(Trainer):
    def maybe_eval(self):
        if self.train_state["step"] in (1, 2, 4, 8):
            self.evaluate()
            self.evaluate(Tokens(3))  # Only the validation set may pick best/.

    def maybe_save(self):
        if self.train_state["step"] in (3, 9):
            self.save()


def train_at_own_times(work_dir, **options):
    settings = {"global_batch_size": 8, "batch_size": 2, "max_steps": 12, "lr": 0.01, "log_to": "none"}
    OwnTimes(Tagger(), Tokens(), Tokens(), collate_fn=toys.pad, work_dir=work_dir, **settings, **options).train()


@layouts("single", "zero3")
def test_a_subclass_decides_when_to_evaluate_and_save(tmp_path, layout):
    layout.run(train_at_own_times, tmp_path, eval_strategy="none")
    on_validation = column(tmp_path, "eval/loss")
    assert [step for step, _ in on_validation] == [1, 2, 4, 8]
    assert toys.status(tmp_path)["best"]["value"] == min(loss for _, loss in on_validation)
    assert toys.checkpoints(tmp_path) == ["step_12", "step_3", "step_9"]


def count(work_dir, **options):
    made = toys.trainer(work_dir, freeze="embed", **options)
    return made.get_model_param_count(), made.get_model_param_count(trainable_only=True)


@layouts("single", "zero3", "fsdp")
def test_parameters_are_counted_whole(tmp_path, layout):
    trained = (13 * 17 + 17) + 2 * 17 + (17 * 7 + 7)
    assert layout.run(count, tmp_path) == [(trained + 301 * 13, trained)] * layout.world


def test_the_options_are_frozen_and_the_users_own_config_is_left_alone(tmp_path):
    class Meddles(Callback):
        def on_step_end(self, trainer):
            trainer.config.lr = 1.0

    config = Config(work_dir=tmp_path, log_to="none")
    config.max_steps = 2
    loader = torch.utils.data.DataLoader(Tokens(), 3, collate_fn=toys.pad)
    made = Trainer(Tagger(), loader, config=config, callbacks=[Meddles()])
    assert (made.config.batch_size, made.total_steps, config.batch_size) == (3, 2, 8)
    with pytest.raises(SurestepError, match=r"Give lr=1.0 to Trainer"):
        made.train()
    for edited in (copy.copy(made.config), copy.deepcopy(made.config)):
        edited.lr = 0.5
        assert (Trainer(Tagger(), config=edited).config.lr, made.config.lr) == (0.5, 3e-4)


class Stubborn(Trainer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, lr=0.25, mixed_precision="bf16", **keywords)
        assert self.accelerator.mixed_precision == "bf16"


def stubborn_task(config):
    config.max_steps = 3
    return Task(Tagger(), Tokens(), collate_fn=toys.pad, trainer_class=Stubborn)


def test_options_from_a_task_and_its_subclass_count_at_the_command_line(tmp_path):
    surestep(*TOY, "--task", "test_subclassing:stubborn_task", "--work_dir", tmp_path)
    assert column(tmp_path, "train/lr") == [(1, 0), (2, 0.125), (3, 0.25)]


def test_a_script_may_keep_things_of_its_own_on_the_trainer(tmp_path, unbroken):
    class Keeps(Callback):
        def on_setup(self, trainer):
            assert trainer.last_checkpoint is None

        def on_step_start(self, trainer):
            for name in ("progress", "requests", "ranks", "folder", "launch", "checkpointer", "evaluator", "exporter"):
                setattr(trainer, name, 0.5)
            trainer.figures = {}
            trainer.train_state = dict(trainer.train_state)

    made = toys.trainer(tmp_path, callbacks=[Keeps()])
    assert "eval/loss" in made.train() and made.train_state["step"] == 12
    toys.assert_same(unbroken(), tmp_path)
