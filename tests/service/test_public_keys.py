"""Public keys: allowed routes and fields, CORS, user tokens and rate limits."""

import base64
import hmac
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from fastapi.routing import iter_route_contexts

from ctxrec.client import Client
from ctxrec_service.app import create_app
from ctxrec_service.http.permissions import PUBLIC_PATHS
from ctxrec_service.settings import Settings
from tests.support.processes import ServiceProcess

ADMIN_KEY = "the-admin-key"
ORIGIN = "https://shop.example"
UNLIMITED = {"rate_limit": 10**6, "client_rate_limit": 10**6}
KEY_OPTIONS = {
    "shop": {"origins": ["HTTPS://Shop.Example:443/"], **UNLIMITED},
    "app": {"event_types": ["purchase"], "allow_values": True},
    "limited": {"origins": [ORIGIN], "rate_limit": 2, "client_rate_limit": 1},
    "other": {"dataset": "default"},
}


@pytest.fixture(scope="module")
def admin(new_database, tmp_path_factory):
    options = ["--port", "0", "--no-jobs", "--data-dir", tmp_path_factory.mktemp("public")]
    env = {"CTXREC_DATABASE_URL": new_database(), "CTXREC_API_KEY": ADMIN_KEY}
    with (
        ServiceProcess("serve", *options, env=env) as process,
        Client(process.url, api_key=ADMIN_KEY, dataset="shop") as client,
    ):
        client.put_dataset()
        client.add_events({"user_id": "bob", "item_id": item} for item in "abc")
        yield client


@pytest.fixture(scope="module")
def keys(admin):
    with ThreadPoolExecutor() as pool:
        created = pool.map(lambda o: admin.create_key("public", **o), KEY_OPTIONS.values())
        return dict(zip(KEY_OPTIONS, created, strict=True))


@pytest.fixture(scope="module")
def http(admin):
    with httpx2.Client(base_url=admin.url, timeout=60, verify=False) as client:
        yield client


@pytest.fixture(scope="module")
def call(http, keys):
    """Sends `METHOD /path` with a public key, by default with a token of the user `ann`."""
    ann_token = sign_jwt(keys["shop"]["token_secret"], sub="ann")

    def send(route, body=None, *, key="shop", token=ann_token, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"Authorization": f"Bearer {keys[key]['key']}", "X-User-Token": token or ""}
        return http.request(*route.split(), json=body, headers=headers)

    return send


def sign_jwt(secret, algorithm="HS256", **claims):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    parts = {"typ": "JWT", "alg": algorithm}, {"exp": time.time() + 600, "iat": 1, **claims}
    message = b".".join(encode(json.dumps(part).encode()) for part in parts)
    signature = b"" if algorithm == "none" else hmac.digest(secret.encode(), message, "sha256")
    return (message + b"." + encode(signature)).decode()


def test_only_event_and_recommendation_routes_are_allowed(call):
    routes = {
        f"{method} {re.sub(r'{.*?}', 'shop', route.path)}"
        for route in iter_route_contexts(create_app(Settings()).routes)
        for method in route.methods
        if route.path not in PUBLIC_PATHS
    }
    allowed = {route for route in routes if call(route, {}).status_code != 403}
    assert allowed == {
        "POST /rerank",
        "GET /recommendations",
        "POST /recommendations",
        "GET /similar",
        "POST /similar",
        "POST /interactions",
        "POST /visitors",
    }


def test_event_is_stored_in_dataset_of_key_and_affects_next_list(call, admin):
    event = {"user_id": "ann", "item_id": "a", "timestamp": time.time(), "rating": None}
    assert call("POST /interactions", event).json()["accepted"] == 1
    assert "a" in [event["item_id"] for event in admin.events("ann")]
    for response in (
        call("GET /recommendations?user_id=ann&context.device=tv&explain=false"),
        call("POST /recommendations?dataset=shop", {"user_id": "ann", "explain": False}),
    ):
        assert {"a", "b"} & {item["item_id"] for item in response.json()["items"]} == {"b"}
        assert [item["score"] for item in response.json()["items"][:2]] == [1, 0.5]
    anonymous = call("POST /recommendations", {"history": [{"item_id": "b"}]}, token=None)
    assert {"a", "b"} & {item["item_id"] for item in anonymous.json()["items"]} == {"a"}


