"""A model with a head for labels: which number each label has, and whether a trained head is kept."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import SurestepError
from ...messages import WrappedLogger, some
from ...storage.files import read_json
from .pretrained import ModelLoader

log = WrappedLogger(__name__)

_HEADS = ("classifier", "pre_classifier", "score", "pooler", "head", "classification_head")


def take_label_arguments(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Out of `model_kwargs`."""
    return {key: model_kwargs.pop(key) for key in ("id2label", "label2id", "num_labels") if key in model_kwargs}


def _in_order(model_kwargs: Mapping[str, Any]) -> list[str] | None:
    """The names that id2label or label2id give."""
    by_number, by_name = model_kwargs.get("id2label") or {}, model_kwargs.get("label2id") or {}
    if isinstance(by_number, dict) and isinstance(by_name, dict):
        one = {str(number): str(name) for number, name in by_number.items()}
        other = {str(number): str(name) for name, number in by_name.items()}
        given = one or other
        numbers = [str(number) for number in range(len(given))]
        if given.keys() == set(numbers) and (not other or other == given):
            return [given[number] for number in numbers] or None
    raise SurestepError(
        "model_kwargs: id2label should give a name to each number from 0 on, as in {0: card, 1: refund}, and label2id "
        "say the same. Correct them, or leave them out."
    )


def as_asked(names: list[str], model_kwargs: Mapping[str, Any], is_current: bool) -> tuple[list[str], list[str]]:
    """By number, the labels as the data has them and as the export calls them."""
    asked, count = _in_order(model_kwargs), model_kwargs.get("num_labels")
    count = len(asked) if asked else count if isinstance(count, int) else len(names)
    numbers = [str(number) for number in range(count)]
    fitting = next((each for each in (asked or [], numbers) if set(names) <= set(each)), None)
    if fitting and not is_current and fitting[: len(names)] != names:
        log.warning(
            "The release that began this run numbered its labels in sorted order, whatever model_kwargs said. The run "
            "goes on that way, and its exports now name them in that order."
        )
        fitting = asked = [*names, *(name for name in fitting if name not in names)]
    if fitting:
        return fitting, asked or fitting
    if is_current and (count != len(names) or set(names).intersection(asked or ())):
        raise SurestepError(
            f"model_kwargs asks for {f'the labels {some(asked, 10)}' if asked else f'{count} labels'}, but train_data "
            f"has {len(names)}: {some(names, 10)}. Make them agree, or leave id2label and num_labels out."
        )
    if asked:
        pairs = [f"{name} as {called}" for name, called in zip(names, asked, strict=False)]
        log.warning(f"id2label has other names than the data. In sorted order, it exports {some(pairs, 10)}.")
    return names, asked or [*names, *(f"LABEL_{number}" for number in range(len(names), count))]


