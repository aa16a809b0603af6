"""The ingestion baseline: FastAPI with one SQLAlchemy insert per event, on an inherited socket."""

import itertools
import os
import socket
import sys

import asyncpg
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel, Field
from sqlalchemy import insert
from sqlalchemy.ext.asyncio import create_async_engine

from ctxrec_service.db.tables.events import events

app = FastAPI()
engine = create_async_engine(
    "postgresql+asyncpg://",
    async_creator=lambda: asyncpg.connect(os.environ["DATABASE_URL"]),
    pool_size=16,
)
INSERT = insert(events)
event_ids = itertools.count(1)


class Event(BaseModel):
    user_id: str
    item_id: str
    time: float = Field(alias="timestamp")
    event_type: str = "view"


@app.post("/events/{dataset_id}")
async def post_event(dataset_id: int, event: Event) -> dict[str, int]:
    async with engine.begin() as connection:
        row = {"dataset_id": dataset_id, "id": next(event_ids), **event.model_dump()}
        await connection.execute(INSERT, row)
    return {"accepted": 1}


if __name__ == "__main__":
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    server.run([socket.socket(fileno=int(sys.argv[1]))])
