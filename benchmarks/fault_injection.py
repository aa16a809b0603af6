"""Checks invariants under load, with faults in two API replicas, two workers and PostgreSQL.

The faults cycle: each process is killed, then the database is restarted, paused, made read-only and
cut off from its open connections.
"""

import argparse
import itertools
import random
import signal
import socket
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx2
import psutil

from benchmarks.database_faults import DatabaseProxy, pause_server
from benchmarks.traffic import LIVE, TIMEOUT_SECONDS, Traffic
from ctxrec_service.server.postgres import EmbeddedPostgres
from tests.support.processes import ServiceProcess, run_sql


class Node:
    """An API replica or a worker that is restarted when killed, as by a container runtime."""

    def __init__(self, directory: Path, database_url: str, *, is_replica: bool) -> None:
        self._heartbeat_file = directory / "worker-alive"
        self._env = {"CTXREC_DATABASE_URL": database_url, "CTXREC_DATA_DIR": str(directory)}
        # A killed service's temporary files are deleted with the run's directory.
        self._env["TMPDIR"] = str(directory.parent)
        self._arguments, self.url = ["worker"], ""
        if is_replica:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port = listener.getsockname()[1]
            self._arguments = ["serve", "--no-jobs", "--port", str(port)]
            self.url = f"http://127.0.0.1:{port}"
        self.service = ServiceProcess(*self._arguments, env=self._env)

    def kill(self, process_tree: bool) -> None:
        """Kills the process tree, or only the child process, which the supervisor must restart."""
        if process_tree:
            self.service.kill()
            self.service = ServiceProcess(*self._arguments, env=self._env)
        else:
            for child in psutil.Process(self.service.process.pid).children():
                child.kill()

    def wait_until_healthy(self) -> None:
        since = time.time() + 0.05
        _wait_until(lambda: self._is_healthy(since), lambda: self.service.output)

    def _is_healthy(self, since: float) -> bool:
        with suppress(httpx2.TransportError, FileNotFoundError):
            if self.url:
                return httpx2.get(f"{self.url}/health/ready", verify=False).is_success
            return self._heartbeat_file.stat().st_mtime > since
        return False


@dataclass(frozen=True)
class FaultInjector:
    """Each method returns when its fault has ended. Recovery is timed from that point."""

    postgres: EmbeddedPostgres
    proxy: DatabaseProxy
    nodes: list[Node]
    traffic: Traffic
    rng: random.Random

    def kill_node(self, node: Node) -> None:
        node.kill(process_tree=self.rng.random() < 0.5)

    def restart_database(self) -> None:
        _restart_postgres(self.postgres, self.rng.choice([signal.SIGKILL, signal.SIGINT]))

    def pause_database(self) -> None:
        """Pauses for 2 to 7 s, so that pauses end both before and after the service's timeouts."""
        resume_at = time.monotonic() + self.rng.uniform(2, 7)
        with pause_server(self.postgres.process.pid):
            self._check_not_ready("paused")
            time.sleep(max(0, resume_at - time.monotonic()))

    def demote_database(self) -> None:
        """Makes the service's open connections read-only, while new ones are writable."""
        self.proxy.is_read_only = True
        self.proxy.drop_connections()
        time.sleep(self.rng.uniform(0.5, 1.5))
        self._check_not_ready("read-only")
        self.proxy.is_read_only = False

    def _check_not_ready(self, state: str) -> None:
        url = self.rng.choice([node.url for node in self.nodes if node.url])
        if self.traffic.try_request("GET", "/health/ready", url=url):
            self.traffic.problems.append(f"A replica was ready while the database was {state}")

    def inject_faults(self, count: int) -> dict[str, list[float]]:
        """Returns the recovery times in seconds, by fault type."""
        faults: list[tuple[str, Callable[[], None], Node | None]] = [
            *(("killed", partial(self.kill_node, node), node) for node in self.nodes),
            ("restarted", self.restart_database, None),
            ("paused", self.pause_database, None),
            ("read-only", self.demote_database, None),
            ("silent", self.proxy.silence_connections, None),
        ]
        recovery_seconds = defaultdict(list)
        for name, inject_fault, killed_node in itertools.islice(itertools.cycle(faults), count):
            time.sleep(self.rng.uniform(0.3, 1.2))
            with self.traffic.expect_downtime(killed_node.url if killed_node else ""):
                inject_fault()
                started = time.monotonic()
                for node in [killed_node] if killed_node else self.nodes:
                    node.wait_until_healthy()
                    if node.url:
                        self.traffic.verify_replica(node.url)
            recovery_seconds[name].append(time.monotonic() - started)
        return recovery_seconds


