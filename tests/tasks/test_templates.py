"""The rule for chats, over the real templates that trl ships. The reference is transformers' own rendering."""

import json
import random
import re
from collections import Counter
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from unittest import mock

import pytest

from launching import ROOT
from surestep import SurestepError
from surestep.tasks.causal_lm.encoder import CausalLMEncoder
from surestep.tasks.causal_lm.formats import CausalLMReader
from surestep.tasks.readers.records import Record

pytestmark = pytest.mark.slow

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather.", "parameters": SCHEMA}}]


def tokenizer_for(template):
    """Bytes, a few merges across white space, and whatever looks like one of the template's special tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    merges = [("Ċ", "Ċ"), ("Ġ", "w"), ("w", "o")]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    pattern = r"<[|\uff5c][\w▁]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|</?(?:think|tool_call|assistant)>|\[/?[A-Z_]{4,}\]"
    tokenizer.add_tokens(sorted(set(re.findall(pattern, template))))
    tokenizer.chat_template = template
    return tokenizer


def encoded(template, record):
    encoder = CausalLMEncoder(tokenizer_for(template), CausalLMReader(None, None, None, None), 10**5, "keep_start")
    return encoder, encoder.encode([Record("here", record)])[0].examples


def shown(template, record):
    """Each example, with what is trained in brackets. And the warnings."""
    encoder, examples = encoded((TEMPLATES / template).read_text() if template.endswith(".jinja") else template, record)

    def text(example):
        runs = groupby(zip(example.ids.tolist(), example.loss_mask, strict=True), lambda pair: pair[1])
        return "".join(
            ("⟦{}⟧" if on else "{}").format(encoder.tokenizer.decode([i for i, _ in run])) for on, run in runs
        )

    return list(map(text, examples)), " ".join(encoder.warnings.messages())


def chat(seed, system=False, rounds=1, reasoning=False, tools=False):
    draw = random.Random(seed)

    def words():
        return f"word{draw.randrange(10**6)}" + draw.choice(["", ".", " and é.", "\n\nSo 5."])

    def answer(**fields):
        return {"role": "assistant", **fields, **({"reasoning_content": words()} if reasoning else {})}

    turns = [{"role": "system", "content": words()}] if system else []
    for _ in range(rounds):
        turns.append({"role": "user", "content": words()})
        if tools:
            function = {"name": "forecast", "arguments": {"city": f"word{draw.randrange(10**6)}"}}
            turns.append(answer(content="", tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}]))
            turns.append({"role": "tool", "name": "forecast", "tool_call_id": "abcdefghi", "content": words()})
        turns.append(answer(content=words()))
    return {"messages": turns, **({"tools": TOOLS} if tools else {})}


CHATS = [
    chat(0),
    chat(1, system=True, rounds=3),
    chat(2, rounds=2, reasoning=True),
    chat(3, system=True, tools=True),
    chat(4, rounds=2, reasoning=True, tools=True),
]


def said_in(turn):
    calls = [call["function"]["arguments"]["city"] for call in turn.get("tool_calls", [])]
    return [text for text in (turn["content"], *calls) if text]


def as_parts(turn):
    return {**turn, "content": [{"type": "text", "text": turn["content"]}]}


def with_text_arguments(turn):
    def changed(call):
        return {**call, "function": {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}}

    return {**turn, "tool_calls": list(map(changed, turn["tool_calls"]))} if "tool_calls" in turn else turn


def renderer(tokenizer, record):
    """In a form in which the template writes every answer of the chat. None if it has none."""

    def with_form(form):
        def render(turns, **settings):
            turns = [form({**turn, "thinking": turn.get("reasoning_content")}) for turn in turns]
            turns = [
                {key: value for key, value in turn.items() if value is not None or key == "content"} for turn in turns
            ]
            return tokenizer.apply_chat_template(turns, record.get("tools"), tokenize=False, **settings)

        return render

    turns = record["messages"]
    for form in (
        dict,
        with_text_arguments,
        as_parts,
        lambda turn: with_text_arguments({**turn, "content": turn["content"] or None}),
    ):
        with suppress(Exception):
            render = with_form(form)
            answers = [(n, turn) for n, turn in enumerate(turns, 1) if turn["role"] == "assistant"]
            if all(text in render(turns[:n]) for n, turn in answers for text in said_in(turn)):
                return render
    return None


def check_rule(encoder, record, examples, render, has_reasoning):
    tokenizer, turns, warnings = encoder.tokenizer, record["messages"], " ".join(encoder.warnings.messages())
    trained = []  # Each stretch that is trained on, with all the tokens before it.
    for example in examples:
        at, ids = 0, example.ids.tolist()
        for is_trained, run in groupby(example.loss_mask):
            size = len(list(run))
            trained += [(ids[:at], ids[at : at + size])] if is_trained else []
            at += size
    places = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    assert len(trained) == len(places)
    for index, (before, ids) in zip(
        places, sorted(trained, key=lambda pair: order(pair, turns, tokenizer)), strict=True
    ):
        turn, answer = turns[index], tokenizer.decode(ids)
        switches = [{}, {"enable_thinking": True}] if "enable_thinking=True" in warnings else [{}]
        prompts = [render(turns[:index], add_generation_prompt=True, **each) for each in switches]
        settings = switches[tokenizer(prompts, add_special_tokens=False).input_ids.index(before)]
        assert all(answer.count(text) == 1 for text in said_in(turn))
        assert turn.get("reasoning_content", "") in answer or not has_reasoning
        assert not any(text in answer for other in turns if other is not turn for text in said_in(other))
        # It stops at its last token, and no sooner.
        stops = {encoder.template.ending.token, encoder.template.call_ending.token}
        assert [token in stops for token in tokenizer.convert_ids_to_tokens(ids)] == [False] * (len(ids) - 1) + [True]
        prompt, whole = tokenizer.decode(before), render(turns[: index + 1], **settings)
        if whole.startswith(prompt):
            assert whole.startswith(prompt + tokenizer.decode(ids[:-1]))
        # A thought that the prompt opens is closed before the answer.
        assert not prompt.rstrip().endswith("<think>") or answer.index("</think>") < answer.index(said_in(turn)[0])


def order(pair, turns, tokenizer):
    answer = tokenizer.decode(pair[1])
    return next((index for index, turn in enumerate(turns) if said_in(turn)[0] in answer), -1)


def encode_with_reasoning_if_possible(encoder, record):
    try:
        return encoder.encode([Record("here", record)])[0].examples, True
    except SurestepError as error:
        if "--allow_unused reasoning" not in str(error):
            raise
    reader = CausalLMReader(None, None, None, None, allow_unused=("reasoning", "tools"))
    return encoder.with_reader(reader).encode([Record("here", record)])[0].examples, False


def verdict(template):
    """Whether the rule holds for every chat that the template itself can write. Any other is refused."""
    reader = CausalLMReader(None, None, None, None, allow_unused=("tools",))
    encoder = CausalLMEncoder(tokenizer_for(template), reader, 10**5, "keep_start")
    found = "holds, with tools"
    for record in CHATS:
        encoder.warnings = type(encoder.warnings)()
        render = renderer(encoder.tokenizer, record)
        try:
            examples, has_reasoning = encode_with_reasoning_if_possible(encoder, record)
        except SurestepError:
            assert not (render and record in CHATS[:2]), "a plain chat must train"
            found = "refused" if render or found == "refused" else "holds" if "tools" in record else found
            continue
        assert render, "trained on a chat that the template cannot write"
        check_rule(encoder, record, examples, render, has_reasoning)
    return found


@pytest.mark.parametrize("rewrites", [False, True], ids=["the models' own", "trl's rewrites"])
def test_each_turn_is_trained_as_it_must_be_generated(rewrites):
    verdicts = {}
    for path in sorted(TEMPLATES.glob("*.jinja")):
        if path.stem.endswith("_training") == rewrites:
            try:
                verdicts[path.stem] = verdict(path.read_text())
            except AssertionError as error:
                error.add_note(path.stem)
                raise
    counts = Counter(verdicts.values())
    assert counts["refused"] <= len(verdicts) / 10, [name for name in verdicts if verdicts[name] == "refused"]
    row = f"| {len(verdicts)} | {len(verdicts) - counts['refused']} | {counts['holds, with tools']} |"
    # The manual's counts are those of the releases that CI runs on.
    pinned = (ROOT / "constraints.txt").read_text().split()
    if all(f"{name}=={version(name)}" in pinned for name in ("trl", "transformers")):
        assert row in (ROOT / "docs/benchmarks.md").read_text()


def turns(*texts, **last):
    found = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": [*found[:-1], found[-1] | last]}


CALL = [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]
LATE_SYSTEM = (  # As Mistral's third has it.
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content + ' ' if loop.last }}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
CHATML = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>{% endfor %}"
CHATML += "{{ '<|assistant|>\n' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("template", "record", "endings", "warning"),
    [
        (
            "qwen3.jinja",
            turns("Q", "<think>\nR\n</think>\n\nA", "P", "B", reasoning_content="S"),
            [
                "assistant\n⟦<think>\nR\n</think>\n\nA<|im_end|>⟧\n",
                "assistant\nA<|im_end|>\n<|im_start|>user\nP<|im_end|>\n<|im_start|>assistant\n"
                "⟦<think>\nS\n</think>\n\nB<|im_end|>⟧\n",
            ],
            "",
        ),
        ("deepseek_r1_distill.jinja", turns("Q", "<think>R</think>A"), ["<think>\n⟦R\n</think>\n\nA<END>⟧"], ""),
        ("nemotron_3_nano.jinja", turns("Q", "A"), ["<think>\n⟦\n</think>\nA<|im_end|>⟧"], ""),
        ("gptoss.jinja", turns("Q", "", tool_calls=CALL), ['<|message|>{"x": 1}<|call|>⟧'], ""),
        ("glm4moe.jinja", turns("Q", "A"), ["<|assistant|>⟦\n<think></think>\nA<|user|>⟧"], ""),
        ("glm4moe.jinja", turns("Q", "", tool_calls=CALL), ["</tool_call><|observation|>⟧"], ""),
        ("cohere2.jinja", turns("Q", "A"), ["⟦A<|END_RESPONSE|><|END_OF_TURN_TOKEN|>⟧"], ""),
        (
            "phi3.jinja",
            turns("Q", "A", "P", "B"),
            ["⟦A<|end|>⟧\n<|user|>\nP<|end|>\n<|assistant|>\n⟦B<|end|>⟧\n</s>"],
            "",
        ),
        ("llama3_1_v2.jinja", turns("Q", "A"), ["⟦A<|eot_id|>⟧"], ""),
        ("deepseekv3_v2.jinja", turns("Q", "A", name="Ann"), ["⟦A<END>⟧"], "leaves out a turn's name"),
        (
            "qwen3_5_nothink.jinja",
            turns("Q", "A", thinking="R"),
            ["⟦R\n</think>\n\nA<|im_end|>⟧\n"],
            "enable_thinking=True",
        ),
        (
            "qwen3.jinja",
            turns("Q", "A") | {"chat_template_kwargs": {"enable_thinking": False, "other": 1}},
            ["</think>\n\n⟦A<|im_end|>⟧"],
            '"other" of chat_template_kwargs',
        ),
        (
            LATE_SYSTEM,
            turns("Q", "A", "P", "B") | {"system": "S"},
            ["[INST]S Q[/INST]⟦A</s>⟧", "[INST]Q[/INST]A</s>[INST]S P[/INST]⟦B</s>⟧"],
            "",
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_each_kind_of_template_trains(template, record, endings, warning):
    examples, warnings = shown(template, record)
    examples = [each.replace("<\uff5cend▁of▁sentence\uff5c>", "<END>") for each in examples]
    assert [example[-len(ending) :] for example, ending in zip(examples, endings, strict=True)] == endings
    assert warning in warnings if warning else not warnings


def test_an_answer_does_not_melt_into_its_prompts_last_token():
    """Two line breaks are one token, which a model that was given the first could not write."""
    encoder, (first, second) = encoded(CHATML, turns("Q", "\n\nA", "P", "B"))
    assert encoder.tokenizer.convert_ids_to_tokens(first.ids[-5:]) == ["Ċ", "Ċ", "Ċ", "A", "<|end|>"]
    assert first.loss_mask[-5:].tolist() == [False, True, True, True, True]
    assert second.ids.tolist() == encoder.tokenizer.apply_chat_template(
        **{"conversation": turns("Q", "\n\nA", "P", "B")["messages"]}, return_dict=False
    )
    assert encoder.tokenizer.decode(second.ids[second.loss_mask]) == "B<|end|>"


def test_a_call_that_the_template_would_drop_is_refused():
    with pytest.raises(
        SurestepError, match=r"here: the chat template leaves out the call of forecast\. .*chat_template"
    ):
        shown("smollm2.jinja", chat(0, tools=True))


def test_an_answer_follows_a_generation_prompt_that_leads_elsewhere():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'bot> ' if add_generation_prompt }}"
    )
    examples, warnings = shown(template, turns("Q", "A", "P", "B", weight=0))
    assert examples == ["user: Q</s>bot> ⟦A</s>⟧"] and not warnings
    with pytest.raises(SurestepError, match="turn 2 does not follow from the template's generation prompt"):
        shown(template, turns("Q", "A", tool_calls=CALL))
    with pytest.raises(SurestepError, match="leaves out the reasoning"):
        shown(template, turns("Q", "A", thinking="R"))


def parallel(*order):
    def call(city):
        return {"id": city, "type": "function", "function": {"name": "f", "arguments": {"city": city}}}

    results = [{"role": "tool", "tool_call_id": city, "content": f"In {city}"} for city in order]
    asked = turns("Q", "", tool_calls=[call("Oslo"), call("Rome")])["messages"]
    return {"messages": [*asked, *results, {"role": "assistant", "content": "A"}]}


def test_parallel_calls_are_all_written_and_keep_their_results():
    assert shown("qwen2_5.jinja", parallel("Rome", "Oslo")) == shown("qwen2_5.jinja", parallel("Oslo", "Rome"))
    with pytest.raises(SurestepError, match="leaves out a tool call"):
        shown("gptoss.jinja", parallel("Oslo", "Rome"))


@pytest.mark.parametrize("template", ["gptoss.jinja", "gemma4_v10.jinja", "qwen3.jinja"])
def test_reasoning_in_the_content_is_reasoning(template):
    assert shown(template, turns("Q", "<think>\nR\n</think>\n\nA")) == shown(template, turns("Q", "A", thinking="R"))
    with pytest.raises(SurestepError, match="never closes it"):
        shown(template, turns("Q", "<think>\nR"))


def test_a_turns_end_that_is_no_token_is_named():
    examples, warnings = shown("{% for m in messages %}{{ m.content }} END\n{% endfor %}", turns("Q", "A"))
    assert examples == ["Q END\n⟦A END</s>⟧"] and "--add_tokens 'END'" in warnings


@pytest.mark.parametrize("template", ["smollm2.jinja", "qwen3.jinja"])
def test_a_long_chat_is_rendered_in_short_excerpts(template, monkeypatch):
    tokenizer = tokenizer_for((TEMPLATES / template).read_text())
    monkeypatch.setattr(tokenizer, "apply_chat_template", calls := mock.Mock(wraps=tokenizer.apply_chat_template))
    encoder = CausalLMEncoder(tokenizer, CausalLMReader(None, None, None, None), 300, "keep_start")
    examples = encoder.encode([Record("here", record := chat(0, rounds=100))])[0].examples
    assert sum(len(call.args[0]) > 100 for call in calls.call_args_list) < 10
    assert all(each.loss_mask.any() for each in examples)
    whole = encoded(tokenizer.chat_template, {"messages": record["messages"][:30]})[1]
    expected = [each.ids[:300].tolist() for each in whole if each.loss_mask[:300].any()]
    assert [each.ids.tolist() for each in examples] == expected
