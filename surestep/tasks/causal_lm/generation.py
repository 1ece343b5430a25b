"""Shows what a language model writes when its run is over."""

from typing import TYPE_CHECKING

import torch

from ...callbacks import Callback
from ...data.datasets import named_sets
from ...messages import WrappedLogger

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
        sets = [*named_sets(trainer.val_dataset).values(), trainer.train_dataset]
        example = next(iter(sets[0]))
        example = example[0] if isinstance(example, list) else example
        tokens = example.ids[: int(example.marks.argmax()) if example.marks.argmax() > 1 else 8].tolist()
        ends = {trainer.tokenizer.eos_token_id, *trainer.tokenizer.all_special_ids}
        # A plain loop, not generate(): the window slides past a short context, and ZeRO-3 needs every rank in
        # every forward pass, so all follow rank 0's draw.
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
