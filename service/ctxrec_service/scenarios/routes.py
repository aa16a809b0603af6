"""Routes that store, list and delete scenarios."""

from typing import Annotated

from fastapi import APIRouter, Body, Path

from ctxrec.errors import InputError
from ctxrec.ranking.pins import validate_pins
from ctxrec_service.datasets.dependencies import CurrentDataset
from ctxrec_service.http.dependencies import Transaction
from ctxrec_service.http.permissions import requires
from ctxrec_service.http.routing import RawBodyRoute, document_body_as, validate_body
from ctxrec_service.http.schemas import NAME_PATTERN
from ctxrec_service.scenarios import repository
from ctxrec_service.scenarios.schemas import BUILT_IN_SCENARIOS, Scenario, ScenarioList

router = APIRouter(prefix="/scenarios", tags=["scenarios"], route_class=RawBodyRoute)

ScenarioName = Annotated[str, Path(pattern=NAME_PATTERN, description="The scenario's name")]


@router.get("", response_model_exclude_unset=True)
@requires("read")
async def list_scenarios(dataset: CurrentDataset, connection: Transaction) -> ScenarioList:
    """Lists the dataset's stored and built-in scenarios, sorted by name."""
    return ScenarioList(scenarios=await repository.list_scenarios(connection, dataset.id))


@router.get("/{name}", response_model_exclude_unset=True)
@requires("read")
async def get_scenario(
    name: ScenarioName, dataset: CurrentDataset, connection: Transaction
) -> Scenario:
    """Returns the scenario's name, its kind and the fields that it sets."""
    return await repository.get_scenario(connection, dataset.id, name)


@router.put("/{name}", response_model_exclude_unset=True)
@requires("admin")
async def put_scenario(
    name: ScenarioName,
    body: Annotated[bytes, document_body_as(Scenario), Body()],
    dataset: CurrentDataset,
    connection: Transaction,
) -> Scenario:
    """Creates or replaces a scenario. It applies to the next request on every replica."""
    scenario = await validate_body(Scenario.model_validate, body)
    validate_pins(scenario.pins or (), dataset.settings.zone)
    if built_in := BUILT_IN_SCENARIOS.get(name):
        if "kind" in scenario.model_fields_set and scenario.kind != built_in.kind:
            raise InputError(f"kind: the scenario {name!r} must keep its kind; use another name")
        scenario = scenario.model_copy(update={"kind": built_in.kind})
    await repository.put_scenario(connection, dataset.id, name, scenario)
    return await repository.get_scenario(connection, dataset.id, name)


@router.delete("/{name}", status_code=204)
@requires("admin")
async def delete_scenario(
    name: ScenarioName, dataset: CurrentDataset, connection: Transaction
) -> None:
    """Deletes a stored scenario. Under a built-in name, that restores the built-in scenario."""
    await repository.delete_scenario(connection, dataset.id, name)
