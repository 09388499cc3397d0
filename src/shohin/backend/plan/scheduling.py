"""Walks a graph once, and turns it into steps.

Every value is a view of memory, a literal, or a pending elementwise expression. Reshapes,
transposes, slices and broadcasts only make other views. An expression stays pending until
something needs it in memory or it has several users; then `fusion` finds it a kernel.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from shohin.backend.kernels import layout
from shohin.backend.kernels.formula import Literal
from shohin.backend.kernels.generic import generic_kernel
from shohin.backend.kernels.kernel import Kernel, Machine
from shohin.backend.kernels.reduce import ReduceKernel, result_columns
from shohin.backend.kernels.sliding import DepthwiseGradientKernel
from shohin.backend.plan import fusion
from shohin.backend.plan.fusion import Anchor, FormulaBuilder, Group
from shohin.backend.plan.launches import DepthwiseGradient, Launch
from shohin.backend.plan.steps import Access, Jump, Label, Pause, Run, Schedule, Step
from shohin.backend.plan.unfused import Unfused
from shohin.backend.plan.views import (
    Buffer,
    Expression,
    Pending,
    View,
    can_walk_together,
    constant_view,
    literal,
    pending,
    views_of,
    whole_view,
)
from shohin.ir import extents
from shohin.ir.control import If, While
from shohin.ir.core import (
    Constant,
    Input,
    Measured,
    Node,
    Settle,
    Value,
    Variable,
    origin,
    without_repeats,
)
from shohin.ir.dtypes import INT64
from shohin.ir.elementwise import Cast, Elementwise, Iota, Map
from shohin.ir.graphs import Graph
from shohin.ir.indexing import CheckIndex, Scatter
from shohin.ir.movement import Barrier, Broadcast, Concat, Pad, Reshape, Slice, Transpose
from shohin.ir.quantized import Lookup, Quantize
from shohin.ir.reduction import Reduce
from shohin.specs import Shape


def schedule(graph: Graph, machine: Machine) -> Schedule:
    with extents.judged_by(None):
        scheduled = _Scheduler(machine).run(graph)
    for step in (each for each in scheduled.steps if isinstance(each, Run)):
        if not step.kernel.takes_extents and extents.holds_extents(step.kernel):
            with origin("".join(step.origins[:1])):
                raise extents.Defeated(*extents.extents_in(step.kernel))
    return scheduled


def _kind(value: Value) -> str:
    return "gradients" if value.node.origin.startswith(("gradient", "update")) else "activations"


def _is_kept(expression: Expression, uses: int) -> bool:
    """Whether an expression is stored at once. What waits for later work is then bytes."""
    if not isinstance(expression, Pending):
        return False
    operation = expression.operation
    if isinstance(operation, Quantize | Lookup) and operation.dtype.itemsize == 1:
        return True
    sources = [view for view in expression.views if view.is_dense]
    dequantises = expression.terms <= 3 and [view.dtype.itemsize for view in sources] == [1]
    return uses > 1 and not (dequantises and operation == Map("multiply"))


def _buffer(view: View) -> Buffer:
    assert view.buffer is not None
    return view.buffer


def _part(whole: View, shape: Shape, starts: Shape, steps: Shape, counts: Shape) -> View:
    part = whole.sliced(shape, starts, steps, counts)
    assert part is not None
    return part


class _Scheduler:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._entries: list[Group | Step] = []
        self._floor = 0  # Groups before this one lie behind a jump.
        self._expressions: dict[Value, Expression] = {}
        self._variables: dict[str, View] = {}
        self._origin = ""

    def run(self, graph: Graph) -> Schedule:
        inputs = [self._fresh(value) for value in graph.inputs]
        results = self._region(graph, inputs)
        outputs = results[: len(graph.outputs)]
        stored = [self._variable(name, value) for name, value in graph.updates.items()]
        self._hand_over(stored, results[len(outputs) :])
        needed = {view.buffer for view in (*outputs, *stored)}
        for entry in self._entries:
            if isinstance(entry, Group):
                operands = entry.anchor.operands if entry.anchor else ()
                needed.update(view.buffer for view in (*entry.sources, *operands))
                needed.update(view.buffer for view in entry.assignments if entry.is_handover)
            else:
                needed.update(access.buffer for access in entry.accesses)
        steps: list[Step] = []
        kernels: dict[Kernel, Kernel] = {}
        while self._entries:  # A group is let go as its step is made, and equal kernels are one.
            if not isinstance(entry := self._entries.pop(), Group):
                steps.append(entry)
            elif any(view.buffer in needed for view in entry.assignments):
                steps.append(step := entry.finish(self.machine, needed))
                step.kernel = kernels.setdefault(step.kernel, step.kernel)
        steps.reverse()
        return Schedule(steps, list(map(_buffer, inputs)), list(map(_buffer, outputs)))

    def _region(
        self, graph: Graph, arguments: Sequence[View], results: Sequence[View] | None = None
    ) -> list[View]:
        """Schedule a graph. Each result gets a buffer of its own, as soon as it is made."""
        outer = self._expressions
        self._expressions = dict(zip(graph.inputs, arguments, strict=True))
        results = results or [self._fresh(value) for value in graph.results]
        wanted: dict[Value, list[View]] = {}
        for value, view in zip(graph.results, results, strict=True):
            source = value.node.inputs[0] if isinstance(value.operation, Reshape) else value
            scattered = isinstance(source.operation, Scatter)  # A view has no shape to mind.
            wanted.setdefault(source if scattered else value, []).append(view)
        uses = Counter(value for node in graph.nodes for value in set(node.inputs))
        for node in graph.nodes:
            self._origin = node.origin
            if isinstance(node.operation, Scatter) and wanted.get(node.output):
                # Straight into the result, so that a cache that later steps read is never moved.
                self._plain_kernel(node, wanted[node.output].pop())
            else:
                with origin(node.origin):
                    self._node(node)
            for value in node.outputs:
                destinations = wanted.get(value, [])
                if _is_kept(self._expressions[value], uses[value] + len(destinations)):
                    self.view(value)
                for destination in destinations:
                    self._copy(destination, value)
        self._expressions = outer
        return list(results)

    def _node(self, node: Node) -> None:
        operation, inputs = node.operation, node.inputs
        result: Expression
        match operation:
            case Input():
                return
            case If() | While():
                views = (
                    self._branch(node, operation)
                    if isinstance(operation, If)
                    else self._loop(node, operation)
                )
                self._expressions.update(zip(node.outputs, views, strict=True))
                return
            case Constant(_, array):
                compact = without_repeats(array)
                uniform = compact.size == 1 or array.size == 0
                first = compact.reshape(()) if compact.size == 1 else 0
                result = literal(first, array.dtype) if uniform else constant_view(array)
            case Measured():
                result = self._measured(node, operation)
            case Settle(symbol):
                result = self.dense(inputs[0])
                self._append(Pause([Access(result)], symbol))
            case Variable(_, name):
                result = self._variable(name, node.output)
            case Iota():
                result = View(None, node.output.dtype, layout.contiguous(node.output.size))
            case Reshape():
                result = self._expressions[inputs[0]]
            case Barrier():
                result = self.view(inputs[0])
                _buffer(result).last_writer = len(self._entries)
                self._entries.append(Label())  # Stands for a writer that nothing can join.
            case Transpose(order):
                long_axes = [axis for axis in order if inputs[0].shape[axis] != 1]
                result = self._expressions[inputs[0]]
                if long_axes != sorted(long_axes):
                    result = self._viewed(inputs[0], lambda v: v.transposed(inputs[0].shape, order))
            case Broadcast(shape):
                result = self._spread(inputs[0], shape)
            case Slice(starts, steps, shape):
                result = self._viewed(
                    inputs[0], lambda v: v.sliced(inputs[0].shape, starts, steps, shape)
                )
            case Elementwise():
                result = self._elementwise(node, operation)
            case Pad():
                result = self._pad(node, operation)
            case Concat(axis):
                result, start = self._fresh(node.output), [0] * node.output.rank
                for part in inputs:
                    ones = (1,) * part.rank
                    self._copy(
                        _part(result, node.output.shape, tuple(start), ones, part.shape), part
                    )
                    start[axis] += part.shape[axis]
            case Reduce():
                result = self._anchored(node, self._reduction(inputs[0], operation))
            case Launch():
                result = self._anchored(node, operation.anchor(self, *inputs))
            case _:
                self._plain_kernel(node)
                return
        self._expressions[node.output] = result

    # Getting at values.

    def view(self, value: Value) -> View:
        """The value in memory, in whatever layout it has."""
        expression = self._expressions[value]
        if isinstance(expression, View) and expression.buffer:
            return expression
        return self.dense(value)

    def dense(self, value: Value, kind: str | None = None) -> View:
        expression = self._expressions[value]
        if isinstance(expression, View) and expression.is_dense:
            return expression
        view = self._fresh(value, kind)
        self._assign(view, expression)
        if not isinstance(expression, Literal):
            self._expressions[value] = view
        return view

    def _fresh(self, value: Value, kind: str | None = None) -> View:
        return whole_view(Buffer(value.type.bytes, kind or _kind(value)), value.dtype)

    def _variable(self, name: str, value: Value) -> View:
        fresh = whole_view(Buffer(value.type.bytes, "weights", variable=name), value.dtype)
        return self._variables.setdefault(name, fresh)

    def _viewed(self, value: Value, change: Callable[[View], View | None]) -> Expression:
        expression = self._expressions[value]
        if isinstance(expression, Literal):
            return expression
        view = expression if isinstance(expression, View) else self.view(value)
        changed = change(view) or change(self.dense(value))
        assert changed is not None
        return changed

    def _spread(self, value: Value, shape: Shape) -> Expression:
        if value.shape == shape:
            return self._expressions[value]
        return self._viewed(value, lambda view: view.broadcast(value.shape, shape))

    # Placing work.

    def _append(self, entry: Group | Step, written: Sequence[View] = ()) -> None:
        for view in written:
            _buffer(view).last_writer = len(self._entries)
        self._entries.append(entry)
        if isinstance(entry, Label | Jump):
            self._floor = len(self._entries)

    def _copy(self, destination: View, value: Value, after: int = -1) -> None:
        if value.size:
            if not can_walk_together(views_of(self._expressions[value]), destination.runs):
                self.dense(value)
            self._assign(destination, self._expressions[value], after)

    def _assign(self, destination: View, expression: Expression, after: int = -1) -> None:
        """Store an expression, in a later step than number `after`."""
        if destination.size == 0:
            return
        if isinstance(expression, View):
            destination, expression = fusion.in_source_order(destination, expression)
        views = views_of(expression)
        latest = max((view.buffer.last_writer for view in views if view.buffer), default=-1)
        # Failing its producer, the last group will do if it reads or writes some of the same.
        for number in (latest, len(self._entries) - 1):
            group = self._entries[number] if number >= max(self._floor, after + 1) else None
            if not isinstance(group, Group):
                continue
            related = not group.anchor and any(v.is_dense and v.runs for v in views & group.sources)
            if (number == latest or related) and group.accepts(destination, expression):
                group.add(destination, expression)
                buffer = _buffer(destination)
                buffer.last_writer = max(buffer.last_writer, number)
                return
        group = Group(destination.size, self._origin)
        group.add(destination, expression)
        self._append(group, [destination])

    def _hand_over(self, destinations: Sequence[View], sources: Sequence[View]) -> None:
        for destination, source in zip(destinations, sources, strict=True):
            if source.size:
                group = Group(source.size, self._origin, is_handover=True)
                group.add(destination, source)
                self._append(group, [destination])

    def _anchored(self, node: Node, anchor: Anchor) -> View:
        result = self._fresh(node.output)
        self._append(fusion.anchored(anchor, result, node.origin), [result])
        return result

    # Primitives.

    def _elementwise(self, node: Node, operation: Elementwise) -> Pending:
        def build() -> Pending:
            arguments = [self._spread(value, node.output.shape) for value in node.inputs]
            return pending(operation, arguments, node.origin)

        result = build()
        large = result.terms > fusion.MOST_TERMS or len(result.views) > fusion.MOST_VIEWS
        if large or not can_walk_together(result.views):
            for value in node.inputs:
                if views_of(self._expressions[value]):
                    self.dense(value)
            result = build()
        return result

    def _measured(self, node: Node, operation: Measured) -> Expression:
        dtype, count = node.output.dtype, len(operation.numbers)

        def element(number: int) -> Expression:
            counter = View(None, INT64, (), number)
            return counter if dtype == INT64 else pending(Cast(dtype), [counter], node.origin)

        if count < 2:
            return element(operation.numbers[0]) if count else literal(0, dtype)
        result = self._fresh(node.output)
        for place, number in enumerate(operation.numbers):
            self._assign(_part(result, (count,), (place,), (1,), (1,)), element(number))
        return result

    def _pad(self, node: Node, pad: Pad) -> View:
        (x,), result = node.inputs, self._fresh(node.output)
        fill, after = literal(pad.fill, x.dtype), -1
        if set(pad.steps) != {1} or 2 * extents.nominal(x.size) < extents.nominal(result.size):
            self._assign(result, fill)
            after = len(self._entries) - 1
        else:
            for axis, (start, extent) in enumerate(zip(pad.starts, x.shape, strict=True)):
                for first, count in (
                    (0, start),
                    (start + extent, pad.shape[axis] - start - extent),
                ):
                    if count:
                        starts = (*pad.starts[:axis], first, *(0,) * (x.rank - axis - 1))
                        counts = (*x.shape[:axis], count, *pad.shape[axis + 1 :])
                        self._assign(_part(result, pad.shape, starts, pad.steps, counts), fill)
        self._copy(_part(result, pad.shape, pad.starts, pad.steps, x.shape), x, after)
        return result

    def _reduction(self, x: Value, operation: Reduce) -> Anchor:
        long_axes = [(axis in operation.axes, n) for axis, n in enumerate(x.shape) if n != 1]
        merged = [
            (reduced, math.prod(extent for _, extent in run))
            for reduced, run in itertools.groupby(long_axes, lambda pair: pair[0])
        ]
        shape = tuple(extent for _, extent in merged)
        axes = tuple(axis for axis, (reduced, _) in enumerate(merged) if reduced)
        if not can_walk_together(views_of(self._expressions[x]), tuple((n, 0) for n in shape)):
            self.dense(x)
        builder = FormulaBuilder()
        prologue = builder.formula([builder.term(self._expressions[x])])
        build = partial(
            ReduceKernel, self.machine, operation.function, x.dtype, shape, axes, prologue
        )
        columns = result_columns(shape, axes)
        results = math.prod(extent for reduced, extent in merged if not reduced)
        return Anchor(builder.in_memory, results // columns, columns, build)

    def _plain_kernel(self, node: Node, into: View | None = None) -> None:
        """A kernel of contiguous operands and no epilogue."""
        operation, inputs = node.operation, node.inputs
        in_place = isinstance(operation, Scatter)
        bound = operation.bind(self, *inputs) if isinstance(operation, Unfused) else None
        sources = list(map(Access, bound[1] if bound else map(self.dense, inputs[in_place:])))
        results = [into or self._fresh(value) for value in node.outputs]
        if in_place:
            self._copy(results[0], inputs[0])
        kernel: Kernel
        if bound:
            kernel = bound[0]
        elif isinstance(operation, DepthwiseGradient):
            x = inputs[0]
            sizes = x.dtype, x.shape[0], x.shape[-1], operation.window
            kernel = DepthwiseGradientKernel(self.machine, *sizes, False, operation.splits)
        else:
            kernel = generic_kernel(self.machine, operation, [value.type for value in inputs])
        accesses = [*sources, *(Access(view, reads=in_place, writes=True) for view in results)]
        complaint = operation.complaint if isinstance(operation, CheckIndex) else ""
        self._append(
            Run(
                kernel,
                fusion.with_scratch(kernel, accesses),
                list(filter(None, [node.origin])),
                complaint,
            ),
            results,
        )
        self._expressions.update(zip(node.outputs, results, strict=True))

    def _branch(self, node: Node, operation: If) -> list[View]:
        flag, *captured = (self.dense(value) for value in node.inputs)
        results = [self._fresh(value) for value in node.outputs]
        otherwise, end = Label(), Label()
        self._append(Jump(otherwise, [Access(flag)]))
        self._region(operation.then, captured, results)
        self._append(Jump(end))
        self._append(otherwise)
        self._region(operation.otherwise, captured, results)
        self._append(end)
        return results

    def _loop(self, node: Node, operation: While) -> list[View]:
        carried = [
            self._fresh(value, _kind(inner))
            for value, inner in zip(node.outputs, operation.body.outputs, strict=True)
        ]
        captured = [self.dense(value) for value in node.inputs[len(carried) :]]
        for view, value in zip(carried, node.inputs, strict=False):
            self._copy(view, value)
        start, end = Label(), Label()
        self._append(start)
        self._append(Jump(end, [Access(carried[0])]))
        self._hand_over(carried, self._region(operation.body, [*carried, *captured]))
        self._append(Jump(start))
        self._append(end)
        return carried
