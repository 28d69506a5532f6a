"""No row of a file is dropped or invented without a message, and cells are copied as they are."""

import bz2
import csv
import datetime
import gzip
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import karush as ks
from karush.toolkit.tables import DateFormat, NumberFormat, TableEncoder, TableFile, kind_of, read_chunks, write_chunks
from karush.toolkit.tables.files import chunk, delimited


@pytest.fixture
def read(tmp_path):
    def read(text, expected=("y",), name="t.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return TableFile(tmp_path / name, expected).first

    return read


def copy(source, target):
    write_chunks(((each, {}) for each in read_chunks(source)), target)
    return target


@pytest.mark.parametrize("separator", ["\t", ","])
def test_stray_quotes_swallow_no_rows(read, separator):
    items = [{10: '"big', 60: 'size 5"'}.get(row, "box") for row in range(120)]
    with pytest.warns(UserWarning, match="Lines 12 to 62 of t.csv are read as rows"):
        table = read("".join(f"{item}{separator}{y}\n" for y, item in [("y", "item"), *enumerate(items)]))
    assert (table["item"].tolist(), table.places[-1]) == (items, 121)


@pytest.mark.parametrize("items", [['"big', "box"], ['"big" box', '5"'], ["box", '"']])
def test_a_file_with_tabs_needs_no_quoting(read, items):
    assert read("y\titem\n" + "".join(f"1\t{item}\n" for item in items))["item"].tolist() == items


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("separator", ["\t", ",", ";"])
def test_a_quoted_cell_keeps_its_line_breaks(read, separator):
    frame = pd.DataFrame({"x": [1, 2], "note": ['two\n\n"lines"', f"a{separator}b"], "y": [3, 4]})
    table = read(frame.to_csv(sep=separator, index=False))
    assert (table["note"].tolist(), table.places.tolist()) == (frame["note"].tolist(), [2, 5])


@pytest.mark.parametrize("title", ["", "churn\n", "Churn,,,\n\n"])
def test_a_row_that_holds_the_name_of_the_target_is_not_the_header(read, title):
    frame = pd.DataFrame({"age": [30, 40], "plan": ["a", "b"], "churn": ["Churn", "Stay"]})
    assert read(title + frame.to_csv(), ["churn"])["age"].tolist() == ["30", "40"]


@pytest.mark.parametrize("footer", ["Total,,55", "GRAND TOTAL:,,54", ",,55", "Yhteensä,55,55", "11,Total,7"])
def test_a_footer_of_totals_is_left_out_with_a_note(read, footer):
    rows = "".join(f"shop {row},{row},{row}\n" for row in range(1, 11))
    with pytest.warns(UserWarning, match="Line 12 of t.csv is left out, as it sums up"):
        assert read(f"shop,x,y\n{rows}{footer}\n\n").rows == 10


def test_subtotals_among_the_rows_are_left_out_with_a_note(read):
    with pytest.warns(UserWarning, match="Line 4 of t.csv is left out, as it sums up"):
        assert read("shop,x,y\na,1,1\nb,2,2\nSubtotal,,3\nc,4,4\n")["y"].tolist() == ["1", "2", "4"]


def test_a_footer_is_found_wherever_the_chunks_end(read, monkeypatch):
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 10)
    for rows in range(12, 30):
        with pytest.warns(UserWarning, match="sums up"):
            assert read("x,y\n" + "1,2\n" * rows + "Total,9\n").rows == rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rows",
    ["Total,1\nPartial,0\nTotal,1\n", "a,1\nb,-1\n" * 5 + "a,1\nb,1\n", "a,1\nTotal,no\n", "a,1\na,0\n" * 3 + "a,3\n"],
)
def test_a_last_row_of_data_stays(read, rows):
    assert read("kind,y\n" + rows).rows == rows.count("\n")


@pytest.mark.parametrize("text", ["x,y\n1,2\n,\n3,4\n", "y\n2\n\n4\n"])
def test_an_empty_row_is_left_out_with_a_note(read, text):
    with pytest.warns(UserWarning, match=r"Line 3 of t.csv is left out, as all of its cells are empty \(1 such"):
        assert read(text)["y"].tolist() == ["2", "4"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["Müller", "é", "€ “ß”", "\x1b[0m ± µ"])
