"""`new_items`: ranks items by their date, the newest first."""

import numpy as np

from ctxrec.data.vocabulary import Vocabulary
from ctxrec.kernels.arrays import Float64Array, pad_array
from ctxrec.ranking.catalogue_index import Catalogue


def score_new_items(
    model_items: Vocabulary,
    catalogue: Catalogue,
    first_timestamps: Float64Array,
    popularity: Float64Array,
) -> Float64Array:
    """Returns 1 / rank for the model's and the catalogue's items, or 0 for a removed one.

    An item's date is its `available_from`, or else its first event. With neither, it is its
    `created_at`, or the first event of any item created at the same time if that is earlier. So
    the unsold stock of a first import is old, and a later addition is new.
    """
    items, positions = catalogue.align_with(model_items)
    dates = pad_array(first_timestamps, len(items), np.inf).copy()
    is_ranked = np.isfinite(dates)
    is_ranked[positions[catalogue.in_catalogue]] = True
    batch_dates, batches = np.unique(catalogue.created_at, return_inverse=True)
    np.minimum.at(batch_dates, batches, dates[positions])
    available_from = catalogue.get_available_from()
    dates[positions] = np.select(
        [np.isfinite(available_from), np.isfinite(dates[positions])],
        [available_from, dates[positions]],
        batch_dates[batches],
    )
    # Catalogue rows differ between processes, so the last tie-breaker is the id.
    ranked = np.array(sorted(np.flatnonzero(is_ranked).tolist(), key=items.ids.__getitem__), int)
    order = ranked[np.lexsort((-pad_array(popularity, len(items))[ranked], -dates[ranked]))]
    scores = np.zeros(len(items))
    scores[order] = 1 / np.arange(1, len(order) + 1)
    return scores
