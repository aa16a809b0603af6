"""One OpenAPI example per request or response body, keyed by schema name."""

_TIME = "2026-07-04T17:30:00Z"
_CONFIG = {"algorithm": "item_knn", "k": 10, "decay": {"half_life_days": 7}}
_EVENT = {
    "user_id": "u1",
    "item_id": "tent-2",
    "timestamp": _TIME,
    "event_type": "purchase",
    "rating": None,
    "context": {"device": "mobile"},
    "event_id": "order-81-1",
    "recommendation_id": None,
}
_ITEM = {
    "item_id": "tent-2",
    "title": "Tent",
    "available": True,
    "categories": ["camping"],
    "attributes": {"kg": 2},
}
_DATASET = {
    "name": "shop",
    "timezone": "Europe/Berlin",
    "event_weights": {"purchase": 4},
    "rebuild_after_seconds": 60,
    "revision": 12,
    "created_at": _TIME,
    "stats": {"events": 52_000, "users": 4_100, "items": 380, "current": True},
}
_JOB = {
    "id": "42",
    "kind": "build",
    "status": "running",
    "progress": 0.4,
    "result": None,
    "error": None,
    "dataset": "shop",
    "model": "recent",
    "attempts": 1,
    "created_at": _TIME,
    "started_at": _TIME,
    "finished_at": None,
}
_EVALUATION_JOB = _JOB | {"kind": "evaluation", "model": None}
_PURGE_JOB = _JOB | {"kind": "purge", "model": None, "result": {"deleted": 12}}
_BUILD_FIELDS = {"version": 7, "config": _CONFIG, "data_through": _TIME}
_VERSION_FIELDS = {
    "live": True,
    "kind": "full",
    "events": 52_000,
    "build_seconds": 0.4,
    "bytes": 90_000,
}
_MODEL = {
    "name": "recent",
    **_BUILD_FIELDS,
    "summary": {"items": 380},
    "last_error": None,
    "pinned": False,
    "gate": False,
    "rollback_to": None,
    "versions": [{**_BUILD_FIELDS, **_VERSION_FIELDS, "created_at": _TIME}],
}
_OUTCOME = {
    "lists": 1_000,
    "clicks": 100,
    "conversions": 20,
    "click_rate": {"rate": 0.1, "low": 0.083, "high": 0.12},
    "conversion_rate": {"rate": 0.02, "low": 0.013, "high": 0.031},
    "revenue": 1_240.5,
    "revenue_per_list": {"rate": 1.2405, "low": 0.71, "high": 1.77},
}
_RUN = {
    "number": 1,
    "label": "item_knn, decay 7d",
    "config": _CONFIG,
    "swept": {"decay.half_life_days": 7},
    "split": 0,
    "cases": 400,
    "unreachable": 12,
    "metrics": {"recall": 0.24, "coverage": 0.96},
    "intervals": {"recall": [0.2, 0.29]},
    "gain": {
        "value": 0.11,
        "low": 0.07,
        "high": 0.15,
        "relative": 0.85,
        "outcome": "better",
        "label": "item_knn",
        "config": {"algorithm": "item_knn", "k": 10},
        "metrics": {"recall": 0.13, "coverage": 0.95},
    },
    "controls": {},
    "pareto": True,
    "by_fold": [0.24],
    "by_history_length": {"1": 0.21, "2-4": 0.26},
    "by_context": {"device": {"desktop": 0.25, "mobile": 0.23}},
}
_SCENARIO = {
    "name": "home",
    "kind": "personalized",
    "n": 12,
    "pins": [{"item_id": "tent-2", "position": 1, "until": _TIME}],
}
_KEY_REQUEST = {"scope": "write", "name": "storefront", "dataset": "shop"}
_KEY = {**_KEY_REQUEST, "id": "9f2c41d0", "created_at": _TIME}


def _create_page(field: str, row: object) -> object:
    return {field: [row], "next_cursor": None}


EXAMPLES: dict[str, object] = {
    "Receipt": {"accepted": 1, "duplicates": 0},
    "WebhookReceipt": {
        "accepted": 2,
        "duplicates": 0,
        "merged": 1,
        "skipped": 1,
        "rejected": 0,
        "problems": [],
    },
    "EventPage": _create_page("events", _EVENT),
    "Deletion": {"deleted": 3},
    "Merge": {"source": "visitor-8f3a", "target": "u1"},
    "Merged": {"user_id": "u1", "moved": 3},
    "UserReceipt": {"accepted": 1},
    "UserPage": _create_page("users", {"user_id": "u1", "attributes": {"country": "DE"}}),
    "ItemReceipt": {"accepted": 1},
    "ItemPage": _create_page("items", _ITEM),
    "DatasetView": _DATASET,
    "DatasetList": _create_page("datasets", _DATASET),
    "Job": _JOB,
    "Evaluation": _EVALUATION_JOB,
    "Erasure": _PURGE_JOB | {"found": True, "deleted": 12},
    "JobPage": _create_page("jobs", _JOB),
    "ModelInfo": _MODEL,
    "ModelPage": _create_page("models", _MODEL),
    "ListOptions": {"n": 6, "at": "2026-12-20T08:00", "categories": ["camping"]},
    "Recommendations": {
        "recommendation_id": "recent.7.direct.499482.3.m2.9f2c41d07be6a518",
        "model": "recent",
        "version": 7,
        "context": {"daytime": "evening", "season": "winter", "device": "mobile"},
        "items": [{"item_id": "stove-1", "score": 0.81, "source": "model", "title": "Gas stove"}],
        "fill_reason": None,
        "next_cursor": "c3RvdmUtMQA",
    },
    "Scenario": _SCENARIO,
    "ScenarioList": {"scenarios": [_SCENARIO]},
    "WhyNot": {
        "item_id": "mat-4",
        "reason": "ranked",
        "rank": 214,
        "model": "recent",
        "version": 7,
    },
    "ContextSimilarity": {"labels": ["summer", "winter"], "matrix": [[1, 0.3], [0.3, 1]]},
    "TypicalItems": {
        "contexts": {"winter": [{"item_id": "sledge-1", "title": None, "events": 90, "lift": 3.6}]}
    },
    "SplitChange": {"shares": {"default": 90, "recent": 10}},
    "TrafficSplit": {"shares": {"default": 90, "recent": 10}, "started_at": _TIME},
    "Results": {
        "results": [
            {
                "model": "recent",
                "traffic": "split",
                **_OUTCOME,
                "versions": [{"version": 7, **_OUTCOME}],
            }
        ],
        "scenarios": [{"scenario": "home", **_OUTCOME}],
    },
    "Plan": {
        "models": [{"algorithm": "item_knn"}],
        "grid": {"k": [10, 25], "decay.half_life_days": [1, 7, 30]},
        "protocol": {"kind": "time_split"},
    },
    "EvaluationPage": _create_page("evaluations", _EVALUATION_JOB),
    "RunList": {"runs": [_RUN]},
    "KeyRequest": _KEY_REQUEST,
    "NewKey": {**_KEY, "key": "ctx_9f2c41d0_SECRET"},
    "KeyPage": _create_page("keys", _KEY),
    "TokenRequest": {"user_id": "u1", "expires_in": 3_600},
    "UserToken": {"user_id": "u1", "token": "HEADER.CLAIMS.SIGNATURE", "expires_at": _TIME},
    "Health": {"status": "ok"},
    "Error": {"detail": "There is no dataset 'shoop'"},
}