def apply_label_arguments(names: list[str], model_kwargs: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    return as_asked(names, model_kwargs, True)


def _warn_of_another_head(source: str | None, trained_on: Mapping[Any, str] | None, names: list[str]) -> None:
    """A head of the same size is loaded row by row. Without `trained_on`, the labels are those of an export."""
    if trained_on is None:
        trained_on = read_json(Path(source, "config.json")).get("id2label", {}) if source else {}
    before = [trained_on[number] for number in sorted(trained_on, key=int)]
    moved = [f"{old} for {new}" for old, new in zip(before, names, strict=False) if old != new]
    if moved and len(before) == len(names) and not before[0].startswith("LABEL_"):
        log.warning(
            f"The head of {source} was trained on other labels, and starts with its row of {some(moved)}. Its "
            "first figures mean little, until it has learned the new ones."
        )


class Numbering(NamedTuple):
    """By number, the labels as the data has them and as the model calls them."""

    names: list[str]
    exported: list[str]
    others: Mapping[str, str] = {}  # Further words that the data may have, each with the model's name for it.

    @property
    def numbers(self) -> dict[str, int]:
        found = {word: self.exported.index(name) for word, name in self.others.items() if name in self.exported}
        return found | {name: number for number, name in enumerate(self.names)}


def _for_the_model(pretrained: ModelLoader, names: list[str], asked: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """A model that already knows these labels keeps its head and its numbering."""
    trained_on = pretrained.config().id2label
    known = [trained_on[number] for number in sorted(trained_on)]
    names = known if set(names) <= set(known) else names
    names, exported = as_asked(names, asked, pretrained.is_current) if asked else (names, names)
    if exported != known and set(exported) <= set(known) and pretrained.context.settle("own numbering", True, False):
        log.warning(
            f"{pretrained.name} knows the labels of id2label by other numbers. Numbers in the data are read by "
            f"id2label, but the model and its exports keep their own order: {some(known, 10)}."
        )
        in_data = dict(zip(exported, names, strict=True))
        names, exported = [in_data.get(name, name) for name in known], known
    if not (pretrained.context.stored or pretrained.context.is_eval):
        start = pretrained.context.config.init_from
        _warn_of_another_head(start or pretrained.name, None if start else trained_on, exported)
    return names, exported


def numbered(pretrained: ModelLoader, names: list[str], asked: Mapping[str, Any]) -> Numbering:
    """`names` are those of the training sets. A run's weights are read by that run's labels, whatever those are now."""
    context = pretrained.context
    then, exported_then = context.learned.get("labels"), context.learned.get("exported")
    others = {} if names else {str(number): name for number, name in enumerate(_in_order(asked) or ())}
    if then and exported_then and set(names) <= set(then):
        return Numbering(then, exported_then, {name: name for name in exported_then} | others)
    names = names if context.is_eval else context.numbered("labels", names)
    found = Numbering(*_for_the_model(pretrained, names, asked), others)
    if exported_then not in (None, found.exported) and not pretrained.is_the_result and (then or not asked):
        raise SurestepError(
            f"The run was trained on the labels {some(exported_then or [], 10)}, but they are now "
            f"{some(found.exported, 10)}. Give the training data as it was, or the run's best/ as --model without a "
            "work_dir."
        )
    context.note("labels", found.names)
    context.note("exported", found.exported)
    return found


def _has_head(config: Any, of_words: bool) -> bool:
    kind = "ForTokenClassification" if of_words else "ForSequenceClassification"
    return any(name.endswith(kind) for name in config.architectures or ())


def _refuse_another_size(pretrained: ModelLoader, of_words: bool, size: int) -> None:
    """transformers cannot leave out a weight of another size while it loads a model in ZeRO-3's shards."""
    config = pretrained.config()
    if _has_head(config, of_words) and config.num_labels != size:
        raise SurestepError(
            f"The head of {pretrained.name} has {config.num_labels} outputs, and this run needs {size}. Under ZeRO-3, "
            "transformers cannot replace it. Use ZeRO-2 or fsdp, or a model without a head."
        )


def load_with_head(pretrained: ModelLoader, loader: Any, exported: list[str], tokenizer: Any, **more: Any) -> Any:
    of_words = "Token" in loader.__name__
    if pretrained.is_the_result and _has_head(pretrained.config(), not of_words):
        raise SurestepError(
            f"The head of {pretrained.name} was trained on {'whole texts' if of_words else 'single words'}. Give "
            f"--task {'classification' if of_words else 'token_classification'}, or another model."
        )
    if pretrained.context.zero_stage == 3:
        _refuse_another_size(pretrained, of_words, len(exported))
    network = pretrained.load(
        loader,
        _HEADS,
        id2label=dict(enumerate(exported)),
        label2id={name: number for number, name in enumerate(exported)},
        ignore_mismatched_sizes=True,
        pad_token_id=tokenizer.pad_token_id,
        **more,
    )
    pretrained.base_differs.append("the labels")
    return network
