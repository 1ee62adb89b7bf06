"""Charts as SVG. Any text in them is escaped here."""

import dataclasses
import math
from collections.abc import Sequence
from html import escape

import numpy as np

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_WIDTH, _HEIGHT = 480, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 16, 30, 36  # Margins.
_LEGEND_WIDTH = 170
_MOST_POINTS = 600


@dataclasses.dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[tuple[float, float]]
    colour: str
    dotted: bool = False  # Each point gets a dot, as evaluations do.
    faint: bool = False


@dataclasses.dataclass(frozen=True)
class Mark:
    """A vertical rule at a step."""

    step: float
    label: str
    colour: str
    dashes: str


def line_chart(title: str, lines: Sequence[Curve], marks: Sequence[Mark] = (), legend: bool = False) -> str:
    """An empty string if no line has a finite point."""
    drawn = [(line, points) for line in lines if len(points := _thinned(line.points))]
    if not drawn:
        return ""
    steps, values = np.concatenate([points for _, points in drawn]).T
    x_ticks = _ticks(0, steps.max())
    y_ticks = _ticks(values.min(), values.max())

    def x(value: float) -> float:
        return round(np.interp(value, [0, x_ticks[-1]], [_LEFT, _WIDTH - _RIGHT]), 1)

    def y(value: float) -> float:
        return round(np.interp(value, [y_ticks[0], y_ticks[-1]], [_HEIGHT - _BOTTOM, _TOP]), 1)

    parts = [_text(_LEFT, 18, title, 'font-size="14" font-weight="600"'), _text(_WIDTH / 2, _HEIGHT - 4, "step")]
    for tick in y_ticks:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}" stroke="#e5e5e5"/>')
        parts.append(_text(_LEFT - 6, y(tick) + 4, _short(tick), 'text-anchor="end"'))
    parts += [_text(x(tick), _HEIGHT - _BOTTOM + 15, _short(tick), 'text-anchor="middle"') for tick in x_ticks]
    for mark in marks:
        rule = f'd="M{x(mark.step)} {_TOP}V{_HEIGHT - _BOTTOM}" stroke="{mark.colour}" stroke-dasharray="{mark.dashes}"'
        parts.append(f'<path {rule} opacity=".7"><title>{escape(mark.label)}</title></path>')
    for index, (line, points) in enumerate(drawn):
        path = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        style = f'fill="none" stroke="{line.colour}" stroke-width="1.6" opacity="{0.4 if line.faint else 1}"'
        parts.append(f'<polyline points="{path}" {style}><title>{escape(line.label)}</title></polyline>')
        for step, value in points if line.dotted or len(points) == 1 else ():
            tip = f"<title>{escape(line.label)}: {value:.4g} at step {step:,.0f}</title>"
            parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5" fill="{line.colour}">{tip}</circle>')
        if legend:
            parts.append(_text(_WIDTH + 4, _TOP + 8 + 16 * index, line.label, f'fill="{line.colour}"'))
    return _svg(_WIDTH + _LEGEND_WIDTH if legend else _WIDTH, _HEIGHT, title, parts)


def heat_map(title: str, weights: np.ndarray, labels: Sequence[str]) -> str:
    """A square of weights, with each row's darkest cell at its largest weight."""
    cell, margin = 11, 78
    parts = [_text(4, 14, title, 'font-size="13" font-weight="600"')]
    for row, label in enumerate(labels):
        at = margin + cell * row
        parts.append(_text(margin - 3, at + 9, label[:12], 'text-anchor="end" font-size="9"'))
        parts.append(_text(3 - margin, at + 9, label[:10], 'transform="rotate(-90)" font-size="9"'))
        for column in np.flatnonzero(weights[row] > 0.03 * weights[row].max()):
            shade = f'fill="{COLOURS[0]}" opacity="{weights[row, column] / weights[row].max():.2f}"'
            parts.append(f'<rect x="{margin + cell * column}" y="{at}" width="{cell}" height="{cell}" {shade}/>')
    size = margin + cell * len(labels) + 2
    return _svg(size, size, title, parts)


def _thinned(points: Sequence[tuple[float, float]]) -> np.ndarray:
    """The finite points; of a long run, the means of neighbours."""
    array = np.array(points, float).reshape(-1, 2)
    array = array[np.isfinite(array).all(1)]
    if len(array) <= _MOST_POINTS:
        return array
    return np.array([group.mean(0) for group in np.array_split(array, _MOST_POINTS)])


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    span = (high - low) or abs(high) or 1.0
    unit = 10 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 6)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _short(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}"


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'


def _svg(width: int, height: int, title: str, parts: Sequence[str]) -> str:
    size = f'width="{width}" height="{height}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="11" fill="#333">'
        f'<rect {size} fill="white"/>{"".join(parts)}</svg>'
    )
