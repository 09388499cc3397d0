"""Quantised models in integers, whichever way a file spells them.

A sweep follows each dequantised tensor as a `Linear` function of integers. A layer on such
tensors contracts the integers, pools and copies move the bytes, and a quantisation is worked out
straight from the integers. The floats in between are then unused. It comes after autodiff.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shohin import ops
from shohin.ir.contraction import Conv, ConvTranspose, Matmul
from shohin.ir.core import Primitive, Value, apply
from shohin.ir.dtypes import FLOAT32, INT16, INT32, extremes, is_integer
from shohin.ir.elementwise import Cast, Map
from shohin.ir.graphs import Graph
from shohin.ir.indexing import Gather
from shohin.ir.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from shohin.ir.pooling import Pool
from shohin.ir.quantized import Quantize, flipped
from shohin.ops.quantization import centre
from shohin.specs import Array, DType
from shohin.transforms.bytes import contract_weights
from shohin.transforms.linear import Linear, compact, factor, operand, reshaped, span, whole_numbers
from shohin.transforms.passes import enabled, rewrite
from shohin.transforms.stored import unstored

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_LINEAR = {Map(name) for name in ("add", "subtract", "multiply", "divide")}
_CLIPPING = {Map(name) for name in ("relu", "clip", "maximum", "minimum")}


def use_integers(graph: Graph, preferred: DType | None) -> Graph:
    """`preferred` is the type of byte that activations are best kept in."""
    with np.errstate(all="ignore"):
        return rewrite(graph, enabled(_Follower(preferred).follow_integers))


def _varies_only_along(array: Array, *axes: int) -> bool:
    return not array.ndim or array.size == math.prod(array.shape[axis] for axis in axes)


class _Follower:
    def __init__(self, preferred: DType | None) -> None:
        self._preferred = preferred
        self._forms: dict[Value, Linear] = {}
        self._inexact: set[Value] = set()  # Whatever was computed from dequantised numbers.

    def follow_integers(self, operation: Primitive, inputs: list[Value]) -> Value | None:
        if all(each.array is not None for each in inputs):
            return None
        result = self._replacement(operation, inputs)
        if result is None and isinstance(operation, Map) and self._inexact.intersection(inputs):
            result = apply(operation, *inputs)
        if result is not None:
            self._inexact.add(result)
        return result

    def _replacement(self, operation: Primitive, inputs: list[Value]) -> Value | None:
        x = inputs[0]
        if isinstance(x.operation, Concat) and (joined := self._by_parts(operation, inputs)):
            return joined
        if isinstance(operation, Quantize):
            return self._quantize(operation, *inputs)
        if isinstance(operation, Cast):
            return self._cast(x, operation.dtype)
        if self._forms.keys().isdisjoint(inputs):
            return None
        match operation:
            case Map() if x.dtype == FLOAT32:
                return self._map(operation, inputs)
            case Conv() | ConvTranspose() | Matmul() if x.dtype == FLOAT32:
                return self._contract(operation, *inputs)
            case Gather() if x in self._forms:
                return self._gather(operation, self._forms[x], inputs[1])
            case Concat():
                return self._concat(operation, inputs)
            case Reshape() | Transpose() | Slice() | Broadcast() | Pad() | Pool():
                return self._move(operation, x, self._forms[x])
        return None

    def _known(self, value: Value, form: Linear | None) -> Value:
        if form is not None and all(term.shape == value.shape for term in form.terms):
            self._forms[value] = form
        return value

    def _dequantized(self, form: Linear) -> Value:
        return self._known(form.unclipped_value(), form)

    def _cast(self, x: Value, dtype: DType) -> Value | None:
        form, raw = self._forms.get(x), unstored(x)
        if form is None and (x.dtype in (*_BYTES, INT32) or raw is not x) and x.size:
            is_small_integer = is_integer(x.dtype) and x.dtype.itemsize == 1
            form = Linear.of(ops.widen(raw) if is_small_integer else raw)
        if form is None or (dtype != FLOAT32 and not self._holds(dtype, form)):
            return None
        return self._known(ops.cast(x, dtype), form)

    def _holds(self, dtype: DType, form: Linear) -> bool:
        """Whether the tensor is whole numbers, which bytes of this type hold as they are."""
        if dtype not in _BYTES or not form.is_bytes or not is_integer(form.terms[0].dtype):
            return False
        (low, high), (least, most) = span(form.terms[0]), extremes(dtype)
        exact = np.all(form.scales[0] == 1) and np.all(form.offset % 1 == 0)
        return bool(exact and least <= low + form.offset.min() <= high + form.offset.max() <= most)

    # Arithmetic.

    def _map(self, operation: Map, inputs: list[Value]) -> Value | None:
        if operation not in _LINEAR and operation not in _CLIPPING:
            return None
        value = apply(operation, *inputs)
        if operation.function in ("add", "multiply", "maximum", "minimum"):
            inputs = sorted(inputs, key=lambda each: each not in self._forms)
        form = self._forms.get(inputs[0])
        if form is None:
            return value
        numbers = [number for each in inputs[1:] if (number := factor(each)) is not None]
        if len(numbers) < len(inputs) - 1:
            other = self._forms.get(inputs[1])
            if other is None or operation.function not in ("add", "subtract"):
                return value
            other = other if operation.function == "add" else other.scaled(np.negative)
            return self._known(value, other and form.plus(other))
        match operation.function:
            case "add":
                return self._known(value, form.shifted(numbers[0]))
            case "subtract":
                return self._known(value, form.shifted(-numbers[0]))
            case "multiply":
                return self._known(value, form.scaled(lambda array: array * numbers[0]))
            case "divide":
                return self._known(value, form.scaled(lambda array: array / numbers[0]))
            case "maximum":
                return self._clip(value, form, numbers[0], np.inf)
            case "minimum":
                return self._clip(value, form, -np.inf, numbers[0])
        return self._clip(value, form, *(numbers or (0, np.inf)))

    def _clip(self, value: Value, form: Linear, low: Array | float, high: Array | float) -> Value:
        """Bytes are clipped as bytes, where the bounds lie on their steps or beyond them."""
        if np.isnan(low).any() or np.isnan(high).any():
            return value
        raw, scale = form.terms[0], form.scales[0]
        if form.is_bytes and raw.dtype in _BYTES and raw.array is None and np.all(scale > 0):
            limits = extremes(raw.dtype)
            first, last = ((end - form.offset) / scale for end in (low, high))
            ends = [whole_numbers(np.clip(end, *limits)) for end in (first, last)]
            reached = np.all(first <= limits[1]) and np.all(last >= limits[0])
            if reached and ends[0] is not None and ends[1] is not None:
                if np.any(ends[0] > span(raw)[0]) or np.any(ends[1] < span(raw)[1]):
                    bounds = (operand(end, raw.dtype, raw.rank) for end in (ends[0], ends[1]))
                    raw = ops.clip(raw, *bounds)
                return self._dequantized(replace(form, terms=(raw,)))
        return self._known(value, form.clipped(low, high))

    def _quantize(self, operation: Quantize, steps: Value, zero: Value) -> Value | None:
        low, high = operation.low, operation.high
        fitting = [each for each in _BYTES if extremes(each)[0] <= low <= high <= extremes(each)[1]]
        if not fitting:
            return None
        declared = operation.dtype if operation.dtype in _BYTES else fitting[0]
        dtype = self._preferred or declared
        shift = 0 if dtype == declared else 128 if dtype.kind == "u" else -128
        form, point, raw = self._forms.get(steps), factor(zero), None
        if form is not None and point is not None:
            ends = [np.clip(np.rint(end) + point, low, high) for end in (form.low, form.high)]
            if not any(compact(end).ndim for end in ends):
                low, high = (int(end.flat[0]) for end in ends)
                raw = self._unchanged(form, point + shift, low + shift, high + shift, dtype)
                steps = form.unclipped_value()
        elif steps.operation == Map("divide") and steps.node.inputs[0] in self._inexact:
            # Its last bit is the processor's already, so a multiplication is as good.
            divisor = factor(steps.node.inputs[1])
            if divisor is not None and np.isfinite(1 / divisor).all():
                steps = steps.node.inputs[0] * operand(1 / divisor, FLOAT32, steps.rank)
        moderate = form is not None and form.largest <= 2**30
        raw = raw or apply(
            Quantize(dtype, low + shift, high + shift, moderate), steps, zero + shift
        )
        result = ops.cast(flipped(raw) if shift else raw, operation.dtype)
        return self._known(result, Linear.of(raw).shifted(np.array(-shift)))

    def _unchanged(
        self, form: Linear, zero: Array, low: int, high: int, dtype: DType
    ) -> Value | None:
        """The form's own bytes, if quantising it would give them back."""
        raw = form.terms[0]
        if len(form.terms) > 1 or raw.dtype != dtype or raw.array is not None:
            return None
        least, most = span(raw)
        errors = (np.abs(end * form.scales[0] + form.offset + zero - end) for end in (least, most))
        kept = low <= least and most <= high and all(np.all(error < 0.49) for error in errors)
        return raw if kept else None

    # Movement.

    def _by_parts(self, operation: Primitive, inputs: list[Value]) -> Value | None:
        """f(concat(a, b)) -> concat(f(a), f(b)), so that each part is quantised as it is made."""
        whole, *others = inputs
        parts = whole.node.inputs
        simple = operation in _LINEAR or operation in _CLIPPING or isinstance(operation, Quantize)
        if not simple or whole in self._forms or self._inexact.isdisjoint(parts):
            return None
        if any(each.array is None or each.size != 1 for each in others):
            return None
        results = [
            self.follow_integers(operation, [part, *others]) or apply(operation, part, *others)
            for part in parts
        ]
        return self.follow_integers(whole.operation, results) or apply(whole.operation, *results)

    def _concat(self, operation: Concat, inputs: list[Value]) -> Value | None:
        forms = [form for each in inputs if (form := self._forms.get(each)) and form.is_bytes]
        if len(forms) < len(inputs) or all(form.terms[0].array is not None for form in forms):
            return None
        if any(form.offset.ndim or form.scales[0].ndim for form in forms):
            return None
        if len({(f.terms[0].dtype, f.scales[0].item(), f.offset.item()) for f in forms}) > 1:
            return None
        raw = apply(operation, *(form.terms[0] for form in forms))
        return self._as(inputs[0].dtype, replace(forms[0], terms=(raw,)))

    def _as(self, dtype: DType, form: Linear) -> Value:
        """The value of dequantised bytes, or of bytes that may have been flipped."""
        if dtype == FLOAT32:
            return self._dequantized(form)
        if form.terms[0].dtype == dtype and not form.offset.any():
            return self._known(form.terms[0], form)
        if form.terms[0].dtype != dtype and np.all(abs(form.offset) == 128):
            return self._known(flipped(form.terms[0]), form)
        return self._known(ops.cast(form.unclipped_value(), dtype), form)

    def _gather(self, operation: Gather, form: Linear, indices: Value) -> Value | None:
        """Only what is picked is decoded, as from a table of embeddings."""
        table, axis = form.terms[0], operation.axis
        if len(form.terms) > 1 or table.dtype.itemsize > 2 or form.is_clipped:
            return None
        if indices.array is not None and table.array is not None:
            return None
        raw = apply(operation, table, indices)
        if not form.offset.ndim and not form.scales[0].ndim:
            return self._dequantized(replace(form, terms=(raw,)))
        if (zero := form.zero_point) is None:
            return None

        def picked(array: Array) -> Value:
            value = operand(array, FLOAT32, table.rank)
            if value.shape[axis] > 1:
                return apply(operation, value, indices)
            return ops.reshape(
                value, (*value.shape[:axis], *[1] * indices.rank, *value.shape[axis + 1 :])
            )

        return (ops.cast(raw, FLOAT32) - picked(zero)) * picked(form.scales[0])

    def _move(self, operation: Primitive, x: Value, form: Linear) -> Value | None:
        raw, inner = form.terms[0], operation
        is_bytes = form.is_bytes and raw.dtype in _BYTES and raw.array is None
        move: Callable[[Array], Array | None] = lambda array: None  # noqa: E731
        match operation:
            case Transpose(order):
                move = lambda array: array.transpose(order)  # noqa: E731
            case Reshape(shape):
                move = lambda array: reshaped(array, x.shape, shape)  # noqa: E731
            case Pad() if is_bytes:
                fill = whole_numbers((operation.fill - form.offset) / form.scales[0])
                if fill is None or fill.ndim or fill.astype(raw.dtype) != fill:
                    return None
                inner = replace(operation, fill=int(fill))
            case Pool("maximum", window) if is_bytes and np.all(form.scales[0] > 0):
                if not all(a.dilation == 1 and a.before < a.size > a.after for a in window.axes):
                    return None  # A window might hold nothing but padding.
                move = lambda array: array if _varies_only_along(array, -1) else None  # noqa: E731
            case Pad() | Pool():
                return None
        moved = form.moved(tuple(apply(inner, term) for term in form.terms), move)
        if moved is not None and is_bytes:
            return self._as(x.dtype, moved)
        return self._known(apply(operation, x), moved)

    # Layers.

    def _contract(
        self, operation: Conv | ConvTranspose | Matmul, x: Value, weights: Value
    ) -> Value | None:
        left, right = self._forms.get(x), self._forms.get(weights)
        if right is None or len(right.terms) > 1 or right.is_clipped or x.array is not None:
            return None
        raw, zero, scale = right.terms[0], right.zero_point, right.scales[0]
        if isinstance(operation, ConvTranspose) and scale.ndim:
            if operation.groups > 1 or not _varies_only_along(scale, -2):
                return None
            scale = np.swapaxes(scale, -1, -2)
        if zero is None or not _varies_only_along(scale, -1):
            return None
        if left and (product := self._integer_product(operation, left, raw, zero)):
            return self._dequantized(Linear.of(product, left.scales[0] * scale))
        product = None if raw.array is None else contract_weights(operation, x, raw, zero)
        return product and product * operand(scale, FLOAT32, product.rank)

    def _integer_product(
        self, operation: Conv | ConvTranspose | Matmul, x: Linear, weights: Value, zero: Array
    ) -> Value | None:
        raw, x_zero, scale = x.terms[0], x.zero_point, x.scales[0]
        if (
            not x.is_bytes
            or x_zero is None
            or raw.dtype not in _BYTES
            or weights.dtype not in _BYTES
        ):
            return None
        if isinstance(operation, Matmul):
            fits, depth = _varies_only_along(scale, -2), weights.shape[-2]
        else:
            apart = isinstance(operation, Conv) and weights.shape[-2:] == (1, raw.shape[-1])
            fits = _varies_only_along(scale, *[-1] * apart)
            depth = (
                math.prod(weights.shape[:-2])
                * weights.shape[-1 if isinstance(operation, ConvTranspose) else -2]
            )
        sizes = [
            max(np.abs(np.subtract(end, point)).max() for end in span(each))
            for each, point in ((raw, x_zero), (weights, zero))
        ]
        # A free depth, as of attention, would overflow only beyond 33,000.
        bounded = not isinstance(depth, int) or depth * math.prod(sizes) < 2**31
        if not fits or not bounded or max(sizes) > 255:
            return None
        return apply(operation, centre(raw, x_zero, INT16), centre(weights, zero, INT16))
