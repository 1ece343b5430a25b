"""Finds out what the user's loss is the mean of, so that the result does not depend on how a step is cut.

Gradient accumulation, data parallelism and evaluation all combine the losses of several batches as a weighted mean. A
batch's weight must be the number of items that its loss is the mean of. Before the first step, loss_check.py computes
the loss of a few training batches whole and in parts, and finds the count under which the parts add up to the whole.
The run then weighs its micro-batches by that count, and its checkpoints store it. If no count fits and a step has
several micro-batches, the run is refused.

An evaluation starts from the same count. It is confirmed on the first set that is evaluated, because the model may
read another mask in eval mode, and `train_batch_fn` does not run there.

None of this happens for a built-in task, or if the user has given a `batch_weight`.
"""

from collections.abc import Mapping, Set
from dataclasses import replace

import torch

from ..backend import Backend
from ..data.loss_counts import DEFAULT, EXAMPLES, SUMMED, Count
from ..data.pipeline import DataPipeline
from ..data.plan import LossWeights, Step
from ..data.probe_batches import ProbeSource
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage.records import LossCountsRecord
from ..user_types import Batch, Dataset, StateDict
from .balance import estimate_token_budget
from .loss_check import Finding, LossCheck
from .objective import Objective, Scalar, weight_for
from .probe_passes import ProbePasses

log = WrappedLogger(__name__)

# The weight of a batch without items, under a clamped count. It adds next to nothing to the step's total, and the
# batch's loss is scaled up to make up for it.
_NO_ITEMS = 2.0**-24


class LossCounts:
    """The count of each term of the loss, in training or in evaluation.

    Attributes:
        by_key: The counts, by the keys of the terms.
        is_default: Whether the weights that the loader has counted are right as they are.
        is_after_batch_fn: Whether a count needs the batch that `batch_fn` and `train_batch_fn` make.
        summed: The keys of the terms that are sums.
        clamped: The keys of the terms that have a value even in a batch without items.
    """

    def __init__(self, by_key: Mapping[str, Count]) -> None:
        self.by_key = dict(by_key)
        self.is_default = all(count == DEFAULT for count in by_key.values())
        self.is_after_batch_fn = any(count.is_after_batch_fn for count in by_key.values())
        self.summed = [key for key, count in by_key.items() if count == SUMMED]
        self.clamped = [key for key, count in by_key.items() if count.is_clamped]

    def weigh(self, loaded: Batch, batch: Batch, num_examples: int, default: LossWeights) -> LossWeights:
        """Return a batch's weights. `loaded` is the collator's batch, `batch` the model's, `default` the loader's."""
        weights = {}
        for key, count in self.by_key.items():
            if count == DEFAULT:
                weights[key] = weight_for(default, key) if default else 0.0
                continue
            try:
                weights[key] = count.measure(batch if count.is_after_batch_fn else loaded, num_examples)
            except (LookupError, AttributeError, TypeError, RuntimeError) as error:
                raise SurestepError(
                    f'The "{key}" is a mean over {count.describe()}, which cannot be counted in this batch '
                    f"({type(error).__name__}: {error}). Give batch_weight=lambda batch: <what the loss averages over>."
                ) from error
            if count.is_clamped:
                weights[key] = weights[key] or _NO_ITEMS
        if not any(weights.values()):
            return {}
        if len(set(self.by_key.values())) == 1:  # Other outputs, such as an accuracy, are taken to be over the same.
            return {"": next(iter(weights.values()))}
        return {"": float(num_examples)} | weights

    def scale_empty_terms(
        self, scalars: dict[str, Scalar], weights: LossWeights, totals: LossWeights | None = None
    ) -> dict[str, Scalar]:
        """Return `scalars` such that a clamped term of a batch without items counts as that of one item.

        `totals` are the weights of the whole step, which may have no item either.
        """
        for key in self.clamped:
            if key in scalars and weight_for(weights, key) == _NO_ITEMS:
                total = min(weight_for(totals, key), 1.0) if totals else 1.0
                scalars = scalars | {key: torch.as_tensor(scalars[key]).float() * (total / _NO_ITEMS)}
        return scalars

    def describe(self) -> str:
        """Return a text such as "a mean over len(batch[1])"."""
        texts = {key: _describe_count(count) for key, count in self.by_key.items()}
        if len(set(texts.values())) == 1:
            return next(iter(texts.values()))
        return "; ".join(f"{key} is {text}" for key, text in texts.items())


