"""The evaluation plan: the argument of `evaluate` and the body of `POST /evaluate`."""

import math
import re
from collections.abc import Mapping
from copy import deepcopy
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    StrictBool,
    StrictFloat,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from ctxrec.config import BaseConfig, ModelConfig, parse_config
from ctxrec.errors import InputError, format_error_detail
from ctxrec.limits import MAX_EVENT_TYPES
from ctxrec.schema import Label, Schema

MAX_RUNS = 1_000
MAX_FOLDS = 20
MAX_UPDATES = 1_000
MAX_CUTOFF = 100_000
MAX_CUTOFFS = 10
MAX_FACTORS = 40
MAX_TEST_USERS = 100_000
MAX_CONFIG_BYTES = 4_000_000

DEFAULT_MODELS: list[dict[str, Any]] = [
    {"algorithm": "auto"},
    {"algorithm": "item_knn"},
    {"algorithm": "item_knn", "decay": {"half_life_days": 7}},
    {"algorithm": "user_knn"},
    {"algorithm": "popular"},
    {"algorithm": "popular", "half_life_days": 7},
]

CaseMetric = Literal["recall", "precision", "map", "ndcg", "mrr", "auc"]
Fraction = Annotated[float, Field(gt=0, lt=1, strict=True)]
FoldCount = Annotated[int, Field(ge=1, le=MAX_FOLDS, strict=True)]
Cutoff = Annotated[int, Field(ge=1, le=MAX_CUTOFF, strict=True)]
UpdateCount = Annotated[int, Field(ge=0, le=MAX_UPDATES, strict=True)]
EventTypes = Annotated[list[Label], Field(min_length=1, max_length=MAX_EVENT_TYPES)]
UserId = Annotated[Label, BeforeValidator(lambda id_: str(id_) if type(id_) is int else id_)]
TimeInput = Annotated[
    Label | StrictFloat,
    BeforeValidator(lambda time: time.isoformat() if hasattr(time, "isoformat") else time),
]


class BaseProtocol(Schema):
    # Checkpoint keys hash a protocol's dump, so `exclude_if` omits newer fields at their default.
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True)] = 0
    max_cases: Annotated[int, Field(ge=1, le=10**9, strict=True)] | None = None
    """Scores a seeded sample of each fold's cases, where there are more."""
    target_event_types: EventTypes | None = Field(None, exclude_if=lambda types: types is None)
    """Only events of these types are targets. Training and histories keep all types."""


class LeaveLastOut(BaseProtocol):
    """Some users are held out of training whole, and each one's last event is a target."""

    kind: Literal["leave_last_out"] = "leave_last_out"
    test_ratio: Fraction = 0.1
    test_users: Annotated[list[UserId], Field(max_length=MAX_TEST_USERS)] | None = None
    """The users to hold out, in place of a random `test_ratio`."""
    folds: FoldCount | SkipJsonSchema[None] = Field(None, exclude_if=lambda count: count is None)
    """How many times to draw test users. By default, enough disjoint folds for 2,000 cases."""
    disjoint: StrictBool = Field(False, exclude_if=lambda disjoint: not disjoint)
    """Whether the given `folds` share no user. Otherwise each has its own seed, from `seed` up."""

    @model_validator(mode="after")
    def _validate_folds(self) -> Self:
        if self.test_users is not None and (self.folds or 1) > 1:
            raise ValueError("test_users defines a single fold; omit either test_users or folds")
        return self


class LastOfEachUser(BaseProtocol):
    """Every user's last event is a target, and all the others train."""

    kind: Literal["last_of_each_user"] = "last_of_each_user"


class TimeSplit(BaseProtocol):
    """Trains before a cut, and each later event is a target. This is what production sees."""

    kind: Literal["time_split"] = "time_split"
    test_ratio: Fraction = 0.1
    """The fraction of events, the newest, that follows the cut."""
    cut: TimeInput | None = None
    """The time of the cut, in place of `test_ratio`."""
    folds: FoldCount = 1
    """Rolling cuts: the later events in this many parts, each trained on all before it."""
    updates: UpdateCount = Field(0, exclude_if=lambda count: count == 0)
    """How many times `Model.update` runs during each fold's test period. With 0 it is frozen."""


class Window(BaseProtocol):
    """Trains before `start`; a user's items from `start` until `end` are relevant."""

    kind: Literal["window"] = "window"
    start: TimeInput
    end: TimeInput


def _normalize_protocol(protocol: Any) -> Any:
    if isinstance(protocol, str):
        return {"kind": protocol}
    return {"kind": "leave_last_out", **protocol} if isinstance(protocol, Mapping) else protocol


Protocol = Annotated[
    LeaveLastOut | LastOfEachUser | TimeSplit | Window,
    Field(discriminator="kind"),
    BeforeValidator(_normalize_protocol),
]
_PROTOCOL_ADAPTER: TypeAdapter[Protocol] = TypeAdapter(Protocol)
_PROTOCOL_PREFIX = "protocol."
_FIXED_PATHS = ("protocol", "protocol.kind", "protocol.test_users")


class PlannedRun(NamedTuple):
    """One model with one combination of the grid's values."""

    config: ModelConfig
    protocol: Protocol
    swept: dict[str, JsonValue]


