"""A demo shop whose demand depends on the season, the hour, the device and user preferences."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TypedDict

from ctxrec.data.interactions import Interactions
from ctxrec.synthetic.shop_catalogue import BRANDS, DEPARTMENTS, Department

DAYS = 730
EVENT_ID_PREFIX = "generated-"
# Relative traffic in each hour of the day, UTC.
HOURLY_TRAFFIC = (2, 1, 1, 1, 1, 2, 4, 7, 7, 6, 6, 7, 8, 7, 6, 6, 7, 8, 10, 11, 12, 11, 8, 4)
# For each event type: (next event type, probability, delay in seconds).
FUNNEL_TRANSITIONS = {
    "view": ("add_to_cart", 0.2, 20),
    "add_to_cart": ("purchase", 0.5, 15),
    "purchase": ("return", 0.06, 6 * 86_400),
}


class ShopItem(TypedDict):
    item_id: str
    title: str
    categories: list[str]
    attributes: dict[str, str | float | bool]


class ShopEvent(TypedDict):
    user_id: str
    item_id: str
    timestamp: int
    event_type: str
    context: dict[str, str]
    event_id: str


@dataclass(frozen=True)
class Shop:
    """Items and events in the HTTP API's format. The events are in order of time."""

    items: list[ShopItem]
    events: list[ShopEvent]

    def to_interactions(self) -> Interactions:
        return Interactions.from_arrays(
            [event["user_id"] for event in self.events],
            [event["item_id"] for event in self.events],
            [event["timestamp"] for event in self.events],
            event_types=[event["event_type"] for event in self.events],
            context={"device": [event["context"]["device"] for event in self.events]},
        )


def generate_shop(users: int = 4000, *, end: datetime | None = None, seed: int = 0) -> Shop:
    """Returns 240 items, and about 16 events per user over the two years before `end` or now."""
    end = (end or datetime.now(UTC)).astimezone(UTC)
    rng = random.Random(seed)
    events = [
        event
        for number in range(1, users + 1)
        for event in _Customer(f"u{number}", rng).generate_events(end)
        if event["timestamp"] <= end.timestamp()
    ]
    events.sort(key=lambda event: event["timestamp"])
    for number, event in enumerate(events):
        event["event_id"] = f"{EVENT_ID_PREFIX}{number}"
    return Shop(list(generate_items()), events)


def generate_items() -> Iterator[ShopItem]:
    for department in DEPARTMENTS:
        for product, price in department.products.items():
            for brand, markup in BRANDS.items():
                yield {
                    "item_id": _format_item_id(product, brand),
                    "title": f"{brand} {product}",
                    "categories": [department.name],
                    "attributes": {
                        "brand": brand,
                        "price": round(price * markup),
                        "generated": True,
                    },
                }


def _format_item_id(product: str, brand: str) -> str:
    return f"{product}-{brand}".lower().replace(" ", "-").replace("'", "")


class _Customer:
    def __init__(self, user_id: str, rng: random.Random) -> None:
        self._user_id = user_id
        self._rng = rng
        self._interests = [0.05 + rng.gammavariate(0.5, 1) for _ in DEPARTMENTS]
        self._brand_weights = [rng.gammavariate(0.6, size) + 0.05 for size in (4, 3, 2, 1)]
        self._mobile_probability = rng.betavariate(2, 2)

    def generate_events(self, end: datetime) -> Iterator[ShopEvent]:
        midnight = end.replace(hour=0, minute=0, second=0, microsecond=0)
        for _ in range(math.ceil(self._rng.lognormvariate(1, 0.8))):
            hour = self._rng.choices(range(24), HOURLY_TRAFFIC)[0] + self._rng.random()
            yield from self._generate_session(
                midnight + timedelta(-self._rng.randrange(DAYS), hour * 3600)
            )

    def _generate_session(self, start: datetime) -> Iterator[ShopEvent]:
        """Yields a session in one department, mostly following the order of its products."""
        rng = self._rng
        device = "mobile" if rng.random() < self._mobile_probability else "desktop"
        department_weights = [
            interest * _compute_demand(department, start, device)
            for interest, department in zip(self._interests, DEPARTMENTS, strict=True)
        ]
        products = list(rng.choices(DEPARTMENTS, department_weights)[0].products)
        position = 0 if rng.random() < 0.5 else rng.randrange(len(products))
        timestamp = int(start.timestamp())
        while True:
            brand = rng.choices(list(BRANDS), self._brand_weights)[0]
            yield from self._generate_funnel(
                _format_item_id(products[position], brand), timestamp, device
            )
            if rng.random() < 0.3:
                return
            position = (position + rng.choices((1, 0, 2, 3), (7, 1, 1, 1))[0]) % len(products)
            timestamp += rng.randrange(40, 300)

    def _generate_funnel(self, item_id: str, timestamp: int, device: str) -> Iterator[ShopEvent]:
        event_type = "view"
        while True:
            yield {
                "user_id": self._user_id,
                "item_id": item_id,
                "timestamp": timestamp,
                "event_type": event_type,
                "context": {"device": device},
                "event_id": "",
            }
            event_type, probability, delay = FUNNEL_TRANSITIONS.get(event_type, ("", 0, 0))
            if self._rng.random() >= probability:
                return
            timestamp += delay


def _compute_demand(department: Department, time: datetime, device: str) -> float:
    """Returns the multiplier of the department's demand at `time` on `device`."""
    log_demand = 0.0
    if department.peak_month is not None:
        log_demand += 2.2 * math.cos(math.tau * (time.month - department.peak_month) / 12) - 0.7
    if department.peak_hour is not None:
        log_demand += 1.8 * math.cos(math.tau * (time.hour - department.peak_hour) / 24) - 0.7
    if department.peaks_on_weekends and time.weekday() >= 5:
        log_demand += 0.7
    if department.peaks_on_mobile:
        log_demand += 0.6 if device == "mobile" else -0.6
    return math.exp(log_demand)
