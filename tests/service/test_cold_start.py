"""New items and new users, over HTTP."""

from tests.service.shop import (
    create_events,
    get_item_ids,
    get_json,
    get_recommendations,
    get_recommended_ids,
    post_events,
    put_items,
)
from tests.support.polling import wait_until

THEMES = ["camping", "reading"]
ITEMS = [
    {"item_id": f"{theme}-{n}", "title": f"{theme} x{n}"} for theme in THEMES for n in range(15)
]
USERS = [{"user_id": f"u{n}", "attributes": {"club": THEMES[n % 2]}} for n in range(62)]


def seed_events(api, wait_for_job):
    """The last two of USERS have no events."""
    histories = [[f"{THEMES[n % 2]}-{(n + step) % 15}" for step in range(3)] for n in range(60)]
    post_events(api, [e for n, ids in enumerate(histories) for e in create_events(f"u{n}", ids)])
    wait_for_job(api.put("/models/default", json={"algorithm": "auto"}))


def test_new_item_is_ranked_by_the_next_request(api, wait_for_job):
    put_items(api, ITEMS)
    seed_events(api, wait_for_job)
    version = get_recommendations(api)["version"]
    new_items = [{"item_id": theme, "description": f"<b>{theme}</b>"} for theme in THEMES]
    put_items(api, new_items)
    for user_id, theme in zip(["u0", "u1"], THEMES, strict=True):
        response = get_recommendations(api, user_id=user_id, candidates=THEMES)
        assert (get_item_ids(response, "model")[0], response["version"]) == (theme, version)
        similar = get_json(api.get("/similar", params={"item_id": theme, "n": 5}))
        assert [id_.split("-")[0] for id_ in get_item_ids(similar, "model")] == [theme] * 5


def test_bulk_loads_after_a_build_cause_a_rebuild_that_learns_from_them(api, wait_for_job):
    seed_events(api, wait_for_job)
    put_items(api, ITEMS)
    get_json(api.put("/users", json=USERS))
    get_json(api.put(f"/datasets/{api.dataset}", json={"rebuild_after_seconds": 0}))
    wait_until(lambda: get_json(api.get("/models/default"))["summary"]["user_attributes"])
    assert get_json(api.get("/models/default"))["summary"]["content"] is not None

    def get_themes(user_id):
        response = get_recommendations(api, user_id=user_id, n=5)
        return {item_id.split("-")[0] for item_id in get_item_ids(response, "model")}

    wait_until(lambda: get_themes("u60") == {"camping"})
    assert get_themes("u61") == {"reading"}
    get_json(api.delete("/users", params={"user_id": "u61"}))
    assert get_themes("u61") == set()


def test_refit_after_an_erasure_keeps_the_content_model_and_user_segments(api, wait_for_job):
    put_items(api, ITEMS)
    get_json(api.put("/users", json=USERS))
    seed_events(api, wait_for_job)
    wait_for_job(api.delete("/users", params={"user_id": "u0"}))
    summary = get_json(api.get("/models/default"))["summary"]
    assert summary["user_attributes"] == ["club"]
    assert summary["content"] is not None


def test_embeddings_of_a_dataset_have_one_length(api, wait_for_job):
    def put_embeddings(**vectors):
        return api.put("/items", json=[{"item_id": k, "embedding": v} for k, v in vectors.items()])

    get_json(put_embeddings(a=[1, 0.5], b=[0, 1]))
    response = put_embeddings(c=[1, 2, 3])
    assert response.status_code == 422 and "3 for item 'c'" in response.text
    job = wait_for_job(api.post("/imports", content='item_id,embedding\nc,"[1,2,3]"\n'), "failed")
    assert "3 for item 'c'" in job["error"]
    response = get_json(api.get("/items"))
    assert [item["embedding"] for item in response["items"]] == [[1, 0.5], [0, 1]]
    assert get_recommended_ids(api) == ["a", "b"]
    get_json(put_embeddings(a=[1, 2, 3], b=None, c=[3, 2, 1]))
    assert get_recommended_ids(api) == ["a", "b", "c"]
