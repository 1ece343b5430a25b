"""Converts the records of an older run directory into those of records.py, as they are read.

This is the only module that knows older formats. It works in memory and never writes, so a read-only directory can be
opened. A directory changes only when training goes on in it, and may then hold checkpoints of both formats.
records.py says what each key means, including those with terse names such as "use", "asked" and "decided".

The files are a checkpoint's state.json, the run's run.json, and the surestep.json of an "export" (a saved model, such
as best/ or final/). A "task state" is what a built-in task, such as classification, stores in them: its labels or
vocabulary (under "numbering"), its LoRA settings, and so on. A "launch" is a run's first start, or a resume.

Format 1 has an early and a late form. The early one has no run ids, no hashes of the datasets ("digests") and no task
state, and records a run's end only in status.json. The missing keys are derived where possible. Otherwise they get an
empty value, and a resume does not compare empty values.

The built-in tasks no longer decode and tokenize files exactly as they did in format 1. A migrated record lists which of
these may have changed under "reader_changes", so that run/reader_changes.py can let the run resume all the same.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import SurestepError
from . import files
from .records import (
    FORMAT,
    BatchSizes,
    CheckpointState,
    Digests,
    Ending,
    ExportRecord,
    LaunchRecord,
    Options,
    ReaderChange,
    RunRecord,
    SpecRecord,
    StatusRecord,
    TaskState,
    extract_spec,
)

# The options of format 1 that decide which examples a built-in task makes. Those of the first group name files.
DATA_PATH_OPTIONS = ("train_data", "val_data", "model", "chat_template")
DATA_OPTIONS = (
    "val_share", "train_weights", "encoding", "max_examples", "streaming", "shuffle_buffer", "max_length",
    "max_target_length", "truncation", "packing", "separator", "as_chat", "add_tokens", "prefix", "source_lang",
    "target_lang", "problem", "text_column", "label_column", "prompt_column", "completion_column", "chosen_column",
    "rejected_column", "source_column", "target_column",
)  # fmt: skip

# The values that format 1 used where a task's state lacks these keys.
_UNRECORDED_DECISIONS: TaskState = {
    "embedding rows": 0,  # 0 means that the embedding keeps the pretrained model's size.
    "whole token layers": [],
    "trained tokens": [],
    "problem": "single_label",
    "auto class": None,
    "frozen modules": [],
    "modules without lora": [],
    "packs examples": True,
    "split": {"separates_inputs": False, "inputs_left_out": ""},
}
_FORMAT_1_ENCODINGS = ("cp1252", "gb18030", "cp932", "cp949")
_MAX_CHARACTER_TOKENIZER_BYTES = 1 << 20  # A larger tokenizer.json is a pretrained model's, and is slow to parse.


def check_format(stored: Any, place: Path | str) -> None:
    """Refuse the JSON object `stored`, which was read at `place`, if a newer surestep wrote it."""
    version = stored.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise SurestepError(
            f"{place} has format {version}, and this version of surestep reads formats up to {FORMAT}. Upgrade "
            "surestep."
        )


def needs_migration(stored: Any) -> bool:
    """Return whether the JSON object `stored` is a state.json or a run.json of format 1."""
    return stored.get("format") == 1 and isinstance(stored.get("config"), dict)


# state.json


def migrate_state(stored: Any, place: Path | str) -> CheckpointState:
    """Return the state.json `stored` in the current format. `place` is the checkpoint's folder, or its URL."""
    check_format(stored, place)
    if not needs_migration(stored):
        return stored
    state = stored | {"format": FORMAT}
    state.pop("corrections", None)
    # These defaults say that no hook has unfrozen a parameter or changed a setting, and that no spike was seen.
    state.setdefault("trained", {"ever": [], "moved": {}, "joinings": [], "modes": {}})
    state.setdefault("moved_settings", [])
    state["meter"] = {"recent": [], "recent_norms": {}, "marks": {}} | stored["meter"]

    task = stored.get("task") or {}
    state["reader_changes"] = _find_reader_changes(task)
    state["task"] = _migrate_task_state(task, state["config"])
    if "task" in state["config"] and not task:
        state["task"] |= _recover_task_state(state["config"], place)

    if "total_steps" not in stored:
        state["total_steps"] = _count_planned_steps(state["config"], state)
        state["objects"] = {}
        state["base_weights"] = {}
        state["digests"] = _make_digests(state)
    if "ending" not in stored:
        state["ending"] = _make_ending(state, reason=None) if state["step"] >= state["total_steps"] else None
    return state


def _find_reader_changes(stored_task_state: Any) -> list[ReaderChange]:
    """Return how the built-in tasks' reading of files has changed since they wrote this task state."""
    # Format 1 numbered the versions of its tokenization under "edition". The second version is the last one.
    if stored_task_state.get("edition") == 2:
        return ["decoding", "corrections"]
    return ["decoding", "tokenization", "corrections"]


