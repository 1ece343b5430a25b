"""`trainer.runtime`: what a task or a callback may ask of the engine, on any parallel layout.

The built-in tasks and the commands use nothing else of a Trainer's parts, so a user's task can do all that they do.
The names that such code needs without a Trainer are in extension.py.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from .backend import Backend
from .checkpoint.weights import load_starting_weights
from .data.batches import as_seen
from .data.containers import to_device
from .data.mix import Mix
from .data.pipeline import DataPipeline
from .data.plan import Step, eval_batches
from .loop.banner import banner
from .loop.evaluate import Evaluator
from .loop.step import StepRunner
from .run.outputs import Outputs
from .run.spec import RunSpec
from .storage.run_directory import Record, RunDirectory
from .user_types import Batch, Dataset, Example, ModelOutput

Result = TypeVar("Result")


class TrainingData:
    """A read-only view of the training set, and of how the run divides it into steps."""

    def __init__(self, pipeline: DataPipeline) -> None:
        self._pipeline = pipeline

    @property
    def dataset(self) -> Dataset | None:
        """The dataset that the planned indices refer to. It is None for a Trainer that only evaluates."""
        return self._pipeline.data.dataset

    @property
    def mix(self) -> Mix | None:
        """The `Mix` that the training set is, if it is one."""
        return self._pipeline.data.mix

    @property
    def is_stream(self) -> bool:
        """Whether the examples are read one after the other, and have no index."""
        return self._pipeline.data.is_stream

    @property
    def size(self) -> int:
        """The number of examples that the run uses, after `max_examples`. It is 0 for a stream."""
        return self._pipeline.size

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in an epoch, or 0 where that is not known."""
        return self._pipeline.steps_per_epoch

    def identity(self) -> dict[str, object]:
        """Return the values that decide which examples a step holds. Checkpoints store them under "identity"."""
        return self._pipeline.identity()

    def first_examples(self, count: int) -> list[Example]:
        """Return the first `count` examples, without shuffling."""
        return self._pipeline.data.first_examples(count)

    def planned_steps(self, all_ranks: bool = False) -> Iterator[Step]:
        """Yield the run's steps from the first on, without collating them. Without a training set there are none.

        A step's `micro_batches` are this rank's, or with `all_ranks` the whole list, as one process would run it.
        That needs a dataset with a length. Each micro-batch's `items` are its indices into `dataset`.
        """
        plan = self._pipeline.plan
        if plan is None:
            return
        if all_ranks:
            plan = copy.copy(plan)
            plan.sizes = replace(self._pipeline.sizes, rank=0, dp_size=1)  # type: ignore[attr-defined]
        yield from plan.steps(range(1, self._pipeline.total_steps + 1))


