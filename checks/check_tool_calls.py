"""How often a model answers a request with one well-formed call and then stops. It uses transformers alone.

check_tool_calls.py MODEL CHATS [--template FILE] [--count 200]
"""

import argparse
import json
import re
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH, MOST_TOKENS = 10, 64


def is_well_formed(answer):
    """All of it is a call of the calculator on an arithmetic expression, and the end token."""
    found = re.fullmatch(r"<tool_call>(.*)</tool_call><\|im_end\|>", answer)
    try:
        call = json.loads(found[1])
        expression = call["arguments"]["expression"]
        compile(expression, "the call", "eval")  # Parsed, and never run.
    except (TypeError, ValueError, KeyError, SyntaxError):
        return False
    is_arithmetic = bool(re.fullmatch(r"[\d.+\-*/() ]+", expression))
    return is_arithmetic and call == {"name": "calculator", "arguments": {"expression": expression}}


def answers(model, tokenizer, chats):
    """Up to where generate() has stopped by itself. It pads with a token that no answer has."""
    prompts = [
        tokenizer.apply_chat_template(chat["messages"][:1], chat["tools"], tokenize=False, add_generation_prompt=True)
        for chat in chats
    ]
    inputs = tokenizer(prompts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
    padding = tokenizer.convert_tokens_to_ids("<empty_output>")
    written = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False, pad_token_id=padding)
    return [tokenizer.decode(row[row != padding]) for row in written[:, inputs["input_ids"].shape[1] :]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("chats", type=Path)
    parser.add_argument("--template", type=Path, help="for a model that has not been trained with it")
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if options.template:
        tokenizer.chat_template = options.template.read_text()
    chats = [json.loads(line) for line in options.chats.read_text().splitlines()[: options.count]]
    found = [each for at in range(0, len(chats), BATCH) for each in answers(model, tokenizer, chats[at : at + BATCH])]
    print(*found[:3], sep="\n")
    print(f"A well-formed call, and then a stop: {sum(map(is_well_formed, found))} of {len(found)}")


if __name__ == "__main__":
    main()
