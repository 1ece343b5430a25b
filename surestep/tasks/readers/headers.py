"""From a table's rows to records, for CSV and spreadsheets alike: finding the header, and holding each row to it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any

from ...errors import SurestepError
from .records import Record, WithUnnamed, column_name

Row = list[str]
Say = Callable[[str], None]  # Tells the user of a row that is left out.
HEADER_WITHIN, ROWS_TRIED = 30, 200


def filled_width(row: Sequence[str]) -> int:
    """Without empty cells at its end."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def find_header(rows: Sequence[Row], known: Collection[str]) -> tuple[int, tuple[int, bool, int]]:
    """The row with most of the `known` names, else the first full one. And how much the rows look like a table."""
    width, agreeing = Counter(map(len, rows)).most_common(1)[0]
    named = [len({column_name(cell[:200]) for cell in row}.intersection(known)) for row in rows[:HEADER_WITHIN]]
    full = (
        index
        for index, row in enumerate(rows)
        if len(row) == width and sum(bool(cell.strip()) for cell in row) >= min(2, width)
    )
    return named.index(max(named)) if max(named) else next(full, 0), (max(named), width > 1, agreeing)


def records_under_header(
    rows: Iterator[tuple[int, Row]], above: int, where: str, way_out: str, say: Say
) -> Iterator[Record]:
    """`rows` are numbered, and none is blank. `where` is a place without its number, as in "a.csv line"."""
    if not (top := list(islice(rows, above + 1))):
        return
    *titles, (at, header) = top
    if titles:
        words = " / ".join(" ".join(row).strip() for _, row in titles)
        say(f"{where} {at} is the header. Left out above it: {words[:200]!r}")
    names = [column_name(cell) for cell in header[: filled_width(header)]]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise SurestepError(f'{where} {at}: two columns are called "{twice[0]}". Rename one.')
    last = len(names) - 1
    written = [header[at] if name or not at else f"column {at + 1}" for at, name in enumerate(names)]
    initial = header[last].lstrip()[:1].lower()  # It tells nearly every row from the header.
    for number, row in rows:
        if len(row) != len(names) and (len(row) < len(names) or filled_width(row) > len(names)):
            raise SurestepError(f"{where} {number}: {len(row)} cells, but the header has {len(names)}. {way_out}")
        if last and row[last].lstrip()[:1].lower() == initial and _repeats(row, names):
            say(f"{where} {number} repeats the header, and is left out.")
        else:
            values: dict[str, Any] = dict(zip(names, row, strict=False))
            if values.pop("", None) is not None:  # Such as the index that pandas writes.
                values = WithUnnamed(values)
                values.written = dict(zip(written, row, strict=False))
            yield f"{where} {number}", values


def _repeats(row: Row, names: list[str]) -> bool:
    return all(len(cell) < len(name) + 20 and column_name(cell) == name for cell, name in zip(row, names, strict=False))
