"""A fitted model: the library's main class, which the service stores and serves."""

import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from ctxrec.algorithms.base import Algorithm, Similarity
from ctxrec.algorithms.registry import ALGORITHMS
from ctxrec.config import ModelConfig, parse_config
from ctxrec.data.archive import (
    FORMAT_VERSION,
    join_arrays,
    read_archive,
    split_arrays,
    write_archive,
)
from ctxrec.data.clock import Clock
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log, iterate_partitions
from ctxrec.data.settings import LogSettings
from ctxrec.data.strings import normalize_context
from ctxrec.data.times import Time, parse_time
from ctxrec.data.users import UserAttributes
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.errors import InputError
from ctxrec.format_upgrades import upgrade_format_1
from ctxrec.inputs import (
    to_catalogue,
    to_history_events,
    to_interactions,
    to_log,
    to_user_attributes,
)
from ctxrec.kernels.arrays import Array
from ctxrec.kernels.selection import RankedLists
from ctxrec.kinds.item_vectors import build_item_vectors
from ctxrec.kinds.pipelines import KindPipelines
from ctxrec.kinds.tables import KindTables, LazyKindTables
from ctxrec.ranking.batch import create_user_queries, exclude_ignored_items, to_arrow_table
from ctxrec.ranking.catalogue_index import Catalogue
from ctxrec.ranking.exploration import NO_IMPRESSIONS, Explorer, ImpressionCounts, ResponseRates
from ctxrec.ranking.filter_warnings import FilterWarning, list_filter_warnings
from ctxrec.ranking.filters import Filters
from ctxrec.ranking.pins import validate_pins
from ctxrec.ranking.pipeline import RecommendationPipeline
from ctxrec.ranking.popularity import Popularity
from ctxrec.ranking.queries import Queries
from ctxrec.ranking.ranker import Ranker
from ctxrec.ranking.request import (
    EMPTY_HISTORY,
    Kind,
    Reason,
    RecommendationResult,
    Request,
    Source,
    WhyNotResult,
    validate_kind,
)
from ctxrec.ranking.rules import RuleCompiler, RuleSet
from ctxrec.ranking.user_history import EventInput, get_user_history, merge_event_inputs
from ctxrec.schema import parse_as

Id = str | int


