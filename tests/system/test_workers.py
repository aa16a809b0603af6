"""Workers as real processes: cancellation, shutdown, suspension, SIGKILL and memory limits."""

import asyncio
import signal
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import asyncpg
import httpx2
import psutil
import pytest

from ctxrec_service.jobs.leases import MAX_FAILURES
from ctxrec_service.jobs.queue import MAX_QUEUED_JOBS
from tests.support.polling import TIMEOUT_SECONDS, has_exited, list_job_processes, wait_until
from tests.support.processes import ServiceProcess, run_sql

POPULAR = {"algorithm": "popular"}


class Deployment:
    """An API process with no worker, and the separate workers that tests start."""

    def __init__(self, database_url, data_dir, stack):
        self.database_url = database_url
        self.env = {"CTXREC_DATABASE_URL": database_url, "CTXREC_DATA_DIR": str(data_dir)}
        self.stack = stack
        server = stack.enter_context(
            ServiceProcess("serve", "--no-jobs", "--port", "0", env=self.env)
        )
        self.api = stack.enter_context(httpx2.Client(base_url=server.url, timeout=TIMEOUT_SECONDS))
        self.api.put("/datasets/default", json={"rebuild_after_seconds": None})
        self.api.post("/interactions", json={"user_id": "u", "item_id": "a"})
        self.workers = []

    def start_worker(self, **env):
        worker = self.stack.enter_context(ServiceProcess("worker", env=self.env | env))
        self.workers.append(worker)
        return worker

    def get_or_start_worker(self):
        """Reuses a worker that an earlier test left running, since starting one is slow."""
        running = [worker for worker in self.workers if worker.process.poll() is None]
        return running[0] if running else self.start_worker()

    def stop_workers(self):
        for worker in self.workers:
            worker.stop()

    def start_build(self, name):
        return self.api.put(f"/models/{name}", json=POPULAR).raise_for_status().json()["id"]

    def get_job(self, job_id):
        return self.api.get(f"/jobs/{job_id}").json()

    def wait_for_job(self, job_id, **expected_fields):
        wait_until(lambda: expected_fields.items() <= self.get_job(job_id).items())
        return self.get_job(job_id)

    def get_version_numbers(self, name):
        return [v["version"] for v in self.api.get(f"/models/{name}").json()["versions"]]

    @contextmanager
    def block_builds(self):
        """Locks `model_arrays`, so that builds block when they store their arrays."""
        with asyncio.Runner() as runner:
            connection = runner.run(asyncpg.connect(self.database_url))
            runner.run(connection.execute("BEGIN; LOCK model_arrays IN SHARE MODE"))
            try:
                yield
            finally:
                runner.run(connection.close())

    def wait_for_blocked_build(self):
        wait_until(self.list_blocked_sessions)

    def list_blocked_sessions(self):
        query = """SELECT 1 FROM pg_stat_activity
                     WHERE datname = current_database() AND wait_event = 'relation'"""
        return run_sql(self.database_url, query)


@pytest.fixture(scope="module")
def deployment(new_database, tmp_path_factory):
    with ExitStack() as stack:
        yield Deployment(new_database(), tmp_path_factory.mktemp("workers"), stack)


def wait_for_job_process(worker):
    return wait_until(lambda: list_job_processes(worker))[0]


def get_worker_process(job):
    return job.parent().parent()  # the parent is the fork server


def test_full_queue_returns_429_until_a_job_is_cancelled(deployment):
    deployment.stop_workers()
    api, first = deployment.api, deployment.start_build("full")
    duplicate_job = """INSERT INTO jobs (dataset_id, kind, params)
                SELECT dataset_id, kind, params FROM jobs, generate_series(2, $2) WHERE id = $1"""
    run_sql(deployment.database_url, duplicate_job, int(first), MAX_QUEUED_JOBS)
    response = api.put("/models/full", json=POPULAR)
    assert (response.status_code, "Retry-After" in response.headers) == (429, True)
    assert f"{MAX_QUEUED_JOBS} build jobs are already queued" in response.json()["detail"]

    assert api.post(f"/jobs/{first}/cancel").json()["status"] == "cancelled"
    assert api.put("/models/full", json=POPULAR).status_code == 202
    run_sql(deployment.database_url, "DELETE FROM jobs")


def test_job_over_memory_limit_fails_and_worker_survives(deployment):
    deployment.stop_workers()
    worker = deployment.start_worker(CTXREC_JOB_MEMORY_MB="20")
    with deployment.block_builds():
        for job_id in (deployment.start_build("oversized"), deployment.start_build("oversized")):
            job = deployment.wait_for_job(job_id, status="failed")
            assert ("out of memory" in job["error"], job["attempts"]) == (True, 1)
    assert deployment.api.get("/models/oversized").json()["last_error"] == job["error"]
    assert worker.output.count("The worker is ready") == 1
    worker.stop()


def test_cancel_kills_job_process_and_commits_nothing(deployment):
    worker = deployment.get_or_start_worker()
    with deployment.block_builds():
        job_id = deployment.start_build("cancelled")
        deployment.wait_for_blocked_build()
        process = wait_for_job_process(worker)
        wait_until(lambda: deployment.get_job(job_id)["progress"] > 0)
        assert deployment.api.post(f"/jobs/{job_id}/cancel").json()["status"] == "cancelled"
        wait_until(lambda: has_exited(process))
    assert deployment.get_version_numbers("cancelled") == []


