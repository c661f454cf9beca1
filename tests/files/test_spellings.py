"""A file as people save it gives what a clean one gives, or a message that names the cause."""

import csv
import gzip
import io
import json
import re
from datetime import date

import pytest

from tdstream.errors import InputError, SpecError
from tests.files.helpers import CUSTOMER_STEPS, CUSTOMERS, customer_spec, read_all, spec_of, steps

HEADER, BODY = CUSTOMERS.split("\n", 1)
SEMICOLONS = CUSTOMERS.replace(",", ";")
JSONL = "".join(json.dumps(record) + "\n" for record in csv.DictReader(io.StringIO(CUSTOMERS)))


def dated(spell):
    return re.sub(r"\d{4}-\d\d-\d\d", lambda found: spell(date.fromisoformat(found[0])), CUSTOMERS)


SAME = {
    "clean": CUSTOMERS,
    "byte order mark and CRLF": "\ufeff" + CUSTOMERS.replace("\n", "\r\n"),
    "CR": CUSTOMERS.replace("\n", "\r"),
    "UTF-16": CUSTOMERS.encode("utf-16"),
    "Latin-1": CUSTOMERS.replace("bob", "zoë").encode("latin-1"),
    "euros": re.sub(r"(\d);(true|false)", "\\1\xa0€;\\2", SEMICOLONS.replace(".", ",")),
    "full-width digits": CUSTOMERS.replace("0.5", "０．５"),
    "dollars": CUSTOMERS.replace("1200.25", '"$1,200.25"').replace("0.5", "$ 0.50"),
    "Excel's line for the separator": "sep=;\n" + SEMICOLONS,
    "semicolons": SEMICOLONS,
    "tabs": CUSTOMERS.replace(",", "\t"),
    "runs of spaces": "  " + CUSTOMERS.replace(",", "   ").replace("\n", "\n "),
    "space after separator": CUSTOMERS.replace(",", ", "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CUSTOMERS),
    "quotes after spaces": re.sub(r"[^,\n]+", r' "\g<0>"', CUSTOMERS),
    "capitals": CUSTOMERS.upper(),
    "title": 'Plan, and "amount\n\n' + CUSTOMERS,
    "empty rows": CUSTOMERS.replace("\nbob", "\n\n  \n,,,,\nbob") + ",,\n\n",
    "trailing separator": CUSTOMERS.replace("\n", ",\n"),
    "trailing separator on data": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "decimal comma": SEMICOLONS.replace(".", ",").replace("1200", "1.200"),
    "thousands": CUSTOMERS.replace("1200.25", '"1,200.25"'),
    "flags 0 and 1": CUSTOMERS.replace("false", "0").replace("true", "1"),
    "flags as floats": CUSTOMERS.replace("false", "0.00").replace("true", "1.000e+00"),
    "header as a comment": "# " + CUSTOMERS,
    "compact dates as floats": dated(lambda day: f"{day:%Y%m%d}.0"),
    "flag only where true": CUSTOMERS.replace("false", "").replace("true", "Yes"),
    "last reward unknown": CUSTOMERS.replace(",3,", ",n/a,"),
    "newest first": HEADER + "\n" + "".join(reversed(BODY.splitlines(keepends=True))),
    "serial dates": dated(lambda day: str((day - date(1899, 12, 30)).days)),
} | {
    pattern: dated(lambda day, pattern=pattern: day.strftime(pattern))
    for pattern in (
        "%Y%m%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%Y/%m/%d",
        "%d %b %Y",
        "%FT02:00+02:00",
        "%m/%d/%Y 1:30 PM",
    )
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_same_result(saved, text):
    assert sorted(steps(read_all(saved(text), customer_spec())), key=lambda step: step[:2]) == CUSTOMER_STEPS


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("log.txt", BODY.replace(",", "  "), {"header": HEADER.split(",")}),
        ("log.csv", CUSTOMERS, {"header": HEADER.split(",")}),
        ("log.csv", HEADER + "\n" + re.sub("(?m)^(?=.)", "7,", BODY), {"header": ["", *HEADER.split(",")]}),
        ("log.csv", CUSTOMERS.replace(",", "~"), {"separator": "~"}),
        ("log.csv", CUSTOMERS + "bob,,paid,1,false\n", {"blank": {"time": "skip"}}),
        ("log.csv.gz", gzip.compress(CUSTOMERS.encode()), {}),
        ("log.jsonl.gz", gzip.compress(JSONL.encode()), {}),
        ("log.JSONL", "\n" + JSONL.upper().replace("\n", "\r\n\n"), {}),
        ("log.json", json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=1), {}),
        ("log.csv", dated(lambda day: day.strftime("%j of %Y")), {"time_format": "%j of %Y"}),
        ("log.csv", dated(lambda day: str((day - date(1970, 1, 1)).days * 86400)), {"time_format": "unix"}),
        ("log.csv", CUSTOMERS.replace("anna", "Anna", 1), {"similar_labels": "same"}),
    ],
)
def test_same_result_when_told(saved, name, content, columns):
    assert steps(read_all(saved(content, name), customer_spec(**columns))) == CUSTOMER_STEPS


