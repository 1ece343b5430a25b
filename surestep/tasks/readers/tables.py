"""CSV and TSV as people save them. Every cell stays text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ...errors import SurestepError
from ...messages import WrappedLogger

log = WrappedLogger(__name__)

# In characters. A longer record is nearly always a quote that was never closed, or a file of another kind.
RECORD_LIMIT = 16 << 20
_SAMPLE, _HEADER_WITHIN = 1 << 16, 30


def column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


def too_large(place: str) -> SurestepError:
    return SurestepError(
        f"{place}: this record is longer than the limit of {RECORD_LIMIT:,} characters. "
        "Look for a quote that is never closed, or split the record."
    )


def bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(RECORD_LIMIT + 2), ""), 1):
        if len(line) > RECORD_LIMIT + 1:
            raise too_large(f"{path} line {number}")
        # Joined files have byte-order marks inside, and old Windows programs end a file with Ctrl+Z.
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def _filled(row: list[str]) -> int:
    """The row's width without empty cells at its end."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)


def _layout(sample: str, path: Path, known: Collection[str]) -> tuple[dict[str, Any], int]:
    """The dialect, and the number of filled rows above the header: the row with most of the `known` names."""
    best: tuple[tuple[int, int, int], dict[str, Any], int] | None = None
    for delimiter in "\t,;|" if ".tsv" in path.name.lower() else ",;\t|":
        dialect: dict[str, Any] = {"delimiter": delimiter}
        rows = [row for row in csv.reader(io.StringIO(sample), skipinitialspace=True, **dialect) if _filled(row)][:200]
        if not rows:
            continue
        width, agreeing = Counter(len(row) for row in rows).most_common(1)[0]
        named = [len({column_name(cell) for cell in row} & set(known)) for row in rows[:_HEADER_WITHIN]]
        whole = [
            index
            for index, row in enumerate(rows)
            if len(row) == width and sum(bool(cell.strip()) for cell in row) >= min(2, width)
        ]
        above = named.index(max(named)) if max(named) else whole[0] if whole else 0
        rank = (max(named), width > 1, agreeing)
        if best is None or rank > best[0]:
            best = rank, dialect, above
    if best is None:
        raise SurestepError(f"{path} has no rows. Give a table with a header line.")
    _, dialect, above = best
    if dialect["delimiter"] == "\t" and not _quotes_fields(sample):
        dialect["quoting"] = csv.QUOTE_NONE
    return dialect, above


def _quotes_fields(sample: str) -> bool:
    """Spreadsheets quote a TSV's fields. Many data sets do not, and a quote in them is only a character."""
    lines = [line for line in sample.split("\n")[:-1] if "\t" in line]
    if len({line.count("\t") for line in lines}) != 1 or len(lines) < sample.count("\n") - _HEADER_WITHIN:
        return True
    cells = [cell for line in lines for cell in line.split("\t") if '"' in cell]
    plainly_quoted = all(re.fullmatch(r'"([^"]|"")*"', cell) for cell in cells)
    broken_over_lines = any(line.strip() and "\t" not in line and '"' in line for line in sample.split("\n")[:-1])
    return plainly_quoted or broken_over_lines


def _rows(lines: Iterable[str], path: Path, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, strict=True, **dialect)
    while True:
        line = reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(f"{path} line {line}") from None
            raise SurestepError(
                f"{path} line {line}: a quoted cell does not end where it should ({error}). "
                'Close the quote, and write "" '
                "for a quote inside a cell."
            ) from None
        if _filled(row):
            yield line, row


def read_table(file: IO[str], path: Path, known: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(max(RECORD_LIMIT, csv.field_size_limit()))
    lines, size = bounded_lines(file, path), 0
    start: list[str] = []
    for text in lines:
        start.append("\n" if re.fullmatch(r'"?sep=."?\s*', text) and not start else text)  # Excel's hint.
        if (size := size + len(text)) > _SAMPLE:
            break
    dialect, above = _layout("".join(start), path, known)
    # `a, b` in the header: the space belongs to the separator, and a quote may follow it.
    spaced = [row for row in csv.reader(start, **dialect) if _filled(row)][above]
    dialect["skipinitialspace"] = len(spaced) > 1 and all(cell.startswith(" ") for cell in spaced[1:] if cell)
    rows = _rows(chain(start, lines), path, dialect)
    titles = [next(rows) for _ in range(above)]
    at, header = next(rows)
    if titles:
        log.info(
            f"{path}: the header is on line {at}. "
            f"Left out above it: {' / '.join(' '.join(row).strip() for _, row in titles)[:200]!r}"
        )
    names = [column_name(cell) for cell in header[: _filled(header)]]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise SurestepError(f'{path} line {at}: two columns are called "{twice[0]}". Rename one.')
    for line, row in rows:
        if len(row) < len(names) or _filled(row) > len(names):
            raise SurestepError(
                f"{path} line {line}: {len(row)} cells, but the header on line {at} has {len(names)}. "
                f"Give every row all its cells, and put quotes around a cell that holds {dialect['delimiter']!r}."
            )
        if (
            column_name(row[0][:100]) == names[0]
            and [column_name(cell) for cell in row[: len(names)]] == names
            and len(names) > 1
        ):
            log.info(f"{path} line {line} repeats the header, and is left out.")
        else:
            yield f"{path} line {line}", {name: cell for name, cell in zip(names, row, strict=False) if name}
