"""Chooses the transformers class that loads a checkpoint for a task.

`AutoModelForCausalLM` knows few image-text models, and for some of them it gives a text-only class that drops the
vision tower and has other tensor names. So a language model is loaded with the class that its checkpoint names.
"""

from collections.abc import Collection
from copy import deepcopy
from typing import TYPE_CHECKING

from ...errors import SurestepError
from ...messages import WrappedLogger
from ...storage.formats.pretrained import without_weights

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

    from .hub import AutoClass

log = WrappedLogger(__name__)

CAUSAL_LM = "AutoModelForCausalLM"
# The Auto classes that can give a model which generates text, in the order of preference.
_DECODER_CLASSES = (CAUSAL_LM, "AutoModelForImageTextToText", "AutoModelForMultimodalLM", "AutoModelForSeq2SeqLM")
_ENCODER_DECODER_CLASSES = ("AutoModelForSeq2SeqLM", "AutoModelForImageTextToText")


def get_auto_class(name: str) -> "AutoClass[PreTrainedModel]":
    import transformers

    return getattr(transformers, name)


def choose_for_causal_lm(config: "PretrainedConfig", model_name: str, adapted_modules: Collection[str]) -> str:
    """Return the name of the Auto class that loads the whole of a decoder's checkpoint.

    `adapted_modules` are the modules of a saved adapter, if there is one. An adapter that was made for the text-only
    class of an image-text model gets that class.
    """
    if CAUSAL_LM in getattr(config, "auto_map", ()):  # The repository has code of its own.
        return CAUSAL_LM
    if config.is_encoder_decoder:
        raise SurestepError(
            f"{model_name} is a {config.model_type}, which has an encoder and a decoder. Give --task seq2seq."
        )
    model_classes = _find_model_classes(config, _DECODER_CLASSES)
    if not model_classes:
        raise SurestepError(
            f"{model_name} is a {config.model_type}, which transformers cannot run as a language model."
        )
    chosen = _prefer_named_class(config, model_classes)

    if adapted_modules and chosen != CAUSAL_LM and CAUSAL_LM in model_classes:
        with without_weights():
            whole_model = model_classes[chosen](deepcopy(config))
        if all(name not in adapted_modules for name, _ in whole_model.named_modules() if "." in name):
            log.info(f"The adapter was made for {model_classes[CAUSAL_LM].__name__}, so only that part is loaded.")
            return CAUSAL_LM
    return chosen


def choose_for_seq2seq(config: "PretrainedConfig", model_name: str) -> str:
    """Return the name of the Auto class that loads an encoder-decoder's checkpoint."""
    if not config.is_encoder_decoder:
        raise SurestepError(
            f"{model_name} is a {config.model_type}, which has no encoder and decoder. Give a model such as T5 or "
            "BART, or use --task causal_lm."
        )
    model_classes = _find_model_classes(config, _ENCODER_DECODER_CLASSES)
    if not model_classes:
        return _ENCODER_DECODER_CLASSES[0]  # It loads a repository's own code, or else reports the problem.
    chosen = _prefer_named_class(config, model_classes)
    main_input = model_classes[chosen].main_input_name
    if main_input != "input_ids":
        raise SurestepError(
            f"The encoder of {model_name} reads {main_input}, and not text. Give a model such as T5 or BART."
        )
    return chosen


def _find_model_classes(config: "PretrainedConfig", auto_names: Collection[str]) -> dict[str, type["PreTrainedModel"]]:
    """Return the model class that each of these Auto classes has for `config`, if it has one."""
    mappings = {name: get_auto_class(name)._model_mapping for name in auto_names}  # type: ignore[attr-defined]
    return {name: mapping[type(config)] for name, mapping in mappings.items() if type(config) in mapping}


def _prefer_named_class(config: "PretrainedConfig", model_classes: dict[str, type["PreTrainedModel"]]) -> str:
    """Return the first Auto class whose model class the checkpoint was saved from, or else the first of all."""
    named = [
        name for name, model_class in model_classes.items() if model_class.__name__ in (config.architectures or ())
    ]
    return next(iter(named or model_classes))


def register_tagger_if_missing(config: "PretrainedConfig", model_name: str) -> None:
    """Let `AutoModelForTokenClassification` load a decoder that transformers has only a sequence classifier for.

    That is so for Gemma 3. The new class is put together as transformers' own taggers for Llama and Qwen are.
    """
    from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification
    from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification

    taggers = AutoModelForTokenClassification._model_mapping
    classifier = AutoModelForSequenceClassification._model_mapping.get(type(config), None)
    if type(config) in taggers or not classifier or GenericForSequenceClassification not in classifier.__bases__:
        return
    name = classifier.__name__.replace("Sequence", "Token")
    other_bases = [base for base in classifier.__bases__ if base is not GenericForSequenceClassification]
    # transformers reads the source of a model's module to learn what it supports, so the class counts as part of that.
    attributes = {"config_class": type(config), "__module__": classifier.__module__}
    taggers._extra_content[type(config)] = type(name, (GenericForTokenClassification, *other_bases), attributes)
    log.warning(
        f"transformers has no token classifier for a {config.model_type} such as {model_name}, so surestep supplies "
        "one. Use the trained model with --predict, since transformers alone cannot open it."
    )
