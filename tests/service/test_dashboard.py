"""The dashboard's HTTP responses, tested without a browser."""

import html
import json
import re

import pytest

from ctxrec.io.options import ReadOptions
from ctxrec_service.dashboard.messages import OPTION_LABELS
from tests.service.shop import KNN, create_shop_events, get_json, post_events, seed_dataset
from tests.support.processes import run_sql

PAGES = ["/", *(f"/dashboard/{name}" for name in ("context", "evaluations", "explorer", "models"))]
EDGE_CASE_VALUES = ["", "..", "a/b", "%", "\0", "-1", "9" * 400, "0001-01-01", "9999-12-31", "<é>"]
PLAN_FORM = {"protocol": "last_of_each_user", "metric": "recall", "n": "10"}
PARAMETERS = {
    "/": ["imported", "before"],
    "/dashboard/upload": ["job"],
    "/dashboard/context": ["factor", "kind"],
    "/dashboard/evaluations": ["id"],
    "/dashboard/explorer": ["user", "item", "day", "hour", "model", "search", "context.device"],
    "/dashboard/models": ["model", "status", "cursor"],
}


@pytest.mark.parametrize("path", PAGES)
def test_page_renders_with_zero_and_one_event(api, path):
    response = api.get(path)
    assert response.status_code == 200
    assert ("not built" if path == "/dashboard/models" else "No events yet") in response.text
    post_events(api, [{"user_id": "u1", "item_id": "tent"}])
    response = api.get(path, headers={"X-Refresh": "1"})
    assert response.status_code == 200
    assert "No events yet" not in response.text


@pytest.mark.parametrize("path", PARAMETERS)
def test_invalid_query_parameters_return_html_without_server_error(api, path):
    post_events(api, create_shop_events())
    for name in PARAMETERS[path]:
        for value in EDGE_CASE_VALUES:
            response = api.get(path, params={name: value}, headers={"X-Refresh": "1"})
            assert response.status_code in (200, 404, 422), (name, value)
            assert response.text.lstrip().startswith("<!doctype html>")
            assert "<é>" not in response.text


@pytest.mark.parametrize(
    ("action", "form", "message"),
    [
        ("create-dataset", {"name": "../keys"}, "only letters"),
        ("change-dataset", {"timezone": "Mars"}, "not an IANA time zone"),
        ("change-dataset", {"timezone": "UTC", "weight.view": "nan"}, "not a number"),
        ("delete-dataset", {"name": "another"}, "to confirm the deletion"),
        ("build-model", {"name": "m", "config": "{"}, "not valid JSON"),
        ("build-model", {"name": "m", "config": '{"k": 1e999}'}, "Config: not valid JSON"),
        (
            "build-model",
            {"name": "m", "config": '{"algorithm": "\\ud800"}'},
            "Config: not valid JSON",
        ),
        (
            "build-model",
            {"name": "m", "config": '{"algorithm": "item_knn", "k": 0}'},
            "Config, k: must be at least 1",
        ),
        ("evaluate", {"preset": "custom", "plan": "[]"}, "Plan: expected a JSON object"),
        ("split-traffic", {"share.default": "0"}, "above 0"),
        ("split-traffic", {"share.default": "-1"}, "Shares, default: must be at least 0"),
        ("build-model", {"name": "m", "config": "{}"}, "Config: must have the field 'algorithm'"),
        (
            "change-dataset",
            {"timezone": "UTC", "weight.view": "-1", "rebuild_after_seconds": "-1"},
            "Event type weights, view: must be at least 0; Automatic build delay: must be at",
        ),
        ("evaluate", PLAN_FORM | {"n": "0"}, "List length: must be at least 1"),
        ("evaluate", PLAN_FORM | {"max_cases": "1.5"}, "Max. test cases: must be an integer"),
        ("evaluate", PLAN_FORM | {"preset": "neighbours", "neighbours": "0"}, "Values of k: must"),
        ("evaluate", PLAN_FORM | {"preset": "half_lives"}, "Half-lives: must not be empty"),
        ("evaluate", PLAN_FORM | {"preset": "live"}, "no live model"),
        (
            "evaluate",
            PLAN_FORM | {"preset": "custom", "plan": '{"models": [{"algorithm": "knn"}], "x": 1}'},
            "Plan, models, entry 1: has the unknown algorithm 'knn'",
        ),
        (
            "save-scenario",
            {"name": "s", "kind": "trending", "boosts": '[{"factor": "x"}]'},
            "Boosts, entry 1, factor: must be a number",
        ),
    ],
)
def test_invalid_form_returns_422_with_cause(api, action, form, message):
    response = api.post(f"/dashboard/actions/{action}", data=form)
    assert response.status_code == 422
    assert message in response.json()["detail"]


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        (["item_knn", "popular"], ">winner<"),
        (["item_knn", "item_knn", "popular"], ">tied for best<"),
        (["popular", "popular"], "no run has a confirmed lead"),
    ],
)
def test_evaluation_page_names_a_winner_only_with_evidence(api, wait_for_job, models, expected):
    pairs = [(f"u{n}", f"{part}{n % 20}") for n in range(200) for part in "ab"]
    post_events(api, [{"user_id": u, "item_id": i, "timestamp": 1e9} for u, i in pairs])
    wait_for_job(api.post("/evaluate", json={"models": [{"algorithm": name} for name in models]}))
    page = api.get("/dashboard/evaluations").text
    assert expected in page
    assert (">winner<" in page) == (expected == ">winner<")


