"""Turns the rows of a table into records, each of which holds a row's cells as strings, by column name.

The readers of CSV files and of Excel sheets both use this module. headers.py finds the layout that it goes by.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from ...errors import SurestepError
from .headers import NumberedRow, Row, TableLayout, filled_width, refuse_data_above_header
from .records import HeaderlessRow, Record, RowWithUnnamedColumns, normalize_column

Notify = Callable[[str], None]  # Tells the user how a file is read, such as that a title is left out.


def rows_to_records(
    rows: Iterator[NumberedRow], layout: TableLayout, place_prefix: str, advice: str, notify: Notify, is_strict: bool
) -> Iterator[Record]:
    """Yield a record for each row of data. None of the `rows` may be blank.

    `place_prefix` is followed by a row's number to give its location, as in "a.csv line 12". `advice` ends the error
    message for a row with the wrong number of cells, and says how to fix it. See `WantedColumns` for `is_strict`.
    """
    width = layout.width
    if layout.header_index is None:
        for number, row in rows:
            if len(row) != width and not fits_width(row, width):
                raise SurestepError(
                    f"{place_prefix} {number}: this row has {len(row)} cells, but most rows have {width}. {advice}"
                )
            yield Record(f"{place_prefix} {number}", HeaderlessRow(zip(layout.header, row, strict=False)))
        return

    top_rows = list(islice(rows, layout.header_index + 1))
    *title_rows, (header_number, header) = top_rows
    if title_rows:
        if is_strict:
            refuse_data_above_header(top_rows, layout.profile, place_prefix)
        titles = " / ".join(" ".join(row).strip() for _, row in title_rows)
        notify(f"{place_prefix} {header_number} is the header. The text above it is left out: {titles[:200]!r}")

    # An unnamed first column stays unnamed, and is not in the records, since that is how pandas writes its index.
    original_names = [
        name if name.strip() or index == 0 else f"column {index + 1}" for index, name in enumerate(header)
    ]
    all_names = [normalize_column(name) for name in original_names]
    repeated = [name for name, count in Counter(all_names).items() if count > 1]
    if repeated:
        raise SurestepError(f'{place_prefix} {header_number}: two columns are called "{repeated[0]}". Rename one.')
    usual_names = all_names[:width]
    # Concatenated files repeat their header, and such rows are skipped. For speed, a row is only compared in full if
    # its last cell starts with the same letter as the header's. In a table of one column, every row is kept as data.
    header_cells = [normalize_column(cell) for cell in header[:width]]
    last = width - 1
    last_initial = header[last].lstrip()[:1].lower()

    for number, row in rows:
        names = usual_names
        if len(row) != width and not fits_width(row, width):
            if not _has_remark(row, layout):
                cell_count = max(filled_width(row), min(len(row), width))
                raise SurestepError(
                    f"{place_prefix} {number}: this row has {cell_count} cells, but the header has {width}. {advice}"
                )
            names = all_names
        if width > 1 and row[last].lstrip()[:1].lower() == last_initial and _repeats_header(row, header_cells):
            notify(f"{place_prefix} {number} repeats the header, and is left out.")
            continue
        values: dict[str, object] = dict(zip(names, row, strict=False))
        if "" in values:
            del values[""]
            values = RowWithUnnamedColumns(values)
            values.original = dict(zip(original_names[: len(names)], row, strict=False))
        yield Record(f"{place_prefix} {number}", values)


def fits_width(row: Row, width: int) -> bool:
    """Return whether `row` has `width` cells, and only blank ones beyond those."""
    return filled_width(row) <= width <= len(row)


def _has_remark(row: Row, layout: TableLayout) -> bool:
    """Return whether the extra cells of `row` are remarks in unnamed columns, and no sign that its cells have moved.

    That is so if the last named column has one of its usual values, such as a label, and none of the extra cells has.
    """
    last = layout.width - 1
    if not layout.width < len(row) <= len(layout.header):
        return False
    return layout.profile.fits(last, row[last]) and not any(layout.profile.fits(last, cell) for cell in row[last + 1 :])


def _repeats_header(row: Row, names: list[str]) -> bool:
    # The length is checked first, so that no long text is normalized.
    pairs = zip(row, names, strict=False)
    return all(len(cell) < len(name) + 20 and normalize_column(cell) == name for cell, name in pairs)