def redecode_stored_labels(state: CheckpointState, task_state: TaskState) -> list[str]:
    """Return the labels or vocabulary characters that the checkpoint `state` has stored, correctly decoded.

    Format 1 could detect only a few encodings, and so may have stored garbled text. Each of those encodings is
    undone in turn, until the result includes all labels or characters of the current `task_state`.
    """
    stored = state["task"].get("numbering", [])
    current = set(task_state.get("numbering", []))
    if "decoding" not in state["reader_changes"] or current <= set(stored):
        return stored
    for old_encoding, new_encoding in itertools.product(_FORMAT_1_ENCODINGS, task_state.get("encodings", [])):
        with suppress(UnicodeError):
            respelled = [label.encode(old_encoding).decode(new_encoding) for label in stored]
            if current <= set(respelled):
                return respelled
    return stored


def _migrate_task_state(stored: Any, config: Options) -> TaskState:
    if "task" not in config:  # The run was started by a user's script, so it has no task.
        return stored
    task_state = _UNRECORDED_DECISIONS | stored
    task_state["began in format 1"] = True
    if task_state.get("use"):
        task_state["use"] = task_state["use"] | {"older_decoding": True}
    for key in ("edition", "own numbering", "router loss"):
        task_state.pop(key, None)
    return task_state


def _recover_task_state(config: Options, place: Path | str) -> TaskState:
    """Return what the options and the run's other files reveal of a task state that the early form did not record."""
    recovered: TaskState = {}
    rank = config.get("lora_rank")
    if isinstance(rank, int) and rank:
        recovered["lora"] = {
            "r": rank,
            "lora_alpha": config.get("lora_alpha") or 2 * rank,
            "target_modules": config.get("lora_targets"),
            "base_model_name_or_path": config.get("model"),
        }
    if not isinstance(place, Path):  # Of a checkpoint in a mirror, only state.json has been downloaded.
        return recovered
    modules_to_save = _read_modules_to_save(place)
    if modules_to_save:
        recovered["whole modules"] = modules_to_save
    for name in ("final", "best"):
        numbering = _read_characters(place.parent / name) or _read_labels(place.parent / name, config)
        if numbering:
            recovered["numbering"] = numbering
            break
    return recovered


def _read_modules_to_save(checkpoint: Path) -> list[str]:
    """Return the modules that were trained in full beside an adapter, which peft calls `modules_to_save`."""
    try:
        entries_by_rank = json.loads((checkpoint / "shards.json").read_bytes())
    except (OSError, ValueError):  # Verifying the checkpoint will report it.
        return []
    modules = set()
    for entry in itertools.chain.from_iterable(entries_by_rank):
        module, marker, _ = entry["name"].removeprefix("base_model.model.").partition(".modules_to_save.")
        if marker:
            modules.add(module)
    return sorted(modules)


def _read_characters(export: Path) -> list[str]:
    """Return the vocabulary of the built-in character-level GPT in `export`, by id. It is empty for other models."""
    path = export / "tokenizer.json"
    if not path.is_file() or path.stat().st_size > _MAX_CHARACTER_TOKENIZER_BYTES:
        return []
    model = files.read_json(path).get("model", {})
    if model.get("type") != "BPE" or model.get("merges"):
        return []
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    characters = tokens[2:]  # The end token and the unknown token come first.
    return characters if all(len(character) == 1 for character in characters) else []


def _read_labels(export: Path, config: Options) -> list[str]:
    """Return the labels of the classifier in `export`, in the order of its rows. It is empty for other models."""
    model_kwargs = config.get("model_kwargs")
    is_renamed = isinstance(model_kwargs, dict) and bool(model_kwargs.keys() & {"id2label", "label2id", "num_labels"})
    if config["task"] != "classification" or is_renamed:
        return []
    labels = files.read_json(export / "config.json").get("id2label", {})
    return [labels[number] for number in sorted(labels, key=int)]


def _make_digests(state: CheckpointState) -> Digests:
    """Return the digests that follow from the datasets' fingerprints, which the early form did record."""
    digests = {
        f"the validation data {prefix.removesuffix('/')}".strip(): {"fingerprint": fingerprint}
        for prefix, fingerprint in state["eval_data"].items()
        if fingerprint
    }
    fingerprint = state["identity"]["data fingerprint"]
    if fingerprint:
        is_stream = not state["identity"]["dataset length"]
        digests["the training data"] = {} if is_stream else {"fingerprint": fingerprint}
    return digests


def _count_planned_steps(config: Any, state: CheckpointState) -> int:
    """Return the run's length under the options `config`, with epochs as long as those of the checkpoint `state`."""
    if config.get("max_steps") or not state:
        return config.get("max_steps") or 0
    if state["epoch"]:
        steps_per_epoch = round(state["step"] / state["epoch"])
    else:
        identity = state["identity"]
        rounding = math.floor if identity["drop_last"] else math.ceil
        steps_per_epoch = rounding(identity["dataset length"] / identity["global_batch_size"])
    return math.ceil(round(config["num_epoch"] * steps_per_epoch, 6))