def get_table_rows(response):
    """Returns the text of each row of a table body, with single spaces."""
    rows = re.findall(r'<tr>\s*(<th scope="row".*?)</tr>', response.text, re.DOTALL)
    return [" ".join(html.unescape(re.sub(r"<.*?>", " ", row)).split()) for row in rows]


def test_evaluation_page_names_the_plan_swept_values_and_live_models(api, wait_for_job):
    seed_dataset(api, wait_for_job, KNN | {"repeats": True})
    plan = {"models": [KNN], "grid": {"k": [10, 3], "protocol.seed": [1]}}
    form = PLAN_FORM | {"preset": "custom", "plan": json.dumps(plan), "repeats": "on"}
    url = get_json(api.post("/dashboard/actions/evaluate", data=form))["next"]
    description = "Sweep of k for item_knn · Leave-last-out, all users · Recall@10"
    assert description in api.get(url).text
    wait_for_job(get_json(api.get("/jobs?kind=evaluation"))["jobs"][0])
    response = api.get(f"{url}&sort=number")
    assert description in response.text
    live_run, other_run = get_table_rows(response)
    assert {"k=10", "repeats=true", "protocol.seed=1"} <= set(re.split(",? ", live_run))
    assert "live: default" in live_run
    assert "live:" not in other_run


def test_model_with_no_version_offers_its_requested_config(api, wait_for_job):
    post_events(api, create_shop_events())
    wait_for_job(api.put("/models/rated", json={"algorithm": "rating_knn"}), "failed")
    for url in ("/dashboard/models?model=rated", "/dashboard/explorer?model=rated"):
        form = re.search(r'value="rated">.*?</form>', api.get(url).text, re.DOTALL)[0]
        assert "rating_knn" in form
        assert "Build now" in form


def test_timeline_has_the_days_of_the_dataset_time_zone(new_api):
    api = new_api(timezone="America/Los_Angeles")
    times = ["2025-03-01T23:30", "2025-03-31T00:30"]
    post_events(api, [{"user_id": "u", "item_id": "a", "timestamp": time} for time in times])
    [trace] = json.loads(re.search(r"data-figure='(.*?)'", api.get("/").text)[1])["data"]
    days = [day for day, count in zip(trace["x"], trace["y"], strict=True) if count]
    assert days == ["2025-03-01 00:00", "2025-03-31 00:00"]


