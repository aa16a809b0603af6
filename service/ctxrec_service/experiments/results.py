"""Attributes events to impressions by `recommendation_id`, by model and by scenario."""

from collections.abc import Iterable
from itertools import groupby
from math import ceil

from sqlalchemy import RowMapping, text
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.event_types import CART_REMOVAL_TYPES, IMPRESSION_TYPE, normalize_event_types
from ctxrec.data.times import HOUR, MAX_TIMESTAMP, MIN_TIMESTAMP
from ctxrec_service.datasets.repository import Dataset
from ctxrec_service.experiments.intervals import estimate_mean, estimate_rate
from ctxrec_service.experiments.schemas import (
    ModelOutcome,
    Outcome,
    Results,
    ScenarioOutcome,
    VersionOutcome,
)
from ctxrec_service.interactions.identity import build_normalized_type_sql

MAX_LISTED_VERSIONS = 100
# Events are scanned from this long before the period, to allow for clients' clock skew.
_MAX_CLOCK_SKEW_HOURS = 24

_NORMALIZED_TYPE = build_normalized_type_sql("event_type")
# A list counts once, however many events have its id, and in the hour in which it was served.
# An id that the service did not issue matches no impression. impressions.py has the id format.
_SELECT_COUNTS = text(rf"""
    WITH period_impressions AS (
        SELECT split_part(model, '~', 1) AS model,
            CAST(coalesce(nullif(split_part(model, '~', 2), ''), '0') AS int) AS model_id,
            version, traffic, hour, cohort, split_id, scenario, lists
        FROM served_lists
        WHERE dataset_id = :dataset_id AND hour >= :first_hour AND hour < :end_hour
            AND split_id < :end_split_id AND scenario = coalesce(:scenario, scenario)
            AND (split_id >= :first_split_id OR (traffic <> 'split' AND :is_unbounded))
    ), latest_models AS (
        -- If a name has been reused, only its latest model is reported.
        SELECT model, max(model_id) AS model_id FROM (
            SELECT model, model_id FROM period_impressions
            UNION ALL SELECT name, id FROM models WHERE dataset_id = :dataset_id
        ) all_models GROUP BY model
    ), impressions AS (
        SELECT * FROM period_impressions JOIN latest_models USING (model, model_id)
    ), clicked_lists AS (
        SELECT recommendation_id, bool_or({_NORMALIZED_TYPE} = ANY(:conversion_types)) AS converted,
            sum(value) FILTER (WHERE {_NORMALIZED_TYPE} = ANY(:conversion_types)) AS revenue
        FROM events
        WHERE dataset_id = :dataset_id AND recommendation_id IS NOT NULL
            AND {_NORMALIZED_TYPE} <> ALL(:non_click_types) AND time >= :min_event_time
        GROUP BY 1
    ), clicks_by_prefix AS (
        SELECT left(recommendation_id, -17) AS prefix, count(*) AS clicks,
            count(*) FILTER (WHERE converted) AS conversions, sum(revenue) AS revenue
        FROM clicked_lists GROUP BY 1
    ), clicks_by_key AS (
        -- Ids issued by 0.1.0 have no model id.
        SELECT regexp_replace(prefix, '\.m\d+$', '') AS impression_key,
            sum(clicks) AS clicks, sum(conversions) AS conversions, sum(revenue) AS revenue
        FROM clicks_by_prefix
        WHERE prefix !~ '\.m\d+$'
            OR substring(prefix FROM 'm(\d+)$') IN (SELECT model_id::text FROM latest_models)
        GROUP BY 1
    )
    SELECT model, traffic, version, scenario, cohort,
        sum(greatest(lists, clicks))::bigint AS lists,
        coalesce(sum(clicks), 0)::bigint AS clicks,
        coalesce(sum(conversions), 0)::bigint AS conversions,
        coalesce(sum(revenue), 0) AS revenue
    FROM impressions
    LEFT JOIN clicks_by_key ON impression_key
        = concat_ws('.', model, version, traffic, hour, cohort, nullif(split_id, 0),
            's' || nullif(scenario, ''))
    GROUP BY GROUPING SETS (
        (model, traffic, cohort), (model, traffic, version, cohort), (scenario, cohort))
    HAVING version IS NULL OR (model, traffic, version) IN (
        SELECT model, traffic, version FROM (
            SELECT model, traffic, version,
                row_number() OVER (PARTITION BY model, traffic ORDER BY version DESC) AS rank
            FROM impressions
            GROUP BY model, traffic, version
        ) ranked_versions WHERE rank <= :max_versions)
    ORDER BY traffic, model, version DESC NULLS FIRST, scenario""")

