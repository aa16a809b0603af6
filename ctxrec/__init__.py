"""Context-aware k-NN recommendations: `read` a log, then `fit`, `describe` or `evaluate`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctxrec.data.interactions import Interactions as Interactions
    from ctxrec.data.settings import LogSettings as LogSettings
    from ctxrec.errors import InputError as InputError
    from ctxrec.evaluation.evaluator import evaluate as evaluate
    from ctxrec.fitting import fit as fit
    from ctxrec.inputs import describe as describe
    from ctxrec.io.read import read as read
    from ctxrec.io.scan import scan as scan
    from ctxrec.model import Model as Model

# Imported lazily, so that the client and the CLI start without NumPy or Numba.
_EXPORTS = {
    "InputError": "ctxrec.errors",
    "Interactions": "ctxrec.data.interactions",
    "LogSettings": "ctxrec.data.settings",
    "Model": "ctxrec.model",
    "describe": "ctxrec.inputs",
    "evaluate": "ctxrec.evaluation.evaluator",
    "fit": "ctxrec.fitting",
    "read": "ctxrec.io.read",
    "scan": "ctxrec.io.scan",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'ctxrec' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted(_EXPORTS)
