"""The ledger, which accounts for every record (row of a data file) that a built-in task reads.

Each record is trained on, scored, or left out for a reason that names an option. The datasets are made from the
ledger's entries, so the counts that it shows are those of the data in use.

The ledger also keeps scores honest: no input is both trained on and scored, unless `keep_overlap` is set. A new run
leaves such records out of training. A run that has begun may have trained on them, so there they are not scored.
"""

import base64
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ...errors import SurestepError
from ...messages import WrappedLogger
from ...storage.records import SplitRecord
from ..context import TaskContext
from ..option_types import VAL_SHARE
from ..readers.source import DataSource
from .examples import Cut, EncodedRecord, Encoder, chunk_records, tabulate_records
from .splits import SplitRule, choose_held_out, count_held_out
from .token_cache import TokenCache

log = WrappedLogger(__name__)

# The uses of a record. Any other use is a reason why it is left out, and is worded to follow "left out".
TRAINED = "trained on"
HELD_OUT = "held out"
SCORED = "scored"
ALSO_SCORED = "since the same input is scored (keep_overlap keeps them)"
ALSO_TRAINED = "since the run has trained on the same input (keep_overlap keeps them)"
NO_WEIGHT = "by a weight of 0 in train_weights"

_MAX_LOST_ANSWERS = 0.05  # The share of a training set's records whose answers may be lost to the length limit.
# A prompt such as "Write a poem" asks for any answer, so its records are only equal if their answers are too. A prompt
# counts as such if it has this many different answers, and they are more than this share of a set's records.
_OPEN_PROMPT_ANSWERS = 20
_OPEN_PROMPT_SHARE = 0.1


def is_scored(use: str) -> bool:
    """Return whether the records with this use form a validation or test set."""
    return use in (HELD_OUT, SCORED)


@dataclass(frozen=True)
class LengthLimit:
    """The option that limits the length of a task's answers."""

    option: str
    value: int
    is_given: bool  # Whether the user has chosen the limit or the truncation, and so accepts that answers are cut.
    largest: int  # The model cannot take a higher limit.
    other_way_out: str = ""  # A sentence for the error, on what to do if the limit cannot be raised.

    @property
    def reason(self) -> str:
        return f"since their answer lies beyond {self.option} {self.value}"


class Account:
    """The use of each record of one tokenized data source.

    Attributes:
        keys: A hash for each record, which is the same for those that must not be on both sides of a split.
        boundary: In running text, which is split by tokens, the position of the first token that is held out.
    """

    def __init__(self, source: DataSource, cache: TokenCache, default_use: str) -> None:
        self.source = source
        self.cache = cache
        self.keys = cache.records["input"]
        self.boundary = len(cache.ids)
        self._use_names = [default_use, *cache.reasons]
        self._uses = cache.records["reason"].astype(np.int16)  # Indices into `_use_names`.

    def has_use(self, *uses: str) -> np.ndarray:
        """Return a mask of the records that have one of these uses."""
        return np.isin(self._uses, [index for index, name in enumerate(self._use_names) if name in uses])

    def assign(self, records: np.ndarray, use: str) -> None:
        """Give `records`, which is a mask or an array of indices, a new use."""
        if use not in self._use_names:
            self._use_names.append(use)
        self._uses[records] = self._use_names.index(use)

    def change_default_use(self, use: str) -> None:
        """Give `use` to all records that have not been assigned another."""
        self._use_names[0] = use

    def example_indices(self, use: str) -> np.ndarray:
        """Return the indices in the cache of the examples of the records that have this use."""
        return self.cache.examples_of(self.has_use(use), for_training=not is_scored(use))

    def token_ranges(self, use: str) -> np.ndarray:
        """Return the start and the stop of each stretch of running text that has this use."""
        # The piece that the boundary lies in is listed as held out, but the tokens before the boundary are trained on.
        rows = self.cache.rows[self.cache.examples_of(self.has_use(use, HELD_OUT), for_training=True)]
        limits = (self.boundary, None) if use == HELD_OUT else (None, self.boundary)
        ranges = np.stack([rows[:, 0], rows[:, 0] + rows[:, 1]], axis=1).clip(*limits)
        return ranges[ranges[:, 0] < ranges[:, 1]]

    @property
    def unit(self) -> str:
        return "tokens of running text" if self.cache.is_running_text else "records"

    def count_uses(self) -> Counter[str]:
        """Return how many records have each use. Running text has no records of its own, so its tokens are counted."""
        weights = None
        if self.cache.is_running_text:
            weights = np.bincount(self.cache.record_of_example, self.cache.lengths, len(self._uses))
        totals = np.bincount(self._uses, weights, len(self._use_names))
        counts = Counter({name: int(total) for name, total in zip(self._use_names, totals, strict=True)})
        if self.cache.is_running_text and counts[HELD_OUT]:
            held_out = int(np.diff(self.token_ranges(HELD_OUT)).sum())
            counts[self._use_names[0]] += counts[HELD_OUT] - held_out
            counts[HELD_OUT] = held_out
        return +counts


