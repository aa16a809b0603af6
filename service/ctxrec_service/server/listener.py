"""The listening socket that all API processes share."""

import socket
from ipaddress import ip_address

from ctxrec_service.server.errors import StartupError

BACKLOG = 2048


def create_listener(host: str, port: int, *, has_key: bool) -> socket.socket:
    """Binds `host` and `port`, preferring IPv4.

    Raises:
        StartupError: Binding failed, or the address is not loopback and `has_key` is False.
    """
    try:
        addresses = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        if not (has_key or ip_address(address[0]).is_loopback):
            raise StartupError(
                f"Refusing to listen on {address[0]} without a key: anyone who reaches it could "
                "read and erase your data. Set CTXREC_API_KEY, or use --host 127.0.0.1."
            )
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot listen on {host}, port {port}: {error}") from error


def get_local_url(listener: socket.socket) -> str:
    """Returns the URL at which local clients reach `listener`."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
