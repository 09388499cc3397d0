"""Which tensors of a quantised model are weights, and which scales go with what.

It reads all three forms: pairs of QuantizeLinear and DequantizeLinear, the QLinear operators, and
dynamic quantisation.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shohin.formats.coding import CodedRange, CodedWeight, Coding
from shohin.formats.onnx.syntax import Body, Node
from shohin.ir.core import TensorType
from shohin.ir.dtypes import FLOAT32, INT32, is_float
from shohin.ir.shapes import replaced
from shohin.ops.grids import GROWTH, Grid
from shohin.specs import Array

_OUTPUT = -1
_UNARY = ((0, 1, 2), (_OUTPUT, 3, 4))
_BINARY = ((0, 1, 2), (3, 4, 5), (_OUTPUT, 6, 7))
# Each operator's integer tensors, with the inputs that are their scales and zero points.
_SLOTS: dict[str, tuple[tuple[int, int, int], ...]] = {
    "QuantizeLinear": ((_OUTPUT, 1, 2),),
    "DequantizeLinear": ((0, 1, 2),),
    "QGemm": ((0, 1, 2), (3, 4, 5), (_OUTPUT, 7, 8)),
    "DynamicQuantizeMatMul": ((1, 2, 3),),
    "MatMulIntegerToFloat": ((0, 2, 4), (1, 3, 5)),
    **{f"QLinear{name}": _BINARY for name in ("Conv", "MatMul", "Add", "Mul")},
    **{f"QLinear{name}": _UNARY for name in ("Sigmoid", "LeakyRelu", "Softmax")},
    **{f"QLinear{name}": _UNARY for name in ("AveragePool", "GlobalAveragePool")},
}
_BIASES = {"QLinearConv": 8, "QGemm": 6}
_UNSCALED = ("MatMulInteger", "ConvInteger")  # A later Mul brings their scales.
_MOVING = {"Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Squeeze", "Transpose"}
_MOVING |= {"Unsqueeze", "Slice", "Split", "Pad", "Resize", "Cast"}
_TYPES = tuple(map(np.dtype, ("i1", "u1", "i2", "u2", "i4")))


class _Use(NamedTuple):
    scale: str
    zero: str
    axis: int | None  # Of the scales, if they are several. None if it is not the stored tensor's.


def _kind(node: Node) -> str:
    return node.operator.removeprefix("com.microsoft.")


def _input(node: Node, slot: int) -> str:
    return node.outputs[0] if slot == _OUTPUT else "".join(node.inputs[slot : slot + 1])


def _axis(node: Node) -> int | None:
    if _kind(node).endswith("uantizeLinear"):
        return None if node.keywords.get("block_size") else int(node.keywords.get("axis", 1))
    return 0 if "Conv" in node.operator or node.keywords.get("transB") else -1


class _Reading:
    def __init__(self, body: Body) -> None:
        self.body = body
        self.makers = {name: node for node in body.nodes for name in node.outputs}
        self.readers: dict[str, list[Node]] = {}
        for node in body.nodes:
            for name in node.reads:
                self.readers.setdefault(name, []).append(node)
        self.uses: dict[str, list[_Use]] = {}  # By the tensor that first holds the integers.
        for node in body.nodes:
            for name, scale, zero in self._coded(node):
                root = self.root(name)
                axis = _axis(node) if self.plain(name) == root else None
                use = _Use(self.plain(scale), self.plain(zero), axis)
                self.uses.setdefault(root, []).append(use)
        self.sharers: dict[str, set[str]] = {}
        for root, uses in self.uses.items():
            for name in (name for use in uses for name in (use.scale, use.zero)):
                self.sharers.setdefault(name, set()).add(root)
        self.counts = Counter(n for uses in self.uses.values() for use in uses for n in use[:2])
        self.reads = Counter(
            self.plain(name)
            for node in body.nodes
            for name in node.reads
            if node.operator != "Identity"
        )

    def plain(self, name: str) -> str:
        while name in self.makers and self.makers[name].operator == "Identity":
            name = self.makers[name].inputs[0]
        return name

    def root(self, name: str) -> str:
        while name in self.makers and self.makers[name].operator in _MOVING:
            name = self.makers[name].inputs[0]
        return name

    def array(self, name: str) -> Array | None:
        stored = self.body.stored.get(name)
        return stored.array if stored and stored.proto is not None else None

    def _coded(self, node: Node) -> Iterator[tuple[str, str, str]]:
        slots = _SLOTS.get(_kind(node), ())
        if _kind(node) == "QLinearConcat":
            slots = ((_OUTPUT, 0, 1), *((n, n + 1, n + 2) for n in range(2, len(node.inputs), 3)))
        for tensor, scale, zero in slots:
            if _input(node, scale):
                yield _input(node, tensor), _input(node, scale), _input(node, zero)
        if node.operator in _UNSCALED and (scale_name := self._later_scale(node)):
            yield node.inputs[1], scale_name, _input(node, 3)

    def _later_scale(self, node: Node) -> str | None:
        """The stored factor of the product's Mul, whose other factor is the input's scale."""
        for expected in ("Cast", "Mul"):
            readers = self.readers.get(node.outputs[0], [])
            if [each.operator for each in readers] != [expected]:
                return None
            (node,) = readers
        products = [self.makers[n] for n in node.inputs if n in self.makers]
        factors = [name for each in products if each.operator == "Mul" for name in each.inputs]
        stored = [name for name in factors if self.plain(name) in self.body.stored]
        return stored[0] if len(stored) == 1 else None

    def is_own(self, names: tuple[str, ...], roots: set[str]) -> bool:
        """Whether these scales or zero points serve nothing but these tensors."""
        return all(
            self.array(name) is not None
            and self.sharers[name] <= roots
            and self.counts[name] == self.reads[name]
            for name in names
        )

    def factors(self, uses: list[_Use], rank: int) -> tuple[Array, Array] | None:
        """The scale and the zero point, ready to broadcast, if all the uses agree on them."""
        found = []
        for use in uses:
            scale, zero = self.array(use.scale), self.array(use.zero) if use.zero else np.zeros(())
            if scale is None or zero is None or not is_float(scale.dtype):
                return None
            if scale.size > 1 and (use.axis is None or scale.ndim > 1 or not rank):
                return None
            shape = replaced((1,) * rank, (use.axis or 0) % max(rank, 1), -1)
            found.append([v.reshape(shape if v.size > 1 else ()) for v in (scale, zero)])
        scale, zero = found[0]
        same = all(np.array_equal(a, scale) and np.array_equal(b, zero) for a, b in found)
        return (scale, zero) if same else None


def _names(uses: list[_Use]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    scales, zeros, _ = zip(*uses, strict=True)
    return tuple(dict.fromkeys(scales)), tuple(filter(None, dict.fromkeys(zeros)))


def _weights(reading: _Reading) -> Iterator[tuple[str, str, CodedWeight]]:
    """Each one's stored tensor, and the tensor that holds its integers."""
    for root, uses in reading.uses.items():
        maker = reading.makers.get(root)
        name = (
            reading.plain(maker.inputs[0]) if maker and _kind(maker) == "QuantizeLinear" else root
        )
        array = reading.array(name)
        if array is None or not array.size or not (factors := reading.factors(uses, array.ndim)):
            continue
        scales, zeros = _names(uses)
        dtype = array.dtype if name == root else factors[1].dtype if zeros else np.dtype(np.uint8)
        if dtype not in _TYPES or (array.ndim == 0 and dtype != INT32):
            continue
        grid = partial(Grid.of_type, dtype, *factors)
        if name == root:
            grid = partial(Grid.of_weights, array, *factors)
        fixed = dtype == INT32 or factors[0].dtype != FLOAT32 or not reading.is_own(scales, {root})
        yield (
            name,
            root,
            CodedWeight(TensorType(array.shape, array.dtype), grid, scales, zeros, fixed),
        )


