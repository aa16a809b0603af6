"""The dashboard's main flows, on a dataset whose titles, user id and context contain HTML."""

import random
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser.helpers import click_by_role, get_chart_traces, open_page
from tests.service.shop import START, get_json

TITLE = "<img src=x onerror=\"throw 1\"><b>Tent</b> & 'co' %{y}"
DEVICE = '<a href="/elsewhere">phone</a>'
USER = '"><i>ann & bo</i>'
PAGES = [
    "/",
    *(
        f"/dashboard/{name}"
        for name in ("context", "evaluations", "explorer", "scenarios", "models")
    ),
]


def create_events():
    """Each user has one of two `device` values, and the two groups share no items."""
    rng = random.Random(0)
    return [
        {
            "user_id": f"u{user}" if user else USER,
            "item_id": f"item-{rng.randrange(15) + 15 * (user % 2)}",
            "timestamp": START + rng.randrange(300 * 86_400),
            "context": {"device": "007" if user % 2 else DEVICE},
        }
        for user in range(150)
        for _ in range(6)
    ]


@pytest.fixture(scope="module")
def shop_api(new_api, wait_for_job):
    api = new_api()
    get_json(api.post("/interactions", json=create_events()))
    get_json(
        api.put(
            "/items", json=[{"item_id": f"item-{n}", "title": f"{TITLE} {n}."} for n in range(30)]
        )
    )
    by_device = {"algorithm": "item_knn", "segmentation": {"factor": "device"}}
    jobs = [
        api.put("/models/default", json={"algorithm": "auto"}),
        api.put("/models/by-device", json=by_device),
        api.post("/evaluate", json={"models": [by_device], "factors": ["device"]}),
    ]
    for job in jobs:
        wait_for_job(job)
    return api


def get_selected_report(page, api):
    job_id = page.locator("#evaluation").input_value()
    return get_json(api.get(f"/evaluate/{job_id}"))["result"]


def test_context_labels_are_escaped_in_chart_and_svg_export(page, shop_api):
    open_page(page, shop_api, "/dashboard/context")
    click_by_role(page, "device", "link")
    expect(page.get_by_role("heading", name="Similarity by device")).to_be_visible()
    expect(page.locator("#similarity .xtick")).to_have_count(2)
    assert sorted(page.locator("#similarity .xtick").all_text_contents()) == ["007", DEVICE]
    expect(page.get_by_text(TITLE).first).to_be_visible()
    with page.expect_download() as download:
        click_by_role(page, "Save Similarity by device as SVG")
    svg = Path(download.value.path()).read_text()
    assert "phone" in svg
    assert ">Similarity by device<" in svg
    assert shop_api.dataset in svg
    assert not re.search("<a[ >]", svg)
    with page.expect_download() as download:
        click_by_role(page, "Save Similarity by device as PNG")
    assert Path(download.value.path()).read_bytes().startswith(b"\x89PNG")


def test_explorer_matches_api_and_records_no_impressions(page, shop_api):
    initial_results = get_json(shop_api.get("/experiments/results"))
    open_page(page, shop_api, "/dashboard/explorer", "day=2025-12-24&hour=17")
    page.get_by_label("User id").fill(USER)
    page.keyboard.press("Enter")
    page.get_by_role("slider", name="Hour").press("ArrowRight")
    page.get_by_role("slider", name="Timeline").press("ArrowLeft")
    page.get_by_role("combobox", name="device").select_option(DEVICE)
    page.get_by_label("Add to the history").fill("%{y} 29")
    expect(page.locator("#search-results li")).to_have_count(1)
    click_by_role(page.locator("#search-results"), f"Add {TITLE} 29.")
    expect(page.locator("#history")).to_contain_text("added manually")
    assert get_json(shop_api.get("/experiments/results")) == initial_results

    page.reload()
    request = {"user_id": USER, "at": "2025-12-23T18:59:59", "context": {"device": DEVICE}}
    request["history"] = [{"item_id": "item-29"}]
    for list_number, model in enumerate(["default", "by-device"], 1):
        response = shop_api.post("/recommendations", json={**request, "model": model})
        items = get_json(response)["items"]
        list_region = page.get_by_role("region", name=f"List {list_number}")
        expect(list_region.locator("li b")).to_have_text([item["title"] for item in items])
    expect(list_region).to_contain_text(f"similar to {TITLE}")


