"""Prometheus metrics, request ids and error logging."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

from tests.support.polling import wait_until
from tests.support.processes import run_sql


def scrape_metrics(api):
    """Returns a function that sums the scraped samples with a given name and labels."""
    families = text_string_to_metric_families(api.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]
    return lambda name, **labels: sum(
        sample.value
        for sample in samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def test_metrics_count_requests_events_and_items(api, wait_for_job):
    before = scrape_metrics(api)
    pairs = ["ax", "ay", "bx", "cz"]
    events = [{"user_id": user, "item_id": item, "timestamp": 1e9} for user, item in pairs]
    api.post("/interactions", json=events[:1]).raise_for_status()
    api.post("/interactions", json=events).raise_for_status()
    wait_for_job(api.put("/models/default", json={"algorithm": "item_knn"}))
    items = api.get("/recommendations?user_id=b").json()["items"]
    assert [item["source"] for item in items] == ["model", "popular"]
    after = scrape_metrics(api)

    def get_increase(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert get_increase("ctxrec_events_posted_total", outcome="accepted") == 4
    assert get_increase("ctxrec_events_posted_total", outcome="duplicate") == 1
    assert get_increase("ctxrec_recommended_items_total", source="model") == 1
    assert get_increase("ctxrec_recommended_items_total", source="popular") == 1
    duration_count = "ctxrec_request_duration_seconds_count"
    assert get_increase(duration_count, method="GET", route="/recommendations", status="200") == 1
    assert get_increase(duration_count, method="PUT", route="/models/{name}", status="202") == 1
    assert after("ctxrec_events", dataset=api.dataset) == 4
    assert 0 < after("ctxrec_model_age_seconds", dataset=api.dataset, model="default") < 600
    assert after("ctxrec_database_up") == 1

    api.post("/interactions", json={"user_id": "d", "item_id": "x"}).raise_for_status()
    assert scrape_metrics(api)("ctxrec_model_changes_behind", dataset=api.dataset) == 1


def test_request_id_is_echoed_if_valid_and_generated_otherwise(api):
    def get_request_id(**headers):
        return api.get("/unknown", headers=headers).headers["X-Request-ID"]

    assert get_request_id() != get_request_id()
    assert get_request_id(**{"X-Request-ID": "order-17"}) == "order-17"
    assert re.fullmatch("[0-9a-f]{12}-[0-9a-f]+", get_request_id(**{"X-Request-ID": 'not "an" id'}))


def test_internal_error_is_logged_with_request_id(api, server, server_database_url):
    run_sql(server_database_url, "ALTER TABLE api_keys RENAME name TO renamed")
    try:
        response = api.get("/keys", headers={"X-Request-ID": "broken-1"})
    finally:
        run_sql(server_database_url, "ALTER TABLE api_keys RENAME renamed TO name")
    assert response.status_code == 500
    assert "broken-1" in response.json()["detail"]
    match = wait_until(lambda: re.search(".*broken-1.*", server.output))
    assert json.loads(match[0])["request_id"] == "broken-1"
    assert "UndefinedColumn" in json.loads(match[0])["exception"]
