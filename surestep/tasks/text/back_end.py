"""Calling a tokenizer's back end: for speed, and for a text that goes on from another."""

import json
from collections.abc import Sequence
from typing import Any


def encodings(
    backend: Any, texts: Sequence[Any], special_tokens: bool = False, with_offsets: bool = False, **truncation: Any
) -> list[Any]:
    """Without the offsets and the copies that make transformers' own call take half as long again."""
    backend.no_padding()  # Each of that call's settings stays until the next.
    backend.no_truncation()
    if truncation:
        backend.enable_truncation(**truncation)
    encode = backend.encode_batch if with_offsets else backend.encode_batch_fast
    return encode(texts, add_special_tokens=special_tokens)


def _without_prefix(part: Any) -> Any:
    if isinstance(part, list):
        return [_without_prefix(each) for each in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off[key] if key in off else _without_prefix(value) for key, value in part.items()}


def continuing(tokenizer: Any) -> Any:
    """Llama's kind of tokenizer puts a space before each text. This gives a back end that does not."""
    from tokenizers import Tokenizer

    described = json.loads(tokenizer.backend_tokenizer.to_str())
    changed = {key: _without_prefix(described[key]) for key in ("normalizer", "pre_tokenizer")}
    changed |= {"truncation": None, "padding": None}
    if described | changed == described:
        return tokenizer.backend_tokenizer
    return Tokenizer.from_str(json.dumps(described | changed))
