"""`POST /webhooks/segment`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.shop import list_events
from tests.support.exports import create_segment_messages, generate_orders, to_json_lines

PATH = "/webhooks/segment"


def create_track(message_id, item_id="a", **fields):
    return {
        "type": "track",
        "event": "Product Viewed",
        "messageId": message_id,
        "anonymousId": "visitor",
        "timestamp": "2024-03-15T19:30:00Z",
        "properties": {"product_id": item_id, "sku": f"sku-{item_id}"},
    } | fields


def deliver(api, body, **params):
    """Returns the receipt's fields that are not zero or empty."""
    response = api.post(PATH, json=body, params=params)
    assert response.status_code == 200, response.text
    return {name: value for name, value in response.json().items() if value}


def test_webhook_and_file_store_the_same_events(api, new_api, wait_for_job):
    orders = generate_orders(10)
    messages, line_count = create_segment_messages(orders), sum(len(o.skus) for o in orders)
    assert deliver(api, messages) == {"accepted": line_count, "skipped": 10}
    assert deliver(api, {"batch": messages}) == {"duplicates": line_count, "skipped": 10}
    other_api = new_api()
    wait_for_job(other_api.post("/imports", content=to_json_lines(messages)))
    assert list_events(api) == list_events(other_api)
    assert deliver(other_api, messages) == {"duplicates": line_count, "skipped": 10}


def test_redelivery_with_a_corrected_or_missing_time_is_a_duplicate(api):
    assert deliver(api, create_track("m1")) == {"accepted": 1}
    assert deliver(api, create_track("m1", timestamp="2024-03-15T19:30:02Z")) == {"duplicates": 1}
    assert deliver(api, create_track("m2", timestamp=None)) == {"accepted": 1}
    assert deliver(api, create_track("m2", timestamp=None)) == {"duplicates": 1}
    assert deliver(api, create_track(None, "b")) == {"accepted": 1}
    assert deliver(api, create_track(None, "b")) == {"duplicates": 1}


def test_identify_and_alias_merge_visitors(api):
    identify = {"type": "identify", "userId": "ann", "anonymousId": "visitor"}
    deliver(api, create_track("m1"))
    assert deliver(api, identify) == {"merged": 1, "skipped": 1}
    assert deliver(api, identify) == deliver(api, identify | {"userId": "bob"}) == {"skipped": 1}
    assert deliver(api, create_track("m1")) == {"duplicates": 1}
    deliver(api, [create_track("m2", "b"), create_track("m3", "c", userId="bob")])
    deliver(api, {"type": "alias", "previousId": "ann", "userId": "account-1"})
    deliver(api, create_track("m4", "d"))
    assert sorted(list_events(api, "item_id", "user_id")) == [
        ("a", "account-1"),
        ("b", "account-1"),
        ("c", "bob"),
        ("d", "account-1"),
    ]


@pytest.mark.parametrize("message_type", ["page", "screen", "group", "delete", "new"])
def test_other_messages_are_skipped(api, message_type):
    assert deliver(api, create_track("m1", type=message_type, userId="ann")) == {"skipped": 1}


def test_invalid_messages_are_reported_and_the_others_stored(api):
    messages = [
        create_track("m1", timestamp="soon"),
        create_track("m2"),
        7,
        create_track("m3", anonymousId=None),
        create_track("m4", "a\0"),
        create_track("m5", properties={"products": "[{"}),
    ]
    receipt = deliver(api, messages)
    assert (receipt["accepted"], receipt["rejected"]) == (1, 5)
    assert [problem["index"] for problem in receipt["problems"]] == [0, 2, 3, 4, 5]
    response = api.post(PATH, json=messages[0])
    assert (response.status_code, "'soon' is not a time" in response.text) == (422, True)
    assert api.post(PATH, json=[{"type": "page"}] * 10_001).status_code == 422
    assert api.post(PATH, json=messages[1], params={"dataset": "missing"}).status_code == 404


def test_context_and_item_column_are_options(api):
    context = {"ip": "203.0.113.9", "locale": "fr-FR", "device": {"type": "ios"}}
    deliver(api, create_track("m1", context=context))
    options = {"context": "context.locale,context.device.type,channel", "item_column": "sku"}
    deliver(api, create_track("m2", context=context, channel="mobile"), **options)
    assert list_events(api, "item_id", "context") == [
        ("a", {}),
        ("sku-a", {"locale": "fr-FR", "device.type": "ios", "channel": "mobile"}),
    ]


def test_concurrent_requests_get_their_own_receipts(api):
    def deliver_numbered(number):
        messages = [create_track(f"m{number}-{n}", f"i{number}") for n in range(number % 3 + 1)]
        return deliver(api, [*messages, *[{"type": "page"}] * number])

    with ThreadPoolExecutor(8) as executor:
        receipts = list(executor.map(deliver_numbered, range(1, 25)))
    assert receipts == [{"accepted": n % 3 + 1, "skipped": n} for n in range(1, 25)]
