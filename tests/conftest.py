"""Session fixtures: one PostgreSQL server and one `ctxrec serve` process."""

import itertools
import time
from contextlib import nullcontext

import httpx2
import pytest
from hypothesis import HealthCheck, settings

from ctxrec_service.server.postgres import EmbeddedPostgres
from tests.support.pgbouncer import run_pgbouncer
from tests.support.polling import TIMEOUT_SECONDS
from tests.support.processes import ServiceProcess, run_sql

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

name_counter = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption(
        "--pgbouncer",
        choices=["session", "transaction"],
        help="connect the shared service through PgBouncer in this pool mode",
    )


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with EmbeddedPostgres(tmp_path_factory.mktemp("postgres")) as postgres_server:
        yield postgres_server


@pytest.fixture(scope="session")
def new_database(postgres):
    """Returns a function that creates a migrated database and returns its URL."""
    from ctxrec_service.db.migrate import migrate

    def create_database(name, template):
        run_sql(postgres.url, f"CREATE DATABASE {name} TEMPLATE {template}")
        return postgres.url.replace("/postgres?", f"/{name}?")

    migrate(create_database("migrated", "template0"))
    return lambda: create_database(f"test_{next(name_counter)}", "migrated")


@pytest.fixture
def database_url(new_database):
    """A new database that no server uses."""
    return new_database()


@pytest.fixture
def create_shared_database(postgres):
    """Returns a function that creates an empty database, and a role that may only connect to it.

    Its `statements` may grant more, and contain `{name}`. It returns the name of both database and
    role, the superuser's URL and the role's URL.
    """
    name = f"shared_{next(name_counter)}"

    def create_database(statements, options=""):
        run_sql(postgres.url, f"CREATE DATABASE {name} TEMPLATE template0 {options}")
        admin_url = postgres.url.replace("/postgres?", f"/{name}?")
        for statement in (
            "CREATE ROLE {name} LOGIN",
            "REVOKE ALL ON DATABASE {name} FROM PUBLIC",
            "GRANT CONNECT ON DATABASE {name} TO {name}",
            *statements,
        ):
            run_sql(admin_url, statement.format(name=name))
        return name, admin_url, admin_url.replace("//ctxrec@", f"//{name}@")

    yield create_database
    run_sql(postgres.url, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


@pytest.fixture(scope="session")
def server_database_url(new_database):
    """The database of `server`."""
    return new_database()


@pytest.fixture(scope="session")
def server(server_database_url, tmp_path_factory, pytestconfig):
    """The shared ServiceProcess, with a job worker."""
    options = ["--port", "0", "--data-dir", tmp_path_factory.mktemp("server")]
    mode = pytestconfig.getoption("pgbouncer")
    url_context = nullcontext(server_database_url)
    if mode:
        url_context = run_pgbouncer(server_database_url, mode, server_login_retry=0)
    with (
        url_context as url,
        ServiceProcess("serve", *options, env={"CTXREC_DATABASE_URL": url}) as service,
    ):
        assert service.url
        yield service


@pytest.fixture(scope="session")
def new_api(server):
    """Returns a function that creates a dataset with the given settings, and a client for it."""
    clients = []

    def create_client(**dataset_settings):
        client = DatasetClient(server.url, f"test-{next(name_counter)}")
        clients.append(client)
        body = {"rebuild_after_seconds": None, **dataset_settings}
        client.put(f"/datasets/{client.dataset}", json=body).raise_for_status()
        return client

    yield create_client
    for client in clients:
        client.close()


@pytest.fixture
def api(new_api, server):
    """A DatasetClient for a new dataset, with automatic builds disabled."""
    output_offset = len(server.output)
    client = new_api()
    yield client
    client.close()
    print(server.output[output_offset:], end="")  # shown if the test fails


@pytest.fixture(scope="session")
def wait_for_job(server):
    """Returns a function that waits for a job (a 202 response or its body) to reach `status`."""

    def wait(job, status="succeeded"):
        if isinstance(job, httpx2.Response):
            assert job.status_code == 202, job.text
            job = job.json()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while job["status"] in ("queued", "running") and time.monotonic() < deadline:
            time.sleep(0.03)
            job = client.get(f"/jobs/{job['id']}").raise_for_status().json()
        assert job["status"] == status, job
        return job

    with httpx2.Client(base_url=server.url, timeout=TIMEOUT_SECONDS, verify=False) as client:
        yield wait


class DatasetClient(httpx2.Client):
    """Adds `?dataset=` to each request for a dataset-scoped route that lacks it."""

    UNSCOPED_PATHS = (
        "/datasets",
        "/jobs/",
        "/evaluate/",
        "/health",
        "/metrics",
        "/keys",
        "/openapi",
    )

    def __init__(self, url, dataset):
        # The URL is HTTP; verify=False only avoids loading CA certificates for each client.
        super().__init__(base_url=url, timeout=TIMEOUT_SECONDS, verify=False)
        self.dataset = dataset

    def build_request(self, *arguments, **options):
        request = super().build_request(*arguments, **options)
        if (
            not request.url.path.startswith(self.UNSCOPED_PATHS)
            and "dataset" not in request.url.params
        ):
            query = b"&".join(
                filter(None, [request.url.query, b"dataset=" + self.dataset.encode()])
            )
            request.url = request.url.copy_with(query=query)
        return request