def _describe_count(count: Count) -> str:
    if count == SUMMED:
        return "a sum, so the micro-batches' losses are added"
    if count == EXAMPLES:
        return "a mean over the examples"
    if count == DEFAULT:
        return "a mean over the labels, or over the examples if there are none"
    when = ", counted after batch_fn and train_batch_fn" if count.is_after_batch_fn else ""
    return f"a mean over {count.describe()}{when}"


class LossNormalization:
    """Holds the run's counts, and finds them when they are first needed. All ranks call its methods together.

    Args:
        is_known: Whether the weights need no check, since the user or a built-in task has given them.
        has_own_step: Whether a subclass of the Trainer may change the loss before it is back-propagated.

    Attributes:
        training: The counts for training.
        evaluation: The counts for evaluation.
        awaits_step: Whether the check needs the first step's batches, since the training set can be read only once.
        corrects_older_run: Whether the run's earlier losses, by an earlier version of surestep, were weighed wrongly.
    """

    def __init__(
        self,
        backend: Backend,
        pipeline: DataPipeline,
        objective: Objective,
        passes: ProbePasses,
        is_known: bool,
        has_own_step: bool,
    ) -> None:
        self._pipeline = pipeline
        self._ranks = backend.ranks
        self._check = LossCheck(backend, pipeline, objective, passes)
        self._has_own_step = has_own_step
        # The divisor of one of torch's own losses is known, unless the labels change after they were counted.
        is_known = is_known or objective.is_sum
        has_torch_loss = objective.torch_loss is not None
        to_device = pipeline.to_device
        self._checks_evaluation = not is_known and not (has_torch_loss and to_device.batch_fn is None)
        self._checks_training = self._checks_evaluation or (not is_known and to_device.train_batch_fn is not None)
        self._finding: Finding | None = None
        self._is_evaluation_checked = False
        self._is_older_run = False
        self.awaits_step = False
        self.corrects_older_run = False
        self.training = self.evaluation = LossCounts({})

    # Training

    def prepare_training(self, find_anew: bool = False) -> None:
        """Find the counts, unless a checkpoint has brought them. Refuse a loss that depends on how a step is cut.

        `find_anew` says that there is no checkpoint, or that its code or its data was another.
        """
        if find_anew:
            self._forget()
        self._find_training_counts()
        self._refuse_if_cut_matters()

    def check_first_step(self, step: Step) -> None:
        """Like `prepare_training`, but with the batches of a loaded step. Call it while `awaits_step` is set."""
        if step.is_epoch_marker or step.is_skipped:
            return
        self._adopt(self._check.run_on_step(step))
        self._refuse_if_cut_matters()
        if self.describe():  # The banner has been printed by now.
            log.info(f"The loss is {self.describe()}.")

    def _find_training_counts(self) -> None:
        if self._finding is None and self._checks_training and self._pipeline.data.dataset is not None:
            finding = self._check.run(ProbeSource(self._pipeline), {})
            self.awaits_step = finding is None
            if finding is not None:
                self._adopt(finding)

    def _adopt(self, finding: Finding) -> None:
        self.awaits_step = False
        if self._has_own_step and SUMMED in finding.counts.values():
            problem = "The loss is a sum, and your Trainer's own step may divide it or add to it"
            finding = replace(finding, counts={}, problem=problem)
        if self._is_older_run and finding.differs_from_default and not self._cut_matters(finding):
            self.corrects_older_run = True
            log.info(
                f"The loss is {LossCounts(finding.counts).describe()}. An earlier version of surestep started this "
                "run, and weighted its micro-batches differently. The run continues with the correct weighting, so its "
                "loss may jump."
            )
        self._finding = finding
        self.training = LossCounts(finding.counts)
        if not self._is_evaluation_checked and self._checks_evaluation:
            self.evaluation = self.training if self._pipeline.to_device.train_batch_fn is None else LossCounts({})

    def _cut_matters(self, finding: Finding) -> bool:
        """Return whether no count fits, and a step has micro-batches that the loss does not see together."""
        if not finding.problem:
            return False
        sizes = self._pipeline.sizes
        lengths = self._pipeline.data.lengths
        seen_together = sizes.dp_size if finding.gathers else 1
        if sizes.budget:
            return lengths is None or estimate_token_budget(sizes, lengths).micro_batches > seen_together
        return min(sizes.global_batch, self._pipeline.size or sizes.global_batch) > sizes.batch_size * seen_together

    def _refuse_if_cut_matters(self) -> None:
        finding = self._finding
        if finding is None or not self._cut_matters(finding):
            return
        sizes = self._pipeline.sizes
        if finding.gathers:
            remedy = f"set batch_size to {-(-sizes.global_batch // sizes.dp_size)}, so that nothing is accumulated"
        elif sizes.dp_size > 1:
            remedy = "call surestep.gather_rows in it, and do not accumulate"
        else:
            remedy = f"set batch_size to {sizes.global_batch}, the global_batch_size"
        raise SurestepError(
            f"{finding.problem}. So the result would depend on how a step is split into micro-batches.\n"
            "If the loss is a mean, add: batch_weight=lambda batch: <the number of items that it averages over>\n"
            'If it adds up means over different things, return each under a "*_loss" key of its own, and no "loss". '
            "For a model that is not yours, do that in a loss_fn.\n"
            f"If it couples the examples of a batch, as in-batch negatives or a Dice loss do, {remedy}. To train on "
            "the plain mean of the micro-batches' losses anyway, add: batch_weight=lambda batch: 1"
        )

    def check_optional_terms(self, keys: Set[str]) -> None:
        """Raise if a term that only some micro-batches of a step have was too rare for the check to see it."""
        unchecked = sorted(keys - self.training.by_key.keys())
        if unchecked and self._checks_training:
            raise SurestepError(
                f'Only some micro-batches of this step have a "{unchecked[0]}", and none had it when the loss was '
                "checked at the start, so it is not known how to weight it. Add: batch_weight=lambda batch: "
                f'{{"{unchecked[0]}": <the number of items that it averages over>, <the same for the other keys>}}'
            )

    def describe(self) -> str:
        """Return the banner's text about the loss."""
        if self._finding is None or self._finding.problem:
            return ""
        if self._finding.unchecked:
            return f"assumed to be {_describe_count(DEFAULT)}; not checked, since {self._finding.unchecked}"
        return "" if self.training.is_default else self.training.describe()

    # Evaluation

    def prepare_evaluation(self, dataset: Dataset) -> LossCounts:
        """Return the counts for an evaluation. The first call confirms them on `dataset`."""
        if self._checks_evaluation and not self._is_evaluation_checked:
            self._find_training_counts()
        if self._checks_evaluation and not self._is_evaluation_checked:
            self._is_evaluation_checked = True
            finding = self._check.run(ProbeSource(self._pipeline, dataset), self.evaluation.by_key)
            if finding is not None and finding.counts:
                self.evaluation = LossCounts(finding.counts)
        return self.evaluation

    # Checkpoints

    def state_dict(self) -> StateDict:
        """Return what has been found so far, as an entry for state.json."""
        record: LossCountsRecord = {}
        if self._finding is not None:
            record["training"] = _to_json(self.training)
            record["problem"] = self._finding.problem
            record["unchecked"] = self._finding.unchecked
            record["gathers"] = self._finding.gathers
        if self._is_evaluation_checked:
            record["evaluation"] = _to_json(self.evaluation)
        return {"loss_counts": record}

    def load_state_dict(self, state: StateDict) -> None:
        """Take over the counts in a checkpoint's state.json, so that a resumed run weighs as it did before."""
        if not self._checks_training:
            return
        record = state.get("loss_counts")
        self._forget()
        self._is_older_run = record is None
        if record and "training" in record:
            counts = _from_json(record["training"])
            self._adopt(Finding(counts, record["problem"], record["unchecked"], record["gathers"]))
        if record and "evaluation" in record and self._checks_evaluation:
            self.evaluation = LossCounts(_from_json(record["evaluation"]))
            self._is_evaluation_checked = True

    def _forget(self) -> None:
        self._finding = None
        self._is_evaluation_checked = False
        self._is_older_run = False
        self.corrects_older_run = False
        self.training = self.evaluation = LossCounts({})


def _to_json(counts: LossCounts) -> dict[str, dict[str, object]]:
    return {key: count._asdict() for key, count in counts.by_key.items()}


def _from_json(stored: Mapping[str, Mapping[str, object]]) -> dict[str, Count]:
    return {key: Count.from_json(fields) for key, fields in stored.items()}
