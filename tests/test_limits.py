"""Input past a stated limit is refused in words, having read little of it."""

import json
import os
import tracemalloc

import pytest

from command_lines import read, refused, surestep
from surestep import SurestepError
from surestep.backend.launcher_config import read_deepspeed_file
from surestep.config.files import parse_value, read_options
from surestep.tasks.causal_lm import formats
from surestep.tasks.readers.records import RECORD_LIMIT, DataWarnings

TOO_DEEP = "more deeply than the limit of 100 levels"
DEPTHS = pytest.mark.parametrize("depth", [150, 100_000])


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize("form", ["[{0}]", "{{<<: [{0}]}}"])
def test_aliases_count_as_if_they_were_written_out(tmp_path, form):
    levels = [f"  a{n}: &a{n} {form.format(', '.join([f'*a{n - 1}'] * 10))}\n" for n in range(1, 11)]
    (path := tmp_path / "a.yaml").write_text("optimizer_args:\n  a0: &a0 {x: 1}\n" + "".join(levels))
    with refused(r"a\.yaml line 8: with its aliases written out, this is longer than the"):
        surestep("--config", path)
    path.write_text("optimizer_args:\n  a0: &a0 {x: 1}\n" + levels[0])
    assert read_options(path)[0]["optimizer_args"]["a1"] in ({"x": 1}, [{"x": 1}] * 10)


@pytest.mark.parametrize("value", [nested(150), nested(100_000), "&a [*a]"], ids=["deep", "deeper", "endless"])
def test_deep_yaml(tmp_path, value):
    (tmp_path / "a.yaml").write_text(f"lr: 1\nfreeze: {value}\n")
    with pytest.raises(SurestepError, match=rf"a\.yaml line 2: .*{TOO_DEEP}"):
        read_options(tmp_path / "a.yaml")
    with pytest.raises(SurestepError, match=TOO_DEEP):
        parse_value(value, "--freeze")


@DEPTHS
@pytest.mark.parametrize("form", ['{{"text": "a"}}\n{{"text": {}}}\n', '[\n{{"text": {}}}\n]', '{{"text": {}}}'])
def test_deep_json(tmp_path, depth, form):
    (tmp_path / "a.json").write_text(form.format(nested(depth)))
    with pytest.raises(SurestepError, match=TOO_DEEP):
        read(tmp_path / "a.json")


@DEPTHS
def test_a_deep_deepspeed_file(tmp_path, depth):
    (tmp_path / "a.json").write_text(f'{{"fp16": {nested(depth)}}}')
    with pytest.raises(SurestepError, match=TOO_DEEP):
        read_deepspeed_file(str(tmp_path / "a.json"))


@DEPTHS
@pytest.mark.parametrize("column", ["messages", "tools"])
def test_a_deep_cell(depth, column):
    chat = json.dumps([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    with pytest.raises(SurestepError, match=rf"a\.csv line 2: .*{TOO_DEEP}"):
        formats.CausalLMReader(None, None, None, None)(
            ("a.csv line 2", {"messages": chat, column: nested(depth)}), DataWarnings()
        )


@pytest.mark.parametrize("first", ['{"text": "cut her', '{"text": "a", ', '{"messages": [', 'xt": "its start"}'])
def test_a_huge_file_whose_first_line_is_cut_is_refused_from_its_start(tmp_path, first):
    (path := tmp_path / "a.jsonl").write_text(first + "\n" + '{"text": "a"}\n' * 5_000_000)
    os.truncate(path, 4 << 30)  # The rest takes no room on the disk.
    tracemalloc.start()
    try:
        with pytest.raises(SurestepError, match=r"a\.jsonl line 1: "):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
        path.unlink()


@pytest.mark.parametrize(
    ("name", "start", "piece"), [("a.jsonl", '{"text": "a"}\n"', "x"), ("a.csv", 'text,label\n"', "x" * 999 + "\n")]
)
def test_a_record_past_the_limit_is_refused(tmp_path, name, start, piece):
    (tmp_path / name).write_text(start + piece * (RECORD_LIMIT // len(piece) + 9))
    with pytest.raises(SurestepError, match="line 2: this record is longer than the limit"):
        read(tmp_path / name)
