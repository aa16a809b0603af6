"""The Scenarios page previews a draft, and saves it without losing a field."""

import pytest
from playwright.sync_api import expect

from tests.service.shop import CAMPING, get_json, seed_dataset

TITLE = '<img src=x onerror="throw 1"> & '


@pytest.fixture(scope="module")
def shop(new_api, wait_for_job):
    api = seed_dataset(new_api(), wait_for_job)
    get_json(api.put("/items", json=[{"item_id": id_, "title": TITLE + id_} for id_ in CAMPING]))
    return api


def test_draft_is_previewed_saved_and_deleted(page, shop):
    page.goto(f"/dashboard/scenarios?dataset={shop.dataset}")
    page.get_by_role("link", name="New scenario").click()
    preview = page.get_by_role("region", name="Preview")
    titles = preview.locator("li b")
    page.get_by_role("textbox", name="Name").fill("product")
    page.get_by_label("Length").fill("2")
    page.get_by_label("Kind").select_option("similar")
    preview.get_by_label("Item").fill("tent")
    preview.get_by_label("User").fill("")
    expect(titles).to_have_text([TITLE + "stove", TITLE + "mat"])

    page.get_by_label("Position of pin 1").fill("1")
    page.get_by_label("Item of pin 1").press_sequentially("lamp")
    expect(titles).to_have_text([TITLE + "lamp", TITLE + "stove"])
    page.get_by_label("Position of pin 2").fill("1")
    page.get_by_label("Item of pin 2").fill("mat")
    expect(preview).to_contain_text("both have position 1")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("form").get_by_role("alert")).to_contain_text("both have position 1")
    assert shop.get("/scenarios/product").status_code == 404

    page.get_by_label("Item of pin 2").fill("")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("link", name="product")).to_have_attribute("aria-current", "true")
    expect(preview.get_by_text("unsaved")).to_have_count(0)
    pins = [{"item_id": "lamp", "position": 1}]
    expected = {"name": "product", "kind": "similar", "n": 2, "pins": pins}
    assert get_json(shop.get("/scenarios/product")) == expected
    assert get_json(shop.get("/experiments/results"))["results"] == []

    page.get_by_role("button", name="Delete scenario").click()
    expect(page.get_by_role("link", name="product")).to_have_count(0)
    assert shop.get("/scenarios/product").status_code == 404


def test_saving_keeps_the_fields_that_were_not_edited(page, shop):
    definition = {
        "model": "default",
        "categories": ["Tents, poles & pegs", "</textarea>"],
        "where": {"price": {"not": {"max": 2.5}}},
        "boosts": [{"categories": ["é"], "factor": 2}],
        "max_per_category": 2,
        "max_per_attribute": {"a=b": 1, "brand": 3},
        "exclude_event_types": [],
        "diversity": 0.25,
        "pins": [{"item_id": "007", "position": 3, "from": "2030-01-01", "until": "2031-01-01"}],
    }
    stored = get_json(shop.put("/scenarios/full", json=definition))
    page.goto(f"/dashboard/scenarios?dataset={shop.dataset}&scenario=full")
    page.get_by_label("Length").fill("4")
    with page.expect_response("**/save-scenario?*"):
        page.get_by_role("button", name="Save").click()
    assert get_json(shop.get("/scenarios/full")) == stored | {"n": 4}
