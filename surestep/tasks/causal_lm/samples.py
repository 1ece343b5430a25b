"""Shows what a language model writes, so that a person can judge a run by more than its loss.

If `sample_prompts` are given, the model answers them after each evaluation. Otherwise it writes one sample when the run
ends.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ...callbacks import Callback
from ...errors import SurestepError
from ...extension import named_sets
from ...messages import WrappedLogger
from ...storage.records import ChatDefaults
from ..generate import Prompt, generate_tokens, sample_tokens
from ..text.template import ChatTemplateError
from ..text.turns import Chat, Turn
from .chat_defaults import with_defaults
from .encoder import CHAT_COUNT_KEY, PAIR_COUNT_KEY, CausalLMEncoder
from .vocabulary import stop_token_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from ...engine import Trainer

log = WrappedLogger(__name__)

_TOKENS_TO_CONTINUE = 8  # If an example has no prompt, this many of its first tokens serve as the prompt.


class ShowSample(Callback):
    """Logs a randomly sampled text of up to `max_new_tokens` tokens when the run has finished.

    While it generates, the model reads only the last `window` tokens.
    """

    def __init__(self, max_new_tokens: int, window: int) -> None:
        self.max_new_tokens = max_new_tokens
        self.window = window

    def on_train_end(self, trainer: "Trainer") -> None:
        if not trainer.finished:
            return
        tokenizer: PreTrainedTokenizerBase = trainer.tokenizer
        prompt = _first_prompt(trainer)
        stop_ids = {tokenizer.eos_token_id, *tokenizer.all_special_ids, *stop_token_ids(trainer.model)}
        with trainer.evaluating():
            tokens = sample_tokens(trainer, prompt, self.max_new_tokens, self.window, stop_ids)
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        log.info(f"A sample:\n{text}\n")
        trainer.log({"text": text}, "sample")


def _first_prompt(trainer: "Trainer") -> list[int]:
    """Return the prompt of the first validation or training example, or its start if all of it is trained on."""
    datasets = [*named_sets(trainer.val_dataset).values(), *named_sets(trainer.train_dataset).values()]
    example = next(iter(datasets[0]))
    if isinstance(example, list):  # A packed row holds several examples.
        example = example[0]
    first_trained = int(example.loss_mask.argmax())
    has_prompt = first_trained > 1  # A single untrained token is usually just the bos token.
    prompt_length = first_trained if has_prompt else _TOKENS_TO_CONTINUE
    return example.ids[:prompt_length].tolist()


class PromptSamples:
    """Answers the user's `sample_prompts`. The Trainer calls it after each evaluation, as its `sample_fn`.

    It decodes greedily, so the answers of two evaluations differ only because the weights do.

    Args:
        prompts: Texts, and records that hold a chat.
        encoder: The encoder of the training examples.
        train_counts: How many chats and how many prompts with completions the training data has. This decides whether
            a text in `prompts` is formatted as a chat, as a prompt with a separator, or not at all.
        completion_column: The name of the training data's completion column. It decides the separator after a prompt.
        max_new_tokens: The largest number of tokens in an answer.
        context_length: The largest number of tokens that the model reads.
        chat_defaults: What all training chats had in common, such as a system turn.
    """

    def __init__(
        self,
        prompts: Sequence[str | Mapping[str, object]],
        encoder: CausalLMEncoder,
        train_counts: Counter[str],
        completion_column: str,
        max_new_tokens: int,
        context_length: int,
        chat_defaults: ChatDefaults,
    ) -> None:
        if not max_new_tokens:
            raise SurestepError("sample_prompts is given, but sample_tokens is 0. Raise sample_tokens.")
        self.prompts = prompts
        self.max_new_tokens = max_new_tokens
        self.context_length = context_length
        self.prompt_ids = [
            _encode_prompt(prompt, encoder, train_counts, completion_column, chat_defaults) for prompt in prompts
        ]
        for number, ids in enumerate(self.prompt_ids, 1):
            if not 0 < len(ids) < context_length:
                raise SurestepError(
                    f"sample_prompts: prompt {number} has {len(ids)} tokens. It must have 1 to {context_length - 1}."
                )

    def __call__(self, trainer: "Trainer") -> dict[str, str]:
        tokenizer: PreTrainedTokenizerBase = trainer.tokenizer
        samples = {}
        for number, (prompt, ids) in enumerate(zip(self.prompts, self.prompt_ids, strict=True), 1):
            max_new_tokens = min(self.max_new_tokens, self.context_length - len(ids))
            (tokens,) = generate_tokens(trainer, [ids], max_new_tokens, tokenizer.eos_token_id, settings={})
            answer = tokenizer.decode(tokens)
            prompt_text = prompt if isinstance(prompt, str) else tokenizer.decode(list(ids))[-200:]
            log.info(f"Prompt {number}: {prompt_text}\nAnswer {number}: {answer}")
            samples[f"prompt_{number}"] = f"{prompt_text}\n\n{answer}"
        return samples


def _encode_prompt(
    prompt: str | Mapping[str, object],
    encoder: CausalLMEncoder,
    train_counts: Counter[str],
    completion_column: str,
    chat_defaults: ChatDefaults,
) -> Prompt:
    """Tokenize one of `sample_prompts` in the format of the training examples' prompts."""
    if isinstance(prompt, str) and not train_counts[CHAT_COUNT_KEY]:
        separator = encoder.read.separator_for(prompt, "", completion_column) if train_counts[PAIR_COUNT_KEY] else ""
        text = prompt + separator
        return tuple(encoder.add_bos(encoder.tokenize([text])[text]))

    chat = Chat([Turn("user", prompt)]) if isinstance(prompt, str) else encoder.read.read_chat("sample_prompts", prompt)
    chat = with_defaults(chat, chat_defaults)
    try:
        text = encoder.template.text(chat.turns, encoder.adapt_chat(chat), add_generation_prompt=True)
    except ChatTemplateError as error:
        raise SurestepError(f"sample_prompts: the chat template refuses {str(prompt)[:60]}: {error}") from None
    return tuple(encoder.tokenize([text])[text])
