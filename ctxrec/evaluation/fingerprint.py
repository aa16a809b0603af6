"""The digest that identifies an evaluated log in reports and checkpoint keys."""

import hashlib
import json

import numpy as np

from ctxrec.data.interactions import Interactions
from ctxrec.data.settings import LogSettings
from ctxrec.evaluation.report import Data
from ctxrec.evaluation.side_data import SideData


def fingerprint_data(interactions: Interactions, side_data: SideData | None = None) -> Data:
    """Returns the log's size, and a digest of everything that a metric can depend on."""
    settings = interactions.settings.model_dump(mode="json", include=set(LogSettings.model_fields))
    string_columns = [
        column
        for column in (interactions.event_type, *interactions.context.values())
        if column is not None
    ]
    names = [settings, list(interactions.context), [column.labels for column in string_columns]]
    digest = hashlib.sha256(json.dumps(names, sort_keys=True).encode())
    columns = [
        interactions.users.to_array(),
        interactions.items.to_array(),
        interactions.indptr,
        interactions.item,
        interactions.time,
        interactions.value,
    ]
    for column in (*columns, interactions.rating, *(column.codes for column in string_columns)):
        if column is not None:
            digest.update(np.ascontiguousarray(column).data)
    return Data(
        digest=side_data.extend_digest(digest.hexdigest()) if side_data else digest.hexdigest(),
        events=len(interactions),
        users=len(interactions.users),
        items=len(interactions.items),
        settings=LogSettings.model_validate(settings),
    )
