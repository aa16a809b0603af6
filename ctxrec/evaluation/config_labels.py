"""Formats a model config as a short label."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ctxrec.config import ModelConfig


def format_config(config: ModelConfig, swept_paths: Iterable[str] = ()) -> str:
    """Returns the algorithm and its non-default settings: `item_knn, k=25, decay 7d on matrix`.

    The settings at `swept_paths` are included even if they have their default value.
    """
    settings = config.model_dump(mode="json", exclude_defaults=True)
    for path in swept_paths:
        _copy_setting(config.model_dump(mode="json"), settings, path.split("."))
    removed = [f"no {name}" for name in ("decay", "segmentation") if settings.get(name, 1) is None]
    decay, segmentation = settings.pop("decay", None), settings.pop("segmentation", None)
    parts = [config.algorithm, *_format_settings(settings), *removed]
    if decay:
        words = [f"decay {decay.pop('half_life_days'):g}d", decay.pop("function", None)]
        parts.append(_format_wrapper([*words, decay.pop("end_of_time", None)], decay))
    if segmentation:
        similarity = segmentation.pop("similarity", None)
        words = [
            f"by {segmentation.pop('factor')}",
            "own matrix" if type(similarity) is dict else similarity,
        ]
        parts.append(_format_wrapper(words, segmentation))
    return ", ".join(parts)


def _copy_setting(source: Mapping[str, Any], target: dict[str, Any], path: list[str]) -> None:
    name, *rest = path
    if rest and isinstance(source.get(name), dict):
        _copy_setting(source[name], target.setdefault(name, {}), rest)
    elif not rest and name in source:
        target.setdefault(name, source[name])


def _format_wrapper(words: list[Any], settings: dict[str, Any]) -> str:
    apply_to = settings.pop("apply_to", None)
    return " ".join(
        filter(None, [*words, *_format_settings(settings), apply_to and f"on {apply_to}"])
    )


def _format_settings(settings: dict[str, Any]) -> list[str]:
    return [
        f"{name}={value:g}" if type(value) is float else f"{name}={json.dumps(value)}"
        for name, value in settings.items()
    ]
