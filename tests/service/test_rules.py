"""Every request rule applies on every endpoint that ranks items."""

import json

import pytest

from ctxrec.client import types as client_types
from ctxrec.ranking.filters import Filters
from ctxrec_service.recommendations.schemas import ListOptions
from tests.service.shop import (
    BOOKS,
    CAMPING,
    START,
    create_shop_events,
    get_item_ids,
    get_json,
    get_recommendations,
    post_events,
    put_items,
    seed_dataset,
)

ALL_ITEMS = CAMPING + BOOKS
NEXT_DAY = START + 86_400
CATALOGUE = [
    {
        "item_id": "stove",
        "categories": ["camping"],
        "attributes": {"price": 40, "fuel": "gas", "range": "A"},
    },
    {"item_id": "mat", "categories": ["camping"], "available": False},
    {
        "item_id": "lamp",
        "categories": ["camping", "home"],
        "attributes": {"price": 15, "range": "A"},
    },
    {"item_id": "book-0", "categories": ["books"], "available_from": NEXT_DAY},
    {"item_id": "book-1", "categories": ["books"], "available_until": NEXT_DAY},
    {"item_id": "book-2", "categories": ["books"], "attributes": {"price": 15.0}},
    {"item_id": "book-7", "categories": ["books", "home"], "attributes": {"fuel": ["wood", "gas"]}},
]
# In every variant, the user has seen the tent or it is otherwise excluded.
REQUEST_VARIANTS = {
    "model": ("built", "/recommendations", {"user_id": "camper-1"}),
    "fill": ("built", "/recommendations", {"user_id": "stranger", "exclude": ["tent"]}),
    "anonymous": ("built", "/recommendations", {"history": [{"item_id": "tent"}]}),
    "candidates": ("built", "/recommendations", {"user_id": "camper-1", "candidates": ALL_ITEMS}),
    "similar": ("built", "/similar", {"item_ids": ["tent"]}),
    "batch": ("built", "/recommendations/batch", {"user_id": "camper-1"}),
    "unbuilt": ("unbuilt", "/recommendations", {"user_id": "camper-1"}),
}


@pytest.fixture(scope="module")
def shops(new_api, wait_for_job):
    shops = {"built": seed_dataset(new_api(), wait_for_job), "unbuilt": new_api()}
    post_events(shops["unbuilt"], create_shop_events())
    for shop in shops.values():
        put_items(shop, CATALOGUE)
        impression_pairs = [("camper-1", "stove"), ("stranger", "tent")]
        impressions = [
            {"user_id": u, "item_id": i, "event_type": "impression"} for u, i in impression_pairs
        ]
        post_events(shop, impressions)
    return shops


@pytest.fixture(params=REQUEST_VARIANTS)
def recommend_ids(request, shops):
    shop, route, base_body = REQUEST_VARIANTS[request.param]

    def get_ids(exclude=(), **fields):
        body = {
            "n": 50,
            **base_body,
            **fields,
            "exclude": [*base_body.get("exclude", []), *exclude],
        }
        if route.endswith("batch"):
            return get_item_ids(get_json(shops[shop].post(route, json=[body]))[0])
        return get_item_ids(get_json(shops[shop].post(route, json=body)))

    return get_ids


def test_availability_depends_on_at(recommend_ids):
    always_available = set(ALL_ITEMS) - {"tent", "mat", "book-0", "book-1"}
    assert set(recommend_ids(at=NEXT_DAY - 1)) == always_available | {"book-1"}
    assert set(recommend_ids(at=NEXT_DAY)) == set(recommend_ids()) == always_available | {"book-0"}


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"categories": ["home", "toys"]}, {"lamp", "book-7"}),
        ({"categories": ["toys"]}, set()),
        ({"where": {"price": 15}}, {"lamp", "book-2"}),
        ({"where": {"fuel": ["gas", "coal"]}}, {"stove", "book-7"}),
        ({"where": {"price": {"min": 15.5, "max": 40}}}, {"stove"}),
        ({"where": {"fuel": {"not": "gas"}}}, {"lamp", "book-0", "book-2"}),
        ({"where": {"price": 15}, "categories": ["books"]}, {"book-2"}),
    ],
)
def test_filters_apply_before_top_n(recommend_ids, filters, expected):
    assert set(recommend_ids(**filters)) == expected
    assert set(recommend_ids(**filters, n=max(1, len(expected)))) == expected


@pytest.mark.parametrize("algorithm", ["item_knn", "auto"])
def test_repeats_depend_on_event_type(api, wait_for_job, algorithm):
    repeats = {"view": True, "refill": {"after_days": 30}}
    seed_dataset(api, wait_for_job, {"algorithm": algorithm, "repeats": repeats})
    past_events = [("tent", "view"), ("stove", "view"), ("stove", "purchase"), ("lamp", "refill")]
    history = [
        {"item_id": item, "event_type": event_type, "timestamp": NEXT_DAY}
        for item, event_type in past_events
    ]
    post_events(api, [{**event, "user_id": "regular"} for event in history])
    for body in ({"user_id": "regular"}, {"history": history, "candidates": ALL_ITEMS}):
        for days, excluded in [(29, {"stove", "lamp"}), (31, {"stove"})]:
            response = get_recommendations(api, **body, n=50, at=NEXT_DAY + days * 86_400)
            assert set(get_item_ids(response)) == set(ALL_ITEMS) - excluded