def test_sweep_can_be_started_sorted_deployed_and_rolled_back(page, shop_api):
    open_page(page, shop_api, "/dashboard/evaluations")
    report = get_selected_report(page, shop_api)
    change = f"{report['verdicts'][0]['gain']['relative']:+.1%}".replace("-", "\N{MINUS SIGN}")
    expect(page.locator(".verdicts li", has_text="device").locator("span").last).to_contain_text(
        change
    )
    click_by_role(page, "New evaluation")
    page.get_by_label("Time decay sweep").check()
    page.get_by_label("Half-lives, in days").fill("1, soon")
    click_by_role(page, "Start")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(
        "'soon' is not a number"
    )
    page.get_by_label("Half-lives, in days").fill("30, 1, 7")
    click_by_role(page, "Start")

    expect(page.get_by_role("heading", name="Recall vs. decay.half_life_days")).to_be_visible()
    page.get_by_role("combobox", name="Metric").select_option("ndcg")
    expect(page.get_by_role("heading", name="NDCG vs.")).to_be_visible()
    runs = get_selected_report(page, shop_api)["runs"]
    series, baseline = get_chart_traces(page, "runs")
    assert series["x"] == [1, 7, 30]
    assert series["y"] == [runs[index]["metrics"]["ndcg"] for index in (1, 2, 0)]
    assert baseline["y"] == [runs[0]["gain"]["metrics"]["ndcg"]] * 3
    front = get_chart_traces(page, "recall-and-coverage")[1]
    assert set(front["text"]) == {run["number"] for run in runs if run["pareto"]}

    for order, sign in (("descending", -1), ("ascending", 1)):
        page.get_by_role("link", name="MRR").press("Enter")
        expect(page.get_by_role("columnheader", name="MRR")).to_have_attribute("aria-sort", order)
        expect(page.get_by_role("link", name="MRR")).to_be_focused()
        ranked = sorted(runs, key=lambda run: sign * run["metrics"]["mrr"])
        expect(page.locator("tbody th .muted")).to_have_text([f"{r['number']}." for r in ranked])

    page.get_by_role("link", name="Popularity bias").click()
    ranked = sorted(runs, key=lambda run: run["metrics"]["popularity_bias"])
    expect(page.get_by_role("columnheader", name="bias")).to_have_attribute(
        "aria-sort", "ascending"
    )
    expect(page.locator("tbody th .muted")).to_have_text([f"{r['number']}." for r in ranked])

    for version, number in enumerate((3, 2), 1):
        open_page(page, shop_api, "/dashboard/evaluations")
        page.get_by_label("Deploy as").fill("decayed")
        click_by_role(page, f"Deploy run {number}")
        expect(page.get_by_text(f"version {version} is live")).to_be_visible()
        assert get_json(shop_api.get("/models/decayed"))["config"] == runs[number - 1]["config"]
    click_by_role(page, "Roll back to version 1")
    expect(page.get_by_text("pinned", exact=True)).to_be_visible()
    assert get_json(shop_api.get("/models/decayed"))["config"] == runs[2]["config"]


def test_auto_feature_ablation_is_displayed(page, shop_api):
    open_page(page, shop_api, "/dashboard/models")
    summary = get_json(shop_api.get("/models/default"))["summary"]
    expect(page.locator("#training-summary")).to_contain_text(summary["plain"][0])
    entries = summary["signals"] + summary["factors"]
    assert "device" in [entry["name"] for entry in entries]
    gains = [f"{entry['gain']:+.1%}".replace("-", "\N{MINUS SIGN}") for entry in entries]
    expect(page.locator("#training-summary li")).to_contain_text(gains)
    expect(page.locator("#training-summary .insignificant")).to_have_count(
        sum(not entry["certain"] for entry in entries)
    )


def test_online_results_and_failed_jobs_are_displayed(page, shop_api, wait_for_job):
    open_page(page, shop_api, "/dashboard/models")
    click_by_role(page, "Split traffic")
    page.get_by_role("dialog").get_by_label("by-device").fill("1")
    click_by_role(page, "Start the split")
    expect(page.locator("#online-results")).to_contain_text("by-device 100%")
    response = get_json(shop_api.get("/recommendations?user_id=u1"))
    click = {
        "user_id": "u1",
        "item_id": "item-20",
        "recommendation_id": response["recommendation_id"],
    }
    get_json(shop_api.post("/interactions", json=click))
    failed_job = wait_for_job(shop_api.post("/imports", content="<i>a</i>,b\n1,2\n"), "failed")

    click_by_role(page, "failed", "link")
    expect(page.locator("#jobs tbody tr")).to_have_count(1)
    expect(page.locator("#jobs")).to_contain_text(failed_job["error"].partition("`")[0])
    expect(page.locator("#jobs")).to_contain_text("with the option Column names")
    expect(page.get_by_role("row", name="by-device split")).to_contain_text("100%")
    click_by_role(page, "End the split")
    expect(page.get_by_role("button", name="End the split")).to_have_count(0)
    assert get_json(shop_api.get("/experiments/split"))["shares"] == {}


@pytest.mark.parametrize("path", PAGES)
def test_page_fits_mobile_viewport_and_escapes_user_html(page, shop_api, path):
    page.set_viewport_size({"width": 360, "height": 700})
    open_page(page, shop_api, path, "factor=device")
    expect(page.locator("[data-figure]:empty, [data-refresh='0']")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    is_cut_off = "elements => elements.some((each) => each.scrollWidth > each.clientWidth)"
    assert not page.locator(".table-scroll, .reason").evaluate_all(is_cut_off)
    assert page.locator("img[src=x], a[href='/elsewhere'], [onerror]").count() == 0
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("main")).to_be_focused()
