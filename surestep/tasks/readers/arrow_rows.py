"""Reads Arrow data as records: Parquet files, and datasets that the `datasets` library has saved or downloaded.

Each row becomes a `Record`, which holds the row's values by column name, and its location for error messages.

Arrow changes how some values are stored: class names become integers, nested dicts gain null keys, and irregular values
become JSON strings. This module reverses those changes, so that the rows match the JSON that the dataset was made from.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import SurestepError
from ...storage.files import read_json
from ...user_types import Dataset
from .json_records import decode_json
from .records import Record, make_record

if TYPE_CHECKING:
    from pyarrow import DataType


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote `folder`. Other tools use these file names, so the content is checked."""
    return "splits" in read_json(folder / "dataset_dict.json") or "_data_files" in read_json(folder / "state.json")


def load_saved_dataset(folder: Path) -> Dataset:
    """Return the `Dataset` or `DatasetDict` that `save_to_disk` wrote to `folder`."""
    from datasets import load_from_disk

    try:
        return load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
        raise SurestepError(f"{folder} is not a complete saved dataset: {error}. Save or copy it again.") from None


def read_dataset(name: str, dataset: Dataset) -> Iterator[Record]:
    """Yield the rows of a `datasets` dataset as records. `name` identifies the dataset in error messages."""
    class_names = _find_class_names(dataset.features.to_dict() if dataset.features else {})
    for number, row in enumerate(dataset, 1):
        place = f"{name} row {number}"
        yield make_record(place, _restore_row(place, row, class_names))


def read_parquet(path: Path) -> Iterator[Record]:
    """Yield the rows of a Parquet file, without holding all of it in memory."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            class_names = _find_class_names(metadata.get("info", {}).get("features", {}))
            json_columns = [column for column in file.schema_arrow if "arrow.json" in str(column.type)]
            rows = (row for batch in file.iter_batches(1000) for row in batch.to_pylist())
            for number, stored_row in enumerate(rows, 1):
                place = f"{path} row {number}"
                row = _restore_row(place, stored_row, class_names)
                for column in json_columns:
                    row[column.name] = _decode_json_parts(row[column.name], column.type, path)
                yield make_record(place, row)
    except (pyarrow.ArrowException, OSError) as error:
        raise SurestepError(f"{path} is not a complete Parquet file: {error} Export it again.") from None


def _find_class_names(features: Mapping[str, dict | list]) -> dict[str, list[str]]:
    """Return the class names of each column whose feature is a `ClassLabel`, or a list of them."""
    class_names = {}
    for column, feature in features.items():
        item_feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if "_type" in item_feature and "names" in item_feature:
            class_names[column] = item_feature["names"]
    return class_names


def _restore_row(
    place: str, stored_row: Mapping[str, object], class_names: Mapping[str, list[str]]
) -> dict[str, object]:
    """Return a row without the null keys that Arrow has added, and with class names in place of class ids."""
    row = {column: _drop_null_keys(value) for column, value in stored_row.items()}
    for column, names in class_names.items():
        row[column] = _class_ids_to_names(place, column, row[column], names)
    return row


def _drop_null_keys(value: object) -> object:
    """Remove the keys whose value is None from all dicts in `value`.

    Arrow gives a nested dict every key that any row has, and sets the missing ones to None. In a chat dataset, each
    tool call would otherwise list the arguments of all the other tools too.
    """
    if isinstance(value, dict):
        return {key: _drop_null_keys(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        # All items have one type, so a long list of numbers or texts need not be searched.
        first_item = next((item for item in value if item is not None), None)
        if isinstance(first_item, dict | list):
            return [_drop_null_keys(item) for item in value]
    return value


def _class_ids_to_names(place: str, column: str, value: object, names: list[str]) -> object:
    """Replace class ids by their names. `datasets` stores -1 for a row without a class, which becomes None."""
    if isinstance(value, list):
        return [_class_ids_to_names(place, column, item, names) for item in value]
    if isinstance(value, int):
        if value >= len(names):
            raise SurestepError(
                f'{place}: "{column}" has the class id {value}, but the dataset names only {len(names):,} classes, '
                "whose ids start at 0. Correct the id, or add its class to the column's ClassLabel."
            )
        return names[value] if value >= 0 else None
    return value


def _decode_json_parts(value: object, data_type: "DataType", path: Path) -> object:
    """Decode the parts of `value` that `datasets` stores as JSON text since their schema varies, like chat turns."""
    if isinstance(value, dict):
        return {key: _decode_json_parts(item, data_type.field(key).type, path) for key, item in value.items()}
    if isinstance(value, list) and hasattr(data_type, "value_type"):
        return [_decode_json_parts(item, data_type.value_type, path) for item in value]
    if isinstance(value, str) and getattr(data_type, "extension_name", None) == "arrow.json":
        return decode_json(value, path, 1)
    return value