def _ranges(reading: _Reading) -> Iterator[tuple[set[str], CodedRange]]:
    """Each with the tensors that share it."""
    seen: set[str] = set()
    for first in reading.uses:
        if first in seen:
            continue
        roots = [first]
        for root in roots:
            sharing = {each for use in reading.uses[root] for each in reading.sharers[use.scale]}
            roots += sorted(sharing.difference(roots))
        seen.update(roots)
        uses = [use for root in roots for use in reading.uses[root]]
        (scales, zeros), factors = _names(uses), reading.factors(uses, 0)
        computed = all(
            (maker := reading.makers.get(root))
            and _kind(maker) != "QLinearSoftmax"
            and reading.root(maker.inputs[0]) not in reading.body.stored.keys() - set(scales)
            for root in roots
        )
        if not computed or not factors or not reading.is_own(scales, set(roots)):
            continue
        dtype = factors[1].dtype if zeros else np.dtype(np.uint8)
        given_out = any(reading.root(name) in roots for name in reading.body.outputs)
        if dtype in _TYPES and factors[0].dtype == FLOAT32 and not given_out:
            grid = Grid.of_type(dtype, *factors)
            movable = all(use.zero for use in uses) and reading.is_own(zeros, set(roots))
            movable = movable and not grid.is_rectified and bool(grid.zero)
            if not grid.ends_at_six:
                yield set(roots), CodedRange(grid, scales, zeros * movable)