def test_import_runs_while_build_queue_is_at_concurrency_limit(deployment):
    deployment.get_or_start_worker()
    with deployment.block_builds():
        builds = [deployment.start_build(f"busy{number}") for number in range(3)]
        upload = deployment.api.post(
            "/imports", content=b"user_id,item_id,timestamp\nv,b,2024-01-01\n"
        )
        deployment.wait_for_job(upload.json()["id"], status="succeeded")
        actual = [deployment.get_job(job)["status"] for job in builds]
        assert actual == ["running", "running", "queued"]
    for job_id in builds:
        deployment.wait_for_job(job_id, status="succeeded")


def read_priority(process):
    """Returns the niceness relative to this test's, and asserts that the session's is the same."""
    autogroup = Path(f"/proc/{process.pid}/autogroup")
    session = autogroup.read_text().split() if autogroup.exists() else []
    niceness = process.nice() - psutil.Process().nice()
    assert not session or int(session[-1]) == niceness
    return niceness


def test_urgent_jobs_have_own_concurrency_limit_and_normal_priority(deployment):
    def add_events(dataset, count):
        events = [{"user_id": uuid.uuid4().hex, "item_id": "a"} for _ in range(count)]
        api.post(f"/interactions?dataset={dataset}", json=events).raise_for_status()

    def wait_for_rebuilds(datasets, status):
        for dataset in datasets:
            path = f"/jobs?dataset={dataset}&kind=rebuild&status={status}"
            wait_until(lambda path=path: api.get(path).json()["jobs"])

    api, worker = deployment.api, deployment.get_or_start_worker()
    datasets = ["steady-1", "steady-2", "grown", "new"]
    for dataset in datasets:
        api.put(f"/datasets/{dataset}", json={"rebuild_after_seconds": None}).raise_for_status()
        add_events(dataset, 10)
    for dataset in datasets[:3]:
        job = api.put(f"/models/default?dataset={dataset}", json=POPULAR).json()
        deployment.wait_for_job(job["id"], status="succeeded")
    wait_until(lambda: not list_job_processes(worker))
    add_events("steady-1", 1)
    add_events("steady-2", 1)
    add_events("grown", 10)
    with deployment.block_builds():
        for dataset in datasets:
            api.put(f"/datasets/{dataset}", json={"rebuild_after_seconds": 0})
            wait_for_rebuilds([dataset], "running")
        wait_until(lambda: len(deployment.list_blocked_sessions()) >= 4)
        builds = sorted(list_job_processes(worker), key=psutil.Process.create_time)[:4]
        assert [read_priority(process) for process in builds] == [10, 10, 0, 0]

        insert_describe_job = """INSERT INTO jobs (dataset_id, kind, params)
                      SELECT id, 'describe', '{}' FROM datasets WHERE name = 'new' RETURNING id"""
        [(job_id,)] = run_sql(deployment.database_url, insert_describe_job)
        deployment.wait_for_job(job_id, status="succeeded")
    wait_for_rebuilds(datasets, "succeeded")
    for dataset in datasets:
        api.delete(f"/datasets/{dataset}").raise_for_status()
    wait_until(lambda: not list_job_processes(worker))


def test_repeatedly_killed_job_fails_after_max_failures(deployment):
    worker = deployment.get_or_start_worker()
    with deployment.block_builds():
        job_id = deployment.start_build("killed")
        for attempt in range(1, MAX_FAILURES + 1):
            deployment.wait_for_job(job_id, status="running", attempts=attempt)
            wait_for_job_process(worker).kill()
        error = deployment.wait_for_job(job_id, status="failed")["error"]
    assert error.startswith(f"Gave up after {MAX_FAILURES} attempts")
    assert "memory" in error


def test_job_succeeds_after_all_connections_are_terminated(deployment):
    deployment.get_or_start_worker()
    with deployment.block_builds():
        job_id = deployment.start_build("disconnected")
        deployment.wait_for_blocked_build()
        terminate_backends = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                 WHERE datname = current_database() AND application_name LIKE 'ctxrec%'"""
        run_sql(deployment.database_url, terminate_backends)
    assert deployment.wait_for_job(job_id, status="succeeded")["error"] is None
    assert deployment.get_version_numbers("disconnected") == [1]


def test_job_of_suspended_worker_is_reclaimed_and_committed_once(deployment):
    first = deployment.get_or_start_worker()
    with deployment.block_builds():
        job_id = deployment.start_build("reclaimed")
        deployment.wait_for_blocked_build()
        suspended = get_worker_process(wait_for_job_process(first))
        suspended.suspend()
        deployment.start_worker()
        deployment.wait_for_job(job_id, attempts=2)
    try:
        assert deployment.wait_for_job(job_id, status="succeeded")["attempts"] == 2
    finally:
        with suppress(psutil.NoSuchProcess):  # its supervisor kills it after a long suspension
            suspended.resume()
        first.stop()
    assert deployment.get_version_numbers("reclaimed") == [1]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_job_process_exits_with_worker_and_sigint_requeues_job(deployment, stop_signal):
    worker = deployment.get_or_start_worker()
    with deployment.block_builds():
        job_id = deployment.start_build("interrupted")
        deployment.wait_for_blocked_build()
        process = wait_for_job_process(worker)
        job_and_fork_server = [process, process.parent()]
        if stop_signal == signal.SIGINT:
            processes = worker.list_processes()
            worker.process.send_signal(signal.SIGINT)
            assert worker.process.wait() == 0
            wait_until(lambda: all(map(has_exited, processes)))
            # A traceback or a resource tracker's warning would not be a JSON log record.
            assert [line for line in worker.output.splitlines() if not line.startswith("{")] == []
            job = deployment.get_job(job_id)
            assert (job["status"], job["error"]) == ("queued", None)
        else:
            get_worker_process(process).kill()
        wait_until(lambda: all(map(has_exited, job_and_fork_server)))
        deployment.api.post(f"/jobs/{job_id}/cancel")
