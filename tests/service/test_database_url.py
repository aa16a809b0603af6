"""The URLs that providers and other drivers print, against a real server with TLS and SCRAM."""

import asyncio
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import asyncpg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxrec_service.db.database import open_database
from ctxrec_service.db.errors import DatabaseSetupError
from ctxrec_service.db.url import parse_database_url
from ctxrec_service.server.binaries import get_server_account
from tests.support.polling import wait_until
from tests.support.processes import find_free_port

PASSWORD = "p#ss?[w]rd+@1"
IS_ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


def create_certificate(path):
    """Writes a self-signed certificate for `localhost` to `path`, with its key."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=DNS:localhost", "-keyout", path, "-out", path]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    path.chmod(0o600)
    if account := get_server_account():
        shutil.chown(path, account["user"])
    return path


class TlsServer:
    def __init__(self, directory):
        self.port = find_free_port()
        self.certificate = directory / "postgres" / "server.pem"
        self.url = f"postgresql://shop:{PASSWORD}@localhost:{self.port}/postgres"

    async def start_tls_proxy(self, port, client_context):
        """Starts a proxy on `port` that terminates TLS with the certificate of `client_context`."""

        async def copy_stream(reader, writer):
            with suppress(OSError):
                while data := await reader.read(2**16):
                    writer.write(data)
            writer.close()

        async def accept(from_client, client):
            from_server, server = await asyncio.open_connection("localhost", self.port)
            server.write(await from_client.readexactly(8))
            client.write(await from_server.readexactly(1))
            await client.start_tls(client_context)
            await server.start_tls(ssl._create_unverified_context())
            await asyncio.gather(copy_stream(from_client, server), copy_stream(from_server, client))

        return await asyncio.start_server(accept, "127.0.0.1", port)


@pytest.fixture(scope="module")
def tls_server(postgres):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    account = get_server_account()
    # In /tmp, because under root the server's account cannot enter pytest's directories.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        directory, server = Path(name), TlsServer(Path(name))
        directory.chmod(0o777)
        (directory / "password").write_text(PASSWORD)
        cluster = ["-D", directory / "postgres"]
        login = ["-U", "shop", "-A", "scram-sha-256", "--pwfile", directory / "password"]
        initdb = [postgres.binaries / "initdb", "--no-sync", *cluster, *login]
        subprocess.run(initdb, check=True, cwd="/", **account)
        show_library = [postgres.binaries / "postgres", *cluster, "-C", "ssl_library"]
        if not subprocess.check_output(show_library, cwd="/", **account).strip():
            pytest.skip("this PostgreSQL is built without TLS")
        create_certificate(server.certificate)
        settings = {"ssl": "on", "ssl_cert_file": "server.pem", "ssl_key_file": "server.pem"}
        settings |= {"port": server.port, "listen_addresses": "127.0.0.1", "fsync": "off"}
        options = [f"--{name}={value}" for name, value in settings.items()]
        command = [postgres.binaries / "postgres", *cluster, "-k", "", *options]
        with subprocess.Popen(command, cwd="/", **account) as server.process:
            try:
                pid_file = directory / "postgres" / "postmaster.pid"
                wait_until(lambda: pid_file.exists() and "ready" in pid_file.read_text(), 60)
                yield server
            finally:
                server.process.send_signal(signal.SIGINT)


def fetch_value(url, query=IS_ENCRYPTED):
    async def run():
        async with open_database(url) as database:
            return await database.pool.fetchval(query)

    return asyncio.run(run())


@pytest.mark.parametrize(
    "template",
    [
        "{url}?sslmode=require&channel_binding=require",
        "{url}?sslmode=verify-full&sslrootcert={certificate}&channel_binding=require",
        "{url}?connect_timeout=10&keepalives=1&keepalives_idle=30&gssencmode=disable&sslsni=1",
        "{url}?sslmode=require&supa=base-pooler.x&pgbouncer=true&connection_limit=1&schema=public",
        "{url}?ssl=true&channel_binding=prefer&application_name=shop&",
        "{url}?sslmode=no-verify&target_session_attrs=read-write&options=",
        " postgres://shop:{encoded}@127.0.0.1:1,localhost:{port}/postgres\n",
        "postgresql+psycopg://shop:{encoded}@unused/postgres?host=localhost&port={port}",
        "jdbc:postgresql://localhost:{port}/postgres?user=shop&password={encoded}&sslmode=require",
        "hostaddr=127.0.0.1 port = {port} dbname=postgres user=shop password='{password}'",
    ],
)
def test_provider_urls_connect_with_tls(tls_server, template):
    passwords = {"password": PASSWORD, "encoded": quote(PASSWORD, safe="")}
    assert fetch_value(template.format(**vars(tls_server), **passwords)) is True


@pytest.mark.parametrize("query", ["sslrootcert=system", "sslmode=verify-full"])
def test_system_certificates_verify_chain_and_host_name(tls_server, query, monkeypatch, tmp_path):
    url = f"{tls_server.url}?{query}"
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ssl.SSLCertVerificationError, match="signed certificate"):
        fetch_value(url)
    monkeypatch.setenv("SSL_CERT_FILE", str(tls_server.certificate))
    assert fetch_value(url) is True
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        fetch_value(url.replace("localhost", "127.0.0.1"))


def test_channel_binding_detects_tls_termination(tls_server, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(create_certificate(tmp_path / "proxy.pem"))
    port = find_free_port()
    url = tls_server.url.replace(f":{tls_server.port}", f":{port}") + "?sslmode=require"

    async def run():
        proxy = await tls_server.start_tls_proxy(port, context)
        assert await asyncio.to_thread(fetch_value, url) is True
        with pytest.raises(DatabaseSetupError, match="channel binding check failed"):
            await asyncio.to_thread(fetch_value, f"{url}&channel_binding=require")
        proxy.close()

    asyncio.run(run())


def test_channel_binding_follows_certificate_rotation(tls_server):
    async def fetch_certificate(connect):
        connection = await connect({})
        certificate = connection._transport.get_extra_info("ssl_object").getpeercert(True)
        await connection.close()
        return certificate

    async def run():
        async with open_database(f"{tls_server.url}?channel_binding=require") as database:
            first = await fetch_certificate(database.watchdog.connect)
            tls_server.certificate.unlink()
            create_certificate(tls_server.certificate)
            tls_server.process.send_signal(signal.SIGHUP)
            async with asyncio.timeout(30):
                while await fetch_certificate(database.watchdog.connect) == first:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    asyncio.run(run())


def test_keepalive_options_reach_the_socket(tls_server):
    async def run():
        url = f"{tls_server.url}?keepalives_interval=7"
        async with open_database(url) as database, database.pool.acquire() as connection:
            get_option = connection.get_socket().getsockopt
            assert get_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert get_option(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 7

    asyncio.run(run())


@pytest.mark.parametrize(
    "query", ["work_mem=7MB", "options=-c%20work_mem%3D7MB", "options=-c+jit=on+--work-mem=7MB"]
)
def test_url_settings_apply(database_url, query):
    assert fetch_value(f"{database_url}&{query}", "SHOW work_mem") == "7MB"


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("gssencmode=require", "gssencmode=require is not supported"),
        ("require_auth=md5", "require_auth=md5 is not supported"),
        ("connect_timeout=soon", "connect_timeout=soon is not an integer"),
        ("channel_binding=yes", "channel_binding=yes is invalid"),
        ("channel_binding=require", "needs TLS and a password"),
        ("sslrootcert=/missing.pem", "cannot read sslrootcert=/missing.pem"),
        ("sslmod=require", 'unrecognized configuration parameter "sslmod"'),
        ("sslmode", "malformed"),
    ],
)
def test_unusable_parameter_is_named(postgres, query, expected):
    with pytest.raises((DatabaseSetupError, asyncpg.UndefinedObjectError), match=expected):
        fetch_value(f"{postgres.url}&{query}")


def test_routing_options_and_socket_paths_reach_the_driver():
    url = parse_database_url(
        "postgres://u@[::1]/d?options=endpoint%3Dep-1%20-csearch_path%3Da&host=/cloudsql/p:r:i"
    )
    assert url.settings == {"search_path": "a"}
    expected = {"user": "u", "dbname": "d", "host": "/cloudsql/p:r:i", "options": "endpoint=ep-1"}
    assert url.driver_parameters == expected


@given(st.text(min_size=1), st.text(min_size=1), st.text(min_size=1))
def test_any_credentials_survive_both_formats(user, password, dbname):
    expected = {"user": user, "password": password, "dbname": dbname, "host": "h"}
    encoded = {name: quote(value, safe="") for name, value in expected.items()}
    url = "postgresql://{user}:{password}@{host}/{dbname}".format_map(encoded)
    keywords = " ".join(
        "{}='{}'".format(name, value.replace("\\", "\\\\").replace("'", "\\'"))
        for name, value in expected.items()
    )
    for text in (url, keywords):
        assert parse_database_url(text).driver_parameters == expected


@given(st.text(":/?@&=,[]%' \\ab1"), st.sampled_from(["", "postgresql://", "postgres://u:secret"]))
def test_arbitrary_text_is_parsed_or_rejected_without_the_password(text, prefix):
    try:
        parse_database_url(prefix + text)
    except DatabaseSetupError as error:
        assert "secret" not in str(error)
