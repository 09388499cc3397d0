"""ONNX Runtime's Python interface over Shohin.

Either `import shohin.ort as onnxruntime`, or call `install()` before importing a library that
uses ONNX Runtime.
"""

from __future__ import annotations

from typing import Any as _Any
from typing import NoReturn as _NoReturn

import shohin as _shohin
from shohin.ort import _errors
from shohin.ort._devices import CPU as _CPU
from shohin.ort._devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtEpDevice,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)
from shohin.ort._installing import install
from shohin.ort._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from shohin.ort._session import ENVIRONMENT as _ENVIRONMENT
from shohin.ort._session import InferenceSession, ModelMetadata, NodeArg
from shohin.ort._values import IOBinding, OrtValue, copy_tensors

# The release of ONNX Runtime whose interface this is. Libraries compare it with their needs.
__version__ = "1.32.0"

SessionIOBinding = IOBinding


def get_available_providers() -> list[str]:
    return [_CPU]


def get_all_providers() -> list[str]:
    return [_CPU]


def get_device() -> str:
    return "CPU"


def get_ep_devices() -> list[OrtEpDevice]:
    return [OrtEpDevice()]


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"Shohin {_shohin.__version__}, with the interface of ONNX Runtime {__version__}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def set_seed(seed: int) -> None:
    """Make the random operators that have no seed repeatable, in the sessions made afterwards."""
    _ENVIRONMENT.seed = seed


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """The threads of each later session whose `use_per_session_threads` is false."""
    _ENVIRONMENT.shared_threads = intra_op_num_threads


def _hint(*arguments: _Any, **keywords: _Any) -> None:
    """Accepted, with nothing to act on: Shohin has no such log, allocator, library or telemetry."""


set_default_logger_severity = set_default_logger_verbosity = set_default_logger_callback = _hint
disable_telemetry_events = enable_telemetry_events = preload_dlls = _hint
create_and_register_allocator = create_and_register_allocator_v2 = _hint


def register_execution_provider_library(registration_name: str, path: str = "") -> _NoReturn:
    raise _errors.Unsupported(f"provider {registration_name!r} is not supported: only the CPU is")


unregister_execution_provider_library = register_execution_provider_library


class _Refused(type):
    """A class that can be imported and named in a type, but not used."""

    def __call__(cls, *arguments: _Any, **keywords: _Any) -> _NoReturn:
        raise _errors.Unsupported(f"ONNX Runtime's {cls.__name__} is not supported")

    def __getattr__(cls, name: str) -> _Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls()


_REFUSED = (
    *("SparseTensor", "OrtSparseFormat", "AdapterFormat", "LoraAdapter", "OrtSyncStream"),
    *("ModelCompiler", "OrtCompileApiFlags", "OrtExternalInitializerInfo"),
    *("OrtEpAssignedNode", "OrtEpAssignedSubgraph", "OrtEpContextData", "OrtEpContextDataBuffer"),
    *("ModelPackage", "ModelPackageComponentContext", "ModelPackageContext"),
    *("ModelPackageOptions", "ModelPackageWriteMode"),
)
globals().update({name: _Refused(name, (), {}) for name in _REFUSED})

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "print_debug_info",
    "register_execution_provider_library",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "unregister_execution_provider_library",
]
__all__ += _REFUSED
