"""Client operations on events, users and items."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import Literal, Unpack

from ctxrec.client.base import (
    BaseClient,
    FilePath,
    PagedQuery,
    RequestFlow,
    Transfer,
    quote_segment,
    to_json,
)
from ctxrec.client.errors import ClientError
from ctxrec.client.transports import operation, paginated
from ctxrec.client.types import (
    Erasure,
    Event,
    FileOptions,
    Id,
    Item,
    Job,
    Json,
    Merged,
    Receipt,
    StoredEvent,
    Time,
    User,
)

_EVENTS_PER_REQUEST = 2_000
_RECORDS_PER_REQUEST = 1_000
_IDS_PER_QUERY = 20
_PAGE_SIZE = 1_000


class IngestionOperations(BaseClient):
    @operation
    def add_event(self, **event: Unpack[Event]) -> RequestFlow[Receipt]:
        """Stores one event."""
        return self._request("POST", "/interactions", _ensure_event_id(event))

    @operation
    def add_events(self, events: Iterable[Event]) -> RequestFlow[Receipt]:
        """Stores any number of events, in atomic batches of 2,000, and returns the total counts."""
        total = Receipt(accepted=0, duplicates=0)
        for batch in batched(map(_ensure_event_id, events), _EVENTS_PER_REQUEST, strict=False):
            try:
                receipt = yield from self._request("POST", "/interactions", batch)
            except ClientError as error:
                stored_count = total["accepted"] + total["duplicates"]
                error.add_note(
                    f"The first {stored_count} events are stored; rows count from there."
                )
                raise
            total["accepted"] += receipt["accepted"]
            total["duplicates"] += receipt["duplicates"]
        return total

    @paginated
    def events(self, user_id: Id | None = None) -> PagedQuery[StoredEvent]:
        """Yields the stored events, optionally of one user, in order of arrival."""
        return PagedQuery("/interactions", "events", {"user_id": user_id, "limit": _PAGE_SIZE})

    @operation
    def delete_events(
        self,
        *,
        event_id: Id | None = None,
        import_id: str | None = None,
        before: Time | None = None,
    ) -> RequestFlow[int]:
        """Deletes the events that match every argument given, and returns their count."""
        response = yield from self._request(
            "DELETE", "/interactions", event_id=event_id, import_id=import_id, before=before
        )
        return int(response["deleted"])

    @operation
    def delete_context_key(self, key: str) -> RequestFlow[Job]:
        """Starts a job that removes a context key from every event, model and report."""
        return self._request("DELETE", "/interactions/context", key=key)

    @operation
    def import_file(
        self,
        path: FilePath,
        *,
        dry_run: bool = False,
        on_bytes: Callable[[int], None] | None = None,
        **options: Unpack[FileOptions],
    ) -> RequestFlow[Job]:
        """Uploads a file of events, items or users, and returns the import job.

        `dry_run` validates without storing. `on_bytes` receives the byte count sent so far.
        """
        # An empty list would be dropped from the query string.
        params: Json = {name: "" if value in ([], ()) else value for name, value in options.items()}
        upload = Transfer(Path(path), on_bytes)
        params["filename"] = upload.path.name.encode(errors="replace").decode() or None
        return self._request("POST", "/imports", upload=upload, dry_run=dry_run, **params)

    @operation
    def download_rejected(self, job_id: str, path: FilePath) -> RequestFlow[None]:
        """Saves the rows that an import rejected to `path`, as CSV."""
        route = f"/imports/{quote_segment(job_id)}/rejected"
        return self._request("GET", route, dataset_scoped=False, download=Transfer(Path(path)))

    @operation
    def export_events(
        self,
        path: FilePath,
        format: Literal["jsonl", "csv", "parquet"] = "jsonl",
        *,
        on_bytes: Callable[[int], None] | None = None,
    ) -> RequestFlow[None]:
        """Saves every event to `path`, in a file that `import_file` reads back unchanged."""
        return self._request(
            "GET", "/exports", download=Transfer(Path(path), on_bytes), format=format
        )

    @operation
    def put_users(self, users: Iterable[User]) -> RequestFlow[int]:
        """Creates users, or replaces their attributes, and returns the user count."""
        return self._put_records("/users", users)

    @paginated
    def users(self, user_id: Id | None = None) -> PagedQuery[User]:
        """Yields the users that were put or imported, ordered by id, or only `user_id`."""
        return PagedQuery("/users", "users", {"user_id": user_id, "limit": _PAGE_SIZE})

    @operation
    def export_users(
        self,
        path: FilePath,
        format: Literal["jsonl", "csv", "parquet"] = "jsonl",
        *,
        on_bytes: Callable[[int], None] | None = None,
    ) -> RequestFlow[None]:
        """Saves every user's attributes to `path`, in a file that `import_file` reads back."""
        download = Transfer(Path(path), on_bytes)
        return self._request("GET", "/exports", download=download, format=format, kind="users")

    @operation
    def erase_user(self, user_id: Id) -> RequestFlow[Erasure]:
        """Deletes the user's events and attributes, and returns the job that purges derived data.

        `found` is false if the dataset had no event, attribute or alias of the user.
        """
        return self._request("DELETE", "/users", user_id=user_id)

    @operation
    def merge_users(self, source: Id, target: Id) -> RequestFlow[Merged]:
        """Moves `source`'s events and attributes to `target`, and keeps `source` as an alias."""
        return self._request("POST", "/users/merge", {"source": source, "target": target})

    @operation
    def put_items(self, items: Iterable[Item]) -> RequestFlow[int]:
        """Creates items, or updates the fields given, and returns the item count."""
        return self._put_records("/items", items)

    def _put_records(self, path: str, records: Iterable[object]) -> RequestFlow[int]:
        accepted = 0
        for batch in batched(records, _RECORDS_PER_REQUEST, strict=False):
            accepted += (yield from self._request("PUT", path, batch))["accepted"]
        return accepted

    @paginated
    def items(self, *, search: str | None = None, category: str | None = None) -> PagedQuery[Item]:
        """Yields the catalogue, ordered by id. `search` is a substring of a title or an id."""
        params = {"search": search, "category": category, "limit": _PAGE_SIZE}
        return PagedQuery("/items", "items", params)

    @operation
    def delete_items(self, item_ids: Sequence[Id]) -> RequestFlow[int]:
        """Deletes catalogue entries, and returns their count."""
        deleted = 0
        ids = [item_ids] if isinstance(item_ids, str) else item_ids
        for batch in batched(ids, _IDS_PER_QUERY, strict=False):
            deleted += (yield from self._request("DELETE", "/items", item_id=batch))["deleted"]
        return deleted


def _ensure_event_id(event: Event) -> Event:
    """Adds a missing `event_id`: a hash of the fields, or random if there is no timestamp.

    Retries are thus idempotent, and so is resending an event that has a timestamp.
    """
    if event.get("event_id") is not None:
        return event
    if event.get("timestamp") is None:
        return event | {"event_id": secrets.token_hex(16)}
    fields = {name: value for name, value in event.items() if value is not None}
    fields.pop("value", None)  # it does not identify an event
    fields |= {name: str(fields.get(name)) for name in ("user_id", "item_id")}
    fields["context"] = sorted((event.get("context") or {}).items())
    digest = hashlib.blake2b(to_json(sorted(fields.items())), digest_size=16)
    return event | {"event_id": digest.hexdigest()}
