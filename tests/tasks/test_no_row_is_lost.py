"""Files in which rows or texts could go missing: each is read whole, or refused with a way out that works."""

import csv
import io
import random

import openpyxl
import pytest

from command_lines import SMALL, classify, refused, surestep
from surestep import SurestepError
from surestep.tasks.causal_lm.formats import CAUSAL_LM_COLUMNS, CausalLMReader
from surestep.tasks.classification.records import CLASSIFICATION_COLUMNS, parse_label
from surestep.tasks.readers.records import (
    RUNNING_TEXT,
    DataWarnings,
    is_nonempty,
    parse_text,
    pick_only_candidate,
    require_column,
)
from surestep.tasks.readers.source import DataSource
from surestep.tasks.token_classification.data import TAGGING_COLUMNS, TaggingReader

ROWS = [[f"ticket {number} is about my card", ("refund", "lost", "fee")[number % 3]] for number in range(60)]
PAIRS = [[f"what is {number} doubled", f"it is {2 * number} of course"] for number in range(20)]
HEADER = ["text", "label"]


def source_of(name, *named, known=CLASSIFICATION_COLUMNS, **settings):
    return DataSource(str(name), "train_data", {*known, *named}, named_columns=named, **settings)


def cells_of(name, *named, **settings):
    return [list(values.values()) for _, values in source_of(name, *named, **settings)]


def typed(path, rows, delimiter=","):
    """Write the rows without any quoting."""
    path.write_text("".join(delimiter.join(row) + "\n" for row in rows))
    return path


