"""Evaluations over HTTP and from the command line."""

import csv
import io
import json
import shlex

import pytest
import pytrec_eval
from typer.testing import CliRunner

import ctxrec
from ctxrec.client import Client
from ctxrec_service.cli.main import app
from tests.service.shop import get_json, post_events, put_items
from tests.support.logs import generate_genre_columns, generate_genre_log
from tests.support.polling import list_job_processes, wait_until
from tests.support.processes import run_sql

GRID = {"grid": {"k": [2, 20], "decay.half_life_days": [1, 300]}, "protocol": {"test_ratio": 0.5}}
USER_COUNT = 300


def create_events():
    columns = generate_genre_columns(users=USER_COUNT)
    return [
        {
            "user_id": user,
            "item_id": item,
            "timestamp": int(time),
            "rating": rating,
            "context": {"device": device},
            "event_id": str(number),
        }
        for number, (user, item, time, rating, device) in enumerate(
            zip(*list(columns.values())[:4], columns["context"]["device"], strict=True)
        )
    ]


@pytest.fixture
def seeded_api(api):
    post_events(api, create_events())
    return api


@pytest.fixture(scope="module")
def finished_evaluation(new_api, wait_for_job):
    """A client and a finished grid search, shared by tests that do not modify it."""
    api = new_api()
    post_events(api, create_events())
    return api, wait_for_job(api.post("/evaluate", json=GRID))


def test_report_matches_library(finished_evaluation):
    api, job = finished_evaluation
    report = ctxrec.evaluate(generate_genre_log(users=USER_COUNT), GRID).model_dump(mode="json")
    assert (job["result"]["runs"], job["result"]["winner"]) == (report["runs"], report["winner"])
    assert get_json(api.get(f"/evaluate/{job['id']}")) == job
    [listed] = get_json(api.get("/evaluate?status=succeeded"))["evaluations"]
    assert listed == job | {"result": {k: v for k, v in job["result"].items() if k != "runs"}}


def test_run_config_deploys_unchanged(finished_evaluation, wait_for_job):
    api, job = finished_evaluation
    config = job["result"]["runs"][-1]["config"]
    build = wait_for_job(api.put("/models/winner", json=config))
    assert get_json(api.get("/models/winner"))["config"] == config
    assert api.get(f"/evaluate/{build['id']}").status_code == 404


def test_runs_are_filtered_sorted_and_downloaded(finished_evaluation):
    api, job = finished_evaluation
    path, runs = f"/evaluate/{job['id']}/runs", job["result"]["runs"]

    def get_run_numbers(**params):
        return [run["number"] for run in get_json(api.get(path, params=params))["runs"]]

    best_first = sorted(runs, key=lambda run: -run["metrics"]["recall"])
    assert get_run_numbers() == [1, 2, 3, 4]
    assert get_run_numbers(sort="-recall") == [run["number"] for run in best_first]
    assert get_run_numbers(sort="decay.half_life_days") == [1, 3, 2, 4]
    assert get_run_numbers(where=["k>2", "decay.half_life_days = 1", "fill=true"]) == [3]
    assert get_run_numbers(where="algorithm!=item_knn") == []
    for params in ({"sort": "recal"}, {"where": "recal>0"}, {"where": "k"}, {"where": "k>many"}):
        response = api.get(path, params=params)
        assert response.status_code == 422
        assert response.json()["detail"].startswith(f"{next(iter(params))}: ")

    rows = list(csv.DictReader(io.StringIO(api.get(f"{path}?format=csv&where=k=20").text)))
    assert [(row["label"], float(row["recall.low"]), float(row["gain"])) for row in rows] == [
        (run["label"], run["intervals"]["recall"][0], run["gain"]["value"]) for run in runs[2:]
    ]


def test_runs_csv_escapes_formulas(api, wait_for_job):
    post_events(api, [event | {"context": {"=1+1": "x"}} for event in create_events()])
    job = wait_for_job(api.post("/evaluate", json={"grid": {"segmentation.factor": ["=1+1"]}}))
    [row] = csv.DictReader(io.StringIO(api.get(f"/evaluate/{job['id']}/runs?format=csv").text))
    assert row["segmentation.factor"] == "'=1+1"


def test_empty_plan_runs_default_models_and_context_ablation(api, wait_for_job):
    post_events(api, create_events()[:400])
    report = wait_for_job(api.post("/evaluate", json={}))["result"]
    assert {"auto", "item_knn", "popular"} < {run["config"]["algorithm"] for run in report["runs"]}
    assert (report["n"], report["splits"][0]["protocol"]["kind"]) == (5, "leave_last_out")
    assert report["verdict_split"]["protocol"]["kind"] == "time_split"
    factors = [verdict["factor"] for verdict in report["verdicts"]]
    assert factors == ["hour", "daytime", "day_of_week", "month", "season", "device"]


