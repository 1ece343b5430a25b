"""The forms of record that OpenAI, TRL, LLaMA-Factory and Axolotl document, read from real files."""

import json

import pytest
from test_templates import TEMPLATES, tokenizer_for

from command_lines import jsonl, table
from launching import ROOT
from surestep import SurestepError
from surestep.tasks.causal_lm.datasets import count_record_kinds, find_end_tokens
from surestep.tasks.causal_lm.encoder import CausalLMEncoder
from surestep.tasks.causal_lm.formats import CAUSAL_LM_COLUMNS, CausalLMReader
from surestep.tasks.context import TaskContext
from surestep.tasks.readers.source import DataSource
from surestep.tasks.text.datasets import TokenStream
from surestep.tasks.text.ledger import Ledger
from surestep.tasks.text.token_cache import load_or_tokenize

pytestmark = pytest.mark.slow

TEMPLATE = (ROOT / "configs/tool_calls.jinja").read_text()


def encoder_for(*columns, as_chat=False, template=TEMPLATE):
    reader = CausalLMReader(*[*columns, None, None, None, None][:4], as_chat)
    return CausalLMEncoder(tokenizer_for(template), reader, 999, "keep_start")


def read(path, *columns, **options):
    """Each example's text, and the part of it that is trained on."""
    encoder = encoder_for(*columns, **options)
    store, decode = (
        load_or_tokenize(DataSource(str(path), "train_data", CAUSAL_LM_COLUMNS), encoder),
        encoder.tokenizer.decode,
    )
    return [
        (decode(each.ids), decode(each.ids[each.loss_mask > 0]))
        for each in map(store.__getitem__, range(len(store.rows)))
    ]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "number", "minimum": 0}}}}
