"""`--dry_run`: shows the options and the data that a run would train with, without training."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import islice

from ..engine import Trainer
from ..errors import SurestepError
from ..extension import is_stream, named_sets
from ..messages import WrappedLogger
from ..runtime import Runtime, TrainingData
from ..user_types import Dataset, Example
from .build import build_trainer
from .flags import Request

log = WrappedLogger(__name__)

_EXAMPLES_SHOWN = 3
_MAX_STEPS_MEASURED = 1000  # Padding is measured over the first epoch, but over at most this many steps.
_STREAM_STEPS_MEASURED = 20  # If the length of an epoch is unknown, padding is measured over this many steps.


def dry_run(request: Request) -> None:
    """Build the Trainer, and log its options, its startup summary, the padding, the dataset sizes and examples."""
    # The `mirror` option is turned off, so that the remote copy of the run is not touched.
    trainer = build_trainer(replace(request, config=request.config.changed({"mirror": None})))
    runtime = trainer.runtime
    if runtime.data.dataset is None:
        raise SurestepError("dry_run shows the training data, but there is none. Give --train_data.")
    _show_options(trainer.described_options, request.given_options)
    log.info("\nThis is a dry run, so nothing is trained. Without --dry_run, this is what would run:")
    log.info(runtime.describe_run())
    _show_padding(runtime)
    _show_dataset_sizes(trainer)
    _show_examples(trainer)


def _show_options(options: Mapping[str, object], given: Collection[str]) -> None:
    """Log each option that was given on a line of its own, and then all others in one paragraph."""
    texts = {name: f"{name}: {json.dumps(value, default=str, ensure_ascii=False)}" for name, value in options.items()}
    others = ", ".join(text for name, text in texts.items() if name not in given)
    lines = [f"  {text}" for name, text in texts.items() if name in given]
    log.info("\n".join(["Options:", *lines, f"The other options are {others}."]))


def _show_padding(runtime: Runtime) -> None:
    step_count = min(runtime.data.steps_per_epoch or _STREAM_STEPS_MEASURED, _MAX_STEPS_MEASURED)
    steps = list(islice(runtime.data.planned_steps(), step_count))
    padded_tokens = sum(step.padded_tokens for step in steps)
    if runtime.packs_rows:
        log.info("Padding: 0.0%, since the examples of a micro-batch are packed into one row.")
    elif padded_tokens:
        real_tokens = sum(step.tokens for step in steps)
        log.info(f"Padding: {1 - real_tokens / padded_tokens:.1%} of the tokens in the first {len(steps)} steps.")


def _show_dataset_sizes(trainer: Trainer) -> None:
    data = trainer.runtime.data
    splits = {
        "Training set": data.dataset if data.mix is None else data.mix,
        "Validation set": trainer.val_dataset,
        "Test set": trainer.test_dataset,
    }
    for split, datasets in splits.items():
        for metric_prefix, dataset in named_sets(datasets).items():
            title = f"{split} {metric_prefix.removesuffix('/')}".strip()
            log.info(f"{title}: {_describe_size(dataset)}")


def _describe_size(dataset: Dataset) -> str:
    counts = getattr(dataset, "counts", None)  # The built-in tasks' datasets also count such things as tokens.
    if not counts:
        counts = {"examples": len(dataset) if hasattr(dataset, "__len__") else "streamed"}
    return ", ".join(f"{count} {unit}" for unit, count in counts.items())


def _show_examples(trainer: Trainer) -> None:
    runtime = trainer.runtime
    examples = _pick_examples(runtime.data)
    texts = {title: runtime.describe_example(example, trainer.tokenizer) for title, example in examples.items()}
    if any("⟦" in text for text in texts.values()):
        log.info("\nBelow, double brackets mark what the model is trained to predict.")
    for title, text in texts.items():
        log.info(f"\n{title}:\n{text}")


def _pick_examples(data: TrainingData) -> dict[str, Example]:
    """Return the examples to show, by title: the first few, or the first one of each dataset if several are mixed."""
    if data.mix is None:
        examples = data.first_examples(min(_EXAMPLES_SHOWN, data.size or _EXAMPLES_SHOWN))
        return {f"Example {number}": example for number, example in enumerate(examples, 1)}
    return {
        f"An example of {name}": next(iter(dataset)) if is_stream(dataset) else dataset[0]
        for name, dataset in data.mix.sets.items()
    }
