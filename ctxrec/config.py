"""Model configs: what `fit` and `PUT /models/{name}` take."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, TypeAdapter, ValidationError, model_validator

from ctxrec.errors import InputError, format_error_detail
from ctxrec.limits import MAX_EVENT_TYPES, MAX_NEIGHBOURS, MAX_SEGMENTS
from ctxrec.schema import Label, Schema

Days = Annotated[float, Field(ge=1e-6, le=1e15, strict=True)]
NeighbourCount = Annotated[int, Field(ge=1, le=MAX_NEIGHBOURS, strict=True)]
OverlapCount = Annotated[int, Field(ge=1, le=10_000, strict=True)]
EventTypeList = Annotated[list[Label], Field(min_length=1, max_length=MAX_EVENT_TYPES)]
ApplyTo = Literal["history", "matrix", "both"]


class Decay(Schema):
    """Weights each event by its age."""

    function: Literal["exponential", "gaussian", "linear"] = "exponential"
    half_life_days: Days
    apply_to: ApplyTo = "history"
    end_of_time: Literal["user", "global"] = "user"
    """Ages are measured from the user's newest event (`user`), or the end of the log (`global`)."""


class SimilarityMatrix(Schema):
    """How much each context (a column) counts for each target context (a row)."""

    labels: Annotated[list[Label], Field(min_length=1, max_length=MAX_SEGMENTS + 2)]
    matrix: list[list[Annotated[float, Field(ge=0, le=1e6, strict=True)]]]

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        size = len(self.labels)
        if len(set(self.labels)) != size:
            raise ValueError("labels must be distinct")
        if len(self.matrix) != size or any(len(row) != size for row in self.matrix):
            raise ValueError(f"matrix must have {size} rows of {size} numbers, one for each label")
        return self


class Segmentation(Schema):
    """Weights each event by the similarity of its context to the target context."""

    factor: Label
    """`hour`, `daytime`, `day_of_week`, `month`, `season`, `random`, or a context key."""
    similarity: Literal["cosine", "scaled", "identity", "ones"] | SimilarityMatrix = "cosine"
    apply_to: ApplyTo = "matrix"
    top_items: Annotated[float, Field(gt=0, le=1, strict=True)] = 1.0
    """The fraction of items, most popular first, on which contexts are compared."""
    segments: Annotated[int, Field(ge=1, le=MAX_SEGMENTS, strict=True)] = 4
    """The number of segments of the `random` factor."""
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True)] = 0


class RepeatAfter(Schema):
    after_days: Days


Repeats = (
    StrictBool | Annotated[dict[Label, StrictBool | RepeatAfter], Field(max_length=MAX_EVENT_TYPES)]
)


class BaseConfig(Schema):
    repeats: Repeats = False
    """Whether items in the user's history may be returned. By event type, with `*` for the rest:
    `{"view": true, "purchase": {"after_days": 30}, "*": false}`."""
    fill: StrictBool = True
    """Whether popular items complete a short list."""


class Objective(Schema):
    """What the model ranks for. All positive events remain its input."""

    event_types: EventTypeList | None = None
    """The event types that count as targets, such as `["purchase"]`. By default, all."""
    value: StrictBool | Label = False
    """Whether a target counts by its event's `value`; or the numeric item attribute to count by."""


class AutoConfig(BaseConfig):
    """Learns from the log how much recency, sequence, trend and context matter."""

    algorithm: Literal["auto"] = "auto"
    repeats: Repeats | Literal["auto"] = "auto"  # type: ignore[assignment]
    """As for other models. With `"auto"`, the build decides from the log."""
    objective: Objective | None = Field(None, exclude_if=lambda objective: objective is None)
    """By default, targets count by the dataset's `event_weights`."""


class KnnConfig(BaseConfig):
    decay: Decay | None = None
    segmentation: Segmentation | None = None


class ItemKnnConfig(KnnConfig):
    """Items similar to those in the history."""

    algorithm: Literal["item_knn"] = "item_knn"
    k: NeighbourCount = 10
    normalize: StrictBool = True
    """Scales each item's neighbours to Euclidean length 1."""
    binary: StrictBool = False
    """Computes item similarity on a binary matrix, ignoring counts and weights."""

    @model_validator(mode="after")
    def _validate_binary(self) -> Self:
        if self.binary and self.decay and self.decay.apply_to != "history":
            raise ValueError(
                "binary=true would discard decay on the matrix; set decay.apply_to='history'"
            )
        return self


class UserKnnConfig(KnnConfig):
    """Items of the users most similar to the history."""

    algorithm: Literal["user_knn"] = "user_knn"
    k: NeighbourCount = 25


class RatingKnnConfig(BaseConfig):
    """Ratings predicted from the recent ratings of users with correlated ratings."""

    algorithm: Literal["rating_knn"] = "rating_knn"
    k: NeighbourCount = 20
    min_overlap: OverlapCount = 2
    window_days: Days | None = None
    previous_years: Annotated[int, Field(ge=0, le=100, strict=True)] = 0

    @model_validator(mode="after")
    def _validate_window(self) -> Self:
        if self.previous_years and self.window_days is None:
            raise ValueError("previous_years needs window_days")
        return self


class ReviewKnnConfig(BaseConfig):
    """Items whose ratings correlate with those that the user recently reviewed."""

    algorithm: Literal["review_knn"] = "review_knn"
    event_types: EventTypeList = Field(default_factory=lambda: ["review", "comment"])
    window_days: Days = 7
    half_life_days: Days = 7
    min_overlap: OverlapCount = 2


class PopularConfig(BaseConfig):
    """The items with the highest total weight, optionally decayed by age."""

    algorithm: Literal["popular"] = "popular"
    half_life_days: Days | None = None


ModelConfig = Annotated[
    AutoConfig | ItemKnnConfig | UserKnnConfig | RatingKnnConfig | ReviewKnnConfig | PopularConfig,
    Field(discriminator="algorithm"),
]
_ADAPTER: TypeAdapter[ModelConfig] = TypeAdapter(ModelConfig)


def parse_config(config: ModelConfig | Mapping[str, Any]) -> ModelConfig:
    """Returns the validated config, or raises InputError naming the invalid fields."""
    try:
        return _ADAPTER.validate_python(config)
    except ValidationError as error:
        raise InputError(f"model config: {format_error_detail(error.errors())}") from None
