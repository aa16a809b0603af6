"""Every supported file format yields the same events, and unreadable files raise InputError."""

import csv
import gzip
import io
import json
import warnings
import zipfile
from datetime import datetime
from functools import partial

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctxrec
from ctxrec.errors import InputError
from ctxrec.io.csv_escaping import EXPORT_COLUMNS, escape_formula
from ctxrec.io.options import ReadOptions
from ctxrec.io.reader import open_reader

HEADER = ["user_id", "item_id", "timestamp", "event_type", "rating", "country"]
ROWS = [
    ["007", "café £5", "2024-03-04 19:30:00", "view", "4.5", "España"],
    ["NA", "1e5", "2024-03-15 08:05:10", "purchase", "3", "NA"],
    ["12", 'a,b "c"', "2024-11-02 23:59:59", "view", "", ""],
]
EVENTS = [
    {"user_id": "007", "item_id": "café £5", "timestamp": 1709580600, "event_type": "view"}
    | {"rating": 4.5, "context": {"country": "España"}},
    {"user_id": "NA", "item_id": "1e5", "timestamp": 1710489910, "event_type": "purchase"}
    | {"rating": 3, "context": {"country": "NA"}},
    {"user_id": "12", "item_id": 'a,b "c"', "timestamp": 1730591999, "event_type": "view"},
]


