"""Limits on request size and concurrency, and the HTTP protocol's timeouts."""

import asyncio
import json
import select
import socket
from collections import Counter
from contextlib import ExitStack

import httpx2
import pytest
import uvicorn
from fastapi import Response

from ctxrec_service.http import protocol, request_limits
from ctxrec_service.http.json_scanning import MAX_NESTING
from ctxrec_service.http.request_limits import (
    MAX_BODY_BYTES,
    MAX_BUFFERED_BYTES,
    RequestLimitMiddleware,
)
from ctxrec_service.settings import Settings
from tests.support.polling import wait_until

JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    "path", ["/interactions", "/recommendations", "/recommendations/batch", "/evaluate"]
)
def test_deep_nesting_returns_422(api, path):
    response = api.post(path, content=b"[" * 100_000, headers=JSON_HEADERS)
    assert response.status_code == 422
    assert f"more than {MAX_NESTING} levels" in response.json()["detail"]


def send_post_headers(url, length, path="/interactions"):
    """Returns a connection that has sent a POST's headers, and none of its body."""
    connection = socket.create_connection(("127.0.0.1", httpx2.URL(url).port), timeout=30)
    headers = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(headers.encode())
    return connection


def test_oversized_content_length_returns_413_before_body_is_sent(server):
    with send_post_headers(server.url, MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_oversized_chunked_body_returns_413(api):
    chunks = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    response = api.post("/interactions", content=chunks, headers=JSON_HEADERS)
    assert response.status_code == 413
    assert "32 MiB" in response.json()["detail"]


def test_oversized_headers_are_rejected(server):
    with socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port), 30) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nX: ".ljust(protocol.MAX_HEADER_BYTES + 1, b"x"))
        assert b"exceed the limit of 131072 bytes" in connection.recv(1000)


def test_read_timeout_closes_incomplete_request_but_not_slow_response(monkeypatch):
    monkeypatch.setattr(protocol, "READ_TIMEOUT_SECONDS", 0.1)

    async def slow_app(scope, receive, send):
        if (await receive())["type"] == "http.request":
            await asyncio.sleep(0.4)
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})

    async def fetch_status_line(request_bytes, port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request_bytes)
        status_line = await asyncio.wait_for(reader.read(12), 30)
        writer.close()
        return status_line

    async def run_scenario(listener):
        headers = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\n\r\n"
        config = uvicorn.Config(
            slow_app, http=protocol.LimitedProtocol, lifespan="off", log_config=None
        )
        server = uvicorn.Server(config)
        server_task = asyncio.create_task(server.serve([listener]))
        port = listener.getsockname()[1]
        status_lines = await asyncio.gather(
            *(
                fetch_status_line(request_bytes, port)
                for request_bytes in (b"", headers[:9], headers, headers + b"1")
            )
        )
        server.should_exit = True
        await server_task
        return status_lines

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert asyncio.run(run_scenario(listener)) == [b"", b"", b"", b"HTTP/1.1 204"]


def test_overload_returns_503_until_a_slot_is_free():
    async def run_scenario():
        finished, entered = asyncio.Event(), asyncio.Event()

        async def app(scope, receive, send):
            await receive()
            if scope["path"] == "/slow":
                entered.set()
                await finished.wait()
            await Response(status_code=204)(scope, receive, send)

        transport = httpx2.ASGITransport(RequestLimitMiddleware(app, requests_max=1))
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
            slow_request = asyncio.create_task(client.post("/slow"))
            await entered.wait()
            responses = [await client.get(path) for path in ("/items", "/health/live", "/metrics")]
            finished.set()
            return [*responses, await slow_request, await client.get("/items")]

    responses = asyncio.run(run_scenario())
    assert [response.status_code for response in responses] == [503, 204, 204, 204, 204]
    assert responses[0].headers["Retry-After"] == "1"


