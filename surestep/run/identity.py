"""What this Trainer would train, to compare with what a checkpoint or run.json says was trained."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..backend import Backend
from ..backend.checksum import base_checksum, companion_checksums, is_other_base
from ..config import Config
from ..config.options import Data, Losses, Optimization, Start
from ..config.secrets import may_be_the_same, redacted
from ..data import sample
from ..data.datasets import named_sets
from ..data.digest import Digest, content_hash, differ, fingerprint_of
from ..data.feed import Feed
from ..data.mix import Mix
from ..data.stream import StreamPlan
from ..messages import differences
from ..optim.settings import OptimizerSettings
from ..storage.holdings import FORKED_FROM
from ..storage.lineage import Record
from ..storage.model_format import ModelFormat
from ..storage.tensors import LOSS, full_shape
from .conditions import Conditions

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


def optimizer_kinds(backend: Backend) -> dict[str, str]:
    return {f"optimizer {each.name}".strip(): each.kind for each in backend.updaters}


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


class Identity:
    """Owns the digests. `measure` takes them on all ranks together, and then any one rank may compare."""

    def __init__(
        self,
        backend: Backend,
        feed: Feed,
        val_dataset: Any,
        options: dict[str, Any],
        optimizers: Any,
        loss: dict[str, str],
    ) -> None:
        self.backend = backend
        self.feed = feed
        self.val_dataset = val_dataset
        self._eval_sets = {_eval_title(start): each for start, each in named_sets(val_dataset).items()}
        self.options = json.loads(json.dumps(options, default=str))
        self.settings = OptimizerSettings(backend.updaters, optimizers, backend.config.schedules)
        self.objects = self.settings.described | _model_facts(backend) | loss
        self.conditions = Conditions(backend, feed)
        self._data: dict[str, Digest] | None = None

    @cached_property
    def base(self) -> dict[str, str]:
        return base_checksum(self.backend)

    def measure(self) -> None:
        def digests() -> dict[str, Digest]:
            found = {name: sample.of_eval_set(self.feed, dataset) for name, dataset in self._eval_sets.items()}
            if isinstance(self.val_dataset, Mix):
                shares = {name: f"{share:.9f}" for name, share in self.val_dataset.shares.items()}
                found["the weighting of the validation data"] = shares
            return {TRAINING_DATA: sample.of_training_set(self.feed), **found}

        if self._data is None:
            everyones = self.backend.ranks.on_every_rank(digests)  # So that no rank's dataset is treated otherwise.
            self._data = everyones[0]
            sample.warn_if_ranks_differ(TRAINING_DATA, [each[TRAINING_DATA] for each in everyones])
            _ = self.base

    @property
    def data(self) -> dict[str, Digest]:
        assert self._data is not None
        plan = self.feed.plan
        passed = {name: self.feed.first_in_eval.get(id(each)) for name, each in self._eval_sets.items()}
        if isinstance(plan, StreamPlan) and not fingerprint_of(plan.stream):
            passed[TRAINING_DATA] = plan.first_examples
        return {name: digest | (passed.get(name) or {}) for name, digest in self._data.items()}

    def sizes(self) -> dict[str, Any]:
        """What must not change in a run."""
        tensors = self.backend.live_tensors(self.backend.format.saves_frozen).items()
        shapes = {f"the shape of {name}": list(full_shape(each)) for name, each in tensors if torch.is_tensor(each)}
        return self.feed.identity() | optimizer_kinds(self.backend) | shapes

    def eval_data(self) -> dict[str, str]:
        sets = named_sets(self.val_dataset).items()
        return {start: str(getattr(dataset, "fingerprint", "")) for start, dataset in sets}

    def state_dict(self) -> dict[str, Any]:
        """For state.json and run.json."""
        facts = {"total_steps": self.feed.total_steps, "digests": self.data, "base_weights": self.base}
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
        is_bound_to_data = self.feed.data.is_stream or "reference" in (state.get("task") or {})
        if of_weights_alone or (FORKED_FROM in state and not is_bound_to_data):
            saved, now = ({key: each[key] for key in each if _is_of_weights(key)} for each in (saved, now))
        found = differences(saved, now)
        if is_other_base(state.get("base_weights"), self.base):
            found.insert(0, "the frozen base weights are not those that its adapter was trained on")
        return found

    def other_steps(self, state: Record) -> list[str]:
        """Why the steps hold other examples than they did in the checkpoint's run."""
        saved = {key: value for key, value in state["identity"].items() if not _is_of_weights(key)}
        return differences(saved, self.feed.identity())

    def other_data(self, trained: Record, reads_streams: bool = False) -> list[str]:
        saved, now = dict(trained.get("digests", {})), dict(self.data)
        for start, fingerprint in trained.get("eval_data", {}).items():
            if fingerprint:
                saved.setdefault(_eval_title(start), {"fingerprint": fingerprint})
        for name in [name for name in now if reads_streams and saved.get(name) and not now[name]]:
            if name in self._eval_sets:
                now[name] = sample.of_eval_stream(self.feed, self._eval_sets[name])
            elif isinstance(self.feed.plan, StreamPlan):
                now[name] = sample.of_training_stream(self.feed.plan)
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
            self.length_in(trained) != self.feed.total_steps
        )

    def length_in(self, trained: Record) -> int:
        config = trained["config"]
        return trained.get("total_steps") or self.feed.steps_for(config["max_steps"], config["num_epoch"])
