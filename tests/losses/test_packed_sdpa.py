"""The GPU's way through `PackedSdpa`, with a stand-in for its kernel. tests/test_gpu.py has the real one."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
import transformers

import tiny_lms
from surestep.losses import packed_sdpa
from surestep.losses.packing import Boundaries, prepare_packed_attention


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = []

    def varlen_attn(query, key, value, offsets, key_offsets, max_length, max_keys, *, scale, window_size, **_):
        """As torch documents it: tokens come first, and a window is the number of keys before and after a query."""
        calls.append(window_size)
        outputs = []
        for start, stop in pairwise(offsets.tolist()):
            assert stop - start <= max_length
            distance = torch.arange(start, stop)[:, None] - torch.arange(start, stop)
            mask = (distance >= -window_size[1]) & (distance <= (window_size[0] if window_size[0] >= 0 else stop))
            states = (tensor[start:stop].transpose(0, 1) for tensor in (query, key, value))
            outputs.append(F.scaled_dot_product_attention(*states, mask, scale=scale, enable_gqa=True).transpose(0, 1))
        return torch.cat(outputs)

    monkeypatch.setattr(packed_sdpa, "varlen_attn", varlen_attn)
    monkeypatch.setattr(packed_sdpa, "has_varlen_kernel", lambda device: True)
    return calls


@pytest.mark.parametrize(
    ("kind", "settings", "windows"),
    [
        ("Llama", {"num_key_value_heads": 1}, [(-1, 0)]),
        ("Granite", {"attention_multiplier": 0.9}, [(-1, 0)]),
        ("Mistral", {"sliding_window": 3}, [(2, 0)]),
        (
            "Qwen2",
            {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "num_hidden_layers": 2},
            [(-1, 0), (3, 0)],
        ),
        ("Llama", {"attention_dropout": 1e-12}, []),  # The kernel has no dropout.
    ],
)
def test_each_example_gets_the_logits_that_it_has_alone(tmp_path, kernel_calls, kind, settings, windows):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_lms.save(tmp_path, kind, **settings)).train()
    examples = torch.arange(5, 26)[None].split([7, 2, 12], 1)
    expected = torch.cat([model(example).logits for example in examples], 1)
    arguments = prepare_packed_attention(model, torch.device("cpu"), is_compiled=False, is_16_bit=False)
    found = model(torch.cat(examples, 1), use_cache=False, **arguments(Boundaries.from_lengths([7, 2, 12]))).logits
    torch.testing.assert_close(found, expected)
    assert kernel_calls == windows
