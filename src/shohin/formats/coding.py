"""Training a file that keeps its scales in tensors of their own, as ONNX and OpenVINO IR do.

The rest of Shohin sees real weights. `Coding` turns those into what the file stores, integers and
scales, both for lowering and for writing. A format says only which tensor is which.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from shohin import ops
from shohin.errors import InputError, UnsupportedError
from shohin.formats.source import LazyArrays
from shohin.ir.core import TensorType, Value
from shohin.ir.dtypes import FLOAT32, is_float
from shohin.ops.grids import Grid, worked_out
from shohin.specs import Array


@dataclass(frozen=True)
class CodedWeight:
    """Integers, or floats that the file rounds itself."""

    type: TensorType
    grid: Callable[[], Grid]  # Making it reads the weights.
    scales: tuple[str, ...]  # The tensors in proportion to its scale.
    zeros: tuple[str, ...]
    is_shared: bool  # Whether another tensor uses one of those scales, which then cannot change.
    follows: tuple[str, ...] = ()  # For a bias: the weight and range whose scales make its own.


@dataclass(frozen=True)
class CodedRange:
    """An activation's range, which may grow if what it holds depends on trained weights."""

    grid: Grid
    scales: tuple[str, ...]
    zeros: tuple[str, ...]  # None of them if the zero point cannot move.


@dataclass(frozen=True)
class Coding:
    stored: Callable[[str], Array]
    weights: Mapping[str, CodedWeight] = field(default_factory=dict)
    ranges: Mapping[str, CodedRange] = field(default_factory=dict)  # By the name of their state.

    def reals(self, name: str) -> Array:
        raw = self.stored(name)
        return raw if is_float(raw.dtype) else self.weights[name].grid().reals(raw)

    def step_of(self, name: str) -> Array | None:
        weight = self.weights.get(name)
        return weight.grid().scale if weight and weight.type.dtype.itemsize == 1 else None

    def among(self, floats: Mapping[str, Array], order: Collection[str]) -> Mapping[str, Array]:
        """The parameters: these floats, and the real numbers of the integer weights."""
        coded = {n: w.type for n, w in self.weights.items() if not is_float(w.type.dtype)}
        if not coded:
            return floats
        names = [name for name in order if name in floats or name in coded]
        types = {
            name: TensorType(coded[name].shape, FLOAT32)
            if name in coded
            else TensorType(floats[name].shape, floats[name].dtype)
            for name in names
        }
        makers = {n: partial(self.reals if n in coded else floats.__getitem__, n) for n in names}
        return LazyArrays(makers, types)

    def stand_ins(self, tensors: Mapping[str, Value]) -> Mapping[str, Value]:
        """What the file would store for these real weights and growths, and the other tensors."""
        if not self.weights and not self.ranges:
            return tensors
        found = {name: value for name, value in tensors.items() if name not in self.ranges}
        factors: dict[str, Value] = {}
        for name in filter(self.ranges.__contains__, tensors):
            each = self.ranges[name]
            factors[name], zero = each.grid.grown(tensors[name], bool(each.zeros))
            found |= self._scaled(each.scales, factors[name])
            found |= {other: self._like(other, zero) for other in each.zeros}
        for name, weight in sorted(self.weights.items(), key=lambda pair: bool(pair[1].follows)):
            changed = [factors[each] for each in weight.follows if each in factors]
            if name not in tensors and not changed:
                continue
            reals, grid = tensors.get(name) or ops.constant(self.reals(name)), weight.grid()
            if changed:
                product = changed[0] if len(changed) == 1 else changed[0] * changed[1]
                shape = grid.scale.shape if grid.scale.size == product.size else (-1,)
                factors[name] = ops.reshape(product, shape if product.size > 1 else ())
            elif not weight.is_shared and not weight.follows:
                factors[name] = grid.stretch_to_hold(reals)
            if name in factors:
                found |= self._scaled(weight.scales, factors[name])
            if not is_float(weight.type.dtype):
                found[name] = ops.cast(grid.steps(reals, factors.get(name)), weight.type.dtype)
        return found

    def _like(self, name: str, value: Value) -> Value:
        stored = self.stored(name)
        return ops.cast(ops.reshape(value, stored.shape), stored.dtype)

    def _scaled(self, names: Collection[str], factor: Value) -> dict[str, Value]:
        flat = ops.reshape(factor, [-1])
        return {
            name: self._like(name, flat * ops.constant(self.stored(name).ravel(), FLOAT32))
            for name in names
        }

    def contents(self, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        """As `stand_ins`, for an export. A classifier may have another number of classes."""
        coded = [name for name in arrays if name in self.weights or name in self.ranges]
        if not coded:
            return arrays
        for name in coded:
            if not np.isfinite(arrays[name]).all():
                raise InputError(f"{name!r} cannot be quantised: it holds NaN or infinity")
        coding, remade = self._resized(arrays)
        values = coding.stand_ins({name: ops.constant(arrays[name]) for name in coded})
        plain = {name: array for name, array in arrays.items() if name not in coded}
        return plain | remade | {name: worked_out(value) for name, value in values.items()}

    def _resized(self, arrays: Mapping[str, Array]) -> tuple[Coding, dict[str, Array]]:
        """The coding with a scale for each new class, and the tensors that hold those."""
        weights, remade = dict(self.weights), dict[str, Array]()
        factors: dict[str, Array] = {}
        for name, old in sorted(self.weights.items(), key=lambda pair: bool(pair[1].follows)):
            if name not in arrays or (reals := arrays[name]).shape == old.type.shape:
                continue
            grid, type = old.grid(), TensorType(reals.shape, old.type.dtype)
            if grid.scale.size > 1:
                if old.is_shared and not old.follows:
                    raise UnsupportedError(f"cannot resize {name!r}: its scales are shared")
                # Every class starts from the coarsest of the old grids, and then fits it.
                pick = int(grid.scale.argmax())
                axis = grid.scale.shape.index(grid.scale.size) - grid.scale.ndim
                count = reals.shape[axis]

                def spread(old: Array, pick: int = pick, count: int = count) -> Array:
                    shape = [count if extent > 1 else 1 for extent in old.shape]
                    return np.full(shape, old.flat[pick % old.size], old.dtype)

                grid = replace(grid, scale=spread(grid.scale), zero=spread(grid.zero))
                fitted = [factors[each] for each in old.follows if each in factors]
                factors[name] = factor = (
                    fitted[0]
                    if fitted
                    else worked_out(grid.stretch_to_hold(ops.constant(reals), True)).ravel()
                )
                remade |= {each: spread(self.stored(each)) for each in (*old.scales, *old.zeros)}
                for each in old.scales:
                    remade[each] *= factor.reshape(remade[each].shape)
                grid = replace(grid, scale=grid.scale * factor.reshape(grid.scale.shape))
            weights[name] = replace(old, type=type, grid=partial(replace, grid))

        def stored(name: str) -> Array:
            return remade[name] if name in remade else self.stored(name)

        return Coding(stored, weights, self.ranges), remade