EVENT = {"user_id": "ann", "item_id": "refused"}


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("GET /recommendations?user_id=bob", None, 403, "another user"),
        ("GET /recommendations?user_id=ann&user%5Fid=bob", None, 403, "another user"),
        ("GET /similar?item_id=a&user_id=bob", None, 403, "another user"),
        ("GET /recommendations?explain=1", None, 403, "explain"),
        ("GET /recommendations?at=2030-01-01", None, 403, "'at'"),
        ("GET /recommendations?dataset=default&dataset=shop", None, 403, "dataset"),
        ("GET /recommendations?n=101", None, 422, "100"),
        ("POST /similar", {"item_ids": ["a"], "user_id": "bob"}, 403, "another user"),
        ("POST /recommendations", {"explain": True}, 403, "explain"),
        ("POST /recommendations", {"where": {"margin": {"gt": 5}}}, 403, "where"),
        ("POST /recommendations", {"history": [{"item_id": "a", "timestamp": 1}]}, 403, "timest"),
        ("POST /recommendations", {"history": [{"item_id": "a"}] * 101}, 422, "100"),
        ("POST /recommendations", {"exclude": ["a"] * 20_000}, 413, "64 KiB"),
        ("POST /recommendations", [1], 422, "body"),
        ("POST /interactions", [EVENT, EVENT | {"user_id": "bob"}], 403, "another user"),
        ("POST /interactions", EVENT | {"user_id": None}, 422, "user_id"),
        ("POST /interactions", EVENT | {"timestamp": "2024-03-15"}, 403, "timestamp"),
        ("POST /interactions", EVENT | {"timestamp": time.time() + 36_000}, 403, "timestamp"),
        ("POST /interactions", EVENT | {"timestamp": 10**400}, 422, "timestamp"),
        ("POST /interactions", EVENT | {"value": 10}, 403, "allow_values"),
        ("POST /interactions", EVENT | {"rating": 1e9}, 422, "rating"),
        ("POST /interactions", EVENT | {"event_id": True}, 422, "event_id"),
        ("POST /interactions", [EVENT] * 101, 422, "100"),
    ],
)
def test_forbidden_request_is_rejected_with_cause(call, admin, route, body, status, cause):
    response = call(route, body, Origin=ORIGIN)
    assert (response.status_code, cause in response.text) == (status, True), response.text
    assert response.headers["Access-Control-Allow-Origin"] == ORIGIN
    assert "refused" not in [event["item_id"] for event in admin.events()]


def test_key_options_restrict_event_types_and_allow_values(call):
    event = {"user_id": "ann", "item_id": "c"}
    assert call("POST /interactions", event, key="app").status_code == 403
    purchase = event | {"event_type": "Purchase", "value": 9.5}
    assert call("POST /interactions", purchase, key="app").is_success


def test_event_ids_are_idempotent_and_private_to_user(call, admin):
    admin.add_event(user_id="bob", item_id="a", event_id="order-1")
    event = {"user_id": "ann", "item_id": "c"}
    for event_id in ("order-1", "order-2"):
        receipts = [call("POST /interactions", event | {"event_id": event_id}) for _ in range(2)]
        assert [receipt.json()["accepted"] for receipt in receipts] == [1, 0]
    assert admin.add_event(user_id="bob", item_id="a", event_id="order-2")["accepted"] == 1


