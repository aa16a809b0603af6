"""Progress callbacks."""

from collections.abc import Callable

Progress = Callable[[float], None]
"""Called with the completed fraction of the work, from 0 to 1."""


def ignore_progress(fraction: float) -> None:
    """The callback for callers that pass none."""