class Ledger:
    """Decides the use of every record. Add the sources first, and then call `settle`.

    Args:
        context: Stores the decisions that a resume must keep.
        keep_overlap: Whether an input may be both trained on and scored.
        limit: The limit on the length of answers, if the task has answers.
        stored_split: How the training records were chosen, if the run has begun.
    """

    def __init__(
        self,
        context: TaskContext,
        keep_overlap: bool,
        limit: LengthLimit | None,
        stored_split: SplitRecord | None = None,
    ) -> None:
        self.accounts: dict[DataSource, Account] = {}
        self._context = context
        self._keep_overlap = keep_overlap
        self._limit = limit
        self._stored_split = stored_split
        self._stream_starts: dict[DataSource, np.ndarray] = {}  # A `RECORD_TABLE` of each stream's first records.
        self._open_prompts = np.empty(0, np.int64)
        self._keys_left_out = np.empty(0, np.int64)

    @property
    def _training(self) -> list[Account]:
        return [account for source, account in self.accounts.items() if source.option == "train_data"]

    @property
    def _evaluation(self) -> list[Account]:
        return [account for source, account in self.accounts.items() if source.option != "train_data"]

    def add(self, source: DataSource, cache: TokenCache) -> None:
        """Enter the records of a tokenized training, validation or test set."""
        is_training = source.option == "train_data"
        self.accounts[source] = Account(source, cache, TRAINED if is_training else SCORED)
        if is_training and self._limit:
            self._check_answers(source.name, cache.records, cache.place_of_record)

    def add_stream(self, source: DataSource, encoder: Encoder) -> None:
        """Enter a training set that is streamed. Only its first records can be checked before training."""
        records = next(chunk_records(source), None)
        if not records:
            return
        table = self._stream_starts[source] = tabulate_records(encoder.encode_or_leave_out(records), [])
        if self._limit:
            self._check_answers(f"the start of {source.name}", table, lambda index: records[index].place)
        if encoder.warnings.differs_from_format_1:
            self._context.task_state["corrects data"] = True

    def _check_answers(self, name: str, records: np.ndarray, place_of_record: Callable[[int], str]) -> None:
        """Refuse a training set if the length limit takes the answers of too many of its records."""
        limit = self._limit
        assert limit is not None
        if not self._context.checks_training_data:
            return
        is_lost = records["cut"] == Cut.WHOLE_ANSWER
        problem, other_way_out = "an answer that lies beyond", limit.other_way_out
        if is_lost.mean() <= _MAX_LOST_ANSWERS and not limit.is_given:
            is_lost = records["cut"] >= Cut.END_OF_ANSWER
            problem = "an answer that is cut off by"
            other_way_out = f"To train on the cut answers, give --{limit.option} {limit.value}."
        if is_lost.mean() <= _MAX_LOST_ANSWERS:
            return
        lengths = np.sort(np.where(records["cut"] >= Cut.END_OF_ANSWER, records["full_length"], 0))
        for_most = lengths[len(lengths) - 1 - math.floor(_MAX_LOST_ANSWERS * len(lengths))]
        if lengths[-1] <= limit.largest:
            serves = f"--{limit.option} {lengths[-1]} would keep all answers whole"
        else:
            serves = f"The longest needs {lengths[-1]} tokens, but the model reads at most {limit.largest}"
        if for_most < lengths[-1] and for_most <= limit.largest:
            serves += f", and --{limit.option} {for_most} would keep {1 - _MAX_LOST_ANSWERS:.0%} of the answers whole"
        raise SurestepError(
            f"{is_lost.sum():,} of the {len(records):,} records of {name} have {problem} {limit.option} {limit.value}, "
            f"the first at {place_of_record(int(is_lost.argmax()))}. {serves}. {other_way_out}".strip()
        )

    # Deciding the uses

    def settle(self, val_shares: Mapping[DataSource, float], rule: SplitRule, unused: Collection[DataSource]) -> None:
        """Hold out each training set's share for validation, and keep the trained and the scored inputs apart.

        `unused` are the training sets that have the weight 0 in a mix. They may still give a validation set.
        """
        training, evaluation = self._training, self._evaluation
        tables = [*(account.cache.records for account in training), *self._stream_starts.values()]
        self._open_prompts = _sorted_unique(map(_find_open_prompts, tables))
        for account in self.accounts.values():
            account.keys = self._keys_of(account.cache.records)

        split = self._context.task_state["split"] = self._find_split(list(val_shares.values()), unused)
        run_shares = dict(zip(val_shares, split["val_shares"], strict=True))
        self._keys_left_out = np.frombuffer(base64.b64decode(split["inputs_left_out"]), "<i8")
        _leave_out(training, TRAINED, self._keys_left_out, ALSO_SCORED)
        for account in training:
            self._check_not_empty(account, TRAINED)
            # In a mix, the other sets can give the validation data if one is too small for that.
            may_hold_out_nothing = len(training) > 1 and split["separates_inputs"] and not account.cache.is_running_text
            is_skipped = may_hold_out_nothing and len(_keys_with_use([account], TRAINED)) < 2
            if run_shares[account.source] and not is_skipped:
                self._hold_out(account, run_shares[account.source], rule, split["separates_inputs"])
            if self._limit:  # This comes after the split, since a record whose answer is lost can still be scored.
                account.assign(account.has_use(TRAINED) & (account.cache.records["examples"] == 0), self._limit.reason)
            if account.source in unused:
                account.change_default_use(NO_WEIGHT)
        if split["separates_inputs"]:
            _leave_out(training, TRAINED, _keys_with_use(training, HELD_OUT), ALSO_SCORED)
        if not self._keep_overlap:
            self._score_nothing_that_is_trained_on()
            self._check_streams()

        for account in training:
            if account.source not in unused:
                self._check_not_empty(account, TRAINED)
        for account in evaluation:
            self._check_not_empty(account, SCORED)
        if any(map(_differs_from_format_1, self.accounts.values())):
            self._context.task_state["corrects data"] = True

    def _find_split(self, val_shares: list[float], unused: Collection[DataSource]) -> SplitRecord:
        """Return the split of a run that has begun, if it suits the training data, and otherwise choose a new one."""
        context, stored = self._context, self._stored_split
        tables = [*(account.cache.records for account in self._training), *self._stream_starts.values()]
        digest = hashlib.sha256(b"".join(table["input"].tobytes() for table in tables)).hexdigest()[:16]
        if stored and stored.get("digest", digest) == digest:  # Format 1 has stored neither the digest nor the shares.
            return stored | {"digest": digest, "val_shares": self._keep_shares(stored, val_shares)}
        if stored and tables and context.is_eval and (context.eval_path or context.checkpoint_state):
            log.warning("train_data is not what the run was trained on, so no part of it is scored as held out.")
            return stored | {"digest": digest, "val_shares": [0] * len(val_shares)}

        keys = _keys_with_use([] if self._keep_overlap else self._evaluation, SCORED)
        if not self._stream_starts:  # Only the keys that occur are worth storing. A stream may have any.
            used = [account for account in self._training if account.source not in unused]
            keys = keys[_is_in_sorted(keys, _keys_with_use(used, TRAINED))]
        return {
            "digest": digest,
            "val_shares": val_shares,
            "separates_inputs": not self._keep_overlap,
            "inputs_left_out": base64.b64encode(keys.astype("<i8").tobytes()).decode(),
        }

    def _keep_shares(self, stored: SplitRecord, val_shares: list[float]) -> list[float]:
        """Return the shares that a run holds out. Others would put records that it has trained on into validation."""
        stored_shares = stored.get("val_shares", val_shares)
        is_eval = self._context.is_eval
        for share, stored_share in zip(val_shares, stored_shares, strict=True):
            # An evaluation that lacks the run's own options has the default share, which the user has not asked for.
            if share not in (0, stored_share) and not (is_eval and share == VAL_SHARE):
                raise SurestepError(
                    f"val_share is {share:g}, but the run has held out {stored_share:g} of its training data, and has "
                    f"trained on the rest. Give --val_data, or --val_share {stored_share:g}."
                )
        has_val_data = any(source.option == "val_data" for source in self.accounts)
        return stored_shares if is_eval or has_val_data else val_shares  # A fork may go on to train on all records.

    def _score_nothing_that_is_trained_on(self) -> None:
        """Leave out of the scores what is trained on. There is only such a thing if the run has begun."""
        trained_keys = _keys_with_use(self._training, TRAINED)
        for account in self.accounts.values():
            if account.cache.is_running_text and account.source.option == "train_data":
                continue  # Its held-out part begins inside a piece whose start is trained on.
            is_for_scoring = account.has_use(HELD_OUT, SCORED)
            is_overlap = is_for_scoring & _is_in_sorted(account.keys, trained_keys)
            # A run of format 1 that has scored nothing but its training data from the start must be able to go on.
            if account.source.is_strict or (is_overlap != is_for_scoring).any():
                account.assign(is_overlap, ALSO_TRAINED)

    def _check_streams(self) -> None:
        for source, records in self._stream_starts.items():
            if _is_in_sorted(self._keys_of(records), self._keys_left_out).all():
                raise SurestepError(
                    f"The first {len(records):,} records of {source.name} would all be left out {ALSO_SCORED}. Score "
                    "other data, or give --keep_overlap."
                )
        for account in self._evaluation if self._stream_starts else ():
            is_unknown = account.has_use(SCORED) & ~_is_in_sorted(account.keys, self._keys_left_out)
            if is_unknown.any():
                log.warning(
                    f"The stream has not left out {is_unknown.sum():,} inputs of {account.source.name} from the start. "
                    "If it has them, their scores are inflated. To look for them, give --eval_only --streaming false."
                )

    def _keys_of(self, records: np.ndarray) -> np.ndarray:
        is_open = np.isin(records["input"], self._open_prompts)
        return np.where(is_open, records["input"] ^ records["answer"], records["input"])

    def _hold_out(self, account: Account, share: float, rule: SplitRule, separates_inputs: bool) -> None:
        cache, name = account.cache, account.source.name
        records = np.flatnonzero(account.has_use(TRAINED))
        first_examples = cache.first_examples[records]
        if cache.is_running_text:  # Each record is one piece of the text. The last tokens are held out.
            lengths = cache.lengths[first_examples]
            ends = np.cumsum(lengths)
            trained_tokens = int(ends[-1]) - count_held_out(int(ends[-1]), share, name)
            piece = int(np.searchsorted(ends, trained_tokens, "right"))
            account.boundary = int(cache.rows[first_examples[piece], 0] + lengths[piece] - ends[piece]) + trained_tokens
            account.assign(records[piece:], HELD_OUT)
            return
        keys = account.keys[records] if separates_inputs else None
        values = cache.task_values[first_examples]
        example_counts = np.maximum(1, cache.records["examples"][records])  # One without its answer counts too.
        account.assign(records[choose_held_out(keys, values, example_counts, rule, share, name)], HELD_OUT)

    @staticmethod
    def _check_not_empty(account: Account, use: str) -> None:
        counts = account.count_uses()
        if not counts[use]:
            raise SurestepError(f"Nothing of {account.source.name} would be {use}: {_describe(counts, account.unit)}.")

    def uses_in_stream(self, encoded: list[EncodedRecord]) -> list[str]:
        """Return the use of each of the records that a stream has just read."""
        uses = [TRAINED if record.examples or not self._limit else self._limit.reason for record in encoded]
        if len(self._keys_left_out):
            keys = self._keys_of(tabulate_records(encoded, []))
            for index in np.flatnonzero(_is_in_sorted(keys, self._keys_left_out)):
                uses[index] = ALSO_SCORED
        return [record.left_out or use for record, use in zip(encoded, uses, strict=True)]

    # Showing them

    def describe(self) -> str:
        """Return a line for the training data, and one for the validation and test files if there are any."""
        training = _describe_accounts(self._training)
        if self._stream_starts:
            training = "streamed"
            if len(self._keys_left_out):
                training += f", without {len(self._keys_left_out):,} inputs that are for scoring"
        if len(self._open_prompts):
            training += (
                f"; for {len(self._open_prompts):,} prompts with many answers, only equal answers count as equal"
            )
        scored = {
            option: _describe_accounts([each for each in self._evaluation if each.source.option == option])
            for option in ("val_data", "test_data")
        }
        lines = [
            training and f"train_data: {training}",
            "; ".join(f"{option}: {text}" for option, text in scored.items() if text),
        ]
        return "\n".join(filter(None, lines))


