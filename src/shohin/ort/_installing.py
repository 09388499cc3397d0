"""Putting `shohin.ort` where `import onnxruntime` finds it."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from shohin.ort import _errors

_NAME = "onnxruntime"
_NATIVE_MODULES = (
    "onnxruntime_pybind11_state",
    "_pybind_state",
    "onnxruntime_inference_collection",
)


class _Finder:
    """Answers, last of all, for the programs that ask which version is installed."""

    def __init__(self, version: str) -> None:
        self._version = version

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        """It finds no module, but all finders are asked."""

    def find_distributions(self, context: Any) -> list[Any]:
        from importlib.metadata import Distribution

        text = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {self._version}\n"

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return text if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                raise FileNotFoundError(path)

        return [StandIn()] if context.name == _NAME else []


def _add_module(parent: str, name: str, contents: Mapping[str, Any]) -> ModuleType:
    module = module_from_spec(ModuleSpec(f"{parent}.{name}", None, is_package=True))
    vars(module).update(contents)
    sys.modules[module.__name__] = module
    setattr(sys.modules[parent], name, module)
    return module


def _run_model(model: Any, inputs: Any, device: str | None = None, **options: Any) -> Any:
    return _prepare(model, device, **options).run(inputs)


def _prepare(model: Any, device: str | None = None, **options: Any) -> Any:
    """ONNX Runtime's backend also takes a path or bytes."""
    import onnx

    if not isinstance(model, onnx.ModelProto):
        model = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
    return import_module("shohin.onnx_backend").prepare(model, device or "CPU", **options)


def _backend_name(name: str) -> Any:
    if name not in ("is_compatible", "supports_device"):
        raise AttributeError(f"module '{_NAME}.backend' has no attribute {name!r}")
    return getattr(import_module("shohin.onnx_backend"), name)


def install() -> None:
    """From here on, `import onnxruntime` gives `shohin.ort`, in every module of this process."""
    ours = sys.modules["shohin.ort"]
    if sys.modules.get(_NAME) is ours:
        return
    if sys.modules.get(_NAME) is not None:
        warnings.warn(
            "onnxruntime is already imported, and the modules that imported it go on using it: "
            "call shohin.ort.install() before importing them",
            stacklevel=2,
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]
    sys.modules[_NAME] = ours
    public = {name: getattr(ours, name) for name in ours.__all__}
    capi = _add_module(_NAME, "capi", {}).__name__
    for name in _NATIVE_MODULES:
        _add_module(capi, name, public | _errors.BY_NAME)
    version = {"package_name": _NAME, "__version__": ours.__version__}
    _add_module(capi, "build_and_package_info", version)
    backend = {"prepare": _prepare, "run": _run_model, "__getattr__": _backend_name}
    _add_module(_NAME, "backend", backend)
    # Where ONNX Runtime is installed, its tools in Python still import, and they run on Shohin.
    if (real := PathFinder.find_spec(_NAME)) is not None:
        ours.__path__.extend(real.submodule_search_locations or ())
    sys.meta_path.append(_Finder(ours.__version__))
