"""`--dry_run`: shows what a run would train on, and trains nothing."""

import json
from itertools import islice

from ..data.batches import as_seen
from ..data.datasets import named_sets
from ..data.stream import is_stream
from ..engine import Trainer
from ..errors import SurestepError
from ..loop.banner import banner
from ..messages import WrappedLogger

log = WrappedLogger(__name__)

SHOWN, PLANNED = 3, 1000


def dry_run(trainer: Trainer) -> None:
    data_pipeline, mix = trainer.data_pipeline, trainer.data_pipeline.data.mix
    if data_pipeline.plan is None:
        raise SurestepError("dry_run shows the training data, but there is none. Give --train_data.")
    log.info(
        "Options:\n"
        + "\n".join(
            f"  {name}: {json.dumps(value, default=str, ensure_ascii=False)}"
            for name, value in trainer.described_options.items()
        )
    )
    log.info(banner(trainer.backend, data_pipeline, trainer.val_dataset))
    steps = list(
        islice(
            data_pipeline.plan.steps(range(1, data_pipeline.total_steps + 1)),
            min(data_pipeline.steps_per_epoch or 20, PLANNED),
        )
    )
    if trainer.objective.call.joins_rows:
        log.info("Padding: 0.0%, since a micro-batch is run as one row.")
    elif padded := sum(step.padded for step in steps):
        log.info(f"Padding: {1 - sum(step.tokens for step in steps) / padded:.1%} of the first {len(steps)} steps.")
    for title, datasets in (
        ("train", data_pipeline.data.dataset if mix is None else mix),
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
        first = data_pipeline.data.first_examples(min(SHOWN, data_pipeline.size or SHOWN))
        examples = {f"Example {number}": example for number, example in enumerate(first, 1)}
    else:
        examples = {
            f"An example of {name}": next(iter(each)) if is_stream(each) else each[0] for name, each in mix.sets.items()
        }
    for title, example in examples.items():
        log.info(
            f"\n{title}:\n{as_seen(example, data_pipeline.batch_loader.collate_fn, trainer.tokenizer, trainer.model)}"
        )
