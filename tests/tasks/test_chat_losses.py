"""Nothing that a chat's answer depends on is lost without a word, and each refusal has a way out that works."""

import re
from unittest import mock

import pytest
from test_templates import CALL, CHATML, TEMPLATES, TOOLS, chat, shown, tokenizer_for, turns

import tiny_lms
from command_lines import jsonl, refused, surestep
from surestep import SurestepError
from surestep.tasks.causal_lm.encoder import CausalLMEncoder
from surestep.tasks.causal_lm.formats import CausalLMReader
from surestep.tasks.preference.data import PreferenceEncoder, split_sides
from surestep.tasks.preference.records import PreferenceReader
from surestep.tasks.readers.records import DataWarnings, Record
from surestep.tasks.text.chats import ChatSplitter
from tiny_tasks import predicted

pytestmark = pytest.mark.slow

QWEN3 = (TEMPLATES / "qwen3.jinja").read_text()
NO_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")


def encoder_for(record, template=CHATML, allow_unused=(), as_chat=False):
    """The encoder of `preference` if the record has two sides, and otherwise that of `causal_lm`."""
    reader = PreferenceReader(None, None, None, None, as_chat, allow_unused)
    encoder = CausalLMEncoder(tokenizer_for(template), reader.for_prompts(), 10**4, "keep_start")
    return PreferenceEncoder(encoder, reader, 10**4) if "chosen" in record else encoder


def tokens(record, **options):
    (encoded,) = encoder_for(record, **options).encode([Record("line 3", record)])
    return [(example.ids.tolist(), example.loss_mask.tolist()) for example in encoded.examples]


def as_pair(record):
    """The same chat as a preference, with another last answer."""
    *prompt, answer = record["messages"]
    others = {name: value for name, value in record.items() if name != "messages"}
    return {"prompt": prompt, "chosen": [answer], "rejected": [{"role": "assistant", "content": "No"}], **others}


def assert_way_out_gives(record, message, without, **options):
    """The record is refused, and the option that the error names gives the tokens of the record `without` the field."""
    with pytest.raises(SurestepError, match=f"line 3: .*{message}") as error:
        tokens(record, **options)
    (name,) = re.findall(r"--allow_unused (\w+)", str(error.value))
    assert tokens(record, allow_unused=(name,), **options) == tokens(without, **options)


@pytest.mark.parametrize(
    ("record", "column", "value"),
    [
        (turns("<image>What is it?", "A"), "images", ["a.png"]),
        (turns("Who is in this picture?", "A"), "image", {"bytes": b"1", "path": None}),
        (turns("<|audio_bos|>", "A"), "audios", '["a.wav"]'),
        (as_pair(turns("<video>Why?", "A")), "video_path", "a.mp4"),
        ({"question": "Compare <image 1>", "answer": "A"}, "image_1", "a.png"),
        ({"instruction": "Transcribe the recording", "output": "A"}, "audio", "a.wav"),
        ({"prompt": "[IMG]Q", "chosen": "A", "rejected": "B"}, "images", ["a.png"]),
        ({"text": "A cat: <image>"}, "image_url", "a.png"),
    ],
)
def test_media_that_the_text_refers_to_is_refused(record, column, value):
    assert_way_out_gives(record | {column: value}, f'refers to the .* in "{column}"', record)


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        (turns("What does <image> do in SVG?", "A"), {"images": [], "image": "[]", "img": [{"path": None}]}),
        (turns("<image>", "A"), {"has_image": "no", "image_count": "0", "audio": "a.wav"}),
        (turns("How do I bake it?", "See the picture."), {"image_url": "cake.png"}),
        ({"text": "The picture sold well."}, {"image": "a.png"}),
        ({"text": "Dull."}, {"label": 0}),
        (turns("Q", "A"), {"label": True, "kto_tag": 1}),
        ({"question": "Oslo is cold. Is it?", "answer": "A"}, {"context": "Oslo is cold.", "tools": "[]"}),
    ],
)
def test_empty_and_incidental_columns_are_ordinary(record, columns):
    assert tokens(record | columns) == tokens(record)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"images": ["a.png"]}, "holds the image of this turn"),
        ({"content": [{"image": "a.png"}, {"text": "A"}]}, "holds the image of this turn"),
        ({"label": 0}, 'Give the turn "weight": 0'),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]}, "the whole answer would be"),
        ({"role": "user", "train": True}, "only the turns of the assistant"),
    ],
)
def test_a_turn_that_asks_for_more_than_is_read_is_refused(fields, message):
    with pytest.raises(SurestepError, match=f"line 3, turn 2: .*{message}"):
        tokens(turns("Q", "A", **fields))


@pytest.mark.parametrize("record", [turns("Q", "A"), {"question": "Q", "answer": "A"}])
@pytest.mark.parametrize("verdict", [{"label": 0}, {"label": "0.0"}, {"label": False}, {"kto_tag": "False"}])
def test_an_unwanted_answer_is_refused(record, verdict):
    assert_way_out_gives(record | verdict, "marks an unwanted answer", record)


