"""An encoder-decoder's batches."""

from typing import Any

import torch

from ...data.batches import IGNORED
from ...errors import SurestepError
from ...loop.chunked.caller import PLACES
from ..inference.generated_eval import with_questions
from ..text.collator import Collator, padded, with_mask
from ..text.token_store import Encoded
from .examples import sides


def _start_token(model: Any) -> int | None:
    """With which the decoder begins. None for mBART, which begins with its target's last token."""
    if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.config.decoder_start_token_id
    one, other = model.prepare_decoder_input_ids_from_labels(labels=torch.tensor([[5, 6, 7], [5, 6, 8]])).tolist()
    if one[1:] != [5, 6] or (one != other and one[0] != 7):
        raise SurestepError(f"{type(model).__name__} shifts its labels in a way of its own. Write a task for it.")
    return one[0] if one == other else None


class PairCollator(Collator):
    """The model is given no labels, or it would compute the loss too, and in 16 bits under ZeRO."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.padding, self.start = tokenizer.pad_token_id, _start_token(model)

    def _batch(self, examples: list[Encoded]) -> dict[str, Any]:
        sources, targets = zip(*map(sides, examples), strict=True)
        shifted = [[target[-1] if self.start is None else self.start, *target[:-1]] for target in targets]
        of_decoder = {"decoder_input_ids": padded(shifted, self.padding), "shift_labels": padded(targets, IGNORED)}
        labelled = (of_decoder["shift_labels"].flatten() != IGNORED).nonzero()[:, 0]
        return with_mask(sources, self.padding) | of_decoder | {PLACES: labelled, "use_cache": False}

    def __call__(self, examples: list[Encoded]) -> dict[str, Any]:
        return with_questions(examples, self._batch)

    def describe(self, example: Encoded, tokenizer: Any) -> str:
        source, target = (tokenizer.decode(list(each), clean_up_tokenization_spaces=False) for each in sides(example))
        return f"{source} ⟦{target}⟧"
