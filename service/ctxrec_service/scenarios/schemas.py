"""Bodies of the scenario routes, and the fields that scenarios share with requests."""

from typing import Annotated, Any, get_args

from pydantic import BaseModel, Field

from ctxrec.limits import MAX_EVENT_TYPES, MAX_LIST_LENGTH
from ctxrec.ranking.filters import Filters
from ctxrec.ranking.request import Kind
from ctxrec_service.http.schemas import Id, Name

MAX_SCENARIOS = 200
MAX_SCENARIO_BYTES = 256 * 2**10


class ScenarioFields(Filters):
    """The fields that are both a scenario's and a request's."""

    model: Name | None = None
    """Defaults to the model that the traffic split assigns to the user, or else `default`."""
    n: Annotated[int, Field(ge=1, le=MAX_LIST_LENGTH)] = 10
    """The number of items to return."""
    exclude_event_types: Annotated[list[Id], Field(max_length=MAX_EVENT_TYPES)] | None = None
    """Overrides the model's `repeats`: a seen item is excluded only for these event types."""


class Scenario(ScenarioFields):
    kind: Kind = "personalized"
    """What the list ranks by. Under the name of a built-in scenario, it is that kind."""
    name: str | None = None
    """Read-only; it is accepted so that a response can be sent back."""
    built_in: bool = False
    """Read-only: whether this is a built-in scenario with no stored definition."""

    def to_definition(self) -> dict[str, Any]:
        """Returns `kind` and the writable fields that are set, as JSON."""
        return {"kind": self.kind} | self.model_dump(
            mode="json",
            by_alias=True,
            exclude_unset=True,
            exclude_none=True,
            exclude={"name", "built_in"},
        )


class ScenarioList(BaseModel):
    scenarios: list[Scenario]


BUILT_IN_SCENARIOS = {
    kind: Scenario(name=kind, kind=kind, built_in=True) for kind in get_args(Kind)
}
