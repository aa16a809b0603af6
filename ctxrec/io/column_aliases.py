"""The column names recognized for each field, and name-based rules for other columns."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

ELEMENT_MARKER = "[]."
"""Separates a nested list from a key of its elements: `items[].sku`."""
ITEM_LIST_PATTERN = r"(line|order|cart)?[ _]?(items|products)|articles|basket|cart"

_ITEM_LIST = re.compile(rf"(^|\.)({ITEM_LIST_PATTERN})$", re.IGNORECASE)
_RECBOLE_TYPE = re.compile(r":(token|float)(_seq)?$", re.IGNORECASE)
# The prefix or suffix that Segment events and MongoDB exports add to a field name.
_FIELD_WRAPPER = re.compile(r"^properties\.|\.\$(oid|date)$")
_PREFIXED_KEY = re.compile(r"(?:context|attributes)\.(.+)", re.IGNORECASE | re.DOTALL)


def _split_words(text: str) -> list[str]:
    return text.split()


def _combine_words(nouns: str, suffixes: str) -> list[str]:
    return [noun + suffix for suffix in suffixes.split() for noun in nouns.split()]


_USER_NOUNS = (
    "user customer visitor client member account reviewer buyer shopper reader profile cust"
)
_ITEM_NOUNS = "item product movie article content book track song video business venue stock game "
_ITEM_NOUNS += "anime recipe course listing post news film variant artist"
_ID_SUFFIXES = "id key no number code uuid idx"
_ITEM_IDS = [
    *_combine_words(_ITEM_NOUNS, _ID_SUFFIXES),
    *_split_words("sku productsku itemsku lineitemsku variantsku asin parentasin isbn iid"),
]
_BARCODES = _split_words("ean upc gtin")

# Each field's normalized names, most likely first. Fields are assigned columns in this order.
EVENT_ALIASES = {
    "user_id": [
        *_combine_words(_USER_NOUNS, _ID_SUFFIXES),
        *_split_words(_USER_NOUNS),
        *_split_words("uid username userpseudoid distinctid anonymousid sessionid session"),
    ],
    "item_id": [
        *_ITEM_IDS,
        *_BARCODES,
        *_split_words(_ITEM_NOUNS),
        "productname",
        "itemname",
        "aid",
        "listedid",
    ],
    "anonymous_id": _split_words("""
        anonymousid userpseudoid anonid anonymoususerid cookieid guestid visitorid
    """),
    "timestamp": _split_words("""
        timestamp eventtimestamp eventtime datetime eventdatetime unixtimestamp unixtime
        timestampms timestamputc utctimestamp utctime ts epoch occurredat invoicedate
        orderdate purchasedate transactiondate eventdate unixreviewtime reviewtime reviewdate
        clicktimestamp purchasedat orderedat viewedat ratedat time date createdat created
        sentat
    """),
    "time_of_day": _split_words("time timeofday eventtime ordertime invoicetime transactiontime"),
    "event_type": _split_words("""
        eventtype feedbacktype interactiontype actiontype behaviortype behaviourtype eventname
        event action interaction behavior behaviour type
    """),
    "rating": _split_words("rating ratings userrating bookrating starrating stars overall score"),
    "event_id": ["eventid", "interactionid"],
    "recommendation_id": ["recommendationid"],
    "order_id": [
        *_combine_words(
            "order invoice transaction receipt purchase", "id no number nr ref reference"
        ),
        *_split_words("ordername ordercode invoice order basketid name"),
    ],
    "context": ["context"],
}
ITEM_ALIASES = {
    "item_id": [*_ITEM_IDS, "id", *_BARCODES, *_split_words(_ITEM_NOUNS)],
    "title": [
        "title",
        *_combine_words(_ITEM_NOUNS, "title name"),
        "prodname",
        "productdisplayname",
        "displayname",
        "name",
        "description",
    ],
    "description": _split_words("""
        description productdescription itemdescription longdescription bodyhtml body overview
        synopsis plot abstract summary shortdescription detaildesc productdesc itemdesc
    """),
    "embedding": ["embedding", "embeddings", "vector"],
    "categories": _split_words("""
        categories category genres genre productcategory itemcategory categoryname categoryl1
        class producttype producttypename productgroup productgroupname productcategoryname
        maincategory mastercategory articletype type
    """),
    "attributes": ["attributes"],
    "available": _split_words("available isavailable instock availability active isactive"),
    "hidden": ["ishidden", "hidden"],
    "available_from": ["availablefrom"],
    "available_until": ["availableuntil", "availableto"],
}
USER_ALIASES = {
    "user_id": [
        *_combine_words(_USER_NOUNS, _ID_SUFFIXES),
        *_split_words(f"id {_USER_NOUNS} uid username distinctid"),
    ],
    "attributes": ["attributes"],
}
# The user id of a file of events that has no other.
EMAIL_ALIASES = [
    *_combine_words("customer user buyer billing contact", "email"),
    *_split_words("email emailaddress"),
]
# Columns that describe a user. A file with one row per user and no item column needs one of them.
USER_ATTRIBUTE_NAMES = _split_words("""
    attributes labels age agegroup agerange gender sex country region city language locale segment
    plan tier membership subscription occupation interests
