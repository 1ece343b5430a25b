"""The banner: what is about to run.

How evenly a step's micro-batches are dealt among the ranks. A step takes as long as its busiest rank.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..backend import Backend
from ..backend.optimizer_step import HALVES
from ..backend.trainable import frozen_with_statistics, still_moving
from ..data.datasets import named_sets
from ..data.mix import MixedPlan
from ..data.pipeline import DataPipeline
from ..data.plan import BatchSizes, cut
from ..data.stream import is_stream
from ..messages import some
from ..optim.build import Updater
from ..optim.schedules import Schedule
from ..optim.user import optimizers_in, schedulers_in
from ..storage.tensors import count_parameters


def even_batch_size(global_batch: int, most: int, dp_size: int) -> int:
    """The micro-batch of at most `most` that needs no more rounds than `most` does, and fills them best."""
    if dp_size == 1:
        return most
    per_rank = math.ceil(global_batch / dp_size)
    return math.ceil(per_rank / math.ceil(per_rank / most))


def wasted_share(sizes: BatchSizes) -> float:
    """Of all ranks' time in a step, the part that goes to fillers or waiting, if examples are of one length."""
    examples = list(range(sizes.global_batch))
    # Rank 0 has the most real examples, and the first rank that lacks a micro-batch has the most with its filler.
    short_rank = math.ceil(sizes.global_batch / sizes.batch_size) % sizes.dp_size
    busiest = 0
    for rank in {0, short_rank}:
        parts = replace(sizes, rank=rank).step(1, 0.0, False, False, examples, None).micro_batches
        load = sum(len(part.items) for part in parts)
        if len(parts) < sizes.accumulation:  # No smaller filler is planned, so it repeats a whole micro-batch.
            load += min(sizes.batch_size, sizes.global_batch)
        busiest = max(busiest, load)
    return 1 - sizes.global_batch / (busiest * sizes.dp_size)


def under_a_budget(sizes: BatchSizes, lengths: np.ndarray) -> tuple[float, float]:
    """The micro-batches in a step, and the share of the ranks' time that is wasted, over a few steps at random."""
    random, counts, busiest, work = np.random.RandomState(0), [], 0.0, 0.0
    for _ in range(8):
        drawn = lengths[random.randint(len(lengths), size=sizes.global_batch)].tolist()
        parts = cut(range(len(drawn)), drawn, sizes.batch_size, sizes.budget)
        dealt = [sizes.share(parts, rank) for rank in range(min(sizes.dp_size, len(parts)))]
        counts.append(len(parts))
        busiest += max(sum(part.padded for part in mine) for mine in dealt)
        work += sum(part.padded for part in parts)
    return float(np.mean(counts)), 1 - work / (busiest * sizes.dp_size) if work else 0.0


def _examples(data_pipeline: DataPipeline, val_dataset: Any) -> str:
    text = "a stream for training" if data_pipeline.data.is_stream else f"{data_pipeline.size:,} for training"
    sets: list[Any] = [
        each.dataset if isinstance(each, DataLoader) else each for each in named_sets(val_dataset).values()
    ]
    if sizes := [f"{len(dataset):,}" for dataset in sets if not is_stream(dataset)]:
        text += f", {' + '.join(sizes)} for eval"
    return text


def _mix(data_pipeline: DataPipeline) -> str:
    if (mix := data_pipeline.data.mix) is None or data_pipeline.data.sampler is not None:
        return ""
    shares, lengths = np.array(list(mix.shares.values())), data_pipeline.data.lengths
    seen, tokens = (
        (shares * data_pipeline.total_steps * data_pipeline.sizes.global_batch).round().astype(int).tolist(),
        None,
    )
    if isinstance(data_pipeline.plan, MixedPlan):
        seen = data_pipeline.plan.examples_in(data_pipeline.total_steps)
        if lengths is not None:  # A language model's loss goes by these.
            tokens = shares * [part.mean() for part in np.split(lengths, mix.cumulative_sizes[:-1])]
    lines = []
    for number, (name, dataset) in enumerate(mix.sets.items()):
        text = f"{name}: {shares[number]:.1%} of the examples"
        text += "" if tokens is None else f", {tokens[number] / tokens.sum():.0%} of the tokens"
        if is_stream(dataset):
            text += f"; {seen[number]:,} from a stream"
        elif not data_pipeline.data.limit:
            passes = seen[number] / len(dataset)
            text += f"; {passes:{',.2f' if passes >= 0.1 else '.2g'}} passes over {len(dataset):,}"
        lines.append(text)
    return f"\n{'':16}".join(lines)


