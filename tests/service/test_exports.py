"""Exporting events."""

import csv
import io

import pytest
from pyarrow import parquet

SPECIAL_STRINGS = [
    "007",
    "NA",
    "1e5",
    "=1+1",
    "'=1",
    "-5",
    "@x",
    " a ",
    'a,"b"',
    "a\nb\r\n",
    "ü/😀",
    "\\.",
]
EVENTS = [
    {
        "user_id": text,
        "item_id": text,
        "timestamp": 1_700_000_000.000_001 + n * 0.123_456,
        "event_type": text,
        "rating": [None, -1.5, 0.1, 1 / 3][n % 4],
        "context": {text: text, "empty": ""} if n % 2 else None,
        "event_id": text if n % 3 else None,
        "recommendation_id": text if n % 2 else None,
    }
    for n, text in enumerate(SPECIAL_STRINGS)
]


@pytest.fixture(scope="module")
def source_api(new_api):
    api = new_api()
    api.post("/interactions", json=EVENTS).raise_for_status()
    api.post("/interactions", json=[{"user_id": "u", "item_id": "i"}] * 2).raise_for_status()
    return api


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_export_round_trips_through_import(source_api, new_api, wait_for_job, format):
    file = source_api.get("/exports", params={"format": format}).raise_for_status().content
    target_api = new_api(timezone="Asia/Tokyo")
    wait_for_job(target_api.post("/imports", content=file))
    assert target_api.get("/interactions").json() == source_api.get("/interactions").json()
    assert wait_for_job(source_api.post("/imports", content=file))["result"]["accepted"] == 0


def test_csv_export_escapes_formulas(source_api):
    text = source_api.get("/exports?format=csv").content.decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    cells = [cell for row in rows for name, cell in row.items() if name != "rating"]
    assert "'=1+1" in cells
    assert not any(cell.startswith(("=", "+", "-", "@", "\t", "\r")) for cell in cells)


def test_export_includes_all_pages(api):
    for start in range(0, 21_000, 7_000):
        batch = [{"user_id": 1, "item_id": n} for n in range(start, start + 7_000)]
        api.post("/interactions", json=batch)
    table = parquet.read_table(io.BytesIO(api.get("/exports?format=parquet").content))
    assert table["item_id"].to_pylist() == [str(n) for n in range(21_000)]