def describe_uses(counts: Counter[str]) -> str:
    """Return a text such as "9 trained on + 1 left out since ...". The counts of the records in use come first."""
    in_use = [use for use in (TRAINED, HELD_OUT, SCORED) if counts[use]]
    parts = [f"{counts[use]:,} {use}" for use in in_use]
    parts += [f"{count:,} left out {reason}" for reason, count in counts.items() if count and reason not in in_use]
    return " + ".join(parts)


def _describe(counts: Counter[str], unit: str) -> str:
    return f"{counts.total():,} {unit} = {describe_uses(counts)}"


def _describe_accounts(accounts: list[Account]) -> str:
    counts_by_unit: dict[str, Counter[str]] = {}
    cut_count = 0
    for account in accounts:
        counts_by_unit.setdefault(account.unit, Counter()).update(account.count_uses())
        records = account.cache.records
        cut_count += np.count_nonzero(records["cut"][account.has_use(TRAINED)])
        cut_count += np.count_nonzero(records["is_scored_cut"][account.has_use(HELD_OUT, SCORED)])
    text = ", and ".join(_describe(counts, unit) for unit, counts in counts_by_unit.items())
    return f"{text}; {cut_count:,} of those in use are truncated" if cut_count else text


def _sorted_unique(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return the sorted, distinct hashes of all `arrays`. With the counts NumPy sorts, and is much quicker."""
    return np.unique(np.concatenate([np.empty(0, np.int64), *arrays]), return_counts=True)[0]


def _keys_with_use(accounts: list[Account], use: str) -> np.ndarray:
    return _sorted_unique(account.keys[account.has_use(use)] for account in accounts)


def _is_in_sorted(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Return `np.isin(keys, sorted_keys)`, without sorting `sorted_keys` again in each call."""
    if not len(sorted_keys):
        return np.zeros(len(keys), bool)
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


def _leave_out(accounts: list[Account], use: str, sorted_keys: np.ndarray, reason: str) -> None:
    for account in accounts:
        account.assign(account.has_use(use) & _is_in_sorted(account.keys, sorted_keys), reason)


def _find_open_prompts(records: np.ndarray) -> np.ndarray:
    """Return the hashes of the inputs that do not tell their records apart, such as the prompt "Write a poem"."""
    inputs, counts = np.unique(records["input"], return_counts=True)
    needed = 2 if len(inputs) == 1 else max(_OPEN_PROMPT_ANSWERS, math.floor(_OPEN_PROMPT_SHARE * len(records)) + 1)
    frequent = inputs[counts >= needed]
    return frequent[[len(_sorted_unique([records["answer"][records["input"] == each]])) >= needed for each in frequent]]


def _differs_from_format_1(account: Account) -> bool:
    """Return whether format 1, which had no ledger, may have made other datasets of the source."""
    cache = account.cache
    is_any_left_out = not account.has_use(TRAINED, HELD_OUT, SCORED, NO_WEIGHT).all()
    has_eval_examples = cache.records["eval_examples"].any()
    return bool(cache.differs_from_format_1 or is_any_left_out or has_eval_examples)