@pytest.mark.parametrize(("requests_max", "buffered_bytes_max"), [(32, 1_000), (1_000, 32)])
def test_keys_share_the_reserve_when_one_key_fills_a_limit(
    monkeypatch, requests_max, buffered_bytes_max
):
    monkeypatch.setattr(request_limits, "MAX_BUFFERED_BYTES", buffered_bytes_max)

    async def run_scenario():
        released, admitted_counts = asyncio.Event(), Counter()

        async def slow_app(scope, receive, send):
            admitted_counts[scope["key_id"]] += 1
            await released.wait()

        async def receive():
            return {"type": "http.request", "body": b"1"}

        async def send(message):
            assert message.get("status", 503) == 503

        middleware = RequestLimitMiddleware(slow_app, requests_max)
        scope = {"type": "http", "method": "POST", "path": "/slow", "headers": []}
        async with asyncio.TaskGroup() as group:
            for key_id in "abcdef":
                for _ in range(50):
                    group.create_task(middleware(scope | {"key_id": key_id}, receive, send))
                    await asyncio.sleep(0)
            released.set()
        return admitted_counts

    # The limit is 32 and the reserve is 8. Each further key gets half of what is left of it.
    assert asyncio.run(run_scenario()) == {"a": 32, "b": 4, "c": 2, "d": 1, "e": 1}


@pytest.mark.parametrize(
    ("path", "upload_count", "sent_bytes"),
    [
        ("/interactions", Settings().requests_max + 8, 1),
        ("/imports?dataset={dataset}", Settings().requests_max + 8, 1),
        ("/interactions", MAX_BUFFERED_BYTES // MAX_BODY_BYTES + 1, MAX_BODY_BYTES - 1),
    ],
)
def test_stalled_uploads_do_not_block_other_requests(api, server, path, upload_count, sent_bytes):
    with ExitStack() as stack:
        poller, uploads = select.poll(), {}
        for _ in range(upload_count):
            upload = send_post_headers(server.url, MAX_BODY_BYTES, path.format(dataset=api.dataset))
            stack.enter_context(upload).sendall(b" " * sent_bytes)
            poller.register(upload, select.POLLIN)
            uploads[upload.fileno()] = upload
        descriptor, _ = poller.poll(30_000)[0]
        assert uploads[descriptor].recv(1000).startswith(b"HTTP/1.1 503")
        event = {"user_id": "u1", "item_id": "tent"}
        # An import can be evicted only once it has looked up its dataset.
        wait_until(lambda: api.post("/interactions", json=event).status_code == 200, seconds=10)
        assert api.get("/interactions").status_code == 200


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("connection", ["Upgrade, HTTP2-Settings", "Upgrade, close"])
@pytest.mark.parametrize("event_count", [1, 5_000])
def test_body_of_h2c_upgrade_request_is_read(api, is_chunked, connection, event_count):
    headers = JSON_HEADERS | {
        "Connection": connection,
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }

    def send(method, path, document):
        body = json.dumps(document).encode()
        content = iter([body[:5], body[5:]]) if is_chunked else body
        return api.request(method, path, content=content, headers=headers).json()

    send("PUT", f"/datasets/{api.dataset}", {"timezone": "Europe/Paris"})
    assert "Europe/Paris" in api.get(f"/datasets/{api.dataset}", headers=headers).text
    events = [{"user_id": "u1", "item_id": f"item-{index}"} for index in range(event_count)]
    assert send("POST", "/interactions", events)["accepted"] == event_count


def test_pipelined_responses_are_complete_and_idle_connection_is_closed(monkeypatch):
    monkeypatch.setattr(protocol, "READ_TIMEOUT_SECONDS", 0.05)

    async def run_scenario(listener):
        options = {"lifespan": "off", "log_config": None, "timeout_keep_alive": 0.3}
        config = uvicorn.Config(Response(b"body"), http=protocol.LimitedProtocol, **options)
        server = uvicorn.Server(config)
        server_task = asyncio.create_task(server.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\nHEAD / HTTP/1.1\r\nHost: x\r\n\r\n")
        async with asyncio.timeout(30):
            responses = [await reader.readuntil(end) for end in (b"\r\n\r\nbody", b"\r\n\r\n")]
            writer.write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
            responses.append(await reader.read())  # until the server closes the connection
        writer.close()
        server.should_exit = True
        await server_task
        return responses

    with socket.create_server(("127.0.0.1", 0)) as listener:
        responses = asyncio.run(run_scenario(listener))
    assert [response[:12] for response in responses] == [b"HTTP/1.1 200"] * 3
    assert responses[2].endswith(b"\r\n\r\nbody")
