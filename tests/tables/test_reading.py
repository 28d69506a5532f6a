"""A table as people really save it gives the clean file's numbers, or a message that names the cause."""

import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import karush as ks
from karush.toolkit.tables import Notation, NumberFormat, TableEncoder, TableFile, read_chunks
from karush.toolkit.tables.files import chunk

CLEAN = """age,sex,score,day,zip
39,Male,1.5,2024-01-05,01234
50,Female,1200.25,2024-02-17,99999
38,Male,-0.3,2024-03-09,00501
"""
MATRIX = [[39, 1, 1.5, 19727, 1], [50, 0, 1200.25, 19770, 2], [38, 1, -0.3, 19791, 0]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def dates(*spelt):
    text = CLEAN
    for iso, other in zip(("2024-01-05", "2024-02-17", "2024-03-09"), spelt, strict=True):
        text = text.replace(iso, other)
    return text


SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1200", "1.200"),
    "thousands spaces": EUROPEAN.replace("1200", "1\N{NO-BREAK SPACE}200"),
    "thousands commas": CLEAN.replace("1200.25", '"$1,200.25"'),
    "accounting minus": CLEAN.replace("-0.3", "(0.3)"),
    "trailing minus": CLEAN.replace("-0.3", "0.3-"),
    "full stop": CLEAN.replace("Male", "Male.", 1),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": EUROPEAN.replace("1200,25", "1\N{NO-BREAK SPACE}200,25 €").encode("cp1252"),
    "separator line": "sep=;\n" + EUROPEAN,
    "pandas index": "".join(f"{place},{line}\n" for place, line in zip(["", 0, 1, 2], CLEAN.split(), strict=True)),
    "totals": CLEAN + "Total,,1201.45,,\nAverage:,,400.48,,\n",
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title": "Staff, by age and sex, 2024\n\n" + CLEAN,
    "padded title": "age;;;;\n;;;;\n" + EUROPEAN,
    "upper case": CLEAN.upper(),
    "mixed case": CLEAN.replace("Male", "MALE", 1),
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": CLEAN.replace(",Male", ', "Male"'),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "day first": dates("05/01/2024", "17/02/2024", "09/03/2024"),
    "month first": dates("1/5/24", "2/17/24", "3/9/24"),
    "month names": dates("5 Jan 2024", '"February 17, 2024"', "09-Mar-24"),
    "short years with points": dates("05.01.24", "17.02.24", "09.03.24"),
    "named zones": dates("05.01.2024 0:00 UTC", "16.02.2024 7:00 PM EST", "09.03.2024 02:00 GMT+02:00"),
    "zones": dates("2024-01-05T00:00:00Z", "2024-02-17 01:00+01:00", "2024/03/09"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="table.csv", **notation):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return TableFile(tmp_path / name, ["age", "zip"], Notation(**notation)).first

    return read


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
@pytest.mark.filterwarnings("ignore:Line . of table.csv is left out")
def test_a_variant_gives_the_clean_numbers_in_training_and_afterwards(read, text):
    for encoder in (TableEncoder.fit(read(CLEAN), {}), TableEncoder.fit(read(text), {})):
        np.testing.assert_array_equal(encoder.matrix(read(text)), MATRIX)


def test_a_compressed_file_is_read(read):
    assert read(gzip.compress(CLEAN.encode()), "table.csv.gz")["zip"].tolist() == ["01234", "99999", "00501"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("age,zip\n", "no rows"),
        (CLEAN.encode() + b"\x81\x8d", "not all UTF-8, UTF-16 or Windows-1252"),
        (CLEAN.replace("1.5", "150%"), "Line 3, column 'score': '1200.25' has no unit"),
        (CLEAN + "1,2\n", "line 5 has 2 fields, but the header has 5"),
        (CLEAN.replace("1.5", "1,5"), "line 2 has 6 fields"),
        (CLEAN.replace("99999", '"99999'), "line 3 has a stray quote"),
        (CLEAN.replace("sex", "age"), "2 columns are named 'age'"),
        ("Title\n" + CLEAN.replace("50,", "5O,"), "Line 4, column 'age': '5O' is not a number"),
        (CLEAN.replace("1.5", "1e999"), "Line 2, column 'score'.*not finite"),
        (CLEAN.replace("1.5", '"1,5"'), "Line 2, column 'score'.*spelt unlike"),
        (dates("05/01/2024", "07/02/2024", "09/03/2024"), "'05/01/2024' can be read in two ways.*date_order"),
        ('age,zip\n"1,234",a\n', "'1,234' can be read in two ways.*decimal"),
        ("age;zip\n1.234;a\n", "'1.234' can be read in two ways.*decimal"),
    ],
)
def test_what_cannot_be_read_is_named(read, text, cause):
    with pytest.raises(ks.InputError, match=cause):
        TableEncoder.fit(read(text), {})


@pytest.mark.parametrize(
    ("text", "notation", "value"),
    [
        ("age;zip\n1.234;a\n0,5;a\n", {}, 1234),
        ("age;zip\n1.234;a\n0.5;a\n", {}, 1.234),
        ("age;zip\n1,234;a\n", {"decimal": ","}, 1.234),
        ("age,zip\n1.234,a\n", {}, 1.234),
        ('age,zip\n4.567,"1,2"\n', {}, 4.567),
        ("age,zip\n4.567,192.168.100.200\n", {}, 4.567),
    ],
)
def test_its_own_cells_or_the_user_settle_a_number_and_no_other_column_does(read, text, notation, value):
    assert NumberFormat().read(read(text, **notation), "age")[0] == value


def test_a_later_chunk_cannot_change_what_an_earlier_one_meant(tmp_path, monkeypatch):
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 0)
    (tmp_path / "t.csv").write_text("a,b\n1.234,x\n" + '"0,5",x\n' * 20)
    with pytest.raises(ks.InputError, match=r"Line 3.*spelt unlike"):
        for each in read_chunks(tmp_path / "t.csv", ["a"]):
            NumberFormat().read(each.table, "a")


@given(values=st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5), european=st.booleans())
def test_formatted_amounts_read_back(read, values, european):
    cells = [f"{value / 100:,.2f}".translate(str.maketrans(",.", ".,") if european else {}) for value in values]
    table = read("age;zip\n" + "".join(f"{cell};a\n" for cell in cells))
    np.testing.assert_array_equal(NumberFormat().read(table, "age"), np.array(values) / 100)
