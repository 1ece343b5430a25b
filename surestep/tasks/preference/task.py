"""The built-in task for preferences. Heavy imports wait until it runs, so that `--help` stays quick."""

from typing import Annotated, Any, Literal

from ...config.types import Amount, Count, Positive, word
from ...errors import SurestepError
from .. import Task
from .. import options as shared


def preference(
    model: shared.Model = None,
    train_data: shared.TrainData = None,
    val_data: shared.ValData = None,
    test_data: shared.TestData = None,
    val_share: shared.ValShare = shared.VAL_SHARE,
    train_weights: shared.TrainWeights = None,
    encoding: shared.Encoding = None,
    model_kwargs: shared.ModelKwargs = None,
    loss_type: Annotated[
        Literal["dpo", "ipo", "simpo", "orpo"], word(sigmoid="dpo"), "dpo, ipo, simpo or orpo."
    ] = "dpo",
    beta: Annotated[Positive, "The factor of the rewards. SimPO's paper takes 2 or more."] = 0.1,
    simpo_gamma: Annotated[Amount | None, "The margin that SimPO asks for. Default: 0.5."] = None,
    max_length: Annotated[Count | None, "Tokens of a prompt with one answer. Default: up to 1024."] = None,
    truncation: shared.Truncation = "keep_start",
    prompt_column: Annotated[str | None, "The column of the prompt. Without one, it is what both sides share."] = None,
    chosen_column: Annotated[str | None, "The column of the better answer."] = None,
    rejected_column: Annotated[str | None, "The column of the worse answer."] = None,
    separator: Annotated[str | None, "After a prompt. Default: a line break, except after `prompt`."] = None,
    as_chat: Annotated[bool, "Train a prompt and its answers as a user's turn and the assistant's."] = False,
    chat_template: shared.ChatTemplate = None,
    add_tokens: shared.AddTokens = None,
    max_new_tokens: shared.MaxNewTokens = None,
    generation_kwargs: shared.GenerationKwargs = None,
    streaming: shared.Streaming = False,
    shuffle_buffer: shared.ShuffleBuffer = 10_000,
    lora_rank: shared.LoraRank = None,
    lora_alpha: shared.LoraAlpha = None,
    lora_dropout: shared.LoraDropout = 0.0,
    lora_targets: shared.LoraTargets = None,
    lora_args: shared.LoraArgs = None,
    lora_export: shared.LoraExport = "adapter",
    quantize: shared.Quantize = None,
    push_to_hub: shared.PushToHub = None,
    seed: int = 0,
) -> Task:
    from ...data.datasets import named_sets
    from ..causal_lm import datasets
    from ..causal_lm import model as vocabulary
    from ..causal_lm.choose_encoder import choose_encoder
    from ..causal_lm.prompts import Answering
    from ..models import hub
    from ..models.pretrained import ModelLoader, rows_of
    from ..models.push import PushToHub
    from ..readers.records import column_name
    from ..text.datasets import TokenStream, tokens_needed
    from ..text.sources import DataSources
    from ..text.token_cache import tokenized
    from . import losses
    from .data import (
        PREFERENCE_COLUMNS,
        REFERENCE,
        PairCollator,
        PairEncoder,
        Pairs,
        PreferenceReader,
        length_of,
        pairs_in,
        split,
    )
    from .predictor import RewardPredictor
    from .reference import Reference, TrainerWithReference

    loss = losses.PreferenceLoss(loss_type, beta, simpo_gamma)
    if streaming and loss.has_reference:
        raise SurestepError(
            f"{loss_type} computes its reference for all pairs before the first step, which a stream does not allow. "
            "Drop streaming: the token cache is memory-mapped."
        )
    read = PreferenceReader(prompt_column, chosen_column, rejected_column, separator, as_chat)
    known = PREFERENCE_COLUMNS | {column_name(name) for name in read.named if name}
    sources = DataSources((train_data, val_data, test_data), train_weights, known, streaming, encoding)
    readers = {source: read.fitted_to(source, sources) for source in sources.all}

    from transformers import AutoModelForCausalLM

    lora = lora_rank, lora_alpha, lora_dropout, lora_targets
    pretrained = ModelLoader.of_options(model, model_kwargs, lora, lora_args, quantize)
    tokenizer = pretrained.tokenizer()
    added = (
        vocabulary.take_template(tokenizer, chat_template, hub.loader_arguments(model_kwargs)) if chat_template else []
    )
    added += vocabulary.add_tokens(tokenizer, add_tokens or [])
    network = pretrained.load(AutoModelForCausalLM)

    length = hub.usable_length(max_length, network, tokenizer, 1024)
    language = choose_encoder(pretrained, network, tokenizer, read.of_prompts(), length, truncation, None, False)
    encoders = {source: PairEncoder(language, each) for source, each in readers.items()}
    train, val, test = sources.datasets(
        val_share,
        lambda source: Pairs(tokenized(source, encoders[source])),
        lambda source, share: split(tokenized(source, encoders[source]), share, source.name),
        lambda source: TokenStream(source, encoders[source], list, shuffle_buffer, seed),
    )
    counts = dict(zip(sources.train.values(), map(datasets.counts_of, named_sets(train).values()), strict=True))

    needed = max([tokens_needed([train, val, test], tokenizer, rows_of(network)), *(each + 1 for each in added)])
    added += pretrained.make_room(network, tokenizer, needed)
    end_tokens = [token for each in counts.values() for token in datasets.end_tokens(each, language)]
    if ends := vocabulary.stop_at(network, tokenizer, end_tokens):
        pretrained.base_differs.append("another end token")
    answering = Answering(language, {}, None, hub.usable_length(None, network, tokenizer, 10**9), max_new_tokens)
    answers = answering.set_up(network, generation_kwargs, known, counts)
    losses.warn_of_routers(network)
    network = pretrained.adapted(network, "CAUSAL_LM", lora_export, added, ends)
    losses.switch_dropout_off(network, lora_dropout)
    hub.keep_from_model(network, REFERENCE)

    reference = Reference(pretrained) if loss.has_reference else None
    callbacks: list[Any] = [*([reference] if reference else []), *([PushToHub(push_to_hub)] if push_to_hub else [])]
    return Task(
        network,
        train,
        val,
        test_dataset=test,
        collate_fn=PairCollator(loss.in_words()),
        loss_fn=loss,
        batch_weight=pairs_in,
        lengths=length_of if streaming else None,
        tokenizer=tokenizer,
        callbacks=callbacks,
        trainer_class=TrainerWithReference,
        predict_fn=answers and RewardPredictor(PairEncoder(language, read), loss, reference, answers),
    )