def test_exclude_removes_items(recommend_ids):
    actual = set(recommend_ids()) - set(recommend_ids(exclude=["stove", "book-2"]))
    assert actual == {"stove", "book-2"}


def test_max_per_category_still_returns_n_items(recommend_ids):
    capped = recommend_ids(max_per_category=1, n=6)
    assert len(capped) == 6
    assert len({"stove", "lamp"} & set(capped)) == 1
    assert len({"book-0", "book-2", "book-7"} & set(capped)) == 1


def test_boost_changes_order(recommend_ids):
    assert recommend_ids(categories=["camping"]) == ["stove", "lamp"]
    boosts = [{"categories": ["home"], "factor": 100}]
    assert recommend_ids(categories=["camping"], boosts=boosts) == ["lamp", "stove"]


@pytest.mark.parametrize(
    ("item_id", "fields", "reason", "rank"),
    [
        ("stove", {}, "recommended", 1),
        ("lamp", {"n": 1}, "ranked", 2),
        ("tent", {}, "seen", None),
        ("mat", {}, "unavailable", None),
        ("stove", {"exclude": ["stove"]}, "excluded", None),
        ("stove", {"categories": ["books"]}, "filtered", None),
        ("yeti", {}, "unknown", None),
    ],
)
def test_why_not_returns_reason_and_rank(shops, item_id, fields, reason, rank):
    body = {"user_id": "camper-1", "item_id": item_id, **fields}
    response = get_json(shops["built"].post("/recommendations/why-not", json=body))
    assert (response["reason"], response["rank"]) == (reason, rank)
    assert get_json(shops["built"].get("/recommendations/why-not", params=body)) == response


def test_contributions_sum_to_score(shops):
    boosts = [{"categories": ["home"], "factor": 3}]
    response = get_recommendations(shops["built"], user_id="camper-2", explain=True, boosts=boosts)
    for item in response["items"]:
        expected = item["score"]
        assert sum(reason["contribution"] for reason in item["because"]) == pytest.approx(expected)
    assert {reason.get("item_id") for reason in response["items"][0]["because"]} >= {
        "tent",
        "stove",
    }


# A value per field of Filters. Each one removes or reorders the lamp in the lists below.
RULE_EXAMPLES = {
    "categories": ["books"],
    "where": {"price": 40},
    "boosts": [{"categories": ["home"], "factor": 100}],
    "max_per_category": 1,
    "max_per_attribute": {"range": 1},
    "pins": [{"item_id": "lamp", "position": 1}],
    "diversity": 1,
    "exploration": 1,
    "max_impressions": {"count": 1, "days": 7},
}
# A query string cannot express these.
NESTED_RULES = {"where", "boosts", "pins"}
GET_PARAMETERS = {
    "/recommendations": {"user_id": "camper-1"},
    "/similar": {"item_id": "tent", "user_id": "camper-1"},
    "/recommendations/why-not": {"user_id": "stranger", "item_id": "lamp"},
}
POST_BODIES = GET_PARAMETERS | {"/similar": {"item_ids": ["tent"], "user_id": "camper-1"}}


def get_ranking(response):
    """Returns the item ids of a list, or the reason and rank of a why-not response."""
    return get_item_ids(response) if "items" in response else (response["reason"], response["rank"])


@pytest.fixture(scope="module")
def rank_on_every_post_route(shops, wait_for_job):
    shop = shops["built"]

    def rank(**rules):
        responses = {
            route: get_json(shop.post(route, json=body | rules))
            for route, body in POST_BODIES.items()
        }
        batch = [{"user_id": "camper-1", **rules}]
        [responses["batch"]] = get_json(shop.post("/recommendations/batch", json=batch))
        job = wait_for_job(shop.post("/recommendations/exports", json=rules))
        lines = map(json.loads, shop.get(job["result"]["url"]).text.splitlines())
        responses["export"] = next(line for line in lines if line["user_id"] == "camper-1")
        return {route: get_ranking(response) for route, response in responses.items()}

    return rank


@pytest.fixture(scope="module")
def unfiltered_rankings(rank_on_every_post_route):
    return rank_on_every_post_route()


@pytest.mark.parametrize("rule", Filters.model_fields)
def test_rule_changes_result_of_every_post_route(
    rank_on_every_post_route, unfiltered_rankings, rule
):
    rankings = rank_on_every_post_route(**{rule: RULE_EXAMPLES[rule]})
    assert [route for route in rankings if rankings[route] == unfiltered_rankings[route]] == []
    assert rankings["batch"] == rankings["export"] == rankings["/recommendations"]


@pytest.mark.parametrize("route", GET_PARAMETERS)
@pytest.mark.parametrize("rule", Filters.model_fields)
def test_rule_changes_result_of_get_route_or_returns_422(shops, rule, route):
    shop, parameters, example = shops["built"], GET_PARAMETERS[route], RULE_EXAMPLES[rule]
    if rule in NESTED_RULES:
        response = shop.get(route, params=parameters | {rule: json.dumps(example)})
        assert response.status_code == 422
        assert rule in response.text
    else:
        fields = (
            {f"{rule}.{key}": example[key] for key in example}
            if isinstance(example, dict)
            else {rule: example}
        )
        ranking = get_ranking(get_json(shop.get(route, params=parameters | fields)))
        assert ranking != get_ranking(get_json(shop.get(route, params=parameters)))


def test_client_type_declares_every_list_option():
    assert client_types.ListOptions.__annotations__.keys() == ListOptions.model_fields.keys()
