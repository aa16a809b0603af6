"""Token buckets for the requests of public keys, in one API process."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Hashable
from ipaddress import IPv6Address

from fastapi import HTTPException

from ctxrec_service.auth.key_cache import PublicGrant

BURST_SECONDS = 4
# Otherwise a client that retries at once keeps the event loop busy with rejections.
_REJECTION_DELAY_SECONDS = 0.25
_MAX_BUCKETS = 100_000


class RateLimiter:
    """Limits each key, and each client of a key. A rejected request uses up neither limit."""

    def __init__(self) -> None:
        # When each bucket is full again, least recently used first.
        self._refill_times: OrderedDict[Hashable, float] = OrderedDict()

    async def admit_request(self, grant: PublicGrant, client_address: str) -> None:
        """Raises a 429 with `Retry-After` if the request exceeds a limit."""
        now, options, network = time.monotonic(), grant.options, _get_network(client_address)
        limits = (
            ((grant.key_id, network), options.client_rate_limit, "client_rate_limit"),
            (grant.key_id, options.rate_limit, "rate_limit"),
        )
        refill_times = {}
        for bucket, rate, name in limits:
            refill_times[bucket] = max(self._refill_times.get(bucket, now), now) + 1 / rate
            if (delay := refill_times[bucket] - now - BURST_SECONDS) > 0:
                await asyncio.sleep(_REJECTION_DELAY_SECONDS)
                raise HTTPException(
                    429,
                    f"The request from {client_address} exceeds this key's {name} of "
                    f"{rate:,} per second",
                    {"Retry-After": str(math.ceil(delay))},
                )
        for bucket, refill_time in refill_times.items():
            self._refill_times[bucket] = refill_time
            self._refill_times.move_to_end(bucket)
        while len(self._refill_times) > _MAX_BUCKETS:
            self._refill_times.popitem(last=False)


def _get_network(address: str) -> Hashable:
    """Returns an IPv6 address's /64 prefix, which one client controls; or else the address."""
    try:
        parsed = IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped) if parsed.ipv4_mapped else int(parsed) >> 64
