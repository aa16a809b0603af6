"""`ctxrec serve` and `ctxrec demo`: startup errors, graceful shutdown and crash recovery."""

import itertools
import re
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime

import httpx2
import psutil
import pytest

from ctxrec.synthetic.shop import generate_shop
from ctxrec_service.server.postgres import EmbeddedPostgres
from tests.support.polling import has_exited, wait_until
from tests.support.processes import ServiceProcess, run_sql

BATCH_SIZE = 50


def get_startup_error(*arguments, env=None):
    service = ServiceProcess(*arguments, env=env)
    assert service.process.wait() == 1
    assert "Traceback" not in service.output
    return service.output


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_public_host_without_api_key_is_rejected(host, tmp_path):
    options = ["--host", host, "--port", "0", "--data-dir", tmp_path]
    assert "CTXREC_API_KEY" in get_startup_error("serve", *options, env={"CTXREC_API_KEY": ""})
    assert list(tmp_path.iterdir()) == []


def test_port_in_use_error_names_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        port = str(occupied.getsockname()[1])
        assert f"port {port}" in get_startup_error("serve", "--port", port, "--data-dir", tmp_path)


@pytest.mark.parametrize(
    ("password", "expected"),
    [
        ("hunter2", "Cannot prepare the database"),
        ("hunter2/unescaped", "CTXREC_DATABASE_URL is malformed"),
    ],
)
def test_database_error_omits_password(password, expected, tmp_path):
    env = {"CTXREC_DATABASE_URL": f"postgresql://shop:{password}@/shop?host={tmp_path}"}
    output = get_startup_error("migrate", env=env)
    assert expected in output
    assert "hunter2" not in output


def test_newer_database_schema_is_rejected(database_url):
    run_sql(database_url, "UPDATE ctxrec_schema_version SET version_num = '9999'")
    output = get_startup_error("migrate", env={"CTXREC_DATABASE_URL": database_url})
    assert "A newer ctxrec has migrated" in output


def test_invalid_setting_error_names_variable():
    output = get_startup_error("migrate", env={"CTXREC_REQUESTS_MAX": "many"})
    assert "CTXREC_REQUESTS_MAX" in output


def post_until_disconnected(url, writer, acknowledged):
    with httpx2.Client(base_url=url) as client, suppress(httpx2.TransportError):
        for number in itertools.count():
            user = f"{writer}-{number}"
            events = [{"user_id": user, "item_id": item} for item in range(BATCH_SIZE)]
            client.post("/interactions", json=events).raise_for_status()
            acknowledged.append(user)


def post_slowly(url, started, release):
    def body():
        yield b'{"user_id": "last", '
        started.set()
        release.wait()
        yield b'"item_id": "orders"}'

    headers = {"Content-Type": "application/json"}
    return httpx2.post(f"{url}/interactions", content=body(), headers=headers, timeout=60)


def is_port_closed(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx2.URL(url).port)) != 0


def test_sigkill_loses_no_acknowledged_events_and_sigint_drains_requests(tmp_path):
    arguments = ["serve", "--port", "0", "--no-jobs", "--data-dir", tmp_path / "my data"]
    acknowledged = []
    with ThreadPoolExecutor(4) as pool, ServiceProcess(*arguments) as service:
        writers = [
            pool.submit(post_until_disconnected, service.url, n, acknowledged) for n in range(4)
        ]
        wait_until(lambda: len(acknowledged) >= 60 or any(writer.done() for writer in writers))
        service.kill()
    assert [writer.result() for writer in writers] == [None] * 4

    with ThreadPoolExecutor(1) as pool, ServiceProcess(*arguments) as service:
        url = service.url
        socket_dir = (tmp_path / "my data" / "socket").readlink()
        rows = run_sql(f"postgresql://ctxrec@/postgres?host={socket_dir}", "TABLE events")
        counts_by_user = Counter(row["user_id"] for row in rows)
        assert set(acknowledged) <= counts_by_user.keys()
        assert set(counts_by_user.values()) == {BATCH_SIZE}
        assert httpx2.get(f"{url}/datasets/default").json()["stats"]["events"] == len(rows)

        processes = service.list_processes()
        started, release = threading.Event(), threading.Event()
        in_flight = pool.submit(post_slowly, url, started, release)
        started.wait()
        httpx2.get(f"{url}/health/live")
        service.process.send_signal(signal.SIGINT)
        try:
            wait_until(lambda: is_port_closed(url), seconds=15)
        finally:
            release.set()
        assert in_flight.result().json()["accepted"] == 1
        assert service.process.wait() == 0
        assert all(map(has_exited, processes))
        assert "Traceback" not in service.output


def get_status_code(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(url, timeout=30).status_code


def test_supervisor_restarts_children_and_they_exit_with_it(tmp_path):
    with ServiceProcess("serve", "--port", "0", "--no-jobs", "--data-dir", tmp_path) as service:
        readiness_url = f"{service.url}/health/ready"
        supervisor = psutil.Process(service.process.pid)
        killed = supervisor.children()
        assert len(killed) == 2
        for process in killed:
            process.kill()
        wait_until(lambda: all(map(has_exited, killed)) and get_status_code(readiness_url) == 200)

        processes = service.list_processes()
        supervisor.kill()
        wait_until(lambda: all(map(has_exited, processes)), seconds=40)
    # The next start removes the stale socket directory.
    socket_dir = (tmp_path / "socket").readlink()
    assert socket_dir.exists()
    with EmbeddedPostgres(tmp_path):
        assert not socket_dir.exists()


def test_demo_preserves_existing_events_and_ignores_http_proxy(database_url, tmp_path):
    run_sql(
        database_url,
        """INSERT INTO events (id, time, dataset_id, user_id, item_id, event_type)
           VALUES (1, 1e9, 1, 'existing', 'a', 'view')""",
    )
    started_at = time.time()
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # not listening, so a proxied request fails
        env = {
            "CTXREC_DATABASE_URL": database_url,
            "http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}",
            "no_proxy": "",
        }
        with ServiceProcess("demo", "--port", "0", "--data-dir", tmp_path, env=env) as service:
            wait_until(lambda: re.search("The demo is (ready|incomplete)", service.output))
            assert "The demo is ready" in service.output
            with httpx2.Client(base_url=service.url) as api:
                events = api.get("/interactions").json()["events"]
                models = api.get("/models?dataset=sample-shop").json()["models"]
                [evaluation] = api.get("/jobs?kind=evaluation&status=succeeded").json()["jobs"]
            assert f"/evaluate/{evaluation['id']}'" in service.output
    assert [event["user_id"] for event in events] == ["existing"]
    event_counts = {model["name"]: model["versions"][0]["events"] for model in models}
    # The shop ends at the current time, so it may have gained an event since the demo loaded it.
    end = max(started_at, datetime.fromisoformat(models[0]["data_through"]).timestamp())
    expected_count = sum(event["timestamp"] <= end for event in generate_shop().events)
    assert event_counts == dict.fromkeys(["classic", "default"], expected_count)
