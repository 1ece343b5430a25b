"""What the built-in tasks share: their options, and the order in which they set up a model and its data.

A task is a function that builds a model and its data for the command line, such as `--task classification`. A built-in
task has three parts:

- A dataclass of options in its options.py, which inherits the groups below and adds its own. The text in a field's
  `Annotated` is the option's help.
- A subclass of `TaskBuilder` in its task.py, which fills in the steps of `TaskBuilder.build`.
- A function, which the `task_function` decorator gives one parameter for each option. The command line and users' own
  tasks call this function.

`--help` imports this module, so whatever needs torch is imported inside the methods.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import wraps
from typing import TYPE_CHECKING, Annotated, ClassVar, Generic, Literal, TypeVar

from ..config.types import (
    VERBATIM,
    ListOf,
    PathOrUrl,
    PositiveFloat,
    PositiveInt,
    Ratio,
    TextList,
    TypeName,
    normalize_choice,
)
from ..messages import WrappedLogger
from ..storage.migrate import refuse_ambiguous_decoding
from ..user_types import Dataset
from . import Task
from .context import TaskContext
from .defaults import TaskDefaults
from .option_types import VAL_SHARE, DataPaths, Encoding, MixWeights, Quantization, Repository

if TYPE_CHECKING:
    import numpy as np
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from .readers.source import DataSource
    from .text.accounts import Account
    from .text.examples import Encoder
    from .text.length_limit import LengthLimit
    from .text.splits import Groups

log = WrappedLogger(__name__)


# The options of every built-in task

ModelName = Annotated[str | None, TypeName("name or path")]
MODEL_HELP = "The model or LoRA adapter to train: a Hugging Face Hub name or a folder."
MAX_LENGTH_HELP = "The maximum number of tokens in an example. The default never exceeds the model's context."
AllowedUnused = Annotated[
    ListOf[str] | None,
    "Columns, or parts of chats such as `tools`, that may go unused. Losing them is otherwise an error.",
]
AddedTokens = Annotated[
    TextList[str] | None, VERBATIM, "Tokens to add to the tokenizer. Their embeddings are trained, also with LoRA."
]
LoraExport = Annotated[
    Literal["adapter", "merged"],
    normalize_choice(),
    "Whether best/ and final/ contain only the adapter, or the base model with the adapter merged in. "
    "An adapter that could not be loaded by itself is always merged.",
]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Which model is trained, and where the result is uploaded."""

    model: Annotated[ModelName, f"{MODEL_HELP} It is required."] = None
    model_kwargs: Annotated[
        dict[str, object] | None,
        "Keyword arguments for from_pretrained, such as {dtype: bfloat16, attn_implementation: sdpa}.",
    ] = None
    push_to_hub: Annotated[
        Repository, "When the run finishes, upload best/ (or else final/) to this Hub repository, as in owner/name."
    ] = None


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Which files are trained on and evaluated, and how they are read."""

    train_data: Annotated[
        DataPaths,
        "The training data: a file (such as CSV, JSONL, Parquet or text), folder, glob or Hub dataset. "
        "Several are mixed. It is required for training.",
    ] = None
    val_data: Annotated[
        DataPaths,
        "The validation data. Several datasets are evaluated separately, and can be named: news=a.csv forum=b.csv.",
    ] = None
    test_data: Annotated[DataPaths, "The test data, on which the best model is evaluated once, at the end."] = None
    val_share: Annotated[
        Ratio, "The fraction of train_data that is held out for validation when there is no val_data."
    ] = VAL_SHARE
    keep_overlap: Annotated[
        bool, "Also train on inputs that occur in the validation or test data, which inflates the metrics."
    ] = False
    train_weights: Annotated[
        MixWeights,
        "Each training dataset's share of the examples, as in 3 1 1. Default: proportional to their sizes.",
    ] = None
    encoding: Annotated[Encoding, "The encoding of the data files, such as cp1251. Default: detected."] = None
    quotes: Annotated[
        Literal["enclose", "literal"] | None,
        "Whether quotes in CSV and TSV files enclose cells, or are ordinary characters. "
        "Default: detected, and an ambiguous file is refused.",
    ] = None
    streaming: Annotated[bool, "Read and tokenize train_data during training. This needs max_steps."] = False
    shuffle_buffer: Annotated[PositiveInt, "With streaming, the number of records that are shuffled together."] = 10_000
    seed: int = 0  # Seeds the shuffling of a stream. The command line fills it in from the Trainer's `seed` option.


@dataclass(frozen=True, kw_only=True)
class LoraOptions:
    """Whether a LoRA adapter is trained in place of the whole model, and with which settings."""

    lora_rank: Annotated[PositiveInt | None, "Train a LoRA adapter of this rank instead of the whole model."] = None
    lora_alpha: Annotated[
        PositiveFloat | None, "LoRA's alpha, which scales the adapter's output. Default: twice lora_rank."
    ] = None
    lora_dropout: Annotated[Ratio, "The dropout probability on the adapter's input."] = 0.0
    lora_targets: Annotated[
        ListOf[str] | None, "The modules to adapt, by name or regular expression. Default: all linear layers."
    ] = None
    lora_args: Annotated[
        dict[str, object] | None, "Further arguments for peft's LoraConfig, such as {use_dora: true}."
    ] = None
    lora_export: LoraExport = "merged"
    quantize: Annotated[Quantization, "Load the frozen base model in 4 bits, as in QLoRA. This needs bitsandbytes."] = (
        None
    )


@dataclass(frozen=True, kw_only=True)
class TaskOptions(LoraOptions, DataOptions, ModelOptions):
    """The options that every built-in task has."""

    max_length: Annotated[PositiveInt | None, f"{MAX_LENGTH_HELP} Default 512."] = None


# The options of some built-in tasks


@dataclass(frozen=True, kw_only=True)
class TruncationOptions:
    """What happens to an example that is longer than `max_length`."""

    truncation: Annotated[
        Literal["keep_start", "keep_end"],
        normalize_choice(start="keep_start", end="keep_end"),
        "Which part of an example is kept if it is longer than max_length.",
    ] = "keep_start"


@dataclass(frozen=True, kw_only=True)
class SmoothingOptions:
    """The label smoothing of a cross-entropy loss."""

    label_smoothing: Annotated[Ratio, "The label smoothing of the loss, in training and in evaluation."] = 0.0


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """How a model generates its answers, in an evaluation and for `--predict`."""

    max_new_tokens: Annotated[
        PositiveInt | None,
        "The maximum number of tokens in a generated answer. Default: usually 256, or more for longer references.",
    ] = None
    generation_kwargs: Annotated[
        dict[str, object] | None,
        "Keyword arguments for generate(), such as {num_beams: 4}.",
    ] = None


@dataclass(frozen=True, kw_only=True)
class GeneratedEvalOptions(GenerationOptions):
    """Whether an evaluation also generates answers, and how they are scored."""

    eval_generate: Annotated[
        bool,
        "Also generate answers in each evaluation, and log their BLEU, chrF, ROUGE and exact match.",
    ] = False
    answer_pattern: Annotated[
        str | None, "A regular expression for the part of an answer that exact match compares, such as '#### (.+)'."
    ] = None


@dataclass(frozen=True, kw_only=True)
class LanguageModelOptions(GenerationOptions, TruncationOptions, TaskOptions):
    """The options of the tasks that train a causal language model."""

    lora_export: LoraExport = "adapter"
    chat_template: Annotated[
        PathOrUrl | None,
        TypeName("name or path"),
        "A Jinja file, or a model whose chat template is used. Default: the tokenizer's template.",
    ] = None
    add_tokens: AddedTokens = None
    allow_unused: AllowedUnused = None


OptionsT = TypeVar("OptionsT", bound=TaskOptions)
DATA_PARAMETERS = ("train_data", "val_data", "test_data", "val_share")


def task_function(
    options_class: type[OptionsT], defaults: TaskDefaults, positional: tuple[str, ...] = ("model", *DATA_PARAMETERS)
) -> Callable[[Callable[[OptionsT], Task]], Callable[..., Task]]:
    """Return a decorator that turns `function(options)` into a function with one parameter for each option.

    The command line makes its flags from the signature of that function, as it does for a user's task.

    Args:
        options_class: The dataclass that holds the task's options.
        defaults: The task's defaults for the Trainer's options.
        positional: The options that may also be given by position, in order. All others are keywords.
    """
    keywords = {
        field.name: inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type
        )
        for field in fields(options_class)
    }
    leading = [keywords.pop(name).replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in positional]
    signature = inspect.Signature([*leading, *keywords.values()], return_annotation=Task)

    def decorate(function: Callable[[OptionsT], Task]) -> Callable[..., Task]:
        @wraps(function)
        def call_with_options(*args: object, **kwargs: object) -> Task:
            options = options_class(**signature.bind(*args, **kwargs).arguments)
            task = function(options)
            task.defaults = defaults.choose(task.model, is_pretrained=bool(options.model))
            return task

        vars(call_with_options).update(__signature__=signature, described_defaults=defaults.describe())
        return call_with_options

    return decorate


# The set-up


class TaskBuilder(ABC, Generic[OptionsT]):
    """Builds the `Task` of a built-in task. `build` runs the steps in order, and a subclass fills them in.

    Attributes:
        model_kwargs: The arguments for `from_pretrained`. A subclass may take some out before the model is loaded.
        added_tokens: The ids of the tokens that the pretrained model has never seen.
        new_stop_tokens: The ids of the tokens that should end a generation, but did not for the pretrained model.
        context: Describes the run that the task is built for, and stores what the task saves in checkpoints.
        sources: The files or datasets that the data options name, each as a `DataSource`. `build` sets it.
        ledger: Says of each record whether it is trained on, scored or left out. `build` sets it.
    """

    peft_task_type: ClassVar[str]  # What peft calls this kind of model, such as "CAUSAL_LM".

    def __init__(self, options: OptionsT, context: TaskContext) -> None:
        from .models import hub

        self.options = options
        self.context = context
        self.model_kwargs = hub.parse_model_kwargs(options.model_kwargs)
        self.added_tokens: list[int] = []
        self.new_stop_tokens: list[int] = []

    @classmethod
    def build_from_options(cls, options: OptionsT) -> Task:
        """Build the task for the run that the command line is setting up, or for a new run if a script calls it."""
        return cls(options, TaskContext.current()).build()

    def build(self) -> Task:
        """Open the data, load the model, tokenize the data, adapt the model's layers to it, and return the task."""
        from .models import lora, source_files
        from .models.pretrained import ModelLoader
        from .models.push import PushToHub
        from .readers.source import find_named_columns
        from .text.sources import DataSources

        options = self.options

        # The files come first, so that a mistake in them is reported before a large model is loaded.
        self.columns = self.known_columns()
        paths = (options.train_data, options.val_data, options.test_data)
        self.sources = DataSources(
            paths,
            options.train_weights,
            self.columns,
            options.streaming,
            options.encoding,
            self.context.is_predict,
            find_named_columns(vars(options)),
            options.quotes,
            older_options=self._find_older_data_options(),
        )
        if not (options.keep_overlap or self.context.is_predict):
            self.sources.refuse_shared_files()
        self._record_encodings()
        self.create_readers()

        lora_settings = lora.settings_from_options(
            options.lora_rank, options.lora_alpha, options.lora_dropout, options.lora_targets, options.lora_args
        )
        self.loader = ModelLoader(self.context, options.model, self.model_kwargs, lora_settings, options.quantize)
        self.tokenizer: PreTrainedTokenizerBase = self.load_tokenizer()
        tokenizer_entries = source_files.tokenizer_entries(self.tokenizer, getattr(options, "truncation", None))
        self.model: PreTrainedModel = self.load_model()
        self.loader.source.json_entries = tokenizer_entries

        self.create_encoders()
        self._create_datasets()

        self._resize_embedding()
        self.prepare_model()
        self.model = self.loader.prepare_for_training(
            self.model, self.peft_task_type, options.lora_export, self.added_tokens, self.new_stop_tokens
        )

        task = Task(self.model, self.train, self.val, test_dataset=self.test, tokenizer=self.tokenizer, callbacks=[])
        self.complete_task(task)
        task.callbacks = [*task.callbacks, *self.ledger.callbacks]
        if options.push_to_hub:
            task.callbacks = [*task.callbacks, PushToHub(options.push_to_hub)]
        return task

    def _find_older_data_options(self) -> list[str]:
        """Return the data options whose files a run of format 1 has read. They are not refused for what it accepted."""
        names = ["train_data", "val_data", "test_data"] if self.context.began_in_format_1 else []
        return [name for name in names if self.context.has_trained_with(name, getattr(self.options, name))]

    def _create_datasets(self) -> None:
        """Tokenize the sources, decide the use of each record, and make the datasets."""
        from .text.ledger import Ledger
        from .text.token_cache import load_or_tokenize

        options, sources = self.options, self.sources
        for source in sources.all:
            self.encoder_for(source).drops_invalid_records = not source.is_strict

        context = self.context
        stored_split = context.trained_state.get("split")
        if stored_split and "digest" not in stored_split and "train_data" not in self._find_older_data_options():
            stored_split = None  # Of a run of format 1, only the names of the files tell whether the data is its own.
        self.ledger = Ledger(context, options.keep_overlap or context.is_predict, self.answer_limit(), stored_split)
        sources.enter_into(self.ledger, lambda source: load_or_tokenize(source, self.encoder_for(source)))
        if options.streaming:
            for source in sources.train.values():
                self.ledger.add_stream(source, self.encoder_for(source))
        self.train, self.val, self.test = sources.datasets(
            self.ledger, options.val_share, self.hold_out, self.make_dataset, self.stream_dataset
        )

        summary = self.ledger.describe()
        if self.train is not None:
            self.train.records_summary = summary  # The banner and the model card show it.
        if summary and self.context.is_eval and not self.context.is_predict:
            log.info(summary)

    def _record_encodings(self) -> None:
        """Record the files' encodings, so that a resume can tell a file that is decoded differently from an edited one.

        A model is marked with "older_decoding" if an older surestep trained it, which detected fewer encodings. A file
        that the older version would have decoded differently is then refused, unless the user gives `encoding`.
        """
        context = self.context
        encodings = {encoding for source in self.sources.all for encoding in source.encodings}
        if encodings:
            context.task_state["encodings"] = sorted(encodings)
        if context.inference_config.get("older_decoding"):
            context.record_for_inference("older_decoding", True)  # `--predict` then checks its input file likewise.
            if not context.is_predict and not self.options.encoding:
                for source in self.sources.all:
                    refuse_ambiguous_decoding(source.name, source.encodings)

    def _resize_embedding(self) -> None:
        """Give the embedding a row for each token that the data has or that the options have added."""
        from .models.pretrained import embedding_rows
        from .text.datasets import required_embedding_rows

        rows_for_data = required_embedding_rows(
            [self.train, self.val, self.test], self.tokenizer, embedding_rows(self.model)
        )
        rows_for_added_tokens = max(self.added_tokens) + 1 if self.added_tokens else 0
        rows_needed = max(rows_for_data, rows_for_added_tokens)
        self.added_tokens += self.loader.resize_embedding(self.model, self.tokenizer, rows_needed)

    # The steps, in the order in which `build` calls them

    @abstractmethod
    def known_columns(self) -> set[str]:
        """Return the names of the columns that the task can read. They identify the header row of a table."""

    @abstractmethod
    def create_readers(self) -> None:
        """Create a reader for each of `self.sources`. A reader picks the task's columns out of a record."""

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Return the tokenizer, with any changes that the task makes to it."""
        return self.loader.tokenizer()

    @abstractmethod
    def load_model(self) -> "PreTrainedModel":
        """Return the model, without an adapter."""

    @abstractmethod
    def create_encoders(self) -> None:
        """Create an encoder for each of `self.sources`. An encoder turns records into tokenized examples."""

    @abstractmethod
    def encoder_for(self, source: "DataSource") -> "Encoder":
        """Return the encoder of one source."""

    def answer_limit(self) -> "LengthLimit | None":
        """Return the limit on the length of the answers, if the task trains the model to write answers."""
        return None

    def hold_out(self, groups: "Groups", share: float) -> "np.ndarray":
        """Return the indices of those groups of records with equal inputs that are held out for validation."""
        from .text.splits import hold_out_stratified

        return hold_out_stratified(groups, share)

    @abstractmethod
    def make_dataset(self, account: "Account", use: str) -> Dataset:
        """Return a dataset of those records of one source that have this `use`, such as being trained on."""

    def stream_dataset(self, source: "DataSource") -> Dataset:
        """Return `source` as a training set that is tokenized while it is read."""
        from .text.datasets import TokenStream

        # The fourth argument could pack several examples into one. `list` leaves them as they are.
        options = self.options
        return TokenStream(source, self.encoder_for(source), self.ledger, list, options.shuffle_buffer, options.seed)

    def prepare_model(self) -> None:
        """Make the last changes to the model, once the data is known and before an adapter wraps it."""

    @abstractmethod
    def complete_task(self, task: Task) -> None:
        """Add the collate function, loss, metrics and callbacks. `task` already has its model, data and tokenizer."""


def column_names(names: Iterable[str | None]) -> set[str]:
    """Return the columns that the user has named in options, normalized like the column names of the data files."""
    from .readers.records import normalize_column

    return {normalize_column(name) for name in names if name}
