"""Telling a model's weights from its other float tensors, by what each is used for."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from shohin.formats.onnx.syntax import Body, Node, Stored
from shohin.ir.dtypes import is_float
from shohin.specs import Array
from shohin.transforms.autodiff.layers import is_mask


class Role(Enum):
    WEIGHT = auto()  # A weight or bias input.
    STATISTIC = auto()
    SETTING = auto()  # A bound, a scale, a threshold: something that training must not move.
    OPERAND = auto()
    ADDED = auto()  # Beside one of the others.
    UNREAD = auto()  # Only its shape or type matters.


_ALL = range(16)
_WEIGHTS: dict[str, range | tuple[int, ...]] = {
    "BatchNormalization": (1, 2),
    "CausalConvWithState": (1, 2),
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "DeformConv": (1, 3),
    "Einsum": _ALL,
    "GRU": (1, 2, 3),
    "Gather": (0,),
    "Gemm": (0, 1, 2),
    "GroupNormalization": (1, 2),
    "GroupedMatMul": (1, 3),
    "InstanceNormalization": (1, 2),
    "LSTM": (1, 2, 3, 7),
    "LayerNormalization": (1, 2),
    "MatMul": (0, 1),
    "PRelu": (1,),
    "RMSNormalization": (1,),
    "RNN": (1, 2, 3),
    "SimplifiedLayerNormalization": (1,),
    "com.microsoft.Attention": (1, 2),
    "com.microsoft.BiasGelu": (1,),
    "com.microsoft.EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "com.microsoft.FastGelu": (1,),
    "com.microsoft.FusedConv": (1, 2),
    "com.microsoft.FusedGemm": (0, 1, 2),
    "com.microsoft.FusedMatMul": (0, 1),
    "com.microsoft.SkipLayerNormalization": (2, 3, 4),
    "com.microsoft.SkipSimplifiedLayerNormalization": (2, 3),
}
_SETTINGS: dict[str, range | tuple[int, ...]] = {
    "Attention": (3,),
    "Clip": (1, 2),
    "Dropout": (1,),
    "NegativeLogLikelihoodLoss": (2,),
    "Pad": (2,),
    "Pow": (1,),
    "QuantizeLinear": (1, 2),
    "Resize": (1, 2),
    "RotaryEmbedding": (1, 2),
    "STFT": (2,),
    "SoftmaxCrossEntropyLoss": (2,),
    "Upsample": (1,),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), _ALL),
    **dict.fromkeys(("MelWeightMatrix", "NonMaxSuppression", "OneHot", "Range"), _ALL),
    "com.microsoft.DynamicQuantizeLSTM": (8, 10),
    "com.microsoft.DynamicQuantizeMatMul": (2,),
    "com.microsoft.GatherBlockQuantized": (2,),
    "com.microsoft.GroupQueryAttention": (7, 8),
    "com.microsoft.MRotaryEmbedding": (2, 3),
    "com.microsoft.MatMulBnb4": (2,),
    "com.microsoft.MatMulIntegerToFloat": (2, 3),
    "com.microsoft.MatMulNBits": (2, 3),
    "com.microsoft.QAttention": (3, 4),
    "com.microsoft.QMoE": (3, 6, 9),
    "com.microsoft.QuantizeLinear": (1, 2),
    "com.microsoft.RotaryEmbedding": (2, 3),
}
_UNREADING = {"CastLike", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"}
# How the names start, less their domain, of operators whose float inputs are all scales.
_QUANTISED = ("DequantizeLinear", "QEmbed", "QGemm", "QLinear")
# These hand their first input on, rearranged, so its role is that of their result.
_REARRANGING = {
    *("Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_INTEGER_LAYERS = {"ConvInteger", "MatMulInteger"}
_INTEGER_SOURCES = {*_INTEGER_LAYERS, "DynamicQuantizeLinear"}


def role_of(operator: str, position: int) -> Role:
    if operator in _UNREADING and (position or operator != "CastLike"):
        return Role.UNREAD
    if operator == "BatchNormalization" and position > 2:
        return Role.STATISTIC
    quantised = operator.removeprefix("com.microsoft.").startswith(_QUANTISED)
    if quantised or position in _SETTINGS.get(operator, ()):
        return Role.SETTING
    return Role.WEIGHT if position in _WEIGHTS.get(operator, ()) else Role.OPERAND


def _role_in(node: Node, position: int, makers: Mapping[str, str]) -> Role:
    beside = {makers.get(name) for name in node.inputs}
    if node.operator == "Add" and not beside.isdisjoint(_LAYERS):
        return Role.WEIGHT
    if node.operator == "Mul" and not beside.isdisjoint(_INTEGER_SOURCES):
        return Role.SETTING  # The scale of quantised weights.
    return role_of(node.operator, position)


def _collect(body: Body, outer: Mapping[str, list[Stored]], roles: dict[Stored, set[Role]]) -> None:
    sources = {name: outer[name] for name in (*body.captured, *body.inputs) if name in outer}
    sources.update((name, [stored]) for name, stored in body.stored.items())
    makers: dict[str, str] = {}
    for node in body.nodes:
        makers.update(dict.fromkeys(node.outputs, node.operator))
        if node.operator == "Cast" and makers.get(node.inputs[0]) in _INTEGER_LAYERS:
            makers[node.outputs[0]] = makers[node.inputs[0]]
        if node.operator == "Concat" and all(name in sources for name in node.inputs):
            joined = (stored for name in node.inputs for stored in sources[name])
            sources[node.outputs[0]] = list(dict.fromkeys(joined))
            continue
        if node.is_call:
            (called,) = node.bodies
            pairs = zip(called.inputs, node.inputs, strict=False)
            _collect(called, {own: sources[name] for own, name in pairs if name in sources}, roles)
            continue
        for position, name in enumerate(node.inputs):
            if name in sources and position == 0 and node.operator in _REARRANGING:
                sources.update(dict.fromkeys(filter(None, node.outputs), sources[name]))
                continue
            for stored in sources.get(name, ()):
                roles.setdefault(stored, set()).add(_role_in(node, position, makers))
                if node.operator == "Add":
                    roles[stored].add(Role.ADDED)
        for inner in node.bodies:
            _collect(inner, {key: sources[key] for key in inner.captured if key in sources}, roles)


class Classified(NamedTuple):
    """As `Source` has them, in order of use."""

    parameters: dict[str, Array]
    buffers: dict[str, Array]
    statistics: dict[str, Array]


def in_order_of_use(body: Body) -> list[str]:
    roles: dict[Stored, set[Role]] = {}
    _collect(body, {}, roles)
    return [stored.name for stored in roles]


def classify(body: Body, constants: Collection[str]) -> Classified:
    """`constants` are those that the exporter marks as no parameter."""
    roles: dict[Stored, set[Role]] = {}
    _collect(body, {}, roles)
    floats = [each for each in roles if each.proto is not None and _is_real(each.array)]
    has_initializers = any(each.is_initializer for each in floats)

    def is_weight_by_use(stored: Stored) -> bool:
        uses = roles[stored] - {Role.UNREAD, Role.ADDED}
        if Role.WEIGHT in uses:
            return stored.is_initializer or (not has_initializers and stored.array.ndim > 0)
        # A scalar operand is a literal number in a formula, such as an epsilon.
        return stored.is_initializer and uses == {Role.OPERAND} and stored.array.ndim > 0

    found = Classified({}, {}, {})
    for each in floats:
        if Role.STATISTIC in roles[each]:
            found.statistics[each.name] = each.array
        elif is_weight_by_use(each):
            fixed = each.name in constants or (Role.ADDED in roles[each] and is_mask(each.array))
            (found.buffers if fixed else found.parameters)[each.name] = each.array
        elif roles[each] <= {Role.OPERAND, Role.WEIGHT, Role.ADDED, Role.UNREAD}:
            found.buffers[each.name] = each.array
    return found


def _is_real(array: Array) -> bool:
    """Floats of a byte or less are quantised, and empty tensors are placeholders."""
    return is_float(array.dtype) and array.itemsize > 1 and array.size > 0
