"""The dictionaries in which LiteRT describes a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from shohin.formats.tflite.model import Level, Model, Sparsity, Tensor
from shohin.formats.tflite.schema import schema
from shohin.specs import Shape

Details = dict[str, Any]


def tensor_details(model: Model, subgraph: int, index: int, shape: Shape) -> Details:
    tensor = model.subgraphs[subgraph].tensors[index]
    # The reader makes names unique and drops scales that mean nothing, so these come from the file.
    table = schema.Model.Model.GetRootAs(model.contents).Subgraphs(subgraph).Tensors(index)
    stated = table.Quantization()
    scales, zero_points, axis = np.zeros(0, np.float32), np.zeros(0, np.int32), 0
    if stated is not None and stated.ScaleLength():
        scales, axis = stated.ScaleAsNumpy().copy(), stated.QuantizedDimension()
        zero_points = np.resize(stated.ZeroPointAsNumpy(), scales.shape).astype(np.int32)
    signature = table.ShapeSignatureAsNumpy() if table.ShapeSignatureLength() else shape
    return {
        "name": (table.Name() or b"").decode(errors="replace"),
        "index": index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(signature, np.int32),
        "dtype": _scalar_type(tensor),
        "quantization": (float(scales[0]), int(zero_points[0])) if scales.size == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": zero_points,
            "quantized_dimension": axis,
            "block_size": 0,
        },
        "sparsity_parameters": _sparsity(tensor.sparsity) if tensor.sparsity else {},
    }


def _scalar_type(tensor: Tensor) -> type:
    special = {"COMPLEX64": np.complex64, "STRING": np.bytes_, "RESOURCE": np.object_}
    found: type = special.get(tensor.type_name, tensor.dtype.type)
    return found


def _sparsity(sparsity: Sparsity) -> Details:
    blocks = {"block_map": np.array(sparsity.blocked, np.int32)} if sparsity.blocked else {}
    return {
        "traversal_order": np.array(sparsity.order, np.int32),
        **blocks,
        "dim_metadata": [_level(level) for level in sparsity.levels],
    }


def _level(level: Level) -> Details:
    if level.segments is None:
        return {"format": 0, "dense_size": level.size}
    segments, indices = (np.array(each, np.int32) for each in (level.segments, level.indices))
    return {"format": 1, "array_segments": segments, "array_indices": indices}