ARGUMENTS = {"a": 1.5, "b": "2", "c": [3, None, True]}
CALL = {"name": "add", "arguments": ARGUMENTS}
AS_TEXT = {"name": "add", "arguments": json.dumps(ARGUMENTS)}
TOOLS = [{"type": "function", "function": FUNCTION}]
START = [turn("system", "S"), turn("user", "Q")]
TRL = [
    *START,
    {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
    turn("tool", "7"),
    turn("assistant", "A"),
]
TOOL_CHATS = {
    "TRL": {"messages": TRL, "tools": TOOLS},
    "TRL, with the tools as JSON": {"messages": TRL, "tools": json.dumps(TOOLS)},
    "TRL, with a prompt": {"prompt": START, "completion": TRL[2:], "tools": TOOLS},
    "OpenAI": {
        "messages": [
            *(turn(each["role"], [{"type": "text", "text": each["content"]}]) for each in START),
            turn("assistant", None, tool_calls=[{"id": "x", "type": "function", "function": AS_TEXT}], refusal=None),
            turn("tool", 7, tool_call_id="x"),
            turn("assistant", "A", weight=1),
        ],
        "tools": TOOLS,
    },
    "OpenAI's older form": {
        "messages": [
            *START,
            {"role": "assistant", "function_call": AS_TEXT},
            turn("function", "7", name="add"),
            TRL[-1],
        ],
        "functions": [FUNCTION],
    },
    "ShareGPT": {
        "conversations": [
            {"from": speaker, "value": value}
            for speaker, value in (
                ("human", "Q"),
                ("function_call", json.dumps(CALL)),
                ("observation", "7"),
                ("gpt", "A"),
            )
        ],
        "system": "S",
        "tools": json.dumps([FUNCTION]),
    },
}


@pytest.mark.parametrize("name", TOOL_CHATS)
def test_every_form_of_a_tool_call_gives_the_templates_text(tmp_path, said, name):
    ((text, trained),) = read(jsonl(tmp_path / "data.jsonl", [TOOL_CHATS[name]]))
    assert text == tokenizer_for(TEMPLATE).apply_chat_template(TRL, TOOLS, tokenize=False)
    assert trained == f"<tool_call>{json.dumps(CALL)}</tool_call><|im_end|>A<|im_end|>"
    assert not any("not used" in message or "leaves out" in message for message in said)


def test_tables_and_parquet_give_the_same_calls(tmp_path):
    from pyarrow.json import read_json
    from pyarrow.parquet import write_table

    def record(arguments):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        return {"messages": [START[1], {"role": "assistant", "tool_calls": [call]}], "tools": TOOLS}

    records = [record({"a": 1}), record({"b": "x"})]
    write_table(read_json(jsonl(tmp_path / "data.jsonl", records)), tmp_path / "data.parquet")
    table(tmp_path / "data.csv", [map(json.dumps, each.values()) for each in records], ("messages", "tools"))
    assert (
        read(tmp_path / "data.parquet") == read(tmp_path / "data.csv") == read(jsonl(tmp_path / "data.jsonl", records))
    )


def test_parquet_that_datasets_wrote_from_turns_of_many_shapes(tmp_path):
    import datasets

    if not hasattr(datasets, "Json"):
        pytest.skip("needs a newer datasets")
    features = datasets.Features({"messages": datasets.List(datasets.Json()), "tools": datasets.Json()})
    datasets.Dataset.from_list([TOOL_CHATS["TRL"]], features).to_parquet(tmp_path / "data.parquet")
    assert read(tmp_path / "data.parquet") == read(jsonl(tmp_path / "data.jsonl", [TOOL_CHATS["TRL"]]))


TWO_ROUNDS = [turn("user", "Q"), turn("assistant", "A"), turn("user", "P"), turn("assistant", "B")]
SHARED_CALLS = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
SHARED_CALLS += [{"from": "function_call", "value": json.dumps({"name": name, "arguments": {}})} for name in "fg"]


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"messages": [TWO_ROUNDS[0], turn("assistant", "A", weight=0), *TWO_ROUNDS[2:]]}, (), "B|"),
        ({"messages": [*TWO_ROUNDS[:3], turn("assistant", "B", train=False)]}, (), "A|"),
        ({"messages": [turn("assistant", "Hello"), *TWO_ROUNDS[:2]]}, (), "A|"),
        ({"prompt": TWO_ROUNDS[:3], "completion": TWO_ROUNDS[3:]}, (), "B|"),
        ({"messages": [START[1], turn("assistant", None, refusal="No")]}, (), "No|"),
        ({"prompt": TWO_ROUNDS[:3], "completion": "B"}, (), "B|"),
        ({"prompt": "Q", "chosen": TWO_ROUNDS[:2], "rejected": TWO_ROUNDS}, (None, "prompt", "chosen"), "A|"),
        ({"chosen": TWO_ROUNDS, "rejected": TWO_ROUNDS[:2]}, ("chosen",), "A|B|"),
        ({"instruction": "P", "output": "B", "system": "S", "history": [["Q", "A"]]}, (), "A|B|"),
        (
            {"conversations": SHARED_CALLS},
            (),
            "A" + "".join(f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>' for name in "fg") + "|",
        ),
        ({"segments": [{"label": False, "text": "<s>Q"}, {"label": True, "text": "A</s>"}]}, (), "A</s>"),
        ({"input_ids": [32, 33, 34, 0], "labels": [-100, 33, 34, 0], "attention_mask": [1, 1, 1, 0]}, (), "BC"),
        ({"input_ids": [32, 33, 34], "completion_mask": [0, 0, 1]}, (), "C"),
    ],
)
def test_only_what_the_record_means_is_trained(tmp_path, record, columns, expected):
    ((_, trained),) = read(jsonl(tmp_path / "data.jsonl", [record]), *columns)
    assert trained.replace("<|im_end|>", "|") == expected


def test_alpaca_and_pairs_are_the_chats_that_they_stand_for(tmp_path, said):
    chat = read(jsonl(tmp_path / "chat.jsonl", [{"messages": [turn("system", "S"), *TWO_ROUNDS]}]))
    alpaca = {"instruction": "P", "input": "", "output": "B", "system": "S", "history": [["Q", "A"]]}
    assert read(jsonl(tmp_path / "alpaca.jsonl", [alpaca])) == chat
    pair = jsonl(tmp_path / "pair.jsonl", [{"question": "P", "answer": "B", "system": "S", "history": [["Q", "A"]]}])
    assert read(pair, as_chat=True) == chat and not any("as_chat" in message for message in said)
    pair = jsonl(tmp_path / "pair.jsonl", [{"question": "P", "answer": "B"}])
    assert read(pair) == [("P\nB</s>", "B</s>")] and sum("give --as_chat" in message for message in said) == 1