def test_naming_the_columns_does_not_make_an_answer_wanted():
    record = Record("here", {"ask": "Q", "reply": "A", "label": "0"})
    with pytest.raises(SurestepError, match="unwanted answer"):
        CausalLMReader(None, "ask", "reply", None)(record, DataWarnings())
    assert CausalLMReader(None, "ask", "label", None)(record, DataWarnings()).parts[1] == ("0", True)


@pytest.mark.parametrize(
    ("record", "column", "message"),
    [
        ({"question": "Q", "answer": "A"}, "context", "a part of the prompt"),
        ({"question": "Q", "answer": "A"}, "system", "Give --as_chat"),
        ({"question": "Q", "chosen": "A", "rejected": "B"}, "context", "a part of the prompt"),
        ({"chosen": "A", "rejected": "B"}, "post", "--prompt_column"),
        ({"chosen": turns("Q", "A")["messages"], "rejected": turns("Q", "B")["messages"]}, "prompt", "complete chats"),
        (turns("Q", "A"), "tools", "JSON schemas"),
    ],
)
def test_a_part_of_the_prompt_that_would_go_unread_is_refused(record, column, message):
    assert_way_out_gives(record | {column: "More"}, message, record)


LATE_SYSTEM_TURN = [*turns("Q", "A")["messages"], {"role": "system", "content": "S"}, *turns("P", "B")["messages"]]
NAMED = [turn | {"name": turn["content"]} for turn in turns("Q", "A", "P", "B")["messages"]]


@pytest.mark.parametrize("form", [dict, as_pair], ids=["causal_lm", "preference"])
@pytest.mark.parametrize(
    ("template", "record", "without"),
    [
        (CHATML, turns("Q", "A") | {"tools": TOOLS}, turns("Q", "A")),
        (CHATML, turns("Q", "A", thinking="R"), turns("Q", "A")),
        (CHATML, {"messages": NAMED}, turns("Q", "A", "P", "B")),
        (NO_SYSTEM, turns("Q", "A") | {"system": "S"}, turns("Q", "A")),
        (NO_SYSTEM, {"messages": LATE_SYSTEM_TURN}, turns("Q", "A", "P", "B")),
        (
            (TEMPLATES / "llama3_1.jinja").read_text(),
            turns("Q", "Wait", tool_calls=CALL),
            turns("Q", "", tool_calls=CALL),
        ),
    ],
    ids=["tools", "reasoning", "names", "system", "later system", "text beside a call"],
)
def test_what_the_template_drops_is_refused(form, template, record, without):
    assert_way_out_gives(form(record), "the chat template leaves out", form(without), template=template)


@pytest.mark.parametrize("form", [dict, as_pair], ids=["causal_lm", "preference"])
def test_dropping_earlier_reasoning_is_ordinary_but_dropping_an_earlier_call_is_not(form):
    record = form(chat(0, system=True, rounds=2, reasoning=True, tools=True))
    assert tokens(record, template=QWEN3)
    with pytest.raises(SurestepError, match=r"leaves out (a tool call|the call of forecast)"):
        tokens(record, allow_unused=("tools", "reasoning"))


def thinking_template(turn, prompt):
    return (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}" + turn + "{% endif %}"
        "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>" + prompt + "{% endif %}"
    )


THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"


@pytest.mark.parametrize("prompt", ["<think>\n\n", "\n<think>\n", "<think> "])
@pytest.mark.parametrize(
    ("turn", "record"),
    [
        (THOUGHT, turns("Q", "A", thinking="R")),
        (THOUGHT, turns("Q", "A", thinking="R") | {"chat_template_kwargs": {"enable_thinking": True}}),
        ("{% if m.reasoning_content %}" + THOUGHT + "{% endif %}", turns("Q", "<think>\nR\n</think>\n\nA")),
        ("", turns("Q", "<think>\nR\n</think>\n\nA")),
    ],
    ids=["field", "with arguments", "optional", "in the content"],
)
def test_reasoning_follows_the_white_space_of_the_generation_prompt(turn, record, prompt):
    template = thinking_template(turn, prompt)
    generation_prompt = tokenizer_for(template).apply_chat_template(
        record["messages"][:1], tokenize=False, add_generation_prompt=True
    )
    assert shown(template, record)[0] == [f"{generation_prompt}⟦R\n</think>\n\nA<|end|>⟧"]


