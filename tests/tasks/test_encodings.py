"""Files that are not UTF-8: read right, or read with a warning that shows how."""

import gzip

import pytest

from command_lines import SMALL, read, refused, surestep
from surestep import SurestepError


def saved(path, text, encoding, before=0, copies=1):
    path.write_bytes(("text,label\n" + "plain,0\n" * before + f"{text},1\n" * copies).encode(encoding))
    return path


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Ich warte seit fünf Tagen auf meine Überweisung. „Viel Spaß“ ist keine Antwort", "cp1252"),
        ("Où est ma carte ? Elle a été commandée la semaine dernière et coûte 5 €", "cp1252"),
        ("I still haven’t got the card that I ordered. It’s been two weeks since I paid £5", "cp1252"),  # noqa: RUF001
        ("Где мой возврат? Карта до сих пор не пришла", "cp1251"),
        ("Где мой возврат? Карта до сих пор не пришла", "koi8-r"),
        ("Dzień dobry. Gdzie są moje pieniądze? Karta wciąż nie dotarła", "cp1250"),
        ("Dzień dobry. Gdzie są moje pieniądze? Karta wciąż nie dotarła", "iso-8859-2"),
        ("Kartım nerede? Geçen hafta sipariş etmiştim ve hâlâ gelmedi", "cp1254"),  # noqa: RUF001
        ("我的退款在哪里。银行卡还没有收到", "gbk"),
        ("返金はどこですか。カードがまだ届きません", "shift_jis"),
        ("환불은 어디에 있나요 카드가 아직 오지 않았습니다", "euc_kr"),
    ],
)
@pytest.mark.parametrize("before", [0, 40_000])
def test_an_encoding_is_detected_and_named_in_one_warning(tmp_path, said, text, encoding, before):
    assert read(saved(tmp_path / "a.csv", text, encoding, before, copies=20))[-1]["text"] == text
    (warning,) = said
    assert f"line {before + 2} reads" in warning and "--encoding" in warning
    assert warning.split('"')[1] in f"{text},1"


@pytest.mark.parametrize("text", ["Paid £20 twice", "It doesn\u2019t work", "„Viel Spaß“", "Où est ma carte ? 5 €"])
def test_a_western_file_of_one_row_is_read_right(tmp_path, text):
    assert read(saved(tmp_path / "a.csv", text, "cp1252"))[0]["text"] == text


def test_a_windows_character_that_comes_late_is_read_right(tmp_path):
    rows = ["Café Sicilia is near the river and has a high rating"] * 12_000 + ["under 20 €"]
    (path := tmp_path / "a.csv").write_text("text\n" + "\n".join(rows), "cp1252")
    assert [record["text"] for record in read(path)] == rows


def test_a_named_encoding_overrules_the_guess(tmp_path, said):
    path = saved(tmp_path / "a.csv", "café", "cp1252")
    (zipped := tmp_path / "a.csv.gz").write_bytes(gzip.compress(path.read_bytes()))
    expected = [{"text": "café".encode("cp1252").decode("cp1251"), "label": "1"}]
    assert read(path, encoding="cp1251") == read(zipped, encoding="cp1251") == expected
    assert not any("--encoding" in message for message in said)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_needs_no_warning_and_is_not_overruled(tmp_path, said, encoding):
    path = saved(tmp_path / "a.csv", "Где Spaß 退款", encoding, 3)
    assert read(path)[-1]["text"] == "Где Spaß 退款" and not said
    assert read(path, encoding="cp1251")[-1]["text"] == "Где Spaß 退款"
    assert "encoding applies only to files that are not Unicode" in said[0]


def test_a_stray_byte_in_utf_8_is_shown_and_can_be_found(tmp_path, said):
    (path := tmp_path / "a.csv").write_bytes(b"text,label\nit\x92s,2\n" + "café,1\n".encode())
    read(path)
    assert 'line 3 reads "caf' in said[0] and "café" not in said[0]
    with pytest.raises(SurestepError, match=r"a\.csv line 2: these bytes are not utf-8"):
        read(path, encoding="utf-8")


def test_among_many_files_the_warning_shows_the_oddest(tmp_path, said):
    saved(tmp_path / "a.csv", "Моя карта is still missing", "cp1251", copies=20)
    saved(tmp_path / "b.csv", "Где мой возврат", "cp1251", copies=20)
    read(tmp_path)
    assert "b.csv, like 1 more" in said[0]
    with pytest.raises(SurestepError, match="not utf-16"):
        read(tmp_path / "b.csv", encoding="utf-16")


def test_an_unknown_encoding_is_refused(tmp_path):
    with refused("cp12511"):
        surestep("--train_data", saved(tmp_path / "a.csv", "a", "ascii"), "--encoding", "cp12511")


@pytest.mark.slow
def test_the_option_reaches_the_tokens_and_the_cache_tells_encodings_apart(tmp_path, tiny_models, said):
    (tmp_path / "a.csv").write_text("text\n" + "Где мой\n" * 9, "cp1251")
    flags = [*SMALL, "--model", tiny_models / "gpt", "--train_data", tmp_path / "a.csv", "--dry_run"]
    flags += ["--val_share", 0]
    for more, is_right in (([], True), (["--encoding", "cp1252"], False)):
        surestep(*flags, *more)
        assert ("де мой" in said[-1]) == is_right
