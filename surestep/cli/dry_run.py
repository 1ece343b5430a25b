"""`--dry_run`: shows what a run would train on, and trains nothing."""

import json
from collections.abc import Mapping
from itertools import islice
from typing import Any

from ..data.batches import IGNORED
from ..data.datasets import named_sets
from ..data.devices import map_tensors
from ..data.stream import is_stream
from ..engine import Trainer
from ..errors import SurestepError
from ..loop.banner import banner
from ..messages import WrappedLogger
from ..tasks.text.collator import Collator, with_brackets

log = WrappedLogger(__name__)

SHOWN, PLANNED = 3, 1000


def _as_seen(trainer: Trainer, example: Any) -> str:
    """As text, with the trained-on part in ⟦⟧. Without a tokenizer, the shapes of its batch."""
    if isinstance(collate := trainer.feed.fetcher.collate_fn, Collator) and trainer.tokenizer is not None:
        return collate.describe(example, trainer.tokenizer)
    batch = collate([example])
    if trainer.tokenizer is None or not isinstance(batch, Mapping) or "input_ids" not in batch:
        return str(map_tensors(lambda tensor: f"{tensor.dtype}{list(tensor.shape)}", batch))
    tokens, labels = batch["input_ids"][0].tolist(), batch.get("labels")
    marks, ending = [False] * len(tokens), ""
    if "shift_labels" in batch:
        targets = batch["shift_labels"][0].tolist()
        if targets[-1] != IGNORED:
            tokens.append(targets[-1])
        marks = [False, *(target != IGNORED for target in targets)]
    elif labels is not None and labels.shape == batch["input_ids"].shape:
        marks = (labels[0] != IGNORED).tolist()
    elif labels is not None and labels.numel() == 1:
        names = getattr(getattr(trainer.model, "config", None), "id2label", {})
        ending = f" ⟦{names.get(labels.item(), labels.item())}⟧"
    return with_brackets(trainer.tokenizer, tokens, marks) + ending


def dry_run(trainer: Trainer) -> None:
    feed, mix = trainer.feed, trainer.feed.data.mix
    if feed.plan is None:
        raise SurestepError("dry_run shows the training data, but there is none. Give --train_data.")
    log.info(
        "Options:\n"
        + "\n".join(
            f"  {name}: {json.dumps(value, default=str, ensure_ascii=False)}"
            for name, value in trainer.described_options.items()
        )
    )
    log.info(banner(trainer.backend, feed, trainer.val_dataset))
    steps = list(islice(feed.plan.steps(range(1, feed.total_steps + 1)), min(feed.steps_per_epoch or 20, PLANNED)))
    if trainer.objective.call.joins_rows:
        log.info("Padding: 0.0%, since a micro-batch is run as one row.")
    elif padded := sum(step.padded for step in steps):
        log.info(f"Padding: {1 - sum(step.tokens for step in steps) / padded:.1%} of the first {len(steps)} steps.")
    for title, datasets in (
        ("train", feed.data.dataset if mix is None else mix),
        ("eval", trainer.val_dataset),
        ("test", trainer.test_dataset),
    ):
        for start, dataset in named_sets(datasets).items():
            counts = getattr(dataset, "counts", None) or {
                "examples": len(dataset) if hasattr(dataset, "__len__") else "streamed"
            }
            log.info(
                f"{title} {start[:-1]}".strip() + ": " + ", ".join(f"{value} {name}" for name, value in counts.items())
            )
    if mix is None:
        first = feed.data.first_examples(min(SHOWN, feed.size or SHOWN))
        examples = {f"Example {number}": example for number, example in enumerate(first, 1)}
    else:
        examples = {
            f"An example of {name}": next(iter(each)) if is_stream(each) else each[0] for name, each in mix.sets.items()
        }
    for title, example in examples.items():
        log.info(f"\n{title}:\n{_as_seen(trainer, example)}")
