"""Parquet files, and what the `datasets` library has saved or fetched."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import SurestepError
from ...storage.files import read_json
from .json_records import decoded
from .records import Record, as_record


def is_saved_dataset(folder: Path) -> bool:
    """By what save_to_disk writes into its notes: other tools have files of the same names."""
    return "splits" in read_json(folder / "dataset_dict.json") or "_data_files" in read_json(folder / "state.json")


def saved_dataset(folder: Path) -> Any:
    from datasets import load_from_disk

    try:
        return load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
        raise SurestepError(f"{folder} is not a whole saved dataset: {error}. Save or copy it again.") from None


def _classes(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """The names of each column that holds a class, or a list of them."""
    kinds = {key: each[0] if isinstance(each, list) else each.get("feature", each) for key, each in features.items()}
    return {key: kind["names"] for key, kind in kinds.items() if "_type" in kind and "names" in kind}


def dataset_rows(name: str, dataset: Any) -> Iterator[Record]:
    classes = _classes(dataset.features.to_dict() if dataset.features else {})
    for number, row in enumerate(dataset, 1):
        yield as_record(f"{name} row {number}", _with_names(row, classes))


def _without_gaps(value: Any) -> Any:
    """Arrow gives each nested record every key that any has: one tool's arguments would show in another's call."""
    if isinstance(value, dict):
        return {key: _without_gaps(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_gaps(each) for each in value]
    return value


def _class_name(value: Any, names: list[str]) -> Any:
    """`datasets` stores a class as a number, and -1 for none."""
    if isinstance(value, list):
        return [_class_name(each, names) for each in value]
    return None if value is None or value < 0 else names[value]


def _with_names(row: dict[str, Any], classes: Mapping[str, list[str]]) -> dict[str, Any]:
    row = {key: _without_gaps(value) for key, value in row.items()}
    return row | {key: _class_name(row[key], names) for key, names in classes.items()}


def _json_parts(value: Any, kind: Any, path: Path) -> Any:
    """`datasets` stores a part whose shape varies, such as a chat's turns, as JSON text."""
    if isinstance(value, dict):
        return {key: _json_parts(each, kind.field(key).type, path) for key, each in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_json_parts(each, kind.value_type, path) for each in value]
    is_json = isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json"
    return decoded(value, path, 1) if is_json else value


def parquet_rows(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            notes = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            classes = _classes(notes.get("info", {}).get("features", {}))
            with_json = [column for column in file.schema_arrow if "arrow.json" in str(column.type)]
            rows = (row for batch in file.iter_batches(1000) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                row = _with_names(row, classes)
                row |= {column.name: _json_parts(row[column.name], column.type, path) for column in with_json}
                yield as_record(f"{path} row {number}", row)
    except (pyarrow.ArrowException, OSError) as error:
        raise SurestepError(f"{path} is not a whole Parquet file: {error} Export it again.") from None
