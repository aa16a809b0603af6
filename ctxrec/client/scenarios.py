"""Client operations on scenarios."""

from collections.abc import Mapping
from typing import Any

from ctxrec.client.base import BaseClient, RequestFlow, quote_segment
from ctxrec.client.transports import operation
from ctxrec.client.types import Scenario


class ScenarioOperations(BaseClient):
    @operation
    def list_scenarios(self) -> RequestFlow[list[Scenario]]:
        """Returns the stored and built-in scenarios, sorted by name."""
        return list((yield from self._request("GET", "/scenarios"))["scenarios"])

    @operation
    def get_scenario(self, name: str) -> RequestFlow[Scenario]:
        """Returns a scenario's name, its kind and the fields that it sets."""
        return self._request("GET", _get_scenario_path(name))

    @operation
    def put_scenario(self, name: str, definition: Mapping[str, Any]) -> RequestFlow[Scenario]:
        """Creates or replaces a scenario. `definition` has `kind` and any `ScenarioFields`."""
        return self._request("PUT", _get_scenario_path(name), definition)

    @operation
    def delete_scenario(self, name: str) -> RequestFlow[None]:
        """Deletes a stored scenario."""
        return self._request("DELETE", _get_scenario_path(name), idempotent=False)


def _get_scenario_path(name: str) -> str:
    return f"/scenarios/{quote_segment(name)}"
