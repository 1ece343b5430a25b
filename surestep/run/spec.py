"""What this Trainer would train, to compare with what a checkpoint or run.json says was trained.

What `bitwise` cannot make equal. Checkpoints record it, and a launch that changes it warns.

A checksum of the frozen weights that checkpoints leave out: an adapter's base, and companions.
"""

import hashlib
import json
import platform
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..backend import Backend
from ..checkpoint.weights import optimizer_kinds
from ..config import Config
from ..config.options import Data, Losses, Optimization, Start
from ..config.secrets import may_be_the_same, redacted
from ..data.datasets import named_sets
from ..data.fingerprint import of_eval_set, of_eval_stream, of_training_set, of_training_stream, warn_if_ranks_differ
from ..data.hashing import Digest, content_hash, differ, fingerprint_of
from ..data.mix import Mix
from ..data.pipeline import DataPipeline
from ..data.stream import StreamPlan
from ..messages import WrappedLogger, differences
from ..optim.param_groups import OptimizerSettings
from ..storage.model_format import ModelFormat
from ..storage.run_directory import FORKED_FROM, Record
from ..storage.tensors import DTYPES, LOSS, full_shape
from .provenance import versions

log = WrappedLogger(__name__)


# The same base may be held in fp32, or cast to either of DTYPES. So there is a sum for each, and one must agree.
PERIOD = 251
CHUNK = PERIOD * 2**14