def _layers(reading: _Reading) -> Iterator[tuple[Node, str, str, str]]:
    """Each layer with an integer bias, and the integers of its input, weights and bias."""
    for node in reading.body.nodes:
        if _kind(node) in _BIASES:
            names = [_input(node, slot) for slot in (0, 3, _BIASES[_kind(node)])]
        elif node.operator in ("Conv", "ConvTranspose", "Gemm") and len(node.inputs) == 3:
            makers = [reading.makers.get(reading.root(name)) for name in node.inputs]
            names = [m.inputs[0] if m and _kind(m) == "DequantizeLinear" else "" for m in makers]
        else:
            continue
        x, weights, bias = map(reading.root, names)
        if (array := reading.array(bias)) is not None and array.dtype == INT32:
            yield node, x, weights, bias


def read_coding(body: Body) -> Coding:
    def stored(name: str) -> Array:
        return body.stored[name].array

    if not any(_kind(node) in (*_SLOTS, *_UNSCALED) for node in body.nodes):
        return Coding(stored)
    reading = _Reading(body)
    weights, ranges, owners = {}, {}, {}
    for name, root, weight in _weights(reading):
        weights[name], owners[root] = weight, name
    for roots, each in _ranges(reading):
        ranges[each.scales[0] + GROWTH] = each
        owners.update(dict.fromkeys(roots, each.scales[0] + GROWTH))
    for node, x, kernel, bias in _layers(reading):
        follows = tuple(owners[root] for root in (x, kernel) if root in owners)
        alone = len(reading.readers.get(bias, ())) == 1
        if alone and bias in weights and reading.is_own(weights[bias].scales, {bias}):
            weights[bias] = replace(weights[bias], follows=follows)
        elif alone and (grid := _implied_grid(reading, node, x, kernel)) is not None:
            type = TensorType(stored(bias).shape, INT32)
            weights[bias] = CodedWeight(type, grid, (), (), True, follows)
        else:  # Its scale cannot follow theirs, so theirs must stay.
            for name in follows:
                ranges.pop(name, None)
                if name in weights:
                    weights[name] = replace(weights[name], is_shared=True)
    return Coding(stored, weights, ranges)


def _implied_grid(reading: _Reading, node: Node, *roots: str) -> partial[Grid] | None:
    """A QLinear operator's bias has the product of the other two scales."""
    factors = [reading.factors(reading.uses[root], 1) for root in roots if _kind(node) in _BIASES]
    if len(factors) < 2 or factors[0] is None or factors[1] is None:
        return None
    scale = factors[0][0] * factors[1][0] * np.float32(node.keywords.get("alpha", 1))
    return partial(Grid.of_type, INT32, scale, np.zeros(()))
