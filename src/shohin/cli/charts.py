"""Charts as SVG and HTML text. Every name in them is escaped here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import cycle

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999")
_LINE_COLOURS = (*_COLOURS[:2], "#99999999")
_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 270, 56, 14, 10, 40

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class _Frame:
    """Axes from zero, or from a bottom below it, to these limits."""

    width: int
    right: float
    top: float
    bottom: float = 0

    def x(self, value: float) -> float:
        return _LEFT + (self.width - _LEFT - _RIGHT) * value / self.right

    def y(self, value: float) -> float:
        share = (value - self.bottom) / (self.top - self.bottom)
        return _HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * share

    def path(self, points: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in points)

    def draw(self, marks: Iterable[str], title: str, across: str, up: str) -> str:
        parts = [f'<svg viewBox="0 0 {self.width} {_HEIGHT}" role="img" aria-label="{title}">']
        for tick in _ticks(self.bottom, self.top):
            y = self.y(tick)
            parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{self.width - _RIGHT}"/>')
            parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{tick:g}</text>')
        parts += [
            f'<text x="{self.x(tick):.1f}" y="{_HEIGHT - 23}" text-anchor="middle">{tick:g}</text>'
            for tick in _ticks(0, self.right)
            if tick == round(tick)
        ]
        middle = f'x="{self.x(self.right / 2):.0f}" y="{_HEIGHT - 4}"'
        turned = f'transform="translate(12 {(_HEIGHT - _BOTTOM + _TOP) // 2}) rotate(-90)"'
        parts.append(f'<text {middle} text-anchor="middle">{across}</text>')
        parts.append(f'<text {turned} text-anchor="middle">{up}</text>')
        return "".join([*parts, *marks, "</svg>"])


def _ticks(bottom: float, top: float) -> list[float]:
    span = top - bottom
    power = 10 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if span / (power * factor) <= 6)
    return [step * n for n in range(math.ceil(bottom / step), math.floor(top / step + 1e-9) + 1)]


def _legend(colours: Mapping[str, str]) -> str:
    keys = (
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>'
        for name, colour in colours.items()
    )
    return f'<p class="legend">{"".join(keys)}</p>'


def stacked(layers: Mapping[str, Sequence[float]], limits: Mapping[str, float], across: str) -> str:
    """Mebibytes by kind at each moment, stacked, with a named line for each limit."""
    count = max(map(len, layers.values()))
    totals = [sum(moment) for moment in zip(*layers.values(), strict=True)]
    frame = _Frame(920, count, 1.1 * max([*totals, *limits.values()]) or 1)
    floor, marks, colours = [0.0] * count, [], dict(zip(layers, cycle(_COLOURS)))
    for name, sizes in layers.items():
        roof = [low + size for low, size in zip(floor, sizes, strict=True)]
        outline = frame.path([*_stairs(roof), *reversed(_stairs(floor))])
        hint = f"<title>{escape(name)}: up to {max(sizes):.1f} MiB</title>"
        marks.append(f'<polygon points="{outline}" fill="{colours[name]}">{hint}</polygon>')
        floor = roof
    for name, level in limits.items():
        y, shift = frame.y(level), -5 if name == max(limits, key=limits.__getitem__) else 14
        marks.append(f'<path class="limit" d="M{_LEFT} {y:.1f}H{920 - _RIGHT}"/>')
        label = f"{escape(name)}, {level:.1f} MiB"
        marks.append(
            f'<text x="{920 - _RIGHT}" y="{y + shift:.1f}" text-anchor="end">{label}</text>'
        )
    return frame.draw(marks, "Memory over time", across, "MiB") + _legend(colours)


def _stairs(levels: Sequence[float]) -> list[tuple[float, float]]:
    return [(moment + side, level) for moment, level in enumerate(levels) for side in (0, 1)]


def curves(series: Mapping[str, Points], up: str, top: float | None = None) -> str:
    """Lines over epochs. One with few points gets a dot on each."""
    lines = {
        name: [(x, y) for x, y in points if math.isfinite(y)] for name, points in series.items()
    }
    everything = [point for points in lines.values() for point in points]
    if not everything:
        return ""
    heights = [0, *(1.05 * y for _, y in everything)]
    frame = _Frame(450, max(x for x, _ in everything), top or max(heights) or 1, min(heights))
    marks = []
    for number, (name, points) in reversed(list(enumerate(lines.items()))):
        colour, few = _LINE_COLOURS[number], len(points) <= 30
        style = f'fill="none" stroke="{colour}" stroke-width="{2 if few else 1}"'
        marks.append(f'<polyline points="{frame.path(points)}" {style}/>')
        marks += [
            f'<circle cx="{frame.x(x):.1f}" cy="{frame.y(y):.1f}" r="3" fill="{colour}">'
            f"<title>{escape(name)}: {y:.4g}</title></circle>"
            for x, y in (points if few else ())
        ]
    shown = {name: _LINE_COLOURS[n] for n, name in enumerate(lines) if lines[name]}
    return f"<div>{frame.draw(marks, up, 'Epoch', up)}{_legend(shown)}</div>"


def bars(rows: Sequence[tuple[str, float]], shown: Callable[[float], str]) -> str:
    longest = max((amount for _, amount in rows), default=0) or 1
    lines = (
        f"<tr><th>{escape(name)}</th><td>{shown(amount)}</td>"
        f'<td class="bar"><div style="width:{100 * amount / longest:.1f}%"></div></td></tr>'
        for name, amount in rows
    )
    return f"<table>{''.join(lines)}</table>"


def facts(rows: Iterable[tuple[str, str]]) -> str:
    lines = (f"<div><dt>{escape(name)}</dt><dd>{escape(text)}</dd></div>" for name, text in rows)
    return f"<dl>{''.join(lines)}</dl>"


def matrix(counts: Mapping[tuple[int, int], int], names: Mapping[int, str]) -> str:
    """True classes down the side and predictions across, shaded by their share of the row."""
    heads = "".join(f"<th><span>{escape(name)}</span></th>" for name in names.values())
    lines = [f"<tr><td></td>{heads}</tr>"]
    for true, name in names.items():
        row = [counts.get((true, predicted), 0) for predicted in names]
        cells = "".join(
            f'<td style="background:rgba({"0,114,178" if true == predicted else "213,94,0"},'
            f'{0.6 * count / (sum(row) or 1):.2f})">{count or ""}</td>'
            for predicted, count in zip(names, row, strict=True)
        )
        lines.append(f"<tr><th>{escape(name)}</th>{cells}</tr>")
    return f'<div class="wide"><table class="matrix">{"".join(lines)}</table></div>'
