"""The page script and the demo's storefront, in a browser at a second origin."""

from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from ctxrec.client import Client
from ctxrec.synthetic.shop import generate_shop
from ctxrec_service.server.demo import add_missing_scenarios, load_shop
from ctxrec_service.server.storefront.site import Storefront
from tests.support.polling import wait_until
from tests.support.processes import ServiceProcess


@pytest.fixture(scope="module")
def storefront():
    with Storefront(0, ["default"]) as site:
        yield site


@pytest.fixture(scope="module")
def client(storefront, new_database, tmp_path_factory):
    env = {"CTXREC_DATABASE_URL": new_database(), "CTXREC_DEMO_KEYS": storefront.dump_keys()}
    options = ["--port", "0", "--data-dir", tmp_path_factory.mktemp("storefront")]
    with ServiceProcess("serve", *options, env=env) as service, Client(service.url) as client:
        client.put_dataset(rebuild_after_seconds=None)
        load_shop(client, generate_shop(2_000, end=datetime(2026, 7, 1, tzinfo=UTC)))
        add_missing_scenarios(client)
        client.wait(client.put_model("default", {"algorithm": "auto"}))
        storefront.start(service.url, "default")
        yield client
        storefront.shutdown()


@pytest.fixture(scope="module")
def service_url(client):
    return client.url


@pytest.fixture
def page(browser, storefront):
    errors = []
    with browser.new_context(base_url=storefront.url) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto("/")
        yield page
    assert errors == []


def get_row(page, scenario):
    """Returns the department of each card in the row, once it has loaded."""
    pictures = page.locator(f"[data-scenario={scenario}] .picture")
    expect(pictures.first).to_be_visible()
    return pictures.all_text_contents()


def get_visitor_id(page):
    return page.evaluate("ctxrec.getVisitorId()")


def test_browsing_changes_rows_and_purchase_is_attributed(page, client):
    first_home = get_row(page, "home")
    visitor_id = get_visitor_id(page)
    department = next(name for name in ("office", "games", "cooking") if name not in first_home)
    page.get_by_role("link", name=department, exact=True).click()
    page.locator(".card").first.click()
    assert get_row(page, "product").count(department) >= 2

    page.locator("[data-scenario=product] .card").first.click()
    page.get_by_role("button", name="Add to cart").click()
    assert get_row(page, "cart").count(department) >= 2
    price = float(page.locator(".basket .price").text_content().lstrip("€").replace(",", ""))
    page.get_by_role("button", name="Buy").click()
    assert get_row(page, "home").count(department) >= 2
    assert get_visitor_id(page) == visitor_id

    def get_totals():
        outcomes = {
            outcome["scenario"]: outcome for outcome in client.online_results()["scenarios"]
        }
        return [(outcomes[n]["clicks"], outcomes[n]["revenue"]) for n in ("department", "product")]

    wait_until(lambda: get_totals() == [(1, 0), (1, price)])
    page.get_by_role("button", name="New visitor").click()
    wait_until(lambda: get_row(page, "home") == first_home)
    assert get_visitor_id(page) != visitor_id


def test_script_follows_login_and_replaces_merged_visitor(page, client):
    get_row(page, "home")
    visitor_id = get_visitor_id(page)
    client.merge_users(visitor_id, "zoë")
    page.evaluate("token => ctxrec.setUserToken(token)", client.create_user_token("zoë")["token"])
    page.evaluate("ctxrec.track('like', 'as-user')")
    page.evaluate("ctxrec.setUserToken(null); ctxrec.track('like', 'as-visitor')")

    def list_likes(user_id):
        return [e["item_id"] for e in client.events(user_id) if e["event_type"] == "like"]

    assert (list_likes("zoë"), list_likes(get_visitor_id(page))) == (["as-user"], ["as-visitor"])
    assert page.evaluate("ctxrec.recommend({explain: true}).catch(error => error.status)") == 403


def test_impression_is_reported_once_and_only_when_visible(page):
    item_ids = []
    page.goto("/?page=cart")
    page.on(
        "request",
        lambda request: (
            request.url.endswith("/interactions")
            and item_ids.extend(event["item_id"] for event in request.post_data_json)
        ),
    )
    page.evaluate("""() => {
        for (const [id, top] of [["near", 0], ["near", 20], ["far", 5000]]) {
            const element = document.body.appendChild(document.createElement("div"));
            element.style.cssText = `position: absolute; top: ${top}px; width: 9px; height: 9px`;
            ctxrec.observe(element, {recommendation_id: "r"}, id);
        }
    }""")
    wait_until(lambda: page.wait_for_timeout(20) or "near" in item_ids)
    assert "far" not in item_ids
    page.evaluate("scrollTo(0, 5000)")
    wait_until(lambda: page.wait_for_timeout(20) or "far" in item_ids)
    assert item_ids.count("near") == 1
