"""The embedded PostgreSQL server: isolation, durability and recovery of its data directory."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from ctxrec_service.server import binaries
from ctxrec_service.server.errors import StartupError
from ctxrec_service.server.postgres import EmbeddedPostgres
from tests.support.polling import has_exited, wait_until
from tests.support.processes import run_sql


def get_setting(postgres, name):
    return run_sql(postgres.url, f"SHOW {name}")[0][0]


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """A cluster with one row, on a long path with spaces, under a directory with mode 0700."""
    private_parent = tmp_path_factory.mktemp("private")
    directory = (
        private_parent / ("a long name with spaces, 'quotes' & ünïcode " * 4).strip() / "data"
    )
    with EmbeddedPostgres(directory) as postgres:
        run_sql(postgres.url, "CREATE TABLE marker AS SELECT 7 AS value")
    assert stat.S_IMODE(private_parent.stat().st_mode) == 0o700
    return directory


def test_server_is_private_and_durable_and_cleans_up_on_exit(data_dir):
    with EmbeddedPostgres(data_dir) as postgres:
        socket_dir = Path(get_setting(postgres, "unix_socket_directories"))
        server = psutil.Process(postgres.process.pid)
        processes = [server, *server.children()]
        assert stat.S_IMODE(socket_dir.stat().st_mode) == 0o700
        assert get_setting(postgres, "listen_addresses") == ""
        assert get_setting(postgres, "fsync") == get_setting(postgres, "synchronous_commit") == "on"
        assert server.uids().effective != 0
    assert not socket_dir.exists()
    assert all(map(has_exited, processes))


def test_shared_buffers_above_half_of_memory_are_reduced(data_dir, monkeypatch):
    with EmbeddedPostgres(data_dir) as postgres:
        run_sql(postgres.url, "ALTER SYSTEM SET shared_buffers = '300MB'")
    for memory_mb, expected in [(600, "300MB"), (512, "64MB")]:
        monkeypatch.setattr(
            psutil, "virtual_memory", lambda mb=memory_mb: SimpleNamespace(total=mb * 2**20)
        )
        with EmbeddedPostgres(data_dir) as postgres:
            assert get_setting(postgres, "shared_buffers") == expected


def test_locked_data_directory_is_rejected_and_unchanged(data_dir):
    with EmbeddedPostgres(data_dir) as first:
        with pytest.raises(StartupError, match="Another ctxrec is using"):
            EmbeddedPostgres(data_dir).__enter__()
        assert run_sql(first.url, "SELECT value FROM marker")[0][0] == 7


def test_stale_pid_file_with_unrelated_pid_is_ignored(data_dir):
    with subprocess.Popen(
        ["cat"], stdin=subprocess.PIPE, **binaries.get_server_account()
    ) as unrelated_process:
        (data_dir / "postgres" / "postmaster.pid").write_text(f"{unrelated_process.pid}\n")
        with EmbeddedPostgres(data_dir) as postgres:
            assert run_sql(postgres.url, "SELECT value FROM marker")[0][0] == 7
        assert unrelated_process.poll() is None


def test_server_restarts_after_parent_is_killed(data_dir):
    script = (
        "import pathlib, sys; from ctxrec_service.server.postgres import EmbeddedPostgres\n"
        "with EmbeddedPostgres(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, data_dir]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        [server] = psutil.Process(parent.pid).children()
        stale_socket_dir = (data_dir / "socket").readlink()
        parent.kill()
    with EmbeddedPostgres(data_dir) as postgres:
        assert run_sql(postgres.url, "SELECT value FROM marker")[0][0] == 7
        assert wait_until(lambda: has_exited(server))
        assert not stale_socket_dir.exists()


def test_copied_data_directory_opens(data_dir, tmp_path):
    shutil.copytree(data_dir, tmp_path / "copy", symlinks=True)
    with EmbeddedPostgres(tmp_path / "copy") as postgres:
        assert run_sql(postgres.url, "SELECT value FROM marker")[0][0] == 7


def test_missing_major_version_error_names_version(tmp_path):
    (tmp_path / "postgres").mkdir()
    (tmp_path / "postgres" / "PG_VERSION").write_text("99\n")
    with pytest.raises(StartupError, match="PostgreSQL 99"):
        EmbeddedPostgres(tmp_path).__enter__()
    assert not os.path.lexists(tmp_path / "socket")


def test_bundled_server_is_used_if_none_is_installed(tmp_path, monkeypatch):
    pytest.importorskip(binaries.BUNDLED_PACKAGE)
    monkeypatch.setattr(binaries, "INSTALL_PATTERNS", ())
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with EmbeddedPostgres(tmp_path) as postgres:
        assert binaries.BUNDLED_PACKAGE in postgres.binaries.parts
        assert int(get_setting(postgres, "server_version_num")) >= 150_000
