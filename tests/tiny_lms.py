"""Language models of today's kinds with random weights, and what transformers alone makes of an export."""

import string
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

IS_OLDEST = version("transformers").startswith("5.17.")
CHATML = (
    "{% for m in messages %}{{ m.role + '\\n' + m.content + '<|end|>' }}{% endfor %}"
    "{{ 'assistant\\n' if add_generation_prompt }}"
)


def llama_tokenizer(legacy=False):
    """It puts a space before a text, in SentencePiece's way, and a start token."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    merges = [("▁", "Y"), ("e", "s"), ("▁", "R")]
    words = ["<unk>", "<s>", "</s>", "<|end|>", "▁", *string.printable[:94], "\n", *map("".join, merges)]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges, unk_token="<unk>"))
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(words[:4])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def save(folder, kind="Llama", template=None, dtype=torch.float32, **settings):
    import transformers

    tokenizer = llama_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    size = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    size |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 128}
    config = getattr(transformers, f"{kind}Config")(**size | {"initializer_range": 0.2, "eos_token_id": 2} | settings)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def opened(folder, **arguments):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, **arguments)
    if IS_OLDEST and Path(folder, "adapter_config.json").exists():
        import peft

        # That release loads neither an adapter's modules_to_save nor its token rows, so peft has to.
        peft.set_peft_model_state_dict(
            model,
            {
                name.removeprefix("base_model.model."): tensor
                for name, tensor in peft.load_peft_weights(str(folder), "cpu").items()
            },
        )
    return model, AutoTokenizer.from_pretrained(folder)


def labelled(tokenizer, record):
    """A question's tokens and its answer's, as the text that they make is tokenized whole."""
    ids = [*tokenizer(f"{record['question']}\n{record['answer']}").input_ids, tokenizer.eos_token_id]
    asked = len(tokenizer(f"{record['question']}\n").input_ids)
    return ids, [-100] * asked + ids[asked:]


@torch.no_grad()
def loss_on(folder, records, **arguments):
    model, tokenizer = opened(folder, **arguments)
    losses = []
    for ids, labels in (labelled(tokenizer, record) for record in records):
        logits = model(torch.tensor([ids])).logits[0, :-1].float()
        losses.append(
            torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="none")[
                torch.tensor(labels[1:]) >= 0
            ]
        )
    return torch.cat(losses).mean().item()


def small_chunks():
    """Of 5 tokens."""
    return mock.patch("surestep.losses.linear.CPU_CHUNK_LIMITS", (1, 5))


class Largest(TorchDispatchMode):
    """Notes the most rows of any result that has a column for each word, also in the backward pass."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.rows = vocabulary, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if torch.is_tensor(result) and self.vocabulary in result.shape:
            self.rows = max(self.rows, result.numel() // self.vocabulary)
        return result