def test_text_in_each_encoding_of_a_spreadsheet(read, monkeypatch, encoding, word):
    for block_bytes in (64, 66, 2**18):
        monkeypatch.setattr(delimited, "_BLOCK_BYTES", block_bytes)
        words = ["plain"] * 30 + [word] * 30
        assert read("".join(f"{each},1\r\n" for each in ["y", *words]).encode(encoding))["y"].tolist() == words


def test_a_workbook_keeps_its_numbers_codes_and_dates(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Data")
    noon = datetime.datetime(1970, 1, 2, 12)
    for row in (
        [],
        ["Staff"],
        ["y", "zip", "day", "at", 2024],
        [1 / 3, "01234", noon, datetime.time(6, 30), 1.234],
        [1e-12, 99950, None, datetime.time(18), "n/a"],
    ):
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    table = TableFile(tmp_path / "t.xlsx", ["y"]).first
    assert (table["y"].tolist(), table.places.tolist(), kind_of(table, "zip")) == (
        [1 / 3, 1e-12],
        [4, 5],
        "categorical",
    )
    np.testing.assert_array_equal(DateFormat().read(table, "day"), [1.5, np.nan])
    np.testing.assert_array_equal(NumberFormat().read(table, "at"), [6.5, 18])
    np.testing.assert_array_equal(NumberFormat(",", has_thousands=True).read(table, "2024"), [1.234, np.nan])


def test_text_in_a_workbook_is_not_taken_for_a_number_of_its_own(tmp_path):
    pd.DataFrame({"y": ["8.455", "3.380,34", 1.234, 0], "paid": [True, False] * 2}).to_excel(tmp_path / "t.xlsx")
    table = TableFile(tmp_path / "t.xlsx", ["y"]).first
    assert (NumberFormat().read(table, "y").tolist(), table["paid"][0]) == ([8455, 3380.34, 1.234, 0], "true")


def test_a_sheet_with_a_far_cell_is_refused_before_it_fills_the_memory(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "y", 1
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(ks.InputError, match="a sheet spans over 16,777,216 cells"):
        TableFile(tmp_path / "t.xlsx")


def test_a_named_pandas_index_is_a_column_only_if_it_is_asked_for(tmp_path):
    pd.DataFrame({"y": [1, 2]}, pd.Index([7, 3], name="customer")).to_parquet(tmp_path / "t.parquet")
    assert list(TableFile(tmp_path / "t.parquet", ["y"]).first.columns) == ["y"]
    assert TableFile(tmp_path / "t.parquet", ["customer"]).first["customer"].tolist() == [7, 3]


@pytest.fixture
def folder(tmp_path):
    parts = {
        "zip=01234": {"n": pa.array([1], pa.int32()), "code": [7], "note": [None]},
        "zip=__HIVE_DEFAULT_PARTITION__": {"n": [2.5], "code": ["A\r7"], "note": ["a"]},
    }
    for name, columns in parts.items():
        (tmp_path / "rows" / name).mkdir(parents=True)
        parquet.write_table(pa.table(columns), tmp_path / "rows" / name / "0.parquet")
    return tmp_path / "rows"


def test_a_folder_of_unlike_files_is_read_and_copied(folder, tmp_path):
    table = TableFile(folder).first
    assert (kind_of(table, "zip"), NumberFormat().read(table, "n").tolist()) == ("categorical", [1, 2.5])
    with copy(folder, tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file))[1:] == [["1", "7", "", "01234"], ["2.5", "A\r7", "a", ""]]
    copied = parquet.read_table(copy(folder, tmp_path / "out.parquet")).to_pydict()
    assert copied == {"n": [1, 2.5], "code": ["7", "A\r7"], "note": [None, "a"], "zip": ["01234", None]}


@pytest.mark.parametrize("log", ["_delta_log", ".hoodie", "metadata/v1.metadata.json"])
def test_a_folder_with_a_transaction_log_is_refused(folder, log):
    (folder / log).mkdir(parents=True)
    for path in (folder, folder / "zip=01234"):
        with pytest.raises(ks.InputError, match="rows that were deleted"):
            TableFile(path)


def test_nanoseconds_are_copied_without_pandas(tmp_path):
    kinds = {"at": pa.timestamp("ns"), "time": pa.time64("ns"), "lasts": pa.duration("ns")}
    parquet.write_table(pa.table({name: pa.array([1], kind) for name, kind in kinds.items()}), tmp_path / "t.parquet")
    script = (
        "import pathlib, sys\n"
        "class NoPandas:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'pandas': raise ModuleNotFoundError(name)\n"
        "sys.meta_path.insert(0, NoPandas)\n"
        "from karush.toolkit.tables import read_chunks, write_chunks\n"
        "write_chunks([(chunk, {}) for chunk in read_chunks(pathlib.Path(sys.argv[1]))], None)"
    )
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "t.parquet"], capture_output=True, text=True)
    assert result.stdout == "at,time,lasts\n1970-01-01 00:00:00.000000001,00:00:00.000000001,1\n", result.stderr


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("header", ["town,y", '"town","y"'])
def test_the_headers_of_joined_files_are_no_rows(read, mark, header):
    with pytest.warns(UserWarning, match=r"Line 62 of t.csv is left out, as it repeats the header \(2 such"):
        assert read((f"{mark}{header}\n" + "Ulm,no\n" * 60) * 3)["y"].tolist() == ["no"] * 180


