"""Runs a real PgBouncer in front of a local PostgreSQL, for tests and benchmarks."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from ctxrec_service.server.binaries import get_server_account
from tests.support.processes import find_free_port

# Debian installs it in /usr/sbin, which is not on a user's PATH.
PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
_START_TIMEOUT_SECONDS = 30


@contextmanager
def run_pgbouncer(database_url: str, pool_mode: str, **settings: object) -> Iterator[str]:
    """Yields the pooled URL of `database_url`. `settings` override PgBouncer's defaults."""
    target, port = urlsplit(database_url), find_free_port()
    with tempfile.TemporaryDirectory(prefix="ctxrec_pgbouncer_", dir="/tmp") as name:
        directory = Path(name)
        directory.chmod(0o755)
        (directory / "users.txt").write_text(f'"{target.username}" ""\n')
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": port,
            "unix_socket_dir": "",
            "auth_type": "trust",
            "auth_file": directory / "users.txt",
            "pool_mode": pool_mode,
            **settings,
        }
        host = target.hostname or parse_qs(target.query)["host"][0]
        lines = ["[databases]", f"* = host={host} port={target.port or 5432}", "[pgbouncer]"]
        lines += [f"{key} = {value}" for key, value in settings.items()]
        (directory / "pgbouncer.ini").write_text("\n".join(lines))
        log_path = directory / "log"
        with (
            log_path.open("w") as log,
            subprocess.Popen(
                [PGBOUNCER, directory / "pgbouncer.ini"], stderr=log, **get_server_account()
            ) as process,
        ):
            try:
                deadline = time.monotonic() + _START_TIMEOUT_SECONDS
                while "process up" not in log_path.read_text():
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"PgBouncer did not start:\n{log_path.read_text()}")
                    time.sleep(0.01)
                yield f"postgresql://{target.username}@127.0.0.1:{port}{target.path}"
            finally:
                process.kill()
