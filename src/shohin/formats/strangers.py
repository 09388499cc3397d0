"""Says what a file is when it is not what was wanted, and what to do about it."""

from __future__ import annotations

import os
from pathlib import Path

_FROM_PYTORCH = "a PyTorch file; convert it with torch.onnx.export"
_FROM_KERAS = 'a Keras file; convert it with model.export(path, format="onnx") or to TFLite'
_FROM_TENSORFLOW = "a TensorFlow SavedModel; convert it with tf.lite.TFLiteConverter or tf2onnx"
_BEFORE_GGUF = "a GGML file, which came before GGUF; get the model as GGUF"
_ARCHIVE = "an archive; unpack it first"
# An offset, the bytes there, and what they mean. None could start a real model by chance.
_SIGNATURES = [
    (0, b"\x89HDF", _FROM_KERAS),
    (4, b"ORTM", "an ONNX Runtime .ort file; use the .onnx file that it was made from"),
    (4, b"ET12", "an ExecuTorch program; export the PyTorch model with torch.onnx.export"),
    (0, b"tjgg", _BEFORE_GGUF),
    (0, b"lmgg", _BEFORE_GGUF),
    (0, b"\x1f\x8b\x08", _ARCHIVE),
    (0, b"\xfd7zXZ", _ARCHIVE),
    (257, b"ustar\0", _ARCHIVE),
    (257, b"ustar  \0", _ARCHIVE),
    (0, b"\x89PNG", "an image"),
    (0, b"\xff\xd8\xff", "an image"),
    (0, b"\x93NUMPY", "a NumPy array"),
]


def _opening(start: bytes) -> bytes:
    return start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()


def is_lfs_pointer(start: bytes) -> bool:
    return _opening(start).startswith(b"version https://git-lfs")


def is_web_page(start: bytes) -> bool:
    return _opening(start).startswith((b"<!doctype html", b"<html"))


def failed_download(start: bytes) -> str | None:
    """Describe a file that starts with these bytes, if a failed download left it behind."""
    if is_lfs_pointer(start):
        return "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    if is_web_page(start):
        return "an HTML page, probably an error page saved by a failed download"
    text = _opening(start)
    if text.startswith(b'{"error"') or (text.startswith(b"<?xml") and b"<error><code>" in text):
        return "a server's error message, saved by a failed download"
    return None


def other_kind(contents: memoryview) -> str | None:
    """Describe these contents, if they are certainly not a model that Shohin reads."""
    start, end = bytes(contents[:4096]), bytes(contents[-65536:])
    if not start:
        return "empty"
    if start.startswith(b"PK\x03\x04"):
        if b"data.pkl" in start + end or b"archive_format" in end:
            return _FROM_PYTORCH
        if b"model.weights.h5" in end:
            return _FROM_KERAS
        if b"PK\x05\x06" not in end:
            return "a zip archive that is cut short"
    if start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return f"a pickle, which is never opened; probably {_FROM_PYTORCH}"
    if start[8:10] == b'{"' and b"data_offsets" in start:
        return "a safetensors file, which has weights but no graph; export the model to ONNX"
    signed = (kind for at, signature, kind in _SIGNATURES if start.startswith(signature, at))
    return next(signed, None) or failed_download(start)


def kind_by_name(path: Path) -> str | None:
    """Guess what an unreadable file or folder is, from its name and the files beside it."""
    if path.name == "saved_model.pb" or os.path.isfile(path / "saved_model.pb"):
        return _FROM_TENSORFLOW
    for model in (path.with_suffix(suffix) for suffix in (".xml", ".ini") if path.suffix == ".bin"):
        if os.path.isfile(model):
            return f"probably the weights of {model.name}; give that file instead"
    return None