@pytest.mark.filterwarnings("error")
def test_a_value_may_be_the_name_of_the_only_column(read):
    assert read("y\nn\ny\n")["y"].tolist() == ["n", "y"]


@pytest.mark.parametrize("label", ["Total", "Grand Total", "Gesamt"])
def test_a_total_above_the_rows_is_left_out_with_a_note(read, label):
    rows = "".join(f"shop {row},{row}\n" for row in range(1, 11))
    with pytest.warns(UserWarning, match="Line 2 of t.csv is left out, as it sums up"):
        assert read(f"shop,y\n{label},55\n{rows}").rows == 10


@pytest.mark.filterwarnings("error")
def test_a_firm_named_total_keeps_its_rows_with_gaps(read):
    assert read("firm,x,y\nTotal,1,1\n" + "Total,,1\nShell,2,0\n" * 5).rows == 11


def test_many_subtotals_get_one_note(read):
    with pytest.warns(UserWarning, match=r"sums up rows \(20 such") as notes:
        assert read("shop,y\n" + "a,1\nb,2\nSubtotal,3\n" * 20).rows == 40
    assert len(notes) == 1


def test_a_stray_byte_does_not_garble_utf_8(read):
    with pytest.raises(ks.InputError, match="not all UTF-8"):
        read(("y\n" + "Köln\n" * 20).encode() + "Köln\n".encode("cp1252"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *(("x,y\n1,2\n".encode(encoding), "UTF-32") for encoding in ("utf-32", "utf-32-le", "utf-32-be")),
        (gzip.compress(b"x,y\n1,2\n", mtime=0), "gzip"),
        (bz2.compress(b"x,y\n1,2\n"), "bzip2"),
        (b'{"x": 1, "y": 2}\n{"x": 3, "y": 4}\n', "JSON"),
        (b'[\n  {\n    "x": 1,\n    "y": 2\n  }\n]', "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_format_is_refused_for_that(read, content, cause):
    with pytest.raises(ks.InputError, match=f"Cannot read .*{cause}"):
        read(content)


@pytest.mark.parametrize("cells", [[[1, 2], [3]], [{"a": 1}, {"a": 2}]])
def test_a_nested_parquet_column_is_refused_for_that(tmp_path, cells):
    parquet.write_table(pa.table({"x": [1.5, 2.5], "tags": cells}), tmp_path / "t.parquet")
    with pytest.raises(ks.InputError, match="'tags' holds lists or records"):
        TableEncoder.fit(TableFile(tmp_path / "t.parquet").first)
