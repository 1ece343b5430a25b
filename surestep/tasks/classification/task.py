"""The built-in task for classifying texts or pairs. Heavy imports wait until it runs, so that `--help` stays quick."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ...config.types import Count, Positive, Several, word
from ...errors import SurestepError
from .. import Task
from .. import options as shared

# transformers' names for the problems.
_THEIRS = {
    "single_label_classification": "single_label",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}


def _by_name(value: Any) -> Any:
    """YAML reads a label such as 1 or true as no text."""
    if isinstance(value, dict):
        return {str(name).lower() if isinstance(name, bool) else str(name): each for name, each in value.items()}
    if value not in (None, "balanced"):
        raise ValueError("should be balanced, or weights by label, such as {spam: 5}")
    return value


def _asked(problem: str, problem_type: Any) -> str | None:
    theirs = _THEIRS.get(str(problem_type))
    if problem_type is not None and (theirs is None or problem not in ("auto", theirs)):
        raise SurestepError(
            f"model_kwargs has problem_type {problem_type}, and problem is {problem}. Give problem alone."
        )
    return theirs if problem == "auto" else problem


def _score_name(columns: list[str], of_labels: dict[str, Any], config: Any) -> list[str]:
    """A regression's one output is called after its column."""
    named = of_labels.get("id2label") or {}
    if of_labels.get("num_labels", 1) != 1 or len(named) > 1:
        raise SurestepError(
            "model_kwargs asks for several labels, but this is a regression. Leave id2label and num_labels out, or "
            "set problem to single_label."
        )
    return [*map(str, named.values()), *columns, config.id2label[0]][:1]


def classification(
    model: shared.Model = None,
    train_data: shared.TrainData = None,
    val_data: shared.ValData = None,
    test_data: shared.TestData = None,
    val_share: shared.ValShare = shared.VAL_SHARE,
    model_kwargs: shared.ModelKwargs = None,
    max_length: Annotated[Count | None, "Tokens in one example. Default: up to 512."] = None,
    truncation: shared.Truncation = "keep_start",
    text_column: Annotated[Several[str] | None, "The column of the text, or the two of a pair."] = None,
    label_column: Annotated[str | None, "The column of the label."] = None,
    label_smoothing: shared.LabelSmoothing = 0.0,
    streaming: shared.Streaming = False,
    shuffle_buffer: shared.ShuffleBuffer = 10_000,
    lora_rank: shared.LoraRank = None,
    lora_alpha: shared.LoraAlpha = None,
    lora_dropout: shared.LoraDropout = 0.0,
    lora_targets: shared.LoraTargets = None,
    lora_export: shared.LoraExport = "merged",
    seed: int = 0,
    lora_args: shared.LoraArgs = None,
    quantize: shared.Quantize = None,
    push_to_hub: shared.PushToHub = None,
    train_weights: shared.TrainWeights = None,
    encoding: shared.Encoding = None,
    problem: Annotated[
        Literal["auto", "single_label", "regression", "multi_label"],
        word(**_THEIRS),
        "single_label, regression or multi_label. auto goes by the labels.",
    ] = "auto",
    class_weights: Annotated[
        Literal["balanced"] | dict[str, Positive] | None,
        BeforeValidator(_by_name),
        "balanced, or weights by label, such as {spam: 5}. Others keep 1.",
    ] = None,
) -> Task:
    from ..models import heads, hub
    from ..models.pretrained import ModelLoader, rows_of
    from ..models.push import PushToHub
    from ..readers.records import column_name
    from ..text.datasets import TokenStream, split_evenly, tokens_needed
    from ..text.sources import DataSources
    from ..text.token_cache import tokenized
    from .examples import LabelCollator, LabelEncoder, LabelPredictor, finish_first_token_only
    from .labels import Survey, choose_problem, class_weights_for
    from .problems import MULTI, PROBLEM_TYPES, PROBLEMS, REGRESSION, SINGLE, SingleLabel, switches_in
    from .records import KNOWN, LabelledTextReader, check_pairs

    read = LabelledTextReader(text_column, label_column)
    known = KNOWN | {column_name(name) for name in (*(text_column or ()), label_column) if name}
    sources = DataSources((train_data, val_data, test_data), train_weights, known, streaming, encoding)
    readers = {source: read.fitted_to(source, sources) for source in sources.all}
    survey = Survey({each: readers[each] for each in sources.train.values()})

    from transformers import AutoModelForSequenceClassification

    # The problem, and a model with a head for it.
    model_kwargs = hub.loader_arguments(model_kwargs)
    of_labels = heads.take_label_arguments(model_kwargs)
    asked = _asked(problem, model_kwargs.pop("problem_type", None))
    lora = lora_rank, lora_alpha, lora_dropout, lora_targets
    pretrained = ModelLoader.of_options(model, model_kwargs, lora, lora_args, quantize)
    tokenizer = pretrained.tokenizer()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    kind, reason = choose_problem(survey, pretrained, asked)
    if (label_smoothing and kind != SINGLE) or (class_weights and kind == REGRESSION):
        option = "label_smoothing" if label_smoothing else "class_weights"
        raise SurestepError(f"{option} does not apply, since the problem is {kind}. Drop it, or set problem.")
    if kind == REGRESSION:
        name = _score_name(survey.names(kind), of_labels, pretrained.config())
        numbering = heads.Numbering(name, name)
    else:
        numbering = heads.numbered(pretrained, survey.names(kind), of_labels)
    labels = PROBLEMS[kind](numbering, label_smoothing)
    network = heads.load_with_head(
        pretrained, AutoModelForSequenceClassification, labels.exported, tokenizer, problem_type=PROBLEM_TYPES[kind]
    )

    # The data.
    length = hub.usable_length(max_length, network, tokenizer, 512)
    encoders = {
        source: LabelEncoder(tokenizer, each, labels, length, truncation, kind == MULTI and switches_in(source, each))
        for source, each in readers.items()
    }
    train, val, test = sources.datasets(
        val_share,
        lambda source: labels.rows(tokenized(source, encoders[source])),
        lambda source, share: split_evenly(tokenized(source, encoders[source]), labels.rows, share, source.name),
        lambda source: TokenStream(source, encoders[source], list, shuffle_buffer, seed),
    )
    trained_sizes = check_pairs(readers, sources) or set(pretrained.context.learned.get("texts", ()))
    pretrained.context.note("texts", sorted(trained_sizes))
    if class_weights:
        labels.weights = class_weights_for(class_weights, train, labels, survey)

    new_tokens = pretrained.make_room(
        network, tokenizer, tokens_needed([train, val, test], tokenizer, rows_of(network))
    )
    finish_first_token_only(network)
    network = pretrained.adapted(network, "SEQ_CLS", lora_export, new_tokens)
    return Task(
        network,
        train,
        val,
        test_dataset=test,
        collate_fn=LabelCollator(tokenizer, labels, reason),
        loss_fn=labels.loss if kind != SINGLE or label_smoothing or class_weights else None,
        batch_weight=labels.weigh if isinstance(labels, SingleLabel) and class_weights else None,
        lengths=labels.length if streaming else None,
        metrics={"figures": (labels.guesses, labels.figures)},
        tokenizer=tokenizer,
        callbacks=[PushToHub(push_to_hub)] if push_to_hub else [],
        predict_fn=LabelPredictor(known, LabelEncoder(tokenizer, read, labels, length, truncation), trained_sizes),
    )
