"""What the docs say about the code itself."""

import graphlib
import sys

import grimp

from launching import ROOT, run


def test_the_options_page_is_current():
    assert run([sys.executable, "docs/make_options.py"]) == (ROOT / "docs/options.md").read_text(), "run `make docs`"


def test_no_files_import_each_other_in_a_circle():
    """`make lint` holds the folders to that. This holds each file, a package's own __init__ included."""
    graph = grimp.build_graph("surestep", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    for module in graph.find_children("surestep.callbacks"):
        imports[module].discard("surestep.engine")
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_a_run_folder_can_be_read_without_torch():
    script = "import sys; from surestep.storage import checkpoints as c; from pathlib import Path; "
    script += "print(c.find_newest_intact(c.list_checkpoints(Path('tests/released/format_1/zero3'))).name); "
    script += "print('torch' in sys.modules)"
    assert run([sys.executable, "-c", script]).split() == ["step_5", "False"]
