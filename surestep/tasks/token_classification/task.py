"""The built-in task for tagging words. Heavy imports wait until it runs, so that `--help` stays quick."""

from typing import Annotated

from ...config.types import Count
from .. import Task
from .. import options as shared


def token_classification(
    model: shared.Model = None,
    train_data: shared.TrainData = None,
    val_data: shared.ValData = None,
    test_data: shared.TestData = None,
    val_share: shared.ValShare = shared.VAL_SHARE,
    train_weights: shared.TrainWeights = None,
    encoding: shared.Encoding = None,
    model_kwargs: shared.ModelKwargs = None,
    max_length: Annotated[Count | None, "Tokens in one example. Default: up to 512."] = None,
    text_column: Annotated[str | None, "The column of the words. In a CoNLL file, its number."] = None,
    label_column: Annotated[str | None, "The column of the tags. In a CoNLL file, its number."] = None,
    label_smoothing: shared.LabelSmoothing = 0.0,
    streaming: shared.Streaming = False,
    shuffle_buffer: shared.ShuffleBuffer = 10_000,
    lora_rank: shared.LoraRank = None,
    lora_alpha: shared.LoraAlpha = None,
    lora_dropout: shared.LoraDropout = 0.0,
    lora_targets: shared.LoraTargets = None,
    lora_args: shared.LoraArgs = None,
    lora_export: shared.LoraExport = "merged",
    quantize: shared.Quantize = None,
    push_to_hub: shared.PushToHub = None,
    seed: int = 0,
) -> Task:
    from functools import partial

    from ..models import heads, hub
    from ..models.pretrained import ModelLoader, rows_of
    from ..models.push import PushToHub
    from ..readers.records import column_name
    from ..text.datasets import LabelledTokenDataset, TokenStream, split_evenly, tokens_before_labels, tokens_needed
    from ..text.sources import DataSources
    from ..text.token_cache import tokenized
    from .data import (
        KNOWN,
        OF_WORDS,
        SentenceReader,
        TagCollator,
        TagEncoder,
        TagPredictor,
        first_places,
        guesses,
        tag_loss,
        tokenizer_for_words,
    )
    from .tags import Tags, tag_names

    read = SentenceReader(text_column, label_column)
    known = KNOWN | {column_name(name) for name in (text_column, label_column) if name}
    sources = DataSources((train_data, val_data, test_data), train_weights, known, streaming, encoding)
    readers = {source: read.fitted_to(source, sources) for source in sources.all}
    places = first_places({each: readers[each] for each in sources.train.values()})

    from transformers import AutoModelForTokenClassification

    model_kwargs = hub.loader_arguments(model_kwargs)
    of_labels = heads.take_label_arguments(model_kwargs)
    lora = lora_rank, lora_alpha, lora_dropout, lora_targets
    pretrained = ModelLoader.of_options(model, model_kwargs, lora, lora_args, quantize)
    tokenizer = tokenizer_for_words(pretrained)
    names = tag_names(places, may_add=not of_labels, known=pretrained.config().id2label.values())
    tags = Tags(heads.numbered(pretrained, names, of_labels))
    network = heads.load_with_head(pretrained, AutoModelForTokenClassification, tags.exported, tokenizer)

    length = hub.usable_length(max_length, network, tokenizer, 512)
    encoders = {source: TagEncoder(tokenizer, each, tags, length) for source, each in readers.items()}
    train, val, test = sources.datasets(
        val_share,
        lambda source: LabelledTokenDataset(tokenized(source, encoders[source])),
        lambda source, share: split_evenly(
            tokenized(source, encoders[source]), LabelledTokenDataset, share, source.name
        ),
        lambda source: TokenStream(source, encoders[source], list, shuffle_buffer, seed),
    )

    new = pretrained.make_room(network, tokenizer, tokens_needed([train, val, test], tokenizer, rows_of(network)))
    network = pretrained.adapted(network, "TOKEN_CLS", lora_export, new)
    hub.keep_from_model(network, OF_WORDS)
    return Task(
        network,
        train,
        val,
        test_dataset=test,
        collate_fn=TagCollator(tokenizer, tags),
        loss_fn=partial(tag_loss, smoothing=label_smoothing),
        lengths=tokens_before_labels if streaming else None,
        metrics={"figures": (guesses, tags.figures)},
        tokenizer=tokenizer,
        callbacks=[PushToHub(push_to_hub)] if push_to_hub else [],
        predict_fn=TagPredictor(known, TagEncoder(tokenizer, read, tags, length)),
    )
