"""Runs nginx with the `server` block of docs/proxy.md."""

import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.polling import wait_until
from tests.support.processes import find_free_port

DOCS_PAGE = Path(__file__).parents[2] / "docs" / "proxy.md"
CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
    "-subj /CN=localhost -addext subjectAltName=DNS:localhost "
    "-keyout shop.example.key -out shop.example.pem"
)
CONFIG = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    %s
}
"""


@contextmanager
def run_nginx(directory, upstream_url, replacements=None):
    """Yields the HTTPS origin. The certificate is `shop.example.pem` in `directory`.

    `replacements` maps text of the documented configuration to its substitute.
    """
    executable = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not executable or not shutil.which("openssl"):
        pytest.skip("The proxy tests need nginx and openssl: apt-get install nginx openssl")
    subprocess.run(CERTIFICATE_COMMAND.split(), cwd=directory, check=True, capture_output=True)
    port = find_free_port()
    block = re.search(r"```nginx\n(.*?)```", DOCS_PAGE.read_text(), re.DOTALL)[1]
    for old, new in {
        **(replacements or {}),
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/ssl": str(directory),
        "http://127.0.0.1:8000": upstream_url,
    }.items():
        assert old in block
        block = block.replace(old, new)
    (directory / "nginx.conf").write_text(CONFIG % block)
    command = [executable, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as process:
        try:
            # nginx writes its pid file after it has bound the port.
            wait_until(lambda: (directory / "nginx.pid").exists() or process.poll() is not None)
            assert process.poll() is None
            yield f"https://localhost:{port}"
        finally:
            process.terminate()
