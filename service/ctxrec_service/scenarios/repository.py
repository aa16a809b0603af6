"""Reads and writes a dataset's scenarios."""

import orjson
from sqlalchemy import delete, func, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.errors import InputError
from ctxrec_service.datasets.repository import block_dataset_deletion
from ctxrec_service.db.tables.models import models
from ctxrec_service.db.tables.scenarios import scenario_revisions, scenarios
from ctxrec_service.errors import ConflictError, NotFoundError
from ctxrec_service.scenarios.schemas import (
    BUILT_IN_SCENARIOS,
    MAX_SCENARIO_BYTES,
    MAX_SCENARIOS,
    Scenario,
)


async def list_scenarios(connection: AsyncConnection, dataset_id: int) -> list[Scenario]:
    """Returns the stored and built-in scenarios, sorted by name."""
    by_name = BUILT_IN_SCENARIOS | await _read_stored(connection, dataset_id=dataset_id)
    return [by_name[name] for name in sorted(by_name)]


async def get_scenario(connection: AsyncConnection, dataset_id: int, name: str) -> Scenario:
    """Returns the stored or else built-in scenario `name`, or raises NotFoundError."""
    stored = await _read_stored(connection, dataset_id=dataset_id, name=name)
    if (scenario := stored.get(name) or BUILT_IN_SCENARIOS.get(name)) is None:
        raise NotFoundError(f"There is no scenario {name!r}; GET /scenarios lists them")
    return scenario


async def put_scenario(
    connection: AsyncConnection, dataset_id: int, name: str, scenario: Scenario
) -> None:
    """Creates or replaces a scenario.

    Raises:
        InputError: Its model does not exist, or a limit is exceeded. The caller must roll back.
    """
    definition = scenario.to_definition()
    if len(orjson.dumps(definition)) > MAX_SCENARIO_BYTES:
        raise InputError(f"A scenario's JSON may take at most {MAX_SCENARIO_BYTES:,} bytes")
    await _increment_revision(connection, dataset_id)
    if scenario.model is not None:
        # The lock prevents the model's deletion until the commit.
        query = select(models.c.id).filter_by(dataset_id=dataset_id, name=scenario.model)
        if await connection.scalar(query.with_for_update(read=True, key_share=True)) is None:
            raise InputError(f"model: there is no model {scenario.model!r} in this dataset")
    statement = insert(scenarios).values(dataset_id=dataset_id, name=name, definition=definition)
    await connection.execute(
        statement.on_conflict_do_update(scenarios.primary_key, set_={"definition": definition})
    )
    count = await connection.execute(
        select(func.count()).where(scenarios.c.dataset_id == dataset_id)
    )
    if count.scalar_one() > MAX_SCENARIOS:
        raise InputError(f"A dataset may have at most {MAX_SCENARIOS} scenarios; delete one first")


async def delete_scenario(connection: AsyncConnection, dataset_id: int, name: str) -> None:
    """Raises NotFoundError for an unknown name, and ConflictError for a built-in scenario."""
    await _increment_revision(connection, dataset_id)
    if (await get_scenario(connection, dataset_id, name)).built_in:
        raise ConflictError(f"The scenario {name!r} is built in; PUT changes its rules")
    await connection.execute(delete(scenarios).filter_by(dataset_id=dataset_id, name=name))


async def _read_stored(connection: AsyncConnection, **conditions: object) -> dict[str, Scenario]:
    rows = await connection.execute(select(scenarios).filter_by(**conditions))
    return {row.name: Scenario.model_validate(row.definition | {"name": row.name}) for row in rows}


async def _increment_revision(connection: AsyncConnection, dataset_id: int) -> None:
    if not await block_dataset_deletion(connection, id=dataset_id):
        raise NotFoundError("The dataset has been deleted")
    statement = insert(scenario_revisions).values(dataset_id=dataset_id, revision=1)
    await connection.execute(
        statement.on_conflict_do_update(
            scenario_revisions.primary_key, set_={"revision": scenario_revisions.c.revision + 1}
        )
    )
