"""The in-process cache of API keys."""

import asyncio
import secrets
import time
from hashlib import sha256
from typing import NamedTuple

from ctxrec_service.auth.repository import fetch_key_digests
from ctxrec_service.auth.schemas import PublicOptions
from ctxrec_service.db.database import Database
from ctxrec_service.http.permissions import KeyScope
from ctxrec_service.settings import DemoKey, Settings

CACHE_TTL_SECONDS = 1.0
_LOAD_TIMEOUT_SECONDS = 5


class PublicGrant(NamedTuple):
    key_id: str
    dataset: str
    options: PublicOptions
    token_secret: str


class Grant(NamedTuple):
    """What an API key is authorized to do."""

    scope: KeyScope
    dataset: str | None = None
    """The only dataset that the key may access, or None for all."""
    key_id: str | None = None
    """The id of a stored key."""
    public: PublicGrant | None = None


# The grant of CTXREC_API_KEY, and of local requests while no key exists.
ADMIN_GRANT = Grant("admin")


def hash_key(key: bytes) -> bytes:
    """Returns the SHA-256 digest. Stored keys have 256 random bits, so they need no slow hash."""
    return sha256(key).digest()


async def wait_for_cache_expiry() -> None:
    """Returns once no process can use a cache loaded before this call."""
    await asyncio.sleep(CACHE_TTL_SECONDS)


def _create_demo_grant(key: DemoKey) -> Grant:
    options = PublicOptions(origins=key.origins, allow_values=True)
    public = PublicGrant("demo", key.dataset, options, secrets.token_urlsafe(32))
    return Grant("public", key.dataset, public.key_id, public)


class ApiKeyCache:
    """The grants of all keys, reloaded on demand when older than CACHE_TTL_SECONDS."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._configured_digest = hash_key(settings.api_key.encode()) if settings.api_key else None
        self._demo_grants = {
            hash_key(key.key.encode()): _create_demo_grant(key) for key in settings.demo_keys
        }
        self._grants_by_digest: dict[bytes, Grant] = {}
        self._public_grants: list[PublicGrant] = []
        self._expires_at = float("-inf")
        self._load_task: asyncio.Task[None] | None = None

    @property
    def is_empty(self) -> bool:
        """True if no key was configured or stored when `get_grant` last ran."""
        return self._configured_digest is None and not self._grants_by_digest

    async def get_grant(self, key: bytes) -> Grant | None:
        """Returns the grant of `key`, or None if it is empty or unknown.

        Raises one of DATABASE_ERRORS if a reload fails. The configured key needs no reload.
        """
        digest = hash_key(key) if key else b""
        if digest == self._configured_digest:
            return ADMIN_GRANT
        if self._configured_digest and not key:
            return None
        if self._expires_at < time.monotonic():
            await self.refresh()
        return self._grants_by_digest.get(digest) or self._demo_grants.get(digest)

    async def is_known_origin(self, origin: str) -> bool:
        await self.refresh()
        return any(origin in grant.options.origins for grant in self._public_grants)

    def get_token_secrets(self, dataset: str) -> list[str]:
        """Returns the secrets of the dataset's public keys as last loaded, newest first."""
        return [grant.token_secret for grant in self._public_grants if grant.dataset == dataset]

    async def refresh(self) -> None:
        """Reloads the keys if the cache has expired."""
        requested_at = time.monotonic()
        while self._expires_at < requested_at:
            if self._load_task is None or self._load_task.done():
                self._load_task = asyncio.create_task(self._load_grants())
            await asyncio.shield(self._load_task)

    async def _load_grants(self) -> None:
        started_at = time.monotonic()
        async with asyncio.timeout(_LOAD_TIMEOUT_SECONDS):
            rows = await fetch_key_digests(self._database)
        public_grants = {
            row["id"]: PublicGrant(
                row["id"],
                row["dataset"],
                PublicOptions.model_validate_json(row["public_options"]),
                row["token_secret"],
            )
            for row in rows
            if row["scope"] == "public"
        }
        demo_grants = (grant.public for grant in self._demo_grants.values() if grant.public)
        self._public_grants = [*public_grants.values(), *demo_grants]
        self._grants_by_digest = {
            row["digest"]: Grant(
                row["scope"], row["dataset"], row["id"], public_grants.get(row["id"])
            )
            for row in rows
        }
        self._expires_at = started_at + CACHE_TTL_SECONDS