def select_protocol_values(swept: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    return {path: value for path, value in swept.items() if path.startswith(_PROTOCOL_PREFIX)}


class Plan(Schema):
    models: Annotated[list[ModelConfig], Field(min_length=1, max_length=MAX_RUNS)] | None = None
    """By default a set of six models, or `item_knn` if the grid has model-specific settings."""
    grid: dict[Label, Annotated[list[JsonValue], Field(min_length=1)]] = Field(
        default_factory=dict, max_length=32
    )
    """Values by path, such as `decay.half_life_days` or `protocol.test_ratio`.
    Every combination runs on every model."""
    protocol: Protocol = LeaveLastOut()
    n: Cutoff = 5
    """The length of a list."""
    cutoffs: Annotated[list[Cutoff], Field(max_length=MAX_CUTOFFS)] = Field(default_factory=list)
    """Further lengths, whose metrics are named like `precision@10`."""
    metric: CaseMetric = "recall"
    """What gains, breakdowns, the winner and verdicts are measured in, at `n`."""
    controls: StrictBool = True
    """Whether to run each config's context-free base, and a segmentation's controls, beside it."""
    factors: Annotated[list[Label], Field(max_length=MAX_FACTORS)] | None = None
    """The factors to ablate. By default all with the default models, and otherwise none."""

    @model_validator(mode="before")
    @classmethod
    def _complete_models_from_grid(cls, plan: Any) -> Any:
        """Lets `"decay": {"function": "linear"}` take its required half-life from the grid."""
        if not isinstance(plan, dict):
            return plan
        models, grid = plan.get("models"), plan.get("grid")
        if not isinstance(models, list) or not isinstance(grid, dict) or len(models) > MAX_RUNS:
            return plan
        models = deepcopy(models)
        for path in ("decay.half_life_days", "segmentation.factor"):
            part, name = path.split(".")
            if isinstance(values := grid.get(path), list) and values:
                for model in models:
                    if isinstance(model, dict) and isinstance(model.get(part), dict):
                        model[part].setdefault(name, values[0])
        return {**plan, "models": models}

    @model_validator(mode="after")
    def _validate_grid(self) -> Self:
        self.expand_grid()
        return self

    @property
    def uses_default_models(self) -> bool:
        return self.models is None and all(
            path.startswith(_PROTOCOL_PREFIX) or path in BaseConfig.model_fields
            for path in self.grid
        )

    def expand_grid(self) -> list[PlannedRun]:
        """Returns the runs, model by model, with the grid's last path changing fastest."""
        default = DEFAULT_MODELS if self.uses_default_models else [{"algorithm": "item_knn"}]
        models = self.models or list(map(parse_config, default))
        run_count = len(models) * math.prod(map(len, self.grid.values()))
        if run_count > MAX_RUNS:
            raise InputError(
                f"grid: it expands to {run_count:,} runs, and the limit is {MAX_RUNS:,}"
            )
        for path in self.grid.keys() & _FIXED_PATHS:
            raise InputError(f"grid: {path!r} cannot be swept; start an evaluation for each value")
        runs, size = [], 0
        for model, values in product(models, product(*self.grid.values())):
            runs.append(self._create_run(model, dict(zip(self.grid, values, strict=True))))
            size += len(runs[-1].config.model_dump_json())
            if size > MAX_CONFIG_BYTES:
                raise InputError(
                    f"the runs' configs exceed the limit of {MAX_CONFIG_BYTES:,} bytes"
                )
        return runs

    def _create_run(self, model: ModelConfig, swept: dict[str, JsonValue]) -> PlannedRun:
        config, protocol = model.model_dump(exclude_unset=True), {}
        config["algorithm"] = model.algorithm
        for path in sorted(swept):  # a whole `decay` before its fields
            if path.startswith(_PROTOCOL_PREFIX):
                protocol[path.removeprefix(_PROTOCOL_PREFIX)] = swept[path]
            else:
                _set_path(config, path, swept[path])
        try:
            return PlannedRun(parse_config(config), self._update_protocol(protocol), swept)
        except InputError as error:
            unknown = re.search(r"(\S+): Extra inputs are not permitted", str(error))
            cause = f"{unknown[1]}: there is no such setting" if unknown else error
            raise InputError(f"grid: {swept!r:.200} is invalid: {cause}") from None

    def _update_protocol(self, changes: dict[str, Any]) -> Protocol:
        if not changes:
            return self.protocol
        if getattr(self.protocol, "test_users", None) is not None:
            raise InputError("the protocol cannot be swept when test_users is set")
        try:
            return _PROTOCOL_ADAPTER.validate_python(self.protocol.model_dump() | changes)
        except ValidationError as error:
            raise InputError(f"protocol: {format_error_detail(error.errors())}") from None


def _set_path(config: dict[str, Any], path: str, value: JsonValue) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if config.get(parent) is None:
            config[parent] = {}
        config = config[parent]
        if not isinstance(config, dict):
            raise InputError(f"grid: there is no setting {path!r}")
    config[name] = deepcopy(value)


def parse_plan(plan: Plan | Mapping[str, Any]) -> Plan:
    """Returns the validated plan, or raises InputError naming the invalid fields."""
    try:
        return Plan.model_validate(plan if isinstance(plan, Plan) else dict(plan))
    except ValidationError as error:
        raise InputError(format_error_detail(error.errors())) from None
