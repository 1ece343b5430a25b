"""A small GPT made from scratch, with a character vocabulary. from_pretrained opens its export like any other.

A language model's own words: its chat template, added tokens, and the tokens at which it stops.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from ...errors import SurestepError
from ...messages import WrappedLogger
from ...text_files import read_settings
from ..models import hub
from ..readers.records import RUNNING, DataWarnings
from ..readers.source import Source
from ..text.template import sources_of
from ..text.turns import Chat
from .formats import TextRecordReader, Texts

log = WrappedLogger(__name__)


_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


def add_tokens(tokenizer: Any, tokens: Sequence[Any]) -> list[int]:
    """Each is one token from now on. Those that are written like <|name|> are special: decoding can skip them."""
    from tokenizers import AddedToken

    def as_added(token: Any) -> Any:
        if not isinstance(token, str):
            return token
        return AddedToken(token, special=token.startswith("<|") and token.endswith("|>"), normalized=False)

    known = set(map(str, tokenizer.added_tokens_decoder.values()))
    tokenizer.add_tokens([as_added(token) for token in tokens if str(token) not in known])
    return tokenizer.convert_tokens_to_ids([str(token) for token in tokens])


def take_template(tokenizer: Any, source: str, model_kwargs: dict[str, Any] | None) -> list[int]:
    """From a file, or from another model, with those of its tokens that the template writes. Returns the new ones."""
    path = Path(source)
    if path.is_file():
        tokenizer.chat_template = read_settings(path)
        if "messages" not in tokenizer.chat_template or "{%" not in tokenizer.chat_template or path.suffix == ".json":
            raise SurestepError(f"chat_template is {source}, which holds no Jinja template. Give a .jinja file.")
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        except TemplateSyntaxError as error:
            raise SurestepError(f"{source} line {error.lineno}: {error.message}. Correct the template.") from None
        except Exception:  # It may want its turns in another form.
            pass
        return []
    if not path.is_dir() and (source.count("/") != 1 or path.suffix in (".jinja", ".jinja2", ".j2", ".txt")):
        raise SurestepError(
            f'chat_template is "{source[:80]}", but there is no such file. Give a .jinja file, or the folder or Hub '
            "name of a model that has the template, such as Qwen/Qwen3-0.6B."
        )
    other = hub.load_tokenizer(source, hub.for_another_model(model_kwargs))
    if not other.chat_template:
        raise SurestepError(f'chat_template is "{source}", but that model has none. Name its instruct version.')
    tokenizer.chat_template = other.chat_template
    known = set(map(str, tokenizer.added_tokens_decoder.values()))
    written = [
        each for each in other.added_tokens_decoder.values() if any(str(each) in text for text in sources_of(other))
    ]
    if new := [each for each in written if str(each).strip() and str(each) not in known]:
        log.info(f"The template of {source} brings the tokens {', '.join(map(str, new))}.")
    return add_tokens(tokenizer, new)


def stops_of(model: Any) -> list[int]:
    found = model.generation_config.eos_token_id
    return [] if found is None else [found] if isinstance(found, int) else list(found)


def stop_at(model: Any, tokenizer: Any, ends: Sequence[str]) -> list[int]:
    """Have the model stop at these tokens too. Returns those at which it did not."""
    config, stops = model.generation_config, stops_of(model)
    if new := [each for each in dict.fromkeys(tokenizer.convert_tokens_to_ids(list(ends))) if each not in stops]:
        config.eos_token_id = [*new, *stops]
        log.info(f"Answers end with {', '.join(tokenizer.convert_ids_to_tokens(new))}, so exports stop there too.")
    if not config.do_sample:  # transformers ignores these then, and refuses to save them.
        for name in _SAMPLING:
            if getattr(config, name, None) != (default := getattr(type(config)(), name, None)):
                setattr(config, name, default)
    return new


END, UNKNOWN = "<|endoftext|>", "<|unknown|>"


def characters(readers: Mapping[Source, TextRecordReader]) -> set[str]:
    """Those of the training data, and of the plain chat template if it has chats. Others will read as unknown."""
    if not readers or any(each.dataset is not None and not hasattr(each.dataset, "__len__") for each in readers):
        raise SurestepError(
            "The small GPT takes its vocabulary from a train_data that it can read whole. Give one, or --model."
        )
    found: set[str] = set()
    for record, read in ((record, read) for source, read in readers.items() for record in source):
        content = Texts([(record[1][RUNNING], True)]) if RUNNING in record[1] else read(record, DataWarnings())
        if isinstance(content, Texts):
            found.update(*(text for text, _ in content.parts))
        elif isinstance(content, Chat):
            found.update(*(f"{turn.role.capitalize()}:\n{turn.content}" for turn in content.turns))
        else:
            raise SurestepError(f"{record[0]}: input_ids are the tokens of some model. Give that as --model.")
    return found


def character_tokenizer(characters: Iterable[str]) -> Any:
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate([END, UNKNOWN, *sorted(set(characters))])}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges=[], unk_token=UNKNOWN)
    )  # With no merges: one token a character.
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END,
        pad_token=END,
        unk_token=UNKNOWN,
        model_input_names=["input_ids", "attention_mask"],
    )


def small_gpt(tokenizer: Any, layers: int, heads: int, width: int, context: int, dropout: float) -> Any:
    """transformers' Llama blocks: rotary positions, RMSNorm and a gated MLP, with as many parameters as GPT-2's."""
    from transformers import LlamaConfig, LlamaForCausalLM

    if width % (2 * heads):
        raise SurestepError(f"width is {width}, but should be a multiple of {2 * heads}: twice the {heads} heads.")
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=8 * round(width / 3),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=context,
        attention_dropout=dropout,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config)
