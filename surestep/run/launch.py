"""A launch: one start of a run's processes, and the options that it runs with.

The options come from the user, the launcher and a DeepSpeed file, the checkpoint, and a user's loader, in that order.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from ..backend import Ranks, join_ranks
from ..backend.launcher_config import LaunchConfig, reconcile
from ..backend.ranks import refuse_unsupported, uses_cpu
from ..config import Config
from ..config.options import POSITIONAL
from ..config.secrets import note_secrets, redacted
from ..data import user_loader
from ..errors import SurestepError
from ..messages import WrappedLogger

log = WrappedLogger(__name__)


def _refuse_objects(options: Mapping[str, Any]) -> None:
    optimizer, scheduler = options.get("optimizer"), options.get("lr_scheduler", options.get("scheduler"))
    if isinstance(optimizer, type):
        path = f"{optimizer.__module__}.{optimizer.__name__}"
        raise SurestepError(f'optimizer takes a name, not the class itself. Write optimizer="{path}".')
    if hasattr(scheduler, "step"):
        raise SurestepError(
            f"lr_scheduler takes a name, not a {type(scheduler).__name__}. Write optimizers=(optimizer, scheduler)."
        )
    if hasattr(optimizer, "step") or isinstance(optimizer, list | tuple):
        raise SurestepError(
            f"optimizer takes a name, not a {type(optimizer).__name__}. Write optimizers=optimizer, with an s, or "
            "optimizers=(optimizer, scheduler)."
        )


def given_options(config: Config | None, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Config:
    """The Trainer's arguments as one set of options."""
    if config is not None and not isinstance(config, Config):
        raise SurestepError(f"config is a {type(config).__name__}, but should be a surestep.Config. Or give keywords.")
    if len(positional) > len(POSITIONAL):
        raise SurestepError(
            f"Trainer takes {len(POSITIONAL)} options by position, not {len(positional)}. Name the rest."
        )
    by_position = dict(zip(POSITIONAL, positional, strict=False))
    if twice := by_position.keys() & keywords.keys():
        raise SurestepError(f"{', '.join(sorted(twice))} is given by position and by name. Keep one.")
    options = {**by_position, **keywords}
    _refuse_objects(options)
    return (config or Config()).changed(options)


def _global_batch(config: Config, dp_size: int, stored: int | None) -> int:
    accumulation = config.gradient_accumulation_steps
    goes_by_tokens = config.batch_tokens and not config.given("batch_size")
    if goes_by_tokens and (accumulation or 1) > 1:
        raise SurestepError(
            f"gradient_accumulation_steps is {accumulation}, but with batch_tokens each step has as many micro-batches "
            "as it needs. Give global_batch_size in its place: the examples in a step."
        )
    if config.batch_size == "auto" or goes_by_tokens:
        return config.global_batch_size or stored or 32
    implied = config.batch_size * (accumulation or 1) * dp_size
    if config.global_batch_size is None:
        return stored or implied
    if accumulation and implied != config.global_batch_size and stored is None:
        raise SurestepError(
            f"global_batch_size is {config.global_batch_size}, but batch_size {config.batch_size} x "
            f"gradient_accumulation_steps {accumulation} x {dp_size} processes is {implied}. Give only one of the two."
        )
    return config.global_batch_size


@dataclass(frozen=True)
class ResolvedOptions:
    """What a run is built from. Nothing in it changes afterwards."""

    options: LaunchConfig  # Its `config` is frozen.
    global_batch: int
    batch_size: int | None  # None if it has to be searched for.
    resumes: bool

    def check_serves(self, wanted: "ResolvedOptions", batch_size: int, resume: bool | str) -> None:
        """For `train(resume=...)`: parts that were built from these values must do for those that it implies."""
        config = self.options.config
        skipped_warm_start = config.init_from and self.resumes and not wanted.resumes
        same_sizes = wanted.global_batch == self.global_batch and wanted.batch_size in (None, batch_size)
        if skipped_warm_start or not same_sizes or dict(wanted.options.config) != dict(config):
            raise SurestepError(
                f"train(resume={resume!r}) needs other batch sizes, options or starting weights than this Trainer took "
                f"with resume={config.resume!r}. Give resume={resume!r} to Trainer(...) instead."
            )


@dataclass(frozen=True)
class Launch:
    """Owns the joined ranks. The command line makes one before its task runs, so that ZeRO-3 can shard the model."""

    given: Config
    options: LaunchConfig
    ranks: Ranks
    started_at: float
    task: Mapping[str, Any] = field(default_factory=dict)  # The command line's task and its options.
    task_file: str | None = None
    settled: dict[str, Any] = field(default_factory=dict)  # What a built-in task has decided for the whole run.
    asked: Mapping[str, Any] = field(default_factory=dict)  # The command line's options, as the user gave them.

    @staticmethod
    def start(given: Config, earlier: "Launch | None" = None) -> "Launch":
        """An `earlier` launch is kept if it has the same options. Else the ranks are joined anew."""
        if earlier and earlier.given == given:
            return earlier
        started_at = time.monotonic()
        refuse_unsupported()
        options = reconcile(given, uses_cpu())
        ranks = join_ranks(options)
        if options.substitutes:
            log.warning(f"{options.source}: {'; '.join(options.substitutes)}.")
        if earlier:
            return replace(earlier, given=given, options=options, ranks=ranks)
        return Launch(given, options, ranks, started_at)

    def resolve(self, stored: Mapping[str, Any], train_dataset: Any) -> ResolvedOptions:
        """`stored` is the state.json of the checkpoint that the run would resume from."""
        options = self.options.with_recipe(stored.get("adopted"))
        config = options.config
        if isinstance(train_dataset, DataLoader):
            config = user_loader.with_options_of(train_dataset, config)
        global_batch = _global_batch(config, self.ranks.dp_size, stored.get("identity", {}).get("global_batch_size"))
        # A size that was searched for is remembered: the micro-batches, and so the random draws, depend on it.
        batch_size = stored.get("batch_size") if config.batch_size == "auto" else config.batch_size
        return ResolvedOptions(replace(options, config=config.frozen()), global_batch, batch_size, bool(stored))

    @property
    def is_users(self) -> bool:
        """Whether the model and its loss are the user's, and not those of a built-in task."""
        return not (self.task_file and Path(self.task_file).is_relative_to(Path(__file__).parents[1]))

    def describe(self, config: Config) -> dict[str, Any]:
        """The task's options and the engine's, as they are written down."""
        options = {**self.task, **config.model_dump(), **self.task}  # A name that both have is the task's.
        note_secrets(options)
        return redacted(options)
