import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from command_lines import read
from surestep import SurestepError

ROWS = [
    {"text": 'Café, "so"; good', "label": "007"},
    {"text": "NA", "label": "null"},
    {"text": "two\nlines", "label": "1.10"},
]


def as_csv(delimiter=",", header=("text", "label"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
FORMS = {
    "bom.csv": as_csv().encode("utf-8-sig"),
    "utf16.tsv": as_csv("\t").replace("\n", "\r\n").encode("utf-16"),
    "windows.CSV": as_csv(";").replace("\n", "\r\n").encode("cp1252"),
    "title.csv": ("Export, March\n,\n\n" + as_csv(header=(" Text ", "LABEL")) + "\n,\n\n").encode(),
    "excel.csv": ("sep=;\n" + as_csv(";")).encode(),
    "zipped.csv.gz": gzip.compress(as_csv().encode()),
    "lines.jsonl": ("\ufeff" + LINES.replace("}\n", "}\r\n\r\n").replace('"1.10"', "1.10")).encode(),
    "lines.json": LINES.encode(),
    "list.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert read(tmp_path / name) == ROWS


cells = st.text('ab ,;\t"\n|é', min_size=1, max_size=8).filter(str.strip)


@given(
    rows=st.lists(st.fixed_dictionaries({"text": cells, "label": cells}), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
)
def test_whatever_a_spreadsheet_writes_comes_back(tmp_path_factory, rows, delimiter):
    rows = [{"text": row["text"], "label": row["label"]} for row in rows]
    (path := tmp_path_factory.getbasetemp() / "written.csv").write_text(as_csv(delimiter, rows=rows), "utf-8")
    # Cells of several lines can give the very bytes of a file with a stray quote, which is refused without the option.
    is_multiline = any("\n" in cell for row in rows for cell in row.values())
    assert read(path, quotes="enclose" if is_multiline else None) == rows


def test_a_tsv_without_quoting_keeps_its_quotes_and_its_rows(tmp_path):
    (tmp_path / "glue.tsv").write_text('text\tlabel\n"Hello\t1\n"there" he said\t0\n')
    assert [record["text"] for record in read(tmp_path / "glue.tsv")] == ['"Hello', '"there" he said']


@pytest.mark.parametrize("before", [0, 9000])
@pytest.mark.parametrize("quoted", [False, True])
def test_a_tsvs_quotes_mean_the_same_wherever_the_first_one_comes(tmp_path, before, quoted):
    texts = [*(f"plain {number}" for number in range(before)), '"Great movie', "dull", "long", '6 foot 2" tall']
    rows = [{"text": text, "label": "1"} for text in texts]
    plain = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    (tmp_path / "a.tsv").write_text(as_csv("\t", rows=rows) if quoted else plain)
    assert read(tmp_path / "a.tsv") == rows


@pytest.mark.parametrize("texts", [["one\ntwo", "three"], ['He said "no"\n\nand left', "a"]])
def test_a_tsv_of_one_column_keeps_its_lines_together(tmp_path, texts):
    rows = [{"text": text} for text in texts]
    (tmp_path / "a.tsv").write_text(as_csv("\t", ["text"], rows))
    assert read(tmp_path / "a.tsv") == rows


def test_one_odd_line_does_not_undo_a_tsvs_quoting(tmp_path):
    rows = [{"label": "1", "text": f'say "{number}"'} for number in range(3)]
    (path := tmp_path / "a.tsv").write_text((clean := as_csv("\t", ("label", "text"), rows)) + '0\ta 5" disk\n')
    assert read(path) == [*rows, {"label": "0", "text": 'a 5" disk'}]
    path.write_text(clean[:-7])
    with pytest.raises(SurestepError, match="line 4: a quoted cell does not end"):
        read(path)


@pytest.mark.slow
def test_parquet_saved_datasets_and_hub_names(tmp_path, monkeypatch):
    import datasets

    dataset = datasets.Dataset.from_list(ROWS).class_encode_column("label")
    dataset.to_parquet(tmp_path / "rows.parquet")
    datasets.DatasetDict({"train": dataset, "other": dataset.select([0])}).save_to_disk(f"{tmp_path}/saved")
    assert read(tmp_path / "rows.parquet") == read(tmp_path / "saved") == ROWS
    assert read(f"{tmp_path}/saved:other") == ROWS[:1]
    # The Hub's data sets are not reached from the tests: only the call is replaced.
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *name, streaming: {("owner/name", "main"): {"test": dataset}}[name]
    )
    assert read("owner/name:main:test") == ROWS


def test_a_list_that_starts_with_null_loses_the_keys_that_arrow_adds(tmp_path):
    import pyarrow.parquet

    rows = [{"calls": [None, {"a": 1}, {"b": 2}]}, {"calls": [None]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == rows


def test_a_class_id_that_has_no_name_is_refused_with_its_row_and_column(tmp_path):
    import pyarrow.parquet

    features = {"label": {"_type": "ClassLabel", "names": ["bad", "good"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.table({"label": [1, 2]}, metadata=metadata), tmp_path / "rows.parquet")
    with pytest.raises(SurestepError, match='row 2: "label" has the class id 2, but the dataset names only 2 classes'):
        read(tmp_path / "rows.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'text,label\n"a\nb",1\nc,d,2\n', "a.csv line 4: this row has 3 cells"),
        ("a.csv", b'text,label\na,1\n"b,2\nc,3\n', "a.csv line 3: a quoted cell does not end"),
        ("a.csv", b"text,label,Text\na,1,b\n", 'two columns are called "text"'),
        ("a.csv", b"", "has no rows"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b",\n', "a.jsonl line 3"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "a", "text": "b"}\n', 'line 2: the key "text" appears twice'),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', "a.json line 3"),
        ("a.csv.gz", gzip.compress(b"text,label\n" * 99, mtime=0)[:-9], "truncated or damaged gzip"),
        ("a.parquet", b"PAR1", "not a complete Parquet file"),
        ("a.xlsx", b"PK", "not a readable Excel workbook"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("a.xls", b"PK", "Save it as CSV"),
    ],
)
def test_a_fault_is_named_with_file_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SurestepError, match=message):
        read(tmp_path / name)
