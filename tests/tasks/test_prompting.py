"""A model is prompted with what all of its training chats had, such as their `chat_template_kwargs`."""

from unittest import mock

import pytest

import tiny_lms
import tiny_tasks
from command_lines import jsonl, surestep
from surestep.tasks import generate
from surestep.tasks.causal_lm import samples

# As Qwen3's template does, it closes the reasoning at once if thinking is switched off.
TEMPLATE = (
    "{% set head = 'assistant\\n' + ('(no)\\n' if enable_thinking is false else '') %}"
    "{% for m in messages %}{{ (head if m.role == 'assistant' else 'user\\n') + m.content + '<|end|>' }}{% endfor %}"
    "{{ head if add_generation_prompt }}"
)
OFF, ON = {"enable_thinking": False}, {"enable_thinking": True}
QUESTION = [{"role": "user", "content": "Hi"}]


def chat(question, kwargs=None):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "Yes"}]
    return {"messages": turns, "chat_template_kwargs": kwargs}


@pytest.fixture
def prompts():
    """The token ids of all prompts that the model is given to generate from."""
    seen = set()
    original = generate.generate_tokens

    def spy(trainer, batch, *arguments, **keywords):
        seen.update(batch)
        return original(trainer, batch, *arguments, **keywords)

    with mock.patch.object(generate, "generate_tokens", spy), mock.patch.object(samples, "generate_tokens", spy):
        yield seen


def rendered(model, kwargs):
    _, tokenizer = tiny_lms.opened(model)
    text = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False, **kwargs)
    return tuple(tokenizer(text, add_special_tokens=False).input_ids)


def train(folder, records, *flags):
    model = tiny_lms.save(folder / "base", template=TEMPLATE)
    flags += ("--train_data", jsonl(folder / "train.jsonl", records), "--max_steps", 1, "--max_new_tokens", 2)
    surestep("--model", model, *flags, "--batch_size", 2, "--work_dir", folder / "run", "--log_to", "none")
    return model


@pytest.mark.parametrize(("last", "expected"), [(OFF, OFF), (ON, {}), (None, {})], ids=["all", "differ", "lacking"])
def test_samples_evaluations_and_predictions_get_what_all_chats_had(tmp_path, prompts, last, expected):
    records = [*(chat(f"Say {number}", OFF) for number in range(4)), chat("Say it", last)]
    val = jsonl(tmp_path / "val.jsonl", [chat("Hi")])
    model = train(
        tmp_path, records, "--val_data", val, "--eval_generate", "--sample_prompts", "Hi", "--sample_tokens", 2
    )
    assert rendered(model, OFF) != rendered(model, {}) and prompts == {rendered(model, expected)}

    (tmp_path / "train.jsonl").unlink()
    new = jsonl(tmp_path / "new.jsonl", [{"prompt": "Hi"}])
    for command in (
        ["--work_dir", tmp_path / "run", "--predict", new],
        ["--model", tmp_path / "run/final", "--predict", new, "--predict_to", tmp_path / "final.jsonl"],
        ["--eval_only", tmp_path / "run", "--test_data", val],
    ):
        prompts.clear()
        surestep(*command)
        assert prompts == {rendered(model, expected)}

    prompts.clear()
    tiny_tasks.predicted(tmp_path / "run", jsonl(new, [chat("Hi", ON)]))  # A record's own value wins.
    assert prompts == {rendered(model, ON)}


def test_a_preference_run_is_prompted_likewise(tmp_path, prompts):
    pairs = [record | {"chat_template_kwargs": OFF} for record in tiny_tasks.preferences(6)]
    model = train(tmp_path, pairs, "--task", "preference", "--as_chat")
    tiny_tasks.predicted(tmp_path / "run", jsonl(tmp_path / "new.jsonl", [{"prompt": "Hi"}]))
    assert prompts == {rendered(model, OFF)}


@pytest.mark.parametrize(("last", "expected"), [("Be brief", "Be brief"), ("Be kind", None)], ids=["all", "differ"])
def test_a_prompt_gets_the_system_turn_that_all_chats_had(tmp_path, prompts, last, expected):
    def prompt_with(system):
        _, tokenizer = tiny_lms.opened(model)
        turns = [{"role": "system", "content": system}, *QUESTION] if system else QUESTION
        text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        return tuple(tokenizer(text, add_special_tokens=False).input_ids)

    records = [chat(f"Say {number}") | {"system": text} for number, text in enumerate(["Be brief"] * 4 + [last])]
    model = train(tmp_path, records, "--sample_prompts", "Hi", "--sample_tokens", 2)
    tiny_tasks.predicted(tmp_path / "run", jsonl(tmp_path / "new.jsonl", [{"prompt": "Hi"}]))
    assert prompts == {prompt_with(expected)}

    prompts.clear()
    tiny_tasks.predicted(tmp_path / "run", jsonl(tmp_path / "new.jsonl", [{"prompt": "Hi", "system": "Be loud"}]))
    assert prompts == {prompt_with("Be loud")}
