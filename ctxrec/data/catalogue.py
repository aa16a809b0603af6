"""The schema of a catalogue item, and category paths such as `Kitchen > Glass`."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import Annotated

from pydantic import Field, StrictBool, StrictFloat, StrictInt

from ctxrec.limits import MAX_FILTER_TERMS
from ctxrec.schema import NO_NUL_PATTERN, Label, Schema

MAX_TEXT_LENGTH = 4_096
MAX_DESCRIPTION_LENGTH = 65_536
MAX_EMBEDDING_LENGTH = 4_096
Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH, pattern=NO_NUL_PATTERN)]
Number = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)] | StrictFloat
Scalar = StrictBool | Number | Text
Scalars = Annotated[list[Scalar], Field(max_length=MAX_FILTER_TERMS)]
Categories = Annotated[list[Label], Field(max_length=MAX_FILTER_TERMS)]
Description = Annotated[str, Field(max_length=MAX_DESCRIPTION_LENGTH, pattern=NO_NUL_PATTERN)]
Embedding = Annotated[
    list[Annotated[float, Field(ge=-1e30, le=1e30)]],
    Field(min_length=1, max_length=MAX_EMBEDDING_LENGTH),
]


class Item(Schema):
    """A catalogue entry. It is available while `available_from <= at < available_until`."""

    item_id: Label
    title: Text | None = None
    description: Description | None = None
    embedding: Embedding | None = None
    """All embeddings of a catalogue have the same length."""
    categories: Categories = Field(default_factory=list)
    attributes: dict[Label, Scalar | Scalars] = Field(default_factory=dict)
    available: bool = True
    available_from: float | None = None
    available_until: float | None = None
    created_at: float | None = None
    """When it entered the catalogue; the service sets this. Only `new_items` reads it."""


_PATH_SEPARATOR = " > "
# A large catalogue has far fewer categories than items.
_CACHED_PATHS = 16_384


def split_path(category: str) -> list[str]:
    """The segments of a path. A name such as `>50%`, with an empty segment, is not a path."""
    segments = [segment.strip() for segment in category.split(">")]
    return segments if len(segments) > 1 and all(segments) else [category]


@lru_cache(_CACHED_PATHS)
def normalize_path(category: str) -> str:
    """`Kitchen>Glass` is `Kitchen > Glass`."""
    return _PATH_SEPARATOR.join(split_path(category)) if ">" in category else category


def list_ancestors(categories: Iterable[str]) -> list[str]:
    """The distinct proper prefixes of the paths among `categories`."""
    return list(dict.fromkeys(chain.from_iterable(map(_list_prefixes, categories))))


@lru_cache(_CACHED_PATHS // 4)
def _list_prefixes(category: str) -> tuple[str, ...]:
    path = split_path(category)
    return tuple(_PATH_SEPARATOR.join(path[:depth]) for depth in range(1, len(path)))
