"""The ledger, which accounts for every record (row of a data file) that a built-in task reads.

Each record is trained on, scored, or left out for a reason that is named. The datasets are made from the
ledger's entries, so the counts that it shows are those of the data in use.

The ledger also keeps scores honest: no input is both trained on and scored, unless `keep_overlap` is set. A new run
leaves such records out of training. A run that has begun may have trained on them, so there they are not scored.
"""

import base64
import hashlib
import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from ...errors import SurestepError
from ...messages import WrappedLogger
from ...storage.records import SplitRecord
from ..context import TaskContext
from ..option_types import VAL_SHARE
from ..readers.source import DataSource
from .accounts import (
    ALSO_SCORED,
    ALSO_TRAINED,
    HELD_OUT,
    NO_WEIGHT,
    SCORED,
    TRAINED,
    Account,
    describe_accounts,
    describe_counts,
)
from .examples import EncodedRecord, Encoder, chunk_records, tabulate_records
from .length_limit import LengthLimit
from .splits import SplitRule, choose_held_out, count_held_out
from .token_cache import TokenCache

log = WrappedLogger(__name__)

# A prompt such as "Write a poem" asks for any answer, so its records are only equal if their answers are too. A prompt
# counts as such if it has this many different answers, and they are more than this share of a set's records.
_OPEN_PROMPT_ANSWERS = 20
_OPEN_PROMPT_SHARE = 0.1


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

    @property
    def _training_tables(self) -> list[np.ndarray]:
        """The `RECORD_TABLE` of each training set. That of a stream has only its first records."""
        return [*(account.cache.records for account in self._training), *self._stream_starts.values()]

    def add(self, source: DataSource, cache: TokenCache) -> None:
        """Enter the records of a tokenized training, validation or test set."""
        is_training = source.option == "train_data"
        self.accounts[source] = Account(source, cache, TRAINED if is_training else SCORED)
        if is_training and self._limit and self._context.checks_training_data:
            self._limit.check_answers(source.name, cache.records, cache.place_of_record)

    def add_stream(self, source: DataSource, encoder: Encoder) -> None:
        """Enter a training set that is streamed. Only its first records can be checked before training."""
        records = next(chunk_records(source), None)
        if not records:
            return
        table = self._stream_starts[source] = tabulate_records(encoder.encode_or_leave_out(records), [])
        if self._limit and self._context.checks_training_data:
            self._limit.check_answers(f"the start of {source.name}", table, lambda index: records[index].place)
        if encoder.warnings.differs_from_format_1:
            self._context.task_state["corrects data"] = True

    # Deciding the uses

    def settle(self, val_shares: Mapping[DataSource, float], rule: SplitRule, unused: Collection[DataSource]) -> None:
        """Hold out each training set's share for validation, and keep the trained and the scored inputs apart.

        `unused` are the training sets that have the weight 0 in a mix. They may still give a validation set.
        """
        training, evaluation = self._training, self._evaluation
        self._open_prompts = _sorted_unique(map(_find_open_prompts, self._training_tables))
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
        if self._stored_split and not self._keep_overlap:
            self._score_nothing_that_is_trained_on()
        if not self._keep_overlap:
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
        tables = self._training_tables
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
        """Score nothing that is trained on. This is for a run that has begun, whose training set must stay."""
        trained_keys = _keys_with_use(self._training, TRAINED)
        for account in self.accounts.values():
            if account.cache.is_running_text and account.source.option == "train_data":
                continue  # Its held-out part begins inside a piece whose start is trained on.
            scored = np.flatnonzero(account.has_use(HELD_OUT, SCORED))
            is_overlap = _is_in_sorted(account.keys[scored], trained_keys)
            # A run of format 1 that has scored nothing but its training data from the start must be able to go on.
            if account.source.is_strict or not is_overlap.all():
                account.assign(scored[is_overlap], ALSO_TRAINED)

    def _check_streams(self) -> None:
        for source, records in self._stream_starts.items():
            if _is_in_sorted(self._keys_of(records), self._keys_left_out).all():
                raise SurestepError(
                    f"The first {len(records):,} records of {source.name} would all be left out {ALSO_SCORED}. Score "
                    "other data, or give --keep_overlap."
                )
        for account in self._evaluation if self._stream_starts else ():
            is_unknown = account.has_use(SCORED) & ~_is_in_sorted(account.keys, self._keys_left_out)
            if not is_unknown.any():
                continue
            problem = (
                f"{account.source.name} has {is_unknown.sum():,} inputs that the run did not keep out of its stream, "
                "so it may have trained on them. To score only the others, give --eval_only --streaming false."
            )
            if account.source.is_strict:
                raise SurestepError(f"{problem} To score them all, give --keep_overlap.")
            log.warning(problem)  # A run of format 1 must be able to go on with the files that it has scored.

    def _keys_of(self, records: np.ndarray) -> np.ndarray:
        keys = records["input"].copy()
        is_open = _is_in_sorted(keys, self._open_prompts)
        keys[is_open] ^= records["answer"][is_open]
        return keys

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
            raise SurestepError(
                f"Nothing of {account.source.name} would be {use}: {describe_counts(counts, account.unit)}."
            )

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
        training = describe_accounts(self._training)
        if self._stream_starts:
            training = "streamed"
            if len(self._keys_left_out):
                training += f", without {len(self._keys_left_out):,} inputs that are for scoring"
        if len(self._open_prompts):
            training += (
                f"; for {len(self._open_prompts):,} prompts with many answers, only equal answers count as equal"
            )
        scored = {
            option: describe_accounts([each for each in self._evaluation if each.source.option == option])
            for option in ("val_data", "test_data")
        }
        lines = [
            training and f"train_data: {training}",
            "; ".join(f"{option}: {text}" for option, text in scored.items() if text),
        ]
        return "\n".join(filter(None, lines))


def _sorted_unique(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return the sorted, distinct hashes of all `arrays`. Asking for counts makes NumPy use a much faster method."""
    return np.unique(np.concatenate([np.empty(0, np.int64), *arrays]), return_counts=True)[0]


def _keys_with_use(accounts: list[Account], use: str) -> np.ndarray:
    return _sorted_unique(account.keys[account.has_use(use)] for account in accounts)


def _is_in_sorted(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Return `np.isin(keys, sorted_keys)`, several times as fast.

    The keys are hashes, so a table of the last bits of `sorted_keys` rules out most of the others without a search.
    """
    mask = (1 << (8 * len(sorted_keys)).bit_length()) - 1
    has_last_bits = np.zeros(mask + 1, bool)
    has_last_bits[sorted_keys & mask] = True
    is_in = has_last_bits[keys & mask]
    candidates = keys[is_in]
    is_in[is_in] = sorted_keys.take(np.searchsorted(sorted_keys, candidates), mode="clip") == candidates
    return is_in


def _leave_out(accounts: list[Account], use: str, sorted_keys: np.ndarray, reason: str) -> None:
    for account in accounts:
        account.assign(account.has_use(use) & _is_in_sorted(account.keys, sorted_keys), reason)


def _find_open_prompts(records: np.ndarray) -> np.ndarray:
    """Return the hashes of the inputs that do not tell their records apart, such as the prompt "Write a poem"."""
    if not records["answer"].any():
        return np.empty(0, np.int64)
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
