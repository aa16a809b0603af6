"""Builders for Plotly figure JSON, with the dashboard's theme."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from ctxrec_service.dashboard.api_client import Json

PALETTE = ["#4f46e5", "#0d9488", "#ea580c", "#db2777", "#0284c7", "#65a30d", "#9333ea", "#a16207"]
GREY = "#64748b"
_GRID_COLOR = "#e8ebf1"
_COLOR_SCALE = [[0, "#f3f4ff"], [0.35, "#b4b9fb"], [0.7, "#5b54e8"], [1, "#26217a"]]
_FONT = "Inter, system-ui, -apple-system, 'Segoe UI', Roboto, sans-serif"


def escape_label(text: str) -> str:
    """Escapes HTML, because Plotly interprets tags, including links, in every label."""
    return html.escape(text, quote=False)


def build_axis(title: str = "", **options: Any) -> Json:
    """Returns a Plotly axis layout. `options` override the theme."""
    return {
        **({"title": {"text": escape_label(title), "standoff": 10}} if title else {}),
        "ticklabelstandoff": 4,
        "automargin": True,
        "gridcolor": _GRID_COLOR,
        "zeroline": False,
        **options,
    }


def build_figure(traces: list[Json], x_axis: Json, y_axis: Json, **layout: Any) -> Json:
    """Returns a Plotly figure. `layout` overrides the theme."""
    return {
        "data": traces,
        "layout": {
            "xaxis": x_axis,
            "yaxis": y_axis,
            "font": {"family": _FONT, "size": 12, "color": "#475569"},
            "colorway": PALETTE,
            "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
            "showlegend": False,
            "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
            "hoverlabel": {"bgcolor": "#0f172a", "font": {"color": "white", "family": _FONT}},
            **layout,
        },
    }


def build_heatmap(
    column_labels: Iterable[str],
    row_labels: Iterable[str],
    values: Sequence[Sequence[float | None]],
    hover_template: str,
    **trace_options: Any,
) -> Json:
    """Returns a heatmap figure of `values[row][column]`, where None is a blank cell."""
    trace = {
        "type": "heatmap",
        "x": list(map(escape_label, column_labels)),
        "y": list(map(escape_label, row_labels)),
        "z": values,
        "colorscale": _COLOR_SCALE,
        "xgap": 2,
        "ygap": 2,
        "colorbar": {"thickness": 10, "outlinewidth": 0},
        "hoverongaps": False,
        "hovertemplate": f"{hover_template}<extra></extra>",
        **trace_options,
    }
    # On a non-categorical axis, Plotly would parse the labels 007 and 7 as the same number.
    axis: Json = {"type": "category", "showgrid": False, "ticks": "", "fixedrange": True}
    return build_figure([trace], build_axis(**axis), build_axis(**axis, autorange="reversed"))
