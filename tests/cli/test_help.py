"""`--help` is a short overview whose examples work, and its topics have every option once."""

import inspect
import re
import shlex
from pathlib import Path
from typing import Annotated, Literal

import pytest

from command_lines import refused
from surestep.cli import main
from surestep.cli.flags import parse
from surestep.cli.subcommands import SUBCOMMANDS, _build_parser
from surestep.cli.task_function import BUILT_IN_TASKS, CommandOptions, find_task
from surestep.config import Config
from surestep.optim.schedules import SHAPES


def own_task(
    data: Path,
    name: Annotated[str, "Its help."] = "x",
    sizes: list[int] = (1, 2),
    mode: Literal["a", "b"] | None = None,
    width=3,
    lr=1e-3,
    lr_scheduler="constant",
):
    """Fit a line."""


@pytest.fixture
def shown(capsys):
    def run(*words, code=0):
        with pytest.raises(SystemExit) as stop:
            main(list(words))
        assert stop.value.code == code
        return capsys.readouterr().out

    return run


def options_in(text):
    return re.findall(r"(?m)^  --(\w+)", text)


def options_of(*tasks):
    names = {*Config.model_fields, *CommandOptions.model_fields}
    return names.union(*(inspect.signature(find_task(task)).parameters for task in tasks))


def topics_in(overview):
    return re.findall(r"\w+", overview.partition("Topics:")[2].replace("Tasks:", ""))


@pytest.mark.parametrize("task", [None, *BUILT_IN_TASKS])
def test_the_overview_fits_two_screens_and_its_examples_are_valid(shown, task, tmp_path, monkeypatch):
    text = shown(*(["--task", task] if task else []), "--help")
    assert len(text.splitlines()) <= 48 and max(map(len, text.splitlines())) <= 100
    assert 20 <= len(options_in(text)) <= 24

    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text("lr: 1e-4")
    examples = re.findall(r"(?m)^  (?:accelerate launch .* -m )?surestep (.*)$", text.replace("\\\n", ""))
    assert len(examples) == (1 if task else 4)
    requests = [parse(shlex.split(example)) for example in examples]
    assert requests[0].command.task == (task or "classification")


def test_every_option_is_in_exactly_one_topic(shown):
    listed = [name for topic in topics_in(shown("--help")) for name in options_in(shown("--help", topic))]
    assert sorted(listed) == sorted(options_of(*BUILT_IN_TASKS))
    everything = shown("--help", "all")
    assert sorted(options_in(everything)) == sorted(listed)
    assert max(map(len, everything.splitlines())) <= 100
    assert "docs/" not in everything


@pytest.mark.parametrize("task", [*BUILT_IN_TASKS, "test_help:own_task"])
def test_a_tasks_help_has_its_options_and_no_others(shown, task):
    assert sorted(options_in(shown("--task", task, "--help", "all"))) == sorted(options_of(task))


def test_an_option_is_shown_in_full_with_what_differs_between_tasks(shown):
    text = " ".join(shown("--help", "lora-export").split())
    assert text.startswith("--lora_export <adapter|merged> [default: merged]")
    assert "Default for causal_lm and preference: adapter." in text and text.endswith("--help lora")
    assert "Only for causal_lm and seq2seq." in " ".join(shown("--help", "eval_generate").split())

    for_task = shown("--task", "preference", "--help", "lora_export", "drop_last")
    assert "[default: adapter]" in for_task and "[default: false]" in for_task and "Default for" not in for_task
    assert "[1e-06; 1e-05 with LoRA]" in shown("--task", "preference", "--help")
    assert options_in(shown("--task", "classification", "--help", "beta")) == ["beta"]


def test_a_config_files_task_counts(shown, tmp_path):
    (tmp_path / "run.yaml").write_text("task: seq2seq")
    assert shown("--config", str(tmp_path / "run.yaml"), "-h") == shown("--task", "seq2seq", "--help")


def test_a_users_task_shows_its_parameters(shown):
    text = shown("--task", "test_help:own_task", "-h")
    for part in (
        "Fit a line. Your task function own_task() has these options:",
        "--data <path>  [required]",
        "--name <text>  [default: x]\n      Its help.",
        "--sizes <list of integers>  [default: 1, 2]",
        "--mode <a|b>\n",
        "--width <integer>  [default: 3]",
        "--lr <number>  [default: 0.001]",
        "--lr_scheduler <text>  [default: constant]",
    ):
        assert part in text
    assert options_in(text).count("lr") == 1 and "train_data" not in text


def test_the_help_names_every_schedule(shown):
    assert set(SHAPES) - set(re.findall(r"\w+", shown("--help", "lr_scheduler"))) == {
        "reduce_lr_on_plateau"
    }  # An alias.


def test_help_is_found_where_a_newcomer_looks(shown):
    overview = shown("--help")
    assert shown("help") == shown("-h") == shown(code=2) == overview
    assert shown("help", "LoRA") == shown("--help=lora")
    assert shown("help", "export") == shown("export", "--help")
    assert "surestep resume RUN" in shown("help", "resume") and "resume" in options_in(shown("help", "resume"))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("optimisation", 'no help topic "optimisation". Did you mean "optimization"'),
        ("save_stratgy", 'Did you mean "save_strategy"'),
        ("learning_rate", '"lr"'),
        ("evals_per_epoch", "Give --evals_per_epoch with its value"),
        ("xyz", "The topics are commands, model, .* and all"),
    ],
)
def test_an_unknown_topic_gets_a_suggestion(word, message):
    with refused(message):
        main(["--help", word])


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_a_subcommand_explains_each_of_its_arguments(shown, name):
    text = shown(name, "--help")
    synopsis = SUBCOMMANDS[name].synopsis
    flags = [action.option_strings[0] for action in _build_parser(name, synopsis)._actions]
    directories = re.match(r"[A-Z. ]+", synopsis)[0].split()
    for argument in [*directories, *flags]:
        assert re.search(rf"(?m)^  {re.escape(argument)} .* \w+", text)
    assert ("\n  --OPTION VALUE" in text) == SUBCOMMANDS[name].takes_options
    assert max(map(len, text.splitlines())) <= 100