def exported(path, rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    path.write_text(text.getvalue(), newline="")
    return path


def workbook(path, sheets, hidden=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


# Quotes


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("last", [11, 12, 47])
@pytest.mark.parametrize(
    ("header", "rows", "column"),
    [(HEADER, ROWS, 0), (HEADER[::-1], [row[::-1] for row in ROWS], 1), (["input", "target"], PAIRS, 0)],
)
def test_a_stray_quote_that_swallows_rows_is_refused(tmp_path, delimiter, last, header, rows, column):
    rows = [list(row) for row in rows]
    last = min(last, len(rows) - 1)
    rows[10][column] = '"' + rows[10][column]
    rows[last][column] += ' 2"'
    path = typed(tmp_path / "a.csv", [header, *rows], delimiter)
    with pytest.raises(SurestepError, match=r"a\.csv line 12: .*--quotes enclose.*--quotes literal"):
        cells_of(path)
    assert cells_of(path, quotes="literal") == rows
    assert cells_of(path, quotes="enclose") == list(csv.reader(io.StringIO(path.read_text()), delimiter=delimiter))[1:]


def test_a_quote_that_is_not_closed_around_commas_is_refused_far_into_a_sorted_file(tmp_path):
    rows = [[f"ticket {number}", f"label_{number // 500}"] for number in range(8000)]
    rows[7100][0], rows[7101][0] = '"well, well', 'a 5"'
    with pytest.raises(SurestepError, match="line 7102: a quote opens a cell that only ends in line 7103"):
        cells_of(typed(tmp_path / "a.csv", [HEADER, *rows]))


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("has_labels", [True, False])
def test_real_cells_of_several_lines_are_read(tmp_path, delimiter, has_labels):
    lines = [
        "Hi,",
        "thanks, John",
        "roses are red,",
        "it cost 1,000",
        "",
        "\treturn x;",
        "no; never",
        'a "word"',
        "bye",
    ]
    draw = random.Random(0)
    texts = ["\n".join(draw.choices(lines, k=draw.randint(2, 3))) + f" {number}" for number in range(500)]
    texts.insert(0, "it is 2700 times 32\nor 86,400 kg\n#### 86,400")
    rows = [[text, draw.choice("ab") if has_labels else f"an answer {index}"] for index, text in enumerate(texts)]
    assert cells_of(exported(tmp_path / "a.csv", [HEADER, *rows], delimiter)) == rows


def test_a_tsv_with_as_many_escaped_quotes_as_stray_ones_is_refused(tmp_path):
    path = typed(tmp_path / "a.tsv", [HEADER, ['a 5" disk', "1"], ['"say ""no"""', "0"]], "\t")
    with pytest.raises(SurestepError, match=r"line 3: .*read in two ways"):
        cells_of(path)
    assert cells_of(path, quotes="enclose")[1][0] == 'say "no"'


def test_the_cache_tells_the_two_readings_apart(tmp_path):
    path = typed(tmp_path / "a.csv", [HEADER, *ROWS])
    assert len({source_of(path, quotes=quotes).digest() for quotes in (None, "enclose", "literal")}) == 3


# Headers

HEADERLESS = {
    "labels": ROWS,
    "pairs": PAIRS,
    "numbers that are also column numbers": [[str(number % 2 + 1), f"text {number}"] for number in range(9)],
    "labels that are also column names": [[f"text {n}", ("question", "comment", "spam")[n % 3]] for n in range(30)],
    "one such label": [*ROWS[:7], ["is it late", "question"], *ROWS[7:]],
    "one row": ROWS[:1],
}


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt", "a.xlsx"])
@pytest.mark.parametrize("kind", HEADERLESS)
def test_a_table_without_a_header_is_read_by_numbers_from_its_first_row(tmp_path, name, kind):
    rows, path = HEADERLESS[kind], tmp_path / name
    workbook(path, {"a": rows}) if name == "a.xlsx" else typed(path, rows, "," if name == "a.csv" else "\t")
    records = source_of(path, "1", "2", known={*CLASSIFICATION_COLUMNS, RUNNING_TEXT})
    assert [[values["1"], values["2"]] for _, values in records] == rows


@pytest.mark.parametrize("kind", [kind for kind in HEADERLESS if kind != "one such label"])
def test_without_numbers_the_message_says_that_the_header_is_missing(tmp_path, kind):
    record = source_of(typed(tmp_path / "a.csv", HEADERLESS[kind])).first_record
    with pytest.raises(SurestepError, match=r"line 1: .*The header is missing.*number with --label_column"):
        pick_only_candidate(record, [], "the label", "--label_column")
    with pytest.raises(SurestepError, match=r"The header is missing.*number with --text_column"):
        require_column(record, "text_column", "text")


@pytest.mark.slow
def test_a_run_trains_and_predicts_on_every_row_of_a_table_without_a_header(tmp_path, tiny_models):
    path, run = typed(tmp_path / "a.csv", ROWS), tmp_path / "run"
    with refused("The header is missing"):
        classify(tiny_models, run, "--train_data", path)
    numbers = ["--text_column", 1, "--label_column", 2]
    classify(tiny_models, run, "--train_data", path, *numbers, "--quotes", "enclose", "--max_steps", 1)
    surestep("--work_dir", run, "--predict", path, "--predict_to", tmp_path / "out.csv")
    _, *rows = csv.reader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig")))
    assert [row[:2] for row in rows] == ROWS


@pytest.mark.parametrize("header", [HEADER, ["v1", "v2"], ["0", "1"], ["Body", "2023"]])
def test_numbers_do_not_turn_a_header_into_a_row(tmp_path, header):
    assert cells_of(typed(tmp_path / "a.csv", [header, *ROWS]), "1", "2023") == ROWS


@pytest.mark.parametrize(
    "rows",
    [
        [*ROWS[:1], HEADER, *ROWS[1:]],
        [*PAIRS[:1], ["input", "target"], *PAIRS[1:]],
        HEADERLESS["one such label"],
        [["one"], ["two"], ["text"], ["three"]],
    ],
)
def test_data_above_the_header_is_not_taken_for_a_title(tmp_path, rows):
    with pytest.raises(SurestepError, match=r"line 1: .* looks like data, but is above"):
        cells_of(typed(tmp_path / "a.csv", rows))


@pytest.mark.parametrize(
    ("title", "rows"),
    [
        ([["Tickets", " March"]], ROWS),
        ([["Exported:", "today"], ["Sums"]], PAIRS),
        ([["Sums", " March"], []], PAIRS),
    ],
)
def test_a_title_that_fills_the_columns_is_still_a_title(tmp_path, title, rows):
    assert cells_of(typed(tmp_path / "a.csv", [*title, HEADER, *rows])) == rows


def test_texts_that_have_spilled_into_unnamed_columns_are_whole_again(tmp_path):
    texts = [*(text for text, _ in ROWS), "night,GN,GE", "call now, PO Box 5, 16+", "fine"]
    rows = [[("ham", "spam")[index % 2], text] for index, text in enumerate(texts)]
    split = [[label, *text.split(","), "", "", ""][:5] for label, text in rows]
    assert cells_of(typed(tmp_path / "spam.csv", [["v1", "v2", "", "", ""], *split]), "v1", "v2") == rows


def test_a_remark_in_an_unnamed_column_never_joins_a_label_or_a_text(tmp_path):
    rows = [[*HEADER, ""], *([*row, ""] for row in ROWS), ["late", "fee", "check this"]]
    *_, last = source_of(typed(tmp_path / "a.csv", rows))
    assert last.values == {"text": "late", "label": "fee", "column_3": "check this"}
    for doubtful in ([[label, text, remark] for text, label, remark in rows], [*rows[:-1], ["so", " late", "fee"]]):
        with pytest.raises(SurestepError, match=r"line 62: this row has 3 cells, but the header has 2.*give it a name"):
            cells_of(typed(tmp_path / "a.csv", doubtful))


# Named columns in a file whose name does not tell its format


@pytest.mark.parametrize("content", ["id,Body\n1,a b\n2,c d\n", "Body\na b\nc d\n", '{"body": "a b"}\n{"body": "c d"}'])
def test_a_named_column_is_read_from_a_txt_file(tmp_path, content):
    (path := tmp_path / "a.txt").write_text(content)
    source, read = source_of(path, "body", known=CAUSAL_LM_COLUMNS), CausalLMReader("body", None, None, None)
    assert [read(record, DataWarnings()).parts[0][0] for record in source] == ["a b", "c d"]
    assert source.warnings.differs_from_format_1
    assert source_of(path, known=CAUSAL_LM_COLUMNS).first_record.values[RUNNING_TEXT] == content


@pytest.mark.parametrize("content", ["Wort,Art\nin Oslo,O B-LOC\n", "Wort\tArt\nin\tO\nOslo\tB-LOC\n"])
def test_named_columns_of_words_and_tags_are_read_from_a_txt_file(tmp_path, content):
    (path := tmp_path / "a.txt").write_text(content)
    (record,) = source_of(path, "wort", "art", known=TAGGING_COLUMNS)
    assert TaggingReader("Wort", "Art")(record, DataWarnings()) == (["in", "Oslo"], ["O", "B-LOC"])


def test_column_options_and_quotes_reach_the_reader(tmp_path, said):
    path = typed(tmp_path / "a.txt", [["id", "text"], *([f"#{n}", f'"word {n}'] for n in range(40))])
    surestep(*SMALL, "--train_data", path, "--text_column", "text", "--quotes", "literal", "--dry_run")
    assert '"⟦word' in said[-1] and "#" not in said[-1]
    with refused("a.txt is read as running text, since it is not a table with the column body"):
        surestep(*SMALL, "--train_data", path, "--text_column", "body", "--dry_run")


# Workbooks

DATA = [HEADER, *ROWS[:6]]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("Read me", [["These tickets are from March."], ["Ask Kim."]]),
        ("README", [["Column", "Meaning"], ["text", "what was written"], ["label", "its kind"]]),
        ("Sheet2", [["refund"], ["lost"], ["fee"]]),
    ],
)
def test_a_sheet_of_notes_beside_the_data_is_passed_over(tmp_path, name, rows):
    assert cells_of(workbook(tmp_path / "a.xlsx", {name: rows, "Tickets": DATA})) == DATA[1:]


