"""From a file's bytes to a Model, checking every count and reference on the way."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shohin.errors import ModelError, UnsupportedError
from shohin.formats.strangers import failed_download
from shohin.formats.tflite import FORMAT_NAMES
from shohin.formats.tflite.blockwise import read_blocking
from shohin.formats.tflite.model import (
    ABSENT,
    MAXIMUM_OPERATORS,
    Affine,
    Level,
    Model,
    Operator,
    Signature,
    Sparsity,
    Subgraph,
    Tensor,
)
from shohin.formats.tflite.schema import (
    CIRCLE,
    DTYPES,
    LATER_OPTIONS_NAMES,
    OPERATOR_NAMES,
    OPTIONS_NAMES,
    TYPE_NAMES,
    decoding,
    object_class,
    option_name,
    scalar,
    schema,
    slot_count,
    slot_position,
)
from shohin.formats.tflite.storage import check_storage, integer_range
from shohin.ir.dtypes import is_integer
from shohin.ir.shapes import MAXIMUM_ELEMENTS, require
from shohin.specs import Array, DType, Shape

MAXIMUM_RANK = 16  # LiteRT's kernels stop at 8.
SCHEMA_VERSION = 3
NOTHING = np.zeros(0, np.uint8)


def parse(contents: memoryview) -> Model:
    if bytes(contents[4:8]) not in FORMAT_NAMES:
        kind = failed_download(bytes(contents[:256])) if contents else "empty"
        raise ModelError(f"it is {kind or 'neither a TFLite nor a Circle file'}")
    with decoding("the file"):
        return _Parser(contents).model()


def buffer_bytes(contents: memoryview, buffer: Any) -> Array:
    """Large files keep a buffer's bytes after the FlatBuffer. An offset of 1 is a placeholder."""
    if buffer.Offset() > 1:
        return np.frombuffer(contents, np.uint8, buffer.Size(), buffer.Offset())
    return NOTHING if buffer.DataIsNone() else np.asarray(buffer.DataAsNumpy())


