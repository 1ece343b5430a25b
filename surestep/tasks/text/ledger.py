"""The ledger, which accounts for every record (row of a data file) that a built-in task reads.

Each record is trained on, scored, or left out for a reason that is named. The datasets are made from the
ledger's entries, so the counts that it shows are those of the data in use.

The ledger also keeps scores honest: no input is both trained on and scored, unless `keep_overlap` is set. A new run
leaves such records out of training. A run that has begun may have trained on them, so there they are not scored.
trained_inputs.py remembers what it has trained on, even if its training files have changed or are gone.
"""

import base64
import hashlib
import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from ...callbacks import Callback
from ...errors import SurestepError
from ...messages import WrappedLogger
from ...storage import trained_inputs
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
from .trained_inputs import SaveTrainedInputs, TrainedInputs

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

    Attributes:
        callbacks: The callbacks that a task needs in order to store what it trains on. `settle` sets them.
    """

    def __init__(
        self,
        context: TaskContext,
        keep_overlap: bool,
        limit: LengthLimit | None,
        stored_split: SplitRecord | None = None,
    ) -> None:
        self.accounts: dict[DataSource, Account] = {}
        self.callbacks: list[Callback] = []
        self._context = context
        self._keep_overlap = keep_overlap
        self._limit = limit
        self._stored_split = stored_split
        # The split with which the weights have been trained so far: the run's own, or for a new run that of the run
        # whose model it starts from. `_earlier` has the inputs that they were trained on, if those are known.
        run, self._earlier_split = context.run_directory, stored_split or SplitRecord()
        if context.earlier_run:
            run, self._earlier_split = context.earlier_run
        self._earlier = TrainedInputs.read(run, self._earlier_split.get("trained_inputs"))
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
        self._keys_left_out = _decode_keys(split["inputs_left_out"])
        _leave_out(training, TRAINED, self._keys_left_out, ALSO_SCORED)
        has_other_data = self._differs_from_earlier_data(split, run_shares, rule)
        if has_other_data and self._earlier and not self._keep_overlap:
            split["inputs_held_out"] = _encode_keys(self._choose_untrained_keys(self._earlier, run_shares, rule))
        for account in training:
            self._check_not_empty(account, TRAINED)
            # In a mix, the other sets can give the validation data if one is too small for that.
            may_hold_out_nothing = len(training) > 1 and split["separates_inputs"] and not account.cache.is_running_text
            is_skipped = may_hold_out_nothing and len(_keys_with_use([account], TRAINED)) < 2
            if run_shares[account.source] and not is_skipped:
                self._hold_out(account, run_shares[account.source], rule, split)
            if self._limit:  # This comes after the split, since a record whose answer is lost can still be scored.
                account.assign(account.has_use(TRAINED) & (account.cache.records["examples"] == 0), self._limit.reason)
            if account.source in unused:
                account.change_default_use(NO_WEIGHT)
        if split["separates_inputs"]:
            _leave_out(training, TRAINED, _keys_with_use(training, HELD_OUT), ALSO_SCORED)
        self._check_earlier_inputs(split, has_other_data)
        self._separate_from_trained_inputs(split)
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
        if stored and self._is_stored_data(digest):
            return stored | {"digest": digest, "val_shares": self._keep_shares(stored, val_shares)}
        if stored and tables and context.is_eval and (context.evaluated_checkpoint or context.checkpoint_state):
            log.warning("train_data is not what the run was trained on, so no part of it is used for validation.")
            return stored | {"digest": digest, "val_shares": [0] * len(val_shares)}

        keys = _keys_with_use([] if self._keep_overlap else self._evaluation, SCORED)
        if not self._stream_starts:  # Only the keys that occur are worth storing. A stream may have any.
            used = [account for account in self._training if account.source not in unused]
            keys = keys[_is_in_sorted(keys, _keys_with_use(used, TRAINED))]
        return {
            "digest": digest,
            "val_shares": val_shares,
            "separates_inputs": not self._keep_overlap,
            "inputs_left_out": _encode_keys(keys),
        }

    def _is_stored_data(self, digest: str) -> bool:
        """Return whether the stored split is one of this training data. Format 1 has stored no digest."""
        return (self._stored_split or {}).get("digest", digest) == digest

    def _differs_from_earlier_data(
        self, split: SplitRecord, shares: Mapping[DataSource, float], rule: SplitRule
    ) -> bool:
        """Return whether the usual choice of records to hold out may include some that the weights were trained on."""
        earlier_split = self._earlier_split
        if not earlier_split or "inputs_held_out" in split:
            return False
        if earlier_split.get("digest", split["digest"]) != split["digest"]:
            return True
        had_other_split = "inputs_held_out" in earlier_split or earlier_split.get("val_shares") != split["val_shares"]
        if had_other_split and not self._stored_split:
            return True
        return split["separates_inputs"] and self._would_hold_out_trained(shares, rule)

    def _would_hold_out_trained(self, shares: Mapping[DataSource, float], rule: SplitRule) -> bool:
        """Return whether `rule` now picks a record that was trained on, as it may once labels have been corrected."""
        for account in self._training:
            records = np.flatnonzero(account.has_use(TRAINED))
            can_split = shares[account.source] and len(_sorted_unique([account.keys[records]])) > 1
            if self._earlier and can_split and not account.cache.is_running_text:
                chosen = _choose_records(account, records, shares[account.source], rule, separates_inputs=True)
                if _is_in_sorted(account.keys[chosen], self._earlier.trained).any():
                    return True
        return False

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

    def _choose_untrained_keys(
        self, earlier: TrainedInputs, shares: Mapping[DataSource, float], rule: SplitRule
    ) -> np.ndarray:
        """Return the keys to hold out of changed data: those that were held out before, and a share of the new inputs.

        Of running text, it returns all pieces that have not been trained on. `_hold_out` takes the last of them.
        """
        chosen = []
        for account in self._training:
            if not shares[account.source]:
                continue
            is_untrained = account.has_use(TRAINED) & ~_has_keys(account, earlier.trained)
            is_chosen = is_untrained & (account.cache.is_running_text | _has_keys(account, earlier.held_out))
            new = np.flatnonzero(is_untrained & ~is_chosen)
            if len(_sorted_unique([account.keys[new]])) > 1:
                is_chosen[_choose_records(account, new, shares[account.source], rule, separates_inputs=True)] = True
            chosen.append(account.keys[is_chosen])
        return _sorted_unique(chosen)

    def _check_earlier_inputs(self, split: SplitRecord, has_other_data: bool) -> None:
        """Note in `split` if the weights were trained on unknown inputs, and refuse to evaluate what may be those."""
        context, stored = self._context, self._earlier_split
        has_complete_list = self._earlier is not None and not stored.get("has_unlisted_inputs")
        is_unknown = not has_complete_list and (has_other_data or context.earlier_run is not None)
        if is_unknown or self._stream_starts:
            split["has_unlisted_inputs"] = True
        if self._keep_overlap:
            return
        if not stored:
            if "options" in context.inference_config:
                log.info("The model is outside its run directory, so records that it was trained on are not left out.")
        elif context.is_eval:
            # The training files can stand in for the list, if they are the run's own and it has trained on no others.
            lacks_inputs = self._earlier is None and (has_other_data or "inherited_inputs" in stored)
            if stored.get("has_unlisted_inputs") or "digest" not in stored:  # No stored hash identifies its files.
                lacks_inputs = not self._training_tables
            if lacks_inputs:
                raise SurestepError(
                    "The records that the run has trained on would inflate the metrics, and its run directory has no "
                    "complete list of them. Restore its trained_inputs/ folder, or give the unchanged files that it "
                    "was trained on as --train_data, or give --keep_overlap to evaluate all records."
                )
        elif "forked_from" in context.checkpoint_state or not self._stored_split:
            if is_unknown:
                self._refuse_unchecked_evaluation()
            if any(split["val_shares"]) and not len(_keys_with_use(self._training, HELD_OUT)):
                raise SurestepError(
                    "No part of train_data can be held out for validation, since the starting weights were trained on "
                    "those records. Give --val_data, --val_share 0 to train without validation, or --keep_overlap."
                )

    def _refuse_unchecked_evaluation(self) -> None:
        """Refuse to evaluate any record, except those that the earlier run is known to have kept out of training."""
        evaluated = _sorted_unique([_keys_with_use(self._training, HELD_OUT), _keys_with_use(self._evaluation, SCORED)])
        kept_out = _decode_keys(self._earlier_split.get("inputs_left_out", ""))
        if _is_in_sorted(evaluated, kept_out).all():
            return
        way_out = "Give --keep_overlap to evaluate them anyway."
        if self._context.earlier_run:
            way_out += " If that run's data is unrelated, copy the model out of its directory, and start from the copy."
        raise SurestepError(
            "The starting weights may have been trained on the records that this run would evaluate, which would "
            "inflate its metrics. Their run has no complete list of its records: it streamed them, an older surestep "
            f"trained it, or its trained_inputs/ folder is lost. {way_out}"
        )

    def _separate_from_trained_inputs(self, split: SplitRecord) -> None:
        """Evaluate nothing that the weights have been trained on, and list those inputs for later commands."""
        earlier = self._earlier or TrainedInputs(np.empty(0, np.int64), np.empty(0, np.int64))
        own_keys = _sorted_unique(map(_list_trained_keys, self._training))
        inherited_keys = earlier.trained[~_is_in_sorted(earlier.trained, own_keys)]
        is_list_missing = self._earlier is None and "inherited_inputs" in split
        if is_list_missing:
            inherited_keys = _decode_keys(split["inherited_inputs"])
        elif len(inherited_keys):
            scored = [account.cache.records for account in self._evaluation]
            keys = _sorted_unique(key for table in scored for key in (table["input"], table["input"] ^ table["answer"]))
            split["inherited_inputs"] = _encode_keys(keys[_is_in_sorted(keys, inherited_keys)])

        trained_keys = _sorted_unique([own_keys, inherited_keys])
        if not self._keep_overlap:  # A new run has already left its own overlaps out of training.
            self._score_nothing_that_is_trained_on(trained_keys if self._stored_split else earlier.trained)
        if len(trained_keys) and not (self._context.is_eval or is_list_missing):
            held_out_keys = _sorted_unique([_keys_with_use(self._training, HELD_OUT), earlier.held_out])
            content = TrainedInputs(trained_keys, held_out_keys).to_bytes()
            split["trained_inputs"] = trained_inputs.name_for(content)
            self.callbacks = [SaveTrainedInputs(content)]

    def _score_nothing_that_is_trained_on(self, trained_keys: np.ndarray) -> None:
        """Leave out the validation and test records that have one of these keys, since training cannot be undone."""
        for account in self.accounts.values():
            if account.cache.is_running_text and account.source.option == "train_data":
                continue  # Its held-out part begins inside a piece whose start is trained on.
            scored = np.flatnonzero(account.has_use(HELD_OUT, SCORED))
            is_overlap = _has_keys(account, trained_keys)[scored]
            # A run of format 1 that has scored nothing but its training data from the start must be able to go on.
            if account.source.is_strict or not is_overlap.all():
                account.assign(scored[is_overlap], ALSO_TRAINED)

    def _check_streams(self) -> None:
        for source, records in self._stream_starts.items():
            if _is_in_sorted(self._keys_of(records), self._keys_left_out).all():
                raise SurestepError(
                    f"The first {len(records):,} records of {source.name} would all be left out {ALSO_SCORED}. "
                    "Evaluate on other data, or give --keep_overlap."
                )
        for account in self._evaluation if self._stream_starts else ():
            is_unknown = account.has_use(SCORED) & ~_is_in_sorted(account.keys, self._keys_left_out)
            if not is_unknown.any():
                continue
            problem = (
                f"{account.source.name} has {is_unknown.sum():,} inputs that the run did not keep out of its streamed "
                "training data, so it may have trained on them. To evaluate only those that it has not trained on, "
                "give --eval_only --streaming false."
            )
            if account.source.is_strict:
                raise SurestepError(f"{problem} To evaluate them all, give --keep_overlap.")
            log.warning(problem)  # A run of format 1 must be able to go on with the files that it has scored.

    def _keys_of(self, records: np.ndarray) -> np.ndarray:
        keys = records["input"].copy()
        is_open = _is_in_sorted(keys, self._open_prompts)
        keys[is_open] ^= records["answer"][is_open]
        return keys

    def _hold_out(self, account: Account, share: float, rule: SplitRule, split: SplitRecord) -> None:
        cache = account.cache
        records = np.flatnonzero(account.has_use(TRAINED))
        is_allowed = np.ones(len(records), bool)
        if "inputs_held_out" in split:
            is_allowed = _is_in_sorted(account.keys[records], _decode_keys(split["inputs_held_out"]))
        if cache.is_running_text:  # Each record is one piece of the text. The last tokens are held out.
            first_examples = cache.first_examples[records]
            lengths = cache.lengths[first_examples]
            ends = np.cumsum(lengths)
            trained_tokens = int(ends[-1]) - count_held_out(int(ends[-1]), share, account.source.name)
            trained_tokens = int(ends[~is_allowed].max(initial=trained_tokens))
            piece = int(np.searchsorted(ends, trained_tokens, "right"))
            if piece < len(records):
                piece_end = int(cache.rows[first_examples[piece], 0] + lengths[piece])
                account.boundary = piece_end - int(ends[piece]) + trained_tokens
                account.assign(records[piece:], HELD_OUT)
        elif "inputs_held_out" in split:
            account.assign(records[is_allowed], HELD_OUT)
        else:
            account.assign(_choose_records(account, records, share, rule, split["separates_inputs"]), HELD_OUT)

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
                training += f", without {len(self._keys_left_out):,} inputs that are evaluated"
        if len(self._open_prompts):
            training += (
                f"; for {len(self._open_prompts):,} prompts with many answers, "
                "records count as duplicates only if their answers are equal too"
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


def _has_keys(account: Account, sorted_keys: np.ndarray) -> np.ndarray:
    """Return a mask of the records that `sorted_keys` has, whichever prompts counted as open when those were made."""
    inputs, answers = account.cache.records["input"], account.cache.records["answer"]
    return _is_in_sorted(inputs, sorted_keys) | _is_in_sorted(inputs ^ answers, sorted_keys)


def _encode_keys(keys: np.ndarray) -> str:
    return base64.b64encode(keys.astype("<i8").tobytes()).decode()


def _decode_keys(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<i8")


def _list_trained_keys(account: Account) -> np.ndarray:
    """Return the keys of the records that are trained on, including a piece of running text whose start is."""
    is_trained = account.has_use(TRAINED)
    cache = account.cache
    if cache.is_running_text:
        held_out = np.flatnonzero(account.has_use(HELD_OUT))
        is_trained[held_out] = cache.rows[cache.first_examples[held_out], 0] < account.boundary
    return account.keys[is_trained]


def _choose_records(
    account: Account, records: np.ndarray, share: float, rule: SplitRule, separates_inputs: bool
) -> np.ndarray:
    """Return those of `records`, which are indices, that `rule` holds out."""
    cache = account.cache
    keys = account.keys[records] if separates_inputs else None
    values = cache.task_values[cache.first_examples[records]]
    example_counts = np.maximum(1, cache.records["examples"][records])  # One without its answer counts too.
    return records[choose_held_out(keys, values, example_counts, rule, share, account.source.name)]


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
