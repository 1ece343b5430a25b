"""Tiny checkpoints with random weights, for every architecture that transformers maps to one of surestep's tasks.

`save_tiny` starts from an architecture's default config and shrinks it by the names of its fields, through all its
sub-configs. tiny_overrides.json has what single configs need beyond that, by model type. The checkpoint is written by
plain `save_pretrained`, so it has the tensor names of a checkpoint on the Hub. Nothing here imports surestep.
"""

import copy
import dataclasses
import json
import re
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.models.auto import modeling_auto

TASKS = ("causal_lm", "seq2seq", "classification", "token_classification")
LABELS = {"classification": ["bad", "fair", "good"], "token_classification": ["O", "B-PER", "I-PER"]}
MAX_PARAMETERS = 20_000_000
OVERRIDES = json.loads(Path(__file__).with_name("tiny_overrides.json").read_text())

# These image-text types have an encoder and a decoder.
IMAGE_TEXT_SEQ2SEQ = {"florence2", "pix2struct", "pp_formulanet", "t5gemma2", "udop", "vision-encoder-decoder"}

# The tokenizer has 100 tokens. The rest of the vocabulary is for the ids of images, audio and the like.
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
TOKENS = [*SPECIAL_TOKENS, "Ġ", "Ċ", *string.printable[:94]]
VOCABULARY = 136
TOKEN_IDS = {"bos": 0, "cls": 0, "pad": 1, "eos": 2, "sep": 2, "unk": 3, "decoder_start": 0}

# A config's field gets the size of the first pattern that matches its whole name, unless it is smaller already.
SIZES = {
    r"(src_|tgt_|decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"(moe|shared|share)_.*(intermediate_size|hidden_size|dim)|expert_ffn_hidden_size": 16,
    r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": 48,
    r"qk_(nope|rope)_head_dim|rotary_dim|hidden_size_per_layer_input": 8,
    r".*head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size|query_pre_attn_scalar": 16,
    r".*hidden_(size|dim)(_global)?|d_model|n_embd|dim|(.*_)?emb(ed|edding)?_(dim|size)|word_embed_proj_dim": 32,
    r"(projection|output|projector_input|projector_output)_dim|lru_width|(base|latent|output)_channels": 32,
    r".*_rank|.*_lowrank|.*state_size|mamba_d_state|codebook_(size|dim)|num_embeddings": 16,
    r".*_vocab_size|ngram_vocab_size_base": VOCABULARY,
    r"(.*_)?(heads|n_head)|num_query_groups": 2,
    r"(.*_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    # The windows are shorter than the texts that are tried, so that they have an effect.
    r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window(_size)?": 16,
    r"(mamba_)?chunk_size": 16,
    r"(.*_)?(layers|n_layer)|depth|num_blocks": 2,
}
RANDOMNESS = re.compile(r".*(dropout|drop_?path|layerdrop|pdrop|jitter|drop_rate).*")
INITIALIZERS = ("initializer_range", "init_std")
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer")
MAX_LAYERS = 4


class TooLargeError(ValueError):
    """The shrunken config still describes a model that is too large to build."""


def architectures(task: str) -> list[str]:
    """Return the model types that transformers has for a task, sorted."""
    return sorted(_class_names(task))


def model_class(model_type: str, task: str) -> type[PreTrainedModel]:
    """Return the class that a checkpoint of this type has on the Hub, when it is meant for this task."""
    name = _class_names(task)[model_type]
    return getattr(transformers, name if isinstance(name, str) else name[0])


