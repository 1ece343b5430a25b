"""The walk-through of docs/guides/debugging.md. Its output must be what the page shows, but for the last digits."""

import re
import shlex

import pytest
from PIL import Image

from command_lines import surestep
from launching import ROOT
from spiky import as_json

PAGE = (ROOT / "docs/guides/debugging.md").read_text()
DECIMAL = r"\d+\.\d+"


def words_of(line):
    return [float(word) if re.fullmatch(DECIMAL, word) else word for word in re.sub(r"[,.](?!\d)", "", line).split()]


def assert_shows(shown, expected):
    """Of the chart, only the spike's place is compared."""
    lines = list(map(words_of, shown.splitlines()))
    for line in expected.splitlines():
        if "|" in line[:11] and "!" in line:
            assert any(each.find("!") == line.index("!") for each in shown.splitlines()), shown
        elif line != "..." and "|" not in line[:11]:
            assert [pytest.approx(word, 0.1) if type(word) is float else word for word in words_of(line)] in lines, (
                shown
            )


@pytest.mark.slow
def test_the_garbled_record_is_found_and_a_fork_without_it_has_no_spike(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"(?s)```python\n(.*?)```", PAGE)[1], {})
    assert len((tmp_path / "rows.jsonl").read_text().splitlines()) == 2000
    commands = re.findall(r"(?ms)^\$ surestep ([^\n]*)\n(.*?)(?=^\$|^```)", PAGE)
    assert len(commands) == 5
    for command, expected in commands:
        surestep(*shlex.split(command))
        shown = capsys.readouterr().out
        assert_shows(shown, expected)
        if command.startswith("explain"):
            assert re.search(r"rows.jsonl line \d+", shown)[0] == "rows.jsonl line 1233"
            assert_shows(shown, re.search(r"(?s)--step 138\n(.*?)```", (ROOT / "README.md").read_text())[1])
    assert [each["step"] for each in as_json("show", "runs/sums")["spikes"]] == [138]
    assert as_json("show", "runs/clean")["spikes"] == []
    assert Image.open("spike.png").size == Image.open(ROOT / "docs/images/spike.png").size
