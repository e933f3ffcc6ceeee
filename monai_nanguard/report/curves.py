"""Draws a run's loss, gradient norm and loss scale, with its incidents and alerts marked."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from monai_nanguard.incidents.records import Run
from monai_nanguard.report.page import png_uri

_CURVES = {"loss": "Loss", "grad_norm": "Gradient norm", "loss_scale": "Loss scale"}
_MARKS = {
    "skipped": ("skipped", "#d97706", "v"),
    "repaired": ("repaired", "#0f9d76", "o"),
    "voided": ("validation voided", "#64748b", "s"),
    "excluded": ("case excluded", "#0891b2", "P"),
    "warned": ("alert", "#db2777", "^"),
    "rolled_back": ("rolled back", "#7c3aed", "D"),
    "stopped": ("stopped", "#c81e3c", "X"),
}
_COLUMNS = 1000  # About the width of a plot in pixels.
_MOST_LINES = 60  # More lines through the plots would hide the curves.
_LARGEST = 1e100  # Matplotlib overflows while placing ticks near the limit of float64.


def thin(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A curve of a few thousand points at most that keeps every spike: each stretch's lowest and highest value."""
    if len(steps) <= 2 * _COLUMNS:
        return steps, values
    starts = np.arange(_COLUMNS) * len(steps) // _COLUMNS
    extremes = np.stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)], axis=1)
    return np.repeat(steps[starts], 2), extremes.ravel()


def draw_curves(run: Run) -> str | None:
    """The picture as a data address, or `None` if the run recorded no curve."""
    if not run.points:
        return None
    table = np.array(run.points, dtype=np.float64)
    table = table[np.argsort(table[:, 0], kind="stable")]
    table[~np.isfinite(table)] = np.nan
    columns = dict(zip(run.points[0]._fields, table.T, strict=True))
    curves = {title: columns[name] for name, title in _CURVES.items() if not np.isnan(columns[name]).all()}
    if not curves:
        return None
    marks: dict[str, list[int]] = {action: [] for action in _MARKS}
    for incident in (*run.incidents, *run.alerts):
        if incident.action in marks and incident.kind != "prediction":
            marks[incident.action].append(incident.evidence.get("training_iteration", incident.iteration))
    marks = {action: steps for action, steps in marks.items() if steps}
    heights = [0.2 * len(marks) + 0.1] * bool(marks) + [1.6] * len(curves)
    figure = Figure(figsize=(9.6, sum(heights) + 0.7), layout="constrained")
    panels = list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0])
    plots = panels[bool(marks) :]
    for axes, (title, values) in zip(plots, curves.items(), strict=True):
        _plot(axes, title, columns["iteration"], values.clip(-_LARGEST, _LARGEST))
    if marks:
        _mark(panels[0], plots, marks, span=max(float(np.ptp(columns["iteration"])), 1.0))
    plots[-1].set_xlabel("Iteration")
    plots[-1].xaxis.set_major_locator(MaxNLocator(nbins=8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    plots[-1].xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    figure.align_ylabels(plots)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=150)
    return png_uri(file.getvalue())


def _plot(axes: Axes, title: str, steps: np.ndarray, values: np.ndarray) -> None:
    known = ~np.isnan(values)
    steps, values = thin(steps[known], values[known])
    style: dict[str, Any] = {"marker": "."} if len(steps) < 50 else {}
    axes.plot(steps, values, color="#1d4ed8", linewidth=1, **style)
    sizes = np.abs(values[values != 0])
    if title == _CURVES["loss_scale"] and values.min() > 0:
        axes.set_yscale("log", base=2)  # A scaler halves and doubles.
    elif sizes.size and sizes.max() > 100 * max(sizes.min(), 1 / _LARGEST) and values.min() > 0:
        axes.set_yscale("log")
    elif sizes.size and sizes.max() > 100 * np.median(sizes):
        axes.set_yscale("symlog", linthresh=max(float(np.median(sizes)), 1 / _LARGEST))
        axes.yaxis.get_major_locator().set_params(numticks=6)  # type: ignore[call-arg]
    axes.set_ylabel(title)
    axes.grid(color="#e5e7eb", linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)


def _mark(strip: Axes, plots: list[Axes], marks: dict[str, list[int]], span: float) -> None:
    """One row of marks for each action, above the plots."""
    for row, (action, iterations) in enumerate(marks.items()):
        _, colour, marker = _MARKS[action]
        steps = np.array(iterations)
        steps = steps[np.unique(steps * _COLUMNS // span, return_index=True)[1]]
        strip.plot(steps, np.full(len(steps), row), marker, color=colour, markersize=5, clip_on=False)
        if len(steps) <= _MOST_LINES:
            for axes in plots:
                axes.vlines(steps, 0, 1, transform=axes.get_xaxis_transform(), color=colour, alpha=0.45, linewidth=0.8)
    strip.set_yticks(range(len(marks)), [_MARKS[action][0] for action in marks], fontsize=9)
    strip.set_ylim(-0.5, len(marks) - 0.5)
    strip.tick_params(length=0)
    strip.spines[:].set_visible(False)
