"""Request and response bodies of the item routes."""

from datetime import tzinfo
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from ctxrec.data.catalogue import Description, Embedding, Item, Scalar, Scalars, Text
from ctxrec.limits import MAX_ATTRIBUTES, MAX_FILTER_TERMS
from ctxrec.schema import Label
from ctxrec_service.http.schemas import Id, StrictModel, TimeInput, TimeOutput, parse_time_field

MAX_BATCH_ITEMS = 10_000

_EXAMPLE: dict[str, Any] = {
    "item_id": "tent-2",
    "title": "Tent",
    "categories": ["camping"],
    "attributes": {"kg": 2},
}


class ItemChange(StrictModel):
    """A partial update: omitted fields are unchanged, and null resets a field."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    item_id: Id
    title: Text | None = None
    description: Description | None = None
    embedding: Embedding | None = None
    """A vector of your own. All embeddings of a dataset have the same length."""
    categories: Annotated[list[Id], Field(max_length=MAX_FILTER_TERMS)] | None = None
    attributes: (
        Annotated[dict[Label, Scalar | Scalars | None], Field(max_length=MAX_ATTRIBUTES)] | None
    ) = None
    available: StrictBool | None = None
    available_from: TimeInput | None = None
    available_until: TimeInput | None = None

    def to_item(self, zone: tzinfo) -> Item:
        """Returns an `Item` with the same fields set. Times without an offset are in `zone`."""
        fields: dict[str, Any] = {
            "item_id": self.item_id,
            "title": self.title,
            "description": self.description,
            "embedding": self.embedding,
            "categories": self.categories or [],
            "attributes": {
                name: value for name, value in (self.attributes or {}).items() if value is not None
            },
            "available": self.available is not False,
        }
        for name in ("available_from", "available_until"):
            value = getattr(self, name)
            fields[name] = None if value is None else parse_time_field(name, value, zone)
        return Item.model_construct(self.model_fields_set, **fields)


class StoredItem(BaseModel):
    item_id: str
    title: str | None = None
    description: str | None = None
    embedding: list[float] | None = None
    categories: list[str] = []
    attributes: dict[str, Any] = {}
    available: bool = True
    available_from: TimeOutput | None = None
    available_until: TimeOutput | None = None


class ItemPage(BaseModel):
    items: list[StoredItem]
    next_cursor: str | None


class ItemReceipt(BaseModel):
    accepted: int
