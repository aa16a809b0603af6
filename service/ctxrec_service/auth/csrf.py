"""Header checks against cross-site request forgery (CSRF) and DNS rebinding."""

import re
from collections.abc import Mapping

_LOOPBACK_HOST = re.compile(rb"(localhost\.?|127(\.\d{1,3}){3}|\[::1\])(:\d{1,5})?", re.IGNORECASE)


def has_loopback_host(headers: Mapping[bytes, bytes]) -> bool:
    """Returns True if `Host` is a loopback name or address. Under DNS rebinding it is not."""
    return _LOOPBACK_HOST.fullmatch(headers.get(b"host", b"")) is not None


def has_remote_client(headers: Mapping[bytes, bytes]) -> bool:
    """Returns True if a proxy's header names a client that is not on the loopback interface."""
    if b"x-forwarded-for" not in headers and b"x-real-ip" not in headers:
        return False
    addresses = (
        address.strip().removeprefix(b"::ffff:")
        for name in headers.keys() & {b"x-forwarded-for", b"x-real-ip"}
        for address in headers[name].split(b",")
    )
    return any(address != b"::1" and not _LOOPBACK_HOST.fullmatch(address) for address in addresses)


def is_cross_site(headers: Mapping[bytes, bytes]) -> bool:
    """Returns True if a page of another origin sent the request, other than by navigation."""
    # Scripts cannot set these headers. Sec-Fetch-Site is also correct when a proxy rewrites Host.
    fetch_site = headers.get(b"sec-fetch-site")
    if fetch_site in (b"same-origin", b"none"):
        return False
    if (origin := headers.get(b"origin")) is not None:
        hosts = [
            headers[name].lower() for name in (b"host", b"x-forwarded-host") if name in headers
        ]
        return origin.partition(b"://")[2].lower() not in hosts
    return fetch_site is not None and headers.get(b"sec-fetch-dest") != b"document"
