"""The one small all-gather before a step, in which the ranks tell each other the weights of their micro-batches.

A micro-batch's weight is the number of items, such as labels, that its loss is the mean of. Weights come as a dict: the
key "" is always first and holds the default, and any further keys name the losses that have a weight of their own.

Afterwards the ranks know the step's total weights, and any rank's request to stop or save. All ranks must also run
equally many micro-batches, because forward and backward passes can contain collectives. So a rank that has too few
adds dummy batches: valid batches that it runs at weight 0.
"""

import zlib
from collections.abc import Sequence

import torch

from ..backend import Ranks
from ..data.containers import map_tensors
from ..data.plan import DUMMY, LossWeights, MicroBatch, Step
from ..errors import SurestepError

# A rank without a micro-batch does not know how many weights there are, so the message has a fixed number of slots.
_WEIGHT_SLOTS = 30
# The columns of one rank's message. The slots for the weights begin at `_FIRST_WEIGHT`.
_REQUESTS, _MICRO_BATCH_COUNT, _NEEDS_ORDER, _KEYS_HASH, _FIRST_WEIGHT = range(5)


def sum_weights(all_weights: Sequence[LossWeights]) -> LossWeights:
    """Add up the weights of some micro-batches, key by key and in the given order."""
    totals = dict(all_weights[0]) if all_weights else {}
    for weights in all_weights[1:]:
        if weights.keys() != totals.keys():
            raise SurestepError(
                f"batch_weight gave the keys {_named_keys(totals)}, then {_named_keys(weights)}. It must return the "
                "same keys for every batch."
            )
        for key, weight in weights.items():
            totals[key] += weight
    return totals


def _named_keys(weights: LossWeights) -> list[str]:
    """Return the keys that the user's `batch_weight` has named. The first key is the default one, and is left out."""
    return list(weights)[1:]


class StepExchange:
    """Runs the exchange on several ranks, and makes the dummy batches.

    `bitwise` is the option that asks for bit-identical results on any number of ranks.
    """

    def __init__(self, ranks: Ranks, *, bitwise: bool) -> None:
        self._ranks = ranks
        self._bitwise = bitwise
        self._spare: MicroBatch | None = None  # What a rank repeats in a step in which it has no batch of its own.

    def run(
        self, step: Step, usable: list[MicroBatch], real: list[MicroBatch], local_totals: LossWeights, requests: int
    ) -> tuple[list[MicroBatch], LossWeights, int]:
        """Return the micro-batches that this rank must run, the step's total weights, and all ranks' request bits.

        `usable` are this rank's micro-batches that have a weight. The data pipeline may have added a dummy batch
        already, and `real` are the usable ones without it. `local_totals` is the sum of the real ones' weights, and
        `requests` holds this rank's requests, such as to stop or save, as bit flags.

        A rank without a real micro-batch does not know the weights' keys, so the totals that it gets may be empty. It
        does not need them, since it runs only dummy batches.
        """
        needs_order = self._bitwise and _order_matters(step.micro_batches)
        keys_hash = zlib.crc32("\n".join(local_totals).encode())
        messages = self._ranks.exchange([requests, len(real), needs_order, keys_hash, *_fill_slots(local_totals)])
        # The weights are summed by position, which needs the same keys on every rank that has a real micro-batch.
        if len({message[_KEYS_HASH] for message in messages if message[_MICRO_BATCH_COUNT]}) > 1:
            # The keys differ, so this call raises the error that names them.
            sum_weights([totals for totals in self._ranks.gather(local_totals) if totals])
        for message in messages:
            requests |= int(message[_REQUESTS])
        counts = [int(message[_MICRO_BATCH_COUNT]) for message in messages]
        template = self._dummy_template(usable, counts)
        if any(message[_NEEDS_ORDER] for message in messages):
            micro_batches, totals = self._arrange_in_order(real, template)
            return micro_batches, totals, requests

        totals = {
            key: sum(message[column] for message in messages) for column, key in enumerate(local_totals, _FIRST_WEIGHT)
        }
        missing = max(counts) - len(real)
        return real + [MicroBatch(DUMMY, (), batch=template.batch) for _ in range(missing)], totals, requests

    def _dummy_template(self, usable: Sequence[MicroBatch], counts: list[int]) -> MicroBatch:
        """Return the micro-batch that this rank's dummies repeat. `counts` are the ranks' numbers of real ones.

        The first time that some rank has no real micro-batch, the busiest rank sends one, which all ranks keep.
        """
        only_some_ranks_have_batches = any(counts) and not all(counts)
        if self._spare is None and only_some_ranks_have_batches:
            sender = counts.index(max(counts))
            spare = None
            if self._ranks.rank == sender:
                spare = MicroBatch(DUMMY, (), batch=map_tensors(torch.Tensor.cpu, usable[-1].batch))
            self._spare = self._ranks.gather(spare)[sender]
        if usable:
            return usable[-1]
        return self._spare or MicroBatch(DUMMY, ())  # Without a spare, no rank has a batch, and no dummy will be run.

    def _arrange_in_order(
        self, real: Sequence[MicroBatch], template: MicroBatch
    ) -> tuple[list[MicroBatch], LossWeights]:
        """Return this rank's micro-batches and the total weights, ordered so that all sums match a single process's.

        Under `bitwise`, the ranks run the step's micro-batches in rounds: number i belongs to round `i // dp_size`. A
        micro-batch without labels is not run. A dummy takes its place, so that the later ones stay in their rounds.
        """
        dp_size = self._ranks.dp_size
        weights_by_index: dict[int, LossWeights] = {}
        for rank_weights in self._ranks.gather({micro.index: micro.weights for micro in real}):
            weights_by_index |= rank_weights
        indices = sorted(weights_by_index)

        real_by_round = {micro.index // dp_size: micro for micro in real}
        micro_batches = []
        for round_number in sorted({index // dp_size for index in indices}):
            if round_number in real_by_round:
                micro_batches.append(real_by_round[round_number])
            else:
                # This dummy may run before the batch that it repeats, and a model may change its batch in place.
                micro_batches.append(MicroBatch(DUMMY, (), batch=map_tensors(torch.clone, template.batch)))
        return micro_batches, sum_weights([weights_by_index[index] for index in indices])


def _fill_slots(totals: LossWeights) -> list[float]:
    """Return the weights' values, padded with zeros to the same length on every rank."""
    if len(totals) > _WEIGHT_SLOTS:
        raise SurestepError(
            f"batch_weight gave {len(_named_keys(totals))} weights. It must return fewer than {_WEIGHT_SLOTS}."
        )
    return [*totals.values()] + [0.0] * (_WEIGHT_SLOTS - len(totals))


def _order_matters(micro_batches: Sequence[MicroBatch]) -> bool:
    """Return whether a bit-identical result needs the slower, ordered exchange.

    The fast one is enough if all weights are whole numbers, which add up exactly in any order, and no micro-batch
    lacks labels.
    """
    for micro in micro_batches:
        if not micro.weights or not all(float(weight).is_integer() for weight in micro.weights.values()):
            return True
    return False