def test_import_list_has_each_state_and_outlives_jobs(api, wait_for_job, server_database_url):
    def import_text(name, text, status="succeeded", **params):
        response = api.post("/imports", params={"filename": name, **params}, content=text)
        return wait_for_job(response, status)["id"]

    events = "user,item,time\nu1,tent,2025-01-06\n"
    old_id = import_text("old.csv", events)
    run_sql(server_database_url, "DELETE FROM jobs WHERE id = $1", int(old_id))
    import_text("preview.csv", events, dry_run=True)
    duplicate_id = import_text("again.csv", events)
    import_text("bad.csv", "a,b\n1,2\n", "failed", user_column="a")
    import_text("items.csv", "item_id,title\ntent,Tent\n")
    import_text("later.csv", events.replace("tent", "mat"))
    impressions_id = import_text("shown.csv", "user,item,event\nu1,tent,impression\n")
    response = api.get("/")
    rows = get_table_rows(response)
    assert [re.match(r"(\S+) import \d+ (\w+)", row).groups() for row in rows] == [
        ("shown.csv", "imported"),
        ("later.csv", "imported"),
        ("items.csv", "imported"),
        ("bad.csv", "failed"),
        ("again.csv", "no"),
    ]
    assert [row.endswith("Undo") for row in rows] == [True, True, False, False, False]
    assert "with the option Item" in rows[3]
    assert f"before={duplicate_id}" in response.text
    assert get_table_rows(api.get(f"/?before={duplicate_id}")) == [
        f"Import {old_id} imported Up to 1 event Over 7 days ago Undo"
    ]
    for import_id in (old_id, impressions_id):
        get_json(api.post("/dashboard/actions/undo-import", data={"job": import_id}))
    assert "undone" in get_table_rows(api.get("/"))[0]
    assert get_table_rows(api.get(f"/?before={duplicate_id}")) == []


def test_preview_describes_nested_skipped_and_merged_rows_and_reused_options(api, wait_for_job):
    records = [
        {
            "user_id": "ann@shop.example",
            "anonymous_id": "a1",
            "items": [{"sku": "a"}, {"sku": "b"}],
        },
        {"anonymous_id": "a2", "items": []},
    ]
    content = "\n".join(map(json.dumps, records))
    wait_for_job(api.post("/imports?timezone=Asia/Tokyo", content=content))
    job = wait_for_job(api.post("/imports?dry_run=true", content=content))
    response = api.get(f"/dashboard/upload?job={job['id']}")
    text = " ".join(html.unescape(re.sub(r"<.*?>", " ", response.text)).split())
    for expected in (
        "One event per element of items",
        "Skipped rows with no item 1",
        "Anonymous ids to merge into users 1",
        "email addresses",
        "Time zone 'Asia/Tokyo'. See the option Earlier options",
    ):
        assert expected in text


def test_import_form_has_a_label_for_every_reader_option():
    assert OPTION_LABELS.keys() >= ReadOptions.model_fields.keys()


def test_dataset_actions_update_settings_and_delete(api):
    form = {"timezone": "Asia/Tokyo", "weight.a.b": "2.5", "weight.view": ""}
    get_json(
        api.post("/dashboard/actions/change-dataset", data=form | {"negative_event_types": "x, y"})
    )
    dataset = get_json(api.get(f"/datasets/{api.dataset}"))
    assert (dataset["timezone"], dataset["event_weights"]) == ("Asia/Tokyo", {"a.b": 2.5})
    assert (dataset["negative_event_types"], dataset["rebuild_after_seconds"]) == (["x", "y"], None)
    get_json(api.post("/dashboard/actions/delete-dataset", data={"name": api.dataset}))
    assert api.get("/").status_code == 404


def test_cross_origin_post_and_framing_are_forbidden(api):
    headers = {"Origin": "https://elsewhere.example"}
    form = {"name": api.dataset}
    response = api.post("/dashboard/actions/delete-dataset", data=form, headers=headers)
    assert response.status_code == 403
    assert "frame-ancestors 'none'" in api.get("/").headers["Content-Security-Policy"]
