import sys

from launching import ROOT, run


def test_the_options_page_is_current():
    assert run([sys.executable, "docs/make_options.py"]) == (ROOT / "docs/options.md").read_text(), "run `make docs`"