""")
# These never occur in a catalogue, so they imply events even if no user column is recognized.
ORDER_ALIASES = {
    *_combine_words("order invoice transaction", "id no number date"),
    "lineitemquantity",
}
_ALL_ALIASES = {
    name for names in (*EVENT_ALIASES.values(), *ITEM_ALIASES.values()) for name in names
}
_RESERVED_NAMES = _ALL_ALIASES - {"type", "class", "active", "body", "plot", "vector", "aid"}

_MAX_NAME_LENGTH = 300
_UNNAMED = re.compile(r"|index|unnamed\d*|column\d+|indexlevel\d+")
_CALENDAR_FIELD = re.compile(r"year|month|week|day|hour|minute|weekday|dayofweek")
_DATE_PART = re.compile(r"(?:date|event|order|invoice)?(year|month|day|hour|minute|second)")
_COUNT = re.compile(
    r"""(num|total).+|n|.*(count|cnt|weight|plays|listens|clicks|views|visits|times|freq|frequency
    |units|duration|seconds|minutes|playtime|watchtime|dwelltime)""",
    re.VERBOSE,
)
# Amounts, references, item properties, and personal data that many users can share.
_NOT_CONTEXT = re.compile(
    r"""(id|row|ip|name
    |(first|last|full|sur|customer|reviewer|billing|shipping|lineitem)name
    |review|summary|(review)?text|notes?|remarks?|impression|brand|category(id|code)|messageid
    |(invoice|order|(user)?session|transaction|basket|cart|receipt|import)(id|no|number)?
    |.*(quantity|qty|price|amount|total|revenue|cost|value|description|comment|title|email|phone
       |address|password|token|url|latitude|longitude|timestamp|date))""",
    re.VERBOSE,
)
_PERSONAL_DATA = re.compile(
    r"""(first|last|middle|given|family|full|sur|nick|display|user|customer|billing|shipping)?name
    |ip|ssn|dob|tel|notes?|comments?
    |.*(email|phone|mobilen|address|street|password|passport|token|secret|iban|cardn|birthda
       |dateofbirth|latitude|longitude).*""",
    re.VERBOSE,
)


def normalize_name(name: str) -> str:
    """Returns `userid` for `User-ID`, `userId`, `events[].user_id` and `user_id:token`."""
    return _normalize_short_name(name[:_MAX_NAME_LENGTH])


@lru_cache(maxsize=4_096)
def _normalize_short_name(name: str) -> str:
    if is_item_element_column(name) and name.lower().endswith(f"{ELEMENT_MARKER}id"):
        return "listedid"
    name = name.rpartition(ELEMENT_MARKER)[2]
    name = _RECBOLE_TYPE.sub("", unicodedata.normalize("NFKC", name).strip())
    name = _FIELD_WRAPPER.sub("", name)
    return re.sub(r"[\W_]+", "", re.sub(r"(?<=.)[(\[].*[)\]]$", "", name)).casefold()


def normalize_path(name: str) -> str:
    """Returns `billingemail` for `billing.email` and `Billing Email`: every part is kept."""
    return _normalize_short_path(name[:_MAX_NAME_LENGTH])


@lru_cache(maxsize=4_096)
def _normalize_short_path(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def is_item_element_column(column: str) -> bool:
    """Whether the column is a key of a list of items, such as `items[].brand`."""
    return bool(_ITEM_LIST.search(column.rpartition(ELEMENT_MARKER)[0]))


def count_known_names(names: Iterable[str], explicit_names: Iterable[str] = ()) -> int:
    """Returns the number of distinct `names` that are aliases or in `explicit_names`."""
    return len(
        {normalize_name(name) for name in names if len(name) < _MAX_NAME_LENGTH}
        & {*_ALL_ALIASES, *map(normalize_name, explicit_names)}
    )


def get_explicit_key(column: str) -> str | None:
    """Returns the key in a name like `context.device` or `attributes.size`, or None."""
    match = _PREFIXED_KEY.fullmatch(column)
    return match[1] if match else None


def get_column_key(column: str) -> str:
    """Returns the context key or attribute name under which `column` is stored."""
    name = _RECBOLE_TYPE.sub("", column.rpartition(ELEMENT_MARKER)[2])
    return get_explicit_key(column) or "_".join(name.lower().split())


def may_be_attribute(column: str) -> bool:
    return not _UNNAMED.fullmatch(normalize_name(column))


def is_personal_column(column: str) -> bool:
    """Whether the name implies values that identify a person, or credentials."""
    return bool(_PERSONAL_DATA.fullmatch(normalize_name(column)))


def may_be_context(column: str, has_times: bool) -> bool:
    """With `has_times`, calendar fields such as `weekday` are derived from the time instead."""
    name = normalize_name(column)
    if has_times and _CALENDAR_FIELD.fullmatch(name):
        return False
    return (
        may_be_attribute(column)
        and not is_item_element_column(column)
        and name not in _RESERVED_NAMES
        and not _NOT_CONTEXT.fullmatch(name)
    )


def is_count_column(column: str) -> bool:
    return bool(_COUNT.fullmatch(normalize_name(column)))


def get_date_part(column: str) -> str | None:
    """Returns `month` for `Month` or `date_month`; None if the column is not a date part."""
    match = _DATE_PART.fullmatch(normalize_name(column))
    return match[1] if match else None