HH_RLHF = "\n\nHuman: Q\n\nAssistant: A\nHuman: quoted\n\nAssistant: more\n\nHuman: P\n\nAssistant:"
HH_CHAT = turns("Q", "A\nHuman: quoted\n\nAssistant: more", "P", "B")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"chosen": f"{HH_RLHF} B", "rejected": f"{HH_RLHF} No"}, as_pair(HH_CHAT)),
        ({"prompt": HH_RLHF, "chosen": " B", "rejected": " No"}, as_pair(HH_CHAT)),
        ({"prompt": HH_RLHF, "chosen": f"{HH_RLHF} B", "rejected": f"{HH_RLHF} No"}, as_pair(HH_CHAT)),
        ({"prompt": "User: Q\nAssistant:", "completion": " A"}, turns("Q", "A")),
        ({"text": f"{HH_RLHF} B"}, HH_CHAT),
        ({"text": "### Human: Q### Assistant: A"}, turns("Q", "A")),
    ],
)
def test_as_chat_reads_a_transcript_as_its_turns(record, expected):
    assert tokens(record, as_chat=True) == tokens(expected)


def test_as_chat_alone_is_only_advised_where_it_works():
    def advice(prompt):
        record = {"chosen": f"{prompt} B", "rejected": f"{prompt} No"}
        encoder = encoder_for(record)
        (encoded,) = encoder.encode([Record("line 3", record)])
        assert encoder.tokenizer.decode(split_sides(encoded.examples[0]).chosen.ids) == f"{prompt} B</s>"
        return " ".join(encoder.warnings.messages())

    assert "give --as_chat" in advice(HH_RLHF) and "a column of their own" in advice("The sky is")
    with pytest.raises(SurestepError, match='no prompt beside it and no "Human:"'):
        tokens({"chosen": "The sky is B", "rejected": "The sky is No"}, as_chat=True)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "", "rejected": "B"}, '"chosen" is empty'),
        ({"chosen": turns("Q", "A")["messages"], "rejected": turns("P", "B")["messages"]}, "different prompts"),
        ({"messages": [{"role": "assistant", "content": "A"}]}, "no prompt"),
    ],
)
def test_a_record_without_a_prompt_or_an_answer_to_learn_is_refused(record, message):
    with pytest.raises(SurestepError, match=message):
        tokens(record)


def tool_loops(*lengths):
    """For each length, a user's turn and then so many calls with their results, all with reasoning."""
    messages = []
    for seed, length in enumerate(lengths):
        question, *steps, answer = chat(seed, rounds=length, reasoning=True, tools=True)["messages"]
        messages += [question, *(turn for turn in steps if turn["role"] == "tool" or "tool_calls" in turn), answer]
    return {"messages": messages}


def test_twice_as_long_a_tool_loop_renders_about_twice_as_many_turns():
    def count_rendered_turns(record):
        tokenizer = tokenizer_for(QWEN3)
        whole = tokenizer.apply_chat_template(record["messages"], return_dict=False)
        encoder = CausalLMEncoder(tokenizer, CausalLMReader(None, None, None, None), 64, "keep_start")
        with mock.patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as render:
            (encoded,) = encoder.encode([Record("here", record)])
        assert [example.ids.tolist() for example in encoded.examples] == [whole[:64]]
        assert encoded.full_length == pytest.approx(len(whole), abs=1)
        return sum(len(call.args[0]) for call in render.call_args_list)

    assert count_rendered_turns(tool_loops(96)) < 2.5 * count_rendered_turns(tool_loops(48))


def test_skipping_long_prompts_keeps_the_turns_that_fit_again():
    """The user's second turn drops the long reasoning of the first loop, so its answers are within the limit."""
    record = tool_loops(4, 1, 8, 2)
    record["messages"][1]["reasoning_content"] = "Hmm. " * 200
    encoder = CausalLMEncoder(tokenizer_for(QWEN3), CausalLMReader(None, None, None, None), 900, "keep_start")

    def kept():
        (encoded,) = encoder.encode([Record("here", record)])
        return [(example.ids.tolist(), example.loss_mask.tolist()) for example in encoded.examples]

    with_skipping = kept()
    encoder._chat_splitter = ChatSplitter(encoder.template)  # This one renders every turn.
    assert with_skipping == kept() and len(with_skipping) > 1


def test_allow_unused_trains_and_the_model_predicts_without_it(tmp_path):
    model = tiny_lms.save(tmp_path / "base", template=tiny_lms.CHATML)
    data = jsonl(tmp_path / "a.jsonl", [turns(f"Q{number}", "A", thinking="R") for number in range(4)])
    flags = ["--model", model, "--train_data", data, "--val_share", 0, "--max_steps", 1, "--batch_size", 2]
    flags += ["--sample_tokens", 0, "--work_dir", tmp_path / "run"]
    with refused("--allow_unused reasoning"):
        surestep(*flags)
    surestep(*flags, "--allow_unused", "reasoning")
    new = jsonl(tmp_path / "b.jsonl", [turns("Q", "A", thinking="R") | {"label": 0}])
    assert len(predicted(tmp_path / "run", new, "--max_new_tokens", 2)) == 1
