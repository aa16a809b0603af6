"""Form state during refreshes and outages, confirmation prompts, and the Swagger UI forms."""

import pytest
from playwright.sync_api import expect

from tests.browser.helpers import click_by_role, open_page
from tests.service.shop import KNN, get_json, seed_dataset


@pytest.fixture
def get_prompts(page):
    """Returns the confirm() prompts so far. Each is declined unless `window.accept` is set."""
    page.add_init_script(
        "window.prompts = []; window.confirm = (text) => prompts.push(text) && window.accept"
    )
    return lambda: page.evaluate("prompts")


def test_deploy_preserves_name_input_and_confirms_replacement(page, api, wait_for_job, get_prompts):
    seed_dataset(api, wait_for_job, {"algorithm": "popular"})
    wait_for_job(api.post("/evaluate", json={"models": [KNN], "grid": {"k": [1, 5]}}))
    page.goto(f"/dashboard/evaluations?dataset={api.dataset}")
    name_input = page.get_by_label("Deploy as")
    deploy_button = page.get_by_role("button", name="Deploy run 1")
    deploy_button.click()
    page.wait_for_function("() => prompts.length")
    assert "Replace the live model default (version 1)?" in get_prompts()[0]
    expect(page.locator("form[aria-busy]")).to_have_count(0)
    assert len(get_json(api.get("/jobs?kind=build"))["jobs"]) == 1

    name_input.fill("trial")
    page.get_by_role("link", name="MRR").click()
    expect(page.get_by_role("columnheader", name="MRR")).to_have_attribute(
        "aria-sort", "descending"
    )
    # A second refresh, which arrives while the field has the focus.
    name_input.press("Home")
    page.get_by_role("combobox", name="Metric").evaluate(
        "select => { select.value = 'ndcg'; select.form.requestSubmit() }"
    )
    expect(page.get_by_role("heading", name="NDCG vs.")).to_be_visible()
    page.keyboard.type("my-")
    expect(name_input).to_have_value("my-trial")
    deploy_button.click()
    expect(page.get_by_role("heading", name="my-trial")).to_contain_text("version 1 is live")
    assert get_json(api.get("/models/default"))["config"]["algorithm"] == "popular"

    page.get_by_role("button", name="New model").click()
    page.get_by_role("dialog").get_by_label("Name").first.fill("default")
    page.get_by_role("dialog").get_by_label("Preset").select_option(label="Item k-NN")
    page.evaluate("window.accept = true")
    page.get_by_role("button", name="Build", exact=True).click()
    expect(page.get_by_role("heading", name="default")).to_contain_text("version 2 is live")


def test_open_dialog_preserves_input_when_its_fields_refresh(page, api, wait_for_job):
    seed_dataset(api, wait_for_job)
    page.goto(f"/dashboard/models?dataset={api.dataset}")
    page.get_by_role("button", name="Split traffic").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("default").fill("70")
    wait_for_job(api.put("/models/challenger", json=KNN))
    expect(dialog.get_by_label("challenger")).to_be_visible()
    page.keyboard.type("5")
    expect(dialog.get_by_label("default")).to_have_value("705")


def test_explorer_keeps_input_while_responses_are_pending(page, api, wait_for_job):
    seed_dataset(api, wait_for_job)
    open_page(page, api, "/dashboard/explorer")
    page.route("**/dashboard/explorer?*", lambda _: None)  # no response arrives
    page.get_by_label("User id").fill("camper-2")
    for item_id in ("book-0", "book-1"):
        click_by_role(page.locator("#search-results"), f"Add {item_id}")
    page.unroute_all()
    search = page.get_by_label("Add to the history")
    search.fill("lampp")
    expect(page.locator("#search-results")).to_have_text("No item matches “lampp”.")
    expect(page.locator("#history li b")).to_have_text(["book-1", "book-0", "stove", "tent"])
    search.fill("lamp")
    click_by_role(page.locator("#search-results"), "Add lamp")
    click_by_role(page, "Remove book-0")
    expect(page.locator("#history li b")).to_have_text(["lamp", "book-1", "stove", "tent"])
    click_by_role(page, "Anonymous user")
    expect(page.locator("#history li")).to_have_count(0)
    click_by_role(page, "Next user")
    expect(page.locator("#history li").first).to_be_visible()
    expect(page.get_by_label("User id")).to_have_value("reader-8")

    open_page(page, api, "/dashboard/context")
    expect(page.locator("[data-refresh]")).to_have_count(0)
    page.route("**/dashboard/context?*", lambda _: None)
    for name in ("season", "scaled"):
        click_by_role(page, name, "link")
    assert page.url.endswith("factor=season&kind=scaled")


def test_outage_notice_disappears_when_the_service_recovers(page, api):
    page.clock.install()
    open_page(page, api, "/")
    click_by_role(page, "Settings")
    page.route("**/*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    click_by_role(page, "Save")
    notice = page.get_by_text("The service is unavailable")
    expect(notice).to_be_visible()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("Try again")
    page.unroute_all()
    page.clock.fast_forward(3_000)
    expect(notice).to_be_hidden()


def test_swagger_ui_sends_the_context_parameter(page, api):
    page.goto("/docs")
    operation = page.locator(".opblock-get", has=page.locator("[data-path='/recommendations']"))
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    operation.locator("[data-param-name=dataset] input").fill(api.dataset)
    context = operation.locator("[data-param-name=context] textarea")
    expect(context).to_have_value("{}")
    context.fill('{"device": "mobile"}')
    with page.expect_response(
        lambda response: "/recommendations?" in response.url
    ) as response_info:
        operation.get_by_role("button", name="Execute").click()
    assert response_info.value.json()["context"]["device"] == "mobile"
