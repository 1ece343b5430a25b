"""Gives a model a head for labels: decides which row of the head each label has, and loads the model with it.

Three things have a say in the order of the labels. The data's own order is the default. `id2label` in `model_kwargs`
overrides it, and may also give names to labels that are numbers. A model whose head already knows the labels
overrides both, so that the trained head stays useful.

A label's exported name is its name in `id2label` of the model that the run saves. It may differ from the label as the
data writes it, for example where the data has numbers.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...errors import SurestepError
from ...messages import WrappedLogger, list_names
from ...storage.files import read_json
from ...storage.formats.pretrained import HEAD_MODULES
from .hub import AutoClass
from .pretrained import ModelLoader

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

log = WrappedLogger(__name__)


class LabelMap(NamedTuple):
    """The label of each row of a model's head.

    Attributes:
        names: For each row, the label as the data writes it.
        exported_names: For each row, the label as the model's `id2label` names it.
        aliases: Further spellings that the data may use, each with the exported name that it stands for.
    """

    names: list[str]
    exported_names: list[str]
    aliases: Mapping[str, str] = {}

    @property
    def ids_by_name(self) -> dict[str, int]:
        """The row of each spelling that the data may use."""
        by_alias = {
            alias: self.exported_names.index(name)
            for alias, name in self.aliases.items()
            if name in self.exported_names
        }
        return by_alias | {name: row for row, name in enumerate(self.names)}


# The labels in model_kwargs


def pop_label_arguments(model_kwargs: dict[str, object]) -> dict[str, object]:
    """Remove the arguments that describe the labels from `model_kwargs`, and return them."""
    return {key: model_kwargs.pop(key) for key in ("id2label", "label2id", "num_labels") if key in model_kwargs}


def apply_label_arguments(
    names: list[str], label_arguments: Mapping[str, object], may_rename: bool = False
) -> tuple[list[str], list[str]]:
    """Order and name the data's labels as `id2label`, `label2id` or `num_labels` ask.

    Returns two lists with an entry for each row of the head: the label in the data, and its name in exports.
    Labels that are numbers may get names. Others get new names only with `may_rename`, since nothing says which of the
    new names is meant for which label.
    """
    requested = _requested_labels(label_arguments)
    num_labels = label_arguments.get("num_labels")
    if requested:
        count = len(requested)
    elif isinstance(num_labels, int):
        count = num_labels
    else:
        count = len(names)

    if requested and set(names) <= set(requested):
        return requested, requested
    row_numbers = [str(row) for row in range(count)]
    if row_numbers and set(names) <= set(row_numbers):
        return row_numbers, requested or row_numbers

    # What is left to try is that id2label renames all the labels, in their sorted order.
    may_rename = may_rename or not requested or all(re.fullmatch(r"-?[\d.]+|true|false", name, re.I) for name in names)
    if count != len(names) or set(names).intersection(requested) or not may_rename:
        wanted = f"the labels {list_names(requested, 10)}" if requested else f"{count} labels"
        raise SurestepError(
            f"model_kwargs asks for {wanted}, but train_data has {len(names)}: {list_names(names, 10)}. Make them "
            "agree, or leave id2label and num_labels out."
        )
    if requested:
        renamings = [f"{name} as {new_name}" for name, new_name in zip(names, requested, strict=True)]
        log.info(f"id2label names the labels in their sorted order: {list_names(renamings, 10)}.")
    return names, requested or names


def _requested_labels(label_arguments: Mapping[str, object]) -> list[str]:
    """Return the labels that `id2label` or `label2id` give, in order. The list is empty if neither is given."""
    id2label = label_arguments.get("id2label") or {}
    label2id = label_arguments.get("label2id") or {}
    if isinstance(id2label, dict) and isinstance(label2id, dict):
        from_id2label = {str(row): str(name) for row, name in id2label.items()}
        from_label2id = {str(row): str(name) for name, row in label2id.items()}
        name_by_row = from_id2label or from_label2id
        rows = [str(row) for row in range(len(name_by_row))]
        both_agree = not from_label2id or from_label2id == name_by_row
        if both_agree and name_by_row.keys() == set(rows):
            return [name_by_row[row] for row in rows]
    raise SurestepError(
        "model_kwargs: id2label should give a name to each number from 0 on, as in {0: card, 1: refund}, and label2id "
        "say the same. Correct them, or leave them out."
    )


# Assigning the labels to the rows of the head


def has_begun(loader: ModelLoader) -> bool:
    """Return whether the run is resumed, replayed or evaluated, so that its labels were accepted when it began."""
    context = loader.context
    if context.is_eval:
        return not loader.evaluates_model_option
    return bool(context.checkpoint_state or context.previous_state)


def are_labels_known(loader: ModelLoader, names: Collection[str], label_arguments: Mapping[str, object]) -> bool:
    """Return whether the run, the model or the user's `id2label` has all of these labels, so that none is a mistake."""
    known = {
        *loader.config().id2label.values(),
        *_requested_labels(label_arguments),
        *(loader.context.inference_config.get("labels") or ()),
    }
    return has_begun(loader) or known.issuperset(names)


