"""The `/exports` route."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from ctxrec_service.datasets.repository import get_dataset_by_name
from ctxrec_service.exports.formats import FORMATS, FormatName
from ctxrec_service.exports.repository import SOURCES, SourceName
from ctxrec_service.http.dependencies import AppDatabase
from ctxrec_service.http.permissions import requires
from ctxrec_service.http.schemas import DEFAULT_DATASET, DatasetName

router = APIRouter(tags=["exports"])


@router.get(
    "/exports",
    response_class=StreamingResponse,
    responses={200: {"content": {format.media_type: {} for format in FORMATS.values()}}},
)
@requires("read")
async def export_events(
    database: AppDatabase,
    name: DatasetName = DEFAULT_DATASET,
    format: Annotated[
        FormatName, Query(description="`csv` escapes spreadsheet formulas")
    ] = "jsonl",
    kind: Annotated[SourceName, Query(description="`users` exports user attributes")] = "events",
) -> StreamingResponse:
    """Streams all events and impressions, or all users, as a file that `/imports` reads back."""
    async with database.engine.connect() as connection:
        dataset = await get_dataset_by_name(connection, name)
    export_format = FORMATS[format]
    stem = dataset.name if kind == "events" else f"{dataset.name}-{kind}"
    headers = {"Content-Disposition": f'attachment; filename="{stem}.{format}"'}
    return StreamingResponse(
        export_format.stream(database, dataset.id, SOURCES[kind]),
        200,
        headers,
        export_format.media_type,
    )
