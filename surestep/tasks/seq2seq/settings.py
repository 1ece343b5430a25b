"""What an encoder-decoder must be told besides its weights, and how an export keeps that."""

from typing import Any

from ...errors import SurestepError, did_you_mean
from ...messages import WrappedLogger, some
from ..generate import TextGenerator
from ..models.pretrained import ModelLoader

log = WrappedLogger(__name__)


def check_architecture(pretrained: ModelLoader) -> None:
    config = pretrained.config()
    if not config.is_encoder_decoder:
        raise SurestepError(
            f"{pretrained.name} is a {config.model_type}, which has no encoder and decoder. Give a model such as T5 or "
            "BART, or use --task causal_lm."
        )
    if hasattr(config, "router_aux_loss_coef"):
        log.warning("The loss is the targets' cross-entropy. The loss that balances the experts is not trained.")


def kept_by_export(tokenizer: Any, name: str, given: str | None) -> str | None:
    """The given value, or else the model's own. The tokenizer's config holds it, since every export has that."""
    if given is not None:
        tokenizer.init_kwargs[name] = given
    elif own := tokenizer.init_kwargs.get(name):
        log.info(f"The model was trained with the {name.replace('_', ' ')} {own!r}, which is used here too.")
    return tokenizer.init_kwargs.get(name)


def set_languages(tokenizer: Any, model: Any, source: str | None, target: str | None) -> tuple[str, ...]:
    """mBART and NLLB have a token for each language, and would take any text for English."""
    if not hasattr(tokenizer, "set_tgt_lang_special_tokens"):
        if source or target:
            raise SurestepError("This model has no tokens for languages. Drop source_lang and target_lang.")
        return ()
    codes = [token for token in tokenizer.get_added_vocab() if "_" in token]
    for option, given in (("source_lang", source), ("target_lang", target)):
        if (code := kept_by_export(tokenizer, option, given)) not in codes:
            raise SurestepError(
                f"{option} is {code or 'not given'}, but this model needs one of {some(codes, 5)}."
                f"{did_you_mean(code or '', codes)}"
            )
        setattr(tokenizer, "src_lang" if option == "source_lang" else "tgt_lang", code)
    tokenizer.init_kwargs |= {"src_lang": tokenizer.src_lang, "tgt_lang": tokenizer.tgt_lang}
    token = tokenizer.convert_tokens_to_ids(tokenizer.tgt_lang)
    comes_first = tokenizer(text_target="").input_ids[0] == token
    setattr(model.generation_config, "forced_bos_token_id" if comes_first else "decoder_start_token_id", token)
    return tokenizer.src_lang, tokenizer.tgt_lang


def export_with(model: Any, writer: TextGenerator) -> None:
    """So that an export's `generate` writes what eval has scored. By itself it would stop after 20 tokens."""
    config = model.generation_config
    for name, value in {
        **writer.settings,
        "max_new_tokens": writer.most,
        "max_length": type(config)().max_length,
    }.items():
        setattr(config, name, value)
    if (config.num_beams or 1) == 1:  # transformers refuses to save these without beams.
        config.length_penalty, config.early_stopping = type(config)().length_penalty, type(config)().early_stopping
    config._from_model_config = False