def is_image_text(model_type: str) -> bool:
    """Tell whether checkpoints of this type take images as well as text."""
    return model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def save_tiny(
    model_type: str, task: str, folder: Path, dtype: torch.dtype = torch.float32, **config_overrides: object
) -> Path:
    """Write a tiny checkpoint and its tokenizer to `folder`, and return that. Equal arguments give equal weights.

    Args:
        model_type: One of `architectures(task)`.
        task: One of `TASKS`. A classifier or a tagger has a head for `LABELS[task]`.
        folder: Where to write.
        dtype: The type of the saved weights.
        config_overrides: Values for the config. A dictionary for a sub-config, as in `text_config={"head_dim": 8}`,
            changes only the fields that it names.

    Raises:
        TooLargeError: The model would have more than `MAX_PARAMETERS`.
    """
    architecture = model_class(model_type, task)
    config = tiny_config(model_type, task, **config_overrides)
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in architecture(copy.deepcopy(config)).parameters())
    if count > MAX_PARAMETERS:
        raise TooLargeError(f"it still has {count:,} parameters")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = architecture(config)
        _fill_zero_matrices(model)
    model.to(dtype).save_pretrained(folder)
    tiny_tokenizer(model_type, task).save_pretrained(folder)
    return Path(folder)


def tiny_config(model_type: str, task: str, **config_overrides: object) -> PreTrainedConfig:
    """Return the config of the checkpoint that `save_tiny` writes."""
    config_class = model_class(model_type, task).config_class
    if config_class.model_type != model_type and model_type in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[model_type]
    settings = {}
    if task in LABELS:
        settings["id2label"] = dict(enumerate(LABELS[task]))
        settings["label2id"] = {label: number for number, label in enumerate(LABELS[task])}
    if task == "causal_lm" and "is_decoder" in _field_defaults(config_class):
        settings["is_decoder"] = True
    settings = _merge(settings, OVERRIDES.get(f"{model_type} as {task}", {}))
    return _shrink(config_class(), _merge(settings, config_overrides))


def tiny_tokenizer(model_type: str, task: str) -> PreTrainedTokenizerFast:
    """Return a tokenizer with a token for each character. It adds the special tokens that are usual in the task."""
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(TOKENS)}, [], unk_token="<unk>"))
    add_prefix_space = task == "token_classification"  # A tagger's tokenizer has to take a list of words.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()
    template = {"causal_lm": "<s> $A", "seq2seq": "$A </s>"}.get(task, "<s> $A </s>")
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 2)])
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        add_prefix_space=add_prefix_space,
        # XLNet classifies from the last position, so its own tokenizer pads on the left.
        padding_side="left" if model_type == "xlnet" else "right",
    )


def _class_names(task: str) -> dict[str, str]:
    if task == "classification":
        return dict(modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES)
    if task == "token_classification":
        return dict(modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES)
    generators = {
        **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    with_encoder = {model_type: name for model_type, name in generators.items() if _has_encoder(model_type)}
    if task == "seq2seq":
        return with_encoder
    if task == "causal_lm":
        decoders_only = {model_type: name for model_type, name in generators.items() if model_type not in with_encoder}
        return {**modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **decoders_only}
    raise ValueError(f"{task} is not one of {', '.join(TASKS)}")


def _has_encoder(model_type: str) -> bool:
    if is_image_text(model_type):
        return model_type in IMAGE_TEXT_SEQ2SEQ
    # The seq2seq mapping also holds audio models, which are a decoder with a tower.
    return "text_config" not in CONFIG_MAPPING[model_type].sub_configs


def _fill_zero_matrices(model: PreTrainedModel) -> None:
    """Give random values to matrices that start as zeros, such as routers, which would hide what lies behind them."""
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.is_floating_point() and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)


# Shrinking a config


def _shrink(config: PreTrainedConfig, overrides: dict) -> PreTrainedConfig:
    """Build a config of the same class with small sizes. `overrides` win over those in tiny_overrides.json."""
    overrides = _merge(OVERRIDES.get(config.model_type, {}), overrides)
    overrides = {config.attribute_map.get(name, name): value for name, value in overrides.items()}
    settings = {name: _shrink_value(name, value) for name, value in _given_fields(config).items()}
    settings |= _choose_layers(config, overrides)
    settings |= _choose_token_ids(config)
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig) and isinstance(overrides.get(name, {}), dict):
            settings[name] = _shrink(value, overrides.pop(name, {}))
    if settings.get("num_key_value_heads") and _has_grouped_queries(config):
        settings["num_key_value_heads"] = 1
    if "classifier_dropout" in _field_defaults(type(config)) or "id2label" in overrides:
        settings["classifier_dropout"] = 0.0  # Many heads drop a tenth if the config does not say otherwise.
    for name, value in overrides.items():
        # This is a sub-config that the default config leaves out.
        if isinstance(value, dict) and "model_type" in value:
            fields = {field: given for field, given in value.items() if field != "model_type"}
            overrides[name] = _shrink(CONFIG_MAPPING[value["model_type"]](), fields)
    return type(config)(**_merge(settings, overrides))