@pytest.mark.parametrize(
    ("plan", "location", "message"),
    [
        ({"grid": {"decay.half_lif": [1]}}, ["body"], "half_lif"),
        ({"grid": {"k": [1] * 1_001}}, ["body"], "limit is 1,000"),
        ({"grid": {"k": ["a\0"]}}, ["body"], "valid integer"),
        ({"n": 0}, ["body", "n"], "greater than or equal to 1"),
    ],
)
def test_invalid_plan_returns_422(api, plan, location, message):
    response = api.post("/evaluate", json=plan)
    assert response.status_code == 422
    [error] = response.json()["detail"]
    assert error["loc"] == location
    assert message in error["msg"]


def test_evaluation_of_empty_dataset_fails_without_retry(api, wait_for_job):
    job = wait_for_job(api.post("/evaluate"), "failed")
    assert ("no events" in job["error"], job["attempts"]) == (True, 1)
    assert api.get(f"/evaluate/{job['id']}/runs").status_code == 409


def test_repeat_uses_recorded_events_and_settings(seeded_api, wait_for_job):
    first = wait_for_job(seeded_api.post("/evaluate", json=GRID))
    post_events(seeded_api, [{"user_id": f"u{n}", "item_id": "new"} for n in range(USER_COUNT)])
    get_json(seeded_api.put(f"/datasets/{seeded_api.dataset}", json={"timezone": "Asia/Tokyo"}))
    repeated = wait_for_job(seeded_api.post(f"/evaluate/{first['id']}/repeat"))["result"]
    assert repeated | {"seconds": 0} == first["result"] | {"seconds": 0}
    job = wait_for_job(seeded_api.post("/evaluate", json=GRID))
    assert job["result"]["runs"] != repeated["runs"]


def test_auto_is_evaluated_with_the_catalogue(api, wait_for_job):
    events = create_events()[:150]
    post_events(api, events)
    items = [{"item_id": e["item_id"], "attributes": {"margin": 2}} for e in events]
    put_items(api, list({item["item_id"]: item for item in items}.values()))
    model = {"algorithm": "auto", "objective": {"value": "margin"}}
    job = wait_for_job(api.post("/evaluate", json={"models": [model], "protocol": "time_split"}))
    repeated = wait_for_job(api.post(f"/evaluate/{job['id']}/repeat"))["result"]
    assert repeated | {"seconds": 0} == job["result"] | {"seconds": 0}
    wait_for_job(api.post(f"/evaluate/{job['id']}/trec"))

    put_items(api, [{"item_id": "new", "title": "New"}])
    assert "catalogue" in wait_for_job(api.post(f"/evaluate/{job['id']}/trec"), "failed")["error"]
    repeated = wait_for_job(api.post(f"/evaluate/{job['id']}/repeat"))["result"]
    assert repeated["data"]["digest"] != job["result"]["data"]["digest"]


def test_erasure_purges_plans_reports_and_trec_files(seeded_api, wait_for_job, server_database_url):
    user = "erase-me-7f3"
    post_events(seeded_api, [{"user_id": user, "item_id": item} for item in ("i1", "i2")])
    plan = {"models": [{"algorithm": "popular"}], "protocol": {"test_users": [user, "u1"]}}
    job = wait_for_job(seeded_api.post("/evaluate", json=plan))
    files = wait_for_job(seeded_api.post(f"/evaluate/{job['id']}/trec"))["result"]
    assert user in seeded_api.get(files["qrels_url"]).text

    wait_for_job(seeded_api.delete("/users", params={"user_id": user}))
    find_mentions = """
        SELECT id FROM jobs WHERE strpos(concat(params, result, error), $1) > 0
        UNION SELECT job_id FROM job_files WHERE position(convert_to($1, 'utf8') IN data) > 0"""
    assert run_sql(server_database_url, find_mentions, user) == []
    assert seeded_api.get(files["run_url"]).status_code == 404
    report = get_json(seeded_api.get(f"/evaluate/{job['id']}"))["result"]
    actual = (report["runs"], report["plan"]["protocol"]["test_users"])
    assert actual == (job["result"]["runs"], ["u1"])
    response = seeded_api.post(f"/evaluate/{job['id']}/trec")
    assert "metrics cannot be reproduced" in wait_for_job(response, "failed")["error"]


def test_failed_evaluation_is_listed_after_its_test_user_is_erased(api, wait_for_job):
    job = wait_for_job(api.post("/evaluate", json={"protocol": {"test_users": ["gone"]}}), "failed")
    wait_for_job(api.delete("/users", params={"user_id": "gone"}))
    listed = get_json(api.get("/evaluate"))["evaluations"]
    actual = [(evaluation["id"], evaluation["result"]) for evaluation in listed]
    assert actual == [(job["id"], None)]