def build_csv(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def build_frame():
    frame = pd.DataFrame(ROWS, columns=HEADER)
    times = pd.to_datetime(frame.timestamp).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    return frame.assign(timestamp=times, rating=[4.5, 3, None]).astype({"event_type": "category"})


def build_parquet():
    file = io.BytesIO()
    parquet.write_table(pa.table(build_frame()), file, row_group_size=2)
    return file.getvalue()


def build_workbook(title_rows=()):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Orders")
    for row in [*title_rows, HEADER]:
        sheet.append(row)
    for user, item, time, event_type, rating, country in ROWS:
        user = 12 if user == "12" else user
        time, rating = datetime.fromisoformat(time), rating and float(rating)
        sheet.append([user, item, time, event_type, rating, country])
    workbook.save(file)
    return file.getvalue()


CLEAN_CSV = build_csv()
JSON_LINES = "".join(json.dumps(event) + "\n" for event in EVENTS)
FORMATS = {
    "clean": CLEAN_CSV,
    "crlf": build_csv(lineterminator="\r\n"),
    "cr": build_csv(lineterminator="\r"),
    "no final line end": CLEAN_CSV.rstrip(),
    "tabs": build_csv(delimiter="\t"),
    "pipes": build_csv(delimiter="|"),
    "double colons": "\n".join("::".join(row) for row in [HEADER, *ROWS]),
    "decimal commas": build_csv(delimiter=";").replace("4.5", "4,5"),
    "all quoted": build_csv(quoting=csv.QUOTE_ALL),
    "spaces after commas": build_csv(delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "byte order mark": CLEAN_CSV.encode("utf-8-sig"),
    "utf-16": build_csv(delimiter="\t").encode("utf-16"),
    "windows": CLEAN_CSV.encode("cp1252"),
    "title rows": "Orders by user, March\n\nExported,2024-12-01\n" + CLEAN_CSV,
    "separator line": "sep=;\n" + build_csv(delimiter=";"),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n  \n,,,,,\n"),
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "short last row": CLEAN_CSV.replace("view,,", "view"),
    "header repeated": build_csv([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "upper-case header": build_csv([[name.upper().replace("_", " ") for name in HEADER], *ROWS]),
    "one upper-case event type": CLEAN_CSV.replace("view", " VIEW ", 1),
    "index column": build_csv([["", *HEADER], *([n, *row] for n, row in enumerate(ROWS))]),
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "zip": lambda: build_zip("log.csv", CLEAN_CSV, "__MACOSX/._log.csv"),
    "zipped xlsx": lambda: build_zip("log.xlsx", build_workbook()),
    "json lines": JSON_LINES,
    "json lines in utf-16": JSON_LINES.encode("utf-16"),
    "json": json.dumps(EVENTS, indent=2),
    "json on one line": json.dumps(EVENTS).replace('"12"', "12"),
    "json page": json.dumps({"count": 3, "events": EVENTS, "next_cursor": None}),
    "json objects in a row": "".join(json.dumps(event, indent=1) for event in EVENTS),
    "json with nested ids": JSON_LINES.replace('"user_id": ', '"user": {"id": ').replace(
        ', "item_id', '}, "item_id'
    ),
    "parquet": build_parquet,
    "gzipped parquet": lambda: gzip.compress(build_parquet()),
    "xlsx": build_workbook,
    "xlsx with a title": lambda: build_workbook([[], ["March"], []]),
    "pandas": build_frame,
    "pandas with an index": lambda: build_frame().set_index("user_id"),
    "arrow": lambda: pa.table(build_frame()),
    "arrow with string views": lambda: pa.table(
        [pa.array(cells, pa.string_view()) for cells in zip(*ROWS, strict=True)], HEADER
    ),
}


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_format_yields_the_same_events(load, format_name):
    content = FORMATS[format_name]
    context = "context" if format_name.startswith("json") else "country"
    loaded = load(content() if callable(content) else content, context=context)
    assert (loaded.events, loaded.rejected) == (EVENTS, {})


@pytest.mark.parametrize("text", ["焚凋镜胶", "Бопа", "ü", "👨\u200d🔬", "\x1b[31mred"])
def test_utf8_is_not_misdetected(load, text):
    assert load(f"user,item,ts\nu,{text},1700000000\n").events[0]["item_id"] == text


def test_encoding_option_overrides_detection(load):
    content = "user,item,ts\nu,Příliš,1700000000\n".encode("cp1250")
    assert load(content, encoding="windows-1250").events[0]["item_id"] == "Příliš"


def test_late_decoding_error_reports_line_and_option(load):
    rows = "".join(f"u{n},item-{n},1700000000\n" for n in range(60_000))
    with pytest.raises(InputError, match=r"line 60002 .*`encoding`"):
        load(f"user,item,ts\n{rows}u,£,1700000000\n".encode("cp1252"))


def test_line_numbers_are_correct_across_blocks(load):
    note = "x" * 150 + "\n" + "y" * 150
    rows = [[f"u{n}", f"i{n}", 1700000000 + n, note] for n in range(30_000)]
    rows[20_000][2] = "soon"
    loaded = load(build_csv([["user", "item", "ts", "notes"], *rows], lineterminator="\r\n"))
    assert loaded.rejected == {40_002: "timestamp 'soon' is not a time"}
    assert loaded.line_numbers == [2 + 2 * n for n in range(30_000) if n != 20_000]
    assert len(loaded.progress) > 1
    assert loaded.progress == sorted(loaded.progress)


@pytest.mark.parametrize("write", [json.dumps, lambda rows: "\n".join(map(json.dumps, rows))])
def test_json_key_may_first_appear_in_a_later_chunk(load, write):
    rows = [{"user_id": n, "item_id": "i" * 150, "timestamp": 1700000000} for n in range(30_000)]
    for row in rows[-5:]:
        row |= {"rating": 2, "context": {"hour": 9, "member": True, "gone": None}}
    events = load(write(rows)).events
    assert [event["user_id"] for event in events] == [str(n) for n in range(30_000)]
    assert (events[-1]["rating"], events[-1]["context"]) == (2, {"hour": "9", "member": "true"})


TEXTS = st.text(
    st.sampled_from("a7 ,;\"'=+-@\t\r\n\\Nü") | st.characters(codec="utf-8", min_codepoint=1),
    min_size=1,
    max_size=6,
)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(TEXTS, TEXTS, TEXTS, st.dictionaries(TEXTS, TEXTS, min_size=1, max_size=8)),
        min_size=1,
        max_size=4,
    )
)
def test_export_formats_round_trip(load, rows):
    events = [
        {
            "user_id": user_id,
            "item_id": item_id,
            "timestamp": 1700000000.000001,
            "event_type": event_type,
        }
        | {"context": context, "event_id": event_type}
        for user_id, item_id, event_type, context in rows
    ]
    cells = [
        [
            escape_formula(user_id),
            escape_formula(item_id),
            "2023-11-14T22:13:20.000001Z",
            escape_formula(event_type),
            "",
            json.dumps(context),
            escape_formula(event_type),
            "",
        ]
        for user_id, item_id, event_type, context in rows
    ]
    assert load(build_csv([EXPORT_COLUMNS, *cells], lineterminator="\r\n")).events == events
    records = [event | {"timestamp": "2023-11-14T22:13:20.000001Z"} for event in events]
    actual = load("\n".join(json.dumps(record, ensure_ascii=False) for record in records)).events
    assert actual == events


def build_zip(name, content, *others):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for member_name in (name, *others):
            archive.writestr(member_name, content)
    return file.getvalue()


UNREADABLE_FILES = {
    "empty": (lambda: b"", "is empty"),
    "blank": (lambda: " \n\n", "is empty"),
    "zip bomb": (lambda: build_zip("xl/sheet.xml", b" " * 2**25), "expands to more than"),
    "stray cell": (
        lambda: build_zip("xl/worksheets/sheet1.xml", '<dimension ref="A1:XFD1048576"/>'),
        "extends to cell XFD1048576",
    ),
    "truncated gzip": (lambda: gzip.compress(CLEAN_CSV.encode())[:-12], "truncated"),
    "truncated parquet": (lambda: build_parquet()[:-20], "truncated"),
    "truncated json": (lambda: json.dumps(EVENTS)[:-1], "truncated"),
    "invalid json": (lambda: json.dumps(EVENTS).replace('"NA"', "NA"), "line 1 is not valid"),
    "two json pages": (lambda: FORMATS["json page"] * 2, "more records follow"),
    "deep json": (lambda: "[" * 100_000, "deeply nested"),
    "no json rows": (lambda: "[]", "no rows"),
    "zip of two files": (
        lambda: build_zip("a.csv", CLEAN_CSV, "b.csv"),
        "2 files .'a.csv', 'b.csv'",
    ),
    "truncated zip": (lambda: build_zip("log.csv", CLEAN_CSV)[:-12], "truncated"),
    "json by column": (lambda: build_frame().to_json(date_format="iso"), 'orient="records"'),
    "png image": (lambda: b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not CSV, JSON"),
    "overlong line": (lambda: CLEAN_CSV + "x" * 2**21, "line is longer"),
    "too many columns": (lambda: "user,item" + ",x" * 1_000, "more than 1,000 columns"),
}


@pytest.mark.parametrize("case", UNREADABLE_FILES)
def test_unreadable_file_raises_with_cause(load, case):
    build_content, message = UNREADABLE_FILES[case]
    with pytest.raises(InputError, match=message):
        load(build_content())


@pytest.mark.parametrize("blank_lines", [2**25, 2**28])
@pytest.mark.parametrize(
    "compress", [gzip.compress, partial(build_zip, "log.csv")], ids=["gzip", "zip"]
)
def test_zip_bomb_is_rejected_before_parsing(tmp_path, compress, blank_lines):
    path = tmp_path / "log"
    path.write_bytes(compress(CLEAN_CSV.encode() + b"\n" * blank_lines))
    with pytest.raises(InputError, match="expands to more than"), open_reader(path, ReadOptions()):
        pass


@settings(max_examples=100)
@given(st.sampled_from([CLEAN_CSV, JSON_LINES, FORMATS["json"]]), st.data())
def test_corrupt_input_raises_only_input_error(load, text, data):
    content = bytearray(text.encode())
    for _ in range(data.draw(st.integers(1, 4))):
        offset = data.draw(st.integers(0, len(content)))
        replacements = st.sampled_from(
            [b"", b'"', b"\n", b",", b"\0", b"{", b"[", b"\xff", b"\\ud800", b"9" * 30]
        )
        content[offset : offset + data.draw(st.integers(0, 12))] = data.draw(replacements)
    try:
        loaded = load(bytes(content))
    except InputError:
        return
    assert len(loaded.events) >= len(loaded.rejected)
    assert loaded.summary.model_dump_json()


def test_read_returns_interactions_and_warns_of_rejected_rows(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(CLEAN_CSV + "u,i,never,,,\n", encoding="utf-8")
    with pytest.warns(UserWarning, match="line 5: timestamp 'never'"):
        interactions = ctxrec.read(path, timezone="Europe/Prague", context=["country"])
    assert interactions.users.ids == ["007", "12", "NA"]
    assert interactions.time[0] == 1709580600 - 3600
    assert interactions.settings.timezone == "Europe/Prague"
    assert interactions.event_type.to_strings() == ["view", "view", "purchase"]
    assert interactions.context["country"].to_strings() == ["España", None, "NA"]
    assert interactions.rating[[0, 2]].tolist() == [4.5, 3]


def test_read_accepts_mixed_type_columns():
    frame = pd.DataFrame({"user": [1.0, 2.0], "item": [7, "007"], "time": [1.7e12, 1.7e9]})
    with warnings.catch_warnings(action="error"):
        interactions = ctxrec.read(frame)
    assert (interactions.users.ids, interactions.items.ids) == (["1", "2"], ["007", "7"])
    assert interactions.time.tolist() == [1.7e9, 1.7e9]
    assert len(ctxrec.read(frame[:0])) == 0