def build_label_map(loader: ModelLoader, names: list[str], label_arguments: Mapping[str, object]) -> LabelMap:
    """Decide which row of the head each label has, and record that in the run.

    Args:
        loader: The loader of the model that gets the head.
        names: The labels of the training sets, in their default order. Without training data, the list is empty.
        label_arguments: What `pop_label_arguments` returned.
    """
    context = loader.context
    aliases = {}
    if not names:  # The data to evaluate may then give its labels as the numbers that id2label names.
        aliases = {str(row): name for row, name in enumerate(_requested_labels(label_arguments))}

    # A trained model that is evaluated keeps the label order of its run, even if the data has only some of the labels.
    trained_names = context.inference_config.get("labels")
    trained_exported = context.inference_config.get("exported")
    if trained_names and trained_exported and set(names) <= set(trained_names):
        return LabelMap(trained_names, trained_exported, {name: name for name in trained_exported} | aliases)

    if not context.is_eval:
        names = context.persist_id_order("labels", names)
    names, exported = _fit_to_model(loader, names, label_arguments)

    # The labels must be those that the evaluated weights were trained on. This is not checked if the run stored only
    # its exported names and the user gives id2label, since those names may have come from id2label in the first place.
    must_match = not loader.evaluates_model_option and (trained_names or not label_arguments)
    if must_match and trained_exported is not None and trained_exported != exported:
        raise SurestepError(
            f"The run was trained on the labels {list_names(trained_exported, 10)}, but they are now "
            f"{list_names(exported, 10)}. Give the training data as it was, or the run's best/ as --model without a "
            "work_dir."
        )
    context.record_for_inference("labels", names)
    context.record_for_inference("exported", exported)
    return LabelMap(names, exported, aliases)


def _fit_to_model(
    loader: ModelLoader, names: list[str], label_arguments: Mapping[str, object]
) -> tuple[list[str], list[str]]:
    """Return the labels as `apply_label_arguments` does, but in the model's own order if its head knows them all."""
    model_labels = _labels_in_order(loader.config().id2label)
    if set(names) <= set(model_labels):
        names = model_labels
    exported = names
    if label_arguments:
        names, exported = apply_label_arguments(names, label_arguments, may_rename=has_begun(loader))

    if exported != model_labels and set(exported) <= set(model_labels):
        log.warning(
            f"{loader.name} gives the labels of id2label other numbers. Numbers in the data are read by "
            f"id2label, but the model keeps its own order, also when it is saved: {list_names(model_labels, 10)}."
        )
        name_in_data = dict(zip(exported, names, strict=True))
        names = [name_in_data.get(name, name) for name in model_labels]
        exported = model_labels

    context = loader.context
    if not (context.checkpoint_state or context.is_eval):
        init_from = context.config.init_from
        if init_from:
            id2label = read_json(Path(init_from, "config.json")).get("id2label", {})
            _warn_if_head_has_other_labels(init_from, _labels_in_order(id2label), exported)
        else:
            _warn_if_head_has_other_labels(loader.name, model_labels, exported)
    return names, exported


def _labels_in_order(id2label: Mapping[int | str, str]) -> list[str]:
    return [id2label[row] for row in sorted(id2label, key=int)]


def _warn_if_head_has_other_labels(source: str, old_labels: list[str], new_labels: list[str]) -> None:
    """Warn if the head in `source` has the right size, and so is loaded, although its rows mean other labels."""
    if len(old_labels) != len(new_labels):
        return
    changes = [f"{old} for {new}" for old, new in zip(old_labels, new_labels, strict=True) if old != new]
    if changes and not old_labels[0].startswith("LABEL_"):  # transformers calls unnamed labels LABEL_0 and so on.
        log.warning(
            f"The head of {source} was trained on other labels, and starts with its weights of {list_names(changes)}. "
            "Its first metrics mean little, until it has learned the new labels."
        )


# Loading the model


def load_with_head(
    loader: ModelLoader,
    auto_class: "AutoClass[PreTrainedModel]",
    labels: list[str],
    tokenizer: "PreTrainedTokenizerBase",
    **arguments: object,
) -> "PreTrainedModel":
    """Load a sequence or token classifier whose head has a row for each of `labels`.

    A trained head of another size is replaced by a new one. `arguments` go to `from_pretrained`.
    """
    if "Token" in auto_class.__name__:
        own_head, other_head = "ForTokenClassification", "ForSequenceClassification"
        other_input, other_task = "whole texts", "classification"
    else:
        own_head, other_head = "ForSequenceClassification", "ForTokenClassification"
        other_input, other_task = "single words", "token_classification"

    if loader.evaluates_model_option and _has_head(loader.config(), other_head):
        raise SurestepError(
            f"The head of {loader.name} was trained on {other_input}. Give --task {other_task}, or another model."
        )
    if loader.context.zero_stage == 3:
        # transformers cannot skip a weight of another size while it loads a model into ZeRO-3's shards.
        config = loader.config()
        if _has_head(config, own_head) and config.num_labels != len(labels):
            raise SurestepError(
                f"The head of {loader.name} has {config.num_labels} outputs, and this run needs {len(labels)}. Under "
                "ZeRO-3, transformers cannot replace it. Use ZeRO-2 or fsdp, or a model without a head."
            )

    if hasattr(loader.config(), "pad_token_id"):
        arguments["pad_token_id"] = tokenizer.pad_token_id
    model = loader.load(
        auto_class,
        HEAD_MODULES,
        id2label=dict(enumerate(labels)),
        label2id={name: row for row, name in enumerate(labels)},
        ignore_mismatched_sizes=True,
        **arguments,
    )
    # A decoder finds a text's last token by this id. An image-text model has it in the config of its language model.
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    loader.base_changes.append("the labels")
    return model


def _has_head(config: "PretrainedConfig", class_suffix: str) -> bool:
    """Return whether the model was saved from a class whose name ends with `class_suffix`."""
    return any(name.endswith(class_suffix) for name in config.architectures or ())