class _Parser:
    def __init__(self, contents: memoryview) -> None:
        self.contents = contents
        self.is_circle = contents[4:8] == CIRCLE
        self.root = schema.Model.Model.GetRootAs(contents)
        # Tables may share their children, so a small file could describe a vast model. The
        # allowance limits how much is read, in proportion to the file's size.
        self.allowance = 2 * len(contents) + 1024
        self.names: set[str] = set()
        self.buffers = [buffer_bytes(contents, each) for each in self.tables(self.root, "Buffers")]
        self.kinds = [self.kind(each) for each in self.tables(self.root, "OperatorCodes")]

    def spend(self, size: int) -> None:
        self.allowance -= size
        require(
            self.allowance >= 0, "the file is damaged: it lists more items than its size can hold"
        )

    def tables(self, parent: Any, field: str) -> Iterator[Any]:
        count = getattr(parent, field + "Length")()
        self.spend(8 * count)
        return map(getattr(parent, field), range(count))

    def vector(self, parent: Any, field: str) -> Array:
        found = getattr(parent, field + "AsNumpy")()
        if not isinstance(found, np.ndarray):
            return NOTHING
        self.spend(found.size)
        return found

    def integers(self, parent: Any, field: str) -> Shape:
        return tuple(self.vector(parent, field).tolist())

    def text(self, found: bytes | None) -> str:
        self.spend(len(found or b""))
        return (found or b"").decode(errors="replace")

    def buffer(self, number: int) -> Array:
        require(number < max(len(self.buffers), 1), f"buffer {number} does not exist")
        return self.buffers[number] if self.buffers else NOTHING

    def model(self) -> Model:
        if not self.is_circle and self.root.Version() != SCHEMA_VERSION:
            raise UnsupportedError(f"schema version {self.root.Version()} is not {SCHEMA_VERSION}")
        subgraphs = tuple(map(self.subgraph, self.tables(self.root, "Subgraphs")))
        require(subgraphs and subgraphs[0].outputs, "the model has no outputs")
        for subgraph in subgraphs:
            for operator in subgraph.operators:
                _require_among(operator.subgraphs, len(subgraphs), "subgraph")
        metadata = {
            self.text(entry.Name()): self.buffer(entry.Buffer())
            for entry in self.tables(self.root, "Metadata")
        }
        signatures = {
            self.text(entry.SignatureKey()): self.signature(entry)
            for entry in self.tables(self.root, "SignatureDefs")
        }
        return Model(self.contents, subgraphs, metadata, signatures)

    def signature(self, table: Any) -> Signature:
        inputs, outputs = (
            {self.text(entry.Name()): entry.TensorIndex() for entry in self.tables(table, side)}
            for side in ("Inputs", "Outputs")
        )
        return Signature(table.SubgraphIndex(), inputs, outputs)

    def kind(self, code: Any) -> str:
        # The old field holds 127 for codes that outgrew it, and Circle's own codes are negative.
        number = scalar(code._tab, 0, "Int8")
        if number in (0, 127):
            number = scalar(code._tab, 3, "Int32")
        name = OPERATOR_NAMES.get(number) if number >= 0 or self.is_circle else None
        if name == "CUSTOM":
            return f"custom {self.text(code.CustomCode())}"
        return name or f"builtin operator {number}"

    def subgraph(self, table: Any) -> Subgraph:
        if self.is_circle and scalar(table._tab, 5, "Int8") == 1:
            raise UnsupportedError("the channels-first data format of Circle 0.6 is not supported")
        count = table.OperatorsLength()
        require(
            count <= MAXIMUM_OPERATORS,
            f"it has {count} operators, and the most that is supported is {MAXIMUM_OPERATORS}",
        )
        inputs, outputs = self.integers(table, "Inputs"), self.integers(table, "Outputs")
        entries = list(self.tables(table, "Tensors"))
        _require_among([*inputs, *outputs], len(entries), "tensor")
        # Inputs and outputs are read first, so that they keep their names if other tensors repeat
        # them.
        order = dict.fromkeys([*inputs, *outputs, *range(len(entries))])
        tensors = {number: self.tensor(entries[number], number) for number in order}
        operators = tuple(map(self.operator, self.tables(table, "Operators"), range(count)))
        for operator in operators:
            _require_among([*operator.given, *operator.outputs], len(entries), "tensor")
        return Subgraph(tuple(tensors[n] for n in range(len(entries))), operators, inputs, outputs)

    def operator(self, table: Any, number: int) -> Operator:
        _require_among([table.OpcodeIndex()], len(self.kinds), "operator code")
        kind = self.kinds[table.OpcodeIndex()]
        inputs, outputs = self.integers(table, "Inputs"), self.integers(table, "Outputs")
        while inputs[-1:] == (ABSENT,):
            inputs = inputs[:-1]
        if kind.startswith("custom "):
            packed = self.vector(table, "CustomOptions").tobytes()
            elsewhere = table.LargeCustomOptionsSize() > 0
            options = {"packed": packed}
            return Operator(kind, inputs, outputs, options, frozenset(), elsewhere, number)
        return Operator(kind, inputs, outputs, *self.builtin_options(table), number)

    def builtin_options(self, operator: Any) -> tuple[dict[str, Any], frozenset[str], bool]:
        """The options, those that are not at their default, and whether there are unknown ones."""
        table, name = operator.BuiltinOptions(), OPTIONS_NAMES.get(operator.BuiltinOptionsType())
        if operator.BuiltinOptions2Type():
            table = operator.BuiltinOptions2()
            name = LATER_OPTIONS_NAMES.get(operator.BuiltinOptions2Type())
        if table is None or name is None or name == "NONE":
            return {}, frozenset(), table is not None and name is None
        layout = object_class(name)
        fields, defaults = vars(layout.InitFromBuf(table.Bytes, table.Pos)), vars(layout())
        options = {option_name(field): self.option(value) for field, value in fields.items()}
        unchosen = {option_name(field): value for field, value in defaults.items()}
        chosen = frozenset(each for each in options if options[each] != unchosen[each])
        # Look for fields that a newer schema has added. No table will gain more than sixteen.
        later = range(slot_count(name), slot_count(name) + 16)
        return options, chosen, any(table.Offset(slot_position(slot)) for slot in later)

    def option(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            self.spend(value.size)
            return tuple(value.tolist())
        return self.text(value) if isinstance(value, bytes) else value

    def unique_name(self, name: str, number: int) -> str:
        if not name or name in self.names:
            name = f"{name}#{number}"
        if name in self.names:
            name = f"{name}#{len(self.names)}"
        self.names.add(name)
        return name

    def tensor(self, table: Any, number: int) -> Tensor:
        name = self.unique_name(self.text(table.Name()), number)
        shape, signature = self.integers(table, "Shape"), self.integers(table, "ShapeSignature")
        signature = signature if len(signature) == len(shape) else shape
        # A few writers put the -1 in the shape itself.
        signature = tuple(
            -1 if min(pair) < 0 else pair[0] for pair in zip(shape, signature, strict=True)
        )
        shape = tuple(1 if extent == -1 else extent for extent in shape)
        require(
            len(shape) <= MAXIMUM_RANK
            and min(shape, default=0) >= 0
            and math.prod(extent or 1 for extent in shape) <= MAXIMUM_ELEMENTS,
            f"tensor {name!r} cannot have the shape {list(shape[: MAXIMUM_RANK + 1])}",
        )
        type_name = TYPE_NAMES.get(table.Type(), f"type {table.Type()}")
        dtype = DTYPES.get(type_name, NOTHING.dtype)
        parameters, stored = table.Quantization(), self.buffer(table.Buffer())
        blocking = read_blocking(parameters, len(shape), self.is_circle)
        parameters = None if blocking else parameters
        obstacle = self.obstacle(table, type_name, parameters)
        if table.IsVariable() and stored.any():
            obstacle = "variable tensors with stored contents"
        if obstacle is not None:
            return Tensor(name, number, shape, signature, dtype, type_name, obstacle=obstacle)
        sparsity = self.sparsity(table.Sparsity())
        is_constant = stored.size > 0 and type_name != "RESOURCE" and not table.IsVariable()
        tensor = Tensor(
            *(name, number, shape, signature, dtype, type_name),
            quantization=self.affine(parameters, name, shape, dtype),
            stored=stored if is_constant or sparsity else None,
            sparsity=sparsity,
            blocking=blocking,
            is_variable=bool(table.IsVariable()),
        )
        require(is_constant or not blocking, f"tensor {name!r} is blockwise, but is not a constant")
        check_storage(tensor)
        return tensor

    def obstacle(self, table: Any, type_name: str, quantization: Any) -> str | None:
        if type_name not in DTYPES:
            return f"{type_name} tensors"
        if scalar(table._tab, 10, "Int8" if self.is_circle else "Uint32"):
            return "compressed tensors" if self.is_circle else "tensors in external buffers"
        if quantization is not None and quantization.DetailsType():
            return "custom, MX or multi-axis quantisation"
        return None

    def affine(self, table: Any, name: str, shape: Shape, dtype: DType) -> Affine | None:
        if table is None or not is_integer(dtype):
            return None
        scale, zero_point = self.vector(table, "Scale"), self.vector(table, "ZeroPoint")
        if not scale.any():
            return None
        # Old converters wrote wrong axes for vectors, which have only axis 0.
        axis = table.QuantizedDimension() if len(shape) > 1 and scale.size > 1 else 0
        low, high = integer_range(dtype)
        require(
            zero_point.size in (0, 1, scale.size)
            and (scale.size == 1 or (axis >= 0 and shape[axis : axis + 1] == scale.shape)),
            f"tensor {name!r} of shape {list(shape)} has {scale.size} scales "
            f"and {zero_point.size} zero points for axis {axis}",
        )
        require(
            np.all(np.isfinite(scale) & (scale >= 0))
            and np.all((zero_point >= max(low, -(2**31))) & (zero_point <= min(high, 2**31))),
            f"tensor {name!r} has a scale or a zero point out of range",
        )
        zero_point = zero_point if zero_point.size else np.zeros(1, np.int64)
        return Affine(scale, np.broadcast_to(zero_point, scale.shape), axis)

    def sparsity(self, table: Any) -> Sparsity | None:
        if table is None:
            return None
        levels = [
            Level(level.DenseSize())
            if level.Format() == schema.DimensionType.DimensionType.DENSE
            else Level(
                0,
                self.sparse_indices(level.ArraySegmentsType(), level.ArraySegments),
                self.sparse_indices(level.ArrayIndicesType(), level.ArrayIndices),
            )
            for level in self.tables(table, "DimMetadata")
        ]
        order, blocked = self.integers(table, "TraversalOrder"), self.integers(table, "BlockMap")
        return Sparsity(order, blocked, tuple(levels))

    def sparse_indices(self, kind: int, field: Callable[[], Any]) -> Array:
        name = {1: "Int32Vector", 2: "Uint16Vector", 3: "Uint8Vector"}.get(kind)
        table = field()
        if name is None or table is None:
            raise ModelError("a sparse tensor lacks its indices")
        vector = getattr(getattr(schema, name), name)()
        vector.Init(table.Bytes, table.Pos)
        return self.vector(vector, "Values")


def _require_among(numbers: Sequence[int], count: int, what: str) -> None:
    for number in numbers:
        require(0 <= number < count, f"{what} {number} does not exist: there are {count}")
