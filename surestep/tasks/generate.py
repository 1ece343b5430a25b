"""Has a model write answers, in batches that are the same on any number of ranks."""

import inspect
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any

import torch

from ..config.types import arguments_as_meant
from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger
from .predict import batches_by_length, over_batches
from .text.datasets import with_mask

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)

Prompt = tuple[int, ...]
_OURS = {
    "max_length": "give --max_new_tokens",
    "max_new_tokens": "give --max_new_tokens",
    "num_return_sequences": "leave it out, since each prompt gets one answer",
    "return_dict_in_generate": "leave it out, since only the text is used",
    "max_time": "leave it out, since the answers would depend on the machine",
}


def _checked(given: dict[str, Any] | None) -> dict[str, Any]:
    from transformers import GenerationConfig

    settings, known = arguments_as_meant(given, ("stop_strings",)), GenerationConfig().to_dict()
    for name in settings:
        if name in _OURS:
            raise SurestepError(f"generation_kwargs has {name}: {_OURS[name]}.")
        if name not in known:
            raise SurestepError(f'generation_kwargs has "{name}", which generate() lacks.{did_you_mean(name, known)}')
    if not settings.get("do_sample") and (idle := {"temperature", "top_p", "top_k", "min_p"}.intersection(settings)):
        raise SurestepError(f"generation_kwargs has {min(idle)}, which needs do_sample: true. Add that, or drop it.")
    return settings


class TextGenerator:
    """Owns the settings for `generate`. The model's own hold too, but it samples only if the user says so."""

    def __init__(self, model: Any, tokenizer: Any, most: int, given: dict[str, Any] | None, stops: Any = None) -> None:
        """An answer has at `most` so many tokens. `stops` stand in for the model's end tokens."""
        self.tokenizer, self.most = tokenizer, most
        self.has_encoder = bool(model.config.is_encoder_decoder)
        # A decoder that takes no positions may count its padding.
        self.may_pad = self.has_encoder or "position_ids" in inspect.signature(model.forward).parameters
        stops = stops or model.generation_config.eos_token_id
        self.settings = {"do_sample": False, "eos_token_id": stops, **_checked(given)}
        stops = self.settings["eos_token_id"]
        self.stops = set(stops) if isinstance(stops, list) else {stops}
        self.forces_the_end = model.generation_config.forced_eos_token_id is not None  # As BART does at the limit.
        self.padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def _inputs(self, prompts: list[Prompt]) -> dict[str, Any]:
        if self.has_encoder:
            return with_mask(prompts, self.padding)
        # On the left, and with the row's own first token, so that a penalty for repeating finds no other one.
        gaps = [(max(map(len, prompts)) - len(prompt), prompt) for prompt in prompts]
        return {
            "input_ids": torch.tensor([prompt[:1] * gap + prompt for gap, prompt in gaps]),
            "attention_mask": torch.tensor([[0] * gap + [1] * len(prompt) for gap, prompt in gaps]),
        }

    def _generate(self, trainer: "Trainer", prompts: list[Prompt], most: int) -> list[list[int]]:
        model: Any = trainer.model
        inputs = {key: value.to(trainer.run.ranks.device) for key, value in self._inputs(prompts).items()}
        settings = {"use_cache": True, "pad_token_id": self.padding, "max_length": None, **self.settings}
        settings |= {"tokenizer": self.tokenizer} if settings.get("stop_strings") else {}
        with trainer.accelerator.autocast():
            # With a sharded model, every rank must join each forward pass.
            written = model.generate(
                **inputs, **settings, max_new_tokens=most, synced_gpus=trainer.backend.shards_model
            )
        rows = written[:, 1 if self.has_encoder else inputs["input_ids"].shape[1] :].tolist()
        return [list(takewhile(lambda token: token not in self.stops, row)) for row in rows]

    def try_out(self, trainer: "Trainer", prompt: Prompt) -> None:
        try:
            over_batches(trainer, [[0]], lambda _: self._generate(trainer, [prompt], min(2, self.most)), "generate")
        except (ValueError, TypeError, IndexError, KeyError) as error:
            reason = " ".join(str(error).split())
            raise SurestepError(f"The model cannot generate. Check generation_kwargs: {reason}") from None

    def as_text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def __call__(self, trainer: "Trainer", prompts: Sequence[Prompt]) -> list[tuple[str, bool]]:
        """Each answer, and whether it was cut off. All ranks call it together. A prompt is answered once."""
        distinct = list(dict.fromkeys(prompts))
        lengths = list(map(len, distinct))
        batches = batches_by_length(trainer, [length + self.most for length in lengths])
        if not self.may_pad:
            batches = [list(alike) for batch in batches for _, alike in groupby(batch, lengths.__getitem__)]

        def work(indices: list[int]) -> list[tuple[str, bool]]:
            written = self._generate(trainer, [distinct[index] for index in indices], self.most)
            return [(self.as_text(tokens), len(tokens) >= self.most - self.forces_the_end) for tokens in written]

        answers = {distinct[index]: each for index, each in over_batches(trainer, batches, work, "generate").items()}
        return [answers[prompt] for prompt in prompts]
