"""Seeded random graphs over every primitive, with arrays to run them on."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.ir.core import apply
from shohin.ir.dtypes import BOOL, FLOAT32, INT64, is_float, is_narrow
from shohin.ir.elementwise import FUNCTIONS
from shohin.ir.gradient import pull_back
from shohin.ir.graphs import Graph
from shohin.ir.movement import Barrier
from shohin.ir.shapes import ShapeError

# Around the widths of vectors and register tiles.
EXTENTS = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 24, 31, 33, 64, 67, 130]
CHANNELS = [16, 24, 32, 33, 48, 64, 67]
NARROW = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
DTYPES = [np.dtype(each) for each in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f8")]
DTYPES += [*map(np.dtype, NARROW), *[FLOAT32] * 3]
BINARY = ["add", "subtract", "multiply"] * 4 + ["divide", "remainder", "power", "maximum"]
BINARY += ["minimum", "and", "or", "xor", "shift_left", "shift_right"]
BINARY += ["high_product", "equal", "not_equal", "less", "less_equal"]
UNARY = [name for name in FUNCTIONS if name not in {*BINARY, "clip"}] + ["relu"] * 3
LARGEST = 200_000  # Elements in one value: enough to be cut into tasks.


@dataclass
class Case:
    graph: Graph
    arguments: list
    variables: dict


class Builder:
    """Each step is a method that builds on the values so far, so they fork and are shared."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.values, self.inputs, self.variables = [], {}, {}
        self.depth, self.has_convolution = 0, False
        # A network is mostly layers on images, large enough for Winograd and full register tiles.
        self.is_network = self.chance(0.2)
        self.only_floats = self.chance(0.85 if self.is_network else 0.4)
        self.budget = self.choose([60, 2000, 2000, 40_000])

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, lowest, highest):
        return int(self.random.integers(lowest, highest + 1))

    def choose(self, options):
        return options[self.between(0, len(options) - 1)]

    def dtype(self):
        return FLOAT32 if self.only_floats or self.chance(0.4) else self.choose(DTYPES)

    def shape(self):
        if self.is_network:
            sides = [self.between(6, 24) for _ in range(2)]
            return [self.between(1, 3), *sides, self.choose(CHANNELS)]
        while True:
            shape = [self.choose(EXTENTS) for _ in range(self.choose([0, 1, 2, 2, 3, 3, 4, 4, 5]))]
            if math.prod(shape) <= self.budget:
                return [0 if self.chance(0.01) else extent for extent in shape]

    def array(self, shape, dtype, scale=1):
        if is_float(dtype):
            return (self.random.normal(size=shape) * scale).astype(dtype)
        if dtype == BOOL:
            return np.asarray(self.random.random(shape) < 0.5)
        return self.random.integers(-7, 8, shape).astype(dtype)

    def leaf(self, array):
        array = np.asarray(array)
        if self.depth or self.chance(0.3):
            return ops.constant(array)
        if self.chance(0.3):
            value = ops.variable(f"variable{len(self.variables)}", array.shape, array.dtype)
            self.variables[value] = array
        else:
            value = ops.argument(array.shape, array.dtype, f"input{len(self.inputs)}")
            self.inputs[value] = array
        return value

    def fresh(self, shape, dtype, scale=1):
        """A new operand, which is sometimes a view."""
        if math.prod(shape) > LARGEST:
            raise ShapeError("too large")
        order = self.random.permutation(len(shape)) if self.chance(0.2) else np.arange(len(shape))
        stored = self.leaf(self.array([shape[axis] for axis in order], dtype, scale))
        return ops.transpose(stored, np.argsort(order).tolist())

    def pick(self, rank=0):
        """A value of at least this rank, most often a recent one."""
        back = int(self.random.geometric(0.55)) if self.chance(0.8) else self.between(1, 99)
        return ops.with_rank(self.values[-1 - (back - 1) % len(self.values)], rank)

    def number(self, rank=0):
        x = self.pick(rank)
        return ops.cast(x, FLOAT32) if x.dtype == BOOL else x

    def real(self, rank=0):
        x = self.pick(rank)
        return x if is_float(x.dtype) else ops.tanh(ops.cast(x, FLOAT32))

    def axis(self, x):
        return self.between(0, x.rank - 1)

    def like(self, shape, dtype):
        """A value of this type, from those so far where one has the right size."""
        fitting = [value for value in self.values if value.size == math.prod(shape)]
        if fitting and self.chance(0.7):
            return ops.cast(ops.reshape(self.choose(fitting), shape), dtype)
        return self.fresh(shape, dtype)

    def partner(self, x, dtype=None):
        """A value that broadcasts against x."""
        spread = self.choose([0, 0, 0.5, 1])
        shape = [1 if self.chance(spread) else extent for extent in x.shape]
        return self.like(shape, x.dtype if dtype is None else dtype)

    def coerce(self, x, wanted):
        """Something of the wanted type that depends on x."""
        if x.size != wanted.size and x.size and wanted.size:
            repeated = ops.tile(ops.reshape(x, [x.size]), [-(-wanted.size // x.size)])
            x = ops.slice_axis(repeated, 0, 0, wanted.size)
        if x.size != wanted.size:
            return self.fresh(wanted.shape, wanted.dtype)
        return ops.cast(ops.reshape(x, wanted.shape), wanted.dtype)

    def step_unary(self):
        x, name = self.pick(), self.choose(UNARY)
        if name in ("sqrt", "log", "log1p"):
            x = ops.absolute(x) + 1
        return ops.elementwise(
            name, ops.clip(x, -3, 3) if is_float(x.dtype) and "exp" in name else x
        )

    def step_binary(self):
        x, name = self.pick(), self.choose(BINARY)
        a, b = (x, self.partner(x))[:: self.choose([1, -1])]
        if is_float(x.dtype) and name in ("divide", "remainder"):
            b = ops.absolute(b) + 0.7
        if is_float(x.dtype) and name == "power":
            a, b = ops.absolute(a) + 0.7, self.choose([ops.tanh(b), 2, 3, 0.5, -1])
        return ops.elementwise(name, a, b)

    def step_select(self):
        x = self.pick()
        if self.chance(0.3):
            return ops.clip(x, self.partner(x), self.partner(x))
        return ops.where(self.partner(x) < x, self.partner(x), x)

    def step_cast(self):
        return ops.cast(self.pick(), self.dtype())

    def step_bitcast(self):
        x, size = self.pick(), self.choose([1, 2, 4, 8])
        signed = ops.bitcast(ops.cast(x, f"u{size}"), f"i{size}")
        return ops.cast(signed, x.dtype) if self.only_floats else signed

    def step_iota(self):
        x = self.number()
        return x + ops.cast(ops.iota([self.choose([1, each]) for each in x.shape]) & 7, x.dtype)

    def step_barrier(self):
        return apply(Barrier(), self.pick())

    def step_reshape(self):
        x = self.pick()
        shape, rest = [], x.size
        for _ in range(self.between(0, 3)):
            shape.append(self.choose([each for each in range(1, 140) if rest % each == 0]))
            rest //= shape[-1]
        shape.insert(self.between(0, len(shape)), rest)
        return ops.reshape(x, shape)

    def step_transpose(self):
        x = self.pick(2)
        return ops.transpose(x, self.random.permutation(x.rank).tolist())

    def step_broadcast(self):
        x = self.pick()
        x = ops.expand_axis(x, self.between(0, x.rank)) if x.rank < 5 else x
        return ops.broadcast(x, [self.choose(EXTENTS[:12]) if n == 1 else n for n in x.shape])

    def step_slice(self):
        x = self.pick(1)
        for axis in {self.axis(x), self.axis(x)}:
            extent = x.shape[axis]
            start, stop = self.between(0, extent // 2), self.between(extent // 2 + 1, extent + 1)
            x = ops.slice_axis(x, axis, start, start if self.chance(0.03) else stop)
            x = ops.slice_axis(x, axis, None, None, self.choose([1, 1, 1, 2, 3, -1, -2]))
        return x

    def step_pad(self):
        x = self.pick(1)
        pads = [[self.choose([0, 0, 0, 1, 2, -1]) for _ in range(2)] for _ in x.shape]
        return ops.pad_constant(x, pads, self.choose([0, 0, 1]))

    def step_concat(self):
        x = self.pick(1)
        axis, parts = self.axis(x), [x]
        for _ in range(self.between(1, 3)):
            shape = list(x.shape)
            shape[axis] = self.choose([shape[axis], self.between(0, 9)])
            parts.insert(self.between(0, len(parts)), self.like(shape, x.dtype))
        return ops.concat(parts, axis)

    def step_reduce(self):
        x = self.number(1)
        function = self.choose(["add", "add", "maximum", "minimum", "multiply"])
        if function == "multiply" and is_float(x.dtype):
            x = ops.tanh(x) * 0.125 + 1
        axes = [self.axis(x) for _ in range(self.between(1, 3))]
        return ops.reduce(function, x, axes, keep=self.chance(0.6))

    def step_normalize(self):
        x = self.real(1)
        axis = self.choose([self.axis(x), x.rank - 1])
        if self.chance(0.4):
            return self.choose([ops.softmax, ops.log_softmax])(x, axis)
        if self.chance(0.4):
            *vectors, spread = (self.fresh([x.shape[axis]], x.dtype) for _ in range(4))
            return ops.dropout(ops.batch_norm(x, *vectors, spread * spread, axis, 0.1), 0.5)
        centred = x - ops.reduce_mean(x, axis, keep=True)
        return centred * ops.rsqrt(ops.reduce_mean(centred * centred, axis, keep=True) + 0.1)

    def step_matmul(self):
        x = self.number(2)
        if not self.only_floats and self.chance(0.3):
            x = ops.cast(x, np.int16)
        batch = [self.choose([1, extent]) for extent in x.shape[:-2]]
        depth, width = x.shape[-1], self.choose(EXTENTS)
        if self.chance(0.3):
            return ops.matmul(self.like([*batch, width, x.shape[-2]], x.dtype), x)
        if self.chance(0.15):
            return ops.matmul(x, ops.move_axis(x, -1, -2))
        return ops.matmul(x, self.fresh([*batch, depth, width], x.dtype, (depth + 1) ** -0.5))

    def window(self, spatial):
        if self.chance(0.8 if self.is_network else 0.4):
            sizes, strides = [self.choose([1, 3, 3])], [self.choose([1, 1, 2])]
            rank = len(spatial)
            return ops.window(spatial, sizes * rank, strides * rank, padding="same_upper")
        sizes, strides, dilations, before, after = (
            [self.choose(options) for _ in spatial]
            for options in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2], [0, 1, 2], [0, 1, 3])
        )
        pads = list(zip(before, after, strict=True))
        return ops.window(spatial, sizes, strides, dilations, pads, self.choose(["floor", "ceil"]))

    def step_conv(self):
        self.has_convolution = True
        x = self.number(self.choose([3, 4, 4]))
        if not self.only_floats and self.chance(0.3):
            x = ops.cast(x, np.int16)
        channels, spatial = x.shape[-1], x.shape[1:-1]
        divisors = [each for each in range(1, channels + 1) if channels % each == 0] or [1]
        groups = self.choose([1, 1, divisors[-1], self.choose(divisors)])
        widths = CHANNELS if self.is_network else EXTENTS
        others = self.choose(widths if groups == 1 else [1, 1, 1, 2, 3, 8])
        if self.chance(0.25):
            window = self.window([extent * self.between(1, 2) for extent in spatial])
            x = self.coerce(x, ops.full([x.shape[0], *window.outputs, channels], 0, x.dtype))
            shape, function = [others, channels], ops.conv_transpose
        else:
            window = self.window(spatial)
            shape, function = [channels // groups, others * groups], ops.conv
        scale = (window.tap_count * channels / groups + 1) ** -0.5
        return function(x, self.fresh([*window.size, *shape], x.dtype, scale), window, groups)

    def step_pool(self):
        x = self.number(self.choose([3, 4]))
        window = self.window(x.shape[1:-1])
        if self.chance(0.2) and not self.only_floats:
            return self.choose(ops.max_pool_positions(x, window))
        if self.chance(0.5):
            return ops.sum_pool(x, window)
        pooled = ops.max_pool(x, window)
        return ops.maximum(pooled, -3) if is_float(x.dtype) else pooled

    def step_index(self):
        x = self.pick(1)
        axis = self.axis(x)
        extent, count, check = x.shape[axis], self.choose(EXTENTS[:15]), self.chance(0.5)
        if not extent:
            return x
        indices = self.leaf(self.random.integers(-extent, extent, count))
        if self.chance(0.5):
            return ops.gather(x, indices, axis, check)
        updates = self.like([*x.shape[:axis], count, *x.shape[axis + 1 :]], x.dtype)
        function = self.choose(["replace", "add", "subtract", "multiply", "maximum", "minimum"])
        return ops.scatter(x, indices, updates, axis, function, check)

    def step_order(self):
        x, kind = self.number(1), self.between(0, 4)
        axis = self.axis(x)
        if kind == 0:
            return ops.cumulative("add", x, axis, reverse=self.chance(0.5))
        if kind == 1:
            return ops.cumulative("multiply", ops.tanh(x) if is_float(x.dtype) else x, axis)
        if kind == 2:
            return ops.gather_elements(x, ops.argsort(x, axis, self.chance(0.5)), axis)
        if kind == 3:
            return ops.arg_extreme(self.choose(["maximum", "minimum"]), x, axis, keep=True)
        positions, count = ops.compact(x > 0)
        return self.choose([positions, positions + count, count])

    def step_suppress(self):
        corners = self.coerce(self.real(), ops.full([2, self.choose(EXTENTS), 2], 0, FLOAT32))
        boxes, candidates = (
            ops.concat([corners, corners + 1], 2),
            self.fresh(corners.shape[:2], BOOL),
        )
        return ops.suppress(boxes, candidates, self.leaf(np.float32(0.3)), self.leaf(np.int64(9)))

    def region(self, arguments, wanted):
        """A few steps that see the arguments and the outer values, and results of given types."""
        outer = self.values
        self.values, self.depth = [*outer, *arguments], self.depth + 1
        try:
            self.grow(self.between(0, 3))
            return [self.coerce(self.pick(), each) for each in wanted]
        finally:
            self.values, self.depth = outer, self.depth - 1

    def step_control(self):
        if self.depth > 1:
            return self.pick()
        kind, carried = self.between(0, 2), [self.pick() for _ in range(self.between(1, 3))]
        if kind == 0:
            condition = self.coerce(self.number() > 0, ops.constant(True))
            return ops.branch(condition, *[lambda: self.region([], carried)] * 2)
        if kind == 1:

            def turn(left, *arguments):
                return [left > 1, left - 1, *self.region(arguments, carried)]

            turns = self.leaf(np.array(self.between(0, 3), INT64))
            return ops.while_loop(turn, turns > 0, [turns, *carried])[1:]
        sequence = ops.slice_axis(self.pick(1), 0, 0, 4)
        wanted = [*carried, *(self.pick() for _ in range(self.between(0, 2)))]

        def body(*arguments):
            return self.region(arguments, wanted)

        return ops.scan(body, carried, [sequence], sequence.shape[0], self.chance(0.3))

    def grow(self, count):
        steps = [name for name in dir(self) if name.startswith("step_")]
        steps += ["step_binary"] * 5 + ["step_unary", "step_transpose", "step_reshape"] * 2
        steps += ["step_conv", "step_matmul", "step_reduce", "step_slice"]
        if self.is_network:
            steps += ["step_conv"] * 24 + ["step_binary", "step_unary", "step_pool"] * 8
            steps += ["step_concat", "step_normalize"] * 4
        while count > 0:
            try:
                made = getattr(self, self.choose(steps))()
            except ShapeError:  # The step does not suit the value that it picked.
                continue
            made = made if isinstance(made, list) else [made]
            if all(value.size <= LARGEST for value in made):
                self.values += made
                count -= 1

    def gradients(self, outputs):
        sources = [each for each in (*self.inputs, *self.variables) if is_float(each.dtype)]
        outputs = [each for each in outputs if is_float(each.dtype) and not is_narrow(each.dtype)]
        cotangents = [self.fresh(each.shape, each.dtype) for each in outputs]
        try:
            return dict(zip(sources, pull_back(outputs, cotangents, sources), strict=True))
        except UnsupportedError:  # Barrier has no gradient.
            return {}

    def spoil_inputs(self):
        """Put NaN and infinities among the inputs, unless the graph may hold a convolution.

        There the method decides how far they spread: padding multiplies them by zero, and
        Winograd's transforms carry them to every pixel of a tile.
        """
        if self.has_convolution:
            return
        for value, array in self.inputs.items():
            if array.dtype in ("f4", "f8") and array.size:
                self.inputs[value] = spoiled = array.copy()
                places = self.random.integers(array.size, size=2)
                spoiled.flat[places] = self.random.choice([np.nan, np.inf, -np.inf], 2)


def random_case(seed):
    builder = Builder(seed)
    with np.errstate(all="ignore"):
        for _ in range(builder.between(1, 2)):
            array = np.asarray(builder.array(builder.shape(), builder.dtype()))
            builder.values.append(ops.argument(array.shape, array.dtype))
            builder.inputs[builder.values[-1]] = array
        builder.grow(builder.between(2, 12))
        outputs = [builder.values[-1], *(builder.pick() for _ in range(builder.between(0, 3)))]
        gradients = builder.gradients(outputs) if builder.chance(0.5) else {}
        outputs += [gradients[each] for each in builder.inputs if each in gradients]
        updates = {}
        for variable in list(builder.variables):
            if variable in gradients:
                updates[variable.operation.name] = (
                    variable - ops.cast(gradients[variable], variable.dtype) * 0.125
                )
            elif is_float(variable.dtype) and builder.chance(0.5):
                source = builder.choose([builder.pick(), *builder.variables])
                updates[variable.operation.name] = builder.coerce(source, variable)
    if builder.chance(0.4):
        builder.spoil_inputs()
    variables = {value.operation.name: array for value, array in builder.variables.items()}
    graph = Graph(tuple(builder.inputs), tuple(outputs), updates)
    return Case(graph, list(builder.inputs.values()), variables)
