"""Functions from bytes to bytes as tables: a quantised sigmoid, SiLU, or hard swish."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shohin.ir.core import Primitive, Value, apply
from shohin.ir.elementwise import Elementwise
from shohin.ir.graphs import Graph
from shohin.ir.quantized import Lookup
from shohin.specs import Array
from shohin.transforms.passes import enabled, rewrite

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))


class _Table(NamedTuple):
    source: Value
    entries: Array
    cost: int  # Of computing it from the source instead.


def use_tables(graph: Graph, cost: Callable[[Elementwise], int], lookup_cost: float) -> Graph:
    """Replace each chain of functions of one tensor of bytes that costs more than a lookup."""
    tables: dict[Value, _Table] = {}

    def table_of(x: Value) -> _Table | None:
        if x not in tables and x.dtype in _BYTES:
            return _Table(x, np.arange(256, dtype=np.uint8).view(x.dtype), 0)
        return tables.get(x)

    def tabulate(operation: Primitive, inputs: list[Value]) -> Value | None:
        if not isinstance(operation, Elementwise):
            return None
        found = {x: table_of(x) for x in inputs if x.array is None or x.size != 1}
        known = {x: table for x, table in found.items() if table and x.array is None}
        sources = {table.source for table in known.values()}
        if len(known) < len(found) or len(sources) != 1:
            return None
        (source,) = sources
        arrays = [known[x].entries if x.array is None else x.array.ravel() for x in inputs]
        entries = operation.evaluate(*arrays)
        total = cost(operation) + sum(table.cost for table in known.values())
        result = apply(operation, *inputs)
        if result.dtype in _BYTES and total > lookup_cost + 2:
            result = apply(Lookup(result.dtype, entries.tobytes()), source)
        tables[result] = _Table(source, entries, total)
        return result

    with np.errstate(all="ignore"):
        return rewrite(graph, enabled(tabulate))
