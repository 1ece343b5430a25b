"""Changes which tokens a language model knows: its chat template, added tokens, and the tokens at which it stops."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from ...errors import SurestepError
from ...messages import WrappedLogger
from ...text_files import read_settings
from ..models import hub
from ..text.template import template_sources

if TYPE_CHECKING:
    from tokenizers import AddedToken
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

log = WrappedLogger(__name__)

_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")
_SAMPLING_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


def add_tokens(tokenizer: "PreTrainedTokenizerBase", tokens: "Sequence[str | AddedToken]") -> list[int]:
    """Make each of `tokens` a single token, and return their ids.

    A text that is written like <|name|> becomes a special token, which decoding can skip.
    """
    from tokenizers import AddedToken

    existing = _added_token_texts(tokenizer)
    new_tokens = []
    for token in tokens:
        if str(token) in existing:
            continue
        if isinstance(token, str):
            token = AddedToken(token, special=token.startswith("<|") and token.endswith("|>"), normalized=False)
        new_tokens.append(token)
    tokenizer.add_tokens(new_tokens)
    return tokenizer.convert_tokens_to_ids([str(token) for token in tokens])


def _added_token_texts(tokenizer: "PreTrainedTokenizerBase") -> set[str]:
    return {str(token) for token in tokenizer.added_tokens_decoder.values()}


def set_chat_template(
    tokenizer: "PreTrainedTokenizerBase", source: str, model_kwargs: Mapping[str, object]
) -> list[int]:
    """Give `tokenizer` the chat template in a Jinja file, or that of another model.

    Another model's template may write tokens that only that model's tokenizer has. They are added to `tokenizer`, and
    their ids are returned.
    """
    path = Path(source)
    if path.is_file():
        _load_template_file(tokenizer, source)
        return []
    may_be_hub_name = source.count("/") == 1 and path.suffix not in _TEMPLATE_SUFFIXES
    if not (path.is_dir() or may_be_hub_name):
        raise SurestepError(
            f'chat_template is "{source[:80]}", but there is no such file. Give a .jinja file, or the folder or Hub '
            "name of a model that has the template, such as Qwen/Qwen3-0.6B."
        )
    return _copy_template(tokenizer, source, model_kwargs)


def _load_template_file(tokenizer: "PreTrainedTokenizerBase", file: str) -> None:
    template = read_settings(Path(file))
    if "messages" not in template or "{%" not in template or Path(file).suffix == ".json":
        raise SurestepError(f"chat_template is {file}, which holds no Jinja template. Give a .jinja file.")
    tokenizer.chat_template = template
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise SurestepError(f"{file} line {error.lineno}: {error.message}. Correct the template.") from None
    except Exception:  # Only the syntax is checked here. A valid template may expect messages in another form.
        pass


def _copy_template(
    tokenizer: "PreTrainedTokenizerBase", model_name: str, model_kwargs: Mapping[str, object]
) -> list[int]:
    other_tokenizer = hub.load_tokenizer(model_name, hub.arguments_for_other_repository(model_kwargs))
    if not other_tokenizer.chat_template:
        raise SurestepError(
            f'chat_template is "{model_name}", but that model has no chat template. Give its instruct version instead.'
        )
    tokenizer.chat_template = other_tokenizer.chat_template

    existing = _added_token_texts(tokenizer)
    templates = template_sources(other_tokenizer)
    new_tokens = []
    for token in other_tokenizer.added_tokens_decoder.values():
        text = str(token)
        if text.strip() and text not in existing and any(text in template for template in templates):
            new_tokens.append(token)
    if new_tokens:
        log.info(f"The chat template of {model_name} adds the tokens {', '.join(map(str, new_tokens))}.")
    return add_tokens(tokenizer, new_tokens)


def stop_token_ids(model: "PreTrainedModel") -> list[int]:
    """Return the ids of the tokens at which the model's `generate` stops."""
    eos_token_id = model.generation_config.eos_token_id
    if eos_token_id is None:
        return []
    return [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id)


def add_stop_tokens(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", tokens: list[str]) -> list[int]:
    """Have the model also stop at `tokens`. Return the ids of those at which it did not stop before."""
    old_ids = stop_token_ids(model)
    ids = dict.fromkeys(tokenizer.convert_tokens_to_ids(tokens))
    new_ids = [token_id for token_id in ids if token_id not in old_ids]
    if new_ids:
        model.generation_config.eos_token_id = [*new_ids, *old_ids]
        log.info(
            f"Answers end with {', '.join(tokenizer.convert_ids_to_tokens(new_ids))}, so exported models stop "
            "generating there too."
        )
    return new_ids


def reset_unused_sampling_settings(model: "PreTrainedModel") -> None:
    """Drop the sampling settings of a model that does not sample. transformers would refuse to save them."""
    config = model.generation_config
    if config.do_sample:
        return
    defaults = type(config)()
    for name in _SAMPLING_SETTINGS:
        default = getattr(defaults, name, None)
        if getattr(config, name, None) != default:
            setattr(config, name, default)
