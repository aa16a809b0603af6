"""Stored scenarios and `/rerank`, over HTTP."""

import json

import pytest

from ctxrec.client import Client
from tests.service.shop import (
    BOOKS,
    CAMPING,
    KNN,
    START,
    create_events,
    create_shop_events,
    get_item_ids,
    get_json,
    get_recommendations,
    get_recommended_ids,
    post_events,
    put_items,
)
from tests.support.processes import run_sql

CATALOGUE = [
    {"item_id": id_, "categories": [category], "attributes": {"price": index, "series": index // 2}}
    for category, item_ids in (("camping", CAMPING), ("books", BOOKS))
    for index, id_ in enumerate(item_ids)
]
PIN = {"item_id": "book-7", "position": 2}


@pytest.fixture(scope="module")
def shop(shop):
    put_items(shop, CATALOGUE)
    return shop


def test_scenario_is_stored_applied_at_once_and_deleted(shop):
    definition = {"n": 3, "pins": [PIN | {"until": "2199-01-01"}]}
    stored = get_json(shop.put("/scenarios/home", json=definition))
    assert stored == {"name": "home", "kind": "personalized", **definition}
    assert get_json(shop.put("/scenarios/home", json=stored)) == stored
    assert get_json(shop.get("/scenarios/home")) == stored
    listed = get_json(shop.get("/scenarios"))["scenarios"]
    assert stored in listed
    assert {"name": "similar", "kind": "similar", "built_in": True} in listed

    response = get_json(shop.get("/recommendations?scenario=home&user_id=camper-1"))
    assert (response["scenario"], get_item_ids(response)) == ("home", ["stove", "book-7", "mat"])
    get_json(shop.put("/scenarios/home", json={"n": 2}))
    response = get_recommendations(shop, scenario="home", user_id="camper-1")
    assert get_item_ids(response) == ["stove", "mat"]

    assert shop.delete("/scenarios/home").status_code == 204
    for response in (shop.get("/recommendations?scenario=home"), shop.delete("/scenarios/home")):
        assert response.status_code == 404
        assert "no scenario 'home'" in response.text


def test_scenarios_belong_to_one_dataset(shop, api):
    get_json(shop.put("/scenarios/private", json={}))
    assert api.get("/recommendations?scenario=private").status_code == 404


def test_request_narrows_filters_and_overrides_other_fields(shop):
    definition = {"categories": ["books"], "where": {"price": {"min": 2}}, "n": 3, "pins": [PIN]}
    get_json(shop.put("/scenarios/books", json=definition))

    def get_ids(**fields):
        return get_recommended_ids(shop, scenario="books", **fields)

    assert get_ids() == get_ids(pins=None) == ["book-2", "book-7", "book-3"]
    assert get_ids(categories=["camping"]) == []
    assert get_ids(where={"price": {"max": 3}}) == ["book-2", "book-3"]
    assert get_ids(n=10, pins=[]) == BOOKS[2:]


def test_pages_batch_export_and_why_not_agree_with_the_scenario(shop, wait_for_job):
    definition = {
        "pins": [PIN | {"position": 3}],
        "max_per_attribute": {"series": 2},
        "diversity": 0.6,
    }
    get_json(shop.put("/scenarios/rules", json=definition))
    request = {"scenario": "rules", "user_id": "reader-1"}
    expected = get_recommended_ids(shop, **request)
    assert expected[2] == "book-7"

    paged, cursor = [], None
    while not paged or cursor:
        page = get_recommendations(shop, **request, n=2, cursor=cursor)
        paged, cursor = paged + get_item_ids(page), page["next_cursor"]
    _, batched = get_json(shop.post("/recommendations/batch", json=[{}, request]))
    job = wait_for_job(shop.post("/recommendations/exports", json={"scenario": "rules"}))
    lines = map(json.loads, shop.get(job["result"]["url"]).text.splitlines())
    exported = next(line for line in lines if line["user_id"] == "reader-1")
    assert paged == get_item_ids(batched) == get_item_ids(exported) == expected

    for item_id in CAMPING + BOOKS[1:]:
        result = get_json(
            shop.get("/recommendations/why-not", params=request | {"item_id": item_id})
        )
        assert (result["reason"], result["rank"]) == (
            ("recommended", expected.index(item_id) + 1)
            if item_id in expected
            else ("capped", None)
        )


@pytest.mark.parametrize("is_built", [False, True])
def test_every_kind_is_served_without_a_stored_scenario(api, wait_for_job, is_built):
    post_events(api, create_shop_events() + create_events("late", ["kite"], START + 86_400))
    put_items(api, [*CATALOGUE, {"item_id": "unsold"}])
    put_items(api, [{"item_id": "launch"}])
    if is_built:
        wait_for_job(api.put("/models/default", json=KNN))
    requests = [
        {"scenario": kind, "user_id": "camper-2", "n": 2}
        for kind in ("new_items", "buy_again", "trending", "personalized")
    ]
    responses = get_json(api.post("/recommendations/batch", json=requests))
    new_ids, buy_again_ids, trending_ids, _ = map(get_item_ids, responses)
    assert (new_ids, set(buy_again_ids)) == (["launch", "kite"], {"tent", "stove"})
    assert trending_ids[0] == "kite"
    cart = {"item_ids": ["tent", "stove"], "scenario": "bought_together"}
    assert get_item_ids(get_json(api.post("/similar", json=cart)), "model") == ["mat", "lamp"]


def test_built_in_scenario_can_be_customized_and_restored(shop):
    route = "/similar?item_id=tent&scenario=similar"
    assert get_json(shop.put("/scenarios/similar", json={"n": 2}))["kind"] == "similar"
    assert get_item_ids(get_json(shop.get(route))) == ["stove", "mat"]
    why_not = "/recommendations/why-not?scenario=similar&similar_to=tent&item_id=lamp"
    assert get_json(shop.get(why_not))["reason"] == "ranked"
    assert shop.delete("/scenarios/similar").status_code == 204
    assert len(get_item_ids(get_json(shop.get(route)))) == 10
    assert shop.delete("/scenarios/similar").status_code == 409


def test_scenario_selects_its_model_and_prevents_its_deletion(shop, wait_for_job):
    wait_for_job(shop.put("/models/other", json=KNN))
    get_json(shop.put("/scenarios/with-model", json={"model": "other"}))
    assert get_recommendations(shop, scenario="with-model")["model"] == "other"
    assert get_recommendations(shop, scenario="with-model", model="default")["model"] == "default"
    assert "'with-model' uses the model" in shop.delete("/models/other").text
    shop.delete("/scenarios/with-model").raise_for_status()
    assert shop.delete("/models/other").status_code == 204


CONFLICTING_PINS = {"pins": [PIN, PIN | {"item_id": "mat"}]}


@pytest.mark.parametrize(
    ("method", "route", "body", "status", "message"),
    [
        ("PUT", "/scenarios/bad", CONFLICTING_PINS, 422, "both have position 2"),
        ("POST", "/recommendations", CONFLICTING_PINS, 422, "both have position 2"),
        ("POST", "/recommendations/exports", CONFLICTING_PINS, 422, "both have position 2"),
        ("PUT", "/scenarios/bad", {"kind": "best"}, 422, "personalized"),
        ("PUT", "/scenarios/bad", {"user_id": "u1"}, 422, "user_id"),
        ("PUT", "/scenarios/bad", {"model": "nope"}, 422, "no model 'nope'"),
        ("PUT", "/scenarios/bad", {"where": {"sku": ["x" * 300] * 1_000}}, 422, "262,144 bytes"),
        ("PUT", "/scenarios/similar", {"kind": "personalized"}, 422, "must keep its kind"),
        ("POST", "/recommendations", {"kind": "similar"}, 422, "kind"),
        ("POST", "/recommendations", {"scenario": "similar"}, 422, "which /similar serves"),
        (
            "POST",
            "/similar",
            {"item_ids": ["a"], "scenario": "personalized"},
            422,
            "/recommendations",
        ),
        ("POST", "/rerank", {"item_ids": ["a"], "scenario": "similar"}, 422, "/similar"),
        (
            "POST",
            "/recommendations/batch",
            [{}, {"scenario": "similar"}],
            422,
            "request 1: scenario",
        ),
        ("POST", "/recommendations/batch", [{"scenario": "bad"}], 404, "no scenario 'bad'"),
        ("POST", "/recommendations/exports", {"scenario": "similar"}, 422, "/similar"),
        ("POST", "/recommendations/exports", {"scenario": "bad"}, 404, "no scenario 'bad'"),
    ],
)
def test_invalid_request_error_names_the_cause(shop, method, route, body, status, message):
    response = shop.request(method, route, json=body)
    assert response.status_code == status
    assert message in response.text


def test_served_lists_are_counted_by_scenario_and_attributed(api, server_database_url):
    get_json(api.put("/scenarios/counted", json={}))
    list_id = get_recommendations(api, scenario="counted", user_id="u")["recommendation_id"]
    get_recommendations(api, user_id="u")
    post_events(api, [{"user_id": "u", "item_id": "a", "recommendation_id": list_id}])
    [result] = get_json(api.get("/experiments/results"))["results"]
    assert (result["lists"], result["clicks"]) == (2, 1)
    query = "SELECT lists FROM served_lists WHERE scenario = 'counted'"
    rows = run_sql(server_database_url, query)
    assert [tuple(row) for row in rows] == [(1,)]


def test_rerank_returns_each_id_once(shop, server):
    with Client(server.url, dataset=shop.dataset) as client:
        item_ids = ["book-1", "yeti", "lamp", "tent", "lamp", "book-0", "mat"]
        response = client.rerank(item_ids, "camper-2")
        assert get_item_ids(response) == ["mat", "yeti", "lamp", "tent", "book-1", "book-0"]
        assert (response["next_cursor"], response["fill_reason"]) == (None, None)
        assert client.rerank(item_ids)["fill_reason"] == "no_history"
        assert client.rerank([])["items"] == []

        client.put_scenario("search", {"boosts": [{"categories": ["books"], "factor": 2}]})
        assert get_item_ids(client.rerank(["mat", "book-1"], scenario="search"))[0] == "book-1"
        client.put_scenario("search", {"categories": ["books"]})
    response = shop.post("/rerank", json={"item_ids": ["mat"], "scenario": "search"})
    assert response.status_code == 422
    assert "sets categories" in response.text
