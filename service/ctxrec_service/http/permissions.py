"""Route permissions. A route that declares none requires an unrestricted admin key."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, get_args

KeyScope = Literal["public", "read", "write", "admin"]
# Each scope includes those before it. `auth/public/policy.py` lists a public key's routes.
SCOPE_RANKS = {scope: rank for rank, scope in enumerate(get_args(KeyScope))}


class DatasetScope(Enum):
    """How a route selects its dataset, and so whether a single-dataset key may call it."""

    QUERY = auto()  # ?dataset=NAME
    PATH = auto()  # /datasets/{name}
    FILTERED = auto()  # the route itself filters by `request.scope["key_dataset"]`, if needed
    GLOBAL = auto()  # all datasets, so a single-dataset key is rejected


class Permission(NamedTuple):
    scope: KeyScope
    dataset_scope: DatasetScope = DatasetScope.QUERY


PUBLIC_PATHS = frozenset({"/health/live", "/health/ready", "/ctxrec.js"})
DEFAULT_PERMISSION = Permission("admin", DatasetScope.GLOBAL)


def requires[F: Callable[..., Any]](
    scope: KeyScope, dataset_scope: DatasetScope = DatasetScope.QUERY
) -> Callable[[F], F]:
    """Declares the permission of a route's endpoint. Put it below the router's decorator."""

    def set_permission(endpoint: F) -> F:
        vars(endpoint)["permission"] = Permission(scope, dataset_scope)
        return endpoint

    return set_permission


def get_permission(endpoint: object) -> Permission:
    """Returns the declared permission, or the strictest one if there is none."""
    return getattr(endpoint, "permission", DEFAULT_PERMISSION)