@pytest.mark.parametrize(
    ("sheets", "hidden"),
    [
        ({"March": DATA, "April": ROWS[6:]}, ()),
        ({"March": DATA, "April": DATA}, ("April",)),
        ({"March": DATA, "Notes": DATA}, ()),
        ({"March": DATA, "Train": DATA}, ()),
    ],
)
def test_a_second_sheet_that_may_hold_data_is_not_passed_over(tmp_path, sheets, hidden):
    path = workbook(tmp_path / "a.xlsx", sheets, hidden)
    with pytest.raises(SurestepError, match="Name one"):
        cells_of(path)
    assert cells_of(f"{path}:March") == DATA[1:]


# Folders


def folder_of(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("text\nsome words\n")
    return folder


def names_read(name):
    return [path.name for path in source_of(name, known=CAUSAL_LM_COLUMNS).files]


@pytest.mark.parametrize("other", ["b.txt", "b.xlsx", "b.xls", "b.jsonl.zst", "a.tsv"])
def test_a_file_that_may_be_more_data_or_a_copy_is_refused(tmp_path, other):
    with pytest.raises(SurestepError, match=rf"{other}.*glob such as .*\*\.csv"):
        names_read(folder_of(tmp_path, "a.csv", other))
    assert names_read(tmp_path / "*.csv") == ["a.csv"]


def test_notes_and_sources_beside_the_data_are_left_out(tmp_path):
    others = ["README.md", "LICENSE", "data_description.txt", "labels.txt", "load.py", "a.xlsx", "a.csv.zip", "all.zip"]
    assert names_read(folder_of(tmp_path, "a.csv", *others)) == ["a.csv"]
    with pytest.raises(SurestepError, match="may be data too"):
        names_read(folder_of(tmp_path, *(f"notes-{number}.txt" for number in range(20))))


def test_a_readme_among_documents_is_only_read_if_all_files_are_asked_for(tmp_path):
    folder_of(tmp_path, "a.txt", "notice-1.txt", "README.md")
    assert names_read(tmp_path) == ["a.txt", "notice-1.txt"]
    assert names_read(f"{tmp_path}:all") == ["README.md", "a.txt", "notice-1.txt"]


def test_a_test_file_among_documents_is_not_trained_on(tmp_path):
    assert len(names_read(folder_of(tmp_path, "a.txt", "b.txt", "c.txt", "d.txt", "e.txt", "blood_test.txt"))) == 6
    with pytest.raises(SurestepError, match="Say which files to read:"):
        names_read(folder_of(tmp_path, "test.txt"))


# CoNLL and JSON


@pytest.mark.parametrize("separator", "\t ")
@pytest.mark.parametrize("width", [2, 3, 4, 5])
def test_a_conll_comment_is_no_word_and_a_hashtag_is_no_comment(tmp_path, separator, width):
    sentences = [(["#", "1", "#fan"], ["O", "O", "O"]), (["#oslo", "is", "#"], ["B-LOC", "O", "O"])]
    rows = []
    for words, tags in sentences:
        rows += [["# newdoc id = d1"], ["# newpar"], ["# sent_id = 1"], ["# from the news desk"], ["# text = # 1"]]
        rows += [*([word, *"_" * (width - 2), tag] for word, tag in zip(words, tags, strict=True)), []]
    source = source_of(typed(tmp_path / "a.conll", rows, separator), known=TAGGING_COLUMNS)
    assert [TaggingReader(None, None)(record, DataWarnings()) for record in source] == sentences


def test_a_hashtag_without_its_tag_is_not_dropped_as_a_comment(tmp_path):
    with pytest.raises(SurestepError, match="line 1: '#oslo' has 1 columns"):
        cells_of(typed(tmp_path / "a.conll", [["#oslo"], ["is", "O"]], "\t"), known=TAGGING_COLUMNS)


@pytest.mark.parametrize("constant", ["Infinity", "-Infinity", "NaN"])
def test_a_json_constant_is_named_as_what_it_is(tmp_path, constant):
    (path := tmp_path / "a.jsonl").write_text(f'{{"label": {constant}, "system": NaN}}\n')
    ((place, values),) = source_of(path)
    for parse in (parse_text, parse_label):
        with pytest.raises(SurestepError, match=f'line 1: "label" is {constant}'):
            parse(place, "label", values["label"])
    assert not is_nonempty(values["system"])
