"""The service's configuration, read from `CTXREC_*` environment variables."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from ctxrec.limits import DEFAULT_PARTITION_EVENTS, MIN_PARTITION_EVENTS


def _get_default_data_dir() -> Path:
    if os.geteuid() == 0:
        return Path("/var/lib/ctxrec")
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "ctxrec"


def parse_path_prefix(text: str) -> str:
    """Returns `/a/b` for `a/b/`, and "" for `/`. Raises ValueError unless it is a plain path."""
    prefix = f"/{text.removeprefix('/')}".removesuffix("/")
    if not re.fullmatch(r"(/(?!\.\.?(/|$))[\w.~@:+-]+)*", prefix, re.ASCII):
        raise ValueError(f"expected a URL path such as /ctxrec, not {text!r:.80}")
    return prefix


class DemoKey(BaseModel):
    key: str
    dataset: str
    origins: list[str]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CTXREC_", env_ignore_empty=True)

    # If empty, `ctxrec serve` starts an embedded PostgreSQL and sets this to its URL.
    database_url: str = Field(default="", repr=False)
    # The maximum number of connections in each of a process's pools.
    database_pool_size: int = Field(default=8, ge=2)
    # An admin key that is not stored in the database.
    api_key: str = Field(default="", repr=False, pattern=r"^[!-~]*$")
    # Set by `ctxrec demo`: public keys for its storefront. They are not stored, and unlike stored
    # keys they do not make authentication required.
    demo_keys: list[DemoKey] = Field(default=[], repr=False)
    # The limit of concurrent requests per API process. See `RequestLimitMiddleware`.
    requests_max: int = Field(default=512, ge=1)
    # The proxies whose X-Forwarded-For gives a client's IP address, for a public key's rate limit.
    trusted_proxies: str = "127.0.0.0/8,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,::1,fc00::/7"
    # The path prefix under which a reverse proxy publishes the service.
    root_path: Annotated[str, AfterValidator(parse_path_prefix)] = ""
    log_requests: bool = False
    data_dir: Path = Field(default_factory=_get_default_data_dir)
    # A job fails if its process exceeds this. Default: 80% of the machine's or container's memory.
    job_memory_mb: int | None = Field(default=None, ge=1)
    # A job reads a larger log in partitions of about this many events, through temporary files.
    partition_events: int = Field(default=DEFAULT_PARTITION_EVENTS, ge=MIN_PARTITION_EVENTS)
    # The Dask scheduler for evaluations and partitioned builds. If None, they run in the job.
    dask_scheduler: str | None = None

    @property
    def cache_dir(self) -> Path:
        return self.data_dir / "cache"
