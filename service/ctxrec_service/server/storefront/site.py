"""Serves the storefront's files on loopback, from a thread."""

import json
import secrets
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from html import escape
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from string import Template
from typing import Any

from ctxrec.synthetic.shop import generate_items

_STATIC_DIRECTORY = Path(__file__).parent / "static"


class _RequestHandler(SimpleHTTPRequestHandler):
    server: Storefront

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/", "/index.html"):
            super().do_GET()
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(self.server.page)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Storefront(ThreadingHTTPServer):
    """Binds on construction, so that its origin is known before the service starts."""

    def __init__(self, port: int, datasets: Iterable[str]) -> None:
        handler = partial(_RequestHandler, directory=_STATIC_DIRECTORY)
        super().__init__(("127.0.0.1", port), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.page = b""
        self._keys = {dataset: f"ctx_demo_{secrets.token_urlsafe(32)}" for dataset in datasets}

    def dump_keys(self) -> str:
        """Returns the value of CTXREC_DEMO_KEYS."""
        origins = [self.url, f"http://localhost:{self.server_port}"]
        return json.dumps(
            [
                {"key": key, "dataset": dataset, "origins": origins}
                for dataset, key in self._keys.items()
            ]
        )

    def start(self, service_url: str, dataset: str) -> None:
        template = Template((_STATIC_DIRECTORY / "index.html").read_text(encoding="utf-8"))
        self.page = template.substitute(
            service_url=escape(service_url),
            dataset=dataset,
            key=self._keys[dataset],
            catalogue=json.dumps(list(generate_items())),
        ).encode()
        threading.Thread(target=self.serve_forever, daemon=True).start()


def bind_storefront(service_port: int, datasets: Iterable[str]) -> Storefront:
    """Binds the port after `service_port`, or any free one. The shop is in one of `datasets`."""
    with suppress(OSError, OverflowError):
        return Storefront(service_port and service_port + 1, datasets)
    return Storefront(0, datasets)
