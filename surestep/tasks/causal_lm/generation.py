"""Shows what a language model writes: after each eval for `sample_prompts`, and else when its run is over."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...callbacks import Callback
from ...data.datasets import named_sets
from ...errors import SurestepError
from ...messages import WrappedLogger
from ..text.template import TemplateRefuses
from ..text.turns import Chat, Turn
from .encoder import CHATS, PAIRS, LanguageEncoder
from .vocabulary import stops_of

if TYPE_CHECKING:
    from ...engine import Trainer

log = WrappedLogger(__name__)


class ShowSample(Callback):
    def __init__(self, tokens: int, context: int) -> None:
        self.tokens, self.context = tokens, context

    def on_train_end(self, trainer: "Trainer") -> None:
        if not trainer.finished:
            return
        # The prompt of the first validation example, or its first few tokens if all of it is trained on.
        sets = [*named_sets(trainer.val_dataset).values(), *named_sets(trainer.train_dataset).values()]
        example = next(iter(sets[0]))
        example = example[0] if isinstance(example, list) else example
        tokens = example.ids[: int(example.marks.argmax()) if example.marks.argmax() > 1 else 8].tolist()
        ends = {trainer.tokenizer.eos_token_id, *trainer.tokenizer.all_special_ids, *stops_of(trainer.model)}
        # A plain loop, not generate(): the window slides past a short context, and a sharded model needs every
        # rank in every forward pass, so all follow rank 0's draw.
        with trainer.evaluating(), torch.compiler.set_stance("force_eager"):
            for _ in range(self.tokens):
                window = torch.tensor([tokens[-self.context :]], device=trainer.accelerator.device)
                logits = trainer.backend.for_eval(input_ids=window, use_cache=False).logits[0, -1].float()
                likely = logits.nan_to_num().topk(min(40, len(logits)))
                drawn = int(likely.indices[torch.multinomial((likely.values / 0.8).softmax(-1), 1)])
                tokens.append(trainer.run.ranks.gather(drawn)[0])
                if tokens[-1] in ends:
                    break
        text = trainer.tokenizer.decode(tokens, skip_special_tokens=True)
        log.info(f"A sample:\n{text}\n")
        trainer.log({"text": text}, "sample")


def _prompt_text(prompt: str | dict[str, Any], encoder: LanguageEncoder, counts: Counter[str], column: str) -> str:
    """As the training examples begin. A mapping is a record with a chat."""
    if isinstance(prompt, str) and not counts[CHATS]:
        return prompt + (encoder.read.between(prompt, "", column) if counts[PAIRS] else "")
    chat = Chat([Turn("user", prompt)]) if isinstance(prompt, str) else encoder.read.chat("sample_prompts", prompt)
    try:
        return encoder.template.text(chat.turns, encoder.understood(chat), True)
    except TemplateRefuses as error:
        raise SurestepError(f"sample_prompts: the chat template refuses {str(prompt)[:60]}: {error}") from None


class AnswerPrompts:
    """A `sample_fn`. It always takes the likeliest token, so that two evals differ only by their weights."""

    def __init__(
        self,
        prompts: Sequence[Any],
        encoder: LanguageEncoder,
        counts: Counter[str],
        column: str,
        tokens: int,
        room: int,
    ) -> None:
        """`column` is that of the data's completions, and `room` the most tokens that the model reads."""
        if not tokens:
            raise SurestepError("sample_prompts is given, but sample_tokens is 0. Raise it.")
        self.prompts, self.tokens, self.room = prompts, tokens, room
        texts = [_prompt_text(prompt, encoder, counts, column) for prompt in prompts]
        found = encoder.tokens(texts)
        self.ids = [
            found[text] if counts[CHATS] or not isinstance(prompt, str) else encoder.started(found[text])
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        for number, ids in enumerate(self.ids, 1):
            if not 0 < len(ids) < room:
                raise SurestepError(f"sample_prompts: prompt {number} has {len(ids)} tokens. Give 1 to {room - 1}.")

    def __call__(self, trainer: "Trainer") -> dict[str, str]:
        model: Any = trainer.model
        samples = {}
        for number, (prompt, ids) in enumerate(zip(self.prompts, self.ids, strict=True), 1):
            inputs = torch.tensor([ids], device=trainer.accelerator.device)
            with trainer.accelerator.autocast(), torch.compiler.set_stance("force_eager"):
                (written,) = model.generate(
                    input_ids=inputs,
                    attention_mask=torch.ones_like(inputs),
                    max_new_tokens=min(self.tokens, self.room - len(ids)),
                    do_sample=False,
                    use_cache=True,
                    pad_token_id=trainer.tokenizer.eos_token_id,
                    synced_gpus=trainer.backend.shards_model,  # Every rank must join each forward pass.
                )
            answer = trainer.tokenizer.decode(written[len(ids) :])
            shown = prompt if isinstance(prompt, str) else trainer.tokenizer.decode(ids)[-200:]
            log.info(f"Prompt {number}: {shown}\nAnswer {number}: {answer}")
            samples[f"prompt_{number}"] = f"{shown}\n\n{answer}"
        return samples
