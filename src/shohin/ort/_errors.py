"""The errors of `onnxruntime.capi`. Each is one of Shohin's too, so either kind catches it."""

from __future__ import annotations

from shohin.errors import InputError, ModelError, ShohinError, UnsupportedError


class Fail(ShohinError):
    """A failure that no other class describes."""


class InvalidArgument(InputError):
    """An input or an option is not what the model takes."""


class MissingInput(InvalidArgument, ValueError):
    """ONNX Runtime checks for these in Python, and so raises a ValueError."""


class NoSuchFile(ModelError):
    """The model's file is missing."""


class InvalidProtobuf(ModelError):
    """The file is no ONNX model, or is damaged."""


class InvalidGraph(ModelError):
    """The file can be parsed, but its graph breaks ONNX's rules."""


class Unsupported(UnsupportedError):
    """The model, or an option, needs something that Shohin lacks."""


class ModelLoadCanceled(ShohinError):
    """The options' cancellation flag was set."""


# Programs name these in `except` clauses. They come from parts that Shohin does not have.
_NEVER_RAISED = (
    *("DeviceReset", "EPFail", "EngineError", "ModelLoaded", "ModelRequiresCompilation"),
    *("NoModel", "NotFound", "RuntimeException"),
)
_RAISED = (Fail, InvalidArgument, NoSuchFile, InvalidProtobuf, InvalidGraph, ModelLoadCanceled)
BY_NAME = {
    **{name: type(name, (ShohinError,), {}) for name in _NEVER_RAISED},
    **{each.__name__: each for each in _RAISED},
    "NotImplemented": Unsupported,
}


def translated(error: ShohinError) -> ShohinError:
    """The error that ONNX Runtime has for the same cause."""
    kinds = {
        InputError: InvalidArgument,
        UnsupportedError: Unsupported,
        ModelError: InvalidGraph,
    }
    return kinds[type(error)](*error.args) if type(error) in kinds else error
