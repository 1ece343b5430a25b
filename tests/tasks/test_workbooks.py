import zipfile
from datetime import date, datetime
from unittest import mock

import openpyxl
import pytest

from command_lines import read
from surestep import SurestepError
from surestep.tasks.readers.records import parse_text

HEADER = ["Text", "Label"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_cell_is_the_text_of_its_value(tmp_path):
    values = {"5": 5, "7": 7.0, "0.3": 0.1 + 0.2, "TRUE": True, "NA": "NA", "007": "007", "": None}
    values |= {"2026-03-01": date(2026, 3, 1), "2026-03-01 08:30:00": datetime(2026, 3, 1, 8, 30)}
    rows = [["Export"], [], HEADER, *(["Spaß\n退款", value] for value in values.values()), []]
    assert read(workbook(tmp_path / "a.xlsx", one=rows)) == [{"text": "Spaß\n退款", "label": each} for each in values]


def test_zeros_that_a_format_shows_are_kept(tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "a.xlsx", one=[HEADER, ["a", 7]]))
    book.active["B2"].number_format = "000"
    book.save(path)
    assert read(path) == [{"text": "a", "label": "007"}]


@pytest.mark.parametrize(("value", "message"), [("#N/A", "holds the error #N/A"), ("=A2", "never been computed")])
def test_a_cell_without_a_value_is_refused_when_it_is_used(tmp_path, value, message):
    (record,) = read(workbook(tmp_path / "a.xlsx", one=[HEADER, ["a", value]]))
    with pytest.raises(SurestepError, match=message):
        parse_text("row 2", "label", record["label"])


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    rows = [["Export"], HEADER, ["a", "x"], ["b"], ["c"], [None, "y"], ["e", None]]
    book = openpyxl.load_workbook(path := workbook(tmp_path / "a.xlsx", one=rows))
    for cells in ("A1:B1", "B3:B5", "A5:A6"):
        book.active.merge_cells(cells)
    book.save(path)
    assert ["".join(record.values()) for record in read(path)] == ["ax", "bx", "cx", "cy", "e"]


def test_which_sheet_is_read(tmp_path):
    one, two = [HEADER, ["a", "1"]], [HEADER, ["b", "2"]]
    assert read(workbook(tmp_path / "a.xlsx", empty=[], filled=one))[0]["text"] == "a"
    path = workbook(tmp_path / "b.xlsx", Test=one, Train=two)
    assert [read(path, option=option)[0]["text"] for option in ("test_data", "train_data")] == ["a", "b"]
    path = workbook(tmp_path / "c.xlsx", March=one, April=two)
    assert read(f"{path}:april")[0]["text"] == "b"
    for name in (path, f"{path}:May"):
        with pytest.raises(SurestepError, match=r"has the sheets March, April\. Name one"):
            read(name)


def test_a_workbook_that_may_not_be_read_is_not_called_damaged(tmp_path):
    path = workbook(tmp_path / "a.xlsx", one=[HEADER, ["a", "1"]])
    # Root may read any file, so the refusal has to be simulated.
    denied = mock.patch.object(type(path), "open", side_effect=PermissionError(13, "Permission denied"))
    with denied, pytest.raises(SurestepError, match=r"Cannot read .*a\.xlsx: Permission denied"):
        read(path)


def test_a_cell_beside_the_table_is_not_dropped(tmp_path):
    with pytest.raises(SurestepError, match=r"a\.xlsx row 3: this row has 3 cells, but the header has 2"):
        read(workbook(tmp_path / "a.xlsx", one=[HEADER, ["a", "1"], ["b", "c", "2"]]))


def with_last_row_at(folder, number):
    whole = workbook(folder / "whole.xlsx", one=[HEADER, ["a", "1"]])
    with zipfile.ZipFile(whole) as parts, zipfile.ZipFile(folder / "a.xlsx", "w") as changed:
        for name in parts.namelist():
            changed.writestr(name, parts.read(name).replace(b'<row r="2"', b'<row r="%d"' % number))
    return folder / "a.xlsx"


def test_rows_are_read_as_far_as_a_spreadsheet_goes_and_not_counted_for_ever(tmp_path):
    assert read(with_last_row_at(tmp_path, 1_048_576)) == [{"text": "a", "label": "1"}]
    for number in (1_048_577, 10**70):
        with pytest.raises(SurestepError, match=r'a\.xlsx: the sheet "one" has more than 1,048,576 rows'):
            read(with_last_row_at(tmp_path, number))