_SELECT_LATEST_SPLIT_ID = text("""
    SELECT coalesce(max(split_id), 0) FROM (
        SELECT dataset_id, split_id FROM traffic_splits
        UNION ALL SELECT dataset_id, split_id FROM served_lists WHERE hour >= :first_hour
    ) splits WHERE dataset_id = :dataset_id AND split_id <= :milliseconds""")


async def read_results(
    connection: AsyncConnection,
    dataset: Dataset,
    since: float | None,
    until: float | None,
    conversion_types: list[str],
    scenario: str | None,
) -> Results:
    """Returns the counts and rates of each model and traffic type, and of each scenario.

    Args:
        since: The start of the period in Unix seconds. The period is extended to whole hours,
            but never across the start of a split.
        until: Its end. If both are None, `split` traffic is that of the latest split only.
        conversion_types: The event types that count as conversions.
        scenario: If set, only its lists count.
    """
    start = MIN_TIMESTAMP if since is None else since
    end = MAX_TIMESTAMP if until is None else until
    hours = range(int(start // HOUR), ceil(end / HOUR))
    is_unbounded = since is None and until is None
    period = {"dataset_id": dataset.id, "first_hour": hours.start, "end_hour": hours.stop}
    first_split_id = await connection.scalar(
        _SELECT_LATEST_SPLIT_ID,
        period | {"milliseconds": round(1_000 * (end if is_unbounded else start))},
    )
    parameters = {
        **period,
        "first_split_id": first_split_id,
        "end_split_id": round(1_000 * end),
        "is_unbounded": is_unbounded,
        "conversion_types": list(normalize_event_types(conversion_types)),
        "non_click_types": [
            *dataset.settings.get_negative_types(),
            *CART_REMOVAL_TYPES,
            IMPRESSION_TYPE,
        ],
        "scenario": scenario,
        "min_event_time": float((hours.start - _MAX_CLOCK_SKEW_HOURS) * HOUR),
        "max_versions": MAX_LISTED_VERSIONS,
    }
    rows = (await connection.execute(_SELECT_COUNTS, parameters)).mappings().all()
    scenario_rows = (row for row in rows if row["model"] is None)
    return Results(
        results=_compute_model_outcomes(row for row in rows if row["model"] is not None),
        scenarios=[
            ScenarioOutcome(scenario=name or None, **dict(_compute_outcome(list(cohorts))))
            for name, cohorts in groupby(scenario_rows, lambda row: row["scenario"])
        ],
    )


def _compute_model_outcomes(rows: Iterable[RowMapping]) -> list[ModelOutcome]:
    results = []
    for (model, traffic), model_rows in groupby(rows, lambda row: (row["model"], row["traffic"])):
        # The first group has no version, and totals all of them.
        (_, total), *version_outcomes = [
            (version, dict(_compute_outcome(list(cohorts))))
            for version, cohorts in groupby(model_rows, lambda row: row["version"])
        ]
        versions = [
            VersionOutcome(version=version, **outcome) for version, outcome in version_outcomes
        ]
        results.append(ModelOutcome(model=model, traffic=traffic, versions=versions, **total))
    return results


def _compute_outcome(cohorts: list[RowMapping]) -> Outcome:
    lists, clicks, conversions, revenues = (
        [row[name] for row in cohorts] for name in ("lists", "clicks", "conversions", "revenue")
    )
    return Outcome(
        lists=sum(lists),
        clicks=sum(clicks),
        conversions=sum(conversions),
        click_rate=estimate_rate(clicks, lists),
        conversion_rate=estimate_rate(conversions, lists),
        revenue=round(sum(revenues), 6),
        revenue_per_list=estimate_mean(revenues, lists),
    )
