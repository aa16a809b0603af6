"""The Evaluations page: the progress or report of an offline evaluation."""

from typing import get_args

from ctxrec.evaluation.plan import CaseMetric
from ctxrec_service.dashboard import evaluation_charts, repository
from ctxrec_service.dashboard.api_client import Json, encode_path_segment
from ctxrec_service.dashboard.evaluation_labels import PROTOCOL_LABELS, describe_plan, label_runs
from ctxrec_service.dashboard.page_context import PageContext
from ctxrec_service.errors import NotFoundError

_MAX_DISPLAYED_EVALUATIONS = 30


async def get_template_data(page: PageContext) -> Json:
    """Loads the evaluation in the `id` parameter, by default the latest."""
    evaluations = (await page.api.get("/evaluate", limit=_MAX_DISPLAYED_EVALUATIONS))["evaluations"]
    data: Json = {"protocol_labels": PROTOCOL_LABELS, "case_metrics": get_args(CaseMetric)}
    if not (job_id := page.query.get("id") or next((job["id"] for job in evaluations), None)):
        return data
    data["job"] = job = await page.api.get(f"/evaluate/{encode_path_segment(job_id)}")
    if job["dataset"] != page.dataset.name:
        raise NotFoundError(f"Evaluation {job['id']} belongs to dataset {job['dataset']!r}")
    if all(each["id"] != job["id"] for each in evaluations):
        evaluations.append(job)
    job_ids = [each["id"] for each in evaluations]
    plans = await repository.get_evaluation_plans(page.database, page.dataset, job_ids)
    data["evaluations"] = evaluations
    data["plan_descriptions"] = {key: describe_plan(plan) for key, plan in plans.items()}
    return data | (await _get_report_data(page, job) if job["status"] == "succeeded" else {})


async def _get_report_data(page: PageContext, job: Json) -> Json:
    report = job["result"]
    runs = label_runs(report["runs"], await page.api.get_models())
    metrics = sorted(runs[0]["metrics"], key=lambda name: name != report["metric"])
    swept_paths = [path for path, values in report["plan"]["grid"].items() if len(values) > 1]
    metric = _get_choice(page, "metric", [report["metric"], *metrics])
    swept_path = _get_choice(page, "setting", [*swept_paths, ""])
    sort = _get_choice(page, "sort", [report["metric"], "number", "gain", *metrics])
    order = _get_choice(page, "order", [_get_default_order(sort), "descending", "ascending"])
    params = {
        "id": job["id"],
        "metric": metric,
        "setting": swept_path,
        "sort": sort,
        "order": order,
    }
    if swept_path:
        metric_chart = evaluation_charts.build_sweep_chart(runs, metric, swept_path)
    else:
        metric_chart = evaluation_charts.build_ranking_chart(runs, metric)
    return {
        "report": report,
        "params": params,
        "build_url": lambda **changes: page.build_url("/dashboard/evaluations", **params | changes),
        "metrics": metrics,
        "get_default_order": _get_default_order,
        "is_lower_better": evaluation_charts.is_lower_better,
        "swept_paths": swept_paths,
        "runs": sorted(
            runs, key=lambda run: _get_sort_key(run, sort), reverse=order == "descending"
        ),
        "pareto_chart": evaluation_charts.build_pareto_chart(runs, report["n"]),
        "metric_chart": metric_chart,
    }


def _get_choice(page: PageContext, name: str, choices: list[str]) -> str:
    """Returns the query parameter `name` if it is in `choices`, otherwise the first choice."""
    return page.query[name] if page.query.get(name) in choices else choices[0]


def _get_default_order(column: str) -> str:
    """Returns the order that puts the first or the best run at the top."""
    is_ascending = column == "number" or evaluation_charts.is_lower_better(column)
    return "ascending" if is_ascending else "descending"


def _get_sort_key(run: Json, column: str) -> float:
    if column == "gain":
        relative_gain = run["gain"] and run["gain"]["relative"]
        return float("-inf" if relative_gain is None else relative_gain)
    return float(run["number"] if column == "number" else run["metrics"][column])
