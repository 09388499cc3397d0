"""The session options that change the model itself."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from shohin.ort._errors import InvalidArgument, InvalidProtobuf
from shohin.ort._options import SessionOptions

if TYPE_CHECKING:
    from onnx import GraphProto, TensorProto

_EXTERNAL_FOLDER = "session.model_external_initializers_file_folder_path"


def as_the_options_ask(origin: Path | bytes, options: SessionOptions) -> Path | bytes:
    """The model with its overrides in place, or `origin` itself if there are none."""
    folder = options._entries.get(_EXTERNAL_FOLDER)
    tensors = options._initializers or options._external_initializers or options._external_files
    if not (folder or tensors or options._extents_by_name or options._extents_by_denotation):
        return origin
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    try:
        model = onnx.load_from_string(origin.read_bytes() if isinstance(origin, Path) else origin)
    except DecodeError as error:
        raise InvalidProtobuf(f"the file is not a valid ONNX model: {error}") from None
    _fix_extents(model.graph, options)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    if unknown := options._external_initializers.keys() - stored.keys():
        raise InvalidArgument(f"the model has no initializer {min(unknown)!r}")
    for tensor in stored.values():
        _replace_contents(tensor, options)
    if folder or isinstance(origin, Path):
        try:
            onnx.load_external_data_for_model(model, folder or os.path.dirname(origin))  # type: ignore[arg-type]
        except (onnx.checker.ValidationError, OSError, ValueError) as error:
            raise InvalidArgument(f"cannot read the model's external data: {error}") from None
    return bytes(model.SerializeToString())


def _fix_extents(graph: GraphProto, options: SessionOptions) -> None:
    by_name = dict(options._extents_by_name)
    for info in (*graph.input, *graph.output):
        for axis in info.type.tensor_type.shape.dim:
            extent = options._extents_by_denotation.get(axis.denotation.lower())
            if extent is None:
                extent = by_name.get(axis.dim_param)
            elif axis.dim_param:
                by_name[axis.dim_param] = extent
            if extent is None:
                continue
            if axis.HasField("dim_value") and axis.dim_value not in (extent, -1):
                raise InvalidArgument(
                    f"{info.name!r} has the fixed extent {axis.dim_value}, and not {extent}"
                )
            axis.dim_value = extent


def _replace_contents(tensor: TensorProto, options: SessionOptions) -> None:
    from onnx import numpy_helper

    given = options._initializers.get(tensor.name) or options._external_initializers.get(
        tensor.name
    )
    place = {entry.key: entry.value for entry in tensor.external_data}
    if given is not None:
        new = numpy_helper.from_array(given.numpy(), tensor.name)
        if (new.dims, new.data_type) != (tensor.dims, tensor.data_type):
            raise InvalidArgument(
                f"initializer {tensor.name!r} of shape {list(tensor.dims)} has another shape or "
                f"type than its replacement, {given.data_type()} {given.shape()}"
            )
        tensor.CopyFrom(new)
    elif (file := options._external_files.get(place.get("location", ""))) is not None:
        contents = file[int(place.get("offset", 0)) :]
        tensor.raw_data = bytes(contents[: int(place.get("length", len(contents)))])
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
