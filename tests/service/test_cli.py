"""The `ctxrec` commands that use a running service or a local file."""

import json
import re
import shlex
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from ctxrec_service.cli.main import app
from tests.support.processes import run_sql

EVENTS_CSV = "Customer;SKU;Date;Device\n" + "".join(
    f"u{n % 40};i{n % 7 + n % 40};{n % 28 + 1}.03.2024 {n % 24}:{n % 59:02};"
    f"{'app' if n % 3 else 'web'}\n"
    for n in range(240)
)


@pytest.fixture
def run_cli(server, api, tmp_path, monkeypatch):
    """Runs a command on a new dataset and checks its exit code. events.csv is in its directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "events.csv").write_text(EVENTS_CSV)
    env = {"CTXREC_URL": server.url, "CTXREC_DATASET": api.dataset}

    def invoke(arguments, exit_code=0):
        result = CliRunner().invoke(app, shlex.split(arguments), env=env, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return invoke


def test_import_build_recommend_and_export(run_cli):
    preview = run_cli("import events.csv --dry-run")
    assert "user_id=Customer" in preview
    assert "2024-03-01T00:00:00Z" in preview
    assert "240 accepted, 0 duplicates" in run_cli("import events.csv")
    output = run_cli("describe --json")
    assert output["users"] == run_cli("describe events.csv --json")["users"] == 40
    assert "app (67%)" in run_cli("describe")

    assert "Version 1 of model knn is live" in run_cli("models build knn item_knn")
    assert re.search(r"^knn +item_knn +1 ", run_cli("models list"), re.MULTILINE)
    top_item = run_cli("recommend u1 --model knn -n 3 --json")["items"][0]["item_id"]
    assert top_item in run_cli("recommend u1 --model knn --explain --context device=app")
    assert "at rank 1" in run_cli(f"why-not u1 {top_item} --model knn")
    assert len(run_cli("similar i5 i6 --model knn -n 2 --json")["items"]) == 2
    assert run_cli("recommend-all recommendations.jsonl --model knn --json")["bytes"] > 0

    run_cli("""models build knn '{"algorithm": "popular"}'""")
    assert "Version 1 of model knn is live and pinned" in run_cli("rollback knn")
    assert "algorithm=item_knn" in run_cli("models show knn")
    run_cli("models build default popular")
    assert "25.0%" in run_cli("experiments split default=3 knn=1")
    assert re.search(r"^knn +\w+ +[1-9]", run_cli("experiments results"), re.MULTILINE)
    assert "not split" in run_cli("experiments stop")
    assert "succeeded" in run_cli("jobs list --kind build")

    run_cli("export copy.parquet")
    assert run_cli("import copy.parquet --json")["duplicates"] == 240


def test_event_user_and_dataset_commands(run_cli, api):
    output = run_cli("events add visitor tent --type cart --rating 4.5 --context device=app")
    assert "Stored" in output
    assert "Moved 1 events to u1" in run_cli("merge visitor u1")
    assert "device=app" in run_cli("events list --user u1")
    run_cli("erase u1", exit_code=1)
    assert len(run_cli("events list --json")) == 1
    run_cli("erase u1 --yes")
    assert run_cli("events list --json") == []
    settings = run_cli(f"datasets set {api.dataset} --weight purchase=4 --rebuild-after off --json")
    assert (settings["event_weights"], settings["rebuild_after_seconds"]) == ({"purchase": 4}, None)
    assert "purchase=4" in run_cli("datasets show")
    run_cli(f"datasets delete {api.dataset} --yes")
    assert "--create" in run_cli("import events.csv", exit_code=4)
    run_cli("import events.csv --create --timezone Europe/Prague")
    assert "Europe/Prague" in run_cli("datasets list")


def test_deletion_without_matches_exits_with_4(run_cli):
    run_cli("events add u1 tent")
    for arguments in (
        "erase u5 --yes",
        "erase u5 --yes --no-wait",
        "events delete --event-id x --yes",
        "items delete tent",
        "experiments stop",
    ):
        assert "Not found: dataset" in run_cli(arguments, exit_code=4)
    assert run_cli("erase u5 --yes --json", exit_code=4)["found"] is False
    assert "0 deleted" in run_cli("events delete --before 2001-01-01 --yes")
    assert "Erased user u1. Events deleted: 1." in run_cli("erase u1 --yes")


def test_rejected_rows_are_reported_and_saved(run_cli, tmp_path):
    (tmp_path / "events.csv").write_text(EVENTS_CSV + "u1;i1;soon;app\n")
    output = run_cli("import events.csv --strict --rejected rejected.csv", exit_code=6)
    assert "line 242: timestamp 'soon' is not a time" in output
    assert "u1;i1;soon;app" in (tmp_path / "rejected.csv").read_text()


def test_markup_and_control_characters_are_printed_literally(run_cli):
    run_cli("items set tent --title '[bold]Big[/bold] :tent: \x1b[2J\u202e' --attribute kg=2")
    output = run_cli("items list")
    assert r"[bold]Big[/bold] :tent: \x1b[2J\u202e" in output
    assert run_cli("items list --json")[0]["attributes"] == {"kg": 2}


def test_import_and_describe_read_a_sql_query(run_cli, database_url):
    run_sql(database_url, "CREATE TABLE orders (customer_id int, sku text, at timestamptz)")
    run_sql(database_url, "INSERT INTO orders VALUES (7, '007', '2024-03-04 20:30+01')")
    source = f"'{database_url}' --query"
    run_cli(f"import {source} 'SELECT customer_id, sku, at AS time FROM orders;'")
    (event,) = run_cli("events list --json")
    assert (event["user_id"], event["item_id"]) == ("7", "007")
    assert event["timestamp"] == "2024-03-04T19:30:00Z"
    assert run_cli(f"describe {source} 'TABLE orders' --json")["events"] == 1
    output = run_cli(f"describe {source} 'DELETE FROM orders RETURNING *'", exit_code=1)
    assert "read-only" in output


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("describe missing.csv", 4, "missing.csv: No such file"),
        ("describe events.csv --timezone Mars", 1, "timezone: 'Mars' is not an IANA time zone"),
        ("describe events.csv --columns a,b", 1, "the option --columns names 2 columns"),
        ("recommend u1 -n 9999", 1, "Error: n: Input should be less than or equal to"),
        ("recommend u1 --model nope", 4, "model 'nope'"),
        ("recommend u1 --context device", 2, "NAME=VALUE"),
        ("recommend u1 --url localhost", 2, "http://"),
        ("models build x '{'", 2, "not valid JSON"),
        ("jobs wait 0", 4, "no job"),
    ],
)
def test_errors_print_the_cause_and_set_the_exit_code(run_cli, arguments, exit_code, message):
    assert message in run_cli(arguments, exit_code)


def test_unreachable_service_exits_with_3(run_cli, monkeypatch):
    monkeypatch.setattr("ctxrec.client.transports.time.sleep", lambda _: None)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        assert "ctxrec serve" in run_cli(f"recommend u1 --url {url}", exit_code=3)


def test_help_imports_no_heavy_library():
    heavy_modules = {
        "numpy",
        "numba",
        "pyarrow",
        "pydantic",
        "fastapi",
        "sqlalchemy",
        "httpx2",
        "rich",
    }
    script = (
        "import sys; from ctxrec_service.cli.main import app; "
        f"app(['--help'], standalone_mode=False); print({heavy_modules} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.startswith("Usage:")
    assert output.endswith("\nset()\n")


def test_scenario_commands_and_rerank(run_cli):
    run_cli("import events.csv")
    stored = run_cli("""scenarios put home '{"n": 9}' -n 3 --pin 2=i5 --diversity 0.2 --json""")
    pins = [{"item_id": "i5", "position": 2}]
    assert stored == {
        "name": "home",
        "kind": "personalized",
        "n": 3,
        "pins": pins,
        "diversity": 0.2,
    }
    assert run_cli("scenarios show home --json") == stored
    assert re.search(r"^home +personalized +\{", run_cli("scenarios list"), re.MULTILINE)
    items = run_cli("recommend u1 --scenario home --json")["items"]
    assert (len(items), items[1]["item_id"]) == (3, "i5")
    run_cli("scenarios delete home --yes")
    assert "home" not in run_cli("scenarios list")
    items = run_cli("rerank new i1 i2 --user u1 --json")["items"]
    assert (len(items), items[0]["item_id"]) == (3, "new")


def test_users_set_list_and_export(run_cli, tmp_path):
    run_cli("users set u1 --attribute age=34 --attribute country=DE")
    expected = {"user_id": "u1", "attributes": {"age": 34, "country": "DE"}}
    assert run_cli("users list --json") == [expected]
    run_cli("export users.jsonl --kind users")
    assert json.loads((tmp_path / "users.jsonl").read_text()) == expected
    run_cli("users set u1", exit_code=2)
    run_cli("users set u1 --clear")
    assert run_cli("users list --user u1 --json")[0]["attributes"] == {}


def test_dash_reads_standard_input(server, api):
    env = {"CTXREC_URL": server.url, "CTXREC_DATASET": api.dataset}
    for command, field in [("import", "accepted"), ("describe", "events")]:
        result = CliRunner().invoke(app, [command, "-", "--json"], input=EVENTS_CSV, env=env)
        assert json.loads(result.stdout)[field] == 240
