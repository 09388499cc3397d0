"""The logarithm of a softmax's denominator, accurate where one term dwarfs the others.

The largest term is exactly 1, and adding the others to it rounds them away: a confident, correct
prediction would get a loss of zero. So they are summed apart from it, and go through log1p.
"""

from __future__ import annotations

from shohin.ir.core import Value
from shohin.ir.dtypes import is_float
from shohin.ir.elementwise import Cast, Map, cast, elementwise, exp, log, widen
from shohin.ir.movement import Reshape, reshape
from shohin.ir.reduction import Axes, Reduce, reduce_sum


def log_total(shifted: Value, axes: Axes) -> Value:
    """log(sum(exp(shifted))) with the axes kept, for values whose maximum along them is zero."""
    peaks = cast(elementwise("equal", shifted, 0), shifted.dtype)
    rest = reduce_sum(exp(shifted) - peaks, axes, keep=True)
    return elementwise("log1p", rest + (reduce_sum(peaks, axes, keep=True) - 1))


def _unrounded(x: Value) -> Value:
    while isinstance(x.operation, Cast) and is_float(x.node.inputs[0].dtype):
        x = x.node.inputs[0]
    return x


def logarithm(x: Value) -> Value:
    """log(x), by `log_total` where a file spells out x = sum(exp(y - max(y)))."""
    total = _unrounded(x.node.inputs[0] if isinstance(x.operation, Reshape) else x)
    if not (isinstance(total.operation, Reduce) and total.operation.function == "add"):
        return log(x)
    axes, terms = total.operation.axes, _unrounded(total.node.inputs[0])
    if terms.operation != Map("exp"):
        return log(x)
    shifted = _unrounded(terms.node.inputs[0])
    if shifted.operation != Map("subtract"):
        return log(x)
    y, peak = map(_unrounded, shifted.node.inputs)
    if peak.operation != Reduce("maximum", axes) or _unrounded(peak.node.inputs[0]) is not y:
        return log(x)
    return cast(reshape(log_total(widen(shifted), axes), x.shape), x.dtype)