class Runtime:
    """The ranks, the prepared model and the run's files, as a task or a callback needs them.

    A Trainer has its runtime once it is built, so from `on_train_start` on, and not yet in `on_setup`. A method that
    is "collective" must be called by all ranks, in the same order. Any one rank may call the others.

    For example, this computes the logits of some examples, also where the model is sharded::

        runtime = trainer.runtime
        with trainer.evaluating():
            logits = runtime.forward(runtime.collate(examples)).logits
    """

    def __init__(
        self,
        backend: Backend,
        pipeline: DataPipeline,
        step_runner: StepRunner,
        evaluator: Evaluator,
        spec: RunSpec,
        get_outputs: Callable[[], Outputs],
    ) -> None:
        self._backend = backend
        self._ranks = backend.ranks
        self._pipeline = pipeline
        self._step_runner = step_runner
        self._evaluator = evaluator
        self._spec = spec
        self._get_outputs = get_outputs  # A replay has other outputs than the run.
        self.data = TrainingData(pipeline)

    # The ranks

    @property
    def device(self) -> torch.device:
        """The device that this rank computes on."""
        return self._ranks.device

    @property
    def rank(self) -> int:
        """This process's number, from 0 to `dp_size - 1`."""
        return self._ranks.rank

    @property
    def dp_size(self) -> int:
        """The number of data-parallel ranks."""
        return self._ranks.dp_size

    def gather(self, value: Result) -> list[Result]:
        """Return every rank's `value`, in the order of the ranks. The values are pickled. Collective."""
        return self._ranks.gather(value)

    def on_rank0(self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0 alone, and return its result on every rank. Collective.

        If it raises a SurestepError or an OSError, every rank raises a SurestepError with that message.
        """
        return self._ranks.on_rank0(function)

    # The model

    @property
    def is_sharded(self) -> bool:
        """Whether the weights are sharded, by FSDP or ZeRO-3. Every rank must then join each forward pass."""
        return self._backend.shards_model

    @property
    def zero_stage(self) -> int:
        """DeepSpeed's ZeRO stage, or 0 without DeepSpeed."""
        return self._backend.zero_stage

    @property
    def joins_rows(self) -> bool:
        """Whether the examples of a micro-batch are run as one long row, without padding."""
        return self._evaluator.objective.call.joins_rows

    def collate(self, examples: Sequence[Example]) -> Batch:
        """Make a batch with the run's `collate_fn`, and move it to the device. `batch_fn` is not applied."""
        return to_device(self._pipeline.batch_loader.collate_fn(list(examples)), self.device)

    def forward(self, batch: Batch) -> ModelOutput:
        """Call the model on `batch` as an evaluation does, and return its output. `loss_fn` is not called.

        Use it inside `trainer.evaluating()`. It is collective where the model `is_sharded`.
        """
        return self._evaluator.forward(batch)

    def call_model(self, *arguments: object, **keywords: object) -> ModelOutput:
        """Like `forward`, but pass exactly these arguments to the model, and cast neither them nor the output."""
        return self._backend.for_eval(*arguments, **keywords)

    def score(self, dataset: Dataset, title: str = "test") -> dict[str, float]:
        """Return the metrics over all of `dataset`, with the weights that the model now has. Nothing is logged.

        `title` names the set in the progress bar and in errors. Use it inside `trainer.evaluating()`. Collective.
        """
        return self._evaluator.score(dataset, title)

    def local_weights(self) -> dict[str, torch.Tensor]:
        """Return this rank's part of each trained parameter, by name. Do not write to the tensors."""
        return {shard.name: shard.values for shard in self._backend.shards()}

    def load_starting_weights(self) -> None:
        """Load the weights of `init_from`, which a Trainer that is going to resume has left out. Collective."""
        load_starting_weights(self._backend)

    # Batches

    @property
    def eval_batch_size(self) -> int:
        """The number of examples in an evaluation's batch, unless `batch_tokens` decides that."""
        return self._backend.config.eval_batch_size or self._pipeline.sizes.batch_size

    def eval_batches(self, lengths: Sequence[float] | np.ndarray) -> list[list[int]]:
        """Group the indices of examples with these `lengths` into batches as an evaluation does, the longest first."""
        token_budget = None if self._backend.config.eval_batch_size else self._pipeline.sizes.budget
        return list(eval_batches(len(lengths), lengths, self.eval_batch_size, token_budget))

    def step_batches(self) -> list[Batch]:
        """Return this rank's micro-batches of the current step, as they were collated, with any dummy batches."""
        return [micro.batch for micro in self._step_runner.step.micro_batches]

    # What the user sees

    def progress_bar(self, title: str, total: int | None) -> AbstractContextManager[Callable[[int], object]]:
        """Show a bar over `total` examples, where the run shows bars. The context gives a function that advances it."""
        return self._get_outputs().loggers.console.counting(title, total)

    def describe_run(self) -> str:
        """Return the banner that `train()` prints: the model, the parallel layout, the data and the optimizers."""
        return banner(self._backend, self._pipeline, self._spec.val_dataset)

    def describe_example(self, example: Example, tokenizer: object) -> str:
        """Return `example` as the model gets it. With a `tokenizer`, tokens are decoded and the trained ones marked."""
        return as_seen(example, self._pipeline.batch_loader.collate_fn, tokenizer, self._backend.model)

    # The run's files

    @property
    def task_file(self) -> str | None:
        """The source file of the command line's task. It is None for a Trainer that a script has made."""
        return self._get_outputs().folder.launch.task_file

    def best_export(self) -> Path | None:
        """Return the path of best/, if the run that this Trainer trained has one. Collective."""
        return self._get_outputs().folder.best()

    def run_directory(self) -> RunDirectory:
        """Return a view of `work_dir`, after fetching from the mirror if that is ahead. Call it inside `on_rank0`."""
        return self._get_outputs().folder.fetched()

    def checkpoint_mismatches(self, state: Record) -> list[str]:
        """Return the reasons why this Trainer cannot go on from the checkpoint whose state.json is `state`.

        The list is empty if it can. Collective.
        """
        return self._spec.misfits(state)
