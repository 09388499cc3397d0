"""Tells a model's format from its content, and says what a file is when it is no model."""

from __future__ import annotations

from shohin.errors import ModelError
from shohin.formats import nntrainer, onnx, openvino, tflite
from shohin.formats.source import ModelFile, Source

_EXPECTED = "expected an ONNX, TFLite, Circle, nnpackage, OpenVINO IR or NNTrainer INI model"
_FROM_PYTORCH = "a PyTorch file; convert it with torch.onnx.export"
_FROM_KERAS = 'a Keras file; convert it with model.export(path, format="onnx") or to TFLite'


def _other_kind(contents: memoryview) -> str | None:
    start, end = bytes(contents[:4096]), bytes(contents[-65536:])
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "empty"
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model itself; fetch that with `git lfs pull`"
    if text.startswith((b"<!doctype html", b"<html")):
        return "an HTML page, probably an error page saved by a failed download"
    if start.startswith(b"PK\x03\x04"):
        if b"data.pkl" in start + end or b"archive_format" in end:
            return _FROM_PYTORCH
        if b"model.weights.h5" in end:
            return _FROM_KERAS
    if start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return f"a pickle, which is never opened; probably {_FROM_PYTORCH}"
    if start.startswith(b"\x89HDF"):
        return _FROM_KERAS
    if start[8:10] == b'{"' and b"data_offsets" in start:
        return "a safetensors file, which has weights but no graph; export the model to ONNX"
    return None


def read_model(file: ModelFile) -> Source:
    if file.path is not None and file.path.is_dir():
        return tflite.read_package(file.path)
    if kind := _other_kind(file.contents):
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
