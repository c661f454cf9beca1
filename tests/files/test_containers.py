"""Folders, archives, compression and workbooks, and what is refused by its right name."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tempfile
import zipfile
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter

import tdstream
from tdstream.errors import InputError
from tests.files.helpers import CUSTOMER_STEPS, CUSTOMERS, customer_spec, read_all, spec_of, steps

FRAME = pd.read_csv(io.StringIO(CUSTOMERS))
TEXT, RECORDS = CUSTOMERS.encode(), FRAME.to_json(orient="records", lines=True)
HEADER, *LINES = CUSTOMERS.splitlines(keepends=True)


def read(source, **columns):
    return sorted(steps(read_all(source, customer_spec(**columns))), key=lambda step: step[:2])


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


PACKED = {
    "log.csv.bz2": bz2.compress(TEXT),
    "log.csv.xz": lzma.compress(TEXT),
    "log.CSV.GZ": gzip.compress(TEXT),
    "log.tsv.zst": pa.compress(TEXT.replace(b",", b"\t"), "zstd", asbytes=True),
    "gzip by another name.csv": gzip.compress(TEXT),
    "log.parquet.gz": gzip.compress(FRAME.to_parquet()),
    "parquet by another name.csv": FRAME.to_parquet(),
    "log.jsonl.xz": lzma.compress(RECORDS.encode()),
    "utf-16.jsonl": RECORDS.encode("utf-16"),
    "marked.jsonl": RECORDS.encode("utf-8-sig"),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "parts.zip": zipped(
        {"x/2.csv": HEADER + "".join(LINES[2:]), "x/1.csv": HEADER + "".join(LINES[:2]), "README": "a"}
    ),
    "outside.zip": zipped({"../../log.csv": TEXT}),
}


@pytest.mark.parametrize("name", PACKED)
def test_packed(saved, tmp_path, monkeypatch, name):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert read(saved(PACKED[name], name)) == CUSTOMER_STEPS
    assert not list(scratch.iterdir())


def test_a_folder_of_files_that_differ_in_form(saved, tmp_path):
    saved(HEADER + LINES[0], "log/2.csv")
    saved(FRAME[1:3].iloc[:, ::-1].rename(columns=str.title).to_csv(sep=";").encode("utf-16"), "log/10.txt")
    saved(gzip.compress((HEADER + "".join(LINES[3:])).encode()), "log/more/11.csv.gz")
    for name, content in {
        "3.csv": HEADER,
        "4.csv": "",
        "_SUCCESS": "x",
        "config.json": '{"seed": 1}',
        "a.md": "#",
    }.items():
        saved(content, f"log/{name}")
    (tmp_path / "log/more/again").symlink_to(tmp_path / "log")
    assert read(tmp_path / "log") == CUSTOMER_STEPS


def test_mistakes_among_several_files_name_the_file(saved, tmp_path):
    first = saved(CUSTOMERS, "log/a.csv")
    for text, message in (
        (CUSTOMERS.replace("19.99", "x"), "row 4, column amount: expected a number"),
        (CUSTOMERS.replace("19.99", ""), "row 4, column amount: the cell is empty"),
        (CUSTOMERS.replace("amount", "sum"), "column amount: other files have this column"),
    ):
        saved(text, "log/b.csv")
        with pytest.raises(InputError, match=rf"^{message}.* \(in b.csv\)$"):
            read(tmp_path / "log")
    with pytest.raises(InputError, match="named twice"):
        read([first, tmp_path / "log"])
    saved(FRAME.to_parquet(), "log/all.parquet")
    with pytest.raises(InputError, match=r"logs of several kinds, such as a\.csv and all\.parquet"):
        read(tmp_path / "log")


def workbook(path, sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for place, row in enumerate(rows):
                sheet.write_row(place, 1, row)
                if "=1/0" in row:
                    sheet.write_formula(place, 1 + row.index("=1/0"), "=1/0", None, "#DIV/0!")
    return path


SHEET = [[], ["Orders by plan"], list(FRAME), []]
SHEET += [[who, datetime.fromisoformat(day), *rest] for who, day, *rest in FRAME.itertuples(index=False)]


def test_a_workbook_with_a_title_dates_and_other_sheets(tmp_path, small_chunks):
    path = tmp_path / "log.xlsx"
    assert read(workbook(path, {"Notes": [["plan", "price"]], "Empty": [], "Orders": SHEET})) == CUSTOMER_STEPS
    with pytest.raises(InputError, match=r'several sheets .*\(2023, 2024\): add table = "2023"'):
        read(workbook(path, {"2023": SHEET[:6], "2024": SHEET}))
    assert read(path, table="2024") == CUSTOMER_STEPS
    exact = read_all(workbook(path, {"A": [["state", "reward"], [0, 1 / 3e7], [0, 0]]}), spec_of())
    assert exact.reward.tolist() == pytest.approx([1 / 3e7], rel=1e-14)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["Total", None, None, 1253.24], "row 10: this is a row of totals"),
        (["eve", datetime(2024, 1, 1), "paid", "=1/0"], "row 10, column amount: .*formula's error"),
        (["eve", datetime(2024, 1, 1), "paid", "much"], "row 10, column amount: expected a number, got 'much'"),
    ],
)
def test_a_bad_row_of_a_sheet_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        read(workbook(tmp_path / "log.xlsx", {"Orders": [*SHEET, row]}), blank={"reward": 0})


def npy():
    np.save(content := io.BytesIO(), np.zeros(3))
    return content.getvalue()


REFUSED = {
    "buffer.pkl": (pickle.dumps({}), "is a pickle"),
    "buffer": (pickle.dumps({}), "is a pickle"),
    "buffer.zip": (zipped({"archive/data.pkl": pickle.dumps({})}), "is a pickle"),
    "log.dat": (npy(), "a single NumPy array"),
    "log.tar.gz": (gzip.compress(b"x"), "an archive other than zip"),
    "photo.csv": (b"\x89PNG\r\n\x1a\n" + bytes(99), "looks like image/png"),
    "two.json": (json.dumps({"a": FRAME.to_dict("records"), "b": FRAME.to_dict("records")}), "under a or b: add table"),
    "cut.xlsx": (b"PK\3\4", "cannot be read"),
    "cut.zip": (zipped({"log.csv": TEXT})[:-30], "cannot be read"),
    "cut.csv.gz": (gzip.compress(TEXT)[:-20], "cannot be read"),
    "cut.feather": (b"ARROW1\0\0", "cannot be read"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_its_right_name(saved, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        read(saved(content, name))


def test_an_encoding_that_cannot_be_told_is_named(saved):
    spec = spec_of(states=["пробный", "платный"])
    path = saved("state,reward\nпробный,1\nплатный,1\n".encode("cp1251"))
    with pytest.raises(InputError, match='taken for Windows-1252; if it is not, add encoding = "'):
        read_all(path, spec)
    assert steps(read_all(path, spec | {"columns": {"encoding": "cp1251"}})) == [(0, 1, 1, "cut")]
    late = saved(("episode,state,reward\n" + "a,0,1\n" * 200_000 + "zoë,0,1\n").encode("cp1252"))
    with pytest.raises(InputError, match=r'row 200002, column episode: this is not UTF-8.*encoding = "cp1252"'):
        read_all(late, spec_of())
    assert len(read_all(late, spec_of({"encoding": "cp1252"}))) == 199_999


def test_an_array_on_one_line_is_read_in_large_chunks(saved):
    path = saved(json.dumps([{"state": 0, "reward": 1, "next_state": 0}] * 50_000), "log.json")
    assert [len(batch) for batch in tdstream.read(path, spec_of())] == [50_000]
