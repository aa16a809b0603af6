"""The serving baseline: FastAPI, a SQLAlchemy history query, `implicit` and a response model.

Run as `python -m benchmarks.baseline_serving SOCKET_DESCRIPTOR MODEL_DIRECTORY`.
"""

import gc
import json
import os
import socket
import sys
from pathlib import Path

import asyncpg
import numpy as np
import uvicorn
from fastapi import FastAPI
from implicit.nearest_neighbours import CosineRecommender
from pydantic import BaseModel
from scipy.sparse import csr_matrix
from sqlalchemy import bindparam, select
from sqlalchemy.ext.asyncio import create_async_engine

from ctxrec_service.db.tables.events import events

model_directory = Path(sys.argv[2])
model = CosineRecommender.load(model_directory / "model.npz")
item_ids = json.loads((model_directory / "items.json").read_text())
item_indices = {item_id: position for position, item_id in enumerate(item_ids)}

app = FastAPI()
engine = create_async_engine(
    "postgresql+asyncpg://",
    async_creator=lambda: asyncpg.connect(os.environ["DATABASE_URL"]),
    pool_size=16,
)
HISTORY_QUERY = select(events.c.item_id).where(
    events.c.dataset_id == int(os.environ["DATASET_ID"]), events.c.user_id == bindparam("user_id")
)


class Item(BaseModel):
    item_id: str
    score: float


class RecommendationResponse(BaseModel):
    items: list[Item]


@app.get("/recommendations")
async def recommend(user_id: str, n: int = 10) -> RecommendationResponse:
    async with engine.connect() as connection:
        history = await connection.scalars(HISTORY_QUERY, {"user_id": user_id})
    seen = [item_indices[item_id] for item_id in history if item_id in item_indices]
    row = csr_matrix((np.ones(len(seen)), seen, [0, len(seen)]), shape=(1, len(item_ids)))
    items, scores = model.recommend(0, row, N=n)
    pairs = zip(items.tolist(), scores.tolist(), strict=True)
    return RecommendationResponse(
        items=[Item(item_id=item_ids[item], score=score) for item, score in pairs]
    )


if __name__ == "__main__":
    gc.freeze()  # as ctxrec does
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False))
    server.run([socket.socket(fileno=int(sys.argv[1]))])
