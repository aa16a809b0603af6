"""Response schemas and limits of the `/models` routes."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from ctxrec_service.http.schemas import TimeOutput

MAX_MODELS = 200

VersionKind = Literal["full", "tables", "popularity"]


class ModelVersion(BaseModel):
    version: int
    live: bool
    kind: VersionKind = Field(
        description="What was recomputed: everything (`full`), everything except the trained "
        "weights (`tables`), or only the popularity statistics (`popularity`)"
    )
    config: dict[str, Any]
    events: int
    data_through: TimeOutput | None = Field(description="The timestamp of its newest event")
    build_seconds: float
    bytes: int
    created_at: datetime


class ModelInfo(BaseModel):
    name: str
    version: int | None = Field(description="The live version; null before the first build")
    config: dict[str, Any] | None = Field(description="The live version's config")
    data_through: TimeOutput | None = Field(
        description="The timestamp of the live version's newest event"
    )
    summary: dict[str, Any] | None = Field(
        description="The live version's build statistics and training results"
    )
    last_error: str | None = Field(
        description="Why the last build failed, or which input of the config the dataset lacks"
    )
    pinned: bool = Field(description="Rolled back, and not rebuilt until the next PUT")
    gate: bool = Field(description="Whether new versions must be no worse than the live one")
    rollback_to: int | None = Field(description="The version that a rollback would pin")
    versions: list[ModelVersion] = Field(description="The retained versions, newest first")


class ModelPage(BaseModel):
    models: list[ModelInfo]
    next_cursor: str | None
