"""Damaged and strange tables: each gives a result or an `InputError`.

A short seeded run is the default. For a long one under a cap on memory, set KARUSH_FUZZ_SECONDS.
"""

import gzip
import io
import itertools
import os
import random
import resource
import time
import traceback
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

import karush as ks
from karush.toolkit.tables import Notation, Survey, TableEncoder, TableFile, plain_values, read_chunks, write_chunks

SECONDS = float(os.environ.get("KARUSH_FUZZ_SECONDS", 0))
SHORT_RUN_CASES = 250
SPARE_MEMORY_BYTES = 3 * 2**30

COLUMNS = {
    "amount": ["1.5", "1,234.5", "-0.3", "", "4.567", "$12"],
    "share": ["12%", "0", "7.5%", "n/a"],
    "day": ["2024-01-05", "31.01.24", "1/31/85 10:00 EST", "5 Jan 2024", "2024-02-17T01:00+01:00"],
    "time": ["59:30", "1:00:05", "45:00"],
    "zip": ["01234", "99950", ""],
    "town": ["Ulm", "ulm ", "São Paulo", "=1+1"],
}
TOKENS = [
    *"\"',;\t|\r\n\0 .-+%$€():e/0159",
    *["\ufeff", "١٢٣", "²", "９", "İ", "Total", "1e308", "-1e308", "1e-320", "1e999", "9" * 400, "nan", "inf", "true"],  # noqa: RUF001
    *["0000-00-00", "9999-12-31", "0001-01-01", "99/99/99", "24:00", "999999:59", "GMT+19", " pm", '""', "amount"],
]
ARROW_COLUMNS = [
    pa.array([2**64 - 1, None], pa.uint64()),
    pa.array([-(2**63), 1]),
    pa.array([1e308, -1e308]),
    pa.array([5e-324, float("nan")]),
    pa.array(np.array([1, 2], np.float16)),
    pa.array([2**62, -(2**62)], pa.timestamp("ms")),
    pa.array([1, None], pa.timestamp("ns", "Asia/Tokyo")),
    pa.array([2**31 - 1, 0], pa.date32()),
    pa.array([2**62, None], pa.duration("s")),
    pa.array([1, None], pa.time64("ns")),
    pa.array([1, None]).cast(pa.decimal128(30, 2)),
    pa.array([True, None]),
    pa.array([None, None]),
    pa.array([b"\xff", b""]),
    pa.array([[1], None]),
    pa.array([{"a": 1}, None]),
    pa.array([3, None]).dictionary_encode(),
    pa.array(["a", None]).dictionary_encode(),
]


def mutate(draw, data, pieces):
    for _ in range(draw.choice([0, 1, 1, 2, 5])):
        start = draw.randrange(len(data) + 1)
        data = data[:start] + draw.choice(pieces) + data[start + draw.choice([0, 0, 1, 3, 40]) :]
    return data


def mutate_bytes(draw, data):
    return mutate(draw, data, [b"", b"\0", b"\xff", b"9", draw.randbytes(4)]) if draw.random() < 0.3 else data


def random_rows(draw):
    names = draw.sample(list(COLUMNS), draw.randint(1, len(COLUMNS)))
    choices = [draw.sample(COLUMNS[name], draw.randint(1, 3)) for name in names]
    for cells in choices:
        if draw.random() < 0.3:
            cells.append(mutate(draw, draw.choice(["", *cells]), TOKENS))
    return [names, *([draw.choice(cells) for cells in choices] for _ in range(draw.choice([0, 1, 3, 12, 70])))]


def random_csv(draw):
    separator = draw.choice(",;\t|")
    lines = (separator.join(f'"{cell}"' if separator in cell else cell for cell in row) for row in random_rows(draw))
    text = mutate(draw, draw.choice(["\n", "\r\n", "\r"]).join(lines), TOKENS)
    data = text.encode(draw.choice(["utf-8", "utf-8", "utf-16", "cp1252"]), "replace")
    return ("t.csv.gz", gzip.compress(data)) if draw.random() < 0.1 else ("t.csv", data)


def random_parquet(draw):
    names, *rows = random_rows(draw)
    columns = {name: pa.array([row[place] for row in rows], pa.string()) for place, name in enumerate(names)}
    columns[draw.choice(list(COLUMNS))] = draw.choice(ARROW_COLUMNS).take(pa.array(np.arange(len(rows)) % 2))
    metadata = {"pandas": draw.choice(["{", "[]", '{"index_columns": 3}'])} if draw.random() < 0.1 else None
    file = io.BytesIO()
    parquet.write_table(pa.table(columns, metadata=metadata), file, compression="none")
    return "t.parquet", file.getvalue()


def random_workbook(draw):
    book, packed, repacked = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in random_rows(draw):
        book.active.append([draw.choice([cell.replace("\0", "")] * 9 + [1e308, 7, True, None]) for cell in row])
    book.save(packed)
    with zipfile.ZipFile(packed) as source, zipfile.ZipFile(repacked, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if "worksheets" in name:
                far_cell = data.replace(b'r="A2"', draw.choice([b'r="XFD1048576"', b'r="ZZZZZZZ9"', b'r="A99999999"']))
                data = far_cell if draw.random() < 0.1 else mutate_bytes(draw, data)
            target.writestr(name, data)
    return "t.xlsx", repacked.getvalue()


def use(path, notation, earlier):
    """All that a fit and a later command do with a file. The result is the encoder."""
    write_chunks(((chunk, {}) for chunk in read_chunks(path, COLUMNS, notation)), path.with_name("out.csv"))
    write_chunks(((chunk, {}) for chunk in read_chunks(path, COLUMNS, notation)), path.with_name("out.parquet"))
    file = TableFile(path, COLUMNS, notation)
    encoder = TableEncoder.fit(Survey.of(file.__iter__), bins=4)
    plain_values(file.first, encoder.names[0])
    for each in (TableEncoder.from_record(encoder.to_record()), earlier or encoder):
        assert np.isfinite(each.features(file.first)).all()
        assert len(each.ordinal(file.first)) == file.first.rows
        assert list(each.decode(each.matrix(file.first))) == each.names
    return encoder


@contextmanager
def memory_cap():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if SECONDS:
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_MEMORY_BYTES, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def seeds():
    deadline = time.monotonic() + SECONDS
    return itertools.takewhile(lambda seed: seed < SHORT_RUN_CASES or time.monotonic() < deadline, itertools.count())


@pytest.mark.filterwarnings("ignore")
def test_each_table_gives_a_result_or_an_input_error(tmp_path):
    encoder, accepted, failures = None, set(), {}
    with memory_cap():
        for seed in seeds():
            draw = random.Random(seed)
            name, data = draw.choice([random_csv] * 6 + [random_parquet] * 3 + [random_workbook])(draw)
            (tmp_path / name).write_bytes(mutate_bytes(draw, data))
            notation = Notation(draw.choice([None, None, ".", ","]), draw.choice([None, "day", "month"]))
            try:
                encoder = use(tmp_path / name, notation, encoder if draw.random() < 0.3 else None)
                accepted.add(name)
            except ks.InputError:
                pass
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                failures.setdefault(f"{place.filename}:{place.lineno}", f"seed {seed}, {name}: {error!r:.200}")
    print(f"{seed + 1} cases")
    assert not failures
    assert accepted >= {"t.csv", "t.parquet", "t.xlsx"}
