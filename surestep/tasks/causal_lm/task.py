"""The built-in task for language models. Heavy imports wait until it runs, so that `--help` stays quick."""

from collections import Counter
from functools import partial
from typing import Annotated, Any

from ...config.types import VERBATIM, Count, Natural, Share, Texts
from ...errors import SurestepError
from .. import Task
from .. import options as shared


def causal_lm(
    train_data: shared.TrainData = None,
    val_data: shared.ValData = None,
    test_data: shared.TestData = None,
    val_share: shared.ValShare = shared.VAL_SHARE,
    model: Annotated[
        str | None, "A model or adapter, by Hub name or folder. Default: a small GPT over the data's characters."
    ] = None,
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
    sample_tokens: Annotated[Natural, "The most tokens of a sample, such as the one at the end. 0: none."] = 200,
    seed: int = 0,
    as_chat: Annotated[bool, "Train a prompt and its completion as a user's turn and the answer."] = False,
    chat_template: shared.ChatTemplate = None,
    add_tokens: shared.AddTokens = None,
    lora_args: shared.LoraArgs = None,
    quantize: shared.Quantize = None,
    sample_prompts: Annotated[
        Texts[str | dict[str, Any]] | None, VERBATIM, "Answered after each eval, in the console and the dashboards."
    ] = None,
    push_to_hub: shared.PushToHub = None,
    train_weights: shared.TrainWeights = None,
    encoding: shared.Encoding = None,
    eval_generate: shared.EvalGenerate = False,
    max_new_tokens: shared.MaxNewTokens = None,
    generation_kwargs: shared.GenerationKwargs = None,
    answer_pattern: shared.AnswerPattern = None,
) -> Task:
    from ...data.datasets import named_sets
    from ...losses.hf_caller import TokenLoss
    from ...losses.packing import uses_flash_attention
    from ..generation_metrics import QUESTIONS, generated_eval, with_questions
    from ..models import hub
    from ..models.pretrained import ModelLoader, rows_of
    from ..models.push import PushToHub
    from ..readers.records import column_name
    from ..text import packing as batches
    from ..text.datasets import tokens_needed
    from ..text.sources import DataSources
    from . import datasets, loss
    from . import model as vocabulary
    from .choose_encoder import choose_encoder
    from .encoder import PAIRS
    from .formats import KNOWN, TextRecordReader
    from .model import character_tokenizer, characters, small_gpt
    from .prompts import Answering, AnswerPrompts, ShowSample

    read = TextRecordReader(text_column, prompt_column, completion_column, separator, as_chat)
    known = KNOWN | {column_name(name) for name in (text_column, prompt_column, completion_column) if name}
    sources = DataSources((train_data, val_data, test_data), train_weights, known, streaming, encoding)
    readers = {source: datasets.reader_for(source, read, sources) for source in sources.all}

    # The tokenizer and the model as they come.
    model_kwargs = hub.loader_arguments(model_kwargs)
    lora = lora_rank, lora_alpha, lora_dropout, lora_targets
    pretrained = ModelLoader.of_options(model, model_kwargs, lora, lora_args, quantize)
    asks = generated_eval(
        eval_generate, answer_pattern, (max_new_tokens, generation_kwargs), pretrained.context.predicts
    )
    if pretrained.name:
        tokenizer = pretrained.tokenizer()
    elif lora_rank or chat_template:
        option = "lora_rank" if lora_rank else "chat_template"
        raise SurestepError(f"{option} is for a trained model, but no model is given. Give --model.")
    elif pretrained.context.predicts and pretrained.is_the_result:
        raise SurestepError("predict needs a trained model. Give the work_dir of a run, or --model.")
    else:
        found = sorted(characters({each: readers[each] for each in sources.train.values()}))
        tokenizer = character_tokenizer(pretrained.context.numbered("characters", found))
    added = vocabulary.take_template(tokenizer, chat_template, model_kwargs) if chat_template else []
    added += vocabulary.add_tokens(tokenizer, add_tokens or [])
    if pretrained.name:
        from transformers import AutoModelForCausalLM

        network = pretrained.load(AutoModelForCausalLM)
        length = hub.usable_length(max_length, network, tokenizer, 1024)
    else:
        length = max_length or 256
        network = small_gpt(tokenizer, layers, heads, width, length, dropout)

    # The data.
    encoder = choose_encoder(pretrained, network, tokenizer, read, length, truncation, sources.train.get(""), streaming)
    encoders = {source: encoder.reading_with(each) for source, each in readers.items()}
    room = hub.usable_length(None, network, tokenizer, 10**9)
    answering = Answering(encoder, readers, asks, room, max_new_tokens)

    def split(source: Any, share: float) -> tuple[Any, Any]:
        kept, apart = datasets.split(source, encoders[source], share, packing, sources.is_mix)
        return kept, answering.to_score(source, apart)

    train, val, test = sources.datasets(
        val_share,
        lambda source: answering.to_score(source, datasets.split(source, encoders[source], 0)[0]),
        split,
        lambda source: datasets.streamed(source, encoders[source], packing, shuffle_buffer, seed),
    )
    counts = dict(zip(sources.train.values(), map(datasets.counts_of, named_sets(train).values()), strict=True))

    # What the data asks of the model.
    needed = max([tokens_needed([train, val, test], tokenizer, rows_of(network)), *(each + 1 for each in added)])
    added += pretrained.make_room(network, tokenizer, needed)
    end_tokens = [token for each in counts.values() for token in datasets.end_tokens(each, encoder)]
    if ends := vocabulary.stop_at(network, tokenizer, end_tokens):
        pretrained.base_differs.append("another end token")
    objective = loss.WithRouterLoss(network, loss.router_factor(network))
    predictor = answering.set_up(network, generation_kwargs, known, counts, (val, test))
    network = pretrained.adapted(network, "CAUSAL_LM", lora_export, added, ends)

    collate = batches.collate_in_one_row if packing and uses_flash_attention(network) else batches.collate
    if objective.factor:
        collate = partial(batches.collate_for_routers, most=length) if collate is batches.collate else collate
    callbacks: list[Any] = [batches.CheckPacking()] if packing else []
    metrics: dict[str, Any] = {"perplexity": (None, loss.perplexity)}
    if asks:
        collate, metrics["generated"] = partial(with_questions, collate=collate), (asks.collect, asks.compute)
        callbacks.append(asks)
        hub.keep_from_model(network, QUESTIONS)
    callbacks += [loss.CheckLoss(objective)] if pretrained.name else []
    callbacks += [ShowSample(sample_tokens, length)] if sample_tokens and not sample_prompts else []
    callbacks += [PushToHub(push_to_hub)] if push_to_hub else []
    answer = None
    if sample_prompts:
        pairs = next((source for source in counts if counts[source][PAIRS]), None)
        column = readers[pairs].columns(pairs.first)[-1] if pairs and pairs.first else ""
        answer = AnswerPrompts(sample_prompts, encoder, sum(counts.values(), Counter()), column, sample_tokens, room)
    return Task(
        network,
        train,
        val,
        test_dataset=test,
        collate_fn=collate,
        loss_fn=objective if objective.factor else TokenLoss(may_join_rows=not packing),
        lengths=batches.input_length if streaming else None,
        metrics=metrics,
        sample_fn=answer,
        tokenizer=tokenizer,
        callbacks=callbacks,
        predict_fn=predictor,
    )
