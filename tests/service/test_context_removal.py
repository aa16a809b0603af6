"""Removing a context key that is already stored."""

import json

from typer.testing import CliRunner

from ctxrec.client import Client
from ctxrec_service.cli.main import app
from tests.support.processes import find_tables_containing

STREETS = ["Removable Road", "Removable Avenue"]


def test_removal_purges_values_and_preserves_event_identity(
    api, wait_for_job, server, server_database_url
):
    rows = [
        f"u{n % 20},i{n * 7 % 11},{1_700_000_000 + n * 3_600},{STREETS[n % 2]},d{n % 3}"
        for n in range(200)
    ]
    invalid_row = f"u1,i1,never,{STREETS[0]},d0"
    content = "\n".join(["user_id,item_id,timestamp,street,device", *rows, invalid_row])
    imported = wait_for_job(api.post("/imports?context=street,device", content=content))
    posted = [
        {"user_id": "u", "item_id": "i1", "timestamp": 1_700_000_000, "context": {"street": street}}
        for street in STREETS
    ]
    posted.append(posted[0] | {"event_id": "e"})
    assert api.post("/interactions", json=posted).json()["accepted"] == 3
    config = {"algorithm": "item_knn", "segmentation": {"factor": "street"}}
    wait_for_job(api.put("/models/segmented", json=config))
    wait_for_job(api.put("/models/default", json={"algorithm": "auto"}))
    evaluation = wait_for_job(
        api.post("/evaluate", json={"models": [config], "protocol": {"kind": "last_of_each_user"}})
    )
    assert STREETS[0] in json.dumps(evaluation)
    assert STREETS[0] in api.get("/contexts/street/similarity").text
    assert STREETS[0] in api.get(f"/datasets/{api.dataset}").text
    assert "events" in find_tables_containing(server_database_url, "Removable")

    with Client(server.url, dataset=api.dataset) as client:
        assert wait_for_job(client.delete_context_key("street"))["result"] == {"updated": 203}

    assert find_tables_containing(server_database_url, "Removable") == []
    events = api.get("/interactions?limit=1000").json()["events"]
    assert [sorted(event["context"]) for event in events] == [["device"]] * 200 + [[]] * 3
    response = api.get(f"/jobs/{imported['id']}")
    assert response.json()["result"]["preview"][0]["context"] == {"device": "d0"}
    for model in ("default", "segmented"):
        assert api.get("/recommendations", params={"user_id": "u", "model": model}).json()["items"]
    assert api.post("/interactions", json=posted).json() == {"accepted": 0, "duplicates": 3}
    assert wait_for_job(api.post("/imports", content=content))["result"]["accepted"] == 0


def test_cli_delete_context_removes_only_the_key(api, server):
    contexts = [{"street": "Elm", "device": "tv"}, {"street": "Oak"}, {"device": "tv"}]
    events = [{"user_id": "u", "item_id": "i", "context": context} for context in contexts]
    api.post("/interactions", json=events).raise_for_status()
    env = {"CTXREC_URL": server.url, "CTXREC_DATASET": api.dataset}

    def delete_context(*options):
        arguments = ["events", "delete-context", "street", *options]
        return CliRunner().invoke(app, arguments, input="n\n", env=env, catch_exceptions=False)

    def list_contexts():
        return [event["context"] for event in api.get("/interactions").json()["events"]]

    assert delete_context().exit_code != 0
    assert list_contexts() == contexts

    result = delete_context("--yes")
    assert result.exit_code == 0, result.output
    assert "from 2 events" in result.output
    assert list_contexts() == [{"device": "tv"}, {}, {"device": "tv"}]

    result = delete_context("--yes", "--json")
    assert result.exit_code == 4, result.output
    assert json.loads(result.stdout)["result"] == {"updated": 0}
