"""InferenceSession."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shohin import checking
from shohin.compiler.identity import ModelHandle
from shohin.errors import ModelError, ShohinError
from shohin.model import Model, open_model
from shohin.ort import _errors as errors
from shohin.ort._devices import CPU, OrtEpDevice, OrtMemoryInfo, Providers, check_providers
from shohin.ort._editing import as_the_options_ask
from shohin.ort._options import RunOptions, SessionOptions
from shohin.ort._profiling import Profile
from shohin.ort._values import IOBinding, OrtValue, type_name
from shohin.specs import Loading, TensorSpec

if TYPE_CHECKING:
    from onnx import ModelProto

    from shohin.formats.files import ModelFile


@dataclass
class Environment:
    """What a program sets once, for all the sessions that it makes afterwards."""

    seed: int | None = None
    shared_threads: int = 0


ENVIRONMENT = Environment()


@dataclass(frozen=True)
class NodeArg:
    name: str
    shape: list[int | str | None]
    type: str


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def _argument(spec: TensorSpec) -> NodeArg:
    kind, key = type_name(spec.dtype), "string" if str in map(type, spec.keys) else "int64"
    for container in reversed(spec.containers):
        kind = {"sequence": "seq(", "optional": "optional(", "map": f"map({key},"}[container] + kind
    is_tensor = spec.containers in ((), ("optional",))
    shape = list(spec.shape or ()) if is_tensor else []
    return NodeArg(spec.name, shape, kind + ")" * len(spec.containers))


class InferenceSession:
    # Libraries subclass this, and add names such as `_model` and `model_path`. So what is not
    # ONNX Runtime's own has two underscores.

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **hints: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"expected a path or bytes, found {type(path_or_bytes).__name__}")
        check_providers(providers, provider_options)
        options = self._sess_options = sess_options or SessionOptions()
        self._providers = [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        if options._is_cancelled:
            raise errors.ModelLoadCanceled("loading the model was cancelled")
        if self._model_path is not None and not os.path.exists(self._model_path):
            raise errors.NoSuchFile(f"cannot read {self._model_path}: No such file or directory")
        origin = Path(self._model_path).absolute() if self._model_path else self._model_bytes or b""
        self.__origin = as_the_options_ask(origin, options)
        shared = not options.use_per_session_threads
        self.__threads = max(
            ENVIRONMENT.shared_threads if shared else options.intra_op_num_threads, 0
        )
        self.__seed = ENVIRONMENT.seed
        self.__model = self.__load(Loading())
        self.__optional = self.__model._description.optional
        inputs = (*self.__model.inputs, *self.__optional)
        self.__specs = {each.name: each for each in inputs if not each.containers}  # Of tensors.
        self.__required = {
            each.name for each in self.__model.inputs if each.containers[:1] != ("optional",)
        }
        self.__scalars = [name for name, spec in self.__specs.items() if spec.shape == ()]
        self.__output_names = [each.name for each in self.__model.outputs]
        if options.optimized_model_filepath:
            self.__save(Path(options.optimized_model_filepath))
        self.__profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        self.__profile_start = self.__profile.start if self.__profile else 0
        self.__write_profile = self.__profile and weakref.finalize(self, self.__profile.write)

    def __load(self, loading: Loading) -> Model:
        try:
            model = open_model(ModelHandle(self.__origin, loading), self.__threads or None)
        except ModelError as error:
            raise (errors.InvalidGraph if self.__parses() else errors.InvalidProtobuf)(
                *error.args
            ) from None
        except ShohinError as error:
            raise errors.translated(error) from None
        if self.__seed is not None:
            model._entropy = self.__seed % 2**32
        return model

    def __file(self) -> ModelFile:
        from shohin.formats.files import ModelFile, map_file

        origin = self.__origin
        return map_file(origin) if isinstance(origin, Path) else ModelFile(memoryview(origin), None)

    def __proto(self) -> ModelProto:
        """The model without the contents of its large tensors."""
        from shohin.formats.onnx.document import Document

        return Document.read(self.__file()).proto

    def __parses(self) -> bool:
        try:
            self.__proto()
        except ModelError:
            return False
        return True

    def __save(self, path: Path) -> None:
        """Programs load this file on their next start. Compiled code is in the cache already."""
        from shohin.formats.detect import read_model
        from shohin.formats.writing import write_model

        if path.suffix == ".ort":
            raise errors.Unsupported(f"cannot write {path}: the ORT format is not supported")
        write_model(read_model(self.__file()), path, {})

    @cached_property
    def __any_shapes(self) -> Model:
        return self.__load(Loading(any_shapes=True))

    def __model_for(self, feed: Mapping[str, Any]) -> Model:
        """ONNX Runtime lets any array through where a scalar is declared."""
        if not any(np.ndim(feed.get(name, 0)) for name in self.__scalars):
            return self.__model
        for name in (self.__required & self.__specs.keys()).difference(self.__scalars):
            checking.check_shape(self.__specs[name], np.shape(feed[name]))
        return self.__any_shapes

    def __feed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        feed = {}
        for name, value in given.items():
            if isinstance(value, OrtValue):
                value = value._array
            elif isinstance(value, list) and name in self.__specs:
                try:  # Nested lists have no type of their own, so they take the input's.
                    value = np.asarray(value, self.__specs[name].dtype)
                except (ValueError, OverflowError) as error:
                    raise errors.InvalidArgument(f"input {name!r}: {error}") from None
            if value is not None:
                feed[name] = value
        if not self.__required <= feed.keys():
            missing = ", ".join(map(repr, sorted(self.__required - feed.keys())))
            raise errors.MissingInput(f"no value for input {missing}: found {list(feed)}")
        return feed

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        known = self.__output_names
        for name in output_names or ():
            if name not in known:
                raise errors.InvalidArgument(
                    f"the model has no output {name!r}, only {', '.join(known)}"
                )
        feed = self.__feed(input_feed)
        _fail_if_terminated(run_options)
        try:
            model = self.__model_for(feed) if self.__scalars else self.__model
            results = self.__profile.run(model, feed) if self.__profile else model.run(feed)
        except ShohinError as error:
            raise errors.translated(error) from None
        _fail_if_terminated(run_options)
        return [results[name] for name in output_names or known]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error)`."""
        feed = self.__feed(input_feed)

        def work() -> None:
            try:
                results, failure = self.run(output_names, feed, run_options), ""
            except Exception as error:  # Whoever waits for the callback must hear of any failure.
                results, failure = [], str(error) or repr(error)
            callback(results, user_data, failure)

        threading.Thread(target=work, name="shohin run_async").start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: list[OrtValue],
        fetch_devices: Sequence[Any],
    ) -> None:
        feed = dict(zip(feed_names, feeds, strict=True))
        fetches[:] = self.run_with_ort_values(fetch_names, feed, run_options)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise ValueError("the binding belongs to another session")
        iobinding._run(run_options)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type)

    def get_inputs(self) -> list[NodeArg]:
        return [_argument(each) for each in self.__model.inputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_argument(each) for each in self.__optional]

    def get_outputs(self) -> list[NodeArg]:
        return [
            _argument(each)
            if each.shape is not None or each.containers
            else NodeArg(each.name, list(self.__inferred_shapes[each.name]), type_name(each.dtype))
            for each in self.__model.outputs
        ]

    @cached_property
    def __inferred_shapes(self) -> dict[str, list[int | str | None]]:
        from onnx.shape_inference import infer_shapes

        return {
            output.name: [
                axis.dim_value
                if axis.HasField("dim_value")
                else (None if axis.dim_param.startswith("unk__") else axis.dim_param or None)
                for axis in output.type.tensor_type.shape.dim
            ]
            for output in infer_shapes(self.__proto()).graph.output
        }

    def get_modelmeta(self) -> ModelMetadata:
        return self.__metadata

    @cached_property
    def __metadata(self) -> ModelMetadata:
        model = self.__proto()
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version if model.HasField("model_version") else 2**63 - 1,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def end_profiling(self) -> str:
        """Write the profile, and return its path; or "" if none is being taken."""
        self.__profile = None
        return (self.__write_profile and self.__write_profile()) or ""

    def get_profiling_start_time_ns(self) -> int:
        return self.__profile_start

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        check_providers(providers, provider_options)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self.__model.inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self.__output_names]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        return [OrtEpDevice() for _ in self.__model.inputs]

    def get_provider_graph_assignment_info(self) -> None:
        raise errors.Unsupported("there is no assignment to record: every node runs on the CPU")

    def get_tuning_results(self) -> list[Any]:
        return []

    def __hint(self, *arguments: Any, **keywords: Any) -> None:
        """Accepted, with nothing to act on: it concerns other providers."""

    disable_fallback = enable_fallback = release_captured_graph = __hint
    set_ep_dynamic_options = set_tuning_results = __hint


def _fail_if_terminated(options: RunOptions | None) -> None:
    if options is not None and options.terminate:
        raise errors.Fail("the run was ended by its options' terminate flag")
