"""Request and response schemas of the user routes."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from ctxrec.data.catalogue import Scalar, Scalars
from ctxrec.data.users import User
from ctxrec.limits import MAX_ATTRIBUTES
from ctxrec.schema import Label
from ctxrec_service.http.schemas import Id, StrictModel
from ctxrec_service.jobs.schemas import Job

MAX_BATCH_USERS = 10_000
_EXAMPLE: dict[str, Any] = {"user_id": "u1", "attributes": {"country": "DE", "age": 34}}


class UserChange(StrictModel):
    """`attributes` replaces the stored ones. If omitted they are unchanged; null clears them."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    user_id: Id
    attributes: (
        Annotated[dict[Label, Scalar | Scalars | None], Field(max_length=MAX_ATTRIBUTES)] | None
    ) = None

    def to_user(self) -> User:
        """Returns a `User` with the same fields set."""
        attributes = {k: value for k, value in (self.attributes or {}).items() if value is not None}
        return User.model_construct(
            self.model_fields_set, user_id=self.user_id, attributes=attributes
        )


class StoredUser(BaseModel):
    user_id: str
    attributes: dict[str, Any]


class UserPage(BaseModel):
    users: list[StoredUser]
    next_cursor: str | None


class UserReceipt(BaseModel):
    accepted: int


class Merge(StrictModel):
    source: Id = Field(examples=["visitor-8f3a"])
    target: Id = Field(examples=["u1"])


class Merged(BaseModel):
    user_id: str = Field(description="`target`, or the user of which it is an alias")
    moved: int


class Erasure(Job):
    """The purge job, and the result of the synchronous deletion."""

    found: bool = Field(
        description="Whether the dataset had any event, attribute or alias of the user"
    )
    deleted: int = Field(description="The number of events deleted")
