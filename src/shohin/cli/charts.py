"""Charts as SVG and HTML text. Every name in them is escaped here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby

from shohin.cli.terminal import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_LINE_COLOURS = ("#0072b2", "#e69f00", "#99999999")
_KIND_COLOURS = {
    "interpreter": "#99999966",
    "data": "#e69f00",
    "optimiser": "#009e73",
    "weights": "#0072b2",
    "activations": "#56b4e9",
    "gradients": "#d55e00",
    "scratch": "#f0e442",
}
_OTHER_COLOUR = "#cc79a7"
_WIDE, _NARROW = 920, 450
_NAME_LENGTH = 22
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
            place = f'x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end"'
            parts.append(f"<text {place}>{_tick_text(tick)}</text>")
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


def _tick_text(tick: float) -> str:
    """Short enough to stay clear of the axis's name."""
    if not tick or 1e-3 <= abs(tick) < 1e4:
        return f"{tick:g}"
    digits, power = f"{tick:.1e}".split("e")
    return f"{float(digits):g}e{int(power)}"


def _text(name: str) -> str:
    """Control characters are shown too: one of them would turn the rest of the line around."""
    return escape(printable(name))


def _short(name: str) -> str:
    """The middle gives way, since long names often differ only at the end."""
    half = _NAME_LENGTH // 2
    shown = name if len(name) <= _NAME_LENGTH else f"{name[:half]}…{name[-half:]}"
    return f'<span title="{_text(name)}">{_text(shown)}</span>'


def _legend(colours: Mapping[str, str]) -> str:
    keys = (
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>'
        for name, colour in colours.items()
    )
    return f'<p class="legend">{"".join(keys)}</p>'


def stacked(layers: Mapping[str, Sequence[int]], limits: Mapping[str, int], across: str) -> str:
    """Bytes by kind at each moment, stacked, with a named line for each limit."""
    count = max(map(len, layers.values()))
    highest = max([*map(sum, zip(*layers.values(), strict=True)), *limits.values()])
    unit, scale = ("MiB", 1 << 20) if highest >= 1 << 20 else ("KiB", 1 << 10)
    frame = _Frame(_WIDE, count, 1.1 * highest / scale or 1)
    colours = {name: _KIND_COLOURS.get(name, _OTHER_COLOUR) for name in layers}
    floor, marks = [0.0] * count, []
    for name, sizes in layers.items():
        roof = [low + size / scale for low, size in zip(floor, sizes, strict=True)]
        outline = frame.path([*_stairs(roof), *reversed(_stairs(floor))])
        hint = f"<title>{escape(name)}: up to {max(sizes) / scale:.1f} {unit}</title>"
        marks.append(f'<polygon points="{outline}" fill="{colours[name]}">{hint}</polygon>')
        floor = roof
    for name, level in limits.items():
        y, end = frame.y(level / scale), _WIDE - _RIGHT
        shift = -5 if name == max(limits, key=limits.__getitem__) else 14  # Lines may be close.
        label = f"{escape(name)}, {level / scale:.1f} {unit}"
        marks.append(f'<path class="limit" d="M{_LEFT} {y:.1f}H{end}"/>')
        marks.append(f'<text x="{end}" y="{y + shift:.1f}" text-anchor="end">{label}</text>')
    chart = frame.draw(marks, "Memory over time", across, unit)
    return f'<div class="wide">{chart}</div>{_legend(colours)}'


def _stairs(levels: Sequence[float]) -> list[tuple[float, float]]:
    corners: list[tuple[float, float]] = []
    for level, run in groupby(levels):
        start = corners[-1][0] if corners else 0
        corners += [(start, level), (start + len(list(run)), level)]
    return corners


def curves(
    series: Mapping[str, Points], up: str, top: float | None = None, best: int | None = None
) -> str:
    """Lines over epochs, of which a third is faint. One with few points gets a dot on each."""
    lines = {
        name: [(x, y) for x, y in points if math.isfinite(y)] for name, points in series.items()
    }
    everything = [point for points in lines.values() for point in points]
    if not everything:
        return ""
    heights = [0, *(1.05 * y for _, y in everything)]
    frame = _Frame(_NARROW, max(x for x, _ in everything), top or max(heights) or 1, min(heights))
    marks = []
    if best is not None:
        x, late = frame.x(best), best > frame.right / 2
        place = (
            f'x="{x + (-5 if late else 5):.1f}" y="{_HEIGHT - _BOTTOM - 6 if top else _TOP + 12}"'
        )
        marks.append(f'<path class="limit" d="M{x:.1f} {_TOP}V{_HEIGHT - _BOTTOM}"/>')
        marks.append(f'<text {place} text-anchor="{"end" if late else "start"}">Best epoch</text>')
    for number, (name, points) in reversed(list(enumerate(lines.items()))):
        colour, few = _LINE_COLOURS[number], len(points) <= 30
        width = 1 if colour == _LINE_COLOURS[-1] else 2
        style = f'fill="none" stroke="{colour}" stroke-width="{width}"'
        marks.append(f'<polyline points="{frame.path(points)}" {style}/>')
        marks += [
            f'<circle cx="{frame.x(x):.1f}" cy="{frame.y(y):.1f}" r="3" fill="{colour}">'
            f"<title>{escape(name)}: {y:.4g}</title></circle>"
            for x, y in (points if few else ())
        ]
    shown = {name: _LINE_COLOURS[n] for n, name in enumerate(lines) if lines[name]}
    return f"<div>{frame.draw(marks, up, 'Epoch', up)}{_legend(shown)}</div>"


def bars(rows: Sequence[tuple[str, float]], shown: Callable[[float], str], full: float = 0) -> str:
    longest = full or max((amount for _, amount in rows), default=0) or 1
    lines = (
        f"<tr><th>{_text(name)}</th><td>{shown(amount)}</td>"
        f'<td class="bar"><div style="width:{100 * amount / longest:.1f}%"></div></td></tr>'
        for name, amount in rows
    )
    return f"<table>{''.join(lines)}</table>"


def facts(rows: Iterable[tuple[str, str]]) -> str:
    lines = (f"<div><dt>{escape(name)}</dt><dd>{escape(text)}</dd></div>" for name, text in rows)
    return f"<dl>{''.join(lines)}</dl>"


def matrix(counts: Mapping[tuple[int, int], int], names: Mapping[int, str]) -> str:
    """True classes down the side and predictions across, shaded by their share of the row.

    Predictions of classes that are not in `names` share a last column.
    """
    rows = {true: [counts.get((true, predicted), 0) for predicted in names] for true in names}
    elsewhere = dict.fromkeys(names, 0)
    for (true, predicted), count in counts.items():
        if true in names and predicted not in names:
            elsewhere[true] += count
    headings = [*names.values(), *["(others)"] * any(elsewhere.values())]
    lines = ["<tr><td></td>" + "".join(f"<th>{_short(name)}</th>" for name in headings) + "</tr>"]
    for diagonal, (true, name) in enumerate(names.items()):
        row = [*rows[true], elsewhere[true]][: len(headings)]
        cells = "".join(
            f'<td style="background:rgba({"0,114,178" if column == diagonal else "213,94,0"},'
            f'{0.6 * count / (sum(row) or 1):.2f})">{count or ""}</td>'
            for column, count in enumerate(row)
        )
        lines.append(f"<tr><th>{_short(name)}</th>{cells}</tr>")
    return f'<div class="wide"><table class="matrix">{"".join(lines)}</table></div>'