def _steps(data_pipeline: DataPipeline) -> str:
    text = f"{data_pipeline.total_steps:,}"
    if data_pipeline.steps_per_epoch:
        text += f" ({data_pipeline.steps_per_epoch:,} an epoch)"
    if (
        data_pipeline.data.is_stream
        and data_pipeline.config.save_strategy == "epoch"
        and not data_pipeline.config.save_minutes
    ):
        when = (
            "when the stream ends"
            if data_pipeline.data.mix is None
            else "at the end, since a mix of streams has no epochs"
        )
        text += f"; saves come only {when}, so consider save_step"
    return text


def _global_batch(data_pipeline: DataPipeline) -> str:
    sizes, count = data_pipeline.sizes, ""
    if not sizes.budget:
        count = f", {sizes.accumulation} a rank"
    elif data_pipeline.data.lengths is not None:
        count = f", about {under_a_budget(sizes, data_pipeline.data.lengths)[0]:.0f} a step"
    return f"{sizes.global_batch:,} (micro-batches of up to {sizes.budget or sizes.batch_size}{count})"


def _training(backend: Backend) -> set[torch.nn.Parameter]:
    """As of the checkpoint, if there is one."""
    with backend.trained.freezing.applied():
        return {each for each in backend.whole.parameters() if each.requires_grad}


def _parameters(backend: Backend) -> str:
    total, trained = count_parameters(backend.whole.parameters()), count_parameters(_training(backend))
    text = f"{total:,}" if trained == total else f"{total:,} ({trained:,} trained)"
    if resting := sum(not module.training for module in backend.model.modules()):
        text += f"; {resting} modules stay in eval mode"
    return text


def _beside_the_model(backend: Backend) -> dict[str, str]:
    trained, training = backend.trained, _training(backend)
    of_loss = [name for name, each in trained.named.items() if each in training and each in trained.of_loss]
    count = count_parameters(trained.named[name] for name in of_loss)
    companions = [
        f"{name} ({count_parameters(each.parameters()):,})" for name, each in trained.model.companions.items()
    ]
    hint = ". If they are a teacher's, name it in companions"
    frozen = frozen_with_statistics(backend.model, training)
    late = [f"{glob} after step {step:,}" for glob, step in backend.config.unfreeze.items()]
    return {
        "loss": f"trains {count:,} parameters of its own: {some(of_loss)}{hint}" if of_loss else "",
        "companions": ", ".join(companions),
        "unfreezes": ", ".join(late),
        "statistics": "" if backend.config.freeze_statistics else still_moving(frozen),
    }


def _optimizer(updater: Updater) -> str:
    def peaks(optimizer: torch.optim.Optimizer) -> str:
        groups = updater.optimizer.param_groups
        rates = getattr(updater.scheduler, "base_lrs", None) or [each.get("initial_lr", each["lr"]) for each in groups]
        its_own = [
            rate for group, rate in zip(groups, rates, strict=False) if any(group is g for g in optimizer.param_groups)
        ]
        return some(list(dict.fromkeys(f"{float(rate):g}" for rate in its_own)))

    text = " + ".join(f"{type(part).__name__} at lr {peaks(part)}" for part in optimizers_in(updater.optimizer))
    return f"your {text}" if updater.is_users else text