def _make_ending(state: Any, reason: str | None) -> Ending:
    return {
        "step": state["step"],
        "total_steps": state["total_steps"],
        "patience": state["config"]["patience"],
        "reason": reason,
    }


# run.json


def migrate_run_record(
    stored: Any, place: Path | str, newest: CheckpointState, status: StatusRecord, final: ExportRecord
) -> RunRecord:
    """Return the run.json `stored` in the current format.

    The early form lacks facts that the run's other files have. These are the state of the `newest` checkpoint, the
    `status`, and the record of the `final` export. Any of them may be empty.
    """
    check_format(stored, place)
    if not needs_migration(stored):
        return stored
    record = stored | {"format": FORMAT}
    launches = stored.get("launches", [])
    record["reader_changes"] = _find_reader_changes(launches[-1].get("decided", {}) if launches else {})
    if "total_steps" not in stored:
        if stored.get("finished") and newest:  # A finished run was trained as its last checkpoint says.
            record |= extract_spec(newest)
        else:
            record |= _guess_spec(stored["config"], newest)

    if "id" not in stored and launches:
        # All copies of a run.json agree on the first launch, so a remote copy of the run gets the same id.
        run_id = hashlib.sha256(json.dumps(launches[0], sort_keys=True).encode()).hexdigest()[:16]
        ending = _find_ending(newest, status, final)
        record |= {"id": run_id, "rewinds": [], "replaces": None, "ending": None, "finished": False}
        if ending:
            # Even a launch that trained nothing put its options into run.json. The checkpoint has the true ones.
            record |= extract_spec(newest)
            record |= {"ending": ending | {"figures": {}, "run": {"id": run_id, "rewinds": []}}, "finished": True}

    if launches:
        record["launches"] = [_migrate_launch(launch, record["config"], newest) for launch in launches]
    if "forked_from" in stored:
        origin = stored["forked_from"]
        inherited = [_migrate_launch(launch, record["config"], newest) for launch in origin.get("launches", [])]
        record["forked_from"] = origin | {"launches": inherited}
    return record


def _guess_spec(config: Options, newest: CheckpointState) -> SpecRecord:
    """Return the keys that describe the training and that the early form lacks. Only `total_steps` can be derived."""
    return {"objects": {}, "total_steps": _count_planned_steps(config, newest), "digests": {}, "base_weights": {}}


def _find_ending(newest: CheckpointState, status: StatusRecord, final: ExportRecord) -> Ending | None:
    """Return how a run of the early form finished, or None if it did not get as far as writing final/."""
    if not newest:
        return None
    step = newest["step"]
    if status.get("status") == "finished" and status.get("step") == step:
        return newest["ending"] or _make_ending(newest, status.get("reason"))
    return newest["ending"] if final.get("step") == step else None


def _migrate_launch(stored: Any, run_config: Options, newest: CheckpointState) -> LaunchRecord:
    sizes: BatchSizes = {}
    if newest:
        sizes = {"global_batch_size": newest["identity"]["global_batch_size"], "batch_size": newest["batch_size"]}
    launch = {"config": run_config, "sizes": sizes, "job": None, "device": None} | stored
    if "task" in launch["config"]:  # The command line records the given options ("asked") and the task's state.
        if "asked" not in launch:
            launch["asked"] = _guess_given_options(launch["config"])
        launch["decided"] = _migrate_task_state(launch.get("decided", {}), launch["config"])
        launch.setdefault("started_in", None)
    return launch


def _guess_given_options(config: Options) -> Options:
    """Return the options that the user is taken to have given: those that are not at their defaults."""
    from ..config import Config  # pydantic is slow to import, and most readers do not get here.

    defaults = dict(Config())
    options = {name: value for name, value in config.items() if name not in defaults or value != defaults[name]}
    # These two are inferred from other options unless they are given, so their stored values always count as given.
    return options | {name: config[name] for name in ("save_strategy", "eval_strategy") if name in config}


# surestep.json


def migrate_export_record(stored: Any, place: Path | str) -> ExportRecord:
    """Return the surestep.json `stored` in the current format."""
    check_format(stored, place)
    if stored.get("format") != 1:
        return stored
    record = stored | {"format": FORMAT, "has_memory_names": True}
    if record.get("use") and isinstance(record["use"], dict):
        record["use"] = record["use"] | {"older_decoding": True}
    return record


def refuse_ambiguous_decoding(source_name: str, guessed_encodings: Collection[str]) -> None:
    """Raise an error if a data file has an encoding that format 1 could not detect. It is for models of that format.

    Such a model may have been trained on garbled text, and only the user knows which decoding suits it.
    """
    for encoding in sorted(set(guessed_encodings).difference(_FORMAT_1_ENCODINGS)):
        raise SurestepError(
            f"{source_name} is encoded in {encoding}. The older surestep that trained this model read such files as "
            "cp1252, unless --encoding was given. If the model was trained on Unicode files or with --encoding, give "
            f"--encoding {encoding}. If it was trained on a file like this one, it has learned the garbled text: give "
            "--encoding cp1252, or better, train it again."
        )