def run_faults(count: int, seed: int) -> list[str]:
    """Returns the violated invariants."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(EmbeddedPostgres(directory))
        proxy = stack.enter_context(DatabaseProxy(postgres.url))
        # All four nodes start concurrently on an empty database, so their migrations race.
        nodes = [Node(directory / str(n), proxy.url, is_replica=n % 2 == 0) for n in range(4)]
        for node in nodes:
            stack.callback(lambda node=node: node.service.stop())
        for node in nodes:
            node.wait_until_healthy()
        traffic = Traffic([node.url for node in nodes if node.url], seed)
        traffic.prepare()

        injector = FaultInjector(postgres, proxy, nodes, traffic, random.Random(seed))
        writes = [traffic.post_with_retries, traffic.post_once, traffic.import_file]
        started = time.monotonic()
        with traffic.run_in_background(
            [*writes, traffic.rebuild, traffic.evaluate, traffic.recommend]
        ):
            recovery_seconds = injector.inject_faults(count)
        seconds = time.monotonic() - started
        problems = [*_check_invariants(traffic, postgres.url), *traffic.problems]
    slowest = ", ".join(f"{name} {max(times):.1f} s" for name, times in recovery_seconds.items())
    print(
        f"{count} faults in {seconds:.0f} s; slowest recovery: {slowest}; "
        f"{sum(traffic.sent_counts[name] for name in traffic.acknowledged):,} events acknowledged, "
        f"{len(traffic.job_ids)} jobs, {len(traffic.rankings_by_version)} versions served; "
        f"statuses {dict(traffic.statuses)}; {traffic.no_response_count} without response, "
        f"slowest response {traffic.slowest_response_seconds:.1f} s; {len(problems)} problems"
    )
    return problems


def _restart_postgres(postgres: EmbeddedPostgres, stop_signal: signal.Signals) -> None:
    postgres.process.send_signal(stop_signal)
    postgres.process.wait()
    postgres.start()


def _check_invariants(traffic: Traffic, database_url: str) -> Iterator[str]:
    query = partial(run_sql, database_url)

    def get_event_count() -> int:
        return traffic.retry_request("GET", "/datasets/live")["stats"]["events"]

    def get_model_event_count() -> int:
        return traffic.retry_request("GET", "/models/default", params=LIVE)["versions"][0]["events"]

    # Jobs whose 202 response was lost may still be running, and a final build is pending.
    _wait_until(
        lambda: (
            not query("SELECT 1 FROM jobs WHERE finished_at IS NULL")
            and get_model_event_count() == get_event_count()
        ),
        lambda: str(query("SELECT * FROM jobs WHERE status <> 'succeeded'")),
    )
    stored = dict(
        query(
            "SELECT split_part(event_id, '-', 1), count(*) FROM events"
            " WHERE event_id LIKE 'write%' GROUP BY 1"
        )
    )
    for name in traffic.acknowledged | stored.keys():
        if stored.get(name) != (sent_count := traffic.sent_counts[name]):
            yield f"{name} sent {sent_count} events, but {stored.get(name, 0)} are stored"
    if get_event_count() != sum(stored.values()):
        yield f"stats.events is {get_event_count()}, but {sum(stored.values())} events are stored"

    for job in query("SELECT id, kind, error FROM jobs WHERE status <> 'succeeded'"):
        yield f"A job did not succeed: {dict(job)}"
    [(build_count,)] = query(
        "SELECT count(*) FROM jobs WHERE kind = 'build' AND status = 'succeeded'"
    )
    [(version_count,)] = query("SELECT last_number FROM models WHERE name = 'probe'")
    if build_count != version_count:
        yield f"{build_count} builds published {version_count} versions"
    for version, rankings in traffic.rankings_by_version.items():
        if len(rankings) > 1:
            yield f"Version {version} gave {len(rankings)} rankings"
    if not (traffic.acknowledged and traffic.rankings_by_version):
        yield "No write was acknowledged, or no ranking was served"


def _wait_until(condition: Callable[[], bool], describe_state: Callable[[], str]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"No recovery in {TIMEOUT_SECONDS} s:\n{describe_state()}")
        time.sleep(0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.exit("\n".join(run_faults(options.faults, options.seed)) or None)
