from typing import Annotated

import pytest

from surestep import SurestepError, Trainer
from surestep.cli.flags import parse
from toys import Tagger


def task(name: Annotated[str, "Its help."] = "x", sizes: list[int] = (1,), flag: bool = True, seed: int = 0): ...


def read(tmp_path, text, *flags, encoding="utf-8"):
    (tmp_path / "run.yaml").write_text(text, encoding=encoding)
    return parse(["--config", str(tmp_path / "run.yaml"), "--task", "test_flags:task", *flags])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_values_are_read_as_meant(tmp_path, encoding):
    text = (
        "lr: 1e-4 # café\r\nsave_strategy: no\r\nmax_steps: 1e4\r\nenable_ema: yes\r\nname: "
        "007\r\noptimizer_args: {eps: 1e-6}"
    )
    request = read(tmp_path, text, "--enable_ema", "false", "--eval-strategy=STEPS", "--drop_last", encoding=encoding)
    config = request.config
    assert (config.lr, config.save_strategy, config.max_steps, config.optimizer_args) == (
        1e-4,
        "none",
        10_000,
        {"eps": 1e-6},
    )
    assert (config.enable_ema, config.eval_strategy, config.drop_last) == (False, "step", True)
    assert request.task_options["name"] == "007"


def test_flags_take_lists_mappings_and_none(tmp_path):
    flags = ["--sizes", "3", "--flag", "no", "--log_to", "wandb,tensorboard", "--loss_weights", "kl_loss=1e-2"]
    request = read(
        tmp_path,
        "max_steps: 5\nsave_total_limit: 2",
        *flags,
        "--num_epoch",
        "2",
        "--save_total_limit",
        "none",
        "--local_rank=0",
    )
    assert request.task_options == {"name": "x", "sizes": [3], "flag": False}
    assert (request.config.log_to, request.config.loss_weights) == (["wandb", "tensorboard"], {"kl_loss": 0.01})
    assert request.config.max_steps is request.config.save_total_limit is None


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", ["--save_stratgy", "step"], '--save_stratgy.*Did you mean "save_strategy"'),
        ("", ["--learning_rate", "1"], 'learning_rate.*"lr"'),
        ("output_dir: x", [], 'run.yaml line 1: "output_dir".*"work_dir"'),
        ("", ["--save_steps", "5"], 'save_steps.*"save_step"'),
        ("lr: 1\nsave_step: 0", [], "line 2: save_step is '0', but should be greater than or equal to 1"),
        ("lr: 1\n\nlr: 2", [], 'line 3: "lr" is already set in .*line 1'),
        ("optimizer_args:\n  eps: 1\n  eps: 2", [], 'line 3: "eps" is set twice'),
        ("lr: [", [], "run.yaml line 1"),
        ("lr: nan", [], "finite"),
        ("", ["--lr"], "--lr needs a value. The peak learning rate"),
        ("", ["--task", "nowhere.py:task"], "no file nowhere.py"),
        ("", ["--task", "toys:tsak"], 'Did you mean "task"'),
    ],
)
def test_a_mistake_is_named_with_its_place_and_our_option(tmp_path, text, flags, message):
    with pytest.raises(SurestepError, match=message):
        read(tmp_path, text, *flags)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run.yaml"], "write --config run.yaml"),
        (["train", "--lr", "1"], "Training needs no command"),
        (["predict", "new.csv"], "Write --predict FILE instead"),
        (["shwo", "runs/a"], 'Did you mean "show"'),
        (["runs/a", "show"], '"runs/a" is not a flag or a command'),
        (["show"], 'The command "show" must be the first word'),
    ],
)
def test_a_word_that_is_no_flag_gets_a_way_out(words, message):
    with pytest.raises(SurestepError, match=message):
        parse(words)


def test_keywords_are_checked_like_flags():
    with pytest.raises(SurestepError, match=r'learning_rate.*"lr"'):
        Trainer(Tagger(), learning_rate=1)


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("eval_epoch: 0.5", ["--eval_step", "3"], ("step", 3, 1)),
        ("eval_strategy: epoch", ["--eval_step", "3"], ("step", 3, 1)),
        ("eval_strategy: step\neval_step: 9", ["--eval_epoch", "2"], ("epoch", 500, 2)),
        ("eval_step: 9", ["--eval_strategy", "step", "--eval_epoch", "2"], ("step", 9, 2)),
    ],
)
def test_a_flag_for_an_interval_overrides_the_files_schedule(tmp_path, text, flags, expected):
    (tmp_path / "run.yaml").write_text(text)
    config = parse(["--config", str(tmp_path / "run.yaml"), *flags]).config
    assert (config.eval_strategy, config.eval_step, config.eval_epoch) == expected
