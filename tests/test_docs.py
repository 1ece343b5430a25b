"""What the docs say about the code itself."""

import ast
import graphlib
import inspect
import re
import sys

import grimp
import yaml

from launching import ROOT, run
from surestep.cli.flags import parse
from surestep.cli.option_catalog import list_topics
from surestep.cli.task_function import BUILT_IN_TASKS, CommandOptions, find_task
from surestep.config import Config


def test_the_options_page_is_current():
    assert run([sys.executable, "docs/make_options.py"]) == (ROOT / "docs/reference/options.md").read_text(), (
        "run `make docs`"
    )


def test_the_options_page_has_every_option_once_with_its_type_and_meaning():
    page = (ROOT / "docs/reference/options.md").read_text()
    rows = re.findall(r"(?m)^`(\w+)` \| (.*?) \| .*? \| (.*)$", page)
    expected = {*Config.model_fields, *CommandOptions.model_fields}
    for task in BUILT_IN_TASKS:
        expected.update(inspect.signature(find_task(task)).parameters)
    assert sorted(name for name, _, _ in rows) == sorted(expected)
    assert not [name for name, kind, meaning in rows if "value" in kind or not meaning.endswith(".") or "|" in meaning]
    assert "](" not in page


def test_no_files_import_each_other_in_a_circle():
    """`make lint` holds the folders to that. This holds each file, a package's own __init__ included."""
    graph = grimp.build_graph("surestep", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    for module in graph.find_children("surestep.callbacks"):
        imports[module].discard("surestep.engine")
    imports["surestep.engine"] -= graph.find_children("surestep.replay")
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_tasks_and_commands_use_none_of_the_trainers_inner_parts():
    """import-linter sees only imports. This finds what is reached through a Trainer, as in `trainer.backend`."""
    parts = {"backend", "data_pipeline", "step_runner", "eval_runner", "objective", "run", "saver", "export_writer"}
    found = []
    for package in ("tasks", "cli", "replay"):
        for path in (ROOT / "surestep" / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                is_on_trainer = isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("trainer")
                if is_on_trainer and (node.attr in parts or node.attr.startswith("_")):
                    found.append(f"{path.name}:{node.lineno} {ast.unparse(node)}")
    assert not found


def test_the_files_that_the_architecture_page_names_exist():
    names = re.findall(r"`([a-z_0-9/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 50
    assert not [name for name in names if not (ROOT / "surestep" / name).exists() and not (ROOT / name).exists()]


def test_a_run_folder_can_be_read_without_torch():
    script = "import sys; from surestep.storage import checkpoints as c; from pathlib import Path; "
    script += "print(c.find_newest_intact(c.list_checkpoints(Path('tests/released/format_1/zero3'))).name); "
    script += "print('torch' in sys.modules)"
    assert run([sys.executable, "-c", script]).split() == ["step_5", "False"]


def test_the_recipes_page_shows_lines_of_the_programs_that_are_tested():
    for section in (ROOT / "docs/guides/recipes.md").read_text().split("\n## ")[1:]:
        name = re.search(r"\.\./examples/(\w+)\.py", section)[1]
        assert (ROOT / f"tests/recipes/test_{name}.py").exists()
        program = {line.strip() for line in (ROOT / f"examples/{name}.py").read_text().splitlines()}
        shown = re.search(r"(?s)```python\n(.*?)```", section)[1]
        assert not {line.strip() for line in shown.splitlines()} - program


def test_the_messages_that_the_troubleshooting_page_quotes_are_in_the_code():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "surestep").rglob("*.py")]
    texts = [str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    tables = (ROOT / "docs/troubleshooting.md").read_text().partition("## Symptoms")[0]
    quoted = re.findall(r"`(.+?)`", " ".join(re.findall(r"(?m)^\| (`.*?`) \|", tables)))
    assert len(quoted) > 30
    assert not [part for part in quoted if not any(part in text for text in texts)]


def test_the_commands_that_the_manual_shows_have_only_flags_that_exist():
    known = {option.name for topic in list_topics() for option in topic.options}
    known |= {"help", "version", "step", "json", "plot", "data_only", "from", "as", "dtype"}  # These are no options.
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        commands = re.findall(r"(?m)(?:^|`|\$ |-m )surestep ([^`\n]*)", page.read_text().replace("\\\n", ""))
        flags = re.findall(r"--(\w+)", " ".join(command for command in commands if ".py:" not in command))
        assert not set(flags) - known - {"option"}, page


def test_the_yaml_of_the_guides_is_valid(tmp_path):
    pages = "".join(page.read_text() for page in (ROOT / "docs/guides").glob("*.md"))
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", pages)
    assert len(blocks) >= 6
    for block in blocks:
        (tmp_path / "run.yaml").write_text(block)
        assert set(yaml.safe_load(block)) <= set(parse(["--config", str(tmp_path / "run.yaml")]).given_options)
