"""Tells a model's format from its content, and reads it."""

from __future__ import annotations

from dataclasses import replace

from shohin.errors import InputError, ModelError
from shohin.formats import gguf, nntrainer, onnx, openvino, tflite
from shohin.formats.files import ModelFile
from shohin.formats.source import Source
from shohin.formats.strangers import kind_by_name, other_kind

_EXPECTED = "expected an ONNX, TFLite, Circle, nnpackage, OpenVINO IR, NNTrainer INI or GGUF model"


def read_model(file: ModelFile) -> Source:
    try:
        source = _read(file)
    except ModelError:
        if file.path is not None and (kind := kind_by_name(file.path)):
            raise ModelError(f"{file.name} is {kind}") from None
        raise
    if file.loading.signature is not None and not tflite.has_signatures(file.contents):
        raise InputError(f"only TFLite and Circle files have signatures, not {source.format}")
    if file.loading.any_shapes:
        source.inputs = [replace(spec, shape=None) for spec in source.inputs]
    return source


def _read(file: ModelFile) -> Source:
    if file.path is not None and file.path.is_dir():
        return tflite.read_package(file.path)
    if gguf.recognises(file.contents):
        return gguf.read(file)
    if kind := other_kind(file.contents):
        raise ModelError(f"{file.name} is {kind}: {_EXPECTED}")
    if tflite.recognises(file.contents):
        return tflite.read(file)
    if openvino.recognises(file.contents):
        return openvino.read(file)
    if nntrainer.recognises(file.contents):
        return nntrainer.read(file, read_model)
    # ONNX has no signature of its own, so it comes last.
    if onnx.recognises(file.contents):
        return onnx.read(file)
    start = bytes(file.contents[:16])
    raise ModelError(f"{file.name} is not a model: {_EXPECTED}, found a file that starts {start!r}")