REFUSED = {
    "no header": (BODY, "no line near the top names the columns.*header ="),
    "header only": (HEADER + "\n", "no rows of data"),
    "empty": ("", "is empty"),
    "header a cell short": (
        HEADER + "\n" + re.sub("(?m)^(?=.)", "7,", BODY),
        r'one cell more.*header = \["", "customer"',
    ),
    "two currencies": (CUSTOMERS.replace("19.99", "$19.99").replace("29.5", "€29.5"), "row 5, column amount: .*in \\$"),
    "two encodings": (
        CUSTOMERS.encode().replace(b"bob", b"Zo\xeb", 1).replace(b"bob", "Zoë".encode()),
        "two encodings",
    ),
    "rounded id": (CUSTOMERS.replace("bob", "4.11111E+15"), "row 3, column customer: .*a spreadsheet has rounded it"),
    "no date": (CUSTOMERS.replace("2024-02-15", "NULL"), 'row 4, column date: .*time = "skip"'),
    "missing column": (CUSTOMERS.replace("amount", "sum"), "reward names 'amount', but the file has only .*sum"),
    "two of a name": (CUSTOMERS.replace("\n", ",1\n").replace("left,1", "left,Plan"), "several columns"),
    "word": (CUSTOMERS.replace("19.99", "about 20"), "row 4, column amount: expected a number, got 'about 20'"),
    "empty cell": (CUSTOMERS.replace("19.99", ""), "row 4, column amount: the cell is empty"),
    "infinity": (CUSTOMERS.replace("19.99", "inf"), "row 4, column amount: inf is not a finite"),
    "one decimal comma": (SEMICOLONS.replace("19.99", "19,99"), "row 4, column amount: .*decimal ="),
    "1,234": (re.sub(r"\d+\.\d+", "1,234", SEMICOLONS), "row 2, column amount: .*only one way.*decimal ="),
    "1.234": (re.sub(r"\d+\.\d+", "1.234", SEMICOLONS), "row 2, column amount: .*only one way.*decimal ="),
    "label": (CUSTOMERS.replace("paused", "gone"), r"row 6, column plan: .*\(trial, paid, paused\), got 'gone'"),
    "no label": (CUSTOMERS.replace("paused", ""), "row 6, column plan: the cell is empty"),
    "no customer": (CUSTOMERS.replace("bob", "", 1), "row 3, column customer: .*an empty cell"),
    "Anna": (CUSTOMERS.replace("anna", "Anna", 1), "row 4, column customer: .*similar_labels"),
    "flag": (CUSTOMERS.replace("true", "maybe"), "row 5, column left: expected true, false"),
    "no such day": (CUSTOMERS.replace("02-15", "02-30"), "row 4, column date: .*'2024-02-30'"),
    "short compact date": (SAME["%Y%m%d"].replace("20240215", "2024215"), "row 4, column date"),
    "day or month": (dated(lambda day: f"0{day.month}/01/2024"), 'several ways: add time_format = "%d/%m/%Y" or'),
    "unix": (dated(lambda day: str(1_700_000_000 + day.day)), 'row 2, column date: .*time_format = "unix"'),
    "total": (CUSTOMERS + "Total,,,1253.24,\n", "row 7"),
    "short row": (CUSTOMERS.replace("paid,19.99,", "paid,"), "row 4: expected 5 cells"),
    "short row of spaces": (SAME["runs of spaces"].replace("19.99", ""), "row 4: expected 5 cells"),
    "open quote": (CUSTOMERS.replace("\n", ",note\n").replace("true,note", 'true,"a'), "row 5.*never closes"),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_refused_with_the_cause(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_all(saved(text), customer_spec())


def test_accountants_signs_and_percentages(saved):
    cells = ["($5.00)", "-$5", "$-5", "5.00-", '"($1,200.50)"', " $ -   ", "(5)", "12.5%"]
    batch = read_all(saved("state,next_state,reward\n" + "".join(f"0,0,{cell}\n" for cell in cells)), spec_of())
    assert batch.reward.tolist() == [-5, -5, -5, -5, -1200.5, 0, -5, 0.125]


def test_totals_that_would_pass_for_data_are_refused(saved):
    with pytest.raises(InputError, match="row 4: this is a row of totals"):
        read_all(saved("day,state,reward\nMon,1,5\nTue,2,6\nTotal,3,11\n"), spec_of())


def test_a_wrong_time_format_names_its_key(saved):
    with pytest.raises(SpecError, match="time_format"):
        read_all(saved(CUSTOMERS), customer_spec(time_format="%Q"))


def test_a_date_far_down_settles_day_and_month(saved, small_chunks):
    text = "when,state,reward\n" + "01/02/2024,0,0\n" * 200 + "13/02/2024,0,0\n"
    assert read_all(saved(text), spec_of({"time": "when", "time_unit": "days"})).duration.sum() == 12


@pytest.mark.parametrize(
    ("times", "columns"),
    [
        (["2024-10-27 01:30:00 +0100 BST", "2024-10-27 01:00:00 +0000 GMT"], {}),
        (["2024-11-03 01:30:00EDT", "2024-11-03 01:00:00EST"], {}),
        (["10/27/2024 2:30 AM CEST", "10/27/2024 2:00 AM CET"], {}),
        (
            ["Sun Oct 27 01:30:00 BST 2024", "Sun Oct 27 01:00:00 GMT 2024"],
            {"time_format": "%a %b %d %H:%M:%S %Z %Y", "time_zones": {"BST": 1}},
        ),
    ],
)
def test_zone_names(times, columns):
    spec = spec_of({"time": "when", "time_unit": "hours"} | columns)
    assert read_all({"when": times, "state": [0, 1], "reward": [0, 0]}, spec).duration.tolist() == [0.5]


def test_daylight_saving_is_no_jump(saved):
    text = "when,state,reward\n2024-03-10T01:00:00-05:00,0,0\n2024-03-10T03:00:00-04:00,0,0\n2024-03-10 07:30,0,0\n"
    columns = {"time": "when", "time_unit": "hours", "time_zones": {"local": 0}}
    assert read_all(saved(text), spec_of(columns)).duration.tolist() == [1, 0.5]


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_a_stray_cell_far_down_is_named(saved, small_chunks, name):
    rewards = ["#REF!" if row == 900 else row for row in range(1000)]
    if name == "log.csv":  # a title, a header and two empty lines lie above it
        text = "Title\nstate,reward\n" + "".join(f"0,{reward}\n" + " \n\n" * (reward == 300) for reward in rewards)
    else:
        text = "".join(json.dumps({"state": 0, "reward": reward}) + "\n" for reward in rewards)
    with pytest.raises(InputError, match="#REF!") as caught:
        read_all(saved(text, name), spec_of())
    assert (caught.value.row, caught.value.column) == (905 if name == "log.csv" else 901, "reward")


def test_broken_json_is_named_by_line(saved):
    with pytest.raises(InputError, match="row 4: this is not valid JSON"):
        read_all(saved(JSONL.replace('"true"}', '"true"'), "log.jsonl"), customer_spec())


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_names_and_paths_stay_text(saved, suffix):
    odd = """a'b"); DROP TABLE x; -- $1 ?.*"""
    if suffix == ".csv":
        text = CUSTOMERS.replace("amount", '"' + odd.replace('"', '""') + '"')
    else:
        text = JSONL.replace('"amount"', json.dumps(odd))
    saved("a neighbour that the name matches as a pattern", f"date=1/it's 1x{suffix}")
    path = saved(text, f"date=1/it's [1]*{suffix}")
    assert steps(read_all(path, customer_spec(reward=odd))) == CUSTOMER_STEPS
