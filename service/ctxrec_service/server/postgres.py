"""An embedded PostgreSQL server in the data directory, reachable only through a Unix socket."""

import ctypes
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import psutil

from ctxrec.resources import get_memory_mb
from ctxrec_service.server.binaries import find_binaries, get_server_account
from ctxrec_service.server.errors import StartupError

ROLE = "ctxrec"
FAST_SHUTDOWN = signal.SIGINT
ORPHAN_WAIT_SECONDS = 60
PR_SET_PDEATHSIG = 1
# Imports slow down once the index of events exceeds shared_buffers.
MAX_BUFFERS_MB = 8192
BLOCKS_PER_MB = 128
# Written once to postgresql.conf, where an operator may change them.
SERVER_CONFIG = """
max_connections = 200
shared_buffers = {buffers_mb}MB
work_mem = 32MB
maintenance_work_mem = 256MB
max_wal_size = 8GB
checkpoint_timeout = 15min  # a page's first change after a checkpoint logs the whole page
random_page_cost = 1.1
jit = off
log_checkpoints = off
log_min_error_statement = panic  # statements and details can hold users' data
log_error_verbosity = terse
"""


class EmbeddedPostgres:
    """A context manager that locks `data_dir`, initializes its cluster and runs the server."""

    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir.absolute()
        self._cluster_dir = self._data_dir / "postgres"
        self._log_path = self._data_dir / "postgres.log"
        self._account = get_server_account()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as self._cleanup:
            self._lock_data_dir()
            self._socket_dir = self._create_socket_dir()
            self.binaries = find_binaries(
                self._read_major_version(), self._account, self._socket_dir
            )
            if not self._cluster_dir.exists():
                self._create_cluster()
            self.start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def url(self) -> str:
        return f"postgresql://{ROLE}@/postgres?host={self._socket_dir}"

    def start(self) -> None:
        """Starts the server, also after a crash, and waits until it accepts connections."""
        with ExitStack() as stack:
            descriptor, path = self._open_for_server(self._cluster_dir, stack)
            self._clean_up_previous_server(descriptor)
            log_file = stack.enter_context(self._log_path.open("ab"))
            command: list[str | Path] = [
                self.binaries / "postgres",
                "-D",
                path,
                "-k",
                self._socket_dir,
                "-h",
                "",
            ]
            self.process = subprocess.Popen(
                [*command, *self._get_buffer_options(command, descriptor)],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                cwd="/",
                env=_get_server_environment(),
                pass_fds=[descriptor],
                # Detached from the terminal: on Ctrl-C the database must stop last.
                start_new_session=True,
                preexec_fn=_stop_with_parent,
                **self._account,
            )
        self._cleanup.callback(_stop_server, self.process)
        while not self._is_ready():
            if self.process.poll() is not None:
                last_lines = self._log_path.read_text(errors="replace").splitlines()[-5:]
                raise StartupError("\n".join(["PostgreSQL did not start:", *last_lines]))
            time.sleep(0.02)

    def _is_ready(self) -> bool:
        """`postmaster.pid` has the server's pid on line 1, and its status on line 8."""
        lines = self._read_pid_file()
        return lines[7:8] == ["ready"] and lines[0] == str(self.process.pid)

    def _get_buffer_options(self, command: list[str | Path], descriptor: int) -> list[str]:
        """Returns options that override a `shared_buffers` above half of the available memory."""
        # A configuration error is left for the server's start to report.
        blocks = subprocess.run(
            [*command, "-C", "shared_buffers"],
            capture_output=True,
            cwd="/",
            env=_get_server_environment(),
            pass_fds=[descriptor],
            **self._account,
        ).stdout
        if int(blocks or 0) // BLOCKS_PER_MB <= get_memory_mb() // 2:
            return []
        return ["-c", f"shared_buffers={_get_default_buffers_mb()}MB"]

    def _lock_data_dir(self) -> None:
        self._data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock_file = self._cleanup.enter_context((self._data_dir / "lock").open("w"))
        if not _try_lock(lock_file.fileno()):
            raise StartupError(
                f"Another ctxrec is using {self._data_dir}. Stop it, or choose another --data-dir."
            )

    def _create_socket_dir(self) -> Path:
        # In /tmp, since a socket path is limited to about 100 bytes. `data_dir/socket` links to it.
        link = self._data_dir / "socket"
        if link.is_symlink():
            _remove_stale_socket_dir(link.readlink())
            link.unlink()
        directory = Path(tempfile.mkdtemp(prefix="ctxrec-", dir="/tmp"))
        self._cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
        descriptor = os.open(directory, os.O_RDONLY)
        self._cleanup.callback(os.close, descriptor)
        _try_lock(descriptor)
        self._chown_to_server(directory)
        link.symlink_to(directory)
        self._cleanup.callback(link.unlink, missing_ok=True)
        return directory

    def _read_major_version(self) -> int | None:
        if not self._cluster_dir.exists():
            return None
        return int((self._cluster_dir / "PG_VERSION").read_text())

    def _create_cluster(self) -> None:
        # Staged and then renamed, so that an interruption leaves no partial cluster.
        for stale_dir in self._data_dir.glob("postgres.new-*"):
            shutil.rmtree(stale_dir, ignore_errors=True)
        staging_dir = Path(tempfile.mkdtemp(prefix="postgres.new-", dir=self._data_dir))
        options = ["--auth-local=trust", "--auth-host=reject", "--encoding=UTF8", "--locale=C"]
        with ExitStack() as stack:
            descriptor, path = self._open_for_server(staging_dir, stack)
            result = subprocess.run(
                [self.binaries / "initdb", "-D", path, "-U", ROLE, *options],
                capture_output=True,
                text=True,
                cwd="/",
                env=_get_server_environment(),
                pass_fds=[descriptor],
                **self._account,
            )
        if result.returncode:
            raise StartupError(f"Could not create a database in {self._data_dir}:\n{result.stderr}")
        with (staging_dir / "postgresql.conf").open("a") as configuration:
            configuration.write(SERVER_CONFIG.format(buffers_mb=_get_default_buffers_mb()))
        staging_dir.rename(self._cluster_dir)

    def _open_for_server(self, directory: Path, stack: ExitStack) -> tuple[int, str]:
        """Returns a descriptor of `directory` for the server to inherit, and its `-D` path."""
        self._chown_to_server(directory)
        descriptor = os.open(directory, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        # Through the descriptor, the server needs no permission on the parent directories.
        use_descriptor_path = self._account and sys.platform == "linux"
        return descriptor, f"/proc/self/fd/{descriptor}" if use_descriptor_path else str(directory)

    def _chown_to_server(self, directory: Path) -> None:
        if self._account and directory.stat().st_uid != self._account["user"]:
            for path in (*directory.rglob("*"), directory):
                os.lchown(path, self._account["user"], self._account["group"])

    def _clean_up_previous_server(self, descriptor: int) -> None:
        """Stops any orphaned server, and removes a stale pid file and socket.

        Every server process inherits the flock on `descriptor`, so it is free once all have exited.
        """
        deadline = time.monotonic() + ORPHAN_WAIT_SECONDS
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise StartupError(
                    f"An earlier PostgreSQL is still running in {self._cluster_dir}."
                )
            if orphan := self._find_pid_file_process():
                with suppress(psutil.NoSuchProcess):
                    orphan.send_signal(FAST_SHUTDOWN)
            time.sleep(0.1)
        if not self._find_pid_file_process():
            # PostgreSQL would mistake a zombie or a reused pid for a running server.
            (self._cluster_dir / "postmaster.pid").unlink(missing_ok=True)
            for socket_file in self._socket_dir.glob(".s.PGSQL.*"):
                socket_file.unlink()

    def _find_pid_file_process(self) -> psutil.Process | None:
        with suppress(IndexError, ValueError, psutil.Error):
            process = psutil.Process(int(self._read_pid_file()[0]))
            if process.name() == "postgres" and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def _read_pid_file(self) -> list[str]:
        try:
            text = (self._cluster_dir / "postmaster.pid").read_text(errors="replace")
        except FileNotFoundError:
            return []
        return [line.strip() for line in text.splitlines()]


def _get_default_buffers_mb() -> int:
    """An import slows down once the index by user, about 75 bytes per event, exceeds this."""
    memory_mb = get_memory_mb()
    return min(max(memory_mb // 8, (memory_mb - 4096) // 4), MAX_BUFFERS_MB)


def _get_server_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    # On macOS, the server refuses to start without a valid locale in its environment.
    return inherited | {"LC_ALL": "C"}


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_stale_socket_dir(socket_dir: Path) -> None:
    """Skips a locked `socket_dir`: a copied data directory links to the original's socket."""
    if socket_dir.match("/tmp/ctxrec-*"):
        with suppress(OSError), ExitStack() as stack:
            descriptor = os.open(socket_dir, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            if _try_lock(descriptor):
                shutil.rmtree(socket_dir)


def _stop_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(FAST_SHUTDOWN))


def _stop_server(server: subprocess.Popen[bytes]) -> None:
    server.send_signal(FAST_SHUTDOWN)
    server.wait()