def _schedule(updater: Updater) -> str:
    options = updater.options

    def worded(scheduler: Any) -> str:
        if not isinstance(scheduler, Schedule):
            interval = "an epoch" if options.lr_interval == "epoch" else "a step"
            return f"your {type(scheduler).__name__}, stepped once {interval}"
        text = (
            f"linear decay to {options.final_lr or 0:g}" if options.lr_scheduler == "linear" else options.lr_scheduler
        )
        if options.warmup_steps or options.warmup_ratio:
            length = (
                f"{options.warmup_steps:,} steps" if options.warmup_steps else f"{options.warmup_ratio:.0%} of the run"
            )
            text += f", after a warm-up of {length}"
        is_default = updater.is_users and options.lr_scheduler == "linear"
        return text + ("; lr_scheduler constant keeps your rate" if is_default else "")

    return " + ".join(dict.fromkeys(map(worded, schedulers_in(updater.scheduler))))


def _clipping(updater: Updater) -> str:
    return f"at a gradient norm of {updater.max_grad_norm:g}" if updater.max_grad_norm else "none"


def _for_each(backend: Backend, worded: Callable[[Updater], str]) -> str:
    texts = {updater.name: worded(updater) for updater in backend.updaters}
    is_shared = len(set(texts.values())) == 1
    return next(iter(texts.values())) if is_shared else "; ".join(f"{name}: {text}" for name, text in texts.items())


def _ranks(backend: Backend, data_pipeline: DataPipeline) -> str:
    text = f"{backend.layout_in_words}, on {backend.ranks.device.type}"
    if data_pipeline.sizes.budget:
        if (
            data_pipeline.data.lengths is not None
            and (wasted := under_a_budget(data_pipeline.sizes, data_pipeline.data.lengths)[1]) > 0.2
        ):
            text += f"; warning: waiting takes about {wasted:.0%} of their time, so lower batch_tokens or raise "
            text += "global_batch_size"
        return text
    if (
        busy := math.ceil(data_pipeline.sizes.global_batch / data_pipeline.sizes.batch_size)
    ) < data_pipeline.sizes.dp_size:
        text += f"; only {busy} can work on a step"
    sizes = data_pipeline.sizes
    if (wasted := wasted_share(sizes)) > 0.1:
        text += f"; warning: fillers and waiting take about {wasted:.0%} of their time"
        better = replace(sizes, batch_size=even_batch_size(sizes.global_batch, sizes.batch_size, sizes.dp_size))
        if wasted_share(better) <= 0.1:
            text += f", so set batch_size to {better.batch_size}"
        else:
            text += f", so make global_batch_size a multiple of batch_size x {sizes.dp_size}"
        text += " (which gives other bits)" if backend.config.bitwise else ""
    return text


def _precision(backend: Backend) -> str:
    mixed, training = backend.config.mixed_precision, _training(backend)

    def kinds(trained: bool) -> str:
        found = {
            HALVES.get(each.dtype, "" if each.is_floating_point() else "quantized")
            for each in backend.model.parameters()
            if (each in training) == trained
        }
        return " and ".join(sorted(filter(None, found)))

    parts = [f"{mixed} mixed precision"] if mixed != "no" else []
    if backend.zero_stage and parts:
        return parts[0]
    if kinds(True):
        parts.append(f"{kinds(True)} weights {'without' if backend.config.pure_bf16 else 'with'} fp32 masters")
    elif kinds(False):
        parts.append("trained weights in fp32")
    if kinds(False):
        parts.append(f"frozen weights: {kinds(False)}")
    return "; ".join(parts) or "fp32"


def banner(backend: Backend, data_pipeline: DataPipeline, val_dataset: Any, start: str = "a new run") -> str:
    config = backend.config
    rows = {
        "task": getattr(
            data_pipeline.batch_loader.collate_fn, "task_in_words", ""
        ),  # A built-in task's collator has it.
        "examples": _examples(data_pipeline, val_dataset),
        "mix": _mix(data_pipeline),
        "steps": _steps(data_pipeline),
        "global batch": _global_batch(data_pipeline),
        "parameters": _parameters(backend),
        **_beside_the_model(backend),
        "optimizer": _for_each(backend, _optimizer),
        "schedule": _for_each(backend, _schedule),
        "clipping": _for_each(backend, _clipping),
        "precision": _precision(backend),
        "ranks": _ranks(backend, data_pipeline),
        "start": start,
    }
    lines = [f"  {name:<13} {text}" for name, text in rows.items() if text]
    return "\n".join([f"surestep run in {Path(config.work_dir)}", *lines])