def test_killed_evaluation_resumes_on_its_snapshot(
    seeded_api, wait_for_job, server, server_database_url
):
    plan = {"grid": {"k": list(range(1, 21))}, "protocol": {"folds": 10}}
    initial_processes = server.list_processes()
    job = get_json(seeded_api.post("/evaluate", json=plan))

    def get_checkpoint_keys():
        query = "SELECT substring(data FOR 64) FROM job_files WHERE job_id = $1"
        return [row[0] for row in run_sql(server_database_url, query, int(job["id"]))]

    wait_until(lambda: len(get_checkpoint_keys()) > 10)
    [child] = [
        process for process in list_job_processes(server) if process not in initial_processes
    ]
    child.suspend()
    post_events(seeded_api, [{"user_id": "u1", "item_id": "late"}])
    checkpoint_count = len(get_checkpoint_keys())
    child.kill()
    keys = wait_until(
        lambda: len(current_keys := get_checkpoint_keys()) > checkpoint_count + 10 and current_keys
    )
    assert len(set(keys)) == len(keys), "a checkpointed run was recomputed"

    job = wait_for_job(job)
    expected = ctxrec.evaluate(generate_genre_log(users=USER_COUNT), plan).model_dump(mode="json")
    assert (job["attempts"], job["result"]["runs"]) == (2, expected["runs"])
    assert get_checkpoint_keys() == []


def test_client_downloads_runs_and_trec_files(finished_evaluation, server, tmp_path):
    api, job = finished_evaluation
    with Client(server.url, dataset=api.dataset) as client:
        [run] = client.evaluation_runs(job["id"], where=["number=4"])
        client.download_runs(job["id"], tmp_path / "runs.csv", sort="-number")
        export = client.wait(client.export_trec(job["id"], 4))
        for name in ("run", "qrels"):
            client.download_trec(export["id"], name, tmp_path / name)
    assert (tmp_path / "runs.csv").read_text().splitlines()[1].startswith("4,")
    qrels = pytrec_eval.parse_qrel((tmp_path / "qrels").read_text().splitlines())
    rankings = pytrec_eval.parse_run((tmp_path / "run").read_text().splitlines())
    query_metrics = (
        pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut_5"}).evaluate(rankings).values()
    )
    ndcg = sum(query["ndcg_cut_5"] for query in query_metrics) / run["cases"]
    assert ndcg == pytest.approx(run["metrics"]["ndcg"])


def test_library_prints_what_the_command_prints(tmp_path):
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, create_events())))
    options = "--grid k=2,20 --updates 3 --target-event-type VIEW"
    result = CliRunner().invoke(app, ["evaluate", str(path), *options.split()])
    protocol = {"kind": "time_split", "updates": 3, "target_event_types": ["VIEW"]}
    report = ctxrec.evaluate(path, grid={"k": [2, 20]}, protocol=protocol)
    assert result.stdout == f"{report}\n"
    assert "with 3 updates, for targets of type VIEW" in result.stdout


def test_cli_evaluates_file_or_dataset_and_deploys(api, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, create_events())))
    env = {"CTXREC_URL": server.url, "CTXREC_DATASET": api.dataset}

    def run_cli(command, exit_code=0):
        result = CliRunner().invoke(app, shlex.split(command), env=env, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in command else result.output

    options = "--grid k=2,20 --grid segmentation.factor=device --protocol time_split -n 3"
    assert "has no evaluation" in run_cli("deploy 1", exit_code=1)
    run_cli("import log.jsonl")
    local = run_cli(f"evaluate log.jsonl {options} --trec local --csv local.csv --json")
    remote = run_cli(f"evaluate {options} --trec remote --csv remote.csv --json")
    assert local["runs"] == remote["runs"]
    for extension in ("run", "qrels", "csv"):
        actual = (tmp_path / f"local.{extension}").read_text()
        assert actual == (tmp_path / f"remote.{extension}").read_text()

    output = run_cli("evaluations show --where k=20 --by device")
    assert f"{remote['runs'][1]['metrics']['recall']:.4f}" in output
    assert all(word in output for word in ("item_knn, k=20, by device", "Over ones", "mobile"))
    assert remote["id"] in run_cli("evaluations list")
    assert run_cli("evaluations repeat --json")["runs"] == remote["runs"]

    assert remote["winner"] is None
    assert "has no winner" in run_cli("deploy winner", exit_code=1)
    winner = run_cli("evaluate --model popular --model item_knn --json")["winner"]
    assert run_cli("deploy winner --json")["config"]["algorithm"] == winner["label"] == "item_knn"
    (tmp_path / "report.json").write_text(json.dumps(local))
    assert run_cli("deploy 1 --report report.json --name other --json")["config"]["k"] == 2
    assert "no run '3'" in run_cli("deploy 3", exit_code=1)
    assert "no such setting" in run_cli("evaluate log.jsonl --grid kk=1", exit_code=1)
    assert "needs a FILE" in run_cli("evaluate --weight view=2", exit_code=2)