def test_what_is_not_used_is_named_in_one_warning_also_from_the_cache(tmp_path, said):
    first = {
        "messages": [turn("user", "Q", weight=1), turn("assistant", "A", score=[1])],
        "id": 1,
        "empty": "",
    }
    data = jsonl(tmp_path / "data.jsonl", [first, {"messages": TWO_ROUNDS, "images": ["a.png"], "id": 2}])
    read(data), read(data)
    expected = '"weight" of a user turn, "score" of an assistant turn, "id", "images".'
    assert [message for message in said if "not used" in message] == [
        f"{data}: these fields are not used: {expected}"
    ] * 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "--prompt_column prompt --completion_column chosen"),
        ({"messages": TWO_ROUNDS, "rejected": TWO_ROUNDS}, '"rejected" marks this as preference data'),
        ({"messages": [START[1], turn("assistant", "A", weight=0.5)]}, "line 1, turn 2: weight is 0.5"),
        ({"messages": [turn("user", [{"type": "image_url", "image_url": "x"}])]}, 'the type "image_url"'),
        (
            {"messages": [START[1], {"role": "assistant", "function_call": {"name": "f", "arguments": "{a"}}]},
            "JSON object",
        ),
        ({"messages": [START[1], {"role": "assistant", "content": None}]}, '"content" is empty'),
        ({"instruction": "Q", "output": "A", "history": ["x"]}, "list of pairs"),
        ({"messages": TRL, "tools": '[{"name": "add"'}, 'line 1: "tools" should be a list of JSON schemas'),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "Do not shift the labels"),
        ({"input_ids": [5, 6], "labels": [6]}, "has 1 numbers, but input_ids has 2"),
        ({"input_ids": [5, 60000]}, "input_ids has 60000"),
        ({"input_ids": [5, 1.5]}, "list of integers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, record, message):
    with pytest.raises(SurestepError) as error:
        read(jsonl(tmp_path / "data.jsonl", [record]))
    assert message in str(error.value)


def test_a_stream_stops_after_calls_that_its_first_records_do_not_have(tmp_path):
    encoder = encoder_for(template=(TEMPLATES / "gptoss.jinja").read_text())
    source = DataSource(
        str(jsonl(tmp_path / "data.jsonl", [{"messages": TWO_ROUNDS}])), "train_data", CAUSAL_LM_COLUMNS
    )
    stream = TokenStream(source, encoder, Ledger(TaskContext(), False, None), list, 9, 0)
    assert find_end_tokens(count_record_kinds(stream), encoder) == ["<|return|>", "<|call|>"]


@pytest.mark.parametrize("legacy", [False, True])
def test_llamas_kind_of_tokenizer_gives_the_tokens_of_the_files_text(tmp_path, legacy):
    from tiny_lms import llama_tokenizer

    tokenizer = llama_tokenizer(legacy)

    def tokens(path):
        encoder = CausalLMEncoder(tokenizer, CausalLMReader(None, None, None, None), 99, "keep_start")
        return load_or_tokenize(DataSource(str(path), "train_data", CAUSAL_LM_COLUMNS), encoder).ids.tolist()

    for record, text in (
        ({"question": "Ready?", "answer": "Yes"}, "Ready?\nYes"),
        ({"prompt": "Ready?", "completion": " Yes"}, "Ready? Yes"),
    ):
        assert tokens(jsonl(tmp_path / "data.jsonl", [record])) == [*tokenizer(text).input_ids, 2]
    assert (
        tokens(
            jsonl(tmp_path / "data.jsonl", [{"text": "<s>Yes</s>"}, {"prompt": "<s>Ready?", "completion": "Yes"}])
        ).count(1)
        == 2
    )
    (tmp_path / "long.txt").write_text(text := "Ready? Yes\n" * 30_000)  # It is read in two pieces.
    assert tokens(tmp_path / "long.txt") == tokenizer(text).input_ids
    (tmp_path / "long.txt").write_text("<s>Yes")
    assert tokens(tmp_path / "long.txt").count(1) == 1
