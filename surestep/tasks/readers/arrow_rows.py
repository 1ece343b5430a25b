"""Reads Arrow data as records: Parquet files, and datasets that the `datasets` library has saved or downloaded.

Arrow stores some values in another form than the user wrote them in. This module undoes that, so that a dataset reads
like the JSON that it was made from.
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
    """Return whether `save_to_disk` wrote `folder`. Other tools use the same file names, so the files are read."""
    return "splits" in read_json(folder / "dataset_dict.json") or "_data_files" in read_json(folder / "state.json")


def load_saved_dataset(folder: Path) -> Dataset:
    """Return the `Dataset` or `DatasetDict` that `save_to_disk` wrote to `folder`."""
    from datasets import load_from_disk

    try:
        return load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
        raise SurestepError(f"{folder} is not a whole saved dataset: {error}. Save or copy it again.") from None


def read_dataset(name: str, dataset: Dataset) -> Iterator[Record]:
    """Yield the rows of a `datasets` dataset, which messages call `name`."""
    class_names = _find_class_names(dataset.features.to_dict() if dataset.features else {})
    for number, row in enumerate(dataset, 1):
        yield make_record(f"{name} row {number}", _restore_row(row, class_names))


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
                row = _restore_row(stored_row, class_names)
                for column in json_columns:
                    row[column.name] = _decode_json_parts(row[column.name], column.type, path)
                yield make_record(f"{path} row {number}", row)
    except (pyarrow.ArrowException, OSError) as error:
        raise SurestepError(f"{path} is not a whole Parquet file: {error} Export it again.") from None


def _find_class_names(features: Mapping[str, dict | list]) -> dict[str, list[str]]:
    """Return the class names of each column whose feature is a `ClassLabel`, or a list of them."""
    class_names = {}
    for column, feature in features.items():
        item_feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if "_type" in item_feature and "names" in item_feature:
            class_names[column] = item_feature["names"]
    return class_names


def _restore_row(stored_row: Mapping[str, object], class_names: Mapping[str, list[str]]) -> dict[str, object]:
    row = {column: _drop_null_keys(value) for column, value in stored_row.items()}
    for column, names in class_names.items():
        row[column] = _name_classes(row[column], names)
    return row


def _drop_null_keys(value: object) -> object:
    """Remove the keys whose value is None from all dicts in `value`.

    Arrow gives a nested dict every key that any row has, so one tool's arguments would appear in another tool's call.
    """
    if isinstance(value, dict):
        return {key: _drop_null_keys(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_drop_null_keys(item) for item in value]
    return value


def _name_classes(value: object, names: list[str]) -> object:
    """Replace class numbers by their names. `datasets` stores -1 for a row without a class, which becomes None."""
    if isinstance(value, list):
        return [_name_classes(item, names) for item in value]
    if isinstance(value, int):
        return names[value] if value >= 0 else None
    return value


def _decode_json_parts(value: object, data_type: "DataType", path: Path) -> object:
    """Decode the parts of `value` that `datasets` stores as JSON text because their shape varies, such as turns."""
    if isinstance(value, dict):
        return {key: _decode_json_parts(item, data_type.field(key).type, path) for key, item in value.items()}
    if isinstance(value, list) and hasattr(data_type, "value_type"):
        return [_decode_json_parts(item, data_type.value_type, path) for item in value]
    if isinstance(value, str) and getattr(data_type, "extension_name", None) == "arrow.json":
        return decode_json(value, path, 1)
    return value
