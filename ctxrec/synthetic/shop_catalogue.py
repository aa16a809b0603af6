"""The demo shop's products, and each department's demand peaks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Department:
    name: str
    # The base price of each product, in typical order of purchase.
    products: dict[str, int]
    peak_month: int | None = None
    peak_hour: int | None = None
    peaks_on_weekends: bool = False
    peaks_on_mobile: bool = False


# Each brand's price multiplier. Every brand offers every product.
BRANDS = {"Alder": 0.7, "Brook": 1.0, "Cairn": 1.3, "Dune": 1.9}

DEPARTMENTS = (
    Department(
        "skiing",
        {"skis": 380, "ski boots": 240, "ski helmet": 90, "goggles": 60, "ski gloves": 35},
        peak_month=1,
        peaks_on_weekends=True,
    ),
    Department(
        "gardening",
        {"raised bed": 80, "compost": 9, "seed kit": 14, "watering can": 18, "secateurs": 22},
        peak_month=4,
        peaks_on_weekends=True,
    ),
    Department(
        "cycling",
        {"gravel bike": 900, "bike helmet": 55, "bike lock": 40, "bike lights": 28, "pump": 20},
        peak_month=5,
    ),
    Department(
        "camping",
        {"tent": 210, "sleeping bag": 95, "sleeping mat": 45, "camp stove": 50, "lantern": 25},
        peak_month=7,
    ),
    Department(
        "beach",
        {"swimsuit": 35, "beach towel": 20, "sun cream": 11, "parasol": 40, "snorkel": 26},
        peak_month=7,
        peak_hour=13,
        peaks_on_mobile=True,
    ),
    Department(
        "hiking",
        {"hiking boots": 130, "wool socks": 15, "rucksack": 85, "rain jacket": 120, "flask": 24},
        peak_month=10,
    ),
    Department(
        "gifts",
        {"fairy lights": 16, "candle set": 22, "chocolates": 14, "gift wrap": 5, "cards": 7},
        peak_month=12,
    ),
    Department(
        "coffee",
        {"espresso maker": 160, "grinder": 70, "coffee beans": 12, "milk jug": 14, "mug": 10},
        peak_hour=7,
        peaks_on_mobile=True,
    ),
    Department(
        "running",
        {"running shoes": 110, "running top": 30, "sports watch": 180, "gels": 12, "roller": 20},
        peak_hour=7,
        peaks_on_mobile=True,
    ),
    Department(
        "office",
        {"desk": 260, "office chair": 190, "monitor": 220, "keyboard": 65, "desk lamp": 38},
        peak_hour=11,
    ),
    Department(
        "cooking",
        {"chef's knife": 60, "chopping board": 25, "skillet": 45, "wok": 40, "spice rack": 30},
        peak_hour=18,
    ),
    Department(
        "games",
        {"board game": 38, "expansion": 24, "card game": 13, "jigsaw": 17, "dice set": 8},
        peak_hour=22,
        peaks_on_weekends=True,
    ),
)
