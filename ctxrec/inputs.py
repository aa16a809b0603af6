"""Accepts a file or a data frame wherever the public API takes a log, items or users."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ctxrec.data.catalogue import Item
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log, PartitionedLog
from ctxrec.data.settings import LogSettings
from ctxrec.data.statistics import compute_statistics
from ctxrec.data.strings import to_string
from ctxrec.data.times import parse_time
from ctxrec.data.users import User, UserAttributes
from ctxrec.errors import InputError
from ctxrec.ranking.catalogue_index import Catalogue
from ctxrec.schema import parse_as


def describe(log: Any) -> dict[str, Any]:
    """Returns the size, density, time span, traffic by context and popularity of a log.

    Args:
        log: The result of `read` or `scan`, or a file or data frame that `read` takes.

    Raises:
        InputError: `log` cannot be read.
    """
    return compute_statistics(to_log(log))


def to_interactions(source: Any, settings: LogSettings | None = None) -> Interactions:
    """Like `to_log`, but loads a partitioned log into memory."""
    return to_log(source, settings).gather()


def to_log(source: Any, settings: LogSettings | None = None) -> Log:
    """Returns `source` if it is a log; otherwise reads it with `settings`."""
    if isinstance(source, Interactions | PartitionedLog):
        return source
    # The readers are slow to import, and not needed for serving.
    from ctxrec.io.read import read

    return read(source, settings=settings)


def to_history_events(source: Any, settings: LogSettings) -> list[Any]:
    """Returns the events or item ids of a data frame, column dict, iterable or single value."""
    is_column_dict = isinstance(source, Mapping) and all(
        hasattr(column, "__len__") and not isinstance(column, str | Mapping)
        for column in source.values()
    )
    if is_column_dict or hasattr(source, "columns"):
        from ctxrec.io.read import read_history

        return read_history(source, settings.timezone)
    return [source] if isinstance(source, str | Mapping) else list(source)


def to_catalogue(source: Any, settings: LogSettings) -> Catalogue:
    """Returns the catalogue of a file, a data frame, or dicts or `Item` objects.

    Raises InputError if `source` cannot be read, or an entry is invalid.
    """
    if isinstance(source, Catalogue):
        return source
    if isinstance(source, Mapping) and all(isinstance(row, Mapping) for row in source.values()):
        source = [{"item_id": item_id, **row} for item_id, row in source.items()]
    if isinstance(source, str | os.PathLike | Mapping) or hasattr(source, "columns"):
        from ctxrec.io.read import read_items

        return Catalogue(read_items(source, settings.timezone))
    return Catalogue(_to_item(entry, f"item {row}", settings) for row, entry in enumerate(source))


def _to_item(entry: Any, name: str, settings: LogSettings) -> Item:
    """As in `PUT /items`, an id may be an integer, a time may be text, and None is unset."""
    if not isinstance(entry, Mapping):
        return parse_as(Item, entry, name)
    fields = _drop_missing(entry)
    if "item_id" in fields:
        fields["item_id"] = to_string(fields["item_id"])
    if isinstance(fields.get("attributes"), Mapping):
        fields["attributes"] = _drop_missing(fields["attributes"])
    for field in fields.keys() & {"available_from", "available_until"}:
        if not isinstance(fields[field], int | float):
            fields[field] = parse_time(fields[field], settings.zone)
    return parse_as(Item, fields, name)


def _drop_missing(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Omits None and NaN, and converts NumPy values, as the rows of a data frame have them."""
    return {
        name: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for name, value in fields.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def to_user_attributes(source: Any) -> dict[str, UserAttributes]:
    """Returns the attributes of each user who has any, by user id. A user's last entry wins.

    Args:
        source: A file or a data frame that an import takes; dicts or `User` objects with `user_id`
            and `attributes`; or a dict of attributes by user id.

    Raises:
        InputError: `source` cannot be read, or an entry is invalid.
    """
    if isinstance(source, Mapping) and all(isinstance(row, Mapping) for row in source.values()):
        source = [{"user_id": user_id, "attributes": row} for user_id, row in source.items()]
    if isinstance(source, str | os.PathLike | Mapping) or hasattr(source, "columns"):
        from ctxrec.io.read import read_users

        users = read_users(source)
    else:
        users = [_to_user(entry, f"users[{index}]") for index, entry in enumerate(source)]
    latest = {u.user_id: u.attributes for u in users if "attributes" in u.model_fields_set}
    return {user_id: attributes for user_id, attributes in latest.items() if attributes}


def _to_user(entry: Any, name: str) -> User:
    """As in `PUT /users`, an id may be an integer, and a None attribute is omitted."""
    if isinstance(entry, User):
        return entry
    if not isinstance(entry, Mapping):
        raise InputError(f"{name}: expected a dict with user_id and attributes, not {entry!r:.64}")
    fields = dict(entry)
    if fields.get("user_id") is not None:
        fields["user_id"] = to_string(fields["user_id"])
    if "attributes" in fields and isinstance(attributes := fields["attributes"] or {}, Mapping):
        fields["attributes"] = {k: value for k, value in attributes.items() if value is not None}
    return parse_as(User, fields, name)
