"""A classifier of the BERT family reads only the first token, so its last block need not finish the others."""

from typing import Any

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
