"""Authentication, route permissions, API key management and CSRF protection."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from fastapi import Response
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient

from ctxrec_service.app import create_app
from ctxrec_service.http.direct_route import DirectRoute
from ctxrec_service.http.permissions import (
    DEFAULT_PERMISSION,
    PUBLIC_PATHS,
    DatasetScope,
    get_permission,
    requires,
)
from ctxrec_service.monitoring_api.schemas import Health
from ctxrec_service.settings import Settings
from tests.service.shop import get_json
from tests.support.polling import TIMEOUT_SECONDS
from tests.support.processes import ServiceProcess, run_sql

CONFIGURED_KEY = "the-configured-key"
APP = create_app(Settings())
ROUTES = sorted(
    (method, route.path)
    for route in iter_route_contexts(APP.routes)
    for method in (route.methods or {"GET"}) - {"HEAD"}
    if route.path not in PUBLIC_PATHS
)
# An independent statement of the permissions, to compare with the routes' declarations.
READ_ONLY_POST_PREFIXES = ("/recommendations", "/similar", "/rerank")
WRITE_ROUTES = {
    "POST /webhooks/segment",
    "POST /interactions",
    "POST /imports",
    "PUT /items",
    "PUT /users",
    "DELETE /items",
    "POST /users/merge",
    "POST /tokens",
    "POST /visitors",
}


def get_expected_scope(method, path):
    if path.startswith("/keys") or (method, path) == ("POST", "/recommendations/exports"):
        return "admin"
    if method == "GET" or path.startswith(READ_ONLY_POST_PREFIXES):
        return "read"
    return "write" if f"{method} {path}" in WRITE_ROUTES else "admin"


def create_auth_header(key):
    return {"Authorization": f"Bearer {key}"}


CONFIGURED_HEADERS = create_auth_header(CONFIGURED_KEY)


@pytest.fixture(scope="module")
def auth_database_url(new_database):
    return new_database()


@pytest.fixture(scope="module")
def auth_server(auth_database_url, tmp_path_factory):
    options = ["--port", "0", "--no-jobs", "--data-dir", tmp_path_factory.mktemp("auth")]
    env = {
        "CTXREC_DATABASE_URL": auth_database_url,
        "CTXREC_API_KEY": CONFIGURED_KEY,
        "CTXREC_LOG_REQUESTS": "true",
    }
    with ServiceProcess("serve", *options, env=env) as process:
        yield process


@pytest.fixture(scope="module")
def client(auth_server):
    with httpx2.Client(base_url=auth_server.url, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def keys(client):
    for name in ("own", "other", "deleted"):
        client.put(f"/datasets/{name}", json={}, headers=CONFIGURED_HEADERS).raise_for_status()
    key_requests = {scope: {"scope": scope} for scope in ("read", "write", "admin")}
    key_requests |= {
        name: {"scope": "admin", "dataset": name} for name in ("own", "default", "deleted")
    }
    key_requests["revoked"] = {"scope": "read"}

    def create_key(body):
        return get_json(client.post("/keys", json=body, headers=CONFIGURED_HEADERS))["key"]

    with ThreadPoolExecutor(len(key_requests)) as pool:
        return dict(zip(key_requests, pool.map(create_key, key_requests.values()), strict=True))


def call_route(client, method, path, headers, name="absent"):
    """Calls a route with nonexistent names and an invalid body, so that nothing changes."""
    url = re.sub(r"\{.*?\}", name, path)
    return client.request(method, url, params={"dataset": name}, headers=headers, content=b"[0")


PERMISSIONS = {
    f"{method} {route.path}": get_permission(route.endpoint)
    for route in iter_route_contexts(APP.routes)
    for method in route.methods
}


def test_every_route_declares_a_permission():
    assert [route for route in ROUTES if PERMISSIONS[" ".join(route)] is DEFAULT_PERMISSION] == []


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_route_requires_expected_scope(client, keys, method, path):
    for headers in (
        {},
        create_auth_header("wrong"),
        create_auth_header(CONFIGURED_KEY[:-1]),
        {"Authorization": "Basic !"},
    ):
        assert call_route(client, method, path, headers).status_code == 401

    scopes = ["read", "write", "admin"]
    for scope in scopes:
        status = call_route(client, method, path, create_auth_header(keys[scope])).status_code
        assert status != 401
        is_insufficient = scopes.index(scope) < scopes.index(get_expected_scope(method, path))
        assert (status == 403) == is_insufficient

    if PERMISSIONS[f"{method} {path}"].dataset_scope is not DatasetScope.FILTERED:
        response = call_route(client, method, path, create_auth_header(keys["own"]), "other")
        assert response.status_code == 403


def test_query_scoped_routes_have_dataset_parameter():
    paths = APP.openapi()["paths"]
    routes = [
        route.split()
        for route, permission in PERMISSIONS.items()
        if permission.dataset_scope is DatasetScope.QUERY
    ]
    assert ["POST", "/interactions"] in routes
    for method, path in routes:
        parameters = paths[path.replace(":path", "")][method.lower()]["parameters"]
        assert "dataset" in [parameter["name"] for parameter in parameters], path


def test_only_health_probes_and_page_script_need_no_key(client):
    assert {path: client.get(path).status_code for path in PUBLIC_PATHS} == {
        "/health/live": 200,
        "/health/ready": 200,
        "/ctxrec.js": 200,
    }
    for path in ("/health/live/../../keys", "/health/live/", "/unknown", "//datasets"):
        assert client.get(client.base_url.copy_with(raw_path=path.encode())).status_code == 401
    assert client.head("/datasets").status_code == 401


def test_route_without_permission_requires_unrestricted_admin_key(
    auth_database_url, keys, tmp_path
):
    async def get_direct(state, dataset: str, request: Health):
        return "secret"

    def list_accepted_keys(path):
        return [
            name
            for name in ("read", "write", "admin", "own", "default")
            if client.get(path, headers=create_auth_header(keys[name])).status_code == 200
        ]

    app = create_app(Settings(database_url=auth_database_url, data_dir=tmp_path))
    app.get("/fastapi")(lambda: "secret")
    app.router.add_route("/starlette", lambda _: Response("secret"))
    app.router.routes.append(DirectRoute("/direct", get_direct, methods=["GET"]))
    app.mount("/mounted", Response("secret"))
    with TestClient(app) as client:
        app.get("/added-after-startup")(lambda: "secret")
        for path in ("/fastapi", "/starlette", "/direct", "/mounted/file", "/added-after-startup"):
            assert client.get(path).status_code == 401
            assert list_accepted_keys(path) == ["admin"], path


def test_slow_requests_of_one_key_do_not_block_another_key(auth_database_url, keys, tmp_path):
    started, released = threading.Semaphore(0), threading.Event()

    @requires("read")
    def wait_for_release():
        started.release()
        released.wait(TIMEOUT_SECONDS)

    app = create_app(Settings(database_url=auth_database_url, data_dir=tmp_path, requests_max=4))
    app.get("/slow")(wait_for_release)
    headers = create_auth_header(keys["read"])
    with TestClient(app) as client, ThreadPoolExecutor(4) as pool:
        slow_requests = [pool.submit(client.get, "/slow", headers=headers) for _ in range(4)]
        try:
            assert all(started.acquire(timeout=TIMEOUT_SECONDS) for _ in slow_requests)
            same_key = client.get("/datasets", headers=headers)
            same_key_as_password = client.get("/datasets", auth=("anyone", keys["read"]))
            other_key = client.get("/datasets", headers=create_auth_header(keys["write"]))
        finally:
            released.set()
        assert [future.result().status_code for future in slow_requests] == [200] * 4
    assert same_key.status_code == same_key_as_password.status_code == 503
    assert other_key.status_code == 200


def test_dataset_key_cannot_access_other_datasets(client, keys):
    def send_get(path, key="own"):
        return client.get(path, headers=create_auth_header(keys[key]))

    own_job_id, other_job_id = (
        client.post(f"/evaluate?dataset={name}", json={}, headers=CONFIGURED_HEADERS).json()["id"]
        for name in ("own", "other")
    )
    assert [dataset["name"] for dataset in send_get("/datasets").json()["datasets"]] == ["own"]
    assert [job["id"] for job in send_get("/jobs").json()["jobs"]] == [own_job_id]
    assert send_get("/jobs?dataset=other").json()["jobs"] == []
    assert send_get(f"/jobs/{own_job_id}").status_code == 200
    for method, path in ROUTES:
        if "{job_id}" in path:
            url = re.sub(r"\{.*?\}", "0", path.replace("{job_id}", other_job_id))
            response = client.request(method, url, headers=create_auth_header(keys["own"]))
            assert response.status_code == 404

    assert send_get("/interactions?dataset=own").status_code == 200
    assert send_get("/interactions", "default").status_code == 200
    for query in ("", "dataset=own&dataset=other", "dataset=other&dataset=own", "dataset="):
        assert send_get(f"/interactions?{query}").status_code == 403
    assert send_get("/interactions?%64ataset=other", "default").status_code == 403
    for path in ("/keys", "/metrics"):
        assert send_get(path, "default").status_code == 403


def test_key_is_rejected_after_revocation_or_dataset_deletion(client, keys):
    for name in ("deleted", "default"):
        headers = create_auth_header(keys[name])
        client.delete(f"/datasets/{name}", headers=headers).raise_for_status()
    client.put("/datasets/deleted", json={}, headers=CONFIGURED_HEADERS).raise_for_status()
    assert client.get("/datasets", headers=create_auth_header(keys["revoked"])).status_code == 200
    key_id = keys["revoked"].split("_")[1]
    assert client.delete(f"/keys/{key_id}", headers=CONFIGURED_HEADERS).status_code == 204
    for name, status in {"revoked": 401, "deleted": 401, "default": 200}.items():
        assert client.get("/datasets", headers=create_auth_header(keys[name])).status_code == status


def test_keys_are_never_stored_listed_or_logged(client, keys, auth_server, auth_database_url):
    listed_text = str(get_json(client.get("/keys", headers=create_auth_header(keys["admin"]))))
    stored_text = str([dict(row) for row in run_sql(auth_database_url, "TABLE api_keys")])
    assert '"route": "/keys"' in auth_server.output
    for key in (CONFIGURED_KEY, *keys.values()):
        assert key[-16:] not in listed_text + stored_text + auth_server.output


def test_basic_auth_is_accepted_except_cross_site(client, keys):
    challenge = client.get("/docs", headers={"Accept": "text/html"}).headers["WWW-Authenticate"]
    assert challenge.startswith("Basic")
    credentials = ("anyone", keys["write"])
    assert client.get("/docs", auth=credentials).status_code == 200
    headers = {"Origin": "https://other.example"}
    response = client.post("/interactions", json=[], auth=credentials, headers=headers)
    assert response.status_code == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Host": "other.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:81", "X-Forwarded-Host": "localhost:81"}, 200),
        ({"Origin": "http://", "Host": "localhost"}, 403),
        ({"X-Forwarded-For": "::1, 127.0.0.1"}, 200),
        ({"X-Forwarded-For": "127.0.0.1, 203.0.113.7"}, 403),
        ({"X-Real-IP": "203.0.113.7"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
    ],
)
def test_without_keys_only_same_site_loopback_requests_are_accepted(api, headers, status):
    assert api.get("/interactions", headers=headers).status_code == status


def test_first_key_enables_auth_and_last_admin_key_cannot_be_revoked(database_url, tmp_path):
    app = create_app(Settings(database_url=database_url, data_dir=tmp_path))
    with TestClient(app, base_url="http://localhost") as client:
        assert client.post("/keys", json={"scope": "read"}).status_code == 409
        created = client.post("/keys", json={"scope": "admin"}).json()
        assert client.get("/datasets").status_code == 401
        headers = create_auth_header(created["key"])
        assert client.delete(f"/keys/{created['id']}", headers=headers).status_code == 409
        assert client.get("/datasets", headers=headers).status_code == 200
