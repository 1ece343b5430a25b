"""What the command line does in place of training: `--dry_run` and `--eval_only`."""

import json
from collections.abc import Mapping
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map

from . import checkpoint
from .data import IGNORED
from .errors import SurestepError
from .evaluation import named_sets, score
from .loggers import WrappedLogger
from .report import banner
from .weights import locate, matched

if TYPE_CHECKING:
    from .engine import Trainer

log = WrappedLogger(__name__)

SHOWN, PLANNED = 3, 1000


def _as_seen(trainer: "Trainer", batch: Any) -> str:
    """A batch of one example as text, with the trained-on part in ⟦⟧. Without a tokenizer, its shapes."""
    if trainer.tokenizer is None or not isinstance(batch, Mapping) or "input_ids" not in batch:
        return str(tree_map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}" if torch.is_tensor(leaf) else leaf, batch))
    tokens, labels = batch["input_ids"][0].tolist(), batch.get("labels")
    marks, ending = [False] * len(tokens), ""
    if "shift_labels" in batch:
        targets = batch["shift_labels"][0].tolist()
        tokens += [targets[-1]] * (targets[-1] != IGNORED)
        marks = [False, *(target != IGNORED for target in targets)]
    elif labels is not None and labels.shape == batch["input_ids"].shape:
        marks = (labels[0] != IGNORED).tolist()
    elif labels is not None and labels.numel() == 1:
        names = getattr(getattr(trainer.model, "config", None), "id2label", {})
        ending = f" ⟦{names.get(labels.item(), labels.item())}⟧"
    runs = [
        (marked, [token for token, _ in run])
        for marked, run in groupby(zip(tokens, marks, strict=False), lambda pair: pair[1])
    ]
    return "".join(("⟦{}⟧" if marked else "{}").format(trainer.tokenizer.decode(run)) for marked, run in runs) + ending


def dry_run(trainer: "Trainer") -> None:
    feed = trainer.feed
    if feed.dataset is None:
        raise SurestepError("dry_run shows the training data, but there is none. Give --train_data.")
    log.info(
        "Options:\n"
        + "\n".join(
            f"  {name}: {json.dumps(value, default=str, ensure_ascii=False)}"
            for name, value in trainer.run.config().items()
        )
    )
    log.info(banner(trainer, None))
    steps = list(islice(feed.plan.steps(0, feed.total_steps), min(feed.steps_per_epoch or 20, PLANNED)))
    if padded := sum(step.padded for step in steps):
        log.info(f"Padding: {1 - sum(step.tokens for step in steps) / padded:.1%} of the first {len(steps)} steps.")
    for title, datasets in (("train", feed.dataset), ("eval", trainer.val_dataset), ("test", trainer.test_dataset)):
        for start, dataset in named_sets(datasets).items():
            counts = getattr(dataset, "counts", None) or {
                "examples": len(dataset) if hasattr(dataset, "__len__") else "streamed"
            }
            log.info(
                f"{title} {start[:-1]}".strip() + ": " + ", ".join(f"{value} {name}" for name, value in counts.items())
            )
    for number, example in enumerate(feed.first_examples(SHOWN), 1):
        log.info(f"\nExample {number}:\n{_as_seen(trainer, feed.fetcher.collate_fn([example]))}")


def eval_only(trainer: "Trainer", source: bool | str) -> None:
    """Scores the weights at a path; or those of work_dir, if that was given; or else the model as the task built it."""
    if trainer.val_dataset is None and trainer.test_dataset is None:
        raise SurestepError("eval_only has nothing to evaluate. Give --val_data or --test_data.")
    path = Path(source).expanduser() if isinstance(source, str) else None
    if path is None and trainer.config.given("work_dir") and checkpoint.listed(trainer.work_dir):
        path = trainer.work_dir
    if path is not None:
        wanted = path
        path = trainer.backend.first(lambda: locate(wanted))
        trainer.backend.load_weights(matched(trainer.backend, path))
    log.info(f"Evaluating {path or 'the model as it was loaded'}.")
    with trainer.evaluating():
        if trainer.val_dataset is not None:
            trainer.evaluate()
        trainer.log(score(trainer, trainer.test_dataset, "test"), "test")
    log.info(json.dumps(trainer.figures))
