"""The Python client, against the real service and against a mock server that injects failures."""

import asyncio
import json
import subprocess
import sys
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from ctxrec.client import (
    ApiError,
    AsyncClient,
    Client,
    JobError,
    UnreachableError,
    WaitTimeoutError,
    types,
)
from ctxrec.io.options import ReadOptions


def generate_events(count):
    return (
        {"user_id": f"u{n % 50}", "item_id": f"i{n % 7 + n % 50}", "timestamp": 1700000000 + n}
        for n in range(count)
    )


@pytest.fixture
def client(server, api):
    with Client(server.url, dataset=api.dataset) as dataset_client:
        yield dataset_client


def test_events_are_sent_in_batches_and_listed_in_pages(client):
    assert client.add_events(generate_events(2_500)) == {"accepted": 2_500, "duplicates": 0}
    assert client.add_events(generate_events(3)) == {"accepted": 0, "duplicates": 3}
    stored = list(client.events())
    assert [e["item_id"] for e in stored] == [e["item_id"] for e in generate_events(2_500)]
    assert all(event["event_id"] for event in stored)


def test_datetime_and_numpy_values_are_serialized(client):
    timestamp = datetime(2024, 3, 4, 19, 30, tzinfo=UTC)
    client.add_event(
        user_id="a/b ü", item_id=np.int64(7), timestamp=timestamp, rating=np.float32(4.5)
    )
    (event,) = client.events("a/b ü")
    actual = (event["item_id"], event["timestamp"], event["rating"])
    assert actual == ("7", "2024-03-04T19:30:00Z", 4.5)
    assert client.delete_events(before=datetime(2025, 1, 1, tzinfo=UTC)) == 1


def test_batch_error_reports_field_and_stored_count(client):
    with pytest.raises(ApiError, match=r"0\.item_id") as raised:
        client.add_events([*generate_events(2_000), {"user_id": "u"}])
    assert raised.value.status == 422
    assert "first 2000 events are stored" in raised.value.__notes__[0]


def test_wait_raises_for_failed_job(client, tmp_path):
    (tmp_path / "log").write_text("1,2,3\n")
    with pytest.raises(JobError, match=r"import job \d+ failed.*`columns`"):
        client.wait(client.import_file(tmp_path / "log"))


def test_async_client_imports_builds_and_recommends(server, api, tmp_path):
    rows = "".join(
        "{user_id};{item_id};{timestamp};app\n".format(**e) for e in generate_events(1_200)
    )
    (tmp_path / "log").write_text(rows)

    async def run():
        async with AsyncClient(server.url, dataset=api.dataset) as client:
            columns = ["user_id", "item_id", "timestamp", "device"]
            job = await client.import_file(tmp_path / "log", columns=columns, context=[])
            assert (await client.wait(job))["result"]["accepted"] == 1_200
            assert [event["context"] async for event in client.events()] == [{}] * 1_200
            await client.wait(await client.put_model("knn", {"algorithm": "item_knn"}))
            await client.export_events(tmp_path / "export")
            response = await client.recommend("u1", model="knn", n=3)
            batch_responses = await client.recommend_many(
                [{"user_id": "u1", "model": "knn", "n": 3}] * 1_001
            )
            return response, batch_responses

    response, batch_responses = asyncio.run(run())
    assert [item["source"] for item in response["items"]] == ["model"] * 3
    assert [entry["items"] for entry in batch_responses] == [response["items"]] * 1_001
    assert len((tmp_path / "export").read_text().splitlines()) == 1_200


@pytest.fixture
def mock_server():
    """A server that sends the responses in `.responses` in order; None drops the connection."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            server.bodies.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            if response := server.responses.pop(0):
                status, headers, body = response
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        do_GET = do_POST = respond

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def delays(monkeypatch):
    recorded = []
    monkeypatch.setattr("ctxrec.client.transports.time.sleep", recorded.append)
    return recorded


def test_retry_reuses_event_id_and_respects_retry_after(mock_server, delays):
    receipt = {"accepted": 0, "duplicates": 1}
    mock_server.responses = [
        None,
        (429, {"Retry-After": "30"}, {}),
        (503, {}, {}),
        (200, {}, receipt),
    ]
    assert Client(mock_server.url).add_event(user_id="u", item_id="i") == receipt
    assert len(mock_server.bodies) == 4
    (body,) = set(mock_server.bodies)
    assert json.loads(body)["event_id"]
    assert delays[0] < 1 and delays[1] == 30 and delays[2] < 2


def test_event_id_ignores_id_type_and_context_order(mock_server):
    mock_server.responses = [(200, {}, {"accepted": 1, "duplicates": 0})] * 3
    client = Client(mock_server.url)
    client.add_event(user_id=7, item_id="i", timestamp=1, context={"a": "x", "b": "y"})
    client.add_event(user_id="7", item_id="i", timestamp=1, context={"b": "y", "a": "x"})
    client.add_event(user_id="7", item_id="i", timestamp=2, context={"b": "y", "a": "x"})
    first, same, later = (json.loads(body)["event_id"] for body in mock_server.bodies)
    assert first == same != later


def test_non_idempotent_request_is_not_retried(mock_server, delays):
    mock_server.responses = [None]
    with pytest.raises(UnreachableError):
        Client(mock_server.url).rollback_model("default")
    assert (len(mock_server.bodies), delays) == (1, [])


def test_retries_stop_at_the_limit(mock_server, delays):
    mock_server.responses = [(503, {}, {"detail": "down"})] * 3
    with pytest.raises(ApiError, match="down"):
        Client(mock_server.url, retries=2).recommend("u")
    assert len(delays) == 2


def test_truncated_download_leaves_no_file(mock_server, tmp_path):
    mock_server.responses = [(200, {"Content-Length": "1000"}, "short")]
    with pytest.raises(UnreachableError):
        Client(mock_server.url, retries=0).export_events(tmp_path / "export")
    assert list(tmp_path.iterdir()) == []


def test_wait_times_out(mock_server):
    mock_server.responses = [(200, {}, {"id": "1", "kind": "build", "status": "running"})]
    with pytest.raises(WaitTimeoutError, match="still running"):
        Client(mock_server.url).wait("1", timeout=0)


def test_client_imports_no_numpy_numba_or_pydantic():
    code = "import sys, ctxrec.client; print({'numpy', 'numba', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_client_types_match_openapi_schemas(api):
    schemas = api.get("/openapi.json").json()["components"]["schemas"]
    schema_names = {"Dataset": "DatasetView", "Item": "ItemChange", "HistoryEvent": "EventFields"}
    same_names = ["StoredEvent", "Receipt", "Merged", "ListOptions", "RecommendationRequest", "Job"]
    same_names += [
        "Recommendations",
        "RecommendedItem",
        "WhyNot",
        "ModelInfo",
        "TrafficSplit",
        "NewKey",
    ]
    for name in [*schema_names, *same_names]:
        expected = schemas[schema_names.get(name, name)]["properties"]
        assert getattr(types, name).__annotations__.keys() == expected.keys(), name
    assert types.FileOptions.__annotations__.keys() == {*ReadOptions.model_fields, "reuse_options"}
