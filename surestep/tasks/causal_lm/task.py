"""The built-in task for language models. Heavy imports wait until it runs, so that `--help` stays quick."""

from functools import partial
from typing import Annotated, Any

from ...config.types import Count, Natural, Share
from ...errors import SurestepError
from .. import Task
from .. import shared_options as shared


def causal_lm(
    train_data: shared.TrainData = None,
    val_data: shared.ValData = None,
    test_data: shared.TestData = None,
    val_share: shared.ValShare = 0.1,
    model: Annotated[str | None, "A Hub name or a folder. Default: a small GPT over the data's characters."] = None,
    model_kwargs: shared.ModelKwargs = None,
    max_length: Annotated[Count | None, "Tokens in one example. Default: up to 1024; 256 for the small GPT."] = None,
    truncation: shared.Truncation = "keep_start",
    packing: Annotated[bool, "Put several short examples in one row. They never attend to each other."] = False,
    text_column: Annotated[str | None, "The column that is trained on whole, or that holds chats."] = None,
    prompt_column: Annotated[str | None, "The column that is read, and not trained on."] = None,
    completion_column: Annotated[str | None, "The column that follows it, and is trained on."] = None,
    separator: Annotated[str | None, "Between those two. Default: a line break, except before `completion`."] = None,
    streaming: shared.Streaming = False,
    shuffle_buffer: shared.ShuffleBuffer = 10_000,
    lora_rank: shared.LoraRank = None,
    lora_alpha: shared.LoraAlpha = None,
    lora_dropout: shared.LoraDropout = 0.0,
    lora_targets: shared.LoraTargets = None,
    lora_export: shared.LoraExport = "adapter",
    layers: Annotated[Count, "Of the small GPT."] = 4,
    heads: Annotated[Count, "Of the small GPT."] = 4,
    width: Annotated[Count, "Of the small GPT."] = 128,
    dropout: Annotated[Share, "Of the small GPT's attention."] = 0.0,
    sample_tokens: Annotated[Natural, "Length of the sample that is printed at the end. 0: none."] = 200,
    seed: int = 0,
) -> Task:
    if not (train_data or val_data or test_data):
        raise SurestepError("train_data is required: give --train_data FILE, or set it in the config.")
    if lora_rank and not model:
        raise SurestepError("lora_rank adapts a trained model, but no model is given. Give --model.")

    import numpy as np

    from ..models import hub
    from ..models.lora import with_lora
    from ..readers.records import Source
    from ..readers.tables import column_name
    from ..text.examples import Rows, Streamed, each_set, held_out
    from ..text.token_store import tokenized
    from . import batches
    from .encoder import KNOWN, PIECES, LanguageEncoder, Reader
    from .generation import ShowSample
    from .labelled_only import compute_labelled_logits_only
    from .small_gpt import character_tokenizer, characters, small_gpt

    read = Reader(text_column, prompt_column, completion_column, separator)
    known = KNOWN | {column_name(name) for name in (text_column, prompt_column, completion_column) if name}
    train_source = each_set(train_data, lambda name: Source(name, "train_data", known, streaming))
    val_sources = each_set(val_data, lambda name: Source(name, "val_data", known))
    test_source = each_set(test_data, lambda name: Source(name, "test_data", known))

    hub.quiet_libraries()
    if model:
        from transformers import AutoModelForCausalLM

        tokenizer = hub.load_tokenizer(model, model_kwargs)
        network, fresh = hub.load_model(AutoModelForCausalLM, model, model_kwargs)
        length = hub.usable_length(max_length, network, tokenizer, 1024)
        if lora_rank:
            network = with_lora(
                network, "CAUSAL_LM", fresh, lora_rank, lora_alpha, lora_dropout, lora_targets, lora_export
            )
    else:
        tokenizer, length = character_tokenizer(characters(train_source, read)), max_length or 256
        network = small_gpt(tokenizer, layers, heads, width, length, dropout)
    compute_labelled_logits_only(network)
    encoder = LanguageEncoder(tokenizer, read, length, truncation)

    def parts(source: Source, share: float, for_training: bool) -> tuple[Any, Any]:
        """The source's examples, and the last `share` of them apart."""
        store = tokenized(source, encoder)
        size = len(store.ids) if PIECES in store.counts else len(store.rows)
        kept = size - held_out(size, share, source.name)
        if PIECES in store.counts:
            return batches.Blocks(store, 0, kept, length, for_training), batches.Blocks(
                store, kept, size, length, False
            )
        if not store.counts["labels"]:
            raise SurestepError(
                f"No example of {source.name} has a token to train on within max_length {length}. "
                "Raise it, set truncation to keep_end, or check that the chats have assistant turns."
            )
        rows = Rows(store, np.arange(kept), 1)
        return batches.Packed(rows, length) if packing and for_training else rows, Rows(store, np.arange(kept, size), 1)

    train, val = None, each_set(val_sources, lambda source: parts(source, 0, False)[0])
    test = each_set(test_source, lambda source: parts(source, 0, False)[0])
    if train_source and streaming:
        train = Streamed(
            train_source, encoder, partial(batches.arrange, length=length, packing=packing), shuffle_buffer, seed
        )
    elif train_source:
        train, rest = parts(train_source, 0 if val_data else val_share, True)
        val = val if val_data else rest if len(rest) else None

    in_one_row = packing and batches.uses_flash_attention(network)
    callbacks: list[Any] = [batches.CheckPacking()] if packing else []
    callbacks += [ShowSample(sample_tokens, length)] if sample_tokens else []
    return Task(
        network,
        train,
        val,
        test_dataset=test,
        collate_fn=batches.collate_in_one_row if in_one_row else batches.collate,
        loss_fn=batches.next_token_loss,
        lengths=batches.input_length if streaming else None,
        metrics={"perplexity": (None, batches.perplexity)},
        tokenizer=tokenizer,
        callbacks=callbacks,
    )