class Recommendation(NamedTuple):
    item_id: str
    score: float
    source: Source
    because: list[Reason] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Immutable, and safe to share between threads."""

    config: ModelConfig
    items: Vocabulary
    popularity: Popularity
    scorer: Algorithm
    settings: LogSettings
    catalogue: Catalogue = field(default_factory=lambda: Catalogue([]))
    log: Log | None = None
    """The source of users' histories for `recommend`. It is not serialized."""
    users: Mapping[str, UserAttributes] = field(default_factory=dict)
    """The source of users' attributes for `recommend`. It is not serialized."""
    kind_tables: KindTables | None = None
    """If None, they are fitted on `log` when first needed."""
    impression_counts: ImpressionCounts = NO_IMPRESSIONS

    def __repr__(self) -> str:
        return f"<Model {self.config.algorithm}: {len(self.items)} items>"

    def recommend(
        self,
        user_id: Id | None = None,
        n: int = 10,
        *,
        at: Time | None = None,
        context: Mapping[str, Any] | None = None,
        history: Iterable[EventInput] | Any = (),
        exclude: Iterable[Id] = (),
        candidates: Iterable[Id] | None = None,
        exclude_event_types: Sequence[str] | None = None,
        similar_to: Iterable[Id] = (),
        filters: Filters | Mapping[str, Any] | None = None,
        explain: bool = False,
        user_attributes: Mapping[str, Any] | None = None,
        kind: Kind | None = None,
    ) -> list[Recommendation]:
        """Returns the top `n` items, best first.

        Args:
            user_id: A user of the log. An unknown one has no history.
            n: The length of the list.
            at: The time to recommend for; now by default. Later events are ignored.
            context: The target context, besides the time factors of `at`.
            history: Further events or item ids, or a data frame of one user's events.
            exclude: Items never to return.
            candidates: The only items to rank.
            exclude_event_types: The event types that mark an item as seen; overrides `repeats`.
            similar_to: Items that replace the history as the query.
            filters: The rules of a request, such as `categories`, `where`, `boosts` and `pins`.
            explain: Whether to fill in each item's `because`.
            user_attributes: The user's attributes, in place of those given to `fit` or `load`.
            kind: A kind of docs/scenarios.md, such as `trending` or `bought_together`.

        Raises:
            InputError: An argument is invalid.
        """
        request = self._create_request(n, at, context, filters)
        request.exclude, request.similar_to = _to_id_list(exclude), _to_id_list(similar_to)
        request.candidates = None if candidates is None else _to_id_list(candidates)
        request.exclude_event_types, request.explain = exclude_event_types, explain
        request.kind = kind
        validate_kind(request)
        if user_attributes is not None:
            request.user_attributes = to_user_attributes({"-": user_attributes}).get("-", {})
        return self._recommend_for_user(request, user_id, history)

    def rerank(
        self,
        item_ids: Iterable[Id],
        user_id: Id | None = None,
        *,
        at: Time | None = None,
        context: Mapping[str, Any] | None = None,
        history: Iterable[EventInput] | Any = (),
        boosts: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[Recommendation]:
        """Returns each of `item_ids` exactly once, reordered for the user.

        Ties keep the given order, and an item that the model cannot score keeps its position. The
        other arguments are as in `recommend` and its `filters`.
        """
        request = self._create_request(1, at, context, {"boosts": boosts} if boosts else None)
        request.candidates, request.is_rerank = _to_id_list(item_ids), True
        return self._recommend_for_user(request, user_id, history)

    def _recommend_for_user(
        self, request: Request, user_id: Id | None, history: Iterable[EventInput] | Any
    ) -> list[Recommendation]:
        stored_history, request_events = EMPTY_HISTORY, to_history_events(history, self.settings)
        if user_id is not None:
            request.user_id = str(user_id)
            if request.user_attributes is None:
                request.user_attributes = self.users.get(request.user_id)
            if self.log is not None:
                stored_history = get_user_history(
                    self.log.select_users([request.user_id]),
                    request.user_id,
                    bool(self.scorer.required_columns or request_events),
                )
        default_timestamp = time.time() if request.at is None else request.at
        request.history = merge_event_inputs(
            stored_history, request_events, default_timestamp, self.settings.zone
        )
        [result] = self.recommend_batch([request])
        because: Sequence[list[Reason] | None] = result.because or [None] * len(result.item_ids)
        columns = result.item_ids, result.scores, result.sources, because
        return list(map(Recommendation, *columns, strict=True))

    def recommend_many(
        self,
        user_ids: Iterable[Id] | None = None,
        n: int = 10,
        *,
        at: Time | None = None,
        context: Mapping[str, Any] | None = None,
        filters: Filters | Mapping[str, Any] | None = None,
        kind: Kind | None = None,
    ) -> Any:
        """Returns what `recommend` would for each of `user_ids`, or for all users of the log.

        The result is an Arrow table of `user_id`, `rank`, `item_id`, `score` and `source`. The
        other arguments are as in `recommend`. Raises InputError if the model has no log.
        """
        if self.log is None:
            raise InputError("this model has no log; pass `log` to Model.load")
        request, now = self._create_request(n, at, context, filters), time.time()
        request.kind = kind
        validate_kind(request)
        pipeline = self._pipelines.get_pipeline(request)
        rule_compiler = pipeline.rule_compiler
        rules = rule_compiler.compile(request, now if request.at is None else request.at)
        item_ids = [*rule_compiler.items.ids, *rules.unknown_ids]

        def rank_users(log: Interactions, users: Sequence[str]) -> Any:
            queries = create_user_queries(log, users, request.at, request.context, now)
            queries = exclude_ignored_items(queries, log, request, now)
            lists = self._rank(pipeline, queries, rules, n, request.filters)
            return to_arrow_table(lists, users, item_ids)

        if user_ids is not None:
            users = list(dict.fromkeys(_to_id_list(user_ids)))
            return rank_users(self.log.select_users(users), users)
        import pyarrow as pa

        parts = iterate_partitions(self.log)
        return pa.concat_tables(rank_users(part, part.users.ids) for part in parts)

    def _create_request(
        self,
        n: int,
        at: Time | None,
        context: Mapping[str, Any] | None,
        filters: Filters | Mapping[str, Any] | None,
    ) -> Request:
        if n < 1:
            raise InputError(f"n must be at least 1, not {n}")
        parsed_filters = None if filters is None else parse_as(Filters, filters, "filters")
        request = Request(
            at=None if at is None else parse_time(at, self.settings.zone),
            context=normalize_context(context),
            n=n,
            filters=parsed_filters,
        )
        if parsed_filters:
            validate_pins(parsed_filters.pins or (), self.settings.zone)
            for message in list_filter_warnings(request, self.catalogue):
                warnings.warn(message, FilterWarning, stacklevel=3)
        return request

    def recommend_batch(self, requests: Sequence[Request]) -> list[RecommendationResult]:
        """Returns one result per request, in order. Batching is faster than separate calls."""
        return self._pipelines.recommend_batch(requests)

    def why_not(self, request: Request, item_id: str) -> WhyNotResult:
        """Returns the rule that excludes `item_id` from the request's list, or else its rank."""
        return self._pipelines.get_pipeline(request).why_not(request, item_id)

    def rank(self, queries: Queries, depth: int) -> RankedLists:
        """Returns lists of item indices for encoded `queries`, ignoring the catalogue."""
        pipeline = self._pipelines.base
        return self._rank(pipeline, queries, pipeline.rule_compiler.unrestricted, depth)

    def _rank(
        self,
        pipeline: RecommendationPipeline,
        queries: Queries,
        rules: RuleSet,
        depth: int,
        filters: Filters | None = None,
    ) -> RankedLists:
        # The catalogue may list items that the queries' log lacks.
        item_count = len(pipeline.rule_compiler.items) + len(rules.unknown_ids)
        if queries.events.item_count < item_count:
            queries = replace(queries, events=replace(queries.events, item_count=item_count))
        if self.users:
            attributes = [self.users.get(user_id or "") for user_id in queries.user_ids]
            queries = replace(queries, user_attributes=attributes)
        return pipeline.rank(queries, rules, depth, filters)

    @cached_property
    def _pipelines(self) -> KindPipelines:
        content, lazy_tables = self.catalogue.align_content(self.items), self._lazy_kind_tables
        build_vectors = partial(build_item_vectors, self.catalogue, content, lazy_tables)
        rule_compiler = RuleCompiler(
            self.items, self.popularity, self.catalogue, self.settings.zone, build_vectors
        )
        scorer = self.scorer.with_content(content)
        ranker = Ranker(scorer, self.popularity, scorer.get_repeats(self.config), self.config.fill)
        inputs = rule_compiler.items, self.popularity, lazy_tables, self.impression_counts
        explorer = Explorer(content, partial(_estimate_response_rates, *inputs))
        base = RecommendationPipeline(ranker, rule_compiler, self.settings, explorer)
        return KindPipelines(base, lazy_tables, self.items, content, self.scorer.uses_attributes)

    @cached_property
    def _lazy_kind_tables(self) -> LazyKindTables:
        return LazyKindTables(self.kind_tables, self.log)

    @cached_property
    def history_fields(self) -> frozenset[str]:
        """Which of a history's `rating` and `context`, and a user's `attributes`, scoring needs."""
        names = frozenset(name.partition(".")[0] for name in self.scorer.required_columns)
        return names | {"attributes"} if self.scorer.uses_user_attributes else names

    def with_items(self, items: Any) -> Model:
        """Returns the model with `items` as its catalogue, in any form that `fit` takes.

        A model that has a log, and has not learned from a catalogue yet, does so now. Raises
        InputError if one of `items` is invalid.
        """
        catalogue, scorer = to_catalogue(items, self.settings), self.scorer
        if self.log is not None:
            log = self.log if self.log.items is self.items else self.log.reindex_items(self.items)
            scorer = scorer.fit_content(log, catalogue.align_content(self.items), None)
        return replace(self, catalogue=catalogue, scorer=scorer)

    def with_impression_counts(self, counts: Mapping[str, int]) -> Model:
        """Returns the model with each item's number of impressions, for a log that omits them."""
        return replace(self, impression_counts=ImpressionCounts.from_mapping(counts))

    def prepare_for_serving(self, settings: LogSettings, catalogue: Catalogue | None) -> Model:
        """Returns the model with the current settings and catalogue, and its caches filled."""
        model = replace(self, settings=settings, catalogue=catalogue or Catalogue([]))
        model.recommend_batch([Request()])
        return model

    def update(self, events: Any) -> Model:
        """Returns a model that includes the later `events`, at a cost that follows their number.

        Every algorithm updates its popularity, `trending` and `new_items`; `auto` also its
        trends, item pairs and new items.
        Users' histories still come from the log of `fit` or `load`; pass later events as `history`.

        Args:
            events: An `Interactions`, or a file or data frame that `read` takes.

        Raises:
            InputError: `events` cannot be read.
        """
        interactions = replace(to_interactions(events, self.settings), settings=self.settings)
        interactions = interactions.reindex_items(self.items)
        half_life_days = self.scorer.get_popularity_half_life(self.config)
        popularity = self.popularity.partial_fit(interactions.filter_positive(), half_life_days)
        scorer = self.scorer.partial_fit(interactions)
        tables = self._lazy_kind_tables.tables
        return replace(
            self,
            items=interactions.items,
            popularity=popularity,
            scorer=scorer,
            kind_tables=tables and tables.partial_fit(interactions),
            impression_counts=self.impression_counts.add_events(interactions),
        )

    def similarity(self) -> Similarity | None:
        """Returns a segmented model's matrix between contexts, or None."""
        return self.scorer.get_context_similarity()

    def summary(self) -> dict[str, Any]:
        """Returns the statistics of the fit and, for `auto`, its validation and ablations."""
        return {"items": int(np.count_nonzero(self.popularity.total)), **self.scorer.get_summary()}

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Returns the JSON header and the named arrays that `from_arrays` takes."""
        popularity = self.popularity
        arrays: dict[str, Array] = {}
        state = {
            "items": self.items.to_array(),
            "popularity": tuple(getattr(popularity, entry.name) for entry in fields(popularity)),
            "scorer": self.scorer.get_state(),
            "kinds": self._lazy_kind_tables.tables,
            "impressions": self.impression_counts,
        }
        header = {
            "format": FORMAT_VERSION,
            "config": self.config.model_dump(mode="json"),
            "settings": self.settings.model_dump(include=set(LogSettings.model_fields)),
            "state": split_arrays(state, arrays),
        }
        return header, arrays

    @classmethod
    def from_arrays(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Model:
        """Restores a model of any released format; raises InputError for a newer one."""
        if header["format"] > FORMAT_VERSION:
            raise InputError(f"the model has format {header['format']}, which needs a newer ctxrec")
        config, state = parse_config(header["config"]), join_arrays(header["state"], arrays)
        if header["format"] < FORMAT_VERSION:
            upgrade_format_1(state, header["config"])
        total, decayed, clock, max_user_events = state["popularity"]
        return cls(
            config,
            Vocabulary.from_array(state["items"]),
            Popularity(total, decayed, Clock(*clock), max_user_events),
            ALGORITHMS[config.algorithm].from_state(config, state["scorer"]),
            LogSettings.model_validate(header["settings"]),
            kind_tables=KindTables.from_state(state["kinds"]) if state.get("kinds") else None,
            impression_counts=ImpressionCounts(*state.get("impressions", NO_IMPRESSIONS)),
        )

    def save(self, path: str | Path) -> None:
        """Writes the model and its catalogue to `path` as an `.npz` file, without pickle."""
        header, arrays = self.to_arrays()
        if self.catalogue.ids:
            header["catalogue"] = split_arrays(self.catalogue.get_state(), arrays, "catalogue")
        with Path(path).open("wb") as file:
            write_archive(file, header, arrays)

    @classmethod
    def load(cls, path: str | Path, log: Any = None, *, users: Any = None) -> Model:
        """Reads a model that `save` wrote.

        Args:
            path: The `.npz` file.
            log: The source of users' histories. It may be newer than the model.
            users: The source of users' attributes, as in `fit`.

        Raises:
            InputError: The file is damaged, or is not a model.
        """
        try:
            with Path(path).open("rb") as file:
                header, arrays = read_archive(file)
            model = cls.from_arrays(header, arrays)
            if "catalogue" in header:
                catalogue = Catalogue.from_state(join_arrays(header["catalogue"], arrays))
                model = replace(model, catalogue=catalogue)
        except InputError:
            raise
        except BadZipFile, EOFError, KeyError, TypeError, ValueError:
            raise InputError(f"{path} is not a saved ctxrec model, or is damaged") from None
        if users is not None:
            model = replace(model, users=to_user_attributes(users))
        if log is None:
            return model
        log = to_log(log, model.settings).reindex_items(model.items)
        log = log.transform(replace, settings=model.settings)
        return replace(model, items=log.items, log=log)


def _estimate_response_rates(
    items: Vocabulary,
    popularity: Popularity,
    lazy_tables: LazyKindTables,
    impressions: ImpressionCounts,
) -> ResponseRates:
    """A model without kind tables has no dates, so only an item with no events is new."""
    first_timestamps, newest_timestamp = np.where(popularity.total, 0, np.inf), 1.0
    if tables := lazy_tables.tables:
        first_timestamps = tables.trends.first_timestamps
        newest_timestamp = tables.trends.clock.newest_timestamp
    counts = impressions.align_with(items)
    return ResponseRates.estimate(popularity.total, first_timestamps, newest_timestamp, counts)


def _to_id_list(ids: Iterable[Id]) -> list[str]:
    """Accepts a single id too, and rejects a data frame, which would yield its column names."""
    if hasattr(ids, "columns"):
        raise InputError("expected a list of ids, not a data frame: pass one of its columns")
    return [str(ids)] if isinstance(ids, str | int) else list(map(str, ids))
