"""`ctxrec.fit`, and the checks and capabilities of algorithms that the service needs."""

from collections.abc import Mapping
from typing import Any

from ctxrec.algorithms.knn.segmentation import (
    compute_context_similarity as compute_context_similarity,
)
from ctxrec.algorithms.registry import ALGORITHMS
from ctxrec.config import ModelConfig, parse_config
from ctxrec.data.partitioned import Log, PartitionedLog
from ctxrec.data.profile import DataProfile
from ctxrec.inputs import (
    to_catalogue,
    to_log,
    to_user_attributes,
)
from ctxrec.kinds.tables import KindTables
from ctxrec.model import Model
from ctxrec.progress import Progress, ignore_progress
from ctxrec.ranking.catalogue_index import Catalogue
from ctxrec.ranking.exploration import NO_IMPRESSIONS
from ctxrec.ranking.popularity import Popularity


def fit(
    config: ModelConfig | Mapping[str, Any],
    log: Any,
    *,
    items: Any = None,
    users: Any = None,
    previous: Model | None = None,
    progress: Progress | None = None,
    validate: bool = True,
    preliminary: bool = False,
) -> Model:
    """Fits a model and returns it.

    Args:
        config: A model config, as in docs/models.md.
        log: The result of `read` or `scan`, or a file or data frame that `read` takes.
        items: The catalogue: dicts with the fields of `PUT /items`, a data frame or a file.
        users: User attributes: dicts with `user_id` and `attributes`, a data frame or a file.
        previous: A model with the same config, whose trained weights `auto` reuses.
        progress: Called with the completed fraction.
        validate: Whether to reject a config whose factor, ratings or event types the log lacks.
        preliminary: Whether `auto` trains on one fold only, for a quick and less accurate model.

    Raises:
        InputError: The config, the log, an item or a user is invalid.
    """
    config, log = parse_config(config), to_log(log)
    catalogue = to_catalogue([] if items is None else items, log.settings)
    if validate:
        validate_config(config, log, catalogue)
    attributes = {} if users is None else to_user_attributes(users)
    previous_scorer = previous.scorer if previous and previous.config == config else None
    algorithm = ALGORITHMS[config.algorithm]
    scorer = (algorithm.fit_preliminary if preliminary else algorithm.fit)(
        config, log, previous_scorer, progress or ignore_progress
    )
    if catalogue.ids:
        scorer = scorer.fit_content(log, catalogue.align_content(log.items), previous_scorer)
    if attributes:
        scorer = scorer.fit_users(log, attributes)
    popularity = Popularity.fit(log.filter_positive(), scorer.get_popularity_half_life(config))
    # Not lazily for a partitioned log, which may be closed before the model is used.
    kind_tables = KindTables.fit(log) if isinstance(log, PartitionedLog) else None
    return Model(
        config,
        log.items,
        popularity,
        scorer,
        log.settings,
        catalogue,
        log,
        attributes,
        kind_tables,
        NO_IMPRESSIONS.add_events(log),
    )


def validate_config(config: ModelConfig, log: Log, catalogue: Catalogue | None) -> None:
    """Raises InputError if the data lacks an input of `config`. An empty log passes."""
    if len(log):
        ALGORITHMS[config.algorithm].validate_data(config, DataProfile(log))
        ALGORITHMS[config.algorithm].validate_catalogue(config, catalogue)


def supports_warm_start(algorithm: str) -> bool:
    """Returns whether `fit` with `previous` keeps the trained weights of `algorithm`."""
    return ALGORITHMS[algorithm].supports_warm_start


def supports_partitions(algorithm: str) -> bool:
    """Returns whether `fit` of `algorithm` reads a partitioned log without loading all of it."""
    return ALGORITHMS[algorithm].supports_partitions


def uses_attributes(algorithm: str) -> bool:
    """Returns whether `fit` of `algorithm` learns from its `items` and `users`."""
    return ALGORITHMS[algorithm].uses_attributes
