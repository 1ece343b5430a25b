"""The built-in task for encoder-decoder models. Heavy imports wait until it runs, so that `--help` stays quick."""

from typing import Annotated, Any

from ...config.types import Count
from .. import Task
from .. import options as shared


def seq2seq(
    model: shared.Model = None,
    train_data: shared.TrainData = None,
    val_data: shared.ValData = None,
    test_data: shared.TestData = None,
    val_share: shared.ValShare = shared.VAL_SHARE,
    train_weights: shared.TrainWeights = None,
    encoding: shared.Encoding = None,
    model_kwargs: shared.ModelKwargs = None,
    source_column: Annotated[str | None, "The column that is read."] = None,
    target_column: Annotated[str | None, "The column that is to be written."] = None,
    prefix: Annotated[str | None, "Goes before each source, such as 'summarize: '. Default: an export's own."] = None,
    source_lang: Annotated[str | None, "For mBART and NLLB: the source's language, such as eng_Latn."] = None,
    target_lang: Annotated[str | None, "For mBART and NLLB: the target's language."] = None,
    max_length: Annotated[Count | None, "Tokens of a source. Default: up to 1024."] = None,
    max_target_length: Annotated[Count | None, "Tokens of a target. Default: up to 256."] = None,
    truncation: shared.Truncation = "keep_start",
    label_smoothing: shared.LabelSmoothing = 0.0,
    eval_generate: shared.EvalGenerate = False,
    max_new_tokens: shared.MaxNewTokens = None,
    generation_kwargs: shared.GenerationKwargs = None,
    answer_pattern: shared.AnswerPattern = None,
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
    from ...losses.hf_caller import TokenLoss
    from ..generate import TextGenerator
    from ..generation_metrics import QUESTIONS, AnswerPredictor, generated_eval
    from ..models import hub
    from ..models.pretrained import ModelLoader, rows_of
    from ..models.push import PushToHub
    from ..readers.records import column_name
    from ..text.datasets import TokenStream, tokens_needed
    from ..text.sources import DataSources
    from ..text.token_cache import tokenized
    from . import data, settings
    from .data import Seq2SeqCollator

    read = data.Seq2SeqReader(source_column, target_column)
    known = data.KNOWN | {column_name(name) for name in (source_column, target_column) if name}
    sources = DataSources((train_data, val_data, test_data), train_weights, known, streaming, encoding)
    readers = {source: read.fitted_to(source, sources) for source in sources.all}

    from transformers import AutoModelForSeq2SeqLM

    lora = lora_rank, lora_alpha, lora_dropout, lora_targets
    pretrained = ModelLoader.of_options(model, model_kwargs, lora, lora_args, quantize)
    asks = generated_eval(
        eval_generate, answer_pattern, (max_new_tokens, generation_kwargs), pretrained.context.predicts
    )
    tokenizer = pretrained.tokenizer()
    settings.check_architecture(pretrained)
    network = pretrained.load(AutoModelForSeq2SeqLM)
    prefix = settings.kept_by_export(tokenizer, "source_prefix", prefix) or ""
    languages = settings.set_languages(tokenizer, network, source_lang, target_lang)
    lengths = (
        hub.usable_length(max_length, network, tokenizer, 1024),
        hub.usable_length(max_target_length, network, tokenizer, 256, "max_target_length"),
    )
    usual = max_target_length or network.generation_config.max_new_tokens or lengths[1]
    most = hub.usable_length(max_new_tokens, network, tokenizer, usual, "max_new_tokens")
    writer = TextGenerator(network, tokenizer, most, generation_kwargs)
    settings.export_with(network, writer)

    def encoder_with(reader: data.Seq2SeqReader) -> data.Seq2SeqEncoder:
        return data.Seq2SeqEncoder(tokenizer, reader, prefix, lengths, truncation, languages)

    def to_score(source: Any, rows: Any) -> Any:
        return asks.asking(source.name, rows, data.questions(source, rows, readers[source])) if asks else rows

    def split(source: Any, share: float) -> tuple[Any, Any]:
        kept, apart = data.split(tokenized(source, encoder_with(readers[source])), share, source.name)
        return kept, to_score(source, apart)

    train, val, test = sources.datasets(
        val_share,
        lambda source: to_score(source, data.Seq2SeqDataset(tokenized(source, encoder_with(readers[source])))),
        split,
        lambda source: TokenStream(source, encoder_with(readers[source]), list, shuffle_buffer, seed),
    )
    if asks:
        asks.use(writer, (val, test))

    new = pretrained.make_room(network, tokenizer, tokens_needed([train, val, test], tokenizer, rows_of(network)))
    collate = Seq2SeqCollator(network, tokenizer)
    pretrained.base_differs += ["the target's language"] if languages else []
    network = pretrained.adapted(network, "SEQ_2_SEQ_LM", lora_export, new)
    hub.keep_from_model(network, QUESTIONS)
    return Task(
        network,
        train,
        val,
        test_dataset=test,
        collate_fn=collate,
        loss_fn=TokenLoss(label_smoothing),
        lengths=data.length_of if streaming else None,
        metrics={"generated": (asks.collect, asks.compute)} if asks else None,
        tokenizer=tokenizer,
        callbacks=[*([asks] if asks else []), *([PushToHub(push_to_hub)] if push_to_hub else [])],
        predict_fn=AnswerPredictor(known, writer, encoder_with(read).prompts),
    )