def _sums(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Of the values' bits, each weighted by its place. It is worked out on the device, in whole numbers."""
    flat = values.detach().reshape(-1)
    places = places[: len(flat)].to(flat.device)
    total = torch.zeros(len(DTYPES), dtype=torch.int64, device=flat.device)
    for number, chunk in enumerate(flat.split(CHUNK), 1):
        bits = [chunk.to(kind).view(torch.int16) for kind in DTYPES.values()]
        total += torch.stack([(each * places[: len(chunk)]).sum() for each in bits]) * number
    return total


def _places(backend: Backend) -> torch.Tensor:
    return (torch.arange(CHUNK, dtype=torch.int32) % PERIOD + 1).to(backend.ranks.device)


def _digest(sums: list[int]) -> str:
    return hashlib.sha256(repr(sorted(sums)).encode()).hexdigest()[:16]


def base_checksum(backend: Backend) -> dict[str, str]:
    """Empty where checkpoints hold every weight. All ranks call it together."""
    if backend.format.saves_frozen:
        return {}
    sums = []
    places = _places(backend)
    for name, parameter in backend.trained.named.items():
        if parameter in backend.trained.of_loss:
            continue
        # peft keeps the unused original of a module that it trains whole, often a head of random numbers.
        # Quantized weights depend on the kernel that packed them, and the others tell two bases apart.
        if parameter not in backend.trained.kept and parameter.is_floating_point() and "original_module" not in name:
            with backend.gathered(parameter) as whole:
                sums.append(_sums(whole, places))
    columns = torch.stack(sums).T.tolist() if sums else []
    mine = {kind: _digest(column) for kind, column in zip(DTYPES, columns, strict=False)}
    return backend.ranks.gather(mine)[0]


def companion_checksums(backend: Backend) -> dict[str, str]:
    found = {}
    for name, companion in backend.trained.model.companions.items():
        places = _places(backend)
        tensors = [each for each in companion.state_dict().values() if torch.is_tensor(each) and each.numel()]
        sums = [_sums(each.float(), places) for each in tensors if not each.is_quantized]
        found[name] = _digest(torch.stack(sums).flatten().tolist() if sums else [])
    return found


def is_other_base(saved: dict[str, str] | None, now: dict[str, str]) -> bool:
    return bool(saved and now) and not any(now.get(kind) == value for kind, value in (saved or {}).items())


COMPUTING = ("surestep", "torch", "transformers", "peft", "numpy")  # The packages whose code computes a step.
THREADS = "the thread count"


def _processor() -> str:
    described = Path("/proc/cpuinfo")
    lines = described.read_text().splitlines() if described.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return _processor()
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return name_of(device) if name_of else device.type


class BitwiseConditions:
    def __init__(self, backend: Backend, data_pipeline: DataPipeline) -> None:
        self.backend = backend
        self.data_pipeline = data_pipeline

    @cached_property
    def now(self) -> dict[str, Any]:
        """Empty without `bitwise`."""
        config, device, size = self.backend.config, self.backend.ranks.device, self.data_pipeline.sizes.batch_size
        if not config.bitwise:
            return {}
        is_offloaded = config.fsdp and config.fsdp_offload and device.type != "cpu"
        # FSDP's hooks cut a compiled graph at each block, and other operations are then fused.
        cuts = f" between FSDP's blocks {', '.join(config.fsdp_wrap)}".rstrip() if config.fsdp else ""
        return {
            "the device": device_name(device),
            "the optimizer's device": _processor() if is_offloaded else "the model's",
            THREADS: torch.get_num_threads(),
            "batch_size": size,
            "batch_tokens": self.data_pipeline.sizes.budget and str(self.data_pipeline.sizes.budget),
            "eval_batch_size": config.eval_batch_size or size,
            "mixed_precision": config.mixed_precision,
            "chunked_loss": config.chunked_loss,
            "tf32": config.tf32,
            "compile": config.compile and f"{config.compile}{cuts}",
            **{name: version for name, version in versions().items() if name in COMPUTING},
        }

    def say(self, is_new: bool) -> None:
        """At the start, on all ranks together."""
        config, now, dp_size = self.backend.config, self.now, self.backend.ranks.dp_size
        if not now:
            return
        limit = (
            f"micro-batches of up to {now['batch_tokens']}"
            if now["batch_tokens"]
            else f"batch_size {now['batch_size']}"
        )
        sizes = f"{limit} and global_batch_size {self.data_pipeline.sizes.global_batch}"
        log.info(
            f"bitwise: any layout gives these bits on {now['the device']}, with {now[THREADS]} thread(s) a process, "
            f"torch {now['torch']}, {sizes}."
        )
        for rank, theirs in enumerate(everyones := self.backend.ranks.gather(now)):
            if key := next((key for key in now if theirs.get(key) != everyones[0].get(key)), None):
                values = f"{everyones[0].get(key)} on rank 0 and {theirs.get(key)} on rank {rank}"
                log.warning(f"bitwise does not hold: {key} is {values}.")
                break
        counts_ranks = config.global_batch_size is None and (config.given("batch_size") or not config.batch_tokens)
        if is_new and (config.batch_size == "auto" or (counts_ranks and dp_size > 1)):
            log.warning(
                "bitwise: the batch sizes have followed from this layout. A resume keeps them, but a new run on "
                f"another needs {sizes} for the same bits."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"bitwise": self.now} if self.now else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved, now = state.get("bitwise", {}), self.now
        if state["step"] >= self.data_pipeline.total_steps or not (saved or now):
            return
        if not now:
            log.warning("The run has had bitwise so far, and goes on without it: its bits now depend on the layout.")
        elif not saved:
            log.warning(f"bitwise holds only from here on: steps up to {state['step']:,} were made without it.")
        elif changes := differences({key: saved.get(key, now[key]) for key in now}, now):
            hint = f" OMP_NUM_THREADS={saved[THREADS]} sets the thread count." if saved[THREADS] != now[THREADS] else ""
            log.warning(
                f"bitwise does not hold across this resume: {'; '.join(changes)}. The run goes on, but may not end "
                f"with the bits of an unbroken one.{hint}"
            )


TRAINING_DATA = "the training data"
# The options that decide a run's weights, its best/ or its figures. Its length and patience are compared apart.
DECIDING = {
    *(name for section in (Data, Optimization, Start, Losses) for name in section.model_fields),
    *("min_delta", "mixed_precision", "pure_bf16", "tf32", "overfit_batch", "max_examples", "sync_batchnorm"),
    *("monitor", "monitor_mode", "best_after_step", "eval_max_batches"),
} - {"eval_batch_size", "num_workers", "global_batch_size", "max_bad_steps"}
WHEN_TO_EVALUATE = {"eval_strategy", "eval_step", "eval_epoch"}
# Any option of a task may decide them too, but for those that start so.
_AFTER_TRAINING = ("test_", "sample_tokens", "sample_prompts", "push_to_hub")


def _differences_in_both(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    old, new = redacted([dict(old), dict(new)])  # An older release may have written a secret down.
    shared = [key for key in old if key in new and not may_be_the_same(old[key], new[key])]
    return differences({key: old[key] for key in shared}, {key: new[key] for key in shared})


def _is_of_weights(key: str) -> bool:
    """Of the keys of `sizes`. The others are of the data."""
    return key.startswith(("optimizer", "the shape of "))


def _eval_title(start: str) -> str:
    return f"the validation data {start[:-1]}".strip()


def _model_facts(backend: Backend) -> dict[str, Any]:
    """What sweeps often vary in a model, and its shapes do not show."""

    def layers_like(kind: type) -> list[Any]:
        return [module for module in backend.model.modules() if type(module).__module__ == kind.__module__]

    # With what an optimizer holds frozen, and without the loss's, as the first release counted.
    trained = sorted(backend.trained.names[each] for each in backend.trained.held() - backend.trained.of_loss)
    facts = {
        "what is trained": f"{len(trained)} tensors ({content_hash(trained)[:6]})",
        "the model's dropout": sorted({float(layer.p) for layer in layers_like(torch.nn.Dropout) if layer.p}),
    }
    facts |= {f"the companion {name}": checksum for name, checksum in companion_checksums(backend).items()}
    if type(backend.format) is ModelFormat:  # transformers changes its classes between releases.
        facts["the model's activation"] = sorted({type(layer).__name__ for layer in layers_like(torch.nn.ReLU)})
    return facts


class RunSpec:
    """Owns the digests. `measure` takes them on all ranks together, and then any one rank may compare."""

    def __init__(
        self,
        backend: Backend,
        data_pipeline: DataPipeline,
        val_dataset: Any,
        options: dict[str, Any],
        optimizers: Any,
        loss: dict[str, str],
    ) -> None:
        self.backend = backend
        self.data_pipeline = data_pipeline
        self.val_dataset = val_dataset
        self._eval_sets = {_eval_title(start): each for start, each in named_sets(val_dataset).items()}
        self.options = json.loads(json.dumps(options, default=str))
        self.settings = OptimizerSettings(backend.updaters, optimizers, backend.config.schedules)
        self.objects = self.settings.described | _model_facts(backend) | loss
        self.conditions = BitwiseConditions(backend, data_pipeline)
        self._data: dict[str, Digest] | None = None

    @cached_property
    def base(self) -> dict[str, str]:
        return base_checksum(self.backend)

    def measure(self) -> None:
        def digests() -> dict[str, Digest]:
            found = {name: of_eval_set(self.data_pipeline, dataset) for name, dataset in self._eval_sets.items()}
            if isinstance(self.val_dataset, Mix):
                shares = {name: f"{share:.9f}" for name, share in self.val_dataset.shares.items()}
                found["the weighting of the validation data"] = shares
            return {TRAINING_DATA: of_training_set(self.data_pipeline), **found}

        if self._data is None:
            everyones = self.backend.ranks.on_every_rank(digests)  # So that no rank's dataset is treated otherwise.
            self._data = everyones[0]
            warn_if_ranks_differ(TRAINING_DATA, [each[TRAINING_DATA] for each in everyones])
            _ = self.base

    @property
    def data(self) -> dict[str, Digest]:
        assert self._data is not None
        plan = self.data_pipeline.plan
        passed = {name: self.data_pipeline.first_in_eval.get(id(each)) for name, each in self._eval_sets.items()}
        if isinstance(plan, StreamPlan) and not fingerprint_of(plan.stream):
            passed[TRAINING_DATA] = plan.first_examples
        return {name: digest | (passed.get(name) or {}) for name, digest in self._data.items()}

    def sizes(self) -> dict[str, Any]:
        """What must not change in a run."""
        tensors = self.backend.live_tensors(self.backend.format.saves_frozen).items()
        shapes = {f"the shape of {name}": list(full_shape(each)) for name, each in tensors if torch.is_tensor(each)}
        return self.data_pipeline.identity() | optimizer_kinds(self.backend) | shapes

    def eval_data(self) -> dict[str, str]:
        sets = named_sets(self.val_dataset).items()
        return {start: str(getattr(dataset, "fingerprint", "")) for start, dataset in sets}

    def state_dict(self) -> dict[str, Any]:
        """For state.json and run.json."""
        facts = {"total_steps": self.data_pipeline.total_steps, "digests": self.data, "base_weights": self.base}
        return {"config": self.options, "objects": self.objects, **facts}

    def load_state_dict(self, state: Record) -> None:
        """A stream keeps its digest until its first examples pass again."""
        self._data = {name: digest or state.get("digests", {}).get(name, {}) for name, digest in self.data.items()}

    # Comparing. What an older release did not write down is not compared.

    def misfits(self, state: Record, of_weights_alone: bool = False) -> list[str]:
        """Why the checkpoint cannot be resumed at all."""
        saved, now = dict(state["identity"]), self.sizes()
        for key in saved.keys() ^ now.keys():  # A loss may gain or lose tensors, and may come to train them.
            if key.startswith(f"the shape of {LOSS}."):
                saved.pop(key, None)
                now.pop(key, None)
        # A fork may take other data. But a stream's position, and a reference's log-probabilities, are of the old data.
        is_bound_to_data = self.data_pipeline.data.is_stream or "reference" in (state.get("task") or {})
        if of_weights_alone or (FORKED_FROM in state and not is_bound_to_data):
            saved, now = ({key: each[key] for key in each if _is_of_weights(key)} for each in (saved, now))
        found = differences(saved, now)
        if is_other_base(state.get("base_weights"), self.base):
            found.insert(0, "the frozen base weights are not those that its adapter was trained on")
        return found

    def other_steps(self, state: Record) -> list[str]:
        """Why the steps hold other examples than they did in the checkpoint's run."""
        saved = {key: value for key, value in state["identity"].items() if not _is_of_weights(key)}
        return differences(saved, self.data_pipeline.identity())

    def other_data(self, trained: Record, reads_streams: bool = False) -> list[str]:
        saved, now = dict(trained.get("digests", {})), dict(self.data)
        for start, fingerprint in trained.get("eval_data", {}).items():
            if fingerprint:
                saved.setdefault(_eval_title(start), {"fingerprint": fingerprint})
        for name in [name for name in now if reads_streams and saved.get(name) and not now[name]]:
            if name in self._eval_sets:
                now[name] = of_eval_stream(self.data_pipeline, self._eval_sets[name])
            elif isinstance(self.data_pipeline.plan, StreamPlan):
                now[name] = of_training_stream(self.data_pipeline.plan)
        return [f"{name} has changed" for name in now if differ(saved.get(name, {}), now[name])]

    def other_options(self, trained: Record) -> list[str]:
        """Any that differ."""
        saved = {
            key: value for key, value in trained["config"].items() if key not in ("resume", "overwrite", "work_dir")
        }
        return _differences_in_both(saved | trained.get("objects", {}), self.options | self.objects)

    def other_recipe(self, trained: Record) -> list[str]:
        """The options that differ and would give another result."""
        deciding = DECIDING | (self.options.keys() - Config.model_fields.keys())
        if self.options["patience"] or any(updater.plateau is not None for updater in self.backend.updaters):
            deciding |= WHEN_TO_EVALUATE
        if "digests" in trained or trained.get("identity", {}).get("data fingerprint"):
            # A file may have moved. Its content is compared, and so are the shares of several.
            deciding -= {"train_data", "val_data", "encoding", "train_weights"}
        if trained.get("base_weights") and self.base:
            deciding -= {"model"}

        def chosen(options: Mapping[str, Any]) -> dict[str, Any]:
            found = {key: options[key] for key in options if key in deciding and not key.startswith(_AFTER_TRAINING)}
            return found | ({"task": Path(found["task"]).name} if "task" in found else {})

        return _differences_in_both(chosen(trained["config"]), chosen(self.options)) + _differences_in_both(
            trained.get("objects", {}), self.objects
        )

    def goes_another_way(self, trained: Record) -> bool:
        """Whether this Trainer would train other steps than those."""
        return bool(self.other_recipe(trained) or self.other_data(trained)) or (
            self.length_in(trained) != self.data_pipeline.total_steps
        )

    def length_in(self, trained: Record) -> int:
        config = trained["config"]
        return trained.get("total_steps") or self.data_pipeline.steps_for(config["max_steps"], config["num_epoch"])