def test_invalid_tokens_get_401_with_cause(call, keys, admin):
    secret = keys["shop"]["token_secret"]
    header, _, signature = sign_jwt(secret, sub="bob").split(".")
    causes = {
        None: "needs this header",
        "abc": "not a JWT",
        sign_jwt(secret, "none", sub="ann"): "not a JWT",
        f"{header}.{sign_jwt(secret, sub='ann').split('.')[1]}.{signature}": "signature",
        sign_jwt(keys["shop"]["key"], sub="ann"): "signature",
        sign_jwt(keys["other"]["token_secret"], sub="ann"): "signature",
        sign_jwt(secret, sub="ann", exp=time.time() - 1): "expired",
        sign_jwt(secret, sub="ann", exp=time.time() * 1000): "Unix seconds",
        sign_jwt(secret, sub="ann", exp=None): "exp",
        sign_jwt(secret, sub="ann", nbf=time.time() + 500): "nbf",
        sign_jwt(secret): "sub",
    }
    for token, cause in causes.items():
        response = call("GET /recommendations?user_id=ann", token=token)
        assert (response.status_code, cause in response.text) == (401, True), response.text
    token = admin.create_user_token(7)["token"]
    assert call("POST /recommendations", {"user_id": 7}, token=token).is_success


def test_visitor_token_is_renewable_until_merge(call, admin):
    visitor = call("POST /visitors", token=None).json()
    route = f"GET /recommendations?user_id={visitor['user_id']}"
    renewed = call("POST /visitors", token=visitor["token"], key="app").json()
    assert renewed["user_id"] == visitor["user_id"]
    assert call(route, token=renewed["token"]).is_success
    # A signed user's token cannot be extended.
    assert call("POST /visitors").json()["user_id"] not in ("ann", visitor["user_id"])
    admin.merge_users(visitor["user_id"], "bob")
    for rejected_route in (route, "POST /visitors"):
        response = call(rejected_route, token=visitor["token"])
        assert (response.status_code, "merged" in response.text) == (401, True)


def test_cors_allows_only_listed_origins(call, http):
    def send_preflight(path, origin):
        response = http.options(path, headers={"Origin": origin})
        return response.status_code, response.headers.get("Access-Control-Allow-Origin")

    assert send_preflight("/interactions", ORIGIN) == (204, ORIGIN)
    assert send_preflight("/keys", ORIGIN) == (401, None)
    for origin in ("null", f"{ORIGIN}.other.example", "http://shop.example"):
        assert send_preflight("/interactions", origin) == (403, None)
        response = call("GET /recommendations", Origin=origin)
        assert response.status_code == 403
        assert "Access-Control-Allow-Origin" not in response.headers
    assert call("GET /recommendations", key="app", Origin=ORIGIN).status_code == 403
    assert "window.ctxrec" in http.get("/ctxrec.js").text


def test_flood_leaves_other_clients_and_keys_unaffected(call, admin):
    def flood(addresses):
        responses = (
            call("POST /visitors", key="limited", X_Forwarded_For=address) for address in addresses
        )
        return next(response for response in responses if not response.is_success)

    response = flood(f"2001:db8::{n}" for n in range(1, 99))
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    assert "client_rate_limit of 1" in response.text
    assert call("POST /visitors", key="limited", X_Forwarded_For="192.0.2.200").is_success
    assert "key's rate_limit of 2" in flood(f"192.0.2.{n}" for n in range(99)).text
    assert call("GET /recommendations", X_Forwarded_For="2001:db8::1").is_success
    assert admin.recommend()["items"]


@pytest.mark.parametrize(
    "body",
    [
        {"scope": "public"},
        {"scope": "read", "origins": [ORIGIN]},
        *({"scope": "public", "dataset": "shop", "origins": [o]} for o in ("*", f"{ORIGIN}/a")),
    ],
)
def test_invalid_key_request_is_422(http, body):
    assert http.post("/keys", json=body, auth=("", ADMIN_KEY)).status_code == 422


def test_listing_has_options_and_no_secret(admin, keys):
    [listed] = filter(lambda key: key["id"] == keys["shop"]["id"], admin.keys())
    assert (listed["origins"], "token_secret" in listed) == ([ORIGIN], False)
