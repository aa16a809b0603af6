"""User attributes: upserts, listing, import, export, merge and erasure."""

import asyncio

import pytest

from ctxrec.client import Client
from ctxrec_service.datasets.repository import get_dataset_by_name
from ctxrec_service.datasets.user_attributes import load_user_attributes
from ctxrec_service.db.database import open_database
from ctxrec_service.recommendations.repository import ALL_FIELDS, read_histories

ANN = {"country": "DE", "age": 34, "interests": ["ski", "=1+1"], "member": True, "zip": "007"}


def put_users(api, **attributes):
    body = [{"user_id": user_id, "attributes": values} for user_id, values in attributes.items()]
    assert api.put("/users", json=body).json() == {"accepted": len(body)}


def get_users(api, **params):
    users = api.get("/users", params=params).raise_for_status().json()["users"]
    return {user["user_id"]: user["attributes"] for user in users}


def test_put_replaces_keeps_or_clears_attributes(api):
    put_users(api, ann=ANN, bob={"age": 1}, cy={"age": 2})
    body = [
        {"user_id": "ann"},
        {"user_id": "bob", "attributes": {"plan": "free"}},
        {"user_id": "bob", "attributes": {"plan": "pro", "age": None}},
        {"user_id": "bob"},
        {"user_id": "cy", "attributes": None},
        {"user_id": 7},
    ]
    assert api.put("/users", json=body).json() == {"accepted": 6}
    assert get_users(api) == {"7": {}, "ann": ANN, "bob": {"plan": "pro"}, "cy": {}}
    assert list(get_users(api, user_id=["cy", "7", "unknown"])) == ["7", "cy"]
    cursor = api.get("/users?limit=3").json()["next_cursor"]
    assert list(get_users(api, cursor=cursor)) == ["cy"]
    assert api.put("/users", json=[]).json() == {"accepted": 0}


@pytest.mark.parametrize(
    "invalid",
    [
        {"attributes": {}},
        {"user_id": "b", "country": "DE"},
        {"user_id": "b", "attributes": {"address": {"city": "Bonn"}}},
        {"user_id": "b", "attributes": {"name": "a\0"}},
        {"user_id": "b", "attributes": {f"a{n}": n for n in range(201)}},
    ],
)
def test_invalid_entry_rejects_whole_request(api, invalid):
    response = api.put("/users", json=[{"user_id": "a", "attributes": ANN}, invalid])
    assert (response.status_code, response.json()["detail"][0]["loc"][:2]) == (422, ["body", 1])
    assert get_users(api) == {}


def test_unchanged_attributes_keep_dataset_revision(api):
    revisions = []
    for age in (1, 1, 2):
        put_users(api, ann={"age": age})
        revisions.append(api.get(f"/datasets/{api.dataset}").json()["revision"])
    assert revisions[0] == revisions[1] < revisions[2]


def test_merge_and_erasure_apply_to_attributes(api, wait_for_job):
    put_users(api, visitor={"country": "FR", "device": "tv"}, ann={"country": "DE"}, bob={"a": 1})
    api.post("/users/merge", json={"source": "visitor", "target": "ann"}).raise_for_status()
    assert get_users(api) == {"ann": {"country": "DE", "device": "tv"}, "bob": {"a": 1}}
    put_users(api, visitor={"age": 3})
    assert get_users(api, user_id="visitor") == {"ann": {"age": 3}}
    assert api.delete("/users?user_id=bob").json()["found"]
    wait_for_job(api.delete("/users?user_id=visitor"))
    assert get_users(api) == {}


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_export_imports_back_unchanged(api, new_api, server, tmp_path, format):
    expected = {"=cmd": ANN, " NULL": {"note": 'a "b"\n'}, "007": {}, "\ufeffa": {"email": "a@b.c"}}
    path, copy = tmp_path / "users", new_api()
    with Client(server.url, dataset=api.dataset) as client:
        client.put_users({"user_id": k, "attributes": v} for k, v in expected.items())
        client.export_users(path, format)
    with Client(server.url, dataset=copy.dataset) as client:
        assert client.wait(client.import_file(path))["result"]["kind"] == "users"
        assert {user["user_id"]: user["attributes"] for user in client.users()} == expected


def test_import_resolves_aliases_and_skips_user_erased_after_upload(api, wait_for_job):
    api.post("/users/merge", json={"source": "visitor", "target": "ann"}).raise_for_status()
    job = api.post("/imports", content="user_id,age\nvisitor,3\nbob,4\n")
    erasure = api.delete("/users?user_id=bob")
    wait_for_job(erasure)
    assert get_users(api) == {"ann": {"age": 3}}
    assert "bob" not in str(wait_for_job(job))


def test_build_and_request_loaders_return_attributes(api, server_database_url):
    put_users(api, ann=ANN, empty={})
    api.post("/users/merge", json={"source": "visitor", "target": "ann"}).raise_for_status()

    async def load():
        async with open_database(server_database_url, 2) as database:
            histories = await read_histories(database, api.dataset, ["visitor", "x"], ALL_FIELDS)
            async with database.engine.begin() as connection:
                dataset = await get_dataset_by_name(connection, api.dataset)
                attributes_by_user = await load_user_attributes(connection, dataset.id)
        return attributes_by_user, [history.attributes for history in histories]

    assert asyncio.run(load()) == ({"ann": ANN}, [ANN, None])
