"""Client operations on datasets, models, experiments and API keys."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

from ctxrec.client.base import BaseClient, PagedQuery, RequestFlow, quote_segment
from ctxrec.client.transports import operation, paginated
from ctxrec.client.types import (
    Dataset,
    DatasetSettings,
    Id,
    Job,
    Json,
    Key,
    KeyScope,
    ModelInfo,
    NewKey,
    PublicKeyOptions,
    Time,
    TrafficSplit,
    UserToken,
)


class AdminOperations(BaseClient):
    @paginated
    def datasets(self) -> PagedQuery[Dataset]:
        """Yields every dataset that the API key can access."""
        return PagedQuery("/datasets", "datasets", {"dataset_scoped": False})

    @operation
    def get_dataset(self) -> RequestFlow[Dataset]:
        """Returns the settings and statistics of the client's dataset."""
        return self._request(
            "GET", f"/datasets/{quote_segment(self.dataset)}", dataset_scoped=False
        )

    @operation
    def put_dataset(self, **settings: Unpack[DatasetSettings]) -> RequestFlow[Dataset]:
        """Creates the client's dataset, or changes the settings given."""
        return self._request(
            "PUT", f"/datasets/{quote_segment(self.dataset)}", settings, dataset_scoped=False
        )

    @operation
    def delete_dataset(self) -> RequestFlow[None]:
        """Deletes the client's dataset and all its data. The `default` dataset is only emptied."""
        path = f"/datasets/{quote_segment(self.dataset)}"
        return self._request("DELETE", path, dataset_scoped=False, idempotent=False)

    @paginated
    def models(self) -> PagedQuery[ModelInfo]:
        """Yields the dataset's models, ordered by name."""
        return PagedQuery("/models", "models", {})

    @operation
    def get_model(self, name: str = "default") -> RequestFlow[ModelInfo]:
        """Returns a model's live version, its training summary and its retained versions."""
        return self._request("GET", f"/models/{quote_segment(name)}")

    @operation
    def put_model(
        self, name: str, config: Mapping[str, Any], *, gate: bool | None = None
    ) -> RequestFlow[Job]:
        """Starts a job that builds `config` and serves it as `name`.

        `gate` sets the promotion gate.
        """
        return self._request(
            "PUT", f"/models/{quote_segment(name)}", config, idempotent=False, gate=gate
        )

    @operation
    def rollback_model(self, name: str, version: int | None = None) -> RequestFlow[ModelInfo]:
        """Makes an earlier version live, and pins it until the next `put_model`."""
        path = f"/models/{quote_segment(name)}/rollback"
        return self._request("POST", path, idempotent=False, version=version)

    @operation
    def delete_model(self, name: str) -> RequestFlow[None]:
        """Deletes a model with all its versions."""
        return self._request("DELETE", f"/models/{quote_segment(name)}", idempotent=False)

    @operation
    def context_similarity(
        self,
        factor: str,
        *,
        kind: Literal["cosine", "scaled"] | None = None,
        top_items: float | None = None,
        model: str | None = None,
    ) -> RequestFlow[Json]:
        """Returns the pairwise similarity of a context factor's values: `labels` and a `matrix`."""
        path = f"/contexts/{quote_segment(factor)}/similarity"
        return self._request("GET", path, kind=kind, top_items=top_items, model=model)

    @operation
    def get_split(self) -> RequestFlow[TrafficSplit]:
        """Returns the traffic split between models."""
        return self._request("GET", "/experiments/split")

    @operation
    def put_split(self, shares: Mapping[str, float]) -> RequestFlow[TrafficSplit]:
        """Assigns users to models by `shares`, such as `{"default": 90, "challenger": 10}`."""
        return self._request("PUT", "/experiments/split", {"shares": shares})

    @operation
    def delete_split(self) -> RequestFlow[None]:
        """Deletes the traffic split, so that every user gets the `default` model."""
        return self._request("DELETE", "/experiments/split")

    @operation
    def online_results(
        self,
        *,
        since: Time | None = None,
        until: Time | None = None,
        conversion_types: Sequence[str] | None = None,
        scenario: str | None = None,
    ) -> RequestFlow[Json]:
        """Returns clicks, conversions and revenue by model (`results`) and by scenario."""
        return self._request(
            "GET",
            "/experiments/results",
            since=since,
            until=until,
            conversion_types=conversion_types,
            scenario=scenario,
        )

    @paginated
    def keys(self) -> PagedQuery[Key]:
        """Yields the stored API keys, without their secrets."""
        return PagedQuery("/keys", "keys", {"dataset_scoped": False})

    @operation
    def create_key(
        self,
        scope: KeyScope,
        *,
        name: str = "",
        dataset: str | None = None,
        **options: Unpack[PublicKeyOptions],
    ) -> RequestFlow[NewKey]:
        """Creates an API key for `dataset`, or for all. Only this response contains its secret.

        A public key is for one dataset, by default the client's, and takes `options`.
        """
        dataset = dataset or (self.dataset if scope == "public" else None)
        body = {"scope": scope, "name": name, "dataset": dataset, **options}
        return self._request("POST", "/keys", body, dataset_scoped=False, idempotent=False)

    @operation
    def create_user_token(self, user_id: Id, *, expires_in: int = 86_400) -> RequestFlow[UserToken]:
        """Returns a token with which a public key can act as the user for `expires_in` seconds."""
        return self._request("POST", "/tokens", {"user_id": user_id, "expires_in": expires_in})

    @operation
    def revoke_key(self, key_id: str) -> RequestFlow[None]:
        """Revokes a key on every replica."""
        return self._request(
            "DELETE", f"/keys/{quote_segment(key_id)}", dataset_scoped=False, idempotent=False
        )
