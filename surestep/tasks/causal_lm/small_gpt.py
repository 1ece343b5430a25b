"""The small GPT that `causal_lm` trains from scratch when no `--model` is given.

Its tokens are the characters of the training data. The model and the tokenizer are made of transformers' own classes,
so `from_pretrained` opens the model folders that its run writes, such as final/.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ...errors import SurestepError
from ..readers.records import RUNNING_TEXT, DataWarnings, Record
from ..readers.source import DataSource
from ..text.turns import Chat
from .formats import CausalLMReader, TextSegments

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

END_TOKEN = "<|endoftext|>"
UNKNOWN_TOKEN = "<|unknown|>"  # It stands for any character that the training data does not have.


def collect_characters(readers: Mapping[DataSource, CausalLMReader]) -> set[str]:
    """Return the characters of the training sources, and those that the default chat template adds to their chats."""
    has_stream = any(source.dataset is not None and not hasattr(source.dataset, "__len__") for source in readers)
    if not readers or has_stream:
        raise SurestepError(
            "Without --model, a small GPT is trained from scratch, and its vocabulary is built from all of train_data. "
            "Give --train_data without streaming, or give --model."
        )
    characters: set[str] = set()
    for source, reader in readers.items():
        for record in source:
            characters.update(*_texts_in(record, reader))
    return characters


def _texts_in(record: Record, reader: CausalLMReader) -> list[str]:
    if RUNNING_TEXT in record.values:
        return [str(record.values[RUNNING_TEXT])]
    content = reader(record, DataWarnings())
    if isinstance(content, TextSegments):
        return [text for text, _ in content.parts]
    if isinstance(content, Chat):
        return [f"{turn.role.capitalize()}:\n{turn.content}" for turn in content.turns]
    raise SurestepError(
        f"{record.place}: this record is already tokenized (input_ids), but no model is given. Give the model whose "
        "tokenizer was used as --model."
    )


def create_tokenizer(characters: Iterable[str]) -> "PreTrainedTokenizerBase":
    """Return a tokenizer with one token for each of these distinct `characters`, in their order."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    tokens = [END_TOKEN, UNKNOWN_TOKEN, *characters]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    # BPE without any merges leaves each character as a token of its own.
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], unk_token=UNKNOWN_TOKEN))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END_TOKEN,
        pad_token=END_TOKEN,
        unk_token=UNKNOWN_TOKEN,
        model_input_names=["input_ids", "attention_mask"],
    )


def create_model(
    tokenizer: "PreTrainedTokenizerBase", layers: int, heads: int, width: int, max_length: int, dropout: float
) -> "PreTrainedModel":
    """Return a new model of Llama blocks, which have rotary positions, RMSNorm and a gated MLP."""
    from transformers import LlamaConfig, LlamaForCausalLM

    if width % (2 * heads):  # Rotary positions need an even size for each head.
        raise SurestepError(f"width is {width}, but should be a multiple of {2 * heads}: twice the {heads} heads.")
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        # Three matrices of about 8/3 * width give the gated MLP as many parameters as GPT-2's two of 4 * width.
        intermediate_size=8 * round(width / 3),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=max_length,
        attention_dropout=dropout,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config)
