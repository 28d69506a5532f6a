"""A table as people really save it gives the clean file's numbers, or a message that names the cause."""

import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import karush as ks
from karush.toolkit.tables import reading
from karush.toolkit.tables.encoder import TableEncoder
from karush.toolkit.tables.table import Notation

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
    "percent": CLEAN.replace("1.5", "150%"),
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
    "zones": dates("2024-01-05T00:00:00Z", "2024-02-17 01:00+01:00", "2024/03/09"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="table.csv", **notation):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return reading.TableFile(tmp_path / name, ["age", "zip"], Notation(**notation)).first

    return read


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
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
        (CLEAN.encode("utf-16"), "not UTF-8"),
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


def test_other_cells_or_the_user_settle_an_ambiguous_number(read):
    assert read("age;zip\n1.234;0,5\n").numbers("age") == [1234]
    assert read("age;zip\n1.234;0.5\n").numbers("age") == [1.234]
    assert read("age;zip\n1,234;a\n", decimal=",").numbers("age") == [1.234]
    assert read("age,zip\n1.234,a\n").numbers("age") == [1.234]
    assert read("age,zip\n02/01/1970,a\n", date_order="day").days("age") == [1]


def test_a_later_chunk_cannot_change_what_an_earlier_one_meant(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_CELLS", 0)
    (tmp_path / "t.csv").write_text("a,b\n1.234,x\n" + '"0,5",x\n')
    with pytest.raises(ks.InputError, match="spelt unlike"):
        for chunk in reading.read_chunks(tmp_path / "t.csv", ["a"], Notation()):
            chunk.table.numbers("a")


@given(values=st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5), european=st.booleans())
def test_formatted_amounts_read_back(read, values, european):
    cells = [f"{value / 100:,.2f}".translate(str.maketrans(",.", ".,") if european else {}) for value in values]
    table = read("age;zip\n" + "".join(f"{cell};a\n" for cell in cells))
    np.testing.assert_array_equal(table.numbers("age"), np.array(values) / 100)
