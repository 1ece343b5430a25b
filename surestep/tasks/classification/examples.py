"""A classifier of the BERT family reads only the first token, so its last block need not finish the others.

From classification's records to examples, batches and predictions.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...errors import SurestepError
from ..predict import Predictor, from_outputs
from ..readers.records import DataWarnings, Record, as_text, column_name
from ..text.datasets import Collator, padded, with_mask
from ..text.token_cache import Encoded, encodings
from .problems import Problem
from .records import LabelledTextReader

if TYPE_CHECKING:
    from ...engine import Trainer


class LabelEncoder:
    def __init__(
        self,
        tokenizer: Any,
        read: LabelledTextReader,
        problem: Problem,
        max_length: int,
        truncation: str,
        switches: int = 0,
    ) -> None:
        """`switches` is the length of the labels' lists, where those have a 0 or a 1 for each label."""
        self.tokenizer, self.read, self.problem, self.max_length = tokenizer, read, problem, max_length
        self.switches = switches
        columns = {"texts": read.texts, "label": read.label}
        self.settings = "classification", columns, problem.names, max_length, truncation, *problem.key
        self.counts: Counter[str] = Counter()
        self.findings = DataWarnings()
        self.edition = (2, problem.others) if problem.others else 2
        self.is_pair: bool | None = None
        tokenizer.truncation_side = "right" if truncation == "keep_start" else "left"

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        cells = list(map(self.read.label_cell, records))
        if self.switches not in (0, len(self.problem.names)):
            raise SurestepError(
                f"{records[0][0]}: the list has a 0 or a 1 for {self.switches} labels, but there are "
                f"{len(self.problem.names)}. Give one for each, or the labels' names."
            )
        labels = [self.problem.read(*cell, bool(self.switches)) for cell in cells]
        found, _ = self.tokens(records, [self.read.texts_of(record, self.findings) for record in records])
        return [
            self.problem.labelled(each.ids, each.type_ids, label) for each, label in zip(found, labels, strict=True)
        ]

    def tokens(self, records: Sequence[Record], texts: list[tuple[str, ...]]) -> tuple[list[Any], list[str]]:
        """Each record's encoding, and the places of those that were cut."""
        for (place, _), parts in zip(records, texts, strict=True):
            self.is_pair = len(parts) == 2 if self.is_pair is None else self.is_pair
            if self.is_pair != (len(parts) == 2):
                raise SurestepError(f"{place}: single texts and pairs are mixed. Give every record the same columns.")
        inputs = texts if self.is_pair else [text for (text,) in texts]
        backend, most = self.tokenizer.backend_tokenizer, self.max_length
        found = encodings(backend, inputs, True, max_length=most, direction=self.tokenizer.truncation_side)
        full = [index for index, each in enumerate(found) if len(each) >= most]
        whole = encodings(backend, [inputs[index] for index in full], True)
        cut = [records[index][0] for index, each in zip(full, whole, strict=True) if len(each) > most]
        self.counts.update({"examples": len(found), "tokens": sum(map(len, found)), f"cut to {most} tokens": len(cut)})
        return found, cut


class LabelCollator(Collator):
    def __init__(self, tokenizer: Any, problem: Problem, reason: str) -> None:
        self.padding, self.with_types = tokenizer.pad_token_id, "token_type_ids" in tokenizer.model_input_names
        self.inputs, self.targets, self.shown = problem.inputs, problem.targets, problem.shown
        self.task_in_words = problem.in_words() + (f", since {reason}; `problem` overrides that" if reason else "")

    def __call__(self, examples: list[Encoded]) -> dict[str, Any]:
        inputs = list(map(self.inputs, examples))
        batch = with_mask([each.ids for each in inputs], self.padding)
        batch["labels"] = torch.from_numpy(self.targets(examples))
        if self.with_types:
            batch["token_type_ids"] = padded([each.loss_mask for each in inputs], 0)
        return batch

    def describe(self, example: Encoded, tokenizer: Any) -> str:
        text = tokenizer.decode(list(self.inputs(example).ids), clean_up_tokenization_spaces=False)
        return f"{text} ⟦{self.shown(self.targets([example])[0])}⟧"


class LabelPredictor(Predictor):
    def __init__(self, known: Collection[str], encoder: LabelEncoder, trained_sizes: set[int]) -> None:
        """`trained_sizes` are the numbers of texts that the training sets have in a record."""
        super().__init__(known)
        self.encoder, self.trained_sizes = encoder, trained_sizes

    def _texts(self, record: Record) -> tuple[str, ...]:
        (place, values), read = record, self.encoder.read
        columns = read.text_columns(record, read.label and column_name(read.label))
        if self.trained_sizes and len(columns) not in self.trained_sizes:
            kinds = ("a pair", "single texts") if len(columns) == 2 else ("a single text", "pairs")
            raise SurestepError(f"{place} has {kinds[0]}, but train_data has {kinds[1]}. Give both the same columns.")
        return tuple(as_text(place, column, values[column]) for column in columns)

    def look_at(self, record: Record) -> None:
        self._texts(record)

    def __call__(self, trainer: "Trainer", records: Sequence[Record]) -> list[dict[str, Any]]:
        problem = self.encoder.problem
        found, cut = self.encoder.tokens(records, list(map(self._texts, records)))
        for place in cut:
            self.findings.note(place, f"texts are cut to max_length {self.encoder.max_length}.")
        examples = [problem.labelled(each.ids, each.type_ids, None) for each in found]
        results = from_outputs(trainer, examples, list(map(len, found)), problem.predictions)
        return [results[index] for index in range(len(records))]


# By model type: where the blocks are, and the module in a block from which on no token sees another.
AFTER_ATTENTION = {
    **dict.fromkeys(
        ("bert", "roberta", "xlm-roberta", "camembert", "electra", "deberta-v2"), ("encoder.layer", "attention.output")
    ),
    "mpnet": ("encoder.layer", "attention.LayerNorm"),
    "distilbert": ("transformer.layer", "sa_layer_norm"),
}


def _first_token(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(states[:, :1] for states in arguments)


def finish_first_token_only(classifier: Any) -> None:
    """Saves up to three quarters of one block. Logits and gradients stay as they are; any other model is left alone."""
    config = classifier.config
    # A repository's own code may pool otherwise under the same model type.
    if config.model_type not in AFTER_ATTENTION or not type(classifier).__module__.startswith("transformers.models."):
        return
    path, module = AFTER_ATTENTION[config.model_type]
    blocks = classifier.base_model.get_submodule(path)
    # These need whole rows. DeBERTa may have a convolution after its first block.
    if len(blocks) > 1 and not (config.output_hidden_states or config.chunk_size_feed_forward):
        blocks[-1].get_submodule(module).register_forward_pre_hook(_first_token)