def _field_defaults(config_class: type[PreTrainedConfig]) -> dict[str, object]:
    return {field.name: field.default for field in dataclasses.fields(config_class)}


def _given_fields(config: PreTrainedConfig) -> dict[str, object]:
    """Return a config's fields, but for those that it derives from the others, which have to be derived again."""
    plain = vars(type(config)())
    values = {name: value for name, value in vars(config).items() if not isinstance(value, PreTrainedConfig)}
    return {
        name: copy.deepcopy(values[name])
        for name, default in _field_defaults(type(config)).items()
        if name in values and (default is not None or values[name] != plain.get(name))
    }


def _has_grouped_queries(config: PreTrainedConfig) -> bool:
    values = vars(config)
    query_heads = values.get("num_attention_heads")
    return isinstance(query_heads, int) and values["num_key_value_heads"] < query_heads


def _shrink_value(name: str, value: object) -> object:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if RANDOMNESS.fullmatch(name):
        return type(value)(0)
    if name in INITIALIZERS:
        return 0.1
    for pattern, size in SIZES.items():
        if isinstance(value, int) and re.fullmatch(pattern, name):
            return size if size == VOCABULARY else min(value, size)
    return value


def _choose_layers(config: PreTrainedConfig, overrides: dict) -> dict[str, object]:
    """Cut the lists that have an entry for each layer down to a few layers, among which is one of each kind."""
    values = vars(config)
    count_name = next((name for name in LAYER_COUNTS if isinstance(values.get(name), int)), None)
    if count_name is None or values[count_name] <= 2:
        return {}
    lists = {
        name: values[name]
        for name in _field_defaults(type(config))
        if isinstance(values.get(name), list | tuple) and len(values[name]) == values[count_name]
    }
    if not lists:
        return {}
    first_of_kind: dict[str, int] = {}
    for layer in range(values[count_name]):
        kind = [entries[layer] for entries in lists.values() if len(set(map(str, entries))) <= MAX_LAYERS]
        first_of_kind.setdefault(str(kind), layer)
    layers = list(first_of_kind.values())[:MAX_LAYERS]
    count = overrides.get(count_name, max(2, len(layers)))
    layers = [layers[position % len(layers)] for position in range(count)]
    return {count_name: count} | {name: [entries[layer] for layer in layers] for name, entries in lists.items()}


def _choose_token_ids(config: PreTrainedConfig) -> dict[str, int]:
    """Give the usual special tokens the tokenizer's ids, and each other one an id that no text produces."""
    ids = {}
    next_free = len(TOKENS)
    for name in _field_defaults(type(config)):
        match = re.fullmatch(r"(.+?)(_token_id|_token_index|_index|_id)", name)
        if match and match[1] in TOKEN_IDS:
            ids[name] = TOKEN_IDS[match[1]]
        elif match and match[2] != "_index" and type(vars(config).get(name)) is int:
            ids[name] = next_free
            next_free += 1
    return ids


def _merge(base: dict, changes: dict) -> dict:
    """Return `base` with `changes`, going into the dictionaries that both have."""
    merged = copy.deepcopy(base)
    for name, value in changes.items():
        if isinstance(value, dict) and isinstance(merged.get(name), dict) and name not in ("id2label", "label2id"):
            value = _merge(merged[name], value)
        merged[name] = copy.deepcopy(value)
    return merged
